"""The tiles that the direct kernels offer for the forward direction and backward data, and what each would take.

A kernel's work is counted for one block, and the counts are weighted by `Rates`, which were set by an H100's times.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pytile as pt
from pytile.lang import ceil_div
from pytile.ops.conv.direct import Offer
from pytile.ops.conv.direct_fma import FmaLayout, FmaTile
from pytile.ops.conv.direct_matrix import MatrixLayout, MatrixTile
from pytile.ops.conv.stencil import VECTOR_BYTES, Line, Stencil

_MOST_SUMS = 72  # of a thread
_LONG_LOOP = 32  # channels, from which on a thread may read several planes at once, so as to wait less often
_SPLIT_SLOWDOWN = 1.2  # of a tile that splits such a loop, beyond what is counted; from an H200's times
_MOST_SPLIT_SUMS = 32  # of a thread
_ROUNDS = (1, 2, 4, 8, 16, 32)
_LINE_BYTES, _SECTOR_BYTES = 128, 32
_FETCHED_BYTES = 64  # from memory at once
_MOST_THREADS = 2048  # of a compute unit
_INTERLEAVED_SLOWDOWN = 1.4  # where a stride's phases are stored one after another, so that none fills a sector
_CROSSING_CYCLES = 2.5  # of a compute unit, for a result that is stored far from its neighbours' in a warp
_SPILLING_SLOWDOWN = 10
# As they are counted here. Arithmetic can name 256, and CDNA's compilers copy operands so as to pair multiply-adds.
_MOST_AMD_REGISTERS = {32: 200, 64: 160}  # by the lanes of a wave
_ROOMY_LDS_BYTES = 64 * 1024  # the most that several units' weights may take


class Work(NamedTuple):
    """Of one block. Instructions and accesses are each warp's, and all but the last three are for one round."""

    warps: int
    registers: float
    lds_bytes: int
    products: float  # instructions that multiply
    others: float  # instructions beside them
    lds_cycles: float
    cache_lines: float  # that its accesses to global memory touch
    l2_bytes: float  # of the whole block
    waits: float  # for global memory, one after another
    steps: float  # of run-time loops
    staging: float  # elements of the weights, for each thread, before the first round
    rounds: int  # of all blocks that have the same units
    unit_blocks: int


class Rates(NamedTuple):
    """In cycles for each of `Work`'s counts, unless it is a share."""

    product: float
    other: float
    lds: float
    cache_line: float
    l2_byte: float
    memory_share: float  # of the card's bandwidth
    wait: float
    step: float
    alone: float  # for an instruction of a warp that has the scheduler to itself
    staging: float
    start: float  # of a block
    tail: float  # the share of a block's time for which the last ones run alone
    overlap: float  # the norm in which the units' times add up: 1 if they never overlap
    launch: float


FMA_RATES = Rates(0.27, 0.27, 1.0, 1.0, 0.04, 0.88, 700, 30, 1.5, 20, 1500, 0.5, 3.0, 6000)
MATRIX_RATES = Rates(0.8, 0.27, 1.0, 1.0, 0.04, 0.88, 1500, 60, 2.0, 20, 2000, 0.5, 3.0, 6000)


def _resident_blocks(work: Work, target: pt.Target) -> int:
    threads = work.warps * target.warp_size
    by_registers = target.register_file // (threads * work.registers)
    return max(1, int(min(by_registers, target.lds_bytes // work.lds_bytes, _MOST_THREADS // threads)))


def _count_results(stencil: Stencil, batch: int) -> int:
    return batch * stencil.groups * stencil.filters * math.prod(line.results for line in stencil.lines)


def memory_bytes(stencil: Stencil, batch: int) -> float:
    sources = math.prod(min(line.sources, line.results * line.taps) for line in stencil.lines)
    return (batch * stencil.groups * stencil.channels * sources + _count_results(stencil, batch)) * stencil.itemsize


def estimate(work: Work, rates: Rates, rounds: int, nbytes: float, target: pt.Target) -> float:
    """Seconds, where each block takes so many rounds."""

    def overlapped(*cycles: float) -> float:
        return float(sum(each**rates.overlap for each in cycles) ** (1 / rates.overlap))

    card, warps = target.card, work.warps * target.warp_size / 32
    blocks = ceil_div(work.rounds, rounds) * work.unit_blocks
    rounds_of_a_block = work.rounds * work.unit_blocks / blocks
    instructions = work.products * rates.product + work.others * rates.other
    issuing = warps * (rounds_of_a_block * instructions + work.staging * rates.staging * rates.other)
    accessing = warps * rounds_of_a_block * (work.lds_cycles * rates.lds + work.cache_lines * rates.cache_line)
    busy = overlapped(issuing, accessing, rounds_of_a_block * work.l2_bytes * rates.l2_byte)
    alone = rounds_of_a_block * (work.waits * rates.wait + work.steps * rates.step + 4 * instructions * rates.alone)
    alone += rates.start + work.staging * rates.staging * rates.alone
    share = ceil_div(blocks, card.compute_units)
    waiting = alone * max(1, share / _resident_blocks(work, target) + rates.tail)
    memory = nbytes / (rates.memory_share * card.memory_bandwidth) * card.clock
    return (rates.launch + overlapped(share * busy, waiting, memory)) / card.clock


def _lines_touched(runs: float, run_bytes: float) -> float:
    """By one access of a warp, in so many runs that start on sectors."""
    return runs * max(1.0, (run_bytes + (_LINE_BYTES - _SECTOR_BYTES) * (run_bytes % _LINE_BYTES > 0)) / _LINE_BYTES)


def _in_sectors(run_bytes: float) -> float:
    """The bytes that move for a run."""
    return run_bytes if run_bytes % _SECTOR_BYTES == 0 else run_bytes + 0.75 * _SECTOR_BYTES


# ---- Plain multiply-adds ----


@functools.lru_cache(maxsize=256)
def _along_width(stencil: Stencil, width: int) -> tuple[int, int, int]:
    """For one row and channel of a patch: the sources that it reads, the most at once, and the loads' vector."""
    layout = FmaLayout(stencil, FmaTile(1, 1, 1, 1, width, 1, 1, 1, 1))
    runs, _ = layout.reads(layout.chunk)
    line, at_once = stencil.lines[2], sum(run.length for run in runs)
    vector = math.gcd(stencil.vector, width * line.down // line.up) if runs[0].step == 1 else 1
    return at_once * ceil_div(line.taps, layout.chunk), at_once, vector


def fma_work(layout: FmaLayout, batch: int, target: pt.Target) -> Work:
    stencil, tile = layout
    planes, rows, columns = layout.spans
    depth, height, width = stencil.lines
    size, threads = stencil.itemsize, tile.warps * target.warp_size
    patches, unit = layout.patches_of_a_round(target.warp_size), tile.groups * tile.filters
    channels = ceil_div(stencil.channels, tile.channels * tile.split) * tile.channels  # of a thread
    sums = tile.height * tile.width * unit

    # 1. The counts of one thread.
    along_width, at_once, vector = _along_width(stencil, tile.width)
    halo_rows = depth.taps / depth.up * min(rows.sources, tile.height * height.taps)
    read = halo_rows * along_width * tile.groups * channels
    taps = math.prod(line.taps / line.up for line in stencil.lines)
    weights = taps * width.up * channels * unit * (height.up if layout.unrolls_rows else tile.height)
    steps = planes.sources * channels // tile.channels
    if not layout.unrolls_rows:
        steps *= rows.sources * ceil_div(width.taps, layout.chunk)

    # 2. The widths of its accesses, and the lines that a warp's touch. Nothing prefetches the next channel.
    if stencil.is_channels_last:
        together = tile.groups * tile.channels if tile.channels == stencil.channels else tile.channels
        vector = math.gcd(stencil.vector, together, tile.groups * stencil.channels)
        is_whole = stencil.filters % tile.filters == 0
        stored = math.gcd(VECTOR_BYTES // size, unit, stencil.groups * stencil.filters) if is_whole else 1
        teams = max(1, 32 // tile.split)  # of a warp, whose threads read neighbouring channels
        lanes = min(teams, tile.units)
        groups = ceil_div(tile.units, layout.units_of_a_group) * tile.groups
        source_run: float = min(groups, stencil.groups) * stencil.channels * size
        load_lines = _lines_touched(teams / lanes, source_run * lanes / tile.units)
        of_a_team = max(1, tile.split * tile.channels * size / _LINE_BYTES)  # only a few of a group's channels
        load_lines = min(load_lines, teams / lanes * min(lanes, groups) * of_a_team)
        first_touches = stencil.channels * size / max(_FETCHED_BYTES, tile.split * tile.channels * size)
        store_lines = _lines_touched(teams / lanes, lanes * unit * size)
        overlap = max(1, along_width * width.up / (tile.width * width.down)) ** (0.25 if patches > 1 else 1)
        fetched = patches * halo_rows * min(along_width, tile.width * width.down / width.up) * overlap
        written = _in_sectors(tile.units * unit * size) * max(1, _SECTOR_BYTES / 2 / (unit * size) * (stored < unit))
        l2_bytes = fetched * _in_sectors(source_run) + patches * tile.height * tile.width * written
    else:
        stored = math.gcd(VECTOR_BYTES // size, tile.width, width.results)
        lanes = min(32, columns.tiles, threads // tile.split)
        source_run = min(width.sources, lanes * tile.width * width.down / width.up) * size
        result_run = min(width.results, lanes * tile.width) * size
        apart = tile.height * height.down / height.up * width.sources * size / _LINE_BYTES
        load_lines = min(_lines_touched(32 / lanes, source_run), 1 + 32 / lanes * apart)
        apart = tile.height * width.results * size / _LINE_BYTES
        store_lines = min(_lines_touched(32 / lanes, result_run), 1 + 32 / lanes * apart)
        first_touches = planes.sources * channels / tile.channels if stencil.channels > 1 else 1
        sharing = min(tile.units, layout.units_of_a_group)
        l2_bytes = threads * halo_rows * tile.groups * channels * source_run / lanes / sharing
        l2_bytes += threads / tile.split * sums / stored * min(_SECTOR_BYTES, _in_sectors(result_run) / lanes)
    loads, stores = read / vector, sums / stored
    weight_loads = weights / math.gcd(4, unit)
    conversions = (read + sums / 2) * (size < 4) + weights * (not layout.widens_weights)
    exchanges = sums * (math.log2(tile.split) if stencil.is_channels_last else tile.split * (tile.split > 1))
    side_by_side = min(32, tile.units * tile.split) * math.gcd(4, unit) / 32 if stencil.is_channels_last else 1
    if stencil.is_channels_last and tile.split > 1:  # lanes that read other channels' weights meet in the banks
        side_by_side *= max(1, math.gcd(32, tile.channels * tile.units * unit) / (4 * tile.units))
    in_flight = at_once * tile.groups * tile.channels * (2 if layout.unrolls_rows else 1)
    held_weights = tile.channels * unit * (height.taps * width.taps if layout.unrolls_rows else layout.chunk)
    registers: float = 24 + sums + in_flight + min(held_weights, 48)
    if target.vendor == "amd":  # which loads a step ahead, and whose compilers read all of a chunk's weights at once
        registers += 2 * min(loads / steps, 48) + max(0, tile.channels * unit * layout.chunk - 48)
    return Work(
        warps=tile.warps,
        registers=registers,
        lds_bytes=layout.lds_bytes + layout.exchanged_bytes(target.warp_size),
        products=sums * taps * channels,
        others=100
        + loads * (2 + vector * size / 4)
        + conversions
        + weight_loads
        + 2 * (stores + exchanges)
        + steps * 4 * tile.height,
        lds_cycles=weight_loads * max(1, side_by_side) + exchanges,
        cache_lines=loads * load_lines + stores * store_lines,
        l2_bytes=l2_bytes,
        waits=max(1, first_touches) + steps**0.5,
        steps=steps,
        staging=math.prod(layout.weights_shape) / threads,
        rounds=ceil_div(batch * layout.patches, patches),
        unit_blocks=layout.unit_blocks,
    )


def _patch_lengths(line: Line, counts: Sequence[int]) -> list[int]:
    """Whole phases, none longer than is of use."""
    most = ceil_div(line.results, line.up)
    return sorted({min(count, most) * line.up for count in counts})


def _units(stencil: Stencil) -> Iterator[tuple[int, int, int]]:
    """The groups, filters and channels that a thread may take together."""
    divisors = [count for count in (1, 2, 3, 4) if stencil.channels % count == 0]
    filter_bytes = stencil.channels * math.prod(line.taps for line in stencil.lines) * stencil.itemsize
    counts = (2, 4, 8) if 2 * filter_bytes <= _ROOMY_LDS_BYTES else (1, 2, 4, 8)
    for filters in sorted({min(stencil.filters, count) for count in counts}):
        if not stencil.is_channels_last:
            together = [
                count for count in (2, 4, 8) if stencil.channels % count == 0 and stencil.channels >= _LONG_LOOP
            ]
            yield from ((1, filters, count) for count in (1, *together))
            continue
        is_whole = filters == stencil.filters and divisors[-1] == stencil.channels
        for groups in (1, 2, 4, 8) if is_whole else (1,):
            is_one_load = groups == 1 or groups * stencil.channels <= stencil.vector
            if is_one_load and groups * filters <= 8:
                yield groups, filters, divisors[-1]


def _unit_counts(layout: FmaLayout, threads: int) -> set[int]:
    """For a block: about a cache line or two, or else the planes that its threads cover."""
    stencil, tile = layout
    units = layout.unit_blocks
    if stencil.is_channels_last:
        wanted = [nbytes // (tile.groups * tile.filters * stencil.itemsize) for nbytes in (64, 128, 256)]
    else:
        wanted = [1, min(8, layout.units_of_a_group), threads // layout.patches]
    most = min(threads // 2, _ROOMY_LDS_BYTES // (math.prod(layout.weights_shape) * stencil.itemsize))
    return {ceil_div(units, ceil_div(units, max(1, min(count, most)))) for count in wanted}


def _splits(stencil: Stencil, channels: int) -> list[tuple[int, int]]:
    """Each with the threads of its block. `channels` are read together, and a thread gets two such steps or more."""
    if stencil.channels < _LONG_LOOP:
        return [(1, 128)]
    splits = [(1, 128), (4, 128), (16, 128)]
    if stencil.is_channels_last:  # otherwise the sums meet in LDS, which larger blocks were seen to make slow
        splits.append((16, 256))
    return [(split, threads) for split, threads in splits if 2 * split * channels <= stencil.channels]


def fma_layouts(stencil: Stencil, target: pt.Target) -> Iterator[FmaLayout]:
    _, height, width = stencil.lines
    heights = _patch_lengths(height, (1, 2, 4, 7)) if height.up <= 4 else [1]
    widths = _patch_lengths(width, (1, 2, 4, 7, 8, 16))
    for unit, rows, columns in itertools.product(_units(stencil), heights, widths):
        groups, filters, channels = unit
        for split, threads in _splits(stencil, channels):
            if groups * filters * rows * columns <= (_MOST_SUMS if split == 1 else _MOST_SPLIT_SUMS):
                single = FmaLayout(stencil, FmaTile(*unit, rows, columns, split, 1, threads // target.warp_size, 1))
                for units in _unit_counts(single, threads // split):
                    yield FmaLayout(stencil, single.tile._replace(units=units))


# ---- Matrix instructions ----


def matrix_work(layout: MatrixLayout, batch: int, target: pt.Target) -> Work:
    stencil, tile, _ = layout
    threads, (rows, _) = layout.warps * target.warp_size, layout.sums_shape
    width, size, widest = stencil.lines[2], stencil.itemsize, stencil.widest
    phases = math.prod(line.up for line in stencil.lines)
    taps = math.prod(line.taps for line in stencil.lines)
    passes = ceil_div(tile.images * math.prod(layout.box), rows)
    depths = ceil_div(layout.channels, layout.depth)

    # 1. The copies in and out, in elements of one thread.
    positions, channels = tile.images * math.prod(layout.halo), tile.groups * stencil.channels
    filters = tile.groups * min(stencil.filters, tile.parts * tile.filters)
    read, written = positions * channels / threads, passes * phases * rows * filters / threads
    if stencil.is_channels_last:
        vector = math.gcd(stencil.vector, channels) if layout.channels == stencil.channels else 1
        stored = math.gcd(widest, filters, stencil.groups * stencil.filters)
        source_run, result_run = size * channels, size * filters
        l2_bytes = positions * _in_sectors(source_run) + written * threads / filters * _in_sectors(result_run)
    else:
        vector, stored = 1, math.gcd(widest, tile.width, width.results) if width.up == 1 else 1
        source_run, result_run = size * layout.halo[2] * layout.spans[2].gap, size * tile.width * width.up
        l2_bytes = threads * read / layout.halo[2] * _in_sectors(source_run + 1)
        l2_bytes += threads * written / tile.width * _in_sectors(result_run)
    loads, stores = read / vector, written / stored
    lines = loads * _lines_touched(max(1, 32 * size * vector / source_run), min(source_run, 32 * size * vector))
    lines += stores * _lines_touched(max(1, 32 * size * stored / result_run), min(result_run, 32 * size * stored))

    # 2. The products. A warp reads 64 elements of LDS in a cycle.
    conflicts = math.gcd(8, width.down)
    fragments = passes * taps * (tile.rows * conflicts + tile.filters) * ceil_div(layout.channels, widest) / 8
    is_by_words = layout.channels % layout.depth != 0
    steps = passes * phases * (taps / phases if width.up > 1 else taps / width.taps)
    decoding = 30 * (read / math.gcd(widest, tile.groups * layout.channels) + stores) + passes * phases * (
        40 + tile.rows
    )
    return Work(
        warps=layout.warps,
        registers=56 + tile.rows * tile.filters / target.warp_size + tile.rows / 2,
        lds_bytes=layout.lds_bytes,
        products=passes * taps * depths * tile.rows * tile.filters / (16 * 8),
        others=decoding
        + 2 * loads
        + 2 * written
        + fragments / (1 if is_by_words else 4)
        + 8 * steps
        + fragments * (size == 4),
        lds_cycles=fragments + read / 2 + 3 * written,
        cache_lines=lines,
        l2_bytes=l2_bytes,
        waits=1 if vector > 1 else ceil_div(int(read), 32),
        steps=steps + 4 * passes * phases,
        staging=taps * layout.sums_shape[1] * layout.channels / threads / (4 if stencil.is_channels_last else 1),
        rounds=ceil_div(batch, tile.images) * math.prod(span.tiles for span in layout.spans),
        unit_blocks=layout.unit_blocks,
    )


def _boxes(stencil: Stencil, batch: int, size: int) -> set[tuple[int, int, int, int]]:
    """Of about `size` results, or a few less, which cut each line evenly."""
    lengths = [ceil_div(line.results, line.up * line.pitch) for line in stencil.lines]
    if not stencil.is_channels_last:
        lengths[2] = ceil_div(stencil.lines[2].results, stencil.lines[2].up)

    def evenly(length: int, most: int) -> int:
        return ceil_div(length, ceil_div(length, max(1, most)))

    boxes = set()
    for most_wide, most_deep in itertools.product((8, 16, 32, 64, size), (1, 4)):
        width = evenly(lengths[2], min(size, most_wide))
        depth = evenly(lengths[0], min(most_deep, size // width))
        height = evenly(lengths[1], size // (width * depth))
        depth = evenly(lengths[0], size // (width * height))
        boxes.add((max(1, min(batch, size // (depth * height * width))), depth, height, width))
    return boxes


def matrix_layouts(stencil: Stencil, batch: int, target: pt.Target) -> Iterator[MatrixLayout]:
    has_instructions = stencil.itemsize == 2 or stencil.precision == "tf32"
    if not has_instructions or stencil.channels * stencil.filters < 16 or stencil.channels < 3:
        return
    grain = min(n for _, n, _ in target.matrix_shapes("float16"))
    whole = ceil_div(stencil.filters, grain)
    sizes = [size for size in (64, 128, 256, 512) if size <= 256 or stencil.channels <= 16]
    boxes = sorted({box for size in sizes for box in _boxes(stencil, batch, size)})
    for filters in {ceil_div(whole, ceil_div(whole, most // grain)) * grain for most in (16, 32)}:
        needed = ceil_div(stencil.filters, filters)
        shares = {(1, ceil_div(needed, ceil_div(needed, most))) for most in (1, 2, 4)}
        for units in (2, 4, 8):
            if units >= 2 * needed:
                shares.add((ceil_div(stencil.groups, ceil_div(stencil.groups, units // needed)), needed))
        for (groups, parts), box, rows, warps in itertools.product(sorted(shares), boxes, (32, 64), (4, 8)):
            row_warps = max(1, warps // (groups * parts))
            if rows * row_warps < math.prod(box) + rows and groups * parts <= warps:
                yield MatrixLayout(stencil, MatrixTile(groups, parts, filters, *box, rows, row_warps, 1, 1), target)


# ---- Both ----


@functools.lru_cache(maxsize=64)
def offers(stencil: Stencil, batch: int, target: pt.Target) -> Sequence[Offer]:
    """The fastest first. There are none if no tile's weights and halo fit in LDS."""
    nbytes = memory_bytes(stencil, batch)
    counted: list[tuple[Sequence[int], Work, Rates]] = []
    for by_matrices in matrix_layouts(stencil, batch, target):
        if by_matrices.lds_bytes <= target.lds_bytes:
            counted.append((by_matrices.tile, matrix_work(by_matrices, batch, target), MATRIX_RATES))
    for layout in fma_layouts(stencil, target):
        work = fma_work(layout, batch, target)
        if work.lds_bytes <= target.lds_bytes:
            counted.append((layout.tile, work, FMA_RATES))
    found = []
    for tile, work, rates in counted:
        seconds, rounds = min((estimate(work, rates, rounds, nbytes, target), rounds) for rounds in _ROUNDS)
        if rates is MATRIX_RATES and stencil.lines[2].up > 1 and not stencil.is_channels_last:
            seconds *= _INTERLEAVED_SLOWDOWN
        if isinstance(tile, FmaTile) and tile.split > 1:
            seconds *= _SPLIT_SLOWDOWN
        if (
            target.vendor == "amd"
            and isinstance(tile, FmaTile)
            and work.registers > _MOST_AMD_REGISTERS[target.warp_size]
        ):
            seconds *= _SPILLING_SLOWDOWN  # NVIDIA's compiler was seen to need fewer than are counted
        found.append(Offer(seconds, (*tile[:-1], rounds)))
    return sorted(found)


def launch_seconds(target: pt.Target) -> float:
    return FMA_RATES.launch / target.card.clock


def crossing_seconds(stencil: Stencil, batch: int, target: pt.Target) -> float:
    """For a result that does not lie in the order in which the threads hold it."""
    cycles = _CROSSING_CYCLES * _count_results(stencil, batch) / target.card.compute_units
    return cycles / target.card.clock if stencil.is_crossed else 0


def late_epilogue_seconds(stencil: Stencil, batch: int, target: pt.Target) -> float:
    """For an epilogue in a launch of its own, whose blocks each take one group's part of the sectors."""
    nbytes = 8 + stencil.itemsize
    if stencil.is_channels_last:
        nbytes = max(nbytes, 2 * _SECTOR_BYTES // stencil.filters)
    return launch_seconds(target) + _count_results(stencil, batch) * nbytes / target.card.memory_bandwidth
