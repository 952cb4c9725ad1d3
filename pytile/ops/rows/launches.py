"""Turns what a kernel does with one piece into launches, and answers its questions about whole rows.

A row that one block holds needs nothing more. The blocks of a cluster exchange their summaries at a barrier. Any longer
row takes a launch for each question, and one more; each traces the kernel from its start, with the answers so far.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.rows.binding import constants_of
from pytile.ops.rows.exchange import Exchange
from pytile.ops.rows.gradient_sums import GradientSums, sums_across_rows
from pytile.ops.rows.holding import hold, hold_columns, walk
from pytile.ops.rows.piece import Piece
from pytile.ops.rows.summaries import Asking, Question, Summary
from pytile.ops.rows.tiling import ANY, RowTiling, extent_of

# By their names, a chunk of each result that has the rows' shape, and the terms of each gradient that is summed.
Terms: TypeAlias = Mapping[str, lang.Tile]
Finish: TypeAlias = Callable[[Piece], Terms]


@attrs.frozen
class RowKernel:
    """`body` asks `questions` times, and returns what finishes each chunk. Chunks `load` the `held` arrays.

    Unless it `writes_rows`, the body stores only a few values for each row, so one piece is enough to finish it.
    `columns` are the arrays, alike in every row, that it reads.
    """

    name: str
    body: Callable[[Piece], Asking[Finish]]
    held: Sequence[str]
    questions: int
    writes_rows: bool = True
    columns: Sequence[str] = ()


class _Launches:
    def __init__(self, program: pt.ProgramTrace, symbols: pt.Symbols, tiling: RowTiling, kernel: RowKernel) -> None:
        self._program, self._symbols, self._tiling, self._kernel = program, symbols, tiling, kernel
        self._extent = extent_of(symbols)
        self._pieces = tiling.count_pieces(self._extent.length)
        self._steps = lang.ceil_div(self._extent.inner, tiling.rows)
        self._published: list[Exchange] = []  # by earlier launches
        outer_axes, summed = constants_of(symbols)
        last = len(symbols.sizes) - 1
        self._views = {
            name: view.merge(range(outer_axes), range(outer_axes, last), [last])
            for name, view in symbols.views.items()
            if name not in [gradient.name for gradient in summed]
        }

    def _place(self, splits: lang.Index, pieces: lang.Index) -> tuple[Piece, lang.Index]:
        """This block's first piece, and which of the `splits` that share the inner rows it is."""
        number, rest = lang.block_id() % pieces, lang.block_id() // pieces
        outer, split = (rest // splits, rest % splits) if constants_of(self._symbols).outer_axes else (0, rest)
        tiling = self._tiling
        if not isinstance(pieces, int):
            number = lang.bounded(number, 0, pt.MAX_SIZE // tiling.width)
        split = lang.bounded(split, 0, pt.MAX_SIZE // tiling.rows)
        return Piece(self._views, tiling, self._extent, outer, split * tiling.rows, number), split

    def _answer(self, piece: Piece, question: Question, position: int) -> Summary:
        if self._tiling.pieces == 1:
            return question.summarize()
        if self._tiling.pieces == ANY:
            return self._published[position].collect(piece, question)
        exchange = Exchange(self._program, self._tiling, self._extent, question)
        exchange.publish(piece, question)
        lang.cluster_sync()
        return exchange.collect(piece, question)

    def _run(self, piece: Piece, answers: int) -> Question | Finish:
        """Traces the body up to the question after so many answers, or to its end."""
        body = self._kernel.body(piece)
        try:
            question = next(body)
            for position in range(answers):
                question = body.send(self._answer(piece, question, position))
        except StopIteration as end:
            return cast(Finish, end.value)
        return question

    def trace_summaries(self) -> None:
        """The launch that publishes what answers the next question."""
        kernel, tiling = self._kernel, self._tiling
        blocks = self._extent.outer * self._steps * self._pieces
        with self._program.launch(f"{kernel.name}_summaries", [blocks], tiling.warps, auxiliary=kernel.writes_rows):
            piece, _ = self._place(self._steps, self._pieces)
            question = self._run(hold(piece, kernel.held), len(self._published))
            assert isinstance(question, Question)
            exchange = Exchange(self._program, tiling, self._extent, question)
            exchange.publish(piece, question)
        self._published.append(exchange)

    def _persistent_splits(self) -> lang.Index:
        """As many as run at once, since a block that had to wait would double the time."""
        blocks = self._symbols.compute_units * self._tiling.blocks_per_cu
        if self._tiling.cluster > 2:  # a cluster lies within one group of compute units, which leaves some over
            blocks = blocks * 7 // 8
        fitting = blocks // lang.maximum(1, self._extent.outer * self._pieces)
        return lang.minimum(self._steps, lang.maximum(1, fitting))

    def _finish(self, sums: GradientSums, running: Sequence[Terms], piece: Piece) -> None:
        finish = self._run(piece, self._kernel.questions)
        assert not isinstance(finish, Question)
        for chunk, own in zip(piece.chunks, running):
            for name, tile in finish(chunk).items():
                sums.add(own, chunk, name, tile)

    def trace_last(self) -> None:
        kernel, tiling = self._kernel, self._tiling
        is_persistent = sums_across_rows(self._symbols) > 0
        splits = self._persistent_splits() if is_persistent else self._steps
        is_alone = tiling.pieces == ANY and not kernel.writes_rows
        pieces = 1 if is_alone else self._pieces
        sums = GradientSums(self._program, self._symbols, tiling, splits)
        grid = [self._extent.outer * splits * pieces]
        with self._program.launch(kernel.name, grid, tiling.warps, tiling.cluster, tiling.blocks_per_cu):
            piece, split = self._place(splits, pieces)
            running = [sums.start() for _ in piece.chunks]
            if is_persistent:
                first = hold_columns(piece, kernel.columns)
                walk(first, split, splits, kernel.held, functools.partial(self._finish, sums, running))
            else:
                self._finish(sums, running, piece if is_alone else hold(piece, kernel.held))
            for chunk, own in zip(piece.chunks, running):
                sums.finish(own, chunk, split)
        sums.join(f"{kernel.name}_sums")


def trace_rows(program: pt.ProgramTrace, symbols: pt.Symbols, tiling: RowTiling, kernel: RowKernel) -> None:
    launches = _Launches(program, symbols, tiling, kernel)
    if tiling.pieces == ANY:
        for _ in range(kernel.questions):
            launches.trace_summaries()
    launches.trace_last()
