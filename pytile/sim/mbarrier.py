"""Hopper's mbarriers. Phases are counted in full, so the simulator can tell what parity cannot.

One schedule is run, but the checks hold for all: each arrival must be ordered after the previous phase, and each wait
after the phase before the one that it means, and before the next.
"""

from typing import TYPE_CHECKING

import numpy as np

from pytile.core.errors import RaceError
from pytile.core.origin import Origin
from pytile.sim.threads import Active, Threads

if TYPE_CHECKING:
    from pytile.sim.machine import Block


class Mbarrier:
    def __init__(self, name: str, arrivals: int, threads: Threads, origin: Origin) -> None:
        self.block: Block = threads.block
        self.name, self.arrivals, self.clocks = name, arrivals, self.block.clocks
        self.column = self.clocks.new_column()
        self.completed, self.missing, self.bytes_due = 0, arrivals, 0
        self.remote: tuple[int, Origin] | None = None  # the newest phase that another block has a part in
        self._maker = int(threads.agents[0])
        self._made_at, self._origin = int(self.clocks.now[self._maker]), origin
        self._gathering = np.zeros(self.clocks.known.shape[1], np.int32)
        self._message = self._gathering.copy()
        self._waits: list[tuple[np.ndarray, np.ndarray, Origin]] = []

    def _agents(self, threads: Threads, active: Active, origin: Origin, fenced: bool = False) -> np.ndarray:
        agents = threads.block.agents_of(active)
        known = self.clocks.known
        if ((known[agents, self._maker] < self._made_at) & (agents != self._maker)).any():
            advice = "lang.cluster_sync()"
        elif fenced and known[agents, self.clocks.fenced + self._maker].min() < self._made_at:
            advice = "lang.fence_async_proxy() and then lang.cluster_sync()"
        else:
            return agents
        raise RaceError(
            f"{origin}: {threads.who()} uses {self.name} of {self.block} while its initialisation at {self._origin} is "
            f"unordered; call {advice} after making the barriers."
        )

    def signal(self, threads: Threads, active: Active, origin: Origin, arrivals: int, nbytes: int) -> None:
        """Arrivals that expect `nbytes`; or, with no arrivals, a bulk copy that brings minus `nbytes`."""
        agents = self._agents(threads, active, origin, fenced=not arrivals)
        if arrivals > self.missing or self.clocks.known[agents, self.column].min() < self.completed:
            action = f"makes {arrivals} arrivals at" if arrivals else f"sends {-nbytes} bytes to"
            raise RaceError(
                f"{origin}: {threads.who()} {action} {self.name} of {self.block}, which could count them towards the "
                f"wrong phase: {self.state()}. Check the numbers of arrivals and of expected bytes, and wait for the "
                "stage before reusing it."
            )
        message = self.clocks.release(agents) if arrivals else self.clocks.heard(agents)
        if threads.block is not self.block:
            self.remote = (self.completed + 1, origin)
            message[self.clocks.in_global :] = 0  # arrivals and waits order global memory only within a block
        np.maximum(self._gathering, message, out=self._gathering)
        self.missing -= arrivals
        self.bytes_due += nbytes
        if self.missing or self.bytes_due:
            return
        for waiters, times, waited_at in self._waits:
            if (self._gathering[waiters] < times).any():
                raise RaceError(
                    f"{origin}: {threads.who()} completes phase {self.completed} of {self.name} while the wait for the "
                    f"phase before, at {waited_at}, is unordered; a late waiter would miss its phase and hang. Let "
                    "every waiter arrive, or call lang.warp_sync() before one lane does so for its warp."
                )
        self.completed += 1
        self.missing, self._waits = self.arrivals, []
        self._gathering[self.column] = self.completed
        self._message = self._gathering.copy()

    def is_open(self, parity: int) -> bool:
        return self.completed % 2 != parity

    def pass_through(self, threads: Threads, active: Active, origin: Origin) -> None:
        agents = self._agents(threads, active, origin)
        if self.clocks.known[agents, self.column].min() < self.completed - 1:
            raise RaceError(
                f"{origin}: {threads.who()} waits for phase {self.completed - 1} of {self.name}, but nothing orders "
                f"the wait after phase {self.completed - 2}, and a parity cannot tell phases that are two apart. Check "
                "the phase number, and let teams that share a ring take lang.Turns."
            )
        self.clocks.acquire(agents, self._message)
        self._waits.append((agents, self.clocks.now[agents], origin))

    def state(self) -> str:
        due = f" and expects {self.bytes_due} more bytes" * (self.bytes_due > 0)
        due += f" and has {-self.bytes_due} bytes more than it expects" * (self.bytes_due < 0)
        return f"its phase {self.completed} has {self.arrivals - self.missing} of {self.arrivals} arrivals{due}"
