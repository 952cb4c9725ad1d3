"""The tiles of columns that an item steps through."""

from collections.abc import Callable
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.mask import Mask
from pytile.ops.fmha.sequences import MOST_POSITIONS
from pytile.ops.fmha.shape import LEAST_TILE
from pytile.ops.fmha.tile_lists import TileLists, list_tiles
from pytile.ops.fmha.tiling import Item, Tiling


class Step(NamedTuple):
    tile: lang.Index  # within the sequence
    is_edge: lang.Index


class Steps(NamedTuple):
    length: lang.Index
    at: Callable[[lang.Index], Step]


@attrs.frozen(eq=False)
class FullFirst:
    """Steps of which the first `full` meet neighbouring tiles, from `first_full` on, that are no edges."""

    length: lang.Index
    at: Callable[[lang.Index], Step]
    full: lang.Index
    first_full: lang.Index
    no_tile: lang.Index  # which lies beyond the sequence

    @property
    def may_have_full(self) -> bool:
        return not isinstance(self.full, int) or self.full > 0

    def full_tile(self, step: lang.Index) -> lang.Index:
        return self.first_full + step

    def tile_or_none(self, step: lang.Index) -> lang.Index:
        """Loads for a step past the last are all masked, so they need no branch and fetch nothing."""
        return _as_tile_number(lang.where(step < self.length, self.at(step).tile, self.no_tile), "loaded_tile")


def _as_tile_number(index: lang.Index, name: str) -> lang.Index:
    return lang.let(name, lang.bounded(index, 0, MOST_POSITIONS // LEAST_TILE, name))


@attrs.frozen(eq=False)
class Walk:
    """The band gives a range of tiles. For a mask function, earlier launches have listed them."""

    mask: Mask
    lists: TileLists | None

    @property
    def tiling(self) -> Tiling:
        return self.mask.tiling

    @property
    def is_alike_for_all_heads(self) -> bool:
        return self.lists is None or not self.lists.is_per_head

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
        if self.tiling.splits == 1:
            return whole
        first, count = self._share_of_split(item, whole.length)
        return Steps(count, lambda step: whole.at(first + step))

    def _share_of_split(self, item: Item, steps: lang.Index) -> tuple[lang.Index, lang.Index]:
        """Its first step, and how many it has."""
        share = lang.ceil_div(steps, self.tiling.splits)
        first = lang.bounded(lang.minimum(item.split * share, steps), 0, MOST_POSITIONS, "first_step")
        return first, lang.bounded(lang.minimum(share, steps - first), 0, MOST_POSITIONS, "steps")

    def steps_with_full_first(self, item: Item, head: lang.Index) -> FullFirst:
        """The same steps in another order: the band's full tiles, the edges before them, and those after them."""
        top, columns = item.tile * self.tiling.rows, self.tiling.columns
        no_tile = lang.ceil_div(self.tiling.column_span(item.sequence).length, columns)
        if self.lists:
            return FullFirst(*self.steps(item, head), 0, 0, no_tile)
        first, count = self.mask.reached_tiles(item.sequence, top)
        if self.tiling.splits > 1:
            skipped, count = self._share_of_split(item, count)
            first += skipped
        first, count = _as_tile_number(first, "first_tile"), _as_tile_number(count, "steps")
        full_start, full_end = self.mask.full_columns(item.sequence, top)
        before = lang.clip(lang.ceil_div(lang.maximum(full_start, 0), columns) - first, 0, count)
        before = _as_tile_number(before, "edges_before")
        full = lang.clip(lang.maximum(full_end, 0) // columns - first - before, 0, count - before)
        full = _as_tile_number(full, "full_steps")

        def at(step: lang.Index) -> Step:
            among_reached = lang.where(step < full, before + step, lang.where(step < full + before, step - full, step))
            return Step(first + among_reached, step >= full)

        return FullFirst(count, at, full, first + before, no_tile)


def plan_walk(program: pt.ProgramTrace, tiling: Tiling, hides_spare_rows: bool) -> Walk:
    mask = Mask(tiling, hides_spare_rows)
    return Walk(mask, list_tiles(program, mask) if tiling.problem.mask else None)
