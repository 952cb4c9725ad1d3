"""Hopper's mbarriers. Phases are counted in full, so the simulator can tell what parity cannot.

One schedule is run, but the checks hold for all: each arrival must be ordered after the previous phase, and each wait
after the phase before the one that it means, and before the next.
"""

from typing import NamedTuple

import numpy as np

from pytile.core.errors import RaceError
from pytile.core.origin import Origin
from pytile.sim.block import Block
from pytile.sim.clocks import Phase


class Caller(NamedTuple):
    """The threads that use a barrier in one op."""

    origin: Origin
    block: Block
    agents: np.ndarray  # numbered in the cluster
    thread: int  # the one that messages name

    def __str__(self) -> str:
        return f"{self.origin}: {self.block.who(self.thread)}"


class _Wait(NamedTuple):
    agents: np.ndarray
    times: np.ndarray
    origin: Origin


class _Arrival(NamedTuple):
    agents: np.ndarray
    times: np.ndarray


class _RemoteSignal(NamedTuple):
    phase: Phase
    origin: Origin


class Mbarrier:
    def __init__(self, name: str, arrivals: int, maker: Caller, earlier: "Mbarrier | None") -> None:
        """`earlier` is the one that a loop's last round made here. The clocks go on counting phases from its last."""
        if earlier and not earlier._is_retired:
            raise RaceError(f"{maker} initialises {name} again; make mbarriers and rings once, outside every loop.")
        self.name = name
        self._arrivals = arrivals
        self._block = maker.block
        self._clocks = maker.block.clocks
        self._column: int = earlier._column if earlier else self._clocks.new_column()
        self._maker = int(maker.agents[0])
        self._made_at = int(self._clocks.now[self._maker])
        self._origin = maker.origin

        self._is_retired: bool = False
        self._first: int = earlier._completed if earlier else 0
        self._completed: int = self._first  # phases
        self._clocks.known[self._maker, self._column] = self._first
        self._missing = arrivals  # in the current phase
        self._bytes_due = 0
        self._gathering = np.zeros(self._clocks.known.shape[1], np.int32)  # all that signals have told it so far
        self._message = self._gathering.copy()  # as much of that as a wait hears: up to the last complete phase
        self._waits: list[_Wait] = []  # for the last complete phase
        # Of the two last complete phases, and of the current one; None for one that also takes bytes.
        self._arrived: list[list[_Arrival] | None] = [None, None, []]
        self._last_remote: _RemoteSignal | None = None  # from another block

    @property
    def current_phase(self) -> Phase:
        """The one that a signal would now count towards."""
        return Phase(self._column, self._completed + 1)

    def is_open(self, parity: int) -> bool:
        return (self._completed - self._first) % 2 != parity

    def arrive(self, caller: Caller, arrivals: int, expected_bytes: int) -> None:
        self._require_initialised(caller)
        if arrivals > self._missing or self._phases_known_to(caller) < self._completed:
            raise self._wrong_phase(caller, f"makes {arrivals} arrivals at")
        self._missing -= arrivals
        self._bytes_due += expected_bytes
        if expected_bytes:
            self._arrived[-1] = None
        elif self._arrived[-1] is not None:
            self._arrived[-1].append(_Arrival(caller.agents, self._clocks.now[caller.agents]))
        self._gather(caller, self._clocks.release(caller.agents))

    def deliver(self, caller: Caller, nbytes: int) -> None:
        """The signal of a bulk copy."""
        self._require_initialised(caller)
        if self._clocks.known[caller.agents, self._clocks.fenced + self._maker].min() < self._made_at:
            raise self._uninitialised(caller, "lang.fence_async_proxy() and then lang.cluster_sync()")
        if self._phases_known_to(caller) < self._completed:
            raise self._wrong_phase(caller, f"sends {nbytes} bytes to")
        self._bytes_due -= nbytes
        self._arrived[-1] = None
        self._gather(caller, self._clocks.heard(caller.agents))

    def pass_through(self, caller: Caller) -> None:
        """The end of a wait."""
        self._require_initialised(caller)
        if self._phases_known_to(caller) < self._completed - 1 and not self._follows(caller, self._arrived[0]):
            raise RaceError(
                f"{caller} waits for phase {self._completed - 1} of {self.name}, but nothing orders the wait after "
                f"phase {self._completed - 2}, and a parity cannot tell phases that are two apart. Check the phase "
                "number, and let teams that share a ring take lang.Turns."
            )
        self._clocks.acquire(caller.agents, self._message)
        self._waits.append(_Wait(caller.agents, self._clocks.now[caller.agents], caller.origin))

    def retire(self, caller: Caller) -> None:
        """Every arrival and every wait must come before it, and no copy may be under way."""
        self._require_initialised(caller)
        known = self._clocks.known[caller.agents].min(0)
        agents = slice(self._clocks.agents)
        has_late_wait = any((known[wait.agents] < wait.times).any() for wait in self._waits)
        if self._bytes_due or has_late_wait or (known[agents] < self._gathering[agents]).any():
            raise RaceError(f"{caller} retires {self.name} while it may be in use; put a barrier before that.")
        self._is_retired = True

    def check_exit(self) -> None:
        remote = self._last_remote
        if (
            remote
            and not self._is_retired
            and self._clocks.known[self._block.agents, self._column].max() < remote.phase.number
        ):
            raise RaceError(
                f"{remote.origin}: another block signals {self.name} of {self._block}, which may have ended by then; "
                "let it wait for that phase, or call lang.cluster_sync(), before the end."
            )

    def state(self) -> str:
        text = f"its phase {self._completed} has {self._arrivals - self._missing} of {self._arrivals} arrivals"
        if self._bytes_due > 0:
            return f"{text} and expects {self._bytes_due} more bytes"
        if self._bytes_due < 0:
            return f"{text} and has {-self._bytes_due} bytes more than it expects"
        return text

    def _phases_known_to(self, caller: Caller) -> int:
        """How many phases all of its agents know to be complete."""
        return int(self._clocks.known[caller.agents, self._column].min())

    def _follows(self, caller: Caller, arrivals: list[_Arrival] | None) -> bool:
        """Whether all of a phase's arrivals are ordered before it, which proves that phase complete as a wait would."""
        if arrivals is None:
            return False
        known = self._clocks.known[caller.agents].min(0)
        return all((known[arrival.agents] >= arrival.times).all() for arrival in arrivals)

    def _gather(self, caller: Caller, message: np.ndarray) -> None:
        if caller.block is not self._block:
            self._last_remote = _RemoteSignal(self.current_phase, caller.origin)
            message[self._clocks.first_global :] = 0  # arrivals and waits order global memory only within a block
        np.maximum(self._gathering, message, out=self._gathering)
        if not self._missing and not self._bytes_due:
            self._complete_phase(caller)

    def _complete_phase(self, caller: Caller) -> None:
        for wait in self._waits:
            if (self._gathering[wait.agents] < wait.times).any():
                raise RaceError(
                    f"{caller} completes phase {self._completed} of {self.name} while the wait for the phase before, "
                    f"at {wait.origin}, is unordered; a late waiter would miss its phase and hang. Let every waiter "
                    "arrive, or call lang.warp_sync() before one lane does so for its warp."
                )
        self._completed += 1
        self._missing = self._arrivals
        self._waits = []
        self._arrived = [*self._arrived[1:], []]
        self._gathering[self._column] = self._completed
        self._message = self._gathering.copy()

    def _require_initialised(self, caller: Caller) -> None:
        if self._is_retired:
            raise RaceError(f"{caller} uses {self.name} of {self._block} after its loop has ended.")
        has_not_heard = self._clocks.known[caller.agents, self._maker] < self._made_at
        if (has_not_heard & (caller.agents != self._maker)).any():
            raise self._uninitialised(caller, "lang.cluster_sync()")

    def _uninitialised(self, caller: Caller, cure: str) -> RaceError:
        return RaceError(
            f"{caller} uses {self.name} of {self._block} while its initialisation at {self._origin} is unordered; "
            f"call {cure} after making the barriers."
        )

    def _wrong_phase(self, caller: Caller, action: str) -> RaceError:
        return RaceError(
            f"{caller} {action} {self.name} of {self._block}, which could count them towards the wrong phase: "
            f"{self.state()}. Check the numbers of arrivals and of expected bytes, and wait for the stage before "
            "reusing it."
        )
