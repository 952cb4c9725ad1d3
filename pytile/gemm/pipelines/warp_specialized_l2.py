"""How Hopper's pipeline uses L2: in which order it takes tiles, and which operands L2 should evict first."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines.traffic import Floats
from pytile.gemm.pipelines.warp_specialized_layouts import layouts_of
from pytile.gemm.pipelines.warp_specialized_tiles import has_promise
from pytile.gemm.shape import TileGemmShape

Flags: TypeAlias = NDArray[np.bool_]

KEPT_IN_L2 = 25e6  # bytes; an H100 has two halves of this size, and each keeps a copy of what its blocks read
_WAVES_IN_STEP = 6  # roughly, for which two blocks that read the same A stay together; set by hand
_BAND_ROWS = 8  # of tiles
_GROUP_BAND_ROWS = 16  # with fewer, a group's last band would often be thin, and read all of its B again


def band_rows(case: GemmCase, sizes: GemmSizes) -> int:
    """Row by row is best while B stays in L2; past that, a wave that is nearly square fetches least."""
    if sizes.b_bytes / max(1, sizes.batch) < KEPT_IN_L2 / 2:
        return 1
    return _GROUP_BAND_ROWS if case.problem.has_groups_of_rows else _BAND_ROWS


def tiles_down(height: int, case: GemmCase, sizes: GemmSizes) -> Floats:
    """Of a batch. Groups differ in size, so on average the last tile of each is half empty."""
    if case.problem.has_groups_of_rows and not has_promise(case.traits):
        return np.maximum(1, sizes.m / height + 0.5)
    return np.ceil(sizes.m / height)


def pass_once(shape: TileGemmShape, cluster: int, case: GemmCase, sizes: GemmSizes) -> tuple[Flags, Flags]:
    """For A and for B: whether all the blocks that read a part of it do so together, so that L2 need not keep it."""
    m, n, _ = shape.block_tile
    is_one_wave = sizes.count_waves(shape, cluster) == 1
    a_readers = lang.ceil_div(sizes.n, n)
    b_readers = np.ceil(tiles_down(m * cluster, case, sizes))
    a_passes = (is_one_wave | (a_readers <= 2)) & (sizes.a_bytes > KEPT_IN_L2)
    b_is_large = sizes.b_bytes > KEPT_IN_L2

    if has_promise(case.traits):
        b_passes = ((is_one_wave | (b_readers <= 2)) & b_is_large) | (b_readers == 1)
    else:
        # What is streamed lasts about a microsecond, so its readers must be neighbours in the order of tiles. Even
        # those drift apart over the waves of many batches or of short tiles, and where they stream both operands.
        goes_down = band_rows(case, sizes) > 1
        a_passes &= (a_readers == 1) | (b_readers == 1) | (not goes_down)
        a_passes &= (a_readers == 1) | (sizes.count_waves(shape, cluster) <= _WAVES_IN_STEP)
        are_neighbours = (b_readers <= _BAND_ROWS) & (goes_down or a_readers == 1)
        stay_together = is_one_wave | ((sizes.batch == 1) & (2 * sizes.m <= sizes.k))
        b_passes = (are_neighbours & stay_together & b_is_large) | (b_readers == 1)
        both_pass = a_passes & b_passes
        a_passes = a_passes & ~(both_pass & (a_readers > 1))
        b_passes = b_passes & ~(both_pass & (b_readers > 1))

    # Not if several taps or batches see the same elements.
    layouts = layouts_of(case)
    a_is_shared, b_is_shared = (
        has_taps or (has_shared_batches and sizes.batch > 1)
        for has_taps, has_shared_batches in zip(layouts.has_taps, layouts.has_shared_batches)
    )
    return a_passes & (not a_is_shared), b_passes & (not b_is_shared)


def worth_streaming(shape: TileGemmShape, cluster: int, case: GemmCase, sizes: GemmSizes) -> tuple[bool, bool]:
    """For A and for B, in one kernel that serves every M of `sizes`.

    Where a large operand passes once, streaming saves up to a sixth of the time, and elsewhere it mostly costs nothing,
    so one such M is enough. But it was seen to cost 5% or more for a small operand, for a B that is smaller than the
    result, and beside an epilogue's matrices, which are streamed too. Then every M has to gain.
    """
    a_passes, b_passes = pass_once(shape, cluster, case, sizes)
    if layouts_of(case).epilogue_reads_matrices:
        return bool(a_passes.all()), bool(b_passes.all())
    b_is_small = sizes.b_bytes < KEPT_IN_L2 / 4
    if not has_promise(case.traits):
        b_is_small |= bool((sizes.m > sizes.k).any())
    return bool(a_passes.any()), bool(b_passes.all() if b_is_small else b_passes.any())
