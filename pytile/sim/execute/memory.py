"""Loads and stores by threads, in LDS and in global memory."""

import attrs
import numpy as np

from pytile.ir import ops
from pytile.ir.values import LdsBuffer
from pytile.sim.clocks import NEVER
from pytile.sim.decisions import copy_instructions
from pytile.sim.execute.atomics import FUNCTIONS
from pytile.sim.execute.convergence import require_whole_warps
from pytile.sim.execute.copies import check_of_copies
from pytile.sim.machine import Action, Machine
from pytile.sim.observer import Observer
from pytile.sim.ports.global_memory import GlobalPort, Location, Locator
from pytile.sim.ports.lds import LdsPort
from pytile.sim.snapshots import Piece
from pytile.sim.threads import Threads


def load(op: ops.Load, machine: Machine) -> Action:
    port: LdsPort | GlobalPort
    if isinstance(op.access.memory, LdsBuffer):
        port = LdsPort(op.origin, op.access, machine, "reads")
    else:
        port = GlobalPort(op.origin, op.access, machine, "reads")

    def run(threads: Threads) -> None:
        if op.access.form != "vector":
            require_whole_warps(threads, op, "ldmatrix" if op.access.is_of_matrices else "a transposed read")
        threads.write(op.register, port.load(threads).view(op.register.dtype), op.origin)

    return run


def store(op: ops.Store, machine: Machine) -> Action:
    if isinstance(op.access.memory, LdsBuffer):
        return _store_to_lds(op, machine)
    return _store_to_global_memory(op, machine)


def _store_to_lds(op: ops.Store, machine: Machine) -> Action:
    port = LdsPort(op.origin, op.access, machine, "writes")
    check_copies = check_of_copies(op, port)

    def run(threads: Threads) -> None:
        if op.access.form != "vector":
            require_whole_warps(threads, op, "stmatrix")
        values = threads.read(op.register, op.origin)
        check_copies(threads, values)
        port.store(threads, values)

    return run


def _store_to_global_memory(op: ops.Store, machine: Machine) -> Action:
    if op.combine == "set":
        port = GlobalPort(op.origin, op.access, machine, "writes")
    else:
        port = GlobalPort(op.origin, op.access, machine, "updates", op.combine)
    check_copies = check_of_copies(op, port)

    def run(threads: Threads) -> None:
        values = threads.read(op.register, op.origin)
        check_copies(threads, values)
        if machine.observer.followed:
            _look_for_followed(op, "stored", port.locate(threads), threads, machine.observer)
        if op.combine == "set":
            port.store(threads, values)
        else:
            port.update(threads, values, FUNCTIONS[op.combine])

    return run


def async_copy(op: ops.AsyncCopy, machine: Machine) -> Action:
    # A lane with no place in LDS reads nothing.
    reads = attrs.evolve(op.source, mask=op.source.mask & op.destination.mask)
    source = GlobalPort(op.origin, reads, machine, "reads", "copy")
    destination = LdsPort(op.origin, op.destination, machine, "writes", "copy", op.warp_destination)
    instructions = copy_instructions(op) if machine.target.has("counted_waits") else None

    def run(threads: Threads) -> None:
        read_at = np.full_like(threads.block.clocks.now, NEVER)
        record = destination.store(threads, source.load(threads, read_at))
        if record:
            queue = threads.shared.queues["copy"]
            if instructions:
                queue.count(instructions(threads))
            queue.issue(record.footprint.agents + threads.block.first_agent, op.origin, [record.times, read_at])

    return run


def probe(op: ops.Probe, machine: Machine) -> Action:
    observer = machine.observer
    if not observer.explains:
        return lambda threads: None
    locate = Locator(op.access, machine)

    def run(threads: Threads) -> None:
        location = locate(threads)
        _look_for_followed(op, op.label, location, threads, observer)
        values = threads.peek(op.register, op.origin)
        observer.snapshot_pieces.add(op.label, Piece(location.memory, location.pattern, location.base, values))

    return run


def _look_for_followed(
    op: ops.Store | ops.Probe, label: str, location: Location, threads: Threads, observer: Observer
) -> None:
    """Notes which register holds the element that `at=` names, if one here does."""
    if observer.followed is None or observer.followed.memory is not location.memory:
        return
    places, used = location.element_places()
    holders = np.argwhere(used & (places == observer.followed.offset))
    if len(holders):
        row, slot = holders[0].tolist()
        observer.add_sighting(label, op, threads, row, slot)
