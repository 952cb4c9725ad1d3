"""Loads and stores by threads, in LDS and in global memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from pytile.core.dtypes import arithmetic_type, convert
from pytile.core.errors import OutOfBoundsError, RaceError, SimulationError
from pytile.core.evaluation import evaluator
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.values import Access, LdsBuffer, Tensor
from pytile.sim.bounds import BoundsCheck
from pytile.sim.clocks import NEVER
from pytile.sim.execute.registers import require_whole_warps
from pytile.sim.footprint import Footprint, element_name
from pytile.sim.lds import Record
from pytile.sim.machine import Action, Machine, executes
from pytile.sim.memory import GlobalMemory
from pytile.sim.observer import Observer
from pytile.sim.tables import Patterns, split
from pytile.sim.tally import Pattern
from pytile.sim.threads import Threads
from pytile.sim.touch import Touch


def _pattern(threads: Threads, access: Access, offsets: Any, mask: Any) -> Pattern:
    shape = (threads.size, access.count)
    used = np.broadcast_to(threads.active.mask[:, None] & (mask != 0), shape)
    return Pattern(np.broadcast_to(offsets, shape), used, access.width, threads.first_warp * threads.block.lanes)


class _LdsPattern(NamedTuple):
    pattern: Pattern
    footprint: Footprint | None
    pieces: np.ndarray  # for each thread, the pieces of LDS that fill its register, counted in `grain` bytes
    used: np.ndarray | None
    grain: int


def _deal_matrices(rows: np.ndarray, access: Access) -> tuple[np.ndarray, int]:
    """ldmatrix and stmatrix: lane 8 j + r names row r of matrix j. Returns every lane's byte addresses."""
    matrices = access.vector_bytes // 4
    named = rows.reshape(-1, 32, access.count)[:, : 8 * matrices].reshape(-1, matrices, 8, access.count)
    named = named.transpose(0, 2, 3, 1)  # [warp, row, instruction, matrix]
    group, word = np.divmod(np.arange(32), 4)
    if access.form == "matrix":
        return (named[:, group] + 4 * word[:, None, None]).reshape(len(rows), -1), 4
    halves = [named[:, 2 * word + half] + 2 * group[:, None, None] for half in (0, 1)]
    return np.stack(halves, -1).reshape(len(rows), -1), 2


def _require_lane_order(threads: Threads, pattern: Pattern, origin: Origin) -> None:
    """AMD's copies take one LDS address for each wave, and put lane l's vector l places after it."""
    lanes = threads.block.lanes
    shape = (threads.warps, lanes, -1)
    used, starts = (
        pattern.used.reshape(shape),
        pattern.offsets.reshape(shape) - pattern.width * np.arange(lanes)[:, None],
    )
    first = np.take_along_axis(starts, used.argmax(1, keepdims=True), 1)
    if (astray := (used & (starts != first)).any(2)).any():
        raise SimulationError(
            f"{origin}: {threads.who(int(astray.argmax()))} copies to a place of its own in LDS, but AMD puts a wave's "
            "vectors side by side; give all its lanes one window, or copy with load_tile and store_tile."
        )


class LdsPort:
    """Where one op's threads reach into LDS."""

    def __init__(self, op: ops.Op, access: Access, machine: Machine, writes: bool, engine: str = "") -> None:
        assert isinstance(access.memory, LdsBuffer)
        self.op, self.access, self.buffer, self.writes, self.engine = op, access, access.memory, writes, engine
        self._agents = machine.agents
        self._lands_in_lane_order = engine == "copy" and machine.target.vendor == "amd"
        self._patterns = Patterns([access.offset, access.mask], self._build)
        self._tally = machine.observer.tally(op, access, writes)
        verb = "writes" if writes else "reads"
        self._check_bounds = access.bounds and BoundsCheck(access.bounds, self.buffer, verb, op.origin, machine)

    def _build(self, threads: Threads, offsets: Any, mask: Any) -> _LdsPattern:
        access, buffer, origin = self.access, self.buffer, self.op.origin
        pattern = _pattern(threads, access, offsets, mask)
        addresses, used, grain = (
            buffer.start + pattern.offsets * buffer.dtype.itemsize,
            pattern.used,
            access.vector_bytes,
        )
        alignment = grain if access.form == "vector" else 16
        outside = (addresses < buffer.start) | (addresses + alignment > buffer.start + buffer.nbytes)
        if (bad := used & (outside | (addresses % alignment != 0))).any():
            at = np.unravel_index(bad.argmax(), bad.shape)
            fault = f"outside its {buffer.nbytes} bytes" if outside[at] else f"not a multiple of {alignment}"
            raise OutOfBoundsError(
                f"{origin}: {threads.who(int(at[0]))} {'writes' if self.writes else 'reads'} byte "
                f"{addresses[at] - buffer.start} of {buffer.name} (shape {buffer.shape}), which is {fault}; LDS "
                "windows are not masked, so check the window's origin and lengths."
            )
        if self._lands_in_lane_order:
            _require_lane_order(threads, pattern, origin)
        if access.form != "vector":
            addresses, grain = _deal_matrices(addresses, access)
            used = np.broadcast_to(used[:, :1], addresses.shape)
        footprint = None
        if used.any():
            owners = np.nonzero(used)[0] + pattern.first_thread
            footprint = Footprint(buffer, addresses[used], owners, grain, self._agents, self.writes, self.engine)
            if self.writes and len(footprint.shared):
                first, *_, last = owners[footprint.addresses == footprint.shared[0]].tolist()
                raise RaceError(
                    f"{origin}: {threads.block.who(first)} and {threads.block.who(last, False)} both write "
                    f"{element_name(buffer, int(footprint.shared[0]))} in this one store; check the descriptor."
                )
        return _LdsPattern(
            pattern, footprint, np.where(used, addresses // grain, 0), None if used.all() else used, grain
        )

    def _touch(self, threads: Threads) -> tuple[_LdsPattern, np.ndarray, Record | None]:
        found, lds = self._patterns(threads), threads.block.lds
        if self._check_bounds:
            self._check_bounds(threads, found.pattern.used)
        record = lds.access(found.footprint, self.op.origin, threads.block) if found.footprint else None
        self._tally(found.pattern, 0)
        return found, lds.bytes.view(f"V{found.grain}"), record

    def element_places(self, threads: Threads) -> tuple[np.ndarray, np.ndarray]:
        """For each thread and slot: the element's byte address, and whether it is touched."""
        found = self._patterns(threads)
        within = np.arange(0, found.grain, self.buffer.dtype.itemsize)
        places = (found.pieces[..., None] * found.grain + within).reshape(threads.size, -1)
        return places, np.ones(places.shape, bool) if found.used is None else found.used.repeat(len(within), 1)

    def load(self, threads: Threads) -> np.ndarray:
        found, pieces, _ = self._touch(threads)
        return _zeroed(pieces.take(found.pieces), found.used).view(self.buffer.dtype)

    def store(self, threads: Threads, values: np.ndarray) -> Record | None:
        found, pieces, record = self._touch(threads)
        _scatter(pieces, found.pieces, values, found.used)
        return record


def _zeroed(vectors: np.ndarray, used: np.ndarray | None) -> np.ndarray:
    if used is not None:
        vectors[~used] = np.zeros((), vectors.dtype)
    return vectors


def _scatter(vectors: np.ndarray, where: np.ndarray, values: np.ndarray, used: np.ndarray | None) -> None:
    values = np.ascontiguousarray(values).view(vectors.dtype)
    if used is None:
        vectors[where] = values
    else:
        vectors[where[used]] = values[used]


class GlobalPort:
    """Where one op's threads reach into global memory."""

    def __init__(self, op: ops.Op, access: Access, machine: Machine, kind: str, means: str = "") -> None:
        assert isinstance(access.memory, Tensor)
        self.op, self.access, self.kind, self._means = op, access, kind, means
        self._tensor = access.memory
        self.memory: GlobalMemory = machine.memories[(access.memory.among or [access.memory])[0]]
        self._check_bounds = access.bounds and BoundsCheck(access.bounds, access.memory, kind, op.origin, machine)
        shared, rest = split(access.offset)
        self._base = evaluator(shared)
        self._patterns = Patterns([rest, access.mask], lambda threads, *tables: _pattern(threads, access, *tables))
        self._tally: Callable[..., None] = (
            machine.observer.tally(op, access, kind != "reads") if kind else lambda *_: None
        )

    def locate(self, threads: Threads) -> tuple[Pattern, int]:
        """Also points `memory` at the array that these threads have chosen, where there is a choice."""
        if self._tensor.among:
            self.memory = threads.chosen[self._tensor]
        pattern, base = self._patterns(threads), self._base(threads.values)
        if isinstance(base, np.ndarray):
            return _pattern(threads, self.access, pattern.offsets + base, pattern.used), 0
        return pattern, base

    def element_places(self, threads: Threads) -> tuple[np.ndarray, np.ndarray]:
        """For each thread and slot: the element's offset, and whether it is touched."""
        pattern, base = self.locate(threads)
        places = (base + pattern.offsets[..., None] + np.arange(pattern.width)).reshape(threads.size, -1)
        return places, pattern.used.repeat(pattern.width, 1)

    def _touch(self, threads: Threads, finished_at: np.ndarray | None = None) -> tuple[Pattern, np.ndarray]:
        """Checks the access, and returns the aligned vectors from the pattern's lowest on."""
        pattern, base = self.locate(threads)
        memory, width = self.memory, pattern.width
        vectors, skip = memory.vectors(width)
        if pattern.is_empty:
            return pattern, np.zeros(1, vectors.dtype)
        if self._check_bounds:
            self._check_bounds(threads, pattern.used)
        lowest = memory.zero + base + pattern.lowest
        if memory.history or memory.has_gaps or lowest < 0 or lowest + pattern.reach > memory.span:
            memory.check(
                Touch(self.kind, self.op.origin, threads.block, base, *pattern.elements, self._means, finished_at)
            )
        if (lowest - skip) % width or not pattern.in_step:
            at = ((memory.zero + base + pattern.offsets - skip) % width * pattern.used != 0).argmax()
            raise OutOfBoundsError(
                f"{self.op.origin}: {threads.who(int(at) // self.access.count)} {self.kind} {self.access.vector_bytes} "
                f"bytes at {memory.element_name(base + int(pattern.offsets.flat[at]))}, a misaligned address; an index "
                "is not the multiple that it was promised to be."
            )
        # A GPU's allocations start on a sector, and the host's may not.
        self._tally(pattern, memory.address % 16 + lowest * memory.array.itemsize)
        return pattern, vectors[(lowest - skip) // width :]

    def load(self, threads: Threads, finished_at: np.ndarray | None = None) -> np.ndarray:
        pattern, vectors = self._touch(threads, finished_at)
        return _zeroed(vectors.take(pattern.vectors), pattern.partly).view(self.access.memory.dtype)

    def store(self, threads: Threads, values: np.ndarray) -> None:
        pattern, vectors = self._touch(threads)
        _scatter(vectors, pattern.vectors, values, pattern.partly)

    def update(self, threads: Threads, values: np.ndarray, function: Any) -> None:
        """Threads that meet at one element take turns, each rounding as the hardware does."""
        pattern, vectors = self._touch(threads)
        elements, wide = vectors.view(values.dtype), arithmetic_type(values.dtype)
        where, values = pattern.vectors[pattern.used], values[pattern.used]
        while len(where):
            _, first = np.unique(where, return_index=True)
            combined = function(convert(elements[where[first]], wide), convert(values[first], wide))
            elements[where[first]] = convert(combined, values.dtype)
            where, values = np.delete(where, first), np.delete(values, first)


@executes(ops.Load)
def _load(op: ops.Load, machine: Machine) -> Action:
    in_lds = isinstance(op.access.memory, LdsBuffer)
    port = LdsPort(op, op.access, machine, False) if in_lds else GlobalPort(op, op.access, machine, "reads")

    def run(threads: Threads) -> None:
        if op.access.form != "vector":
            require_whole_warps(threads, op, "ldmatrix")
        threads.write(op.register, port.load(threads).view(op.register.dtype), op.origin)

    return run


def _follow(op: ops.Store | ops.Probe, label: str, port: GlobalPort, threads: Threads, observer: Observer) -> None:
    """Notes which register holds the element that `at=` names, if one here does."""
    if observer.followed:
        (memory, offset), (places, used) = observer.followed, port.element_places(threads)
        for thread, slot in np.argwhere(used & (places == offset) & (memory is port.memory))[:1].tolist():
            observer.sight(label, op, threads, thread, slot)


@executes(ops.Store)
def _store(op: ops.Store, machine: Machine) -> Action:
    port: LdsPort | GlobalPort
    if isinstance(op.access.memory, LdsBuffer):
        port = LdsPort(op, op.access, machine, True)
    elif op.combine == "set":
        port = GlobalPort(op, op.access, machine, "writes")
    else:
        port = GlobalPort(op, op.access, machine, "updates", op.combine)

    def run(threads: Threads) -> None:
        if op.access.form != "vector":
            require_whole_warps(threads, op, "stmatrix")
        values = threads.read(op.register, op.origin)
        if isinstance(port, GlobalPort):
            _follow(op, "stored", port, threads, machine.observer)
        if isinstance(port, GlobalPort) and op.combine != "set":
            port.update(threads, values, np.add if op.combine == "atomic_add" else np.maximum)
        else:
            port.store(threads, values)

    return run


@executes(ops.AsyncCopy)
def _async_copy(op: ops.AsyncCopy, machine: Machine) -> Action:
    # A lane with no place in LDS reads nothing.
    reads = attrs.evolve(op.source, mask=op.source.mask & op.destination.mask)
    source = GlobalPort(op, reads, machine, "reads", "copy")
    destination = LdsPort(op, op.destination, machine, True, "copy")

    def run(threads: Threads) -> None:
        block = threads.block
        read_at = np.full_like(block.clocks.now, NEVER)
        if record := destination.store(threads, source.load(threads, read_at)):
            block.queues["copy"].issue(record.footprint.agents + block.first_agent, op.origin, [record.times, read_at])

    return run


@executes(ops.Probe)
def _probe(op: ops.Probe, machine: Machine) -> Action:
    if not machine.observer.explains:
        return lambda threads: None
    port = GlobalPort(op, op.access, machine, "")

    def run(threads: Threads) -> None:
        _follow(op, op.label, port, threads, machine.observer)
        place = port.locate(threads)
        machine.observer.snapshot(op, threads, port.memory, *place)

    return run
