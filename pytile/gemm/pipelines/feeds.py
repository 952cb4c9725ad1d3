"""Brings a work item's K tiles to LDS, for a loop that computes no masks and always has loads in flight."""

from collections.abc import Callable
from typing import Protocol

from pytile import lang
from pytile.gemm.pipelines.hints import keep_order_but_of_products
from pytile.gemm.pipelines.staging import Operand, Operands, Product, Scales
from pytile.gemm.work import GemmWork, WorkItem

_IS_MACHINERY = True


class TileOrder:
    """Only a K's last tile can be cut short, or in a group along K its first. That tile takes the first turn."""

    def __init__(self, work: GemmWork, item: WorkItem) -> None:
        ends_ragged = work.traits.pad_k and (work.problem.has_groups_of_rows or not work.problem.is_grouped)
        self._shift = 1 if ends_ragged else 0
        self._last = lang.maximum(item.steps - 1, 0)
        self._last_whole = lang.maximum(item.steps - 1 - self._shift, 0)

    def step_of(self, turn: int) -> lang.Index:
        """A turn past the last gets a tile that is never multiplied."""
        return self._last if turn < self._shift else lang.minimum(turn - self._shift, self._last)

    def whole_step_of(self, turn: lang.Index) -> lang.Index:
        """The same for any turn but the first, of an item that has two or more."""
        step: lang.Index = lang.let("prefetched", lang.minimum(turn - self._shift, self._last_whole))
        return step


def take_turns(item: WorkItem, places: int, take: Callable[[lang.Index, int], None]) -> lang.Index:
    """Calls `take(turn, turn % places)` for each turn but the last, whose place it returns.

    The loop is unrolled, so that each place, which numbers a buffer or a set of registers, is a constant.
    """
    last = lang.maximum(item.steps - 1, 0)
    hot = lang.let("hot_steps", last // places * places)
    for first in lang.range(0, hot, places):
        for place in range(places):
            take(first + place, place)
    for place in range(places - 1):
        with lang.when(hot + place < last):
            take(hot + place, place)
    return last % places


class Feed(Protocol):
    """Each `place` is that of `take_turns`."""

    operands: Operands

    def start(self) -> None:
        """After it and a barrier, turn 0 can be read."""

    def refill(self, turn: lang.Index, place: int) -> None:
        """Once every warp has read this turn. After it, `wait` and a barrier, the next can be read."""

    def wait(self) -> None: ...

    def read(self, gemm: Product, place: lang.Index, k: int) -> list[lang.Tile]: ...

    def finish(self) -> None:
        """Before LDS is used for anything else."""


class RegisterFeed:
    """Through `in_flight` sets of registers. With several `buffers` in LDS, a refill need not wait for the reads."""

    def __init__(self, work: GemmWork, item: WorkItem, in_flight: int, buffers: int = 1) -> None:
        self.operands = Operands(work, item, buffers)
        self._buffers = buffers
        self._order = TileOrder(work, item)
        self._in_flight = in_flight
        self._loads_in_flight = in_flight * sum(part.count_loads() for part in self.operands.parts)
        self._fetched: list[list[lang.FetchedTile]] = []

    def start(self) -> None:
        parts = self.operands.parts
        self.operands.write([part.load(self._order.step_of(0)) for part in parts])
        for turn in range(1, self._in_flight + 1):
            self._fetched.append([self._load_in_order(part, self._order.step_of(turn)) for part in parts])

    def _load_in_order(self, part: Operand | Scales, step: lang.Index) -> lang.FetchedTile:
        """The loop's waits have to suit its first round too, so these loads keep the order that they have there."""
        lang.schedule_hint("sched_barrier", [0])
        return part.load(step)

    def refill(self, turn: lang.Index, place: int) -> None:
        """A's loads start again before B's are waited for."""
        step = self._order.whole_step_of(turn + 1 + self._in_flight)
        for part, tile in zip(self.operands.parts, self._fetched[place]):
            loads = part.count_loads()
            lang.schedule_hint("wait_for_loads", [self._loads_in_flight - loads])
            part.write(tile.finish(), (turn + 1) % self._buffers)
            tile.assign(part.load(step, is_whole=True))
            keep_order_but_of_products()

    def wait(self) -> None:
        pass

    def read(self, gemm: Product, place: lang.Index, k: int) -> list[lang.Tile]:
        return self.operands.read(gemm, place % self._buffers, k)

    def finish(self) -> None:
        pass


class DirectFeed:
    """Copies straight to `in_flight` buffers in LDS."""

    def __init__(self, work: GemmWork, item: WorkItem, in_flight: int) -> None:
        self.operands = Operands(work, item, in_flight, is_direct=True)
        self._order = TileOrder(work, item)
        self._in_flight = in_flight

    def start(self) -> None:
        for turn in range(self._in_flight):
            self._copy(self._order.step_of(turn), turn, is_whole=False)
        self.wait()

    def _copy(self, step: lang.Index, stage: int, is_whole: bool) -> None:
        for matrix in self.operands.matrices:
            matrix.copy(step, stage, is_whole)
        lang.commit_group("copy")

    def refill(self, turn: lang.Index, place: int) -> None:
        self._copy(self._order.whole_step_of(turn + self._in_flight), place, is_whole=True)

    def wait(self) -> None:
        lang.wait_group("copy", self._in_flight - 1)

    def read(self, gemm: Product, place: lang.Index, k: int) -> list[lang.Tile]:
        return self.operands.read(gemm, place, k)

    def finish(self) -> None:
        lang.wait_group("copy")
