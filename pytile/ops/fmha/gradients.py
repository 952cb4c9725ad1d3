"""One step of the backward pass, whichever side a kernel owns.

With P the probabilities and dP = do v^T, the scores' gradient is dS = P (dP - delta). Then dv = P^T do, dk = dS^T q and
dq = dS k. A kernel that owns keys computes the transposes of P and dS, so that both are operands where they lie.
"""

import math
from collections.abc import Callable, Iterable

import attrs

from pytile import lang
from pytile.ops.fmha.array_gradients import ArrayGradients, Collector, Task, differentiate
from pytile.ops.fmha.dropout import kept_scale, with_dropout
from pytile.ops.fmha.epilogue import store_rows
from pytile.ops.fmha.key_sums import KeySums
from pytile.ops.fmha.owned import is_rdna
from pytile.ops.fmha.problem import LOG2_E, Problem
from pytile.ops.fmha.query_sums import QuerySums
from pytile.ops.fmha.sequences import matrix_of, whole
from pytile.ops.fmha.softmax import Boost, Units, hide_on_edge, scores_of
from pytile.ops.fmha.statistics import CORRECTION, DELTA, LSE, StatisticsArray
from pytile.ops.fmha.steps import Walk
from pytile.ops.fmha.tiling import Block, Item, Tiling


@attrs.frozen(eq=False)
class BackwardPass:
    """What one kernel computes."""

    walk: Walk
    statistics: StatisticsArray
    sizes: tuple[int, int]  # of the heads, padded
    results: tuple[str, ...]  # of "dq", "dk" and "dv", those that it sums in registers
    key_sums: KeySums | None = None  # to which those go, if blocks share each tile's steps
    query_sums: QuerySums | None = None  # to which it adds its part of dq
    arrays: tuple[ArrayGradients, Task] | None = None

    @property
    def name(self) -> str:
        return "_".join(["fmha_backward", *(["dq"] if self.query_sums else []), *self.results])

    @property
    def tiling(self) -> Tiling:
        return self.walk.tiling

    @property
    def problem(self) -> Problem:
        return self.tiling.problem

    @property
    def needs_score_gradients(self) -> bool:
        return self.results != ("dv",)

    @property
    def owned_names(self) -> tuple[str, ...]:
        """The first is a factor of the scores, and the second of dP."""
        names = ("k", "v") if self.tiling.owns_keys else ("q", "do")
        return names if self.needs_score_gradients else names[:1]

    @property
    def streamed_names(self) -> tuple[str, str]:
        return ("q", "do") if self.tiling.owns_keys else ("k", "v")

    @property
    def factors(self) -> dict[str, int]:
        """For each result, which of the streamed tiles it sums."""
        return {name: 1 if name == "dv" else 0 for name in self.results}

    def members(self) -> Iterable[lang.Index]:
        """A loop over the query heads that an item serves, counted from its first."""
        return lang.range(self.tiling.item_heads, name="member") if self.tiling.item_heads > 1 else [0]

    def owned_windows(self, item: Item) -> list[lang.TileWindow]:
        span, head, rows = self.tiling.row_span(item.sequence), self.owned_head(item), self.tiling.rows
        return [
            lang.make_tile_window(matrix_of(self.problem.views[name], span, head), (rows, size), (item.tile * rows, 0))
            for name, size in zip(self.owned_names, self.sizes)
        ]

    def owned_head(self, item: Item) -> lang.Index:
        return item.head // self.problem.constants.group if self.tiling.owns_keys else item.head

    def streamed_head(self, head: lang.Index) -> lang.Index:
        return head if self.tiling.owns_keys else head // self.problem.constants.group

    def make_collector(self, scores: lang.TileDistribution) -> Collector | None:
        return Collector(*self.arrays, scores) if self.arrays else None

    def store(self, item: Item, name: str, sums: lang.Tile) -> None:
        boost = Boost.of(self.problem)
        factor = self.problem.scale / boost.d_scores
        if name == "dv":
            factor = kept_scale(self.problem.meaning.dropout) / boost.probabilities
        result = self.key_sums.part(name, item.split) if self.key_sums else self.problem.views[name]
        matrix = matrix_of(result, whole(self.tiling.row_span(item.sequence)), self.owned_head(item))
        store_rows(matrix, item.tile * self.tiling.rows, sums * factor)


@attrs.frozen(eq=False)
class GradientStep:
    """The functions let a kernel wait for each product, and read each statistic, as late as can be."""

    work: BackwardPass
    block: Block
    is_edge: lang.Index
    statistic: Callable[[int], lang.Tile]
    collector: Collector | None
    is_centred: bool = False  # whether what the kernel gives for dP is already less delta

    def _kept(self, tile: lang.Tile) -> lang.Tile:
        return with_dropout(self.work.tiling, self.block, tile)

    def _probabilities(self, scores: lang.Tile) -> lang.Tile:
        units = Units.of(self.work.problem)
        shifted = scores * units.before - self.statistic(LSE)
        if self.work.problem.score:
            return lang.exp2(shifted * LOG2_E + self.statistic(CORRECTION))
        return units.power(shifted)

    def _centred(self, d_probabilities: lang.Tile) -> lang.Tile:
        if self.is_centred:
            return d_probabilities
        kept, delta = self._kept(d_probabilities) * kept_scale(self.work.problem.meaning.dropout), self.statistic(DELTA)
        return kept + delta if self.work.statistics.negates_delta else kept - delta

    def _as_weights(self, probabilities: lang.Tile) -> lang.Tile:
        problem = self.work.problem
        return lang.cast_tile(self._kept(probabilities) * Boost.of(problem).probabilities, problem.dtype)

    def _as_factor(self, d_scores: lang.Tile) -> lang.Tile:
        return lang.cast_tile(d_scores * Boost.of(self.work.problem).d_scores, self.work.problem.dtype)

    def run(
        self, products: lang.Tile, d_probabilities: Callable[[], lang.Tile], use_weights: Callable[[lang.Tile], None]
    ) -> lang.Tile | None:
        """Hands `use_weights` the factor of dv, and returns dS, as far as the kernel needs them.

        Without a score function, `use_weights` is called before `d_probabilities`; with one, after.
        """
        work, mask = self.work, self.work.walk.mask
        if work.problem.score and work.needs_score_gradients:
            # RDNA's compilers would read dP's operands before the branch that masks, and multiply them after it.
            early = None if is_rdna(lang.target()) else d_probabilities()
            hide_on_edge(mask, self.block, self.is_edge, products)
            weights, d_scores = self._through_function(products, d_probabilities() if early is None else early)
            if "dv" in work.results:
                use_weights(weights)
            return d_scores
        scores = scores_of(mask, self.block, products)
        hide_on_edge(mask, self.block, self.is_edge, scores)
        probabilities = self._probabilities(scores)
        if "dv" in work.results:
            use_weights(self._as_weights(probabilities))
        return self._as_factor(probabilities * self._centred(d_probabilities())) if work.needs_score_gradients else None

    def _through_function(self, products: lang.Tile, d_probabilities: lang.Tile) -> tuple[lang.Tile, lang.Tile]:
        """A function and its slope may be anything where they are hidden, so a product of -inf marks those places."""
        work, function = self.work, self.work.problem.score
        assert function is not None
        position, names = work.tiling.position(self.block, products), self.collector.names if self.collector else []
        scores, pullback, reads = differentiate(function, names, products * work.problem.scale, position)
        probabilities = lang.where(products == -math.inf, 0.0, self._probabilities(scores))
        of_scores, *of_reads = pullback(probabilities * self._centred(d_probabilities))
        is_seen = probabilities != 0  # so a score of -inf counts as hidden too
        for read, terms in zip(reads, of_reads):
            assert self.collector is not None
            self.collector.take(read, lang.where(is_seen, terms, 0.0))
        return self._as_weights(probabilities), self._as_factor(lang.where(is_seen, of_scores, 0.0))
