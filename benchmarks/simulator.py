"""The simulator's time and memory with every check on, beside Triton's interpreter, which checks nothing.

Usage: python benchmarks/simulator.py        (the comparison needs triton and torch)
"""

import importlib.util
import multiprocessing
import os
import resource
import time

import numpy as np

import pytile as pt
from pytile import ops

TILE = (128, 128, 32)
CASES = [(1024, 1024, 1024), (2176, 2176, 2304), (1024, 1024, 10240)]  # the last two are ten times the work


def operands(m: int, n: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    a, b = (np.stack([rng.standard_normal(k, np.float32).astype(np.float16) for _ in range(rows)]) for rows in (m, n))
    return a, b.T


def check(e: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    a, b = a[::61].astype(float), b.astype(float)
    assert np.all(abs(e[::61] - a @ b) <= 2**-11 * abs(a @ b) + 2**-18 * abs(a) @ abs(b))


def simulate(m: int, n: int, k: int) -> str:
    a, b = operands(m, n, k)
    gemm = ops.Gemm(shape=pt.TileGemmShape(TILE, (2, 2, 1), (32, 32, 16)), pipeline=pt.GemmPipelineCompV3())
    start = time.perf_counter()
    e = gemm.replace(target="gfx942").simulate(a, b).output
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    check(e, a, b)
    return f"{seconds:.2f} s, {peak:.0f} MiB at the peak, of which {(a.nbytes + b.nbytes + e.nbytes) >> 20} are arrays"


def interpret(m: int, n: int, k: int) -> str:
    global tl  # the interpreter looks for it among the kernel's globals
    os.environ["TRITON_INTERPRET"] = "1"
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def gemm(a, b, e, n: tl.constexpr, k: tl.constexpr, tm: tl.constexpr, tn: tl.constexpr, tk: tl.constexpr):
        rows, columns = tl.program_id(0) * tm + tl.arange(0, tm), tl.program_id(1) * tn + tl.arange(0, tn)
        a += rows[:, None] * k + tl.arange(0, tk)[None, :]
        b += columns[None, :] * k + tl.arange(0, tk)[:, None]
        total = tl.zeros((tm, tn), tl.float32)
        for _ in range(k // tk):
            total = tl.dot(tl.load(a), tl.load(b), total)
            a, b = a + tk, b + tk
        tl.store(e + rows[:, None] * n + columns[None, :], total.to(tl.float16))

    (a, b), e = operands(m, n, k), np.empty((m, n), np.float16)
    start = time.perf_counter()
    gemm[m // TILE[0], n // TILE[1]](*map(torch.from_numpy, (a, b, e)), n, k, *TILE)
    seconds = time.perf_counter() - start
    check(e, a, b)
    return f"{seconds:.2f} s (Triton {triton.__version__})"


def main() -> None:
    runs = [(simulate, case) for case in CASES] + [(interpret, CASES[0])] * bool(importlib.util.find_spec("triton"))
    for function, case in runs:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that each has a peak of its own
            print(f"{function.__name__:10}{'x'.join(map(str, case)):18}{pool.apply(function, case)}")


if __name__ == "__main__":
    main()
