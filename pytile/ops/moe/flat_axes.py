"""Binds any number of axes that a kernel sees as one, in row-major order."""

import math
from collections.abc import Sequence

import pytile as pt
from pytile.ops.axes import runs


def bind_flat_axes(
    name: str, shape: Sequence[int], layouts: Sequence[pt.ArrayLayout]
) -> tuple[dict[str, int], list[list[int | None]]]:
    """The sizes and each array's strides, for as few axes as can stand for `shape`, with which the arrays start.

    Contiguous arrays get one axis, `name`, so they share a kernel whatever their rank.
    """
    lengths = dict(enumerate(shape))
    strides = [dict(enumerate(layout.used_strides)) for layout in layouts]
    count = math.prod(shape)
    if count <= 1:
        return {name: count}, [[None] for _ in layouts]
    merged = runs(lengths, lengths, strides)
    names = [name] if len(merged) == 1 else [f"{name}{at}" for at in range(len(merged))]
    sizes = {axis_name: math.prod(lengths[axis] for axis in run) for axis_name, run in zip(names, merged)}
    return sizes, [[own[run[-1]] for run in merged] for own in strides]
