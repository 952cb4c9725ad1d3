"""The cycles for which one op keeps each part of a compute unit busy."""

from typing import NamedTuple

from pytile.core.dtypes import INTEGERS
from pytile.explain.accesses import Transfer
from pytile.explain.occupancy import SIMDS
from pytile.explain.rates import LINE_BYTES, SECTOR_BYTES, Rates, arithmetic_lanes, simd_cycles
from pytile.explain.work import Work
from pytile.ir import ops
from pytile.targets import Target

_SPECIAL_LANES, _SHUFFLED_LANES = 16, 32  # that a compute unit serves in a cycle
_SAME_ADDRESS_CYCLES = 3.5  # of an atomic update by one lane, among others of its address; measured on an H200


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


def _weight(transfer: Transfer, rates: Rates) -> float:
    """Of a byte, against one that is loaded."""
    if transfer.action == "updates":
        return rates.atomic_cost
    if transfer.action == "writes":
        return rates.short_store_cost if transfer.vector_bytes in (1, 2) else rates.store_cost
    return 1


def _transfer_cost(transfer: Transfer, rates: Rates) -> Cost:
    is_read = transfer.action == "reads"
    least_bytes = transfer.requests * (rates.read_request_bytes if is_read else rates.write_request_bytes)
    nbytes = _weight(transfer, rates) * max(transfer.sector_bytes, least_bytes)
    port_bytes = nbytes * transfer.receivers * (rates.unaligned_bulk_cost if transfer.cuts_sectors else 1)
    updated_sectors = transfer.sector_bytes / SECTOR_BYTES if transfer.action == "updates" else 0
    sector_cycles = _SAME_ADDRESS_CYCLES if transfer.tensor.dtype in INTEGERS else rates.contention_cycles
    taking_turns = max(updated_sectors * sector_cycles, transfer.repeats * _SAME_ADDRESS_CYCLES)
    return Cost(
        l1=max(transfer.lines * rates.line_cycles, transfer.nbytes / LINE_BYTES) if transfer.vector_bytes else 0,
        port=port_bytes / rates.port_bytes,
        l2_bytes=nbytes * (rates.l2_read_cost if is_read else 1),
        memory_bytes=transfer.sector_bytes * transfer.fresh,
        contention=taking_turns / max(1, transfer.updated_lines),
    )


def _issue_cycles(work: Work, target: Target, rates: Rates) -> float:
    """Some cards have fewer lanes for arithmetic than they can issue instructions for."""
    lanes, (fp32_lanes, fp64_lanes) = work.warps * target.warp_size, arithmetic_lanes(target)
    return max(
        instruction_count(work, rates) * work.warps * simd_cycles(target) / SIMDS,
        (work.mix.get("arithmetic", 0) + work.mix.get("multiply-add", 0)) * lanes / fp32_lanes,
        work.mix.get("fp64", 0) * lanes / fp64_lanes,
    )


def cost_of(work: Work, target: Target, rates: Rates) -> Cost:
    card, lanes = target.card, work.warps * target.warp_size
    share = rates.hopper_mma_share if target.has("wgmma") and isinstance(work.op, ops.Mma) else rates.matrix_share
    cost = _transfer_cost(work.transfer, rates) if work.transfer else Cost()
    lds = (work.banking.cycles if work.banking else 0) + work.mix.get("shuffle", 0) * lanes / _SHUFFLED_LANES
    l1 = max(0, cost.l1 - lds) if isinstance(work.op, ops.AsyncCopy) else cost.l1  # a copy passes the banks once
    return cost._replace(
        matrix=work.products * card.compute_units * card.clock / (card.matrix_rate * share),
        instructions=_issue_cycles(work, target, rates),
        special=work.mix.get("special", 0) * lanes / _SPECIAL_LANES,
        lds=lds,
        l1=l1 + work.mix.get("spill", 0) * work.warps * rates.spill_cycles,
        memory_bytes=cost.memory_bytes + 4 * work.mix.get("spill", 0) * lanes * work.spilt_past_l2,
    )
