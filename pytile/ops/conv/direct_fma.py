"""The direct kernel of plain multiply-adds, for the narrowest groups and for fp32.

A thread owns a patch of the result: `height` x `width` positions of one *unit*, which is some filters of some groups.
It reads each row of the patch's halo once, into registers, and uses it for every tap and result that it meets. The
threads' halos overlap in the cache. A block keeps the weights of its units in LDS, and takes patches in rounds. Where
patches are few and channels many, several threads share a patch, and each sums some of its channels.

Working tiles have the axes [thread, position, channel, group, filter].
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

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
    only_if,
    wait_for_copies,
)
from pytile.ops.conv.stencil import Span, Stencil, mapped_weights

_MOST_UNROLLED_TAPS = 13  # along the width, for each phase; more are taken in a run-time loop
_TAPS_OF_A_CHUNK = 8  # a multiple of any vector, so that each chunk's sources start on one
MOST_UNROLLED_PRODUCTS = 640  # for the rows of a halo
_MOST_WIDENED_BYTES = 32 * 1024  # larger weights stay in their own dtype in LDS


class FmaTile(NamedTuple):
    groups: int  # of a unit
    filters: int  # of a unit, in each of its groups
    channels: int  # that a thread reads together
    height: int
    width: int
    split: int  # threads that share a patch
    units: int  # of a block
    warps: int
    rounds: int


class Run(NamedTuple):
    """Sources along the width that one load reads, counted from the patch's first."""

    first: int
    length: int
    step: int


class Read(NamedTuple):
    """A tap meets the results of one phase with the sources from `start` on, in one of the runs."""

    tap: int
    phase: int
    run: int
    start: int


class FmaLayout(NamedTuple):
    """What follows from a tile."""

    stencil: Stencil
    tile: FmaTile

    @property
    def spans(self) -> tuple[Span, Span, Span]:
        depth, height, width = self.stencil.lines
        along_width = width.pitch if self.stencil.is_channels_last else 1
        return (
            Span(depth, 1, 1),
            Span(height, self.tile.height, height.pitch),
            Span(width, self.tile.width, along_width),
        )

    @property
    def patches(self) -> int:
        """Of one image."""
        return math.prod(span.tiles for span in self.spans)

    def patches_of_a_round(self, warp_size: int) -> int:
        return self.tile.warps * warp_size // (self.tile.split * self.tile.units)

    @property
    def units_of_a_group(self) -> int:
        return lang.ceil_div(self.stencil.filters, self.tile.filters)

    @property
    def unit_blocks(self) -> int:
        units = lang.ceil_div(self.stencil.groups, self.tile.groups) * self.units_of_a_group
        return lang.ceil_div(units, self.tile.units)

    @property
    def weights_shape(self) -> tuple[int, ...]:
        """In LDS: [tap, channel, unit, group, filter]."""
        taps = math.prod(line.taps for line in self.stencil.lines)
        return taps, self.stencil.channels, self.tile.units, self.tile.groups, self.tile.filters

    @property
    def widens_weights(self) -> bool:
        return 4 * math.prod(self.weights_shape) <= _MOST_WIDENED_BYTES

    @property
    def lds_bytes(self) -> int:
        return (4 if self.widens_weights else self.stencil.itemsize) * math.prod(self.weights_shape)

    def exchanged_bytes(self, warp_size: int) -> int:
        """Of more LDS, where a split crosses warps."""
        tile = self.tile
        crossed = tile.split // warp_size if self.stencil.is_channels_last else min(tile.split, tile.warps)
        sums = tile.warps * warp_size // tile.split * tile.groups * tile.filters * tile.height * tile.width
        return 4 * crossed * sums if crossed > 1 else 0

    @property
    def chunk(self) -> int:
        """The taps along the width that are unrolled."""
        line = self.stencil.lines[2]
        return line.taps if line.taps <= _MOST_UNROLLED_TAPS * line.up else _TAPS_OF_A_CHUNK * line.up

    @property
    def unrolls_rows(self) -> bool:
        tile, (_, height, width) = self.tile, self.stencil.lines
        products = math.prod(tile[:5]) * height.taps * width.taps // (height.up * width.up)
        return products <= MOST_UNROLLED_PRODUCTS and self.chunk == width.taps and tile.height % height.up == 0

    def reads(self, taps: int) -> tuple[list[Run], list[Read]]:
        """For so many taps along the width."""
        span = self.spans[2]
        line, count, step = span.line, span.length // span.line.up, span.pitch * span.line.down
        meetings = [
            ((phase + tap * line.dilation + line.shift) // line.up, tap, phase)
            for tap in range(taps)
            for phase in [-(tap * line.dilation + line.shift) % line.up]
        ]
        # Where neighbouring sources are neighbours in memory, a run is whole vectors, which the phases share.
        vector = 1 if self.stencil.is_channels_last else math.gcd(self.stencil.vector, count * step)
        own_step = 1 if vector >= step else step
        grain = vector if own_step == 1 else 1
        runs: list[Run] = []
        reads = []
        for first, tap, phase in sorted(meetings, key=lambda meeting: (meeting[0] % own_step, meeting[0])):
            start = first - first % grain
            end = lang.ceil_div(first + (count - 1) * step + 1, grain) * grain
            if (
                runs
                and (start - runs[-1].first) % own_step == 0
                and start <= runs[-1].first + runs[-1].length * own_step
            ):
                start = runs.pop().first
            runs.append(Run(start, lang.ceil_div(end - start, own_step), own_step))
            reads.append(Read(tap, phase, len(runs) - 1, (first - start) // own_step))
        return runs, sorted(reads)


class _Patch(NamedTuple):
    """One thread's."""

    is_wanted: Index
    part: Index  # of the split
    unit: Index  # within the block
    image: Index
    group: Index
    filter: Index
    tiles: Sequence[Index]  # along each line


def _in_each_thread(lengths: Sequence[int], order: Sequence[int], thread_axis: int = 0) -> lang.TileDistribution:
    """With an axis for the threads among these. `order` lists the others as the slots run, by their final numbers."""
    factors = [[length] for length in lengths]
    factors.insert(thread_axis, [int(lang.num_warps()), lang.target().warp_size])
    threads = [[(thread_axis + 1, 0)], [(thread_axis + 1, 1)]]
    return lang.make_tile_distribution(factors, threads, [(axis + 1, 0) for axis in order])


def _load(view: TensorView, order: Sequence[int]) -> Tile:
    """All of a view whose first axis is the threads', as fp32."""
    lengths = [int(length) for length in view.shape]
    window = lang.make_tile_window(view, lengths, None, _in_each_thread(lengths[1:], order))
    return lang.cast_tile(lang.load_tile(window), "float32")


class _Block:
    def __init__(self, layout: FmaLayout, source: TensorView, w: TensorView, first_unit: Index) -> None:
        self._layout, self._stencil, self._tile = layout, layout.stencil, layout.tile
        self._source = source
        self._first_unit = first_unit
        self._weights = self._stage_weights(w)

    def _unit(self, unit: Index) -> tuple[Index, Index]:
        """Its first group and filter."""
        of_groups, of_filters = digits(self._first_unit + unit, [self._layout.units_of_a_group])
        return of_groups * self._tile.groups, of_filters * self._tile.filters

    def _stage_weights(self, w: TensorView) -> TensorView:
        stencil, lengths = self._stencil, self._layout.weights_shape
        taps = [line.taps for line in stencil.lines]
        weights = lang.allocate_lds(lengths, np.float32 if self._layout.widens_weights else w.dtype, "weights")

        # A thread copies a few taps along the width, for which it works out the addresses only once.
        chunks = lang.ceil_div(taps[2], _TAPS_OF_A_CHUNK)
        width = lang.ceil_div(taps[2], chunks)
        rows = taps[0] * taps[1] * chunks * math.prod(lengths[1:])

        def element(row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index], Index]:
            plane_tap, row_tap, chunk, *weight = digits(row, [taps[1], chunks, *lengths[1:]])
            column_tap = chunk * width + column
            return (plane_tap, row_tap, column_tap), weight, (row < rows) & (column_tap < taps[2])

        def in_lds(row: Index, column: Index) -> tuple[Sequence[Index], Index]:
            (plane_tap, row_tap, column_tap), weight, exists = element(row, column)
            return ((plane_tap * taps[1] + row_tap) * taps[2] + column_tap, *weight), exists

        def in_array(row: Index, column: Index) -> tuple[Sequence[Index], Index]:
            tap, (channel, unit, group, number), exists = element(row, column)
            first_group, first_filter = self._unit(unit)
            return (first_group + group, first_filter + number, channel, *tap), exists

        def views(shape: tuple[int, int]) -> tuple[TensorView, TensorView]:
            return mapped(weights, shape, in_lds), mapped_weights(w, stencil, shape, in_array)

        copy_to_lds(views, rows, width)
        wait_for_copies()
        return weights

    def _patch(self, thread: Index, image: Index, first_patch: Index) -> _Patch:
        """Neighbouring threads take what is near in memory."""
        units, split = self._tile.units, self._tile.split
        patches = self._layout.patches_of_a_round(lang.target().warp_size)
        if self._stencil.is_channels_last:
            team, part = digits(thread, [split])
            patch, unit = digits(team, [units])
        else:
            part, team = digits(thread, [block_threads() // split]) if split > 1 else (0, thread)
            unit, patch = digits(team, [patches])
        later_images, *tiles = digits(first_patch + patch, [span.tiles for span in self._layout.spans])
        return _Patch(team < units * patches, part, unit % units, image + later_images, *self._unit(unit), tiles)

    def _load_sources(self, patch: _Patch, channel: Index, depth: Index, row: Index, column: Index, run: Run) -> Tile:
        tile = self._tile

        def place(_: Index, position: Index, c: Index, group: Index, __: Index) -> tuple[Sequence[Index], Index]:
            among_all = (patch.group + group) * self._stencil.channels + channel + c
            return (patch.image, among_all, depth, row, column + run.first + position * run.step), patch.is_wanted

        view = mapped_image(self._source, (block_threads(), run.length, tile.channels, tile.groups, 1), place)
        return _load(view, (1, 3, 2) if self._stencil.is_channels_last else (3, 2, 1))

    def _load_weights(self, patch: _Patch, channel: Index, first_tap: Index, taps: int) -> Tile:
        tile = self._tile

        def place(_: Index, tap: Index, c: Index, group: Index, number: Index) -> tuple[Sequence[Index], Index]:
            return (first_tap + tap, channel + c, patch.unit, group, number), True

        view = mapped(self._weights, (block_threads(), taps, tile.channels, tile.groups, tile.filters), place)
        return _load(view, (1, 2, 3, 4))

    def _multiply(self, sums: Sequence[Tile], sources: Sequence[Tile], weights: Tile, reads: Sequence[Read]) -> None:
        """`sums` are one row's, by phase."""
        span, threads = self._layout.spans[2], block_threads()
        groups, filters = self._tile.groups, self._tile.filters
        runs, _ = self._layout.reads(1)
        steps = (1, span.pitch * span.line.down // runs[0].step, 1, 1, 1)
        for tap, phase, run, start in reads:
            for c in range(self._tile.channels):
                lengths = (threads, sums[phase].shape[1], 1, groups, 1)
                met = lang.slice_tile(sources[run], (0, start, c, 0, 0), lengths, steps)
                total = sums[phase]
                weight = lang.slice_tile(weights, (0, tap, c, 0, 0), (threads, 1, 1, groups, filters))
                total += met * lang.make_tile(total.distribution or (), "float32", weight, "weight")

    def _add_row(
        self, sums: Sequence[Sequence[Tile]], patch: _Patch, channel: Index, plane: Index, plane_tap: Index, row: Index
    ) -> None:
        """What one row of the halo gives to each row of the patch."""
        _, rows, columns = self._layout.spans
        height, width = rows.line, columns.line

        # 1. The tap by which each row of the patch meets it. In an unrolled loop that is known now.
        meetings: list[tuple[Sequence[Tile], Index, Index]] = []
        for number, of_row in enumerate(sums):
            distance = rows.lead(patch.tiles[1]) + row * rows.gap * height.up - number * rows.pitch * height.down
            meets = (distance >= 0) & (distance < height.taps * height.dilation) & (distance % height.dilation == 0)
            if meets is not False:
                meetings.append((of_row, (plane_tap * height.taps + distance // height.dilation) * width.taps, meets))
        if not meetings:
            return

        # 2. The taps along the width, a chunk at a time.
        source_row = rows.first_source(patch.tiles[1]) + row * rows.gap
        first_column = columns.first_result(patch.tiles[2]) * width.down // width.up

        def add_taps(first: Index, count: int) -> None:
            runs, reads = self._layout.reads(count)
            column = first_column + first * width.dilation // width.up
            sources = [self._load_sources(patch, channel, plane, source_row, column, run) for run in runs]
            for of_row, first_tap, meets in meetings:
                with only_if(meets):
                    self._multiply(of_row, sources, self._load_weights(patch, channel, first_tap + first, count), reads)

        chunks, rest = divmod(width.taps, self._layout.chunk)
        for chunk in each(chunks, "chunk"):
            add_taps(chunk * self._layout.chunk, self._layout.chunk)
        if rest:
            add_taps(width.taps - rest, rest)

    def _channel_steps(self, patch: _Patch) -> Iterable[Index]:
        steps, split = self._stencil.channels // self._tile.channels, self._tile.split
        return lang.range(patch.part, steps, split, name="channels") if split > 1 else each(steps, "channels")

    def _sums(self, patch: _Patch) -> list[list[Tile]]:
        """By row and phase."""
        layout, tile = self._layout, self._tile
        planes, rows, columns = layout.spans
        depth, phases = planes.line, columns.line.up
        distribution = _in_each_thread((tile.width // phases, 1, tile.groups, tile.filters), (1, 3, 4))
        sums = [[lang.make_tile(distribution, "float32", 0, "sums") for _ in range(phases)] for _ in range(tile.height)]
        for plane in each(planes.sources, "plane"):
            distance = planes.lead(patch.tiles[0]) + plane * planes.gap * depth.up
            meets = depth.up == 1 or (distance < depth.taps * depth.dilation) & (distance % depth.dilation == 0)
            source_plane = planes.first_source(patch.tiles[0]) + plane * planes.gap
            with only_if(meets):
                for step in self._channel_steps(patch):
                    for row in each(rows.sources, "row", layout.unrolls_rows):
                        self._add_row(sums, patch, step * tile.channels, source_plane, distance // depth.dilation, row)
        return sums

    def _across_split(self, sums: Tile) -> Tile:
        """Its second axis is the threads'. Each gets the total of those that share its patch."""
        rows, threads, *rest = sums.shape
        split = self._tile.split
        if self._stencil.is_channels_last:
            apart, axis = lang.reshape(sums, (rows, threads // split, split, *rest)), 2
        else:
            apart, axis = lang.reshape(sums, (rows, split, threads // split, *rest)), 1
        total = lang.reduce(apart, "sum", axis, keepdims=True)
        return lang.make_tile(apart.distribution or (), "float32", total, "total")

    def _joined(self, sums: Sequence[Sequence[Tile]]) -> Tile:
        """As [(row, thread, column), (group, filter)]. The compiler sees through the choices."""
        tile, phases = self._tile, len(sums[0])
        lengths = (tile.height, tile.width // phases, phases, tile.groups, tile.filters)
        order = (0, 2, 3, 4, 5) if self._stencil.is_channels_last else (0, 4, 5, 2, 3)
        whole = lang.make_tile(_in_each_thread(lengths, order, thread_axis=1), "float32", 0, "patch")
        row, _, _, phase, _, _ = lang.tile_coordinates(whole)
        number = row * phases + phase
        for at, part in enumerate(part for of_row in sums for part in of_row):
            whole.assign(lang.where(number == at, part, whole))
        if tile.split > 1:
            whole = self._across_split(whole)
        return lang.reshape(whole, (tile.height * block_threads() * tile.width, tile.groups * tile.filters))

    def work(self, image: Index, first_patch: Index, finish: Finish) -> None:
        """One round."""
        tile, stencil, spans = self._tile, self._stencil, self._layout.spans
        *scalars, tiles = self._patch(lang.thread_id(), image, first_patch)
        own = _Patch(*map(lang.let, _Patch._fields, scalars), [lang.let("tile", at) for at in tiles])  # type: ignore

        def place(row: Index, column: Index) -> tuple[Sequence[Index], Index]:
            down, thread, across = digits(row, [block_threads(), tile.width])
            group, number = digits(column, [tile.filters])
            patch = self._patch(thread, image, first_patch)
            position = [
                span.first_result(at) + step * span.pitch
                for span, at, step in zip(spans, patch.tiles, (0, down, across))
            ]
            channel = (patch.group + group) * stencil.filters + patch.filter + number
            is_stored = patch.is_wanted & (patch.part == 0) & (patch.filter + number < stencil.filters)
            return (patch.image, channel, *position), is_stored

        finish(self._joined(self._sums(own)), block_threads() * tile.width, place)


def trace(
    program: pt.ProgramTrace, name: str, layout: FmaLayout, source: TensorView, w: TensorView, finish: Finish
) -> None:
    tile = layout.tile
    patches_of_a_round = layout.patches_of_a_round(program.target.warp_size)
    rounds = lang.ceil_div(source.shape[0] * layout.patches, patches_of_a_round)
    with program.launch(name, [lang.ceil_div(rounds, tile.rounds) * layout.unit_blocks], tile.warps):
        share, unit_block = digits(lang.block_id(), [layout.unit_blocks])
        block = _Block(layout, source, w, lang.let("first_unit", unit_block * tile.units))
        first = share * tile.rounds
        count = lang.minimum(tile.rounds, rounds - first)
        for number in lang.range(count, name="round") if tile.rounds > 1 else [0]:
            image, patch = digits((first + number) * patches_of_a_round, [layout.patches])
            block.work(lang.let("first_image", image), lang.let("first_patch", patch), finish)
