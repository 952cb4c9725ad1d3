"""The constants of the model. `FITTED` is fitted to an H100's times by benchmarks/explain.py."""

from typing import NamedTuple

from pytile.core.dtypes import DType
from pytile.targets import Target
from pytile.targets.cards import USUAL_CARDS

SECTOR_BYTES = 32  # the least that L2 moves
LINE_BYTES = 128  # the most that one request to it covers
WIDEST_VECTOR_BYTES = 16


class Rates(NamedTuple):
    """Cycles are those of the vendor's clock, and a share is of the vendor's peak."""

    # The card.
    launch_seconds: float
    next_launch_seconds: float  # of the same plan
    dispatch_cycles: float  # from the start of one block to that of the next
    memory_share: float
    l2_bytes: float  # in a cycle, for each compute unit, while all are at work
    l2_read_cost: float  # of those, for a byte that is read
    contention_cycles: float  # for an atomic update of a sector, during which its line takes no other
    # One compute unit's way to L2.
    port_bytes: float  # in a cycle
    read_request_bytes: float  # a request takes at least as long as so many bytes
    write_request_bytes: float
    store_cost: float  # of a byte, against one that is loaded
    short_store_cost: float  # the same, where a lane stores less than a word
    atomic_cost: float
    unaligned_bulk_cost: float  # where a bulk copy's rows start within sectors
    line_cycles: float  # of L1, for each line that an instruction touches
    spill_cycles: float  # of L1, for each word of a warp
    # Its arithmetic.
    matrix_share: float
    hopper_mma_share: float  # mma.sync does not reach wgmma's rate
    index_cost: float  # of an instruction on indices, against one on tiles
    # Waiting, in cycles.
    l2_latency: float
    memory_latency: float
    instruction_latency: float  # from one instruction of a warp to its next
    block_latency: float  # to start a block and to retire it
    barrier_latency: float
    shuffle_latency: float
    # Working side by side.
    warpgroup_drift: float  # the share of a warpgroup's other work that another's products can hide
    overlap: float  # the power in `overlapped`


FITTED = Rates(
    launch_seconds=4.79e-06,
    next_launch_seconds=2.31e-06,
    dispatch_cycles=0.942,
    memory_share=0.852,
    l2_bytes=44.1,
    l2_read_cost=0.647,
    contention_cycles=5.55,
    port_bytes=54,
    read_request_bytes=91.3,
    write_request_bytes=105,
    store_cost=1.22,
    short_store_cost=1.83,
    atomic_cost=4.59,
    unaligned_bulk_cost=1.19,
    line_cycles=1.17,
    spill_cycles=4.48,
    matrix_share=0.85,
    hopper_mma_share=0.537,
    index_cost=1.26,
    l2_latency=513,
    memory_latency=907,
    instruction_latency=1.91,
    block_latency=361,
    barrier_latency=46.8,
    shuffle_latency=25.3,
    warpgroup_drift=0.574,
    overlap=2.13,
)


def is_measured(target: Target) -> bool:
    """Whether the card is the one on which `FITTED` was measured."""
    return target.card == USUAL_CARDS["sm_90"]


def overlapped(power: float, *times: float) -> float:
    """The time of things that run side by side: their sum at a power of 1, and towards the longest at a higher one."""
    return float(sum(time**power for time in times) ** (1 / power))


def simd_cycles(target: Target) -> int:
    """Of one instruction. CDNA passes a warp of 64 through 16 lanes."""
    return 4 if target.warp_size == 64 else 1


def arithmetic_lanes(target: Target) -> tuple[int, int]:
    """The multiply-adds of a compute unit in a cycle, in fp32 and in fp64, by the vendors' figures."""
    if target.vendor == "amd":
        return (64, 64) if target.warp_size == 64 else (128, 4)
    return {"sm_80": (64, 32), "sm_90": (128, 64), "sm_100": (128, 64)}.get(target.name, (128, 2))


def matrix_slowness(target: Target, dtype: DType, precision: str) -> float:
    """The time of a product on the matrix units, against one of fp16."""
    if dtype.itemsize == 4:
        if precision == "tf32":
            return 2
        return 4 if target.name == "gfx90a" else 16 if target.name == "gfx950" else 8
    if dtype.itemsize == 1 and target.family.name not in ("cdna2", "rdna3"):
        return 0.5
    return 1
