"""Expresses the 106 configurations of ck_tile's GEMM pipeline tests, and simulates and compiles each.

Usage: python benchmarks/ck_tile_configurations.py [PART OF A NAME]

They are those of test/ck_tile/gemm/test_gemm_pipeline_kernel_types.hpp in ROCm/composable_kernel at 021bed954197. Two
of those repeat others, and have the other scheduler here. MFMA's are run for gfx942, CompAsync's for gfx950
and WMMA's for gfx1201.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import pytile as pt

LAYOUTS = ("CC", "CF", "FC", "FF")  # NumPy's orders of A and B
FLOAT8 = {"gfx942": ("float8_e4m3fnuz", "float8_e5m2fnuz"), "gfx1201": ("float8_e4m3fn", "float8_e5m2")}


class Configuration(NamedTuple):
    gemm: pt.ops.Gemm
    dtype: str
    orders: str

    def __str__(self) -> str:
        persistent = " persistent" if self.gemm.traits and self.gemm.traits.persistent else ""
        return f"{self.gemm.target} {self.gemm.pipeline}{persistent} {self.dtype} {self.orders}"


def _configuration(
    target: str, pipeline: pt.GemmPipeline, dtype: str, orders: str, depth: int = 64, persistent: bool = False
) -> Configuration:
    if target == "gfx1201":
        shape = pt.TileGemmShape((64, 64, 32), (2, 2, 1), (16, 16, 16))
    else:
        shape = pt.TileGemmShape((256, 256, depth), (2, 2, 1), (32, 32, 16))
    traits, out_dtype = pt.TileGemmTraits(persistent=persistent), "int32" if dtype == "int8" else "float16"
    gemm = pt.ops.Gemm(shape=shape, pipeline=pipeline, traits=traits, out_dtype=out_dtype, target=target)
    return Configuration(gemm, dtype, orders)


def configurations() -> Iterator[Configuration]:
    intrawave, interwave = pt.GemmPipelineMem("intrawave"), pt.GemmPipelineMem("interwave")
    for target, (e4m3, e5m2) in FLOAT8.items():
        every_dtype = ("float16", "bfloat16", e4m3, e5m2, "int8")
        for pipeline, dtype, orders in itertools.product((intrawave, interwave), ("float16", e4m3), LAYOUTS):
            yield _configuration(target, pipeline, dtype, orders)
        of_v3 = every_dtype if target == "gfx1201" else ("float16", e4m3, "int8")
        for dtype, orders in itertools.product(of_v3, LAYOUTS):
            yield _configuration(target, pt.GemmPipelineCompV3(), dtype, orders)
        for orders in LAYOUTS:
            yield _configuration(target, pt.GemmPipelineCompV4(), "float16", orders, depth=32)
        for persistent in (True, False):
            yield _configuration(target, pt.GemmPipelineCompV3(), "float16", "CF", persistent=persistent)
    for pipeline, dtype in itertools.product((intrawave, interwave), ("bfloat16", "float8_e5m2", "int8")):
        yield _configuration("gfx1201", pipeline, dtype, "CC")
    for dtype, orders in itertools.product(("float16", "bfloat16", *FLOAT8["gfx942"], "int8"), LAYOUTS):
        yield _configuration("gfx942", pt.GemmPipelineCompV6(tiles_in_flight=2), dtype, orders)
    for orders in LAYOUTS:
        yield _configuration("gfx950", pt.GemmPipelineAsync(), "float16", orders, depth=32)


def is_right(configuration: Configuration) -> bool:
    """Small integers make every sum exact, in each dtype."""
    gemm, dtype, orders = configuration
    numbers = np.random.default_rng(0)
    a, b = numbers.integers(-2, 3, (272, 336)), numbers.integers(-2, 3, (336, 144))
    return np.array_equal(gemm(a.astype(dtype, orders[0]), b.astype(dtype, orders[1]), mode="sim"), a @ b)


def main() -> int:
    chosen = [each for each in configurations() if all(part in str(each) for part in sys.argv[1:])]
    wrong = 0
    for each in chosen:
        right = is_right(each)
        a, b = (np.empty((4096, 4096), each.dtype, order) for order in each.orders)
        spills = each.gemm.plan(a, b).compile().resources.spills
        print(f"{each}: {'right' if right else 'WRONG'}, {spills} bytes spilled", flush=True)
        wrong += not right
    print(f"{len(chosen) - wrong} of {len(chosen)} are right.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
