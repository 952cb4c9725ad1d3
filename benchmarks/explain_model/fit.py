"""Scores the model's constants against measured times, and fits them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pytile.explain.rates import Rates
from pytile.explain.survey import Survey
from pytile.explain.timing import start_seconds, time_launch

TOLERANCE = 0.25
OUTLIER = 0.15  # errors beyond this logarithm count for less and less
STIFFNESS = 0.15  # keeps a constant that the times say little about near where it started
NUDGE = 0.03
# A fit would put this above the peak, to make up for the overlap of a GEMM's copies, which is unusually good.
NOT_FITTED = ("matrix_share",)
START = Rates(
    launch_seconds=4.5e-06,
    next_launch_seconds=2e-06,
    dispatch_cycles=1,
    memory_share=0.85,
    l2_bytes=40,
    l2_read_cost=0.7,
    contention_cycles=6,
    port_bytes=60,
    read_request_bytes=80,
    write_request_bytes=96,
    store_cost=1.3,
    short_store_cost=2,
    atomic_cost=4,
    unaligned_bulk_cost=1.3,
    line_cycles=1,
    spill_cycles=4,
    matrix_share=0.85,
    hopper_mma_share=0.6,
    index_cost=1.3,
    l2_latency=500,
    memory_latency=900,
    instruction_latency=2,
    block_latency=400,
    barrier_latency=50,
    shuffle_latency=25,
    warpgroup_drift=0.6,
    overlap=2.2,
)


class Timed(NamedTuple):
    group: str
    name: str
    seconds: float
    surveys: Sequence[Survey]

    def estimate(self, rates: Rates) -> float:
        launches = enumerate(self.surveys)
        return sum(start_seconds(number, rates) + time_launch(survey, rates).seconds for number, survey in launches)


def log_errors(timed: Sequence[Timed], rates: Rates) -> np.ndarray:
    return np.array([math.log(each.estimate(rates) / each.seconds) for each in timed])


def fitted(timed: Sequence[Timed], start: Rates = START, steps: int = 4) -> Rates:
    """By Gauss-Newton steps on the constants' logarithms, with a robust weight for each case."""

    names = [name for name in start._fields if name not in NOT_FITTED]

    def rates_at(moves: np.ndarray) -> Rates:
        return start._replace(**{name: getattr(start, name) * math.exp(move) for name, move in zip(names, moves)})

    moves, identity = np.zeros(len(names)), np.eye(len(names))
    for _ in range(steps):
        errors = log_errors(timed, rates_at(moves))
        slopes = np.array([log_errors(timed, rates_at(moves + NUDGE * unit)) - errors for unit in identity]).T / NUDGE
        weighted = slopes.T / (1 + (errors / OUTLIER) ** 2)
        moves -= np.linalg.solve(weighted @ slopes + STIFFNESS * identity, weighted @ errors + STIFFNESS * moves)
    return rates_at(moves)


def print_scores(estimates: Iterable[tuple[str, float, float]]) -> None:
    """Each case is its group, its time and its estimate."""
    ratios = defaultdict(list)
    for group, seconds, estimate in estimates:
        ratios[group].append(estimate / seconds)
    print("\n| Cases | Count | Within 25% | Median error | Estimate over time, least and most |\n|---|---|---|---|---|")
    for group, values in ratios.items():
        errors = np.abs(np.array(values) - 1)
        scores = f"{np.mean(errors <= TOLERANCE):.0%} | {np.median(errors):.0%} | {min(values):.2f}, {max(values):.2f}"
        print(f"| {group} | {len(values)} | {scores} |")
