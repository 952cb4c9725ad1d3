"""The orders in which a pipelined loop copies and waits. With S stages, step i lies in stage `i % S`.

A round of the loop has three parts beside the user's body: `arrive` before it, `leave` after it, and `refill`, which
starts the copies of a later step at the place in the body that `refill_position` finds.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytile.core.dtypes import F32
from pytile.core.index import Index, as_index
from pytile.ir import ops
from pytile.ir.passes.moved_loads import passed_on
from pytile.ir.values import LdsBuffer, Mbarrier
from pytile.ir.walk import operands, walk
from pytile.lang import control
from pytile.lang.bulk import bulk_load
from pytile.lang.control import lane_id, let, warp_id, when
from pytile.lang.math import maximum, minimum
from pytile.lang.pairing import Pair, can_pair
from pytile.lang.stages import Staging
from pytile.lang.sync import (
    Ring,
    block_sync_lds,
    commit_group,
    fence_async_proxy,
    release_to,
    retire,
    schedule_hint,
    wait_group,
    warp_sync,
)
from pytile.lang.trace import close_scope, kernel, open_scope
from pytile.lang.window import TileWindow

Sources = dict[Staging, TileWindow]

_LEAST_SHARED_BYTES = 8192  # of a step, for which a block waits for its neighbour


def _is_wgmma_wait(op: ops.Op) -> bool:
    return isinstance(op, ops.WaitGroups) and op.queue == "wgmma"


def _fence_async_proxy() -> None:
    """Where there is one: the next barrier then orders the threads' accesses before those of TMA and wgmma."""
    if kernel().target.has("tma"):
        fence_async_proxy()


class Schedule(abc.ABC):
    """`direct` are the windows that take no registers. Each of the others waits in registers for a step."""

    def __init__(
        self,
        count: Index,
        sources_of: Callable[[Index], Sources],
        stagings: Sequence[Staging],
        direct: Sequence[Staging],
        stages: int,
    ) -> None:
        self._count, self._sources_of, self._direct, self._stages = count, sources_of, direct, stages
        self.buffers: list[LdsBuffer] = [staging.allocate(stages) for staging in stagings]
        self._fetched = {staging: staging.make_registers() for staging in stagings if staging not in direct}

    def start(self) -> None:
        _fence_async_proxy()  # the stages' bytes may have served something else
        self._sync_readers()
        if self._fetched:
            with when(self._count > 0):
                self._fetch(0)
        self._fill_first_stages()

    def _sync_readers(self) -> None:
        """A barrier for all that read a stage."""
        block_sync_lds()

    def _sources_to_fetch(self, step: Index) -> Sources:
        """Past the end it fetches the last step again, so that the loads stand in no branch."""
        return self._sources_of(let("fetched_step", minimum(step, maximum(self._count - 1, 0))))

    def _fetch(self, step: Index) -> None:
        sources = self._sources_to_fetch(step)
        for staging, registers in self._fetched.items():
            staging.load(registers, sources[staging])

    def _write_fetched(self, step: Index) -> None:
        for staging, registers in self._fetched.items():
            staging.write(step % self._stages, registers)

    @abc.abstractmethod
    def _fill_first_stages(self) -> None: ...

    @abc.abstractmethod
    def arrive(self, step: Index) -> Index:
        """Waits until the step's stage is full, and returns its number."""

    def prepare_refill(self, step: Index) -> Callable[[], None]:
        """Starts the round. It returns what traces the refill."""
        return functools.partial(self.refill, step)

    @abc.abstractmethod
    def refill(self, step: Index) -> None: ...

    @abc.abstractmethod
    def refill_position(self, ops_of_round: Sequence[ops.Op], body_start: int) -> int: ...

    def before_refill(self, body_so_far: Sequence[ops.Op]) -> list[ops.Op]:
        """What has to stand between that part of the body and the refill."""
        return []

    @abc.abstractmethod
    def leave(self, step: Index) -> None: ...

    def finish(self) -> None:
        """After it the stages' bytes are free for any use."""
        block_sync_lds()


class BarrierSchedule(Schedule):
    """All the threads copy, and meet at barriers (|).

    With several stages, a round is: wait for step i | fill step i + S - 1, body. With one it is: wait for step i |
    the body's reads | fill step i + 1, the rest of the body.
    """

    @property
    def _ahead(self) -> int:
        return max(1, self._stages - 1)

    def _fill(self, step: Index) -> None:
        if self._fetched:
            self._write_fetched(step)
            self._fetch(step + 1)

    def _copy(self, step: Index) -> None:
        """Every step commits a group, even an empty one, so that the waits can count them."""
        if not self._direct:
            return
        with when(step < self._count):
            sources = self._sources_of(step)
            for staging in self._direct:
                staging.copy_directly(step % self._stages, sources[staging])
        commit_group("copy")

    def _fill_first_stages(self) -> None:
        for step in range(self._ahead):
            self._copy(step)
            with when(step < self._count):
                self._fill(step)

    def arrive(self, step: Index) -> Index:
        if self._direct:
            wait_group("copy", self._ahead - 1)
        _fence_async_proxy()
        block_sync_lds()
        return let("stage", step % self._stages)

    def _free_lone_stage(self) -> None:
        if self._stages == 1:
            block_sync_lds()
            schedule_hint("sched_barrier", [0])  # or AMD's compiler moves the rest of the body before the barrier

    def refill(self, step: Index) -> None:
        self._free_lone_stage()
        self._copy(step + self._ahead)
        self._fill(step + self._ahead)

    def refill_position(self, ops_of_round: Sequence[ops.Op], body_start: int) -> int:
        if self._stages > 1:
            return body_start
        for at in reversed(range(body_start, len(ops_of_round))):
            for op in walk([ops_of_round[at]]):
                if _is_wgmma_wait(op) or any(value is buffer for value in operands(op) for buffer in self.buffers):
                    return at + 1
        return body_start

    def leave(self, step: Index) -> None:
        """The next round's barrier gives the stage up."""


class _LookedUp(NamedTuple):
    window: TileWindow
    held_back: list[ops.Op]


class StaggeredSchedule(BarrierSchedule):
    """For AMD, whose loads finish in order. Each window is loaded again as soon as it is written, so the wait for the
    next window leaves those loads in flight. The numbers of gathered rows are loaded as the round starts.
    """

    def start(self) -> None:
        """The loop stands in the branch that loads for it, or the compiler would take all earlier loads, such as of
        an operand that the body keeps, for the newest. It would then wait for all loads in each round.
        """
        self._sync_readers()
        self._branch = open_scope(ops.If, as_index(self._count > 0, "a condition"))
        self._fetch(0)
        for step in range(self._ahead):
            self._fill_from(step, self._look_up(step + 1))

    def _copy(self, step: Index) -> None:
        """A wait counts only the copies that stand in no branch, so past the end it copies the last step again."""
        if not self._direct:
            return
        sources = self._sources_to_fetch(step)
        for staging in self._direct:
            staging.copy_directly(step % self._stages, sources[staging])
        commit_group("copy")

    def finish(self) -> None:
        if self._direct:
            wait_group("copy")
        branch = close_scope(self._branch)
        kernel().scopes[-1].body.append(branch)
        super().finish()

    def _look_up(self, step: Index) -> dict[Staging, _LookedUp]:
        """Only the loads stay here. What uses them would wait, so it is held back until the window is loaded."""
        found, sources, body = {}, self._sources_to_fetch(step), kernel().scopes[-1].body
        for staging in self._fetched:
            first = len(body)
            window = staging.with_rows_looked_up(sources[staging])
            end = max((at + 1 for at in range(first, len(body)) if isinstance(body[at], ops.Load)), default=len(body))
            # Of a number that all lanes share, the compiler would make a scalar at once, unless it is settled first.
            loads = [op for op in body[first:end] if isinstance(op, ops.Load)]
            settled = [passed_on("settle", load.register, load.register, load) for load in loads]
            found[staging] = _LookedUp(window, [*settled, *body[end:]])
            del body[end:]
            if loads and kernel().target.warp_size == 32:  # or the wait for these may be for the next window's too
                schedule_hint("sched_barrier", [0])
        return found

    def _fill_from(self, step: Index, following: dict[Staging, _LookedUp]) -> None:
        self._copy(step)
        for number, (staging, registers) in enumerate(self._fetched.items()):
            if number:
                schedule_hint("sched_barrier", [0])
            staging.write(step % self._stages, registers)
            kernel().scopes[-1].body.extend(following[staging].held_back)
            staging.load(registers, following[staging].window)

    def refill_position(self, ops_of_round: Sequence[ops.Op], body_start: int) -> int:
        """RDNA has too few registers for a product's operands to wait behind the barrier."""
        at = super().refill_position(ops_of_round, body_start)
        if self._stages == 1 and kernel().target.warp_size == 32:
            while at < len(ops_of_round) and isinstance(ops_of_round[at], ops.Mma):
                at += 1
        return at

    def before_refill(self, body_so_far: Sequence[ops.Op]) -> list[ops.Op]:
        """If the refill has a branch, the compiler would put the products off until after it, operands and all."""
        if kernel().target.warp_size != 32:
            return []
        own = {op.register for op in body_so_far if isinstance(op, ops.Declare)}
        sums = {op.accumulator: op.origin for op in body_so_far if isinstance(op, ops.Mma)}
        return [
            ops.ComputeNow(register, origin=origin)
            for register, origin in sums.items()
            if register not in own and register.dtype == F32
        ]

    def _refill_from(self, step: Index, following: dict[Staging, _LookedUp]) -> None:
        if kernel().target.warp_size == 32:
            schedule_hint("sched_barrier", [0])
        self._free_lone_stage()
        self._fill_from(step, following)

    def prepare_refill(self, step: Index) -> Callable[[], None]:
        filled = step + self._ahead
        return functools.partial(self._refill_from, filled, self._look_up(filled + 1))


class BulkSchedule(Schedule):
    """One thread issues TMA copies, and mbarriers hand the stages over, so no warp waits for the slowest in each step.

    A round is: wait until step i is full, body, mark its stage empty. Step i + S - 1 takes the stage of step i - 1.
    Waiting for that to empty, and the copies, go where the body waits for the matrix units anyway.
    """

    def __init__(
        self,
        count: Index,
        sources_of: Callable[[Index], Sources],
        stagings: Sequence[Staging],
        direct: Sequence[Staging],
        stages: int,
    ) -> None:
        super().__init__(count, sources_of, stagings, direct, stages)
        warps = kernel().warps
        shared_bytes = sum(staging.nbytes for staging in direct if staging.can_be_shared)
        # Waiting for a partner costs a block that has its compute unit to itself more than it saves.
        leaves_room = kernel().lds_top <= kernel().target.lds_bytes // 2
        is_worth_pairing = leaves_room and shared_bytes >= _LEAST_SHARED_BYTES
        self._pair = Pair() if is_worth_pairing and can_pair(count) else None
        block_sync_lds()  # the barriers' bytes may have served something else
        writers = 1 + warps if self._fetched else 1
        self._ring = Ring("stages", stages, writers, readers=warps, blocks=2 if self._pair else 1)

    def _sync_readers(self) -> None:
        if self._pair:
            self._pair.sync()
        else:
            block_sync_lds()

    def _copy(self, staging: Staging, stage: Index, source: TileWindow, full: Mbarrier) -> None:
        pair, destination = self._pair, staging.window(stage)
        if not (pair and staging.can_be_shared):
            bulk_load(destination, source, full)
            return
        with when(pair.has_partner), pair.as_cluster():
            bulk_load(staging.half(destination, pair.rank), staging.half(source, pair.rank), full, multicast=True)
        with when(pair.has_partner == 0):
            for half in (0, 1):
                bulk_load(staging.half(destination, half), staging.half(source, half), full)

    def _fill(self, step: Index) -> None:
        sources = self._sources_of(step)
        with when(warp_id() == 0):
            stage = self._ring.acquire(step)
            with when(lane_id() == 0):
                full = self._ring.commit(step, sum(staging.nbytes for staging in self._direct))
                for staging in self._direct:
                    self._copy(staging, stage, sources[staging], full)
            warp_sync()
        if self._fetched:
            self._ring.acquire(step)
            self._write_fetched(step)
            fence_async_proxy()
            warp_sync()
            with when(lane_id() == 0):
                self._ring.commit(step)
            self._fetch(step + 1)

    def _fill_first_stages(self) -> None:
        for step in control.range(minimum(self._count, self._stages - 1), name="early_step"):
            self._fill(step)

    def arrive(self, step: Index) -> Index:
        return let("stage", self._ring.wait(step))

    def refill(self, step: Index) -> None:
        later = step + self._stages - 1
        with when(later < self._count):
            self._fill(later)

    def refill_position(self, ops_of_round: Sequence[ops.Op], body_start: int) -> int:
        if self._stages == 1:  # the copies are this step's own
            return 0
        return next((at for at, op in enumerate(ops_of_round) if _is_wgmma_wait(op)), body_start)

    def leave(self, step: Index) -> None:
        warp_sync()
        if self._pair:  # a block that is alone makes its partner's arrivals too
            release_to(self._ring, step, lane_id() * self._pair.has_partner)
        else:
            self._ring.release(step)

    def finish(self) -> None:
        self._sync_readers()
        retire(self._ring)
        block_sync_lds()
