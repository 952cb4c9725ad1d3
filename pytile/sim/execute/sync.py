"""Barriers, fences and waits."""

import math
from collections.abc import Iterator

import numpy as np

from pytile.core.errors import DeadlockError, OutOfBoundsError, UninitializedError
from pytile.core.evaluation import evaluator
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.values import LdsBuffer
from pytile.sim.execute.registers import require_whole_warps
from pytile.sim.machine import Action, Block, Blocked, Machine, executes
from pytile.sim.mbarrier import Mbarrier
from pytile.sim.threads import Active, Threads


def _require_everyone(threads: Threads, op: ops.Op) -> None:
    if not threads.active.everyone:
        absent = int(threads.active.mask.argmin())
        raise DeadlockError(
            f"{op.origin}: {threads.who()} waits at this barrier for {threads.who(absent)}, which a branch or a loop "
            f"keeps away; only {threads.active.count} of {threads.size} threads arrive. Move the barrier out of it."
        )


@executes(ops.Barrier)
def _barrier(op: ops.Barrier, machine: Machine) -> Action:
    def warp(threads: Threads) -> None:
        require_whole_warps(threads, op, "a warp barrier")
        threads.block.clocks.warp_barrier(threads.agents)

    def role(threads: Threads) -> None:
        _require_everyone(threads, op)
        block = threads.block
        block.clocks.barrier(threads.agents, op.orders_global)
        if len(threads.agents) == block.clocks.agents and not machine.uses_async_proxy:
            block.lds.forget_finished()

    def cluster(threads: Threads) -> Iterator[Blocked]:
        _require_everyone(threads, op)
        group, size = threads.block.cluster, machine.launch.cluster
        group.arrived += 1
        goal = math.ceil(group.arrived / size) * size
        if group.arrived == goal:
            group.clocks.barrier(np.arange(group.clocks.agents), op.orders_global)
        yield Blocked(lambda: group.arrived >= goal, lambda: f"{op.origin}: {threads.block} waits for its cluster.")

    actions: dict[str, Action] = {"warp": warp, "role": role, "cluster": cluster}
    return actions[op.scope]


@executes(ops.Hint)
def _hint(op: ops.Hint, machine: Machine) -> Action:
    return lambda threads: _require_everyone(threads, op) if op.name == "s_barrier" else None


@executes(ops.Fence)
def _fence(op: ops.Fence, machine: Machine) -> Action:
    def proxy(threads: Threads) -> None:
        threads.block.clocks.proxy_fence(threads.agents)

    def wgmma(threads: Threads) -> None:
        threads.fenced = set(machine.wgmma_registers)

    return proxy if op.kind == "proxy" else wgmma


@executes(ops.Commit)
def _commit(op: ops.Commit, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        if op.queue == "wgmma":
            require_whole_warps(threads, op, "a commit of wgmma")
        threads.block.queues[op.queue].commit(threads.agents)

    return run


@executes(ops.WaitGroups)
def _wait_groups(op: ops.WaitGroups, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        block, agents = threads.block, threads.agents
        block.queues[op.queue].wait(agents, op.pending, block.clocks.now)
        if op.queue == "wgmma":  # the instruction makes a warp's lanes meet
            require_whole_warps(threads, op, "a wait for wgmma")
            block.clocks.warp_barrier(agents)

    return run


@executes(ops.InitBarriers)
def _init_barriers(op: ops.InitBarriers, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        for index in range(op.buffer.shape[0]):
            threads.block.mbarriers[op.buffer, index] = Mbarrier(
                f"{op.buffer.name}[{index}]", op.arrivals, threads, op.origin
            )

    return run


def find_barrier(threads: Threads, block: Block, buffer: LdsBuffer, index: int, origin: Origin) -> Mbarrier:
    if (buffer, index) in block.mbarriers:
        return block.mbarriers[buffer, index]
    use = f"{origin}: {threads.who()} uses {buffer.name}[{index}] of {block}"
    if not 0 <= index < buffer.shape[0]:
        raise OutOfBoundsError(f"{use}, but there are {buffer.shape[0]}; take the index modulo that.")
    raise UninitializedError(f"{use} before it is initialised; call lang.cluster_sync() after making the barriers.")


def _by_barrier(threads: Threads, *indices: object) -> Iterator[tuple[list[int], Active]]:
    """Groups the active threads by the values of some indices."""
    if not indices:
        yield [], threads.active
        return
    outer = threads.active
    for value, active in list(threads.each_active(indices[0])):
        threads.active = active
        groups = list(_by_barrier(threads, *indices[1:]))
        threads.active = outer
        yield from (([value, *rest], inner) for rest, inner in groups)


@executes(ops.Arrive)
def _arrive(op: ops.Arrive, machine: Machine) -> Action:
    indices = [evaluator(x) for x in (op.barrier.index, -1 if op.block is None else op.block)]

    def run(threads: Threads) -> None:
        blocks = threads.block.cluster.blocks
        for (index, rank), active in _by_barrier(threads, *(index(threads.values) for index in indices)):
            if op.block is not None and not 0 <= rank < len(blocks):
                raise OutOfBoundsError(
                    f"{op.origin}: {threads.who()} arrives in block {rank} of a cluster of {len(blocks)}."
                )
            block = threads.block if op.block is None else blocks[rank]
            barrier = find_barrier(threads, block, op.barrier.buffer, index, op.origin)
            barrier.signal(threads, active, op.origin, active.count, active.count * op.expect_bytes)

    return run


@executes(ops.WaitPhase)
def _wait_phase(op: ops.WaitPhase, machine: Machine) -> Action:
    indices = [evaluator(x) for x in (op.barrier.index, op.parity)]

    def blocked(threads: Threads, barrier: Mbarrier, parity: int) -> Blocked:
        def reason() -> str:
            return f"{op.origin}: {threads.who()} ({threads.name}) waits for {barrier.name}, and {barrier.state()}."

        return Blocked(lambda: barrier.is_open(parity), reason)

    def run(threads: Threads) -> Iterator[Blocked]:
        for (index, parity), active in _by_barrier(threads, *(index(threads.values) for index in indices)):
            barrier = find_barrier(threads, threads.block, op.barrier.buffer, index, op.origin)
            if not barrier.is_open(parity):
                yield blocked(threads, barrier, parity)
            barrier.pass_through(threads, active, op.origin)

    return run
