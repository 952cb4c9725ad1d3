"""Finds the blocks that matter to an element, by running only the ops that its addresses depend on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from pytile.core.checks import is_int, plain
from pytile.core.errors import SpecError
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import LdsBuffer, Register, Tensor
from pytile.ir.walk import map_bodies, mentioned, walk, written
from pytile.sim.execute.bulk import BoxPort
from pytile.sim.execute.memory import GlobalPort
from pytile.sim.machine import EXECUTORS, Action, Machine
from pytile.sim.memory import GlobalMemory
from pytile.sim.threads import Threads


def element(at: Any, results: Sequence[GlobalMemory]) -> tuple[GlobalMemory, int]:
    """The array and the offset that `at` names. Where the result is a list, its first entry picks from that."""
    result, index = results[0], plain((at,) if is_int(at) else at)
    if result.name.endswith("]") and isinstance(index, tuple) and index and index[0] in range(len(results)):
        result, index = results[index[0]], index[1:]
    shape = result.array.shape
    if not isinstance(index, tuple) or len(index) != len(shape) or not all(map(is_int, index)):
        raise SpecError(f"at={at!r}, but {result.name} has the shape {shape}; give one int for each axis.")
    if not all(-n <= i < n for i, n in zip(index, shape)):
        raise SpecError(f"at={at!r} lies outside {result.name}, whose shape is {shape}; count from 0.")
    return result, result.offset_of(tuple(i % n for i, n in zip(index, shape)))


def clusters(blocks: Any, grid: tuple[int, ...], cluster: int) -> list[int]:
    """The first block of each cluster that holds one of `blocks`."""
    total, firsts = int(np.prod(grid)), set()
    listed = range(total)[blocks] if isinstance(blocks, slice) else blocks if isinstance(blocks, Iterable) else [blocks]
    for block in map(plain, listed):
        if isinstance(block, tuple) and len(block) <= 3 and all(is_int(i) and 0 <= i < n for i, n in zip(block, grid)):
            block = int(np.ravel_multi_index((*block, 0, 0, 0)[:3], grid, order="F"))
        if not is_int(block) or not 0 <= block < total:
            raise SpecError(
                f"blocks has {block!r}, and the grid is {grid}; list numbers below {total}, or (x, y, z) positions."
            )
        firsts.add(block - block % cluster)
    return sorted(firsts)


@attrs.frozen(eq=False)
class _Look(ops.Op):
    """Stands for an access to global memory, of which only the addresses are worked out."""

    op: Any


def _place(op: Any) -> Any:
    return op.source if isinstance(op, ops.AsyncCopy) else op.access


def _tensors(op: ops.Op) -> Sequence[Tensor]:
    """Those that the op may reach."""
    if isinstance(op, ops.BulkLoad | ops.BulkStore):
        return [op.map.tensor]
    memory = _place(op).memory if isinstance(op, ops.Load | ops.Store | ops.AsyncCopy) else None
    return memory.among or [memory] if isinstance(memory, Tensor) else []


def _used(op: ops.Op) -> set[Any]:
    """A look needs no data, so it uses no register."""
    return {value for value in mentioned(op) if not (isinstance(op, _Look) and isinstance(value, Register))}


def _unchecked(op: ops.Op) -> ops.Op:
    """Without its bounds, whose variables may not be worked out."""
    return attrs.evolve(op, access=attrs.evolve(op.access, bounds=None)) if isinstance(op, ops.Load) else op


def _addresses_only(launch: Launch, matters: Callable[[ops.Op], bool]) -> Launch | None:
    """The launch with looks in place of the accesses that matter; None if their addresses come through LDS."""
    needed: set[Any] = set()

    def prune(body: list[ops.Op]) -> Iterable[ops.Op]:
        for op in body:
            if matters(op):
                yield _Look(op)
            # A role stays even when empty, since the next one's warps follow its own.
            if written(op) & needed or (isinstance(op, ops.Block) and op.body) or isinstance(op, ops.Role | ops.Choose):
                yield _unchecked(op)

    while True:
        body = map_bodies(launch.body, prune)
        found = set().union(*map(_used, walk(body)))
        if found <= needed:
            break
        needed |= found
    for op in walk(body):
        if isinstance(op, ops.Wgmma) or (isinstance(op, ops.Load) and isinstance(op.access.memory, LdsBuffer)):
            return None
        if isinstance(op, ops.Load) and op.access.memory.role != "input":  # type: ignore[union-attr]
            return None
    return attrs.evolve(launch, body=body)


class Surveyor:
    def __init__(self, machine: Callable[[Launch, Mapping[type, Any]], Machine]) -> None:
        self._machine = machine
        self._wanted: dict[Tensor, np.ndarray] = {}  # sorted offsets

    def want(self, memory: GlobalMemory, offsets: np.ndarray) -> None:
        self._wanted[memory.tensor] = np.union1d(self._wanted.get(memory.tensor, offsets), offsets)

    def writers(self, launch: Launch, firsts: Sequence[int]) -> Sequence[int]:
        """The clusters that write something that is wanted."""
        found = set()

        def note(threads: Threads, memory: GlobalMemory, base: int, offsets: np.ndarray, low: int, high: int) -> None:
            wanted = self._wanted.get(memory.tensor, offsets[:0])
            near = wanted[wanted.searchsorted(base + low) : wanted.searchsorted(base + high)]
            if len(near) and np.isin(near - base, offsets).any():
                found.add(threads.block.cluster.blocks[0].number)

        def matters(op: ops.Op) -> bool:
            return isinstance(op, ops.Store | ops.BulkStore) and not self._wanted.keys().isdisjoint(_tensors(op))

        return sorted(found) if self._survey(launch, firsts, matters, note) else firsts

    def want_inputs(self, launch: Launch, firsts: Sequence[int]) -> None:
        """Wants what these clusters read of the arrays that launches write."""
        reads: dict[GlobalMemory, list[np.ndarray]] = {}

        def note(threads: Threads, memory: GlobalMemory, base: int, offsets: np.ndarray, low: int, high: int) -> None:
            reads.setdefault(memory, []).append(base + offsets)

        def matters(op: ops.Op) -> bool:
            is_plain_store = isinstance(op, ops.Store | ops.BulkStore) and getattr(op, "combine", "set") == "set"
            return any(tensor.role != "input" for tensor in _tensors(op)) and not is_plain_store

        if not self._survey(launch, firsts, matters, note):
            memories = self._machine(launch, EXECUTORS).memories
            read = {memories[tensor] for op in walk(launch.body) if matters(op) for tensor in _tensors(op)}
            reads = {memory: [np.arange(memory.span) - memory.zero] for memory in read}
        for memory, parts in reads.items():
            self.want(memory, np.concatenate(parts))

    def _survey(self, launch: Launch, firsts: Sequence[int], matters: Callable[[ops.Op], bool], note: Any) -> bool:
        def look(stand_in: _Look, machine: Machine) -> Action:
            op = stand_in.op
            if isinstance(op, ops.BulkLoad | ops.BulkStore):
                box = BoxPort(op, machine)

                def at_box(threads: Threads) -> None:
                    for row, (_, *start) in box.issuers(threads):
                        touch = box.clip(threads, row, start)[1]
                        if touch.offsets.size:
                            note(
                                threads, box.memory, touch.base, touch.offsets, touch.offsets[0], touch.offsets[-1] + 1
                            )

                return at_box
            port = GlobalPort(op, _place(op), machine, "")

            def at_vectors(threads: Threads) -> None:
                pattern, base = port.locate(threads)
                note(threads, port.memory, base, pattern.elements[0], pattern.lowest, pattern.lowest + pattern.reach)

            return at_vectors

        reduced = _addresses_only(launch, matters)
        if reduced is not None and any(isinstance(op, _Look) for op in walk(reduced.body)):
            machine = self._machine(attrs.evolve(reduced, lds_bytes=0), {**EXECUTORS, _Look: look})
            for first in firsts:
                machine.run_cluster(first)
        return reduced is not None
