"""Loads and stores at coordinates that are themselves tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytile.core.dtypes import I32
from pytile.core.index import Var, as_index, element
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import Access
from pytile.lang.tile import Tile, own_coordinates, own_element
from pytile.lang.trace import emit
from pytile.lang.view import TensorView, access_at
from pytile.lang.window import TileWindow, chosen_distribution, load_through, shifted, store_through, stored_once
from pytile.layout.distribution import TileDistribution


def _coordinate(index: Any, distribution: TileDistribution) -> Any:
    if not isinstance(index, Tile):
        return as_index(index, "a coordinate")
    if index.dtype != I32:
        refuse(f"a tile of coordinates must be int32, not {index.dtype}; convert it with lang.cast_tile.")
    slot, variable = own_element(index, distribution), Var("at")
    emit(ops.ReadIndex, variable, slot.register)
    return element(variable, slot.index) if slot.register.slots > 1 else variable


def _access(place: Any, indices: Sequence[Any], like: TileDistribution | None) -> tuple[Access, TileDistribution]:
    view = place.view if isinstance(place, TileWindow) else place
    if not isinstance(view, TensorView) or len(indices) != len(view.shape):
        refuse(f"this needs a view or a window, then a coordinate for each axis; it got {place!r} and {len(indices)}.")
    layouts = [index.distribution for index in indices if isinstance(index, Tile) and index.distribution]
    largest = max(layouts, key=lambda layout: np.prod(layout.lengths), default=None)
    own: Sequence[Any] = [None] * len(indices)
    if isinstance(place, TileWindow):
        distribution = chosen_distribution(
            place, like or (largest if largest and largest.lengths == place.lengths else None)
        )
        own = shifted(place.origin, own_coordinates(distribution))
    elif (found := like or largest) is None:
        refuse("no coordinate is a tile, so there is no shape; pass one that is, or a window in place of the view.")
    else:
        distribution = found
    coordinates = [kept if index is None else _coordinate(index, distribution) for index, kept in zip(indices, own)]
    if any(coordinate is None for coordinate in coordinates):
        refuse("None keeps a window's own coordinate, and a view has none; make a window first.")
    return access_at(view, coordinates, distribution.slots), distribution


def gather(source: TensorView | TileWindow, *indices: Any, fill: Any = 0) -> Tile:
    """Loads `source[indices]`. Each is an index or an int32 tile; they broadcast. Outside the tensor it reads `fill`.

    With a window, None keeps that axis's own coordinates, so `gather(window, rows[:, None], None)` loads wide vectors.
    """
    return load_through(*_access(source, indices, None), fill)


def scatter(destination: TensorView | TileWindow, tile: Tile, *indices: Any, op: str = "set") -> None:
    """Stores to `destination[indices]`, as `gather` reads. If coordinates repeat, use "atomic_add" or "atomic_max"."""
    if op not in ("set", "atomic_add", "atomic_max") or not isinstance(tile, Tile) or tile.distribution is None:
        refuse(
            f"lang.scatter takes a tile with axes, and 'set', 'atomic_add' or 'atomic_max', not {tile!r} and {op!r}."
        )
    store_through(stored_once(*_access(destination, indices, tile.distribution)), tile, op)
