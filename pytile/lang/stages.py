"""One window of a pipelined loop: how it lies in LDS, and how it gets there."""

import math

from pytile.core.dtypes import BOOL
from pytile.core.evaluation import is_power_of_two
from pytile.core.index import Index, Var, multiple_of
from pytile.core.origin import refuse
from pytile.ir.values import LdsBuffer, Tensor
from pytile.lang.async_copy import async_load_tile
from pytile.lang.bulk import why_no_bulk_copy
from pytile.lang.fetching import load_gathered_rows
from pytile.lang.lds import allocate_lds
from pytile.lang.lds_layouts import choose_transposing_writer, make_async_lds_descriptor, with_fewest_conflicts
from pytile.lang.pairing import is_alike_along_y
from pytile.lang.placement import default_distribution
from pytile.lang.stores import store_tile_along
from pytile.lang.tile import Tile, make_tile
from pytile.lang.trace import kernel
from pytile.lang.view import contiguous_axis, is_input, memory_of, source_of
from pytile.lang.window import TileWindow, load_tile, make_tile_window, vector_width
from pytile.layout.descriptor import (
    TensorDescriptor,
    make_naive_tensor_descriptor,
    make_naive_tensor_descriptor_packed,
    merge_dimensions,
    strided_axes,
)
from pytile.layout.distribution import TileDistribution, make_raked_distribution, regrouped
from pytile.layout.swizzle import SWIZZLE_ROWS, make_panel_lds_descriptor

_VECTOR_BYTES = 16
_LEAST_ASYNC_BYTES = 4
_LEAST_PADDED_ROW_BYTES = 256


def _raked(lengths: tuple[int, ...], by_columns: bool, vector: int, pattern: str = "block_raked") -> TileDistribution:
    """Lanes run along the last axis, or down the columns of a matrix."""
    warps, lanes = kernel().warps, kernel().target.warp_size
    if by_columns:
        return make_raked_distribution(lengths[::-1], warps, lanes, vector, pattern).transposed()
    rows = make_raked_distribution((math.prod(lengths[:-1]), lengths[-1]), warps, lanes, vector, pattern)
    distribution = regrouped(rows, lengths)
    if distribution is None:
        refuse(f"a window of lengths {lengths} cannot be dealt evenly to the threads; merge its view's leading axes.")
    return distribution


def _expected_readers(window: TileWindow) -> tuple[TileDistribution, ...]:
    """Those of the products so far that could take the window."""
    wanted = (window.dtype, window.lengths)
    return tuple(reader for dtype, reader in kernel().operand_readers if (dtype, reader.lengths) == wanted)


def _is_thin_on_rdna(window: TileWindow) -> bool:
    """One matrix instruction's rows, and long ones. A swizzle would take a register for each of many addresses."""
    target, (*rows, columns) = kernel().target, window.lengths
    is_rdna = target.vendor == "amd" and target.warp_size == 32
    return is_rdna and rows == [16] and window.dtype.itemsize == 2 and 2 * columns >= _LEAST_PADDED_ROW_BYTES


def _padded_layout(columns: int) -> TensorDescriptor:
    """For 16 rows of 16-bit elements. Each eight rows start in different banks, for the reads along them.

    Neighbouring rows are half the banks apart, for writes of 64 bytes to each. Rows 8 apart, which a read down the
    columns meets at once, are 32 bytes apart.
    """
    stride = columns + 8
    digits = make_naive_tensor_descriptor((2, 4, 2, columns), (8 * stride + 16, stride, 4 * stride, 1))
    return merge_dimensions(digits, [0, 1, 2], [3])


class Staging:
    """Settled from a sample of the window, whose origin is known as well as that of any step."""

    def __init__(self, sample: TileWindow, step: Var, has_several_stages: bool) -> None:
        target = kernel().target
        self.lengths, self.dtype, self.source = sample.lengths, sample.dtype, memory_of(sample.view)
        self.nbytes = math.prod(self.lengths) * self.dtype.itemsize
        self._given_distribution = sample.distribution
        itemsize = self.dtype.itemsize
        is_matrix = len(self.lengths) == 2

        # 1. The contiguous axis in LDS. ldmatrix and wgmma transpose 16-bit elements for nothing, as gfx950 does for a
        # product; for any others, the threads do it on the way.
        readers = _expected_readers(sample)
        suits_gfx950 = target.has("transposed_lds_reads") and bool(readers) and all(map(is_power_of_two, self.lengths))
        by_columns = is_matrix and self.lengths[0] > 1 and contiguous_axis(sample.view) == 0
        keeps_order = not by_columns or ((target.has("ldmatrix") or suits_gfx950) and itemsize == 2)
        self._axis = 0 if by_columns and keeps_order else len(self.lengths) - 1

        # 2. The layout, and the threads that write it.
        vector = _VECTOR_BYTES // itemsize
        self._writer = _raked(self.lengths, by_columns, vector, "block_raked" if keeps_order else "thread_raked")
        column_vectors: tuple[int, ...] = () if keeps_order else (vector, max(1, vector // 2))
        if column_vectors and target.vendor == "amd" and itemsize >= 4:
            # AMD's compilers would move whole registers into place as soon as they are loaded, and so wait at once.
            column_vectors = (1,)
        has_whole_vectors = is_matrix and self.lengths[self._axis] % vector == 0
        self._layout: TensorDescriptor = make_naive_tensor_descriptor_packed(self.lengths)
        is_copied_by_warps = suits_gfx950 and keeps_order and has_several_stages and self._suits_warp_copies(sample)
        is_in_panels = has_whole_vectors and target.vendor == "nvidia" and not readers
        if is_in_panels:  # which suit TMA, wgmma and ldmatrix
            self._layout = make_panel_lds_descriptor(self.lengths, itemsize, self._axis)
            self._writer = choose_transposing_writer(self._writer, self._layout, itemsize, column_vectors)
        elif is_copied_by_warps or (suits_gfx950 and self._axis == 0):
            self._layout = make_async_lds_descriptor(self.lengths, itemsize, self._axis, readers[0])
        elif has_whole_vectors and keeps_order and _is_thin_on_rdna(sample):
            self._layout = _padded_layout(self.lengths[1])
        elif has_whole_vectors:
            readers = readers or (sample.distribution or default_distribution(self.lengths),)
            self._writer, self._layout = with_fewest_conflicts(
                self._writer, readers, itemsize, target, column_vectors, None
            )

        # 3. The copies that need no registers. Before gfx950, AMD's move 4 bytes for each lane, and take more
        # instructions than loads and stores of 16.
        is_plain_copy = keeps_order and self.dtype != BOOL and target.vendor == "nvidia"
        self.can_go_in_bulk = is_plain_copy and is_in_panels and target.has("tma") and self._suits_tma(sample)
        has_swizzled_halves = self.can_go_in_bulk and self.lengths[1 - self._axis] % (2 * SWIZZLE_ROWS) == 0
        self.can_be_shared = has_swizzled_halves and is_alike_along_y(sample.origin, step)
        width = vector_width(sample, self._writer)
        self.can_go_directly = is_plain_copy and width * itemsize >= _LEAST_ASYNC_BYTES
        self.can_go_directly &= has_whole_vectors or not by_columns  # or LDS is row-major
        self.can_go_directly |= is_copied_by_warps
        self._copier = None if is_copied_by_warps else _raked(self.lengths, by_columns, width)

    def _suits_warp_copies(self, sample: TileWindow) -> bool:
        """gfx950's take whole vectors for all the threads, from a buffer."""
        memory, threads = self.source, kernel().warps * kernel().target.warp_size
        is_in_a_buffer = isinstance(memory, Tensor) and not memory.wide and not memory.reversed
        return (
            is_in_a_buffer
            and source_of(sample.view) is None
            and self.nbytes % (threads * _VECTOR_BYTES) == 0
            and vector_width(sample, self._writer) * self.dtype.itemsize == _VECTOR_BYTES
        )

    def _suits_tma(self, sample: TileWindow) -> bool:
        """No barrier orders a kernel's own stores before TMA, so it only brings inputs."""
        view = sample.view
        axes = strided_axes(view.descriptor)
        return (
            is_input(view)
            and axes is not None
            and all(len(parts) == 1 for parts in axes)
            and contiguous_axis(view) == self._axis
            and multiple_of(sample.origin[self._axis - 2]) * self.dtype.itemsize % _VECTOR_BYTES == 0
            and why_no_bulk_copy(view, self.lengths) is None
        )

    def allocate(self, stages: int) -> LdsBuffer:
        """Call it once, before any of the methods below."""
        self._lds = allocate_lds(self._layout, self.dtype, f"{self.source.name}_stages", stages)
        buffer = memory_of(self._lds)
        assert isinstance(buffer, LdsBuffer)
        return buffer

    def window(self, stage: Index) -> TileWindow:
        return make_tile_window(self._lds.stage(stage), self.lengths, distribution=self._given_distribution)

    def half(self, window: TileWindow, number: Index) -> TileWindow:
        """Cut so that rows in LDS stay whole."""
        start: list[Index] = [0, 0]
        lengths = list(self.lengths)
        lengths[1 - self._axis] //= 2
        start[1 - self._axis] = number * lengths[1 - self._axis]
        return window.at(start, lengths)

    def copy_directly(self, stage: Index, source: TileWindow) -> None:
        async_load_tile(self.window(stage), source, self._copier)

    def make_registers(self) -> Tile:
        """For a window on its way, between `load` and `write`."""
        return make_tile(self._writer, self.dtype, name=f"{self.source.name}_fetched")

    def with_rows_looked_up(self, source: TileWindow) -> TileWindow:
        """For `load`. If the window's rows are gathered, this loads their numbers."""
        view = load_gathered_rows(source, self._writer)
        return source if view is source.view else make_tile_window(view, source.lengths, source.origin)

    def load(self, registers: Tile, source: TileWindow) -> None:
        registers.assign(load_tile(source, distribution=self._writer))

    def write(self, stage: Index, registers: Tile) -> None:
        store_tile_along(self.window(stage), registers, self._axis)
