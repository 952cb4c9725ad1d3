"""What happens before what, among the agents of one cluster."""

from typing import NamedTuple

import numpy as np

NEVER = np.iinfo(np.int32).max


class Phase(NamedTuple):
    """A phase of an mbarrier. It is complete for an agent that knows `number` in the barrier's `column`."""

    column: int
    number: int


class Clocks:
    """Vector clocks. An access is stamped with its agent's `now`, and precedes any agent that knows that time.

    Row `a` of `known` is what agent `a` has heard. Its columns are, in turn:
      - for each agent, the time up to which its LDS accesses are ordered;
      - from `fenced` on, the same, counting only what a proxy fence has passed;
      - for each mbarrier, the number of its phases that are complete;
      - from `first_global` on, for each agent of the `earlier` clusters, the time up to which its accesses to global
        memory are ordered. `earlier` is None unless the launch has atomics that can order one cluster after another;
      - from `in_global` on, the same for each agent of this cluster.
    """

    def __init__(self, agents: int, per_warp: int, barriers: int, earlier: int | None = None) -> None:
        self.agents = agents
        self.per_warp = per_warp
        self.fenced = agents
        self.earlier = earlier
        self.first_global = 2 * agents + barriers
        self.in_global = self.first_global + (earlier or 0) * agents
        self.now = np.ones(agents, np.int32)
        self.known = np.zeros((agents, self.in_global + agents), np.int32)
        self.global_barriers = 0  # that every agent has passed
        self._next_column = 2 * agents

    def retire(self) -> None:
        """When the cluster has ended. Records of its accesses may keep this object, and should not keep its table."""
        self.known = np.zeros((0, 0), np.int32)

    def new_column(self) -> int:
        """For an mbarrier."""
        self._next_column += 1
        return self._next_column - 1

    def heard(self, agents: np.ndarray) -> np.ndarray:
        """What these agents can pass on, without vouching for their own accesses."""
        message: np.ndarray = self.known[agents].max(0)
        return message

    def release(self, agents: np.ndarray) -> np.ndarray:
        """What these agents tell others."""
        message = self.heard(agents)
        message[agents] = message[self.in_global + agents] = self.now[agents]
        self.now[agents] += 1
        return message

    def release_lds(self, agents: np.ndarray) -> np.ndarray:
        """The same, with nothing about global memory."""
        message = self.release(agents)
        message[self.first_global :] = 0
        return message

    def acquire(self, agents: np.ndarray, message: np.ndarray) -> None:
        self.known[agents] = np.maximum(self.known[agents], message)

    def barrier(self, agents: np.ndarray, orders_global: bool) -> None:
        everyone = len(agents) == self.agents
        rows = slice(None) if everyone else agents  # a slice is quicker
        columns = slice(None) if orders_global else slice(self.first_global)
        self.known[rows, columns] = self.release(agents)[columns]
        if orders_global and everyone:
            self.global_barriers += 1

    def warp_barrier(self, agents: np.ndarray) -> None:
        """`agents` are those of whole warps, in order."""
        self.known[agents, agents] = self.known[agents, self.in_global + agents] = self.now[agents]
        self.now[agents] += 1
        by_warp = agents.reshape(-1, self.per_warp)
        self.known[by_warp] = self.known[by_warp].max(1, keepdims=True)

    def proxy_fence(self, agents: np.ndarray) -> None:
        fenced = slice(self.fenced, self.fenced + self.agents)
        self.known[agents, fenced] = np.maximum(self.known[agents, fenced], self.known[agents, : self.agents])
        self.known[agents, self.fenced + agents] = self.now[agents]
        self.now[agents] += 1
