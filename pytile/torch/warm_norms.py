"""The quickest way for a plain norm whose kernel is loaded. A model that waits for the host makes many such calls."""

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pytile.kernel.entry import NO_ENTRY
from pytile.kernel.spec import run_if_warm
from pytile.torch.derived.passes import passes_of
from pytile.torch.derived.rows import NormRule
from pytile.torch.derived.running import launch
from pytile.torch.row_specs import function_named, spec_named
from pytile.torch.tensors import Context, bare_apply, is_autocasting, is_plain, needs_dispatcher

_NAMES = ("x", "weight", "bias")


class _Context(Context, Protocol):
    function: Callable[..., Tensor]
    rule: NormRule


class WarmNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        done: tuple[Tensor, Callable[..., Tensor], NormRule],
    ) -> Tensor:
        out, ctx.function, ctx.rule = done
        ctx.save_for_backward(x, weight, bias)
        return out

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = dict(zip(_NAMES, ctx.saved_tensors))
        wanted = tuple([name for name, is_needed in zip(_NAMES, ctx.needs_input_grad) if is_needed])
        records = torch.is_grad_enabled()
        if records or not is_plain(grad):  # PyTorch has to see it
            with torch.enable_grad():
                out = ctx.function(**arguments)
            found = torch.autograd.grad(out, [arguments[name] for name in wanted], grad, create_graph=records)
        else:
            found = launch(ctx.rule.backward_spec(wanted), **arguments, d_out=grad)
        gradients = dict(zip(wanted, [found] if isinstance(found, Tensor) else found))
        return gradients.get("x"), gradients.get("weight"), gradients.get("bias"), None


_record = bare_apply(WarmNorm)


@functools.lru_cache(maxsize=256)
def _function_and_rule(who: str, eps: float) -> tuple[Callable[..., Tensor], NormRule]:
    function, rule = function_named(who, eps, None), passes_of(spec_named(who, eps, None)).rule
    assert isinstance(rule, NormRule)
    return function, rule


def normalize_if_warm(who: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor | None:
    """Along the last axis. An entry serves only the kinds of arguments that have passed a first call's checks."""
    if needs_dispatcher(x, x if weight is None else weight, bias) or is_autocasting():
        return None
    function, rule = _function_and_rule(who, eps)
    out = run_if_warm(rule.spec, (x,), {"weight": weight, "bias": bias})
    if out is NO_ENTRY:
        return None
    is_required = any([each is not None and each.requires_grad for each in (x, weight, bias)])
    return _record(x, weight, bias, (out, function, rule)) if is_required and torch.is_grad_enabled() else out
