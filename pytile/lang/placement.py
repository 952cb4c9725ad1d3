"""Where a tile's elements lie among the threads that are being traced."""

import functools
from collections.abc import Sequence

import numpy as np

from pytile.core.checks import is_int
from pytile.core.evaluation import evaluate
from pytile.core.index import Index
from pytile.core.origin import refuse
from pytile.ir.values import counted, slot_variable
from pytile.lang.control import lane_id, warp_id
from pytile.lang.trace import kernel
from pytile.layout.distribution import Coordinate, TileDistribution, make_spread_distribution, slot_of

MAX_SLOTS = 1024


def require_current_threads(distribution: TileDistribution) -> None:
    """Refuses a distribution that the current warps cannot hold."""
    warps, lanes = kernel().warps, kernel().target.warp_size
    if (distribution.warps, distribution.lanes) != (warps, lanes):
        refuse(
            f"the distribution is for {distribution.warps} warps of {distribution.lanes} lanes, but "
            f"{warps} warps of {lanes} run here; build it from lang.num_warps() and lang.target().warp_size."
        )
    if distribution.slots > MAX_SLOTS:
        refuse(
            f"a tile of shape {distribution.lengths} gives each thread {distribution.slots} elements, and "
            f"{MAX_SLOTS} is the most; use a smaller tile in a lang.range loop, or more warps. Threads share only the "
            "powers of two in a tile's lengths, so round those up."
        )


def default_distribution(lengths: Sequence[int]) -> TileDistribution:
    """Spreads a tile over the current warps, in vectors along its last axis, whatever its dtype."""
    if not isinstance(lengths, Sequence) or not lengths or not all(is_int(n) and n > 0 for n in lengths):
        refuse(f"a tile of shape {lengths} has no default distribution; give a tuple of positive constants.")
    return make_spread_distribution(lengths, kernel().warps, kernel().target.warp_size, 8)


def own_slot(distribution: TileDistribution) -> Index:
    """The slot that an op is working on."""
    return counted(slot_variable(distribution.slots))


def own_coordinates(distribution: TileDistribution) -> tuple[Index, ...]:
    """The element that this thread has in the slot that an op is working on."""
    return distribution.coordinates(warp_id(), lane_id(), own_slot(distribution))


@functools.lru_cache(maxsize=1024)
def slot_map(
    source: TileDistribution, result: TileDistribution, start: tuple[int, ...], steps: tuple[int, ...] = ()
) -> Index | None:
    """Where each thread finds, among its slots of `source`, the element for its slot of `result`; None if it cannot.

    `result` covers the box of `source` that begins at `start` and goes by `steps`, or `source` is broadcast to it.
    """
    slot = own_slot(result)
    if source == result and not any(start) and not steps:
        return slot
    if (source.warps, source.lanes) != (result.warps, result.lanes):
        return None
    new_axes = len(result.lengths) - len(source.lengths)

    def in_source(coordinates: Sequence[Coordinate]) -> list[Coordinate]:
        axes = zip(source.lengths, coordinates[new_axes:], start, steps or (1,) * len(start))
        return [0 if length == 1 else at * step + first for length, at, first, step in axes]

    # Work it out for the first thread, and then try it for every thread.
    index = slot_of(source, in_source(result.coordinates(0, 0, slot)))
    warps, lanes, slots = np.indices((result.warps, result.lanes, result.slots), sparse=True)
    found = source.coordinates(warps, lanes, evaluate(index, {slot_variable(result.slots): slots}))
    wanted = in_source(result.coordinates(warps, lanes, slots))
    return index if all(np.all(have == want) for have, want in zip(found, wanted)) else None
