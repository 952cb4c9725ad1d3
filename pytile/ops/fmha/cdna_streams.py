"""The arrays that CDNA's attention streams through LDS, a tile in each step, and how a tile is loaded."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import pytile as pt
from pytile import lang
from pytile.ops.fmha.cdna_layouts import LANES, padded_width
from pytile.ops.fmha.sequences import PagedView, Sequence, Span, matrix_of
from pytile.ops.fmha.statistics import StatisticsArray

_MOST_NARROW_STRIDE = 2**31 - 1


def can_be_copied_straight(array: lang.TensorView | PagedView, target: pt.Target) -> bool:
    """A copy to LDS takes aligned vectors from a buffer, which reaches only 1 GiB forwards.

    A trace knows that of an array by the range of its strides.
    """
    if not target.has("transposed_lds_reads") or isinstance(array, PagedView) or lang.vector_bytes(array, 3) < 16:
        return False
    strides = [stride for parts in lang.strided_axes(array) or [] for _, stride in parts]
    excesses = [lang.maximum(lang.maximum(-stride, stride - _MOST_NARROW_STRIDE), 0) for stride in strides]
    return all(isinstance(excess, int) and excess == 0 for excess in excesses)


class Round(NamedTuple):
    """One step, as the loop that runs it sees the steps to come."""

    step: lang.Index
    tile_at: Callable[[lang.Index], lang.Index]
    loads_whole_tiles: bool  # which lie within their sequence, and need no mask


class Reads(NamedTuple):
    """A step has two halves. These are the ones that read a tile as it lies, and turned; or None."""

    rows: int | None = None
    turned: int | None = None

    @property
    def halves(self) -> list[int]:
        return [half for half in self if half is not None]


class Stream(abc.ABC):
    lead = 0  # the steps by which it looks further ahead than it loads

    def __init__(self, name: str, dtype: lang.DType, lengths: tuple[int, int], reads: Reads) -> None:
        self.name, self.dtype, self.lengths, self.reads = name, dtype, lengths, reads

    def start(self, first: Round, writer: lang.TileDistribution) -> None:  # noqa: B027
        """Precedes the loads, which are those of each step in turn."""

    @abc.abstractmethod
    def load(self, now: Round, step: lang.Index, writer: lang.TileDistribution) -> lang.Tile: ...


class MatrixStream(Stream):
    """Of one sequence and head."""

    def __init__(self, name: str, matrix: lang.TensorView, lengths: tuple[int, int], reads: Reads) -> None:
        super().__init__(name, matrix.dtype, lengths, reads)
        self._matrix = matrix

    def window(self, now: Round, step: lang.Index) -> lang.TileWindow:
        matrix = self._matrix.in_bounds(0) if now.loads_whole_tiles else self._matrix
        return lang.make_tile_window(matrix, self.lengths, (now.tile_at(step) * self.lengths[0], 0))

    def load(self, now: Round, step: lang.Index, writer: lang.TileDistribution) -> lang.Tile:
        return lang.load_tile(self.window(now, step), distribution=writer)


class PagedStream(Stream):
    """A tile's pages are looked up a step before it is loaded. Waiting for them at once would drain all other loads."""

    lead = 1

    def __init__(
        self, name: str, paged: PagedView, span: Span, head: lang.Index, lengths: tuple[int, int], reads: Reads
    ) -> None:
        super().__init__(name, paged.pages.dtype, lengths, reads)
        self._paged, self._span, self._head = paged, span, head

    def _place(self, now: Round, step: lang.Index) -> tuple[lang.Tile, lang.Tile]:
        """Each row's entry in the table, and its position in that page. Runs that share a page share the arithmetic."""
        columns, page_size = self.lengths[0], int(self._paged.pages.shape[2])
        run = math.gcd(columns, page_size)
        runs = self._rows // run + lang.make_tile((), "uint32", now.tile_at(step) * (columns // run))
        entries, within = runs // (page_size // run), runs % (page_size // run) * run + self._rows % run
        return lang.bitcast(entries, "int32"), lang.bitcast(within, "int32")

    def _look_up(self, now: Round, step: lang.Index) -> lang.Tile:
        table = self._paged.table.in_bounds(0, 1) if now.loads_whole_tiles else self._paged.table
        return lang.gather(table, self._span.batch, self._place(now, step)[0])

    def start(self, first: Round, writer: lang.TileDistribution) -> None:
        rows, _ = lang.tile_coordinates(lang.make_tile(writer.reduced(1), fill=0))
        self._rows = lang.bitcast(rows, "uint32")  # which is quicker to divide
        self._pages = self._look_up(first, 0)

    def load(self, now: Round, step: lang.Index, writer: lang.TileDistribution) -> lang.Tile:
        pages = self._pages
        if not now.loads_whole_tiles:
            remaining = self._span.length - now.tile_at(step) * self.lengths[0]
            pages = lang.where(lang.bitcast(self._rows, "int32") < remaining, pages, -1)
        window = lang.make_tile_window(self._paged.pages.in_bounds(1, 2), self.lengths, (0, self._head, 0, 0), writer)
        tile = lang.gather(window, pages, None, self._place(now, step)[1], None)
        self._pages.assign(self._look_up(now, step + 1))
        return tile


def make_stream(
    name: str, array: lang.TensorView | PagedView, span: Span, head: lang.Index, lengths: tuple[int, int], reads: Reads
) -> Stream:
    """For tiles of [column, size]."""
    padded = lengths[0], padded_width(lengths[1])
    if isinstance(array, PagedView):
        return PagedStream(name, array, span, head, padded, reads)
    return MatrixStream(name, matrix_of(array, span, head), padded, reads)


def count_statistics_rows(height: int, columns: int, warps: int) -> int:
    """With repeats, if a thread would otherwise have nothing to bring, and need a branch."""
    return max(height, warps * LANES // columns)


class StatisticsStream(Stream):
    """Of one head. They lie in a workspace, which no copy to LDS reaches."""

    def __init__(self, statistics: StatisticsArray, sequence: Sequence, head: lang.Index) -> None:
        height, columns = statistics.lengths
        lengths = count_statistics_rows(height, columns, lang.num_warps()), columns
        super().__init__("statistics", statistics.view.dtype, lengths, Reads(rows=0))
        slots, across = statistics.of_queries.slots, lang.make_pass_through_transform(columns)
        place = [lang.make_freeze_transform(at) for at in (sequence.queries.batch, head)]
        split = [*place, lang.make_embed_transform([slots, height], [height, 1]), across]
        by_slots = statistics.view.transform(split, [[0], [1], [2], [3]], [[], [], [0, 1], [2]])
        repeated = [lang.make_pass_through_transform(slots), lang.make_modulo_transform(height, lengths[0]), across]
        self._view = by_slots.transform(repeated, [[0], [1], [2]], [[0], [1], [2]])
        self._first_slot = statistics.of_queries.slot_of(sequence, 0)

    def load(self, now: Round, step: lang.Index, writer: lang.TileDistribution) -> lang.Tile:
        view = self._view.in_bounds(0) if now.loads_whole_tiles else self._view
        window = lang.make_tile_window(view, self.lengths, (self._first_slot + now.tile_at(step), 0, 0))
        return lang.load_tile(window, distribution=writer)
