"""Tells the user how the simulation of a long launch is getting on."""

import sys
import time

from pytile.core.status import StatusLine

QUIET_SECONDS = 1.0
LONG_SECONDS = 120.0


class Progress(StatusLine):
    """A line that is rewritten on a terminal; and, anywhere, one early notice of a launch of minutes."""

    def __init__(self, name: str, total: int) -> None:
        super().__init__()
        self._name = name
        self._total = total
        self._done = 0
        self._start = time.monotonic()
        self._next = self._start + QUIET_SECONDS
        self._warned = False

    def advance(self) -> None:
        self._done += 1
        now = time.monotonic()
        if now < self._next or sys.stderr is None:
            return
        self._next = now + QUIET_SECONDS / 4
        left = (now - self._start) / self._done * (self._total - self._done)
        if left > LONG_SECONDS and not self._warned:
            self._warned = True
            self.show("")
            print(
                f"pytile: simulating {self._name} will take about {left / 60:.0f} minutes. Ctrl-C stops it; "
                "simulate(..., blocks=[0]) or at=(row, column) runs only a part.",
                file=sys.stderr,
            )
        self.show(f"simulating {self._name}: {self._done / self._total:.0%}, {left:.0f} s left")
