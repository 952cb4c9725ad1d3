"""Fits the tile of a copy to its arrays. A tile is a box that may span any of their axes.

Each array is met in *runs*: the elements of the tile that are neighbours in its memory. A run covers the array's
fastest axis, and goes on into the next if the tile holds all of that one. With 3 channels,

    source       [image, pixel, channel]       tile (1, 2048, 3)       one run of 6144
    destination  [image, channel, pixel]                               three runs of 2048

Each pair of a run in the source and one in the destination makes a tile, and a small model picks among them.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pytile.core.index import ceil_div

Order = tuple[int, ...]  # the axes of an array, from the fastest in its memory to the slowest
Sides = tuple[int, ...]  # of a tile, along each axis

LONG = 1 << 20  # stands for a length that is not known
SECTOR = 32  # bytes; the least that memory moves
_ROUGH = 512  # elements, above which a typical length is taken to be right only within a factor of two
_LONG_RUN = 2048  # bytes, from which on the sectors at a run's ends hardly count
_TILE_BYTES = {1: 16384, 2: 16384, 4: 32768, 8: 16384}  # by those of an element
_TILE_LOADS = 8192  # each of which needs a register
_SLACK = 1.15  # by which a tile may pass these, since sides that fit the sizes are no powers of two

# What these cost, as the bytes that could be copied in that time. They were estimated on an H100.
_BLOCK = 400
_SOURCE_RUN = 6
_DESTINATION_RUN = 8
_SPLIT_SECTOR = 50  # which two blocks write
_LOAD = 0.25  # by one lane, whether or not it is of use
_SLOT = 0.05  # likewise, for each byte


class CopyShape(NamedTuple):
    """All that a tile is chosen by."""

    lengths: tuple[int, ...]  # typical ones
    source_order: Order
    destination_order: Order
    source_vector: int  # the elements that one access can move along the array's fastest axis
    destination_vector: int
    source_itemsize: int
    destination_itemsize: int
    is_unaligned: bool  # the destination, so that it is stored by runs

    def is_whole(self, tile: Sides, axis: int) -> bool:
        return tile[axis] >= self.lengths[axis]

    def run_axes(self, tile: Sides, order: Order) -> Order:
        """The tile should hold all of each but the last."""
        count = 1
        for inner, outer in itertools.pairwise(order):
            if not self.is_whole(tile, inner) or tile[outer] == 1 < self.lengths[outer]:
                break
            count += 1
        return order[:count]

    def halo(self, tile: Sides) -> int:
        """How much further a block loads along its runs, to finish their last sectors; 0 where that does not pay."""
        *inner, last = self.run_axes(tile, self.destination_order)
        row_bytes = math.prod(tile[axis] for axis in inner) * self.destination_itemsize
        if not self.is_unaligned or self.is_whole(tile, last) or row_bytes * tile[last] >= _LONG_RUN:
            return 0
        # A side of over 8 may be a little longer than its axis.
        least_bytes = row_bytes * 0.8 ** sum(tile[axis] > 8 for axis in inner)
        halo = math.ceil(SECTOR / least_bytes / self._grain(last)) * self._grain(last)
        return halo if 3 * halo <= tile[last] else 0

    def with_halo(self, tile: Sides) -> Sides:
        last = self.run_axes(tile, self.destination_order)[-1]
        return _with_side(tile, last, tile[last] + self.halo(tile))

    def order_of_blocks(self, tile: Sides) -> Order:
        """The arrays' axes in turns, so that blocks which run at the same time are neighbours in both."""
        orders = self.destination_order, self.source_order
        cut = ([axis for axis in order if not self.is_whole(tile, axis)] for order in orders)
        return tuple(dict.fromkeys(itertools.chain(*zip(*cut), self.destination_order)))

    def best_tile(self) -> Sides:
        itemsize = max(self.source_itemsize, self.destination_itemsize)
        most = _SLACK * min(_TILE_BYTES[itemsize] // itemsize, _TILE_LOADS * self.source_vector)
        runs = (self._runs(order, most) for order in (self.destination_order, self.source_order))
        tiles = dict.fromkeys(tuple(map(max, *pair)) for pair in itertools.product(*runs))
        tiles = {tile: None for tile in tiles if math.prod(tile) <= most}
        # A halo is best made room for, so that what is loaded keeps its round size.
        shortened = [tuple(2 * a - b for a, b in zip(tile, self.with_halo(tile))) for tile in tiles if self.halo(tile)]
        return min((tile for tile in (*tiles, *shortened) if math.prod(self.with_halo(tile)) <= most), key=self._cost)

    def _grain(self, axis: int) -> int:
        """A side must hold whole vectors."""
        loaded = self.source_vector if axis == self.source_order[0] else 1
        return max(loaded, self.destination_vector if axis == self.destination_order[0] else 1)

    def _runs(self, order: Order, most: float) -> Iterator[Sides]:
        """Tiles that hold one run of an array, of up to `most` elements."""
        tile = tuple(map(self._grain, range(len(order))))
        for axis in order:
            length, grain = self.lengths[axis], self._grain(axis)
            whole = ceil_div(length, grain) * grain
            sides = {1 << bits for bits in range(15)}
            if length <= _ROUGH:
                parts = (ceil_div(length, count) for count in (2, 3))
                sides |= {part if part < 16 else ceil_div(part, 8) * 8 for part in parts}
            for side in sorted({side for side in sides if side < whole and side % grain == 0} | {whole}):
                tile = _with_side(tile, axis, side)
                if math.prod(tile) > most:
                    return
                yield tile

    def _cost(self, tile: Sides) -> float:
        """For each byte, and beyond that of a plain copy."""
        # On average, since tiles hang over the ends.
        filled = [
            length / (ceil_div(length, side) if length <= _ROUGH else length / side + 0.3)
            for length, side in zip(self.lengths, tile)
        ]
        source_runs, destination_runs = (
            math.prod(filled) / math.prod(filled[axis] for axis in self.run_axes(tile, order))
            for order in (self.source_order, self.destination_order)
        )
        run_axes = self.run_axes(tile, self.destination_order)
        if self.is_unaligned:
            # With a halo, only the ends of the array's rows are left.
            splits = filled[run_axes[-1]] / self.lengths[run_axes[-1]] if self.halo(tile) else 1.0
        else:
            splits = math.prod(tile[axis] for axis in run_axes) * self.destination_itemsize % SECTOR / SECTOR
        slots = math.prod(self.with_halo(tile))
        cost = _BLOCK + _SOURCE_RUN * source_runs + (_DESTINATION_RUN + _SPLIT_SECTOR * splits) * destination_runs
        cost += slots * (_LOAD / self.source_vector + _SLOT * self.source_itemsize)
        return cost / math.prod(filled)


def _with_side(tile: Sides, axis: int, side: int) -> Sides:
    return (*tile[:axis], side, *tile[axis + 1 :])
