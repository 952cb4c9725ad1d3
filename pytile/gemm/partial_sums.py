"""Split-K and Stream-K. Blocks leave fp32 or int32 sums in a workspace, and a second launch adds them in K order."""

import math

from pytile import epilogue as ep
from pytile import lang
from pytile.core.index import Index
from pytile.gemm.problem import GemmProblem, arguments_of
from pytile.gemm.schedule import Schedule
from pytile.lang.trace import ProgramTrace
from pytile.lang.view import cut_short

_VECTOR = 4  # sums in 16 bytes
_LOADS_IN_FLIGHT = 16  # of a vector, for each thread
_MOST_SUMS = 32  # in a thread
_MOST_THREADS = 512


def _summing_warps(piece: tuple[int, int], lanes: int) -> int:
    """As many as have a vector for each thread, up to 4."""
    vectors_per_lane = math.prod(piece) // (_VECTOR * lanes)
    return next((warps for warps in (4, 2) if warps <= vectors_per_lane), 1)


class PartialSums:
    def __init__(self, program: ProgramTrace, problem: GemmProblem, schedule: Schedule, tile: tuple[int, ...]) -> None:
        assert schedule.slots is not None
        self._program = program
        self._problem = problem
        self._schedule = schedule
        self._tile = tile[:2]
        self._columns = tile[1] // problem.column_parts  # of the result, in a tile
        lengths = (schedule.cluster, schedule.slots, *self._tile)
        self._sums = program.workspace("partial_sums", problem.sum_dtype, lengths)

    def _view(self, origin: tuple[Index, ...], end: Index) -> lang.TensorView:
        """Up to slot `end`, and without what hangs over the result's edges."""
        _, m, n = self._problem.out.shape
        rows = m - origin[1]
        columns = lang.ceil_div(n * self._problem.column_parts - origin[2], _VECTOR) * _VECTOR
        if self._problem.is_in_halves:  # each part has an edge of its own
            columns = self._tile[1]
        return cut_short(self._sums, (self._schedule.cluster, end, rows, columns)).in_bounds(0)

    def store(self, origin: tuple[Index, ...], slot: Index, accumulator: lang.Tile) -> None:
        view = self._view(origin, slot + 1)
        window = lang.make_tile_window(view, self._tile, (lang.cluster_rank(), lang.let("slot", slot), 0, 0))
        lang.store_tile(window, accumulator)

    def _piece(self) -> tuple[int, int]:
        """What one block makes of the result. With many parts it is small, so that more blocks hide the latency."""
        for reduction in arguments_of(self._problem).reductions.values():
            if reduction.slice_lengths:  # its workspace has a place for each of the main launch's slices
                rows, columns = reduction.slice_lengths
                return rows, columns
        usual = math.gcd(self._tile[0], 16 if self._schedule.usual_parts < 8 else 4), math.gcd(self._columns, 64)
        rows, columns = map(math.lcm, usual, self._problem.slice_multiple)
        return rows, columns

    def _total(
        self, sums: lang.TensorView, corner: tuple[Index, Index, Index, Index], distribution: lang.TileDistribution
    ) -> lang.Tile:
        """Adds a piece over the slots from the corner's on. Several are loaded before the first is added."""
        rank, first, top, left = corner
        together = max(1, min(self._schedule.usual_parts, _VECTOR * _LOADS_IN_FLIGHT // distribution.slots))
        total = lang.make_tile(distribution, sums.dtype, 0, "acc")
        for slot in lang.range(first, sums.shape[1], together, name="slot"):
            parts = []
            for later in range(together):
                origin = (rank, slot + later, top, left)
                parts.append(lang.load_tile(lang.make_tile_window(sums, distribution.lengths, origin, distribution)))
            for part in parts:
                total += part
        return total

    def finish(self, name: str, chain: ep.EpilogueChainer) -> None:
        """Traces the second launch, which has a block for each piece of each split tile."""
        schedule = self._schedule
        piece = self._piece()
        lanes = self._program.target.warp_size
        warps = _summing_warps(piece, lanes)
        parts = self._problem.column_parts
        if self._problem.slice_multiple != (1, 1):  # a piece may then be as large as a tile
            while warps * lanes < _MOST_THREADS and math.prod(piece) * parts > warps * lanes * _MOST_SUMS:
                warps *= 2
        boxes, spread = (parts, 1) if self._problem.is_in_halves else (1, parts)  # see epilogue/columns.py
        distribution = lang.make_raked_distribution((piece[0], piece[1] * spread), warps, lanes, _VECTOR, "block_raked")
        down, across = self._tile[0] // piece[0], self._columns // piece[1]
        blocks = schedule.cluster * down * across
        with self._program.launch(name, schedule.grid_of(schedule.split_tiles * blocks), warps, auxiliary=True):
            number, own = divmod(schedule.block_number(), blocks)
            split = schedule.split(number)
            rank = own // (down * across)
            top = own // across % down * piece[0]
            left = own % across * piece[1]
            with lang.when(split.exists):
                batch, m0, n0 = split.place(rank).origin
                first = lang.let("first_slot", split.first)
                sums = self._view((batch, m0, n0), lang.let("end_slot", first + split.parts))
                with lang.when((top < sums.shape[2]) & (n0 // parts + left < self._problem.out.shape[2])):
                    lefts = [box * self._columns + left * spread for box in range(boxes)]
                    totals = [self._total(sums, (rank, first, top, own), distribution) for own in lefts]
                    total = lang.join(totals, 1) if boxes > 1 else totals[0]
                    origin = (batch, m0 + top, n0 + left * parts)
                    self._problem.run_epilogue(chain, total, origin, slice_lengths=piece, lds_is_idle=True)
