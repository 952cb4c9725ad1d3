"""Finds the op that made a NaN or an infinity.

Most such values are harmless: they stand in padding, or in the branch of a `where` that is not taken. So each is only
marked with its maker. The marks follow the values through registers and LDS, and an error is raised at a store.
"""

import bisect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from pytile.core.dtypes import F32, F64, convert, is_float
from pytile.core.errors import SimulationError
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.values import Constant, LdsBuffer, Register, Scalar, Slot
from pytile.sim.execute.bulk import BoxPort
from pytile.sim.execute.memory import GlobalPort, LdsPort
from pytile.sim.execute.registers import reader, slots_of
from pytile.sim.machine import EXECUTORS, Action, Executor, Machine
from pytile.sim.memory import GlobalMemory
from pytile.sim.threads import Threads

# For a thread and a slot: what happened, and the mark of the value that caused it, or 0.
Story = Callable[[int, int], tuple[str, int]]


def _floats(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == F64 else convert(values, F32)


class _Marks:
    """One block's. A mark numbers one element of one execution of an op; 0 is none."""

    def __init__(self, lds_bytes: int) -> None:
        self.registers: dict[tuple[int, Register], np.ndarray] = {}  # by the team's first warp
        self.lds = np.zeros(lds_bytes, np.int64)
        self._firsts = [1]
        self._makers: list[tuple[Origin, int, int, Story]] = []

    def of(self, threads: Threads, register: Register) -> np.ndarray:
        found = self.registers.get((threads.first_warp, register))
        return np.zeros((threads.size, register.slots), np.int64) if found is None else found

    def update(self, threads: Threads, register: Register, origin: Origin, kept: Any, story: Story) -> None:
        """After a write. Elements that are not finite have the marks `kept`, or else were made here."""
        bad = ~np.isfinite(_floats(threads.registers[register])) if is_float(register.dtype) else np.False_
        if not bad.any():
            self.registers.pop((threads.first_warp, register), None)
            return
        marks = np.where(bad, kept(), 0)
        if (bad & (marks == 0)).any():
            marks = np.where(bad & (marks == 0), self._firsts[-1] + np.arange(bad.size).reshape(bad.shape), marks)
            self._makers.append((origin, threads.first_warp * threads.block.lanes, register.slots, story))
            self._firsts.append(self._firsts[-1] + bad.size)
        marks = np.where(threads.active.mask[:, None], marks, self.of(threads, register))
        self.registers[threads.first_warp, register] = marks

    def history(self, threads: Threads, mark: int) -> Iterator[str]:
        """Newest first."""
        while mark:
            at = bisect.bisect_right(self._firsts, mark) - 1
            origin, first_thread, slots, story = self._makers[at]
            thread, slot = divmod(mark - self._firsts[at], slots)
            text, mark = story(thread, slot)
            yield f"{origin}: {threads.block.who(first_thread + thread)} {text}"


class _Checker:
    def __init__(self) -> None:
        self._blocks: weakref.WeakKeyDictionary[Any, _Marks] = weakref.WeakKeyDictionary()

    def _marks(self, threads: Threads) -> _Marks:
        if threads.block not in self._blocks:
            self._blocks[threads.block] = _Marks(len(threads.block.lds.bytes))
        return self._blocks[threads.block]

    def compute(self, op: ops.Compute, machine: Machine) -> Action:
        steps = [self._step(step, op, machine) for step in op.steps]

        def run(threads: Threads) -> None:
            for step in steps:
                step(threads)

        return run

    def _step(self, step: ops.Step, op: ops.Compute, machine: Machine) -> Action:
        execute = EXECUTORS[ops.Compute](attrs.evolve(op, steps=(step,), temporaries=()), machine)
        readers, result = [reader(x, step, machine) for x in step.operands], step.result.register

        def run(threads: Threads) -> None:
            marks, shape = self._marks(threads), (threads.size, op.count)
            inputs = [np.broadcast_to(_floats(read(threads)), shape) for read in readers]
            sources = [
                np.broadcast_to(
                    marks.of(threads, x.register)[:, slots_of(x, machine)] if isinstance(x, Slot) else 0, shape
                )
                for x in step.operands
            ]
            execute(threads)
            made = _floats(threads.registers[result])

            def kept() -> Any:
                if step.function == "select":
                    return np.where(inputs[0], sources[1], sources[2])
                return np.select([(np.isnan(x) == np.isnan(made)) & (m != 0) for x, m in zip(inputs, sources)], sources)

            def story(thread: int, slot: int) -> tuple[str, int]:
                value, given = made[thread, slot], [x[thread, slot] for x in inputs]
                if any(isinstance(x, Constant | Scalar) and not np.isfinite(v) for x, v in zip(step.operands, given)):
                    return f"{_GIVEN} {value}", 0
                name = f"a cast to {result.dtype} of " if step.function in ("cast", "truncate") else step.function
                cause = max(int(m[thread, slot]) for m in sources)
                return f"makes {value} by {name}({', '.join(f'{x:g}' for x in given)})", cause

            marks.update(threads, result, step.origin, kept, story)

        return run

    def shuffle(self, op: ops.Shuffle, machine: Machine) -> Action:
        execute = EXECUTORS[ops.Shuffle](op, machine)

        def run(threads: Threads) -> None:
            execute(threads)
            marks = self._marks(threads)
            moved = marks.of(threads, op.source)[np.arange(threads.size) ^ op.lane_xor]
            marks.registers[threads.first_warp, op.result] = moved

        return run

    def product(self, op: ops.Mma | ops.Wgmma, machine: Machine) -> Action:
        execute = EXECUTORS[type(op)](op, machine)
        held = [x for x in (op.a, op.b) if isinstance(x, Register)]
        in_lds = [x.buffer for x in (op.a, op.b) if not isinstance(x, Register)]

        def run(threads: Threads) -> None:
            execute(threads)
            marks = self._marks(threads)
            before, made = marks.of(threads, op.accumulator), threads.registers[op.accumulator]
            causes = [marks.registers.get((threads.first_warp, register), 0) for register in held]
            causes += [marks.lds[buffer.start : buffer.start + buffer.nbytes] for buffer in in_lds]
            cause = max(int(np.max(x)) for x in causes)
            marks.update(
                threads,
                op.accumulator,
                op.origin,
                lambda: before,
                lambda thread, slot: (f"makes {made[thread, slot]} in a matrix product", cause),
            )

        return run

    def load(self, op: ops.Load, machine: Machine) -> Action:
        execute, memory = EXECUTORS[ops.Load](op, machine), op.access.memory
        port: Any = LdsPort(op, op.access, machine, False) if isinstance(memory, LdsBuffer) else None
        port = port or GlobalPort(op, op.access, machine, "")

        def run(threads: Threads) -> None:
            execute(threads)
            marks, values, places = (
                self._marks(threads),
                threads.registers[op.register],
                port.element_places(threads)[0],
            )

            def story(thread: int, slot: int) -> tuple[str, int]:
                name = memory.name if isinstance(port, LdsPort) else port.memory.element_name(int(places[thread, slot]))
                return f"reads {_floats(values)[thread, slot]} from {name}", 0

            kept = (lambda: marks.lds[places]) if isinstance(port, LdsPort) else (lambda: 0)
            marks.update(threads, op.register, op.origin, kept, story)

        return run

    def store(self, op: ops.Store, machine: Machine) -> Action:
        execute, in_lds = EXECUTORS[ops.Store](op, machine), isinstance(op.access.memory, LdsBuffer)
        port: Any = LdsPort(op, op.access, machine, True) if in_lds else GlobalPort(op, op.access, machine, "")

        def run(threads: Threads) -> None:
            execute(threads)
            marks, (places, used) = self._marks(threads), port.element_places(threads)
            if in_lds:
                marks.lds[places[used]] = marks.of(threads, op.register)[used]
            else:
                stored = threads.registers[op.register][used], marks.of(threads, op.register)[used], places[used]
                self._check(threads, op, machine, port.memory, *stored)

        return run

    def copy_in(self, op: ops.AsyncCopy | ops.BulkLoad, machine: Machine) -> Action:
        execute = EXECUTORS[type(op)](op, machine)
        buffer: Any = op.buffer if isinstance(op, ops.BulkLoad) else op.destination.memory

        def run(threads: Threads) -> None:
            execute(threads)
            self._marks(threads).lds[buffer.start : buffer.start + buffer.nbytes] = 0

        return run

    def copy_out(self, op: ops.BulkStore, machine: Machine) -> Action:
        execute, port = EXECUTORS[ops.BulkStore](op, machine), BoxPort(op, machine)

        def run(threads: Threads) -> None:
            execute(threads)
            for row, (offset, *start) in port.issuers(threads):
                places = port.footprint(threads, row, offset).addresses[:, None] + np.arange(0, 16, port.itemsize)
                inside, touch = port.clip(threads, row, start)
                places = places.reshape(port.box)[inside].ravel()
                values = threads.block.lds.bytes.view(op.buffer.dtype)[places // port.itemsize]
                marks = self._marks(threads).lds[places]
                self._check(threads, op, machine, port.memory, values, marks, touch.base + touch.offsets)

        return run

    def _check(
        self,
        threads: Threads,
        op: ops.Op,
        machine: Machine,
        memory: GlobalMemory,
        values: Any,
        marks: Any,
        offsets: Any,
    ) -> None:
        for at in np.flatnonzero(~np.isfinite(_floats(values))).tolist():
            history = list(self._marks(threads).history(threads, int(marks[at])))
            if memory.tensor.role == "workspace" and history and _GIVEN in history[0]:
                continue  # the start of a maximum, say
            end = f"{op.origin}: {threads.block} stores it to {memory.element_name(int(offsets[at]))}."
            raise SimulationError("\n  ".join([*reversed(history), end, *_in_inputs(list(machine.memories.values()))]))


_GIVEN = "is given the number"


def _in_inputs(memories: Sequence[GlobalMemory]) -> Iterator[str]:
    for memory in memories:
        if memory.tensor.role == "input" and len(bad := np.argwhere(~np.isfinite(_floats(memory.array)))):
            yield f"{len(bad)} of the elements of {memory.name} are not finite, the first at {bad[0].tolist()}."


def executors() -> dict[type, Executor]:
    """The usual executors, with the checks wrapped round those that move or make values."""
    check = _Checker()
    return EXECUTORS | {
        ops.Compute: check.compute,
        ops.Shuffle: check.shuffle,
        ops.Mma: check.product,
        ops.Wgmma: check.product,
        ops.Load: check.load,
        ops.Store: check.store,
        ops.AsyncCopy: check.copy_in,
        ops.BulkLoad: check.copy_in,
        ops.BulkStore: check.copy_out,
    }
