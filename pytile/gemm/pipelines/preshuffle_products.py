"""The two ways in which `GemmPipelinePreshuffle` multiplies the parts of a tile, and what each loads and stages."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from pytile import lang
from pytile.gemm.pipelines import hints
from pytile.gemm.pipelines.layouts import contiguous_in_memory, copy_distribution
from pytile.gemm.pipelines.preshuffle_layout import with_fewer_conflicts
from pytile.gemm.pipelines.preshuffle_parts import (
    BLOCK,
    SCALED_AT_ONCE,
    VECTOR_BYTES,
    Parts,
    joins_scales,
    reads_ahead,
    scales_each_step,
    staged_scale_lengths,
)
from pytile.gemm.work import GemmWork, WorkItem

_IS_MACHINERY = True
_STAGES = 2
_EXPONENTS_IN_A_LOAD = 4

Sums = list[list[lang.Tile]]  # by a part's place down and across
Reads = Iterable[tuple[int, int, list[lang.Tile]]]  # for each row of parts: its block, its place down, and its `read`


class Staged(NamedTuple):
    """A view's tiles in LDS, where they are contiguous `along` an axis. It has the rows of A (`side` 0) or of B (1).

    The `writer` may take only some of a tile's columns, from `first_column` on.
    """

    view: lang.TensorView
    side: int
    writer: lang.TileDistribution
    lds: lang.TensorView
    along: int
    first_column: int = 0

    def _window(self, item: WorkItem, step: lang.Index) -> lang.TileWindow:
        whole = item.window_on(self.view, self.side, step, int(self.lds.shape[1]))
        return whole.at((0, self.first_column), self.writer.lengths)

    def with_gathered_rows(self, item: WorkItem) -> "Staged":
        return self._replace(view=lang.load_gathered_rows(self._window(item, 0), self.writer))

    def fetch(self, item: WorkItem, step: lang.Index) -> lang.FetchedTile:
        return lang.fetch_tile(self._window(item, step), self.writer)

    def write(self, tile: lang.Tile, stage: int) -> None:
        window = lang.make_tile_window(self.lds.stage(stage), tile.shape, (0, self.first_column))
        lang.store_tile_along(window, tile, self.along)

    def read(self, reader: lang.TileDistribution, stage: int, top: int, share: int, shares: int) -> lang.Tile:
        """From the start of one of so many equal `shares` of the columns."""
        origin = top, share * self.lds.shape[1] // shares
        return lang.load_tile(lang.make_tile_window(self.lds.stage(stage), reader.lengths, origin), distribution=reader)


def _stage_a(item: WorkItem, view: lang.TensorView, parts: Parts, reader: lang.TileDistribution) -> Staged:
    itemsize = view.dtype.itemsize
    lengths = parts.block_tile[0], parts.blocks * reader.lengths[1]
    column_vectors = () if contiguous_in_memory(view) == 1 else (16 // itemsize, 8 // itemsize)
    writer, layout = lang.choose_lds_layout(copy_distribution(lengths, view, 1), reader, view.dtype, column_vectors)
    if not column_vectors:
        layout = with_fewer_conflicts(layout, lengths, reader, itemsize)
    return Staged(view, 0, writer, lang.allocate_lds(layout, view.dtype, "a", _STAGES), 1).with_gathered_rows(item)


def _exponents_layout(rows: int, columns: int, along: int, vector: int) -> lang.TensorDescriptor:
    """As they lie in memory, with pads that keep the lanes of a read or of a write in different banks."""
    if along:  # where each lane writes a part of a word in another row, rows take an odd number of words
        pad = 4 if vector < _EXPONENTS_IN_A_LOAD and columns % 8 == 0 else 0
        return lang.make_naive_tensor_descriptor((rows, columns), (columns + pad, 1))
    together = math.gcd(columns, max(1, 4 * lang.target().lds_banks // rows))  # they fill the banks once
    lengths = rows, columns // together, together
    memory = lang.make_naive_tensor_descriptor(lengths, (1, together * rows + 2 * VECTOR_BYTES, rows))
    transforms = [lang.make_pass_through_transform(rows), lang.make_merge_transform(lengths[1:])]
    return lang.transform_tensor_descriptor(memory, transforms, [(0,), (1, 2)], [(0,), (1,)])


def _stage_exponents(view: lang.TensorView, side: int, parts: Parts) -> list[Staged]:
    rows, columns = parts.block_tile[side], parts.block_tile[2] // BLOCK
    along = 0 if lang.vector_bytes(view, 1) > lang.vector_bytes(view, 2) else 1
    vector = min(_EXPONENTS_IN_A_LOAD, lang.vector_bytes(view, 1 + along))
    layout = _exponents_layout(rows, columns, along, vector)
    lds = lang.allocate_lds(layout, view.dtype, f"{'ab'[side]}_exponents", _STAGES)

    # Loads of less than a word each get a piece of the tile. To pack their bytes, a thread would wait for them.
    threads = lang.num_warps(), lang.target().warp_size
    width = columns
    if vector < _EXPONENTS_IN_A_LOAD:
        width = math.gcd(columns, vector * max(1, math.prod(threads) // rows))
    raked = lang.make_raked_distribution((rows, width) if along else (width, rows), *threads, vector, "block_raked")
    writer = raked if along else raked.transposed()
    return [Staged(view, side, writer, lds, along, first) for first in range(0, columns, width)]


def _stage_a_scales(work: GemmWork, item: WorkItem, parts: Parts) -> Staged:
    of_a = work.problem.quantization[0]
    assert of_a is not None
    threads = lang.num_warps(), lang.target().warp_size
    rows, columns = staged_scale_lengths(work.problem, parts, math.prod(threads), bool(work.traits.pad_m))
    lds = lang.allocate_lds(
        lang.make_naive_tensor_descriptor((rows, columns), (1, rows)), "float32", "a_scales", _STAGES
    )
    writer = lang.make_raked_distribution((columns, rows), *threads, 1).transposed()
    return Staged(of_a.sampled(parts.block_tile[2] // columns).scales, 0, writer, lds, 0).with_gathered_rows(item)


class _JoinedScales(NamedTuple):
    """A's scales times B's, on their way to LDS. Each column there takes B's for an equal share of the tile's N."""

    of_a: Staged
    of_b: lang.TensorView  # with a column for each step

    def fetch(self, item: WorkItem, step: lang.Index) -> lang.FetchedTile:
        held = self.of_a.writer.reduced(0).transposed()
        whole = item.window_on(self.of_b, 1, step, 1)
        apart, (batch, top, left) = whole.lengths[0] // held.lengths[0], whole.origin
        batches, rows, steps = self.of_b.shape
        every = lang.make_embed_transform([lang.ceil_div(rows, apart)], [apart])
        transforms = [lang.make_pass_through_transform(batches), every, lang.make_pass_through_transform(steps)]
        sampled = self.of_b.transform(transforms, [[0], [1], [2]], [[0], [1], [2]])
        a = self.of_a.fetch(item, step)
        b = lang.fetch_tile(lang.make_tile_window(sampled, held.lengths, (batch, top // apart, left)), held)
        return lang.FetchedTile([*a.tiles, *b.tiles], lambda: a.finish() * b.finish().T)

    def write(self, tile: lang.Tile, stage: int) -> None:
        self.of_a.write(tile, stage)


def _fetch_parts(
    item: WorkItem, view: lang.TensorView, step: lang.Index, parts: Parts, held: lang.TileDistribution
) -> list[lang.FetchedTile]:
    """Of a view that has B's rows: block by block, each from left to right."""
    columns = held.lengths[1]
    window = item.window_on(view, 1, step, parts.blocks * columns)
    return [
        lang.fetch_tile(window.at((across * parts.tile[1], block * columns), held.lengths), held)
        for block in range(parts.blocks)
        for across in range(parts.across)
    ]


def _scale_distribution(work: GemmWork, side: int, sums: lang.TileDistribution) -> lang.TileDistribution:
    """A column, with a scale for each of the side's rows among the sums, or one for all."""
    across_rows = sums.reduced(1) if side == 0 else sums.reduced(0).transposed()
    shares_one = work.problem.shares_one_scale(side, work.shape.block_tile[side], across_rows.lengths[0])
    return across_rows.reduced(0) if shares_one else across_rows


def scales_of_all_k(work: GemmWork, item: WorkItem, sums: lang.Tile) -> list[lang.Tile]:
    """Laid out to broadcast against the whole tile's sums."""
    assert sums.distribution is not None
    scales = []
    for side, quantization in enumerate(work.problem.quantization):
        if quantization:
            held = _scale_distribution(work, side, sums.distribution)
            window = item.window_on(quantization.scales, side, 0).at((0, 0), held.lengths)
            # Rows after the last group stay zeros, whatever their scales.
            column = lang.where(item.steps > 0, lang.load_tile(window, distribution=held), 0.0)
            scales.append(column if side == 0 else column.T)
    return scales


class PartProduct(Protocol):
    a: Staged
    staged_scales: Sequence[Staged | _JoinedScales]
    reads_ahead: bool

    def zeros(self) -> lang.Tile:
        """The sums of a part."""

    def fetch_weights(self, step: lang.Index) -> list[lang.FetchedTile]:
        """All that bypasses LDS."""

    def read(self, stage: int, block: int, down: int) -> list[lang.Tile]:
        """All that a row of parts needs from LDS."""

    def multiply(self, sums: Sums, weights: list[lang.FetchedTile], reads: Reads) -> None: ...


def _add_scaled(total: lang.Tile, sums: lang.Tile, scale: lang.Tile, other: lang.Tile | None = None) -> None:
    """Where one operand has a single scale, the other's take it first, which saves a product for each sum."""
    if other is None:
        lang.add_scaled(total, sums, scale)
    elif (1, 1) in (scale.shape, other.shape):
        lang.add_scaled(total, sums, scale * other)
    else:
        lang.add_scaled(total, lang.cast_tile(sums, "float32") * scale, other)


class ByBlockGemm:
    """B's codes are converted just before they are used.

    Where scales change along K, a wave takes turns at multiplying a few parts and at scaling their sums, while the
    other wave of its SIMD has the matrix unit. That takes a few spare registers, and not a second accumulator.
    """

    def __init__(self, work: GemmWork, item: WorkItem, parts: Parts) -> None:
        shape, problem = work.shape, work.problem
        self._work, self._item, self._parts = work, item, parts
        self._gemm = lang.BlockGemm(
            parts.tile, work.a.dtype, shape.block_warps, shape.warp_tile, work.traits.transpose_c, problem.precision
        )
        self._is_scaled = scales_each_step(problem)
        self.reads_ahead = reads_ahead(problem, shape, lang.target())
        of_a, of_b = problem.quantization if self._is_scaled else (None, None)
        self.a = _stage_a(item, work.a, parts, self._gemm.a_distribution)
        self._a_scales = _stage_a_scales(work, item, parts) if of_a else None
        self._b_scales = of_b.sampled(parts.tile[2]).scales if of_b else None
        self._joins_scales = joins_scales(problem, parts)
        self.staged_scales: Sequence[Staged | _JoinedScales] = [self._a_scales] if self._a_scales else []
        if self._joins_scales:
            assert self._a_scales is not None and self._b_scales is not None
            self.staged_scales, self._b_scales = [_JoinedScales(self._a_scales, self._b_scales)], None

    def zeros(self) -> lang.Tile:
        return lang.make_tile(self._gemm.c_distribution, "float32", 0, "acc") if self._is_scaled else self._gemm.zeros()

    def fetch_weights(self, step: lang.Index) -> list[lang.FetchedTile]:
        """The elements, and then any scales."""
        fetched = _fetch_parts(self._item, self._work.b, step, self._parts, self._gemm.b_distribution)
        if self._b_scales is None:
            return fetched
        held = _scale_distribution(self._work, 1, self._gemm.c_distribution)
        return fetched + _fetch_parts(self._item, self._b_scales, step, self._parts, held)

    def read(self, stage: int, block: int, down: int) -> list[lang.Tile]:
        """A's elements, and then any scales: A's for the whole row, or the joined ones of each part."""
        gemm, parts, top = self._gemm, self._parts, down * self._parts.tile[0]
        scales = []
        if self._a_scales:
            held = _scale_distribution(self._work, 0, gemm.c_distribution)
            joined = [(across, parts.across) for across in range(parts.across)]
            shares = joined if self._joins_scales else [(block, parts.blocks)]
            scales = [self._a_scales.read(held, stage, top, *share) for share in shares]
        return [self.a.read(gemm.a_distribution, stage, top, block, parts.blocks), *scales]

    def multiply(self, sums: Sums, weights: list[lang.FetchedTile], reads: Reads) -> None:
        gemm, parts = self._gemm, self._parts
        unscaled: list[list[lang.Tile]] = []
        for block, down, (a, *staged) in reads:
            if down == 0:
                first, first_scale = block * parts.across, (parts.blocks + block) * parts.across
                b = [each.finish() for each in weights[first : first + parts.across]]
                b_scales = [each.finish().T for each in weights[first_scale : first_scale + parts.across]]
            for across, total in enumerate(sums[down]):
                if not self._is_scaled:
                    gemm(total, a, b[across])
                    continue
                if len(unscaled) * gemm.c_distribution.slots >= SCALED_AT_ONCE:
                    for each in unscaled:
                        _add_scaled(*each)
                    lang.schedule_hint("sched_barrier", [0])  # so that the next sums take the same registers
                    unscaled = []
                if across == 0 and not self.reads_ahead:
                    hints.await_reads()
                of_block = gemm.zeros()
                gemm(of_block, a, b[across])
                scales = [staged[across]] if self._joins_scales else [*staged, *b_scales[across : across + 1]]
                unscaled.append([total, of_block, *scales])
        for each in unscaled:
            _add_scaled(*each)


class ByMicroscaledGemm:
    """Both operands stay codes, and the matrix instruction takes their exponents."""

    reads_ahead = True

    def __init__(self, work: GemmWork, item: WorkItem, parts: Parts) -> None:
        of_a, of_b = work.problem.quantization
        assert of_a and of_a.codes and of_a.exponents and of_b and of_b.codes and of_b.exponents
        shape, formats = work.shape, (of_a.code_dtype, of_b.code_dtype)
        self._item, self._parts = item, parts
        self._gemm = lang.MicroscaledGemm(
            parts.tile, formats, shape.block_warps, shape.warp_tile, work.traits.transpose_c
        )
        self.a = _stage_a(item, of_a.codes, parts, self._gemm.a_distribution)
        self._b = of_b.codes
        self._a_exponents = _stage_exponents(of_a.exponents, 0, parts)
        self._b_exponents = _stage_exponents(of_b.exponents, 1, parts)
        self.staged_scales: Sequence[Staged | _JoinedScales] = [*self._a_exponents, *self._b_exponents]

    def zeros(self) -> lang.Tile:
        return self._gemm.zeros()

    def fetch_weights(self, step: lang.Index) -> list[lang.FetchedTile]:
        return _fetch_parts(self._item, self._b, step, self._parts, self._gemm.b_distribution)

    def read(self, stage: int, block: int, down: int) -> list[lang.Tile]:
        """A's codes and exponents; and with a block's first part, B's exponents."""
        gemm, top, blocks = self._gemm, down * self._parts.tile[0], self._parts.blocks
        tiles = [self.a.read(gemm.a_distribution, stage, top, block, blocks)]
        tiles.append(self._a_exponents[0].read(gemm.a_scale_distribution, stage, top, block, blocks))
        if down == 0:
            tiles.append(self._b_exponents[0].read(gemm.b_scale_distribution, stage, 0, block, blocks))
        return tiles

    def multiply(self, sums: Sums, weights: list[lang.FetchedTile], reads: Reads) -> None:
        for block, down, (a, a_exponents, *of_b) in reads:
            if down == 0:
                b, (b_exponents,) = lang.bitcast(weights[block].finish(), "uint8"), of_b
            self._gemm(sums[down][0], lang.bitcast(a, "uint8"), b, a_exponents, b_exponents)
