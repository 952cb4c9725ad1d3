"""Copies one view to another at the speed of a plain copy, however their axes lie in memory."""

import inspect
import math
from collections.abc import Callable, Sequence

import attrs

from pytile.core import checks
from pytile.core.checks import is_int
from pytile.core.index import INT32_MAX, Var, ceil_div, fits_int32, same
from pytile.core.origin import refuse
from pytile.lang.control import block_id, bounded, when
from pytile.lang.copy_kernel import BlockCopy, Side
from pytile.lang.copy_tiles import LONG, CopyShape
from pytile.lang.lds import lds_scope
from pytile.lang.tile import Tile
from pytile.lang.trace import ProgramTrace
from pytile.lang.view import TensorView, is_global, tensor_of, vector_bytes
from pytile.layout.descriptor import strided_axes

_THREADS = 256
_FEWEST_FOR_THREAD = 16  # elements, below which a block has fewer warps
_MOST_FOR_THREAD = 256  # elements


def _takes_one_argument(function: Callable[[Tile], Tile]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a builtin, such as a ufunc, may have no signature
        return True
    return True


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
        if self.elementwise is not None and not _takes_one_argument(self.elementwise):
            refuse(f"a StridedCopy has elementwise={self.elementwise!r}; give a function of one tile alone.")
        if self.vector not in (None, 1, 2, 4, 8, 16):
            refuse(f"a StridedCopy has vector={self.vector!r}; give 1, 2, 4, 8 or 16 elements.")
        if self.lds_pad is not None and not (is_int(self.lds_pad) and self.lds_pad >= 0):
            refuse(f"a StridedCopy has lds_pad={self.lds_pad!r}; give a number of elements, or None.")

    def choose_tile(self) -> tuple[int, ...]:
        """The elements that a block copies along each axis: `tile`, or else what fits the typical shape."""
        return self._chosen().tile

    def launch(self, program: ProgramTrace, name: str, *others: "StridedCopy", auxiliary: bool = False) -> None:
        """Adds one launch to the program, for this copy and any `others`. None may read what another writes."""
        if not isinstance(program, ProgramTrace) or not all(isinstance(other, StridedCopy) for other in others):
            refuse(f"StridedCopy.launch takes the program, a name and further copies, not {(program, name, *others)}.")
        copies = [copy._chosen() for copy in (self, *others)]
        elements = max(math.prod(copy.tile) for copy in copies)
        if elements > _MOST_FOR_THREAD * _THREADS:
            refuse(f"a tile of {elements} elements gives each of {_THREADS} threads over {_MOST_FOR_THREAD}.")
        lanes = program.target.warp_size
        warps = min(_THREADS // lanes, ceil_div(elements, _FEWEST_FOR_THREAD * lanes))
        counts = [math.prod(copy.tile_counts) for copy in copies]
        with program.launch(name, [sum(counts)], warps, auxiliary=auxiliary):
            if not others:
                copies[0].trace(block_id())
                return
            for at, copy in enumerate(copies):
                block = block_id() - sum(counts[:at])
                with when((block >= 0) & (block < counts[at])), lds_scope():
                    copy.trace(bounded(block, 0, INT32_MAX, "block"))

    def _side(self, view: TensorView, slowest_first: Sequence[int] | None) -> Side:
        view = view.with_descriptor(view.descriptor)  # without promises, which were made for other windows
        order = tuple(map(int, reversed(_order_by_strides(view) if slowest_first is None else slowest_first)))
        vector = min(vector_bytes(view, order[0]) // view.dtype.itemsize, self.vector or 16)
        if self.tile is not None:
            vector = math.gcd(vector, self.tile[order[0]])
        memory_axes = strided_axes(view.descriptor) or [[] for _ in order]
        return Side(view, order, vector, [parts[0].stride if len(parts) == 1 else None for parts in memory_axes])

    def _chosen(self) -> BlockCopy:
        source = self._side(self.source, self.source_order)
        destination = self._side(self.destination, self.destination_order)
        lengths = tuple(
            max(1, int(length) if is_int(length) else LONG if typical is None else int(typical))
            for length, typical in zip(self.destination.shape, self.typical_shape or [None] * len(source.order))
        )
        itemsizes = self.source.dtype.itemsize, self.destination.dtype.itemsize
        widest = min(16 // itemsizes[1], self.vector or 16)
        is_unaligned = destination.vector < widest and self.lds_pad is None and _may_store_runs(destination)
        shape = CopyShape(
            lengths, source.order, destination.order, source.vector, destination.vector, *itemsizes, is_unaligned
        )
        tile = shape.best_tile() if self.tile is None else tuple(map(int, self.tile))
        if any(stride is None and side > 1 for stride, side in zip(destination.strides, tile)):
            shape = shape._replace(is_unaligned=False)
        return BlockCopy(source, destination, shape, tile, self.elementwise, self.lds_pad, widest)


def _may_store_runs(destination: Side) -> bool:
    """That needs an aligned start, and computes with whole offsets, which have 64 bits only if the strides do."""
    tensor = tensor_of(destination.view)
    fastest, *others = (destination.strides[axis] for axis in destination.order)
    has_room = not tensor.wide or all(isinstance(stride, Var) and not fits_int32(stride) for stride in others)
    return fastest is not None and same(fastest, 1) and tensor.alignment % 16 == 0 and has_room


def _order_by_strides(view: TensorView) -> list[int]:
    """The axes as they stand, but with one whose stride is 1 last."""
    axes = strided_axes(view.descriptor) or [[] for _ in view.shape]
    is_unit = [any(same(part.stride, 1) and not same(part.length, 1) for part in parts) for parts in axes]
    return sorted(range(len(axes)), key=lambda axis: is_unit[axis])
