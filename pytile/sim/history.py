"""Who has touched each element of an array that a launch may write, and whether a new access races with them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pytile.core.origin import Origin
from pytile.sim.clocks import Clocks
from pytile.sim.ordering import AccessLog
from pytile.sim.touch import BULK_ADD, Clash, Kind, Touch, commute, describe_earlier

_STORES = {"writes", "bulk writes"}
_BULK_CHANGES = {"bulk writes", BULK_ADD}  # nothing in a launch is ordered after these
_BULK_ADVICE = (
    "no wait or fence orders a bulk copy after a write to global memory, nor anything after a bulk store's write, so "
    "use load_tile and store_tile, or two kernels"
)


class _Past(NamedTuple):
    """A touch, without keeping its block's clocks alive."""

    kind: Kind
    means: str
    origin: Origin
    warp_name: str  # all but the warp's number
    lanes: int
    base: int
    offsets: np.ndarray
    threads: np.ndarray

    @staticmethod
    def of(touch: Touch) -> "_Past":
        return _Past(
            kind=touch.kind,
            means=touch.means,
            origin=touch.origin,
            warp_name=f"{touch.block}, {touch.block.warp_word}",
            lanes=touch.block.lanes,
            base=touch.base,
            offsets=touch.offsets,
            threads=touch.threads,
        )

    def clash(self, touch: Touch, at: int, advice: str) -> Clash:
        matches = np.flatnonzero(self.base + self.offsets == touch.base + touch.offsets[at])
        warp, lane = divmod(int(self.threads[matches[-1]]), self.lanes)
        who = f"{self.warp_name} {warp}, lane {lane}"
        return Clash(at, describe_earlier(who, self.kind, self.means, self.origin), advice)


class History:
    """Elements are known by their rank in memory.

    Nothing orders two clusters, and they are simulated one after another, so between them the first touch of each use
    tells all. Within a cluster the log decides, as it does for a whole launch whose atomics may order clusters.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        # By use, for each element: the touch that was first in the latest launch that had one; 0 if none had.
        self._first: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(count, np.uint32))
        self._past: dict[int, _Past] = {}
        self._launch_start = self._cluster_start = 1  # numbers of touches
        self._log = AccessLog(count)
        self._clocks: Clocks | None = None  # of the cluster that is running
        self._barriers_seen = 0
        self.can_change = False  # in this launch

    def start_launch(self, can_change: bool) -> None:
        self._launch_start = self._cluster_start = self._next_number()
        self._log.clear()
        self.can_change = can_change

    def _next_number(self) -> int:
        return len(self._past) + 1

    def unwritten(self, numbers: np.ndarray | None = None) -> np.ndarray:
        """Which of these elements, or of all, no store has reached."""
        missed = np.ones(self._count if numbers is None else len(numbers), bool)
        for use in self._first.keys() & _STORES:
            missed &= (self._first[use] if numbers is None else self._first[use].take(numbers)) == 0
        return missed

    def is_all_written(self) -> bool:
        by_one_use = any(self._first[use].all() for use in self._first.keys() & _STORES)  # which needs no new array
        return by_one_use or not self.unwritten().any()

    def last_store(self) -> Origin | None:
        return next((past.origin for past in reversed(self._past.values()) if past.kind == "writes"), None)

    def add(self, touch: Touch, numbers: np.ndarray, written_once: bool) -> Clash | None:
        """Records the touch, unless it races."""
        self._forget_what_is_ordered(touch.block.clocks)
        clash = self._check(touch, numbers, written_once) or self._note_first(touch, numbers)
        if clash is None and touch.use not in _BULK_CHANGES:
            self._log.add(touch, numbers)
        return clash

    def _forget_what_is_ordered(self, clocks: Clocks) -> None:
        if clocks.earlier is not None:  # a later cluster may have to be compared with any access
            return
        if clocks is not self._clocks:
            self._clocks = clocks
            self._cluster_start = self._next_number()
            self._log.clear()
        elif clocks.global_barriers > self._barriers_seen and not self._log.has_asynchronous:
            self._log.clear()
        self._barriers_seen = clocks.global_barriers

    def _check(self, touch: Touch, numbers: np.ndarray, written_once: bool) -> Clash | None:
        meets_own_cluster = False
        for use, first in self._first.items():
            if commute(use, touch.use):
                continue
            earlier = first.take(numbers)
            if earlier.max() < self._launch_start:
                continue
            met = earlier >= self._launch_start
            if (foreign := met & (earlier < self._cluster_start)).any():
                at = int(foreign.argmax())
                past = self._past[int(earlier[at])]
                return past.clash(touch, at, _advice_for_blocks(past.kind, touch.kind))
            if use in _BULK_CHANGES or (touch.means in ("bulk", BULK_ADD) and use != "reads"):
                at = int(met.argmax())
                return self._past[int(earlier[at])].clash(touch, at, _BULK_ADVICE)
            meets_own_cluster = True
        return self._log.clash(touch, numbers, written_once) if meets_own_cluster else None

    def _note_first(self, touch: Touch, numbers: np.ndarray) -> Clash | None:
        first = self._first[touch.use]
        earlier = first.take(numbers)
        if touch.kind == "writes":
            # Finds an element that is written twice without sorting: one of its two marks is lost. `first` serves as
            # scratch space, and is put back below.
            marks = np.arange(len(numbers), dtype=np.uint32)
            first[numbers] = marks
            if (twice := first.take(numbers) != marks).any():
                return _Past.of(touch).clash(touch, int(twice.argmax()), "give each element to one thread")
        is_new = earlier < self._launch_start
        if is_new.any():
            number = self._next_number()
            self._past[number] = _Past.of(touch)
            earlier[is_new] = number
        first[numbers] = earlier
        return None


def _advice_for_blocks(*kinds: Kind) -> str:
    if set(kinds) == {"updates"}:
        return "blocks run in any order, and the result depends on which of two different atomics comes first"
    if "updates" in kinds:
        return "blocks run in any order, so set up what atomics update before this kernel, and read it after"
    return (
        "blocks run in any order, so give each element to one block, or use atomics; only a release and an acquire by "
        "lang.fetch_update order two blocks"
    )
