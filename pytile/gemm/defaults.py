"""Fills in the fields that a spec leaves open.

`buckets` names all that the choice depends on, and `choose` sees only their rounded values, so the same call always
gets the same kernel. The problems have traced indices as their sizes.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from pytile import lang
from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.core.index import variables
from pytile.gemm import answers
from pytile.gemm.buckets import Buckets
from pytile.gemm.chooser import Choice, GemmChooser
from pytile.gemm.offers import Given, OpenFields, pads_of
from pytile.gemm.partitioners import GemmSpatiallyLocalTilePartitioner
from pytile.gemm.pipelines.builtin import is_built_in
from pytile.gemm.problem import GemmProblem, groups_of
from pytile.gemm.schedule import why_unschedulable
from pytile.gemm.splitting import why_unsplittable
from pytile.gemm.ways import Realignable
from pytile.kernel.operator import Bucket
from pytile.lang.view import start_of, tensor_of
from pytile.layout.descriptor import memory_axes_of
from pytile.targets import Target

_MOST_CHOOSERS = 256
_choosers: dict[Hashable, GemmChooser] = {}


def _described(view: lang.TensorView) -> Hashable:
    """Equal for views that differ only in which objects their variables are."""
    indices = [start_of(view), *view.shape, *(index for axis in memory_axes_of(view.descriptor) for index in axis)]
    ranges = {(each.name, each.lo, each.hi, each.multiple) for index in indices for each in variables(index)}
    return repr(tensor_of(view)), repr(view.descriptor), repr(start_of(view)), frozenset(ranges)


def _described_problem(problem: GemmProblem) -> Hashable:
    groups = groups_of(problem)
    views = [problem.a, problem.b, problem.out, *problem.arrays.values()]
    return *map(_described, views), problem.precision, repr(problem.sizes), repr(groups.each if groups else None)


def _shared_chooser(
    given: Given, problems: Sequence[GemmProblem], realignable: Realignable, target: Target
) -> GemmChooser:
    key = (given, target, realignable.key, *map(_described_problem, problems))
    return _choosers.get(key) or remember(
        _choosers, key, GemmChooser(given, problems, realignable, target), _MOST_CHOOSERS
    )


def _chooser(
    spec: OpenFields, problems: Sequence[GemmProblem], realignable: Realignable, target: Target
) -> GemmChooser:
    """Raises all the reasons why the spec's fields cannot serve these problems."""
    given = Given.of(spec)
    reasons = why_unschedulable(spec, problems[0]) + why_unsplittable(spec.pipeline, spec.split_k, spec.partitioner)
    try:
        # Only the built-in pipelines are sure to be frozen, and to read nothing else. Others are asked anew each time.
        make = _shared_chooser if given.pipeline is None or is_built_in(given.pipeline) else GemmChooser
        chooser = make(given, problems, realignable, target)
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


def buckets(
    spec: OpenFields, problems: Sequence[GemmProblem], realignable: Realignable, target: Target
) -> dict[str, Bucket]:
    """All that `choose` depends on, of a call's sizes and strides."""
    chooser = _chooser(spec, problems, realignable, target)
    return Buckets(problems, chooser.largest, chooser.offers).named  # the chooser's own may have other variables


def choose(
    spec: OpenFields,
    problems: Sequence[GemmProblem],
    realignable: Realignable,
    sizes: Mapping[str, int],
    target: Target,
    units: int,
) -> dict[str, object]:
    """Every field of the spec. `sizes` has the rounded value of each of the `buckets`."""
    chooser = _chooser(spec, problems, realignable, target)
    values = chooser.buckets.with_constants(sizes)
    return _fields(spec, chooser, chooser.choose(values, units), values, units)


def candidates(
    spec: OpenFields,
    problems: Sequence[GemmProblem],
    realignable: Realignable,
    sizes: Mapping[str, int],
    target: Target,
    units: int,
) -> Iterator[dict[str, object]]:
    """For the tuner: every field, for each candidate that the cost does not rule out. `sizes` are not rounded."""
    chooser = _chooser(spec, problems, realignable, target)
    values = chooser.buckets.with_constants(sizes)
    return (_fields(spec, chooser, choice, values, units) for choice in chooser.rank(values, units))
