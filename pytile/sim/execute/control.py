"""Indices, loops, branches and roles."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pytile.core.errors import OutOfBoundsError
from pytile.core.evaluation import checked_evaluator, evaluator
from pytile.core.index import INT32_MAX, WIDE_MAX, Evaluated, Var, fits_int32
from pytile.ir import ops
from pytile.sim.active import Active
from pytile.sim.cluster import Blocked, Task
from pytile.sim.decisions import check_register_move, check_scalar_index
from pytile.sim.endless import LoopProgress, steering_of
from pytile.sim.machine import Action, Machine
from pytile.sim.tables import Patterns
from pytile.sim.threads import Threads


def _simplest(value: Evaluated, threads: Threads) -> Evaluated:
    """An int, if the active threads agree."""
    if not isinstance(value, np.ndarray):
        return int(value)
    own = value[threads.active.mask]
    return int(own[0, 0]) if (own == own[0]).all() else value.astype(np.int64)


def _extremes(value: Evaluated, threads: Threads) -> tuple[int, int]:
    """The least and the greatest among the active threads."""
    if not isinstance(value, np.ndarray):
        return value, value
    own = value[threads.active.mask]
    return int(own.min()), int(own.max())


def _require_promised_range(op: ops.Let, value: Evaluated, threads: Threads) -> None:
    variable = op.variable
    for witness in _extremes(value, threads):
        if not variable.lo <= witness <= variable.hi:
            raise OutOfBoundsError(
                f"{op.origin}: the index {variable.name!r} is {witness}, outside the range from {variable.lo} to "
                f"{variable.hi} that lang.bounded was given."
            )


def _require_fit(op: ops.Let | ops.Assign, value: Evaluated, threads: Threads) -> None:
    size = np.abs(value[threads.active.mask]).max() if isinstance(value, np.ndarray) else abs(value)
    if size <= INT32_MAX:
        return
    most, bits = (INT32_MAX + 1, 32) if fits_int32(op.variable) else (WIDE_MAX, 63)
    if size > most:
        raise OutOfBoundsError(
            f"{op.origin}: the index {op.variable.name!r} reaches {size}, which {bits} bits cannot hold."
        )


def let(op: ops.Let, machine: Machine) -> Action:
    compute = checked_evaluator(op.value)

    def run(threads: Threads) -> None:
        value = _simplest(compute(threads.values), threads)
        if op.promised:
            _require_promised_range(op, value, threads)
        _require_fit(op, value, threads)
        threads.declared_under[op.variable] = threads.active
        threads.values[op.variable] = value

    return run


def assign(op: ops.Assign, machine: Machine) -> Action:
    compute = checked_evaluator(op.value)

    def run(threads: Threads) -> None:
        value = _simplest(compute(threads.values), threads)
        _require_fit(op, value, threads)
        if threads.declared_under[op.variable] is not threads.active:  # the other threads keep what they had
            value = np.where(threads.active.mask[:, None], value, threads.values[op.variable])
        threads.values[op.variable] = value

    return run


def read_index(op: ops.ReadIndex, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        values = threads.read(op.source, op.origin)
        value = _simplest(values, threads) if op.source.slots == 1 else values.astype(np.int64)
        if op.scalar:
            check_scalar_index(op, threads, value)
        threads.values[op.variable] = value

    return run


def choose(op: ops.Choose, machine: Machine) -> Action:
    index = evaluator(op.index)
    memories = [machine.memories[tensor] for tensor in op.tensor.among]

    def run(threads: Threads) -> None:
        threads.chosen[op.tensor] = memories[int(_simplest(index(threads.values), threads))]

    return run


def _rounds(op: ops.For) -> Callable[[Threads], Iterator[int]]:
    """Makes ready each round that some thread runs, and yields its number. A thread that is made inactive has left."""
    limits = [checked_evaluator(limit) for limit in (op.start, op.stop, op.step)]

    def rounds(threads: Threads) -> Iterator[int]:
        index, stop, step = (_simplest(limit(threads.values), threads) for limit in limits)
        outer = threads.active
        if np.any(outer.mask[:, None] & (index < stop) & (step == 0)):
            raise OutOfBoundsError(f"{op.origin}: this loop's step is 0, so it would never end.")
        for number in itertools.count():
            goes_on = ((step > 0) & (index < stop)) | ((step < 0) & (index > stop))
            if isinstance(goes_on, np.ndarray):  # each thread leaves after its own last round
                threads.active = threads.active.narrowed(goes_on)
                goes_on = True
            if not goes_on or not threads.active.count:
                break
            threads.values[op.variable] = index
            yield number
            index = index + step
        threads.active = outer

    return rounds


def loop(op: ops.For, machine: Machine) -> Action:
    body = machine.prepare(op.body)
    rounds = _rounds(op)

    def run(threads: Threads) -> Task:
        for _ in rounds(threads):
            yield from body(threads)

    return run


def _those_that_branch(threads: Threads, tables: Sequence[Evaluated]) -> Active:
    (condition,) = tables
    return threads.active.narrowed(condition)


def _takers(op: ops.If) -> Callable[[Threads], Active]:
    taken_by = Patterns([op.condition], _those_that_branch)
    if not op.follows_exit:
        return taken_by

    def noting_exits(threads: Threads) -> Active:
        inner = taken_by(threads)
        for row in np.flatnonzero(threads.active.mask & ~inner.mask).tolist():
            threads.exited_at.setdefault(row, op.origin)
        return inner

    return noting_exits


def loop_while(op: ops.While, machine: Machine) -> Action:
    test, body = machine.prepare(op.body[:-1]), machine.prepare(op.branch.body)
    rounds, taken_by = _rounds(op), _takers(op.branch)
    steering = steering_of(op)

    def run(threads: Threads) -> Task:
        progress = LoopProgress(op, steering)
        for number in rounds(threads):
            yield from test(threads)
            threads.active = taken_by(threads)
            if threads.active.count:
                progress.require(threads, number)
                yield from body(threads)
                yield Blocked(lambda: True, lambda: None)  # it may be waiting for another role

    return run


def branch(op: ops.If, machine: Machine) -> Action:
    body = machine.prepare(op.body)
    taken_by = _takers(op)

    def run(threads: Threads) -> Task:
        outer = threads.active
        inner = taken_by(threads)
        if inner.count:
            threads.active = inner
            yield from body(threads)
            threads.active = outer

    return run


def _team(parent: Threads, role: ops.Role, copy: int) -> Threads:
    """It starts with the indices that its threads had in the enclosing role."""
    first_warp = role.first + copy * role.warps
    rows = slice(first_warp * parent.block.lanes, (first_warp + role.warps) * parent.block.lanes)
    values: dict[Var, Evaluated] = {}
    for variable, value in parent.values.items():
        values[variable] = value[rows] if isinstance(value, np.ndarray) and len(value) > 1 else value
    values[role.copy] = copy
    name = f"{role.name} {copy}" if role.copies > 1 else role.name
    team = Threads(parent.cluster, parent.block.rank, name, parent.first_warp + first_warp, role.warps, values)
    team.active = team.active.narrowed(parent.active.mask[rows])  # without those that have exited
    team.exited_at = {row - rows.start: origin for row, origin in parent.exited_at.items()}
    return team


def roles(op: ops.Roles, machine: Machine) -> Action:
    bodies = {role: machine.prepare(role.body) for role in op.body if isinstance(role, ops.Role)}
    assert len(bodies) == len(op.body)
    for role in bodies:
        check_register_move(role, machine)

    def run(threads: Threads) -> Task:
        teams = [(body, _team(threads, role, copy)) for role, body in bodies.items() for copy in range(role.copies)]
        tasks = [body(team) for body, team in teams if team.active.count]
        for task in tasks:
            threads.cluster.start(task)
        yield Blocked(lambda: all(map(threads.cluster.has_ended, tasks)), lambda: None)

    return run
