"""The cycles of `GemmPipelineMixedInput` on an H100. They only have to order its candidates."""

import numpy as np

from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines.mixed_input_decode import is_converted_in_pairs
from pytile.gemm.pipelines.traffic import Floats
from pytile.gemm.pipelines.warp_specialized_l2 import tiles_down
from pytile.gemm.shape import TileGemmShape

# Of a warpgroup, for each K.
_LEAST_WGMMA_CYCLES = 1.0
_WGMMA_CYCLES_OF_A_ROW = 1 / 32
_PAIRED_CYCLES = 1.0  # to convert its codes
_BYTEWISE_CYCLES = 0.5  # more, where they are not interleaved
_FP32_CYCLES = 3.0

_STEP_LATENCY = 250
_UNHIDDEN_SHARE = 0.3  # of the converting and scaling
_TILE_CYCLES = 800
_RESULTS_A_CYCLE = 12
_MEMORY_BYTES_A_CYCLE = 1650
_BYTES_A_CYCLE_OF_A_UNIT = 40


def count_tiles(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> Floats:
    m, n, _ = shape.block_tile
    return np.maximum(1, tiles_down(m, case, sizes) * sizes.batch * -(-sizes.n // n))


def _step_cycles(shape: TileGemmShape, case: GemmCase) -> float:
    m, n, k = shape.block_tile
    side = case.problem.quantization[1]
    assert side is not None
    warpgroups = n / 64
    multiplying = k * max(_LEAST_WGMMA_CYCLES, m * _WGMMA_CYCLES_OF_A_ROW)
    converting = _PAIRED_CYCLES if is_converted_in_pairs(side, case.dtype) else _FP32_CYCLES
    if not side.is_interleaved:
        converting += _BYTEWISE_CYCLES
    scaling = k / case.problem.scale_depth(k) * m / 2
    beside = k * converting + scaling
    alone = max(multiplying, k * converting) + scaling + _STEP_LATENCY
    together = warpgroups * (max(multiplying, beside) + _UNHIDDEN_SHARE * min(multiplying, beside))
    return max(alone, together, (2 * m + n / side.codes_per_byte) * k / _BYTES_A_CYCLE_OF_A_UNIT)


def cycles(shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> Floats:
    m, n, _ = shape.block_tile
    side = case.problem.quantization[1]
    assert side is not None
    waves = np.ceil(count_tiles(shape, case, sizes) * sizes.split_k / sizes.compute_units)
    working = waves * (sizes.count_steps(shape) * _step_cycles(shape, case) + _TILE_CYCLES + m * n / _RESULTS_A_CYCLE)
    in_memory = (sizes.a_bytes + sizes.b_bytes / (2 * side.codes_per_byte)) / _MEMORY_BYTES_A_CYCLE
    return np.power(working**4 + in_memory**4, 1 / 4)
