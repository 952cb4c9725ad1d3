"""Finds the op that made a NaN or an infinity.

Most such values are harmless: they stand in padding, or in the branch of a `where` that is not taken. So each is only
marked with its maker. The marks follow the values through registers and LDS, and an error is raised at a store.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.errors import SimulationError
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Constant, LdsBuffer, Operand, Register, Scalar, Slot
from pytile.sim.cluster import SharedState
from pytile.sim.execute import EXECUTORS
from pytile.sim.execute.registers import reader, slots_of, traded
from pytile.sim.machine import Action, Executors, Machine, executor_of
from pytile.sim.marks import NO_MARK, Explanation, Marks, as_floats
from pytile.sim.memory import GlobalMemory
from pytile.sim.ports.box import BoxPort
from pytile.sim.ports.global_memory import Locator
from pytile.sim.ports.lds import LdsPort
from pytile.sim.threads import Threads

_GIVEN = "is given the number"


class _Stored(NamedTuple):
    """Elements that went to global memory. The arrays have one entry for each."""

    memory: GlobalMemory
    offsets: np.ndarray
    values: np.ndarray
    marks: np.ndarray


def _then(op: ops.Op, machine: Machine, follow: Action) -> Action:
    """The op's usual action, which must not be one that blocks, and then `follow`."""
    execute = EXECUTORS[type(op)](op, machine)

    def run(threads: Threads) -> None:
        execute(threads)
        follow(threads)

    return run


class _Checker:
    def __init__(self) -> None:
        self._blocks: weakref.WeakKeyDictionary[SharedState, Marks] = weakref.WeakKeyDictionary()

    def _marks(self, threads: Threads) -> Marks:
        if threads.shared not in self._blocks:
            self._blocks[threads.shared] = Marks(len(threads.shared.lds.bytes))
        return self._blocks[threads.shared]

    def compute(self, op: ops.Compute, machine: Machine) -> Action:
        steps = [self._step(step, op, machine) for step in op.steps]

        def run(threads: Threads) -> None:
            for step in steps:
                step(threads)

        return run

    def _step(self, step: Step, op: ops.Compute, machine: Machine) -> Action:
        execute = EXECUTORS[ops.Compute](attrs.evolve(op, steps=(step,), temporaries=()), machine)
        readers = [reader(operand, step, machine) for operand in step.operands]
        result = step.result.register
        name = f"a cast to {result.dtype} of " if step.function in ("cast", "truncate") else step.function

        def marks_of(threads: Threads, operand: Operand) -> np.ndarray | int:
            if not isinstance(operand, Slot):
                return NO_MARK
            return self._marks(threads).of(threads, operand.register)[:, slots_of(operand, machine)]

        def run(threads: Threads) -> None:
            # These come first, since the step may overwrite an operand.
            shape = (threads.size, op.count)
            inputs = [np.broadcast_to(as_floats(read(threads)), shape) for read in readers]
            input_marks = [np.broadcast_to(marks_of(threads, operand), shape) for operand in step.operands]
            execute(threads)
            made = as_floats(threads.registers[result])

            def inherited() -> np.ndarray:
                """A NaN is passed on from a NaN, and an infinity from an infinity."""
                if step.function == "select":
                    return np.where(inputs[0], input_marks[1], input_marks[2])
                passes_on = [
                    (np.isnan(values) == np.isnan(made)) & (marks != NO_MARK)
                    for values, marks in zip(inputs, input_marks)
                ]
                return np.select(passes_on, input_marks)

            def explain(row: int, slot: int) -> Explanation:
                given = [values[row, slot] for values in inputs]
                for operand, value in zip(step.operands, given):
                    if isinstance(operand, Constant | Scalar) and not np.isfinite(value):
                        return Explanation(f"{_GIVEN} {made[row, slot]}")
                arguments = ", ".join(f"{value:g}" for value in given)
                cause = max(int(marks[row, slot]) for marks in input_marks)
                return Explanation(f"makes {made[row, slot]} by {name}({arguments})", cause)

            self._marks(threads).update(threads, result, step.origin, inherited, explain)

        return run

    def shuffle(self, op: ops.Shuffle, machine: Machine) -> Action:
        def follow(threads: Threads) -> None:
            marks = self._marks(threads)
            partners = np.arange(threads.size) ^ op.lane_xor
            marks.put(threads, op.result, marks.of(threads, op.source)[partners])

        return _then(op, machine, follow)

    def trade_in_quads(self, op: ops.TradeInQuads, machine: Machine) -> Action:
        def follow(threads: Threads) -> None:
            marks = self._marks(threads)
            marks.put(threads, op.result, traded(marks.of(threads, op.source)))

        return _then(op, machine, follow)

    def product(self, op: ops.Mma | ops.Wgmma | ops.AddProducts, machine: Machine) -> Action:
        def follow(threads: Threads) -> None:
            marks = self._marks(threads)
            before = marks.of(threads, op.accumulator)
            made = threads.registers[op.accumulator]
            operand_marks = [
                marks.of(threads, operand) if isinstance(operand, Register) else marks.in_buffer(operand.buffer)
                for operand in (op.a, op.b)
            ]
            cause = max(int(each.max()) for each in operand_marks)  # the newest

            def explain(row: int, slot: int) -> Explanation:
                return Explanation(f"makes {made[row, slot]} in a matrix product", cause)

            marks.update(threads, op.accumulator, op.origin, lambda: before, explain)

        return _then(op, machine, follow)

    def load(self, op: ops.Load, machine: Machine) -> Action:
        if isinstance(op.access.memory, LdsBuffer):
            return _then(op, machine, self._follow_lds_load(op, machine))
        return _then(op, machine, self._follow_global_load(op, machine))

    def _follow_lds_load(self, op: ops.Load, machine: Machine) -> Action:
        port = LdsPort(op.origin, op.access, machine, "reads")

        def follow(threads: Threads) -> None:
            marks = self._marks(threads)
            values = threads.registers[op.register]
            places, _ = port.element_places(threads)

            def explain(row: int, slot: int) -> Explanation:
                return Explanation(f"reads {as_floats(values)[row, slot]} from {op.access.memory.name}")

            marks.update(threads, op.register, op.origin, lambda: marks.lds[places], explain)

        return follow

    def _follow_global_load(self, op: ops.Load, machine: Machine) -> Action:
        locate = Locator(op.access, machine)

        def follow(threads: Threads) -> None:
            values = threads.registers[op.register]
            location = locate(threads)

            def explain(row: int, slot: int) -> Explanation:
                places, _ = location.element_places()
                element = location.memory.element_name(int(places[row, slot]))
                return Explanation(f"reads {as_floats(values)[row, slot]} from {element}")

            self._marks(threads).update(threads, op.register, op.origin, lambda: NO_MARK, explain)

        return follow

    def store(self, op: ops.Store, machine: Machine) -> Action:
        if isinstance(op.access.memory, LdsBuffer):
            return _then(op, machine, self._follow_lds_store(op, machine))
        return _then(op, machine, self._follow_global_store(op, machine))

    def _follow_lds_store(self, op: ops.Store, machine: Machine) -> Action:
        port = LdsPort(op.origin, op.access, machine, "writes")

        def follow(threads: Threads) -> None:
            marks = self._marks(threads)
            places, used = port.element_places(threads)
            marks.lds[places[used]] = marks.of(threads, op.register)[used]

        return follow

    def _follow_global_store(self, op: ops.Store, machine: Machine) -> Action:
        locate = Locator(op.access, machine)

        def follow(threads: Threads) -> None:
            location = locate(threads)
            places, used = location.element_places()
            values = threads.registers[op.register]
            marks = self._marks(threads).of(threads, op.register)
            self._check(threads, op, machine, _Stored(location.memory, places[used], values[used], marks[used]))

        return follow

    def copy_in(self, op: ops.AsyncCopy | ops.BulkLoad, machine: Machine) -> Action:
        buffer = op.buffer if isinstance(op, ops.BulkLoad) else op.destination.memory
        assert isinstance(buffer, LdsBuffer)

        def follow(threads: Threads) -> None:
            self._marks(threads).in_buffer(buffer)[:] = NO_MARK

        return _then(op, machine, follow)

    def copy_out(self, op: ops.BulkStore, machine: Machine) -> Action:
        port = BoxPort(op, machine)

        def follow(threads: Threads) -> None:
            for copy in port.copies(threads):
                places = port.footprint(threads, copy).addresses[:, None] + np.arange(0, 16, port.itemsize)
                inside, touch = port.clip(threads, copy)
                places = places.reshape(port.box)[inside].ravel()
                values = threads.shared.lds.bytes.view(op.buffer.dtype)[places // port.itemsize]
                marks = self._marks(threads).lds[places]
                self._check(threads, op, machine, _Stored(port.memory, touch.base + touch.offsets, values, marks))

        return _then(op, machine, follow)

    def _check(self, threads: Threads, op: ops.Op, machine: Machine, stored: _Stored) -> None:
        for at in np.flatnonzero(~np.isfinite(as_floats(stored.values))).tolist():
            history = list(self._marks(threads).history(threads, int(stored.marks[at])))
            if stored.memory.tensor.role == "workspace" and history and _GIVEN in history[0]:
                continue  # the start of a maximum, say
            end = f"{op.origin}: {threads.block} stores it to {stored.memory.element_name(int(stored.offsets[at]))}."
            raise SimulationError("\n  ".join([*reversed(history), end, *_notes_on_inputs(machine.memories.values())]))


def _notes_on_inputs(memories: Iterable[GlobalMemory]) -> Iterator[str]:
    for memory in memories:
        if memory.tensor.role != "input":
            continue
        bad = np.argwhere(~np.isfinite(as_floats(memory.array)))
        if len(bad):
            yield f"{len(bad)} of the elements of {memory.name} are not finite, the first at {bad[0].tolist()}."


def executors() -> Executors:
    """The usual executors, with the checks wrapped round those that move or make values."""
    checker = _Checker()
    checked = [
        executor_of(ops.Compute, checker.compute),
        executor_of(ops.Shuffle, checker.shuffle),
        executor_of(ops.TradeInQuads, checker.trade_in_quads),
        executor_of(ops.Mma, checker.product),
        executor_of(ops.Wgmma, checker.product),
        executor_of(ops.AddProducts, checker.product),
        executor_of(ops.Load, checker.load),
        executor_of(ops.Store, checker.store),
        executor_of(ops.Atomic, checker.store),
        executor_of(ops.AsyncCopy, checker.copy_in),
        executor_of(ops.BulkLoad, checker.copy_in),
        executor_of(ops.BulkStore, checker.copy_out),
    ]
    return {**EXECUTORS, **dict(checked)}
