"""Fits the tile of a copy to its arrays. A tile is a box that may span any of their axes.

Each array is met in *runs*: the elements of the tile that are neighbours in its memory. A run covers the array's
fastest axis, and goes on into the next if the tile holds all of that one. With 3 channels,

    source       [image, pixel, channel]       tile (1, 2048, 3)       one run of 6144
    destination  [image, channel, pixel]                               three runs of 2048

The tile grows wherever the shorter run ends, until it is full.
"""

import itertools
import math
from collections.abc import Sequence

from pytile.core.index import ceil_div

Order = tuple[int, ...]  # the axes of an array, from the fastest in its memory to the slowest

LONG = 1 << 20  # stands for a length that is not known
_TILE_ELEMENTS = {1: 128 * 128, 2: 64 * 128, 4: 64 * 128, 8: 32 * 64}  # by their bytes
_SLACK = 1.2  # by which a tile may pass that, since sides that fit the sizes are no powers of two
_SECTOR = 32  # bytes; the least that memory moves


def _run(tile: Sequence[int], lengths: Sequence[int], order: Order) -> tuple[int, int | None]:
    """The elements in a run, and the axis on which it ends; None if it has the whole array."""
    elements = 1
    for axis in order:
        elements *= tile[axis]
        if tile[axis] < lengths[axis]:
            return elements, axis
    return elements, None


def _longer_side(side: int, length: int, grain: int) -> int:
    """The next power of two; or, where that is a half of the axis or more, the half or the whole."""
    most = 2 << (side - 1).bit_length()
    if most >= length:
        return length
    return min(most, ceil_div(length, 2 * grain) * grain)


def fitted_tile(lengths: Sequence[int], orders: Sequence[Order], vectors: Sequence[int], itemsize: int) -> list[int]:
    """`vectors` has, for each axis, the elements that one access moves along it. The first of `orders` wins a tie."""
    lengths = [ceil_div(max(length, 1), vector) * vector for length, vector in zip(lengths, vectors)]
    tile = list(vectors)
    while True:
        runs = sorted((_run(tile, lengths, order) for order in orders), key=lambda run: run[0])
        for elements, axis in runs:
            if axis is None:
                continue
            # Runs that are whole sectors leave none to be shared between two blocks.
            grain = _SECTOR // math.gcd(_SECTOR, elements // tile[axis] * itemsize)
            side = _longer_side(tile[axis], lengths[axis], max(grain, vectors[axis]))
            if math.prod(tile) // tile[axis] * side <= _SLACK * _TILE_ELEMENTS[itemsize]:
                tile[axis] = side
                break
        else:
            return tile


def order_of_blocks(orders: Sequence[Order]) -> Order:
    """The arrays' axes in turns, so that blocks which run at the same time are neighbours in both."""
    return tuple(dict.fromkeys(itertools.chain.from_iterable(zip(*orders))))
