"""Simulates a whole program, or the blocks of it that were asked for."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

import pytile.sim.execute  # noqa: F401  (registers the executors)
from pytile.core.dtypes import is_float
from pytile.core.evaluation import evaluate
from pytile.core.index import Var
from pytile.ir.program import Launch, Program
from pytile.ir.values import Tensor
from pytile.ir.walk import stored_tensors
from pytile.sim import finite, survey
from pytile.sim.machine import EXECUTORS, Machine
from pytile.sim.memory import GlobalMemory
from pytile.sim.observer import Observer
from pytile.sim.options import Request
from pytile.sim.progress import Progress


def _aligned_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    raw = np.zeros(count * dtype.itemsize + 256, np.uint8)
    return raw[-raw.ctypes.data % 256 :][: count * dtype.itemsize].view(dtype)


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
        self.program, self._values, self._scalars, self._request = program, values, scalars, request
        self.observer = Observer(program.target, explains=request is not None)
        spaces = {s.tensor: _aligned_zeros(evaluate(s.elements, values), s.tensor.dtype) for s in program.workspaces}
        self._memories = {tensor: GlobalMemory(tensor, array) for tensor, array in {**arrays, **spaces}.items()}
        self._histories = {tensor: memory.history for tensor, memory in self._memories.items() if memory.history}
        by_place = {self._memories[tensor].place: history for tensor, history in self._histories.items()}
        for memory in self._memories.values():
            memory.history = memory.history or by_place.get(memory.place)
        self.grids = {launch: tuple(int(evaluate(n, values)) for n in launch.grid) for launch in program.launches}
        # For each launch, the first block of each cluster that runs.
        self.chosen: dict[Launch, Sequence[int]] = dict.fromkeys(program.launches, ())

    def _machine(self, launch: Launch, observer: Observer, executors: Mapping = EXECUTORS) -> Machine:
        return Machine(launch, self.program.target, self._values, self._scalars, self._memories, observer, executors)

    def run(self, results: Sequence[str], fresh: Collection[str]) -> None:
        """Fills the arrays. `at` counts in the first of `results`; `fresh` names those made for this call."""
        request, named = self._request, {memory.name: memory for memory in self._memories.values()}
        whole = request is None or (request.at is None and request.blocks is None)
        with np.errstate(all="ignore"):
            if request is None or whole:
                self.chosen = {launch: range(0, math.prod(grid), launch.cluster) for launch, grid in self.grids.items()}
            else:
                self._choose(request, [named[name] for name in results])
                for array in (named[name].array for name in fresh):
                    array[...] = np.nan if is_float(array.dtype) else 0
            executors = finite.executors() if request and request.options.check_finite else EXECUTORS
            with Progress(self.program.main.name, sum(map(len, self.chosen.values()))) as progress:
                for launch, firsts in self.chosen.items():
                    machine = self._machine(launch, self.observer, executors)
                    stored = stored_tensors(launch.body)
                    for tensor, history in self._histories.items():
                        history.start_launch(can_change=tensor in stored)
                    for first in firsts:
                        self.observer.keeps_timeline = (
                            request is not None and launch is self.program.main and first == firsts[0]
                        )
                        machine.run_cluster(first)
                        progress.advance()
        for memory in self._memories.values() if whole else ():
            memory.check_all_written()

    def _choose(self, request: Request, results: Sequence[GlobalMemory]) -> None:
        """Works back from what was asked for, to the blocks of earlier launches that it depends on."""
        launches, main = self.program.launches, self.program.main
        surveyor = survey.Surveyor(lambda launch, table: self._machine(launch, Observer(self.program.target), table))
        if request.at is not None:
            result, offset = self.observer.followed = survey.element(request.at, results)
            surveyor.want(result, np.array([offset]))
        else:
            launches = launches[: launches.index(main) + 1]
        for launch in reversed(launches):
            if request.at is None and launch is main:
                self.chosen[launch] = survey.clusters(request.blocks, self.grids[launch], launch.cluster)
            else:
                self.chosen[launch] = surveyor.writers(launch, range(0, math.prod(self.grids[launch]), launch.cluster))
            if launch is not launches[0]:
                surveyor.want_inputs(launch, self.chosen[launch])
