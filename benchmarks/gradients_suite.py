"""Derived gradients: the fused layer of workloads.json, forward and backward."""

import functools
from collections.abc import Callable, Iterator

import torch
from measure import Case, roughly_equal
from suites import WORKLOADS, fused_formula, fused_function, randn
from torch import Tensor

import pytile.torch
from pytile import ops

TOLERANCE = 0.01  # of a vector's length; a rounding to bf16 moves one by about 0.0017, and the few on the way add up
_layer = pytile.torch.function(ops.Gemm(epilogue=fused_function))


def _by_pytile(a: Tensor, weight: Tensor, bias: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    return _layer(a, weight.T, bias=bias, gate=gate, residual=residual)


def _with_backward(layer: Callable[..., Tensor], leaves: list[Tensor], grad: Tensor) -> list[Tensor]:
    result = layer(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, grad)]


def gradients_case(m: int, n: int, k: int) -> Case:
    leaves = [each.requires_grad_() for each in (randn(m, k), randn(n, k) / k**0.5, randn(n), randn(m, n), randn(m, n))]
    grad, compiled = randn(m, n), torch.compile(fused_formula, dynamic=False)
    expected = _with_backward(
        fused_formula, [each.detach().double().requires_grad_() for each in leaves], grad.double()
    )

    def check(results: list[Tensor]) -> bool:
        return all(roughly_equal(*pair, tolerance=TOLERANCE) for pair in zip(results, expected, strict=True))

    ours, *peers = (
        functools.partial(_with_backward, each, leaves, grad) for each in (_by_pytile, compiled, fused_formula)
    )
    return Case(
        f"{m}x{n}x{k}", ours, dict(zip(["torch.compile", "eager"], peers)), check, check_peer=check, host_seconds=2e-3
    )


def gradients() -> Iterator[Case]:
    for case in WORKLOADS["fused"]["cases"]:
        yield gradients_case(**case)


SUITES = {"gradients": gradients}
