"""What one execution of a load or a store moves, from the addresses of a few samples."""

import math
from collections.abc import Mapping

import attrs
import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import Var, variables
from pytile.explain.rates import LINE_BYTES, SECTOR_BYTES
from pytile.explain.sampling import Visit
from pytile.explain.tables import LANE, WARP, Table, tabulate
from pytile.ir import ops
from pytile.ir.values import Access, Tensor
from pytile.targets import Target, bank_rules

_MOST_ADDRESSES = 1 << 15  # of one access to global memory; they decide how many samples are taken
_LDS_SAMPLES = 2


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


@attrs.frozen
class Banking:
    """A team's access to LDS."""

    buffer: str
    action: str
    vector_bytes: int | None
    why_no_wider: str
    cycles: float
    least_cycles: float  # without conflicts


def _count_distinct(rows: np.ndarray) -> int:
    """In each row, all added up. -1 stands for nothing."""
    return int((np.diff(np.sort(rows), prepend=-1) != 0).sum())


def _addresses(access: Access, visit: Visit, lanes: int, samples: int) -> np.ndarray:
    """In bytes, as [sample, instruction, lane], and -1 where a lane takes no part."""
    scope = visit.scope
    needed = {
        each: visit.values[each] for each in (variables(access.offset) | variables(access.mask)) & visit.values.keys()
    }
    running = scope.active.any((WARP, LANE), keepdims=True)
    blocks, rounds = np.broadcast_shapes(running.shape, *(table.shape[:WARP] + (1, 1, 1) for table in needed.values()))[
        :2
    ]
    candidates = np.flatnonzero(np.broadcast_to(running, (blocks, rounds, 1, 1, 1)))
    chosen = np.divmod(np.random.default_rng(0).permutation(candidates)[:samples], rounds)

    def picked(table: Table) -> Table:
        if table.shape[:WARP] == (1, 1):
            return table
        return np.broadcast_to(table, (blocks, rounds, *table.shape[WARP:]))[chosen][:, None]

    values = {variable: picked(table) for variable, table in needed.items()}
    offsets = tabulate(access.offset, values) * access.memory.dtype.itemsize
    used = picked(scope.active) & (tabulate(access.mask, values) != 0)
    offsets = offsets - min(0, offsets.min() // LINE_BYTES * LINE_BYTES)
    table = np.broadcast_to(np.where(used, offsets, -1), (len(chosen[0]), 1, scope.warps, lanes, access.count))
    return table.swapaxes(-1, -2).reshape(len(table), -1, lanes)


def banking_of(access: Access, action: str, visit: Visit, target: Target) -> Banking:
    addresses = _addresses(access, visit, target.warp_size, _LDS_SAMPLES)
    rows, rules, writes = addresses.reshape(-1, target.warp_size), bank_rules(target), action != "reads"
    if access.form == "vector":
        cycles, least = rules.cycles(rows, access.vector_bytes, writes)
    else:
        cycles, least = rules.cycles(rows, 16, writes, phases=access.vector_bytes // 4)
    limit = access.limit if access.form == "vector" else ""
    return Banking(
        access.memory.name, action, access.vector_bytes, limit, cycles / len(addresses), least / len(addresses)
    )


def transfer_of(access: Access, action: str, visit: Visit, target: Target) -> Transfer:
    assert isinstance(access.memory, Tensor)
    lanes = target.warp_size
    addresses = _addresses(access, visit, lanes, max(2, _MOST_ADDRESSES // (visit.scope.warps * lanes * access.count)))
    samples = len(addresses)
    # L1 keeps what a block has just read, and passes on each store as it comes.
    together = addresses.reshape(samples, -1) if action == "reads" else addresses
    return Transfer(
        tensor=access.memory,
        action=action,
        vector_bytes=access.vector_bytes,
        why_no_wider=access.limit,
        nbytes=_count_distinct(addresses) * access.vector_bytes / samples,
        lines=_count_distinct(addresses // LINE_BYTES) / samples,
        sector_bytes=_count_distinct(together // SECTOR_BYTES) * SECTOR_BYTES / samples,
        requests=_count_distinct(together // LINE_BYTES) / samples,
    )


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
    row_bytes = tensor_map.box[0] * tensor_map.tensor.dtype.itemsize
    rows = math.prod(tensor_map.box[1:])
    filled = float(inside.sum((WARP, LANE)).mean() / runs)
    lines = float(copies) * rows * math.ceil(row_bytes / LINE_BYTES)
    return Transfer(
        tensor=tensor_map.tensor,
        action="reads" if isinstance(op, ops.BulkLoad) else "writes",
        vector_bytes=None,
        why_no_wider="",
        nbytes=filled * rows * row_bytes,
        lines=lines,
        sector_bytes=filled * rows * max(row_bytes, SECTOR_BYTES),
        requests=lines,
        receivers=op.multicast if isinstance(op, ops.BulkLoad) else 1,
    )
