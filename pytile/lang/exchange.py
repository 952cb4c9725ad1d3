"""Moves elements between threads: by shuffles within a warp, and through LDS between warps."""

from collections.abc import Sequence

from pytile.core.dtypes import BOOL, I32
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import lane_variable
from pytile.lang.lds import scratch_lds
from pytile.lang.placement import slot_map
from pytile.lang.recording import recorded
from pytile.lang.registers import distribution_of, register_of, view_as
from pytile.lang.slicing import gather_slots, side_by_side
from pytile.lang.sync import block_sync_lds
from pytile.lang.tile import Tile, select, with_dtype
from pytile.lang.trace import emit, kernel
from pytile.lang.view import TensorView
from pytile.lang.window import load_tile, make_tile_window, store_tile
from pytile.layout.distribution import Digit, TileDistribution, digits_of


def shuffled(tile: Tile, lane_xor: int) -> Tile:
    """What the lane holds whose number differs from this one's in the bits of `lane_xor`."""
    source = with_dtype(tile, I32) if tile.dtype == BOOL else tile
    other = Tile(source.dtype, source.distribution, "other")
    emit(ops.Shuffle, register_of(other), register_of(source), lane_xor)
    return with_dtype(other, tile.dtype)


def from_both_halves(tile: Tile, distribution: TileDistribution) -> Tile | None:
    """By one shuffle, if each lane needs only what it holds, and what its twin in the warp's other half does."""
    source = distribution_of(tile)
    warp, (halves, *within), slot = digits_of(source)
    if halves.size != 2 or halves.axis is None:
        return None
    both = TileDistribution(source.lengths, warp, [Digit(2), *within], [halves, *slot])
    corner, half = (0,) * len(source.lengths), source.lanes // 2
    if slot_map(both, distribution, corner) is None:
        return None
    other, is_first = shuffled(tile, half), lane_variable(source.lanes) < half
    joined = side_by_side([select(is_first, tile, other), select(is_first, other, tile)])
    return gather_slots(view_as(joined, both), distribution, corner)


def put_in_lds(shape: Sequence[int], boxes: Sequence[tuple[Sequence[int], Tile]]) -> TensorView:
    """A buffer that every thread may read until the next exchange. `boxes` has each tile after its origin there."""
    view = scratch_lds(shape, boxes[0][1].dtype)
    block_sync_lds()  # the exchange before this one may still be reading
    for origin, tile in boxes:
        store_tile(make_tile_window(view, tile.shape, origin), tile)
    block_sync_lds()
    return view


def through_lds(tile: Tile, distribution: TileDistribution) -> Tile:
    view = put_in_lds(tile.shape, [((0,) * len(tile.shape), tile)])
    return load_tile(make_tile_window(view, tile.shape), distribution=distribution)


def moved(tile: Tile, distribution: TileDistribution) -> Tile:
    """As `redistribute`, without its checks."""
    within = gather_slots(tile, distribution, (0,) * len(tile.shape))
    return through_lds(tile, distribution) if within is None else within


@recorded
def redistribute(tile: Tile, distribution: TileDistribution) -> Tile:
    """The same elements, held as `distribution` says: within registers if it can be, else through LDS and barriers."""
    if not isinstance(tile, Tile) or tile.shape != getattr(distribution, "lengths", None):
        refuse(f"lang.redistribute got {tile!r} and {distribution!r}; pass a tile, and a distribution of its shape.")
    if (part := kernel().slice) and tile.distribution != distribution:
        part.require_whole((0, 1), "lang.redistribute")
    return moved(tile, distribution)
