"""Scores the model's constants against measured times, and fits them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytile.explain.rates import Rates
from pytile.explain.survey import Survey
from pytile.explain.timing import start_seconds, time_launch

TOLERANCE = 0.25
OUTLIER = 0.15  # errors beyond this logarithm count for less and less
STIFFNESS = 0.15  # keeps a constant that the times say little about near where it started
NUDGE = 0.03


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


def fitted(timed: Sequence[Timed], start: Rates, steps: int = 5) -> Rates:
    """By Gauss-Newton steps on the constants' logarithms, with a robust weight for each case."""

    def rates_at(moves: np.ndarray) -> Rates:
        return Rates(*(np.array(start) * np.exp(moves)).tolist())

    moves, identity = np.zeros(len(start)), np.eye(len(start))
    for _ in range(steps):
        errors = log_errors(timed, rates_at(moves))
        slopes = np.array([log_errors(timed, rates_at(moves + NUDGE * unit)) - errors for unit in identity]).T / NUDGE
        weighted = slopes.T / (1 + (errors / OUTLIER) ** 2)
        moves -= np.linalg.solve(weighted @ slopes + STIFFNESS * identity, weighted @ errors + STIFFNESS * moves)
    return rates_at(moves)


def print_scores(timed: Sequence[Timed], rates: Rates) -> None:
    ratios = defaultdict(list)
    for each, error in zip(timed, log_errors(timed, rates)):
        ratios[each.group].append(math.exp(error))
    print("\n| Cases | Count | Within 25% | Median error | Estimate over time, least and most |\n|---|---|---|---|---|")
    for group, values in ratios.items():
        errors = np.abs(np.array(values) - 1)
        scores = f"{np.mean(errors <= TOLERANCE):.0%} | {np.median(errors):.0%} | {min(values):.2f}, {max(values):.2f}"
        print(f"| {group} | {len(values)} | {scores} |")
