"""How much of what the blocks ask L2 for has to come from memory, or go to it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from pytile.explain.rates import SECTOR_BYTES
from pytile.explain.work import Body, Work, each_work, map_work
from pytile.ir.values import Tensor
from pytile.targets import Target

_KEPT_SHARE = 0.4  # of L2: a workspace up to this size is still there for the next launch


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


def _with_fresh_shares(body: Body, blocks: int, extents: Mapping[Tensor, Extent], target: Target) -> Body:
    asked: dict[tuple[Tensor, bool], float] = defaultdict(float)
    for work, runs, _ in each_work(body):
        if transfer := work.transfer:
            asked[transfer.tensor, transfer.action == "reads"] += blocks * runs * transfer.sector_bytes

    def settled(work: Work) -> Work:
        if not (transfer := work.transfer) or not transfer.sector_bytes:
            return work
        tensor, is_read = transfer.tensor, transfer.action == "reads"
        nbytes = sum(extents[each].nbytes for each in tensor.among or [tensor])
        if tensor.role == "workspace" and nbytes <= _KEPT_SHARE * target.card.l2_bytes:
            nbytes = 0
        return attrs.evolve(work, transfer=attrs.evolve(transfer, fresh=min(1, nbytes / asked[tensor, is_read])))

    return map_work(body, settled)


def with_fresh_shares(
    launches: Sequence[tuple[Body, int]], extents: Mapping[Tensor, Extent], target: Target
) -> list[Body]:
    """L2 starts empty, and is taken to serve every use of a sector after the first. A launch is a body and its blocks."""
    return [_with_fresh_shares(body, blocks, extents, target) for body, blocks in launches]
