"""Where a block works, and how it brings a tile's pixels to LDS, as [pixel, (bundle, channel)] in any memory order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile import lang
from pytile.lang import Index, TensorView
from pytile.ops.conv.weights.tiling import Layout
from pytile.ops.conv.weights.windows import Place, all_of, digits, for_each_thread, own_run, placed


class Box(NamedTuple):
    """The first of a block's bundles, of their filters and channels, and of the taps along each axis."""

    bundle: Index
    filter: Index
    channel: Index
    taps: Sequence[Index]

    @classmethod
    def numbered(cls, number: Index, layout: Layout) -> "Box":
        tiling = layout.tiling
        lengths = (tiling.bundles, tiling.filters, tiling.channels, *tiling.taps)
        names = ("bundle", "filter", "channel", "tap", "tap_d", "tap_h", "tap_w")
        places = zip(names, digits(number, layout.box_counts), lengths)
        bundle, filter, channel, *taps = (lang.let(f"first_{name}", at * length) for name, at, length in places)
        return cls(bundle, filter, channel, taps)

    def sum_at(self, layout: Layout, part: Index, bundle: Index, filter: Index, tap: Index, channel: Index) -> Place:
        """Where one of the box's sums goes, in [part, group, filter, (tap, channel)]."""
        conv, tiling = layout.problem.conv, layout.tiling
        filter, channel = self.filter + filter, self.channel + channel
        in_bundle = filter // conv.filters
        group = (self.bundle + bundle) * tiling.bundle + in_bundle
        channel -= in_bundle * conv.channels
        conditions = [in_bundle < tiling.bundle, group < conv.groups, channel >= 0, channel < conv.channels]
        column: Index = 0
        for axis, first, at in zip(layout.axes, self.taps, digits(tap, tiling.taps)):
            conditions.append(first + at < axis.taps)
            column = column * axis.taps + first + at
        return Place((part, group, filter % conv.filters, column * conv.channels + channel), all_of(conditions))


def tile_corner(number: Index, layout: Layout) -> list[Index]:
    places = zip(("image", "front", "top", "left"), digits(number, layout.tile_counts), layout.tiling.tile)
    return [lang.let(name, at * length) for name, at, length in places]


def flattened(coordinates: Sequence[Index], lengths: Sequence[int]) -> Index:
    return sum(at * math.prod(lengths[axis + 1 :]) for axis, at in enumerate(coordinates))


def input_pixel(layout: Layout, outputs: Sequence[Index], taps: Sequence[Index]) -> Index:
    """The pixel of x in LDS at which one of the tile's outputs meets one of the box's taps."""
    halos = layout.halos
    inputs = [output * halo.stride + tap * halo.dilation for halo, output, tap in zip(halos, outputs, taps)]
    return flattened(inputs, [halo.length for halo in halos])


class _Source(NamedTuple):
    """Where a tile lies in its array."""

    corner: Sequence[Index]
    steps: Sequence[int]  # between what are neighbours in LDS
    first: Index  # of a bundle's channels


class Stages:
    """Tiles of x and dy in LDS. What lies outside the arrays is 0."""

    def __init__(self, layout: Layout, box: Box, x: TensorView, dy: TensorView) -> None:
        """The arrays are [image, depth, height, width, channel]."""
        self._layout, self._box, self._arrays = layout, box, (x, dy)
        self.buffers = [self._allocate(operand, name) for operand, name in enumerate(("x", "dy"))]

    def _allocate(self, operand: int, name: str) -> TensorView:
        layout = self._layout
        side, pixels, stages = layout.sides[operand], layout.pixels[operand], layout.tiling.stages
        descriptor = lang.make_naive_tensor_descriptor((pixels, side.pieces * side.piece), (layout.pitch(side), 1))
        buffer = lang.allocate_lds(descriptor, layout.problem.dtype, name, stages)
        filled = math.prod(layout.lengths[operand])
        if pixels > filled:
            counts = (stages, pixels - filled, side.pieces)
            for number in lang.range(lang.thread_id(), math.prod(counts), layout.threads, name="zeros"):
                stage, pixel, piece = digits(number, counts)
                lang.store_tile(own_run(buffer.stage(stage), (filled + pixel, piece * side.piece), side.piece), 0)
        return buffer

    def fill(self, stage: Index, corner: Sequence[Index]) -> None:
        """Only starts the copies, if they are asynchronous."""
        layout, box = self._layout, self._box
        places = zip(layout.axes, corner, box.taps)
        first_input = [at * axis.stride + tap * axis.dilation - axis.left for axis, at, tap in places]
        sources = [_Source(first_input, [halo.step for halo in layout.halos], box.channel)]
        sources.append(_Source(corner, [1] * 4, box.filter))
        for operand, (source, side, copying) in enumerate(zip(sources, layout.sides, layout.copying)):
            runs = math.prod(copying.counts) * side.pieces
            if layout.loads_ahead:
                for first in range(0, runs, layout.threads):
                    number = lang.let("run", first + lang.thread_id())
                    self._copy_run(operand, stage, source, number, number < runs)
            else:
                for number in lang.range(lang.thread_id(), runs, layout.threads, name="run"):
                    self._copy_run(operand, stage, source, number)

    def _copy_run(self, operand: int, stage: Index, source: _Source, number: Index, is_wanted: Index = 1) -> None:
        layout, array = self._layout, self._arrays[operand]
        side, lengths, copying = layout.sides[operand], layout.lengths[operand], layout.copying[operand]
        distribution = for_each_thread(copying.together, side.piece)
        # Neighbouring threads take what are neighbours in the array.
        if side.is_channels_last:
            *start, piece = digits(number, (*copying.counts, side.pieces))
        else:
            piece, *start = digits(number, (side.pieces, *copying.counts))

        def in_tile(later: Index) -> tuple[list[Index], Index]:
            within = list(start)
            within[copying.axis] += later * copying.counts[copying.axis]
            return within, is_wanted & (within[copying.axis] < lengths[copying.axis])

        def in_lds(thread: Index, later: Index, element: Index) -> Place:
            within, exists = in_tile(later)
            return Place((flattened(within, lengths), piece * side.piece + element), exists)

        def in_array(thread: Index, later: Index, element: Index) -> Place:
            within, exists = in_tile(later)
            channel = piece * side.piece + element
            if not side.is_one_run:
                channel = channel // side.in_box * side.in_bundle + channel % side.in_box
            coordinates = [at + offset * step for at, offset, step in zip(source.corner, within, source.steps)]
            coordinates.append(self._box.bundle * side.in_bundle + source.first + channel)
            inside = [(at >= 0) & (at < length) for at, length in zip(coordinates, array.shape)]
            return Place(coordinates, all_of([exists, *inside]))

        window = placed(array, distribution, in_array)
        destination = placed(self.buffers[operand].stage(stage), distribution, in_lds)
        if layout.copies_asynchronously:
            lang.async_load_tile(destination, window)
        else:
            lang.store_tile(destination, lang.load_tile(window))
