"""Groups along K: batch g of the result sums over the K up to `ends[g]`, as an expert's weight gradient does.

A group's K may start and end anywhere, and a tile may hold nothing of its neighbours, not even to multiply it by 0. So
each operand is seen with the group's start as its batch, and the tiles are aligned with the group's end. The first one
then begins before 0, where any load brings zeros, and so does TMA, which could know nothing of an end.
"""

from collections.abc import Callable

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import INT32_MAX, Index, Var
from pytile.gemm.problem import GemmProblem
from pytile.gemm.regions import Batches, Region
from pytile.ir import ops
from pytile.lang.trace import emit
from pytile.lang.view import cut_short


def _from_any_start(view: lang.TensorView, length: Index) -> lang.TensorView:
    axes = lang.strided_axes(view)
    if axes is None or len(axes[1]) != 1 or len(axes[2]) != 1:
        raise SpecError(f"{view} is in groups along K, so its rows and its columns must each have one stride.")
    [rows], [depth] = axes[1:]
    starts = view.with_descriptor(lang.make_naive_tensor_descriptor(*zip(depth, rows, depth)))
    return cut_short(starts, (depth.length, rows.length, length))


class DepthRanges:
    def __init__(self, problem: GemmProblem, ends: lang.TensorView) -> None:
        count, m, n, self._total = problem.sizes
        self._ends = ends
        self._batches = Batches(problem.out, problem.sizes)
        self._length = Var("group_length", 0, INT32_MAX)
        self.each = [(m, n, None)]
        self.typical = (count, m, n, lang.ceil_div(self._total, lang.maximum(count, 1)))
        a, b = (_from_any_start(view, self._length) for view in (problem.a, problem.b))
        self.problem = attrs.evolve(problem, a=a, b=b, groups=self)

    def most(self, height: int, width: int) -> Index:
        return self._batches.most(height, width)

    def open(self, height: int, width: int) -> tuple[Index, Callable[[Index], Region]]:
        count, find_batch = self._batches.open(height, width)

        def find(tile: Index) -> Region:
            region = find_batch(tile)
            windows = [lang.make_tile_window(self._ends, (1,), (region.batch + at,)) for at in (-1, 0)]
            given_start, given_end = map(lang.to_index, [lang.load_tile(window) for window in windows])
            # Clamped, so that ends that fall or pass the last K can never lead outside an array.
            start = lang.let("start", lang.clip(given_start, 0, self._total))
            emit(ops.Let, self._length, lang.clip(given_end, start, self._total) - start)
            return region._replace(k=self._length, k_start=start)

        return count, find
