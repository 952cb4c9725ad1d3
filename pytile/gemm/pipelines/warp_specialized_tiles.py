"""The tiles of Hopper's pipeline, and whether TMA can bring them. Every candidate asks, so the answers are kept."""

import functools
import itertools
import math

import attrs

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


def padded(problem: GemmProblem, boxes: tuple[int, int], traits: TileGemmTraits, is_fused: bool) -> GemmProblem:
    """With its taps padded to whole `boxes`, if that lets TMA bring both operands."""
    panel, k = boxes
    if has_promise(traits):
        return problem
    if lang.strided_axes(problem.a) is None and lds_axis(problem.a) == 1:
        wider = problem.with_padded_taps("k", k)
    elif lds_axis(problem.b) == 0 and not is_fused:  # an epilogue would see other columns
        wider = problem.with_padded_taps("n", panel)
    else:
        return problem
    if wider is problem or why_gathered(wider.a, (WGMMA_ROWS, k)) or why_gathered(wider.b, (panel, k)):
        return problem
    return wider


@functools.lru_cache(maxsize=64)
def padded_problems(case: GemmCase, boxes: tuple[int, int]) -> tuple[GemmProblem, ...]:
    return tuple(padded(problem, boxes, case.traits, case.is_fused) for problem in case.problems)


def _padded_largest(case: GemmCase, boxes: tuple[int, int]) -> GemmProblem:
    pairs = zip(case.problems, padded_problems(case, boxes))
    return next(wider for problem, wider in pairs if problem is case.problem)


def padded_depth(case: GemmCase, k: int) -> int:
    """K, for tiles of that depth; 0 if only a call knows it, as then it is never padded."""
    depth = _padded_largest(case, (PANEL_COLUMNS, k)).sizes[3]
    return depth if isinstance(depth, int) else 0


def padded_sizes(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> GemmSizes:
    wider = _padded_largest(case, panel_and_depth(shape))
    if wider is case.problem:
        return sizes
    _, _, n, k = wider.sizes
    return attrs.evolve(sizes, n=n if isinstance(n, int) else sizes.n, k=k if isinstance(k, int) else sizes.k)


@functools.lru_cache(maxsize=1024)
def _why_gathered(view: lang.TensorView, rows: int, k: int) -> str | None:
    return why_gathered(view, (rows, k))


def why_ever_gathered(shape: TileGemmShape, case: GemmCase, operand: str, rows: int) -> str | None:
    """Why TMA cannot bring so many rows of a tile of "a" or "b" in every problem; None if it can."""
    problems = padded_problems(case, panel_and_depth(shape))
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
