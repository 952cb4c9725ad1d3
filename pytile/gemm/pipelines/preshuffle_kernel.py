"""The loop of `GemmPipelinePreshuffle`: A passes through LDS, and B goes straight to the operand registers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pytile import lang
from pytile.gemm.pipelines import hints
from pytile.gemm.pipelines.preshuffle_parts import VECTOR_BYTES, Parts, is_microscaled, scales_each_step
from pytile.gemm.pipelines.preshuffle_products import (
    ByBlockGemm,
    ByMicroscaledGemm,
    PartProduct,
    Reads,
    Sums,
    scales_of_all_k,
)
from pytile.gemm.pipelines.scales import scaled
from pytile.gemm.pipelines.single_role import reclaim_lds
from pytile.gemm.pipelines.staging import assign
from pytile.gemm.work import GemmWork, WorkItem

_IS_MACHINERY = True
_MOST_ACCESSES = 16  # of a chore, that are dealt out among a part's MFMAs


class _Chore(NamedTuple):
    """Accesses of one kind, for a later step."""

    kind: int
    run: Callable[[], None]


def _stop_reordering() -> None:
    lang.schedule_hint("sched_barrier", [0])


def _await_all_but(newest: list[lang.FetchedTile]) -> None:
    """One wait, in place of one for each load."""
    held = [
        tile.distribution.slots * tile.dtype.itemsize for each in newest for tile in each.tiles if tile.distribution
    ]
    lang.schedule_hint("wait_for_loads", [sum(lang.ceil_div(nbytes, VECTOR_BYTES) for nbytes in held)])


class _Loop:
    def __init__(self, item: WorkItem, parts: Parts, product: PartProduct, sums: Sums) -> None:
        self._item, self._product, self._sums = item, product, sums
        self._places = list(itertools.product(range(parts.blocks), range(parts.down)))
        self._last = lang.maximum(item.steps - 1, 0)
        self._scales, self._a = self._fetch_staged(0)

    def _clamped(self, step: lang.Index) -> lang.Index:
        """A prefetch past the last tile fetches that one again."""
        prefetched: lang.Index = lang.let("prefetched", lang.minimum(step, self._last))
        return prefetched

    def _fetch_staged(self, step: lang.Index) -> tuple[list[lang.FetchedTile], lang.FetchedTile]:
        """The scales come first, so that a wait for them leaves A in flight."""
        scales = [each.fetch(self._item, step) for each in self._product.staged_scales]
        if scales:
            hints.keep_order_but_of_products()
        return scales, self._product.a.fetch(self._item, step)

    def _refetch_staged(self, step: lang.Index) -> None:
        scales, a = self._fetch_staged(self._clamped(step))
        assign([*self._scales, self._a], [*scales, a])

    def _write_scales(self, stage: int) -> None:
        for each, tile in zip(self._product.staged_scales, self._scales):
            each.write(tile.finish(), stage)

    def _write_a(self, stage: int) -> None:
        self._product.a.write(self._a.finish(), stage)

    def _read_ahead(self, stage: int) -> Iterator[list[lang.Tile]]:
        """As a row of parts is handed over, the next one's reads have started."""
        tiles = self._product.read(stage, *self._places[0])
        for place in self._places[1:]:
            hints.await_reads()
            following = self._product.read(stage, *place)
            yield tiles
            tiles = following
        hints.await_reads()
        yield tiles

    def _rows_of_parts(self, stage: int, chores: Sequence[_Chore]) -> Reads:
        """The first ones each carry a chore."""
        when_needed = (self._product.read(stage, *place) for place in self._places)
        reads = self._read_ahead(stage) if self._product.reads_ahead else when_needed
        for number, ((block, down), tiles) in enumerate(zip(self._places, reads)):
            _stop_reordering()
            if number < len(chores):
                chores[number].run()
            yield block, down, tiles
            if number < len(chores):
                groups = [(chores[number].kind, 1, 0), (hints.MFMA, 1, 0)] * _MOST_ACCESSES
                lang.schedule_hint("sched_group_barrier", *groups)
            _stop_reordering()

    def _take_step(self, step: lang.Index, stage: int, weights: list[lang.FetchedTile]) -> list[lang.FetchedTile]:
        """Returns the next step's weights. Their loads start before A's are waited for, so some stay in flight."""
        following: list[lang.FetchedTile] = []

        def write_a() -> None:
            _await_all_but(following)
            self._write_a(1 - stage)

        chores = [
            _Chore(hints.GLOBAL_READ, lambda: following.extend(self._product.fetch_weights(self._clamped(step + 1)))),
            _Chore(hints.LDS_WRITE, write_a),
            _Chore(hints.GLOBAL_READ, lambda: self._refetch_staged(step + 2)),
        ]
        lang.block_sync_lds()
        _await_all_but([self._a])
        self._write_scales(1 - stage)  # first, since the compiler would move loads past a branch round these
        if len(self._places) < len(chores):  # a tile so small waits for memory anyway
            for chore in chores:
                chore.run()
                _stop_reordering()
            chores = []
        self._product.multiply(self._sums, weights, self._rows_of_parts(stage, chores))
        _stop_reordering()
        return following

    def run(self, work: GemmWork) -> None:
        even = self._product.fetch_weights(0)
        reclaim_lds(work)
        self._write_scales(0)
        self._write_a(0)
        _stop_reordering()
        self._refetch_staged(1)
        for step in lang.range(0, self._item.steps, 2):
            odd = self._take_step(step, 0, even)
            with lang.when(step < self._last):
                assign(even, self._take_step(step + 1, 1, odd))
            _stop_reordering()


def trace_items(work: GemmWork) -> None:
    problem, shape = work.problem, work.shape
    uses_exponents = is_microscaled(problem, shape, lang.target())
    parts = Parts.of(shape, problem, uses_exponents)
    for item in work.items():
        with lang.lds_scope():
            product: PartProduct = (ByMicroscaledGemm if uses_exponents else ByBlockGemm)(work, item, parts)
            sums = [[product.zeros() for _ in range(parts.across)] for _ in range(parts.down)]
            with lang.when(item.steps > 0):
                _Loop(item, parts, product, sums).run(work)
        accumulator = lang.join([lang.join(row, 1) for row in sums], 0)
        if problem.is_scaled and not scales_each_step(problem):
            accumulator = scaled(accumulator, scales_of_all_k(work, item, accumulator))
        work.finish(item, accumulator)
