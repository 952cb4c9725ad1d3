"""Simulates a whole program, or the blocks of it that were asked for."""

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pytile.core.dtypes import DType, is_float
from pytile.core.evaluation import evaluate
from pytile.core.index import Var
from pytile.ir.program import Launch, Program
from pytile.ir.values import Tensor
from pytile.ir.walk import stored_tensors
from pytile.sim import finite
from pytile.sim.execute import EXECUTORS
from pytile.sim.machine import Executors, Machine
from pytile.sim.memory import GlobalMemory
from pytile.sim.observer import Observer
from pytile.sim.options import Request
from pytile.sim.progress import Progress
from pytile.sim.selection import all_clusters, clusters_of, element_at
from pytile.sim.survey import Surveyor

_WORKSPACE_ALIGNMENT = 256  # bytes


def _aligned_zeros(count: int, dtype: DType) -> np.ndarray:
    nbytes = count * dtype.itemsize
    raw = np.zeros(nbytes + _WORKSPACE_ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _WORKSPACE_ALIGNMENT
    return raw[start : start + nbytes].view(dtype)


class Simulation:
    """Without a request it keeps nothing for a report, which is how a plain call runs."""

    def __init__(
        self,
        program: Program,
        values: Mapping[Var, int],
        scalars: Mapping[str, float],
        arrays: Mapping[Tensor, np.ndarray],
        request: Request | None,
    ) -> None:
        self.program = program
        self._values = values
        self._scalars = scalars
        self._request = request
        self.observer = Observer(program.target, explains=request is not None)
        self.grids = {launch: tuple(int(evaluate(n, values)) for n in launch.grid) for launch in program.launches}
        # For each launch, the first block of each cluster that runs.
        self.chosen: dict[Launch, Sequence[int]] = dict.fromkeys(program.launches, ())

        self._memories = {tensor: GlobalMemory(tensor, array) for tensor, array in arrays.items()}
        for workspace in program.workspaces:
            array = _aligned_zeros(evaluate(workspace.elements, values), workspace.tensor.dtype)
            self._memories[workspace.tensor] = GlobalMemory(workspace.tensor, array)
        self._histories = {tensor: memory.history for tensor, memory in self._memories.items() if memory.history}
        # An input that is also passed as an output shares that output's history.
        by_place = {self._memories[tensor].place: history for tensor, history in self._histories.items()}
        for memory in self._memories.values():
            memory.history = memory.history or by_place.get(memory.place)

    def run(self, results: Sequence[str], fresh: Collection[str]) -> None:
        """Fills the arrays. `at` counts in the first of `results`; `fresh` names those made for this call."""
        request = self._request
        with np.errstate(all="ignore"):
            if request is None or (request.at is None and request.blocks is None):
                self._run_whole()
            else:
                self._run_part(request, results, fresh)

    def _run_whole(self) -> None:
        self.chosen = {launch: self._all_clusters(launch) for launch in self.program.launches}
        self._run_chosen()
        for memory in self._memories.values():
            memory.check_all_written()

    def _run_part(self, request: Request, results: Sequence[str], fresh: Collection[str]) -> None:
        named = {memory.name: memory for memory in self._memories.values()}
        self._choose(request, [named[name] for name in results])
        for name in fresh:
            array = named[name].array
            array[...] = np.nan if is_float(array.dtype) else 0
        self._run_chosen()

    def _run_chosen(self) -> None:
        checks_finite = self._request is not None and self._request.options.check_finite
        executors = finite.executors() if checks_finite else EXECUTORS
        for launch, clusters in self.chosen.items():
            machine = self._machine(self.observer, launch, executors)
            stored = stored_tensors(launch.body)
            for tensor, history in self._histories.items():
                history.start_launch(can_change=tensor in stored)
            has_timeline = self.observer.explains and launch is self.program.main
            # Each launch is timed by itself, as one's blocks may take a hundred times as long as another's.
            with Progress(launch.name, len(clusters)) as progress:
                for first_block in machine.releases.running_order(clusters):
                    self.observer.keeps_timeline = has_timeline and first_block == clusters[0]
                    machine.run_cluster(first_block)
                    progress.advance()

    def _choose(self, request: Request, results: Sequence[GlobalMemory]) -> None:
        """Works back from what was asked for, to the blocks of earlier launches that it depends on."""
        launches, main = self.program.launches, self.program.main
        unobserved = functools.partial(self._machine, Observer(self.program.target))
        surveyor = Surveyor(self._memories, unobserved)
        if request.at is not None:
            element = element_at(request.at, results)
            self.observer.followed = element
            surveyor.want(element.memory, np.array([element.offset]))
        else:
            launches = launches[: launches.index(main) + 1]
        for launch in reversed(launches):
            if request.at is None and launch is main:
                self.chosen[launch] = clusters_of(request.blocks, self.grids[launch], launch)
            else:
                self.chosen[launch] = surveyor.writers(launch, self._all_clusters(launch))
            if launch is not launches[0]:
                surveyor.want_inputs(launch, self.chosen[launch])

    def _all_clusters(self, launch: Launch) -> Sequence[int]:
        return all_clusters(self.grids[launch], launch)

    def _machine(self, observer: Observer, launch: Launch, executors: Executors) -> Machine:
        return Machine(launch, self.program.target, self._values, self._scalars, self._memories, observer, executors)
