"""Judges, by the clocks, the threads of one cluster that meet at an element of global memory."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pytile.sim.clocks import NEVER
from pytile.sim.touch import Clash, Touch, best_witness, commute, describe_earlier


class _Entries(NamedTuple):
    """An entry is one thread's access to one element. It precedes the agents that know its `time` in its `column`."""

    touch: np.ndarray
    thread: np.ndarray  # counted from `Block.first_thread`
    column: np.ndarray
    time: np.ndarray
    older: np.ndarray  # the next entry of its list


class _Logged(NamedTuple):
    touch: Touch
    elements: np.ndarray
    times: np.ndarray  # by agent


class AccessLog:
    """For each element and use, a linked list of the accesses since its last write, newest first. Entry 0 ends a list.

    Most elements are touched once, so touches are only set aside until a check needs the lists.
    """

    def __init__(self, count: int) -> None:
        self._newest: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(count, np.int32))
        self._entries = np.zeros((len(_Entries._fields), 1), np.int32)  # a row for each field
        self._size = 1  # entries in use
        self._touches: list[_Logged] = []
        self._linked = 0  # of the touches
        self.has_asynchronous = False

    def clear(self) -> None:
        for touch, numbers, _ in self._touches[: self._linked]:
            self._newest[touch.use][numbers] = 0
        self._size = 1
        self._touches = []
        self._linked = 0
        self.has_asynchronous = False

    def add(self, touch: Touch, numbers: np.ndarray) -> None:
        times = touch.block.clocks.now.copy() if touch.finished_at is None else touch.finished_at
        self._touches.append(_Logged(touch, numbers, times))
        self.has_asynchronous |= touch.means in ("copy", "bulk")

    def clash(self, touch: Touch, numbers: np.ndarray, written_once: bool) -> Clash | None:
        """An earlier access that nothing orders. With `written_once`, a thread may not even repeat its own write."""
        while self._linked < len(self._touches):
            self._link(self._linked)
            self._linked += 1
        for use, newest in self._newest.items():
            if commute(use, touch.use):
                continue
            if written_once and use == touch.use == "writes":
                repeats = ~self._used_since_write(numbers)
            else:
                repeats = np.zeros(len(numbers), bool)
            if clash := self._search(touch, newest.take(numbers), repeats):
                return clash
        return None

    def _search(self, touch: Touch, links: np.ndarray, repeats: np.ndarray) -> Clash | None:
        """Goes down the lists of all the touch's elements at once. `repeats` marks where a thread races with itself."""
        block, clocks = touch.block, touch.block.clocks
        threads = touch.threads + block.first_thread
        at = np.arange(len(links))  # the touch's accesses whose lists have not ended
        while links.any():
            if not links.all():
                at, links = at[links != 0], links[links != 0]
            entries = _Entries(*self._entries.take(links, 1))
            own = (entries.thread == threads.take(at)) & ~repeats.take(at)
            if self.has_asynchronous:  # a thread does race with its own copies, until they are waited for
                self._note_waits(entries)
                own &= (entries.time != NEVER) & (entries.column >= clocks.in_global)
            if not own.all():
                known = clocks.known[block.agent_of(touch.threads[at]), entries.column]
                if clocks.earlier:  # another cluster's mbarriers are not among these clocks
                    known[(entries.thread < block.first_of_cluster) & (entries.column < clocks.first_global)] = 0
                unordered = ~own & (known < entries.time)
                if unordered.any():
                    across_warps = entries.thread // block.lanes != threads[at] // block.lanes
                    witness = best_witness(unordered, across_warps)
                    return self._describe(touch, int(at[witness]), entries, witness)
            links = entries.older
        return None

    def _used_since_write(self, numbers: np.ndarray) -> np.ndarray:
        used = np.zeros(len(numbers), bool)
        for use, newest in self._newest.items():
            if use != "writes":
                used |= newest.take(numbers) != 0
        return used

    def _note_waits(self, entries: _Entries) -> None:
        """Gives the entries of asynchronous copies the times of the waits that have seen them finish since."""
        for number in np.unique(entries.touch[entries.time == NEVER]).tolist():
            own = entries.touch == number
            touch, _, times = self._touches[number]
            entries.time[own] = times[entries.column[own] - touch.block.clocks.in_global]

    def _link(self, number: int) -> None:
        """Puts an entry for each of a touch's accesses at the head of its element's list."""
        touch, elements, times = self._touches[number]
        block, threads = touch.block, touch.threads
        newest = self._newest[touch.use]
        older = newest.take(elements)
        links = np.arange(self._size, self._size + len(elements), dtype=np.int32)
        newest[elements] = links
        if touch.kind == "writes":  # it was ordered after all else, so it stands for them
            older[:] = 0
            for use, others in self._newest.items():
                if use != "writes":
                    others[elements] = 0
        elif (newest.take(elements) != links).any():  # threads that share an element follow each other in its list
            kept = _two_of_each_agent(elements, threads, block.agent_of(threads))
            elements, threads, older = elements[kept], threads[kept], older[kept]
            links = links[: len(kept)]
            follows = np.append(False, elements[1:] == elements[:-1])
            older[follows] = links[follows] - 1
            last = np.append(~follows[1:], True)
            newest[elements[last]] = links[last]
        elif not self.has_asynchronous and older.any():  # a thread's access stands for its own last one
            before = _Entries(*self._entries.take(older, 1))
            older = np.where(before.thread == threads + block.first_thread, before.older, older)
        entries = self._new_entries(len(links))
        entries.touch[:] = number
        entries.thread[:] = threads + block.first_thread
        entries.older[:] = older
        if touch.signals:
            entries.column[:] = touch.signals.column
            entries.time[:] = touch.signals.number
        else:
            agents = block.agent_of(threads)
            entries.column[:] = block.clocks.in_global + agents
            entries.time[:] = times.take(agents)

    def _new_entries(self, count: int) -> _Entries:
        self._size += count
        if self._size > self._entries.shape[1]:
            self._entries = np.pad(self._entries, [(0, 0), (0, self._size)])
        return _Entries(*self._entries[:, self._size - count : self._size])

    def _describe(self, touch: Touch, at: int, entries: _Entries, entry: int) -> Clash:
        block = touch.block
        earlier = self._touches[entries.touch[entry]].touch
        thread = int(touch.threads[at])
        other = int(entries.thread[entry]) - earlier.block.first_thread
        if earlier.block.clocks is not block.clocks:
            advice = (
                "blocks run in any order, and no release and acquire lie between the two. That block needs a barrier "
                "and then a lang.fetch_update that releases; this one must acquire the same element, and pass a barrier"
            )
        elif earlier.signals:
            advice = "that may still be in flight, so wait for the phase of the mbarrier that it signals"
        elif entries.time[entry] == NEVER:
            advice = "that may still be in flight, so commit it, and call lang.wait_group('copy') first"
        elif earlier.block is not block:
            advice = "between the blocks of a cluster, only lang.cluster_sync() orders global memory"
        elif thread == other:
            advice = "write each element once; check the window's moves and the distribution"
        elif thread // block.lanes == other // block.lanes:
            advice = "nothing orders them, so put lang.warp_sync() or a barrier between them"
        else:
            advice = "nothing orders them, so put a barrier between them"
        return Clash(
            at, describe_earlier(earlier.block.who(other), earlier.kind, earlier.means, earlier.origin), advice
        )


def _two_of_each_agent(elements: np.ndarray, threads: np.ndarray, agents: np.ndarray) -> np.ndarray:
    """Positions, sorted by element, of each agent's first and last thread there. Any thread differs from one of two."""
    order = np.lexsort((threads, agents, elements))
    changes = (np.diff(elements[order]) != 0) | (np.diff(agents[order]) != 0)
    kept: np.ndarray = order[np.append(True, changes) | np.append(changes, True)]
    return kept
