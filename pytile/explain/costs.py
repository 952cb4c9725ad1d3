"""The cycles for which one op keeps each part of a compute unit busy."""

from typing import NamedTuple

from pytile.explain.occupancy import SIMDS
from pytile.explain.rates import LINE_BYTES, SECTOR_BYTES, Rates, simd_cycles
from pytile.explain.work import Work
from pytile.ir import ops
from pytile.targets import Target

_SPECIAL_LANES = 16  # of a compute unit


class Cost(NamedTuple):
    """In cycles of the whole compute unit, where the name says nothing else."""

    matrix: float = 0
    instructions: float = 0
    special: float = 0
    lds: float = 0
    l1: float = 0  # accesses to global memory pass through the same banks as those to LDS
    port: float = 0  # to L2
    l2_bytes: float = 0
    memory_bytes: float = 0
    contention: float = 0  # cycles of the whole card, for which atomics keep their array's lines

    @property
    def busiest(self) -> float:
        return max(self.matrix, self.instructions, self.special, self.lds + self.l1, self.port)


def instruction_count(work: Work, rates: Rates) -> float:
    """Of one warp, with those on indices at their cost."""
    return sum(work.mix.values()) + work.mix.get("index", 0) * (rates.index_cost - 1)


def cost_of(work: Work, target: Target, rates: Rates) -> Cost:
    card, mix, transfer = target.card, work.mix, work.transfer
    matrix = lds = port = l2_bytes = memory_bytes = contention = 0.0
    if work.products:
        # Only Hopper's mma.sync is known to fall short of the peak.
        share = rates.hopper_mma_share if target.has("wgmma") and isinstance(work.op, ops.Mma) else rates.matrix_share
        matrix = work.products * card.compute_units * card.clock / (card.matrix_rate * share)
    if work.banking:
        lds = work.banking.cycles
    lds += mix.get("shuffle", 0) * work.warps * target.warp_size / 32
    l1 = mix.get("spill", 0) * work.warps * rates.spill_cycles
    if transfer:
        weight = {"reads": 1, "writes": rates.store_cost, "updates": rates.atomic_cost}[transfer.action]
        if transfer.action == "writes" and transfer.vector_bytes in (1, 2):
            weight = rates.short_store_cost
        request = rates.read_request_bytes if transfer.action == "reads" else rates.write_request_bytes
        nbytes = weight * max(transfer.sector_bytes, transfer.requests * request)
        port = (
            nbytes * transfer.receivers * (rates.unaligned_bulk_cost if transfer.cuts_sectors else 1) / rates.port_bytes
        )
        l2_bytes = nbytes * (rates.l2_read_cost if transfer.action == "reads" else 1)
        if transfer.action == "updates":
            contention = (
                transfer.sector_bytes
                / SECTOR_BYTES
                * rates.contention_cycles
                / max(1, transfer.array_bytes / LINE_BYTES)
            )
        memory_bytes = transfer.sector_bytes * transfer.fresh
        if transfer.vector_bytes:
            l1 += max(transfer.lines * rates.line_cycles, transfer.nbytes / LINE_BYTES)
        if isinstance(work.op, ops.AsyncCopy):  # its data passes the banks once
            l1 = max(0, l1 - lds)
    issued = instruction_count(work, rates) * work.warps * simd_cycles(target) / SIMDS
    special = mix.get("special", 0) * work.warps * target.warp_size / _SPECIAL_LANES
    return Cost(matrix, issued, special, lds, l1, port, l2_bytes, memory_bytes, contention)
