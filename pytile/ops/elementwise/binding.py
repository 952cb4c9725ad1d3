"""Sees arrays that broadcast against one another by as few common axes as can be."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pytile as pt
from pytile.ops.axes import runs, step_of

Strides = Mapping[int, int | None]


class Roles(NamedTuple):
    """The binding's constants. Axes are named by their sizes, slowest first, and inputs have them all."""

    inputs: tuple[str, ...]  # arrays and numbers
    axes: tuple[str, ...]
    kept: tuple[tuple[str, tuple[str, ...]], ...]  # each output, and its axes; it is summed over the others
    refuses_floats: bool = False  # the result is of integers only since the inputs are


def broadcast_shape(who: str, layouts: Mapping[str, pt.ArrayLayout]) -> tuple[int, ...]:
    rank = max((len(layout.shape) for layout in layouts.values()), default=0)
    shape, givers = [1] * rank, [""] * rank
    for name, layout in layouts.items():
        for axis, length in enumerate(layout.shape, rank - len(layout.shape)):
            if length == 1:
                continue
            if not givers[axis]:
                shape[axis], givers[axis] = length, name
            elif shape[axis] != length:
                other = givers[axis]
                raise pt.SpecError(
                    f"{who}: {other} has the shape {layouts[other].shape} and {name} has {layout.shape}, which do not "
                    "broadcast; counted from the right, make each pair of lengths equal, or one of it 1."
                )
    return tuple(shape)


def memory_order(shape: Sequence[int], layouts: Sequence[pt.ArrayLayout]) -> list[int]:
    """The axes, slowest first, as they lie in the first array that has the whole shape."""
    for layout in layouts:
        is_whole = len(layout.shape) == len(shape) and layout.shape == tuple(shape)
        if is_whole and all(stride is None or stride != 0 for stride in layout.used_strides):
            strides = layout.used_strides
            moving = [axis for axis, stride in enumerate(strides) if stride is not None]
            ordered = iter(sorted(moving, key=lambda axis: step_of(strides[axis]), reverse=True))
            return [next(ordered) if axis in moving else axis for axis in range(len(shape))]
    return list(range(len(shape)))


def dense_like(layout: pt.ArrayLayout, order: Sequence[int]) -> pt.TensorSpec:
    """Of the layout's shape and dtype, with its axes in this order in memory."""
    packed = pt.ArrayLayout.of(pt.TensorSpec([layout.shape[axis] for axis in order], layout.dtype)).strides
    return pt.TensorSpec(layout.shape, layout.dtype, tuple(packed[order.index(axis)] for axis in range(len(order))))


def _is_summed(layout: pt.ArrayLayout, shape: Sequence[int], axis: int) -> bool:
    own_axis = axis - len(shape) + len(layout.shape)
    return own_axis < 0 or bool(layout.shape[own_axis] == 1)


def _joined_axes(
    shape: Sequence[int], order: Sequence[int], strides: Sequence[Strides], outputs: Sequence[pt.ArrayLayout]
) -> list[list[int]]:
    """Runs of axes that every array steps through as one, that each output keeps or sums whole, and that fit a size."""
    joined: list[list[int]] = []
    for run in runs(order, dict(enumerate(shape)), strides):
        length, last_sums = 1, None
        for axis in run:
            sums = [_is_summed(layout, shape, axis) for layout in outputs]
            length *= shape[axis]
            if sums == last_sums and length <= pt.MAX_SIZE:
                joined[-1].append(axis)
            else:
                joined.append([axis])
                length, last_sums = shape[axis], sums
    return joined


def bind_map(
    shape: Sequence[int],
    inputs: Mapping[str, pt.ArrayLayout | None],
    outputs: Mapping[str, pt.ArrayLayout],
    returns_list: bool = False,
) -> pt.Binding:
    """All the arrays broadcast to `shape`. An input of None is a number."""
    arrays = {name: layout for name, layout in inputs.items() if layout is not None}
    layouts = {**outputs, **arrays}
    strides = {name: dict(enumerate(pt.broadcast_strides(name, layout, shape))) for name, layout in layouts.items()}
    order = memory_order(shape, list(layouts.values()))
    joined = _joined_axes(shape, order, list(strides.values()), list(outputs.values()))

    sizes, fastest = {}, {}
    for number, run in enumerate(joined):
        name = f"axis{number}"
        sizes[name], fastest[name] = 1, run[-1]
        for axis in run:
            sizes[name] *= shape[axis]

    views = {
        name: pt.View(layout, sizes, [strides[name][axis] for axis in fastest.values()])
        for name, layout in arrays.items()
    }
    kept = {}
    for name, layout in outputs.items():
        kept[name] = tuple(size for size, axis in fastest.items() if not _is_summed(layout, shape, axis))
        views[name] = pt.View(layout, kept[name], [strides[name][fastest[size]] for size in kept[name]], "output")
    whole = [name for name in outputs if len(kept[name]) == len(sizes)]
    return pt.Binding(
        sizes,
        views,
        outputs,
        scalars=[name for name in inputs if name not in arrays],
        constants=Roles(tuple(inputs), tuple(sizes), tuple(kept.items())),
        in_place=[(source, output) for source in arrays for output in whole],
        returns_list=returns_list,
    )
