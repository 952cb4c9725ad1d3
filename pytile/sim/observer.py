"""Collects what a report tells, while the kernel runs."""

import functools
from collections import Counter
from collections.abc import Callable

from pytile.ir import ops
from pytile.ir.values import Access, LdsBuffer
from pytile.sim.memory import GlobalMemory
from pytile.sim.report import Event, Sighting
from pytile.sim.snapshots import Piece, Snapshots
from pytile.sim.tally import Pattern, Tally
from pytile.sim.threads import Threads
from pytile.targets import Target

_MOST_EVENTS = 2000


def _activity(op: ops.Op) -> tuple[str, str] | None:
    """What a timeline calls the op, and what it works on."""
    if isinstance(op, ops.Load | ops.Store):
        space = "LDS" if isinstance(op.access.memory, LdsBuffer) else "global"
        return f"{space} {'read' if isinstance(op, ops.Load) else 'write'}", op.access.memory.name
    if isinstance(op, ops.AsyncCopy):
        return "copy to LDS", op.source.memory.name
    if isinstance(op, ops.BulkLoad | ops.BulkStore):
        return "copy to LDS" if isinstance(op, ops.BulkLoad) else "copy from LDS", op.map.tensor.name
    if isinstance(op, ops.Mma | ops.Wgmma):
        return "multiply", ""
    if isinstance(op, ops.Barrier) and op.scope != "warp":
        return "barrier", ""
    if isinstance(op, ops.WaitGroups):
        return "wait", op.queue
    if isinstance(op, ops.WaitPhase):
        return "wait", op.barrier.buffer.name
    return None


class Observer:
    """With `explains` off it keeps nothing."""

    def __init__(self, target: Target, explains: bool = False) -> None:
        self.target, self.explains = target, explains
        self.tallies: list[Tally] = []
        self.matrix_instructions: Counter[str] = Counter()
        self.snapshots = Snapshots()
        self.keeps_timeline = False
        self.timeline: list[Event] = []
        self.followed: tuple[GlobalMemory, int] | None = None  # the element that `at=` names, by its offset
        self.sightings: list[Sighting] = []
        self.warned: set[tuple[str, int]] = set()  # files and lines

    def after(self, op: ops.Op, threads: Threads) -> None:
        activity = _activity(op)
        if activity and threads.block is threads.block.cluster.blocks[0]:
            self.timeline.append(Event(threads.name, *activity, str(op.origin)))
            self.keeps_timeline = len(self.timeline) < _MOST_EVENTS

    def tally(self, op: ops.Op, access: Access, writes: bool) -> Callable[[Pattern, int], None]:
        if not self.explains:
            return lambda pattern, address: None
        self.tallies.append(Tally(op, access, writes))
        return functools.partial(self.tallies[-1].count, self.target)

    def tally_bulk(self, op: ops.BulkLoad | ops.BulkStore) -> Callable[[int], None]:
        tally = Tally(op, None, isinstance(op, ops.BulkStore))
        self.tallies.append(tally)

        def count(nbytes: int) -> None:
            tally.instructions += 1
            tally.nbytes += nbytes

        return count

    def count_matrix(self, name: str, count: int) -> None:
        self.matrix_instructions[name] += count

    def snapshot(self, op: ops.Probe, threads: Threads, memory: GlobalMemory, pattern: Pattern, base: int) -> None:
        self.snapshots._add(op.label, Piece(memory, pattern, base, threads.peek(op.register, op.origin)))

    def sight(self, label: str, op: ops.Store | ops.Probe, threads: Threads, thread: int, slot: int) -> None:
        warp, lane = divmod(thread, threads.block.lanes)
        value = threads.peek(op.register, op.origin)[thread, slot].item()
        self.sightings.append(
            Sighting(label, threads.block.ids, threads.first_warp + warp, lane, op.register.name, slot, value)
        )
