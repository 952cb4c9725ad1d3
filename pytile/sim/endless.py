"""Notices a `lang.while_loop` that never ends."""

from collections.abc import Iterator, Sequence

import numpy as np

from pytile.core.errors import DeadlockError
from pytile.core.index import Var
from pytile.ir import ops
from pytile.ir.loops import is_while_loop
from pytile.ir.values import Register, Tensor
from pytile.ir.walk import mentioned, steering, written
from pytile.sim.threads import Threads

MOST_ROUNDS = 100_000


def _with_guards(body: Sequence[ops.Op], guards: set[Var | Register]) -> Iterator[tuple[ops.Op, set[Var | Register]]]:
    """Each op, with all that it names and all that decides whether it runs."""
    for op in body:
        yield op, guards | steering(op)
        if isinstance(op, ops.Block):
            yield from _with_guards(op.body, guards | steering(op))


def _reads_what_may_change(op: ops.Op) -> bool:
    if isinstance(op, ops.Load):
        return not (isinstance(op.access.memory, Tensor) and op.access.memory.role == "input")
    return isinstance(op, ops.Store | ops.Wgmma)


def steering_values(loop: ops.While) -> list[Var | Register] | None:
    """All that the loop's condition depends on; None if that includes memory which the kernel can change."""
    found = mentioned(loop.branch)
    inner = list(_with_guards(loop.body, set()))
    while True:
        writers = [(op, used) for op, used in inner if written(op) & found]
        if any(_reads_what_may_change(op) for op, _ in writers):
            return None
        more = found.union(*(used for _, used in writers))
        if more == found:
            return list(found)
        found = more


class LoopProgress:
    """Of one run of a loop. A round that starts as the last did proves it endless; otherwise patience runs out."""

    def __init__(self, loop: ops.While, steering_values: Sequence[Var | Register] | None) -> None:
        self._loop = loop
        self._steering_values = steering_values
        self._last: list[object] | None = None

    def _state(self, threads: Threads) -> list[object] | None:
        if self._steering_values is None:
            return None
        values = (
            threads.values.get(value) if isinstance(value, Var) else threads.registers.get(value)
            for value in self._steering_values
        )
        return [threads.active, *(x.tobytes() if isinstance(x, np.ndarray) else x for x in values)]

    def require(self, threads: Threads, number: int) -> None:
        """Call it when the active threads have passed the test of the round with this number."""
        if not is_while_loop(self._loop):
            return
        start = f"{self._loop.origin}: {threads.who()}"
        state = self._state(threads)
        if state is not None and state == self._last:
            raise DeadlockError(
                f"{start} never leaves this loop, since round {number - 1} changed nothing that its condition depends "
                "on. Update a tile with `+=` or `.assign(...)`, or a lang.IndexVariable with `.set(...)`."
            )
        self._last = state
        if number >= MOST_ROUNDS:
            raise DeadlockError(
                f"{start} is still in this loop after {MOST_ROUNDS} rounds, so the simulator takes it to be endless. "
                "Check its condition, and mind that no block or warp may wait for another: that one may not be running."
            )
