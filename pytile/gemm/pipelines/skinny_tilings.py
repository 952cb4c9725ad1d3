"""The tilings of `GemmPipelineSkinny` that suit some sizes. There are thousands, so they are columns of arrays."""

import functools
import math

import numpy as np

from pytile.gemm.case import GemmCase
from pytile.gemm.pipelines.skinny_cost import registers
from pytile.gemm.pipelines.traffic import Dealt, Floats, Number, Sizes, Tilings, arrays_of

_BLOCK_WARPS = 4
_MOST_K_WARPS = 8
_FILLING_WARPS = 32  # on each compute unit, which are enough to hide the loads' latency
_MOST_SLOTS = {"m": 8, "n": 8, "k": 32}  # a thread's elements along each axis
_MOST_PRODUCTS = 512  # of a thread in a step, whose code is unrolled
_MOST_REGISTERS = 128


def powers_of_two(most: int) -> list[int]:
    return [1 << bit for bit in range(most.bit_length())]


@functools.lru_cache(maxsize=256)
def _shares(size: int, most_slots: int, vectors: frozenset[int], warp_size: int) -> Floats:
    """Ways to deal an axis to a warp's lanes: a row of repeats, lanes and run for each."""
    found = set()
    for lanes in powers_of_two(min(warp_size, 2 * size - 1)):
        exact = [math.ceil(size / (lanes * passes)) for passes in (1, 2, 3)]
        for slots in {*exact, *powers_of_two(most_slots)}:
            if slots <= most_slots and (slots < 2 * exact[0] or slots == 1):
                found |= {(slots // run, lanes, run) for run in (math.gcd(slots, vector) for vector in vectors)}
    return np.array(sorted(found), np.float64)


def _of_one_warp(case: GemmCase, sizes: Sizes) -> Tilings:
    """The lanes that M, N and K leave take further batches."""
    warp_size = case.target.warp_size
    shares = []
    for axis, most_slots in _MOST_SLOTS.items():
        vectors = frozenset(array.vector for array in arrays_of(case) if array.axes[0] == axis) or frozenset([1])
        shares.append(_shares(int(sizes[axis]), most_slots, vectors, warp_size))
    lanes = functools.reduce(np.multiply.outer, [each[:, 1] for each in shares])
    products = functools.reduce(np.multiply.outer, [each[:, 0] * each[:, 2] for each in shares])
    has_idle_lanes = lanes * (2 * sizes["batch"] - 1) < min(warp_size, lanes.max())
    kept = np.nonzero((lanes <= warp_size) & ~has_idle_lanes & (products <= _MOST_PRODUCTS))
    ones = np.ones(len(kept[0]))
    tilings = {"batch": Dealt(ones, ones, warp_size / lanes[kept], ones)}
    for axis, each, rows in zip(_MOST_SLOTS, shares, kept):
        repeats, own_lanes, run = each[rows].T
        tilings[axis] = Dealt(repeats, ones, own_lanes, run)
    return taken(tilings, np.flatnonzero(registers(case, tilings) <= _MOST_REGISTERS))


def taken(tilings: Tilings, columns: np.ndarray) -> Tilings:
    return {axis: Dealt(*(np.asarray(factor)[columns] for factor in dealt)) for axis, dealt in tilings.items()}


def _with_warps(tilings: Tilings, k_warps: Number, sizes: Sizes, order: list[str]) -> Tilings:
    """The block doubles along the first axis that it would not overhang by much, until it has its warps."""
    grown = {**tilings, "k": tilings["k"]._replace(warps=k_warps)}
    for _ in range(_BLOCK_WARPS.bit_length() - 1):
        lacks_warps = math.prod(dealt.warps for dealt in grown.values()) < _BLOCK_WARPS
        for axis in order:
            tiles = np.ceil(sizes[axis] / grown[axis].length)
            grows = lacks_warps & ((tiles % 2 == 0) | (tiles > 12))
            if axis == "batch":
                grows = grows & (k_warps == 1)
            grown[axis] = grown[axis]._replace(warps=grown[axis].warps * (1 + grows))
            lacks_warps = lacks_warps & ~grows
    return grown


def list_tilings(case: GemmCase, sizes: Sizes, units: int, may_split: bool) -> tuple[Tilings, Floats]:
    """And the `split_k` of each."""
    alone = _of_one_warp(case, sizes)

    # 1. Where the result has too few tiles, K is shared: by the warps of a block, and then by blocks too.
    warps = math.prod(np.ceil(sizes[axis] / alone[axis].length) for axis in ("batch", "m", "n"))
    ways = np.minimum(np.ceil(_FILLING_WARPS * units / warps), np.ceil(sizes["k"] / alone["k"].length))
    ways = np.where(alone["batch"].length == 1, ways, 1)
    k_warps = np.minimum(_MOST_K_WARPS, 2 ** np.floor(np.log2(ways)))
    split_k = np.where(may_split, np.floor(ways / k_warps), 1)
    whole, shared, split = np.arange(len(ways)), np.flatnonzero(k_warps > 1), np.flatnonzero(split_k > 1)
    tilings = taken(alone, np.concatenate([whole, shared, split]))
    k_warps = np.concatenate([np.ones(len(whole)), k_warps[shared], k_warps[split]])
    split_k = np.concatenate([np.ones(len(whole) + len(shared)), split_k[split]])

    # 2. The other warps follow the result's order in memory.
    _, _, out = arrays_of(case)
    return _with_warps(tilings, k_warps, sizes, list(dict.fromkeys([*out.axes, "batch"]))), split_k
