"""Sums the gradients of broadcast arrays, in a fixed order: first in each block, and then in a launch of their own."""

import math
from collections.abc import Mapping

import pytile as pt
from pytile import lang
from pytile.ops.rows.binding import SummedGradient, constants_of
from pytile.ops.rows.piece import Piece
from pytile.ops.rows.tiling import RowTiling, extent_of

_THREADS = 256
_TILE = 8192  # elements of the tile that adds partial sums
_LEAST_COLUMNS, _MOST_COLUMNS = 8, 64


def sums_across_rows(symbols: pt.Symbols) -> int:
    """The number of gradients that a block carries from row to row."""
    return sum(not gradient.has_inner_axes for gradient in constants_of(symbols).summed)


class GradientSums:
    """`splits` blocks share the inner rows of each outer index.

    A gradient's partial sums are [*outer, inner or split, column or chunk], by the axes that its array has.
    """

    def __init__(self, program: pt.ProgramTrace, symbols: pt.Symbols, tiling: RowTiling, splits: lang.Index) -> None:
        self._program, self._symbols, self._tiling = program, symbols, tiling
        self._outer_axes, summed = constants_of(symbols)
        self._gradients = {gradient.name: gradient for gradient in summed}
        self._partial: dict[str, lang.TensorView] = {}
        outer_lengths, (_, inner, length) = list(symbols.sizes.values())[: self._outer_axes], extent_of(symbols)
        chunks = tiling.count_pieces(length) * tiling.chunks
        for name, _, has_inner_axes, has_columns in summed:
            down, along = inner if has_inner_axes else splits, length if has_columns else chunks
            self._partial[name] = program.workspace(f"partial_{name}", "float32", (*outer_lengths, down, along))

    def start(self) -> dict[str, lang.Tile]:
        """A block's running sums, for one chunk."""
        names = [name for name, gradient in self._gradients.items() if not gradient.has_inner_axes]
        return {name: lang.make_tile(self._tiling.of_chunk.distribution, "float32", 0.0) for name in names}

    def _store_partial(self, name: str, chunk: Piece, down: lang.Index, tile: lang.Tile) -> None:
        _, _, has_inner_axes, has_columns = self._gradients[name]
        if not has_columns:
            tile = chunk.padded_with(0.0, tile)
        axes = [axis for axis, is_kept in enumerate([has_inner_axes, has_columns]) if not is_kept]
        tile = lang.reduce(tile, "sum", axes, keepdims=True)
        view = self._partial[name].merge(range(self._outer_axes), [self._outer_axes], [self._outer_axes + 1])
        origin = (chunk.outer, down, chunk.left if has_columns else chunk.number)
        lang.store_tile(lang.make_tile_window(view, tile.shape, origin), tile)

    def add(self, running: Mapping[str, lang.Tile], chunk: Piece, name: str, terms: lang.Tile) -> None:
        """Stores a chunk of a result, or adds it to a sum. Then it must be 0 past the last row."""
        if name in running:
            running[name].assign(running[name] + terms)
        elif name in self._gradients:
            self._store_partial(name, chunk, chunk.top, terms)
        else:
            chunk.store(name, terms)

    def finish(self, running: Mapping[str, lang.Tile], chunk: Piece, split: lang.Index) -> None:
        for name, total in running.items():
            self._store_partial(name, chunk, split, total)

    def _as_matrix(self, gradient: SummedGradient) -> lang.TensorView:
        """The partial sums as [terms, the gradient's elements]."""
        is_kept = [axis in gradient.outer_axes for axis in range(self._outer_axes)]
        is_kept += [gradient.has_inner_axes, gradient.has_columns]
        kept = [axis for axis, keeps in enumerate(is_kept) if keeps]
        return self._partial[gradient.name].merge([axis for axis in range(len(is_kept)) if axis not in kept], kept)

    def join(self, name: str) -> None:
        """One launch, in which each gradient has a range of the blocks."""
        if not self._gradients:
            return
        # The tile is as deep as there are blocks, if it can be, so that all the loads start at once.
        blocks = self._program.target.compute_units * self._tiling.blocks_per_cu // self._tiling.cluster
        columns = min(max(_TILE >> (blocks - 1).bit_length(), _LEAST_COLUMNS), _MOST_COLUMNS)
        results = {name: self._symbols.views[name] for name in self._gradients}
        counts = {name: lang.ceil_div(math.prod(view.shape), columns) for name, view in results.items()}
        for view in results.values():
            reason = f"a summed gradient has {{}} elements, and {pt.MAX_SIZE} may be; split the rows."
            self._program.require_at_most(math.prod(view.shape), pt.MAX_SIZE, reason)
        lanes = self._program.target.warp_size
        distribution = lang.make_raked_distribution(
            (_TILE // columns, columns), _THREADS // lanes, lanes, 4, "block_raked"
        )
        with self._program.launch(name, [sum(counts.values())], _THREADS // lanes, auxiliary=True):
            first: lang.Index = 0
            for result, view in results.items():
                with lang.when((lang.block_id() >= first) & (lang.block_id() < first + counts[result])):
                    block = lang.bounded(lang.block_id() - first, 0, pt.MAX_SIZE // columns)
                    flat = view.merge([], range(len(view.shape)))
                    _add_terms(self._as_matrix(self._gradients[result]), flat, block * columns, distribution)
                first = first + counts[result]


def _add_terms(
    terms: lang.TensorView, result: lang.TensorView, left: lang.Index, distribution: lang.TileDistribution
) -> None:
    total = lang.make_tile(distribution, "float32", 0.0)
    for top in lang.range(0, terms.shape[0], distribution.lengths[0]):
        total += lang.load_tile(lang.make_tile_window(terms, distribution.lengths, (top, left), distribution))
    window = lang.make_tile_window(result, (1, distribution.lengths[1]), (0, left))
    lang.store_tile(window, lang.reduce(total, "sum", 0, keepdims=True))
