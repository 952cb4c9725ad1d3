"""Tells when a descriptor is what TMA's im2col mode reads: pixels that sweep an image, by taps and channels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytile.core.index import Index, as_index, ceil_div, minimum, multiple_of, same, select
from pytile.ir.values import Sweep
from pytile.lang.view import TensorView
from pytile.layout.affine import AffineForm, Part, affine_form
from pytile.layout.transforms import make_merge_transform

_BITS = {1: 16, 2: 8, 3: 5}  # of a corner or a tap, by the number of spatial axes
_LONGEST_STEP = 8


class Mapping(NamedTuple):
    """A tensor map's fields, and a function from a window's origin to the coordinates of a copy."""

    lengths: tuple[Index, ...]
    strides: tuple[Index, ...]
    box: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    coordinates: Callable[[Sequence[Index]], tuple[Index, ...]]


def _along(axis: int, parts: Sequence[Part], coordinate: Index) -> Index:
    """How far a dimension's coordinate moves along one memory axis."""
    digits = make_merge_transform([part.length for part in parts]).lower([coordinate])
    return as_index(sum(digit * part.step for digit, part in zip(digits, parts) if part.axis == axis), "a coordinate")


class _Convolution(NamedTuple):
    """A view whose rows are pixels, and whose columns are taps and channels; or its transpose."""

    form: AffineForm
    pixel_at: int  # the view's dimension that merges the image and the spatial axes
    channel_at: int  # and the one that ends in the channel
    order: list[int]  # the axes of memory as a tensor map lists them: the channel, the spatial ones, the image
    space: list[Part]  # of the pixel, in that order
    others: list[Part]  # of the other dimensions


def _as_convolution(view: TensorView, contiguous: int) -> _Convolution | None:
    """Only the number of images, and the strides in memory, may be unknown."""
    form = affine_form(view.descriptor)
    if form is None:
        return None
    pixel_at = len(view.shape) - 1 - contiguous
    channel_at = len(view.shape) - 2 + contiguous
    image, *space = form.dimensions[pixel_at]
    space.reverse()
    channel = form.dimensions[channel_at][-1]
    others = [part for at, parts in enumerate(form.dimensions) for part in parts if at != pixel_at]
    order = [part.axis for part in (channel, *space, image) if part.axis is not None]
    if len(space) not in _BITS or len(order) != len(space) + 2 or sorted(order) != list(range(len(form.lengths))):
        return None
    constants = [*form.starts, *(form.lengths[axis] for axis in order[:-1])]
    for part in (*space, *others):
        constants += [part.length, part.step]
    if not all(isinstance(constant, int) for constant in constants):
        return None
    takes_whole_images = same(image.step, 1) and same(form.starts[order[-1]], 0)
    are_channels_adjacent = same(channel.step, 1) and same(form.strides[order[0]], 1)
    if not takes_whole_images or not are_channels_adjacent or any(part.axis == image.axis for part in others):
        return None
    return _Convolution(form, pixel_at, channel_at, order, space, others)


def _sweep(conv: _Convolution, pixels: Part, axis: int) -> Sweep | None:
    """Along one spatial axis; None if the hardware's fields cannot hold it."""
    spans = [int((tap.length - 1) * tap.step) for tap in conv.others if tap.axis == axis]
    step = int(pixels.step)
    lower = int(conv.form.starts[axis]) + sum(span for span in spans if span < 0)
    upper = lower + (int(pixels.length) - 1) * step - (int(conv.form.lengths[axis]) - 1)
    reach = 1 << _BITS[len(conv.space)]
    corners_fit = all(-reach <= 2 * corner < reach for corner in (lower, upper))
    taps_fit = sum(map(abs, spans)) < reach
    return Sweep(lower, upper, step) if corners_fit and taps_fit and 1 <= step <= _LONGEST_STEP else None


def _coordinates(
    conv: _Convolution, sweeps: Sequence[Sweep], channels: int, start: Sequence[Index]
) -> tuple[Index, ...]:
    """Of the box of `channels` at `start`: the channel, the first pixel, the image, and then the tap."""
    form, order = conv.form, conv.order
    # Past the last tap, the taps stay in range and the channel leaves it, which reads zeros.
    end = math.prod(part.length for part in form.dimensions[conv.channel_at])
    others = [
        (parts, minimum(coordinate, end - channels) if at == conv.channel_at else coordinate)
        for at, (parts, coordinate) in enumerate(zip(form.dimensions, start))
        if at != conv.pixel_at
    ]
    channel, *taps = (form.starts[axis] + sum(_along(axis, *other) for other in others) for axis in order[:-1])
    *corner, image = (_along(axis, form.dimensions[conv.pixel_at], start[conv.pixel_at]) for axis in order[1:])
    past_the_channels = ceil_div(form.lengths[order[0]], channels) * channels  # a box starts on 16 bytes
    return (
        select(start[conv.channel_at] < end, channel, past_the_channels),
        *(at + sweep.lower for at, sweep in zip(corner, sweeps)),
        image,
        *(tap - sweep.lower for tap, sweep in zip(taps, sweeps)),
    )


def im2col(view: TensorView, box: Sequence[int], contiguous: int) -> Mapping | str:
    """The mapping for a 2-D box whose `contiguous` axis runs along the channels; or why there is none."""
    conv = _as_convolution(view, contiguous)
    if conv is None:
        return "its descriptor is neither strided nor a convolution's"
    form, order = conv.form, conv.order
    channels, pixels = box[contiguous], box[1 - contiguous]
    per_16_bytes = 16 // view.dtype.itemsize
    per_tap = form.dimensions[conv.channel_at][-1].length
    if per_tap % channels or form.starts[order[0]] % per_16_bytes:
        return f"a box of {channels} channels would straddle the {per_tap} of one tap"
    strides = [per_16_bytes if same(form.lengths[axis], 1) else form.strides[axis] for axis in order[1:]]
    if any(same(stride, 0) or multiple_of(stride) % per_16_bytes for stride in strides):
        return "a stride is 0, or not a multiple of 16 bytes"
    sweeps = []
    for part, axis in zip(conv.space, order[1:]):
        sweep = _sweep(conv, part, axis)
        if sweep is None:
            return "its padding, filter or stride is too large for im2col"
        sweeps.append(sweep)
    lengths = tuple(form.lengths[axis] for axis in order)
    coordinates = functools.partial(_coordinates, conv, sweeps, channels)
    return Mapping(lengths, (1, *strides), (channels, pixels), tuple(sweeps), coordinates)
