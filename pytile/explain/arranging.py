"""Arranges the ops' counts by loops and roles, and adds the arithmetic on indices and the spills."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.index import Expr, Var
from pytile.explain.counting import Seen
from pytile.explain.instructions import IndexCounter
from pytile.explain.work import Body, Loop, Role, Roles, Work, is_copy
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import Register, Slot, Tensor
from pytile.ir.walk import mentioned, operands, walk, written

_LOOP_INSTRUCTIONS = 3  # to count, compare and jump


def _loaded_tiles(launch: Launch) -> set[Register]:
    """Those from global memory, and their plain copies."""
    found: set[Register] = set()
    for op in walk(launch.body):
        is_load = isinstance(op, ops.Load | ops.Atomic) and isinstance(op.access.memory, Tensor)
        if is_load or (is_copy(op) and not found.isdisjoint(mentioned(op))):
            found.update(value for value in written(op) if isinstance(value, Register))
    return found


def _tiles_read(op: ops.Op) -> set[Var | Register]:
    if isinstance(op, ops.Compute):
        return {each.register for step in op.steps for each in step.operands if isinstance(each, Slot)}
    return mentioned(op) - written(op)


class Spill(NamedTuple):
    op: ops.Op | None  # at which all of it is taken to be stored and loaded
    nbytes: int  # of a thread
    past_l2: float  # the share that goes on to memory


class Arranger:
    """A branch leaves only the share of the rounds that take it."""

    def __init__(self, launch: Launch, seen: Mapping[ops.Op, Seen], spill: Spill) -> None:
        self._seen = seen
        self._loaded = _loaded_tiles(launch)
        self._spill = spill
        self._indices = IndexCounter()
        self._hoisted: list[float] = []  # for each enclosing loop, the instructions on indices that go before it
        self.block_work = np.zeros(1)  # a rough measure, for each sampled block

    def body(self, body: Sequence[ops.Op], mean: float, rounds: np.ndarray) -> Body:
        """The enclosing loop has `mean` rounds in a block, and `rounds` in each sampled one."""
        return tuple(item for op in body if op in self._seen for item in self._items(op, mean, rounds))

    def _items(self, op: ops.Op, mean: float, rounds: np.ndarray) -> Iterator[Work | Loop | Roles]:
        runs, work, inner_runs = self._seen[op]
        share = float(runs.mean() / mean)
        # In a loop the samples tell the rounds of each block, but too little of its branches.
        own_runs = rounds * share if self._hoisted else runs
        mix = {**work.mix, "index": work.mix.get("index", 0) + self._count_indices(op)}
        if op is self._spill.op and self._spill.nbytes:
            mix["spill"] = 2 * self._spill.nbytes // 4  # each word is stored and loaded
            work = attrs.evolve(work, spilt_past_l2=self._spill.past_l2)
        needs = frozenset(self._loaded.intersection(_tiles_read(op)))
        if any(mix.values()) or needs or isinstance(op, ops.ReadIndex):
            yield attrs.evolve(
                work, share=share, mix={kind: count for kind, count in mix.items() if count}, needs=needs
            )
            self.block_work = self.block_work + own_runs * work.rough_cycles
        if isinstance(op, ops.For) and inner_runs is not None and inner_runs.any():
            each_time = np.where(runs > 0, inner_runs / np.maximum(runs, 1e-9), inner_runs.mean() / runs.mean())
            yield from self._loop(op, attrs.evolve(work, share=share), runs, inner_runs, own_runs * each_time)
        elif isinstance(op, ops.Roles):
            roles = [role for role in op.body if isinstance(role, ops.Role)]
            yield Roles(share, tuple(Role(role.copies, self.body(role.body, runs.mean(), own_runs)) for role in roles))
        elif isinstance(op, ops.Block):
            yield from self.body(op.body, mean, rounds)

    def _loop(
        self, op: ops.For, head: Work, runs: np.ndarray, inner_runs: np.ndarray, rounds: np.ndarray
    ) -> Iterator[Work | Loop]:
        self._hoisted.append(0)
        self._indices.depths[op.variable] = len(self._hoisted)
        for inner in walk(op.body):
            if isinstance(inner, ops.Assign):
                self._indices.depths[inner.variable] = len(self._hoisted)
        body = (
            attrs.evolve(head, share=1, mix={"index": _LOOP_INSTRUCTIONS}),
            *self.body(op.body, inner_runs.mean(), rounds),
        )
        yield attrs.evolve(head, mix={"index": self._hoisted.pop()})
        yield Loop(op.origin, head.share, float(inner_runs.mean() / runs.mean()), body)

    def _count_indices(self, op: ops.Op) -> float:
        """The instructions that stay at the op. The others go before the loops in which they do not change."""
        depth, own = len(self._hoisted), int(isinstance(op, ops.If))
        for index in operands(op):
            for needed_at, count in self._indices.count(index) if isinstance(index, Expr) else ():
                if needed_at >= depth:
                    own += count
                else:
                    self._hoisted[needed_at] += count
        if isinstance(op, ops.Let):
            self._indices.depths[op.variable] = self._indices.depth_of(op.value)
        elif isinstance(op, ops.ReadIndex):
            self._indices.depths[op.variable] = depth
        return own
