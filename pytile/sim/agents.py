"""Groups a block's threads into *agents*: the lanes of one warp that take part in every synchronisation together.

Ordering is tracked between agents, which is exact and far cheaper than between threads. Most kernels have one for
each warp. With a wait under `lane_id() == 0` there are two, and under `lane_id() < n` each lane is its own.
"""

from collections.abc import Iterable

import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import Call, Index, Var, terms_of, variables
from pytile.ir import ops
from pytile.ir.passes.vectorize import lane_dependent
from pytile.ir.program import Launch
from pytile.ir.values import is_warp_variable, lane_variable
from pytile.ir.walk import walk
from pytile.sim.active import Active

# Barriers are not among them, since they need whole warps.
_LANE_BY_LANE = (ops.Fence, ops.Commit, ops.WaitGroups, ops.InitBarriers, ops.RetireBarriers, ops.Arrive, ops.WaitPhase)


def _is_ordered_atomic(op: ops.Op) -> bool:
    return isinstance(op, ops.Atomic) and op.order != "relaxed"


def _synchronises(body: Iterable[ops.Op]) -> bool:
    return any(isinstance(op, _LANE_BY_LANE) or _is_ordered_atomic(op) for op in walk(body))


class _LaneRows:
    """Collects rows of one value for each lane. Lanes that agree in every row always synchronise together."""

    def __init__(self, body: tuple[ops.Op, ...], lanes: int) -> None:
        self._lanes = np.arange(lanes)
        self._lane = lane_variable(lanes)
        self._varying = lane_dependent(body, self._lane)
        self.rows = [np.zeros(lanes, np.int64)]
        self._visit(body, np.ones(lanes, bool))

    def _visit(self, body: Iterable[ops.Op], reached: np.ndarray) -> None:
        """`reached` marks the lanes that may run the body."""
        for op in body:
            inside = reached
            if isinstance(op, ops.Block) and not _synchronises(op.body):
                continue
            if isinstance(op, ops.If):
                self._tell_apart([op.condition], reached)
                if (table := self._table(op.condition)) is not None:
                    inside = reached & table.any(0)
            elif isinstance(op, ops.For):
                self._tell_apart([op.start, op.stop, op.step], reached)
                if isinstance(op, ops.While):
                    self._tell_apart([op.branch.condition], reached)
            elif isinstance(op, ops.Arrive):
                self._tell_apart([op.barrier.index, 0 if op.block is None else op.block], reached)
            elif isinstance(op, ops.WaitPhase):
                self._tell_apart([op.barrier.index, op.parity], reached)
            elif isinstance(op, ops.Atomic) and _is_ordered_atomic(op):
                self._tell_apart([op.access.offset, op.access.mask], reached)
            if isinstance(op, ops.Block):
                self._visit(op.body, inside)

    def _table(self, index: Index) -> np.ndarray | None:
        """Its values as [warp, lane], if it depends on nothing else."""
        warps = variables(index) - {self._lane}
        if self._lane not in variables(index) or not all(map(is_warp_variable, warps)):
            return None
        values = {warp: np.arange(warp.hi + 1)[:, None] for warp in warps}
        return np.asarray(evaluate(index, values | {self._lane: self._lanes[None]}))

    def _tell_apart(self, indices: Iterable[Index], reached: np.ndarray) -> None:
        """Adds rows for the parts of these indices that differ between lanes."""
        left = list(indices)
        seen: set[int] = set()
        while left:
            index = left.pop()
            if self._varying.isdisjoint(variables(index)) or id(index) in seen:
                continue
            seen.add(id(index))
            if (table := self._table(index)) is not None:
                self.rows += list(np.where(reached, table, 0))
            elif isinstance(index, Var):  # known only when the kernel runs
                self.rows.append(np.where(reached, self._lanes, 0))
            elif isinstance(index, Call):
                left += index.args
            else:
                left += [term for term, _ in terms_of(index)[0]]


def _signatures(body: tuple[ops.Op, ...], lanes: int) -> list[tuple[int, ...]]:
    """One for each lane. Lanes with equal ones make an agent."""
    if not _synchronises(body):
        return [()] * lanes
    return [tuple(column) for column in np.transpose(_LaneRows(body, lanes).rows).tolist()]


class Agents:
    """The agents of a launch's blocks. Agents and threads are numbered within the block, warp after warp."""

    def __init__(self, launch: Launch, lanes: int) -> None:
        self.lanes = lanes
        signatures = _signatures(launch.body, lanes)
        distinct = list(dict.fromkeys(signatures))
        in_warp = np.array([distinct.index(signature) for signature in signatures])
        self.first_lanes = np.array([signatures.index(signature) for signature in distinct])  # of a warp's agents
        self.per_warp = len(distinct)
        self.per_block = self.per_warp * launch.warps
        self.of_thread = (self.per_warp * np.arange(launch.warps)[:, None] + in_warp).ravel()
        self._of_active: dict[tuple[Active, int], np.ndarray] = {}

    def of(self, active: Active, first: int) -> np.ndarray:
        """Those that have an active thread, in order, and numbered from `first`."""
        if (active, first) not in self._of_active:
            threads = active.first_warp * self.lanes + np.flatnonzero(active.mask)
            self._of_active[active, first] = first + np.unique(self.of_thread[threads])
        return self._of_active[active, first]
