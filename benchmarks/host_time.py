"""The host's time for one call, on a GEMM so small that the GPU keeps up. Needs a GPU, PyTorch and Triton."""

import itertools
import statistics
import time

import torch
import triton
import triton.language as tl

from pytile.ops import Gemm

SIZE, CALLS, ROUNDS = 128, 500, 21


@triton.jit
def matmul(a, b, e, m, n, k, a_pitch, b_pitch, e_pitch, TILE: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        depths = start + tl.arange(0, TILE)
        total += tl.dot(tl.load(a + rows[:, None] * a_pitch + depths), tl.load(b + depths[:, None] * b_pitch + columns))
    tl.store(e + rows[:, None] * e_pitch + columns, total, (rows[:, None] < m) & (columns < n))


def microseconds(call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    a, b, e = torch.randn(3, SIZE, SIZE, device="cuda", dtype=torch.bfloat16)
    moving = itertools.cycle(torch.randn(10_000, SIZE, SIZE, device="cuda", dtype=torch.bfloat16).unbind())
    spec, fused, bias = Gemm(), Gemm(epilogue=lambda c, alpha, bias: alpha * c + bias), b[0]
    plan = spec.plan(a, b)
    calls = {
        "plan(a, b)": lambda: plan(a, b),
        "torch.mm(a, b)": lambda: torch.mm(a, b),
        "spec(a, b)": lambda: spec(a, b),
        "a Triton launch, with no result to allocate": lambda: matmul[2, 2](a, b, e, *[SIZE] * 6, TILE=SIZE // 2),
        "spec(a, b, alpha=, bias=)": lambda: fused(a, b, alpha=0.5, bias=bias),
        "spec(a, b), with a at a new address each time": lambda: spec(next(moving), b),
    }
    for call in calls.values():
        call()
    for result in (plan(a, b), spec(a, b), e):
        torch.testing.assert_close(result, torch.mm(a, b))
    rounds = [[microseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
    for name, times in zip(calls, zip(*rounds)):
        print(f"{name:48} {statistics.median(times):5.1f} us ({min(times):.1f}-{max(times):.1f})")


if __name__ == "__main__":
    main()
