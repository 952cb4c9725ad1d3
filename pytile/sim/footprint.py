"""Which agents touch which bytes of LDS. Two footprints are compared once, however often they recur."""

from typing import NamedTuple

import numpy as np

from pytile.ir.values import LdsBuffer
from pytile.sim.threads import agent_of

SEVERAL = -1


class Overlap(NamedTuple):
    """Pairs of agents, one from each footprint, that touch a common byte."""

    mine: np.ndarray
    theirs: np.ndarray
    distinct: np.ndarray  # false where, within one block, both are always the same thread


def _bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


class Footprint:
    """`threads[i]`, numbered in the block, touches the `grain` bytes at `addresses[i]`, a multiple of `grain`."""

    def __init__(
        self,
        buffer: LdsBuffer,
        addresses: np.ndarray,
        threads: np.ndarray,
        grain: int,
        lanes: int,
        writes: bool,
        engine: str = "",
    ) -> None:
        self.buffer, self.grain, self.lanes, self.writes = buffer, grain, lanes, writes
        self.engine = engine  # "copy", "bulk" or "wgmma", if it is asynchronous
        self.addresses, self.threads = addresses, threads
        self.start, self.stop = int(addresses.min()), int(addresses.max()) + grain
        cells = (addresses - self.start) // grain
        self.agents = np.zeros((self.stop - self.start) // grain, np.uint64)
        np.bitwise_or.at(self.agents, cells, np.uint64(1) << agent_of(threads, lanes).astype(np.uint64))
        self.owner = np.full(len(self.agents), SEVERAL, np.int16)
        self.owner[cells] = threads
        self.shared = addresses[self.owner[cells] != threads]
        self.owner[(self.shared - self.start) // grain] = SEVERAL
        self.bytes = np.repeat(self.agents != 0, grain)
        self._overlaps: dict[Footprint, Overlap | None] = {}

    def overlap(self, other: "Footprint") -> Overlap | None:
        if other not in self._overlaps:
            if len(self._overlaps) > 1024:
                self._overlaps.clear()
            self._overlaps[other] = self._compare(other)
        return self._overlaps[other]

    def _compare(self, other: "Footprint") -> Overlap | None:
        common = np.arange(max(self.start, other.start), min(self.stop, other.stop), min(self.grain, other.grain))
        here, there = (common - self.start) // self.grain, (common - other.start) // other.grain
        apart = (self.owner[here] != other.owner[there]) | (self.owner[here] == SEVERAL)
        pairs: dict[tuple[int, int], bool] = {}
        for mine, theirs, distinct in set(
            zip(self.agents[here].tolist(), other.agents[there].tolist(), apart.tolist())
        ):
            for pair in ((a, b) for a in _bits(mine) for b in _bits(theirs)):
                # Lane 0 is an agent by itself, and never races with its own past.
                pairs[pair] = pairs.get(pair, False) or (distinct and (pair[0] != pair[1] or pair[0] % 2 == 1))
        if not pairs:
            return None
        agents = np.array(sorted(pairs))
        return Overlap(agents[:, 0], agents[:, 1], np.array([pairs[pair] for pair in sorted(pairs)]))

    def witness(self, agent: int, other: "Footprint", other_agent: int) -> tuple[int, int, int]:
        """A byte that the two agents both touch, and a thread of each; different threads if there are such."""
        grain = min(self.grain, other.grain)

        def touches(footprint: Footprint, wanted: int) -> list[tuple[int, int]]:
            own = agent_of(footprint.threads, footprint.lanes) == wanted
            found = zip(footprint.addresses[own].tolist(), footprint.threads[own].tolist())
            return [(at + part, thread) for at, thread in found for part in range(0, footprint.grain, grain)]

        theirs = dict(touches(other, other_agent))
        common = [(at, thread, theirs[at]) for at, thread in touches(self, agent) if at in theirs]
        return min(common, key=lambda found: (found[1] == found[2], found))


def element_name(buffer: LdsBuffer, address: int) -> str:
    """The logical element at a byte address of LDS, as `name[row, column]`."""
    offsets = np.broadcast_to(buffer.offset_of(*np.indices(buffer.shape, sparse=True)), buffer.shape)
    found = np.argwhere(offsets == (address - buffer.start) // buffer.dtype.itemsize)
    return f"{buffer.name}{found[0].tolist()}" if len(found) else f"byte {address - buffer.start} of {buffer.name}"
