"""Seconds from the start of tracing, in a new process: with an empty disk cache, and then with a warm one.

Usage: python benchmarks/compile_time.py [target ...]

A target such as gfx942 is compiled for. With "gpu" and PyTorch, the time runs until the first result is ready.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time

import pytile as pt
from pytile import lang, ops

EPILOGUES = {"plain": None, "fused": lambda c, bias, gate, residual: lang.fast_gelu(c + bias) * gate + residual}
SIZE, RUNS = 4096, 3


def seconds(target: str, name: str, cache: str) -> float:
    os.environ["PYTILE_CACHE_DIR"] = cache
    if target == "gpu":
        import torch

        a = torch.randn(SIZE, SIZE, device="cuda", dtype=torch.bfloat16)
        b, bias = a.T, a[0]
        torch.cuda.synchronize()
    else:
        a, bias = pt.TensorSpec((SIZE, SIZE), pt.bfloat16), pt.TensorSpec((SIZE,), pt.bfloat16)
        b = pt.TensorSpec((SIZE, SIZE), pt.bfloat16, (1, SIZE))
    inputs = {"bias": bias, "gate": a, "residual": a} if EPILOGUES[name] else {}
    start = time.perf_counter()
    if target == "gpu":
        ops.Gemm(epilogue=EPILOGUES[name])(a, b, **inputs)
        torch.cuda.synchronize()
    else:
        ops.Gemm(target=target, epilogue=EPILOGUES[name]).plan(a, b, **inputs).compile()
    return time.perf_counter() - start


def cold_and_warm(target: str, name: str) -> list[float]:
    with (
        tempfile.TemporaryDirectory() as cache,
        multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
    ):
        return [pool.apply(seconds, (target, name, cache)) for _ in range(2)]


if __name__ == "__main__":
    if "gpu" in sys.argv:
        import torch  # noqa: F401  (once, for all the children)
    for target in sys.argv[1:] or ("gfx942", "sm_90"):
        for name in EPILOGUES:
            cold, warm = map(statistics.median, zip(*(cold_and_warm(target, name) for _ in range(RUNS))))
            print(f"{target:8}{name:6} cold {cold:.2f} s, warm {warm:.2f} s")
