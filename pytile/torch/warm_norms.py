"""The quickest way for a plain norm whose kernel is loaded. A model that waits for the host makes many such calls."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pytile.torch.derived.passes import passes_of
from pytile.torch.derived.rows import NormRule
from pytile.torch.derived.running import NotWarm, launch, launch_if_warm
from pytile.torch.row_specs import function_named, spec_named
from pytile.torch.tensors import Context, bare_apply, is_autocasting, is_plain, needs_dispatcher, records_gradient

_NAMES = ("x", "weight", "bias")


class _Norm(NamedTuple):
    function: Callable[..., Tensor]
    rule: NormRule


class _Context(Context, Protocol):
    norm: _Norm


def _launch(norm: _Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """An entry serves one way of passing the arguments, so this is the way of the function's first call."""
    given = {name: each for name, each in zip(_NAMES, (x, weight, bias)) if each is not None}
    return launch_if_warm(norm.rule.spec, **given)


class WarmNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: _Norm) -> Tensor:
        out = _launch(norm, x, weight, bias)
        ctx.norm = norm
        ctx.save_for_backward(x, weight, bias)
        return out

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = dict(zip(_NAMES, ctx.saved_tensors))
        wanted = tuple([name for name, is_needed in zip(_NAMES, ctx.needs_input_grad) if is_needed])
        records = torch.is_grad_enabled()
        if records or not is_plain(grad):  # PyTorch has to see it
            with torch.enable_grad():
                out = ctx.norm.function(**arguments)
            found = torch.autograd.grad(out, [arguments[name] for name in wanted], grad, create_graph=records)
        else:
            found = launch(ctx.norm.rule.backward_spec(wanted), **arguments, d_out=grad)
        gradients = dict(zip(wanted, [found] if isinstance(found, Tensor) else found))
        return gradients.get("x"), gradients.get("weight"), gradients.get("bias"), None


_record = bare_apply(WarmNorm)


@functools.lru_cache(maxsize=256)
def _find_norm(who: str, eps: float) -> _Norm:
    rule = passes_of(spec_named(who, eps, None)).rule
    assert isinstance(rule, NormRule)
    return _Norm(function_named(who, eps, None), rule)


def normalize_if_warm(who: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor | None:
    """Along the last axis. An entry serves only the kinds of arguments that have passed a first call's checks."""
    second = x if weight is None else weight
    if needs_dispatcher(x, second, bias) or is_autocasting():
        return None
    try:
        if records_gradient(x, second, bias):
            return _record(x, weight, bias, _find_norm(who, eps))
        return _launch(_find_norm(who, eps), x, weight, bias)
    except NotWarm:
        return None
