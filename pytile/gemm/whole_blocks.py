"""Tiles for an epilogue whose slices must hold whole blocks of the result, such as heads or what shares a scale."""

import math
from collections.abc import Iterable

from pytile.gemm.case import GemmCase
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape

_LONGEST_SIDE = 512
_WARP_COLUMNS = (16, 32, 64)  # that a block's warps may take side by side
_ROW_PAD = 16  # bytes, of a slice in LDS


def _tile_multiple(problem: GemmProblem) -> tuple[int, int]:
    rows, columns = problem.slice_multiple
    return rows, columns * problem.column_parts


def holds_whole_blocks(shape: TileGemmShape, problem: GemmProblem) -> bool:
    return all(length % size == 0 for length, size in zip(shape.block_tile, _tile_multiple(problem)))


def list_larger_tiles(usual: Iterable[TileGemmShape], problem: GemmProblem) -> list[TileGemmShape]:
    """In place of usual ones of which none holds whole blocks. Their warps are left open."""
    rows, columns = _tile_multiple(problem)
    tiles = [
        (math.lcm(m, rows), math.lcm(least, columns), k)
        for m, n, k in (shape.block_tile for shape in usual)
        for least in (n, *_WARP_COLUMNS)
    ]
    return [TileGemmShape(tile) for tile in dict.fromkeys(tiles) if max(tile[:2]) <= _LONGEST_SIDE]


def why_blocks_are_cut(shape: TileGemmShape, case: GemmCase) -> list[str]:
    if holds_whole_blocks(shape, case.problem):
        return []
    (m, n, _), (rows, columns), parts = shape.block_tile, case.problem.slice_multiple, case.problem.column_parts
    if (rows, columns) == (1, 1):
        return [f"the epilogue makes one column from {parts}, so the block tile's N of {n} must be a multiple of that."]
    needs = f"the epilogue works on whole blocks of {rows} x {columns}"
    if parts > 1:
        needs += f", and makes one column from {parts}"
    if case.shape is None:
        return [
            f"{needs}, which no tile holds. Use smaller blocks; or an atomic op, for a ReduceOp; or pt.quantize on the "
            "plain result, for a QuantizeOp."
        ]
    return [
        f"{needs}, so the block tile's M and N of {m} and {n} must be multiples of {rows} and {columns * parts}; give "
        "such a tile, or leave the shape open."
    ]


def estimate_slice_bytes(shape: TileGemmShape, case: GemmCase) -> int:
    """The LDS that the smallest slice may take where threads store it. It is 0 for usual slices, which always fit."""
    problem = case.problem
    if problem.slice_multiple == (1, 1):
        return 0
    assert shape.block_warps is not None and shape.warp_tile is not None
    spans = [count * part for count, part in zip(shape.block_warps, shape.warp_tile)]
    rows, columns = map(math.lcm, spans, problem.slice_multiple)
    itemsizes = {problem.out.dtype.itemsize}
    if problem.slice_multiple[0] == 1:  # pieces of rows may have to change threads, unrounded
        itemsizes.add(4)
    parted = 0 if problem.is_in_halves or problem.column_parts == 1 else 4 * problem.column_parts
    return rows * columns * (sum(itemsizes) + parted) + len(itemsizes) * _ROW_PAD * max(rows, columns)
