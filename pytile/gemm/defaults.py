"""Fills in the fields that a spec leaves open.

`Defaults.buckets` names all that the choice depends on, and `choose` sees only their rounded values, so the same call
always gets the same kernel. The problems have traced indices as their sizes.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import attrs
import numpy as np

from pytile import lang
from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.core.index import variables
from pytile.gemm import answers, fitting
from pytile.gemm.buckets import AXES, Buckets
from pytile.gemm.chooser import MENU_ROWS, MOST_KERNELS, Choice, GemmChooser
from pytile.gemm.copy_hints import FOLLOWING_BUCKET
from pytile.gemm.cost import later_launches_cycles
from pytile.gemm.folding import Fold
from pytile.gemm.offers import Given, OpenFields, pads_of
from pytile.gemm.partitioners import GemmSpatiallyLocalTilePartitioner, GemmTile1DPartitioner
from pytile.gemm.pipelines.builtin import is_built_in
from pytile.gemm.pipelines.traffic import FITTED, Fitted
from pytile.gemm.problem import GemmProblem, arguments_of, groups_of
from pytile.gemm.quantization import GemmQuantization, encoding_of
from pytile.gemm.realign import is_scattered
from pytile.gemm.result_runs import LONG_RUN, RUN_BUCKET, ResultRun, following_bucket, run_bucket
from pytile.gemm.rounding import Rounding
from pytile.gemm.schedule import why_unschedulable
from pytile.gemm.splitting import why_unsplittable
from pytile.gemm.ways import Realignable, liberties_of
from pytile.kernel.operator import Bucket
from pytile.lang.view import source_of, start_of, tensor_of
from pytile.layout.descriptor import memory_axes_of
from pytile.targets import Target

Values = tuple[tuple[str, int], ...]

# A weight's menu may have a fitted kernel for each of these M, and keeps a place or more for the usual ones.
_FEWEST_ROWS = (1, 2, 4)  # which the usual buckets do not tell apart
_FITTED_ROWS = (*_FEWEST_ROWS, 16, 64, 256, 1024, MENU_ROWS)
# Folded batches outgrow the menu, so it may have a place for the best kernel at each of these M.
_FOLDED_ROWS = (2**18, 3 * 2**13, 3 * 2**12)
_WORTH_A_PLACE = 0.95  # times the cycles of the menu's best
_SHORT_ONES, _LONG_ONES = 1, 2  # matrices that are folded into one, by whether each alone would get a menu
_MOST_CHOOSERS = 256
_choosers: dict[Hashable, GemmChooser] = {}


def _without_m(sizes: Mapping[str, int]) -> Values:
    return tuple((name, size) for name, size in sizes.items() if name != "m")


def _described(view: lang.TensorView) -> Hashable:
    """Equal for views that differ only in which objects their variables are."""
    indices = [start_of(view), *view.shape, *(index for axis in memory_axes_of(view.descriptor) for index in axis)]
    ranges = {(each.name, each.lo, each.hi, each.multiple) for index in indices for each in variables(index)}
    source = source_of(view)
    derivation = source and (source.nature, source.is_computed)
    return repr(tensor_of(view)), repr(view.descriptor), repr(start_of(view)), frozenset(ranges), derivation


def _described_side(side: GemmQuantization | None) -> Hashable:
    if side is None:
        return None
    return (
        side.block,
        encoding_of(side),
        side.zeros_dtype,
        *(each and _described(each) for each in (side.codes, side.exponents)),
    )


def _described_problem(problem: GemmProblem) -> Hashable:
    groups = groups_of(problem)
    views = [problem.a, problem.b, problem.out, *problem.arrays.values(), *problem.wide_arrays.values()]
    views += [each.view for each in arguments_of(problem).shaped.values()]
    columns = problem.column_parts, problem.is_in_halves, problem.slice_multiple
    parts = *map(_described_side, problem.quantization), *columns
    return *map(_described, views), parts, problem.precision, repr(problem.sizes), repr(groups.each if groups else None)


def _shared_chooser(given: Given, realignable: Realignable, target: Target) -> GemmChooser:
    key = (given, target, realignable.key, realignable.follows_result, *map(_described_problem, realignable.problems))
    return _choosers.get(key) or remember(_choosers, key, GemmChooser(given, realignable, target), _MOST_CHOOSERS)


def _chooser(spec: OpenFields, realignable: Realignable, target: Target) -> GemmChooser:
    """Raises all the reasons why the spec's fields cannot serve these problems."""
    given = Given.of(spec)
    reasons = why_unschedulable(spec, realignable.problems[0])
    reasons += why_unsplittable(spec.pipeline, spec.split_k, spec.partitioner)
    try:
        # Only the built-in pipelines are sure to be frozen, and to read nothing else. Others are asked anew each time.
        make = _shared_chooser if given.pipeline is None or is_built_in(given.pipeline) else GemmChooser
        chooser = make(given, realignable, target)
    except SpecError as error:
        reasons += error.reasons
    if reasons:
        raise SpecError(*reasons)
    return chooser


def _fields(
    spec: OpenFields, chooser: GemmChooser, choice: Choice, values: Mapping[str, int], units: int
) -> dict[str, object]:
    offer = chooser.offer_of(choice)
    shape, case = offer.shape, offer.case
    split_k = choice.kernel.split_k
    sizes = chooser.buckets.sizes(values, choice.m, units, offer.way)
    sizes = attrs.evolve(sizes, split_k=np.full(1, float(split_k)))
    pad_m, pad_n, pad_k = (
        not is_left_out if pad is None else pad
        for pad, is_left_out in zip(pads_of(case.traits), choice.kernel.unpadded)
    )
    partitioner = spec.partitioner or GemmSpatiallyLocalTilePartitioner(
        case.target.card.chiplets, answers.choose_band_rows(offer.pipeline, case, sizes)
    )
    return {
        "shape": shape,
        "pipeline": answers.fill_open_fields(offer.pipeline, shape, case, sizes, spec.epilogue),
        "partitioner": partitioner,
        "traits": attrs.evolve(case.traits, pad_m=pad_m, pad_n=pad_n, pad_k=pad_k),
        "split_k": split_k,
        "out_dtype": case.problem.out.dtype,
        "target": case.target.name,
    }


def _fitted_fields(kernel: Fitted, problem: GemmProblem, target: Target, realign: bool = False) -> dict[str, object]:
    return {
        "shape": kernel.shape,
        "pipeline": kernel.pipeline,
        "partitioner": GemmTile1DPartitioner(),
        "traits": attrs.evolve(fitting.TRAITS, realign=realign),
        "split_k": kernel.split_k,
        "out_dtype": problem.out.dtype,
        "target": target.name,
    }


@functools.lru_cache(maxsize=_MOST_CHOOSERS)
def _fitter(chooser: GemmChooser, may_split: bool, typical_run: int | None) -> fitting.Fitter:
    return fitting.Fitter(attrs.evolve(chooser.offers[0].case, problem=chooser.problem), may_split, typical_run)


@functools.lru_cache(maxsize=_MOST_CHOOSERS)
def _fitter_on_copies(chooser: GemmChooser, may_split: bool, typical_run: int | None) -> fitting.Fitter | None:
    return fitting.Fitter(chooser.gathering[0], may_split, typical_run) if chooser.gathering else None


@functools.lru_cache(maxsize=_MOST_CHOOSERS)
def _fitted_menu(
    chooser: GemmChooser, fitter: fitting.Fitter, others: Values, lengths: Values, rows: tuple[int, ...], units: int
) -> list[Fitted]:
    """The fitted kernels among the ten of one weight. `others` are the chooser's values, and `lengths` the sizes."""
    usual = chooser.least_cycles(dict(others), rows, units)
    found = [fitter.fit({**dict(lengths), "m": m}, units, cycles) for m, cycles in zip(rows, usual)]
    return list(dict.fromkeys(kernel._replace(cycles=0) for kernel in found if kernel))


@functools.lru_cache(maxsize=_MOST_CHOOSERS)
def _folded_menu(chooser: GemmChooser, others: Values, units: int, most_kernels: int) -> list[Choice]:
    """The kernels among the ten of one weight that are there for more rows than a menu is picked for."""
    usual = chooser.list_menu({**dict(others), "m": MENU_ROWS}, units, most_kernels)
    added: list[Choice] = []
    for rows in _FOLDED_ROWS:
        values = {**dict(others), "m": chooser.buckets.roundings["m"].largest(rows)}
        best = chooser.choose(values, units)
        own, *rest = chooser.estimate([best, *usual, *added], values, units)
        if own < _WORTH_A_PLACE * min(rest) and len(added) + 1 < most_kernels:
            added.append(best)
    return added


@functools.lru_cache(maxsize=64)
def _finer_rule(rounding: Rounding, longest: int) -> Callable[[int], int]:
    """It tells the sizes up to `longest` apart more finely, each within its usual bucket."""

    def rule(size: int) -> int:
        usual = rounding.largest(size)
        return min(usual, fitting.FITTED_SIZES.largest(size)) if size <= longest else usual

    return functools.lru_cache(maxsize=4096)(rule)


class _Chosen(NamedTuple):
    kernel: Choice | Fitted
    values: Mapping[str, int]  # the sizes in the usual buckets
    cycles: float  # of the largest problem, without starting the launch
    is_fitted_to_copies: bool = False


class Defaults:
    """The open fields of one spec, for one kind of call. With a `fold`, the problems are folded ones.

    `typical_run` is the value of `RUN_BUCKET`, once it is known.
    """

    def __init__(
        self, spec: OpenFields, realignable: Realignable, fold: Fold | None, target: Target, typical_run: int | None
    ) -> None:
        self._spec = spec
        self._problems = realignable.problems
        self._fold = fold
        self._target = target
        self._units = target.compute_units
        self._chooser = _chooser(spec, realignable, target)
        is_open, may_split = fitting.may_be_fitted(spec, self._problems, target), spec.split_k is None
        must_copy = spec.traits is not None and spec.traits.realign
        self._fitter = _fitter(self._chooser, may_split, typical_run) if is_open and not must_copy else None
        run_on_copies = LONG_RUN if realignable.follows_result else None
        self._fitter_on_copies = _fitter_on_copies(self._chooser, may_split, run_on_copies) if is_open else None

    @property
    def is_folded(self) -> bool:
        return self._fold is not None

    def list_copied(self) -> list[str]:
        """Those of "a", "b" and "out" that some choice copies."""
        copied = self._copied()
        if run := self._run_to_follow():
            copied.add({"m": "a", "n": "b"}[run.axis])
        return sorted(copied)

    def _copied(self) -> set[str]:
        ways = {offer.way for offer in self._chooser.offers}
        if self._fitter_on_copies and self._chooser.gathering:
            ways.add(self._chooser.gathering[1])
        return {name for way in ways for name in way.copied}

    def _run_to_follow(self) -> ResultRun | None:
        """Where an operand's copy may stand in for the result's. Both ways pad, so they have the same buckets."""
        problem, *others = self._problems
        if others or "out" not in self._copied() or not is_scattered(problem.out):
            return None
        run = ResultRun.of(problem)
        return run if run and run.axis in liberties_of(self._spec).axes else None

    def _run_buckets(self) -> dict[str, Bucket]:
        problem, buckets = self._problems[0], {}
        if self._fitter and is_scattered(problem.out) and (bucket := run_bucket(problem.out)):
            buckets[RUN_BUCKET] = bucket
        if run := self._run_to_follow():
            buckets[FOLLOWING_BUCKET] = following_bucket(run, problem)
        return {name: bucket for name, bucket in buckets.items() if not isinstance(bucket.size, int)}

    def buckets(self) -> dict[str, Bucket]:
        """All that `choose` depends on, of a call's sizes and strides."""
        own = Buckets(self._problems, self._chooser.largest, self._chooser.offers)  # the chooser's has other variables
        named = own.named | self._run_buckets()
        if self._fitter or self._fitter_on_copies:
            for axis in own.roundings.keys() & set(AXES):
                longest = _FEWEST_ROWS[-1] if axis == "m" and self._chooser.serves_one_weight else fitting.LONG
                named[axis] = Bucket(named[axis].size, _finer_rule(own.roundings[axis], longest))
        if fold := self._fold:
            is_short = (fold.length <= MENU_ROWS) if fold.axis == "m" else 0
            named["folded"] = Bucket(
                lang.where(fold.batches > 1, lang.where(is_short, _SHORT_ONES, _LONG_ONES), 0), None
            )
        return named

    def choose(self, sizes: Mapping[str, int]) -> dict[str, object]:
        """Every field of the spec. `sizes` has the rounded value of each of the `buckets`."""
        chosen = self._choose(sizes)
        if isinstance(chosen.kernel, Fitted):
            return _fitted_fields(chosen.kernel, self._problems[0], self._target, chosen.is_fitted_to_copies)
        return self._usual_fields(chosen.kernel, chosen.values, sizes)

    def estimate_cycles(self, sizes: Mapping[str, int]) -> float:
        """Of the whole call, with the fields of `choose`."""
        chosen = self._choose(sizes)
        cycles = chosen.cycles / self._chooser.share
        if isinstance(chosen.kernel, Choice):
            cycles += later_launches_cycles(self._chooser.offer_of(chosen.kernel))
        return cycles

    def _choose(self, sizes: Mapping[str, int]) -> _Chosen:
        # 1. The sizes as they are given, and in the usual buckets.
        chooser, fitter, units = self._chooser, self._fitter, self._units
        given = chooser.buckets.with_constants(sizes)
        lengths = {axis: given[axis] for axis in ("batch", *AXES)}
        values = given | {axis: rounding.largest(given[axis]) for axis, rounding in chooser.buckets.roundings.items()}
        if fitter and fitting.is_asked_for(self._spec):
            kernel = fitter.fit(lengths, units, math.inf)
            assert kernel is not None
            return _Chosen(kernel, values, kernel.cycles - FITTED.launch)

        # 2. One weight's kernels are few, however many batches are folded into its rows.
        outgrows_menu = sizes.get("folded") == _SHORT_ONES and values["m"] > MENU_ROWS
        on_menu = values | {"m": MENU_ROWS} if outgrows_menu else values
        has_menu = chooser.has_menu(on_menu)
        fitted_menu = self._fitted_menu(values, lengths) if has_menu else []
        most_kernels = MOST_KERNELS - len(fitted_menu)
        folded_menu = _folded_menu(chooser, _without_m(values), units, most_kernels) if has_menu and self._fold else []
        most_kernels -= len(folded_menu)

        # 3. The usual choice.
        if has_menu and outgrows_menu:
            choices = chooser.list_menu(on_menu, units, most_kernels) + folded_menu
        else:
            choices = [chooser.choose(values, units, most_kernels)]
        cycles = chooser.estimate(choices, values, units)
        usual = min(cycles)
        chosen = _Chosen(choices[cycles.index(usual)], values, usual)

        # 4. A fitted kernel, if it is better.
        kernel = None
        if fitter:
            kernel = (
                fitter.cheapest(fitted_menu, lengths, units, usual) if has_menu else fitter.fit(lengths, units, usual)
            )
        if fitter and kernel and self._fitter_on_copies:
            kernel = fitter.beside_copies(kernel, lengths, units, usual)
        if kernel:
            chosen = _Chosen(kernel, values, kernel.cycles - FITTED.launch)

        # 5. And one on copies of scattered arrays, if that is better still.
        if self._fitter_on_copies and (on_copies := self._fitter_on_copies.fit(lengths, units, usual)):
            total = on_copies.cycles + chooser.gathering_cycles(values, units)
            if total < (kernel.cycles if kernel else self._fitter_on_copies.bar(lengths, usual)):
                return _Chosen(on_copies, values, total - FITTED.launch, is_fitted_to_copies=True)
        return chosen

    def _fitted_menu(self, values: Mapping[str, int], lengths: Mapping[str, int]) -> list[Fitted]:
        if self._fitter is None:
            return []
        rows = (*_FITTED_ROWS, max(_FOLDED_ROWS)) if self._fold else _FITTED_ROWS
        return _fitted_menu(self._chooser, self._fitter, _without_m(values), _without_m(lengths), rows, self._units)

    def _usual_fields(self, choice: Choice, values: Mapping[str, int], sizes: Mapping[str, int]) -> dict[str, object]:
        if sizes.get("folded"):  # which pads a plan may leave out depends on the sizes as they were given
            choice = choice._replace(kernel=choice.kernel._replace(unpadded=(False, False, False)))
        return _fields(self._spec, self._chooser, choice, values, self._units)

    def list_candidates(self, sizes: Mapping[str, int]) -> Iterator[dict[str, object]]:
        """For the tuner: every field, for each candidate that the cost does not rule out. `sizes` are not rounded."""
        values = self._chooser.buckets.with_constants(sizes)
        is_asked = self._fitter is not None and fitting.is_asked_for(self._spec)
        for fitter in filter(None, (self._fitter, self._fitter_on_copies)):
            [usual] = [math.inf] if is_asked else self._chooser.least_cycles(values, [values["m"]], self._units)
            lengths = {axis: values[axis] for axis in ("batch", *AXES)}
            for kernel in fitter.rank(lengths, self._units, usual):
                yield _fitted_fields(kernel, self._problems[0], self._target, fitter is self._fitter_on_copies)
        if not is_asked:
            for choice in self._chooser.rank(values, self._units):
                yield self._usual_fields(choice, values, sizes)
