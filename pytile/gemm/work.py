"""What a pipeline is given: the problem, its work items, and the way to hand over an accumulator."""

import contextlib
from collections.abc import Iterable, Iterator

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index, marked
from pytile.epilogue.chainer import EpilogueChainer
from pytile.epilogue.runner import Feed, Handover, run_chain
from pytile.gemm.partial_sums import PartialSums
from pytile.gemm.problem import GemmProblem, arguments_of
from pytile.gemm.schedule import Assignment, Schedule
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.stacks import run_chain_on_stack


def _all_marked(indices: Iterable[Index]) -> tuple[Index, ...]:
    return tuple(map(marked, indices))


@attrs.frozen(eq=False)
class WorkItem:
    """One tile of the result, and a run of `steps` tiles along K, which may be empty.

    Where a block takes several batches, the origin and the windows are those of the first.
    """

    round: Index = attrs.field(converter=marked)  # counts this block's items from 0
    steps: Index = attrs.field(converter=marked)
    origin: tuple[Index, ...] = attrs.field(converter=_all_marked)  # the batch, row and column of the result's tile
    _assignment: Assignment
    _work: "GemmWork"

    def a_window(self, step: Index) -> lang.TileWindow:
        """The [m, k] tile of A for a step."""
        return self.window_on(self._work.a, 0, step)

    def b_window(self, step: Index) -> lang.TileWindow:
        """The [n, k] tile of B for a step."""
        return self.window_on(self._work.b, 1, step)

    def window_on(self, view: lang.TensorView, side: int, step: Index, columns: int | None = None) -> lang.TileWindow:
        """The same for a view that has the rows of A (`side` 0) or of B (1), and `columns` for each step."""
        tile, place = self._work.shape.block_tile, self._assignment.place
        columns = columns or tile[2]
        left = place.first_k + (self._assignment.first_step + step) * columns
        origin = (marked(place.operand_batches[side]), self.origin[1 + side], left)
        return lang.make_tile_window(view, (tile[side], columns), origin)


class GemmWork:
    """A block's share of a GEMM. `a` is [batch, m, k] and `b` is [batch, n, k]; reach them through the items.

    `problem` has the other views. `epilogue` is the chain that `finish` runs, which has no ops where every item
    leaves a partial sum.
    """

    def __init__(
        self,
        problem: GemmProblem,
        shape: TileGemmShape,
        traits: TileGemmTraits,
        schedule: Schedule,
        chain: EpilogueChainer,
        partial_sums: PartialSums | None,
    ) -> None:
        self.problem = problem
        self.a, self.b = problem.a, problem.b
        self.shape = shape
        self.traits = traits
        self.epilogue = chain if schedule.finishes_tiles else EpilogueChainer([])
        self._schedule = schedule
        self._partial_sums = partial_sums
        self._is_finished = False

    @property
    def has_many_items(self) -> bool:
        """Whether `items` is a loop, so that one item's LDS accesses meet the next one's."""
        return self._schedule.loops

    @property
    def has_partial_sums(self) -> bool:
        """Whether an item may be only a part of a tile's K, for which a later launch runs the epilogue."""
        return self._partial_sums is not None

    def items(self) -> Iterator[WorkItem]:
        """Iterate over this once in each role; like `lang.range`, the body is traced once."""
        for assignment in self._schedule.assignments():
            yield WorkItem(assignment.round, assignment.steps, assignment.place.origin, assignment, self)

    def finish(
        self,
        item: WorkItem,
        accumulator: lang.Tile,
        *,
        slice_lengths: tuple[int, int] | None = None,
        feed: Feed | None = None,
        lds_is_idle: bool = False,
    ) -> None:
        """Runs the epilogue. It may take LDS, so leave the main loop's `lang.lds_scope()` first.

        Slices of `slice_lengths` are taken row by row, and every other row backwards. `with feed(number) as windows:`
        encloses the work on each, and gives windows that stand in for some of `problem.inputs`, by name; it is not
        entered for a partial sum. `lds_is_idle` promises that no thread can still be using the LDS that the epilogue
        takes, which saves a barrier.

        Under a `NarrowingOp`, slices count the result's columns. The accumulator is [m, n], or [batch, m, n] where a
        block takes several batches; those have no feed.
        """
        self._is_finished = True
        handover = Handover(slice_lengths, feed, lds_is_idle, is_only_tile=not self.has_many_items)
        if self._schedule.batches > 1:
            wanted = (self._schedule.batches, *self.shape.block_tile[:2])
            if getattr(accumulator, "shape", None) != wanted or feed is not None:
                raise SpecError(f"work.finish got {accumulator!r}; pass a tile of the shape {wanted}, and no feed.")
            with lang.lds_scope():
                run_chain_on_stack(self.epilogue, self.problem, accumulator, item.origin, handover)
            return
        is_whole = item._assignment.is_whole
        # Under Stream-K, only the running kernel knows whether an item is a whole tile.
        may_be_either = self.has_partial_sums and len(self.epilogue.ops) > 0
        if self._partial_sums is not None:
            with lang.when(is_whole == 0) if may_be_either else contextlib.nullcontext():
                self._partial_sums.store(item.origin, item._assignment.slot, accumulator)
        if self.epilogue.ops:
            with lang.lds_scope(), lang.when(is_whole) if may_be_either else contextlib.nullcontext():
                run_chain(self.epilogue, arguments_of(self.problem), accumulator, item.origin, handover)


def is_finished(work: GemmWork) -> bool:
    """Whether the pipeline has called `finish`."""
    return work._is_finished
