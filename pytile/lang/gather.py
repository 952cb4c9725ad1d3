"""Loads and stores at coordinates that are themselves tiles."""

from collections.abc import Sequence
from typing import TypeAlias, cast, overload

import numpy as np

from pytile.core.dtypes import I32, INTEGERS
from pytile.core.index import Index, all_of, as_index, fits_int32
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import Access, lane_variable, slot_variable, warp_variable
from pytile.lang.array_view import ArrayView
from pytile.lang.exchange import through_lds
from pytile.lang.holders import holders_of
from pytile.lang.placement import default_distribution, own_coordinates, slot_map
from pytile.lang.reading import index_in_slot
from pytile.lang.registers import distribution_of, own_element, register_of
from pytile.lang.tile import Tile, Value, make_tile, with_dtype
from pytile.lang.trace import close_scope, in_reference, kernel, open_scope
from pytile.lang.view import TensorView, access_at, is_global
from pytile.lang.window import (
    ArrayWindow,
    TileWindow,
    chosen_distribution,
    load_through,
    operand_of_update,
    shifted,
    store_through,
    stored_once,
)
from pytile.layout.distribution import TileDistribution, broadcasting, holder_of

Place: TypeAlias = TensorView | TileWindow
Coordinate: TypeAlias = Tile | Index | None


def _brought(tile: Tile, distribution: TileDistribution) -> Tile:
    """Through LDS, unless a pass finds that each thread can compute its coordinates."""
    source = distribution_of(tile)
    result = Tile(tile.dtype, distribution, "at")
    own = warp_variable(source.warps), lane_variable(source.lanes), slot_variable(source.slots)
    holder = tuple(zip(own, holder_of(source, own_coordinates(distribution))))
    scope = open_scope(ops.Move, register_of(result), register_of(tile), holder)
    result.assign(through_lds(tile, distribution))
    move = close_scope(scope)
    kernel().scopes[-1].body.append(move)
    return result


def at_hand(tile: Tile, distribution: TileDistribution | None) -> Tile:
    """The tile, laid out so that it broadcasts to this distribution."""
    wanted = broadcasting(distribution, tile.shape) if distribution and tile.distribution else None
    if wanted is None or slot_map(distribution_of(tile), wanted, (0,) * len(tile.shape)) is not None:
        return tile
    return _brought(tile, wanted)


def _coordinate(index: Tile | Index, distribution: TileDistribution | None, length: Index) -> Index:
    if not isinstance(index, Tile):
        return as_index(index, "a coordinate")
    if index.dtype not in INTEGERS:
        refuse(f"a tile of coordinates must be int32 or another integer type, not {index.dtype}; use lang.cast_tile.")
    # Only a view that merges axes can be so long that a coordinate which is saturated would still lie inside it.
    tile = at_hand(with_dtype(index, I32) if fits_int32(length) else index, distribution)
    return index_in_slot(tile, own_element(tile, distribution).index, "at", saturates=False)


def layout_of(place: Place, values: Sequence[object]) -> TileDistribution | None:
    """Of what these tiles broadcast to: that of the first which is so large, or else the window's or the default."""
    layouts = [value.distribution for value in values if isinstance(value, Tile) and value.distribution]
    if isinstance(place, TileWindow):
        return chosen_distribution(place, next((each for each in layouts if each.lengths == place.lengths), None))
    try:
        shape = np.broadcast_shapes(*(layout.lengths for layout in layouts))
    except ValueError:
        refuse(
            f"tiles of shapes {', '.join(str(layout.lengths) for layout in layouts)} do not broadcast together; give "
            "each an axis of its own, as in `view[rows[:, None], columns[None, :]]`."
        )
    whole = next((layout for layout in layouts if layout.lengths == shape), None)
    return whole or (default_distribution(shape) if shape else None)


def access_by(
    place: Place, indices: Sequence[Coordinate], distribution: TileDistribution | None, masks_lds: bool
) -> Access:
    """Each thread's elements of `place[indices]`."""
    view = place.view if isinstance(place, TileWindow) else place
    if not isinstance(view, TensorView) or len(indices) != len(view.shape):
        refuse(f"this needs a view or a window, then a coordinate for each axis; it got {place!r} and {len(indices)}.")
    coordinates = []
    for axis, index in enumerate(indices):
        if index is not None:
            coordinates.append(_coordinate(index, distribution, view.shape[axis]))
        elif isinstance(place, TileWindow) and distribution:
            coordinates.append(shifted(place.origin, own_coordinates(distribution))[axis])
        else:
            refuse("None keeps a window's own coordinate, and a view has none; make a window first.")
    wanted: Index = 1
    if masks_lds and not is_global(view):
        wanted = all_of((at >= 0) & (at < length) for at, length in zip(coordinates, view.shape))
    return access_at(view, coordinates, distribution.slots if distribution else 1, wanted)


def _read_elements(view: TensorView, key: tuple[object, ...]) -> Tile:
    if len(key) != len(view.shape) or any(entry is None or entry is ... or isinstance(entry, slice) for entry in key):
        refuse(
            f"{view} cannot be indexed by {key}; give an index or a tile of integers for each of its axes, or read a "
            "box of it with lang.load_tile(lang.make_tile_window(view, lengths, origin))."
        )
    distribution = layout_of(view, key)
    return load_through(access_by(view, cast("Sequence[Coordinate]", key), distribution, True), distribution, 0)


TensorView.read_elements = staticmethod(_read_elements)


@overload
def gather(source: Place, *indices: Coordinate, fill: Value = ...) -> Tile: ...
@overload
def gather(source: ArrayView | ArrayWindow, *indices: np.ndarray | int | None, fill: float = ...) -> np.ndarray: ...
def gather(source: Place | ArrayView | ArrayWindow, *indices: object, fill: Value = 0) -> Tile | np.ndarray:
    """Loads `source[indices]`. Each is an index or a tile of integers; they broadcast. Outside it reads `fill`.

    With a window, None keeps that axis's own coordinates, so `gather(window, rows[:, None], None)` loads wide vectors.
    Coordinates that lie in other threads come through LDS and barriers; `load_tile(like=)` spares that.
    """
    if isinstance(source, ArrayWindow):
        own = np.indices(source.lengths, sparse=True)
        filled = [own[axis] if at is None and axis < len(own) else at for axis, at in enumerate(indices)]
        return source.view.gather(filled, fill)
    if isinstance(source, ArrayView):
        return source.gather(indices, fill)
    distribution = layout_of(source, indices)
    return load_through(
        access_by(source, cast("Sequence[Coordinate]", indices), distribution, False), distribution, fill
    )


def place_of(destination: Place, indices: Sequence[Coordinate]) -> list[Coordinate]:
    """The coordinates, with the window's origin where it counts."""
    origin = destination.origin if isinstance(destination, TileWindow) else ()
    return [*indices, *(at for at, index in zip(origin, indices) if index is None)]


def values_to_store(what: str, place: Place, value: Value, indices: Sequence[Coordinate], op: str) -> Tile:
    """The value, broadcast against the coordinates."""
    if in_reference():
        refuse(f"{what} has no meaning in a reference; compute the op's result if `ctx.is_reference`.")
    if not isinstance(place, TensorView | TileWindow):
        refuse(f"{what} takes a view or a window first, not {place!r}.")
    distribution = layout_of(place, [value, *indices])
    value = operand_of_update(value, op, place.dtype)
    if isinstance(value, Tile) and value.distribution == distribution:
        return value
    return make_tile(
        distribution or (), place.dtype, at_hand(value, distribution) if isinstance(value, Tile) else value
    )


def scatter(destination: Place, tile: Value, *indices: Coordinate, op: str = "set") -> None:
    """Stores to `destination[indices]`, as `gather` reads. If coordinates repeat, use an op such as "atomic_add"."""
    if op not in ("set", *ops.ATOMICS):
        refuse(f"lang.scatter has op={op!r}; choose from {', '.join(map(repr, ('set', *ops.ATOMICS)))}.")
    values = values_to_store("lang.scatter", destination, tile, indices, op)
    access = access_by(destination, indices, values.distribution, masks_lds=op != "set")
    holders = holders_of(values.distribution, place_of(destination, indices), is_atomic=op != "set")
    store_through(stored_once(access, holders), values, op, holders)
