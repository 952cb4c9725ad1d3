"""What happens before what, among the agents of one cluster."""

import numpy as np

NEVER = np.iinfo(np.int32).max


class Clocks:
    """Vector clocks. An access is stamped with its agent's `now`, and precedes any agent that `known`s that time.

    Row `a` of `known` is what agent `a` has heard: for each agent its time; then the same counting only what a proxy
    fence has passed; then for each mbarrier the number of its phases that are complete.
    """

    def __init__(self, agents: int, barriers: int) -> None:
        self.agents = agents
        self.now = np.ones(agents, np.int32)
        self.known = np.zeros((agents, 2 * agents + barriers), np.int32)
        self._next_column = 2 * agents

    def new_column(self) -> int:
        self._next_column += 1
        return self._next_column - 1

    def release(self, agents: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """What these agents tell others. Only those that take part with every lane vouch for their own accesses."""
        message: np.ndarray = self.known[agents].max(0)
        message[whole] = self.now[whole]
        self.now[whole] += 1
        return message

    def acquire(self, agents: np.ndarray, message: np.ndarray) -> None:
        self.known[agents] = np.maximum(self.known[agents], message)

    def barrier(self, agents: np.ndarray) -> None:
        self.known[agents] = self.release(agents, agents)

    def warp_barrier(self, agents: np.ndarray) -> None:
        self.known[agents, agents] = self.now[agents]
        self.now[agents] += 1
        self.known[agents] = np.maximum(self.known[agents], self.known[agents ^ 1])

    def proxy_fence(self, agents: np.ndarray, whole: np.ndarray) -> None:
        fenced = slice(self.agents, 2 * self.agents)
        self.known[agents, fenced] = np.maximum(self.known[agents, fenced], self.known[agents, : self.agents])
        self.known[whole, self.agents + whole] = self.now[whole]
        self.now[whole] += 1
