"""Every function as two custom ops, one for each direction, and as a quicker Function."""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.torch.derived.copies import copy_into
from pytile.torch.derived.forms import Flat, name_tensors
from pytile.torch.derived.passes import Passes, Request, passes_named
from pytile.torch.derived.rule import Made, Run
from pytile.torch.derived.running import Outlining, launch
from pytile.torch.tensors import Context, are_plain, bare_apply, refuse_forward_mode, refuse_mixed_devices

_SHARED_SCHEMA = "Tensor[] tensors, float[] floats, SymInt[] integers, str request"
_read = functools.lru_cache(maxsize=4096)(ast.literal_eval)


def _outlining(tensors: Sequence[Tensor]) -> Run:
    """A tensor with no axes may be a number on the host."""
    placed = [tensor for tensor in tensors if tensor.dim()] or tensors
    for tensor in placed:
        refuse_mixed_devices(placed[0], tensor, None)
    return Outlining(placed[0])


# ---- Forward ----


def _others_kept(made: Made) -> list[Tensor]:
    """An op may not return a tensor twice."""
    return [kept for kept in made.kept.values() if not any(kept is result for result in made.results.values())]


def _new_anchor(results: Sequence[Tensor]) -> Tensor:
    """A further result, with no elements, that the backward op takes. All else that it takes may require no gradient,
    and then a second gradient would be dropped, and not refused."""
    return results[0].new_empty(0, dtype=torch.float32)


def _forward(flat: Flat, spelt: str, run: Run | None) -> tuple[list[Tensor], list[Tensor]]:
    request = Request(*_read(spelt))
    passes = passes_named(request.name, is_for_a_graph=run is not None)
    # What the call brings for an output only says what that is like.
    written = (*passes.rule.result_names, *passes.rule.output_names)
    names = name_tensors(request.forms)
    tensors = [torch.empty_like(tensor) if name in written else tensor for name, tensor in zip(names, flat.tensors)]
    made = passes.forward(request, flat._replace(tensors=tensors), run)
    results = order_results(passes, request, made)
    return results, [*_others_kept(made), _new_anchor(results)]


def _run_forward(
    tensors: list[Tensor], floats: list[float], integers: list[int], request: str
) -> tuple[list[Tensor], list[Tensor]]:
    refuse_forward_mode()
    return _forward(Flat(tensors, floats, integers), request, None)


def _outline_forward(
    tensors: list[Tensor], floats: list[float], integers: list[int], request: str
) -> tuple[list[Tensor], list[Tensor]]:
    return _forward(Flat(tensors, floats, integers), request, _outlining(tensors))


function_op = torch.library.custom_op(
    "pytile::function", _run_forward, mutates_args=(), schema=f"({_SHARED_SCHEMA}) -> (Tensor[], Tensor[])"
)
function_op.register_fake(_outline_forward)


def _name_results(passes: Passes, request: Request, made: Made) -> list[str]:
    """The spec's own, and then the further outputs in the call's order."""
    further = [name for name, _ in request.forms if name in passes.rule.output_names]
    return [*(name for name in made.results if name not in further), *further]


def order_results(passes: Passes, request: Request, made: Made) -> list[Tensor]:
    return [made.results[name] for name in _name_results(passes, request, made)]


# ---- Backward ----
#
# An op may return neither None, nor an argument, nor one tensor twice. In their place it returns a mark: bytes of the
# shape [0, n], for the n-th of None, the results' gradients, and the gradients before it.


def _marked(run: Run, gradients: Sequence[Tensor | None], grads: Sequence[Tensor]) -> list[Tensor]:
    earlier: list[Tensor | None] = [None, *grads]
    marked = []
    for gradient in gradients:
        same = [position for position, other in enumerate(earlier) if other is gradient]
        if same:
            marked.append(grads[0].new_empty((0, same[0]), dtype=torch.uint8))
        elif any(other is not None and torch._C._is_alias_of(gradient, other) for other in earlier):
            marked.append(copy_into(run, gradient, torch.empty_like(gradient)))
        else:
            marked.append(gradient)
        earlier.append(gradient)
    return marked


def _unmarked(marked: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
    earlier: list[Tensor | None] = [None, *grads]
    for gradient in marked:
        earlier.append(earlier[int(gradient.shape[1])] if gradient.dtype == torch.uint8 else gradient)
    return earlier[1 + len(grads) :]


def _backward(flat: Flat, spelt: str, kept: list[Tensor], grads: list[Tensor], names: str, run: Run) -> list[Tensor]:
    request, (kept_names, grad_names) = Request(*_read(spelt)), _read(names)
    passes = passes_named(request.name)
    named = dict(zip(kept_names, kept)), dict(zip(grad_names, grads))
    return _marked(run, passes.backward(request, flat, *named, passes.latest_forward_version, run), grads)


def _run_backward(
    tensors: list[Tensor],
    floats: list[float],
    integers: list[int],
    request: str,
    kept: list[Tensor],
    grads: list[Tensor],
    names: str,
) -> list[Tensor]:
    return _backward(Flat(tensors, floats, integers), request, kept, grads, names, launch)


def _outline_backward(
    tensors: list[Tensor],
    floats: list[float],
    integers: list[int],
    request: str,
    kept: list[Tensor],
    grads: list[Tensor],
    names: str,
) -> list[Tensor]:
    return _backward(Flat(tensors, floats, integers), request, kept, grads, names, Outlining(grads[0]))


def _refuse_second_gradients(*_: object) -> NoReturn:
    raise SpecError(
        "pytile.torch.function has no second gradients; detach its gradients before you differentiate again."
    )


function_backward_op = torch.library.custom_op(
    "pytile::function_backward",
    _run_backward,
    mutates_args=(),
    schema=f"({_SHARED_SCHEMA}, Tensor[] kept, Tensor[] grads, str names) -> Tensor[]",
)
function_backward_op.register_fake(_outline_backward)
function_backward_op.register_autograd(_refuse_second_gradients)


# ---- Autograd ----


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
    result_names = [str(name) for name in _name_results(passes, request, made)]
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
    return _unmarked(function_backward_op(tensors, *numbers[1:], repr(tuple(request)), kept, listed, names), listed)


def _save_for_op(
    ctx: _Context, inputs: tuple[list[Tensor], list[float], list[int], str], output: tuple[list[Tensor], list[Tensor]]
) -> None:
    flat, request, (results, others) = Flat(*inputs[:3]), Request(*_read(inputs[3])), output
    if any(each.requires_grad and not is_wanted for each, is_wanted in zip(flat.tensors, request.requires_grad)):
        ctx.recorded, ctx.inputs = None, inputs[1:]
        ctx.save_for_backward(*flat.tensors)
        return
    # An op returns no names, so they come from an outline of the same call.
    passes = passes_named(request.name)
    outline = passes.forward(request, flat, _outlining(flat.tensors))
    outlined = [*order_results(passes, request, outline), *_others_kept(outline)]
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
        request = Request(*_read(spelt))._replace(requires_grad=tuple(each.requires_grad for each in tensors))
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
        anchor = _new_anchor(results)
        _save(ctx, passes, request, flat, made, anchor)
        return *results, anchor

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads)


record = bare_apply(Function)
