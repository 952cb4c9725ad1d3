"""Counts what each op does in one execution: its instructions, its products and the bytes that it moves."""

import math
from collections.abc import Mapping, Set
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.index import Var, variables
from pytile.explain.accesses import L1, Banking, Transfer, banking_of, bulk_transfer_of, transfer_of
from pytile.explain.instructions import tile_instructions
from pytile.explain.rates import LINE_BYTES, matrix_slowness
from pytile.explain.sampling import Visit
from pytile.explain.work import Work
from pytile.ir import ops
from pytile.ir.values import Access, LdsBuffer, Register
from pytile.targets import Target

# After so many accesses, those that Python unrolled from one line are taken to be like its last few.
_MOST_MEASURED, _MEASURED_OF_A_LINE = 150, 4
_WITHOUT_CODE = (ops.Declare, ops.Comment, ops.Probe, ops.Debug, ops.Hint, ops.Pin, ops.InitBarriers)
_SYNCHRONISING = (ops.Barrier, ops.Stagger, ops.Fence, ops.Commit, ops.WaitGroups, ops.Arrive, ops.WaitPhase)
_BULK_INSTRUCTIONS = 4  # that prepare a copy
_WARPGROUP = 4  # warps


class Seen(NamedTuple):
    """What the sample showed of an op."""

    runs: np.ndarray  # by one team of each sampled block
    work: Work
    inner_runs: np.ndarray | None  # of a block's body


def _action(op: ops.Load | ops.Store) -> str:
    if isinstance(op, ops.Load):
        return "reads"
    return "writes" if op.combine == "set" else "updates"


def _passes_through_lds(op: ops.Shuffle, target: Target) -> bool:
    """AMD's vector unit exchanges within 16 lanes itself, and on some targets beyond."""
    if target.vendor != "amd":
        return True
    return op.lane_xor >= 16 and not (target.has("row_xmask") or target.has("lane_swaps"))


class Counting:
    """Makes a `Work` of each op that the sampler visits."""

    def __init__(self, target: Target, sizes: Mapping[Var, int], looked_up: Set[Var]) -> None:
        self._target = target
        self._looked_up = looked_up
        self._sizes = sizes
        self._measured: dict[tuple[object, ...], list[Transfer | Banking]] = {}
        self._measurements = 0
        self._l1: L1 = {}
        self.seen: dict[ops.Op, Seen] = {}

    def __call__(self, visit: Visit) -> None:
        if isinstance(visit.op, _WITHOUT_CODE):
            return
        runs = visit.scope.runs()
        work = self._work(visit, Work(visit.op, 1, visit.scope.warp_runs() / float(runs.mean()), {}))
        self.seen[visit.op] = Seen(runs, work, visit.inner.runs() if visit.inner else None)

    def _work(self, visit: Visit, plain: Work) -> Work:
        op = visit.op
        if isinstance(op, ops.Compute):
            return attrs.evolve(plain, mix=tile_instructions(op))
        if isinstance(op, ops.Shuffle):
            kind = "shuffle" if _passes_through_lds(op, self._target) else "arithmetic"
            return attrs.evolve(plain, mix={kind: op.source.slots})
        if isinstance(op, ops.Mma):
            return self._mma(op, plain)
        if isinstance(op, ops.Wgmma):
            return self._wgmma(op, plain)
        if isinstance(op, ops.BulkLoad | ops.BulkStore):
            transfer = bulk_transfer_of(op, visit, self._sizes)
            cycles = transfer.nbytes * transfer.receivers / LINE_BYTES
            banking = Banking(op.buffer.name, "copies", None, "", cycles, cycles)
            mix = {"bulk copy": 1, "index": _BULK_INSTRUCTIONS}
            return attrs.evolve(plain, mix=mix, transfer=transfer, banking=banking)
        if isinstance(op, ops.AsyncCopy):
            writing = self._with_access(plain, op.destination, "writes", visit)
            both = self._with_access(writing, op.source, "reads", visit)
            return attrs.evolve(both, mix={"copy to LDS": op.source.count})
        if isinstance(op, ops.Load | ops.Store):
            return self._with_access(plain, op.access, _action(op), visit)
        return attrs.evolve(plain, mix={"synchronisation": 1} if isinstance(op, _SYNCHRONISING) else {})

    def _mma(self, op: ops.Mma, plain: Work) -> Work:
        instruction, count = op.instruction, math.prod(op.repeats)
        each = math.prod(instruction.shape)
        if instruction.family == "fma":
            kind = "fp64" if instruction.dtype.itemsize == 8 else "multiply-add"
            return attrs.evolve(plain, mix={kind: count * each / self._target.warp_size})
        slowness = matrix_slowness(self._target, instruction.dtype, instruction.precision)
        if instruction.family == "mma" and self._target.name == "sm_90" and instruction.dtype.kind != "i":
            slowness = max(slowness, 1)  # it converts 8-bit floats to fp16 first
        return attrs.evolve(plain, mix={"matrix": count}, products=2 * each * count * plain.warps * slowness)

    def _wgmma(self, op: ops.Wgmma, plain: Work) -> Work:
        """Whatever the dtype, an instruction takes 32 bytes of each row, and as long as it does for fp16."""
        count = op.bands * op.depth * plain.warps / _WARPGROUP
        rows_from_lds = op.n if isinstance(op.a, Register) else op.n + 64
        cycles = count * rows_from_lds * 32 / LINE_BYTES
        banking = Banking(op.b.buffer.name, "multiplies", None, "", cycles, cycles)
        products = count * 2 * 64 * op.n * 16
        return attrs.evolve(plain, mix={"matrix": op.bands * op.depth}, products=products, banking=banking)

    def _with_access(self, work: Work, access: Access, action: str, visit: Visit) -> Work:
        in_lds = isinstance(access.memory, LdsBuffer)
        key = visit.op.origin, access.memory, action, access.count, access.width, visit.scope.loops, work.warps
        alike = self._measured.setdefault(key, [])
        if len(alike) >= _MEASURED_OF_A_LINE and self._measurements >= _MOST_MEASURED:
            alike.append(alike[-_MEASURED_OF_A_LINE])
        elif in_lds:
            alike.append(banking_of(access, action, visit, self._target))
        else:
            l1 = self._l1 if isinstance(visit.op, ops.Load) else None
            alike.append(transfer_of(access, action, visit, self._target, l1))
        self._measurements += 1
        kind = {"reads": "load", "writes": "store", "updates": "atomic"}[action]
        mix = {f"{'LDS' if in_lds else 'global'} {kind}": access.count}
        if access.vector_bytes < 4:
            mix["arithmetic"] = access.count  # to put it in its part of a register, or to take it out
        is_looked_up = not self._looked_up.isdisjoint(variables(access.offset))
        if isinstance(measured := alike[-1], Banking):
            return attrs.evolve(work, mix=mix, banking=attrs.evolve(measured, is_looked_up=is_looked_up))
        transfer = attrs.evolve(measured, is_looked_up=is_looked_up)
        return attrs.evolve(work, mix=mix | {"index": access.count}, transfer=transfer)
