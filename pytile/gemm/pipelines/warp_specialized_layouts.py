"""What the cost of Hopper's pipeline needs to know of a kind of call's arrays."""

import functools
from typing import NamedTuple

from pytile import lang
from pytile.gemm.case import GemmCase
from pytile.gemm.pipelines.warp_specialized_tiles import has_promise


class Layouts(NamedTuple):
    runs_across_k: tuple[bool, ...]  # for A and B: it is contiguous along M or N
    has_taps: tuple[bool, ...]
    has_shared_batches: tuple[bool, ...]
    stores_in_bulk: bool
    epilogue_reads_matrices: bool  # and not only rows or columns
    is_gate_on_sums: bool  # the epilogue narrows the result, and reads no matrix
    phases: tuple[tuple[int, int], ...]  # the batch and K of each problem, if there are several and those are constants


def _repeats(view: lang.TensorView, axis: int) -> bool:
    """Whether it is known to see the same elements again along an axis."""
    axes = lang.strided_axes(view)
    return axes is not None and any(isinstance(stride, int) and stride == 0 for _, stride in axes[axis])


def _phases(case: GemmCase) -> tuple[tuple[int, int], ...]:
    sizes = [(problem.sizes[0], problem.sizes[3]) for problem in case.problems]
    known = tuple((batch, k) for batch, k in sizes if isinstance(batch, int) and isinstance(k, int))
    return known if len(known) == len(sizes) > 1 and not case.problem.is_grouped else ()


@functools.lru_cache(maxsize=16)
def layouts_of(case: GemmCase) -> Layouts:
    problem = case.problem
    is_as_released = has_promise(case.traits)  # which stored no group by TMA, and judged only the largest problem
    may_store_in_bulk = not (problem.is_grouped and is_as_released)
    reads_matrices = any(not _repeats(view, 1) and not _repeats(view, 2) for view in problem.inputs.values())
    return Layouts(
        runs_across_k=(lang.contiguous_axis(problem.a) == 0, lang.contiguous_axis(problem.b) == 0),
        has_taps=(lang.strided_axes(problem.a) is None, lang.strided_axes(problem.b) is None),
        has_shared_batches=(_repeats(problem.a, 0), _repeats(problem.b, 0)),
        stores_in_bulk=may_store_in_bulk and not lang.why_no_bulk_copy(problem.out, (16, 32)),
        epilogue_reads_matrices=reads_matrices,
        is_gate_on_sums=problem.column_parts > 1 and not reads_matrices,
        phases=() if is_as_released else _phases(case),
    )
