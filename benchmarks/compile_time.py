"""Seconds to trace, render and compile one kernel, with an empty cache. Needs no GPU.

Usage: python benchmarks/compile_time.py [target ...]
"""

import os
import sys
import tempfile
import time

import pytile as pt
from pytile import lang, ops

EPILOGUES = {"plain": None, "fused": lambda c, bias, gate, residual: lang.fast_gelu(c + bias) * gate + residual}


def main() -> None:
    matrix, columns = pt.TensorSpec((4096, 4096), pt.bfloat16), pt.TensorSpec((4096, 4096), pt.bfloat16, (1, 4096))
    inputs = {"bias": pt.TensorSpec((4096,), pt.bfloat16), "gate": matrix, "residual": matrix}
    for target in sys.argv[1:] or ("gfx942", "sm_90"):
        for name, epilogue in EPILOGUES.items():
            start = time.perf_counter()
            plan = ops.Gemm(target=target, epilogue=epilogue).plan(matrix, columns, **(inputs if epilogue else {}))
            traced = time.perf_counter()
            lines = plan.source.count("\n")
            rendered = time.perf_counter()
            compiled = plan.compile()
            end = time.perf_counter()
            print(
                f"{target:8}{name:6} {end - start:.2f} s = trace {traced - start:.2f} + render {rendered - traced:.2f} "
                f"+ {compiled.compiler} {end - rendered:.2f}; {lines} lines, {compiled.resources}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PYTILE_CACHE_DIR"] = cache
        main()
