"""Seconds from the start of tracing, in a new process: with an empty disk cache, and then with a warm one.

Usage: python benchmarks/compile_time.py [target ...]

A target such as gfx942 is compiled for. With "gpu" and PyTorch, the time runs until the first result is ready.
"""

import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import pytile as pt
from pytile import lang, ops

SIZE, RUNS = 4096, 3
Make = Callable[..., object]  # an array, from its shape, its dtype's name and whether it is transposed
Call = tuple[pt.Operator, list[object], dict[str, object]]


def plain(make: Make) -> Call:
    return ops.Gemm(), [make((SIZE, SIZE)), make((SIZE, SIZE), is_transposed=True)], {}


def fused(make: Make) -> Call:
    spec, (a, b), _ = plain(make)
    spec = spec.replace(epilogue=lambda c, bias, gate, residual: lang.fast_gelu(c + bias) * gate + residual)
    return spec, [a, b], {"bias": make((SIZE,)), "gate": a, "residual": a}


def attention(make: Make, has_functions: bool, is_backward: bool) -> Call:
    q, k, lse = make((2, 32, SIZE, 128)), make((2, 8, SIZE, 128)), make((2, 32, SIZE), "float32")
    spec, arrays = ops.FmhaForward(causal=True), {}
    if has_functions:
        spec = spec.replace(
            score=lambda s, batch, head, query, key: 50 * lang.tanh(s / 50),
            mask=lambda batch, head, query, key, ids: ids[batch, query] == ids[batch, key],
        )
        arrays["ids"] = make((2, SIZE), "int32")
    if is_backward:
        return spec.backward(), [q, k, k, q, lse, q], arrays
    return spec, [q, k, k], {"lse": lse, **arrays}


CASES = {
    "plain": plain,
    "fused": fused,
    "attention": functools.partial(attention, has_functions=False, is_backward=False),
    "its backward": functools.partial(attention, has_functions=False, is_backward=True),
    "with functions": functools.partial(attention, has_functions=True, is_backward=False),
    "their backward": functools.partial(attention, has_functions=True, is_backward=True),
}


def on_gpu(shape: tuple[int, ...], dtype: str = "bfloat16", is_transposed: bool = False) -> object:
    import torch

    array = torch.randn(shape, device="cuda").to(getattr(torch, dtype))
    torch.cuda.synchronize()
    return array.T if is_transposed else array


def stand_in(shape: tuple[int, ...], dtype: str = "bfloat16", is_transposed: bool = False) -> object:
    return pt.TensorSpec(shape, dtype, (1, shape[0]) if is_transposed else None)


def seconds(target: str, name: str, cache: str) -> float:
    os.environ["PYTILE_CACHE_DIR"] = cache
    spec, operands, keywords = CASES[name](on_gpu if target == "gpu" else stand_in)
    start = time.perf_counter()
    if target == "gpu":
        import torch

        spec(*operands, **keywords)
        torch.cuda.synchronize()
    else:
        spec.replace(target=target).plan(*operands, **keywords).compile()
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
        for name in CASES:
            cold, warm = map(statistics.median, zip(*(cold_and_warm(target, name) for _ in range(RUNS))))
            print(f"{target:8}{name:15} cold {cold:.2f} s, warm {warm:.2f} s")
