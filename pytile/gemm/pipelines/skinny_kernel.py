"""The main loop of `GemmPipelineSkinny`: each thread loads its own elements of A and B, and multiplies them out.

Along each axis, a block's tile is dealt out in four steps. For an N of 16, on 2 warps with 2 lanes each and runs of 2:

    repeat   0 0 0 0 0 0 0 0 1 1 1 1 1 1 1 1
    warp     0 0 0 0 1 1 1 1 0 0 0 0 1 1 1 1
    lane     0 0 1 1 0 0 1 1 0 0 1 1 0 0 1 1
    run      0 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytile import lang
from pytile.gemm.pipelines.traffic import runs_along_batch
from pytile.gemm.work import GemmWork, WorkItem

AXES = ("batch", "m", "n", "k")


class Spread(NamedTuple):
    """The factors of a block's tile along one axis."""

    repeats: int
    warps: int
    lanes: int
    run: int


_REPEAT, _WARP, _LANE, _RUN = range(4)


def runs_along_rows(view: lang.TensorView) -> bool:
    """Whether A is contiguous along M, or B along N."""
    return lang.contiguous_axis(view) == 0


def lane_order(a: lang.TensorView, b: lang.TensorView) -> list[str]:
    """The axes, slowest first, such that neighbouring lanes read neighbouring elements."""
    rows = {"m": runs_along_rows(a), "n": runs_along_rows(b)}
    order = [*(axis for axis in rows if not rows[axis]), "k", *(axis for axis in rows if rows[axis])]
    return [*order, "batch"] if runs_along_batch(a) or runs_along_batch(b) else ["batch", *order]


def _distribution(
    spreads: Mapping[str, Spread], lanes: Sequence[str], axes: Sequence[str], fastest: str
) -> lang.TileDistribution:
    """Of a tile with these axes. Threads that differ only along the others hold the same elements."""
    names = {(axis, factor): (1 + at, factor) for at, axis in enumerate(axes) for factor in range(4)}
    copies = [(axis, factor) for axis in AXES if axis not in axes for factor in (_WARP, _LANE)]
    names |= {copy: (0, at) for at, copy in enumerate(copies)}
    slots = sorted(axes, key=lambda axis: axis == fastest)
    return lang.make_tile_distribution(
        hs=[spreads[axis] for axis in axes],
        ps=[[names[axis, _WARP] for axis in AXES], [names[axis, _LANE] for axis in lanes]],
        ys=[names[axis, factor] for axis in slots for factor in (_REPEAT, _RUN)],
        rs=[spreads[axis][factor] for axis, factor in copies],
    )


class SkinnyKernel:
    def __init__(self, spreads: Mapping[str, Spread], work: GemmWork) -> None:
        self._work = work
        self._k = spreads["k"]
        lanes = lane_order(work.a, work.b)
        self._a = _distribution(spreads, lanes, ("batch", "m", "k"), "m" if runs_along_rows(work.a) else "k")
        self._b = _distribution(spreads, lanes, ("batch", "n", "k"), "n" if runs_along_rows(work.b) else "k")
        # The threads that share K each have a sum of their own.
        one_sum_each = {**spreads, "k": self._k._replace(repeats=1, run=1)}
        self._sums = _distribution(one_sum_each, lanes, AXES, "m" if runs_along_rows(work.problem.out) else "n")

    def trace(self) -> None:
        for item in self._work.items():
            sums = lang.make_tile(self._sums, lang.arithmetic_type(self._work.a.dtype), 0, "acc")
            for step in lang.range(item.steps):
                self._multiply(sums, item, step)
            m, n, _ = self._work.shape.block_tile
            self._work.finish(item, self._total(sums), slice_lengths=(m, n // self._work.problem.column_parts))

    def _total(self, sums: lang.Tile) -> lang.Tile:
        """Over the threads that share K, as [m, n]; or [batch, m, n], if there are several."""
        batches, m, n, _ = sums.shape
        warps = self._k.warps
        of_warps = lang.reduce(lang.reshape(sums, (batches, m, n, warps, self._k.lanes)), "sum", -1)
        if warps == 1:
            return lang.reshape(of_warps, (batches, m, n) if batches > 1 else (m, n))

        # Unlike in `lang.reduce`, each thread adds up only its share of the elements.
        lds = lang.allocate_lds((warps, m, n), sums.dtype, "sums")
        if self._work.has_many_items:
            lang.block_sync_lds()
        by_element = lds.merge([1], [2], [0])
        lang.store_tile(lang.make_tile_window(by_element, (m, n, warps)), lang.reshape(of_warps, (m, n, warps)))
        lang.block_sync_lds()
        total = lang.load_tile(lang.make_tile_window(lds, (m, n)))
        for warp in range(1, warps):
            total += lang.load_tile(lang.make_tile_window(lds, (m, n), (warp, 0, 0)))
        return total

    def _multiply(self, sums: lang.Tile, item: WorkItem, step: lang.Index) -> None:
        a = self._load(item.a_window(step), self._a)
        b = self._load(item.b_window(step), self._b)
        for repeat, within in itertools.product(range(self._k.repeats), range(self._k.run)):
            of_a, of_b = (self._one_k_each(operand, repeat, within) for operand in (a, b))
            sums += lang.make_tile(self._sums, sums.dtype, of_a[:, :, None, :]) * of_b[:, None, :, :]

    def _load(self, first: lang.TileWindow, distribution: lang.TileDistribution) -> lang.Tile:
        """The tiles of all the block's batches, as [batch, row, repeat of K, thread along K, run of K]."""
        tile = lang.load_tile(first.at((0, 0), distribution.lengths), distribution=distribution)
        tile = lang.cast_tile(tile, lang.arithmetic_type(tile.dtype))
        k = self._k
        return lang.reshape(tile, (*tile.shape[:2], k.repeats, k.warps * k.lanes, k.run))

    def _one_k_each(self, operand: lang.Tile, repeat: int, within: int) -> lang.Tile:
        """As [batch, row, thread along K]."""
        batches, rows, _, threads, _ = operand.shape
        part = lang.slice_tile(operand, (0, 0, repeat, 0, within), (batches, rows, 1, threads, 1))
        return lang.reshape(part, (batches, rows, threads))
