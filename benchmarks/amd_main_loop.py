"""Counts the instructions in the main loops of large fp16 GEMMs for gfx942. A count, not a timing.

Usage: python benchmarks/amd_main_loop.py
"""

import math
import re
import runpy
from collections import Counter
from pathlib import Path

import pytile as pt
from pytile import ops

KINDS = {"v_mfma": "matrix", "ds_read": "LDS read", "ds_write": "LDS write", "buffer_load": "global load"}
COMPOSABLE_KERNEL = 572  # its pipeline v3 of October 2024, row/column/row, built by clang 19


def main_loop(assembly: str) -> list[str]:
    """The mnemonics of the loop with the most matrix instructions."""
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?s_cbranch\w+ \1)$", assembly, re.S | re.M)
    body = max((body for _, body in loops), key=lambda body: body.count("v_mfma"))
    return re.findall(r"^\s+([a-z]\w+)", body, re.M)


def count(plan: pt.Plan) -> Counter[str]:
    """For the whole block, scaled to 256 x 256 x 64 of matrix work."""
    shape = plan.spec.shape
    scale = shape.num_warps * 256 * 256 * 64 // math.prod(shape.block_tile)
    kinds = [
        next((k for prefix, k in KINDS.items() if name.startswith(prefix)), "other")
        for name in main_loop(plan.compile().assembly)
    ]
    return Counter({kind: number * scale for kind, number in Counter(kinds).items()})


def print_example_matmul() -> None:
    """One warp's instructions in a round, beside those of the built-in GEMM with the same tile and warps."""
    matmul = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "21_matmul.py"))["matmul"]
    x, by_columns = pt.TensorSpec((8192, 8192), "float16"), pt.TensorSpec((8192, 8192), "float16", (1, 8192))
    for tile, warps in [((128, 128, 64), (4, 2, 1)), ((128, 256, 64), (2, 4, 1))]:
        own = matmul.replace(target="gfx942").plan(x, x, x, tile=tile).compile()
        built_in = ops.Gemm(shape=pt.TileGemmShape(tile, warps), target="gfx942").plan(x, by_columns).compile()
        own_count, built_in_count = (len(main_loop(compiled.assembly)) for compiled in (own, built_in))
        print(f"The example's matmul at {tile}: {own_count}, against {built_in_count}; {own.resources}")


def main() -> None:
    for layout, strides in (("rcr", (1, 8192)), ("rrr", None)):
        a, b = pt.TensorSpec((8192, 8192), "float16"), pt.TensorSpec((8192, 8192), "float16", strides)
        plan = ops.Gemm(target="gfx942").plan(a, b)
        counts, compiled = count(plan), plan.compile()
        print(f"{layout}: {plan.spec.shape}, {compiled.compiler}, {compiled.resources}\n  {dict(counts)}")
        print(f"  all but matrix: {counts.total() - counts['matrix']} (Composable Kernel, rcr: {COMPOSABLE_KERNEL})")
    print_example_matmul()


if __name__ == "__main__":
    main()
