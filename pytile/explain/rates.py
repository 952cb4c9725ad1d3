"""The constants of the model. Those in `Rates` are fitted to an H100's times by benchmarks/explain.py."""

from typing import NamedTuple

from pytile.core.dtypes import DType
from pytile.targets import Target
from pytile.targets.cards import USUAL_CARDS

SECTOR_BYTES = 32  # the least that L2 moves
LINE_BYTES = 128  # the most that one request to it covers
WIDEST_VECTOR_BYTES = 16


class Rates(NamedTuple):
    """Times are in cycles, unless their name says otherwise. A share is of the vendor's peak."""

    # The card.
    launch_seconds: float = 4.5e-6
    next_launch_seconds: float = 1.5e-6
    dispatch_cycles: float = 1.2  # from the start of one block to that of the next, on the whole card
    memory_share: float = 0.87
    l2_bytes: float = 36.0  # in a cycle, for each compute unit, when all are reading
    # One compute unit's way to memory.
    port_bytes: float = 60.0  # in a cycle
    request_bytes: float = 16.0  # what a request costs beside its data
    store_cost: float = 1.5  # of a byte that is written, against one that is read
    atomic_cost: float = 3.0
    line_cycles: float = 1.0  # for each line that an instruction touches
    l2_latency: float = 500.0
    memory_latency: float = 1200.0
    # Its arithmetic.
    wgmma_share: float = 0.78
    mma_share: float = 0.62
    bank_cycles: float = 1.15
    instruction_cycles: float = 1.2
    index_cost: float = 1.3  # of an instruction on indices, against one on tiles
    spill_cycles: float = 4.0  # for each word of a warp
    # Waiting.
    lone_instruction_cycles: float = 2.0  # from one instruction of a warp to its next
    block_cycles: float = 600.0  # to start a block and to retire it
    barrier_cycles: float = 60.0
    shuffle_cycles: float = 25.0
    # How well two things overlap: see `overlapped`.
    overlap_in_block: float = 2.0
    overlap_of_blocks: float = 2.5
    overlap_on_card: float = 3.0


FITTED = Rates()


def is_measured(target: Target) -> bool:
    """Whether the card is the one on which `FITTED` was measured."""
    return target.card == USUAL_CARDS["sm_90"]


def overlapped(power: float, *times: float) -> float:
    """The time of things that run side by side: their sum at a power of 1, and towards the longest at a higher one."""
    return float(sum(time**power for time in times) ** (1 / power))


def simd_cycles(target: Target) -> int:
    """Of one instruction. CDNA passes a warp of 64 through 16 lanes."""
    return 4 if target.warp_size == 64 else 1


def matrix_slowness(target: Target, dtype: DType, precision: str) -> float:
    """The time of a product on the matrix units, against one of fp16."""
    if dtype.itemsize == 4:
        if precision == "tf32":
            return 2
        return 4 if target.name == "gfx90a" else 16 if target.name == "gfx950" else 8
    if dtype.itemsize == 1 and target.family.name not in ("cdna2", "rdna3"):
        return 0.5
    return 1
