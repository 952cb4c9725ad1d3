"""The direct kernel of matrix instructions, for groups whose channels fill at least half of one.

A block copies the halo of a box of results into LDS, as [position, channel], whatever the order in memory. Each tap
is then a product of the halo, shifted, and that tap's weights, which stay in LDS for all the block's rounds.

The warps along N each have a *unit* of their own, which is some filters of one group, and read that group's channels
alone. So no group's values ever meet another's. The sums pass through LDS, to leave in runs that suit the result.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pytile as pt
from pytile import lang
from pytile.lang import Index, TensorView, Tile
from pytile.ops.conv.mapping import (
    Finish,
    block_threads,
    copy_to_lds,
    digits,
    each,
    mapped,
    mapped_image,
    row_for_each_thread,
    wait_for_copies,
)
from pytile.ops.conv.stencil import Span, Stencil, mapped_weights

_MOST_UNROLLED_STEPS = 12  # for the taps along the width


class MatrixTile(NamedTuple):
    groups: int  # of a block
    parts: int  # the units of a block in each of its groups
    filters: int  # of a unit
    images: int  # these four are the box; for backward data, the last three count the results of each phase
    depth: int
    height: int
    width: int
    rows: int  # the results that a warp takes at a time
    row_warps: int  # the warps that share a unit
    stages: int  # the halos in LDS: with a second, the next box's arrives while this one's is multiplied
    rounds: int


def _odd_vectors(length: int, vector: int) -> int:
    """A pitch at which neighbouring rows start in other banks."""
    return (lang.ceil_div(length, vector) | 1) * vector


class MatrixLayout(NamedTuple):
    """What follows from a tile."""

    stencil: Stencil
    tile: MatrixTile
    target: pt.Target

    @property
    def box(self) -> tuple[int, int, int]:
        return self.tile.depth, self.tile.height, self.tile.width

    @property
    def spans(self) -> list[Span]:
        pitches = [line.pitch for line in self.stencil.lines]
        if not self.stencil.is_channels_last:
            pitches[2] = 1
        return [Span(line, n * line.up, pitch) for line, n, pitch in zip(self.stencil.lines, self.box, pitches)]

    @property
    def halo(self) -> list[int]:
        return [max(1, span.sources) for span in self.spans]

    @property
    def warps(self) -> int:
        return self.tile.groups * self.tile.parts * self.tile.row_warps

    @property
    def channels(self) -> int:
        """Those of a group in LDS, which are whole words."""
        return self.stencil.channels + self.stencil.channels % (4 // self.stencil.itemsize)

    @property
    def depth(self) -> int:
        """The channels of one step of the products."""
        return 2 * self.stencil.widest

    @property
    def filter_blocks(self) -> int:
        return lang.ceil_div(self.stencil.filters, self.tile.parts * self.tile.filters)

    @property
    def unit_blocks(self) -> int:
        return lang.ceil_div(self.stencil.groups, self.tile.groups) * self.filter_blocks

    @property
    def sums_shape(self) -> tuple[int, int]:
        """What the block multiplies at a time."""
        return self.tile.rows * self.tile.row_warps, self.tile.groups * self.tile.parts * self.tile.filters

    @property
    def transposes_weights(self) -> bool:
        """Whether they keep their filters side by side in LDS as in memory, which takes loads that transpose."""
        has_vectors = self.stencil.itemsize == 2 and self.stencil.filters % 8 == 0 and self.channels >= self.depth
        return self.stencil.has_filters_contiguous and has_vectors and self.target.has("ldmatrix")

    @property
    def descriptors(self) -> dict[str, tuple[Sequence[int], Sequence[int]]]:
        """The lengths and strides of what lies in LDS."""
        rows, columns = self.sums_shape
        positions, channels = self.tile.images * math.prod(self.halo), self.tile.groups * self.channels
        taps = math.prod(line.taps for line in self.stencil.lines)
        of_columns, of_group, of_block = (
            _odd_vectors(length, self.stencil.widest) for length in (columns, self.channels, channels)
        )
        if self.transposes_weights:
            of_weights = (self.channels * of_columns, 1, of_columns)
        else:
            of_weights = (columns * of_group, of_group, 1)
        return {
            "halo": ((positions, channels), (of_block, 1)),
            "weights": ((taps, columns, self.channels), of_weights),
            "sums": (
                (rows, columns),
                (_odd_vectors(columns, 8), 1) if self.stencil.is_channels_last else (1, rows + 4),
            ),
        }

    @property
    def lds_bytes(self) -> int:
        halo, weights, sums = (max(map(math.prod, zip(*pair))) for pair in self.descriptors.values())
        return self.stencil.itemsize * (self.tile.stages * halo + weights) + 4 * sums


class _Box(NamedTuple):
    image: Index
    tiles: Sequence[Index]  # along each line
    stage: Index


class _Block:
    def __init__(self, layout: MatrixLayout, source: TensorView, w: TensorView, unit_block: Index) -> None:
        self._layout, self._stencil, self._tile = layout, layout.stencil, layout.tile
        self._source = source
        tile = layout.tile
        of_groups, of_filters = digits(unit_block, [layout.filter_blocks])
        self._first_group = lang.let("first_group", of_groups * tile.groups)
        self._first_filter = lang.let("first_filter", of_filters * tile.parts * tile.filters)
        of_halo, of_weights, of_sums = (
            lang.make_naive_tensor_descriptor(*pair) for pair in layout.descriptors.values()
        )
        self._halos = lang.allocate_lds(of_halo, w.dtype, "halo", tile.stages)
        self._weights = lang.allocate_lds(of_weights, w.dtype, "weights")
        self._sums = lang.allocate_lds(of_sums, "float32", "sums")
        self._gemm = lang.BlockGemm(
            (*layout.sums_shape, lang.ceil_div(layout.channels, layout.depth) * layout.depth),
            w.dtype,
            block_warps=(tile.row_warps, tile.groups * tile.parts),
            warp_tile=(tile.rows, tile.filters, layout.depth),
            precision=layout.stencil.precision,
        )
        self._stage_weights(w)

    def _stage_weights(self, w: TensorView) -> None:
        taps, columns, channels = map(int, self._weights.shape)
        is_transposed = self._layout.transposes_weights
        width = math.gcd(columns if is_transposed else channels, self._stencil.widest)

        def in_lds(row: Index, c: Index) -> tuple[Sequence[Index], Index]:
            if is_transposed:
                channel, tap, column = digits(row * width + c, [taps, columns])
            else:
                column, tap, channel = digits(row * width + c, [taps, channels])
            return (tap, column, channel), row < taps * columns * channels // width

        def in_array(row: Index, c: Index) -> tuple[Sequence[Index], Index]:
            (tap, column, channel), exists = in_lds(row, c)
            group, number = digits(column, [self._tile.parts * self._tile.filters])
            of_lines = digits(tap, [line.taps for line in self._stencil.lines[1:]])
            return (self._first_group + group, self._first_filter + number, channel, *of_lines), exists

        def views(shape: tuple[int, int]) -> tuple[TensorView, TensorView]:
            return mapped(self._weights, shape, in_lds), mapped_weights(w, self._stencil, shape, in_array)

        copy_to_lds(views, taps * columns * channels // width, width)

    def fetch(self, box: _Box) -> None:
        """Starts to copy its halo."""
        layout, stencil, halo = self._layout, self._stencil, self._halos.stage(box.stage)
        positions, channels = map(int, halo.shape)
        width = math.gcd(channels, stencil.widest)

        def in_lds(row: Index, c: Index) -> tuple[Sequence[Index], Index]:
            if stencil.is_channels_last:
                position, vector = digits(row, [channels // width])
            else:
                vector, position = digits(row, [positions])
            return (position, vector * width + c), row < positions * channels // width

        def in_array(row: Index, c: Index) -> tuple[Sequence[Index], Index]:
            (position, channel), exists = in_lds(row, c)
            if layout.channels != stencil.channels:
                group, own = digits(channel, [layout.channels])
                channel, exists = group * stencil.channels + own, exists & (own < stencil.channels)
            image, *steps = digits(position, layout.halo)
            place = [span.first_source(at) + step * span.gap for span, at, step in zip(layout.spans, box.tiles, steps)]
            return (box.image + image, self._first_group * stencil.channels + channel, *place), exists

        def views(shape: tuple[int, int]) -> tuple[TensorView, TensorView]:
            return mapped(halo, shape, in_lds), mapped_image(self._source, shape, in_array)

        copy_to_lds(views, positions * channels // width, width)

    def _taps(self, axis: int, phase: Index, is_unrolled: bool = False) -> Iterator[tuple[Index, Index]]:
        """Each tap along an axis that reaches the phase, and its source in the halo for the phase's first result."""
        span = self._layout.spans[axis]
        line = span.line
        if line.up == 1:
            for tap in each(line.taps, "tap", is_unrolled):
                yield tap, tap * line.dilation // span.gap
            return
        # The first tap solves `tap * dilation = behind` modulo the stride, if any does.
        common = math.gcd(line.up, line.dilation)
        period, behind = line.up // common, span.lead(0) - phase + line.up
        first = behind // common * pow(line.dilation // common, -1, period) % period
        for tap in lang.range(lang.where(behind % common == 0, first, line.taps), line.taps, period, name="tap"):
            yield tap, (tap * line.dilation + line.up - behind) // line.up

    def _multiply(self, halo: TensorView, first_row: Index, phases: Sequence[Index]) -> Tile:
        layout, tile, gemm = self._layout, self._tile, self._gemm
        rows, columns = layout.sums_shape
        depth = gemm.a_distribution.lengths[1]
        first_channel = lang.warp_id() // tile.parts % tile.groups * layout.channels
        steps = [span.pitch * span.line.down // span.gap for span in layout.spans]
        _, halo_height, halo_width = layout.halo
        _, height, width = self._stencil.lines

        def product(sums: Tile, tap: Index, shift: Index) -> None:
            def source(row: Index, k: Index) -> tuple[Sequence[Index], Index]:
                # Rows past the box's end wrap round, and are dropped later.
                _, position, *within = digits(first_row + row, [tile.images, *layout.box])
                for at, step, length in zip(within, steps, layout.halo):
                    position = position * length + at * step
                return (position + shift, first_channel + k), k < layout.channels

            a = mapped(halo, (rows, depth), source)
            b = mapped(self._weights, (columns, depth), lambda column, k: ((tap, column, k), k < layout.channels))
            gemm(sums, lang.make_tile_window(a, (rows, depth)), lang.make_tile_window(b, (columns, depth)))

        sums = gemm.zeros()
        is_unrolled = width.up == 1 and width.taps * depth // layout.depth <= _MOST_UNROLLED_STEPS
        for plane_tap, plane in self._taps(0, phases[0]):
            for row_tap, row in self._taps(1, phases[1]):
                for column_tap, column in self._taps(2, phases[2], is_unrolled):
                    tap = (plane_tap * height.taps + row_tap) * width.taps + column_tap
                    product(sums, tap, (plane * halo_height + row) * halo_width + column)
        return sums

    def _hand_over(self, box: _Box, first_row: Index, phases: Sequence[Index], finish: Finish) -> None:
        """From LDS, as a tile with a row for each vector of the result."""
        layout, stencil, tile = self._layout, self._stencil, self._tile
        rows, _ = layout.sums_shape
        filters = min(stencil.filters, tile.parts * tile.filters)  # of a group, less those that only fill a unit
        columns, last = tile.groups * filters, stencil.lines[2]
        if stencil.is_channels_last:
            width = math.gcd(stencil.widest, columns)
        else:
            width = math.gcd(stencil.widest, tile.width, last.results) if last.up == 1 else 1
        vectors = rows * columns // width

        def element(vector: Index, within: Index) -> tuple[Index, Index]:
            """Its row and column."""
            if stencil.is_channels_last:
                row, column = digits(vector * width + within, [columns])
            else:
                column, row = digits(vector * width + within, [rows])
            return row, column

        def in_lds(vector: Index, within: Index) -> tuple[Sequence[Index], Index]:
            row, column = element(vector, within)
            group, number = digits(column, [filters])
            return (row, group * tile.parts * tile.filters + number), vector < vectors

        def place(vector: Index, within: Index) -> tuple[Sequence[Index], Index]:
            row, column = element(vector, within)
            image, *steps = digits(first_row + row, layout.box)
            position = [
                span.first_result(at) + step * span.pitch * span.line.up + phase
                for span, at, step, phase in zip(layout.spans, box.tiles, steps, phases)
            ]
            exists = (vector < vectors) & (image < tile.images)
            if filters < stencil.filters:  # then the block has one group
                exists = exists & (self._first_filter + column < stencil.filters)
            channel = self._first_group * stencil.filters + self._first_filter + column
            return (box.image + image, channel, *position), exists

        distribution = row_for_each_thread(lang.ceil_div(vectors, block_threads()), width)
        window = lang.make_tile_window(mapped(self._sums, distribution.lengths, in_lds), distribution.lengths)
        finish(lang.load_tile(window, distribution=distribution), distribution.lengths[0], place)

    def work(self, box: _Box, finish: Finish) -> None:
        """On a halo that has arrived. The barriers around the sums also keep the next halo from this one's readers."""
        layout = self._layout
        rows, ups = layout.sums_shape[0], [line.up for line in self._stencil.lines]
        passes = lang.ceil_div(self._tile.images * math.prod(layout.box), rows)
        for step in each(passes * math.prod(ups), "pass"):
            number, *phases = digits(step, ups)
            sums = self._multiply(self._halos.stage(box.stage), number * rows, phases)
            lang.block_sync_lds()
            lang.store_tile(lang.make_tile_window(self._sums, layout.sums_shape), sums)
            lang.block_sync_lds()
            self._hand_over(box, number * rows, phases, finish)


def trace(
    program: pt.ProgramTrace, name: str, layout: MatrixLayout, source: TensorView, w: TensorView, finish: Finish
) -> None:
    tile, tiles = layout.tile, [span.tiles for span in layout.spans]
    boxes = lang.ceil_div(source.shape[0], tile.images) * math.prod(tiles)
    with program.launch(name, [lang.ceil_div(boxes, tile.rounds) * layout.unit_blocks], layout.warps):
        share, unit_block = digits(lang.block_id(), [layout.unit_blocks])
        block = _Block(layout, source, w, unit_block)
        first = share * tile.rounds
        count = lang.clip(boxes - first, 1, tile.rounds)

        def box(number: Index) -> _Box:
            images, *own = digits(first + number, tiles)
            image = lang.let("image", images * tile.images)
            return _Box(image, [lang.let("tile", at) for at in own], number % tile.stages)

        if tile.stages == 2:
            block.fetch(box(0))
        for number in lang.range(count, name="round") if tile.rounds > 1 else [0]:
            own = box(number)
            if tile.stages == 1:
                block.fetch(own)
            wait_for_copies()
            if tile.stages == 2:
                with lang.when(number + 1 < count):
                    block.fetch(box(number + 1))
            block.work(own, finish)
