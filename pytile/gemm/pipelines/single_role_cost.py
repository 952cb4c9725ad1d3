"""The tiles, registers and cycles of a pipeline in which every warp both copies and multiplies.

Nothing here is measured. The cycles are rules of thumb that only have to put tiles in order, and the registers were
set so that no default spills. The order also decides which pads a plan may leave out: see gemm/pads.py.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.shape import TileGemmShape
from pytile.targets import Target

Triple = tuple[int, int, int]

_ARRANGEMENTS = [(2, 2, 1), (4, 2, 1), (2, 4, 1), (4, 1, 1), (1, 4, 1), (2, 1, 1), (1, 2, 1), (1, 1, 1)]
_SIMDS = 4  # of a compute unit

# Bytes that a compute unit takes in a cycle.
_MULTIPLIED_BYTES = 4096  # counted as m x n x the bytes of K
_LDS_BYTES = 128
_FETCHED_BYTES = 32
_FP32_SLOWDOWN = 4
_UNHIDDEN_LDS_SHARE = 0.1
_CYCLES_OF_A_LOAD = 16
_CYCLES_OF_A_STEP = 100
_CYCLES_OF_A_TILE = 1000
_RESULTS_OF_A_WARP_CYCLE = 4
_PARTED_WARPS_FACTOR = 2  # to shun tiles in which a gate's two parts lie in different warps, and must cross LDS

# Registers of a thread.
_MOST_ACCUMULATORS = 128  # as in the first release, whose tiles a pad of False has to keep
_MOST_REGISTERS = 320
_REGISTERS_OF_AN_EPILOGUE_ARRAY = 24
_REGISTERS_FOR_COMPUTING = 24  # an operand's elements
_OTHER_REGISTERS = 56


def divides(tile: Triple, warps: Triple, warp_tile: Triple) -> bool:
    return all(size % (count * part) == 0 for size, count, part in zip(tile, warps, warp_tile))


@functools.lru_cache(maxsize=256)
def list_shapes(
    given: TileGemmShape | None, dtype: lang.DType, target: Target, precision: str, scale_depth: int = 0
) -> tuple[TileGemmShape, ...]:
    """Every usual block tile and arrangement of warps that agrees with `given`, with the first warp tile that fits."""
    is_cdna = target.warp_size == 64
    # A lane of RDNA4 has only 8 bytes of an 8-bit operand, and reads of so few conflict.
    reads_long_runs = is_cdna or (target.has("transposed_loads") and dtype.itemsize == 1)
    natives = target.matrix_shapes(dtype, precision)
    squares = []
    for m, n, k in natives:
        sixteen_bytes_a_lane = 16 * target.warp_size // (dtype.itemsize * m)
        squares.append((max(m, n), max(m, n), max(k, sixteen_bytes_a_lane) if reads_long_runs else k))
    lengths = (256, 128, 64, 32) if is_cdna else (128, 64, 32)
    usual_tiles = [(m, n, k_bytes // dtype.itemsize) for m in lengths for n in lengths for k_bytes in (128, 64)]

    tiles = [given.block_tile] if given else usual_tiles
    arrangements = [given.block_warps] if given and given.block_warps else _ARRANGEMENTS
    warp_tiles = [given.warp_tile] if given and given.warp_tile else [*squares, *natives]
    if scale_depth:  # those that lie within a block come first
        warp_tiles.sort(key=lambda warp_tile: scale_depth % warp_tile[2] != 0)
    shapes = []
    for tile, warps in itertools.product(tiles, arrangements):
        fitting = [warp_tile for warp_tile in warp_tiles if divides(tile, warps, warp_tile)]
        if fitting:
            shapes.append(TileGemmShape(tile, warps, fitting[0]))
    return tuple(shapes)


class _Loads(NamedTuple):
    """How an operand comes from memory."""

    nbytes: int  # that one load brings
    is_transposed: bool  # by the threads, on its way to LDS
    address_registers: float  # for each load


@functools.lru_cache(maxsize=16)
def _loads(case: GemmCase) -> list[_Loads]:
    """For A and B."""
    found = []
    for view in (case.problem.a, case.problem.b):
        runs_along_rows = lang.contiguous_axis(view) == 0
        nbytes = lang.vector_bytes(view, 1 if runs_along_rows else 2)
        ldmatrix_transposes = case.target.has("ldmatrix") and case.dtype.itemsize == 2
        # Without buffer instructions, every load has a 64-bit address and a branch.
        address_registers = 1.5 if case.loads_by_buffer else 2.5
        axes = lang.strided_axes(view)
        if axes is None or any(len(parts) > 1 for parts in axes):
            address_registers += 2
        found.append(_Loads(nbytes, runs_along_rows and not ldmatrix_transposes, address_registers))
    return found


def warps_along(shape: TileGemmShape) -> tuple[int, int]:
    """M and N."""
    assert shape.block_warps is not None
    return shape.block_warps[0], shape.block_warps[1]


def accumulator_registers(shape: TileGemmShape, target: Target) -> int:
    m, n, _ = shape.block_tile
    return m * n // (shape.num_warps * target.warp_size)


def allowed_registers(shape: TileGemmShape, case: GemmCase) -> int:
    return case.target.registers_per_thread(shape.num_warps * (case.traits.blocks_per_cu or 1))


def stage_bytes(shape: TileGemmShape, dtype: lang.DType) -> int:
    """Of one K tile of A and of B."""
    m, n, k = shape.block_tile
    return (m + n) * k * dtype.itemsize


def count_registers(
    shape: TileGemmShape, case: GemmCase, fragment_sets: float, fetched_tiles: int
) -> tuple[int, float]:
    """The accumulator's, and those of all other tiles and their addresses.

    So many K tiles are held as the matrix instruction's operands, and so many are on their way from memory.
    """
    m, n, k = shape.block_tile
    warps_m, warps_n = warps_along(shape)
    registers_of_a_row = k * case.dtype.itemsize / (4 * shape.num_warps * case.target.warp_size)

    # 1. Fragments. Every warp along N holds the same rows of A, and every warp along M those of B.
    a_copies, b_copies = case.fragment_copies
    fragments = (a_copies * m * warps_n + b_copies * n * warps_m) * registers_of_a_row * fragment_sets

    # 2. Tiles that have been fetched, and their addresses.
    fetched = 0.0
    addresses = 0.0
    for rows, loads in zip((m, n), _loads(case)):
        loads_of_a_register = 4 / loads.nbytes
        tiles = fetched_tiles + 0.5 if loads.is_transposed else fetched_tiles
        fetched += rows * registers_of_a_row * max(1, loads_of_a_register) * tiles  # a narrow load takes a whole one
        addresses += rows * registers_of_a_row * loads_of_a_register * loads.address_registers

    # 3. The epilogue reuses those, and only the accumulator lives through both.
    epilogue = _REGISTERS_OF_AN_EPILOGUE_ARRAY * (len(case.problem.arrays) + len(case.problem.wide_arrays))
    accumulator = accumulator_registers(shape, case.target)
    if case.problem.quantization[0]:  # a thread's sums lie in many rows, each with a scale of A's
        fragments += accumulator / 2
    if case.problem.is_scaled:  # a block's sums, before they are scaled
        accumulator *= 2
    fetched += _REGISTERS_FOR_COMPUTING * sum(map(lang.is_computed, (case.problem.a, case.problem.b)))
    return accumulator, max(fragments + fetched + addresses, epilogue)


def spare_registers(shape: TileGemmShape, case: GemmCase, fragment_sets: int = 1, fetched_tiles: int = 1) -> float:
    accumulator, others = count_registers(shape, case, fragment_sets, fetched_tiles)
    spare = min(allowed_registers(shape, case), _MOST_REGISTERS) - (accumulator + others + _OTHER_REGISTERS)
    return min(spare, _MOST_ACCUMULATORS - accumulator) if accumulator > _MOST_ACCUMULATORS else spare


def cycles(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64]:
    m, n, k = shape.block_tile
    warps = shape.num_warps
    warps_m, warps_n = warps_along(shape)
    k_bytes = k * case.dtype.itemsize

    # 1. A step lasts as long as its busiest unit: the matrix cores, LDS, or the way from L2.
    multiplying = m * n * k_bytes / _MULTIPLIED_BYTES * _SIMDS / min(_SIMDS, warps)
    if case.dtype.itemsize == 4 and case.precision == "exact":
        multiplying *= _FP32_SLOWDOWN
    in_lds = (m * (1 + warps_n) + n * (1 + warps_m)) * k_bytes / _LDS_BYTES  # one write, and a read by each warp
    fetching = (m + n) * k_bytes / _FETCHED_BYTES

    # 2. Some work never overlaps with that.
    step = max(multiplying, in_lds, fetching) + _UNHIDDEN_LDS_SHARE * in_lds + load_cycles(shape, case, warps)
    return sizes.count_waves(shape) * item_cycles(shape, case, sizes, step + _CYCLES_OF_A_STEP, warps)


def load_cycles(shape: TileGemmShape, case: GemmCase, warps: int) -> float:
    """To issue the loads of one step, if so many warps issue at a time."""
    m, n, k = shape.block_tile
    k_bytes = k * case.dtype.itemsize
    a_loads, b_loads = _loads(case)
    loads = (m * k_bytes / a_loads.nbytes + n * k_bytes / b_loads.nbytes) / (warps * case.target.warp_size)
    return _CYCLES_OF_A_LOAD * loads


def item_cycles(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes, step: float, warps: int) -> NDArray[np.float64]:
    """A work item takes all its steps, of so many cycles each, and then its epilogue."""
    m, n, _ = shape.block_tile
    epilogue = m * n / (_RESULTS_OF_A_WARP_CYCLE * warps)
    assert shape.warp_tile is not None
    if case.problem.is_in_halves and n // case.problem.column_parts % (warps_along(shape)[1] * shape.warp_tile[1]):
        step *= _PARTED_WARPS_FACTOR
    return sizes.count_steps(shape) * step + epilogue + _CYCLES_OF_A_TILE
