"""One access to global memory, as the checks see it."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pytile.core.origin import Origin
from pytile.ir.ops import ATOMICS
from pytile.sim.block import Block
from pytile.sim.clocks import Phase

Kind: TypeAlias = Literal["reads", "writes", "updates"]  # an update is atomic
ORDERED = "ordered"  # an atomic that acquires or releases
BULK_ADD = "bulk add"  # the same atomic as "atomic_add", but as unordered as any bulk store
# The ways to make an access, each with its words in a message.
MEANS = {
    "": "",
    "copy": " by an asynchronous copy",
    "bulk": " by a bulk copy",
    BULK_ADD: " by a bulk copy's atomic_add",
    "wgmma": " by wgmma",
    **{atomic: f" by {atomic}" for atomic in ATOMICS},
    ORDERED: " by an atomic with an order",
}
_ATOMIC_USES = {*ATOMICS, ORDERED, BULK_ADD}


class Touch(NamedTuple):
    """One execution of an op. `threads[i]`, numbered in the block, touches element `base + offsets[i]`."""

    kind: Kind
    origin: Origin
    block: Block
    base: int
    offsets: np.ndarray
    threads: np.ndarray
    means: str = ""  # a key of MEANS
    finished_at: np.ndarray | None = None  # of an asynchronous copy, by agent: NEVER until a wait fills it in
    signals: Phase | None = None  # of a bulk load

    @property
    def use(self) -> str:
        """Touches of one use meet the same others."""
        if self.kind == "updates":
            return self.means
        return "bulk writes" if self.kind == "writes" and self.means == "bulk" else self.kind


def commute(use: str, other: str) -> bool:
    """Whether two uses of one element may come in either order.

    Two different atomics may not, as the result would depend on it, unless one has an order: that is how flags work.
    """
    if use == other:
        return use == "reads" or use in _ATOMIC_USES
    if {use, other} == {BULK_ADD, "atomic_add"}:
        return True
    return ORDERED in (use, other) and {use, other} <= _ATOMIC_USES


class Clash(NamedTuple):
    """Element `at` of a touch races with an earlier access."""

    at: int
    earlier: str  # who made it, how and where
    advice: str


def best_witness(unordered: np.ndarray, across_warps: np.ndarray) -> int:
    """Which pair of accesses to report. One from two warps is best, as its cure also mends a race within a warp."""
    both = unordered & across_warps
    return int(both.argmax() if both.any() else unordered.argmax())


def describe_earlier(who: str, kind: Kind, means: str, origin: Origin) -> str:
    """The words for the earlier access of a clash."""
    return f"{who} also {kind}{MEANS[means]} at {origin}"
