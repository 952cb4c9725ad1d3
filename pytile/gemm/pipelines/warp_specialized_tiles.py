"""The tiles of Hopper's pipeline, and whether TMA can bring them. Every candidate asks, so the answers are kept."""

import functools
import itertools
import math
from typing import Literal, NamedTuple

import attrs
import numpy as np

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines.bulk_epilogue import WARP_ROWS
from pytile.gemm.pipelines.single_role_cost import divides
from pytile.gemm.pipelines.warp_specialized_kernel import lds_axis, why_gathered
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits

WGMMA_K_BYTES = 32
WGMMA_ROWS = 64
PANEL_COLUMNS = 64
_TILE_ROWS = (128, 256, 192, 64)
_TILE_COLUMNS = (256, 224, 192, 160, 128, 96, 64)
_NARROW_COLUMNS = (32, 16)
_TEAMS = ((8, False), (12, False), (4, False), (4, True))  # a team's warps, and whether there is a second team


def has_promise(traits: TileGemmTraits) -> bool:
    """Where a pad of False is given, a plan refuses what its tile does not divide, so that tile must not change."""
    return False in (traits.pad_m, traits.pad_n, traits.pad_k)


def panel_and_depth(shape: TileGemmShape) -> tuple[int, int]:
    """The width of a box along N, and along K."""
    _, n, k = shape.block_tile
    return math.gcd(PANEL_COLUMNS, n), k


class Padded(NamedTuple):
    problem: GemmProblem
    growth: dict[str, float]  # of each axis that is padded


def padded(problem: GemmProblem, boxes: tuple[int, int], traits: TileGemmTraits, is_fused: bool) -> Padded:
    """With the runs of the operands' contiguous axes padded to whole `boxes`, if only that lets TMA bring both."""
    panel, k = boxes

    def is_fed(one: GemmProblem) -> bool:
        return not _why_gathered(one.a, WGMMA_ROWS, k) and not _why_gathered(one.b, panel, k)

    if has_promise(traits) or is_fed(problem):
        return Padded(problem, {})
    multiples: dict[Literal["m", "n", "k"], int] = {}
    if 1 in (lds_axis(problem.a), lds_axis(problem.b)):
        multiples["k"] = k
    if lds_axis(problem.a) == 0 and not is_fused:  # an epilogue would see other coordinates
        multiples["m"] = WGMMA_ROWS
    if lds_axis(problem.b) == 0 and not is_fused:
        multiples["n"] = panel
    wider, growth = problem, {}
    for axis, multiple in multiples.items():
        run, narrower = wider.run_length(axis), wider
        wider = narrower.with_padded_runs(axis, multiple)
        if run and wider is not narrower:
            growth[str(axis)] = lang.ceil_div(run, multiple) * multiple / run
    return Padded(wider, growth) if is_fed(wider) else Padded(problem, {})


@functools.lru_cache(maxsize=64)
def _all_padded(case: GemmCase, boxes: tuple[int, int]) -> list[Padded]:
    return [padded(problem, boxes, case.traits, case.is_fused) for problem in case.problems]


def padded_problems(shape: TileGemmShape, case: GemmCase) -> list[GemmProblem]:
    return [each.problem for each in _all_padded(case, panel_and_depth(shape))]


def growth(case: GemmCase, boxes: tuple[int, int]) -> dict[str, float]:
    """Of the largest problem."""
    pairs = zip(case.problems, _all_padded(case, boxes))
    return next(wider.growth for problem, wider in pairs if problem is case.problem)


def padded_sizes(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> GemmSizes:
    factors = growth(case, panel_and_depth(shape))
    if not factors:
        return sizes
    m, n, k = (factors.get(axis, 1) for axis in "mnk")
    return attrs.evolve(sizes, m=np.rint(sizes.m * m), n=round(sizes.n * n), k=round(sizes.k * k))


@functools.lru_cache(maxsize=1024)
def _why_gathered(view: lang.TensorView, rows: int, k: int) -> str | None:
    return why_gathered(view, (rows, k))


def why_ever_gathered(shape: TileGemmShape, case: GemmCase, operand: str, rows: int) -> str | None:
    """Why TMA cannot bring so many rows of a tile of "a" or "b" in every problem; None if it can."""
    problems = padded_problems(shape, case)
    causes = (_why_gathered(getattr(problem, operand), rows, shape.block_tile[2]) for problem in problems)
    return next(filter(None, causes), None)


def why_each_gathered(shape: TileGemmShape, case: GemmCase) -> tuple[str | None, str | None]:
    m, n, _ = shape.block_tile
    return why_ever_gathered(shape, case, "a", m), why_ever_gathered(shape, case, "b", n)


@functools.lru_cache(maxsize=16)
def b_runs_along_n_in_lds(case: GemmCase) -> bool:
    return any(lds_axis(problem.b) == 0 for problem in case.problems)


def list_columns(case: GemmCase) -> tuple[int, ...]:
    """The usual widths of a tile. Where N is a constant, as a convolution's is, only those that may suit it."""
    n = case.problem.sizes[2]
    if not isinstance(n, int) or has_promise(case.traits):
        return _TILE_COLUMNS
    if n <= max(_NARROW_COLUMNS):
        return (min(columns for columns in _NARROW_COLUMNS if columns >= n),)
    return tuple(columns for columns in _TILE_COLUMNS if columns < n + PANEL_COLUMNS)


@functools.lru_cache(maxsize=64)
def list_shapes(
    given: TileGemmShape | None, columns: tuple[int, ...], itemsize: int, k_bytes: int
) -> list[tuple[TileGemmShape, bool]]:
    """Each usual shape that agrees with `given`, and whether two teams run it."""
    usual_tiles = [(m, n, k_bytes // itemsize) for m in _TILE_ROWS for n in columns]
    found = []
    for tile, (warps, pingpong) in itertools.product([given.block_tile] if given else usual_tiles, _TEAMS):
        block_warps = given.block_warps if given and given.block_warps else (warps, 1, 1)
        warp_tile = given.warp_tile if given and given.warp_tile else (WARP_ROWS, tile[1], WGMMA_K_BYTES // itemsize)
        if divides(tile, block_warps, warp_tile):
            found.append((TileGemmShape(tile, block_warps, warp_tile), pingpong))
    return list(dict.fromkeys(found))
