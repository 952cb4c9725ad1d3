"""The tiles, registers and cycles of `GemmPipelineMultistage`, for fp32 by outer products and for tf32 by mma.sync.

The cycles follow an H100's times. Each of a compute unit's four schedulers issues one instruction in a cycle, so with
outer products every instruction that is no multiply-add takes the place of one.
"""

import functools
import itertools
from typing import Literal, NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines.layouts import contiguous_in_memory
from pytile.gemm.pipelines.single_role_cost import accumulator_registers, divides, stage_bytes, warps_along
from pytile.gemm.shape import TileGemmShape
from pytile.targets import Target

Way: TypeAlias = Literal["direct", "parked", "through registers"]

_FP32 = lang.element_type("float32")
_LENGTHS = (128, 256, 64, 32, 16)
_DEPTHS = {"exact": (16, 32, 8), "tf32": (16, 32)}
_AMD_DEPTH = 8  # deeper tiles spill there: their registers grow with the depth, as if all slices were read at once
_WARP_TILES = {"exact": ((32, 16, 1), (16, 32, 1)), "tf32": ((16, 16, 8), (16, 8, 8))}
# A block's warps, by the elements of its tile.
_WARPS: dict[str, dict[int, tuple[int, ...]]] = {
    "exact": {16384: (8,), 8192: (4, 8), 4096: (4,), 2048: (4,), 1024: (2,)},
    "tf32": {16384: (4,), 8192: (4,), 4096: (4,), 2048: (4,), 1024: (2,)},
}
# For an N such as 80 or 144, which the usual tiles would pad much, or cut into columns that share few loads of A.
_ODD_TILES = [((128, 48, 16), 4), ((128, 80, 16), 4)]
_ANY_WARPS = (8, 4, 16, 2, 1)  # for a given tile
_LANES = 32
_SCHEDULERS = 4
_MOST_RESIDENT_WARPS = 16  # more would have too few registers
_LDS_PAD_BYTES = 1024  # of a stage, at most; and as much is kept back from each block

# Registers of a thread.
_OTHER_REGISTERS = 16
_REGISTERS_OF_AN_EPILOGUE_ARRAY = 24


@attrs.frozen(kw_only=True)
class Constants:
    # A warp's instructions.
    step: float = 22
    copy: float = 8  # with its address and its mask
    narrow_copy: float = 5  # whose neighbours share some of that
    gather: float = 4  # more, where the view is no plain matrix
    load_and_write: float = 13  # of a vector that passes through registers
    mma: float = 7  # cycles of a scheduler's matrix unit
    tile: float = 250
    result: float = 3  # for each of a thread's

    # Cycles of LDS and L1, for 128 bytes.
    transposed_by_copies: float = 7
    transposed_by_threads: float = 4

    # Cycles of waiting, which only other warps can hide.
    lone_warp_factor: float = 1.3  # on its instructions
    latency: float = 1000
    tile_latency: float = 2500

    l2_bytes_a_cycle: float = 32  # of a compute unit
    memory_share: float = 0.8  # of the card's peak
    short_row_bytes: float = 24  # that a row of a tile seems to take from memory, beside its own
    overlap: float = 6  # the higher, the better the units overlap
    memory_overlap: float = 3


FITTED = Constants()


def is_outer_product(shape: TileGemmShape) -> bool:
    return shape.warp_tile is not None and shape.warp_tile[2] % 4 != 0


def knows(case: GemmCase) -> bool:
    """Whether the case is one that this file is about."""
    if case.dtype != _FP32 or case.target.warp_size != _LANES or case.traits.transpose_c:
        return False
    return case.precision == "tf32" or not case.shape or not case.shape.warp_tile or is_outer_product(case.shape)


def _thread_reads(shape: TileGemmShape, precision: str) -> float:
    """The elements of A and B that a thread reads from LDS for each k."""
    assert shape.warp_tile is not None
    rows, columns = (length // warps for length, warps in zip(shape.block_tile, warps_along(shape)))
    if precision == "tf32":
        return (rows + columns) / _LANES
    return rows / 8 + columns / 4 if shape.warp_tile[0] % 32 == 0 else rows / 4 + columns / 8


@functools.lru_cache(maxsize=64)
def list_shapes(given: TileGemmShape | None, precision: str, vendor: str) -> tuple[TileGemmShape, ...]:
    """For each tile and number of warps, the arrangement that reads LDS least."""
    if given:
        tiles = (
            [(given.block_tile, given.num_warps)] if given.block_warps else [(given.block_tile, n) for n in _ANY_WARPS]
        )
    else:
        lengths = itertools.product(_DEPTHS[precision], _LENGTHS, _LENGTHS)
        tiles = [((m, n, k), warps) for k, m, n in lengths for warps in _WARPS[precision].get(m * n, ())]
        if vendor == "amd":
            tiles = [(tile, warps) for tile, warps in tiles if tile[2] == _AMD_DEPTH]
        elif precision == "exact":
            tiles += _ODD_TILES
    warp_tiles = [given.warp_tile] if given and given.warp_tile else _WARP_TILES[precision]
    shapes = []
    for tile, warps in tiles:
        arrangements = [(down, warps // down, 1) for down in range(1, warps + 1) if warps % down == 0]
        fitting = [
            TileGemmShape(tile, block_warps, warp_tile)
            for block_warps in ([given.block_warps] if given and given.block_warps else arrangements)
            for warp_tile in warp_tiles
            if divides(tile, block_warps, warp_tile)
        ]
        if fitting:
            shapes.append(min(fitting, key=lambda shape: _thread_reads(shape, precision)))
    return tuple(shapes)


# ---- The operands' ways to LDS ----


def _load_bytes(view: lang.TensorView) -> int:
    return lang.vector_bytes(view, 1 + contiguous_in_memory(view))


def way_of(view: lang.TensorView, target: Target, precision: str) -> Way:
    """Outer products want LDS contiguous along the rows, and a copy that transposes moves one element at a time.

    So vectors along K are "parked": copied to LDS as they are, and transposed by the thread that copied them. That
    takes no registers for long, as loading them "through registers" does.
    """
    if target.vendor != "nvidia" or view.dtype != _FP32 or lang.is_computed(view):
        return "through registers"
    is_transposed = precision == "exact" and contiguous_in_memory(view) == 1
    return "parked" if is_transposed and _load_bytes(view) == 16 else "direct"


class _Operand(NamedTuple):
    way: Way
    runs_along_k: bool  # in memory
    is_transposed: bool
    vector: int  # elements of an access
    is_gathered: bool


@functools.lru_cache(maxsize=64)
def _operands(case: GemmCase) -> list[_Operand]:
    found = []
    for view in (case.problem.a, case.problem.b):
        way = way_of(view, case.target, case.precision)
        runs_along_k = contiguous_in_memory(view) == 1
        is_transposed = runs_along_k and case.precision == "exact"
        vector = 1 if way == "direct" and is_transposed else _load_bytes(view) // _FP32.itemsize
        axes = lang.strided_axes(view)
        is_gathered = axes is None or any(len(parts) > 1 for parts in axes[1:])
        found.append(_Operand(way, runs_along_k, is_transposed, vector, is_gathered))
    return found


def _shares(shape: TileGemmShape) -> list[float]:
    """A thread's elements of a tile of A, and of B."""
    m, n, k = shape.block_tile
    return [rows * k / (shape.num_warps * _LANES) for rows in (m, n)]


# ---- Resources ----


def usual_stages(shape: TileGemmShape, case: GemmCase) -> int:
    """More than two hide more of the copies' latency, and are taken where they crowd out no block."""
    if any(operand.way == "through registers" for operand in _operands(case)):
        return 2
    room = case.target.lds_bytes // (case.traits.blocks_per_cu or 1)
    return next((stages for stages in (4, 3) if lds_bytes(shape, stages, case) <= room), 2)


def lds_bytes(shape: TileGemmShape, stages: int, case: GemmCase) -> int:
    parked_rows = sum(rows for operand, rows in zip(_operands(case), shape.block_tile) if operand.way == "parked")
    parked = (stages - 1) * parked_rows * shape.block_tile[2] * _FP32.itemsize
    return stages * (stage_bytes(shape, case.dtype) + _LDS_PAD_BYTES) + parked + _LDS_PAD_BYTES


def registers(shape: TileGemmShape, case: GemmCase) -> float:
    assert shape.warp_tile is not None
    slices = 2 * _thread_reads(shape, case.precision) * shape.warp_tile[2]
    fetching = 0.0
    for operand, share in zip(_operands(case), _shares(shape)):
        accesses = np.ceil(share / operand.vector)
        fetching += accesses * (1 if operand.vector > 1 else 0.5) * (2 if operand.is_gathered else 1)
        if operand.way == "through registers":
            fetching += share
    epilogue = _REGISTERS_OF_AN_EPILOGUE_ARRAY * len(case.problem.arrays)
    return accumulator_registers(shape, case.target) + max(slices + fetching, epilogue) + _OTHER_REGISTERS


def resident_blocks(shape: TileGemmShape, stages: int, case: GemmCase) -> int:
    target, needed = case.target, registers(shape, case)
    most = min(_MOST_RESIDENT_WARPS // shape.num_warps, target.lds_bytes // lds_bytes(shape, stages, case))
    return next((n for n in range(most, 1, -1) if target.registers_per_thread(n * shape.num_warps) >= needed), 1)


# ---- Cycles ----


class _Step(NamedTuple):
    """What a block's step takes of its compute unit."""

    instructions: float  # of each warp
    cycles: float


@functools.lru_cache(maxsize=1024)
def _step(shape: TileGemmShape, case: GemmCase, constants: Constants) -> _Step:
    k, warps = shape.block_tile[2], shape.num_warps
    sums, reads = accumulator_registers(shape, case.target), k * _thread_reads(shape, case.precision)

    # 1. Reading LDS, and multiplying. A vector that pairs of lanes share takes two cycles.
    if case.precision == "tf32":
        mmas = sums * k / 32
        instructions, multiplying, in_lds = mmas + 1.5 * reads, constants.mma * mmas, reads
    else:
        instructions, multiplying, in_lds = sums * k + reads / 4, 0, reads / 2

    # 2. Fetching.
    instructions += constants.step
    for operand, share in zip(_operands(case), _shares(shape)):
        is_direct = operand.way == "direct"
        if is_direct:
            each = constants.copy if operand.vector > 1 else constants.narrow_copy
        else:
            each = constants.load_and_write if operand.vector > 1 else constants.copy
        instructions += np.ceil(share / operand.vector) * (each + (constants.gather if operand.is_gathered else 0))
        if operand.is_transposed:
            in_lds += share * (constants.transposed_by_copies if is_direct else constants.transposed_by_threads)
        else:
            in_lds += share * (1 if operand.vector > 1 else constants.transposed_by_threads)

    if multiplying:
        instructions = multiplying + instructions / 3
    from_l2 = stage_bytes(shape, case.dtype) / constants.l2_bytes_a_cycle
    parts = (instructions * warps / _SCHEDULERS, in_lds * warps, from_l2)
    return _Step(instructions, sum(part**constants.overlap for part in parts) ** (1 / constants.overlap))


def _memory_cycles(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes, constants: Constants) -> NDArray[np.float64]:
    a_factor, b_factor = (
        1 + constants.short_row_bytes / (_FP32.itemsize * (shape.block_tile[2] if operand.runs_along_k else rows))
        for operand, rows in zip(_operands(case), shape.block_tile)
    )
    result_bytes = sizes.m * (sizes.batch * sizes.n * case.problem.out.dtype.itemsize)
    nbytes = a_factor * sizes.a_bytes + b_factor * sizes.b_bytes + result_bytes
    card = case.target.card
    return nbytes * (card.clock / (constants.memory_share * card.memory_bandwidth))


def cycles(
    shape: TileGemmShape, stages: int, case: GemmCase, sizes: GemmSizes, constants: Constants = FITTED
) -> NDArray[np.float64]:
    step = _step(shape, case, constants)
    steps, blocks = sizes.count_steps(shape), sizes.count_waves(shape)

    # 1. The busiest compute unit's work.
    finishing = constants.tile + constants.result * accumulator_registers(shape, case.target)
    working = blocks * (steps * step.cycles + finishing * shape.num_warps / _SCHEDULERS)

    # 2. The blocks that share it wait side by side.
    tiles_ahead = 1 if _operands(case)[0].way == "through registers" else stages - 1
    alone = max(constants.lone_warp_factor * step.instructions, constants.latency / tiles_ahead)
    rounds = np.ceil(blocks / (case.traits.blocks_per_cu or 1))
    waiting = rounds * (steps * alone + constants.tile_latency + finishing)

    # 3. And memory has to keep up.
    power = constants.memory_overlap
    found: NDArray[np.float64] = (
        working**power + waiting**power + _memory_cycles(shape, case, sizes, constants) ** power
    )
    return found ** (1 / power)
