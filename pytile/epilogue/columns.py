"""Where the parts of a narrowing op lie among the columns of sums.

With "halves" and 2 parts, a tile of 8 columns at column 8, of a result that has N, holds these columns of B:

    4 5 6 7   N+4 N+5 N+6 N+7

So each part is a box of the tile, and a box of the sums as the caller counts them. With "interleaved", a tile holds
its own columns, and the parts are taken apart slice by slice.
"""

from typing import NamedTuple

import attrs

from pytile import lang
from pytile.core.index import Index
from pytile.lang.view import Bands


class Narrowing(NamedTuple):
    parts: int = 1
    pairing: str = "interleaved"

    @property
    def is_in_halves(self) -> bool:
        return self.parts > 1 and self.pairing == "halves"


def in_tile_order(view: lang.TensorView, parts: int, columns: Index, tile_columns: int) -> lang.TensorView:
    """B, or a side input of its, as [batch, n, k] with n in the tiles' order. `columns` are the result's.

    Where the last tile hangs over, a part runs on into the next. Those sums are computed and dropped.
    """
    batch, rows, depth = view.shape
    band = tile_columns // parts
    digits = (lang.ceil_div(columns, band), parts, band)
    kept = [lang.make_pass_through_transform(length) for length in (batch, depth)]
    masked = view.transform([*kept, lang.make_pad_transform(rows, 0, 0)], [[0], [2], [1]], [[0], [2], [1]])
    split = masked.transform(
        [*kept, lang.make_embed_transform(digits, (band, columns, 1))], [[0], [2], [1]], [[0], [4], [1, 2, 3]]
    )

    def row_in_whole(row: Index) -> Index:
        return row // tile_columns * band + row // band % parts * columns + row % band

    return attrs.evolve(split.merge([0], [1, 2, 3], [4]), bands=Bands(view, band, row_in_whole))


def with_parts_as_batches(view: lang.TensorView, parts: int, columns: Index) -> lang.TensorView:
    """An output of the sums' width, in halves, as [batch * parts, m, columns], so that no part runs into the next."""
    axes = lang.strided_axes(view)
    assert axes is not None
    batch, rows, [(_, stride)] = axes
    lengths, strides = zip(*batch, (parts, columns * stride), *rows, (columns, stride))
    first_row, last = len(batch) + 1, len(lengths) - 1
    apart = view.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides))
    return apart.merge(range(first_row), range(first_row, last), [last])


def interleaved_parts(tile: lang.Tile, parts: int) -> list[lang.Tile]:
    """Every so-manyth column."""
    rows, columns = tile.shape
    apart = lang.split(lang.reshape(tile, (rows, columns // parts, parts)), parts, 2)
    return [lang.reshape(part, (rows, columns // parts)) for part in apart]
