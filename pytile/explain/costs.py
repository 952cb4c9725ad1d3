"""The cycles for which one op keeps each part of a compute unit busy."""

from typing import NamedTuple

from pytile.explain.occupancy import SIMDS
from pytile.explain.rates import LINE_BYTES, Rates, simd_cycles
from pytile.explain.work import Work
from pytile.ir import ops
from pytile.targets import Target

_SPECIAL_LANES = 16  # of a compute unit


class Cost(NamedTuple):
    """In cycles of the whole compute unit, but for the last two, which are bytes."""

    matrix: float = 0
    instructions: float = 0
    special: float = 0
    lds: float = 0
    l1: float = 0  # accesses to global memory pass through the same banks as those to LDS
    port: float = 0  # to L2
    l2_bytes: float = 0
    memory_bytes: float = 0

    @property
    def busiest(self) -> float:
        return max(self.matrix, self.instructions, self.special, self.lds + self.l1, self.port)


def instruction_count(work: Work, rates: Rates) -> float:
    """Of one warp, with those on indices at their cost."""
    return sum(work.mix.values()) + work.mix.get("index", 0) * (rates.index_cost - 1)


def cost_of(work: Work, target: Target, rates: Rates) -> Cost:
    card, mix, transfer = target.card, work.mix, work.transfer
    matrix = lds = port = l2_bytes = memory_bytes = 0.0
    if work.products:
        # Only Hopper's mma.sync is known to fall short of the peak.
        share = rates.mma_share if target.has("wgmma") and isinstance(work.op, ops.Mma) else rates.wgmma_share
        matrix = work.products * card.compute_units * card.clock / (card.matrix_rate * share)
    if work.banking:
        lds = work.banking.cycles * rates.bank_cycles
    lds += mix.get("shuffle", 0) * work.warps * target.warp_size / 32
    l1 = mix.get("spill", 0) * work.warps * rates.spill_cycles
    if transfer:
        weight = {"reads": 1, "writes": rates.store_cost, "updates": rates.atomic_cost}[transfer.action]
        l2_bytes = weight * (transfer.sector_bytes + transfer.requests * rates.request_bytes)
        port = l2_bytes * transfer.receivers / rates.port_bytes
        memory_bytes = transfer.sector_bytes * transfer.fresh
        if transfer.vector_bytes:
            l1 += max(transfer.lines * rates.line_cycles, transfer.nbytes / LINE_BYTES)
    issued = instruction_count(work, rates) * work.warps * simd_cycles(target) * rates.instruction_cycles / SIMDS
    special = mix.get("special", 0) * work.warps * target.warp_size / _SPECIAL_LANES
    return Cost(matrix, issued, special, lds, l1, port, l2_bytes, memory_bytes)
