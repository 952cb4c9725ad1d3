"""The cases of workloads.json, each with pytile's default spec and its peer."""

import functools
import json
import pathlib
import runpy
from collections.abc import Iterator

import problems
import torch
import torch.nn.functional as F
from measure import Case, within_tolerance
from problems import DIRECTIONS, Contraction, Conv, Permutation
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytile import lang, ops

WORKLOADS = json.loads(pathlib.Path(__file__).with_name("workloads.json").read_text())


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device=problems.DEVICE, dtype=dtype)


def matrix(rows: int, columns: int, layout: str) -> torch.Tensor:
    return randn(rows, columns) if layout == "r" else randn(columns, rows).T


def gemm_case(m: int, n: int, k: int, layout: str, spec: ops.Gemm | None = None) -> Case:
    a, b, spec = matrix(m, k, layout[0]), matrix(k, n, layout[1]), spec or ops.Gemm()
    out, theirs = matrix(m, n, layout[2]).fill_(torch.nan), matrix(m, n, layout[2])
    return Case(
        f"{m}x{n}x{k} {layout}",
        functools.partial(spec, a, b, out=out),
        {"cuBLAS": lambda: torch.matmul(a, b, out=theirs)},
        lambda e: within_tolerance(e, a.double() @ b.double(), a.double().abs() @ b.double().abs()),
        "without odd sizes" * (not (m | n | k) % 2),
    )


def gemm() -> Iterator[Case]:
    for case in WORKLOADS["gemm"]["cases"]:
        yield gemm_case(**case)


def unlisted() -> Iterator[Case]:
    for case in WORKLOADS["unlisted"]["cases"]:
        yield gemm_case(**case)


def fp8_case(m: int, n: int, k: int, **fields) -> Case:
    a, b = (x.to(torch.float8_e4m3fn) for x in (randn(m, k), randn(n, k).T))
    rows, columns = (torch.rand(shape, device=problems.DEVICE) + 0.5 for shape in [(m, 1), (1, n)])
    spec = ops.Gemm(epilogue=lambda c, rows, columns: c * rows * columns, **fields)

    def check(e: torch.Tensor) -> bool:
        exact = [f(a.double()) @ f(b.double()) * rows * columns for f in (torch.positive, torch.abs)]
        return within_tolerance(e, *exact, slack=2.0**-14)  # wgmma keeps fewer bits of fp8 products

    return Case(
        f"{m}x{n}x{k}",
        functools.partial(spec, a, b, rows=rows, columns=columns),
        {"torch._scaled_mm": lambda: torch._scaled_mm(a, b, rows, columns, out_dtype=torch.bfloat16)},
        check,
    )


def fp8() -> Iterator[Case]:
    for case in WORKLOADS["fp8"]["cases"]:
        yield fp8_case(**case)


def fused_formula(a, weight, bias, gate, residual):
    return F.gelu(F.linear(a, weight, bias), approximate="tanh") * gate + residual


def fused_function(c, bias, gate, residual):
    return lang.fast_gelu(c + bias) * gate + residual


def fused_case(m: int, n: int, k: int, spec: ops.Gemm | None = None) -> Case:
    inputs = a, weight, bias, gate, residual = randn(m, k), randn(n, k), randn(n), randn(m, n), randn(m, n)
    spec = (spec or ops.Gemm()).replace(epilogue=fused_function)
    compiled, b = torch.compile(fused_formula, dynamic=False), weight.T

    def check(e: torch.Tensor) -> bool:
        # GELU's slope is at most 1.13.
        magnitude = (a.double().abs() @ b.double().abs()) * 1.13 * gate.double().abs() + residual.double().abs()
        return within_tolerance(e, fused_formula(*(x.double() for x in inputs)), magnitude)

    return Case(
        f"{m}x{n}x{k}",
        functools.partial(spec, a, b, bias=bias, gate=gate, residual=residual),
        {"eager": lambda: fused_formula(*inputs), "torch.compile": lambda: compiled(*inputs)},
        check,
    )


def fused() -> Iterator[Case]:
    for case in WORKLOADS["fused"]["cases"]:
        yield fused_case(**case)


def contraction() -> Iterator[Case]:
    for case in WORKLOADS["contraction"]["cases"]:
        yield Contraction(case["spec"], case["sizes"], dtype="float16").case(case["spec"], "torch.einsum")


def conv_case(problem: Conv) -> Case:
    size = "x".join(map(str, problem.size))
    name = f"c{problem.c} k{problem.k} {size} f{problem.filter[0]} s{problem.stride} g{problem.groups}"
    order = "" if problem.order == "last" else ", channels first"
    return problem.case(f"{problem.direction} {name}{order}", "cuDNN", problem.direction)


def conv() -> Iterator[Case]:
    for direction in DIRECTIONS:
        for case in WORKLOADS["conv"]["cases"]:
            sizes = (case["n"], case["c"], case["k"], tuple(case["size"]), tuple(case["filter"]))
            geometry = {"stride": case["stride"], "padding": case["pad"], "groups": case["groups"]}
            yield conv_case(Conv(direction, *sizes, **geometry, dtype="float16"))


def permute_case(shape: list[int], axes: list[int], dtype: str) -> Case:
    problem = Permutation(tuple(shape), tuple(axes), dtype=dtype)
    case = problem.case(f"{'x'.join(map(str, shape))} {dtype} to {''.join(map(str, axes))}", "copy")
    [x], _ = problem.arguments()
    case.beside["PyTorch"] = lambda: x.permute(axes).contiguous()
    return case


def permute() -> Iterator[Case]:
    for case in WORKLOADS["permute"]["cases"]:
        yield permute_case(**case)


def example(name: str, file: str | None = None):
    """The kernel of that name, from the file that is named after it, or from `file`."""
    [path] = pathlib.Path(__file__).parents[1].glob(f"examples/*_{file or name}.py")
    return runpy.run_path(str(path))[name]


def softmax_case(rows: int = 16384, length: int = 4096, **options) -> Case:
    x, softmax = randn(rows, length), example("softmax").replace(**options)
    return Case(
        f"softmax {rows}x{length}",
        functools.partial(softmax, x),
        {"copy": x.clone},
        lambda y: within_tolerance(y, expected := x.double().softmax(1), expected),
        beside={"PyTorch": lambda: x.softmax(1)},
    )


def rmsnorm_case(rows: int = 16384, length: int = 4096, **options) -> Case:
    both, weight, rmsnorm = randn(2, rows, length), randn(length), example("rmsnorm").replace(**options)
    x, residual = both
    return Case(
        f"rmsnorm {rows}x{length}",
        functools.partial(rmsnorm, x, residual, weight),
        {"copy": both.clone},  # as many bytes: two matrices in, and two out
        lambda results: within_tolerance(
            results[0], expected := F.rms_norm(both.double().sum(0), [length], weight.double(), 1e-6), expected.abs()
        ),
        beside={"PyTorch": lambda: F.rms_norm(x + residual, [length], weight, 1e-6)},
    )


def attention_case(causal: bool, shape: tuple[int, ...] = (4, 32, 4096, 128)) -> Case:
    (q, k, v), attention = randn(3, *shape), example("attention")

    def pytorch(backend: SDPBackend, *arrays: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*arrays, is_causal=causal)

    def check(out: torch.Tensor) -> bool:
        """Head by head in float64. Each weight is rounded to bf16 before the second product."""
        heads = zip(*(x.flatten(0, 1)[:, None] for x in (out, q, k, v)))
        return all(
            within_tolerance(
                own, *(pytorch(SDPBackend.MATH, a.double(), b.double(), x.double()) for x in (c, c.abs())), 2.0**-8
            )
            for own, a, b, c in heads
        )

    return Case(
        f"attention {'x'.join(map(str, shape))}{', causal' * causal}",
        functools.partial(attention, q, k, v, causal=causal),
        {"flash": lambda: pytorch(SDPBackend.FLASH_ATTENTION, q, k, v)},
        check,
        beside={"cuDNN": lambda: pytorch(SDPBackend.CUDNN_ATTENTION, q, k, v)},
    )


def examples() -> Iterator[Case]:
    yield from (softmax_case(), rmsnorm_case(), attention_case(causal=False), attention_case(causal=True))


SUITES = {suite.__name__: suite for suite in (gemm, unlisted, fp8, fused, contraction, conv, permute, examples)}
