"""Barriers, fences and waits."""

import math

import numpy as np

from pytile.core.errors import OutOfBoundsError, UninitializedError
from pytile.core.evaluation import evaluator
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.values import LdsBuffer
from pytile.sim.cluster import Blocked, SharedState, Task
from pytile.sim.decisions import check_barrier_number, check_counted_wait
from pytile.sim.execute.convergence import require_whole_team, require_whole_warps
from pytile.sim.machine import Action, Machine
from pytile.sim.mbarrier import Mbarrier
from pytile.sim.threads import Threads


def barrier(op: ops.Barrier, machine: Machine) -> Action:
    number = None if op.number is None else evaluator(op.number)

    def of_warp(threads: Threads) -> None:
        require_whole_warps(threads, op, "a warp barrier")
        threads.block.clocks.warp_barrier(threads.agents)

    def of_role(threads: Threads) -> None:
        require_whole_team(threads, op)
        check_barrier_number(op, threads, number(threads.values) if number else None)
        agents, clocks = threads.agents, threads.block.clocks
        clocks.barrier(agents, op.orders_global)
        if len(agents) == clocks.agents and not machine.uses_async_proxy:
            threads.shared.lds.forget_finished()

    def of_cluster(threads: Threads) -> Task:
        require_whole_team(threads, op)
        cluster, clocks = threads.cluster, threads.block.clocks
        cluster.arrived += 1
        goal = math.ceil(cluster.arrived / machine.launch.cluster) * machine.launch.cluster
        if cluster.arrived == goal:
            clocks.barrier(np.arange(clocks.agents), op.orders_global)
        yield Blocked(lambda: cluster.arrived >= goal, lambda: f"{op.origin}: {threads.block} waits for its cluster.")

    def of_phase(threads: Threads) -> None:
        """All warps run in step here, so the first half is told of the second half's accesses one barrier late."""
        require_whole_team(threads, op)
        clocks, (early, late) = threads.block.clocks, np.split(threads.agents, 2)
        of_early, of_late = clocks.release_lds(early), clocks.release_lds(late)
        clocks.acquire(early, np.maximum(of_early, threads.shared.late_message))
        clocks.acquire(late, np.maximum(of_early, of_late))
        threads.shared.late_message = of_late

    actions: dict[str, Action] = {"warp": of_warp, "role": of_role, "cluster": of_cluster}
    return of_phase if op.is_staggered else actions[op.scope]


def stagger(op: ops.Stagger, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        require_whole_team(threads, op)
        clocks, (early, late) = threads.block.clocks, np.split(threads.agents, 2)
        if op.starts:
            threads.shared.lds.has_staggered_warps = True
            threads.shared.late_message = clocks.release_lds(late)
        else:
            clocks.acquire(early, threads.shared.late_message)

    return run


def hint(op: ops.Hint, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        if op.name == "s_barrier":
            require_whole_team(threads, op)

    return run


def pin(op: ops.Pin, machine: Machine) -> Action:
    return lambda threads: None


def fence(op: ops.Fence, machine: Machine) -> Action:
    def proxy(threads: Threads) -> None:
        threads.block.clocks.proxy_fence(threads.agents)

    def wgmma(threads: Threads) -> None:
        threads.fenced = set(machine.wgmma_registers)

    return proxy if op.kind == "proxy" else wgmma


def commit(op: ops.Commit, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        if op.queue == "wgmma":
            require_whole_warps(threads, op, "a commit of wgmma")
        threads.shared.queues[op.queue].commit(threads.agents)

    return run


def wait_groups(op: ops.WaitGroups, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        agents, clocks = threads.agents, threads.block.clocks
        finished = threads.shared.queues[op.queue].wait(agents, op.pending, clocks.now)
        if op.instructions:
            check_counted_wait(op, threads, op.instructions, finished)
        if op.queue == "wgmma":  # the instruction makes a warp's lanes meet
            require_whole_warps(threads, op, "a wait for wgmma")
            clocks.warp_barrier(agents)

    return run


def init_barriers(op: ops.InitBarriers, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        maker = threads.as_caller(threads.active, op.origin)
        for index in range(op.buffer.shape[0]):
            earlier = threads.shared.mbarriers.get((op.buffer, index))
            barrier = Mbarrier(f"{op.buffer.name}[{index}]", op.arrivals, maker, earlier)
            threads.shared.mbarriers[op.buffer, index] = barrier

    return run


def retire_barriers(op: ops.RetireBarriers, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        caller = threads.as_caller(threads.active, op.origin)
        for index in range(op.buffer.shape[0]):
            find_mbarrier(threads, threads.shared, op.buffer, index, op.origin).retire(caller)

    return run


def find_mbarrier(threads: Threads, owner: SharedState, buffer: LdsBuffer, index: int, origin: Origin) -> Mbarrier:
    if (buffer, index) in owner.mbarriers:
        return owner.mbarriers[buffer, index]
    use = f"{origin}: {threads.who()} uses {buffer.name}[{index}] of {owner.block}"
    if not 0 <= index < buffer.shape[0]:
        raise OutOfBoundsError(f"{use}, but there are {buffer.shape[0]}; take the index modulo that.")
    raise UninitializedError(f"{use} before it is initialised; call lang.cluster_sync() after making the barriers.")


def arrive(op: ops.Arrive, machine: Machine) -> Action:
    index_of = evaluator(op.barrier.index)
    rank_of = None if op.block is None else evaluator(op.block)

    def run(threads: Threads) -> None:
        blocks = threads.cluster.shared
        ranks = threads.block.rank if rank_of is None else rank_of(threads.values)
        for (index, rank), active in threads.grouped_by(index_of(threads.values), ranks):
            if not 0 <= rank < len(blocks):
                raise OutOfBoundsError(
                    f"{op.origin}: {threads.who()} arrives in block {rank} of a cluster of {len(blocks)}."
                )
            mbarrier = find_mbarrier(threads, blocks[rank], op.barrier.buffer, index, op.origin)
            mbarrier.arrive(threads.as_caller(active, op.origin), active.count, active.count * op.expect_bytes)

    return run


def wait_phase(op: ops.WaitPhase, machine: Machine) -> Action:
    index_of = evaluator(op.barrier.index)
    parity_of = evaluator(op.parity)

    def blocked(threads: Threads, mbarrier: Mbarrier, parity: int) -> Blocked:
        def reason() -> str:
            return f"{op.origin}: {threads.who()} ({threads.name}) waits for {mbarrier.name}, and {mbarrier.state()}."

        return Blocked(lambda: mbarrier.is_open(parity), reason)

    def run(threads: Threads) -> Task:
        for (index, parity), active in threads.grouped_by(index_of(threads.values), parity_of(threads.values)):
            mbarrier = find_mbarrier(threads, threads.shared, op.barrier.buffer, index, op.origin)
            if not mbarrier.is_open(parity):
                yield blocked(threads, mbarrier, parity)
            mbarrier.pass_through(threads.as_caller(active, op.origin))

    return run
