"""Atomic updates of any kind, with their old values and their order."""

import numpy as np

from pytile.core.errors import SimulationError
from pytile.ir import ops
from pytile.ir.values import LdsBuffer
from pytile.layout.distribution import TileDistribution, holder_of
from pytile.sim.machine import Action, Machine
from pytile.sim.pattern import Places
from pytile.sim.ports.global_memory import GlobalPort
from pytile.sim.ports.lds import LdsPort
from pytile.sim.ports.vectors import Combine
from pytile.sim.threads import Threads
from pytile.sim.touch import ORDERED

FUNCTIONS: dict[str, Combine] = {
    "atomic_add": np.add,
    "atomic_max": np.maximum,
    "atomic_min": np.minimum,
    "atomic_exchange": lambda old, new: new,
    "atomic_and": np.bitwise_and,
    "atomic_or": np.bitwise_or,
    "atomic_xor": np.bitwise_xor,
}


def _first_copies(holders: TileDistribution) -> np.ndarray:
    """For each thread, the row of the first that holds the same elements."""
    warps, lanes = np.indices((holders.warps, holders.lanes))
    warp, lane, _ = holder_of(holders, holders.coordinates(warps, lanes, 0))
    return np.broadcast_to(warp * holders.lanes + lane, warps.shape).ravel()


def _require_agreement(op: ops.Atomic, threads: Threads, first: np.ndarray, places: Places, values: np.ndarray) -> None:
    """Only the first copy makes the update, so another that meant something else would silently be lost."""
    bits = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    differs = ((places.offsets != places.offsets[first]) | (bits != bits[first])).any(1)
    if (astray := differs & threads.active.mask & threads.active.mask[first]).any():
        row = int(astray.argmax())
        raise SimulationError(
            f"{op.origin}: {threads.who(row)} holds a copy of an element of {threads.who(int(first[row]))}, and gives "
            "it another value or place. They make one update between them; for one in each thread, pass a tile with "
            "an element for each."
        )


def atomic(op: ops.Atomic, machine: Machine) -> Action:
    means = op.combine if op.order == "relaxed" else ORDERED
    port: LdsPort | GlobalPort
    if isinstance(op.access.memory, LdsBuffer):
        port = LdsPort(op.origin, op.access, machine, "updates", atomic=means)
    else:
        port = GlobalPort(op.origin, op.access, machine, "updates", means)
    first_copies = _first_copies(op.holders) if op.holders else None

    def run(threads: Threads) -> None:
        values = threads.read(op.register, op.origin)
        if first_copies is not None:
            _require_agreement(op, threads, first_copies, port.places(threads), values)
        old = port.update(threads, values, FUNCTIONS[op.combine])
        if op.old:
            threads.write(op.old, old, op.origin)
        if op.order != "relaxed":
            machine.releases.pass_through(op, threads, port.places(threads))

    return run
