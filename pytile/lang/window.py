"""Tile windows: boxes of a view that tiles are loaded from and stored to."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, cast, overload

import attrs
import numpy as np

from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U8, U32, U64
from pytile.core.index import Index, as_index, fits_int32, same
from pytile.core.origin import is_built_in, refuse
from pytile.ir import ops
from pytile.ir.passes.vectorize import widest
from pytile.ir.values import Access, LdsBuffer, Tensor
from pytile.lang.array_view import ArrayView
from pytile.lang.control import IndexVariable, in_32_bits, lane_id, warp_id
from pytile.lang.holders import has_copies, holders_of
from pytile.lang.placement import default_distribution, own_coordinates
from pytile.lang.promotion import type_of
from pytile.lang.recording import recorded
from pytile.lang.registers import distribution_of, register_of
from pytile.lang.sources import Elements, Fetch, past_indirections
from pytile.lang.tile import (
    Tile,
    Value,
    ValueOrArray,
    arithmetic,
    as_value,
    cast_tile,
    index_tile,
    low_bits_as,
    make_tile,
    select,
    with_dtype,
)
from pytile.lang.trace import emit, in_reference, kernel
from pytile.lang.typed_arrays import typed
from pytile.lang.view import TensorView, access_at, is_computed, is_input, locate, memory_of, source_of
from pytile.layout.distribution import TileDistribution, broadcasting, is_first_copy

UPDATES = ("add", "atomic_add", "atomic_max")
_ATOMIC_INTEGERS = (I32, U32, I64, U64)


class WindowUse(NamedTuple):
    """Windows remember these, so that a chainer can tell what an epilogue op did."""

    kind: str  # "load", "store", "update", "move" or "look"
    origin: tuple[Index, ...]  # the window's, at that time


class TileWindow:
    """Made by `make_tile_window`."""

    def __init__(
        self, view: TensorView, lengths: tuple[int, ...], origin: Sequence[Index], distribution: TileDistribution | None
    ) -> None:
        self.view, self.lengths, self.distribution = view, lengths, distribution
        self._origin = [IndexVariable(as_index(value, "a window's origin"), "origin") for value in origin]
        self._history: list[WindowUse] = []

    @property
    def origin(self) -> tuple[Index, ...]:
        return tuple(variable.get() for variable in self._origin)

    @property
    def dtype(self) -> dtypes.DType:
        return self.view.dtype

    def at(self, step: Sequence[Index], lengths: Sequence[int] | None = None) -> "TileWindow":
        """A new window, `step` away from this one. With other `lengths` it has no distribution."""
        kept = self.distribution if lengths is None else None
        return make_tile_window(self.view, self.lengths if lengths is None else lengths, _moved(self, step), kept)

    def __copy__(self) -> "TileWindow":
        return TileWindow(self.view, self.lengths, self.origin, self.distribution)

    def __deepcopy__(self, memo: object) -> "TileWindow":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"TileWindow({self.view}, lengths={self.lengths})"


class ArrayWindow:
    """Stands in for a window in reference mode, where it covers a whole float64 array."""

    distribution = None

    def __init__(self, array: np.ndarray, dtype: dtypes.DType) -> None:
        self.array, self.dtype, self.lengths = array, dtype, array.shape
        self._history: list[WindowUse] = []

    @property
    def view(self) -> ArrayView:
        return ArrayView(self.array, self.dtype)


def history_of(window: TileWindow) -> list[WindowUse]:
    """The window's own list, oldest first. A chainer clears it after each slice."""
    return window._history


def record_use(window: TileWindow, kind: str) -> None:
    window._history.append(WindowUse(kind, window.origin))


def shifted(origin: Sequence[Index], step: Sequence[Index]) -> tuple[Index, ...]:
    """The origin, with `step` added to its last axes."""
    fixed = len(origin) - len(step)
    return (*origin[:fixed], *(at + by for at, by in zip(origin[fixed:], step)))


def _moved(window: TileWindow, step: Sequence[Index]) -> tuple[Index, ...]:
    if not isinstance(step, Sequence) or len(step) not in (len(window.lengths), len(window._origin)):
        refuse(f"the step {step} does not fit a window of lengths {window.lengths}; give one entry for each axis.")
    return shifted(window.origin, [as_index(by, "a window's step") for by in step])


def make_tile_window(
    view: TensorView,
    lengths: Sequence[int],
    origin: Sequence[Index] | None = None,
    distribution: TileDistribution | None = None,
) -> TileWindow:
    """A box of constant `lengths` over the view's last axes. `origin` has an entry for every axis, or is 0."""
    if not isinstance(view, TensorView):
        refuse(f"a window needs an array argument or an LDS buffer, not a {type(view).__name__}.")
    rank = len(view.shape)
    origin = (0,) * rank if origin is None else origin
    if not isinstance(lengths, Sequence) or not all(is_int(length) and length > 0 for length in lengths):
        refuse(f"a window's lengths must be a tuple of positive constants, not {lengths}; loop over a run-time size.")
    if not isinstance(origin, Sequence) or len(origin) != rank or not 0 < len(lengths) <= rank:
        refuse(
            f"{view} has {rank} axes, so it needs an origin of {rank} and at most {rank} lengths, not {origin} and "
            f"{lengths}."
        )
    return TileWindow(view, tuple(map(int, lengths)), origin, distribution)


def move_tile_window(window: TileWindow | ArrayWindow, step: Sequence[Index]) -> None:
    """Adds `step` to the window's origin, in place."""
    if isinstance(window, ArrayWindow):
        return
    origin = _moved(window, step)
    for variable, value, by in zip(window._origin[::-1], origin[::-1], step[::-1]):
        if not same(by, 0):
            variable.set(value)
    window._history.append(WindowUse("move", origin))


def _as_window(value: object) -> TileWindow:
    if not isinstance(value, TileWindow):
        refuse(f"this needs a window, not a {type(value).__name__}; make one with lang.make_tile_window.")
    return value


def elements_of(window: TileWindow, distribution: TileDistribution, use: str = "") -> Elements:
    """Each thread's elements of the window. A `use` goes into the window's history."""
    window = _as_window(window)
    if distribution.lengths != window.lengths:
        refuse(
            f"a tile of shape {distribution.lengths} does not fit a window of lengths {window.lengths}; make them "
            "equal."
        )
    origin = window.origin
    if use:
        window._history.append(WindowUse(use, origin))
    return Elements(shifted(origin, own_coordinates(distribution)), 1, distribution)


def _mask_of(window: TileWindow, distribution: TileDistribution) -> Index:
    return locate(window.view, elements_of(window, distribution).coordinates)[1]


def window_access(window: TileWindow, distribution: TileDistribution, use: str = "") -> Access:
    """The same, in memory."""
    elements = elements_of(window, distribution, use)
    view, elements = past_indirections(window.view, elements)
    access = access_at(view, elements.coordinates, distribution.slots, elements.wanted)
    return stored_once(access, distribution) if use in ("store", "update") else access


def require_writable(access: Access) -> None:
    if isinstance(access.memory, Tensor) and access.memory.role == "input":
        refuse(f"{access.memory.name} is an input, so it cannot be stored to; annotate it with pytile.Out or InOut.")


def stored_once(access: Access, distribution: TileDistribution) -> Access:
    """Of threads that hold the same elements, only the first writes."""
    require_writable(access)
    return attrs.evolve(access, mask=access.mask & is_first_copy(distribution, warp_id(), lane_id()))


def _type_in_memory(dtype: dtypes.DType) -> dtypes.DType:
    return U8 if dtype == BOOL else dtype


def load_through(access: Access, distribution: TileDistribution | None, fill: Value, streaming: bool = False) -> Tile:
    dtype = access.memory.dtype
    tile = Tile(_type_in_memory(dtype), distribution, access.memory.name)
    emit(ops.Load, register_of(tile), access, streaming)
    return _filled(with_dtype(tile, dtype), access.mask, fill)


def _is_zero(fill: Value) -> bool:
    return isinstance(fill, int) and fill == 0


def _filled(tile: Tile, mask: Index, fill: Value) -> Tile:
    if isinstance(fill, Integral) and tile.dtype in dtypes.UNSIGNED and int(fill) < 0:
        refuse(f"fill={fill} does not fit in {tile.dtype}; load with no fill, and use lang.where on lang.tile_mask.")
    if _is_zero(fill) or same(mask, 1):
        return tile
    inside = index_tile(tile.distribution, mask) if tile.distribution else mask
    return select(inside, tile, with_dtype(fill, tile.dtype))


def _original(window: TileWindow, what: str) -> TileWindow:
    """For a stage of `lang.pipelined`, the window on the array that it is a copy of. Any other is its own."""
    if memory_of(window.view) not in kernel().stage_buffers:
        return window
    if window.view not in kernel().stage_sources:
        refuse(
            f"{what} needs to know where this stage lies in its array, and another view of it does not; use the "
            "stage itself, or a part from `.at`."
        )
    source = cast(TileWindow, kernel().stage_sources[window.view]())
    return source.at(window.origin, window.lengths)


def require_atomic(op: str, memory: Tensor | LdsBuffer) -> None:
    is_bitwise = op in ("atomic_and", "atomic_or", "atomic_xor")
    allowed = _ATOMIC_INTEGERS if is_bitwise else (F32, F64, F16, BF16, *_ATOMIC_INTEGERS)
    if memory.dtype not in allowed:
        refuse(f"{op!r} needs memory of {dtypes.names(allowed)}, not {memory.name} of {memory.dtype}.")


def operand_of_update(value: Value, op: str, dtype: dtypes.DType) -> Value:
    """Integer sums and bitwise updates wrap, so they take the low bits of an integer. Any other store saturates."""
    wraps = op in ("atomic_add", "atomic_and", "atomic_or", "atomic_xor") and dtype in _ATOMIC_INTEGERS
    return low_bits_as(value, dtype) if wraps and not dtypes.is_float(type_of(value)) else value


def store_through(access: Access, tile: Tile, op: str = "set", holders: TileDistribution | None = None) -> None:
    """The simulator checks that the threads which hold copies in `holders` agree."""
    memory = access.memory
    if op != "set":
        require_atomic(op, memory)
    stored = register_of(with_dtype(with_dtype(tile, memory.dtype), _type_in_memory(memory.dtype)))
    checked = holders if holders and has_copies(holders) else None
    is_common = op in UPDATES and isinstance(memory, Tensor) and memory.dtype in (F32, I32, F16, BF16)
    emit(ops.Store if op == "set" or is_common else ops.Atomic, stored, access, op, holders=checked)


def chosen_distribution(window: TileWindow, distribution: TileDistribution | None) -> TileDistribution:
    window = _as_window(window)
    return distribution or window.distribution or default_distribution(window.lengths)


def _broadcasting(like: object, lengths: tuple[int, ...]) -> TileDistribution:
    """For a tile of these lengths, of which each thread holds what its elements of `like` combine with."""
    found = broadcasting(like.distribution, lengths) if isinstance(like, Tile) and like.distribution else None
    if found is None:
        refuse(f"a window of lengths {lengths} does not broadcast against like={like!r}; pass a tile that it does.")
    return found


@overload
def load_tile(
    window: TileWindow,
    fill: Value = ...,
    distribution: TileDistribution | None = ...,
    like: Tile | None = ...,
    streaming: bool = ...,
) -> Tile: ...
@overload
def load_tile(
    window: ArrayWindow,
    fill: Value = ...,
    distribution: TileDistribution | None = ...,
    like: object = ...,
    streaming: bool = ...,
) -> np.ndarray: ...
def load_tile(
    window: TileWindow | ArrayWindow,
    fill: Value = 0,
    distribution: TileDistribution | None = None,
    like: object = None,
    streaming: bool = False,
) -> Tile | np.ndarray:
    """Reads the window into registers. Elements outside the tensor read as `fill`.

    With `like`, the result is laid out to combine with that tile, against which it may broadcast. `streaming` marks
    an input's data that is read once, so that the caches evict it first.
    """
    if isinstance(window, ArrayWindow):
        window._history.append(WindowUse("load", ()))
        return window.array.copy()
    distribution = chosen_distribution(window, distribution)
    if like is not None:
        distribution = _broadcasting(like, window.lengths)
    if is_computed(window.view):
        computed = Fetch(distribution).read(window.view, elements_of(window, distribution, "load"))()
        return _filled(computed, _mask_of(window, distribution), fill)
    access = window_access(window, distribution, "load")
    if streaming and not is_input(window.view):
        refuse(f"streaming=True is for an array that is only read, and {access.memory.name} is not one; leave it out.")
    if not _is_zero(fill) and (original := _original(window, "`fill`")) is not window:
        return _filled(load_through(access, distribution, 0), _mask_of(original, distribution), fill)
    return load_through(access, distribution, fill, bool(streaming))


@overload
def tile_coordinates(window: TileWindow | Tile, distribution: TileDistribution | None = ...) -> tuple[Tile, ...]: ...
@overload
def tile_coordinates(
    window: ArrayWindow | np.ndarray, distribution: TileDistribution | None = ...
) -> tuple[np.ndarray, ...]: ...
@recorded
def tile_coordinates(
    window: TileWindow | Tile | ArrayWindow | np.ndarray, distribution: TileDistribution | None = None
) -> tuple[Tile | np.ndarray, ...]:
    """For each axis, an int32 tile of the elements' coordinates: in a window's view, or within a tile."""
    if isinstance(window, Tile) and window.distribution:
        return _coordinates_within(window.distribution)
    if isinstance(window, np.ndarray) and in_reference():
        return tuple(typed(at, I32) for at in np.indices(window.shape)[-2:])
    if isinstance(window, ArrayWindow):
        return tuple(typed(at, I32) for at in np.indices(window.lengths)[-2:])
    window = _as_window(window)
    return _coordinates_in_view(_original(window, "lang.tile_coordinates"), chosen_distribution(window, distribution))


def _coordinates_within(distribution: TileDistribution) -> tuple[Tile, ...]:
    """In an epilogue's function they count from the corner of the whole result."""
    coordinates = own_coordinates(distribution)
    part = kernel().slice
    if part and distribution == part.distribution:
        coordinates = shifted(part.origin, coordinates)
    elif part:
        part.require_whole((0, 1), "lang.tile_coordinates")
    return tuple(index_tile(distribution, at) for at in coordinates)


def _coordinates_in_view(window: TileWindow, distribution: TileDistribution) -> tuple[Tile, ...]:
    origin = []
    for first, length in zip(window.origin[-len(window.lengths) :], window.lengths):
        last = first + length - 1
        origin.append(first if fits_int32(last) else in_32_bits(last, "tile of coordinates") - length + 1)
    return tuple(index_tile(distribution, at) for at in shifted(origin, own_coordinates(distribution)))


@overload
def tile_mask(window: TileWindow, distribution: TileDistribution | None = ...) -> Tile: ...
@overload
def tile_mask(window: ArrayWindow, distribution: TileDistribution | None = ...) -> np.ndarray: ...
def tile_mask(window: TileWindow | ArrayWindow, distribution: TileDistribution | None = None) -> Tile | np.ndarray:
    """A bool tile: which of the window's elements lie inside the tensor."""
    if isinstance(window, ArrayWindow):
        return np.ones(window.lengths, bool)
    distribution = chosen_distribution(window, distribution)
    mask = _mask_of(_original(window, "lang.tile_mask"), distribution)
    return cast_tile(index_tile(distribution, mask), BOOL)


def _as_tile_for(window: TileWindow, value: Value) -> Tile:
    """The value as a tile of the window's shape."""
    distribution = chosen_distribution(window, value.distribution if isinstance(value, Tile) else None)
    return value if isinstance(value, Tile) and value.distribution else make_tile(distribution, window.dtype, value)


def _access_for_storing(
    window: TileWindow, tile: Tile, use: str, is_atomic: bool
) -> tuple[Access, TileDistribution | None]:
    """With the holders to be checked. pytile's own stores mean the first copy, even where the others differ."""
    distribution = distribution_of(tile)
    if is_built_in(sys._getframe(2)) or not has_copies(distribution):
        return window_access(window, distribution, use), None
    holders = holders_of(distribution, window.origin, is_atomic)
    record_use(window, use)
    return stored_once(window_access(window, distribution), holders), holders


def store_tile(window: TileWindow | ArrayWindow, tile: ValueOrArray, streaming: bool = False) -> None:
    """Writes a tile, or one value throughout, converted to the window's dtype. Elements outside are dropped.

    `streaming` marks an array's data that will not be read soon, so that the caches evict it first.
    """
    if isinstance(window, ArrayWindow):
        window.array[...] = cast_tile(tile, window.dtype)
        window._history.append(WindowUse("store", ()))
        return
    tile = _as_tile_for(window, as_value(tile))
    access, holders = _access_for_storing(window, tile, "store", is_atomic=False)
    if streaming not in (False, True):
        refuse(f"store_tile got streaming={streaming!r}; give True or False.")
    if streaming and isinstance(access.memory, LdsBuffer):
        refuse(f"streaming=True is for an array, and {access.memory.name} is in LDS, which has no cache; leave it out.")
    store_through(attrs.evolve(access, streams_out=bool(streaming)), tile, "set", holders)


def update_tile(window: TileWindow | ArrayWindow, tile: ValueOrArray, op: str = "add") -> None:
    """Combines a tile with what the window holds: "add" (not atomic), "atomic_add" or "atomic_max"."""
    if op not in UPDATES:
        refuse(f"update_tile has op={op!r}; choose from {', '.join(map(repr, UPDATES))}.")
    if isinstance(window, ArrayWindow):
        values = np.asarray(tile)
        store_tile(window, np.maximum(window.array, values) if op == "atomic_max" else window.array + values)
        return
    tile = _as_tile_for(window, operand_of_update(as_value(tile), op, _as_window(window).dtype))
    access, holders = _access_for_storing(window, tile, "update", is_atomic=op != "add")
    if op == "add":
        store_through(access, arithmetic("add", load_through(access, distribution_of(tile), 0), tile), "set", holders)
    else:
        store_through(access, tile, op, holders)


def vector_width(window: TileWindow, distribution: TileDistribution | None = None) -> int:
    """The elements that one instruction is sure to move, were the window loaded now."""
    elements = elements_of(window, chosen_distribution(window, distribution))
    offset, exists = locate(window.view, elements.coordinates)
    return widest(Access(memory_of(window.view), offset, exists, elements.distribution.slots))[0].width


def probe(label: str, tile: Tile, window: TileWindow) -> None:
    """Lets the simulator snapshot the tile, as if it were stored to the window."""
    if source_of(window.view) is None:  # finding gathered rows would add loads to the kernel
        emit(ops.Probe, label, register_of(tile), window_access(window, distribution_of(tile)))
