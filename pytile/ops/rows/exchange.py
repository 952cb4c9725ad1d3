"""Passes the summaries of a row's pieces between their blocks, through a workspace."""

import pytile as pt
from pytile import lang
from pytile.ops.rows.piece import Piece
from pytile.ops.rows.summaries import Question, Summary
from pytile.ops.rows.tiling import Extent, RowTiling


class Exchange:
    """For one question. Each block has one row. A cluster's barrier or a launch's end lies between the two methods."""

    def __init__(self, program: pt.ProgramTrace, tiling: RowTiling, extent: Extent, question: Question) -> None:
        self._tiling = tiling
        self._pieces = tiling.count_pieces(extent.length)
        lengths = (extent.outer, extent.inner, len(question.empty), self._pieces)
        self._summaries = program.workspace("summaries", "float32", lengths)

    def publish(self, piece: Piece, question: Question) -> None:
        for at, value in enumerate(question.summarize()):
            origin = (piece.outer, piece.top, at, piece.number)
            lang.store_tile(lang.make_tile_window(self._summaries, (1, 1), origin), value)

    def collect(self, piece: Piece, question: Question) -> Summary:
        """Each warp merges them all for itself, which takes no barrier."""
        lanes = self._tiling.lanes
        side_by_side = self._pieces if isinstance(self._pieces, int) else lanes
        copies = [self._tiling.warps, lanes // side_by_side]
        distribution = lang.make_tile_distribution([[side_by_side]], [[(0, 0)], [(0, 1), (1, 0)]], [], copies)

        def load(first: lang.Index) -> Summary:
            origins = [(piece.outer, piece.top, at, first) for at in range(len(question.empty))]
            windows = [lang.make_tile_window(self._summaries, (side_by_side,), at, distribution) for at in origins]
            return tuple(lang.load_tile(window, fill) for window, fill in zip(windows, question.empty))

        merged = load(0)
        if not isinstance(self._pieces, int):
            for first in lang.range(lanes, self._pieces, lanes):
                for tile, value in zip(merged, question.merge(merged, load(first))):
                    tile.assign(value)
        of_rows = self._tiling.distribution.reduced(1)
        return tuple(lang.make_tile(of_rows, "float32", value) for value in lang.reduce(merged, question.merge))
