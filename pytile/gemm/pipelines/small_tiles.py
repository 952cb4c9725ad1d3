"""Tiles that are fitted to a short M, N or K, on so few warps that many blocks share a unit."""

import itertools
from collections.abc import Iterator

import numpy as np

from pytile.gemm.case import GemmCase
from pytile.gemm.pipelines.comp_v6 import GemmPipelineCompV6
from pytile.gemm.pipelines.single_role import GemmPipelineV1
from pytile.gemm.pipelines.single_role_cost import list_shapes, warps_along
from pytile.gemm.pipelines.traffic import (
    FITTED,
    LANES_A_CYCLE,
    LINE_BYTES,
    Accesses,
    Array,
    Blocks,
    Constants,
    Cost,
    Dealt,
    Fitted,
    Number,
    Sizes,
    Tilings,
    accesses_to,
    arrays_of,
    dividing,
    launch_cycles,
    summing_cycles,
)
from pytile.gemm.shape import TileGemmShape

_ROWS = (8, 16, 24, 32, 48, 64, 128)
_K_BYTES = (16, 32, 64, 96, 128, 256, 512)
_ARRANGEMENTS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
_FILLING_WARPS = (8, 24)  # on each compute unit, that a split of K is made to reach
_LEAST_STEPS = 2  # of each part of a split
_OTHER_REGISTERS = 26
_MOST_REGISTERS = 168
_MATRIX_SHARE = 0.5  # of the matrix units' peak


def _raked(array: Array, lengths: Sizes, warps: Number, warp_size: int, run: int) -> Tilings:
    """How the threads copy a tile, as `lang.make_raked_distribution` deals it."""
    fastest, other = array.matrix_axes
    columns, rows = (np.asarray(lengths[axis], int) for axis in (fastest, other))
    each = np.maximum(1, columns * rows // (np.asarray(warps, int) * warp_size))
    width = np.gcd(np.gcd(columns, each), run)
    lanes = np.gcd(columns // width, warp_size)
    repeats = columns / (width * lanes)
    return {
        fastest: Dealt(repeats, 1, lanes, width),
        other: Dealt(each / (repeats * width), 1, warp_size / lanes, 1),
        "batch": Dealt(1, 1, 1, 1),
    }


def describe_blocks(
    case: GemmCase, lengths: Sizes, warps_m: Number, warps_n: Number, sizes: Sizes, constants: Constants = FITTED
) -> Blocks:
    a, b, out = arrays_of(case)
    m, n, k = (lengths[axis] for axis in "mnk")
    target, itemsize = case.target, case.dtype.itemsize
    warp_size, warps = target.warp_size, warps_m * warps_n
    sums = m * n / (warps * warp_size)

    # 1. A step.
    copies = [_raked(array, lengths, warps, warp_size, 16 // itemsize) for array in (a, b)]
    loads = [accesses_to(array, copy, sizes) for array, copy in zip((a, b), copies)]
    a_copies, b_copies = case.fragment_copies
    fragments = (a_copies * m / warps_m + b_copies * n / warps_n) * k * itemsize / (4 * warp_size)
    multiplying = constants.staged_product * sums * k
    if itemsize < 4 or case.precision == "tf32":
        card = target.card
        rate = _MATRIX_SHARE * card.matrix_rate / (card.compute_units * card.clock * itemsize)
        multiplying = sums * k * LANES_A_CYCLE / rate
    instructions = constants.staged_step + constants.staged_load * sum(load.number for load in loads)
    instructions = instructions + multiplying + fragments / 4 + sum(map(dividing, (a, b), copies, "kk"))
    if itemsize != 2 or not target.has("ldmatrix"):
        transposed = sum(rows * k for array, rows in ((a, m), (b, n)) if array.matrix_axes[0] != "k")
        instructions = instructions + constants.transposed_load * transposed / (warps * warp_size)
    stage_bytes = (m + n) * k * itemsize
    in_lds = constants.lds * (stage_bytes / warps + 4 * fragments * warp_size) / LINE_BYTES
    in_l1 = in_lds + sum(load.l1_cycles(warp_size, constants) for load in loads)
    step = Cost(instructions, in_l1, constants.latency + constants.staged_latency)

    # 2. The rest of a tile, whose sums leave through LDS.
    leaving = _raked(out, lengths, warps, warp_size, out.vector)
    stores: Accesses = accesses_to(out, leaving, sizes)
    instructions = constants.staged_tile + constants.staged_sum * sums + constants.store * stores.number
    instructions = instructions + dividing(out, leaving, "batch", "m", "n")
    in_l1 = stores.l1_cycles(warp_size, constants) + constants.lds * (sums + stores.number)
    tile = Cost(instructions, in_l1, constants.tile_latency + constants.staged_latency)

    registers = _OTHER_REGISTERS + sums + fragments + sum(load.words + load.number for load in loads)
    _, slower = out.matrix_axes
    inside = np.minimum(1, sizes[slower] / lengths[slower])
    all_stores = stores._replace(number=stores.number * warps * inside)
    return Blocks(lengths, warps, registers, stage_bytes, step, tile, all_stores)


def small_tile_blocks(case: GemmCase, shape: TileGemmShape, sizes: Sizes, constants: Constants = FITTED) -> Blocks:
    lengths = {"batch": 1, **dict(zip("mnk", shape.block_tile))}
    return describe_blocks(case, lengths, *warps_along(shape), sizes, constants)


def _lengths(choices: list[int], grain: int, size: Number) -> list[int]:
    """Up to the first that covers the size."""
    multiples = [length for length in choices if length % grain == 0]
    return multiples[: 1 + sum(length < size for length in multiples)]


def fit_small_tiles(case: GemmCase, sizes: Sizes, units: int, may_split: bool) -> Iterator[Fitted]:
    """The cheapest first."""
    # 1. Every tile and arrangement of warps.
    native_m, native_n, native_k = min(case.target.matrix_shapes(case.dtype, case.precision))
    depths = [nbytes // case.dtype.itemsize for nbytes in _K_BYTES]
    if case.target.vendor == "amd":  # where a tile of another depth has bank conflicts if it is transposed
        depths = [depth for depth in depths if depth.bit_count() == 1 or depth >= sizes["k"]]
    rows = [
        (m, n, k, warps_m, warps_n, filling)
        for m in _lengths(list(_ROWS), native_m, sizes["m"])
        for n in _lengths(list(_ROWS), native_n, sizes["n"])
        for warps_m, warps_n in _ARRANGEMENTS
        if m % (native_m * warps_m) == 0 and n % (native_n * warps_n) == 0
        for k, filling in itertools.product(_lengths(depths, native_k, sizes["k"]), (0, *_FILLING_WARPS))
    ]
    m, n, k, warps_m, warps_n, filling = np.array(rows, np.float64).T
    blocks = describe_blocks(case, {"batch": 1, "m": m, "n": n, "k": k}, warps_m, warps_n, sizes)

    # 2. K is split where there are too few warps.
    warps = sizes["batch"] * np.ceil(sizes["m"] / m) * np.ceil(sizes["n"] / n) * blocks.warps
    split_k = np.maximum(1, np.minimum(filling * units // warps, np.ceil(sizes["k"] / k) // _LEAST_STEPS))
    is_listed = ((filling == 0) | (may_split & (split_k > 1))) & (blocks.registers <= _MOST_REGISTERS)

    cycles = np.asarray(launch_cycles(case, blocks, sizes, split_k, units) + summing_cycles(sizes, split_k))
    # AMD's compilers would have V1 wait for all its loads in each step.
    pipeline = GemmPipelineCompV6(tiles_in_flight=1) if case.target.vendor == "amd" else GemmPipelineV1()
    for at in np.argsort(cycles, kind="stable"):
        if is_listed[at]:
            given = TileGemmShape(rows[at][:3], (*rows[at][3:5], 1))
            for shape in list_shapes(given, case.dtype, case.target, case.precision):
                yield Fitted(shape, pipeline, int(split_k[at]), float(cycles[at]))
