"""Interval arithmetic at run time: for each of the IR's functions, bounds on its value from bounds on its operands.

A rule may give bounds that are too wide, and never ones that are too narrow. Where it cannot tell, as when a sum may
wrap, it gives the whole range of the dtype.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from pytile.core.dtypes import BOOL, I64, U64, DType, is_float
from pytile.lang.keys import from_keys, key_of_infinity, key_range, to_keys
from pytile.lang.math import floor, rint
from pytile.lang.selection import maximum, minimum
from pytile.lang.tile import Tile, elementwise, select, with_dtype

# Operands that are no further from 0 cannot overflow int64, in which the bounds are computed.
_LARGEST_SUMMAND = 2**62 - 1
_LARGEST_FACTOR = 2**31
_LARGEST_LEFT_SHIFT = 31


class Interval(NamedTuple):
    """The values of `dtype` whose keys lie from `least` to `greatest`, both included. See keys.py."""

    least: Tile
    greatest: Tile
    dtype: DType


Rule: TypeAlias = Callable[..., Interval]  # of the result's dtype, and then an interval for each operand


def unknown(dtype: DType) -> Interval:
    least, greatest = key_range(dtype)
    return Interval(with_dtype(least, I64), with_dtype(greatest, I64), dtype)


def _either(condition: Tile, a: Interval, b: Interval) -> Interval:
    return Interval(select(condition, a.least, b.least), select(condition, a.greatest, b.greatest), a.dtype)


def _only_if(condition: Tile, a: Interval) -> Interval:
    return _either(condition, a, unknown(a.dtype))


def _lies_in(a: Interval, least: int, greatest: int) -> Tile:
    return (a.least >= least) & (a.greatest <= greatest)


def _all_within(size: int, operands: Sequence[Interval]) -> Tile:
    return functools.reduce(operator.and_, (_lies_in(a, -size, size) for a in operands))


def _is_point(a: Interval) -> Tile:
    return a.least == a.greatest


def _corners(dtype: DType, function: Callable[..., Tile], *operands: Interval) -> Interval:
    """For a function of keys that is monotone in each operand while the others stay as they are."""
    values = [function(*corner) for corner in itertools.product(*((a.least, a.greatest) for a in operands))]
    return Interval(functools.reduce(minimum, values), functools.reduce(maximum, values), dtype)


# ---- What needs only the order of the keys ----


def _truth(always: Tile, sometimes: Tile) -> Interval:
    return Interval(with_dtype(always, I64), with_dtype(sometimes, I64), BOOL)


def _less(dtype: DType, a: Interval, b: Interval) -> Interval:
    return _truth(a.greatest < b.least, a.least < b.greatest)


def _at_most(dtype: DType, a: Interval, b: Interval) -> Interval:
    return _truth(a.greatest <= b.least, a.least <= b.greatest)


def _equal(dtype: DType, a: Interval, b: Interval) -> Interval:
    are_one_point = (a.least == b.greatest) & (a.greatest == b.least)
    overlap = (a.least <= b.greatest) & (b.least <= a.greatest)
    return _truth(are_one_point, overlap)


def _unequal(dtype: DType, a: Interval, b: Interval) -> Interval:
    return _inverted(BOOL, _equal(BOOL, a, b))


def _smaller(dtype: DType, a: Interval, b: Interval) -> Interval:
    return Interval(minimum(a.least, b.least), minimum(a.greatest, b.greatest), dtype)


def _larger(dtype: DType, a: Interval, b: Interval) -> Interval:
    return Interval(maximum(a.least, b.least), maximum(a.greatest, b.greatest), dtype)


def _selected(dtype: DType, condition: Interval, a: Interval, b: Interval) -> Interval:
    both = Interval(minimum(a.least, b.least), maximum(a.greatest, b.greatest), dtype)
    return _either(condition.least == 1, a, _either(condition.greatest == 0, b, both))


def _cast(dtype: DType, a: Interval) -> Interval:
    """Rounding and saturation keep the order."""
    if dtype == BOOL:
        zero = to_keys(with_dtype(0, a.dtype))
        return _unequal(BOOL, a, Interval(zero, zero, a.dtype))
    if is_float(dtype) and dtype.itemsize < 4 and is_float(a.dtype):
        a = _before_rounding(a)
    return _corners(dtype, lambda keys: to_keys(with_dtype(from_keys(keys, a.dtype), dtype)), a)


# ---- Integers and bools ----


def _unless_wrapped(result: Interval, operands: Sequence[Interval], largest_operand: int) -> Interval:
    fits = _lies_in(result, *key_range(result.dtype))
    return _only_if(fits & _all_within(largest_operand, operands), result)


def _sum(dtype: DType, a: Interval, b: Interval) -> Interval:
    return _unless_wrapped(Interval(a.least + b.least, a.greatest + b.greatest, dtype), [a, b], _LARGEST_SUMMAND)


def _difference(dtype: DType, a: Interval, b: Interval) -> Interval:
    return _unless_wrapped(Interval(a.least - b.greatest, a.greatest - b.least, dtype), [a, b], _LARGEST_SUMMAND)


def _product(dtype: DType, a: Interval, b: Interval) -> Interval:
    return _unless_wrapped(_corners(dtype, operator.mul, a, b), [a, b], _LARGEST_FACTOR)


def _negative(dtype: DType, a: Interval) -> Interval:
    return Interval(-a.greatest, -a.least, dtype)


def _magnitude(dtype: DType, a: Interval) -> Interval:
    return Interval(maximum(maximum(a.least, -a.greatest), 0), maximum(-a.least, a.greatest), dtype)


def _quotient(dtype: DType, a: Interval, b: Interval) -> Interval:
    return _only_if(b.least > 0, _corners(dtype, operator.floordiv, a, b))


def _remainder(dtype: DType, a: Interval, b: Interval) -> Interval:
    """It is monotone for as long as the quotient stays the same."""
    has_one_quotient = _is_point(_corners(dtype, operator.floordiv, a, b))
    any_remainder = Interval(with_dtype(0, I64), b.greatest - 1, dtype)
    return _only_if(b.least > 0, _either(has_one_quotient, _corners(dtype, operator.mod, a, b), any_remainder))


def _shifted_right(dtype: DType, a: Interval, count: Interval) -> Interval:
    return _only_if(count.least >= 0, _corners(dtype, operator.rshift, a, count))


def _shifted_left(dtype: DType, a: Interval, count: Interval) -> Interval:
    shifted = _unless_wrapped(_corners(dtype, operator.lshift, a, count), [a], _LARGEST_FACTOR)
    return _only_if(_lies_in(count, 0, _LARGEST_LEFT_SHIFT), shifted)


def _inverted(dtype: DType, a: Interval) -> Interval:
    """Inverting the bits mirrors the dtype's range."""
    mirror = sum(key_range(dtype))
    return Interval(mirror - a.greatest, mirror - a.least, dtype)


def _bitwise(of_truths: Rule) -> Rule:
    """The rule holds for operands that are 0 or 1."""

    def rule(dtype: DType, a: Interval, b: Interval) -> Interval:
        result = of_truths(dtype, a, b)._replace(dtype=dtype)
        return result if dtype == BOOL else _only_if(_lies_in(a, 0, 1) & _lies_in(b, 0, 1), result)

    return rule


# ---- Floats ----


def _before_rounding(a: Interval) -> Interval:
    """A GPU may fuse a product with what uses it, which then sees a value up to the next float on either side."""
    infinity = key_of_infinity(a.dtype)
    return Interval(maximum(a.least - 1, -infinity), minimum(a.greatest + 1, infinity), a.dtype)


def _monotone(function: Callable[..., Tile], dtype: DType, *operands: Interval) -> Interval:
    """For a function that is correctly rounded. An infinite operand could make a NaN anywhere between the corners."""

    def of_keys(*corner: Tile) -> Tile:
        return to_keys(function(*(from_keys(keys, dtype) for keys in corner)))

    return _only_if(_all_within(key_of_infinity(dtype) - 1, operands), _corners(dtype, of_keys, *operands))


def _float_quotient(dtype: DType, a: Interval, b: Interval) -> Interval:
    def divide(x: Tile, y: Tile) -> Tile:
        return elementwise("div", dtype, x, y)  # `/` would heed lang.fast_division

    return _only_if((b.least > 0) | (b.greatest < 0), _monotone(divide, dtype, a, b))


# ---- The tables ----

_FOR_ANY_TYPE: dict[str, Rule] = {
    "cast": _cast,
    "select": _selected,
    "min": _smaller,
    "max": _larger,
    "lt": _less,
    "le": _at_most,
    "eq": _equal,
    "ne": _unequal,
}
_FOR_INTEGERS: dict[str, Rule] = {
    **_FOR_ANY_TYPE,
    "add": _sum,
    "sub": _difference,
    "mul": _product,
    "neg": lambda dtype, a: _unless_wrapped(_negative(dtype, a), [a], _LARGEST_SUMMAND),
    "abs": lambda dtype, a: _unless_wrapped(_magnitude(dtype, a), [a], _LARGEST_SUMMAND),
    "floordiv": _quotient,
    "mod": _remainder,
    "shift_right": _shifted_right,
    "shift_left": _shifted_left,
    "and": _bitwise(_smaller),
    "or": _bitwise(_larger),
    "xor": _bitwise(_unequal),
    "not": _inverted,
}
_FOR_FLOATS: dict[str, Rule] = {
    **_FOR_ANY_TYPE,
    "add": lambda dtype, a, b: _monotone(operator.add, dtype, _before_rounding(a), _before_rounding(b)),
    "sub": lambda dtype, a, b: _monotone(operator.sub, dtype, _before_rounding(a), _before_rounding(b)),
    "mul": functools.partial(_monotone, operator.mul),
    "div": _float_quotient,
    "neg": _negative,
    "abs": _magnitude,
    "floor": functools.partial(_monotone, floor),
    "rint": functools.partial(_monotone, rint),
}


def _rules_for(dtype: DType) -> dict[str, Rule]:
    if is_float(dtype):
        return _FOR_FLOATS
    return _FOR_ANY_TYPE if dtype == U64 else _FOR_INTEGERS


def has_rule(function: str, operand_type: DType) -> bool:
    return function in _rules_for(operand_type)


def bounds_of(function: str, dtype: DType, operands: Sequence[Interval]) -> Interval:
    """Bounds on a function that has a rule. One interval that is given twice stands for one value."""
    operand_type = operands[-1].dtype  # the first may be a condition
    rules = _rules_for(operand_type)
    given = operands
    if function == "mul" and operands[0] is operands[1]:  # a square is not negative
        given = [rules["abs"](dtype, operands[0])] * 2
    result = rules[function](dtype, *given)
    if not is_float(operand_type) or function == "select":
        return result
    has_no_nan = _all_within(key_of_infinity(operand_type), operands)
    return _only_if(has_no_nan, result)
