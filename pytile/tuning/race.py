"""Times the candidates that a search has checked, keeps its budget, and names the winner."""

import logging
import os
import statistics
from collections.abc import Callable
from typing import NamedTuple

from pytile.core.status import StatusLine, progress_bar
from pytile.kernel.call import Call
from pytile.tuning.trials import Trials

WORKERS = min(os.cpu_count() or 1, 8)  # threads that compile
_logger = logging.getLogger("pytile")
_FINALISTS, _FINAL_ROUNDS = 3, 7
_WORTHWHILE = 0.99  # of the first one's time; a smaller gain is noise


class Timed(NamedTuple):
    seconds: float
    call: Call


class Race:
    def __init__(self, name: str, budget: float, clock: Callable[[], float]) -> None:
        self.timed: list[Timed] = []  # the fastest first
        self.status = StatusLine()
        self._name = name
        self._budget = budget
        self._clock = clock
        self._start = clock()
        self._trials: dict[Call, Trials] = {}  # in the order of their timing

    def spent(self) -> float:
        """As a fraction of the budget."""
        return (self._clock() - self._start) / self._budget

    def show(self) -> None:
        best = f", the fastest {self.timed[0].seconds * 1e6:.1f} us" if self.timed else ""
        self.status.show(f"tuning {self._name} {progress_bar(self.spent())} {len(self.timed)} timed{best}")

    def time(self, call: Call, trials: Trials, name: str) -> None:
        timer = trials.timer(call)
        seconds = min(timer.round(), timer.round())
        _logger.info("tuning timed %s at %.1f us", name, seconds * 1e6)
        self._trials[call] = trials
        self.timed = sorted([*self.timed, Timed(seconds, call)], key=lambda timed: timed.seconds)
        self.show()

    def play_off(self) -> Timed:
        """A GPU slows as it warms, so the best are timed again, in turns. The one that was timed first wins a tie."""
        calls = list(dict.fromkeys([next(iter(self._trials)), *(timed.call for timed in self.timed[:_FINALISTS])]))
        timers = [self._trials[call].timer(call) for call in calls]
        rounds = [[timer.round() for timer in timers] for _ in range(_FINAL_ROUNDS)]
        first, *others = map(Timed, map(statistics.median, zip(*rounds)), calls)
        best = min(others, key=lambda timed: timed.seconds, default=first)
        return best if best.seconds < _WORTHWHILE * first.seconds else first
