"""Sums by the threads' own multiply-adds. A thread has one channel, a few filters and all the box's taps.

It takes a patch of outputs at a time, and reads each input that the patch meets once. With 3 x 3 taps and a patch of
2 x 4, that is 8 values of dy and 4 x 6 of x, for 72 multiply-adds.
"""

import itertools
import math
from collections.abc import Sequence

from pytile import lang
from pytile.lang import Index, TensorView, Tile
from pytile.ops.conv.weights.block import Box, flattened, input_pixel
from pytile.ops.conv.weights.tiling import Layout
from pytile.ops.conv.weights.windows import Place, all_of, digits, for_each_thread, own_run, placed

_LOADS_IN_FLIGHT = 16  # as the teams' sums are added


class ThreadSums:
    def __init__(self, layout: Layout, box: Box) -> None:
        self._layout, self._box = layout, box
        tiling = layout.tiling
        team, task = digits(lang.thread_id(), (tiling.teams, layout.tasks))
        bundle, filter, channel = digits(task, layout.task_counts)
        self._team = lang.let("team", team)
        self._channel = lang.let("channel", bundle * tiling.channels + channel)
        self._filter = lang.let("filter", bundle * tiling.filters + filter * tiling.task_filters)
        _, depth, height, width = tiling.taps
        # One tile for each row of taps.
        self._rows = list(itertools.product(range(depth), range(height)))
        distribution = for_each_thread(tiling.task_filters, width)
        self._sums = [lang.make_tile(distribution, "float32", 0, "sums") for _ in self._rows]

    def add(self, x: TensorView, dy: TensorView, corner: Sequence[Index], batch: Index) -> None:
        """Outputs that do not exist are left out. Their zeros would turn an infinity in x into a NaN."""
        tiling, axes = self._layout.tiling, self._layout.axes
        lengths = (1, 1, *tiling.patch)
        counts = [whole // length for whole, length in zip(tiling.tile, lengths)]
        ends = [batch, *(axis.outputs for axis in axes[1:])]
        width, whole_columns = lengths[3], axes[3].outputs // lengths[3] * lengths[3]
        with lang.when(self._team < tiling.teams):
            for patch in lang.range(self._team, math.prod(counts), tiling.teams, name="patch"):
                first = [at * length for at, length in zip(digits(patch, counts), lengths)]
                row_exists = all_of([corner[axis] + first[axis] < ends[axis] for axis in range(3)])
                left = corner[3] + first[3]
                with lang.when(row_exists & (left < whole_columns)):
                    self._add_patch(x, dy, first, width)
                if whole_columns < axes[3].outputs:
                    with lang.when(row_exists & (left == whole_columns)):
                        self._add_patch(x, dy, first, axes[3].outputs - whole_columns)

    def _add_patch(self, x: TensorView, dy: TensorView, first: Sequence[Index], width: int) -> None:
        layout, tiling = self._layout, self._layout.tiling
        height = tiling.patch[0]
        first_input = lang.let("first_input", input_pixel(layout, first, [0] * 4))
        first_output = lang.let("first_output", flattened(first, tiling.tile))

        # The rows of x in order, each with the rows of outputs and of taps that meet in it.
        meetings: dict[Index, list[tuple[int, Tile]]] = {}
        for row, ((tap_d, tap_h), sums) in itertools.product(range(height), zip(self._rows, self._sums)):
            meetings.setdefault(input_pixel(layout, (0, 0, row, 0), (0, tap_d, tap_h, 0)), []).append((row, sums))

        gradients: dict[int, list[Tile]] = {}
        for start in sorted(meetings):
            inputs = self._inputs(x, first_input + start, width)
            for row, sums in meetings[start]:
                if row not in gradients:
                    gradients[row] = self._gradients(dy, first_output + row * tiling.tile[3], width)
                for under_taps, gradient in zip(inputs, gradients[row]):
                    sums += under_taps * gradient

    def _gradients(self, dy: TensorView, start: Index, width: int) -> list[Tile]:
        """For each output of a row, [thread, filter, 1]."""
        filters = self._layout.tiling.task_filters
        window = placed(dy, for_each_thread(filters, width), lambda _, k, at: Place((start + at, self._filter + k)))
        row = lang.cast_tile(lang.load_tile(window), "float32")
        return [lang.slice_tile(row, (0, 0, at), (row.shape[0], filters, 1)) for at in range(width)]

    def _inputs(self, x: TensorView, start: Index, width: int) -> list[Tile]:
        """For each output of a row, what lies under its taps, as [thread, filter, tap]."""
        layout = self._layout
        halo, taps = layout.halos[3], layout.tiling.taps[3]
        spacing = halo.dilation or 1
        # Outputs share inputs if they start a whole number of dilations apart.
        starts = [divmod(at * halo.stride, spacing) for at in range(width)]
        lengths = {phase: steps + taps for steps, phase in starts}

        def load_run(phase: int, length: int) -> Tile:
            def place(thread: Index, row: Index, at: Index) -> Place:
                return Place((start + phase + at * spacing, self._channel))

            return lang.cast_tile(lang.load_tile(placed(x, for_each_thread(1, length), place)), "float32")

        runs = {phase: load_run(phase, length) for phase, length in lengths.items()}
        rows = [lang.slice_tile(runs[phase], (0, 0, steps), (layout.threads, 1, taps)) for steps, phase in starts]
        if layout.tiling.task_filters == 1:
            return rows
        return [lang.make_tile(for_each_thread(layout.tiling.task_filters, taps), "float32", row) for row in rows]

    def store(self, workspace: TensorView, part: Index) -> None:
        """Adds the teams' sums in LDS, which must be idle."""
        layout, tiling = self._layout, self._layout.tiling
        threads, taps = layout.threads, math.prod(tiling.taps)
        lengths = (threads, tiling.task_filters, taps)
        descriptor = lang.make_naive_tensor_descriptor(lengths, (layout.task_sums | 1, taps, 1))
        shares = lang.allocate_lds(descriptor, "float32", "sums")
        for row, sums in enumerate(self._sums):
            lang.store_tile(lang.make_tile_window(shares, sums.shape, (0, 0, row * tiling.taps[3])), sums)
        lang.block_sync_lds()

        box = (tiling.bundles, tiling.filters, taps, tiling.channels)
        for number in lang.range(lang.thread_id(), math.prod(box), threads, name="sum"):
            bundle, filter, tap, channel = digits(number, box)
            task = flattened((bundle, filter // tiling.task_filters, channel), layout.task_counts)
            total = self._across_teams(shares, task, filter % tiling.task_filters, tap)
            coordinates, exists = self._box.sum_at(layout, part, bundle, filter, tap, channel)
            lang.store_tile(own_run(workspace, coordinates, 1, exists), total)

    def _across_teams(self, shares: TensorView, task: Index, filter: Index, tap: Index) -> Tile:
        teams, tasks = self._layout.tiling.teams, self._layout.tasks
        distribution = for_each_thread(min(teams, _LOADS_IN_FLIGHT))

        def load_from(first: Index) -> Tile:
            def share(thread: Index, later: Index) -> Place:
                return Place(((first + later) * tasks + task, filter, tap), first + later < teams)

            return lang.load_tile(placed(shares, distribution, share))

        total = lang.make_tile(distribution, "float32", 0, "total")
        for first in lang.range(0, teams, distribution.slots, name="team"):
            total += load_from(first)
        return lang.reduce(total, "sum", 1, keepdims=True)
