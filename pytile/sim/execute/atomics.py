"""Atomic updates of any kind, with their old values and their order."""

import numpy as np

from pytile.ir import ops
from pytile.ir.values import LdsBuffer
from pytile.sim.execute.copies import check_of_copies
from pytile.sim.machine import Action, Machine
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


def atomic(op: ops.Atomic, machine: Machine) -> Action:
    means = op.combine if op.order == "relaxed" else ORDERED
    port: LdsPort | GlobalPort
    if isinstance(op.access.memory, LdsBuffer):
        port = LdsPort(op.origin, op.access, machine, "updates", atomic=means)
    else:
        port = GlobalPort(op.origin, op.access, machine, "updates", means)
    check_copies = check_of_copies(op, port)

    def run(threads: Threads) -> None:
        values = threads.read(op.register, op.origin)
        check_copies(threads, values)
        old = port.update(threads, values, FUNCTIONS[op.combine])
        if op.old:
            threads.write(op.old, old, op.origin)
        if op.order != "relaxed":
            machine.releases.pass_through(op, threads, port.places(threads))

    return run
