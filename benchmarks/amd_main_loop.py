"""Counts the instructions in the main loop of gfx942's default for a large fp16 GEMM. A count, not a timing.

Usage: python benchmarks/amd_main_loop.py
"""

import math
import re
from collections import Counter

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


def main() -> None:
    for layout, strides in (("rcr", (1, 8192)), ("rrr", None)):
        a, b = pt.TensorSpec((8192, 8192), "float16"), pt.TensorSpec((8192, 8192), "float16", strides)
        plan = ops.Gemm(target="gfx942").plan(a, b)
        counts, compiled = count(plan), plan.compile()
        print(f"{layout}: {plan.spec.shape}, {compiled.compiler}, {compiled.resources}\n  {dict(counts)}")
        print(f"  all but matrix: {counts.total() - counts['matrix']} (Composable Kernel, rcr: {COMPOSABLE_KERNEL})")


if __name__ == "__main__":
    main()
