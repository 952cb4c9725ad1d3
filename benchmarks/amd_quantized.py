"""Counts the hot loops of quantized GEMMs for AMD, beside Triton's. These are counts, not timings.

Usage: python benchmarks/amd_quantized.py triton [--targets ...] [--formats ...] [--all]
       python benchmarks/amd_quantized.py faults [--targets ...] [--formats ...] [--rows ...]

`triton` needs Triton, and no GPU. It gives the instructions other than matrix ones that all waves together spend on
256 x 256 x 128 of a product, or for a decoding step on 16 x 256 x 128. pytile's are those of the default kernel on a
prepared weight. Triton's are those of triton_quantized.py, in the best of a few configurations that fit in LDS and do
not spill; `--all` lists each. `faults` looks for spills, bank conflicts, and loops that wait for all their loads.
"""

import argparse
import itertools
import math
import multiprocessing
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from amd_defaults import verdicts
from amd_loops import compilers_for, compiling_with, main_loop
from amd_problems import Problem, problem

import pytile as pt
from pytile import lang
from pytile.ops import FusedMoe, Gemm, GroupedGemm
from pytile.targets import get_target

SIZE = 8192
DECODING = 16  # rows
EXPERTS = 8
FORMATS = ("int4 x float16", "int4 x bfloat16", "fp8", "fp8 by rows", "block fp8", "mxfp4", "mxfp8")
WEIGHTS_ONLY = ("int4 x float16", "int4 x bfloat16", "int8 x bfloat16", "mxfp4 x bfloat16", "bfloat16 x bfloat16")
_MICROSCALED = {"mxfp4": "e2m1", "mxfp8": "e4m3"}


def exists(name: str, target: str) -> bool:
    if name in _MICROSCALED:
        return target == "gfx950"
    return "fp8" not in name or any(each.name.startswith("float8") for each in get_target(target).operand_dtypes)


def matrix(name: str, target: str, shape: tuple[int, ...], is_weight: bool) -> object:
    """Of [..., rows, K]."""
    *batch, rows, k = shape
    name = name.split(" x ")[0 if is_weight else -1]
    float8 = pt.float8_e4m3fnuz if target == "gfx942" else pt.float8_e4m3fn

    def quantized(codes: lang.DTypeLike, scales: lang.DTypeLike, block: tuple[int, int]) -> pt.Quantized:
        is_packed, blocks = "4" in name, (*batch, lang.ceil_div(rows, block[0]), lang.ceil_div(k, block[1]))
        stored = pt.TensorSpec((*batch, rows, k // 2), "uint8") if is_packed else pt.TensorSpec(shape, codes)
        zeros = pt.TensorSpec(blocks, "uint8") if name == "int4" else None
        return pt.Quantized(stored, pt.TensorSpec(blocks, scales), zeros, block=block, code_dtype=codes)

    formats = {
        "int4": (pt.uint4, "float16", (1, 128)),
        "int8": ("int8", "float32", (1, k)),
        "fp8 by rows": (float8, "float32", (1, k)),
        "block fp8": (float8, "float32", (128 if is_weight else 1, 128)),
        "mxfp4": (pt.float4_e2m1fn, pt.float8_e8m0fnu, (1, 32)),
        "mxfp8": (float8, pt.float8_e8m0fnu, (1, 32)),
    }
    return quantized(*formats[name]) if name in formats else pt.TensorSpec(shape, float8 if name == "fp8" else name)


def weight(name: str, target: str, shape: tuple[int, ...]) -> object:
    """Of [..., K, N], for a `shape` of [..., N, K]."""
    made = matrix(name, target, shape, is_weight=True)
    if isinstance(made, pt.Quantized):
        return made.mT
    *batch, n, k = shape
    return pt.TensorSpec((*batch, k, n), made.dtype, (*[n * k] * len(batch), 1, k))


# ---- Beside Triton ----


def for_equal_work(assembly: str, rows: int, warps: int, tile: tuple[int, int, int]) -> float:
    """For a loop that takes one tile in a round. A tile's rows beyond M are no work."""
    m, n, k = tile
    return main_loop(assembly).others * warps * min(rows, 256) * 256 * 128 / (min(m, rows) * n * k)


def count_own(name: str, target: str, rows: int, compiler: str) -> float:
    gemm = Gemm(target=target)
    plan = gemm.plan(matrix(name, target, (rows, SIZE), False), gemm.prepare(weight(name, target, (SIZE, SIZE))))
    with compiling_with(compiler):
        assembly = plan.compile().assembly
    shape = plan.spec.shape
    assert isinstance(plan.spec.pipeline, pt.GemmPipelinePreshuffle)
    steps = main_loop(assembly).counts["barrier"]  # it has one in each
    return for_equal_work(assembly, rows, shape.num_warps, shape.block_tile) / steps


class Configuration(NamedTuple):
    tile: tuple[int, int, int]
    warps: int
    instruction: int
    scales_sums: bool = False  # for int4; otherwise it scales the weights, and rounds them

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.tile))}, {self.warps}, {self.instruction}"


def list_configurations(name: str, rows: int) -> list[Configuration]:
    if name.startswith("int4") and rows == DECODING:
        tiles = [(16, 64, 128), (16, 128, 128), (16, 256, 128)]
        return [Configuration(tile, 4, 16, scales_sums) for tile in tiles for scales_sums in (False, True)]
    if name.startswith("int4"):
        large = [((128, 128, 64), 4), ((256, 128, 64), 4), ((256, 128, 64), 8), ((256, 256, 64), 8)]
        return [*(Configuration(*each, 32) for each in large), Configuration((256, 128, 128), 8, 32, True)]
    k = 256 if name == "mxfp4" else 128
    tilings = [((128, 128, k), 4, 16), ((128, 128, k), 4, 32), ((256, 128, k), 8, 32), ((256, 128, k), 4, 32)]
    if name != "block fp8":
        tilings += [((256, 256, k), 8, 16), ((256, 256, k), 8, 32), ((256, 256, k), 4, 32)]
    return [Configuration(*each) for each in tilings]


def _count_triton(name: str, target: str, rows: int, each: Configuration) -> tuple[float, str]:
    """The count, and why the configuration is ruled out, if it is."""
    import triton_quantized as kernels

    float8 = "fp8e4b8" if target == "gfx942" else "fp8e4nv"
    constants: dict[str, object] = dict(zip(("TILE_M", "TILE_N", "TILE_K"), each.tile))
    if name.startswith("int4"):
        a = "bf16" if "bfloat16" in name else "fp16"
        kernel, pointers = kernels.int4, (a, "u8", "fp16", "u8", a)
        constants["SCALES_SUMS"] = each.scales_sums
    elif name in _MICROSCALED:
        codes = "u8" if name == "mxfp4" else float8
        kernel, pointers = kernels.microscaled, (codes, codes, "u8", "u8", "bf16")
        constants["FORMAT"] = _MICROSCALED[name]
    else:  # scales by rows leave the loop as it is
        kernel = kernels.block_fp8 if name == "block fp8" else kernels.fp8
        pointers = (float8, float8, "fp32", "fp32", "bf16")
    options = {"num_warps": each.warps, "num_stages": 2, "matrix_instr_nonkdim": each.instruction}
    compiled = kernels.compile_for(target, kernel, pointers, constants, options | {"kpack": 1 + (target == "gfx942")})
    assembly = compiled.asm["amdgcn"]
    count = for_equal_work(assembly, rows, each.warps, each.tile)
    if compiled.metadata.shared > get_target(target).lds_bytes:
        return count, "passes the LDS"
    return count, "" if re.search(r"\.vgpr_spill_count: +0\b", assembly) else "spills"


def count_triton(name: str, target: str, rows: int, each: Configuration) -> tuple[float, str]:
    """In a process of its own, since Triton's LLVM aborts on some configurations."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_count_triton, name, target, rows, each).result()
        except BrokenProcessPool:
            return math.inf, "does not compile"


def print_beside_triton(targets: Sequence[str], names: Sequence[str], lists_all: bool) -> None:
    print("| Target | Operands | M | clang | hiprtc | Triton | Its tile, warps and instruction |")
    print("|---|---|---|---|---|---|---|")
    for target, name, rows in itertools.product(targets, names, (DECODING, SIZE)):
        if not exists(name, target) or (rows == DECODING and not name.startswith("int4")):
            continue
        own = {compiler: f"{count_own(name, target, rows, compiler):.0f}" for compiler in compilers_for(target)}
        theirs = {each: count_triton(name, target, rows, each) for each in list_configurations(name, rows)}
        best = min(theirs, key=lambda each: (bool(theirs[each][1]), theirs[each][0]))
        for each in theirs if lists_all else [best]:
            count, fault = theirs[each]
            cells = [target, name, rows, own["zig"], own.get("hiprtc", ""), f"{count:.0f} {fault}".strip(), each]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


# ---- Faults ----


def prepared_experts(name: str, target: str, shape: tuple[int, ...]) -> object:
    """Of [E, N, K]. `FusedMoe.prepare` takes no plain `TensorSpec`, which cannot be transposed."""
    ready = GroupedGemm(target=target).prepare(weight(name, target, shape))
    return matrix(name, target, shape, is_weight=True) if isinstance(ready, pt.TensorSpec) else ready.mT


def list_problems(name: str, target: str, rows: int) -> Iterator[Problem]:
    gemm, grouped, moe = Gemm(target=target), GroupedGemm(target=target), FusedMoe(target=target)
    ragged = SIZE + 32  # which no tile's K divides
    a, b = matrix(name, target, (rows, SIZE), False), weight(name, target, (SIZE, SIZE))
    yield problem("prepared", gemm, a, gemm.prepare(b))
    yield problem("ragged", gemm, matrix(name, target, (rows, ragged), False), weight(name, target, (SIZE, ragged)))
    experts = grouped.prepare(weight(name, target, (EXPERTS, SIZE // 2, SIZE)))
    yield problem("groups", grouped, a, experts, offsets=pt.TensorSpec((EXPERTS,), "int32"))
    if name in WEIGHTS_ONLY:
        shapes = (EXPERTS, SIZE // 2, SIZE), (EXPERTS, SIZE, SIZE // 4)
        up, down = (prepared_experts(name, target, shape) for shape in shapes)
        yield problem("experts", moe, a, up, down, *(pt.TensorSpec((rows, 2), each) for each in ("int32", "float32")))


def print_faults(targets: Sequence[str], names: Sequence[str], lengths: Sequence[int]) -> int:
    faulty = 0
    for target, name, rows in itertools.product(targets, names, lengths):
        problems = list_problems(name, target, rows) if exists(name, target) else ()
        for each, compiler in itertools.product(problems, compilers_for(target)):
            with compiling_with(compiler):
                found = [
                    verdict
                    for verdict in verdicts(each, target)
                    if re.fullmatch("(grouped_)?gemm|moe_(up|down)", verdict.kernel)
                ]
            for kernel, registers, counted, faults in found:
                print(
                    f"{target} {compiler} {name}, {rows} rows, {each.name}: {kernel}, {registers} registers, {counted}",
                    *faults,
                    sep="; ",
                    flush=True,
                )
                faulty += bool(faults)
    return faulty


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("triton", "faults"))
    parser.add_argument("--targets", nargs="+", default=("gfx942", "gfx950"))
    parser.add_argument("--formats", nargs="+", choices=sorted({*FORMATS, *WEIGHTS_ONLY}))
    parser.add_argument("--rows", nargs="+", type=int, default=(DECODING, 512, SIZE))
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args()
    if options.what == "triton":
        print_beside_triton(options.targets, options.formats or FORMATS, options.all)
        return 0
    names = options.formats or list(dict.fromkeys((*FORMATS, *WEIGHTS_ONLY)))
    return int(print_faults(options.targets, names, options.rows) > 0)


if __name__ == "__main__":
    sys.exit(main())
