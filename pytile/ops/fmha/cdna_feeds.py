"""The two ways in which CDNA's attention brings each step's tiles to LDS, and the loops over the steps.

Either way, a wait for one tile leaves the loads of another in flight.
"""

import abc
from collections.abc import Callable, Sequence

from pytile import lang
from pytile.ops.fmha import cdna_layouts as layouts
from pytile.ops.fmha.cdna_products import instruction_size_for, keep_order
from pytile.ops.fmha.cdna_streams import MatrixStream, Round, StatisticsStream, Stream
from pytile.ops.fmha.steps import FullFirst


class Feed(abc.ABC):
    """The body of a step calls `begin` before each half, and reads that half's tiles by `rows` and `turned`."""

    ahead: int  # the most steps by which a load precedes its use

    @abc.abstractmethod
    def _start(self, tile_at: Callable[[lang.Index], lang.Index]) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None:
        """After it the LDS is free for any use."""

    @abc.abstractmethod
    def begin(self, now: Round, half: int) -> None: ...

    @abc.abstractmethod
    def rows(self, stream: Stream) -> lang.TensorView:
        """[column, size]"""

    @abc.abstractmethod
    def turned(self, stream: Stream) -> lang.TensorView:
        """[size, column], with the columns in the order of the lanes."""

    def run(self, steps: FullFirst, body: Callable[[Round, lang.Index, lang.Index], None]) -> None:
        """Traces `body(round, tile, is_edge)` in two loops. The first masks neither its scores nor its loads."""
        self._start(steps.tile_or_none)
        unmasked = lang.maximum(steps.full - self.ahead, 0)
        if steps.may_have_full:
            for step in lang.range(unmasked, name="full_step"):
                body(Round(step, steps.full_tile, True), steps.full_tile(step), 0)
        for step in lang.range(unmasked, steps.length):
            body(Round(step, steps.tile_or_none, False), *steps.at(step))
        self._finish()


class _Fetched:
    """A stream's tile in registers, on its way to LDS."""

    def __init__(self, stream: Stream, instruction_size: int) -> None:
        self.stream = stream
        if stream.reads.turned is None:
            self.writer = layouts.make_row_writer(stream.lengths, lang.num_warps())
        else:
            self.writer = layouts.make_turning_writer(stream.lengths, lang.num_warps(), instruction_size)
        self._registers = lang.make_tile(self.writer.distribution, stream.dtype, name=f"{stream.name}_fetched")

    def load(self, now: Round, step: lang.Index) -> None:
        self._registers.assign(self.stream.load(now, step, self.writer.distribution))

    def write(self, view: lang.TensorView, contiguous: int) -> None:
        lang.store_tile_along(lang.make_tile_window(view, self.stream.lengths), self._registers, contiguous)


class RegisterFeed(Feed):
    """Tiles pass through registers, where they can be turned. While one half is read, the other's copies are written.

    So one stage is enough, with a barrier (|) before each half. For the forward pass:

        | write v(i), load v(i + 1), scores from k(i) | write k(i + 1), load k(i + 2), values from v(i)
    """

    def __init__(self, streams: Sequence[Stream], instruction_size: int) -> None:
        self._instruction_size, self.ahead = instruction_size, 2 + max(stream.lead for stream in streams)
        self._fetched = [_Fetched(stream, instruction_size) for stream in streams]
        self._rows: dict[Stream, lang.TensorView] = {}
        self._turned: dict[Stream, lang.TensorView] = {}
        for stream, fetched in zip(streams, self._fetched):
            if isinstance(stream, StatisticsStream):
                self._rows[stream] = lang.allocate_lds(stream.lengths, stream.dtype, stream.name)
            elif stream.reads.rows is not None:
                layout = layouts.make_row_layout(instruction_size, fetched.writer, lang.target())
                self._rows[stream] = lang.allocate_lds(layout, stream.dtype, f"{stream.name}_rows")
            if stream.reads.turned is not None:
                layout = layouts.make_turned_layout(instruction_size, fetched.writer, lang.target())
                self._turned[stream] = lang.allocate_lds(layout, stream.dtype, f"{stream.name}_turned")

    def _start(self, tile_at: Callable[[lang.Index], lang.Index]) -> None:
        before = Round(-1, tile_at, False)
        for fetched in self._fetched:
            fetched.stream.start(before, fetched.writer.distribution)
        for fetched in self._fetched:
            fetched.load(before, 0)
        self.begin(before, 1)

    def _finish(self) -> None:
        lang.block_sync_lds()

    def _write(self, fetched: _Fetched, half: int) -> None:
        """The copies that this half reads."""
        stream = fetched.stream
        if stream.reads.rows == half:
            fetched.write(self._rows[stream], contiguous=1)
        if stream.reads.turned == half:
            fetched.write(layouts.as_in_memory(self._turned[stream], self._instruction_size), contiguous=0)

    def begin(self, now: Round, half: int) -> None:
        lang.block_sync_lds()
        other, step = 1 - half, now.step + half  # the second half prepares the next step
        # Registers that have no further copy to fill go first, so that their next loads are in flight for the others.
        done = [fetched for fetched in self._fetched if max(fetched.stream.reads.halves) == other]
        for fetched in done:
            self._write(fetched, other)
            fetched.load(now, step + 1)
            keep_order()
        for fetched in self._fetched:
            if fetched not in done:
                self._write(fetched, other)

    def rows(self, stream: Stream) -> lang.TensorView:
        return self._rows[stream]

    def turned(self, stream: Stream) -> lang.TensorView:
        return self._turned[stream]


class DirectFeed(Feed):
    """Tiles are copied straight into a ring of stages, and the reads turn them.

    The tiles that a half is the first to read are one group of copies. For the forward pass, with two stages:

        wait for k(i) | copy k(i + 1), scores from k(i), wait for v(i) | copy v(i + 1), values from v(i)
    """

    def __init__(self, streams: Sequence[Stream], instruction_size: int, stages: int) -> None:
        self._instruction_size, self._stages, self.ahead = instruction_size, stages, stages - 1
        self._groups: dict[int, list[MatrixStream]] = {}  # by half
        self._fetched: list[_Fetched] = []  # the statistics, a step ahead
        self._rings: dict[Stream, lang.TensorView] = {}
        for stream in streams:
            if isinstance(stream, MatrixStream):
                self._groups.setdefault(min(stream.reads.halves), []).append(stream)
                by_rows, turned = (half is not None for half in stream.reads)
                layout = layouts.make_copied_layout(stream.lengths, instruction_size, by_rows, turned, lang.target())
            else:
                self._fetched.append(_Fetched(stream, instruction_size))
                layout = lang.make_naive_tensor_descriptor_packed(stream.lengths)
            self._rings[stream] = lang.allocate_lds(layout, stream.dtype, stream.name, stages)
        # Of a remainder of the step, the compiler would make a variable for each address that has it.
        self._stage, self._free_stage = lang.IndexVariable(stages - 1, "stage"), lang.IndexVariable(0, "free_stage")

    def _value_of(self, stage: lang.IndexVariable) -> lang.Index:
        return lang.bounded(stage.get(), 0, self._stages - 1, "stage")

    def _refill(self, now: Round, half: int, stage: lang.Index) -> None:
        for stream in self._groups[half]:
            destination = lang.make_tile_window(self._rings[stream].stage(stage), stream.lengths)
            lang.async_load_tile(destination, stream.window(now, now.step + self.ahead))
        lang.commit_group("copy")

    def _start(self, tile_at: Callable[[lang.Index], lang.Index]) -> None:
        for fetched in self._fetched:
            fetched.load(Round(-1, tile_at, False), 0)
        for stage in range(self.ahead):
            for half in sorted(self._groups):
                self._refill(Round(stage - self.ahead, tile_at, False), half, stage)
        # This waits for no copy, but for the loads before them. The compiler would wait for all, before each loop.
        lang.wait_group("copy", self.ahead * len(self._groups))

    def _finish(self) -> None:
        lang.wait_group("copy")
        lang.block_sync_lds()

    def _turn_the_ring(self) -> None:
        last = self._value_of(self._stage)
        self._free_stage.set(last)
        self._stage.set(1 - last if self._stages == 2 else lang.where(last == self._stages - 1, 0, last + 1))

    def begin(self, now: Round, half: int) -> None:
        if half not in self._groups:
            return
        fetched = self._fetched if half == 0 else []
        if half == 0:
            self._turn_the_ring()
        for each in fetched:
            each.write(self.rows(each.stream), contiguous=1)
        lang.wait_group("copy", self.ahead * len(self._groups) - 1)
        lang.block_sync_lds()
        for each in fetched:
            each.load(now, now.step + 1)
            keep_order()  # so that the wait for it leaves the copies in flight
        self._refill(now, half, self._value_of(self._free_stage))

    def rows(self, stream: Stream) -> lang.TensorView:
        return self._rings[stream].stage(self._value_of(self._stage))

    def turned(self, stream: Stream) -> lang.TensorView:
        return layouts.as_turned(self.rows(stream), self._instruction_size)


def make_feed(streams: Sequence[Stream], rows: int, stages: int) -> Feed:
    """For a block that owns so many `rows`."""
    size = instruction_size_for(rows, lang.num_warps())
    return RegisterFeed(streams, size) if stages == 1 else DirectFeed(streams, size, stages)
