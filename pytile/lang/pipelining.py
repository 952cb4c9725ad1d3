"""`lang.pipelined`: a run-time loop whose windows are copied to LDS some steps before its body reads them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import overload

from pytile.core.checks import is_int
from pytile.core.errors import SpecError
from pytile.core.index import Index, Var, as_index, bounds
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import LdsBuffer, Register, Tensor
from pytile.ir.walk import mentioned, operands, stored_tensors, walk, written
from pytile.lang import control
from pytile.lang.holders import differs_between_threads
from pytile.lang.schedules import BarrierSchedule, BulkSchedule, Schedule, Sources, StaggeredSchedule
from pytile.lang.stages import Staging
from pytile.lang.trace import close_scope, kernel, open_scope
from pytile.lang.view import is_global, memory_of
from pytile.lang.window import TileWindow

Windows = TileWindow | Sequence[TileWindow]

_MAKERS = (ops.Let, ops.ReadIndex, ops.For, ops.Declare)

_KIB = 1024
_LDS_BESIDE_A_BLOCK = 2 * _KIB  # NVIDIA keeps 1 KiB for each block, and barriers and alignment take some more
_LDS_FOR_THE_BODY = 32 * _KIB
_ENOUGH_BYTES_IN_FLIGHT = 64 * _KIB  # of a block, to cover the latency of memory
_USUAL_STAGES, _MOST_STAGES = 4, 8
_STAGES_WORTH_TWO_BLOCKS = 3


def _default_stages(stage_bytes: int, most_steps: int) -> int:
    """AMD's windows wait in registers, so one stage is enough. Elsewhere, a second block on a compute unit hides the
    first one's start and end, which is worth more than a fourth stage.
    """
    trace = kernel()
    if trace.target.vendor == "amd":
        return 1

    def fitting(blocks: int, kept: int) -> int:
        return (trace.target.lds_bytes // blocks - _LDS_BESIDE_A_BLOCK - trace.lds_top - kept) // stage_bytes

    stages = fitting(max(2, trace.blocks_per_cu), 0)
    if stages < _STAGES_WORTH_TWO_BLOCKS:
        stages = max(fitting(trace.blocks_per_cu, _LDS_FOR_THE_BODY), min(2, fitting(trace.blocks_per_cu, 0)))
    useful = min(max(_ENOUGH_BYTES_IN_FLIGHT // stage_bytes, _USUAL_STAGES), _MOST_STAGES)
    return max(1, min(stages, useful, most_steps))


class _Windows:
    """The user's function. It is called for steps to come, so it may depend on nothing that the body changes."""

    def __init__(self, function: Callable[[Index], Windows], count: Index, stages: int | None) -> None:
        self._function = function
        self._used: set[Var | Register | Tensor | LdsBuffer] = set()
        scope = open_scope(ops.If, 1)  # which is dropped
        step = Var("step", 0, max(0, bounds(count)[1] - 1))
        sample = self._call(step)
        self.is_single = isinstance(sample, TileWindow)
        if differs_between_threads([count, *(at for window in self._listed(sample) for at in window.origin)]):
            refuse(
                "the count or a window of lang.pipelined depends on a thread's or a warp's number, but all the threads "
                "copy each window together. Return one window for them all, and let each take its part by `stage.at`."
            )
        self.stagings = [Staging(window, step, (stages or 1) > 1) for window in self._listed(sample)]
        kernel().never_taken.append(close_scope(scope))

    def _call(self, step: Index) -> Windows:
        body = kernel().scopes[-1].body
        first = len(body)
        result = self._function(step)
        for window in self._listed(result):
            _ = window.origin  # which reads the variables of a window that was made outside
        traced = list(walk(body[first:]))
        made = {value for op in traced if isinstance(op, _MAKERS) for value in written(op)}
        for op in traced:
            if written(op) - made or stored_tensors([op]):
                raise SpecError(
                    f"{op.origin}: the `windows` of lang.pipelined moves a window, updates a value or stores, and it "
                    "is called out of turn, for steps to come. Make the windows from `step` alone, as in "
                    "`window.at((0, step * 64))`."
                )
            self._used |= mentioned(op) | {value for value in operands(op) if isinstance(value, Tensor | LdsBuffer)}
        self._used -= {*made, *map(memory_of, kernel().scratch.values())}
        return result

    def _listed(self, result: object) -> list[TileWindow]:
        items = list(result) if isinstance(result, tuple | list) else [result]
        windows = [item for item in items if isinstance(item, TileWindow) and is_global(item.view)]
        if not windows or len(windows) < len(items):
            refuse(
                f"the `windows` of lang.pipelined returned {result!r}; return a window on an array, from "
                "lang.make_tile_window, or a tuple of them."
            )
        return windows

    def at(self, step: Index) -> Sources:
        windows = self._listed(self._call(step))
        kinds = [(window.lengths, memory_of(window.view)) for window in windows]
        if kinds != [(staging.lengths, staging.source) for staging in self.stagings]:
            refuse(
                f"the `windows` of lang.pipelined returned {windows} for one step, and others for another; every "
                "step needs the same arrays and lengths."
            )
        return dict(zip(self.stagings, windows))

    def window_at(self, step: Index, staging: Staging) -> TileWindow:
        return self.at(step)[staging]

    def require_unchanged_by(self, body: Sequence[ops.Op], stages: Sequence[LdsBuffer]) -> None:
        """A step's windows are placed and read before the bodies of the steps before it have run."""
        read = self._used | {staging.source for staging in self.stagings}
        for op in walk(body):
            if isinstance(op, ops.Exit):
                raise SpecError(
                    f"{op.origin}: lang.exit_if would leave lang.pipelined while its copies are under way. Lower the "
                    "loop's count, or skip the remaining steps with `with lang.when(condition):`."
                )
            if isinstance(op, ops.Block):
                continue
            changed: set[Var | Register | Tensor | LdsBuffer] = {*written(op), *stored_tensors([op])}
            if isinstance(op, ops.Store):
                changed.add(op.access.memory)
            if not changed.isdisjoint(stages):
                raise SpecError(
                    f"{op.origin}: this stores to a stage of lang.pipelined, which the loop refills by itself. Load "
                    "the stage into a tile and change that; the product of lang.make_gemm takes tiles too."
                )
            if clashing := sorted(value.name for value in changed & read):
                raise SpecError(
                    f"{op.origin}: this changes an array, a tile or an index ({clashing[0]}) that the `windows` of "
                    "lang.pipelined depend on, but those are read some steps ahead, and would miss the change. Make "
                    "them from `step` alone, and store to another array; or use lang.range and lang.load_tile."
                )


def _make_schedule(count: Index, windows: _Windows, stages: int | None) -> Schedule:
    stagings = windows.stagings
    stage_bytes = sum(staging.nbytes for staging in stagings)
    stages = stages or _default_stages(stage_bytes, bounds(count)[1])
    schedule: Schedule
    in_bulk = [staging for staging in stagings if staging.can_go_in_bulk]
    if in_bulk and not kernel().roles:  # whose teams would each need mbarriers of their own
        schedule = BulkSchedule(count, windows.at, stagings, in_bulk, stages)
    else:
        direct = [staging for staging in stagings if staging.can_go_directly]
        kind = StaggeredSchedule if kernel().target.vendor == "amd" else BarrierSchedule
        schedule = kind(count, windows.at, stagings, direct, stages)
    kernel().buffer_advice[schedule.buffers[0]] = (
        f"lang.pipelined has {stages} stages of {stage_bytes} bytes; use smaller windows"
        + (", or pass a lower `stages`." if stages > 1 else ".")
    )
    return schedule


def _trace_refill(schedule: Schedule, step: Index) -> list[ops.Op]:
    """Its ops are taken out of the round again, since their place depends on the body."""
    ops_of_round, trace_refill = kernel().scopes[-1].body, schedule.prepare_refill(step)
    first = len(ops_of_round)
    trace_refill()
    refill = ops_of_round[first:]
    del ops_of_round[first:]
    return refill


def _free_lds(top: int, before: list[LdsBuffer], own: list[LdsBuffer]) -> None:
    """Unless the body has allocated buffers of the user's, or another role may still be running."""
    trace = kernel()
    may_go = {*before, *own, *map(memory_of, trace.scratch.values())}
    if not trace.roles and may_go.issuperset(trace.lds_live):
        trace.lds_top, trace.lds_live = top, before


@overload
def pipelined(
    count: Index, windows: Callable[[Index], TileWindow], stages: int | None = ...
) -> Iterator[tuple[Index, TileWindow]]: ...


@overload
def pipelined(
    count: Index, windows: Callable[[Index], Sequence[TileWindow]], stages: int | None = ...
) -> Iterator[tuple[Index, tuple[TileWindow, ...]]]: ...


def pipelined(
    count: Index, windows: Callable[[Index], Windows], stages: int | None = None
) -> Iterator[tuple[Index, Windows]]:
    """A run-time loop of `count` steps, which yields `(step, copies)`: windows on LDS that hold `windows(step)`.

    `windows` returns one window on an array, or a tuple of them, from `step` alone. Later steps are copied while the
    body runs, into a ring of `stages` buffers. The copies are for reading, and last until the body ends. Outside its
    array a window reads as 0. The loop has barriers, so every thread must reach it, with the same `count`.
    """
    count = as_index(count, "the count of lang.pipelined")
    if not callable(windows):
        refuse(f"lang.pipelined has windows={windows!r}; pass a function that makes them, such as `lambda step: ...`.")
    if stages is not None and not (is_int(stages) and stages > 0):
        refuse(f"lang.pipelined has stages={stages!r}; give a positive constant, or leave it out.")
    trace = kernel()
    top, live_before = trace.lds_top, list(trace.lds_live)
    sources = _Windows(windows, count, stages)
    schedule = _make_schedule(count, sources, stages)
    own_lds = list(trace.lds_live)
    trace.stage_buffers.update(schedule.buffers)
    schedule.start()

    for step in control.range(count):
        ops_of_round = trace.scopes[-1].body
        refill = _trace_refill(schedule, step)
        stage = schedule.arrive(step)
        body_start = len(ops_of_round)
        copies = tuple(staging.window(stage) for staging in sources.stagings)
        for staging, copy in zip(sources.stagings, copies):
            trace.stage_sources[copy.view] = functools.partial(sources.window_at, step, staging)
        yield step, copies[0] if sources.is_single else copies

        sources.require_unchanged_by(ops_of_round[body_start:], schedule.buffers)
        at = schedule.refill_position(ops_of_round, body_start)
        ops_of_round[at:at] = [*schedule.before_refill(ops_of_round[body_start:at]), *refill]
        schedule.leave(step)

    schedule.finish()
    _free_lds(top, live_before, own_lds)
