"""Checks a user's `at=` and `blocks=`, and turns them into an element and into clusters."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from pytile.core.checks import is_int, plain
from pytile.core.errors import SpecError
from pytile.ir.program import Launch
from pytile.sim.memory import GlobalMemory
from pytile.sim.observer import Element


def element_at(at: object, results: Sequence[GlobalMemory]) -> Element:
    """Where the result is a list of arrays, the first entry of `at` picks from that list."""
    result = results[0]
    index = plain((at,) if is_int(at) else at)
    is_list = result.name.endswith("]")
    if is_list and isinstance(index, tuple) and index and index[0] in range(len(results)):
        result = results[index[0]]
        index = index[1:]
    shape = result.array.shape
    if not isinstance(index, tuple) or len(index) != len(shape) or not all(map(is_int, index)):
        raise SpecError(f"at={at!r}, but {result.name} has the shape {shape}; give one int for each axis.")
    if not all(-length <= i < length for i, length in zip(index, shape)):
        raise SpecError(f"at={at!r} lies outside {result.name}, whose shape is {shape}; count from 0.")
    return Element(result, result.offset_of(tuple(i % length for i, length in zip(index, shape))))


def _block_number(block: object, grid: tuple[int, ...]) -> int:
    total = math.prod(grid)
    if isinstance(block, tuple) and len(block) <= len(grid):
        position = block + (0,) * (len(grid) - len(block))
        if all(is_int(i) and 0 <= i < length for i, length in zip(block, grid)):
            return int(np.ravel_multi_index(position, grid, order="F"))
    elif is_int(block) and 0 <= block < total:
        return block
    raise SpecError(
        f"blocks has {block!r}, and the grid is {grid}; list numbers below {total}, or (x, y, z) positions."
    )


def _first_of_cluster(number: int, grid: tuple[int, ...], launch: Launch) -> int:
    stride = math.prod(grid[: launch.cluster_axis])
    return number - number // stride % launch.cluster * stride


def all_clusters(grid: tuple[int, ...], launch: Launch) -> Sequence[int]:
    """The first block of each."""
    numbers = range(math.prod(grid))
    if launch.cluster_axis == 0:
        return numbers[:: launch.cluster]
    return [number for number in numbers if _first_of_cluster(number, grid, launch) == number]


def clusters_of(blocks: object, grid: tuple[int, ...], launch: Launch) -> list[int]:
    """The first block of each cluster that holds one of `blocks`."""
    listed: Iterable[object]
    if isinstance(blocks, slice):
        listed = range(math.prod(grid))[blocks]
    elif isinstance(blocks, Iterable):
        listed = blocks
    else:
        listed = [blocks]
    numbers = [_block_number(plain(block), grid) for block in listed]
    return sorted({_first_of_cluster(number, grid, launch) for number in numbers})
