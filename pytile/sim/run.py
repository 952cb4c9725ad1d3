"""Simulates a whole program."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import pytile.sim.execute  # noqa: F401  (registers the executors)
from pytile.core.index import Var, evaluate
from pytile.ir.program import Program
from pytile.ir.values import Tensor
from pytile.sim.machine import Machine
from pytile.sim.memory import GlobalMemory
from pytile.sim.observer import Observer
from pytile.sim.options import Request
from pytile.sim.report import Report


def _aligned_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    raw = np.zeros(count * dtype.itemsize + 256, np.uint8)
    return raw[-raw.ctypes.data % 256 :][: count * dtype.itemsize].view(dtype)


def simulate(
    program: Program,
    name: str,
    values: Mapping[Var, int],
    scalars: Mapping[str, float],
    arrays: Mapping[Tensor, np.ndarray],
    output: Any,
    fresh: Collection[str],
    request: Request | None,
) -> Report | None:
    """Fills the arrays. `output` is what the call returns, and `fresh` names the arrays that were made for it."""
    observer = Observer(program.target, explains=request is not None)
    spaces = {s.tensor: _aligned_zeros(evaluate(s.elements, values), s.tensor.dtype) for s in program.workspaces}
    memories = {tensor: GlobalMemory(tensor, array) for tensor, array in {**arrays, **spaces}.items()}
    with np.errstate(all="ignore"):
        for launch in program.launches:
            machine = Machine(launch, program.target, values, scalars, memories, observer)
            for memory in memories.values():
                memory.start_launch()
            for first_block in range(0, math.prod(machine.grid), launch.cluster):
                machine.run_cluster(first_block)
    for memory in memories.values():
        memory.check_all_written()
    return Report(name, output) if request else None
