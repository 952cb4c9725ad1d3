"""What one block of a copy does: it loads its tile in the source's order, and stores it in the destination's."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from pytile.core.index import Index, all_of, bounds, ceil_div, minimum, same
from pytile.core.index import select as select_index
from pytile.ir.values import Access, Slot, counted, slot_variable
from pytile.lang.control import let, thread_id, when
from pytile.lang.copy_lds import LdsLayout
from pytile.lang.copy_runs import RunStore
from pytile.lang.copy_tiles import CopyShape, Order, Sides
from pytile.lang.copy_walks import Walk, best_walk, held, own_elements
from pytile.lang.lds import allocate_lds
from pytile.lang.registers import compute_step, register_of
from pytile.lang.sources import Elements, Fetch
from pytile.lang.sync import block_sync_lds
from pytile.lang.tile import Tile, index_tile, select, with_dtype
from pytile.lang.trace import kernel
from pytile.lang.view import TensorView, access_at, locate, source_of
from pytile.lang.window import load_through, store_through, stored_once

_DIRECT_BYTES = 64  # of a run that both arrays share, from which on LDS gains nothing


class Side(NamedTuple):
    """One of the two arrays."""

    view: TensorView
    order: Order
    vector: int  # the elements that one access can move along its fastest axis
    strides: Sequence[Index | None]  # None for an axis that is no plain one

    def walk(self, tile: tuple[int, ...], in_lds: int | None = None, widest_in_lds: int = 16) -> Walk:
        lanes = kernel().target.warp_size
        threads, itemsize = kernel().warps * lanes, self.view.dtype.itemsize
        return best_walk(tile, self.order, self.vector, itemsize, threads, lanes, in_lds, widest_in_lds)


@attrs.frozen(eq=False)
class BlockCopy:
    """A `StridedCopy` with all its choices made. `widest` is the most elements in one store."""

    source: Side
    destination: Side
    shape: CopyShape
    tile: Sides
    elementwise: Callable[[Tile], Tile] | None
    lds_pad: int | None
    widest: int

    @property
    def tile_counts(self) -> list[Index]:
        return [ceil_div(length, side) for length, side in zip(self.destination.view.shape, self.tile)]

    def trace(self, block: Index) -> None:
        origin = self._origin(block)
        if self.lds_pad is None and not self.shape.is_unaligned and self._share_runs():
            self._copy_directly(origin)
        else:
            self._copy_through_lds(origin)

    def _origin(self, block: Index) -> list[Index]:
        origin: list[Index] = [0] * len(self.tile)
        counts = [1 if same(count, 0) else count for count in self.tile_counts]  # with 0, no block comes here
        order = self.shape.order_of_blocks(self.tile)
        lengths = [counts[axis] for axis in order]
        # The first two axes are where the arrays' runs end. Blocks go along the shorter one first, so that a tile's
        # neighbours on both run soon after it, and find the cache lines that they share.
        is_swapped: Index = 0
        if len(order) > 1 and not self.shape.is_whole(self.tile, order[1]):
            is_swapped = let("is_swapped", lengths[1] < lengths[0])
            lengths[:2] = _swapped(is_swapped, *lengths[:2])
        numbers = []
        for length in lengths[:-1]:
            rest = let("tiles", block // length)
            numbers.append(block % length)
            block = rest
        numbers.append(block)
        if len(order) > 1:
            numbers[:2] = _swapped(is_swapped, *numbers[:2])
        for axis, number in zip(order, numbers):
            origin[axis] = self.tile[axis] * let(f"tile{axis}", number)
        return origin

    def _share_runs(self) -> bool:
        """Whether one walk through the tile is coalesced for both arrays."""
        sides = self.source, self.destination
        run = min(side.view.dtype.itemsize for side in sides)
        for one, other in zip(*([axis for axis in side.order if self.tile[axis] > 1] for side in sides)):
            if one != other:
                return run >= _DIRECT_BYTES
            run *= self.tile[one]
        return True

    def _copy_directly(self, origin: Sequence[Index]) -> None:
        source, destination = self.source, self.destination
        narrow, wide = sorted([source.vector if source.order[0] == destination.order[0] else 1, destination.vector])
        # If only one has vectors, a lane takes a word, so that the other's accesses stay within a cache line.
        vector = min(wide, max(narrow, 4 // destination.view.dtype.itemsize))
        walk = destination._replace(vector=vector).walk(self.tile)
        with when(thread_id() < walk.busy_threads):
            self._store(origin, walk, self._load(origin, walk))

    def _copy_through_lds(self, origin: Sequence[Index]) -> None:
        source, destination = self.source, self.destination
        order, dtype, tile = destination.order, destination.view.dtype, self.shape.with_halo(self.tile)

        # 1. The walks, and a layout that suits them.
        runs, layout = None, LdsLayout.plain(tile, order)
        start: Index = 0
        word = max(1, 4 // source.view.dtype.itemsize)
        if self.shape.is_unaligned:
            strides = [0 if stride is None else stride for stride in destination.strides]
            runs = RunStore(destination.view, strides, self.widest, self.shape, self.tile, origin)
            layout, start = runs.layout(), let("start", runs.lds_start())
            source = source._replace(vector=min(source.vector, word))
        loader = source.walk(tile, order[0], destination.vector if runs else 16)
        writer = loader if source.order[0] == order[0] else loader.turned
        storer = destination.walk(self.tile)
        if self.lds_pad is None:
            layout = layout.padded_for(writer, None if runs else storer, dtype.itemsize, kernel().target)
        elif len(order) > 1:
            layout = layout.with_axis(1, layout.axes[1]._replace(pad=self.lds_pad))
        staged = allocate_lds([layout.size], dtype, "staged")

        def in_lds(walk: Walk) -> Access:
            within, wanted = own_elements(walk)
            inside = all_of(within[axis.axis] < axis.packed for axis in layout.axes if axis.packed is not None)
            return access_at(staged, [start + layout.traced_offset(within)], walk.slots, wanted & inside)

        def store_by_axes() -> None:
            with when(thread_id() < storer.busy_threads):
                self._store(origin, storer, load_through(in_lds(storer), held(storer), 0))

        # 2. In, and out.
        with when(thread_id() < loader.busy_threads):
            store_through(in_lds(writer), _as_walked(self._load(origin, loader), loader, writer))
        block_sync_lds()
        if runs is None:
            store_by_axes()
            return
        has_runs = let("has_runs", runs.is_possible())
        with when(has_runs):
            runs.trace(staged, layout, start)
        if not same(has_runs, 1):
            with when(has_runs == 0):
                store_by_axes()

    def _is_whole(self, view: TensorView, axis: int, side: int) -> bool:
        """Whether no tile with this side passes the end of the axis."""
        length = view.shape[axis]
        is_covered = same(length, self.destination.view.shape[axis]) and side == self.tile[axis]
        return is_covered and same(length % side, 0)

    def _load(self, origin: Sequence[Index], walk: Walk) -> Tile:
        view, order, vector, _ = self.source
        within, _ = own_elements(walk)
        coordinates = [first + at for first, at in zip(origin, within)]
        # Past an end that both arrays share nothing is stored, so the last vector is read again, which saves a mask.
        shared = [axis for axis, length in enumerate(view.shape) if same(length, self.destination.view.shape[axis])]
        for axis in shared:
            if not self._is_whole(view, axis, bounds(within[axis])[1] + 1):
                width = math.gcd(vector, walk.vector.size) if axis == order[0] == walk.vector.axis else 1
                element = within[axis] % width
                coordinates[axis] = minimum(coordinates[axis] - element, view.shape[axis] - width) + element
        view = view.in_bounds(*shared)
        if source_of(view) is None:
            values = load_through(access_at(view, coordinates, walk.slots), held(walk), 0)
        else:
            values = Fetch(held(walk)).read(view, Elements(tuple(coordinates), 1, held(walk)))()
        if self.elementwise is not None:
            values = self.elementwise(values)
            _, exists = locate(view, coordinates)
            if not same(exists, 1):
                values = select(index_tile(held(walk), exists), values, 0)
        return with_dtype(values, self.destination.view.dtype)

    def _store(self, origin: Sequence[Index], walk: Walk, values: Tile) -> None:
        view = self.destination.view
        within, wanted = own_elements(walk)
        view = view.in_bounds(*(axis for axis, side in enumerate(self.tile) if self._is_whole(view, axis, side)))
        access = access_at(view, [first + at for first, at in zip(origin, within)], walk.slots, wanted)
        store_through(stored_once(access, held(walk)), values)


def _swapped(condition: Index, first: Index, second: Index) -> list[Index]:
    return [select_index(condition, second, first), select_index(condition, first, second)]


def _as_walked(values: Tile, before: Walk, after: Walk) -> Tile:
    """Turns each patch in the thread's registers, if `after` does."""
    rows, columns = before.across.size, before.vector.size
    if before == after or 1 in (rows, columns):
        return values
    slot = counted(slot_variable(before.slots))
    patch = rows * columns
    old = slot // patch * patch + slot % rows * columns + slot // rows % columns
    return compute_step(Tile(values.dtype, held(after), "turned"), "copy", [Slot(register_of(values), old)])
