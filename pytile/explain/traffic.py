"""How much of what the blocks ask L2 for has to come from memory, or go to it."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import attrs

from pytile.core.index import Var
from pytile.explain.rates import LINE_BYTES, SECTOR_BYTES
from pytile.explain.work import Body, Loop, Work, each_work, map_work
from pytile.ir.program import Launch
from pytile.ir.values import Register, Tensor
from pytile.ir.walk import mentioned, walk, written
from pytile.targets import Target

_KEPT_SHARE = 0.6  # of L2: once so much has passed through it, half of what it held is gone


class Extent(NamedTuple):
    """An array's distinct elements, and the bytes of the sectors that hold them."""

    elements: int
    nbytes: int

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> "Extent":
        axes = [(length, abs(stride)) for length, stride in zip(shape, strides) if stride and length != 1]
        elements = math.prod(length for length, _ in axes)
        span = 1 + sum((length - 1) * stride for length, stride in axes)
        gap = min((stride for _, stride in axes), default=1)
        return Extent(elements, max(0, min(span * itemsize, elements * min(gap * itemsize, SECTOR_BYTES))))


def _block_ids_of(launch: Launch) -> dict[Var | Register, set[Var]]:
    """The block's numbers of which each index and tile is made."""
    made_of: dict[Var | Register, set[Var]] = {block_id: {block_id} for block_id in launch.block_ids}
    for op in walk(launch.body):
        sources = {block_id for value in mentioned(op) for block_id in made_of.get(value, ())}
        for value in written(op):
            made_of.setdefault(value, set()).update(sources)
    return made_of


def _distinct(grid: Mapping[Var, int], used: Collection[Var], first: int) -> float:
    """Among so many of the grid's first blocks, those that differ along the `used` axes."""
    distinct, left = 1.0, float(first)
    for block_id, length in grid.items():
        distinct *= min(length, max(left, 1)) if block_id in used else 1
        left /= length
    return distinct


def lost_by_l2(nbytes: float, target: Target) -> float:
    """The share of the data that L2 has lost once so many bytes have passed through it."""
    return min(max(nbytes / (_KEPT_SHARE * target.card.l2_bytes) - 0.5, 0), 1)


def with_fresh_shares(
    body: Body, launch: Launch, grid: Mapping[Var, int], at_once: int, extents: Mapping[Tensor, Extent], target: Target
) -> Body:
    """L2 starts empty. It serves every use of a sector after the first, but for two kinds that may come too late:
    that by a later wave of blocks, and that by a later loop of the same block.
    """
    blocks, made_of = math.prod(grid.values()), _block_ids_of(launch)
    # The bytes that a block asks for, of each array in one direction; and of those, the ones in each loop.
    asked: dict[tuple[Tensor, bool], dict[Loop | None, float]] = defaultdict(lambda: defaultdict(float))
    loops: dict[Work, Loop | None] = {}
    axes: dict[Tensor, set[Var]] = defaultdict(set)
    for work, runs, loop in each_work(body):
        if work.transfer and work.transfer.sector_bytes:
            asked[work.transfer.tensor, work.transfer.action == "reads"][loop] += runs * work.transfer.sector_bytes
            axes[work.transfer.tensor].update(each for value in mentioned(work.op) for each in made_of.get(value, ()))
            loops[work] = loop

    def size(tensor: Tensor) -> int:
        return sum(extents[each].nbytes for each in tensor.among or [tensor])

    def of_a_wave(tensor: Tensor, nbytes: float) -> float:
        """The distinct bytes, if each block asks for so many."""
        of_a_block = min(nbytes, size(tensor) / _distinct(grid, axes[tensor], blocks))
        return of_a_block * _distinct(grid, axes[tensor], at_once)

    missing = lost_by_l2(sum(of_a_wave(tensor, sum(each.values())) for (tensor, _), each in asked.items()), target)

    def settled(work: Work) -> Work:
        if not (transfer := work.transfer) or work not in loops:
            return work
        tensor = transfer.tensor
        by_loop = asked[tensor, transfer.action == "reads"]
        fresh = min(transfer.fresh, size(tensor) / (blocks * sum(by_loop.values())))
        if tensor.role == "workspace":  # another launch has just used it, or is about to
            fresh *= lost_by_l2(size(tensor), target)
        in_loop = by_loop[loops[work]]
        lost = missing * lost_by_l2(size(tensor), target) if transfer.action == "reads" else 0
        fresh += lost * max(0, of_a_wave(tensor, in_loop) / (at_once * in_loop) - fresh)
        if transfer.is_looked_up:  # so L2 has only its share of the array
            fresh = max(fresh, transfer.fresh * (1 - _KEPT_SHARE * target.card.l2_bytes / max(size(tensor), 1)))
        updated_lines = min(transfer.updated_lines, size(tensor) / LINE_BYTES)
        return attrs.evolve(work, transfer=attrs.evolve(transfer, fresh=fresh, updated_lines=updated_lines))

    return map_work(body, settled)
