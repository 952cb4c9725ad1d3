"""Notices a `lang.while_loop` that never ends."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytile.core.errors import DeadlockError
from pytile.core.index import Var
from pytile.ir import ops
from pytile.ir.loops import is_while_loop
from pytile.ir.values import Register, Tensor
from pytile.ir.walk import mentioned, steering, written
from pytile.sim.threads import Threads

MOST_ROUNDS = 100_000
_MOST_POLLS = 500  # rounds in which a loop finds memory as it was, while another role may yet change it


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


class Steering(NamedTuple):
    """All that a loop's condition depends on."""

    values: Sequence[Var | Register]
    reads_memory: bool  # which the kernel can change


def steering_of(loop: ops.While) -> Steering:
    found = mentioned(loop.branch)
    inner = list(_with_guards(loop.body, set()))
    while True:
        reads_memory = any(_reads_what_may_change(op) for op, _ in inner if written(op) & found)
        causes = [used for op, used in inner if written(op) & found or (reads_memory and isinstance(op, ops.Store))]
        if found.issuperset(set().union(*causes)):
            return Steering(list(found), reads_memory)
        found = found.union(*causes)


class LoopProgress:
    """Of one run of a loop. It is endless if its rounds start alike, and is taken to be if it has very many."""

    def __init__(self, loop: ops.While, steered_by: Steering) -> None:
        self._loop = loop
        self._steering = steered_by
        self._last_state: list[object] = []
        self._idle_rounds = 0

    def _state(self, threads: Threads) -> list[object]:
        values = (
            threads.values.get(value) if isinstance(value, Var) else threads.registers.get(value)
            for value in self._steering.values
        )
        return [threads.active, *(x.tobytes() if isinstance(x, np.ndarray) else x for x in values)]

    def require(self, threads: Threads, number: int) -> None:
        """Call it when the active threads have passed the test of the round with this number."""
        if not is_while_loop(self._loop):
            return
        state = self._state(threads)
        self._idle_rounds = self._idle_rounds + 1 if state == self._last_state else 0
        self._last_state = state
        if self._idle_rounds and not self._steering.reads_memory:
            fault = (
                f"never leaves this loop, since round {number - 1} changed nothing that its condition depends on. "
                "Update a tile with `+=` or `.assign(...)`, or a lang.IndexVariable with `.set(...)`."
            )
        elif self._idle_rounds >= _MOST_POLLS:
            fault = (
                f"never leaves this loop, since {_MOST_POLLS} rounds changed nothing that its condition depends on. "
                "If it waits for another block or warp, that one may not be running: use a barrier, or two kernels."
            )
        elif number >= MOST_ROUNDS:
            fault = (
                f"is still in this loop after {MOST_ROUNDS} rounds, so it is taken to be endless; check its condition."
            )
        else:
            return
        raise DeadlockError(f"{self._loop.origin}: {threads.who()} {fault}")
