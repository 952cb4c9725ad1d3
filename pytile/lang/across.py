"""What looks across a tile's elements: reductions, scans, and the positions of extremes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, TypeVar, cast

import numpy as np

from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.dtypes import BOOL, I32
from pytile.core.index import INT32_MAX
from pytile.core.origin import definition_of, refuse
from pytile.lang.batches import require_one_matrix
from pytile.lang.ordered import Combine, Element, reduce_in_order, scan_in_order
from pytile.lang.placement import own_slot
from pytile.lang.promotion import as_truth_if, is_truth
from pytile.lang.recording import recorded
from pytile.lang.registers import distribution_of
from pytile.lang.selection import maximum, minimum
from pytile.lang.slicing import pick_slots
from pytile.lang.tile import Tile, make_tile, select, with_dtype
from pytile.lang.trace import in_reference, kernel
from pytile.lang.typed_arrays import typed
from pytile.lang.unordered import reduce_unordered
from pytile.lang.window import tile_coordinates
from pytile.layout.distribution import TileDistribution, reshaped

Axes: TypeAlias = int | Sequence[int] | None
# A tile, or a tuple of tiles whose elements go together. In the reference, arrays stand in for tiles.
_Operand = TypeVar("_Operand", bound=Tile | np.ndarray | tuple[Tile, ...] | tuple[np.ndarray, ...])
_Part = TypeVar("_Part", Tile, np.ndarray)

_IR_FUNCTIONS = {"sum": "add", "max": "max", "min": "min"}
_FUNCTIONS: dict[str, Callable[..., object]] = {"sum": lambda a, b: a + b, "max": maximum, "min": minimum}
_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def identity(op: str, dtype: dtypes.DType) -> float:
    """The value that changes no reduction."""
    if op == "sum":
        return 0
    if dtypes.is_float(dtype):
        return -math.inf if op == "max" else math.inf
    least, greatest = dtypes.integer_range(dtypes.arithmetic_type(dtype))
    return least if op == "max" else greatest


def axis_number(axis: object, shape: Sequence[int]) -> int:
    """Counted from the first."""
    require_one_matrix()
    if not is_int(axis) or not -len(shape) <= axis < len(shape):
        refuse(f"axis={axis!r} does not exist in a tile of shape {tuple(shape)}.")
    return int(axis) % len(shape)


def _listed_axes(axis: Axes, shape: tuple[int, ...]) -> list[int]:
    require_one_matrix()
    if axis is None:
        return list(range(len(shape)))
    return sorted({axis_number(at, shape) for at in (axis if isinstance(axis, Sequence) else [axis])})


def _check_op(what: str, op: object, operand: object) -> None:
    if not callable(op) and not (isinstance(op, str) and op in _FUNCTIONS):
        refuse(f"{what} has op={op!r}; choose from {', '.join(map(repr, _FUNCTIONS))}, or give a function of two.")
    if isinstance(operand, tuple) and not callable(op):
        refuse(f"{what} has a tuple of tiles and op={op!r}; give a function that combines two such tuples.")


def _parts(operand: object) -> tuple[object, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def _like(operand: _Operand, parts: Sequence[object]) -> _Operand:
    """The opposite of `_parts`."""
    return cast(_Operand, tuple(parts) if isinstance(operand, tuple) else parts[0])


def _is_of_arrays(operand: object) -> bool:
    return in_reference() or any(isinstance(part, np.ndarray) for part in _parts(operand))


def _element(what: str, operand: object, keeps_bool: bool) -> Element:
    """The operand's tiles in one distribution, and in the types of their arithmetic."""
    tiles = [part for part in _parts(operand) if isinstance(part, Tile) and part.distribution]
    if not tiles or len(tiles) != len(_parts(operand)):
        refuse(f"{what} takes a tile with axes, not {operand!r}; lang.make_tile(shape, fill=x) spreads a number.")
    largest = max(map(distribution_of, tiles), key=lambda layout: math.prod(layout.lengths))
    element = []
    for tile in tiles:
        dtype = BOOL if keeps_bool and tile.dtype == BOOL else dtypes.arithmetic_type(tile.dtype)
        element.append(with_dtype(tile, dtype) if tile.distribution == largest else make_tile(largest, dtype, tile))
    return tuple(element)


def _on_parts(op: Callable[..., object], operand: object, left: Sequence[_Part], right: Sequence[_Part]) -> list[_Part]:
    """Calls the user's function, on copies, since it may change its arguments in place."""
    is_tuple = isinstance(operand, tuple)
    copies = [tuple(part.copy() if isinstance(part, np.ndarray) else +part for part in side) for side in (left, right)]
    result = op(*(side if is_tuple else side[0] for side in copies))
    parts = list(result) if is_tuple and isinstance(result, tuple | list) else [result]
    if len(parts) != len(left) or any(getattr(part, "shape", None) is None for part in parts):
        wanted = f"a tuple of {len(left)} tiles" if is_tuple else "a tile"
        refuse(f"the function at {definition_of(op)} returned {result!r}; it must combine two values into {wanted}.")
    return cast("list[_Part]", parts)


def _combine(op: Callable[..., object], operand: object) -> Combine:
    def combine(left: Element, right: Element) -> Element:
        layout = distribution_of(left[0])
        parts = _on_parts(op, operand, left, right)
        return tuple(part if part.distribution == layout else make_tile(layout, part.dtype, part) for part in parts)

    return combine


def _scan_arrays(
    op: Callable[..., object], operand: object, arrays: Sequence[np.ndarray], axis: int
) -> list[np.ndarray]:
    """Strictly from left to right."""
    positions = zip(*(np.split(array, array.shape[axis], axis) for array in arrays))
    scanned = itertools.accumulate(positions, lambda left, right: tuple(_on_parts(op, operand, left, right)))
    return [np.concatenate(parts, axis) for parts in zip(*scanned)]


def _arrays(operand: object) -> Sequence[np.ndarray]:
    return np.broadcast_arrays(*map(np.asanyarray, _parts(operand)), subok=True)


def _reduce_arrays(op: Callable[..., object], operand: object, axis: Axes, keepdims: bool) -> Sequence[np.ndarray]:
    arrays = _arrays(operand)
    axes = _listed_axes(axis, arrays[0].shape)
    for at in reversed(axes):
        arrays = [scanned.take([-1], at) for scanned in _scan_arrays(op, operand, arrays, at)]
    return arrays if keepdims else [array.squeeze(tuple(axes)) for array in arrays]


def _may_be_padded(what: str, source: TileDistribution, axes: Sequence[int]) -> bool:
    """In an epilogue's function, requires that the slice holds all that is looked across."""
    part = kernel().slice
    if part and source == part.distribution:
        part.require_whole(axes, what, may_be_padded=True)
        return True
    if part:
        part.require_whole((0, 1), what)
    return False


def _without_padding(tile: Tile, fill: float) -> Tile:
    part = kernel().slice
    assert part is not None
    return part.without_padding(tile, fill)


def _skipping_padding(combine: Combine) -> Combine:
    """For elements that end with a tile which marks those inside the result. Padding comes after them."""

    def skipping(left: Element, right: Element) -> Element:
        both = combine(left[:-1], right[:-1])
        return (*(select(right[-1], combined, alone) for combined, alone in zip(both, left)), left[-1])

    return skipping


def _reduce_by_function(element: Element, combine: Combine, axes: Sequence[int], is_padded: bool) -> Element:
    count = len(element)
    if is_padded:
        element = (*element, _without_padding(make_tile(distribution_of(element[0]), I32, 1), 0))
        combine = _skipping_padding(combine)
    for axis in reversed(axes):
        element = reduce_in_order(element, combine, axis)
    return element[:count]


def _finished(tile: Tile, axes: Sequence[int], keepdims: bool, name: str) -> Tile:
    """A copy, so that assigning to the result never changes the operand."""
    reduced = distribution_of(tile)
    kept = [at for at in range(len(reduced.lengths)) if keepdims or at not in axes]
    return pick_slots(tile, reshaped(reduced, kept) if kept else None, own_slot(reduced), name)


def _reduce_by_name(what: str, tile: Tile, op: str, axes: Sequence[int]) -> Tile:
    if _may_be_padded(what, distribution_of(tile), axes):
        tile = _without_padding(tile, identity(op, tile.dtype))
    return reduce_unordered(tile, _IR_FUNCTIONS[op], axes)


@recorded
def reduce(
    tile: _Operand, op: str | Callable[[_Operand, _Operand], _Operand], axis: Axes = None, keepdims: bool = False
) -> _Operand:
    """Combines the elements along some axes, or all, in their arithmetic type. Every thread that took part gets it.

    `op` is "sum", "max", "min", or an associative function `op(earlier, later)`. A function gets the elements in
    row-major order, and may combine tuples of tiles.

    Where warps share an axis it passes barriers, so all the threads must reach it. Padding counts like any element:
    load with a `fill` that changes nothing, or use `where`.
    """
    _check_op("lang.reduce", op, tile)
    if _is_of_arrays(tile) and callable(op):
        return _like(tile, _reduce_arrays(op, tile, axis, keepdims))
    if _is_of_arrays(tile):
        return getattr(np, str(op))(tile, tuple(_listed_axes(axis, _arrays(tile)[0].shape)), keepdims=keepdims)
    element = _element("lang.reduce", tile, keeps_bool=callable(op))
    axes = _listed_axes(axis, element[0].shape)
    if not callable(op):
        reduced = _finished(_reduce_by_name("lang.reduce", element[0], op, axes), axes, keepdims, op)
        return _like(tile, [as_truth_if(op != "sum" and is_truth(tile), reduced)])
    is_padded = _may_be_padded("lang.reduce", distribution_of(element[0]), axes)
    element = _reduce_by_function(element, _combine(op, tile), axes, is_padded)
    return _like(tile, [_finished(part, axes, keepdims, "reduced") for part in element])


@recorded
def scan(tile: _Operand, op: str | Callable[[_Operand, _Operand], _Operand], axis: int = -1) -> _Operand:
    """Each element, combined with all those before it along the axis: with "sum", NumPy's `cumsum`.

    `op` is as for `reduce`, and so are the barriers. The result is laid out as the tile.
    """
    _check_op("lang.scan", op, tile)
    if _is_of_arrays(tile):
        arrays = _arrays(tile)
        axis = axis_number(axis, arrays[0].shape)
        return _like(
            tile, _scan_arrays(op, tile, arrays, axis) if callable(op) else [_UFUNCS[op].accumulate(arrays[0], axis)]
        )
    element = _element("lang.scan", tile, keeps_bool=callable(op))
    axis = axis_number(axis, element[0].shape)
    _may_be_padded("lang.scan", distribution_of(element[0]), [axis])  # padding comes last, so it changes nothing
    scanned = scan_in_order(element, _combine(op if callable(op) else _FUNCTIONS[op], tile), axis)
    return _like(tile, [as_truth_if(op in ("max", "min") and is_truth(tile), +part) for part in scanned])


def _flat_positions(tile: Tile) -> Tile:
    """Each element's number in row-major order. An epilogue's function counts in the whole result."""
    part = kernel().slice
    shape = part.whole_shape if part and tile.distribution == part.distribution else tile.shape
    first, *others = tile_coordinates(tile)
    for coordinate, length in zip(others, shape[1:]):
        first = first * length + coordinate
    return first


def _position_of(op: Literal["max", "min"], tile: _Part, axis: int | None, keepdims: bool) -> _Part:
    what = f"lang.arg{op}"
    if isinstance(tile, np.ndarray):
        require_one_matrix()
        along = None if axis is None else axis_number(axis, tile.shape)
        found = getattr(np, f"arg{op}")(np.asarray(tile), along, keepdims=keepdims)
        return typed(found, I32, as_float64=True) if in_reference() else found
    (values,) = _element(what, tile, keeps_bool=False)
    axes = _listed_axes(None if axis is None else axis_number(axis, values.shape), values.shape)
    is_extreme = values == _reduce_by_name(what, values, op, axes)
    if dtypes.is_float(values.dtype):
        is_extreme = is_extreme | (values != values)  # if there is a NaN, the extreme is NaN, and equals nothing
    positions = _flat_positions(values) if axis is None else tile_coordinates(values)[axes[0]]
    first = _reduce_by_name(what, select(is_extreme, positions, INT32_MAX), "min", axes)
    return _finished(first, axes, keepdims, f"arg{op}")


@recorded
def argmax(tile: _Part, axis: int | None = None, keepdims: bool = False) -> _Part:
    """The int32 position of the largest element along an axis, or among all in row-major order.

    As in NumPy, it is the first of equals, and a NaN beats every number. It passes barriers as `reduce` does.
    """
    return _position_of("max", tile, axis, keepdims)


@recorded
def argmin(tile: _Part, axis: int | None = None, keepdims: bool = False) -> _Part:
    """As `argmax`, for the smallest. A NaN beats every number here too."""
    return _position_of("min", tile, axis, keepdims)
