"""Choices between values: ints give ints, indices give indices, tiles give tiles, and arrays give arrays."""

from numbers import Integral
from typing import cast, overload

import numpy as np

from pytile.core import index
from pytile.core.index import Expr, Index, as_index, is_comparison_value, marked
from pytile.core.known import Known, Truth
from pytile.lang.recording import recorded
from pytile.lang.tile import Tile, Value, ValueOrArray, arithmetic, as_value, select


def _are_python_ints(*values: object) -> bool:
    return all(isinstance(value, int) and not isinstance(value, Known) for value in values)


def _are_indices(*values: object) -> bool:
    """Whether all are integers, and at least one comes from the kernel."""
    is_from_kernel = any(isinstance(value, Expr | Known | Truth) for value in values)
    return is_from_kernel and all(isinstance(value, Expr | Integral) for value in values)


def is_traced(*values: object) -> bool:
    return any(isinstance(value, Tile | Expr) for value in values)


@overload
def where(condition: int, a: int, b: int) -> int: ...
@overload
def where(condition: Index, a: Index, b: Index) -> Index: ...
@overload
def where(condition: int, a: float, b: float) -> float: ...
@overload
def where(condition: Tile, a: Value, b: Value) -> Tile: ...
@overload
def where(condition: Value, a: Tile, b: Value) -> Tile: ...
@overload
def where(condition: Value, a: Value, b: Tile) -> Tile: ...
@overload
def where(condition: Value, a: Value, b: Value) -> Value: ...
@overload
def where(condition: np.ndarray, a: np.ndarray | float, b: np.ndarray | float) -> np.ndarray: ...
@overload
def where(condition: ValueOrArray, a: ValueOrArray, b: ValueOrArray) -> ValueOrArray: ...
def where(condition: ValueOrArray, a: ValueOrArray, b: ValueOrArray) -> ValueOrArray:
    """`a` where the condition holds, else `b`. The value not chosen has no effect, even if it is NaN."""
    index.refuse_inverted_bool(condition)
    if _are_python_ints(condition, a, b):
        return a if condition else b
    if _are_indices(condition, a, b):
        chosen = index.select(as_index(condition, "a condition"), as_index(a, "a value"), as_index(b, "a value"))
        return marked(chosen, is_comparison_value(a) and is_comparison_value(b))
    if is_traced(condition, a, b):
        return select(as_value(condition), as_value(a), as_value(b))
    arrays_or_numbers = cast(tuple[np.ndarray, np.ndarray, np.ndarray], (condition, a, b))
    return np.where(*arrays_or_numbers)[()]


def _extreme(name: str, a: ValueOrArray, b: ValueOrArray) -> ValueOrArray:
    of_indices = index.maximum if name == "max" else index.minimum
    if _are_indices(a, b):
        return marked(of_indices(as_index(a, "a value"), as_index(b, "a value")))
    if isinstance(a, int) and isinstance(b, int):
        return of_indices(a, b)
    if isinstance(a, Tile | Expr) or isinstance(b, Tile | Expr):
        return arithmetic(name, as_value(a), as_value(b))
    of_arrays = np.maximum if name == "max" else np.minimum
    return of_arrays(int(a) if isinstance(a, Truth) else a, int(b) if isinstance(b, Truth) else b)


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
@overload
def maximum(a: float, b: float) -> float: ...
@overload
def maximum(a: Tile, b: Value) -> Tile: ...
@overload
def maximum(a: Value, b: Tile) -> Tile: ...
@overload
def maximum(a: np.ndarray, b: np.ndarray | float) -> np.ndarray: ...
@overload
def maximum(a: ValueOrArray, b: ValueOrArray) -> ValueOrArray: ...
def maximum(a: ValueOrArray, b: ValueOrArray) -> ValueOrArray:
    """The larger of two tiles, indices or numbers; NaN if either is."""
    return _extreme("max", a, b)


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
@overload
def minimum(a: float, b: float) -> float: ...
@overload
def minimum(a: Tile, b: Value) -> Tile: ...
@overload
def minimum(a: Value, b: Tile) -> Tile: ...
@overload
def minimum(a: np.ndarray, b: np.ndarray | float) -> np.ndarray: ...
@overload
def minimum(a: ValueOrArray, b: ValueOrArray) -> ValueOrArray: ...
def minimum(a: ValueOrArray, b: ValueOrArray) -> ValueOrArray:
    """The smaller of two tiles, indices or numbers; NaN if either is."""
    return _extreme("min", a, b)


@overload
def clip(x: int, low: int, high: int) -> int: ...
@overload
def clip(x: Index, low: Index, high: Index) -> Index: ...
@overload
def clip(x: float, low: float, high: float) -> float: ...
@overload
def clip(x: Tile, low: Value, high: Value) -> Tile: ...
@overload
def clip(x: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray: ...
@overload
def clip(x: ValueOrArray, low: ValueOrArray, high: ValueOrArray) -> ValueOrArray: ...
@recorded
def clip(x: ValueOrArray, low: ValueOrArray, high: ValueOrArray) -> ValueOrArray:
    """`x`, kept between `low` and `high`."""
    return minimum(maximum(x, low), high)
