"""Draws problems of every operator at random: round sizes and odd ones, in any dtype and order of memory."""

import math
import random
from collections.abc import Callable

import torch
from problems import DIRECTIONS, Contraction, Conv, Grouped, Matmul, Permutation, Problem

# An H100's rough rates. They only keep the problems between a few microseconds and about a millisecond.
BYTES_A_SECOND = 3e12
PRODUCTS_A_SECOND = {"exact": 2.5e13, "tf32": 1.5e14, "narrow": 3.5e14}
SHORTEST, LONGEST = 3e-6, 1e-3
MOST_BYTES = 2**29


def fits(problem: Problem) -> bool:
    nbytes = problem.elements * getattr(torch, problem.dtype).itemsize
    rate = PRODUCTS_A_SECOND[problem.precision if problem.dtype == "float32" else "narrow"]
    return nbytes <= MOST_BYTES and SHORTEST <= max(nbytes / BYTES_A_SECOND, problem.products / rate) <= LONGEST


def _size(rng: random.Random, least: int, most: int, grains: tuple[int, ...] = (1, 8, 8, 64)) -> int:
    """Evenly by its logarithm, and then rounded to one of the grains, unless it is below that."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    grain = rng.choice(grains)
    return size if size < grain else round(size / grain) * grain


def _numbers(rng: random.Random) -> dict[str, str]:
    kinds = [("bfloat16", "exact"), ("float16", "exact"), ("float32", "exact"), ("float32", "tf32")]
    [(dtype, precision)] = rng.choices(kinds, [5, 3, 1, 1])
    return {"dtype": dtype, "precision": precision}


def _slack(rng: random.Random) -> int:
    return rng.choices([0, 1, 8, 64], [17, 1, 1, 1])[0]


def _layout(rng: random.Random) -> str:
    return rng.choices(["rc", "rr", "cr", "cc"], [4, 3, 2, 1])[0]


def matmul(rng: random.Random) -> Problem:
    grains = rng.choice([(8, 64), (8, 64), (1, 8, 64)])
    m, n, k = (_size(rng, 1, 2**17, grains) for _ in range(3))
    return Matmul((m, k), (k, n), _layout(rng), slack=_slack(rng), **_numbers(rng))


def matmul_of_bytes(rng: random.Random) -> Problem:
    """In the layout and the multiples that cuBLAS takes."""
    m, n, k = (_size(rng, 32, 2**14, (16,)) for _ in range(3))
    return Matmul((m, k), (k, n), dtype=rng.choice(["float8_e4m3fn", "int8"]))


def batched_matmul(rng: random.Random) -> Problem:
    batch = [_size(rng, 2, 2**17, (1, 8))] if rng.random() < 0.7 else [_size(rng, 2, 256, (1, 8)) for _ in range(2)]
    most = rng.choice([64, 2048, 2048])
    m, n, k = (_size(rng, 1, most) for _ in range(3))
    return Matmul((*batch, m, k), (*batch, k, n), _layout(rng), slack=_slack(rng), **_numbers(rng))


def matmul_with_one_weight(rng: random.Random) -> Problem:
    batch, m = _size(rng, 2, 2048, (1, 8)), _size(rng, 1, 2048, (1, 1, 8))
    n, k = (_size(rng, 16, 8192, (8, 64)) for _ in range(2))
    return Matmul((batch, m, k), (k, n), rng.choice(["rc", "rr"]), slack=_slack(rng), **_numbers(rng))


def grouped(rng: random.Random) -> Problem:
    """In bf16 and multiples of 8, as the peer takes nothing else."""
    groups, rows = _size(rng, 2, 256, (1, 8)), _size(rng, 16, 2**16, (1, 64))
    n, k = (_size(rng, 64, 8192, (8, 64)) for _ in range(2))
    return Grouped(groups, rows, n, k, skew=rng.choice([0, 0, 1]), layout=rng.choice("cr"))


def contraction(rng: random.Random) -> Problem:
    letters = iter("abcdefghij")
    counts = [rng.choice([0, 0, 1, 2]), rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2]), rng.choice([1, 1, 2])]
    batch, m, n, k = ([next(letters) for _ in range(count)] for count in counts)
    terms = [batch + m + k, batch + n + k, batch + m + n]
    a, b, result = ("".join(rng.sample(term, len(term))) for term in terms)
    sizes = {label: _size(rng, 2, 512, (1, 8, 8, 16)) for label in batch + m + n + k}
    return Contraction(f"{a},{b}->{result}", sizes, slack=_slack(rng), **_numbers(rng))


def _channels(rng: random.Random, kind: str) -> tuple[int, int, int]:
    """The channels, the filters and the groups."""
    if kind == "depthwise":
        channels = _size(rng, 8, 2048, (1, 8, 8, 32))
        return channels, channels * rng.choice([1, 1, 1, 2]), channels
    if kind == "grouped":
        groups, width = rng.choice([2, 3, 4, 8, 16, 32, 64]), rng.choice([2, 4, 8, 16, 24, 32, 48, 64])
        return groups * width, groups * width * rng.choice([1, 1, 2]), groups
    return _size(rng, 1, 1024, (1, 8, 8, 32)), _size(rng, 8, 1024, (1, 8, 8, 32)), 1


def convolution(rng: random.Random) -> Problem:
    [kind] = rng.choices(["dense", "depthwise", "grouped"], [3, 1, 1])
    [rank] = rng.choices([1, 2, 3], [1, 4, 1])
    order, direction, numbers = rng.choice(["first", "last"]), rng.choice(DIRECTIONS), _numbers(rng)
    while True:  # within the kind, so that the kinds that seldom fit are as common as the others
        c, k, groups = _channels(rng, kind)
        least, most = {1: (64, 16384), 2: (7, 256), 3: (4, 64)}[rank]
        size = tuple(_size(rng, least, most, (1, 1, 8)) for _ in range(rank))
        if rng.random() < 0.6:
            size = size[:1] * rank
        taps = rng.choice({1: [1, 3, 3, 4, 5, 7, 15, 31], 2: [1, 2, 3, 3, 3, 3, 5, 7], 3: [1, 2, 3, 3, 3]}[rank])
        stride = rng.choices([1, 2, 3, 4], [12, 6, 1, 1])[0]
        dilation = rng.choices([1, 2, 4], [8, 1, 1])[0] if taps > 1 else 1
        padding = rng.choices([dilation * (taps // 2), 0], [3, 1])[0]
        geometry = (size, (taps,) * rank, stride, padding, dilation, groups, order)
        problem = Conv(direction, _size(rng, 1, 256, (1, 8)), c, k, *geometry, slack=_slack(rng), **numbers)
        if min(problem.outputs) > 0 and fits(problem):
            return problem


def permutation(rng: random.Random) -> Problem:
    rank = rng.randint(2, 6)
    dtype = rng.choices(["int8", "float16", "float32", "float64"], [1, 5, 3, 1])[0]
    while True:
        shape = tuple(_size(rng, 2, 2 ** (40 // rank), (1, 1, 8, 32)) for _ in range(rank))
        problem = Permutation(shape, tuple(rng.sample(range(rank), rank)), dtype=dtype, slack=_slack(rng))
        if problem.axes != tuple(range(rank)) and fits(problem):
            return problem


SHARES: dict[Callable[[random.Random], Problem], int] = {
    matmul: 16,
    matmul_of_bytes: 3,
    batched_matmul: 10,
    matmul_with_one_weight: 5,
    grouped: 6,
    contraction: 14,
    convolution: 34,
    permutation: 12,
}


def draw(rng: random.Random) -> Problem:
    [kind] = rng.choices(list(SHARES), list(SHARES.values()))
    while not fits(problem := kind(rng)):
        pass
    return problem
