"""Which agents touch which bytes of LDS. Two footprints are compared once, however often they recur."""

import functools
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pytile.ir.values import LdsBuffer
from pytile.sim.agents import Agents

# What makes an asynchronous access, and the name of its queue. "" is the threads themselves.
Engine: TypeAlias = Literal["", "copy", "bulk", "wgmma"]
_NOBODY = -1
_MOST_OVERLAPS = 1024


class Overlap(NamedTuple):
    """Pairs of agents, one from each footprint, that touch a common byte."""

    mine: np.ndarray
    theirs: np.ndarray
    distinct: np.ndarray  # false where, within one block, both are always the same thread


class Footprint:
    """`threads[i]`, numbered in the block, touches the `grain` bytes at `addresses[i]`, a multiple of `grain`."""

    def __init__(
        self,
        buffer: LdsBuffer,
        addresses: np.ndarray,
        threads: np.ndarray,
        grain: int,
        agents: Agents,
        writes: bool,
        engine: Engine = "",
        atomic: str = "",
    ) -> None:
        self.buffer = buffer
        self.addresses = addresses
        self.threads = threads
        self.grain = grain
        self._agents = agents
        self.writes = writes
        self.engine = engine
        self.atomic = atomic  # a key of `MEANS`, if it is an atomic update
        self.stores = writes and not atomic  # so each byte has one thread
        self.start = int(addresses.min())
        self.stop = int(addresses.max()) + grain
        cells = (addresses - self.start) // grain
        self._owner = np.full((self.stop - self.start) // grain, _NOBODY, np.int16)
        self._owner[cells] = threads
        self.shared = addresses[self._owner[cells] != threads]  # by several threads, which a store may not be
        self.bytes = np.repeat(self._owner != _NOBODY, grain)  # marks those that are touched, from `start` on
        self._overlaps: dict[Footprint, Overlap | None] = {}

    @property
    def kind(self) -> str:
        if self.atomic:
            return "updates"
        return "writes" if self.writes else "reads"

    @functools.cached_property
    def agents(self) -> np.ndarray:
        return np.unique(self._agents.of_thread[self.threads])

    def thread_at(self, address: int) -> int:
        """One that touches this byte."""
        return int(self.threads[(self.addresses == address - address % self.grain).argmax()])

    def overlap(self, other: "Footprint") -> Overlap | None:
        """One of the two must write."""
        if other not in self._overlaps:
            if len(self._overlaps) > _MOST_OVERLAPS:
                self._overlaps.clear()
            self._overlaps[other] = self._compare(other)
        return self._overlaps[other]

    def _meetings(self, other: "Footprint") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each address that both touch, with a thread of this footprint and one of the other, in every pairing."""
        if not self.stores and not other.stores:
            return self._meetings_of_many(other)
        if not self.stores:
            addresses, theirs, mine = other._meetings(self)
            return addresses, mine, theirs
        parts = np.arange(0, other.grain, min(self.grain, other.grain))
        addresses = (other.addresses[:, None] + parts).ravel()
        theirs = other.threads.repeat(len(parts))
        near = (addresses >= self.start) & (addresses < self.stop)
        addresses, theirs = addresses[near], theirs[near]
        mine = self._owner[(addresses - self.start) // self.grain]
        met = mine != _NOBODY
        return addresses[met], mine[met], theirs[met]

    def _pieces(self, grain: int) -> np.ndarray:
        """Two rows, sorted by the first: the address of each `grain` bytes that are touched, and a thread."""
        parts = np.arange(0, self.grain, grain)
        return np.unique([(self.addresses[:, None] + parts).ravel(), self.threads.repeat(len(parts))], axis=1)

    def _meetings_of_many(self, other: "Footprint") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `_meetings`, where both may have several threads at an address."""
        grain = min(self.grain, other.grain)
        (addresses, mine), (others, theirs) = self._pieces(grain), other._pieces(grain)
        first = others.searchsorted(addresses, "left")
        counts = others.searchsorted(addresses, "right") - first
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return addresses.repeat(counts), mine.repeat(counts), theirs[first.repeat(counts) + within]

    def _compare(self, other: "Footprint") -> Overlap | None:
        if self.stop <= other.start or other.stop <= self.start:
            return None
        _, mine, theirs = self._meetings(other)
        if not len(mine):
            return None
        agent_of, count = self._agents.of_thread, self._agents.per_block
        keys = agent_of[mine] * count + agent_of[theirs]  # one number for each pair of agents
        pairs = np.flatnonzero(np.bincount(keys))
        distinct = np.bincount(keys, mine != theirs)[pairs] > 0
        return Overlap(pairs // count, pairs % count, distinct)

    def witness(self, agent: int, other: "Footprint", other_agent: int, one_block: bool) -> tuple[int, int, int]:
        """A byte that the two agents both touch, and a thread of each; different threads if there are such."""
        meetings = np.stack(self._meetings(other), 1)
        of_agents = (self._agents.of_thread[meetings[:, 1:]] == (agent, other_agent)).all(1)
        found = meetings[of_agents].tolist()
        if one_block:
            found = [[address, mine, theirs] for address, mine, theirs in found if mine != theirs] or found
        address, thread, theirs = min(found)
        return address, thread, theirs


def element_name(buffer: LdsBuffer, address: int) -> str:
    """The logical element at a byte address of LDS, as `name[row, column]`."""
    offsets = np.broadcast_to(buffer.offset_of(*np.indices(buffer.shape, sparse=True)), buffer.shape)
    found = np.argwhere(offsets == (address - buffer.start) // buffer.dtype.itemsize)
    return f"{buffer.name}{found[0].tolist()}" if len(found) else f"byte {address - buffer.start} of {buffer.name}"
