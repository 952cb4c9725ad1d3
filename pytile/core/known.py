"""Indices and comparisons whose values were decided while tracing.

Whether `lang.warp_id() == 0` is decided depends on the number of warps, and its meaning must not. A plain int would
give a bool, whose `~` is -1 or -2. So a decided index is a `Known`, which compares to a `Truth`, whose `~` is logical.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np

Method = Callable[["Known | Truth", object], object]
SHIFT_LIMIT = 64  # a shift of an index by this much or more, or by a negative count, moves all its bits out


def _shift_left(x: int, count: int) -> int:
    if isinstance(x, np.ndarray) or isinstance(count, np.ndarray):
        return x << count
    return x << count if 0 <= count < SHIFT_LIMIT else 0


def _shift_right(x: int, count: int) -> int:
    if isinstance(x, np.ndarray) or isinstance(count, np.ndarray):
        return x >> count
    return x >> count if 0 <= count < SHIFT_LIMIT else -int(x < 0)


def _arithmetic(function: Callable[..., object], reflected: bool = False) -> Method:
    def method(self: Known | Truth, other: object) -> object:
        if not isinstance(other, int | float | Truth | np.generic | np.ndarray):
            return NotImplemented
        if isinstance(other, Known | Truth):
            other = int(other)
        result = function(other, int(self)) if reflected else function(int(self), other)
        return Known(result) if type(result) is int else result

    return method


def _comparison(function: Callable[..., object]) -> Method:
    def method(self: Known | Truth, other: object) -> object:
        if isinstance(other, np.ndarray):
            return function(int(self), other)
        if not isinstance(other, int | Real | np.bool_):
            return NotImplemented
        return Truth(function(int(self), int(other) if isinstance(other, Known | Truth) else other))

    return method


def _logical(function: Callable[..., object]) -> Method:
    on_numbers = _arithmetic(function)

    def method(self: Known | Truth, other: object) -> object:
        if isinstance(other, Truth | bool | np.bool_):
            return Truth(function(bool(self), bool(other)))
        # As a bool, so that a boolean array stays a mask and does not turn into indices.
        return function(bool(self), other) if isinstance(other, np.ndarray) else on_numbers(self, other)

    return method


class _Decided:
    """The operators that both kinds share."""

    __slots__ = ()
    __index__: Callable[[], int]

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __lshift__, __rlshift__ = _arithmetic(_shift_left), _arithmetic(_shift_left, reflected=True)
    __rshift__, __rrshift__ = _arithmetic(_shift_right), _arithmetic(_shift_right, reflected=True)
    __and__ = __rand__ = _arithmetic(operator.and_)
    __or__ = __ror__ = _arithmetic(operator.or_)
    __xor__ = __rxor__ = _arithmetic(operator.xor)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> Known:
        return Known(-int(self))

    def __pos__(self) -> Known:
        return Known(int(self))

    def __abs__(self) -> Known:
        return Known(abs(int(self)))


class _DecidedInt(_Decided, int):  # type: ignore[misc]  # its operators take more than int's do
    __slots__ = ()


class _DecidedBool(_Decided):
    __slots__ = ()

    __and__ = __rand__ = _logical(operator.and_)
    __or__ = __ror__ = _logical(operator.or_)
    __xor__ = __rxor__ = _logical(operator.xor)


# To a type checker both kinds are ints, as which they behave, so that either passes for an `Index`.
if TYPE_CHECKING:
    _KnownBase = int
    _TruthBase = int
else:
    _KnownBase = _DecidedInt
    _TruthBase = _DecidedBool


class Known(_KnownBase):
    """An index that has only one value."""

    __slots__ = ()
    __hash__ = int.__hash__


class Truth(_TruthBase):
    """A comparison that has only one value. It is no int, or `True & truth` would be left to int's own operator."""

    __slots__ = ("_value",)
    __array_ufunc__ = None

    def __init__(self, value: object) -> None:
        self._value = 1 if value else 0

    def __invert__(self) -> Truth:
        return Truth(not self._value)

    def __bool__(self) -> bool:
        return self._value == 1

    def __index__(self) -> int:
        return self._value

    def __hash__(self) -> int:
        return self._value

    def __array__(self, dtype: np.dtype[np.generic] | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(bool(self), dtype)

    def __format__(self, specification: str) -> str:
        return format(self._value, specification)

    def __repr__(self) -> str:
        return str(self._value)


Integral.register(Truth)
