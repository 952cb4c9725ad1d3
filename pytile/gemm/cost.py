"""The cycles of a whole call: what the pipeline states for the main launch, and the launches before and after it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.errors import SpecError
from pytile.gemm import answers
from pytile.gemm.case import Floats, GemmCase, GemmSizes
from pytile.gemm.offers import Offer
from pytile.gemm.pipelines.single_role import SingleRolePipeline
from pytile.gemm.ways import Way

_LEAST_STEPS = 8  # that a split of K is worth
_SPLIT_WAVES = (1, 2)  # that a split is made to fill

# Rough figures from an H100, which are not refitted: every target's choices rest on them, and so do its pads.
_SUMMING_CYCLES = 7300  # for the second launch
_PARTIAL_SUM_BYTES = 8  # out and back
_PARTIAL_SUM_BYTES_A_CYCLE = 2500
_LATER_LAUNCH_CYCLES = 5000
_COPYING_CYCLES = 5000
_COPIED_BYTES_A_CYCLE = 1770

# Where copies are weighed, two pipelines' cycles have to compare with each other and with the copies'. These were
# fitted to contractions and convolutions on an H100.
_SINGLE_ROLE_SLOWDOWN = 1.5  # those pipelines' estimates only order their tiles, and leave memory out
# A compute unit's cycles, beyond those that a pipeline counts, for each access of a thread that a copy would widen.
_NARROW_LOAD_CYCLES = 0.17
_SCATTERED_LOAD_CYCLES = 0.6
SCATTERED_RUN_CYCLES = 3.2  # for each run that is stored


class Costs(NamedTuple):
    """Both are [offer, way to split K, M]. The first way is no split; one that is not worth trying repeats it."""

    split_k: Floats
    cycles: Floats


def summing_cycles(sizes: GemmSizes, split_k: Floats) -> Floats:
    traffic = _PARTIAL_SUM_BYTES * split_k * sizes.batch * sizes.m * sizes.n / _PARTIAL_SUM_BYTES_A_CYCLE
    return np.where(split_k > 1, _SUMMING_CYCLES + traffic, 0.0)


def later_launches_cycles(offer: Offer) -> float:
    """To start those of a call's other problems, such as a stride's phases. Hopper's pipeline counts them itself."""
    if not isinstance(offer.pipeline, SingleRolePipeline):
        return 0
    return (len(offer.case.problems) - 1) * _LATER_LAUNCH_CYCLES


def _result_bytes(case: GemmCase, sizes: GemmSizes) -> Floats:
    return sizes.m * (sizes.batch * sizes.n * case.problem.out.dtype.itemsize)


def copying_cycles(way: Way, case: GemmCase, sizes: GemmSizes) -> Floats:
    """Launches of their own, which read and write the arrays."""
    nbytes: dict[str, Floats | float] = {"a": sizes.a_bytes, "b": sizes.b_bytes, "out": _result_bytes(case, sizes)}
    written = sum(nbytes[name] * growth for name, growth in zip(way.copied, way.growth))
    return np.asarray(way.share * (way.launches * _COPYING_CYCLES + 2 * written / _COPIED_BYTES_A_CYCLE))


def _narrow_access_cycles(offer: Offer, sizes: GemmSizes) -> Floats:
    """What going without the copies adds to the main launch."""
    m, n, k = offer.shape.block_tile
    step = 0.0
    for rows, nbytes in zip((m, n), offer.way.narrow_loads):
        if nbytes == 0:
            step += rows * k * _SCATTERED_LOAD_CYCLES
        elif nbytes is not None:
            step += rows * k * offer.case.dtype.itemsize / nbytes * _NARROW_LOAD_CYCLES
    cycles = sizes.count_waves(offer.shape) * sizes.count_steps(offer.shape) * step
    runs = offer.way.stored * _result_bytes(offer.case, sizes) / offer.way.result_run
    return cycles + runs * (SCATTERED_RUN_CYCLES / sizes.compute_units)


def _weighed_cycles(offer: Offer, sizes: GemmSizes, stated: Floats) -> Floats:
    """Of the main launch, in the units of the copies' cycles."""
    if type(offer.pipeline).estimate_cycles is not SingleRolePipeline.estimate_cycles:
        return stated + _narrow_access_cycles(offer, sizes)
    computing = _SINGLE_ROLE_SLOWDOWN * stated + _narrow_access_cycles(offer, sizes)
    in_memory = (sizes.a_bytes + sizes.b_bytes + _result_bytes(offer.case, sizes)) / _COPIED_BYTES_A_CYCLE
    return np.hypot(computing, in_memory)


def _splits(offers: Sequence[Offer], sizes: GemmSizes) -> Floats:
    """[offer, way, M]: no split, and those that fill one wave and two, as far as each part keeps enough steps."""
    tile_m, tile_n, tile_k = np.array([offer.shape.block_tile for offer in offers], np.float64).T[:, :, None]
    cluster = np.array([[answers.cluster_size(offer.pipeline)] for offer in offers], np.float64)
    clusters = np.maximum(1, np.ceil(sizes.m / (tile_m * cluster)) * (sizes.batch * np.ceil(sizes.n / tile_n)))
    most = np.ceil(sizes.k / tile_k) // _LEAST_STEPS
    splits = np.ones((len(offers), 1 + len(_SPLIT_WAVES), len(sizes.m)))
    # Where more than two blocks share a compute unit, the larger split is the one that gives it them all.
    places = np.array([[sizes.compute_units * max(1, offer.chosen_blocks_per_cu / 2)] for offer in offers])
    for way, waves in enumerate(_SPLIT_WAVES, 1):
        splits[:, way] = np.maximum(1, np.minimum(most, np.floor(waves * places / (clusters * cluster))))
    for number, offer in enumerate(offers):
        if offer.split_k is not None:
            splits[number] = offer.split_k
    return splits


def estimate_splits(offers: Sequence[Offer], sizes: Mapping[Way, GemmSizes], split_k: Floats) -> Floats:
    """The cycles for a `split_k` that is [offer, way, M], or [offer, way, 1]."""
    cycles = np.empty((*split_k.shape[:2], len(sizes[offers[0].way].m)))
    is_split = split_k.max(axis=(1, 2)) > 1
    own_sizes = [
        attrs.evolve(sizes[offer.way], split_k=split_k[number]) if is_split[number] else sizes[offer.way]
        for number, offer in enumerate(offers)
    ]
    for number, offer in enumerate(offers):
        answers.estimate_cycles(offer.pipeline, offer.shape, offer.case, own_sizes[number], into=cycles[number])
    _check_cycles(offers, cycles)
    for number, offer in enumerate(offers):
        if offer.way.is_weighed:
            cycles[number] = _weighed_cycles(offer, own_sizes[number], cycles[number])
    cycles[is_split] += summing_cycles(sizes[offers[0].way], split_k[is_split])
    for number, offer in enumerate(offers):
        if offer.slowdown != 1:
            cycles[number] *= offer.slowdown
        if offer.way.launches:
            cycles[number] += copying_cycles(offer.way, offer.case, sizes[offer.way])
    return cycles


def estimate(offers: Sequence[Offer], sizes: Mapping[Way, GemmSizes]) -> Costs:
    """`sizes` has an entry for each offer's `way`."""
    split_k = _splits(offers, sizes[offers[0].way])
    return Costs(split_k, estimate_splits(offers, sizes, split_k))


def _check_cycles(offers: Sequence[Offer], cycles: Floats) -> None:
    is_sound = np.isfinite(cycles) & (cycles >= 0)
    if not is_sound.all():
        place = tuple(np.argwhere(~is_sound)[0])
        offer = offers[place[0]]
        raise SpecError(
            f"{type(offer.pipeline).__name__}.estimate_cycles gave {cycles[place]} for {offer.shape}, but cycles must "
            "be finite and not negative. To rule a shape out, leave it out of list_candidates."
        )
