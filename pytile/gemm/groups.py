"""GEMMs of different sizes as one problem, whose views depend on variables that are set when a tile is found."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import INT32_MAX, Index, Var, bounds, multiple_of, same
from pytile.epilogue.reductions import Reduction
from pytile.gemm.problem import GemmProblem, arguments_of
from pytile.gemm.regions import Region
from pytile.ir import ops
from pytile.ir.program import Limit
from pytile.ir.values import Tensor
from pytile.lang.trace import ProgramTrace, add_limits, emit
from pytile.lang.view import cut_short, start_of, tensor_of

_ARGUMENT_BYTES = 4000  # that one launch may have
_BYTES_FOR_SIZES = 12  # of a group's M, N and K
_BYTES_FOR_ARRAY = 24  # of its address and strides
_MOST_GROUPS = 64  # in one launch; each adds to the compile time
_COUNTED_TOGETHER = 16  # groups whose ends are loaded at once; the count is the first to miss them in the cache
_SEARCHED_TOGETHER = 8


class _Start(NamedTuple):
    """A group's number, first tile and first row."""

    group: Index
    tile: Index
    top: Index


class _StartVariable:
    """A `_Start` that run-time loops and branches can change."""

    def __init__(self, name: str) -> None:
        self._parts = [lang.IndexVariable(0, f"{name}_{field}") for field in _Start._fields]

    def get(self) -> _Start:
        return _Start(*(lang.maximum(part.get(), 0) for part in self._parts))

    def set(self, start: _Start) -> None:
        for part, value in zip(self._parts, start):
            part.set(value)


class RowRanges:
    """Group g has the rows of A and of the result up to `ends[g]`, and B's batch g. Rows past the last have no K."""

    def __init__(self, problem: GemmProblem, ends: lang.TensorView, per_group: Collection[str]) -> None:
        """`per_group` names the epilogue's arrays whose batch is the group."""
        _, self._rows, self._n, self._k = problem.sizes
        self._ends = ends
        self._count = ends.shape[0]
        self._end = Var("group_end", 0, INT32_MAX)
        self._group = Var("group", 0, INT32_MAX) if per_group else None
        self.each = [(None, self._n, self._k)]
        groups = lang.maximum(self._count, 1)
        self.typical = (groups, lang.ceil_div(self._rows, groups), self._n, self._k)

        def own(name: str, view: lang.TensorView) -> lang.TensorView:
            batch, _, columns = view.shape
            if self._group is None or name not in per_group:
                return cut_short(view, (batch, self._end, columns))
            [(_, stride)], *_ = lang.strided_axes(view) or []
            from_its_own = attrs.evolve(view, start=self._group * stride)
            return cut_short(from_its_own, (batch - self._group, self._end, columns))

        whole = arguments_of(problem)
        block_rows = [each.keyword.block[0] for each in whole.shaped.values() if each.keyword.block]
        if (rows := max(whole.slice_multiple[0], *block_rows, 1)) > 1:
            raise SpecError(
                f"the epilogue works on blocks of {rows} rows, but a group may end within one; use blocks of one row."
            )
        result = attrs.evolve(
            whole,
            out=own("out", whole.out),
            arrays={name: own(name, view) for name, view in whole.arrays.items()},
            wide={name: own(name, view) for name, view in whole.wide.items()},
            shaped={name: each._replace(view=own(name, each.view)) for name, each in whole.shaped.items()},
            reductions={name: Reduction(name, own(name, each.view), None) for name, each in whole.reductions.items()},
        )
        self.problem = attrs.evolve(problem, e=result, groups=self)

    def most(self, height: int, width: int) -> Index:
        return (lang.ceil_div(self._rows, height) + self._count) * lang.ceil_div(self._n, width)

    def _run(self, first: _Start, length: int, height: int, n_tiles: Index) -> list[_Start]:
        """The starts of `length` groups from `first` on, and of the next. Their ends are loaded together."""
        windows = [lang.make_tile_window(self._ends, (1,), (first.group + later,)) for later in range(length)]
        ends = [lang.load_tile(window, self._rows) for window in windows]
        starts = [first]
        for given in ends:
            group, tile, top = starts[-1]
            # Clamped, so that ends that fall or pass the last row can never lead outside an array.
            end = lang.let("end", lang.maximum(lang.minimum(lang.to_index(given), self._rows), top))
            tiles = lang.ceil_div(lang.maximum(end - top, 0), height) * n_tiles
            starts.append(_Start(group + 1, lang.let("next_tile", tile + tiles), end))
        return starts

    def _count_tiles(self, height: int, n_tiles: Index) -> Index:
        reached = _StartVariable("counted")
        for _ in lang.range(0, self._count + 1, _COUNTED_TOGETHER, name="group"):
            reached.set(self._run(reached.get(), _COUNTED_TOGETHER, height, n_tiles)[-1])
        return reached.get().tile

    def open(self, height: int, width: int) -> tuple[Index, Callable[[Index], Region]]:
        n_tiles = lang.let("n_tiles", lang.ceil_div(self._n, width))
        # A block's tiles mostly rise, so each search goes on from the run of groups in which the last one ended.
        resumed = _StartVariable("resumed")

        def find(tile: Index) -> Region:
            with lang.when(tile < resumed.get().tile):
                resumed.set(_Start(0, 0, 0))
            reached, found, found_end = _StartVariable("reached"), _StartVariable("found"), lang.IndexVariable(0, "end")
            reached.set(resumed.get())
            for _ in lang.range(resumed.get().group, self._count + 1, _SEARCHED_TOGETHER, name="group"):
                first = reached.get()
                with lang.when(first.tile <= tile):
                    starts = self._run(first, _SEARCHED_TOGETHER, height, n_tiles)
                    for start, following in itertools.pairwise(starts):
                        with lang.when(start.tile <= tile):
                            found.set(start)
                            found_end.set(following.top)
                    resumed.set(first)
                    reached.set(starts[-1])
            group, first_tile, top = found.get()
            end = lang.maximum(found_end.get(), 0)
            emit(ops.Let, self._end, end)
            if self._group is not None:
                emit(ops.Let, self._group, group)
            m_tiles = lang.let("m_tiles", lang.maximum(lang.ceil_div(end - top, height), 1))
            number = lang.let("tile", lang.maximum(tile - first_tile, 0))
            k = lang.where(group < self._count, self._k, 0)
            return Region(number, m_tiles, n_tiles, k, top=top, b_batch=group)

        return self._count_tiles(height, n_tiles), find


def _picked(group: Index, values: Sequence[Index], first: int = 0) -> Index:
    """`values[group - first]`, by bisection."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return lang.where(
        group < first + half, _picked(group, values[:half], first), _picked(group, values[half:], first + half)
    )


def _row_and_column_strides(view: lang.TensorView) -> list[Index]:
    axes = lang.strided_axes(view)
    if axes is None or len(axes[1]) != 1 or len(axes[2]) != 1 or not same(start_of(view), 0):
        raise SpecError(
            f"{view} is an item of a list of groups, so its rows and its columns must each have one stride."
        )
    return [axes[1][0].stride, axes[2][0].stride]


class Listed:
    """Each group has arrays of its own, whose addresses, sizes and strides are all arguments of the launch."""

    def __init__(self, problems: Sequence[GemmProblem]) -> None:
        self.each = [problem.sizes[1:] for problem in problems]
        self.typical = (len(problems), *(lang.ceil_div(sum(sizes), len(problems)) for sizes in zip(*self.each)))
        self.limits: list[Limit] = []
        self._variables: list[tuple[Var, Sequence[Index]]] = []
        self._tensors: list[Tensor] = []
        m, n, k = (self._common(name, sizes) for name, sizes in zip("mnk", zip(*self.each)))
        self._m, self._n, self._k = m, n, k
        results = [arguments_of(problem) for problem in problems]
        first = results[0]
        result = attrs.evolve(
            first,
            out=self._view("out", [e.out for e in results], m, n),
            arrays={name: self._view(name, [e.arrays[name] for e in results], m, n) for name in first.arrays},
            reductions={
                name: Reduction(name, self._view(name, [e.reductions[name].view for e in results], m, n), None)
                for name in first.reductions
            },
        )
        a = self._view("a", [problem.a for problem in problems], m, k)
        b = self._view("b", [problem.b for problem in problems], n, k)
        self.problem = GemmProblem(a, b, result, self)

    def _common(self, name: str, values: Sequence[Index]) -> Index:
        """One index for each group's own: a variable, unless they are all the same."""
        if all(same(value, values[0]) for value in values):
            return values[0]
        lows, highs = zip(*map(bounds, values))
        if max(highs) > INT32_MAX:
            reason = f"{name} is {{}}, too long for a list; use Gemm."
            self.limits += [Limit(lang.abs(value), INT32_MAX, reason) for value in values]
        least, most = max(min(lows), -INT32_MAX), min(max(highs), INT32_MAX)
        variable = Var(name, least, most, math.gcd(*map(multiple_of, values)))
        self._variables.append((variable, values))
        return variable

    def _view(self, name: str, views: Sequence[lang.TensorView], rows: Index, columns: Index) -> lang.TensorView:
        among = tuple(tensor_of(view) for view in views)
        tensor = attrs.evolve(
            among[0],
            name=name,
            alignment=min(memory.alignment for memory in among),
            wide=any(memory.wide for memory in among),
            reversed=any(memory.reversed for memory in among),
            among=among,
        )
        self._tensors.append(tensor)
        each = [_row_and_column_strides(view) for view in views]
        strides = [self._common(f"{name}_stride{axis}", [own[axis] for own in each]) for axis in (0, 1)]
        return lang.TensorView(tensor, lang.make_naive_tensor_descriptor((1, rows, columns), (0, *strides)))

    def _counts(self, height: int, width: int) -> list[Index]:
        return [lang.ceil_div(m, height) * lang.ceil_div(n, width) for m, n, _ in self.each]

    def most(self, height: int, width: int) -> Index:
        return sum(self._counts(height, width))

    def open(self, height: int, width: int) -> tuple[Index, Callable[[Index], Region]]:
        starts: list[Index] = [0]
        for count in self._counts(height, width):
            starts.append(lang.let("start", starts[-1] + count))

        def find(tile: Index) -> Region:
            group = lang.let("group", sum(tile >= start for start in starts[1:-1]))
            for variable, values in self._variables:
                emit(ops.Let, variable, _picked(group, values))
            for tensor in self._tensors:
                emit(ops.Choose, tensor, group)
            number = lang.let("tile", lang.maximum(tile - _picked(group, starts[:-1]), 0))
            m_tiles, n_tiles = lang.ceil_div(self._m, height), lang.ceil_div(self._n, width)
            return Region(number, lang.let("m_tiles", m_tiles), lang.let("n_tiles", n_tiles), self._k)

        return starts[-1], find


def in_few_launches(
    problems: Sequence[GemmProblem], array_count: int, program: ProgramTrace | None
) -> list[GemmProblem]:
    """A problem for each run of groups that one launch can take. `array_count` is that of all the groups."""
    group_bytes = _BYTES_FOR_SIZES + _BYTES_FOR_ARRAY * array_count // len(problems)
    at_once = min(_MOST_GROUPS, _ARGUMENT_BYTES // group_bytes)
    launches = [Listed(problems[first : first + at_once]) for first in range(0, len(problems), at_once)]
    if program:
        add_limits(program, [limit for launch in launches for limit in launch.limits])
    return [launch.problem for launch in launches]
