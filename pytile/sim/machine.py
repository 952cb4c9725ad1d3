"""Runs one launch: each cluster in turn, with a generator for each role under a deterministic scheduler."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pytile.core.errors import DeadlockError, OutOfBoundsError, RaceError, SimulationError
from pytile.core.evaluation import evaluate
from pytile.core.index import Var
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import LdsBuffer, Tensor, is_slot_variable
from pytile.ir.walk import operands, walk
from pytile.sim.agents import Agents
from pytile.sim.clocks import Clocks
from pytile.sim.lds import Lds
from pytile.sim.mbarrier import Mbarrier
from pytile.sim.memory import GlobalMemory
from pytile.sim.observer import Observer
from pytile.sim.queues import Queue
from pytile.sim.threads import Active, Threads
from pytile.targets import Target


class Blocked(NamedTuple):
    """What a role yields when it cannot go on."""

    ready: Callable[[], bool]
    reason: Callable[[], str | None]


# An op, made ready to run. One that can block returns a generator.
Action = Callable[[Threads], Iterator[Blocked] | None]
Executor = Callable[[Any, "Machine"], Action]
EXECUTORS: dict[type, Executor] = {}


def executes(*kinds: type) -> Callable[[Executor], Executor]:
    def register(executor: Executor) -> Executor:
        EXECUTORS.update(dict.fromkeys(kinds, executor))
        return executor

    return register


class Cluster:
    def __init__(self, machine: "Machine", first_block: int) -> None:
        launch, agents = machine.launch, machine.agents
        self.clocks = Clocks(agents.per_block * launch.cluster, agents.per_warp, machine.barrier_count * launch.cluster)
        self.blocks = [Block(machine, self, first_block + rank, rank) for rank in range(launch.cluster)]
        self.arrived = 0  # at cluster barriers, over all time
        self._tasks: dict[Iterator[Blocked], Blocked | None] = {}

    def start(self, task: Iterator[Blocked]) -> Callable[[], bool]:
        """Schedules a role, and returns a test of whether it has ended."""
        self._tasks[task] = None
        return lambda: task not in self._tasks

    def run(self) -> None:
        while self._tasks:
            moved = False
            for task, blocked in list(self._tasks.items()):
                if blocked is None or blocked.ready():
                    moved, self._tasks[task] = True, next(task, None)
                    if self._tasks[task] is None:
                        del self._tasks[task]
            if not moved:
                reasons = filter(None, (blocked.reason() for blocked in self._tasks.values() if blocked))
                raise DeadlockError("\n  ".join(["deadlock: every role that is left waits for another.", *reasons]))


class Block:
    def __init__(self, machine: "Machine", cluster: Cluster, number: int, rank: int) -> None:
        self.cluster, self.clocks, self.number = cluster, cluster.clocks, number
        self.ids = tuple(int(index) for index in np.unravel_index(number, machine.grid, order="F"))
        self._name = f"block {self.ids if machine.grid[1] * machine.grid[2] > 1 else number}"
        self.lanes, self.warp_word = machine.target.warp_size, "wave" if machine.target.vendor == "amd" else "warp"
        self._agents = machine.agents
        # Within the cluster:
        self.first_agent, self.first_thread = machine.agents.per_block * rank, machine.launch.warps * self.lanes * rank
        self.agents = self.first_agent + np.arange(machine.agents.per_block)
        self.lds = Lds(machine.launch.lds_bytes, self)
        self.mbarriers: dict[tuple[LdsBuffer, int], Mbarrier] = {}
        self.queues: dict[str, Queue] = defaultdict(lambda: Queue(self.clocks.agents))

    def agents_of(self, active: Active) -> np.ndarray:
        return self._agents.of(active, self.first_agent)

    def agent_of(self, threads: np.ndarray) -> np.ndarray:
        """The agent of each of these threads of the block, numbered in the cluster."""
        agents: np.ndarray = self._agents.of_thread.take(threads) + self.first_agent
        return agents

    def who(self, thread: int, with_block: bool = True) -> str:
        return f"{self}, " * with_block + f"{self.warp_word} {thread // self.lanes}, lane {thread % self.lanes}"

    def check_exit(self) -> None:
        """LDS is gone once a block ends, so nothing may still be using it."""
        for name, queue in self.queues.items():
            if queue.operations:
                raise RaceError(
                    f"{queue.operations[0].origin}: {self} ends while this may still be using its LDS; commit it, "
                    f"and call lang.wait_group({name!r}) before the end, both in every thread that issued it."
                )
        for barrier in self.mbarriers.values():
            if barrier.remote and self.clocks.known[self.agents, barrier.column].max() < barrier.remote[0]:
                raise RaceError(
                    f"{barrier.remote[1]}: another block signals {barrier.name} of {self}, which may have ended by "
                    "then; let it wait for that phase, or call lang.cluster_sync(), before the end."
                )

    def __str__(self) -> str:
        return self._name


class Machine:
    def __init__(
        self,
        launch: Launch,
        target: Target,
        values: Mapping[Var, int],
        scalars: Mapping[str, float],
        memories: Mapping[Tensor, GlobalMemory],
        observer: Observer,
        executors: Mapping[type, Executor] = EXECUTORS,
    ) -> None:
        self.launch, self.target, self.scalars, self.memories = launch, target, scalars, memories
        self.observer, self._executors = observer, executors
        self.grid = tuple(int(evaluate(size, values)) for size in launch.grid)
        self.agents = Agents(launch, target.warp_size)
        every = list(walk(launch.body))
        self.barrier_count = sum(math.prod(op.buffer.shape) for op in every if isinstance(op, ops.InitBarriers))
        self.uses_async_proxy = any(isinstance(op, ops.BulkLoad | ops.BulkStore | ops.Wgmma) for op in every)
        self.wgmma_registers = {r for op in every if isinstance(op, ops.Wgmma) for r in (op.accumulator, op.a)}
        used = {v for op in every for value in operands(op) for v in getattr(value, "variables", ())}
        self.values: dict[Var, Any] = {v: np.arange(v.hi + 1)[None] for v in used if is_slot_variable(v)} | dict(values)
        self._kernel = self.prepare(launch.body)

    def prepare(self, body: Iterable[ops.Op]) -> Callable[[Threads], Iterator[Blocked]]:
        actions = [(op, self._executors[type(op)](op, self)) for op in body if not isinstance(op, ops.Comment)]
        observer = self.observer

        def run(threads: Threads) -> Iterator[Blocked]:
            for op, action in actions:
                try:
                    blocking = action(threads)
                except ZeroDivisionError:
                    raise SimulationError(f"{op.origin}: {threads.who()} divides an index by zero.") from None
                except OverflowError as error:
                    if isinstance(op, ops.Debug):
                        raise
                    raise OutOfBoundsError(f"{op.origin}: in {threads.who()}, {error}.") from None
                if blocking is not None:
                    yield from blocking
                if observer.keeps_timeline:
                    observer.after(op, threads)

        return run

    def run_cluster(self, first_block: int) -> None:
        cluster = Cluster(self, first_block)
        for block in cluster.blocks:
            values = self.values | dict(zip(self.launch.block_ids, block.ids))
            cluster.start(self._kernel(Threads(block, self.launch.name, 0, self.launch.warps, values)))
        try:
            cluster.run()
            for block in cluster.blocks:
                block.check_exit()
        finally:
            # Blocks and their records refer to each other, and the collector would let their arrays pile up.
            del cluster.clocks
            for block in cluster.blocks:
                del block.lds, block.clocks, block.mbarriers, block.queues
