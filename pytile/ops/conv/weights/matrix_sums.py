"""Sums on the matrix units. A warp multiplies x, as [(tap, channel), position], by dy, as [filter, position]."""

import math
from collections.abc import Sequence

from pytile import lang
from pytile.lang import Index, TensorView
from pytile.ops.conv.weights.block import Box, input_pixel
from pytile.ops.conv.weights.tiling import Layout
from pytile.ops.conv.weights.windows import Place, all_of, digits, placed


class MatrixSums:
    def __init__(self, layout: Layout, box: Box) -> None:
        self._layout, self._box = layout, box
        tiling = layout.tiling
        self._team, task = digits(lang.warp_id(), (tiling.teams, layout.tasks))
        self._bundle, filter, channel = digits(task, layout.task_counts)
        self._filter, self._channel = filter * tiling.task_filters, channel * tiling.task_channels
        # The warps are stacked along the rows. Each reads filters of its own, which a product does not mind.
        rows, columns, depth = layout.matrix
        block_tile = (layout.warps * rows, columns, depth)
        dtype, precision = layout.problem.dtype, layout.problem.precision
        self._gemm = lang.BlockGemm(block_tile, dtype, (layout.warps, 1), layout.matrix, precision=precision)
        self._sums = self._gemm.zeros()

    def _tap_and_channel(self, row: Index) -> tuple[Index, Index]:
        """The rows that only fill the last instruction have taps past the box's."""
        tap, channel = divmod(row % self._layout.matrix[0], self._layout.tiling.task_channels)
        return tap, self._channel + channel

    def add(self, x: TensorView, dy: TensorView, corner: Sequence[Index], batch: Index) -> None:
        depth, tiling = self._layout.matrix[2], self._layout.tiling
        for first in lang.range(self._team * depth, math.prod(tiling.tile), tiling.teams * depth, name="position"):
            self._add_step(x, dy, corner, first)

    def _add_step(self, x: TensorView, dy: TensorView, corner: Sequence[Index], first: Index) -> None:
        layout, tiling = self._layout, self._layout.tiling
        depth, positions = layout.matrix[2], math.prod(tiling.tile)
        zeros = layout.pixels[0] - 1

        def input_at(row: Index, position: Index) -> Place:
            """An output that does not exist meets zeros, as its 0 in dy would turn an infinity in x into a NaN.

            Past the batch's end, x is all zeros anyway.
            """
            tap, channel = self._tap_and_channel(row)
            outputs = digits(position, tiling.tile)
            conditions = [position < positions] if positions % depth else []
            for axis in (1, 2, 3):
                if layout.axes[axis].outputs % tiling.tile[axis]:
                    conditions.append(corner[axis] + outputs[axis] < layout.axes[axis].outputs)
            pixel = input_pixel(layout, outputs, digits(tap % math.prod(tiling.taps), tiling.taps))
            if conditions:  # a `where` of the pixel itself would be compiled to a branch for each load
                pixel = lang.minimum(pixel + lang.where(all_of(conditions), 0, zeros), zeros)
            return Place((pixel, self._bundle * tiling.channels + channel))

        first_filter = self._bundle * tiling.filters + self._filter
        inputs = placed(x, self._gemm.a_distribution, lambda row, at: input_at(row, first + at))
        gradients = placed(dy, self._gemm.b_distribution, lambda k, at: Place((first + at, first_filter + k)))
        self._gemm(self._sums, lang.load_tile(inputs), lang.load_tile(gradients))

    def store(self, workspace: TensorView, part: Index) -> None:
        """Each team's sums are a part of their own."""
        layout, tiling = self._layout, self._layout.tiling
        own_part = part * tiling.teams + self._team

        def place(row: Index, column: Index) -> Place:
            tap, channel = self._tap_and_channel(row)
            coordinates, exists = self._box.sum_at(layout, own_part, self._bundle, self._filter + column, tap, channel)
            return Place(coordinates, exists & (tap < math.prod(tiling.taps)))

        lang.store_tile(placed(workspace, self._gemm.c_distribution, place), self._sums)
