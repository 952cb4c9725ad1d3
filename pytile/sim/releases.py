"""What atomics with an order pass from thread to thread, and from block to block.

A release leaves what its thread knows at the element, where it stays through every later atomic. An acquire learns all
that has been left there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytile.ir import ops
from pytile.ir.loops import is_while_loop
from pytile.ir.program import Launch
from pytile.ir.values import Tensor
from pytile.ir.walk import walk
from pytile.sim.clocks import Clocks
from pytile.sim.pattern import Places
from pytile.sim.threads import Threads


class _Message(NamedTuple):
    clocks: Clocks  # of the cluster that left it
    known: np.ndarray

    def for_cluster(self, clocks: Clocks) -> np.ndarray:
        """Another cluster learns only about global memory."""
        if clocks is self.clocks:
            return self.known
        known = np.zeros(clocks.known.shape[1], self.known.dtype)
        known[clocks.first_global : len(self.known)] = self.known[clocks.first_global :]
        return known


class Releases:
    """Those of one launch."""

    def __init__(self, launch: Launch) -> None:
        every_op = list(walk(launch.body))
        atomics = [op for op in every_op if isinstance(op, ops.Atomic) and isinstance(op.access.memory, Tensor)]
        self.orders_clusters = any(op.releases for op in atomics) and any(op.acquires for op in atomics)
        self._may_wait = any(map(is_while_loop, every_op))
        self._messages: dict[tuple[object, int], _Message] = {}

    def running_order(self, clusters: Sequence[int]) -> Sequence[int]:
        """What an acquire learns depends on who came before. So neither the first block nor the last gets to be last.

        A kernel that counts on either then shows its race. One that may be waiting for earlier blocks runs in order.
        """
        if not self.orders_clusters or self._may_wait:
            return clusters
        return [*clusters[-1:], *clusters[:-1]]

    def pass_through(self, op: ops.Atomic, threads: Threads, places: Places) -> None:
        """In the order in which the updates took turns."""
        clocks = threads.block.clocks
        agents = threads.block.agent_of(threads.first_thread + np.nonzero(places.used)[0])
        for agent, offset in dict.fromkeys(zip(agents.tolist(), places.offsets[places.used].tolist())):
            left = self._messages.get((places.memory, offset))
            known = left.for_cluster(clocks) if left else np.zeros_like(clocks.known[agent])
            if op.acquires:
                clocks.acquire(np.array([agent]), known)
            if op.releases:
                released = np.maximum(known, clocks.release(np.array([agent])))
                self._messages[places.memory, offset] = _Message(clocks, released)
