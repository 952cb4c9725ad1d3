"""The backward pass's first launch, which finds what each query contributes to the gradients of all its scores."""

import math

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.epilogue import as_column
from pytile.ops.fmha.mask import Mask
from pytile.ops.fmha.problem import LOG2_E, Problem
from pytile.ops.fmha.sequences import Sequence, matrix_of
from pytile.ops.fmha.shape import LEAST_TILE
from pytile.ops.fmha.softmax import Units, scores_of
from pytile.ops.fmha.tiling import Block, Tiling

_COARSE_LSE = 2.0**13  # from here on, rounding it to float32 changes the probabilities by more than fp16 would
_RECOUNTED_KEYS, _RECOUNTED_DEPTH = 16, 32  # of one product; few, so that this rare code compiles quickly
_SUMMED_SLOTS = 256


# For each query:
LSE = 0  # in `Units`; +inf for a query that sees nothing, whose probabilities are then 0
DELTA = 1  # the sum of o * do
CORRECTION = 2  # to the base-2 logarithm of each probability; only with a score function


@attrs.frozen(eq=False)
class StatisticsArray:
    """[batch, head, slot * height + statistic, query in the tile]"""

    of_queries: Tiling
    view: lang.TensorView
    negates_delta: bool  # so that the sums of dP can start from it

    @staticmethod
    def height_for(problem: Problem) -> int:
        """Three rows would not keep TMA's boxes aligned."""
        return 4 if problem.score else 2

    @property
    def lengths(self) -> tuple[int, int]:
        return self.height_for(self.of_queries.problem), self.of_queries.rows

    @property
    def _count(self) -> int:
        return 3 if self.of_queries.problem.score else 2

    def window(
        self, sequence: Sequence, head: lang.Index, tile: lang.Index, is_unmasked: bool = False
    ) -> lang.TileWindow:
        top = self.of_queries.slot_of(sequence, tile) * self.lengths[0]
        view = self.view.in_bounds(0, 1, 2) if is_unmasked else self.view
        return lang.make_tile_window(view, self.lengths, (sequence.queries.batch, head, top, 0))

    def for_columns(self, staged: lang.TileWindow, scores: lang.Tile, at: int) -> lang.Tile:
        """One statistic, from a copy of `window`."""
        return lang.load_tile(staged.at((at, 0), (1, self.lengths[1])), like=scores)

    def for_rows(
        self, sequence: Sequence, head: lang.Index, top: lang.Index, scores: lang.TileDistribution
    ) -> list[lang.Tile]:
        height, width = self.lengths
        queries = lang.tile_coordinates(lang.make_tile(scores.reduced(1), fill=0))[0] + top
        first = (queries // width + self.of_queries.slot_of(sequence, 0)) * height
        batch = sequence.queries.batch
        return [lang.gather(self.view, batch, head, first + at, queries % width) for at in range(self._count)]


def _recounted(tiling: Tiling, sequence: Sequence, head: lang.Index, top: lang.Index, lse: lang.Tile) -> lang.Tile:
    """The correction that makes each row's probabilities add up to 1.

    A bias such as -3e38 along a whole row swallows the logarithm of the row's sum, so `lse` no longer holds it. Few
    tiles have such a row, and only those compute their scores once more.
    """
    problem, mask = tiling.problem, Mask(tiling, hides_spare_rows=False)
    size = problem.padded_sizes()[0]
    assert lse.distribution is not None
    correction = lang.make_tile(lse.distribution, fill=0)
    is_coarse = (abs(lse) > _COARSE_LSE) & (lse < math.inf)
    with lang.when(lang.reduce(is_coarse, "max")):
        gemm = lang.BlockGemm((tiling.rows, tiling.columns, _RECOUNTED_DEPTH), problem.dtype)
        origin = lang.redistribute(lse, gemm.c_distribution.reduced(1))
        total = lang.make_tile(gemm.c_distribution.reduced(1), fill=0)
        if "sinks" in problem.views:
            total += lang.exp(lang.gather(problem.views["sinks"], head) - origin)
        q_matrix = matrix_of(problem.operand("q"), sequence.queries, head)
        k_matrix = matrix_of(problem.operand("k"), sequence.keys, head // problem.constants.group)
        first, count = mask.reached_tiles(sequence, top)
        for tile in lang.range(first, first + count, name="tile"):
            block, products = Block(sequence, head, top, tile * tiling.columns), gemm.zeros()
            for depth in lang.range(0, size, _RECOUNTED_DEPTH, name="depth"):
                q = lang.make_tile_window(q_matrix, (tiling.rows, _RECOUNTED_DEPTH), (top, depth))
                gemm(
                    products,
                    q,
                    lang.make_tile_window(k_matrix, (tiling.columns, _RECOUNTED_DEPTH), (block.left, depth)),
                )
            powers = lang.exp2((scores_of(mask, block, products) - origin) * LOG2_E)
            total += lang.reduce(lang.where(mask.visible(block, products), powers, 0.0), "sum", 1, keepdims=True)
        found = lang.redistribute(-lang.log2(total), lse.distribution)
        correction.assign(lang.where(is_coarse, found, 0.0))
    return correction


def _sum_sink_gradients(program: pt.ProgramTrace, problem: Problem, parts: lang.TensorView) -> None:
    by_head = parts.merge([1], [0, 2])
    with program.launch("fmha_sink_gradients", [problem.heads], warps=1, auxiliary=True):
        total = lang.make_tile((_SUMMED_SLOTS,), fill=0)
        for left in lang.range(0, by_head.shape[1], _SUMMED_SLOTS, name="left"):
            total += lang.load_tile(lang.make_tile_window(by_head, total.shape, (lang.block_id(), left)))
        lang.scatter(problem.views["d_sinks"], lang.reduce(total, "sum"), lang.block_id())


def find_statistics(
    program: pt.ProgramTrace, problem: Problem, queries: int, cleared: lang.TensorView | None, negates_delta: bool
) -> StatisticsArray:
    """For tiles of so many `queries`. On the way it clears an array of [batch, head, slot, elements]."""
    tiling = Tiling(problem, owns_keys=False, rows=queries, columns=_RECOUNTED_KEYS)
    height, value_size = StatisticsArray.height_for(problem), problem.padded_sizes()[1]
    batches, heads, slots = problem.queries.batches, problem.heads, tiling.slots
    array = StatisticsArray(
        tiling, program.workspace("statistics", "float32", [batches, heads, slots * height, queries]), negates_delta
    )
    wants_sinks = "d_sinks" in problem.views
    sink_parts = program.workspace("sink parts", "float32", [batches, heads, slots]) if wants_sinks else None

    with program.launch("fmha_statistics", [tiling.count_items(program)], queries // LEAST_TILE, auxiliary=True):
        # 1. The tile. Heads are innermost, as they mostly are in memory.
        head, of_all = (
            lang.let("head", lang.block_id() % lang.maximum(heads, 1)),
            lang.block_id() // lang.maximum(heads, 1),
        )
        batch, slot = (
            lang.let("batch", of_all // lang.maximum(slots, 1)),
            lang.let("slot", of_all % lang.maximum(slots, 1)),
        )
        sequence, tile = tiling.tile_in(batch, slot)
        top, span = tile * queries, sequence.queries

        # 2. Its statistics.
        by_rows = lang.make_raked_distribution((queries, value_size), lang.num_warps(), program.target.warp_size, 8)
        o, do = (
            lang.load_tile(
                lang.make_tile_window(matrix_of(problem.views[name], span, head), by_rows.lengths, (top, 0), by_rows)
            )
            for name in ("o", "do")
        )
        delta = lang.reduce(o * do, "sum", 1, keepdims=True)
        lse_window = lang.make_tile_window(
            matrix_of(as_column(problem.views["lse"]), span, head), delta.shape, (top, 0)
        )
        lse = lang.load_tile(lse_window, -math.inf, like=delta)
        lse = lang.where(lse == -math.inf, math.inf, lse)
        found = [Units.of(problem).from_natural(lse), -delta if negates_delta else delta]
        if problem.score:
            found += [_recounted(tiling, sequence, head, top, lse)] * 2
        for at, statistic in enumerate(found):
            lang.store_tile(
                lang.make_tile_window(array.view, (1, queries), (batch, head, slot * height + at, 0)), statistic.T
            )

        # 3. What else needs a pass over the queries.
        if sink_parts:
            shares = lang.exp(lang.gather(problem.views["sinks"], head) - lse)
            lang.scatter(sink_parts, -lang.reduce(shares * delta, "sum"), batch, head, slot)
        if cleared:
            lang.store_tile(lang.make_tile_window(cleared, (int(cleared.shape[3]),), (batch, head, slot, 0)), 0)
    if sink_parts:
        _sum_sink_gradients(program, problem, sink_parts)
    return array
