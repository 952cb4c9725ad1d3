"""The cycles of Hopper's pipeline: a small model of waves, tiles and traffic, which only has to order candidates."""

import functools
import math
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines.warp_specialized_tiles import PANEL_COLUMNS, WGMMA_ROWS, has_promise
from pytile.gemm.shape import TileGemmShape

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]

_KEPT_IN_L2 = 25e6  # bytes; an H100 has two halves of this size, and each keeps a copy of what its blocks read
_FAR_PAST_L2 = 80e6  # bytes
_ROW_BYTES = 128  # of K: the constants of a step are for a tile this deep


@attrs.frozen(kw_only=True)
class Constants:
    """The defaults are the first release's, which lacked the terms that they switch off."""

    # One step. A row is one of A's or B's tile.
    results_a_cycle: float = 29  # that wgmma adds a step to
    lds_read_cycles: float = 0.73  # for each row
    lds_write_cycles: float = 1.13
    l2_rows_a_cycle: float = 83  # for all blocks together
    straddling_factor: float = 2.5  # on L2's time for rows that start within a cache line
    tma_row_cycles: float = 2.07
    im2col_row_cycles: float = 2.2  # at the least
    im2col_bytes_a_cycle: float = 33
    filled_bytes_a_cycle: float = 20  # of a row that TMA ends with zeros, beyond the row's own cycles
    gathered_row_cycles: float = 6.5
    gathered_step_cycles: float = 450
    step_overlap: float = 6  # the higher, the better the units overlap
    unhidden_l2_share: float = 0
    step_cycles: float = 18
    cluster_step_cycles: float = 30

    # A step whose box lies partly outside its matrix is seen to be slow, if many blocks have such a box at once.
    outside_cycles: float = 0  # with 64 rows outside
    outside_power: float = 0.6  # of the rows outside
    outside_crowd: float = 16  # blocks; fewer are slowed in proportion
    outside_cached_share: float = 0.6  # of that, where the other operand stays in L2

    # The epilogue: a warp's cycles for each result.
    fused_cycles: float = 1.6
    bulk_store_cycles: float = 0.18
    plain_store_cycles: float = 0.6
    split_lines_factor: float = 3  # where neighbouring tiles store parts of one cache line

    # Waves.
    idle_units_share: float = 0  # of the last wave's idle time that is won back, as the busy units run faster
    one_group_factor: float = 1  # with 4 consumer warps and 128 rows or more
    three_groups_factor: float = 1.04  # with 12 consumer warps
    last_epilogue_share: float = 0.62  # of a pingpong's, which nothing hides
    thin_team_factor: float = 1.09  # a team with one wgmma for each slice of K leaves gaps
    fused_multicast_factor: float = 0.93  # multicast leaves L2 to the epilogue's inputs
    lone_promotion_factor: float = 1.5  # nothing multiplies while the only team adds
    past_l2_factor: float = 1.05  # without multicast, which there saves memory's power too
    lost_taps_factor: float = 1.15  # a wave's pixels have left L2 before the next tap wants them

    # Memory, and the launch.
    memory_bytes_a_cycle: float = 1770
    memory_overlap: float = 4
    b_readers_together: int = 2  # the rows of tiles that read a part of a large B at about the same time
    eviction_cycles: float = 0  # to write back all that L2 held, which operands that are not streamed push out
    needless_stream_factor: float = 1  # for streaming an operand that is read again later
    cluster_launch_cycles: float = 1400
    split_saved_cycles: float = 0  # of those that gemm/cost.py counts for the second launch, which here starts early


FIRST_RELEASE = Constants()  # fitted to 341 tilings of 59 problems on an H100; those times are lost
# As printed by benchmarks/cost_model/fit.py, whose README says what was measured, and which of these are set by hand.
REFITTED = Constants(
    results_a_cycle=30.5,
    lds_read_cycles=0.895,
    lds_write_cycles=0.878,
    l2_rows_a_cycle=102,
    straddling_factor=3.08,
    tma_row_cycles=1.82,
    step_overlap=10.9,
    unhidden_l2_share=0.114,
    step_cycles=31.4,
    cluster_step_cycles=43.3,
    outside_cycles=493,
    outside_power=0.81,
    outside_crowd=14.2,
    outside_cached_share=0.731,
    fused_cycles=2.72,
    bulk_store_cycles=0.522,
    plain_store_cycles=1.1,
    split_lines_factor=1.96,
    idle_units_share=0.121,
    one_group_factor=0.967,
    three_groups_factor=0.995,
    last_epilogue_share=0.581,
    thin_team_factor=1.17,
    fused_multicast_factor=0.929,
    past_l2_factor=1.02,
    memory_bytes_a_cycle=1470,
    memory_overlap=3.47,
    b_readers_together=8,
    eviction_cycles=7910,
    needless_stream_factor=1.1,
    cluster_launch_cycles=1850,
    split_saved_cycles=1690,
)


class Schedule(NamedTuple):
    """What the cost depends on, of the pipeline's fields. Streaming that is open is taken to suit each M."""

    cluster: int
    pingpong: bool
    promotes: bool
    stream_a: bool | None
    stream_b: bool | None
    gathers: tuple[bool, bool] = (False, False)  # for A and B
    filled_share: float = 0  # of TMA's boxes, those that end in zeros


class _Layouts(NamedTuple):
    runs_across_k: tuple[bool, ...]  # for A and B: it is contiguous along M or N
    stores_in_bulk: bool
    epilogue_reads_matrices: bool  # and not only rows or columns
    has_taps: tuple[bool, ...]  # for A and B
    has_shared_batches: tuple[bool, ...]


def _repeats(view: lang.TensorView, axis: int) -> bool:
    """Whether it is known to see the same elements again along an axis."""
    axes = lang.strided_axes(view)
    return axes is not None and any(isinstance(stride, int) and stride == 0 for _, stride in axes[axis])


@functools.lru_cache(maxsize=16)
def _layouts(case: GemmCase) -> _Layouts:
    problem = case.problem
    operands = [lang.strided_axes(problem.a), lang.strided_axes(problem.b)]
    # The first release stored no group by TMA.
    may_store_in_bulk = not (problem.is_grouped and has_promise(case.traits))
    stores_in_bulk = may_store_in_bulk and not lang.why_no_bulk_copy(problem.out, (16, 32))
    return _Layouts(
        runs_across_k=(lang.contiguous_axis(problem.a) == 0, lang.contiguous_axis(problem.b) == 0),
        stores_in_bulk=stores_in_bulk,
        epilogue_reads_matrices=any(
            not _repeats(view, 1) and not _repeats(view, 2) for view in problem.inputs.values()
        ),
        has_taps=tuple(axes is None for axes in operands),
        has_shared_batches=(_repeats(problem.a, 0), _repeats(problem.b, 0)),
    )


def constants_for(case: GemmCase) -> Constants:
    return FIRST_RELEASE if has_promise(case.traits) else REFITTED


def stores_in_bulk(case: GemmCase) -> bool:
    return _layouts(case).stores_in_bulk


def epilogue_reads_matrices(case: GemmCase) -> bool:
    return _layouts(case).epilogue_reads_matrices


def band_rows(case: GemmCase, sizes: GemmSizes) -> int:
    """Row by row is best while B stays in L2; past that, a wave that is nearly square fetches least."""
    if sizes.b_bytes / max(1, sizes.batch) < _KEPT_IN_L2 / 2:
        return 1
    return 16 if case.problem.is_grouped else 8  # a group's last band would be thin, and read all of its B again


def _tiles_down(height: int, case: GemmCase, sizes: GemmSizes) -> Floats:
    """Of a batch. Groups differ in size, so on average the last tile of each is half empty."""
    if case.problem.is_grouped and not has_promise(case.traits):
        return np.maximum(1, sizes.m / height + 0.5)
    return np.ceil(sizes.m / height)


def _as_dealt(shape: TileGemmShape, cluster: int, case: GemmCase, sizes: GemmSizes) -> GemmSizes:
    """Sizes that have as many tiles, of as many steps, as the compute units are dealt."""
    if has_promise(case.traits):
        return sizes
    if case.problem.is_grouped:
        height = shape.block_tile[0] * cluster
        return attrs.evolve(sizes, batch=1, m=np.ceil(sizes.batch * _tiles_down(height, case, sizes)) * height)
    return sizes


def _pass_once(
    shape: TileGemmShape, cluster: int, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> tuple[Flags, Flags]:
    """For A and for B: whether all the blocks that read a part of it do so together, so that L2 need not keep it."""
    m, n, _ = shape.block_tile
    is_one_wave = sizes.count_waves(shape, cluster) == 1
    a_readers = lang.ceil_div(sizes.n, n)
    b_readers = np.ceil(_tiles_down(m * cluster, case, sizes))
    a_passes = (is_one_wave | (a_readers <= 2)) & (sizes.a_bytes > _KEPT_IN_L2)
    b_is_read_together = is_one_wave | (b_readers <= constants.b_readers_together)
    b_passes = (b_is_read_together & (sizes.b_bytes > _KEPT_IN_L2)) | (b_readers == 1)

    if constants is not FIRST_RELEASE:
        # What is streamed lasts about a microsecond, so its readers must be neighbours in the order of tiles. Even
        # those drift apart over the waves of many batches, and where they stream both operands.
        goes_down = band_rows(case, sizes) > 1
        a_passes &= (a_readers == 1) | (b_readers == 1) | (not goes_down)
        are_neighbours = (goes_down or a_readers == 1) & (b_readers <= constants.b_readers_together)
        b_passes &= (b_readers == 1) | (are_neighbours & (is_one_wave | (sizes.batch == 1)))
        both_pass = a_passes & b_passes
        a_passes = a_passes & ~(both_pass & (a_readers > 1))
        b_passes = b_passes & ~(both_pass & (b_readers > 1))

    # Not if several taps or batches see the same elements.
    layouts = _layouts(case)
    a_is_shared, b_is_shared = (
        has_taps or (has_shared_batches and sizes.batch > 1)
        for has_taps, has_shared_batches in zip(layouts.has_taps, layouts.has_shared_batches)
    )
    return a_passes & (not a_is_shared), b_passes & (not b_is_shared)


def worth_streaming(shape: TileGemmShape, cluster: int, case: GemmCase, sizes: GemmSizes) -> tuple[bool, bool]:
    """For A and for B, in one kernel that serves every M of `sizes`.

    Where a large operand passes once, streaming saves up to a sixth of the time, and elsewhere it mostly costs nothing,
    so one such M is enough. But it was seen to cost 5% or more for a small operand, and beside an epilogue's matrices,
    which are streamed too. Then every M has to gain.
    """
    a_passes, b_passes = _pass_once(shape, cluster, case, sizes, constants_for(case))
    if _layouts(case).epilogue_reads_matrices:
        return bool(a_passes.all()), bool(b_passes.all())
    b_is_small = sizes.b_bytes < _KEPT_IN_L2 / 4
    return bool(a_passes.any()), bool(b_passes.all() if b_is_small else b_passes.any())


def _overlapped(power: float, *parts: Floats | float) -> Floats:
    """Work that overlaps costs a little more than its longest part."""
    return np.power(sum(part**power for part in parts), 1 / power)


def _copy_cycles(shape: TileGemmShape, schedule: Schedule, case: GemmCase, constants: Constants) -> Floats:
    """Of a step. TMA moves a box row by row, however short they are, and the producer's threads work beside it."""
    m, n, k = shape.block_tile
    layouts, itemsize = _layouts(case), case.dtype.itemsize
    by_tma: Floats | float = 0.0
    by_threads: Floats | float = constants.gathered_step_cycles if any(schedule.gathers) else 0.0
    for side, (rows, sharers) in enumerate(((m, 1), (n, schedule.cluster))):
        nbytes = rows * k * itemsize / sharers
        is_across = layouts.runs_across_k[side]
        row_bytes = math.gcd(PANEL_COLUMNS, rows) * 2 if is_across else min(_ROW_BYTES, k * itemsize)
        if constants is FIRST_RELEASE:
            by_tma += constants.tma_row_cycles * nbytes / (row_bytes if is_across and side else _ROW_BYTES)
        elif schedule.gathers[side]:
            by_threads = by_threads + constants.gathered_row_cycles * nbytes / _ROW_BYTES
        else:
            each = constants.tma_row_cycles
            if layouts.has_taps[side]:
                each = np.maximum(constants.im2col_row_cycles, row_bytes / constants.im2col_bytes_a_cycle)
            by_tma += nbytes / row_bytes * (each + schedule.filled_share * row_bytes / constants.filled_bytes_a_cycle)
    return np.maximum(by_tma, 0 if constants is FIRST_RELEASE else by_threads)


def _step_cycles(
    shape: TileGemmShape, schedule: Schedule, waves: Floats, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    """Of a tile that lies wholly within the result."""
    m, n, k = shape.block_tile
    cluster = schedule.cluster
    multiplying = m * n / constants.results_a_cycle

    # wgmma reads B once for every 64 rows, and TMA's writes take LDS cycles too.
    in_lds = constants.lds_read_cycles * (m + n * m / WGMMA_ROWS) + constants.lds_write_cycles * (m + n)

    a_straddles, b_straddles, _ = sizes.straddles_lines
    a_rows = np.minimum(m, sizes.m)
    b_rows = n / cluster
    a_lines = a_rows * constants.straddling_factor if a_straddles else a_rows
    b_lines = b_rows * constants.straddling_factor if b_straddles else b_rows
    blocks_at_once = sizes.count_tiles(shape, cluster) * sizes.split_k * cluster / waves
    from_l2 = (a_lines + b_lines) * blocks_at_once / constants.l2_rows_a_cycle

    depth = k * case.dtype.itemsize / _ROW_BYTES
    copying = _copy_cycles(shape, schedule, case, constants) / depth
    busiest = np.maximum(copying, _overlapped(constants.step_overlap, multiplying, in_lds, from_l2))
    busiest += constants.unhidden_l2_share * from_l2
    fixed = constants.step_cycles + (constants.cluster_step_cycles if cluster > 1 else 0)
    return busiest * depth + fixed


def _edge_delay(
    shape: TileGemmShape,
    cluster: int,
    waves: Floats,
    step: Floats,
    case: GemmCase,
    sizes: GemmSizes,
    constants: Constants,
) -> Floats | float:
    """What the tiles in the last row or column add to a unit's time, for each step of a tile."""
    m, n, k = shape.block_tile
    delay: Floats | float = 0.0
    for size, rows, stacked, other_bytes in ((sizes.m, m, cluster, sizes.b_bytes), (sizes.n, n, 1, sizes.a_bytes)):
        rows_outside = np.minimum(rows, -size % (rows * stacked))
        if not rows_outside.any():
            continue
        tiles_along = np.maximum(1, np.ceil(size / (rows * stacked)))
        crowd = sizes.count_tiles(shape, cluster) * sizes.split_k / (waves * tiles_along)
        slow_step = constants.outside_cycles * (rows_outside / 64) ** constants.outside_power
        slow_step = slow_step * np.minimum(1, crowd / constants.outside_crowd) * (k * case.dtype.itemsize / _ROW_BYTES)
        slow_step = np.where(other_bytes < _KEPT_IN_L2 / 2, slow_step * constants.outside_cached_share, slow_step)
        delay = np.maximum(delay, np.ceil(waves / tiles_along) * (slow_step - step))
    return delay


def _epilogue_cycles(
    shape: TileGemmShape, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> float:
    m, n, _ = shape.block_tile
    if is_fused:
        each = constants.fused_cycles
    elif stores_in_bulk(case):
        each = constants.bulk_store_cycles
    else:
        each = constants.plain_store_cycles
    if stores_in_bulk(case) and n % PANEL_COLUMNS and sizes.straddles_lines[2]:
        each = each * constants.split_lines_factor
    return m * n * each / min(8, shape.num_warps)


def _waves_cycles(
    shape: TileGemmShape, schedule: Schedule, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    """The busiest compute unit's, if memory kept up."""
    cluster = schedule.cluster
    tile_rows = shape.block_tile[0]

    # 1. One tile's main loop and epilogue.
    waves = sizes.count_waves(shape, cluster)
    steps = sizes.count_steps(shape)
    step = _step_cycles(shape, schedule, waves, case, sizes, constants)
    main = steps * step
    epilogue = _epilogue_cycles(shape, is_fused, case, sizes, constants)

    # 2. Wave after wave. With two teams, one's epilogue hides behind the other's main loop.
    total = waves * (main + epilogue)
    if shape.num_warps == 4 and tile_rows > WGMMA_ROWS:
        total *= constants.one_group_factor
    if shape.num_warps > 8:
        total *= constants.three_groups_factor
    if schedule.pingpong:
        in_turns = (waves - 1) * np.maximum(main, (main + epilogue) / 2) + main
        in_turns += constants.last_epilogue_share * epilogue
        if tile_rows == WGMMA_ROWS:
            in_turns *= constants.thin_team_factor
        if is_fused and cluster > 1:
            in_turns *= constants.fused_multicast_factor
        total = np.where(waves > 1, in_turns, total)

    # 3. The last wave may have idle units, and tiles at the edges may be slower.
    full_waves = sizes.count_tiles(shape, cluster) * sizes.split_k * cluster / sizes.compute_units
    total *= 1 - constants.idle_units_share * (1 - full_waves / waves)
    total += steps * _edge_delay(shape, cluster, waves, step, case, sizes, constants)

    # 4. What slows some cases down.
    if schedule.promotes and shape.num_warps == 4:
        total *= constants.lone_promotion_factor
    if cluster == 1 and sizes.n > 1024:
        is_past_l2 = (sizes.a_bytes + sizes.b_bytes > _FAR_PAST_L2) & (sizes.m > 1024)
        total = np.where(is_past_l2, total * constants.past_l2_factor, total)
    if _layouts(case).has_taps[0]:
        total = np.where(sizes.a_bytes / waves > _KEPT_IN_L2, total * constants.lost_taps_factor, total)
    return total


def _launch_cycles(
    shape: TileGemmShape, schedule: Schedule, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    # 1. Memory's time overlaps with the waves'. A fused epilogue is taken to read two arrays like the result.
    bytes_of_a_row = sizes.batch * sizes.n * case.problem.out.dtype.itemsize * (3 if is_fused else 1)
    in_memory = (sizes.a_bytes + sizes.b_bytes + sizes.m * bytes_of_a_row) / constants.memory_bytes_a_cycle
    dealt = _as_dealt(shape, schedule.cluster, case, sizes)
    in_waves = _waves_cycles(shape, schedule, is_fused, case, dealt, constants)
    total = _overlapped(constants.memory_overlap, in_waves, in_memory)

    # 2. What is streamed leaves L2's older contents where they are.
    a_passes, b_passes = _pass_once(shape, schedule.cluster, case, sizes, constants)
    streams_a = a_passes if schedule.stream_a is None else schedule.stream_a
    streams_b = b_passes if schedule.stream_b is None else schedule.stream_b
    kept_bytes = np.where(streams_a, 0, sizes.a_bytes) + np.where(streams_b, 0, sizes.b_bytes)
    total += constants.eviction_cycles * np.minimum(1, kept_bytes / (2 * _KEPT_IN_L2))
    if schedule.stream_a:
        total = np.where(a_passes, total, total * constants.needless_stream_factor)
    if schedule.stream_b:
        total = np.where(b_passes, total, total * constants.needless_stream_factor)

    # 3. Starting and ending.
    if schedule.cluster > 1:
        total += constants.cluster_launch_cycles
    return np.where(sizes.split_k > 1, np.maximum(0, total - constants.split_saved_cycles), total)


def cycles(shape: TileGemmShape, schedule: Schedule, case: GemmCase, sizes: GemmSizes, constants: Constants) -> Floats:
    is_whole = sizes.split_k == 1
    if not case.is_fused or is_whole.all():
        return _launch_cycles(shape, schedule, case.is_fused, case, sizes, constants)
    # Where K is split, the epilogue runs in the second launch.
    whole = _launch_cycles(shape, schedule, True, case, sizes, constants)
    return np.where(is_whole, whole, _launch_cycles(shape, schedule, False, case, sizes, constants))
