"""A block as the checks see it: its name, and where its threads stand in its cluster's clocks."""

import numpy as np

from pytile.sim.active import Active
from pytile.sim.agents import Agents
from pytile.sim.clocks import Clocks
from pytile.targets import Target


class Block:
    """It holds none of the block's memory, so a record of an access can name it cheaply."""

    def __init__(
        self, number: int, rank: int, grid: tuple[int, ...], target: Target, agents: Agents, clocks: Clocks
    ) -> None:
        self.number = number  # in the grid
        self.rank = rank  # in the cluster
        self.ids = tuple(int(index) for index in np.unravel_index(number, grid, order="F"))
        self.clocks = clocks
        self.lanes = target.warp_size
        self.warps = len(agents.of_thread) // self.lanes
        self.warp_word = "wave" if target.vendor == "amd" else "warp"
        has_one_axis = grid[1] * grid[2] <= 1
        self._name = f"block {number if has_one_axis else self.ids}"
        self._agents = agents
        # These are numbered in the cluster.
        self.first_agent = agents.per_block * rank
        self.agents = self.first_agent + np.arange(agents.per_block)
        # Threads are numbered after those of the earlier clusters, where the clocks know of those.
        self.first_of_cluster = len(agents.of_thread) * (clocks.earlier or 0) * (clocks.agents // agents.per_block)
        self.first_thread = self.first_of_cluster + len(agents.of_thread) * rank

    def agents_of(self, active: Active) -> np.ndarray:
        """The agents that have one of these threads, numbered in the cluster."""
        return self._agents.of(active, self.first_agent)

    def agent_of(self, threads: np.ndarray) -> np.ndarray:
        """The agent of each of these threads of the block, numbered in the cluster."""
        return self._agents.of_thread.take(threads) + self.first_agent

    def thread_name(self, thread: int) -> str:
        warp, lane = divmod(thread, self.lanes)
        return f"{self.warp_word} {warp}, lane {lane}"

    def who(self, thread: int) -> str:
        return f"{self}, {self.thread_name(thread)}"

    def __str__(self) -> str:
        return self._name
