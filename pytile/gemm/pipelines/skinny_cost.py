"""What the blocks of `GemmPipelineSkinny` take, for traffic.py."""

import math

import numpy as np

from pytile.gemm.case import GemmCase
from pytile.gemm.pipelines.traffic import (
    FITTED,
    Blocks,
    Constants,
    Cost,
    Number,
    Sizes,
    Tilings,
    accesses_to,
    arrays_of,
    dividing,
)

_OTHER_REGISTERS = 22


def registers(case: GemmCase, tilings: Tilings) -> Number:
    """The sums, and a step's operands with their addresses."""
    total = _OTHER_REGISTERS + tilings["m"].slots * tilings["n"].slots
    for array, rows in zip(arrays_of(case), "mn"):
        width = np.gcd(np.asarray(tilings[array.axes[0]].run, int), array.vector)
        loads = tilings[rows].slots * tilings["k"].slots / width
        total = total + loads * (np.ceil(width * array.itemsize / 4) + 0.5) + 2 * tilings[rows].slots
    return total


def lds_bytes(tilings: Tilings) -> Number:
    """For the sums of the warps that share K."""
    k_warps = tilings["k"].warps
    return np.where(k_warps > 1, 4 * k_warps * tilings["m"].length * tilings["n"].length, 0)


def describe_blocks(case: GemmCase, tilings: Tilings, sizes: Sizes, constants: Constants = FITTED) -> Blocks:
    a, b, out = arrays_of(case)
    m, n, k = (tilings[axis] for axis in "mnk")
    warp_size = case.target.warp_size
    warps = math.prod(dealt.warps for dealt in tilings.values())
    sums = m.slots * n.slots

    # 1. A step.
    loads = [accesses_to(array, tilings, sizes) for array in (a, b)]
    instructions = constants.step + sums * k.slots + constants.load * sum(load.number for load in loads)
    instructions = instructions + dividing(a, tilings, "k") + dividing(b, tilings, "k")
    if case.dtype.itemsize < 4:
        instructions = instructions + constants.conversion * (m.slots + n.slots) * k.slots
    step = Cost(instructions, sum(load.l1_cycles(warp_size, constants) for load in loads), constants.latency)

    # 2. The rest of a tile: finding it, joining the sums of the threads that share K, and storing them.
    stores = accesses_to(out, tilings, sizes)
    stores = stores._replace(number=stores.number / k.warps)
    shuffles = sums * np.log2(k.lanes)
    through_lds = np.where(k.warps > 1, 2 * sums, 0)
    instructions = constants.tile + 2 * sums + constants.shuffle * shuffles + constants.store * stores.number
    instructions = instructions + through_lds + dividing(out, tilings, "batch", "m", "n")
    tile = Cost(
        instructions,
        stores.l1_cycles(warp_size, constants) + constants.lds * (shuffles + through_lds),
        constants.tile_latency + constants.staged_latency * (k.warps > 1),
    )

    lengths = {axis: dealt.length for axis, dealt in tilings.items()}
    all_stores = stores._replace(number=stores.number * warps)
    return Blocks(lengths, warps, registers(case, tilings), lds_bytes(tilings), step, tile, all_stores)
