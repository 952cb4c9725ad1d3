"""The part of some rows that a block holds at one time."""

from collections.abc import Callable, Mapping

import attrs

from pytile import lang
from pytile.ops.rows.tiling import CHUNK_ELEMENTS, Extent, RowTiling


@attrs.frozen(eq=False)
class Piece:
    """Piece `number` of the rows from `top` on. `views` are [outer, inner, columns]."""

    views: Mapping[str, lang.TensorView]
    tiling: RowTiling
    extent: Extent
    outer: lang.Index
    top: lang.Index
    number: lang.Index
    read: Callable[[str, int], lang.Tile] | None = None  # gives an array that the block holds, in one of the chunks
    read_columns: Callable[[str, int], lang.Tile] | None = None  # likewise, if it holds those that all rows share
    position: int = 0  # of a chunk, in its piece

    @property
    def chunks(self) -> list["Piece"]:
        """Its parts, from left to right. Only those can `load`."""
        count, tiling = self.tiling.chunks, self.tiling.of_chunk
        return [attrs.evolve(self, tiling=tiling, number=self.number * count + at, position=at) for at in range(count)]

    @property
    def left(self) -> lang.Index:
        return self.number * self.tiling.width

    def window(self, name: str) -> lang.TileWindow:
        distribution = self.tiling.distribution
        origin = (self.outer, self.top, self.left)
        return lang.make_tile_window(self.views[name], distribution.lengths, origin, distribution)

    def _row_window(self, name: str, column: lang.Index) -> lang.TileWindow:
        distribution = self.tiling.distribution.reduced(1)
        origin = (self.outer, self.top, column)
        return lang.make_tile_window(self.views[name], distribution.lengths, origin, distribution)

    def fetch(self, name: str) -> lang.Tile:
        """An array's elements, from memory and in their own type. Padding is 0."""
        return lang.load_tile(self.window(name))

    def load(self, name: str) -> lang.Tile:
        """The elements of an array that the block holds, in float32. Ask again for each pass over them."""
        assert self.read is not None
        return lang.cast_tile(self.read(name, self.position), "float32")

    def fetch_columns(self, name: str) -> lang.Tile:
        """The [1, width] of an array that is alike in every row, from memory and in their own type."""
        distribution = self.tiling.distribution.reduced(0)
        origin = (0, 0, self.left)
        return lang.load_tile(lang.make_tile_window(self.views[name], distribution.lengths, origin, distribution))

    def column_reader(self, name: str) -> "Reader":
        """For the same in float32."""
        if read := self.read_columns:
            return lambda chunk: lang.cast_tile(read(name, chunk.position), "float32")
        # Loads that start beside those of the row save a wait, where a thread has registers to spare for them.
        is_early = not self.tiling.stages and self.tiling.per_thread <= CHUNK_ELEMENTS
        early = self.fetch_columns(name) if is_early else None
        return lambda chunk: lang.cast_tile(chunk.fetch_columns(name) if early is None else early, "float32")

    def load_per_row(self, name: str, column: int = 0) -> lang.Tile:
        return lang.load_tile(self._row_window(name, column))

    def store(self, name: str, tile: lang.Tile) -> None:
        lang.store_tile(self.window(name), tile)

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

    def padded_again(self, fill: float, tile: lang.Tile) -> lang.Tile:
        """Where padding no longer matters. In registers, it lets the compiler reuse what an earlier pass computed."""
        return tile if self.tiling.stages else self.padded_with(fill, tile)

    def without_spare_rows(self, tile: lang.Tile) -> lang.Tile:
        """The tile, with zeros past the last row."""
        return tile if self.tiling.rows == 1 else lang.where(self.rows() < self.extent.inner, tile, 0.0)


Reader = Callable[[Piece], lang.Tile]  # of a chunk
