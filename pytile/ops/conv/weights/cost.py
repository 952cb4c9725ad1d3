"""Estimates a tiling's time. Counts are in cycles of one compute unit, unless their names say otherwise."""

import math
from typing import NamedTuple

import pytile as pt
from pytile.ops.conv.weights.conflicts import has_bank_conflicts
from pytile.ops.conv.weights.tiling import MATRIX_ROWS, Layout, round_up

_LINE, _SECTOR = 128, 32  # bytes of the caches; LDS too moves a line in each cycle
_ISSUED_LANES = 128  # in a cycle
_MOST_THREADS = 1024  # that are worth having on a compute unit
_LDS_OF_A_BLOCK = 1024  # bytes that the driver keeps
_MEMORY_SHARE = 0.85  # of the peak rate
_L2_OVER_MEMORY = 1.8
_MATRIX_SHARE = 0.6  # of the peak rate, for one warp's instructions
_LATENCY = 1400  # of a load, while memory is busy
_CYCLES_OF_AN_INSTRUCTION = 2.5  # for a warp that runs alone
# Nothing was timed on AMD. There a tiling is preferred that has no bank conflict, and holds a whole tile ahead.
_UNTIDY_SLOWDOWN = 1.5
_MOST_REGISTERS_AHEAD = 32
_LAUNCHES_SECONDS = 4e-6


class _Work(NamedTuple):
    """What one warp does for one tile."""

    instructions: float
    lds: float
    matrix: float = 0.0
    waits: int = 0  # for loads, one after another


def _row_inputs(layout: Layout, width: int) -> int:
    """The inputs that a row of outputs meets under a row of taps."""
    halo, taps = layout.halos[3], layout.tiling.taps[3]
    return min(width * taps, (width - 1) * halo.stride + (taps - 1) * halo.dilation + 1)


def registers(layout: Layout) -> int:
    """Of each thread. It errs on the high side, since the compiler is held to what follows from it."""
    tiling, lanes, itemsize = layout.tiling, layout.problem.target.warp_size, layout.problem.dtype.itemsize
    if tiling.on_matrix_units:
        rows, columns, depth = layout.matrix
        sums = rows * columns // lanes
        operands = (min(rows, 64) + columns) * depth * itemsize // (4 * lanes) + rows // 8
        if itemsize == 2 and not layout.problem.target.has("ldmatrix"):
            operands *= 3  # each element is loaded by itself
    else:
        height, width = tiling.patch
        sums = layout.task_sums
        operands = height * width * tiling.task_filters + _row_inputs(layout, width)
    return sums + max(operands, 16 if layout.copies_asynchronously else 48) + 36


def most_registers(target: pt.Target, warps: int) -> int:
    """Of each thread, while so many warps share a compute unit."""
    return min(256, target.registers_per_thread(warps))


def resident_blocks(layout: Layout) -> int:
    """On a compute unit. `rules.why_unfit` has made sure that one fits."""
    target = layout.problem.target
    by_lds = max(1, target.lds_bytes // (layout.lds_bytes + _LDS_OF_A_BLOCK))
    count, needed = min(by_lds, 16, _MOST_THREADS // layout.threads), registers(layout)
    while most_registers(target, count * layout.warps) < needed:
        count -= 1
    return count


def _filling(layout: Layout, operand: int) -> _Work:
    side, copying, lanes = layout.sides[operand], layout.copying[operand], layout.problem.target.warp_size
    rounds = layout.pixels[operand] * side.pieces / (layout.warps * lanes)
    nbytes = side.piece * side.itemsize
    accesses = nbytes // layout.copy_bytes(operand)
    lines = lanes * nbytes / _LINE
    if layout.copies_asynchronously:
        return _Work(copying.instructions, rounds * accesses * max(1, lines))
    lines_read = accesses * (max(1, lines) if side.is_channels_last else 2)
    return _Work(copying.instructions, rounds * (lines + lines_read), waits=copying.rounds)


def _registers_of_a_tile(layout: Layout) -> int:
    """Of each thread, while the tile is on its way to LDS."""
    return sum(
        copying.rounds * copying.together * side.piece * side.itemsize // min(4, layout.copy_bytes(operand))
        for operand, (side, copying) in enumerate(zip(layout.sides, layout.copying))
    )


def _thread_products(layout: Layout) -> _Work:
    tiling, halo = layout.tiling, layout.halos[2]
    height, width = tiling.patch
    _, depth, rows, _ = tiling.taps
    input_rows = depth * min(height * rows, (height - 1) * halo.stride + (rows - 1) * halo.dilation + 1)
    loads = input_rows * _row_inputs(layout, width) + height * width * tiling.task_filters
    conversions = loads if layout.problem.dtype.itemsize == 2 else 0
    rounds: float = -(-math.prod(tiling.tile) // (height * width * tiling.teams))
    lanes = layout.problem.target.warp_size
    teams_in_warp = lanes / math.gcd(lanes, layout.tasks)
    if layout.axes[3].outputs % width and layout.tasks % lanes:  # the last patch of a row has code of its own
        rounds *= 1 + min(1, teams_in_warp / lanes * width / layout.axes[3].outputs * lanes / layout.tasks + 0.2) / 2
    conflicts = 1 if layout.tasks % lanes == 0 else 1.3
    instructions = height * width * layout.task_sums + loads + conversions + 25
    return _Work(rounds * instructions, rounds * loads * conflicts * lanes / 32)


def _matrix_products(layout: Layout) -> _Work:
    target = layout.problem.target
    rows, columns, depth = layout.matrix
    rounds = -(-math.prod(layout.tiling.tile) // (depth * layout.tiling.teams))
    rate = _MATRIX_SHARE * target.card.matrix_rate / (2 * target.compute_units * target.card.clock)
    conflicts = math.gcd(8, layout.halos[3].stride or 1)
    if layout.problem.precision == "tf32":
        rate /= 2
        loads = (rows + columns) * depth / target.warp_size
        lds = (rows * min(4, conflicts) + columns) * depth * 4 / _LINE
        instructions = 30 + 2.5 * loads + 2 * rows * columns / 128
    elif target.has("ldmatrix"):
        lds = (rows * conflicts + columns) * depth * 2 / _LINE
        instructions = 30 + 3 * rows / MATRIX_ROWS + 2 * rows * columns / 128
    else:
        lds = (rows + columns) * depth / 32
        instructions = 100 + 3 * (rows + columns) * depth / target.warp_size
    return _Work(rounds * instructions, rounds * lds, rounds * rows * columns * depth / rate)


def _fetched_bytes(layout: Layout, operand: int) -> float:
    """From L2, for a tile. A short run wastes some of its sectors."""
    side = layout.sides[operand]
    if operand == 0:
        sizes = [-(-axis.size // halo.step) for axis, halo in zip(layout.axes, layout.halos)]
        lengths = [halo.length for halo in layout.halos]
    else:
        sizes, lengths = [axis.outputs for axis in layout.axes], list(layout.tiling.tile)
    lengths[1:] = map(min, lengths[1:], sizes[1:])
    channels, step = side.bundles * side.in_box, layout.halos[3].step if operand == 0 else 1
    if side.is_channels_last:
        in_pixel = layout.problem.conv.groups * side.in_bundle // layout.tiling.bundle
        run = in_pixel * lengths[3] if channels >= in_pixel and step == 1 else min(channels, in_pixel)
        channels = min(channels, in_pixel)
        run *= side.itemsize
        waste = (round_up(run, _SECTOR) + _SECTOR / 2) / run
    else:
        run = lengths[3] * step * side.itemsize * (lengths[2] if lengths[3] == sizes[3] else 1)
        waste = min(step, _SECTOR / side.itemsize) * (run + _SECTOR) / run
    return math.prod(lengths) * channels * side.itemsize * waste


def _blend(*cycles: float) -> float:
    """Of things that overlap: the longest, and more the nearer the others come to it."""
    return sum(each**3 for each in cycles) ** (1 / 3)


def seconds(layout: Layout, batch: int) -> float:
    (conv, dtype, target, *_), tiling = layout.problem, layout.tiling
    units, clock = target.compute_units, target.card.clock
    bandwidth = _MEMORY_SHARE * target.card.memory_bandwidth / (units * clock)  # bytes a cycle
    boxes, tiles = math.prod(layout.box_counts), -(-batch // tiling.tile[0]) * math.prod(layout.tile_counts)
    parts = min(tiling.parts, tiles)
    blocks = -(-parts * boxes // units)  # of the busiest unit
    together = min(blocks, resident_blocks(layout))

    # 1. What a tile takes of each of a unit's resources.
    of_x, of_dy = _filling(layout, 0), _filling(layout, 1)
    products = _matrix_products(layout) if tiling.on_matrix_units else _thread_products(layout)
    instructions = of_x.instructions + of_dy.instructions + products.instructions + 60
    schedulers = _ISSUED_LANES // target.warp_size
    busiest = round_up(together * layout.warps, schedulers) / together
    busy = _blend(
        instructions * busiest / schedulers,
        (of_x.lds + of_dy.lds + products.lds) * layout.warps,
        products.matrix * busiest,
    )
    inputs = conv.channels * math.prod(min(axis.size, axis.outputs * axis.taps) for axis in conv.space)
    outputs = conv.filters * math.prod(axis.outputs for axis in conv.space)
    from_memory = batch * conv.groups * (inputs + outputs) * dtype.itemsize / (tiles * boxes)
    from_l2 = _fetched_bytes(layout, 0) + _fetched_bytes(layout, 1)
    fetching = _blend(from_memory, from_l2 / _L2_OVER_MEMORY) / bandwidth

    # 2. A block's own steps follow one another, and only other blocks or stages fill the gaps.
    computing = max(busy, instructions * _CYCLES_OF_AN_INSTRUCTION)
    waiting = _LATENCY * max(1, of_x.waits + of_dy.waits) + fetching
    alone = computing + waiting if tiling.stages == 1 else max(computing, waiting / (tiling.stages - 1))
    each_tile = _blend(busy, fetching, alone / together)
    rounds = -(-blocks // together)
    first_and_last = _LATENCY + together * min(busy, fetching)
    summing = blocks * -(-tiles // parts) * each_tile + rounds * first_and_last

    # 3. The sums are written and read again.
    weights = conv.groups * conv.filters * conv.channels * math.prod(axis.taps for axis in conv.space)
    if tiling.on_matrix_units:
        parts *= tiling.teams
        leaving = layout.warps * layout.task_sums / 8
    else:
        leaving = layout.task_sums * (layout.warps * 3 + layout.tasks / 3)
    adding = blocks * leaving + 3 * 4 * parts * weights / (units * bandwidth * _L2_OVER_MEMORY)
    if target.vendor == "amd" and has_bank_conflicts(layout):
        summing *= _UNTIDY_SLOWDOWN
    if target.vendor == "amd" and not (layout.loads_ahead and _registers_of_a_tile(layout) <= _MOST_REGISTERS_AHEAD):
        summing *= _UNTIDY_SLOWDOWN
    return _LAUNCHES_SECONDS + (summing + adding) / clock
