"""Every function as two custom ops, one for each direction. recording.py gives the first its gradient."""

import ast
import functools
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.torch.derived.copies import copy_into
from pytile.torch.derived.forms import Flat, name_tensors
from pytile.torch.derived.passes import Passes, Request, passes_named
from pytile.torch.derived.rule import Made, Run
from pytile.torch.derived.running import Outlining, launch
from pytile.torch.tensors import refuse_forward_mode, refuse_mixed_devices

_SHARED_SCHEMA = "Tensor[] tensors, float[] floats, SymInt[] integers, str request"
read_spelt = functools.lru_cache(maxsize=4096)(ast.literal_eval)


def outlining(tensors: Sequence[Tensor]) -> Run:
    """A tensor with no axes may be a number on the host."""
    placed = [tensor for tensor in tensors if tensor.dim()] or tensors
    for tensor in placed:
        refuse_mixed_devices(placed[0], tensor, None)
    return Outlining(placed[0])


# ---- Forward ----


def others_kept(made: Made) -> list[Tensor]:
    """An op may not return a tensor twice."""
    return [kept for kept in made.kept.values() if not any(kept is result for result in made.results.values())]


def new_anchor(results: Sequence[Tensor]) -> Tensor:
    """A further result, with no elements, that the backward op takes. All else that it takes may require no gradient,
    and then a second gradient would be dropped, and not refused."""
    return results[0].new_empty(0, dtype=torch.float32)


def _list_assumptions(passes: Passes, request: Request, flat: Flat) -> tuple[object, ...]:
    """Those of a graph: which tensors are kept, which are read, and which gradients are one tensor."""
    run = outlining(flat.tensors)
    results, kept = passes.forward(request, flat, run)
    name, first = next(iter(results.items()))
    if not first.is_floating_point():
        return ()
    gradients = passes.backward(request, flat, kept, {name: first}, passes.latest_forward_version, run)
    tensors = [id(each) for each in (None, first, *gradients)]
    return tuple(kept), frozenset(passes.list_unread(request, flat)), tuple(map(tensors.index, tensors))


def _hold_graphs_to_their_trace(passes: Passes, request: Request, flat: Flat, is_traced: bool) -> None:
    """torch.compile cannot see what a spec's functions read. Kernels follow a change of that, but a graph cannot."""
    version = passes.latest_forward_version
    if is_traced:
        passes.assumptions.setdefault(request, set()).add(_list_assumptions(passes, request, flat))
    elif request not in passes.assumptions or passes.checked_versions.get(request) == version:
        return
    elif _list_assumptions(passes, request, flat) not in passes.assumptions[request]:
        raise SpecError(
            "something that the spec's functions read has changed since this graph was traced, and so has what their "
            "gradients need; pass a value that changes in the call, or call torch.compiler.reset() and compile again."
        )
    passes.checked_versions[request] = version


def _forward(flat: Flat, spelt: str, run: Run | None) -> tuple[list[Tensor], list[Tensor]]:
    request = Request(*read_spelt(spelt))
    passes = passes_named(request.name, is_for_a_graph=run is not None)
    # What the call brings for an output only says what that is like.
    written = (*passes.rule.result_names, *passes.rule.output_names)
    names = name_tensors(request.forms)
    tensors = [torch.empty_like(tensor) if name in written else tensor for name, tensor in zip(names, flat.tensors)]
    made = passes.forward(request, flat._replace(tensors=tensors), run)
    if request.wanted:
        _hold_graphs_to_their_trace(passes, request, flat, is_traced=run is not None)
    results = order_results(passes, request, made)
    return results, [*others_kept(made), new_anchor(results)]


def _run_forward(
    tensors: list[Tensor], floats: list[float], integers: list[int], request: str
) -> tuple[list[Tensor], list[Tensor]]:
    refuse_forward_mode()
    return _forward(Flat(tensors, floats, integers), request, None)


def _outline_forward(
    tensors: list[Tensor], floats: list[float], integers: list[int], request: str
) -> tuple[list[Tensor], list[Tensor]]:
    return _forward(Flat(tensors, floats, integers), request, outlining(tensors))


function_op = torch.library.custom_op(
    "pytile::function", _run_forward, mutates_args=(), schema=f"({_SHARED_SCHEMA}) -> (Tensor[], Tensor[])"
)
function_op.register_fake(_outline_forward)


def name_results(passes: Passes, request: Request, made: Made) -> list[str]:
    """The spec's own, and then the further outputs in the call's order."""
    further = [name for name, _ in request.forms if name in passes.rule.output_names]
    return [*(name for name in made.results if name not in further), *further]


def order_results(passes: Passes, request: Request, made: Made) -> list[Tensor]:
    return [made.results[name] for name in name_results(passes, request, made)]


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


def unmarked(marked: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
    earlier: list[Tensor | None] = [None, *grads]
    for gradient in marked:
        earlier.append(earlier[int(gradient.shape[1])] if gradient.dtype == torch.uint8 else gradient)
    return earlier[1 + len(grads) :]


def _backward(flat: Flat, spelt: str, kept: list[Tensor], grads: list[Tensor], names: str, run: Run) -> list[Tensor]:
    request, (kept_names, grad_names) = Request(*read_spelt(spelt)), read_spelt(names)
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
