"""The one GEMM kernel: a partitioner's work items, through a pipeline, into a chain."""

from typing import Any

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import INT32_MAX, Index, same
from pytile.gemm.schedule import Schedule
from pytile.gemm.work import GemmWork, Problem
from pytile.ir.program import Limit
from pytile.lang.trace import ProgramTrace
from pytile.layout.descriptor import strided_axes


def _unmasked(view: lang.TensorView, *safe: bool) -> lang.TensorView:
    """The batch is always in range, and an axis along which the data repeats can do no harm."""
    axes = strided_axes(view.descriptor) or []
    repeats = [at for at, axis in enumerate(axes) if all(same(part.stride, 0) for part in axis)]
    is_input = view._memory.role == "input"  # type: ignore[union-attr]
    return view.in_bounds(
        0, *(1 + at for at, flag in enumerate(safe) if flag), *(at for at in repeats if is_input and at == 1)
    )


def trace_gemm(program: ProgramTrace, spec: Any, problem: Problem, compute_units: Index, name: str) -> None:
    """`spec` has every field filled in."""
    shape, traits, pipeline = spec.shape, spec.traits, spec.pipeline
    pads = (traits.pad_m, traits.pad_n, traits.pad_k)
    for axis, size, tile, pad in zip("mnk", problem.sizes[1:], shape.block_tile, pads):
        if not pad:
            reason = f"pad_{axis}=False promises that {axis.upper()} is a multiple of {tile}, but {{}} are left over."
            program.limits.append(
                Limit(size % tile, 0, f"{reason} Pass pad_{axis}=True, or leave it out and call the spec.")
            )
    # A cluster's last blocks may lie wholly below the result.
    m, n, k = not traits.pad_m and pipeline._cluster == 1, not traits.pad_n, not traits.pad_k
    arrays = {key: _unmasked(view, m, n) for key, view in problem.e.arrays.items()}
    result = attrs.evolve(problem.e, out=_unmasked(problem.e.out, m, n), arrays=arrays)
    problem = Problem(_unmasked(problem.a, m, k), _unmasked(problem.b, n, k), result)

    resident = compute_units * traits.blocks_per_cu if traits.persistent else None
    schedule = Schedule(problem.sizes, shape.block_tile, spec.partitioner, pipeline._cluster, resident)
    program.limits.append(
        Limit(schedule.items, INT32_MAX // 2, "the problem has {} tiles, too many to count; split it.")
    )
    is_chain = isinstance(spec.epilogue, ep.EpilogueChainer)
    chain = spec.epilogue if is_chain else pipeline._ready_made(spec.epilogue, shape, problem)
    work = GemmWork(problem, shape, traits, schedule, chain)
    with program.launch(name, schedule.grid, pipeline.launch_warps(shape), pipeline._cluster, traits.blocks_per_cu):
        pipeline(work)
    if not work._finished:
        raise SpecError(
            f"{type(pipeline).__name__} never stores its result; call work.finish(item, accumulator) for each item."
        )
