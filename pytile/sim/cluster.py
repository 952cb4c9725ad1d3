"""The blocks that run together: what the threads of each share, and a deterministic scheduler of their teams."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytile.core.errors import DeadlockError, RaceError
from pytile.ir.values import LdsBuffer
from pytile.sim.block import Block
from pytile.sim.lds import Lds
from pytile.sim.mbarrier import Mbarrier
from pytile.sim.queues import Queue


class SharedState:
    """What the threads of one block share."""

    def __init__(self, block: Block, lds_bytes: int) -> None:
        self.block = block
        self.lds = Lds(lds_bytes, block)
        self.mbarriers: dict[tuple[LdsBuffer, int], Mbarrier] = {}
        self.queues: dict[str, Queue] = defaultdict(lambda: Queue(block.clocks.agents, block.warps))
        self.barrier_teams: dict[int, range] = {}  # the warps that use each numbered barrier
        # Under lang.staggered: what the second half of the warps told at its last barrier, for the first half's next.
        self.late_message = np.zeros(0, np.int32)

    def check_exit(self) -> None:
        """LDS is gone once a block ends, so nothing may still be using it."""
        for name, queue in self.queues.items():
            if queue.operations:
                raise RaceError(
                    f"{queue.operations[0].origin}: {self.block} ends while this may still be using its LDS; commit "
                    f"it, and call lang.wait_group({name!r}) before the end, both in every thread that issued it."
                )
        for barrier in self.mbarriers.values():
            barrier.check_exit()


class Blocked(NamedTuple):
    """What a team yields when it cannot go on."""

    ready: Callable[[], bool]
    reason: Callable[[], str | None]  # None if it only waits for other teams to end


# A team on its way through some ops.
Task = Iterator[Blocked]


class Cluster:
    def __init__(self, blocks: Sequence[Block], lds_bytes: int) -> None:
        self.first_block = blocks[0].number
        self.shared = [SharedState(block, lds_bytes) for block in blocks]  # by rank
        self.arrived = 0  # at cluster barriers, over all time
        self._tasks: dict[Task, Blocked | None] = {}  # None for one that has not begun

    def start(self, task: Task) -> None:
        self._tasks[task] = None

    def has_ended(self, task: Task) -> bool:
        return task not in self._tasks

    def run(self) -> None:
        """Runs each task in turn for as long as it can go on, until all have ended."""
        while self._tasks:
            has_moved = False
            for task, blocked in list(self._tasks.items()):
                if blocked is None or blocked.ready():
                    self._advance(task)
                    has_moved = True
            if not has_moved:
                reasons = filter(None, (blocked.reason() for blocked in self._tasks.values() if blocked))
                raise DeadlockError("\n  ".join(["deadlock: every role that is left waits for another.", *reasons]))
        for shared in self.shared:
            shared.check_exit()

    def _advance(self, task: Task) -> None:
        blocked = next(task, None)
        if blocked is None:
            del self._tasks[task]
        else:
            self._tasks[task] = blocked
