"""Tells when a descriptor is what TMA's im2col mode reads: pixels that sweep an image, by taps and channels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytile.core.index import Index, minimum, multiple_of, same, select
from pytile.ir.values import Sweep
from pytile.lang.view import TensorView
from pytile.layout.affine import Part, affine_form
from pytile.layout.transforms import make_merge_transform

_BITS = {1: 16, 2: 8, 3: 5}  # of a corner or a tap, by the number of spatial axes
_LONGEST_STEP = 8


class Mapping(NamedTuple):
    """A tensor map's fields, and a function from a window's origin to the coordinates of a copy."""

    lengths: tuple[Any, ...]
    strides: tuple[Any, ...]
    box: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    coordinates: Callable[[Sequence[Any]], tuple[Index, ...]]


def _along(axis: int, parts: Sequence[Part], coordinate: Any) -> Any:
    """How far a dimension's coordinate moves along one memory axis."""
    digits = make_merge_transform([part.length for part in parts]).lower([coordinate])
    return sum(digit * part.step for digit, part in zip(digits, parts) if part.axis == axis)


def im2col(view: TensorView, box: Sequence[int], contiguous: int) -> Mapping | str:
    """The mapping for a 2-D box whose `contiguous` axis runs along the channels; or why there is none."""
    form, no = affine_form(view.descriptor), "its descriptor is neither strided nor a convolution's"
    if form is None:
        return no
    pixel_at, channel_at = len(view.shape) - 1 - contiguous, len(view.shape) - 2 + contiguous
    (image, *space), channel = form.dimensions[pixel_at], form.dimensions[channel_at][-1]
    order: list[Any] = [part.axis for part in (channel, *reversed(space), image)]
    others = [part for at, parts in enumerate(form.dimensions) for part in parts if at != pixel_at]
    constants = [*form.starts, *(x for part in (*space, *others) for x in (part.length, part.step))]
    if (
        len(space) not in _BITS
        or None in order
        or sorted(order) != list(range(len(form.lengths)))
        or not all(isinstance(x, int) for x in (*constants, *(form.lengths[axis] for axis in order[:-1])))
        or not all(map(same, (image.step, form.starts[order[-1]], channel.step, form.strides[order[0]]), (1, 0, 1, 1)))
        or any(part.axis == image.axis for part in others)
    ):
        return no
    per_16_bytes = 16 // view.dtype.itemsize
    if channel.length % box[contiguous] or form.starts[order[0]] % per_16_bytes:
        return f"a box of {box[contiguous]} channels would straddle the {channel.length} of one tap"
    strides = [1, *(per_16_bytes if same(form.lengths[axis], 1) else form.strides[axis] for axis in order[1:])]
    if any(same(stride, 0) or multiple_of(stride) % per_16_bytes for stride in strides[1:]):
        return "a stride is 0, or not a multiple of 16 bytes"
    sweeps, reach = [], 1 << _BITS[len(space)]
    for part, axis in zip(reversed(space), order[1:]):
        spans = [(other.length - 1) * other.step for other in others if other.axis == axis]
        lower = form.starts[axis] + sum(span for span in spans if span < 0)
        upper = lower + (part.length - 1) * part.step - (form.lengths[axis] - 1)
        corners_fit = all(-reach <= 2 * corner < reach for corner in (lower, upper))
        if not (corners_fit and sum(map(abs, spans)) < reach and 1 <= part.step <= _LONGEST_STEP):
            return "its padding, filter or stride is too large for im2col"
        sweeps.append(Sweep(lower, upper, part.step))

    def coordinates(start: Sequence[Any]) -> tuple[Index, ...]:
        # Past the last tap, the taps stay in range and the channel leaves it, which reads zeros.
        end = math.prod(part.length for part in form.dimensions[channel_at])
        rest = [
            (parts, minimum(x, end - box[contiguous]) if at == channel_at else x)
            for at, (parts, x) in enumerate(zip(form.dimensions, start))
            if at != pixel_at
        ]
        first, *taps = (form.starts[axis] + sum(_along(axis, *pair) for pair in rest) for axis in order[:-1])
        *corner, number = (_along(axis, form.dimensions[pixel_at], start[pixel_at]) for axis in order[1:])
        return (
            select(start[channel_at] < end, first, form.lengths[order[0]]),
            *(at + sweep.lower for at, sweep in zip(corner, sweeps)),
            number,
            *(tap - sweep.lower for tap, sweep in zip(taps, sweeps)),
        )

    lengths = tuple(form.lengths[axis] for axis in order)
    return Mapping(lengths, tuple(strides), (box[contiguous], box[1 - contiguous]), tuple(sweeps), coordinates)
