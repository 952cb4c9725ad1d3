"""One access to global memory, as the checks see it."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pytile.core.origin import Origin

if TYPE_CHECKING:
    from pytile.sim.machine import Block

MEANS = {
    "": "",
    "copy": " by an asynchronous copy",
    "bulk": " by a bulk copy",
    "wgmma": " by wgmma",
    "atomic_add": " by atomic_add",
    "atomic_max": " by atomic_max",
}


class Touch(NamedTuple):
    """One execution of an op. `threads[i]`, numbered in the block, touches element `base + offsets[i]`."""

    kind: str  # "reads", "writes" or "updates", which is atomic
    origin: Origin
    block: "Block"
    base: int
    offsets: np.ndarray
    threads: np.ndarray
    means: str = ""  # a key of MEANS
    finished_at: np.ndarray | None = None  # of an asynchronous copy, by agent: NEVER until a wait fills it in
    signals: tuple[int, int] | None = None  # of a bulk load: its mbarrier's column of the clocks, and the phase

    @property
    def use(self) -> str:
        """Touches of one use meet the same others."""
        if self.kind == "updates":
            return self.means
        return "bulk writes" if self.kind == "writes" and self.means == "bulk" else self.kind


def commute(use: str, other: str) -> bool:
    """Whether two uses of one element may come in either order."""
    return use == other and use in ("reads", "atomic_add", "atomic_max")


class Clash(NamedTuple):
    """Element `at` of a touch races with an earlier access."""

    at: int
    earlier: str  # who made it, how and where
    advice: str


def also(who: str, kind: str, means: str, origin: Origin) -> str:
    """The words for the earlier access of a clash."""
    return f"{who} also {kind}{MEANS[means]} at {origin}"
