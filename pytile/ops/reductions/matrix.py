"""Reduces each row of a matrix, whichever of its two axes is the faster in memory.

The rows are the *kept* axis, and the columns the *reduced* one. A block takes some rows, and goes along them in
*rounds*. Where that gives too few blocks, several take turns at the rounds, and a second launch joins their parts.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.reductions.layouts import THREADS, power_of_two, spread, vector_of

COMBINE: dict[str, Callable[[lang.Tile, lang.Tile], lang.Tile]] = {
    "sum": operator.add,
    "max": lang.maximum,
    "min": lang.minimum,
}
_BYTES_IN_FLIGHT = 64  # for each thread
_MOST_LOADS = 16  # for each thread in a round
_MOST_ELEMENTS = 32  # likewise
_SECTOR = 32  # bytes, which neighbouring threads should read together
_BLOCKS_PER_UNIT = 8  # that a compute unit can hold
_FEWEST_SPLIT_ROUNDS = 8  # fewer take less time than a second launch
_MOST_SPLITS = 4096
_LONG = 1 << 15  # elements of a row, from which its last round does not matter for speed


class Tiling(NamedTuple):
    reduced_threads: int  # that share a row; the others take other rows
    kept_loads: int  # of a thread in a round, along each axis
    reduced_loads: int
    vector: int  # elements, along the faster axis
    splits: int  # blocks that share a row


def _is_tiling(value: object) -> bool:
    if not isinstance(value, tuple) or len(value) != 5 or not all(fields.is_int(n) and n > 0 for n in value):
        return False
    tiling = Tiling(*value)
    elements = tiling.kept_loads * tiling.reduced_loads * tiling.vector
    return THREADS % tiling.reduced_threads == 0 and elements <= 4 * _MOST_ELEMENTS and tiling.splits <= _MOST_SPLITS


valid_tiling = fields.rule(
    _is_tiling,
    f"(threads of a row, loads across rows, loads along a row, vector, splits), with threads that divide {THREADS}, "
    f"at most {4 * _MOST_ELEMENTS} elements in a thread's loads, and at most {_MOST_SPLITS} splits",
)


def choose_tiling(x: lang.TensorView, kept: int, reduced: int, kept_run: int | None, compute_units: int) -> Tiling:
    """`kept_run` is how many rows are neighbours in memory, or None if the reduced axis is the faster."""
    # 1. A thread's loads.
    vector = vector_of(x.in_bounds(1) if reduced >= _LONG else x, 1 if kept_run is None else 0)
    size = vector * x.dtype.itemsize
    loads = min(_BYTES_IN_FLIGHT // size, _MOST_LOADS, _MOST_ELEMENTS // vector)

    # 2. A row gets as few threads as fill their loads, since joining their sums costs shuffles and barriers.
    if kept_run is None:
        row_loads, row_vectors = power_of_two(-(-reduced // vector)), power_of_two(kept)
        threads = min(max(row_loads // loads, min(row_loads, max(_SECTOR // size, 4))), THREADS)
    else:
        row_loads, row_vectors = power_of_two(reduced), power_of_two(-(-kept // vector))
        side_by_side = min(power_of_two(-(-kept_run // vector)), 64)
        to_fill_gpu = power_of_two(3 * compute_units * THREADS // row_vectors)
        threads = min(max(row_loads // loads, 1), THREADS // side_by_side, max(to_fill_gpu, 32 // side_by_side))
    reduced_loads = min(row_loads // threads, loads)
    kept_loads = max(min(loads // reduced_loads, row_vectors * threads // THREADS // compute_units), 1)
    kept_loads = power_of_two(kept_loads + 1) // 2

    # 3. Split long rows until the GPU is full.
    blocks = -(-row_vectors * threads // (THREADS * kept_loads))
    rounds = row_loads // (threads * reduced_loads)
    worthwhile = max(rounds // 4, min(rounds // 2, 2 * compute_units // blocks))  # each block ends with a slow join
    splits = power_of_two(min(_BLOCKS_PER_UNIT * compute_units // blocks, worthwhile, _MOST_SPLITS) + 1) // 2
    is_split = splits > 1 and rounds >= _FEWEST_SPLIT_ROUNDS * (1 if blocks <= compute_units else 4)
    return Tiling(threads, kept_loads, reduced_loads, vector, splits if is_split else 1)


def list_nearby(tiling: Tiling) -> list[Tiling]:
    """For the tuner."""
    changes = [
        tiling._replace(**{name: value})
        for name in ("splits", "reduced_threads", "reduced_loads", "kept_loads")
        for value in (2 * getattr(tiling, name), getattr(tiling, name) // 2)
    ]
    return [nearby for nearby in changes if _is_tiling(tuple(nearby))]


def identity(op: str, dtype: lang.DType) -> float:
    """The value that changes no result, for a type that arithmetic is done in."""
    if op == "sum":
        return 0
    if dtype.kind == "f":
        return -math.inf if op == "max" else math.inf
    return np.iinfo(dtype.name).min if op == "max" else np.iinfo(dtype.name).max


def load_widened(window: lang.TileWindow) -> lang.Tile:
    return lang.cast_tile(lang.load_tile(window), lang.arithmetic_type(window.dtype))


def load_padded(op: str, window: lang.TileWindow) -> lang.Tile:
    """With the op's identity for padding."""
    wide = lang.arithmetic_type(window.dtype)
    if op == "sum" or (wide.kind == "f" and window.dtype.itemsize > 1):
        return lang.cast_tile(lang.load_tile(window, fill=identity(op, wide)), wide)
    return lang.where(lang.tile_mask(window), load_widened(window), identity(op, wide))  # no narrow type holds it


class MatrixReduction(NamedTuple):
    """`out[row]` is `finish` of the "sum", "max" or "min" of a row of `elements`, which gets a window on each input."""

    op: str
    inputs: Sequence[lang.TensorView]
    out: lang.TensorView
    tiling: Tiling
    is_kept_faster: bool
    elements: Callable[..., lang.Tile] = load_widened
    finish: Callable[[lang.Tile], lang.Tile] = operator.pos

    def _distribution(self, lanes: int) -> lang.TileDistribution:
        """Of one load along the reduced axis."""
        threads = THREADS // self.tiling.reduced_threads, self.tiling.reduced_threads
        return spread(threads, (self.tiling.kept_loads, 1), self.tiling.vector, 0 if self.is_kept_faster else 1, lanes)

    def _reduce_own_rounds(self, distribution: lang.TileDistribution, top: lang.Index) -> lang.Tile:
        combine, splits, width = COMBINE[self.op], self.tiling.splits, distribution.lengths[1]
        length, round_length = self.inputs[0].shape[1], width * self.tiling.reduced_loads
        whole_rounds = length // round_length
        split = lang.block_id(1) if splits > 1 else 0

        def load_round(number: lang.Index, is_whole: bool) -> lang.Tile:
            views = [view.in_bounds(1) if is_whole else view for view in self.inputs]
            parts = []
            for load in range(self.tiling.reduced_loads):
                origin = top, number * round_length + load * width
                windows = [lang.make_tile_window(view, distribution.lengths, origin, distribution) for view in views]
                part = self.elements(*windows)
                if not is_whole:
                    part = lang.where(
                        lang.tile_coordinates(windows[0])[1] < length, part, identity(self.op, part.dtype)
                    )
                parts.append(part)
            return functools.reduce(combine, parts)

        # The elements' type is known only by tracing them. Nothing reads this round, so the compiler drops it.
        sample = [lang.make_tile_window(view, distribution.lengths, (top, 0), distribution) for view in self.inputs]
        dtype = self.elements(*sample).dtype
        total = lang.make_tile(distribution, dtype, identity(self.op, dtype))
        for number in lang.range(split, whole_rounds, splits):
            total.assign(combine(total, load_round(number, is_whole=True)))
        with lang.when((length % round_length != 0) & (whole_rounds % splits == split)):
            total.assign(combine(total, load_round(whole_rounds, is_whole=False)))
        return lang.reduce(total, self.op, 1)

    def launch(self, program: pt.ProgramTrace, name: str, *, auxiliary: bool = False) -> None:
        kept, splits, lanes = self.out.shape[0], self.tiling.splits, program.target.warp_size
        for what, size in (("results", kept), ("elements for each result", self.inputs[0].shape[1])):
            program.require_at_most(size, pt.MAX_SIZE, f"there are {{}} {what}, and {pt.MAX_SIZE} may be; split x.")
        distribution = self._distribution(lanes)
        rows = distribution.lengths[0]
        with program.launch(name, [lang.ceil_div(kept, rows), splits], THREADS // lanes, auxiliary=auxiliary):
            top = rows * lang.block_id(0)
            total = self._reduce_own_rounds(distribution, top)
            if splits == 1:
                lang.store_tile(lang.make_tile_window(self.out, (rows,), (top,)), self.finish(total))
                return
            parts = program.workspace(f"{name}_parts", total.dtype, [splits, kept])
            lang.store_tile(lang.make_tile_window(parts, (rows,), (lang.block_id(1), top)), total)

        # Few rows to a block, so that many blocks each need few rounds. Eight fill a sector of 32 bytes.
        threads = min(THREADS // min(rows, 8), power_of_two(splits))
        tiling = Tiling(threads, 1, min(-(-splits // threads), _MOST_LOADS), 1, 1)
        join = MatrixReduction(self.op, [parts.mT], self.out, tiling, is_kept_faster=True, finish=self.finish)
        join.launch(program, f"{name}_join", auxiliary=True)
