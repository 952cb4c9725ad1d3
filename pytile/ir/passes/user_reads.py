"""Starts the reads of a user's function earlier, on AMD, where it is traced into one of pytile's pipelines.

Loads finish in order. A score function that reads a bias and uses it at once would also wait for every tile that the
pipeline has just begun to fetch. So its read moves in front of those:

    fetch the next tile                  early = load(bias)
    multiply                             fetch the next tile
    use(load(bias))                      multiply
                                         use(early)

One element that is the same in every round is read before the loop.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import attrs

from pytile.core.index import Index, Var
from pytile.ir import ops
from pytile.ir.passes.duplicates import duplicate
from pytile.ir.passes.moved_loads import count_registers, holder_for, passed_on, reads_a_constant_array
from pytile.ir.steps import Step
from pytile.ir.values import LdsBuffer, Register, Tensor
from pytile.ir.walk import changed, mentioned, operands, walk, written

_MOST_REGISTERS = 32  # for all that one loop reads early
_ORDERING = (ops.Barrier, ops.WaitGroups)


class _Address(NamedTuple):
    ops: list[ops.Op]  # which compute it
    inputs: set[Var | Register]  # what those need from before them


def _steps_for(op: ops.Compute, needed: set[Var | Register]) -> ops.Compute:
    """Those that lead to a needed register."""
    kept: list[Step] = []
    wanted = set(needed)
    for step in reversed(op.steps):
        if step.result.register in wanted:
            kept.insert(0, step)
            wanted |= {value for value in operands(step) if isinstance(value, Register)}
    return attrs.evolve(op, steps=tuple(kept), temporaries=tuple(each for each in op.temporaries if each in wanted))


def _address_of(load: ops.Load, before: Sequence[ops.Op], stored: set[Tensor]) -> _Address | None:
    """The part of `before` that the load depends on; or None if a copy of that part could not run ahead of the rest."""
    needed = mentioned(load) - {load.register}
    found: list[ops.Op] = []
    defined: set[Var | Register] = set()
    for op in reversed(before):
        if all(needed.isdisjoint(written(inner)) for inner in walk([op])):
            continue
        if isinstance(op, ops.Compute):
            op = _steps_for(op, needed)
            defined.update(op.temporaries)
        elif isinstance(op, ops.Declare | ops.ReadIndex | ops.Let):
            defined |= written(op)
        elif not (_is_users_read(op, stored) or _reads_settled_lds(op, before)):
            return None
        found.insert(0, op)
        needed |= mentioned(op)
    updates_nothing_older = all(written(op) <= defined for op in found)
    return _Address(found, needed - defined) if updates_nothing_older else None


def _is_users_read(op: ops.Op, stored: set[Tensor]) -> TypeGuard[ops.Load]:
    """One that masks whatever lies outside its array, and so may run at any time."""
    if not isinstance(op, ops.Load) or op.origin.is_built_in:
        return False
    return op.access.bounds is None and reads_a_constant_array(op, stored)


def _reads_settled_lds(op: ops.Op, among: Sequence[ops.Op]) -> bool:
    """What it reads is there before all of these ops."""
    if not isinstance(op, ops.Load) or not isinstance(op.access.memory, LdsBuffer):
        return False
    return not any(isinstance(other, _ORDERING) or op.access.memory in changed(other) for other in walk(among))


def _is_pipelines_fetch(op: ops.Op) -> bool:
    is_load = isinstance(op, ops.Load) and isinstance(op.access.memory, Tensor)
    return op.origin.is_built_in and (is_load or isinstance(op, ops.AsyncCopy))


def _started(load: ops.Load, address: _Address, holder: Register) -> list[ops.Op]:
    moved = duplicate([*address.ops, attrs.evolve(load, register=holder)])
    return [ops.Declare(holder, origin=load.origin), *moved]


def _arrival(load: ops.Load, holder: Register) -> tuple[list[ops.Op], Register]:
    """Ops by which the compiler must have waited for the load, and the register that has its elements after them."""
    arrived = attrs.evolve(load.register, name=f"{load.register.name}_arrived")
    return [ops.Declare(arrived, origin=load.origin), passed_on("settle", arrived, holder, load)], arrived


class _Round:
    """Each address's old ops stay where they are, and the compiler drops them."""

    def __init__(self, loop: ops.For, stored: set[Tensor]) -> None:
        self._stored, self._registers = stored, 0
        self._changing = {loop.variable, *(value for op in walk(loop.body) for value in written(op))}
        self._first_fetch = next((at for at, op in enumerate(loop.body) if _is_pipelines_fetch(op)), len(loop.body))
        self.before_loop: list[ops.Op] = []
        self._before_fetch: list[ops.Op] = []
        self._done: list[ops.Op] = []  # the round so far, without the reads that have moved
        for op in loop.body:
            if _is_users_read(op, stored):
                source = self._read_before_loop(op) or self._read_before_fetch(op, [], 1)
                op = passed_on("copy", op.register, source, op) if source else op
            elif isinstance(op, ops.If):
                op = self._without_reads(op)
            self._done.append(op)

    @property
    def body(self) -> tuple[ops.Op, ...]:
        return (*self._done[: self._first_fetch], *self._before_fetch, *self._done[self._first_fetch :])

    def _read_before_loop(self, load: ops.Load) -> Register | None:
        address = _address_of(load, self._done, self._stored)
        if load.register.slots > 1 or not address or not self._changing.isdisjoint(address.inputs):
            return None
        holder = holder_for(load, "early")
        waiting, arrived = _arrival(load, holder)  # or the wait would be in the loop
        self.before_loop += [*_started(load, address, holder), *waiting]
        return arrived

    def _read_before_fetch(self, load: ops.Load, branch: Sequence[ops.Op], condition: Index) -> Register | None:
        """`branch` has the ops before the load in a branch, which is taken under the condition."""
        if len(self._done) <= self._first_fetch or self._registers + count_registers(load) > _MOST_REGISTERS:
            return None
        masked = attrs.evolve(load, access=attrs.evolve(load.access, mask=load.access.mask & condition))
        address = _address_of(masked, [*self._done[self._first_fetch :], *branch], self._stored)
        if not address:
            return None
        holder, pin = holder_for(load, "early"), ops.Hint("sched_barrier", ((0,),), origin=load.origin)
        self._registers += count_registers(load)
        self._changing.add(holder)
        self._before_fetch += [*_started(masked, address, holder), pin]
        return holder

    def _without_reads(self, branch: ops.If) -> ops.If:
        """Its reads, such as a mask function's, move too, and are masked where it is not taken."""
        body: list[ops.Op] = []
        for op in branch.body:
            if _is_users_read(op, self._stored) and (
                holder := self._read_before_fetch(op, body, branch.condition != 0)
            ):
                waiting, arrived = _arrival(op, holder)  # or the compiler would sink the load into the branch again
                self._done += waiting
                op = passed_on("copy", op.register, arrived, op)
            body.append(op)
        return attrs.evolve(branch, body=tuple(body))


def with_user_reads_early(loop: ops.For, stored: set[Tensor]) -> list[ops.Op]:
    """What stands before the loop, and then the loop."""
    moved = _Round(loop, stored)
    return [*moved.before_loop, attrs.evolve(loop, body=moved.body)]
