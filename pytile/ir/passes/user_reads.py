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

from pytile.core.index import Index, Var, same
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


class _Round:
    """Each address's old ops stay where they are, and the compiler drops them."""

    def __init__(self, loop: ops.For, stored: set[Tensor]) -> None:
        self._stored, self._registers = stored, 0
        self._changing = {loop.variable, *(value for op in walk(loop.body) for value in written(op))}
        self._held: list[Register] = []  # what the round reads early
        self.first_fetch = next((at for at, op in enumerate(loop.body) if _is_pipelines_fetch(op)), len(loop.body))
        self.before_loop: list[ops.Op] = []
        self.before_fetch: list[ops.Op] = []

    def _move(self, load: ops.Load, before: Sequence[ops.Op], is_after_fetch: bool, condition: Index) -> ops.Op:
        """Returns what takes the load's place."""
        holder, address = holder_for(load, "early"), _address_of(load, before, self._stored)
        is_one_for_sure = load.register.slots == 1 and same(condition, 1)
        if is_one_for_sure and address and self._changing.isdisjoint(address.inputs):
            # It is settled there, or the wait for it would be in the loop.
            self.before_loop += [*_started(load, address, holder), passed_on("settle", holder, holder, load)]
            return passed_on("copy", load.register, holder, load)

        masked = attrs.evolve(load, access=attrs.evolve(load.access, mask=load.access.mask & condition))
        address = _address_of(masked, before[self.first_fetch :], self._stored)
        if not (is_after_fetch and address) or self._registers + count_registers(load) > _MOST_REGISTERS:
            return load
        self._registers += count_registers(load)
        self._changing.add(holder)
        self._held.append(holder)
        self.before_fetch += [
            *_started(masked, address, holder),
            ops.Hint("sched_barrier", ((0,),), origin=load.origin),
        ]
        return passed_on("copy", load.register, holder, load)

    def without_reads(self, body: Sequence[ops.Op]) -> list[ops.Op]:
        """Those in a branch, such as of a mask function, move too, and are masked where it is not taken."""
        done: list[ops.Op] = []
        for at, op in enumerate(body):
            is_after_fetch = at > self.first_fetch
            if _is_users_read(op, self._stored):
                op = self._move(op, done, is_after_fetch, 1)
            elif isinstance(op, ops.If):
                branch, earlier = list[ops.Op](), len(self._held)
                for inner in op.body:
                    if _is_users_read(inner, self._stored):
                        inner = self._move(inner, [*done, *branch], is_after_fetch, op.condition != 0)
                    branch.append(inner)
                # Otherwise the compiler would sink the loads into the branch again.
                done += [passed_on("settle", holder, holder, op) for holder in self._held[earlier:]]
                op = attrs.evolve(op, body=tuple(branch))
            done.append(op)
        return done


def with_user_reads_early(loop: ops.For, stored: set[Tensor]) -> list[ops.Op]:
    """What stands before the loop, and then the loop."""
    moves = _Round(loop, stored)
    body = moves.without_reads(loop.body)
    body[moves.first_fetch : moves.first_fetch] = moves.before_fetch
    return [*moves.before_loop, attrs.evolve(loop, body=tuple(body))]
