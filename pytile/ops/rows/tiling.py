"""How rows are cut into pieces, and how a block's threads share theirs."""

import math
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.rows.binding import constants_of

ANY = "any"  # as `pieces`: as many as a row needs, which meet between launches
CLUSTERS = (2, 4, 8)
CHUNK_ELEMENTS = 8
_BLOCK_THREADS = 128  # short rows share a block of about this many


class Extent(NamedTuple):
    outer: lang.Index
    inner: lang.Index
    length: lang.Index


def extent_of(symbols: pt.Symbols) -> Extent:
    *leading, length = symbols.sizes.values()
    outer_axes = constants_of(symbols).outer_axes
    return Extent(math.prod(leading[:outer_axes]), math.prod(leading[outer_axes:]), length)


def vector_of(symbols: pt.Symbols) -> int:
    """The elements that one access moves, in the array that the others follow."""
    first = next(iter(symbols.views.values()))
    return min(8, lang.vector_bytes(first, len(first.shape) - 1) // first.dtype.itemsize)


def rows_of_block(threads: int, pieces: int | str) -> int:
    return max(1, _BLOCK_THREADS // threads) if pieces == 1 else 1


@attrs.frozen
class RowTiling:
    """`threads` share a piece of a row, and each holds `per_thread` of its elements, in vectors of `vector`."""

    threads: int
    per_thread: int
    pieces: int | str
    blocks_per_cu: int
    stages: int
    vector: int
    lanes: int

    @property
    def width(self) -> int:
        return self.threads * self.per_thread

    @property
    def chunks(self) -> int:
        """The parts in which a thread goes over what it keeps in LDS, so that few of its elements are in registers."""
        return self.per_thread // math.gcd(self.per_thread, CHUNK_ELEMENTS) if self.stages else 1

    @property
    def of_chunk(self) -> "RowTiling":
        return attrs.evolve(self, per_thread=self.per_thread // self.chunks)

    @property
    def rows(self) -> int:
        return rows_of_block(self.threads, self.pieces)

    @property
    def warps(self) -> int:
        return self.rows * self.threads // self.lanes

    @property
    def cluster(self) -> int:
        return self.pieces if isinstance(self.pieces, int) else 1

    @property
    def distribution(self) -> lang.TileDistribution:
        row_lanes = min(self.threads, self.lanes)
        row_warps = self.threads // row_lanes
        down = [self.warps // row_warps, self.lanes // row_lanes]
        along = [self.per_thread // self.vector, row_warps, row_lanes, self.vector]
        return lang.make_tile_distribution([down, along], [[(1, 0), (2, 1)], [(1, 1), (2, 2)]], [(2, 0), (2, 3)])

    def count_pieces(self, length: lang.Index) -> lang.Index:
        """An empty row has one too, since it may have a loss or a sum."""
        return self.pieces if isinstance(self.pieces, int) else lang.maximum(1, lang.ceil_div(length, self.width))
