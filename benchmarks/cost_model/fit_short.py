"""Fits the constants of pytile/gemm/pipelines/traffic.py to measured times, and scores them. It needs no GPU.

Usage: python benchmarks/cost_model/fit_short.py

A row of short_h100.csv is one kernel on one problem. Its `lanes` are empty for a small tile of `GemmPipelineV1`.
"""

import csv
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pytile as pt
from pytile.gemm.offers import Given, case_of
from pytile.gemm.pipelines import traffic
from pytile.gemm.pipelines.skinny import skinny_blocks
from pytile.gemm.pipelines.small_tiles import small_tile_blocks
from pytile.kernel.call import bind
from pytile.kernel.kind import Kind
from pytile.kernel.passed import Passed
from pytile.kernel.symbols import HostVariables
from pytile.targets import get_target

TIMES = Path(__file__).with_name("short_h100.csv")
PROBLEM_COLUMNS = ("a", "b", "layout", "dtype", "precision", "slack")
H100 = get_target("sm_90")
CYCLES_A_MICROSECOND = 1755
STIFFNESS = 0.25  # holds a constant that the times say little of near its present value
NUDGE = 0.02


class Problem(NamedTuple):
    case: pt.GemmCase
    sizes: dict[str, float]
    rows: list[dict[str, str]]


def lengths(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def operand(shape: tuple[int, ...], dtype: str, layout: str, slack: int) -> pt.TensorSpec:
    """Its rows, or its columns, are `slack` shorter than their stride."""
    *batch, rows, columns = shape
    strides = [columns + slack, 1] if layout == "r" else [1, rows + slack]
    each = rows * strides[0] if layout == "r" else columns * strides[1]
    return pt.TensorSpec(shape, dtype, (*(each * math.prod(batch[at + 1 :]) for at in range(len(batch))), *strides))


def problem_of(rows: list[dict[str, str]]) -> Problem:
    first = rows[0]
    a = operand(lengths(first["a"]), first["dtype"], first["layout"][0], int(first["slack"]))
    b = operand(lengths(first["b"]), first["dtype"], first["layout"][1], 0)
    spec = pt.ops.Gemm(precision=first["precision"])
    problems = spec.make_problems(HostVariables(Kind.of(bind(spec, Passed(spec, (a, b), {})))).symbols)
    sizes = {"batch": math.prod(a.shape[:-2]), "m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1]}
    return Problem(case_of(Given.of(spec), pt.TileGemmTraits(), problems, 0, H100), sizes, rows)


def microseconds(problem: Problem, row: dict[str, str], constants: traffic.Constants) -> np.ndarray:
    case, sizes, _ = problem
    shape = pt.TileGemmShape(*(lengths(row[name]) for name in ("block_tile", "block_warps", "warp_tile")))
    if row["lanes"]:
        fields = {"lanes": lengths(row["lanes"]), **{name: int(row[name]) for name in ("batch_warps", "k_warps")}}
        blocks = skinny_blocks(case, shape, pt.GemmPipelineSkinny(**fields), sizes, constants)
    else:
        blocks = small_tile_blocks(case, shape, sizes, constants)
    split_k = int(row["split_k"])
    cycles = traffic.launch_cycles(case, blocks, sizes, split_k, H100.compute_units, constants)
    return (cycles + traffic.summing_cycles(sizes, split_k, constants)) / CYCLES_A_MICROSECOND


def errors(problem: Problem, constants: traffic.Constants) -> np.ndarray:
    """The logarithm of each estimate over its time. If the constants are arrays, there is a column for each."""
    return np.array([np.log(microseconds(problem, row, constants) / float(row["us"])) for row in problem.rows])


def fit(problems: list[Problem]) -> traffic.Constants:
    """Gauss-Newton steps, in the logarithms of the constants. The order within a problem counts most."""
    starts = traffic.FITTED._asdict()
    moves = np.zeros(len(starts))
    for _ in range(8):
        tried = np.vstack([moves, moves + NUDGE * np.eye(len(moves))]).T
        constants = traffic.Constants(**{name: starts[name] * np.exp(row) for name, row in zip(starts, tried)})
        own = [errors(problem, constants) for problem in problems]
        found = np.vstack([*(each - 0.5 * each.mean(axis=0) for each in own), STIFFNESS * tried])
        slopes = (found[:, 1:] - found[:, :1]) / NUDGE
        moves = moves - 0.6 * np.linalg.lstsq(slopes, found[:, 0])[0]
    return traffic.Constants(**{name: float(f"{starts[name] * np.exp(x):.3g}") for name, x in zip(starts, moves)})


def show(name: str, scored: list[tuple[Problem, traffic.Constants]]) -> None:
    """A problem's regret is the time of the model's choice among its measured kernels, over the fastest's, less 1."""
    found, regrets = [], []
    for problem, constants in scored:
        times = np.array([float(row["us"]) for row in problem.rows])
        found.append(errors(problem, constants))
        regrets.append(times[np.argmin(times * np.exp(found[-1]))] / times.min() - 1)
    figures = (np.abs(np.concatenate(found)).mean(), np.mean(regrets), max(regrets))
    print(f"| {name} | " + " | ".join(f"{figure:.1%}" for figure in figures) + " |", flush=True)


def main() -> None:
    rows = csv.DictReader(TIMES.read_text().splitlines()[1:])
    groups = itertools.groupby(rows, lambda row: [row[name] for name in PROBLEM_COLUMNS])
    problems = [problem_of(list(own)) for _, own in groups]
    print(f"{sum(len(problem.rows) for problem in problems)} times of {len(problems)} problems\n")
    print("| Constants | Mean error | Mean regret | Worst regret |\n|---|---|---|---|")
    show("The present", [(problem, traffic.FITTED) for problem in problems])
    constants = fit(problems)
    show("Fitted again", [(problem, constants) for problem in problems])
    print(constants)


if __name__ == "__main__":
    main()
