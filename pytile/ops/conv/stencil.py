"""The forward direction and backward data as one kind of sum, which is how the direct kernels see both.

    result[n, group, filter, i] = sum of source[n, group, channel, j] * weights[group, filter, channel, t]

Along each spatial axis `j * up = i * down + t * dilation + shift`. Forward, `down` is the stride. For backward data
`up` is, a tap that falls between two sources adds nothing, and the taps count backwards.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile import lang
from pytile.lang import Index, TensorView
from pytile.ops.conv.mapping import Mapping, mapped, strides_of
from pytile.ops.conv.shapes import Axis, Convolution, filter_reach

VECTOR_BYTES = 16


class Line(NamedTuple):
    """One spatial axis."""

    sources: int = 1
    results: int = 1
    taps: int = 1
    up: int = 1
    down: int = 1
    dilation: int = 1
    shift: int = 0

    @property
    def pitch(self) -> int:
        """The distance between the nearest results that share sources. It passes 1 only with a dilation."""
        if self.up > 1 or self.taps == 1:
            return 1
        return self.dilation // math.gcd(self.dilation, self.down)


class Span(NamedTuple):
    """How a line is cut into tiles of `count` results that lie `pitch` apart, and the sources that a tile needs."""

    line: Line
    length: int
    pitch: int

    @property
    def tiles(self) -> int:
        return self.pitch * lang.ceil_div(self.line.results, self.pitch * self.length)

    def first_result(self, tile: Index) -> Index:
        return tile // self.pitch * self.pitch * self.length + tile % self.pitch

    def first_source(self, tile: Index) -> Index:
        return lang.ceil_div(self.first_result(tile) * self.line.down + self.line.shift, self.line.up)

    def lead(self, tile: Index) -> Index:
        """From the first tap of the tile's first result to its first source, in the units of `i * down`."""
        line = self.line
        start = 0 if self.length % line.up == 0 else self.first_result(tile)
        return -(start * line.down + line.shift) % line.up

    @property
    def gap(self) -> int:
        """The distance between the sources."""
        line = self.line
        if line.up > 1:
            return 1
        between_taps = line.dilation if line.taps > 1 else 0
        between_results = self.pitch * line.down if self.length > 1 else 0
        return math.gcd(between_taps, between_results) or 1

    @property
    def sources(self) -> int:
        line = self.line
        reach = (self.length - 1) * self.pitch * line.down + (line.taps - 1) * line.dilation
        least_lead = -line.shift % line.up if self.length % line.up == 0 else 0
        return max(0, (reach - least_lead) // (self.gap * line.up) + 1)


class Stencil(NamedTuple):
    """All that the choice of a tile depends on, but for the batch and the target's sizes."""

    groups: int
    channels: int  # of the source, in a group
    filters: int  # channels of the result, in a group
    lines: tuple[Line, ...]  # depth, height and width, of which the first two may be mere defaults
    is_backward: bool
    itemsize: int
    precision: str  # what matrix instructions may use
    is_channels_last: bool  # in the source's memory, or the result's if the source has only one channel
    is_crossed: bool  # the result lies in the other order
    vector: int  # the source's elements that one access can move, along its channels or else its width
    has_filters_contiguous: bool  # in the weights' memory

    @property
    def widest(self) -> int:
        """The elements of the widest access."""
        return VECTOR_BYTES // self.itemsize


def _line(axis: Axis, is_backward: bool) -> Line:
    if not is_backward:
        return Line(axis.size, axis.outputs, axis.taps, 1, axis.stride, axis.dilation, -axis.left)
    shift = axis.left + 1 - filter_reach(axis.taps, axis.dilation)
    return Line(axis.outputs, axis.size, axis.taps, axis.stride, 1, axis.dilation, shift)


def _has_channels_last(image: TensorView) -> bool | None:
    """None if it has one channel, or one that is broadcast."""
    _, of_channel, *of_space = map(abs, strides_of(image))
    if of_channel == 0:
        return None
    return of_channel <= min((stride for stride in of_space if stride), default=of_channel)


def stencil_of(
    conv: Convolution,
    source: TensorView,
    w: TensorView,
    result: TensorView,
    is_backward: bool,
    precision: str,
) -> Stencil:
    channels, filters = (conv.filters, conv.channels) if is_backward else (conv.channels, conv.filters)
    lines = (*[Line()] * (3 - len(conv.space)), *(_line(axis, is_backward) for axis in conv.space))
    orders = [order for order in map(_has_channels_last, (source, result)) if order is not None]
    is_channels_last = orders[0] if orders else False
    itemsize = source.dtype.itemsize
    vector = lang.vector_bytes(source, 1 if is_channels_last else -1) // itemsize
    return Stencil(
        groups=conv.groups,
        channels=channels,
        filters=filters,
        lines=lines,
        is_backward=is_backward,
        itemsize=itemsize,
        precision=precision,
        is_channels_last=is_channels_last,
        is_crossed=len(set(orders)) > 1,
        vector=vector,
        has_filters_contiguous=strides_of(w)[1 if is_backward else 0] == 1,
    )


def mapped_weights(w: TensorView, stencil: Stencil, lengths: Sequence[int], mapping: Mapping) -> TensorView:
    """`mapping` gives the stencil's group, filter, channel and three taps. The first three may pass their ends."""

    def in_array(*upper: Index) -> tuple[Sequence[Index], Index]:
        (group, number, channel, *taps), exists = mapping(*upper)
        exists = exists & (group < stencil.groups) & (number < stencil.filters) & (channel < stencil.channels)
        if stencil.is_backward:
            taps = [line.taps - 1 - tap for line, tap in zip(stencil.lines, taps)]
            pair = [group * stencil.channels + channel, number]
        else:
            pair = [group * stencil.filters + number, channel]
        return [*pair, *taps[5 - len(w.shape) :]], exists

    return mapped(w, lengths, in_array)
