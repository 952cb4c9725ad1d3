"""Foresees whether the lanes of a warp meet in a bank of LDS, as they fill a tile and as they read its patches."""

import math

import numpy as np

from pytile.ops.conv.weights.tiling import Layout


def _meet(layout: Layout, elements: np.ndarray, is_busy: np.ndarray, count: int, writing: bool) -> bool:
    """Each thread moves `count` neighbours. The arrays' last axis is the threads'."""
    target, itemsize = layout.problem.target, layout.problem.dtype.itemsize
    nbytes = math.gcd(16, count * itemsize)
    addresses = np.where(is_busy, elements * itemsize, -1).reshape(-1, target.warp_size)
    all_at_one_address = np.minimum(addresses, 0)
    cycles, least = (target.lds_cycles(table, nbytes, writing=writing) for table in (addresses, all_at_one_address))
    return cycles > least


def _meet_in_filling(layout: Layout, operand: int) -> bool:
    side, lengths, copying = layout.sides[operand], layout.lengths[operand], layout.copying[operand]
    run = np.arange(copying.rounds * layout.threads)
    is_busy = run < math.prod(copying.counts) * side.pieces
    if side.is_channels_last:
        *start, piece = np.unravel_index(run * is_busy, (*copying.counts, side.pieces))
    else:
        piece, *start = np.unravel_index(run * is_busy, (side.pieces, *copying.counts))
    elements = np.ravel_multi_index(start, lengths) * layout.pitch(side) + piece * side.piece
    return _meet(layout, elements, is_busy, side.piece, writing=True)


def _meet_in_patches(layout: Layout) -> bool:
    tiling = layout.tiling
    lengths = (1, 1, *tiling.patch)
    counts = [whole // length for whole, length in zip(tiling.tile, lengths)]
    team, task = np.divmod(np.arange(layout.threads), layout.tasks)
    bundle, filter, channel = np.unravel_index(task, layout.task_counts)
    patch = team + np.arange(0, math.prod(counts), tiling.teams)[:, None]  # by round and thread
    is_busy = (team < tiling.teams) & (patch < math.prod(counts))
    first = [at * length for at, length in zip(np.unravel_index(patch * is_busy, counts), lengths)]

    in_halo = [at * halo.stride for at, halo in zip(first, layout.halos)]
    x = np.ravel_multi_index(in_halo, layout.lengths[0]) * layout.pitch(layout.sides[0])
    dy = np.ravel_multi_index(first, tiling.tile) * layout.pitch(layout.sides[1])
    x += bundle * tiling.channels + channel
    dy += bundle * tiling.filters + filter * tiling.task_filters
    return _meet(layout, x, is_busy, 1, writing=False) or _meet(layout, dy, is_busy, tiling.task_filters, writing=False)


def has_bank_conflicts(layout: Layout) -> bool:
    """The reads for matrix instructions are not looked at."""
    if not layout.tiling.on_matrix_units and _meet_in_patches(layout):
        return True
    return _meet_in_filling(layout, 0) or _meet_in_filling(layout, 1)
