"""The cases of workloads.json, each with pytile's default spec and its peer."""

import json
import pathlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from measure import Case, within_tolerance

from pytile import lang, ops

WORKLOADS = json.loads(pathlib.Path(__file__).with_name("workloads.json").read_text())


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def matrix(rows: int, columns: int, layout: str) -> torch.Tensor:
    return randn(rows, columns) if layout == "r" else randn(columns, rows).T


def gemm_case(m: int, n: int, k: int, layout: str, spec: ops.Gemm | None = None) -> Case:
    a, b, spec = matrix(m, k, layout[0]), matrix(k, n, layout[1]), spec or ops.Gemm()
    out, theirs = matrix(m, n, layout[2]).fill_(torch.nan), matrix(m, n, layout[2])
    return Case(
        f"{m}x{n}x{k} {layout}",
        lambda: spec(a, b, out=out),
        {"cuBLAS": lambda: torch.matmul(a, b, out=theirs)},
        lambda e: within_tolerance(e, a.double() @ b.double(), a.double().abs() @ b.double().abs()),
        "aligned, from 2048 cubed up" * (min(m, n, k) >= 2048 and not (m | n | k) % 128),
    )


def gemm() -> Iterator[Case]:
    for case in WORKLOADS["gemm"]["cases"]:
        yield gemm_case(**case)


def _fused_formula(a, weight, bias, gate, residual):
    return F.gelu(F.linear(a, weight, bias), approximate="tanh") * gate + residual


def fused_case(m: int, n: int, k: int, spec: ops.Gemm | None = None) -> Case:
    inputs = a, weight, bias, gate, residual = randn(m, k), randn(n, k), randn(n), randn(m, n), randn(m, n)
    spec = (spec or ops.Gemm()).replace(
        epilogue=lambda c, bias, gate, residual: lang.fast_gelu(c + bias) * gate + residual
    )
    compiled, b = torch.compile(_fused_formula, dynamic=False), weight.T

    def check(e: torch.Tensor) -> bool:
        # GELU's slope is at most 1.13.
        magnitude = (a.double().abs() @ b.double().abs()) * 1.13 * gate.double().abs() + residual.double().abs()
        return within_tolerance(e, _fused_formula(*(x.double() for x in inputs)), magnitude)

    return Case(
        f"{m}x{n}x{k}",
        lambda: spec(a, b, bias=bias, gate=gate, residual=residual),
        {"eager": lambda: _fused_formula(*inputs), "torch.compile": lambda: compiled(*inputs)},
        check,
    )


def fused() -> Iterator[Case]:
    for case in WORKLOADS["fused"]["cases"]:
        yield fused_case(**case)


SUITES = {"gemm": gemm, "fused": fused}
