"""The tiles of columns that an item steps through."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.mask import Mask
from pytile.ops.fmha.sequences import MOST_POSITIONS
from pytile.ops.fmha.tile_lists import TileLists, list_tiles
from pytile.ops.fmha.tiling import Item, Tiling


class Step(NamedTuple):
    tile: lang.Index  # within the sequence
    is_edge: lang.Index


class Steps(NamedTuple):
    length: lang.Index
    at: Callable[[lang.Index], Step]


@attrs.frozen(eq=False)
class Walk:
    """The band gives a range of tiles. For a mask function, earlier launches have listed them."""

    mask: Mask
    lists: TileLists | None

    @property
    def tiling(self) -> Tiling:
        return self.mask.tiling

    def _in_band(self, item: Item) -> Steps:
        top, columns = item.tile * self.tiling.rows, self.tiling.columns
        first, count = self.mask.reached_tiles(item.sequence, top)
        full_start, full_end = self.mask.full_columns(item.sequence, top)

        def at(step: lang.Index) -> Step:
            left = (first + step) * columns
            return Step(first + step, (left < full_start) | (left + columns > full_end))

        return Steps(count, at)

    def steps(self, item: Item, head: lang.Index) -> Steps:
        if self.lists:
            count, read = self.lists.open(item.sequence, head, item.tile)
            whole = Steps(count, lambda step: Step(*read(step)))
        else:
            whole = self._in_band(item)
        splits = self.tiling.splits
        if splits == 1:
            return whole
        share = lang.ceil_div(whole.length, splits)
        first = lang.bounded(lang.minimum(item.split * share, whole.length), 0, MOST_POSITIONS, "first_step")
        count = lang.bounded(lang.minimum(share, whole.length - first), 0, MOST_POSITIONS, "steps")
        return Steps(count, lambda step: whole.at(first + step))


def plan_walk(program: pt.ProgramTrace, tiling: Tiling, hides_spare_rows: bool) -> Walk:
    mask = Mask(tiling, hides_spare_rows)
    return Walk(mask, list_tiles(program, mask) if tiling.problem.mask else None)
