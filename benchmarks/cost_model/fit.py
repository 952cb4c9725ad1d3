"""Fits the constants of Hopper's cost model to measured times, and scores them. It needs no GPU.

Usage: python benchmarks/cost_model/fit.py [file]

A problem's regret is the time of the model's choice among its measured tilings, over the fastest's, less 1.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
from cases import TIMES, Tiling, Times, candidates_of, read_times, weight_of
from problems import Conv, Grouped, Problem

import pytile as pt
from pytile.gemm.cost import summing_cycles
from pytile.gemm.pipelines import warp_specialized_cost as model
from pytile.gemm.pipelines.warp_specialized_constants import REFITTED, Constants

CYCLES_A_MICROSECOND = 1755
UNCOUNTED_MICROSECONDS = 4.5  # of a launch and its events, which are the same for every tiling
# Too few times bear on these, or none.
NOT_FITTED = {
    "plain_store_cycles",
    "lone_promotion_factor",
    "gate_cycles",
    "large_group_factor",
    "narrow_gate_factor",
    "odd_width_factor",
    "three_stages_factor",
    "narrow_boxes_factor",
    "flat_tile_factor",
    "turned_row_cycles",
}
FITTED = [field.name for field in attrs.fields(Constants) if field.name not in NOT_FITTED]
STIFFNESS = 0.3  # holds a constant that the times say little of near its present value
NUDGE = 0.02
DAMPINGS = (0, 0.02, 0.3, 5, 100)
ITERATIONS = 6
FOLDS = 3


class Series(NamedTuple):
    """One tiling, over problems that differ only in M."""

    tiling: Tiling
    kind: str
    case: pt.GemmCase
    sizes: pt.GemmSizes
    problems: list[int]  # their numbers
    microseconds: list[float]


def case_and_sizes(problem: Problem) -> tuple[pt.GemmCase, pt.GemmSizes]:
    """As a pipeline is told them."""
    seen = []

    class Listener(pt.GemmPipelineWarpSpecialized):
        def choose_band_rows(self, case, sizes):
            seen.append((case, sizes))
            return 1

    next(candidates_of(problem, shape=pt.TileGemmShape((64, 64, 64)), pipeline=Listener()))
    return seen[-1]


def kind_of(problem: Problem) -> str:
    if isinstance(problem, Conv):
        return "Convolutions"
    if isinstance(problem, Grouped):
        return "Groups"
    is_like_tokens = weight_of(problem) != problem and problem.a[0] <= 4096 and problem.dtype == "bfloat16"
    return "One weight, M up to 4096" if is_like_tokens else "Other products"


def list_series(times: Times) -> list[list[Series]]:
    """For each weight, and for each problem that has none."""
    numbers = {problem: number for number, problem in enumerate(times)}
    families: dict[tuple[Problem, str], list[Problem]] = {}
    for problem in times:
        families.setdefault((weight_of(problem), kind_of(problem)), []).append(problem)
    weights = []
    for (_, kind), problems in families.items():
        case, sizes = case_and_sizes(problems[0])
        weights.append([])
        for tiling in dict.fromkeys(tiling for problem in problems for tiling in times[problem]):
            own = [problem for problem in problems if tiling in times[problem]]
            exact = attrs.evolve(sizes, split_k=np.full(1, float(tiling.split_k)))
            if len(problems) > 1:
                m = np.array([problem.a[0] for problem in own], float)
                exact = attrs.evolve(exact, m=m, a_bytes=sizes.a_bytes / sizes.m * m)
            microseconds = [times[problem][tiling] for problem in own]
            weights[-1].append(Series(tiling, kind, case, exact, [numbers[each] for each in own], microseconds))
    return weights


class Data:
    def __init__(self, weights: list[list[Series]]) -> None:
        self.series = [series for weight in weights for series in weight]
        _, self.problems = np.unique(np.concatenate([series.problems for series in self.series]), return_inverse=True)
        self.microseconds = np.concatenate([series.microseconds for series in self.series])
        fastest = np.full(self.problems.max() + 1, np.inf)
        np.minimum.at(fastest, self.problems, self.microseconds)
        self.kinds = np.array([series.kind for series in self.series for _ in series.problems])
        self.regrets = self.microseconds / fastest[self.problems] - 1
        # A weight's many M count like 24 problems, and a tiling that is far from the fastest counts less.
        counts = [len({number for series in weight for number in series.problems}) for weight in weights]
        shares = [
            np.full(len(series.problems), min(1, 24 / count))
            for weight, count in zip(weights, counts)
            for series in weight
        ]
        self.importance = np.concatenate(shares) / (1 + (self.regrets / 0.3) ** 2)

    def predict(self, constants: Constants) -> np.ndarray:
        """Microseconds. If the constants are columns of several values, there is a row for each."""
        parts = []
        for tiling, _, case, sizes, *_ in self.series:
            promotes = case.dtype.name.startswith("float8")
            schedule = model.Schedule(tiling.cluster, tiling.pingpong, promotes, tiling.stream_a, tiling.stream_b)
            cycles = model.cycles(tiling.shape, schedule, case, sizes, constants) + summing_cycles(sizes, sizes.split_k)
            parts.append(cycles / model.share_of_largest(case))
        return np.concatenate(parts, axis=-1) / CYCLES_A_MICROSECOND + UNCOUNTED_MICROSECONDS

    def errors(self, constants: Constants) -> np.ndarray:
        """Only the order within a problem matters, so an error that all its tilings share is mostly forgiven."""
        errors = np.log(np.atleast_2d(self.predict(constants)) / self.microseconds)
        sums = np.array([np.bincount(self.problems, row * self.importance) for row in errors])
        shared = sums / np.bincount(self.problems, self.importance)
        return (errors - 0.7 * shared[:, self.problems]) * np.sqrt(self.importance)

    def regrets_of(self, constants: Constants) -> list[tuple[str, float]]:
        """Each problem's, with its kind."""
        order = np.lexsort((self.predict(constants), self.problems))
        _, firsts = np.unique(self.problems[order], return_index=True)
        return list(zip(self.kinds[order[firsts]], self.regrets[order[firsts]]))


def fit(data: Data) -> Constants:
    """Damped Gauss-Newton steps, in the logarithms of the constants."""

    starts = np.array([getattr(REFITTED, name) for name in FITTED], float)

    def errors_at(moves: np.ndarray) -> np.ndarray:
        """For each row of moves."""
        columns = (starts * np.exp(moves)).T[:, :, None]
        return np.hstack([data.errors(attrs.evolve(REFITTED, **dict(zip(FITTED, columns)))), STIFFNESS * moves])

    moves = np.zeros(len(FITTED))
    identity = np.eye(len(FITTED))
    for _ in range(ITERATIONS):
        errors, *nudged = errors_at(np.vstack([moves, moves + NUDGE * identity]))
        slopes = (np.array(nudged) - errors) / NUDGE
        steps = [np.linalg.solve(slopes @ slopes.T + damping * identity, -slopes @ errors) for damping in DAMPINGS]
        tried = moves + np.array(steps)
        moves = tried[np.square(errors_at(tried)).sum(axis=1).argmin()]
    values = starts * np.exp(moves)
    return attrs.evolve(REFITTED, **{name: float(f"{value:.3g}") for name, value in zip(FITTED, values)})


def show(name: str, regrets: list[tuple[str, float]]) -> None:
    for kind in sorted({kind for kind, _ in regrets}):
        own = np.array([regret for each, regret in regrets if each == kind])
        figures = " | ".join(f"{figure:.1%}" for figure in (own.mean(), np.percentile(own, 90), own.max()))
        print(f"| {name} | {kind} | {len(own)} | {figures} |", flush=True)


def main() -> None:
    path = Path(sys.argv[1]) if sys.argv[1:] else TIMES
    weights = list_series(read_times(path))
    everything = Data(weights)
    print(path.read_text().splitlines()[0], f"\n{len(everything.microseconds)} times\n")
    print("| Constants | Kind | Problems | Mean regret | 90th percentile | Worst |\n|---|---|---|---|---|---|")
    show("The present", everything.regrets_of(REFITTED))
    held_out = []
    for fold in range(FOLDS):
        constants = fit(Data([weight for at, weight in enumerate(weights) if at % FOLDS != fold]))
        held_out += Data(weights[fold::FOLDS]).regrets_of(constants)
    show("Fitted without those scored", held_out)
    constants = fit(everything)
    show("Fitted to all", everything.regrets_of(constants))
    changed = attrs.asdict(constants, filter=lambda field, value: value != field.default)
    print("\nREFITTED = Constants(", *(f"    {name}={value:g}," for name, value in changed.items()), ")", sep="\n")


if __name__ == "__main__":
    main()
