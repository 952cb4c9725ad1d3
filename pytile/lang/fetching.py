"""Views of gathered rows, and loads in two steps, for a view whose elements are computed."""

import math

from pytile.core.dtypes import INTEGERS
from pytile.core.index import INT32_MAX, Index, Var, bounds, multiple_of
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.sources import Fetch, Later, gathered_along, with_indices_loaded
from pytile.lang.tile import Tile
from pytile.lang.trace import emit
from pytile.lang.view import TensorView, is_computed, is_global
from pytile.lang.window import TileWindow, chosen_distribution, elements_of, load_tile, make_tile_window
from pytile.layout.distribution import TileDistribution

_FURTHEST = INT32_MAX - 2**19  # leaves room for a tile that starts there


def make_gathered_view(view: TensorView, rows: TensorView) -> TensorView:
    """`view[rows]`, for a vector of integers. Windows on it load and store as usual, but TMA cannot copy them.

    A row that lies outside the view reads as zeros, and stores to it are dropped.
    """
    if not all(isinstance(each, TensorView) and is_global(each) for each in (view, rows)):
        refuse(f"lang.make_gathered_view takes two views of global memory, not {view!r} and {rows!r}.")
    if len(rows.shape) != 1 or rows.dtype not in INTEGERS or not view.shape:
        refuse(f"lang.make_gathered_view takes a view with axes and a vector of integers, not {view} and {rows}.")
    return gathered_along(view, rows, 0)


def load_gathered_rows(window: TileWindow, distribution: TileDistribution | None = None) -> TensorView:
    """The window's view, with the row numbers that the window needs in registers. A view of no such rows stays.

    Windows on the result that have these rows and this distribution do not load the numbers again.
    """
    return with_indices_loaded(window.view, elements_of(window, chosen_distribution(window, distribution)))


class FetchedTile:
    """Made by `fetch_tile`. `tiles` are the registers that its loads fill."""

    def __init__(self, tiles: list[Tile], finish: Later) -> None:
        self.tiles = tiles
        self._finish = finish

    def finish(self) -> Tile:
        """What `load_tile` would have given."""
        return self._finish()

    def assign(self, other: "FetchedTile") -> None:
        """Overwrites it with the fetch of another window on the same view, which is how a run-time loop carries it."""
        if [(tile.shape, tile.dtype) for tile in self.tiles] != [(tile.shape, tile.dtype) for tile in other.tiles]:
            refuse("these two fetches differ; give both one view and distribution, and origins that are alike.")
        for own, value in zip(self.tiles, other.tiles):
            own.assign(value)


def _opaque(start: Index, length: int) -> Index:
    """What is known of a constant start would let the first fetch of a loop hold less than the later ones."""
    multiple = math.gcd(multiple_of(start), length)
    furthest = _FURTHEST // multiple * multiple
    variable = Var("start", 0 if bounds(start)[0] >= 0 else -furthest, furthest, multiple)
    emit(ops.Let, variable, start)
    return variable


def fetch_tile(window: TileWindow, distribution: TileDistribution | None = None) -> FetchedTile:
    """`load_tile` in two steps. This one only starts the loads, and `finish()` computes the elements from them.

    For a view of quantized codes, other work can then go on while they arrive. For a plain one there is no difference.
    """
    distribution = chosen_distribution(window, distribution)
    if not is_computed(window.view):
        tile = load_tile(window, distribution=distribution)
        return FetchedTile([tile], lambda: tile)
    *others, last = window.origin
    alike = make_tile_window(window.view, window.lengths, (*others, _opaque(last, window.lengths[-1])))
    fetch = Fetch(distribution)
    finish = fetch.read(window.view, elements_of(alike, distribution))
    return FetchedTile(fetch.held, finish)
