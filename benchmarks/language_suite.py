"""Kernels as a user writes them, from the examples, beside what PyTorch would run."""

import contextlib
import functools
import pathlib
import re
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from measure import Case, within_tolerance
from suites import example, randn

DEFAULT_TILE, WIDE_TILE = (128, 128, 64), (128, 256, 64)
MATMULS = [(4096, 4096, 4096), (2048, 2048, 2048), (8192, 8192, 8192), (3000, 5000, 1000), (16384, 3072, 768)]
SWIGLUS = [(4096, 14336, 4096), (8192, 8192, 2048), (16384, 2048, 768), (32, 14336, 4096), (1100, 4096, 4096)]


def matmul_case(m: int, n: int, k: int, tile: tuple[int, int, int], dtype: torch.dtype = torch.bfloat16) -> Case:
    a, b = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype)
    out, theirs = randn(m, n, dtype=dtype).fill_(torch.nan), randn(m, n, dtype=dtype)
    return Case(
        f"matmul {m}x{n}x{k} {str(dtype).removeprefix('torch.')}, tile {tile[0]}x{tile[1]}",
        functools.partial(example("matmul"), a, b, out, tile=tile),
        {"cuBLAS": lambda: torch.matmul(a, b.T, out=theirs)},
        lambda e: within_tolerance(e, a.double() @ b.double().T, a.double().abs() @ b.double().abs().T),
        f"matmul, tile {tile[0]}x{tile[1]}",
    )


def swiglu_case(m: int, n: int, k: int) -> Case:
    x, gate, up = randn(m, k), randn(n, k) / k**0.5, randn(n, k) / k**0.5

    def check(result: torch.Tensor) -> bool:
        gated, linear = (x.double() @ weight.double().T for weight in (gate, up))
        gate_size, up_size = (x.double().abs() @ weight.double().abs().T for weight in (gate, up))
        return within_tolerance(result, F.silu(gated) * linear, 1.1 * gate_size * linear.abs() + up_size * gated.abs())

    return Case(
        f"SwiGLU {m}x{n}x{k}",
        functools.partial(example("swiglu"), x, gate, up),
        {"eager": lambda: F.silu(x @ gate.T) * (x @ up.T)},
        check,
        "SwiGLU",
    )


def language() -> Iterator[Case]:
    for tile in (DEFAULT_TILE, WIDE_TILE):
        yield matmul_case(*MATMULS[0], tile, torch.float16)
        for sizes in MATMULS:
            yield matmul_case(*sizes, tile)
    for sizes in SWIGLUS:
        yield swiglu_case(*sizes)


def tutorial() -> Iterator[Case]:
    """The four GEMMs of docs/tutorial.md, from its own code."""
    page = pathlib.Path(__file__).parents[1] / "docs" / "tutorial.md"
    names = {"__name__": "tutorial"}
    with contextlib.redirect_stdout(None):
        exec("".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())), names)
    a, b, out, theirs = (randn(4096, 4096, dtype=torch.float16) for _ in range(4))
    for name in ("first", "second", "third", "fourth"):
        yield Case(
            name,
            functools.partial(names[name], a, b, out.fill_(torch.nan)),
            {"cuBLAS": lambda: torch.matmul(a, b, out=theirs)},
            lambda e: within_tolerance(e, a.double() @ b.double(), a.double().abs() @ b.double().abs()),
        )


SUITES = {"language": language, "tutorial": tutorial}
