"""Arrays of an epilogue that have a shape of their own: an element for each block of the result, or for each row a few.

No op moves their windows. Each slice gets new ones, at its own place.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile import lang
from pytile.core.index import Index
from pytile.epilogue.keywords import Keyword
from pytile.epilogue.reductions import REDUCED_BY
from pytile.lang.across import identity


class ShapedArray(NamedTuple):
    keyword: Keyword
    view: lang.TensorView  # [batch, its rows, its columns]

    def window_at(self, corner: Sequence[Index], lengths: Sequence[int]) -> lang.TileWindow:
        """For the slice of these lengths at `corner` in the result."""
        batch, top, left = corner
        if self.keyword.block is None:
            return lang.make_tile_window(self.view, (lengths[0], int(self.view.shape[2])), (batch, top, 0))
        # Where a slice cuts blocks, it is made of equal pieces, each of which lies within one.
        rows, columns = (math.gcd(size, length) for size, length in zip(self.keyword.block, lengths))
        view = _repeated(self.view, self.keyword.block[0] // rows, self.keyword.block[1] // columns)
        counts = lengths[0] // rows, lengths[1] // columns
        return lang.make_tile_window(view, counts, (batch, top // rows, left // columns))


def _repeated(view: lang.TensorView, down: int, across: int) -> lang.TensorView:
    """With each element so many times along its rows and its columns."""
    if down == across == 1:
        return view
    batch, rows, columns = view.shape
    repeats = [lang.make_embed_transform(digits, (1, 0)) for digits in ((rows, down), (columns, across))]
    spread = view.transform([lang.make_pass_through_transform(batch), *repeats], [[0], [1], [2]], [[0], [1, 2], [3, 4]])
    return spread.merge([0], [1, 2], [3, 4])


def reduce_blocks(window: lang.TileWindow, op: str, values: lang.Tile, valid: lang.Tile) -> None:
    """Reduces a slice into a window from `window_at`."""
    (down, across), (rows, columns) = window.lengths, values.shape
    without_padding = lang.where(valid, values, identity(REDUCED_BY[op], values.dtype))
    blocks = lang.reshape(without_padding, (down, rows // down, across, columns // across))
    reduced = lang.reduce(blocks, REDUCED_BY[op], (1, 3))
    if op.startswith("atomic"):
        lang.update_tile(window, reduced, op)
    else:
        lang.store_tile(window, reduced)
