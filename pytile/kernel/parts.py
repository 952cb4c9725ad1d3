"""From an operator's view of a wrapper to views of its arrays, and in a trace back again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import attrs
import numpy as np

from pytile.core.errors import RaceError, SpecError
from pytile.core.index import Index
from pytile.ir import ops
from pytile.ir.program import Limit, Program
from pytile.ir.values import Tensor
from pytile.ir.walk import walk
from pytile.kernel.arguments import Arguments, wrappers_in
from pytile.kernel.binding import Binding, View, WrappedView, wrapped_in
from pytile.kernel.names import Part, part_name
from pytile.kernel.wrappers import GatheredForm, Wrapped, WrappedLayout
from pytile.lang.view import TensorView, source_of, tensor_of
from pytile.layout.descriptor import make_naive_tensor_descriptor

T = TypeVar("T")


def parts_of(name: str, named: Mapping[str, T]) -> dict[str, T]:
    """The values that belong to one wrapper, by the names of its parts."""
    return {key.part: value for key, value in named.items() if isinstance(key, Part) and key.wrapper_name == name}


def _wrapped_view(who: str, name: str, view: View, wrapped: Wrapped) -> WrappedView:
    tags, title = wrapped.form.describe(wrapped.layouts).strides, wrapped.form.title
    if view.role != "input" and wrapped.is_preshuffled:
        raise SpecError(f"{name} is a {title}, which {who} cannot write; pass a plain array, such as its unshuffle().")
    if view.role != "input" and wrapped.form != GatheredForm(None):
        raise SpecError(f"{name} is a quantized array, which {who} cannot write; see ep.QuantizeOp.")
    if not all(not stride or stride in tags for stride in view.strides):
        raise SpecError(f"{name} is a {title}, whose axes {who} would have to merge or cut; pass a plain array.")
    along = tuple(tags.index(stride) if stride else None for stride in view.strides)
    contiguous = tags.index(1) if 1 in tags else None
    return WrappedView(name, wrapped.form, view.axes, along, contiguous, view.role)


def with_parts(who: str, binding: Binding, given: Arguments) -> Binding:
    """An operator's binding, with a view of each array of a wrapper in place of the view of that wrapper."""
    wrappers = wrappers_in(given)
    if not wrappers or not isinstance(binding, Binding):
        return binding
    sizes, views, results, wrapped = dict(binding.sizes), {}, {}, []
    for name, view in binding.views.items():
        if not isinstance(view.layout, WrappedLayout):
            views[name] = view
            continue
        wrapped.append(_wrapped_view(who, name, view, wrappers[name]))
        for part, layout in wrappers[name].layouts.items():
            axes = [f"{name}_{part}_length{axis}" for axis in range(len(layout.shape))]
            sizes |= zip(axes, layout.shape)
            is_written = view.role != "input" and part == "array"  # but perhaps not in every row
            stored = wrappers[name].form.as_stored(part, layout)
            views[part_name(name, part)] = View(stored, axes, role="update" if is_written else "input")
    for name, layout in binding.results.items():
        own = part_name(name, "array") if isinstance(layout, WrappedLayout) else name
        results[own] = views[own].layout if own != name else layout
    in_place = [pair for pair in binding.in_place if set(pair) <= views.keys()]
    return attrs.evolve(binding, sizes=sizes, views=views, results=results, in_place=in_place, wrapped=tuple(wrapped))


def view_of(wrapped: WrappedView, lengths: Sequence[Index], stored: Mapping[str, TensorView]) -> TensorView:
    """As the operator has bound it, whose axes have these lengths."""
    whole = wrapped.form.make_view(wrapped.name, parts_of(wrapped.name, stored))
    source = source_of(whole)
    assert source is not None
    descriptor = make_naive_tensor_descriptor(lengths, [0 if at is None else source.tags[at] for at in wrapped.along])
    stand_in = attrs.evolve(tensor_of(whole), name=wrapped.name, role=wrapped.role)
    return attrs.evolve(whole, memory=stand_in, descriptor=descriptor)


def limits_of(wrapped: WrappedView, view: TensorView, stored: Mapping[str, TensorView]) -> Iterator[Limit]:
    """Binding has seen to these, but an exported launcher is given each length apart."""
    parts = parts_of(wrapped.name, stored)
    whole = wrapped.form.make_view(wrapped.name, parts)
    for axis, length, at in zip(wrapped.axes, view.shape, wrapped.along):
        if at is not None:
            reason = f"{axis} is {{}} more than the arrays of {wrapped.name} hold; set their lengths too."
            yield Limit(length - whole.shape[at], 0, reason)
    yield from wrapped.form.list_limits(wrapped.name, parts)


def checked_stand_ins(binding: Binding, given: Arguments, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Checks the wrappers' host arrays. Gives for each wrapper an array of zeros that has its shape, and no memory."""
    stand_ins = {}
    for wrapped in wrapped_in(binding):
        name, form = wrapped.name, wrapped.form
        form.check_values(name, parts_of(name, arrays), wrapped.role != "input")
        layout = form.describe(wrappers_in(given)[name].layouts)
        stand_ins[name] = np.broadcast_to(np.zeros((), layout.dtype), layout.shape)
    return stand_ins


def check_scattered_rows(binding: Binding, program: Program, arrays: Mapping[str, np.ndarray]) -> None:
    """For the simulator, which by itself would miss a repeated row wherever one thread happens to write both."""
    written = [wrapped.name for wrapped in wrapped_in(binding) if wrapped.role != "input"]
    for name in written:
        whole, rows = part_name(name, "array"), arrays[part_name(name, "rows")]
        values, counts = np.unique(rows[(rows >= 0) & (rows < len(arrays[whole]))], return_counts=True)
        repeated = values[counts > 1]
        if len(repeated) and any(store.combine == "set" for store in _stores_to(whole, program)):
            first, second, *_ = np.flatnonzero(rows == repeated[0])
            raise RaceError(
                f"{name}.rows[{first}] and {name}.rows[{second}] are both {repeated[0]}, and nothing orders the two "
                "writes of that row; pass each row once, or store by ep.StoreOp('atomic_add')."
            )


def _stores_to(name: str, program: Program) -> Iterator[ops.Store]:
    every_op = (op for launch in program.launches for op in walk(launch.body))
    stores = (op for op in every_op if isinstance(op, ops.Store) and isinstance(op.access.memory, Tensor))
    return (store for store in stores if store.access.memory.name == name)


def wrapped_values(binding: Binding, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For a reference: the array that each wrapper stands for."""
    return {wrapped.name: wrapped.form.compute(parts_of(wrapped.name, values)) for wrapped in wrapped_in(binding)}
