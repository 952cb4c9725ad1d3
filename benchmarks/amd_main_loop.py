"""Counts the instructions in the main loops of large GEMMs for gfx942 and gfx950. A count, not a timing.

Usage: python benchmarks/amd_main_loop.py [M N K]
"""

import math
import re
import runpy
import sys
from pathlib import Path

from amd_loops import Loop, compilers_for, compiling_with, main_loop

import pytile as pt
from pytile import ops

WORK = 256 * 256 * 64  # multiply-adds
# The most other instructions for that work, by how many operands do not run along K.
BUDGETS = {"gfx942": (500, 650, 800), "gfx950": (350, 450, 550)}
LAYOUTS = {"rc": 0, "rr": 1, "cc": 1, "cr": 2}  # of A and B: by rows or by columns


def others_for_the_work(loop: Loop) -> float:
    """All but the matrix instructions, of all waves, for `WORK`."""
    shapes = (re.search(r"(\d+)x(\d+)x(\d+)", instruction.name) for instruction in loop.instructions)
    return loop.others * WORK / sum(math.prod(map(int, shape.groups())) for shape in shapes if shape)


def operands(layout: str, dtype: str, m: int, n: int, k: int) -> tuple[pt.TensorSpec, pt.TensorSpec]:
    a = pt.TensorSpec((m, k), dtype, (k, 1) if layout[0] == "r" else (1, m))
    return a, pt.TensorSpec((k, n), dtype, (n, 1) if layout[1] == "r" else (1, k))


def print_counts(target: str, gemm: ops.Gemm, layout: str, dtype: str, sizes: list[int]) -> None:
    for compiler in compilers_for(target):
        with compiling_with(compiler):
            plan = gemm.replace(target=target).plan(*operands(layout, dtype, *sizes))
            compiled = plan.compile()
        loop = main_loop(compiled.assembly)
        assert plan.spec.shape is not None
        tile = "x".join(map(str, plan.spec.shape.block_tile))
        print(
            f"{target} {layout} {dtype:8} {compiler:6} {plan.spec.pipeline} {tile}: {others_for_the_work(loop):.0f} "
            f"(budget {BUDGETS[target][LAYOUTS[layout]]}), {compiled.resources.spills} bytes spilled"
            f"{', waits for all loads' if loop.waits_for_all_loads else ''}",
            flush=True,
        )


def print_example_matmul() -> None:
    matmul = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "21_matmul.py"))["matmul"]
    x = pt.TensorSpec((8192, 8192), "float16")
    for target in BUDGETS:
        for compiler in compilers_for(target):
            with compiling_with(compiler):
                compiled = matmul.replace(target=target).plan(x, x, x).compile()
            print(f"{target} the example's matmul, {compiler}: {others_for_the_work(main_loop(compiled.assembly)):.0f}")


def main() -> None:
    sizes = [int(size) for size in sys.argv[1:]] or [8192] * 3
    for target in BUDGETS:
        for layout in LAYOUTS:
            for dtype in ("float16", "bfloat16"):
                print_counts(target, ops.Gemm(), layout, dtype, sizes)
        print_counts(target, ops.Gemm(pipeline=pt.GemmPipelinePingPong()), "rc", "float16", sizes)
    print_example_matmul()


if __name__ == "__main__":
    main()
