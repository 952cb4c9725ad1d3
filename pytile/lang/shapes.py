"""Gives a tile another shape, cuts it into parts, and joins parts. Elements stay in their threads if they can."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from pytile.core.checks import is_int
from pytile.core.origin import refuse
from pytile.lang.across import axis_number
from pytile.lang.batches import require_one_matrix
from pytile.lang.exchange import moved, put_in_lds
from pytile.lang.placement import own_slot
from pytile.lang.promotion import common_type
from pytile.lang.recording import recorded
from pytile.lang.registers import distribution_of, view_as
from pytile.lang.slicing import box_within_threads, pick_slots, side_by_side
from pytile.lang.tile import Tile, make_tile, with_dtype
from pytile.lang.trace import kernel
from pytile.lang.view import TensorView
from pytile.lang.window import load_tile, make_tile_window
from pytile.layout.descriptor import make_naive_tensor_descriptor_packed
from pytile.layout.distribution import Digit, TileDistribution, count_of, digits_of, regrouped

_Tile = TypeVar("_Tile", Tile, np.ndarray)  # in the reference, arrays stand in for tiles


def _require_whole_result(what: str) -> None:
    if part := kernel().slice:
        part.require_whole((0, 1), what)


def _with(values: Sequence[int], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def _load(view: TensorView, lengths: tuple[int, ...], origin: Sequence[int] | None = None) -> Tile:
    return load_tile(make_tile_window(view, lengths, origin))


def _full_shape(tile: Tile | np.ndarray, shape: object) -> tuple[int, ...]:
    """With the length that -1 stands for."""
    lengths = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    given = [int(length) for length in lengths if is_int(length) and (length > 0 or length == -1)]
    if isinstance(tile, Tile | np.ndarray) and len(given) == len(lengths) and given.count(-1) <= 1:
        size = math.prod(tile.shape)
        full = tuple(size // -math.prod(given) if length == -1 else length for length in given)
        if math.prod(full) == size:
            return full
    refuse(f"lang.reshape got {tile!r} and {shape!r}; pass a tile, and a constant shape of as many elements.")


@recorded
def reshape(tile: _Tile, shape: Sequence[int] | int) -> _Tile:
    """A new tile of the same elements in row-major order, as NumPy's. One length may be -1.

    Each stays in its thread, unless the shape cuts across the runs that threads hold. Then they pass through LDS and
    barriers, into the default distribution.
    """
    if isinstance(tile, np.ndarray):
        require_one_matrix()
        return tile.reshape(_full_shape(tile, shape)).copy()
    _require_whole_result("lang.reshape")
    lengths = _full_shape(tile, shape)
    if not tile.shape:
        return make_tile(lengths, tile.dtype, tile)
    if not lengths:
        return pick_slots(tile, None, 0)
    if distribution := regrouped(distribution_of(tile), lengths):
        return +view_as(tile, distribution)
    size = math.prod(lengths)
    flat = regrouped(distribution_of(tile), (size,))
    assert flat is not None  # one axis cuts across nothing
    view = put_in_lds((size,), [((0,), view_as(tile, flat))])
    return _load(view.with_descriptor(make_naive_tensor_descriptor_packed(lengths)), lengths)


def _cuts(parts: object, length: int) -> list[int]:
    """Where each part starts, and where the last ends."""
    if is_int(parts) and parts > 0 and length % parts == 0:
        return list(range(0, length + 1, length // parts))
    if isinstance(parts, Sequence) and all(map(is_int, parts)):
        cuts = [0, *(at + length if at < 0 else at for at in parts), length]
        if all(start < stop for start, stop in itertools.pairwise(cuts)):
            return cuts
    refuse(
        f"lang.split has parts={parts!r} for an axis of {length}; give a number of parts that divides it, or rising "
        "positions inside it at which to cut."
    )


def _boxes(shape: tuple[int, ...], cuts: Sequence[int], axis: int) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The origin and the lengths of each part."""
    corner = (0,) * len(shape)
    return [(_with(corner, axis, start), _with(shape, axis, stop - start)) for start, stop in itertools.pairwise(cuts)]


def _halved(tiles: Sequence[Tile], kept: int) -> tuple[int, list[Tile], list[Tile]] | None:
    """Tiles that would take much of the LDS pass through it in halves: an axis other than `kept`, and those halves."""
    if 2 * sum(math.prod(tile.shape) * tile.dtype.itemsize for tile in tiles) < kernel().target.lds_bytes:
        return None
    for axis, length in enumerate(tiles[0].shape):
        if axis != kept and length % 2 == 0:
            halves = [_within_threads(tile, [0, length // 2, length], axis) for tile in tiles]
            if all(halves):
                return axis, [own[0] for own in halves], [own[1] for own in halves]
    return None


def _within_threads(tile: Tile, cuts: Sequence[int], axis: int) -> list[Tile]:
    """The parts, or none if an element would have to leave its thread."""
    boxes = [box_within_threads(distribution_of(tile), *box) for box in _boxes(tile.shape, cuts, axis)]
    return [pick_slots(tile, *box, "part") for box in boxes if box] if all(boxes) else []


def _split_through_lds(tile: Tile, cuts: Sequence[int], axis: int) -> list[Tile]:
    if halved := _halved([tile], axis):
        other, (first,), (second,) = halved
        pairs = zip(_split_through_lds(first, cuts, axis), _split_through_lds(second, cuts, axis))
        parts = [_join_alike(pair, other) for pair in pairs]
    else:
        view = put_in_lds(tile.shape, [((0,) * len(tile.shape), tile)])
        parts = [_load(view, lengths, origin) for origin, lengths in _boxes(tile.shape, cuts, axis)]
    kernel().split_from.update({(distribution_of(part), tile.shape): distribution_of(tile) for part in parts})
    return parts


@recorded
def split(tile: _Tile, parts: int | Sequence[int], axis: int = 0) -> list[_Tile]:
    """New tiles, as from NumPy's `split`: so many equal parts, or those between the positions that `parts` lists.

    It is free if each thread holds an equal share of every part. Otherwise the elements pass through LDS and barriers,
    into the default distribution. Either way, parts of one shape are laid out alike.
    """
    if not isinstance(tile, Tile | np.ndarray):
        refuse(f"lang.split takes a tile, not {tile!r}.")
    axis = axis_number(axis, tile.shape)
    if isinstance(tile, np.ndarray):
        return np.split(tile.copy(), _cuts(parts, tile.shape[axis])[1:-1], axis)
    _require_whole_result("lang.split")
    cuts = _cuts(parts, tile.shape[axis])
    return _within_threads(tile, cuts, axis) or _split_through_lds(tile, cuts, axis)


def _join_alike(tiles: Sequence[Tile], axis: int) -> Tile:
    """Of tiles with one distribution. A new digit of the slot counts them."""
    each = distribution_of(tiles[0])
    warp, lane, slot = digits_of(each)
    length = each.lengths[axis]
    # It goes before the digits that step less far in row-major order, so that neighbours stay in neighbouring slots.
    at = next((at for at, digit in enumerate(slot) if digit.axis is not None and digit.axis >= axis), len(slot))
    digits = [*slot[:at], Digit(len(tiles), axis, length), *slot[at:]]
    joined = TileDistribution(_with(each.lengths, axis, length * len(tiles)), warp, lane, digits)
    run = count_of(slot[at:])
    outer, number = divmod(own_slot(joined) // run, len(tiles))
    return pick_slots(side_by_side(tiles), joined, number * each.slots + outer * run + own_slot(joined) % run, "joined")


def _alike_pieces(tiles: Sequence[Tile], axis: int) -> list[Tile]:
    """The tiles, cut into pieces of one distribution; none if that would move elements between threads."""
    length = math.gcd(*(tile.shape[axis] for tile in tiles))
    first_pieces = [
        box_within_threads(distribution_of(t), (0,) * len(t.shape), _with(t.shape, axis, length)) for t in tiles
    ]
    if len({box and box[0] for box in first_pieces}) > 1:
        return []
    cut = [_within_threads(tile, range(0, tile.shape[axis] + 1, length), axis) for tile in tiles]
    return [piece for pieces in cut for piece in pieces] if all(cut) else []


def _joined_shape(tiles: Sequence[Tile], axis: int) -> tuple[int, ...]:
    return _with(tiles[0].shape, axis, sum(tile.shape[axis] for tile in tiles))


def _before_split(tiles: Sequence[Tile], axis: int) -> TileDistribution | None:
    return kernel().split_from.get((distribution_of(tiles[0]), _joined_shape(tiles, axis)))


def _join_through_lds(tiles: Sequence[Tile], axis: int) -> Tile:
    if halved := _halved(tiles, axis):
        other, first, second = halved
        return _join_alike([_join_through_lds(first, axis), _join_through_lds(second, axis)], other)
    shape = _joined_shape(tiles, axis)
    cuts = [0, *itertools.accumulate(tile.shape[axis] for tile in tiles)]
    view = put_in_lds(shape, [(origin, tile) for (origin, _), tile in zip(_boxes(shape, cuts, axis), tiles)])
    return load_tile(make_tile_window(view, shape), distribution=_before_split(tiles, axis))


@recorded
def join(tiles: Sequence[_Tile], axis: int = 0) -> _Tile:
    """A new tile with these one after another along an axis that they have, as NumPy's `concatenate`.

    It is free if the tiles are laid out alike. Otherwise the elements pass through LDS and barriers. So do those
    that `split` has moved, back to where they were, so that the result combines with the tile that was split.
    """
    are_tiles = isinstance(tiles, Sequence) and all(isinstance(tile, Tile | np.ndarray) for tile in tiles)
    if not are_tiles or not tiles:
        refuse(f"lang.join takes a list of tiles, not {tiles!r}.")
    first = tiles[0]
    axis = axis_number(axis, first.shape)
    if any(len(t.shape) != len(first.shape) or _with(t.shape, axis, 0) != _with(first.shape, axis, 0) for t in tiles):
        refuse(f"lang.join has the shapes {[tile.shape for tile in tiles]}; they may differ only along axis {axis}.")
    if isinstance(first, np.ndarray):
        return np.concatenate(tiles, axis)
    _require_whole_result("lang.join")
    dtype = first.dtype if all(tile.dtype == first.dtype for tile in tiles) else common_type(*tiles)
    parts: list[Tile] = [with_dtype(tile, dtype) for tile in tiles]
    if _before_split(parts, axis):
        return _join_through_lds(parts, axis)
    if all(part.shape == first.shape for part in parts):
        return _join_alike([moved(part, distribution_of(first)) for part in parts], axis)
    pieces = _alike_pieces(parts, axis)
    return _join_alike(pieces, axis) if pieces else _join_through_lds(parts, axis)
