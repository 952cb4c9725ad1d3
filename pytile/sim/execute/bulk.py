"""TMA. A copy is made when it is issued; the checks see to it that nothing can tell."""

import numpy as np

from pytile.core.dtypes import F32, rounded_to_tf32
from pytile.core.errors import RaceError
from pytile.core.evaluation import evaluator
from pytile.ir import ops
from pytile.sim.execute.sync import find_mbarrier
from pytile.sim.machine import Action, Machine
from pytile.sim.ports.box import BoxPort, Copy, Im2colPort
from pytile.sim.threads import Threads, value_in_row


def load(op: ops.BulkLoad, machine: Machine) -> Action:
    port = Im2colPort(op, machine) if op.map.sweeps else BoxPort(op, machine)
    barrier_index = evaluator(op.barrier.index)

    def issue(threads: Threads, copy: Copy) -> None:
        index = value_in_row(barrier_index(threads.values), copy.row)
        footprint = port.footprint(threads, copy)
        own_barrier = find_mbarrier(threads, threads.shared, op.barrier.buffer, index, op.origin)
        box = port.read(threads, copy, own_barrier.current_phase).reshape(-1)
        if op.map.rounds_to_tf32:
            box = rounded_to_tf32(box.view(F32))
        pieces = box.view("V16")
        issuer = threads.active
        if issuer.count > 1:
            issuer = issuer.narrowed(np.arange(threads.size) == copy.row)
        receivers = threads.cluster.shared[: op.multicast] if op.multicast > 1 else [threads.shared]
        for receiver in receivers:
            barrier = find_mbarrier(threads, receiver, op.barrier.buffer, index, op.origin)
            receiver.lds.access(footprint, op.origin, threads.block, barrier.current_phase)
            receiver.lds.bytes.view("V16")[footprint.addresses // 16] = pieces
            barrier.deliver(threads.as_caller(issuer, op.origin), port.nbytes)

    def run(threads: Threads) -> None:
        if threads.active.count > threads.active.warps:
            raise RaceError(
                f"{op.origin}: {threads.active.count} threads each issue this bulk copy; put it under "
                "`with lang.when(lang.lane_id() == 0):`."
            )
        for copy in port.copies(threads):
            issue(threads, copy)

    return run


def store(op: ops.BulkStore, machine: Machine) -> Action:
    port = BoxPort(op, machine)

    def run(threads: Threads) -> None:
        lds = threads.shared.lds
        times = []
        for copy in port.copies(threads):
            footprint = port.footprint(threads, copy)
            times.append(lds.access(footprint, op.origin, threads.block).times)
            port.write(threads, copy, lds.bytes.view("V16").take(footprint.addresses // 16))
        threads.shared.queues["bulk"].issue(threads.agents, op.origin, times)

    return run
