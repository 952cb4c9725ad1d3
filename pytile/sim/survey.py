"""Finds the blocks that matter to an element, by running only the ops that its addresses depend on."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from pytile.core.index import Var
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import Access, LdsBuffer, Register, Tensor
from pytile.ir.walk import map_bodies, mentioned, walk, written
from pytile.sim.execute import EXECUTORS
from pytile.sim.machine import Action, Executors, Machine, executor_of
from pytile.sim.memory import GlobalMemory
from pytile.sim.ports.box import BoxPort
from pytile.sim.ports.global_memory import Locator
from pytile.sim.threads import Threads

_MemoryOp: TypeAlias = ops.Load | ops.Store | ops.AsyncCopy | ops.BulkLoad | ops.BulkStore


@attrs.frozen(eq=False)
class _Look(ops.Op):
    """Stands for an access to global memory, of which only the addresses are worked out."""

    op: _MemoryOp


class _Reach(NamedTuple):
    """One execution of an access touches the elements at `base + offsets`."""

    first_block: int  # of the cluster that made it
    memory: GlobalMemory
    base: int
    offsets: np.ndarray
    limits: tuple[int, int]  # the least of the offsets, and one past the greatest


def _access_of(op: ops.Load | ops.Store | ops.AsyncCopy) -> Access:
    """The one that may be to global memory."""
    return op.source if isinstance(op, ops.AsyncCopy) else op.access


def _tensors(op: _MemoryOp) -> Sequence[Tensor]:
    """Those that the op may reach."""
    if isinstance(op, ops.BulkLoad | ops.BulkStore):
        return [op.map.tensor]
    memory = _access_of(op).memory
    if isinstance(memory, LdsBuffer):
        return []
    return memory.among or [memory]


def _reads_what_launches_write(op: _MemoryOp) -> bool:
    only_writes = isinstance(op, ops.Store | ops.BulkStore) and op.combine == "set"
    return not only_writes and any(tensor.role != "input" for tensor in _tensors(op))


def _used(op: ops.Op) -> set[Var | Register]:
    """A look needs no data, so it uses no register."""
    return {value for value in mentioned(op) if not (isinstance(op, _Look) and isinstance(value, Register))}


def _without_bounds(op: ops.Op) -> ops.Op:
    """Their variables may not be worked out."""
    return attrs.evolve(op, access=attrs.evolve(op.access, bounds=None)) if isinstance(op, ops.Load) else op


def _cannot_run_alone(op: ops.Op) -> bool:
    """Whether it reads more than inputs, or is a loop that may have lost the branch which ends it."""
    if isinstance(op, ops.Load):
        return isinstance(op.access.memory, LdsBuffer) or op.access.memory.role != "input"
    return isinstance(op, ops.Wgmma | ops.Atomic | ops.While)


def _addresses_only(launch: Launch, matters: Callable[[_MemoryOp], bool]) -> Launch | None:
    """The launch with looks for the accesses that matter; None if their addresses depend on what is stored."""
    needed: set[Var | Register] = set()

    def prune(body: list[ops.Op]) -> Iterable[ops.Op]:
        for op in body:
            if isinstance(op, _MemoryOp) and matters(op):
                yield _Look(op)
            has_body_left = isinstance(op, ops.Block) and bool(op.body)
            # A role stays even when empty, since the next one's warps follow its own.
            if written(op) & needed or has_body_left or isinstance(op, ops.Role | ops.Choose):
                yield _without_bounds(op)

    while True:
        body = map_bodies(launch.body, prune)
        used = {value for op in walk(body) for value in _used(op)}
        if used <= needed:
            break
        needed |= used
    if any(map(_cannot_run_alone, walk(body))):
        return None
    return attrs.evolve(launch, body=body, lds_bytes=0)


def _look(note: Callable[[_Reach], None], look: _Look, machine: Machine) -> Action:
    if isinstance(look.op, ops.BulkLoad | ops.BulkStore):
        return functools.partial(_look_at_boxes, note, BoxPort(look.op, machine))
    return functools.partial(_look_at_vectors, note, Locator(_access_of(look.op), machine))


def _look_at_boxes(note: Callable[[_Reach], None], port: BoxPort, threads: Threads) -> None:
    for copy in port.copies(threads):
        _, touch = port.clip(threads, copy)
        if touch.offsets.size:
            limits = (int(touch.offsets[0]), int(touch.offsets[-1]) + 1)
            note(_Reach(threads.cluster.first_block, port.memory, touch.base, touch.offsets, limits))


def _look_at_vectors(note: Callable[[_Reach], None], locate: Locator, threads: Threads) -> None:
    memory, base, pattern = locate(threads)
    limits = (pattern.lowest, pattern.lowest + pattern.span)
    note(_Reach(threads.cluster.first_block, memory, base, pattern.element_offsets, limits))


class Surveyor:
    """Keeps the elements that are wanted. Clusters are known by their first blocks."""

    def __init__(
        self, memories: Mapping[Tensor, GlobalMemory], new_machine: Callable[[Launch, Executors], Machine]
    ) -> None:
        self._memories = memories
        self._new_machine = new_machine
        self._wanted: dict[Tensor, np.ndarray] = {}  # sorted offsets

    def want(self, memory: GlobalMemory, offsets: np.ndarray) -> None:
        self._wanted[memory.tensor] = np.union1d(self._wanted.get(memory.tensor, offsets), offsets)

    def writers(self, launch: Launch, clusters: Sequence[int]) -> Sequence[int]:
        """Those of the clusters that write something that is wanted; all of them, if there is no telling."""
        reduced = _addresses_only(launch, self._may_write_wanted)
        if reduced is None:
            return clusters
        found: set[int] = set()

        def note(reach: _Reach) -> None:
            if self._includes_wanted(reach):
                found.add(reach.first_block)

        self._run(reduced, clusters, note)
        return sorted(found)

    def want_inputs(self, launch: Launch, clusters: Sequence[int]) -> None:
        """Wants what these clusters read of the arrays that launches write; all of those, if there is no telling."""
        reads: dict[GlobalMemory, list[np.ndarray]] = {}

        def note(reach: _Reach) -> None:
            reads.setdefault(reach.memory, []).append(reach.base + reach.offsets)

        reduced = _addresses_only(launch, _reads_what_launches_write)
        if reduced is not None:
            self._run(reduced, clusters, note)
        else:
            readers = [op for op in walk(launch.body) if isinstance(op, _MemoryOp) and _reads_what_launches_write(op)]
            memories = {self._memories[tensor] for op in readers for tensor in _tensors(op)}
            reads = {memory: [np.arange(memory.span) - memory.zero] for memory in memories}
        for memory, parts in reads.items():
            self.want(memory, np.concatenate(parts))

    def _may_write_wanted(self, op: _MemoryOp) -> bool:
        return isinstance(op, ops.Store | ops.BulkStore) and any(tensor in self._wanted for tensor in _tensors(op))

    def _includes_wanted(self, reach: _Reach) -> bool:
        wanted = self._wanted.get(reach.memory.tensor)
        if wanted is None:
            return False
        start, stop = (wanted.searchsorted(reach.base + limit) for limit in reach.limits)
        return bool(start < stop and np.isin(wanted[start:stop] - reach.base, reach.offsets).any())

    def _run(self, reduced: Launch, clusters: Sequence[int], note: Callable[[_Reach], None]) -> None:
        if not any(isinstance(op, _Look) for op in walk(reduced.body)):
            return
        executors = dict([*EXECUTORS.items(), executor_of(_Look, functools.partial(_look, note))])
        machine = self._new_machine(reduced, executors)
        for first_block in clusters:
            machine.run_cluster(first_block)
