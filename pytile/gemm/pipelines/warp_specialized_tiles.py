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
from pytile.gemm.pipelines.traffic import SECTOR_BYTES
from pytile.gemm.pipelines.warp_specialized_operands import (
    box_axis,
    gathered_together,
    is_copied_in_vectors,
    why_gathered,
)
from pytile.gemm.pipelines.warp_specialized_turning import must_be_turned
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits

WGMMA_K_BYTES = 32
WGMMA_ROWS = 64
PANEL_COLUMNS = 64
_TILE_ROWS = (128, 256, 192, 64)
_TILE_COLUMNS = (256, 224, 192, 160, 128, 96, 64)
# The largest tiles come in more widths, since a few columns less can fill the last wave.
_FINE_TILES = (*((256, n) for n in (136, 144, 152, 168, 176)), *((128, n) for n in (208, 240)))
_TALL_ROWS = 320
_NARROW_COLUMNS = (32, 16)
_LEAST_PADDED_RUN = 256
_FIRST_MOST_AXES = 5  # in memory, that the first release gave to TMA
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
    filled_share: float = 0  # of the boxes, those that end in zeros
    splits_sectors: bool = False  # whether the zeros begin within a sector of memory


def padded(problem: GemmProblem, boxes: tuple[int, int], traits: TileGemmTraits, is_fused: bool) -> Padded:
    """With the runs of the operands' contiguous axes padded to whole `boxes`, if only that lets TMA bring both."""
    panel, k = boxes

    def list_gathered(one: GemmProblem) -> list[lang.TensorView]:
        return [view for view, rows in ((one.a, WGMMA_ROWS), (one.b, panel)) if _why_gathered(view, rows, k)]

    if has_promise(traits) or not list_gathered(problem):
        return Padded(problem, {})
    # TMA is slow to fill a box with zeros, so short runs are better gathered, where they can be.
    shortest = _LEAST_PADDED_RUN if all(map(_is_copied_in_vectors, list_gathered(problem))) else 0
    multiples: dict[Literal["m", "n", "k"], int] = {}
    if 1 in (box_axis(problem.a), box_axis(problem.b)):
        multiples["k"] = k
    if box_axis(problem.a) == 0 and not is_fused:  # an epilogue would see other coordinates
        multiples["m"] = WGMMA_ROWS
    if box_axis(problem.b) == 0 and not is_fused:
        multiples["n"] = panel
    wider, growth, filled_share, splits_sectors = problem, {}, 0.0, False
    for axis, multiple in multiples.items():
        run, narrower = wider.run_length(axis), wider
        if run and run >= shortest:
            wider = narrower.with_padded_runs(axis, multiple)
        if run and wider is not narrower:
            growth[str(axis)] = lang.ceil_div(run, multiple) * multiple / run
            filled_share = 1 / lang.ceil_div(run, multiple)
            splits_sectors |= run * problem.a.dtype.itemsize % SECTOR_BYTES != 0
    return Padded(problem, {}) if list_gathered(wider) else Padded(wider, growth, filled_share, splits_sectors)


@functools.lru_cache(maxsize=64)
def _all_padded(case: GemmCase, boxes: tuple[int, int]) -> list[Padded]:
    return [padded(problem, boxes, case.traits, case.is_fused) for problem in case.problems]


@functools.lru_cache(maxsize=256)
def _in_tile_order(case: GemmCase, boxes: tuple[int, int], tile_columns: int) -> list[GemmProblem]:
    return [each.problem.in_tile_order(tile_columns) for each in _all_padded(case, boxes)]


def padded_problems(shape: TileGemmShape, case: GemmCase) -> list[GemmProblem]:
    """As the kernel gets them."""
    return _in_tile_order(case, panel_and_depth(shape), shape.block_tile[1])


def padding_of(case: GemmCase, boxes: tuple[int, int]) -> Padded:
    """Of the largest problem."""
    return next(wider for problem, wider in zip(case.problems, _all_padded(case, boxes)) if problem is case.problem)


def padded_sizes(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> GemmSizes:
    factors = padding_of(case, panel_and_depth(shape)).growth
    if not factors:
        return sizes
    m, n, k = (factors.get(axis, 1) for axis in "mnk")
    return attrs.evolve(sizes, m=np.rint(sizes.m * m), n=round(sizes.n * n), k=round(sizes.k * k))


@functools.lru_cache(maxsize=1024)
def _why_gathered(view: lang.TensorView, rows: int, k: int) -> str | None:
    return why_gathered(view, (rows, k))


_is_copied_in_vectors = functools.lru_cache(maxsize=256)(is_copied_in_vectors)


def is_fed_by_tma(shape: TileGemmShape, case: GemmCase) -> bool:
    if has_promise(case.traits) and any(_count_axes(problem.b) > _FIRST_MOST_AXES for problem in case.problems):
        return False
    return not any(why_each_gathered(shape, case))


def _count_axes(view: lang.TensorView) -> int:
    strides = [stride for parts in lang.strided_axes(view) or [] for _, stride in parts]
    return sum(not isinstance(stride, int) or stride != 0 for stride in strides)


def is_gathered_quickly(shape: TileGemmShape, case: GemmCase) -> bool:
    """Whether some operand is gathered, and each that is goes straight to LDS."""
    m, n, k = shape.block_tile
    views = [pair for problem in padded_problems(shape, case) for pair in ((problem.a, m), (problem.b, n))]
    gathered = [view for view, rows in views if _why_gathered(view, rows, k)]
    return bool(gathered) and all(map(_is_copied_in_vectors, gathered))


def why_ever_gathered(shape: TileGemmShape, case: GemmCase, operand: str, lengths: tuple[int, int]) -> str | None:
    """Why TMA cannot bring such a part of a tile of "a" or "b" in every problem; None if it can."""
    causes = (_why_gathered(getattr(problem, operand), *lengths) for problem in padded_problems(shape, case))
    return next(filter(None, causes), None)


@functools.lru_cache(maxsize=512)
def why_each_gathered(shape: TileGemmShape, case: GemmCase) -> tuple[str | None, str | None]:
    m, n, k = shape.block_tile
    causes = why_ever_gathered(shape, case, "a", (m, k)), why_ever_gathered(shape, case, "b", (n, k))
    of_a, of_b = gathered_together((case.problem.a, case.problem.b), causes)
    return of_a, of_b


def turned_rows(shape: TileGemmShape, case: GemmCase) -> int:
    """Of a step's tiles."""
    if case.dtype.itemsize != 4 or any(why_each_gathered(shape, case)):
        return 0
    return sum(rows for view, rows in zip((case.problem.a, case.problem.b), shape.block_tile) if must_be_turned(view))


@functools.lru_cache(maxsize=16)
def b_lands_along_n(case: GemmCase) -> bool:
    return any(box_axis(problem.b) == 0 for problem in case.problems)


def list_tiles(case: GemmCase) -> tuple[tuple[int, int], ...]:
    """The rows and columns that are worth trying."""
    usual = tuple(itertools.product(_TILE_ROWS, _TILE_COLUMNS))
    if has_promise(case.traits):
        return usual
    # Other widths have wide stores only without an epilogue, and wide loads only where B runs along K.
    takes_any_width = not case.is_fused and not b_lands_along_n(case) and case.dtype.itemsize == 2
    n = case.problem.sizes[2]
    if not isinstance(n, int):
        return (*usual, *_FINE_TILES) if takes_any_width else usual

    # Where N is a constant, as a convolution's is, they are the widths that suit it.
    if n <= max(_NARROW_COLUMNS):
        widths = [min(columns for columns in _NARROW_COLUMNS if columns >= n)]
    else:
        widths = [columns for columns in _TILE_COLUMNS if columns < n + PANEL_COLUMNS]
    if takes_any_width and n > PANEL_COLUMNS:
        fewest = lang.ceil_div(n, _TILE_COLUMNS[0])
        widths += [lang.ceil_div(n, 16 * tiles) * 16 for tiles in (fewest, fewest + 1)]
    rows = (*_TILE_ROWS, _TALL_ROWS) if n <= PANEL_COLUMNS else _TILE_ROWS
    return tuple(itertools.product(rows, dict.fromkeys(widths)))


@functools.lru_cache(maxsize=64)
def list_shapes(
    given: TileGemmShape | None, tiles: tuple[tuple[int, int], ...], itemsize: int, k_bytes: int
) -> list[tuple[TileGemmShape, bool]]:
    """Each usual shape that agrees with `given`, and whether two teams run it."""
    usual_tiles = [(m, n, k_bytes // itemsize) for m, n in tiles]
    found = []
    for tile, (warps, pingpong) in itertools.product([given.block_tile] if given else usual_tiles, _TEAMS):
        block_warps = given.block_warps if given and given.block_warps else (warps, 1, 1)
        warp_tile = given.warp_tile if given and given.warp_tile else (WARP_ROWS, tile[1], WGMMA_K_BYTES // itemsize)
        is_too_fine = not given and tile[:2] in _FINE_TILES and warps != 8
        if divides(tile, block_warps, warp_tile) and not is_too_fine:
            found.append((TileGemmShape(tile, block_warps, warp_tile), pingpong))
    return list(dict.fromkeys(found))
