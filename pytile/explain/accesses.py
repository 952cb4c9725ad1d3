"""What one execution of a load or a store moves, from the addresses of a few samples."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import attrs
import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import Var, variables
from pytile.explain.rates import LINE_BYTES, SECTOR_BYTES
from pytile.explain.sampling import Visit
from pytile.explain.tables import LANE, ROUND, SLOT, WARP, Table, tabulate
from pytile.ir import ops
from pytile.ir.values import Access, Tensor, is_slot_variable
from pytile.targets import Target, bank_rules

_MOST_ADDRESSES = 1 << 15  # of one access to global memory; they decide how many samples are taken
_LDS_SAMPLES = 2
_START = 1 << 48  # an array's address, so that none of its elements has a negative one

# The sectors that one round of some loops has read so far of an array, in one sample.
L1: TypeAlias = dict[tuple[Tensor, tuple[ops.For, ...], tuple[int, int]], set[int]]


@attrs.frozen
class Transfer:
    """A team's access to global memory. Lines count once for each instruction that touches them, requests once."""

    tensor: Tensor
    action: str  # "reads", "writes" or "updates"
    vector_bytes: int | None  # of a lane; None for a bulk copy
    why_no_wider: str
    nbytes: float  # that are wanted
    lines: float
    sector_bytes: float  # that pass between L2 and the compute unit
    requests: float
    receivers: int = 1  # blocks
    fresh: float = 1.0  # the share of the sectors that L2 does not have
    updated_lines: float = math.inf  # over which all the blocks' atomics are spread
    repeats: float = 0  # for each atomic instruction, the most lanes that meet at one address; added up
    is_looked_up: bool = False  # its addresses come from data
    cuts_sectors: bool = False  # the rows of a bulk copy do


@attrs.frozen
class Banking:
    """A team's access to LDS."""

    buffer: str
    action: str
    vector_bytes: int | None
    why_no_wider: str
    cycles: float
    least_cycles: float  # without conflicts
    is_of_matrices: bool = False  # whose rows have 16 bytes
    is_looked_up: bool = False  # its addresses come from data


def _count_distinct(rows: np.ndarray) -> int:
    """In each row, all added up. -1 stands for nothing."""
    return int((np.diff(np.sort(rows), prepend=-1) != 0).sum())


def _addresses(access: Access, visit: Visit, lanes: int, samples: int) -> tuple[np.ndarray, tuple[int, int]]:
    """In bytes, as [sample, instruction, lane], and -1 where a lane takes no part; and the first's block and round."""
    scope = visit.scope
    named = variables(access.offset) | variables(access.mask)
    needed = {variable: visit.values[variable] for variable in named if not is_slot_variable(variable)}
    running = scope.active.max((WARP, LANE, SLOT))
    shape = np.broadcast_shapes(running.shape, *(table.shape[:WARP] for table in needed.values()))
    candidates = np.flatnonzero(np.broadcast_to(running, shape))
    blocks, rounds = np.divmod(np.random.default_rng(0).permutation(candidates)[:samples], shape[ROUND])

    def picked(table: Table) -> Table:
        if table.shape[:WARP] == (1, 1):
            return table
        return np.broadcast_to(table, (*shape, *table.shape[WARP:]))[blocks, rounds][:, None]

    values = {variable: picked(table) for variable, table in needed.items()}
    offsets = _START + tabulate(access.offset, values) * access.memory.dtype.itemsize
    used = picked(scope.active) & (tabulate(access.mask, values) != 0)
    table = np.broadcast_to(np.where(used, offsets, -1), (len(blocks), 1, scope.warps, lanes, access.count))
    return table.swapaxes(-1, -2).reshape(len(table), -1, lanes), (int(blocks[0]), int(rounds[0]))


def _is_read_in_pairs(rows: np.ndarray) -> bool:
    lanes = np.arange(rows.shape[1])
    return any((rows == rows[:, lanes ^ bit]).all() for bit in (1, 2))


def banking_of(access: Access, action: str, visit: Visit, target: Target) -> Banking:
    addresses, _ = _addresses(access, visit, target.warp_size, _LDS_SAMPLES)
    rows, rules, writes = addresses.reshape(-1, target.warp_size), bank_rules(target), action != "reads"
    share = 1 / len(addresses)
    if access.is_of_matrices:
        cycles, least = rules.cycles(rows, 16, writes, phases=access.vector_bytes // 4)
        return Banking(access.memory.name, action, access.vector_bytes, "", cycles * share, least * share, True)
    cycles, least = rules.cycles(rows, access.vector_bytes, writes)
    if target.vendor == "nvidia" and not writes and access.vector_bytes > 4 and _is_read_in_pairs(rows):
        share /= 2  # it serves two phases at once
    return Banking(access.memory.name, action, access.vector_bytes, access.limit, cycles * share, least * share)


def _shared_lines(addresses: np.ndarray) -> float:
    """If the samples keep to the same lines, their number. Otherwise the samples cannot tell."""
    lines = addresses.reshape(len(addresses), -1) // LINE_BYTES
    of_all = _count_distinct(lines.ravel())
    return of_all if len(lines) == 1 or 2 * of_all <= _count_distinct(lines) else math.inf


def _repeats(addresses: np.ndarray) -> int:
    meetings = (addresses[..., None] == addresses[..., None, :]).sum(-1) * (addresses >= 0)
    return int(meetings.max(-1).sum())


def transfer_of(access: Access, action: str, visit: Visit, target: Target, l1: L1 | None) -> Transfer:
    assert isinstance(access.memory, Tensor)
    lanes = target.warp_size
    wanted = max(2, _MOST_ADDRESSES // (visit.scope.warps * lanes * access.count))
    addresses, first = _addresses(access, visit, lanes, wanted)
    samples, missing = len(addresses), 1.0
    # L1 keeps what a block has just read, and passes on each store as it comes.
    together = addresses.reshape(samples, -1) if action == "reads" else addresses
    if l1 is not None and (sectors := set((together[0] // SECTOR_BYTES).tolist()) - {-1}):
        held = l1.setdefault((access.memory, visit.scope.loops, first), set())
        missing = len(sectors - held) / len(sectors)
        held |= sectors
    counted = _count_distinct(together // SECTOR_BYTES)
    # L2 joins the parts of a sector that several instructions write.
    joined = counted if action == "reads" else _count_distinct(addresses.reshape(samples, -1) // SECTOR_BYTES)
    return Transfer(
        tensor=access.memory,
        action=action,
        vector_bytes=access.vector_bytes,
        why_no_wider=access.limit,
        nbytes=int((addresses >= 0).sum()) * access.vector_bytes / samples,
        lines=_count_distinct(addresses // LINE_BYTES) / samples,
        sector_bytes=missing * counted * SECTOR_BYTES / samples,
        requests=missing * _count_distinct(together // LINE_BYTES) / samples,
        fresh=joined / max(counted, 1),
        updated_lines=_shared_lines(addresses) if action == "updates" else math.inf,
        repeats=_repeats(addresses) / samples if action == "updates" else 0,
    )


def _pieces(nbytes: int, alignment: int, piece: int) -> float:
    """The mean number of pieces that a run touches, if it starts on any multiple of `alignment`."""
    return (nbytes - math.gcd(alignment, piece)) / piece + 1


def bulk_transfer_of(op: ops.BulkLoad | ops.BulkStore, visit: Visit, sizes: Mapping[Var, int]) -> Transfer:
    """What lies outside the array takes no bytes, but the copy engine still walks its rows."""
    scope, tensor_map = visit.scope, op.map
    threads = np.broadcast_to(scope.active, (*scope.active.shape[:WARP], scope.warps, *scope.active.shape[LANE:]))
    runs = (scope.weight * threads.any((WARP, LANE), keepdims=True)).mean()
    inside = threads * scope.weight
    copies = inside.sum((WARP, LANE)).mean() / runs
    for length, box, coordinate in zip(
        tensor_map.lengths, tensor_map.box[: 1 if tensor_map.sweeps else None], op.coordinates
    ):
        start = tabulate(coordinate, visit.values)
        inside = inside * np.clip(np.minimum(start + box, evaluate(length, sizes)) - np.maximum(start, 0), 0, box) / box
    itemsize = tensor_map.tensor.dtype.itemsize
    row_bytes = tensor_map.box[0] * itemsize
    rows = math.prod(tensor_map.box[1:])
    filled = float(inside.sum((WARP, LANE)).mean() / runs)
    alignment = math.gcd(row_bytes, *(int(evaluate(stride, sizes)) * itemsize for stride in tensor_map.strides[1:]))
    lines = float(copies) * rows * _pieces(row_bytes, alignment, LINE_BYTES)
    return Transfer(
        tensor=tensor_map.tensor,
        action="reads" if isinstance(op, ops.BulkLoad) else "writes",
        vector_bytes=None,
        why_no_wider="",
        nbytes=filled * rows * row_bytes,
        lines=lines,
        sector_bytes=filled * rows * _pieces(row_bytes, alignment, SECTOR_BYTES) * SECTOR_BYTES,
        requests=lines,
        receivers=op.multicast if isinstance(op, ops.BulkLoad) else 1,
        cuts_sectors=alignment < SECTOR_BYTES,
    )
