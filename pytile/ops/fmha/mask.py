"""Which scores count: by element, and by whole tiles as far as the band and the lengths tell."""

from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from pytile import lang
from pytile.ops.fmha.sequences import MOST_POSITIONS, Sequence
from pytile.ops.fmha.tiling import Block, Tiling


class _Reach(NamedTuple):
    """The least and the most that a column's position may exceed its row's by; None for no limit."""

    least: lang.Index | None
    most: lang.Index | None


Limit = lang.Tile | lang.Index


def _columns_to_compare(columns: lang.Tile, left: lang.Index) -> tuple[lang.Tile, Callable[[Limit], Limit]]:
    """A number for each score, and a function that makes a limit on their positions into one on those numbers.

    AMD's compilers would keep each column's number in a register of its own throughout the loop. So there the lane's
    share of it goes into the limit, which leaves constants.
    """
    if lang.target().vendor != "amd":
        return columns + left, lambda limit: limit
    assert columns.distribution is not None
    _, of_lanes = columns.distribution.coordinates(0, np.arange(columns.distribution.lanes), 0)
    lane_bits = int(np.bitwise_or.reduce(of_lanes, axis=None))
    return columns & ~lane_bits, lambda limit: limit - ((columns & lane_bits) + left)


@attrs.frozen(eq=False)
class Mask:
    """A tile that has both visible and hidden scores is an *edge*. Only those are masked by element."""

    tiling: Tiling
    hides_spare_rows: bool  # those beyond the sequence; the forward pass need not, as it drops them in the end

    def _reach(self, sequence: Sequence) -> _Reach:
        left, right, corner = self.tiling.problem.meaning.band
        diagonal = sequence.keys.length - sequence.queries.length if corner == "bottom_right" else 0
        first = None if left is None else diagonal - min(left, MOST_POSITIONS)
        last = None if right is None else diagonal + min(right, MOST_POSITIONS)
        if self.tiling.owns_keys:
            return _Reach(None if last is None else -last, None if first is None else -first)
        return _Reach(first, last)

    def _row_positions(self, sequence: Sequence, top: lang.Index) -> tuple[lang.Index, lang.Index]:
        """A tile's first and last."""
        tiling = self.tiling
        end = lang.minimum(lang.ceil_div(top + tiling.rows, tiling.pack), tiling.row_span(sequence).length)
        return top // tiling.pack, end - 1

    def reached_tiles(self, sequence: Sequence, top: lang.Index) -> tuple[lang.Index, lang.Index]:
        """The first tile of columns that these rows may see, and how many there are."""
        tiling, (least, most) = self.tiling, self._reach(sequence)
        first_row, last_row = self._row_positions(sequence, top)
        start = 0 if least is None else lang.maximum(first_row + least, 0)
        end = tiling.column_span(sequence).length
        if most is not None:
            end = lang.minimum(end, last_row + most + 1)
        first = lang.let("first_tile", start // tiling.columns)
        count = lang.where((start < end) & (first_row <= last_row), lang.ceil_div(end, tiling.columns) - first, 0)
        return first, lang.bounded(count, 0, MOST_POSITIONS, "tiles")

    def full_columns(self, sequence: Sequence, top: lang.Index) -> tuple[lang.Index, lang.Index]:
        """The start and the end of those that neither the band nor the lengths hide from any of these rows."""
        tiling, (least, most) = self.tiling, self._reach(sequence)
        first_row, last_row = self._row_positions(sequence, top)
        end = tiling.column_span(sequence).length
        if most is not None:
            end = lang.minimum(end, first_row + most + 1)
        if self.hides_spare_rows:
            end = lang.where(top + tiling.rows <= tiling.row_span(sequence).length * tiling.pack, end, 0)
        return lang.let("full_start", 0 if least is None else last_row + least), lang.let("full_end", end)

    def visible(self, block: Block, like: lang.Tile, with_function: bool = True) -> lang.Tile:
        """A bool for each score."""
        tiling, (least, most) = self.tiling, self._reach(block.sequence)
        rows, columns = lang.tile_coordinates(like)
        # Each limit is the same along a row, so a score costs one comparison for it.
        row_positions = (rows + block.top) // tiling.pack
        compared, relative = _columns_to_compare(columns, block.left)
        last: lang.Tile | lang.Index = tiling.column_span(block.sequence).length - 1
        if most is not None:
            last = lang.minimum(row_positions + most, last)
        if self.hides_spare_rows:
            last = lang.where(row_positions < tiling.row_span(block.sequence).length, last, -1)
        visible = compared <= relative(last)
        if least is not None:
            visible = visible & (compared >= relative(row_positions + least))
        if with_function and (function := tiling.problem.mask):
            visible = visible & function(*tiling.position(block, like))
        return visible
