"""Copies one view to another at the speed of a plain copy, however their axes lie in memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from pytile.core import checks
from pytile.core.checks import is_int
from pytile.core.index import Index, all_of, ceil_div, same
from pytile.core.origin import refuse
from pytile.ir.values import Access, Slot, counted, slot_variable
from pytile.lang.control import block_id, bounded, let, thread_id, when
from pytile.lang.copy_tiles import LONG, Order, fitted_tile, order_of_blocks
from pytile.lang.copy_walks import LdsLayout, Walk, best_layout, best_walk
from pytile.lang.lds import allocate_lds, lds_scope
from pytile.lang.registers import compute_step, register_of
from pytile.lang.sync import block_sync_lds
from pytile.lang.tile import Tile, index_tile, select, with_dtype
from pytile.lang.trace import ProgramTrace, kernel
from pytile.lang.view import TensorView, access_at, is_global, vector_bytes
from pytile.lang.window import load_through, store_through, stored_once
from pytile.layout.descriptor import strided_axes
from pytile.layout.distribution import Digit, TileDistribution

_THREADS = 256
_FEWEST_FOR_THREAD = 16  # elements, below which a block has fewer warps
_MOST_FOR_THREAD = 256  # elements
_DIRECT_BYTES = 64  # of a run that both arrays share, from which on LDS gains nothing


class _Side(NamedTuple):
    """One of the two arrays."""

    view: TensorView
    order: Order
    vector: int  # the elements that one access can move along its fastest axis


@attrs.frozen(eq=False)
class StridedCopy:
    """A kernel that copies `source` to `destination`, two views of global memory with as many axes.

    Their strides are free, so it may transpose. Where the destination is longer, the rest is filled with zeros. Each
    tile passes through `elementwise`, and is converted to the destination's dtype.

    The other fields decide only the speed. `typical_shape` has the lengths that the tile is fitted to, with None for
    a long one. `source_order` and `destination_order` list the axes from the slowest in memory to the fastest; by
    default they are in order, but for one whose stride is known to be 1. `tile` has a side for each axis, `vector` is
    the most elements in one access, and `lds_pad` sends the tile through rows of LDS with that many more elements.
    """

    source: TensorView
    destination: TensorView
    typical_shape: Sequence[int | None] | None = None
    source_order: Sequence[int] | None = None
    destination_order: Sequence[int] | None = None
    elementwise: Callable[[Tile], Tile] | None = attrs.field(default=None, kw_only=True)
    tile: Sequence[int] | None = attrs.field(default=None, kw_only=True)
    vector: int | None = attrs.field(default=None, kw_only=True)
    lds_pad: int | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        views = self.source, self.destination
        if not all(isinstance(view, TensorView) and is_global(view) for view in views):
            refuse(f"a StridedCopy got {views[0]!r} and {views[1]!r}; pass two views of arrays or workspaces.")
        rank = len(self.source.shape)
        if rank == 0 or len(self.destination.shape) != rank:
            refuse(f"a StridedCopy got {views[0]} and {views[1]}; give both as many axes, and at least one.")

        def require(name: str, accepts: Callable[[tuple[int, ...]], bool], wanted: str) -> None:
            value = checks.plain(getattr(self, name))
            if value is not None and not (isinstance(value, tuple) and len(value) == rank and accepts(value)):
                refuse(f"a StridedCopy of {rank} axes has {name}={value!r}; give {wanted}.")

        require("typical_shape", lambda value: all(n is None or is_int(n) for n in value), "an int or None for each")
        require("tile", lambda value: all(is_int(n) and n > 0 for n in value), "a positive constant for each")
        for name in ("source_order", "destination_order"):
            require(name, lambda value: all(map(is_int, value)) and set(value) == set(range(rank)), "each axis once")
        if self.vector not in (None, 1, 2, 4, 8, 16):
            refuse(f"a StridedCopy has vector={self.vector!r}; give 1, 2, 4, 8 or 16 elements.")
        if self.lds_pad is not None and not (is_int(self.lds_pad) and self.lds_pad >= 0):
            refuse(f"a StridedCopy has lds_pad={self.lds_pad!r}; give a number of elements, or None.")

    def choose_tile(self) -> tuple[int, ...]:
        """The elements that a block copies along each axis: `tile`, or else what fits the typical shape."""
        if self.tile is not None:
            return tuple(map(int, self.tile))
        source, destination = sides = self._sides()
        rank = len(source.order)
        lengths = [
            int(length) if is_int(length) else LONG if typical is None else int(typical)
            for length, typical in zip(destination.view.shape, self.typical_shape or [None] * rank)
        ]
        vectors = [max(side.vector if side.order[0] == axis else 1 for side in sides) for axis in range(rank)]
        itemsize = max(side.view.dtype.itemsize for side in sides)
        return tuple(fitted_tile(lengths, [destination.order, source.order], vectors, itemsize))

    def launch(self, program: ProgramTrace, name: str, *others: "StridedCopy", auxiliary: bool = False) -> None:
        """Adds one launch to the program, for this copy and any `others`. None may read what another writes."""
        if not isinstance(program, ProgramTrace) or not all(isinstance(other, StridedCopy) for other in others):
            refuse(f"StridedCopy.launch takes the program, a name and further copies, not {(program, name, *others)}.")
        copies = [attrs.evolve(copy, tile=copy.choose_tile()) for copy in (self, *others)]
        elements = max(math.prod(copy.choose_tile()) for copy in copies)
        if elements > _MOST_FOR_THREAD * _THREADS:
            refuse(f"a tile of {elements} elements gives each of {_THREADS} threads over {_MOST_FOR_THREAD}.")
        lanes = program.target.warp_size
        warps = min(_THREADS // lanes, ceil_div(elements, _FEWEST_FOR_THREAD * lanes))
        counts = [math.prod(copy._tile_counts()) for copy in copies]
        with program.launch(name, [sum(counts)], warps, auxiliary=auxiliary):
            if not others:
                copies[0]._trace_block(block_id())
                return
            for at, copy in enumerate(copies):
                block = block_id() - sum(counts[:at])
                with when((block >= 0) & (block < counts[at])), lds_scope():
                    copy._trace_block(bounded(block, 0, 2**31 - 1, "block"))

    def _sides(self) -> tuple[_Side, _Side]:
        def side(view: TensorView, slowest_first: Sequence[int] | None) -> _Side:
            order = tuple(map(int, reversed(_order_by_strides(view) if slowest_first is None else slowest_first)))
            vector = min(vector_bytes(view, order[0]) // view.dtype.itemsize, self.vector or 16)
            return _Side(view, order, vector if self.tile is None else math.gcd(vector, self.tile[order[0]]))

        return side(self.source, self.source_order), side(self.destination, self.destination_order)

    def _tile_counts(self) -> list[Index]:
        return [ceil_div(length, side) for length, side in zip(self.destination.shape, self.choose_tile())]

    # ---- The kernel ----

    def _trace_block(self, block: Index) -> None:
        source, destination = self._sides()
        tile, dtype = self.choose_tile(), destination.view.dtype

        # 1. The block's tile.
        origin: list[Index] = [0] * len(tile)
        counts = [1 if same(count, 0) else count for count in self._tile_counts()]  # with 0, no block comes here
        *inner, outermost = order_of_blocks([destination.order, source.order])
        for axis in inner:
            rest = let("tiles", block // counts[axis])
            origin[axis] = tile[axis] * let(f"tile{axis}", block % counts[axis])
            block = rest
        origin[outermost] = tile[outermost] * block

        # 2. If the arrays share long runs, each thread stores what it loaded.
        if self.lds_pad is None and _share_runs(source, destination, tile):
            narrow, wide = sorted(side.vector if side.order[0] == destination.order[0] else 1 for side in self._sides())
            # If only one has vectors, a lane takes a word, so that the other's accesses stay within a cache line.
            vector = min(wide, max(narrow, 4 // dtype.itemsize))
            _, walk = _walk(destination._replace(vector=vector), tile, None)
            with when(thread_id() < walk.busy_threads):
                self._store(origin, walk, self._load(origin, walk))
            return

        # 3. Otherwise it goes through LDS, in the order of whichever array makes that cheaper.
        orders = [destination.order] if self.lds_pad is not None else [destination.order, source.order]
        order = min(orders, key=lambda order: sum(_walk(side, tile, order[0])[0] for side in (source, destination)))
        loader, storer = (_walk(side, tile, order[0])[1] for side in (source, destination))
        writer, reader = (walk if walk.vector.axis == order[0] else walk.turned for walk in (loader, storer))
        if self.lds_pad is None:
            layout = best_layout(writer, reader, order, dtype.itemsize, kernel().target)
        else:
            layout = LdsLayout(tile, order, (1,) * len(tile), (0,) * len(tile))
            layout = layout.with_pad(order[1], self.lds_pad) if len(tile) > 1 else layout
        staged = allocate_lds([layout.size], dtype, "staged")
        with when(thread_id() < loader.busy_threads):
            store_through(_in_lds(staged, layout, writer), _as_walked(self._load(origin, loader), loader, writer))
        block_sync_lds()
        with when(thread_id() < storer.busy_threads):
            self._store(origin, storer, _as_walked(_read(_in_lds(staged, layout, reader), reader), reader, storer))

    def _access(self, view: TensorView, origin: Sequence[Index], walk: Walk) -> Access:
        whole = [
            axis
            for axis, (length, covered) in enumerate(zip(view.shape, self.destination.shape))
            if same(length, covered) and (walk.tile[axis] == 1 or same(length % walk.tile[axis], 0))
        ]
        within, wanted = _own_elements(walk)
        return access_at(view.in_bounds(*whole), [a + b for a, b in zip(origin, within)], walk.slots, wanted)

    def _load(self, origin: Sequence[Index], walk: Walk) -> Tile:
        access = self._access(self.source, origin, walk)
        values = _read(access, walk)
        if self.elementwise is not None:
            values = self.elementwise(values)
            if not all(map(same, self.source.shape, self.destination.shape)):
                values = select(index_tile(_held(walk), access.mask), values, 0)
        return with_dtype(values, self.destination.dtype)

    def _store(self, origin: Sequence[Index], walk: Walk, values: Tile) -> None:
        store_through(stored_once(self._access(self.destination, origin, walk), _held(walk)), values)


def _order_by_strides(view: TensorView) -> list[int]:
    """The axes as they stand, but with one whose stride is 1 last."""
    axes = strided_axes(view.descriptor) or [[] for _ in view.shape]
    is_unit = [any(same(part.stride, 1) and not same(part.length, 1) for part in parts) for parts in axes]
    return sorted(range(len(axes)), key=lambda axis: is_unit[axis])


def _share_runs(source: _Side, destination: _Side, tile: Sequence[int]) -> bool:
    """Whether one walk through the tile is coalesced for both."""
    run = min(source.view.dtype.itemsize, destination.view.dtype.itemsize)
    for one, other in zip(*([axis for axis in side.order if tile[axis] > 1] for side in (source, destination))):
        if one != other:
            return run >= _DIRECT_BYTES
        run *= tile[one]
    return True


def _walk(side: _Side, tile: tuple[int, ...], in_lds: int | None) -> tuple[float, Walk]:
    lanes = kernel().target.warp_size
    return best_walk(tile, side.order, side.vector, side.view.dtype.itemsize, kernel().warps * lanes, lanes, in_lds)


def _held(walk: Walk) -> TileDistribution:
    """A walk is no distribution, so its elements make a tile with a row for each thread."""
    warps, lanes = kernel().warps, kernel().target.warp_size
    return TileDistribution(
        (warps * lanes, walk.slots), [Digit(warps, 0, lanes)], [Digit(lanes, 0, 1)], [Digit(walk.slots, 1, 1)]
    )


def _own_elements(walk: Walk) -> tuple[list[Index], Index]:
    """This thread's coordinates in the tile, and whether they lie inside it."""
    within = walk.coordinates(thread_id(), counted(slot_variable(walk.slots)))
    return within, all_of(within[axis] < walk.tile[axis] for axis in walk.overhanging_axes)


def _in_lds(staged: TensorView, layout: LdsLayout, walk: Walk) -> Access:
    within, wanted = _own_elements(walk)
    return access_at(staged, [layout.offset(within)], walk.slots, wanted)


def _read(access: Access, walk: Walk) -> Tile:
    return load_through(access, _held(walk), 0)


def _as_walked(values: Tile, before: Walk, after: Walk) -> Tile:
    """Turns each patch in the thread's registers, if `after` does."""
    rows, columns = before.across.size, before.vector.size
    if before == after or 1 in (rows, columns):
        return values
    slot = counted(slot_variable(before.slots))
    patch = rows * columns
    old = slot // patch * patch + slot % rows * columns + slot // rows % columns
    return compute_step(Tile(values.dtype, _held(after), "turned"), "copy", [Slot(register_of(values), old)])
