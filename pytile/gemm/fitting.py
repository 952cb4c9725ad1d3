"""Kernels that are fitted to a short M, N or K, and whether one beats the usual choice.

The usual candidates are the same for all sizes. These are far too many for that, so they are listed for each bucket.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.gemm.case import GemmCase
from pytile.gemm.cost import SCATTERED_RUN_CYCLES
from pytile.gemm.elementwise import is_elementwise
from pytile.gemm.offers import agrees
from pytile.gemm.pipelines import traffic
from pytile.gemm.pipelines.preshuffle_parts import is_preshuffled
from pytile.gemm.pipelines.skinny import GemmPipelineSkinny, fit_skinny, skinny_blocks
from pytile.gemm.pipelines.small_tiles import fit_small_tiles, small_tile_blocks
from pytile.gemm.pipelines.traffic import Fitted
from pytile.gemm.problem import GemmProblem, arguments_of, is_plain
from pytile.gemm.rounding import Rounding
from pytile.gemm.settled import GemmFields
from pytile.gemm.shape import TileGemmTraits
from pytile.targets import Target

SHORT = 64  # the longest that a short size is
FITTED_SIZES = Rounding(grain=1, bits=3)  # 1 to 8, 10, 12, 14, 16, 20, 24, ...
LONG = 256  # past this, the usual buckets are as fine
TRAITS = TileGemmTraits(pad_m=True, pad_n=True, pad_k=True, transpose_c=False, persistent=False, blocks_per_cu=1)
_TINY_RUN_BYTES = 16  # under which stores were seen to take up to 18 times what traffic.py estimates
_MOST_TIMED = 6  # of each pipeline
_WORTH_TIMING = 1.6  # times the cycles of the usual choice

# A fitted kernel serves few sizes well, so it has to save this much.
_LEAST_SAVED_CYCLES = 1500
_LEAST_SAVED_SHARE = 0.03
_USUAL_SLOWDOWN = 1.2  # the usual pipelines were seen to take this much longer than they estimate
_LEAST_FILLING = 24  # of M, N and K, from which on Hopper's pipeline does not

Sizes = Mapping[str, int]
Search = Callable[[GemmCase, traffic.Sizes, int, bool], Iterator[Fitted]]


def is_asked_for(spec: GemmFields) -> bool:
    return type(spec.pipeline) is GemmPipelineSkinny and spec.pipeline == GemmPipelineSkinny()


def _takes_any_slices(spec: GemmFields, problem: GemmProblem, target: Target) -> bool:
    """An epilogue that looks across elements may rely on the usual tiles' size. A `ReduceOp` does not."""
    if not isinstance(spec.epilogue, ep.EpilogueChainer):
        return spec.epilogue is None or is_elementwise(ep.Default2DEpilogue(spec.epilogue), problem, target)
    ops = [ep.ElementwiseOp(op.fn or abs) if type(op) is ep.ReduceOp else op for op in spec.epilogue.ops]
    without_reductions = attrs.evolve(problem, e=attrs.evolve(arguments_of(problem), reductions={}))
    return is_elementwise(ep.EpilogueChainer(ops).with_sink(ep.Default2DEpilogue()), without_reductions, target)


def may_be_fitted(spec: GemmFields, problems: Sequence[GemmProblem], target: Target) -> bool:
    """Whether the spec leaves the whole tiling open, for one product of strided matrices."""
    problem, *others = problems
    if others or problem.is_grouped or None in map(lang.strided_axes, (problem.a, problem.b, problem.out)):
        return False
    if not is_plain(problem) or (is_preshuffled(problem.b) and not is_asked_for(spec)):  # whose rows lie in pieces
        return False
    is_open = spec.shape is None and spec.partitioner is None and spec.split_k in (None, 1)
    if not is_open or not agrees(TRAITS, spec.traits and attrs.evolve(spec.traits, realign=None)):
        return False
    return is_asked_for(spec) or (spec.pipeline is None and _takes_any_slices(spec, problem, target))


def _as_floats(sizes: Sizes) -> dict[str, float]:
    return {axis: float(max(1, size)) for axis, size in sizes.items()}


def _fitted_size(axis: str, size: int) -> int:
    """The batch and M tend to change from call to call, so a kernel serves a whole doubling of a long one."""
    if axis in ("batch", "m") and size > LONG:
        return 1 << round(math.log2(size))
    return FITTED_SIZES.largest(size)


class Fitter:
    """For one kind of call. `usual` is the usual choice's cycles; infinite asks for `GemmPipelineSkinny`."""

    def __init__(self, case: GemmCase, may_split: bool, result_run: int | None = None) -> None:
        if result_run is not None:
            case = traffic.CaseWithRun(**attrs.asdict(case, recurse=False), result_run=result_run)
        self._case = case
        self._may_split = may_split
        self._best_of = functools.lru_cache(maxsize=256)(self._find_best)

    def bar(self, sizes: Sizes, usual: float) -> float:
        """The cycles that a fitted kernel has to stay under."""
        if usual == math.inf:
            return usual
        if min(sizes[axis] for axis in "mnk") > SHORT or 0 in sizes.values():
            return 0
        slowdown = 1 if self._is_usual_estimated_well(sizes) else _USUAL_SLOWDOWN
        cycles = traffic.FITTED.launch + slowdown * traffic.with_memory(self._case, _as_floats(sizes), usual)
        return cycles * (1 - _LEAST_SAVED_SHARE) - _LEAST_SAVED_CYCLES

    def _is_usual_estimated_well(self, sizes: Sizes) -> bool:
        case = self._case
        are_tokens = sizes["batch"] == 1 and min(sizes["n"], sizes["k"]) > SHORT
        are_aligned = all(array.vector * array.itemsize == 16 for array in traffic.arrays_of(case))
        fills_tiles = are_aligned and min(sizes[axis] for axis in "mnk") >= _LEAST_FILLING
        return case.target.has("wgmma") and (are_tokens or fills_tiles or case.dtype.itemsize == 4)

    def _searches(self, sizes: Sizes, units: int, bar: float) -> Iterator[Search]:
        """Those that could find a kernel under the bar."""
        if bar > 0 and traffic.least_cycles(self._case, _as_floats(sizes), units, multiplies_out=True) < bar:
            yield fit_skinny
        if 0 < bar < math.inf and traffic.least_cycles(self._case, _as_floats(sizes), units, False) < bar:
            yield fit_small_tiles

    def _find_best(self, search: Search, sizes: tuple[tuple[str, int], ...], units: int) -> list[Fitted]:
        return list(itertools.islice(search(self._case, _as_floats(dict(sizes)), units, self._may_split), 1))

    def _cycles(self, kernel: Fitted, sizes: Sizes, units: int) -> float:
        lengths = _as_floats(sizes)
        if isinstance(kernel.pipeline, GemmPipelineSkinny):
            blocks = skinny_blocks(self._case, kernel.shape, kernel.pipeline, lengths)
        else:
            blocks = small_tile_blocks(self._case, kernel.shape, lengths)
        cycles = traffic.launch_cycles(self._case, blocks, lengths, kernel.split_k, units)
        return float(cycles + traffic.summing_cycles(lengths, kernel.split_k))

    def cheapest(self, kernels: Iterable[Fitted], sizes: Sizes, units: int, usual: float) -> Fitted | None:
        """Of kernels that may have been fitted to other sizes; None if none beats the usual choice."""
        bar = self.bar(sizes, usual)
        costed = [kernel._replace(cycles=self._cycles(kernel, sizes, units)) for kernel in kernels if bar > 0]
        return min((kernel for kernel in costed if kernel.cycles < bar), key=lambda kernel: kernel.cycles, default=None)

    def fit(self, sizes: Sizes, units: int, usual: float) -> Fitted | None:
        """None if nothing beats the usual choice."""
        rounded = tuple((axis, _fitted_size(axis, size)) for axis, size in sizes.items())
        searches = self._searches(sizes, units, self.bar(sizes, usual))
        kernels = [kernel for search in searches for kernel in self._best_of(search, rounded, units)]
        return self.cheapest(kernels, sizes, units, usual)

    def beside_copies(self, kernel: Fitted, sizes: Sizes, units: int, usual: float) -> Fitted | None:
        """With the cost of stores in tiny pieces, which only a copy avoids. None if the usual choice is then better."""
        *_, out = traffic.arrays_of(self._case)
        if not out.is_contiguous or out.longest_run * out.itemsize >= _TINY_RUN_BYTES:
            return kernel
        runs = sizes["batch"] * sizes["m"] * sizes["n"] / out.longest_run
        cycles = kernel.cycles + runs * SCATTERED_RUN_CYCLES / units
        return kernel._replace(cycles=cycles) if cycles < self.bar(sizes, usual) else None

    def rank(self, sizes: Sizes, units: int, usual: float) -> list[Fitted]:
        """For the tuner: each pipeline's best few, the cheapest first."""
        bar = _WORTH_TIMING * self.bar(sizes, usual)
        rankings = [
            search(self._case, _as_floats(sizes), units, self._may_split)
            for search in self._searches(sizes, units, bar)
        ]
        kernels = [kernel for ranking in rankings for kernel in itertools.islice(ranking, _MOST_TIMED)]
        return sorted((kernel for kernel in kernels if kernel.cycles < bar), key=lambda kernel: kernel.cycles)
