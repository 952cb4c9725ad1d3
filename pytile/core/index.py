"""Integers that are known only when a kernel runs, with their range and a number that divides them.

An `Index` is a plain int or an `Expr`, whose operators simplify as they build (see expressions.py). Division rounds
down, as in Python. A comparison is 0 or 1. This module has what else can be asked of an index, or done with one.
"""

import functools
import math
import operator
from collections.abc import Iterable
from numbers import Integral
from typing import Protocol, Self, TypeAlias, TypeVar, overload

import numpy as np

from pytile.core.expressions import (
    INT32_MAX,
    WIDE_MAX,
    Call,
    Comparison,
    Expr,
    Index,
    Sum,
    Terms,
    Var,
    as_comparison,
    bare,
    bounds,
    extreme,
    grouped,
    is_comparison_value,
    is_condition,
    linear,
    make_call,
    multiple_of,
    same,
    terms_of,
)
from pytile.core.known import Known, Truth
from pytile.core.origin import refuse

__all__ = [
    "INT32_MAX",
    "WIDE_MAX",
    "Call",
    "Comparison",
    "Evaluated",
    "Expr",
    "Index",
    "IndexOrArray",
    "Sum",
    "Terms",
    "Var",
    "all_of",
    "as_comparison",
    "as_index",
    "bounds",
    "ceil_div",
    "element",
    "fits_int32",
    "grouped",
    "is_comparison_value",
    "is_condition",
    "linear",
    "marked",
    "maximum",
    "minimum",
    "multiple_of",
    "refuse_inverted_bool",
    "same",
    "saturated",
    "select",
    "terms_of",
    "variables",
]

# An index with values put in: one that all threads share, or an array of each one's own.
Evaluated: TypeAlias = int | np.ndarray
# For the functions that layouts are written in, which trace an index, or tabulate it with NumPy.
IndexOrArray: TypeAlias = Index | np.ndarray


class _Elementwise(Protocol):
    """A tile, or an array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __neg__(self) -> Self: ...

    def __floordiv__(self, other: int, /) -> Self: ...


_Elements = TypeVar("_Elements", bound=_Elementwise)


def as_index(value: object, what: str) -> Index:
    """A user's value as a bare index."""
    if isinstance(value, (Expr, int, Truth, Integral, np.bool_)):
        return bare(value)
    kind = type(value).__name__
    reason = f"{what} must be an int or a traced index, not {kind} ({value!r})."
    if kind == "Tile":  # which belongs to a later layer
        reason += " lang.to_index turns a tile of one integer into one; divide by `//` or lang.ceil_div."
    refuse(reason)


def marked(x: Index, is_comparison: bool = False) -> Index:
    """`x` as a kernel's author gets it, which behaves alike whether or not its value has been decided."""
    if is_comparison:
        return as_comparison(x)
    return x if isinstance(x, Expr) else Known(int(x))


def variables(x: Index) -> frozenset[Var]:
    return x.variables if isinstance(x, Expr) else frozenset()


def fits_int32(x: Index) -> bool:
    lo, hi = bounds(x)
    return lo >= -INT32_MAX - 1 and hi <= INT32_MAX


def saturated(x: Index) -> Index:
    """The nearest value that int32 holds."""
    return minimum(maximum(x, -INT32_MAX - 1), INT32_MAX)


def refuse_inverted_bool(condition: object) -> None:
    """Python's `~True` is -2, which is true. Its `~False` is true too, as was meant."""
    parts = condition.args if isinstance(condition, Call) and condition.name in ("|", "^") else [condition]
    has_minus_two = any(type(part) is int and part == -2 for part in parts)
    if has_minus_two and all(is_condition(part) for part in parts if isinstance(part, Expr)):
        refuse("this condition has a -2, which is what Python makes of `~True`; negate a Python bool with `not`.")


def _extreme(name: str, a: IndexOrArray, b: IndexOrArray) -> IndexOrArray:
    if isinstance(a, Expr) or isinstance(b, Expr):
        return extreme(name, as_index(a, f"an operand of {name}"), as_index(b, f"an operand of {name}"))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.minimum(a, b) if name == "min" else np.maximum(a, b)
    return min(a, b) if name == "min" else max(a, b)


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
@overload
def minimum(a: IndexOrArray, b: IndexOrArray) -> IndexOrArray: ...
def minimum(a: IndexOrArray, b: IndexOrArray) -> IndexOrArray:
    return _extreme("min", a, b)


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
@overload
def maximum(a: IndexOrArray, b: IndexOrArray) -> IndexOrArray: ...
def maximum(a: IndexOrArray, b: IndexOrArray) -> IndexOrArray:
    return _extreme("max", a, b)


@overload
def select(condition: int, a: int, b: int) -> int: ...
@overload
def select(condition: Index, a: Index, b: Index) -> Index: ...
@overload
def select(condition: IndexOrArray, a: IndexOrArray, b: IndexOrArray) -> IndexOrArray: ...
def select(condition: IndexOrArray, a: IndexOrArray, b: IndexOrArray) -> IndexOrArray:
    if isinstance(condition, np.ndarray):
        assert not isinstance(a, Expr) and not isinstance(b, Expr)
        return np.where(condition, a, b)
    if not isinstance(condition, Expr):
        return a if condition else b
    # Plain ints, since True and 1 are one key: whichever came first would be printed for both.
    a, b = as_index(a, "a selected value"), as_index(b, "a selected value")
    if same(a, b):
        return a
    ends = (*bounds(a), *bounds(b))
    return make_call("select", (condition, a, b), min(ends), max(ends), math.gcd(multiple_of(a), multiple_of(b)))


@overload
def element(array: Expr, slot: Index) -> Index: ...
@overload
def element(array: np.ndarray, slot: Evaluated) -> np.ndarray: ...
def element(array: Expr | np.ndarray, slot: IndexOrArray) -> IndexOrArray:
    """One of the ints that a variable holds for each thread; evaluated, `array` is [thread, slot]."""
    if isinstance(array, np.ndarray):
        return array[:, np.asarray(slot).ravel()]
    return make_call("element", (array, as_index(slot, "a slot")), array.lo, array.hi)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Index, b: Index) -> Index: ...
@overload
def ceil_div(a: _Elements, b: _Elements | Index) -> _Elements: ...
@overload
def ceil_div(a: Index, b: _Elements) -> _Elements: ...
def ceil_div(a: _Elementwise | Index, b: _Elementwise | Index) -> _Elementwise | Index:
    """`a / b` rounded up."""
    if type(a) is int and type(b) is int:  # the choice of defaults asks this thousands of times
        return -(-a // b)
    if isinstance(a, (Expr, int)) and isinstance(b, (Expr, int)) and bounds(b)[0] >= 0:
        return (a + b - 1) // b  # which keeps a numerator that is not negative, and so is quicker to divide
    if any(isinstance(dtype := getattr(x, "dtype", None), np.dtype) and dtype.kind == "u" for x in (a, b)):
        return operator.floordiv(a, b) + (operator.mod(a, b) != 0)  # an unsigned number has no negative
    return -operator.floordiv(-a, b)


@overload
def all_of(conditions: Iterable[Index]) -> Index: ...
@overload
def all_of(conditions: Iterable[IndexOrArray]) -> IndexOrArray: ...
def all_of(conditions: Iterable[IndexOrArray]) -> IndexOrArray:
    return functools.reduce(operator.and_, conditions, Truth(1))
