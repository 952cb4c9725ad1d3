"""Sums, maxima and minima. They may combine elements in any order, so each thread first combines all its own."""

import math
from collections.abc import Sequence

from pytile.ir.values import Slot, counted, slot_variable
from pytile.lang.exchange import shuffled, through_lds
from pytile.lang.registers import compute_step, distribution_of, register_of, view_as
from pytile.lang.slicing import only_slots
from pytile.lang.tile import Tile, arithmetic
from pytile.layout.distribution import Digit, TileDistribution, digits_of


def _across_slots(tile: Tile, function: str, axes: Sequence[int]) -> Tile:
    """A tree over each thread's own elements. The result's distribution says only how many slots there are."""
    source = distribution_of(tile)
    _, _, digits = digits_of(source)
    count = source.slots
    stride = 1  # of the digit, in slots
    tile = view_as(tile, only_slots(source, count))
    for size, axis, _ in reversed(digits):
        while axis in axes and size > 1:
            ways = next(factor for factor in range(2, size + 1) if size % factor == 0)
            size //= ways
            count //= ways
            slot = counted(slot_variable(count))
            total, *others = (
                Slot(register_of(tile), (slot // stride * ways + way) * stride + slot % stride) for way in range(ways)
            )
            for other in others:
                tile = compute_step(Tile(tile.dtype, only_slots(source, count)), function, [total, other])
                total = Slot(register_of(tile), slot)
        stride *= size
    return tile


def _across_lanes(tile: Tile, function: str, source: TileDistribution, axes: Sequence[int]) -> Tile:
    """A butterfly over each bit of the lane's number that steps along one of the axes."""
    _, lane, _ = digits_of(source)
    stride = 1  # of the digit, in lanes
    for digit in reversed(lane):
        if digit.axis in axes:
            for bit in range(digit.size.bit_length() - 1):
                tile = arithmetic(function, tile, shuffled(tile, stride << bit))
        stride *= digit.size
    return tile


def _across_warps(tile: Tile, function: str, source: TileDistribution, axes: Sequence[int]) -> Tile:
    """Each warp's result goes to LDS along a new last axis, and every warp reads them all."""
    source_warp, _, _ = digits_of(source)
    sizes = [digit.size if digit.axis in axes else 1 for digit in source_warp]
    parts = math.prod(sizes)
    if parts == 1:
        return tile
    warp, lane, slot = digits_of(distribution_of(tile))
    lengths = (*tile.shape, parts)
    last = len(tile.shape)
    along_last = [
        Digit(digit.size, last, math.prod(sizes[at + 1 :])) if digit.axis in axes else digit
        for at, digit in enumerate(source_warp)
    ]
    one_part_each = TileDistribution(lengths, along_last, lane, slot)
    all_parts_each = TileDistribution(lengths, warp, lane, [*slot, Digit(parts, last, 1)])
    moved = through_lds(view_as(tile, one_part_each), all_parts_each)
    return view_as(_across_slots(moved, function, [last]), tile.distribution)


def reduce_unordered(tile: Tile, function: str, axes: Sequence[int]) -> Tile:
    """By one of the IR's functions. The axes are kept, with a length of 1, and the result may be `tile` itself."""
    source = distribution_of(tile)
    tile = _across_slots(tile, function, axes)
    tile = _across_lanes(tile, function, source, axes)
    return _across_warps(view_as(tile, source.reduced(*axes)), function, source, axes)
