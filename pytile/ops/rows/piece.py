"""The part of some rows that a block holds at one time."""

from collections.abc import Mapping

import attrs

from pytile import lang
from pytile.ops.rows.tiling import Extent, RowTiling


@attrs.frozen(eq=False)
class Piece:
    """Piece `number` of the rows from `top` on. `views` are [outer, inner, columns].

    `fetched` has the arrays that have been loaded ahead. With `is_last_read`, the caches need not keep what it loads.
    """

    views: Mapping[str, lang.TensorView]
    tiling: RowTiling
    extent: Extent
    outer: lang.Index
    top: lang.Index
    number: lang.Index
    is_last_read: bool
    fetched: Mapping[str, lang.Tile] = attrs.Factory(dict)

    @property
    def left(self) -> lang.Index:
        return self.number * self.tiling.width

    def _window(self, name: str) -> lang.TileWindow:
        distribution = self.tiling.distribution
        origin = (self.outer, self.top, self.left)
        return lang.make_tile_window(self.views[name], distribution.lengths, origin, distribution)

    def _row_window(self, name: str, column: lang.Index) -> lang.TileWindow:
        distribution = self.tiling.distribution.reduced(1)
        origin = (self.outer, self.top, column)
        return lang.make_tile_window(self.views[name], distribution.lengths, origin, distribution)

    def fetch(self, name: str) -> lang.Tile:
        """The elements of an array that is read once, in their own type. Padding is 0."""
        return lang.load_tile(self._window(name), streaming=self.is_last_read)

    def load(self, name: str) -> lang.Tile:
        """The same in float32."""
        return lang.cast_tile(self.fetched[name] if name in self.fetched else self.fetch(name), "float32")

    def load_broadcast(self, name: str) -> lang.Tile:
        """The elements of an array that other blocks may read too, in their own type."""
        return lang.load_tile(self._window(name))

    def load_columns(self, name: str) -> lang.Tile:
        """[1, width], of an array that is alike in every row."""
        distribution = self.tiling.distribution.reduced(0)
        return lang.load_tile(
            lang.make_tile_window(self.views[name], distribution.lengths, (0, 0, self.left), distribution)
        )

    def load_per_row(self, name: str, column: int = 0) -> lang.Tile:
        return lang.load_tile(self._row_window(name, column))

    def store(self, name: str, tile: lang.Tile) -> None:
        lang.store_tile(self._window(name), tile)

    def store_per_row(self, name: str, tile: lang.Tile, column: int = 0) -> None:
        """Every piece of a row has the value, and the first stores it."""
        with lang.when(self.number == 0):
            lang.store_tile(self._row_window(name, column), tile)

    def rows(self) -> lang.Tile:
        """[rows, 1]: their positions along the inner axis."""
        return lang.tile_coordinates(lang.make_tile(self.tiling.distribution.reduced(1)))[0] + self.top

    def _column_terms(self) -> tuple[lang.Tile, lang.Tile, lang.Tile]:
        """Three tiles that add up to each element's column: a step for each vector, its place there, and the rest.

        The first two are constants and the third is alike for all of a thread's elements, so comparisons are cheap.
        """
        threads, vector, shape = self.tiling.threads, self.tiling.vector, self.tiling.distribution.lengths
        unfolded = lang.reshape(lang.make_tile(self.tiling.distribution, "int32", 0), (shape[0], -1, threads, vector))
        _, step, thread, place = (lang.reshape(tile, shape) for tile in lang.tile_coordinates(unfolded))
        return step * (threads * vector), place, thread * vector + self.left

    def is_column(self, column: lang.Tile) -> lang.Tile:
        """Whether each element lies in that column of its row."""
        step, place, first = self._column_terms()
        return step + place == column - first

    def count(self) -> lang.Tile:
        """The number of its columns that are no padding, as a float."""
        return lang.make_tile((), "float32", lang.clip(self.extent.length - self.left, 0, self.tiling.width))

    def padded_with(self, fill: float, tile: lang.Tile) -> lang.Tile:
        """The tile, with `fill` past the end of each row."""
        # A vector lies wholly inside a row or outside it, so one comparison serves all its elements.
        step, _, first = self._column_terms()
        return lang.where(step < self.extent.length - first, tile, fill)

    def without_spare_rows(self, tile: lang.Tile) -> lang.Tile:
        """The tile, with zeros past the last row."""
        return tile if self.tiling.rows == 1 else lang.where(self.rows() < self.extent.inner, tile, 0.0)
