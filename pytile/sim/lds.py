"""One block's LDS: its bytes, who has written them, and the newest access of each footprint."""

import attrs
import numpy as np

from pytile.core.errors import RaceError, UninitializedError
from pytile.core.origin import Origin
from pytile.ir.values import LdsBuffer
from pytile.sim.block import Block
from pytile.sim.clocks import NEVER, Phase
from pytile.sim.footprint import Engine, Footprint, Overlap, element_name
from pytile.sim.touch import MEANS, best_witness, commute

_ADJECTIVES: dict[Engine, str] = {"": "", "copy": "asynchronous ", "bulk": "bulk ", "wgmma": "wgmma "}
_ASYNC_PROXY: tuple[Engine, ...] = ("bulk", "wgmma")
_MOST_SETTLED = 4096


@attrs.define(eq=False)
class Record:
    """An access. It precedes an agent that knows `times`, or, for a bulk load, the phase that it `signals`."""

    footprint: Footprint
    origin: Origin
    block: Block  # of the threads that made it
    times: np.ndarray  # by agent; NEVER until a wait has seen an asynchronous access finish
    signals: Phase | None

    def is_in_flight(self) -> bool:
        return bool(self.footprint.engine) and self.times.max() == NEVER


def _may_conflict(one: Footprint, other: Footprint) -> bool:
    if one.atomic and other.atomic:
        return not commute(one.atomic, other.atomic)
    return one.writes or other.writes


def _name(footprint: Footprint) -> str:
    if footprint.atomic:
        return "atomic update"
    return f"{_ADJECTIVES[footprint.engine]}{'write' if footprint.writes else 'read'}"


class Lds:
    def __init__(self, nbytes: int, owner: Block) -> None:
        self.bytes = np.zeros(nbytes, np.uint8)
        self.has_staggered_warps = False
        self._owner = owner
        self._records: dict[tuple[Footprint, Block], Record] = {}
        self._buffer_numbers: dict[LdsBuffer, int] = {}
        self._written_as = np.zeros(nbytes, np.int16)  # the number of the buffer whose data each byte holds, or 0
        self._settled: set[Footprint] = set()  # whose bytes are known to hold their own buffer's data

    def access(self, footprint: Footprint, origin: Origin, block: Block, signals: Phase | None = None) -> Record:
        """Checks an access by threads of `block` against the earlier ones, and records it."""
        now = block.clocks.now
        times = np.full_like(now, NEVER) if footprint.engine else now.copy()
        record = Record(footprint, origin, block, times, signals)
        for earlier in self._records.values():
            if _may_conflict(footprint, earlier.footprint) and (overlap := footprint.overlap(earlier.footprint)):
                self._require_order(earlier, record, overlap)
        if footprint not in self._settled:
            self._settle(record)
        self._records[footprint, block] = record
        return record

    def forget_finished(self) -> None:
        """After a barrier of every thread, only unfinished asynchronous accesses can still race."""
        self._records = {key: record for key, record in self._records.items() if record.is_in_flight()}

    def _require_order(self, earlier: Record, later: Record, overlap: Overlap) -> None:
        clocks = later.block.clocks
        mine = overlap.mine + later.block.first_agent
        theirs = overlap.theirs + earlier.block.first_agent
        if earlier.signals:
            unordered = clocks.known[mine, earlier.signals.column] < earlier.signals.number
        else:
            times = earlier.times[theirs]
            # A thread's own accesses are in order, but for those that are still in flight.
            needs_order = overlap.distinct | (times == NEVER) | (later.block is not earlier.block)
            unordered = needs_order & (clocks.known[mine, theirs] < times)
            crosses_proxies = later.footprint.engine in _ASYNC_PROXY and earlier.footprint.engine not in _ASYNC_PROXY
            if crosses_proxies and not unordered.any():
                unfenced = clocks.known[mine, clocks.fenced + theirs] < times
                if unfenced.any():
                    raise self._race(earlier, later, overlap, int(unfenced.argmax()), lacks_fence=True)
        if unordered.any():
            across_warps = mine // clocks.per_warp != theirs // clocks.per_warp
            raise self._race(earlier, later, overlap, best_witness(unordered, across_warps), lacks_fence=False)

    def _settle(self, record: Record) -> None:
        """Notes that a write's bytes now hold its buffer's data, or checks that a read's bytes do."""
        footprint = record.footprint
        number = self._buffer_numbers.setdefault(footprint.buffer, len(self._buffer_numbers) + 1)
        holders = self._written_as[footprint.start : footprint.stop]
        foreign = footprint.bytes & (holders != number)
        if footprint.stores:
            if holders[foreign].any() or len(self._settled) > _MOST_SETTLED:
                self._settled.clear()
            holders[foreign] = number
        elif foreign.any():
            address = footprint.start + int(foreign.argmax())
            raise UninitializedError(
                f"{record.origin}: {record.block.who(footprint.thread_at(address))} {footprint.kind} "
                f"{element_name(footprint.buffer, address)}, which nothing has written; store it first, and wait for "
                "any asynchronous copy that brings it."
            )
        self._settled.add(footprint)

    def _race(self, earlier: Record, later: Record, overlap: Overlap, pair: int, lacks_fence: bool) -> RaceError:
        """`pair` picks the two agents from the overlap."""
        before, after = earlier.footprint, later.footprint
        mine, theirs = int(overlap.mine[pair]), int(overlap.theirs[pair])
        one_block = later.block is earlier.block
        address, thread, other = after.witness(mine, before, theirs, one_block)

        if lacks_fence:
            between = "that write and the barrier" if before.writes else "that read and the arrival or barrier after it"
            fault = f"has passed no proxy fence; call lang.fence_async_proxy() between {between}"
        elif earlier.signals:
            fault = "may still be in flight; wait for the phase of the mbarrier that it signals"
        elif earlier.times[theirs + earlier.block.first_agent] == NEVER:
            fault = (
                f"may still be in flight; commit it, and call lang.wait_group({before.engine!r}) first, both in every "
                "thread that issued it"
            )
        elif one_block and thread // later.block.lanes == other // later.block.lanes:
            fault = "is unordered; put lang.warp_sync() or a barrier between them"
        elif self.has_staggered_warps:
            fault = "is unordered; under lang.staggered, end two phases between them, or else put a barrier there"
        else:
            fault = "is unordered; put a barrier between them"

        place = element_name(after.buffer, address)
        if later.block is not self._owner:
            place += f" of {self._owner}"
        if before.buffer is not after.buffer:
            place += f" (the same bytes as {element_name(before.buffer, address)})"
        access = f"{later.block.who(thread)} {after.kind} {place}{MEANS[after.atomic or after.engine]}"
        other_access = f"{_name(before)} at {earlier.origin}"
        other_name = earlier.block.thread_name(other) if one_block else earlier.block.who(other)
        return RaceError(f"{later.origin}: {access} while the {other_access} by {other_name} {fault}.")
