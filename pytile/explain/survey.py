"""Counts what a launch does: its instructions, its products and the bytes that it moves."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import Expr, Var, variables
from pytile.core.origin import Origin
from pytile.explain.accesses import L1, Banking, Transfer, banking_of, bulk_transfer_of, transfer_of
from pytile.explain.guesses import Guesser, Guesses
from pytile.explain.instructions import IndexCounter, tile_instructions
from pytile.explain.occupancy import block_limits, occupancy_of
from pytile.explain.pressure import Peak, peak_of
from pytile.explain.rates import LINE_BYTES, matrix_slowness
from pytile.explain.records import Occupancy
from pytile.explain.sampling import Sampler, Visit, grid_of
from pytile.explain.traffic import Extent, with_fresh_shares
from pytile.explain.work import Body, Loop, Role, Roles, Work
from pytile.ir import ops
from pytile.ir.program import Launch, Program
from pytile.ir.values import Access, LdsBuffer, Register, Tensor
from pytile.ir.walk import mentioned, operands, walk, written
from pytile.runtime.toolchains import Resources
from pytile.targets import Target

# After so many accesses, those that Python unrolled from one line are taken to be like its last few.
_MOST_MEASURED, _MEASURED_OF_A_LINE = 150, 4
_WITHOUT_CODE = (ops.Declare, ops.Comment, ops.Probe, ops.Debug, ops.Hint, ops.InitBarriers)
_SYNCHRONISING = (ops.Barrier, ops.Fence, ops.Commit, ops.WaitGroups, ops.Arrive, ops.WaitPhase)
_BULK_INSTRUCTIONS, _LOOP_INSTRUCTIONS = 4, 3
_OTHER_REGISTERS = 24  # for addresses and the like, where no compiler has counted them
_WARPGROUP = 4  # warps


@attrs.frozen(eq=False)
class Survey:
    launch: Launch
    target: Target
    blocks: int
    registers: int
    spills: int  # bytes of a thread
    peak: Peak
    occupancy: Occupancy
    body: Body
    skew: float  # the work of the longest block, against the mean
    guesses: Guesses

    @property
    def room(self) -> int:
        """The blocks that the card could run at once."""
        return min(block_limits(self.launch, self.target, self.registers).values()) * self.target.compute_units


class _Seen(NamedTuple):
    """What the sample showed of an op."""

    runs: np.ndarray  # by one team of each sampled block
    work: Work
    inner_runs: np.ndarray | None  # of a block's body


def _action(op: ops.Load | ops.Store) -> str:
    if isinstance(op, ops.Load):
        return "reads"
    return "writes" if op.combine == "set" else "updates"


class _Counter:
    """Makes a `Work` of each op that the sampler visits."""

    def __init__(self, target: Target, sizes: Mapping[Var, int]) -> None:
        self._target = target
        self._sizes = sizes
        self._measured: dict[tuple[object, ...], list[Transfer | Banking]] = {}
        self._measurements = 0
        self._l1: L1 = {}
        self.seen: dict[ops.Op, _Seen] = {}

    def __call__(self, visit: Visit) -> None:
        if isinstance(visit.op, _WITHOUT_CODE):
            return
        runs = visit.scope.runs()
        work = self._work(visit, Work(visit.op, 1, visit.scope.warp_runs() / runs.mean(), {}))
        self.seen[visit.op] = _Seen(runs, work, visit.inner and visit.inner.runs())

    def _work(self, visit: Visit, plain: Work) -> Work:
        op = visit.op
        if isinstance(op, ops.Compute):
            return attrs.evolve(plain, mix=tile_instructions(op))
        if isinstance(op, ops.Shuffle):
            return attrs.evolve(plain, mix={"shuffle": op.source.slots})
        if isinstance(op, ops.Mma):
            return self._mma(op, plain)
        if isinstance(op, ops.Wgmma):
            return self._wgmma(op, plain)
        if isinstance(op, ops.BulkLoad | ops.BulkStore):
            transfer = bulk_transfer_of(op, visit, self._sizes)
            cycles = transfer.nbytes * transfer.receivers / LINE_BYTES
            banking = Banking(op.buffer.name, "copies", None, "", cycles, cycles)
            return attrs.evolve(
                plain, mix={"bulk copy": 1, "index": _BULK_INSTRUCTIONS}, transfer=transfer, banking=banking
            )
        if isinstance(op, ops.AsyncCopy):
            copying = self._with_access(plain, op.destination, "writes", visit)
            return attrs.evolve(
                self._with_access(copying, op.source, "reads", visit), mix={"copy to LDS": op.source.count}
            )
        if isinstance(op, ops.Load | ops.Store):
            return self._with_access(plain, op.access, _action(op), visit)
        return attrs.evolve(plain, mix={"synchronisation": 1} if isinstance(op, _SYNCHRONISING) else {})

    def _mma(self, op: ops.Mma, plain: Work) -> Work:
        instruction, count = op.instruction, math.prod(op.repeats)
        each = math.prod(instruction.shape)
        if instruction.family == "fma":
            return attrs.evolve(plain, mix={"multiply-add": count * each / self._target.warp_size})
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
        return attrs.evolve(
            plain, mix={"matrix": op.bands * op.depth}, products=count * 2 * 64 * op.n * 16, banking=banking
        )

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
        if isinstance(measured := alike[-1], Banking):
            return attrs.evolve(work, mix=mix, banking=measured)
        return attrs.evolve(work, mix=mix | {"index": access.count}, transfer=measured)


def _loaded_tiles(launch: Launch) -> set[Register]:
    """Those from global memory, and their plain copies."""
    found: set[Register] = set()
    for op in walk(launch.body):
        is_load = isinstance(op, ops.Load | ops.Atomic) and isinstance(op.access.memory, Tensor)
        if is_load or (is_copy(op) and not found.isdisjoint(mentioned(op))):
            found.update(value for value in written(op) if isinstance(value, Register))
    return found


def is_copy(op: ops.Op) -> bool:
    return isinstance(op, ops.Compute) and all(step.function == "copy" for step in op.steps)


def _tiles_read(op: ops.Op) -> set[Var | Register]:
    if isinstance(op, ops.Compute):
        return {value for step in op.steps for value in operands(step)[2:] if isinstance(value, Register)}
    return mentioned(op) - written(op)


class _Builder:
    """Arranges the `Work`s by loops and roles. A branch leaves only the share of the rounds that take it."""

    def __init__(self, launch: Launch, seen: Mapping[ops.Op, _Seen], spilling: ops.Op | None, spills: int) -> None:
        self._seen = seen
        self._loaded = _loaded_tiles(launch)
        self._spilling, self._spills = spilling, spills
        self._indices = IndexCounter()
        self._hoisted: list[float] = []  # for each enclosing loop, the instructions on indices that go before it
        self.block_work = np.zeros(1)  # a rough measure, for each sampled block

    def body(self, body: Sequence[ops.Op], mean: float, rounds: np.ndarray) -> Body:
        """The enclosing loop has `mean` rounds in a block, and `rounds` in each sampled one."""
        return tuple(item for op in body if op in self._seen for item in self._items(op, mean, rounds))

    def _items(self, op: ops.Op, mean: float, rounds: np.ndarray) -> Iterator[Work | Loop | Roles]:
        runs, work, inner_runs = self._seen[op]
        share = float(runs.mean() / mean)
        # In a loop the samples tell the rounds of each block, but too little of its branches.
        own_runs = rounds * share if self._hoisted else runs
        mix = Counter(work.mix) + Counter(index=self._count_indices(op))
        if op is self._spilling and self._spills:
            mix["spill"] = 2 * self._spills // 4  # each word is stored and loaded
        needs = frozenset(self._loaded.intersection(_tiles_read(op)))
        if mix or needs or isinstance(op, ops.ReadIndex):
            yield attrs.evolve(work, share=share, mix=dict(mix), needs=needs)
            self.block_work = self.block_work + own_runs * rough_cost(work)
        if isinstance(op, ops.For) and inner_runs is not None and inner_runs.any():
            each_time = np.where(runs > 0, inner_runs / np.maximum(runs, 1e-9), inner_runs.mean() / runs.mean())
            yield from self._loop(op, attrs.evolve(work, share=share), runs, inner_runs, own_runs * each_time)
        elif isinstance(op, ops.Roles):
            roles = [role for role in op.body if isinstance(role, ops.Role)]
            yield Roles(share, tuple(Role(role.copies, self.body(role.body, runs.mean(), own_runs)) for role in roles))
        elif isinstance(op, ops.Block):
            yield from self.body(op.body, mean, rounds)

    def _loop(
        self, op: ops.For, head: Work, runs: np.ndarray, inner_runs: np.ndarray, rounds: np.ndarray
    ) -> Iterator[Work | Loop]:
        self._hoisted.append(0)
        self._indices.depths[op.variable] = len(self._hoisted)
        for inner in walk(op.body):
            if isinstance(inner, ops.Assign):
                self._indices.depths[inner.variable] = len(self._hoisted)
        body = (
            attrs.evolve(head, share=1, mix={"index": _LOOP_INSTRUCTIONS}),
            *self.body(op.body, inner_runs.mean(), rounds),
        )
        yield attrs.evolve(head, mix={"index": self._hoisted.pop()})
        yield Loop(op.origin, head.share, float(inner_runs.mean() / runs.mean()), body)

    def _count_indices(self, op: ops.Op) -> float:
        """The instructions that stay at the op. The others go before the loops in which they do not change."""
        depth, own = len(self._hoisted), int(isinstance(op, ops.If))
        for index in operands(op):
            for needed_at, count in self._indices.count(index) if isinstance(index, Expr) else ():
                if needed_at >= depth:
                    own += count
                else:
                    self._hoisted[needed_at] += count
        if isinstance(op, ops.Let):
            self._indices.depths[op.variable] = self._indices.depth_of(op.value)
        elif isinstance(op, ops.ReadIndex):
            self._indices.depths[op.variable] = depth
        return own


def rough_cost(work: Work) -> float:
    """In about cycles. It only compares blocks."""
    return (
        work.products / 4096 + work.warps * sum(work.mix.values()) / 4 + (work.transfer.lines if work.transfer else 0)
    )


def _survey(
    launch: Launch,
    target: Target,
    sizes: Mapping[Var, int],
    extents: Mapping[Tensor, Extent],
    used: Resources | None,
    blocks: int,
) -> Survey:
    peak = peak_of(launch)
    if used is None:
        wanted, most = peak.registers + _OTHER_REGISTERS, target.registers_per_thread(launch.warps)
        has_roles = any(isinstance(op, ops.Role) and op.registers for op in walk(launch.body))
        used = Resources(min(wanted, most), 0 if has_roles else 4 * max(0, peak.registers - most), launch.lds_bytes)
    guesser = Guesser(launch, target.warp_size, sizes, {tensor: extent.elements for tensor, extent in extents.items()})
    counter = _Counter(target, sizes)
    if blocks:
        Sampler(launch, target.warp_size, sizes, guesser).run(counter)
    builder = _Builder(launch, counter.seen, peak.op, used.spills)
    body = builder.body(launch.body, 1, np.ones(1))
    occupancy = occupancy_of(launch, target, used.registers, blocks)
    at_once = min(blocks, occupancy.blocks * target.compute_units)
    grid = dict(zip(launch.block_ids, grid_of(launch, sizes)))
    body = with_fresh_shares(body, launch, grid, at_once, extents, target)
    return Survey(
        launch=launch,
        target=target,
        blocks=blocks,
        registers=used.registers,
        spills=used.spills,
        peak=peak,
        occupancy=occupancy,
        body=body,
        skew=float(builder.block_work.max() / builder.block_work.mean()) if builder.block_work.any() else 1,
        guesses=guesser.guesses,
    )


def survey_program(
    program: Program,
    sizes: Mapping[Var, int],
    extents: Mapping[Tensor, Extent],
    used: Sequence[Resources] | None,
    is_launched: bool = True,
) -> list[Survey]:
    """`used` has the compiler's report of each launch."""
    extents = dict(extents)
    for space in program.workspaces:
        extents[space.tensor] = Extent.of((int(evaluate(space.elements, sizes)),), (1,), space.tensor.dtype.itemsize)
    surveys = []
    for number, launch in enumerate(program.launches):
        blocks = math.prod(grid_of(launch, sizes)) if is_launched else 0
        surveys.append(_survey(launch, program.target, sizes, extents, used[number] if used else None, blocks))
    return surveys
