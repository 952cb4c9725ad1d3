"""What a pipeline is given: the problem, its work items, and the way to hand over an accumulator."""

from collections.abc import Iterator
from typing import Any

import attrs

from pytile import lang
from pytile.core.index import Index
from pytile.epilogue.chainer import EpilogueChainer
from pytile.epilogue.runner import ChainArguments, Handover, run_chain
from pytile.gemm.schedule import Schedule
from pytile.gemm.shape import TileGemmShape, TileGemmTraits


@attrs.frozen
class Problem:
    """`e[g, m, n] = chain(sum over k of a[g, m, k] * b[g, n, k])`. Every operator comes down to these."""

    a: lang.TensorView
    b: lang.TensorView
    e: ChainArguments

    @property
    def sizes(self) -> tuple[Any, Any, Any, Any]:
        """The batch, M, N and K."""
        return (*self.e.out.shape, self.a.shape[2])


@attrs.frozen(eq=False)
class WorkItem:
    """One tile of the result, and a run of `steps` tiles along K, which may be empty."""

    round: Index  # counts this block's items from 0
    steps: Index
    origin: tuple[Index, Index, Index]  # the batch, row and column of the result's tile
    _first_step: Index
    _work: "GemmWork"

    def a_window(self, step: Index) -> lang.TileWindow:
        """The [m, k] tile of A for a step."""
        return self._window(self._work.a, 0, step)

    def b_window(self, step: Index) -> lang.TileWindow:
        """The [n, k] tile of B for a step."""
        return self._window(self._work.b, 1, step)

    def _window(self, view: lang.TensorView, side: int, step: Index) -> lang.TileWindow:
        tile = self._work.shape.block_tile
        origin = (self.origin[0], self.origin[1 + side], (self._first_step + step) * tile[2])
        return lang.make_tile_window(view, (tile[side], tile[2]), origin)


class GemmWork:
    """A block's share of a GEMM. `a` is [batch, m, k] and `b` is [batch, n, k]."""

    def __init__(
        self, problem: Problem, shape: TileGemmShape, traits: TileGemmTraits, schedule: Schedule, chain: EpilogueChainer
    ) -> None:
        self.a, self.b, self.shape, self.traits = problem.a, problem.b, shape, traits
        self._result, self._schedule, self._chain = problem.e, schedule, chain
        self._finished = False

    @property
    def has_many_items(self) -> bool:
        """Whether `items` is a loop, so that one item's LDS accesses meet the next one's."""
        return self._schedule.loops

    def items(self) -> Iterator[WorkItem]:
        """Iterate over this once in each role; like `lang.range`, the body is traced once."""
        for round, origin, first_step, steps in self._schedule.assignments():
            yield WorkItem(round, steps, origin, first_step, self)

    def finish(self, item: WorkItem, accumulator: lang.Tile) -> None:
        """Runs the epilogue. It may take LDS, so leave the main loop's `lang.lds_scope()` first."""
        self._finish(item, accumulator, Handover())

    def _finish(self, item: WorkItem, accumulator: lang.Tile, handover: Handover) -> None:
        self._finished = True
        with lang.lds_scope():
            run_chain(self._chain, self._result, accumulator, item.origin, handover)
