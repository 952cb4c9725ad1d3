"""Settles what each barrier has to order, and drops those that order nothing new."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from pytile.ir import ops
from pytile.ir.passes.hazards import Cuts, still_to_come
from pytile.ir.values import LdsBuffer, Tensor
from pytile.ir.walk import map_bodies, map_ops, walk
from pytile.targets import Target


class _Use(NamedTuple):
    """An access to global memory that may change during the launch."""

    tensor: Tensor | None  # the first stands for all that a `Choose` picks from; None is an ordered atomic in LDS
    how: str  # "read", "fetch", or a store's `combine`
    stores_apart: bool = False
    acquires: bool = False
    releases: bool = False


def _uses(op: ops.Op) -> list[_Use]:
    if not isinstance(op, ops.Load | ops.Store | ops.AsyncCopy):
        return []
    access = op.source if isinstance(op, ops.AsyncCopy) else op.access
    memory = access.memory
    tensor = None if isinstance(memory, LdsBuffer) else (memory.among or [memory])[0]
    if isinstance(op, ops.Atomic) and op.old and (tensor or op.order != "relaxed"):
        return [_Use(tensor, "fetch", acquires=op.acquires, releases=op.releases)]
    if isinstance(memory, LdsBuffer) or (memory.role == "input" and not access.may_be_output):
        return []
    return [_Use(tensor, op.combine if isinstance(op, ops.Store) else "read", access.stores_apart)]


def _may_race(earlier: _Use, later: _Use) -> bool:
    if earlier.acquires or later.releases:  # which speak for the accesses of other threads, and in other arrays
        return True
    if earlier.tensor is None or later.tensor is None:
        return False
    if earlier.tensor.role == "input":  # a call may pass it as an output only if each element is read first
        return later.how != "read" and earlier.tensor.dtype.itemsize == later.tensor.dtype.itemsize
    if earlier.tensor is not later.tensor:
        return False
    if earlier.how == later.how == "set":
        return not (earlier.stores_apart and later.stores_apart)
    return earlier.how != later.how or later.how == "fetch"  # whose result shows which came first


def order_global_memory(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    """Sets `orders_global`. On AMD that may drain a wave's loads, prefetches too, so few barriers get it.

    They are the first on each path after an access that a later one could race with. A block's next tile thus pays at
    its first barrier, and not in its main loop.
    """
    barriers = [op for op in walk(body) if isinstance(op, ops.Barrier)]
    costs_nothing = target.has("barrier_orders_global")
    ordering: set[ops.Op] = {op for op in barriers if costs_nothing or op.scope == "warp"}
    if len(ordering) < len(barriers):
        ordering |= _needed_for_global_memory(body)

    def marked(op: ops.Op) -> ops.Op:
        return attrs.evolve(op, orders_global=True) if isinstance(op, ops.Barrier) and op in ordering else op

    return map_ops(body, marked)


def _needed_for_global_memory(body: tuple[ops.Op, ...]) -> set[ops.Op]:
    to_come = still_to_come(body, _uses)
    copied = [use for op in walk(body) if isinstance(op, ops.AsyncCopy) for use in _uses(op)]

    def finished_by(op: ops.Op) -> list[_Use]:
        """An asynchronous copy goes on reading until a wait."""
        if isinstance(op, ops.WaitGroups):
            return copied
        return [] if isinstance(op, ops.AsyncCopy) else _uses(op)

    def separates(op: ops.Op, unordered: frozenset[_Use]) -> bool:
        is_block_barrier = isinstance(op, ops.Barrier) and op.scope != "warp" and not op.is_staggered
        return is_block_barrier and any(_may_race(earlier, later) for earlier in unordered for later in to_come[op])

    return Cuts(body, finished_by, separates).chosen


def _needs_ordering(op: ops.Op) -> bool:
    if isinstance(op, ops.Load | ops.Store):
        return isinstance(op.access.memory, LdsBuffer) or bool(_uses(op))
    if isinstance(op, ops.Fence):
        return op.ring is None  # a ring's own fence serves only the arrival that follows it
    return isinstance(op, ops.WaitGroups | ops.WaitPhase | ops.InitBarriers | ops.AsyncCopy)


def drop_repeated_warp_barriers(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    """Parts that are written apart each order their own accesses; side by side, one warp barrier may serve both."""

    def drop(block: list[ops.Op]) -> Iterator[ops.Op]:
        joined = False
        for op in block:
            if not (joined and isinstance(op, ops.Barrier) and op.scope == "warp"):
                yield op
            joined = isinstance(op, ops.Barrier) or (joined and not any(map(_needs_ordering, walk([op]))))

    return map_bodies(body, drop)
