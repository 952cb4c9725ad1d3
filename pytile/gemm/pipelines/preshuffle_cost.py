"""The tiles, registers and cycles of `GemmPipelinePreshuffle`.

Nothing here is timed. The rates are the card's, and the registers were set so that no default spills.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import single_role_cost
from pytile.gemm.pipelines.comp_v6_cost import CACHE_GAIN, REGISTERS_OF_A_KIND, SIMDS, effective_waves
from pytile.gemm.pipelines.preshuffle_parts import (
    BAND,
    BLOCK,
    SCALED_AT_ONCE,
    VECTOR_BYTES,
    Parts,
    a_bytes,
    is_microscaled,
    joins_scales,
    microscaled_shapes,
    reads_ahead,
    scales_each_step,
    staged_scale_lengths,
    vector_bytes,
)
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape

_TILE_ROWS = (256, 128, 64, 32, 16)
_COLUMNS_AND_WARPS = ((256, (2, 4)), (256, (1, 8)), (128, (2, 4)), (128, (1, 8)), (128, (1, 4)), (64, (1, 4)))
_LARGER_SIDE = 32  # of an MFMA
_LARGEST_TILE, _ITS_WARPS = (256, 256), (1, 4)  # whose sums fill the accumulation registers
_LARGEST_SCALED_TILE, _SCALING_WARPS = (192, 256), (2, 4)  # whose sums stay in the ordinary registers, to be scaled
_VECTORS_OF_A_STEP = (2, 1)  # that a lane loads from each band of B

_UNHIDDEN_SHARE = 0.5  # of the cycles of LDS, and of vector instructions
_CYCLES_OF_A_VECTOR_INSTRUCTION = 4
_INSTRUCTIONS_FOR_A_CODE = 2
_CYCLES_OF_A_STEP = 100

# Registers of a thread.
_REGISTERS_OF_AN_EPILOGUE_ARRAY = 24
_REGISTERS_FOR_EXPONENTS = 40
_REGISTERS_FOR_SCALING = 20
_REGISTERS_FOR_CHAINS = 32  # of several MFMAs on one part's sums, which the compiler moves from one to the next
_OTHER_REGISTERS = 16


class _Bytes(NamedTuple):
    """Of an element."""

    a: float  # in LDS
    b: float  # in memory
    multiplied: float  # B's, as the matrix instruction takes it


def _element_bytes(case: GemmCase, uses_exponents: bool) -> _Bytes:
    of_b = case.problem.quantization[1]
    b = 1 / of_b.codes_per_byte if of_b else case.dtype.itemsize
    return _Bytes(a_bytes(case.problem, uses_exponents), b, b if uses_exponents else case.dtype.itemsize)


def _warp_tile(case: GemmCase, side: int, block_k: int) -> tuple[int, int, int]:
    """Deep enough for each lane to load 16 bytes of B, where the tile and the scales' blocks allow."""
    if natives := [k for m, _, k in microscaled_shapes(case.problem, case.target) if m == side and block_k % k == 0]:
        return side, side, natives[0]
    wanted = int(case.target.warp_size // side * VECTOR_BYTES / _element_bytes(case, False).b)
    deepest = max(k for m, _, k in case.target.matrix_shapes(case.dtype, case.precision) if m == side)
    return side, side, math.gcd(max(wanted, deepest), case.problem.scale_depth(block_k))


def _usual_side(case: GemmCase, rows: int, columns: int) -> int:
    """Of the instruction, for a warp's share of a tile. With the larger, a lane needs half as many of A's scales."""
    problem = case.problem
    scales_rows = problem.quantization[0] and scales_each_step(problem) and not microscaled_shapes(problem, case.target)
    return _LARGER_SIDE if scales_rows and case.target.warp_size == 64 and min(rows, columns) >= _LARGER_SIDE else BAND


def _step_depths(case: GemmCase) -> list[int]:
    """Where nothing is converted, most vector instructions scale sums. A step of half a block would double them."""
    problem, row_bytes = case.problem, case.target.warp_size // BAND * VECTOR_BYTES
    depths = [int(count * row_bytes / _element_bytes(case, False).b) for count in _VECTORS_OF_A_STEP]
    if not problem.scales_change_along_k or lang.is_computed(problem.b) or case.target.warp_size == 32:
        return depths
    return [k for k in depths if problem.scale_depth(k) == problem.scale_depth(max(depths))]


def list_shapes(case: GemmCase) -> list[TileGemmShape]:
    given, has_exponents = case.shape, bool(microscaled_shapes(case.problem, case.target))
    depths = _step_depths(case)
    if given:
        arrangements = [given.block_warps[:2]] if given.block_warps else [(1, 8), (2, 4), (1, 4), (1, 2), (1, 1)]
        tilings = [(given.block_tile, warps, BAND) for warps in arrangements]
    else:
        usual = itertools.product(_TILE_ROWS, _COLUMNS_AND_WARPS, depths)
        tilings = [((m, n, k), warps, _usual_side(case, m // warps[0], n // warps[1])) for m, (n, warps), k in usual]
        if _usual_side(case, *_LARGEST_SCALED_TILE) == _LARGER_SIDE:
            tilings += [((*_LARGEST_SCALED_TILE, min(depths)), _SCALING_WARPS, _LARGER_SIDE)]
    if case.target.warp_size == 64 and (has_exponents or not case.problem.is_scaled):
        tiles = [given.block_tile] if given else [(*_LARGEST_TILE, k) for k in depths]
        tilings += [(tile, _ITS_WARPS, _LARGER_SIDE) for tile in tiles]

    shapes = []
    for tile, (m_warps, n_warps), side in tilings:
        warp_tile = (given and given.warp_tile) or _warp_tile(case, side, tile[2])
        if single_role_cost.divides(tile, (m_warps, n_warps, 1), warp_tile):
            shapes.append(TileGemmShape(tile, (m_warps, n_warps, 1), warp_tile))
    if has_exponents and not given:
        return [shape for shape in shapes if is_microscaled(case.problem, shape, case.target)]
    return shapes


def lds_bytes(shape: TileGemmShape, case: GemmCase) -> int:
    problem, (m, n, k) = case.problem, shape.block_tile
    if is_microscaled(problem, shape, case.target):
        return 2 * (int(m * k * a_bytes(problem, True)) + (m + n + 4 * VECTOR_BYTES) * (k // BLOCK + 4))
    scales = 0
    if problem.quantization[0] and scales_each_step(problem):
        parts, threads = Parts.of(shape, problem, uses_exponents=False), shape.num_warps * case.target.warp_size
        scales = math.prod(staged_scale_lengths(problem, parts, threads, bool(case.traits.pad_m)))
    return 2 * (m * k * case.dtype.itemsize + 4 * scales)


def _scales_twice(problem: GemmProblem, parts: Parts) -> bool:
    shared = (problem.shares_one_scale(side, parts.block_tile[side], parts.tile[side]) for side in (0, 1))
    return all(problem.quantization) and not any(shared)


def _instruction_depth(shape: TileGemmShape, case: GemmCase) -> int:
    """Were the instruction 16 wide. A wider one is so much shallower."""
    assert shape.warp_tile is not None
    side, _, depth = shape.warp_tile
    natives = case.target.matrix_shapes(case.dtype, case.precision)
    return max((m * k // BAND for m, _, k in natives if side % m == 0 and depth % k == 0), default=1)


def _registers_for_b_scales(shape: TileGemmShape, case: GemmCase, parts: Parts) -> float:
    """With the zeros, for two steps. Unless they are prepared, each has a load and an address."""
    assert shape.warp_tile is not None
    of_b = case.problem.quantization[1]
    if of_b is None:
        return 0
    if joins_scales(case.problem, parts) and not of_b.zeros:
        return parts.across
    is_shared = not case.traits.transpose_c or case.problem.shares_one_scale(1, shape.block_tile[1], parts.tile[1])
    scales, zeros = 1 if is_shared else math.prod(shape.warp_tile[:2]) / case.target.warp_size, 1 if of_b.zeros else 0
    of_a_part = 3 * (max(1, scales / 2) + zeros) + 1 if of_b.is_preshuffled else 4 * (scales + zeros)
    return of_a_part * parts.across * parts.blocks


def spare_registers(shape: TileGemmShape, case: GemmCase) -> float:
    assert shape.warp_tile is not None
    problem, (m, n, k) = case.problem, shape.block_tile
    uses_exponents = is_microscaled(problem, shape, case.target)
    parts, element = Parts.of(shape, problem, uses_exponents), _element_bytes(case, uses_exponents)
    m_warps, n_warps = single_role_cost.warps_along(shape)
    a_copies, b_copies = case.fragment_copies
    register = 4 * case.target.warp_size  # bytes

    # 1. Two steps of B, one of A on its way to LDS, and their addresses.
    b_step = b_copies * n // n_warps * k * element.b / register
    a_step = m * k * element.a / (register * shape.num_warps)
    b_vector = min(VECTOR_BYTES, min(shape.warp_tile[1], 32) * shape.warp_tile[2] * element.b / case.target.warp_size)
    a_vector = max(vector_bytes(problem.a, axis) for axis in (1, 2))
    a_loads, b_loads = 4 * a_step / a_vector, 4 * b_step / b_vector
    others = 2 * b_step + max(a_step, a_loads) + (a_loads + b_loads) * (1 if case.loads_by_buffer else 3)

    # 2. One or two rows of parts from LDS, and a block of B that has been converted.
    rows = 2 if reads_ahead(problem, shape, case.target) else 1
    others += rows * a_copies * parts.tile[0] // m_warps * parts.tile[2] * element.a / register
    if element.multiplied != element.b:
        others += b_copies * n // n_warps * parts.tile[2] * element.multiplied / register

    # 3. Two steps of scales and zeros, and the sums that wait for theirs.
    accumulator = single_role_cost.accumulator_registers(shape, case.target)
    scales_sums = scales_each_step(problem) and not uses_exponents
    if uses_exponents:
        others += _REGISTERS_FOR_EXPONENTS
    if scales_sums:
        others += _registers_for_b_scales(shape, case, parts)
        sums_of_a_part = accumulator / (parts.down * parts.across)
        others += math.ceil(SCALED_AT_ONCE / sums_of_a_part) * sums_of_a_part
        others += _REGISTERS_FOR_SCALING
    elif not uses_exponents and (parts.blocks > 1 or parts.tile[2] > _instruction_depth(shape, case)):
        others += _REGISTERS_FOR_CHAINS

    # 4. The epilogue reuses those. If the compiler may take accumulation registers, it copies sums to scale them.
    others = max(others, _REGISTERS_OF_AN_EPILOGUE_ARRAY * (2 + len(problem.arrays) + len(problem.wide_arrays)))
    others += _OTHER_REGISTERS
    spare = single_role_cost.allowed_registers(shape, case) - accumulator - others
    if scales_sums and single_role_cost.allowed_registers(shape, case) > REGISTERS_OF_A_KIND:
        return -1
    return min(spare, REGISTERS_OF_A_KIND - others)


def _multiplying_cycles(shape: TileGemmShape, case: GemmCase, element: _Bytes) -> float:
    """An instruction that is deeper than fp16's is taken to be so much faster."""
    card, (side, _, depth) = case.target.card, case.target.matrix_shapes("float16")[0]
    gain = _instruction_depth(shape, case) * BAND / (side * depth)
    if is_microscaled(case.problem, shape, case.target):
        gain = 2 / max(element.a, element.multiplied)
    operations_of_a_cycle = gain * card.matrix_rate / (card.clock * card.compute_units)
    return 2 * math.prod(shape.block_tile) / operations_of_a_cycle * SIMDS / min(SIMDS, shape.num_warps)


def cycles(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64]:
    problem, target, (m, n, k) = case.problem, case.target, shape.block_tile
    uses_exponents = is_microscaled(problem, shape, target)
    parts, element = Parts.of(shape, problem, uses_exponents), _element_bytes(case, uses_exponents)
    m_warps, n_warps = single_role_cost.warps_along(shape)
    issuing = min(SIMDS, shape.num_warps)  # warps of one SIMD take turns

    # 1. Converting B, which each warp along M does for itself, and scaling the sums.
    instructions = m_warps * n * k * _INSTRUCTIONS_FOR_A_CODE if element.multiplied != element.b else 0
    if scales_each_step(problem) and not uses_exponents:
        instructions += m * n * parts.blocks * (2 if _scales_twice(problem, parts) else 1)
    computing = instructions / target.warp_size * _CYCLES_OF_A_VECTOR_INSTRUCTION / issuing

    # 2. As for GemmPipelineCompV6, moving data slows the products even where it overlaps with them. A second warp
    # along M finds most of its B in the cache.
    in_lds = m * k * element.a * (1 + n_warps) / (4 * target.lds_banks)
    fetched_bytes = (m * element.a + n * element.b * (3 + m_warps) / 4) * k
    fetching = fetched_bytes * target.compute_units * target.card.clock / (CACHE_GAIN * target.card.memory_bandwidth)
    step = _multiplying_cycles(shape, case, element) + _UNHIDDEN_SHARE * (computing + in_lds) + fetching

    # 3. The work items run in waves.
    waves = effective_waves(shape, sizes)
    return waves * single_role_cost.item_cycles(shape, case, sizes, step + _CYCLES_OF_A_STEP, issuing)
