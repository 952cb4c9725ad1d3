"""The cycles of Hopper's pipeline: a small model of waves, tiles and traffic, which only has to order candidates.

Where a pad is given as False, the model is exactly the first release's: see `has_promise`.
"""

import functools
import math
from typing import NamedTuple

import attrs
import numpy as np

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines.traffic import Floats
from pytile.gemm.pipelines.warp_specialized_constants import Constants
from pytile.gemm.pipelines.warp_specialized_l2 import KEPT_IN_L2, pass_once, tiles_down
from pytile.gemm.pipelines.warp_specialized_layouts import layouts_of
from pytile.gemm.pipelines.warp_specialized_taps import taps_walked_first
from pytile.gemm.pipelines.warp_specialized_tiles import (
    PANEL_COLUMNS,
    WGMMA_ROWS,
    has_promise,
    padded_sizes,
    padding_of,
    panel_and_depth,
    turned_rows,
    why_each_gathered,
)
from pytile.gemm.shape import TileGemmShape

_FAR_PAST_L2 = 80e6  # bytes
_LARGE_STAGE_BYTES = 56 * 1024
_ROW_BYTES = 128  # of K: the constants of a step are for a tile this deep


class Schedule(NamedTuple):
    """What the cost depends on, of the pipeline's fields. Streaming that is open is taken to suit each M."""

    cluster: int
    pingpong: bool
    promotes: bool
    stream_a: bool | None
    stream_b: bool | None


def _overlapped(power: float, *parts: Floats | float) -> Floats:
    """Work that overlaps costs a little more than its longest part."""
    return np.power(sum(part**power for part in parts), 1 / power)


def _copy_cycles(shape: TileGemmShape, schedule: Schedule, case: GemmCase, constants: Constants) -> Floats:
    """Of a step. TMA moves a box row by row, however short they are, and the producer's threads work beside it."""
    m, n, k = shape.block_tile
    layouts, itemsize = layouts_of(case), case.dtype.itemsize
    is_as_released = has_promise(case.traits)
    gathers = why_each_gathered(shape, case)
    padding = padding_of(case, panel_and_depth(shape))
    filled_share = padding.filled_share * (1 if padding.splits_sectors else constants.whole_sectors_share)
    by_tma: Floats | float = 0.0
    by_threads: Floats | float = constants.gathered_step_cycles if any(gathers) else 0.0
    for side, (rows, sharers) in enumerate(((m, 1), (n, schedule.cluster))):
        nbytes = rows * k * itemsize / sharers
        is_across = layouts.runs_across_k[side]
        panel_bytes = math.gcd(PANEL_COLUMNS, rows) * max(2, itemsize)
        row_bytes = min(_ROW_BYTES, panel_bytes if is_across else k * itemsize)
        if is_as_released:
            by_tma += constants.tma_row_cycles * nbytes / (row_bytes if is_across and side else _ROW_BYTES)
        elif gathers[side]:
            by_threads = by_threads + constants.gathered_row_cycles * nbytes / _ROW_BYTES
        else:
            each = constants.tma_row_cycles
            if layouts.has_taps[side]:
                each = np.maximum(constants.im2col_row_cycles, row_bytes / constants.im2col_bytes_a_cycle)
            by_tma += nbytes / row_bytes * (each + filled_share * row_bytes / constants.filled_bytes_a_cycle)
    return np.maximum(by_tma, 0 if is_as_released else by_threads)


def _step_cycles(
    shape: TileGemmShape, schedule: Schedule, waves: Floats, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    """Of a tile that lies wholly within the result."""
    m, n, k = shape.block_tile
    cluster = schedule.cluster
    multiplying = m * n / constants.results_a_cycle

    # wgmma reads B once for every 64 rows, and TMA's writes take LDS cycles too.
    in_lds = constants.lds_read_cycles * (m + n * m / WGMMA_ROWS) + constants.lds_write_cycles * (m + n)
    in_lds += constants.turned_row_cycles * turned_rows(shape, case)

    a_straddles, b_straddles, _ = sizes.straddles_lines
    a_rows = np.minimum(m, sizes.m)
    b_rows = n / cluster
    a_lines = a_rows * constants.straddling_factor if a_straddles else a_rows
    b_lines = b_rows * constants.straddling_factor if b_straddles else b_rows
    blocks_at_once = sizes.count_tiles(shape, cluster) * sizes.split_k * cluster / waves
    from_l2 = (a_lines + b_lines) * blocks_at_once / constants.l2_rows_a_cycle

    depth = k * case.dtype.itemsize / _ROW_BYTES
    copying = _copy_cycles(shape, schedule, case, constants) / depth
    working = _overlapped(constants.step_overlap, multiplying, in_lds, from_l2)
    busiest = np.maximum(copying, working) + constants.unhidden_copy_share * np.minimum(copying, working)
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
        slow_step = np.where(other_bytes < KEPT_IN_L2 / 2, slow_step * constants.outside_cached_share, slow_step)
        delay = np.maximum(delay, np.ceil(waves / tiles_along) * (slow_step - step))
    if layouts_of(case).has_taps[0]:
        pixels_outside = np.minimum(m, -sizes.m % (m * cluster))
        delay = np.maximum(delay, constants.outside_pixel_cycles * pixels_outside - step)
    return delay


def _epilogue_cycles(
    shape: TileGemmShape, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> float:
    m, n, _ = shape.block_tile
    if is_fused:
        each = constants.gate_cycles if layouts_of(case).is_gate_on_sums else constants.fused_cycles
    elif layouts_of(case).stores_in_bulk:
        each = constants.bulk_store_cycles
    else:
        each = constants.plain_store_cycles
    if layouts_of(case).stores_in_bulk and n % PANEL_COLUMNS and sizes.straddles_lines[2]:
        each = each * constants.split_lines_factor
    if is_fused and layouts_of(case).is_gate_on_sums and n // case.problem.column_parts % 32:
        each = each * constants.narrow_gate_factor
    each = each + constants.narrow_panel_cycles * (PANEL_COLUMNS / math.gcd(n, PANEL_COLUMNS) - 1)
    return m * n * each / min(8, shape.num_warps) + constants.tile_cycles


@functools.lru_cache(maxsize=64)
def _keeps_taps(case: GemmCase, boxes: tuple[int, int]) -> bool:
    """Whether the order of the steps keeps a wave's pixels in L2. The first release's did not."""
    return not has_promise(case.traits) and taps_walked_first(padding_of(case, boxes).problem, boxes[1]) > 1


def _waves_cycles(
    shape: TileGemmShape, schedule: Schedule, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    """The busiest compute unit's, if memory kept up."""
    cluster = schedule.cluster
    tile_rows, tile_columns, _ = shape.block_tile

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
        if is_fused and cluster > 1 and not layouts_of(case).is_gate_on_sums:
            in_turns *= constants.fused_multicast_factor
        total = np.where(waves > 1, in_turns, total)

    # 3. The last wave may have idle units, and tiles at the edges may be slower.
    full_waves = sizes.count_tiles(shape, cluster) * sizes.split_k * cluster / sizes.compute_units
    total *= 1 - constants.idle_units_share * (1 - full_waves / waves)
    total += steps * _edge_delay(shape, cluster, waves, step, case, sizes, constants)

    # 4. What slows some cases down.
    if schedule.promotes and shape.num_warps == 4:
        total *= constants.lone_promotion_factor
    if tile_columns % 32 and tile_rows * tile_columns > 128 * 192:
        total *= constants.odd_width_factor
    if (tile_rows + tile_columns) * shape.block_tile[2] * case.dtype.itemsize >= _LARGE_STAGE_BYTES:
        total *= constants.three_stages_factor
    if (
        layouts_of(case).runs_across_k[1]
        and tile_columns * case.dtype.itemsize % _ROW_BYTES
        and any(sizes.straddles_lines[:2])
    ):
        total *= constants.narrow_boxes_factor
    if tile_rows == WGMMA_ROWS and tile_columns > 2 * PANEL_COLUMNS:
        total = np.where(waves == 1, total * constants.flat_tile_factor, total)
    if cluster > 1 and layouts_of(case).has_taps[0] and not has_promise(case.traits):
        total *= constants.im2col_cluster_factor
    if cluster == 1 and sizes.n > 1024:
        is_past_l2 = (sizes.a_bytes + sizes.b_bytes > _FAR_PAST_L2) & (sizes.m > 1024)
        total = np.where(is_past_l2, total * constants.past_l2_factor, total)
    is_grouped_along_k = case.problem.is_grouped and not case.problem.has_groups_of_rows
    if is_grouped_along_k and not (cluster > 1 and schedule.pingpong):
        group_bytes = (sizes.a_bytes + sizes.b_bytes) / max(1, sizes.batch)
        total = np.where(group_bytes > KEPT_IN_L2, total * constants.large_group_factor, total)
    if layouts_of(case).has_taps[0] and not _keeps_taps(case, panel_and_depth(shape)):
        total = np.where(sizes.a_bytes / waves > KEPT_IN_L2, total * constants.lost_taps_factor, total)
    return total


def _groups_cycles(
    shape: TileGemmShape, schedule: Schedule, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    """The tiles of all the groups are dealt out like those of one tall matrix."""
    height = shape.block_tile[0] * schedule.cluster
    tall = attrs.evolve(sizes, batch=1, m=np.ceil(sizes.batch * tiles_down(height, case, sizes)) * height)
    return _waves_cycles(shape, schedule, is_fused, case, tall, constants) + constants.search_cycles * sizes.batch


def share_of_largest(case: GemmCase) -> float:
    """Of a call's products. The choice is made for the largest problem, and counts that share of the call's cycles."""
    products = [batch * max(1, k) for batch, k in layouts_of(case).phases]
    return max(products) / sum(products) if products else 1


def _phases_cycles(
    shape: TileGemmShape, schedule: Schedule, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    """Of an average launch, where the phases of a stride have several. Their M are about equal."""
    phases = layouts_of(case).phases
    batches = sum(batch for batch, _ in phases)
    longest = max(1, *(k for _, k in phases))
    mean_k = round(sizes.k * sum(batch * k for batch, k in phases) / (batches * longest))

    def cycles_of(batch: int, k: int) -> Floats:
        return _waves_cycles(shape, schedule, is_fused, case, attrs.evolve(sizes, batch=batch, k=k), constants)

    # Each launch takes the compute units that the one before leaves, unless a split's second launch stands between.
    side_by_side = np.maximum(cycles_of(batches, mean_k), cycles_of(sizes.batch, sizes.k))
    side_by_side = (side_by_side + (len(phases) - 1) * constants.later_launch_cycles) / len(phases)
    if (sizes.split_k == 1).all():
        return side_by_side
    in_turn = cycles_of(lang.ceil_div(batches, len(phases)), mean_k) + constants.split_phase_cycles
    return np.where(sizes.split_k > 1, in_turn, side_by_side)


def _launch_cycles(
    shape: TileGemmShape, schedule: Schedule, is_fused: bool, case: GemmCase, sizes: GemmSizes, constants: Constants
) -> Floats:
    # 1. Memory's time overlaps with the waves'. A fused epilogue is taken to read two arrays like the result.
    phases = layouts_of(case).phases
    launches = len(phases) or 1
    batch = sum(batch for batch, _ in phases) / launches if phases else sizes.batch
    arrays = 3 if is_fused and not layouts_of(case).is_gate_on_sums else 1
    bytes_of_a_row = batch * sizes.n / case.problem.column_parts * case.problem.out.dtype.itemsize * arrays
    readings = sum(k > 0 for _, k in phases) if phases else 1  # a phase with no taps reads nothing
    a_bytes = sizes.a_bytes * np.where(sizes.a_bytes < KEPT_IN_L2, 1, readings) / launches
    in_memory = (a_bytes + sizes.b_bytes + sizes.m * bytes_of_a_row) / constants.memory_bytes_a_cycle
    is_of_groups = case.problem.has_groups_of_rows and not has_promise(case.traits)
    in_waves = _phases_cycles if phases else _groups_cycles if is_of_groups else _waves_cycles
    total = _overlapped(
        constants.memory_overlap, in_waves(shape, schedule, is_fused, case, sizes, constants), in_memory
    )

    # 2. What is streamed leaves L2's older contents where they are.
    if not has_promise(case.traits):
        a_passes, b_passes = pass_once(shape, schedule.cluster, case, sizes)
        streams_a = a_passes if schedule.stream_a is None else schedule.stream_a
        streams_b = b_passes if schedule.stream_b is None else schedule.stream_b
        kept_bytes = np.where(streams_a, 0, sizes.a_bytes) + np.where(streams_b, 0, sizes.b_bytes)
        total += constants.eviction_cycles * np.minimum(1, kept_bytes / (2 * KEPT_IN_L2)) / launches
        if schedule.stream_a:
            total = np.where(a_passes, total, total * constants.needless_stream_factor)
        if schedule.stream_b:
            total = np.where(b_passes, total, total * constants.needless_stream_factor)

    # 3. Starting and ending.
    if schedule.cluster > 1:
        total += constants.cluster_launch_cycles
    total = np.where(sizes.split_k > 1, np.maximum(0, total - constants.split_saved_cycles), total)
    return total * (launches * share_of_largest(case))


def cycles(shape: TileGemmShape, schedule: Schedule, case: GemmCase, sizes: GemmSizes, constants: Constants) -> Floats:
    sizes = padded_sizes(shape, case, sizes)
    is_whole = sizes.split_k == 1
    if not case.is_fused or is_whole.all():
        return _launch_cycles(shape, schedule, case.is_fused, case, sizes, constants)
    # Where K is split, the epilogue runs in the second launch.
    whole = _launch_cycles(shape, schedule, True, case, sizes, constants)
    return np.where(is_whole, whole, _launch_cycles(shape, schedule, False, case, sizes, constants))
