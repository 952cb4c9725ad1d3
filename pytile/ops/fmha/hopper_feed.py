"""What Hopper's kernels share: blocks that stay, and one thread in each that takes items and brings their tiles by TMA.

The producer leaves the consumers a *note* of a few integers with each item and each step, so that only it divides,
searches and reads the mask's lists.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.sequences import MOST_POSITIONS, Span, read_index
from pytile.ops.fmha.tiling import Item, Tiling

PRODUCER_WARPS = 4
BARRIER_BYTES = 1024  # with the notes
_ITEM_NOTE = 5
_NO_ITEM = -1
_STRIP = 16  # rows that are cleared at a time


def share_registers(consumer_warps: int) -> tuple[int | None, int | None]:
    """A producer's and a consumer's. One warpgroup of consumers has all that it can address anyway."""
    return {4: (None, None), 8: (24, 240), 12: (32, 160)}[consumer_warps]


class Box(NamedTuple):
    """Where a tile lies in a [batch, head, position, size] array."""

    batch: lang.Index
    head: lang.Index
    position: lang.Index

    @staticmethod
    def of(span: Span, head: lang.Index, first: lang.Index) -> "Box":
        return Box(span.batch, head, span.start + first)


class Stages:
    """LDS for tiles of one array."""

    def __init__(self, name: str, view: lang.TensorView, lengths: tuple[int, int], count: int) -> None:
        self._view, self._lengths = view, lengths
        layout = lang.make_panel_lds_descriptor(lengths, view.dtype.itemsize)
        self._lds = lang.allocate_lds(layout, view.dtype, name, count)
        self.nbytes = lengths[0] * lengths[1] * view.dtype.itemsize

    def window(self, stage: lang.Index) -> lang.TileWindow:
        return lang.make_tile_window(self._lds.stage(stage), self._lengths)

    def transposed(self, stage: lang.Index) -> lang.TileWindow:
        lengths = self._lengths[::-1]
        layout = lang.make_panel_lds_descriptor(lengths, self._view.dtype.itemsize, contiguous=0)
        return lang.make_tile_window(self._lds.stage(stage).with_descriptor(layout), lengths)

    def source(self, box: Box) -> lang.TileWindow:
        return lang.make_tile_window(self._view, self._lengths, (*box, 0))

    def clear(self, stage: lang.Index) -> None:
        for top in lang.range(0, self._lengths[0], _STRIP, name="strip"):
            lang.store_tile(self.window(stage).at((top, 0), (_STRIP, self._lengths[1])), 0)

    def clear_from(self, stage: lang.Index, row: lang.Index) -> None:
        """Sets that row and all later ones to 0."""
        height, width = self._lengths
        for top in lang.range(lang.maximum(row, 0) // _STRIP * _STRIP, height, _STRIP, name="strip"):
            strip = self.window(stage).at((top, 0), (_STRIP, width))
            tile = lang.load_tile(strip)
            lang.store_tile(strip, lang.where(lang.tile_coordinates(tile)[0] + top < row, tile, 0))


def fill(ring: lang.Ring, use: lang.Index, copies: Sequence[tuple[Stages, Box]]) -> None:
    """Commits the ring's stage, which must have been acquired."""
    full = ring.commit(use, sum(stages.nbytes for stages, _ in copies))
    for stages, box in copies:
        lang.bulk_load(stages.window(use % ring.stages), stages.source(box), full)


def clear_beyond(arrays: Sequence[Stages], stage: lang.Index, rows: lang.Index, height: int) -> None:
    """For a team: TMA stops only at an array's end, and a NaN that follows a sequence would survive a weight of 0."""
    with lang.when(rows < height):
        for stages in arrays:
            stages.clear_from(stage, rows)
        lang.fence_async_proxy()
        lang.block_sync_lds()


class Notes:
    """Integers that are not negative, for each stage of a ring. Its barriers order them too."""

    def __init__(self, name: str, stages: int, count: int) -> None:
        self._lds = lang.allocate_lds((stages, count), "int32", name)
        self._count = count

    def write(self, stage: lang.Index, values: Sequence[lang.Index]) -> None:
        for at, value in enumerate(values):
            lang.scatter(self._lds, lang.make_tile((), "int32", value), stage, at)

    def read(self, stage: lang.Index, at: int, typical: lang.Index = 0) -> lang.Index:
        return read_index(self._lds, stage, at, typical=typical)

    def read_all(self, stage: lang.Index) -> list[lang.Index]:
        return [counted(self.read(stage, at)) for at in range(self._count)]


def counted(index: lang.Index) -> lang.Index:
    """What is known not to be negative divides in fewer instructions."""
    return lang.bounded(index, 0, 2 * MOST_POSITIONS, "count")


@attrs.frozen(eq=False)
class Schedule:
    """Each block starts with the item of its own number. If items differ in length, it then draws from a counter."""

    tiling: Tiling
    count: lang.Index
    counter: lang.TensorView | None

    @staticmethod
    def plan(program: pt.ProgramTrace, tiling: Tiling) -> "Schedule":
        count = tiling.count_items(program)
        if tiling.has_even_items:
            return Schedule(tiling, count, None)
        counter = program.workspace("items taken", "int32", [1])
        grid = [lang.where(count > tiling.problem.symbols.compute_units, 1, 0)]
        with program.launch("fmha_start_count", grid, warps=1, auxiliary=True):
            lang.scatter(counter, 0, 0)
        return Schedule(tiling, count, counter)

    @property
    def grid(self) -> list[lang.Index]:
        return [lang.minimum(self.count, self.tiling.problem.symbols.compute_units)]

    def each_item(self) -> Iterator[Item]:
        number = lang.IndexVariable(lang.block_id(), "number")
        for _ in lang.while_loop(lambda: number.get() < self.count):
            item = self.tiling.item(counted(number.get()))
            with lang.when(self.tiling.holds_tile(item.sequence, item.tile)):
                yield item
            number.set(number.get() + lang.grid_size())
            if self.counter:
                with lang.when(self.count > lang.grid_size()):
                    taken = lang.fetch_update(self.counter, 1, 0)
                    number.set(lang.grid_size() + lang.to_index(taken, typical=number.get() - lang.grid_size()))


class Handed(NamedTuple):
    """An item, as the consumers get it."""

    round: lang.Index
    stage: lang.Index
    steps: lang.Index
    note: list[lang.Index]


class ItemRing:
    """Hands over each item's note, with the tiles that stay in LDS for all its steps."""

    def __init__(self, schedule: Schedule, stages: int, consumer_warps: int) -> None:
        self._tiling, self._count = schedule.tiling, schedule.count
        self.ring = lang.Ring("items", stages, writers=1, readers=consumer_warps)
        self._notes = Notes("item_notes", stages, _ITEM_NOTE)

    def announce(self, round: lang.Index, item: Item, steps: lang.Index) -> None:
        """The caller then commits the stage, with its tiles."""
        self._notes.write(self.ring.acquire(round), [steps, item.sequence.number, item.head, item.tile, item.split])

    def close(self, round: lang.Index) -> None:
        self._notes.write(self.ring.acquire(round), [_NO_ITEM])
        self.ring.commit(round)

    def _read_steps(self, round: lang.Index) -> lang.Index:
        tiling = self._tiling
        steps = lang.ceil_div(tiling.typical_tiles, tiling.splits) * (tiling.item_heads if tiling.owns_keys else 1)
        rounds = lang.ceil_div(self._count - lang.block_id(), lang.maximum(lang.grid_size(), 1))
        typical = lang.where(round < rounds, steps, _NO_ITEM)
        return self._notes.read(round % self.ring.stages, 0, typical)

    def each_item(self) -> Iterator[Handed]:
        """The caller releases each one."""
        rounds = lang.IndexVariable(0, "rounds")

        def is_item() -> lang.Index:
            self.ring.wait(counted(rounds.get()))
            return self._read_steps(counted(rounds.get())) != _NO_ITEM

        for _ in lang.while_loop(is_item):
            round = counted(rounds.get())
            stage = round % self.ring.stages
            yield Handed(round, stage, counted(self._read_steps(round)), self._notes.read_all(stage)[1:])
            rounds.set(round + 1)

    def item_of(self, note: Sequence[lang.Index]) -> Item:
        sequence, head, tile, split = note
        return Item(self._tiling.problem.sequence(sequence), head, tile, split)


@contextlib.contextmanager
def as_producer(consumer_warps: int) -> Iterator[None]:
    """Follows the making of all barriers."""
    lang.fence_async_proxy()
    lang.cluster_sync()
    registers, _ = share_registers(consumer_warps)
    with (
        lang.role("producer", PRODUCER_WARPS, registers=registers),
        lang.role("copier", 1),
        lang.when(lang.lane_id() == 0),
    ):
        yield
