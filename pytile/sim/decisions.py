"""Checks what the passes decided for the target's instructions against what the ops mean.

The simulator computes with the meaning, and the GPU with the decision. A fault here is pytile's, and not the kernel's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytile.core.errors import OutOfBoundsError, RaceError, SimulationError
from pytile.core.evaluation import evaluator
from pytile.core.index import Evaluated, same
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.values import Access
from pytile.sim.machine import Machine
from pytile.sim.pattern import Pattern
from pytile.sim.queues import Finished
from pytile.sim.tables import Patterns, split
from pytile.sim.threads import Threads

# The hardware's limits are stated here again, so that a wrong one in a pass shows.
_BUFFER_BYTES = 1 << 30
_LEAST_HAZARDOUS_STORE_BYTES = 4
_BARRIERS = 16
_REPORT_IT = "This is a bug in pytile, and not in the kernel; please report it."


# ---- Values that the hardware holds once for a warp ----


def _first_dissenter(threads: Threads, value: Evaluated) -> int | None:
    """The row of an active thread whose value is not that of its warp's first active lane."""
    if not isinstance(value, np.ndarray) or len(value) == 1:
        return None
    by_warp = value.reshape(threads.warps, threads.block.lanes, -1)
    active = threads.active.mask.reshape(threads.warps, -1)
    leaders = by_warp[np.arange(threads.warps), active.argmax(1)]
    differs = active & (by_warp != leaders[:, None]).any(2)
    return int(differs.argmax()) if differs.any() else None


def check_scalar_index(op: ops.ReadIndex, threads: Threads, value: Evaluated) -> None:
    row = _first_dissenter(threads, value)
    if row is not None:
        raise SimulationError(
            f"{op.origin}: the index {op.variable.name!r} is taken from a wave's first lane, but {threads.who(row)} "
            f"has another value. {_REPORT_IT}"
        )


def check_warp_destination(origin: Origin, threads: Threads, pattern: Pattern, given: Evaluated) -> None:
    """A copy's instruction is `given` one LDS offset, and puts lane l's vector l vectors after it."""
    lanes = np.arange(threads.size)[:, None] % threads.block.lanes
    lands_at = np.broadcast_to(given + lanes * pattern.width, pattern.offsets.shape)
    astray = pattern.used & (lands_at != pattern.offsets)
    if astray.any():
        row, vector = np.argwhere(astray)[0].tolist()
        raise SimulationError(
            f"{origin}: the copy by {threads.who(row)} would land at element {lands_at[row, vector]} of its buffer, "
            f"and not at {pattern.offsets[row, vector]}. {_REPORT_IT}"
        )


# ---- Buffers ----


class _Parts(NamedTuple):
    """The two parts of a buffer's offset, over the active threads."""

    least_scalar: int
    least_of_lanes: int
    dissenter: int | None  # on the scalar, as `_first_dissenter` gives it


def _least(threads: Threads, value: Evaluated) -> int:
    table = np.atleast_2d(value)
    return int(table.min() if len(table) == 1 else table[threads.active.mask].min())


def _parts_of_tables(threads: Threads, tables: Sequence[Evaluated]) -> _Parts:
    scalar, of_lanes = tables
    return _Parts(_least(threads, scalar), _least(threads, of_lanes), _first_dissenter(threads, scalar))


class _PartsOf:
    """Finds them with no work on tables, where only the terms that all threads share have changed."""

    def __init__(self, access: Access) -> None:
        scalar, of_lanes = access.scalar_offset, access.offset - access.scalar_offset
        shared_scalar, rest_of_scalar = split(scalar)
        shared_of_lanes, rest_of_lanes = split(of_lanes)
        self._wholes = [evaluator(scalar), evaluator(of_lanes)]
        self._shared_scalar = evaluator(shared_scalar)
        self._shared_of_lanes = evaluator(shared_of_lanes)
        self._scalar_is_shared = same(rest_of_scalar, 0)
        self._of_rests = Patterns([rest_of_scalar, rest_of_lanes], _parts_of_tables)

    def __call__(self, threads: Threads, lowest: int) -> _Parts:
        """`lowest` is the least of the whole offsets."""
        scalar = self._shared_scalar(threads.values)
        if self._scalar_is_shared and not isinstance(scalar, np.ndarray):  # such as a loop's step
            return _Parts(scalar, lowest - scalar, None)
        of_lanes = self._shared_of_lanes(threads.values)
        if isinstance(scalar, np.ndarray) or isinstance(of_lanes, np.ndarray):
            return _parts_of_tables(threads, [whole(threads.values) for whole in self._wholes])
        rests = self._of_rests(threads)
        return _Parts(scalar + rests.least_scalar, of_lanes + rests.least_of_lanes, rests.dissenter)


def check_use_of_scalar_offset(origin: Origin, access: Access, writes: bool) -> None:
    if same(access.scalar_offset, 0):
        return
    name = access.memory.name
    if not access.buffered:
        fault = f"an access to {name} has a scalar offset, but goes through no buffer"
    elif not same(access.mask, 1) and not access.mask_parts:  # with which the scalar is cut to the buffer's size
        fault = f"a masked access to {name} has a scalar offset, which could wrap a masked lane round into the buffer"
    elif writes and access.vector_bytes >= _LEAST_HAZARDOUS_STORE_BYTES:
        fault = f"a store of {access.vector_bytes} bytes to {name} has a scalar offset, so LLVM may omit a wait state"
    else:
        return
    raise SimulationError(f"{origin}: {fault}. {_REPORT_IT}")


class BufferCheck:
    """One buffered access's. The hardware adds a scalar to each lane's own offset, and takes both as unsigned."""

    def __init__(self, origin: Origin, access: Access) -> None:
        self._origin = origin
        self._name = access.memory.name
        self._itemsize = access.memory.dtype.itemsize
        self._parts = None if same(access.scalar_offset, 0) else _PartsOf(access)

    def __call__(self, threads: Threads, lowest: int, span: int) -> None:
        """The access touches `span` elements from the offset `lowest` on."""
        start = lowest * self._itemsize
        stop = start + span * self._itemsize
        if start < 0 or stop > _BUFFER_BYTES:
            raise OutOfBoundsError(
                f"{self._origin}: {threads.block} reaches bytes {start} to {stop} of {self._name} through a buffer, "
                f"which holds only bytes 0 to {_BUFFER_BYTES}. {_REPORT_IT}"
            )
        if self._parts:
            self._check_parts(threads, self._parts(threads, lowest))

    def _check_parts(self, threads: Threads, parts: _Parts) -> None:
        if parts.dissenter is not None:
            raise SimulationError(
                f"{self._origin}: the scalar offset into {self._name} is taken from a wave's first lane, but "
                f"{threads.who(parts.dissenter)} has another value. {_REPORT_IT}"
            )
        for part, least in (("the scalar", parts.least_scalar), ("a lane's own", parts.least_of_lanes)):
            if least < 0:
                raise OutOfBoundsError(
                    f"{self._origin}: in {threads.block}, {part} part of the offset into {self._name} is {least}, "
                    f"which the hardware would wrap round. {_REPORT_IT}"
                )


# ---- Waits that count instructions ----


def copy_instructions(op: ops.AsyncCopy) -> Patterns[np.ndarray]:
    """Gives the number that each warp of the block surely issues: one for each vector that some lane of it copies."""

    def count(threads: Threads, tables: Sequence[Evaluated]) -> np.ndarray:
        (mask,) = tables
        used = Pattern(threads, op.destination, 0, mask).used.reshape(threads.warps, threads.block.lanes, -1)
        counts = np.zeros(threads.block.warps, np.int64)
        counts[threads.first_warp : threads.first_warp + threads.warps] = used.any(1).sum(1)
        return counts

    return Patterns([op.destination.mask], count)


def check_counted_wait(op: ops.WaitGroups, threads: Threads, in_flight: int, finished: list[Finished]) -> None:
    """The hardware leaves a warp's newest `in_flight` instructions running. None may be one that the wait is for."""
    block, queue = threads.block, threads.shared.queues[op.queue]
    for copy, agents in finished:
        issued_since = queue.instructions - copy.instructions
        if issued_since.min() >= in_flight:  # in every warp, whether or not it waits
            continue
        warps = (agents - block.first_agent) // block.clocks.per_warp
        newer = issued_since[warps]
        if newer.min() < in_flight:
            raise RaceError(
                f"{op.origin}: this wait is for the copy at {copy.origin}, but it leaves {in_flight} instructions in "
                f"flight, and {block}, {block.warp_word} {warps[newer.argmin()]} has issued only {newer.min()} since "
                f"that copy. {_REPORT_IT}"
            )


# ---- Roles ----


def check_barrier_number(op: ops.Barrier, threads: Threads, number: Evaluated | None) -> None:
    """The hardware's barrier must gather this team, and no other."""
    team = range(threads.first_warp, threads.first_warp + threads.warps)
    if number is None:
        fault = None if len(team) == 1 else "only a warp barrier"
    elif isinstance(number, np.ndarray) or not 0 <= number < _BARRIERS:
        fault = f"the barrier {op.number}, which is not one number below {_BARRIERS}"
    elif number == 0:
        fault = None if len(team) == threads.block.warps else "the whole block's barrier"
    else:
        owner = threads.shared.barrier_teams.setdefault(number, team)
        fault = None if owner == team else f"barrier {number}, which is that of warps {owner[0]} to {owner[-1]} too"
    if fault:
        raise SimulationError(
            f"{op.origin}: warps {team[0]} to {team[-1]} ({threads.name}) of {threads.block} are given {fault}. "
            f"{_REPORT_IT}"
        )


def check_register_move(role: ops.Role, machine: Machine) -> None:
    """One instruction can only raise a warp's registers, and the other only lower them."""
    if role.registers is None:
        return
    at_start = machine.target.registers_per_thread(machine.launch.warps * machine.launch.blocks_per_cu)
    goes_wrong_way = role.registers < at_start if role.raises_registers else role.registers > at_start
    if goes_wrong_way:
        raise SimulationError(
            f"{role.origin}: the role {role.name!r} would {'raise' if role.raises_registers else 'lower'} its "
            f"registers from {at_start} to {role.registers}. {_REPORT_IT}"
        )
