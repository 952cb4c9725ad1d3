"""The slices, registers and cycles of GemmPipelineCompV6, which GemmPipelinePingPong shares.

Nothing here is timed. The rates are the card's, and the registers were set so that no default spills.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from pytile import lang
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import single_role_cost
from pytile.gemm.pipelines.layouts import contiguous_in_memory
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.targets import Target

_MOST_SLICE_REGISTERS = 32
REGISTERS_OF_A_KIND = 256  # CDNA has so many for accumulators, and as many for the rest
_OTHER_REGISTERS = 56
_REGISTERS_FOR_DOUBLED_FRAGMENTS = 8  # RDNA3's, which both halves of a wave hold
_COPY_BYTES = 16
SIMDS = 4

CACHE_GAIN = 4  # a compute unit fetches so many times its share of the memory's bandwidth
_UNHIDDEN_LDS_SHARE = 0.5
_CYCLES_OF_A_STEP = 100


def slice_depth(shape: TileGemmShape, dtype: lang.DType, target: Target) -> int:
    """Two slices, or more where a thread would hold too much of one; and one if the tile is only a warp tile deep."""
    assert shape.warp_tile is not None
    m, n, k = shape.block_tile
    warps_m, warps_n = single_role_cost.warps_along(shape)
    registers_of_a_k = (m / warps_m + n / warps_n) * dtype.itemsize / (4 * target.warp_size)
    least = shape.warp_tile[2]
    depths = [depth for depth in range(least, k, least) if k % depth == 0]
    return max([least, *(depth for depth in depths if depth * registers_of_a_k <= _MOST_SLICE_REGISTERS)])


@functools.lru_cache(maxsize=16)
def _is_copied_in_wide_vectors(view: lang.TensorView) -> bool:
    return lang.vector_bytes(view, 1 + contiguous_in_memory(view)) == _COPY_BYTES


def copies_directly(
    problem: GemmProblem, shape: TileGemmShape, traits: TileGemmTraits, target: Target, in_flight: int
) -> bool:
    """Whether the tiles go straight to LDS. Only gfx950's copies are wide enough to beat loads and writes."""
    if in_flight < 2 or not target.has("transposed_lds_reads") or not problem.has_plain_operands:
        return False
    m, n, k = shape.block_tile
    itemsize = problem.a.dtype.itemsize
    # Every thread has to take part in each copy, or the waits could not count them. A swizzle needs powers of two.
    is_even = all(rows * k * itemsize % (_COPY_BYTES * shape.num_warps * target.warp_size) == 0 for rows in (m, n))
    fits = in_flight * (m + n) * k * itemsize <= target.lds_bytes // (traits.blocks_per_cu or 1)
    is_aligned = _is_copied_in_wide_vectors(problem.a) and _is_copied_in_wide_vectors(problem.b)
    # fp32 is multiplied so slowly that its loads hardly count.
    return itemsize <= 2 and is_aligned and is_even and fits and (m * n * k).bit_count() == 1


def spare_registers(shape: TileGemmShape, case: GemmCase, fragment_tiles: float, fetched_tiles: int) -> float:
    """With so many K tiles held as the matrix instruction's operands, and so many on their way from memory."""
    accumulator, others = single_role_cost.count_registers(shape, case, fragment_tiles, fetched_tiles)
    others += _OTHER_REGISTERS + (_REGISTERS_FOR_DOUBLED_FRAGMENTS if max(case.fragment_copies) == 2 else 0)
    spare = single_role_cost.allowed_registers(shape, case) - accumulator - others
    return min(spare, REGISTERS_OF_A_KIND - others, REGISTERS_OF_A_KIND - accumulator)


def _multiplying_cycles(shape: TileGemmShape, case: GemmCase) -> float:
    """An instruction that is deeper than fp16's is taken to last as long."""
    m, n, k = shape.block_tile
    card = case.target.card
    own, usual = case.target.matrix_shapes(case.dtype, case.precision)[0], case.target.matrix_shapes("float16")[0]
    operations_of_a_cycle = card.matrix_rate / (card.clock * card.compute_units) * own[2] / usual[2]
    return 2 * m * n * k / operations_of_a_cycle * SIMDS / min(SIMDS, shape.num_warps)


def effective_waves(shape: TileGemmShape, sizes: GemmSizes) -> NDArray[np.float64]:
    """A last wave that leaves compute units idle leaves their power and bandwidth to the others."""
    items = sizes.count_tiles(shape) * sizes.split_k
    return np.maximum(1, (sizes.count_waves(shape) + items / sizes.compute_units) / 2)


def cycles(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64]:
    m, n, k = shape.block_tile
    warps_m, warps_n = single_role_cost.warps_along(shape)
    k_bytes = k * case.dtype.itemsize
    card = case.target.card
    issuing = min(SIMDS, shape.num_warps)  # warps of one SIMD take turns
    memory_bytes_of_a_cycle = card.memory_bandwidth / card.clock

    # 1. These cards are limited by their power, so moving data slows the products even where it overlaps with them.
    # Adding it up gives the largest tile 60% of an MI325X's peak, which is what the best kernels are reported to reach.
    in_lds = (m * (1 + warps_n) + n * (1 + warps_m)) * k_bytes / (4 * case.target.lds_banks)
    fetching = (m + n) * k_bytes * card.compute_units / (CACHE_GAIN * memory_bytes_of_a_cycle)
    step = _multiplying_cycles(shape, case) + _UNHIDDEN_LDS_SHARE * in_lds + fetching
    step += single_role_cost.load_cycles(shape, case, issuing) + _CYCLES_OF_A_STEP

    # 2. The work items run in waves.
    computing = effective_waves(shape, sizes) * single_role_cost.item_cycles(shape, case, sizes, step, issuing)

    # 3. Nothing is left to hide the writing of a split's partial sums, of 4 bytes each.
    results = sizes.m * (sizes.batch * sizes.n)
    computing = computing + np.where(sizes.split_k > 1, 4 * sizes.split_k * results / memory_bytes_of_a_cycle, 0)

    # 4. Every array passes between the memory and the chip at least once.
    result_bytes = results * case.problem.out.dtype.itemsize
    in_memory = (sizes.a_bytes + sizes.b_bytes + result_bytes) / memory_bytes_of_a_cycle
    return np.hypot(computing, in_memory)
