"""Runs one launch. Each op is made ready once, as an action, and then the clusters run one after another."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, TypeVar, cast

import numpy as np

from pytile.core.errors import OutOfBoundsError, SimulationError
from pytile.core.evaluation import evaluate
from pytile.core.index import Evaluated, Expr, Var
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import Register, Tensor, is_slot_variable
from pytile.ir.walk import operands, walk
from pytile.sim.agents import Agents
from pytile.sim.block import Block
from pytile.sim.clocks import Clocks
from pytile.sim.cluster import Cluster, Task
from pytile.sim.memory import GlobalMemory
from pytile.sim.observer import Observer
from pytile.sim.releases import Releases
from pytile.sim.threads import Threads
from pytile.targets import Target

# An op, made ready to run. One that can block returns a generator.
Action: TypeAlias = Callable[[Threads], Task | None]
# Makes an op ready.
Executor: TypeAlias = Callable[[ops.Op, "Machine"], Action]
Executors: TypeAlias = Mapping[type[ops.Op], Executor]
_Op = TypeVar("_Op", bound=ops.Op)


def executor_of(kind: type[_Op], executor: Callable[[_Op, "Machine"], Action]) -> tuple[type[ops.Op], Executor]:
    """An entry of `Executors`. This is where mypy checks that the function takes that kind of op."""
    return kind, cast(Executor, executor)


def _slot_tables(launch: Launch) -> dict[Var, Evaluated]:
    """Each slot variable of the launch, as a row of all its values."""
    indices = [value for op in walk(launch.body) for value in operands(op) if isinstance(value, Expr)]
    variables = {variable for index in indices for variable in index.variables}
    return {variable: np.arange(variable.hi + 1)[None] for variable in variables if is_slot_variable(variable)}


class Machine:
    def __init__(
        self,
        launch: Launch,
        target: Target,
        host_values: Mapping[Var, int],
        scalars: Mapping[str, float],
        memories: Mapping[Tensor, GlobalMemory],
        observer: Observer,
        executors: Executors,
    ) -> None:
        self.launch = launch
        self.target = target
        self.host_values = host_values
        self.scalars = scalars
        self.memories = memories
        self.observer = observer
        self._executors = executors
        self.values: dict[Var, Evaluated] = {**_slot_tables(launch), **host_values}  # what every team starts with
        self.agents = Agents(launch, target.warp_size)
        self.releases = Releases(launch)
        self._clusters_run = 0
        self._grid = tuple(int(evaluate(size, host_values)) for size in launch.grid)

        every_op = list(walk(launch.body))
        self._mbarriers = sum(math.prod(op.buffer.shape) for op in every_op if isinstance(op, ops.InitBarriers))
        self.uses_async_proxy = any(isinstance(op, ops.BulkLoad | ops.BulkStore | ops.Wgmma) for op in every_op)
        wgmma_operands = [x for op in every_op if isinstance(op, ops.Wgmma) for x in (op.accumulator, op.a)]
        self.wgmma_registers = {x for x in wgmma_operands if isinstance(x, Register)}
        self._kernel = self.prepare(launch.body)

    def prepare(self, body: Iterable[ops.Op]) -> Callable[[Threads], Task]:
        actions = [(op, self._executors[type(op)](op, self)) for op in body if not isinstance(op, ops.Comment)]
        observer = self.observer

        def run(threads: Threads) -> Task:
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
        launch, agents = self.launch, self.agents
        ranks = range(launch.cluster)
        earlier = self._clusters_run if self.releases.orders_clusters else None
        clocks = Clocks(agents.per_block * len(ranks), agents.per_warp, self._mbarriers * len(ranks), earlier)
        stride = math.prod(self._grid[: launch.cluster_axis])
        blocks = [Block(first_block + rank * stride, rank, self._grid, self.target, agents, clocks) for rank in ranks]
        cluster = Cluster(blocks, launch.lds_bytes)
        for block in blocks:
            values = self.values | dict(zip(launch.block_ids, block.ids))
            cluster.start(self._kernel(Threads(cluster, block.rank, launch.name, 0, launch.warps, values)))
        cluster.run()
        clocks.retire()
        self._clusters_run += 1
