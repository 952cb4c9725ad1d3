"""How far a result's elements lie side by side in memory, where its batch, rows or columns merge several axes.

The kernel knows only which stride is 1. Whether another axis carries that run on is known at each call, so it is a
bucket: it decides the speed, and a plan still takes any strides.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pytile import lang
from pytile.core.index import Index, same
from pytile.gemm.problem import GemmProblem
from pytile.kernel.operator import Bucket
from pytile.layout.descriptor import StridedAxis

RUN_BUCKET = "result run"
LONG_RUN = 24  # elements, from which on stores are not told apart
_TOLD_APART = (1, 2, 3, 4, 6, 8, 12, 16, LONG_RUN)
_WORTH_FOLLOWING = 64  # bytes of a run
_MOST_JOINED = 2  # axes after the fastest


class ResultRun(NamedTuple):
    """The matrix axis that has the result's stride of 1."""

    axis: str  # "m" or "n"
    parts: Sequence[StridedAxis]  # the result's, in the kernel's order

    @classmethod
    def of(cls, problem: GemmProblem) -> "ResultRun | None":
        """None unless that axis merges several, and the same ones in the result and in its operand."""
        results = lang.strided_axes(problem.out)
        for at, (axis, operand) in enumerate((("m", problem.a), ("n", problem.b)), 1):
            own = lang.strided_axes(operand)
            if problem.is_grouped or results is None or own is None or not 1 < len(own[1]) == len(results[at]):
                continue
            are_alike = all(same(one.length, other.length) for one, other in zip(own[1], results[at]))
            if are_alike and any(same(part.stride, 1) for part in results[at]):
                return cls(axis, results[at])
        return None

    def in_results_order(self) -> Index:
        """Its elements, if the kernel took the axes as they lie in the result."""
        inner, *others = sorted(self.parts, key=lambda part: not same(part.stride, 1))
        run = inner.length
        for _ in others[:_MOST_JOINED]:
            longer = [lang.where(part.stride == run, run * part.length, run) for part in others]
            run = functools.reduce(lang.maximum, longer)
        return run


def _rounded_run(elements: int) -> int:
    return min(run for run in _TOLD_APART if run >= min(elements, LONG_RUN))


def run_bucket(out: lang.TensorView) -> Bucket | None:
    """The elements that lie side by side in the kernel's own order, along the batch, the rows or the columns."""
    for parts in lang.strided_axes(out) or []:
        if len(parts) > 1 and same(parts[-1].stride, 1):
            outer, inner = parts[-2:]
            return Bucket(inner.length * lang.where(outer.stride == inner.length, outer.length, 1), _rounded_run)
    return None


def following_bucket(run: ResultRun, problem: GemmProblem) -> Bucket:
    """1 if a copy of the operand in the result's order gives long runs, and is no larger than a copy of the result."""
    _, m, n, k = problem.sizes
    is_long = run.in_results_order() * problem.out.dtype.itemsize >= _WORTH_FOLLOWING
    return Bucket(lang.where(is_long, lang.where({"m": n, "n": m}[run.axis] >= k, 1, 0), 0), None)
