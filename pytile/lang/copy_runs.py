"""Stores a tile whose runs start anywhere, in aligned vectors and whole sectors.

Memory takes writes in sectors of 32 bytes, and must read one that is written in part. So the lanes line up with the
sectors, and each run lies in LDS as far from an aligned address as it does in the destination. With a halo, a block
also finishes the sector in which a run ends, and leaves the one in which it starts to the block before:

    sectors     |        |        |        |        |
    the run          [==========================)          what the tile has
    stored               [--------------------------)      the last part of it from the halo
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from pytile.core.index import Index, all_of, ceil_div, minimum, select
from pytile.lang.control import let, thread_id, when
from pytile.lang.copy_lds import LdsAxis, LdsLayout
from pytile.lang.copy_tiles import SECTOR, CopyShape, Order, Sides
from pytile.lang.copy_walks import Walk, held, own_elements, walk_along_runs
from pytile.lang.trace import kernel
from pytile.lang.view import TensorView, access_at, locate
from pytile.lang.window import load_through, store_through, stored_once


class _Run(NamedTuple):
    """A *place* counts elements from the start of the sector in which the run starts."""

    in_destination: Index  # the offset of place 0
    in_lds: Index
    start: Index  # the places to be stored
    stop: Index
    exists: Index


@attrs.frozen(eq=False)
class RunStore:
    """For one block. `width` is the elements in a vector."""

    view: TensorView
    strides: Sequence[Index]
    width: int
    shape: CopyShape
    tile: Sides
    origin: Sequence[Index]

    @property
    def _axes(self) -> Order:
        return self.shape.run_axes(self.tile, self.shape.destination_order)

    @property
    def _sector(self) -> int:
        return SECTOR // self.view.dtype.itemsize

    @property
    def _inner_lengths(self) -> list[Index]:
        return [minimum(self.view.shape[axis], self.tile[axis]) for axis in self._axes[:-1]]

    @property
    def _rows_left(self) -> Index:
        """Along the run's last axis."""
        return self.view.shape[self._axes[-1]] - self.origin[self._axes[-1]]

    def layout(self) -> LdsLayout:
        """In which each element's offset equals the destination's modulo the width, if it starts at `lds_start`."""
        tile, packed = self.shape.with_halo(self.tile), dict(zip(self._axes, self._inner_lengths))
        axes = []
        for axis in self.shape.destination_order:
            skew = 0 if axis in self._axes or tile[axis] == 1 else self.strides[axis] % self.width
            axes.append(LdsAxis(axis, tile[axis], packed.get(axis), skew))
        return LdsLayout(tuple(axes), self.width)

    def lds_start(self) -> Index:
        return locate(self.view, self.origin)[0] % self.width

    def is_possible(self) -> Index:
        """Whether this call's runs are as the tile was fitted for. It is the same for every block."""
        lengths = self._inner_lengths
        conditions = [self.view.shape[axis] <= self.tile[axis] for axis in self._axes[:-1]]
        conditions += [self.strides[axis] == math.prod(lengths[:at]) for at, axis in enumerate(self._axes)]
        if halo := self.shape.halo(self.tile):
            conditions.append(halo * math.prod(lengths) >= self._sector - 1)
        return all_of(conditions)

    def trace(self, staged: TensorView, layout: LdsLayout, lds_start: Index) -> None:
        sector, width, last = self._sector, self.width, self._axes[-1]
        halo = self.shape.halo(self.tile)
        inner = let("inner", math.prod(self._inner_lengths))
        loaded = let("loaded", inner * minimum(self._rows_left, self.tile[last] + halo))
        is_first = let("is_first", self.origin[last] == 0) if halo else 1
        is_last = self._rows_left <= self.tile[last] + halo if halo else 1

        def own_run(walk: Walk) -> tuple[_Run, Index]:
            """The run that a slot lies in, and its number there."""
            within, _ = own_elements(walk)
            number, within[last] = within[last], 0
            offset, _ = locate(self.view, [first + at for first, at in zip(self.origin, within)])
            shift = offset % sector
            start = select(is_first, shift, ceil_div(shift, sector) * sector)
            stop = shift + loaded
            if halo:
                stop = minimum(stop, ceil_div(shift + inner * self.tile[last], sector) * sector)
            others = [axis for axis, side in enumerate(self.tile) if side > 1 and axis not in self._axes]
            left = {axis: minimum(self.view.shape[axis] - self.origin[axis], self.tile[axis]) for axis in others}
            # These divisions are exact, and tell the compiler so.
            in_lds = (lds_start + layout.traced_offset(within) - shift) // width * width
            exists = all_of(within[axis] < left[axis] for axis in others)
            return _Run(offset // sector * sector, in_lds, start, stop, exists), number

        def move(walk: Walk, run: _Run, place: Index, wanted: Index) -> None:
            wanted = wanted & run.exists
            values = load_through(access_at(staged, [run.in_lds + place], walk.slots, wanted), held(walk), 0)
            access = access_at(self.view, self.origin, walk.slots)
            access = attrs.evolve(access, offset=run.in_destination + place, mask=wanted, bounds=None)
            store_through(stored_once(access, held(walk)), values)

        def store_vectors(walk: Walk) -> None:
            run, place = own_run(walk)
            first = place - place % width
            move(walk, run, place, (first >= run.start) & (first + width <= run.stop))

        def store_head(walk: Walk) -> None:
            run, number = own_run(walk)
            place = ceil_div(run.start, width) * width - width + number
            move(walk, run, place, (place >= run.start) & (place < run.stop))

        def store_tail(walk: Walk) -> None:
            run, number = own_run(walk)
            first = run.stop // width * width
            move(walk, run, first + number, (first >= run.start) & (first + number < run.stop))

        # Whole vectors first, and then what they leave at the ends of the array's rows, element by element.
        longest = math.prod(self.tile[axis] for axis in self._axes)
        vectors = self._walk((ceil_div(longest, sector) + 1) * sector, width, sector // width)
        elements = self._walk(width, 1, width)
        for store, walk, is_needed in (
            (store_vectors, vectors, 1),
            (store_head, elements, is_first),
            (store_tail, elements, is_last),
        ):
            with when((thread_id() < walk.busy_threads) & is_needed):
                store(walk)

    def _walk(self, places: int, vector: int, grain: int) -> Walk:
        """Through the tile, with the run's last axis standing for all of them."""
        tile = [1 if axis in self._axes else side for axis, side in enumerate(self.tile)]
        tile[self._axes[-1]] = places
        lanes = kernel().target.warp_size
        order = self.shape.destination_order[len(self._axes) - 1 :]
        return walk_along_runs(tuple(tile), order, vector, grain, kernel().warps * lanes)
