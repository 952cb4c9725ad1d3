"""One block's LDS: its bytes, who has written them, and the newest access of each footprint."""

from typing import TYPE_CHECKING

import attrs
import numpy as np

from pytile.core.errors import RaceError, UninitializedError
from pytile.core.origin import Origin
from pytile.sim.clocks import NEVER
from pytile.sim.footprint import Footprint, element_name
from pytile.sim.touch import MEANS

if TYPE_CHECKING:
    from pytile.sim.machine import Block

_ENGINES = {"": "", "copy": "asynchronous ", "bulk": "bulk ", "wgmma": "wgmma "}
_ASYNC_PROXY = ("bulk", "wgmma")


@attrs.define(eq=False)
class Record:
    """An access. It precedes an agent that knows `times`, or, for a bulk load, `phase` of the barrier in `column`."""

    footprint: Footprint
    origin: Origin
    block: "Block"  # of the threads that made it
    times: np.ndarray  # by agent; NEVER until a wait has seen an asynchronous access finish
    column: int | None = None
    phase: int = 0


class Lds:
    def __init__(self, nbytes: int, owner: "Block") -> None:
        self.bytes = np.zeros(nbytes, np.uint8)
        self._owner = owner
        self._records: dict[tuple[Footprint, int], Record] = {}
        self._buffers: dict[object, int] = {}
        self._written_as = np.zeros(nbytes, np.int16)  # which buffer's data each byte holds
        self._settled: set[Footprint] = set()  # whose bytes are known to hold their own buffer's data

    def access(self, footprint: Footprint, origin: Origin, block: "Block") -> Record:
        """Checks an access by threads of `block` against the earlier ones, and records it."""
        clocks = block.clocks
        for earlier in self._records.values():
            if (footprint.writes or earlier.footprint.writes) and (overlap := footprint.overlap(earlier.footprint)):
                mine, theirs = overlap.mine + block.first_agent, overlap.theirs + earlier.block.first_agent
                if earlier.column is not None:
                    unordered = clocks.known[mine, earlier.column] < earlier.phase
                else:
                    times = earlier.times[theirs]
                    apart = overlap.distinct | (times == NEVER) | (block is not earlier.block)
                    unordered = (clocks.known[mine, theirs] < times) & apart
                    crosses_proxies = footprint.engine in _ASYNC_PROXY and earlier.footprint.engine not in _ASYNC_PROXY
                    if crosses_proxies and not unordered.any():
                        unfenced = clocks.known[mine, clocks.fenced + theirs] < times
                        if unfenced.any():
                            raise self._race(footprint, origin, block, earlier, int(unfenced.argmax()), fence=True)
                if unordered.any():
                    # A pair from two warps is the better witness: its cure also mends a race within a warp.
                    across = unordered & (mine // clocks.per_warp != theirs // clocks.per_warp)
                    worst = (across if across.any() else unordered).argmax()
                    raise self._race(footprint, origin, block, earlier, int(worst))
        if footprint not in self._settled:
            self._settle(footprint, origin, block)
        times = np.full_like(clocks.now, NEVER) if footprint.engine else clocks.now.copy()
        record = self._records[footprint, block.first_agent] = Record(footprint, origin, block, times)
        return record

    def forget_finished(self) -> None:
        """After a barrier of every thread, only unfinished asynchronous accesses can still race."""
        self._records = {key: r for key, r in self._records.items() if r.footprint.engine and r.times.max() == NEVER}

    def _settle(self, footprint: Footprint, origin: Origin, block: "Block") -> None:
        number = self._buffers.setdefault(footprint.buffer, len(self._buffers) + 1)
        holders = self._written_as[footprint.start : footprint.stop]
        foreign = footprint.bytes & (holders != number)
        if footprint.writes:
            if holders[foreign].any() or len(self._settled) > 4096:
                self._settled.clear()
            holders[foreign] = number
        elif foreign.any():
            address = footprint.start + int(foreign.argmax())
            thread = int(footprint.threads[(footprint.addresses == address - address % footprint.grain).argmax()])
            raise UninitializedError(
                f"{origin}: {block.who(thread)} reads {element_name(footprint.buffer, address)}, which nothing has "
                "written; store it first, and wait for any asynchronous copy that brings it."
            )
        self._settled.add(footprint)

    def _race(
        self, footprint: Footprint, origin: Origin, block: "Block", earlier: Record, pair: int, fence: bool = False
    ) -> RaceError:
        before = earlier.footprint
        overlap = footprint.overlap(before)
        assert overlap is not None
        mine, theirs = int(overlap.mine[pair]), int(overlap.theirs[pair])
        address, thread, other = footprint.witness(mine, before, theirs, one_block=block is earlier.block)
        if fence:
            state = "has passed no proxy fence"
            between = "that write and the barrier" if before.writes else "that read and the arrival or barrier after it"
            advice = f"call lang.fence_async_proxy() between {between}"
        elif earlier.column is not None:
            state, advice = "may still be in flight", "wait for the phase of the mbarrier that it signals"
        elif earlier.times[theirs + earlier.block.first_agent] == NEVER:
            state = "may still be in flight"
            advice = (
                f"commit it, and call lang.wait_group({before.engine!r}) first, both in every thread that issued it"
            )
        else:
            one_warp = block is earlier.block and thread // block.lanes == other // block.lanes
            state, advice = "is unordered", f"put {'lang.warp_sync() or ' * one_warp}a barrier between them"
        place = element_name(footprint.buffer, address) + (f" of {self._owner}" if block is not self._owner else "")
        if before.buffer is not footprint.buffer:
            place += f" (the same bytes as {element_name(before.buffer, address)})"
        how = MEANS[footprint.engine]
        return RaceError(
            f"{origin}: {block.who(thread)} {'writes' if footprint.writes else 'reads'} {place}{how} while the "
            f"{_ENGINES[before.engine]}{'write' if before.writes else 'read'} at {earlier.origin} by "
            f"{earlier.block.who(other, block is not earlier.block)} {state}; {advice}."
        )
