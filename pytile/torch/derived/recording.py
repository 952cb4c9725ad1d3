"""What autograd keeps of a call, and how it gets the gradients: for the custom op, and for a quicker Function."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pytile.torch.derived.forms import Flat, name_tensors
from pytile.torch.derived.op import (
    function_backward_op,
    function_op,
    name_results,
    new_anchor,
    order_results,
    others_kept,
    outlining,
    read_spelt,
    unmarked,
)
from pytile.torch.derived.passes import Passes, Request, passes_named
from pytile.torch.derived.rule import Made
from pytile.torch.tensors import Context, are_plain, bare_apply


class _Unread(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


class _Recorded(NamedTuple):
    passes: Passes
    version: int
    request: Request
    numbers: Flat
    unread: Sequence[_Unread | None]  # for each of the call's tensors
    result_names: Sequence[str]
    kept_names: Sequence[str]


class _Context(Context, Protocol):
    recorded: _Recorded | None
    inputs: tuple[list[float], list[int], str]  # the op's further ones, where nothing was recorded

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _save(ctx: _Context, passes: Passes, request: Request, flat: Flat, made: Made, anchor: Tensor) -> None:
    has_gradients = any(result.is_floating_point() for result in made.results.values())
    names = name_tensors(request.forms)
    unread_names = passes.list_unread(request, flat) if has_gradients else names
    unread = [
        _Unread(each.shape, each.dtype) if name in unread_names else None for name, each in zip(names, flat.tensors)
    ]
    result_names = [str(name) for name in name_results(passes, request, made)]
    numbers = flat._replace(tensors=[])
    kept_names = [str(name) for name in made.kept]
    ctx.recorded = _Recorded(passes, passes.latest_forward_version, request, numbers, unread, result_names, kept_names)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        *(each for each, its in zip(flat.tensors, unread) if its is None), *made.kept.values(), anchor
    )


def _gradients(ctx: _Context, all_grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    assert ctx.recorded is not None
    passes, version, request, numbers, unread, result_names, kept_names = ctx.recorded
    grads: Mapping[str, Tensor] = {
        name: grad for name, grad in zip(result_names, all_grads) if grad is not None and grad.is_floating_point()
    }
    if not grads:
        return [None] * len(unread)
    saved, like = iter(ctx.saved_tensors), next(iter(grads.values()))
    tensors = [next(saved) if its is None else like.new_empty((), dtype=its.dtype).expand(its.shape) for its in unread]
    kept, listed = list(saved), list(grads.values())  # the anchor is last, and has no name
    if not torch.is_grad_enabled() and are_plain([*listed, *tensors, *kept]):
        return passes.backward(request, numbers._replace(tensors=tensors), dict(zip(kept_names, kept)), grads, version)
    names = repr((kept_names, list(grads)))
    return unmarked(function_backward_op(tensors, *numbers[1:], repr(tuple(request)), kept, listed, names), listed)


def _save_for_op(
    ctx: _Context, inputs: tuple[list[Tensor], list[float], list[int], str], output: tuple[list[Tensor], list[Tensor]]
) -> None:
    flat, request, (results, others) = Flat(*inputs[:3]), Request(*read_spelt(inputs[3])), output
    if any(each.requires_grad and not is_wanted for each, is_wanted in zip(flat.tensors, request.requires_grad)):
        ctx.recorded, ctx.inputs = None, inputs[1:]
        ctx.save_for_backward(*flat.tensors)
        return
    # An op returns no names, so they come from an outline of the same call.
    passes = passes_named(request.name)
    outline = passes.forward(request, flat, outlining(flat.tensors))
    outlined = [*order_results(passes, request, outline), *others_kept(outline)]
    real = {id(stand_in): tensor for stand_in, tensor in zip(outlined, [*results, *others])}
    made = Made(*({name: real[id(each)] for name, each in named.items()} for named in outline))
    _save(ctx, passes, request, flat, made, anchor=others[-1])
    ctx.mark_non_differentiable(*others[:-1])


def _gradients_by_running_again(ctx: _Context, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For a graph that was traced without a gradient that is now required, and so has kept too little."""
    floats, integers, spelt = ctx.inputs
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [each.view_as(each) for each in ctx.saved_tensors]  # one that was passed twice has two gradients
        request = Request(*read_spelt(spelt))._replace(requires_grad=tuple(each.requires_grad for each in tensors))
        results = function_op(tensors, floats, integers, repr(tuple(request)))[0]
    results, used = zip(*((result, grad) for result, grad in zip(results, grads) if result.requires_grad))
    sources = [each for each in tensors if each.requires_grad]
    found = iter(torch.autograd.grad(results, sources, used, create_graph=records, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in tensors]


def _backward_of_op(ctx: _Context, grads: Sequence[Tensor | None], _: object) -> tuple[object, ...]:
    gradients = _gradients(ctx, grads) if ctx.recorded else _gradients_by_running_again(ctx, grads)
    # PyTorch takes an empty list of numbers for one of tensors, and wants a list of gradients for it.
    return gradients, *([] if isinstance(need, list) else None for need in ctx.needs_input_grad[1:])


function_op.register_autograd(_backward_of_op, setup_context=_save_for_op)


class Function(torch.autograd.Function):
    """For calls that PyTorch need not see."""

    @staticmethod
    def forward(ctx: _Context, request: Request, numbers: Flat, *tensors: Tensor) -> tuple[Tensor, ...]:
        passes, flat = passes_named(request.name), numbers._replace(tensors=list(tensors))
        made = passes.forward(request, flat)
        results = order_results(passes, request, made)
        anchor = new_anchor(results)
        _save(ctx, passes, request, flat, made, anchor)
        return *results, anchor

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads)


record = bare_apply(Function)
