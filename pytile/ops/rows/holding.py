"""Where a block keeps its piece of the arrays that it reads more than once: in registers, or in LDS.

In registers, the compiler keeps each element as a float32 from its first use to its last. LDS keeps it in its own type,
and leaves the registers to further blocks, whose loads then go on while this one waits for its sums. A thread reads
only the part of a row that it put there itself, so neither way needs a barrier.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.rows.piece import Piece
from pytile.ops.rows.tiling import RowTiling

_WIDEST_BYTES = 16  # of an access


def copies_straight_to_lds(target: pt.Target, view: lang.TensorView, vector: int) -> bool:
    """AMD's copies lay a wave's elements side by side, in an order of their own."""
    moved = min(vector * view.dtype.itemsize, lang.vector_bytes(view, len(view.shape) - 1))
    return target.vendor == "nvidia" and moved >= 4


def _in_registers(piece: Piece, tiles: Mapping[str, lang.Tile]) -> Piece:
    return attrs.evolve(piece, read=lambda name, _: tiles[name])


class _Stages:
    def __init__(self, piece: Piece, names: Sequence[str], count: int) -> None:
        self._tiling = piece.tiling
        lengths = piece.tiling.distribution.lengths
        self._buffers = {name: lang.allocate_lds(lengths, piece.views[name].dtype, name, count) for name in names}
        self._is_async = all(
            copies_straight_to_lds(lang.target(), piece.views[name], piece.tiling.vector) for name in names
        )

    def _window(self, name: str, stage: lang.Index, position: int) -> lang.TileWindow:
        chunk = self._tiling.of_chunk
        buffer = self._buffers[name].stage(stage)
        return lang.make_tile_window(buffer, (chunk.rows, chunk.width), (0, position * chunk.width), chunk.distribution)

    def fill(self, stage: lang.Index, piece: Piece) -> None:
        places = [(name, chunk) for name in self._buffers for chunk in piece.chunks]
        if self._is_async:
            for name, chunk in places:
                lang.async_load_tile(self._window(name, stage, chunk.position), chunk.window(name))
            lang.commit_group("copy")
        else:
            for (name, chunk), tile in zip(places, [chunk.fetch(name) for name, chunk in places]):
                lang.store_tile(self._window(name, stage, chunk.position), tile)

    def wait(self, pending: int) -> None:
        if self._is_async:
            lang.wait_group("copy", pending)

    def holding(self, stage: lang.Index, piece: Piece) -> Piece:
        return attrs.evolve(piece, read=lambda name, position: lang.load_tile(self._window(name, stage, position)))


def hold(piece: Piece, names: Sequence[str]) -> Piece:
    if not piece.tiling.stages:
        return _in_registers(piece, {name: piece.fetch(name) for name in names})
    stages = _Stages(piece, names, 1)
    stages.fill(0, piece)
    stages.wait(0)
    return stages.holding(0, piece)


def _allocate_columns(tiling: RowTiling, dtype: lang.DType, name: str) -> lang.TensorView:
    """[1, width]. On AMD a thread's narrow vectors lie side by side, so that it reads several at once."""
    steps = tiling.per_thread // tiling.vector
    together = math.gcd(steps, max(1, _WIDEST_BYTES // (tiling.vector * dtype.itemsize)))
    if lang.target().vendor != "amd" or together == 1:
        return lang.allocate_lds((1, tiling.width), dtype, name)
    buffer = lang.allocate_lds((steps // together, tiling.threads, together, tiling.vector), dtype, name)
    return buffer.merge([], [0, 2, 1, 3])


def hold_columns(piece: Piece, names: Sequence[str]) -> Piece:
    """Keeps arrays that all rows share in LDS. Loaded anew for each row, they would queue behind the next row."""
    distribution = piece.tiling.of_chunk.distribution.reduced(0)
    buffers = {name: _allocate_columns(piece.tiling, piece.views[name].dtype, name) for name in names}

    def window(name: str, position: int) -> lang.TileWindow:
        origin = (0, position * distribution.lengths[1])
        return lang.make_tile_window(buffers[name], distribution.lengths, origin, distribution)

    for name in names:
        for chunk in piece.chunks:
            lang.store_tile(window(name, chunk.position), chunk.fetch_columns(name))
    lang.block_sync_lds()  # of the threads that have the same columns, one has stored them
    return attrs.evolve(piece, read_columns=lambda name, position: lang.load_tile(window(name, position)))


def walk(
    first: Piece, start: lang.Index, stride: lang.Index, names: Sequence[str], visit: Callable[[Piece], None]
) -> None:
    """Visits every `stride`-th of the steps down the inner rows, with the later ones' loads under way."""
    rows, lead = first.tiling.rows, first.tiling.stages - 1
    steps = lang.ceil_div(first.extent.inner, rows)

    def piece_at(step: lang.Index) -> Piece:
        """After the last step it is empty."""
        return attrs.evolve(first, top=lang.bounded(lang.minimum(step, steps), 0, pt.MAX_SIZE // rows) * rows)

    if not first.tiling.stages and lang.target().vendor == "amd":  # where a pass loads ahead, and copies no register
        for step in lang.range(start, steps, stride):
            visit(hold(attrs.evolve(first, top=step * rows), names))
        return

    if not first.tiling.stages:
        ahead = {name: first.fetch(name) for name in names}
        for step in lang.range(start, steps, stride):
            held = {name: lang.cast_tile(tile, tile.dtype) for name, tile in ahead.items()}
            for name, tile in ahead.items():
                tile.assign(piece_at(step + stride).fetch(name))
            visit(_in_registers(attrs.evolve(first, top=step * rows), held))
        return

    stages = _Stages(first, names, lead + 1)
    for stage in range(lead):
        stages.fill(stage, piece_at(start + stage * stride))
    for turn in lang.range(lang.ceil_div(steps - start, stride)):
        stages.fill((turn + lead) % (lead + 1), piece_at(start + (turn + lead) * stride))
        stages.wait(lead)
        visit(stages.holding(turn % (lead + 1), piece_at(start + turn * stride)))
    stages.wait(0)
