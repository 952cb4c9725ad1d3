"""Indices, loops, branches and roles."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pytile.core.errors import OutOfBoundsError
from pytile.core.evaluation import checked_evaluator, evaluator
from pytile.core.index import INT32_MAX, WIDE_MAX, fits_int32
from pytile.ir import ops
from pytile.sim.machine import Action, Blocked, Machine, executes
from pytile.sim.tables import Patterns
from pytile.sim.threads import Threads


def _simplest(value: Any, threads: Threads) -> Any:
    """An int, if the active threads agree."""
    if not isinstance(value, np.ndarray):
        return int(value)
    own = value[threads.active.mask]
    return int(own[0, 0]) if (own == own[0]).all() else value.astype(np.int64)


@executes(ops.Let, ops.Assign)
def _set(op: ops.Let | ops.Assign, machine: Machine) -> Action:
    compute, variable = checked_evaluator(op.value), op.variable
    most, bits = (INT32_MAX + 1, 32) if fits_int32(variable) else (WIDE_MAX, 63)

    def run(threads: Threads) -> None:
        value = _simplest(compute(threads.values), threads)
        size = abs(value) if isinstance(value, int) else np.abs(value[threads.active.mask]).max()
        if size > most:
            raise OutOfBoundsError(
                f"{op.origin}: the index {variable.name!r} reaches {size}, which {bits} bits cannot hold."
            )
        if isinstance(op, ops.Let):
            threads.declared_under[variable] = threads.active
        elif threads.declared_under[variable] is not threads.active:
            value = np.where(threads.active.mask[:, None], value, threads.values[variable])
        threads.values[variable] = value

    return run


@executes(ops.ReadIndex)
def _read_index(op: ops.ReadIndex, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        values = threads.read(op.source, op.origin)
        threads.values[op.variable] = _simplest(values, threads) if op.source.slots == 1 else values.astype(np.int64)

    return run


@executes(ops.Choose)
def _choose(op: ops.Choose, machine: Machine) -> Action:
    index, memories = evaluator(op.index), [machine.memories[tensor] for tensor in op.tensor.among]

    def run(threads: Threads) -> None:
        threads.chosen[op.tensor] = memories[_simplest(index(threads.values), threads)]

    return run


@executes(ops.For)
def _loop(op: ops.For, machine: Machine) -> Action:
    body, limits = machine.prepare(op.body), [checked_evaluator(x) for x in (op.start, op.stop, op.step)]

    def run(threads: Threads) -> Iterator[Blocked]:
        index, stop, step = (_simplest(limit(threads.values), threads) for limit in limits)
        outer = threads.active
        if np.any(outer.mask[:, None] & (index < stop) & (step == 0)):
            raise OutOfBoundsError(f"{op.origin}: this loop's step is 0, so it would never end.")
        while True:
            going = ((step > 0) & (index < stop)) | ((step < 0) & (index > stop))
            if not isinstance(going, bool):
                threads.active = outer.narrowed(going)
            if not (going if isinstance(going, bool) else threads.active.count):
                break
            threads.values[op.variable] = index
            yield from body(threads)
            index = index + step
        threads.active = outer

    return run


@executes(ops.If)
def _branch(op: ops.If, machine: Machine) -> Action:
    body = machine.prepare(op.body)
    taken = Patterns([op.condition], lambda threads, condition: threads.active.narrowed(condition))

    def run(threads: Threads) -> Iterator[Blocked]:
        outer, inner = threads.active, taken(threads)
        if inner.count:
            threads.active = inner
            yield from body(threads)
            threads.active = outer

    return run


@executes(ops.Roles)
def _roles(op: Any, machine: Machine) -> Action:
    bodies = [(role, machine.prepare(role.body)) for role in op.body]

    def run(threads: Threads) -> Iterator[Blocked]:
        ended = []
        for role, body in bodies:
            for copy in range(role.copies):
                first, lanes = role.first + copy * role.warps, threads.block.lanes
                rows = slice(first * lanes, (first + role.warps) * lanes)
                values = {v: x[rows] if np.ndim(x) and len(x) > 1 else x for v, x in threads.values.items()}
                name = f"{role.name} {copy}" if role.copies > 1 else role.name
                team = Threads(threads.block, name, threads.first_warp + first, role.warps, values | {role.copy: copy})
                ended.append(threads.block.cluster.start(body(team)))
        yield Blocked(lambda: all(test() for test in ended), lambda: None)

    return run
