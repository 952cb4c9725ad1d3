"""Tiles: blocks of values spread over threads' registers, with NumPy's operators."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from types import EllipsisType
from typing import NoReturn, TypeAlias, cast, overload

import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import BF16, BOOL, F16, F32, F64, I4, I32, I64, U4, U32, U64, DType, DTypeLike, arithmetic_type
from pytile.core.index import Expr, Index, as_index, bounds, fits_int32, maximum, minimum, refuse_inverted_bool
from pytile.core.known import Known, Truth
from pytile.core.origin import is_built_in, refuse
from pytile.ir.values import Constant, Operand, Scalar
from pytile.lang.control import in_32_bits
from pytile.lang.placement import default_distribution
from pytile.lang.promotion import as_truth_if, common_type, float_type, is_truth, type_of
from pytile.lang.recording import current_tape, recorded
from pytile.lang.registers import TileBase, compute_step, own_element, register_of, view_as, widen
from pytile.lang.trace import in_reference, is_tracing, kernel
from pytile.lang.typed_arrays import cast_array
from pytile.layout.distribution import TileDistribution, reshaped

_FLOAT_ONLY = ("div", "sqrt", "floor", "rint", "exp2", "log2", "reciprocal", "sin", "cos")
_BITWISE = ("and", "or", "xor", "not")
_SHIFTS = ("shift_left", "shift_right")
_COMPARISONS = ("lt", "le", "eq", "ne")
_LARGEST_MULTIPLIED_POWER = 16
# For each ufunc that NumPy calls for `number <operator> tile`, the tile's method that means the same.
_REFLECTED_UFUNCS = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "floor_divide": "__rfloordiv__",
    "remainder": "__rmod__",
    "power": "__rpow__",
    "less": "__gt__",
    "greater": "__lt__",
    "less_equal": "__ge__",
    "greater_equal": "__le__",
    "equal": "__eq__",
    "not_equal": "__ne__",
    "bitwise_and": "__rand__",
    "bitwise_or": "__ror__",
    "bitwise_xor": "__rxor__",
    "left_shift": "__rlshift__",
    "right_shift": "__rrshift__",
}


def _has_own_operators(value: object) -> bool:
    """NumPy's sign by which an operand asks to be left to its reflected methods. Indices mean only NumPy by it."""
    return getattr(value, "__array_ufunc__", True) is None and not isinstance(value, Expr | Known | Truth)


def _operator(function: str) -> Callable[[Tile, Value], Tile]:
    return lambda self, other: NotImplemented if _has_own_operators(other) else arithmetic(function, self, other)


def _reflected(function: str) -> Callable[[Tile, Value], Tile]:
    return lambda self, other: arithmetic(function, other, self)


def _in_place(operate: Callable[[Tile, Value], Tile]) -> Callable[[Tile, Value], Tile]:
    def update(self: Tile, other: Value) -> Tile:
        if _has_own_operators(other):
            return NotImplemented
        result = operate(self, other)
        if (result.dtype, result.shape) == (self.dtype, self.shape):
            self.assign(result)
        else:
            widen(self, result)
        return self

    return update


def _not_offered(what: str, advice: str) -> Callable[..., NoReturn]:
    return lambda self, *_: refuse(f"a tile has no {what}; {advice}.")


class Tile(TileBase):
    """Arithmetic has 32 bits, or 64 if a tile has; see docs/numbers.md. A tile of shape () is a run-time scalar."""

    @property
    def T(self) -> Tile:
        """The transpose, which shares this tile's registers."""
        return view_as(self, self.distribution.transposed()) if self.distribution else self

    def assign(self, value: Value) -> None:
        """Overwrites the tile, converting to its dtype. This is how a run-time loop carries a value."""
        _compute(self, "copy", [_converted(value, self.dtype)])
        kernel().assigned[self] = value
        if not is_truth(value):
            kernel().truths.discard(register_of(self))

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shift_left"), _reflected("shift_left")
    __rshift__, __rrshift__ = _operator("shift_right"), _reflected("shift_right")
    __rpow__ = _reflected("pow")

    def __hash__(self) -> int:
        if is_tracing() and kernel().refuses_lookups and not is_built_in(sys._getframe(1)):
            refuse(
                "a tile's values are known only when the kernel runs, so a set or a dict cannot look one up; write "
                "`(x == 0) | (x == 1)`, lang.where, or an array that it indexes."
            )
        return object.__hash__(self)

    def __pow__(self, exponent: Value) -> Tile:
        if not isinstance(exponent, Real):
            return arithmetic("pow", self, exponent)
        if exponent == 0.5:
            return arithmetic("sqrt", self)
        is_integer = isinstance(exponent, Integral)
        if exponent not in range(1, _LARGEST_MULTIPLIED_POWER + 1):
            gives_fraction = is_integer and exponent < 0
            return arithmetic("pow", self, float(exponent) if gives_fraction else exponent)
        base = self if is_integer else with_dtype(self, float_type(self))
        product = base * 1  # a new tile, of the type that arithmetic gives
        for _ in range(int(float(exponent)) - 1):
            product = product * base
        return product

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, (__add__, __sub__, __mul__, __truediv__))
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, (__floordiv__, __mod__, __pow__))
    __iand__, __ior__, __ixor__ = map(_in_place, (__and__, __or__, __xor__))
    __ilshift__, __irshift__ = map(_in_place, (__lshift__, __rshift__))
    __matmul__ = __rmatmul__ = _not_offered("`@`", "multiply matrices with lang.BlockGemm")
    __setitem__ = _not_offered("items to set", "write `tile.assign(lang.where(condition, value, tile))`")
    __round__ = __trunc__ = _not_offered("`round`", "write lang.rint, lang.floor or lang.ceil")

    def __divmod__(self, other: Value) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: Value) -> tuple[Tile, Tile]:
        return other // self, other % self

    def __neg__(self) -> Tile:
        return arithmetic("neg", self)

    def __pos__(self) -> Tile:
        return _copied(self)

    def __copy__(self) -> Tile:
        return _copied(self)

    def __deepcopy__(self, memo: object) -> Tile:
        return _copied(self)

    def __abs__(self) -> Tile:
        return arithmetic("abs", self)

    def __invert__(self) -> Tile:
        return arithmetic("not", with_dtype(self, BOOL) if is_truth(self) else self)

    def __bool__(self) -> NoReturn:
        refuse(
            "a tile's values are known only when the kernel runs, so Python cannot branch on them (`if`, `and`, `or`, "
            "`max`, `min`); write lang.where(condition, a, b), `&`, `|`, lang.maximum or lang.minimum."
        )

    def _not_python(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(
            "a tile lives in GPU registers, so NumPy, `math`, indexing and Python loops cannot read it; use the "
            "functions of pytile.lang (lang.exp, lang.where, lang.slice_tile, ...), or lang.debug(print, tile) to look."
        )

    __array__ = __array_function__ = __float__ = __index__ = __iter__ = _not_python

    def __getitem__(self, key: slice | tuple[slice | EllipsisType | None, ...] | None) -> Tile:
        """Only `:`, `...` and None, as in `tile[:, None]`. The result shares this tile's registers."""
        given = key if isinstance(key, tuple) else (key,)
        others = [slice(None)] * (len(self.shape) - sum(isinstance(entry, slice) for entry in given))
        entries = [each for entry in given for each in (others if entry is ... else [entry])]
        kept = [entry for entry in entries if entry is not None]
        are_whole = all(isinstance(entry, slice) and entry == slice(None) for entry in kept)
        if self.distribution is None or len(kept) != len(self.shape) or not are_whole:
            self._not_python()
        axes = iter(range(len(kept)))
        return view_as(self, reshaped(self.distribution, [None if entry is None else next(axes) for entry in entries]))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> Tile:
        """NumPy routes `np.float32(2) * tile` here."""
        if method == "__call__" and not kwargs and ufunc.__name__ in _REFLECTED_UFUNCS and inputs[1] is self:
            return getattr(self, _REFLECTED_UFUNCS[ufunc.__name__])(inputs[0])
        self._not_python()

    def __repr__(self) -> str:
        return f"Tile(shape={self.shape}, dtype={self.dtype})"


Value: TypeAlias = Tile | Index | float  # what combines with a tile
ValueOrArray: TypeAlias = Value | np.ndarray  # for `reference`, an array stands in for a tile


def as_value(value: ValueOrArray) -> Value:
    """While a kernel is traced, an array with no axes serves as a number, and `type_of` refuses any other."""
    return cast(Value, value)


def _compute(result: Tile, function: str, values: Sequence[Tile | Operand]) -> Tile:
    operands = [own_element(value, result.distribution) if isinstance(value, Tile) else value for value in values]
    views_of_result = (tile for tile in values if isinstance(tile, Tile) and register_of(tile) is register_of(result))
    if any(view.distribution != result.distribution for view in views_of_result):
        # Slots would be overwritten before they are read.
        temporary = _compute(Tile(result.dtype, result.distribution), function, values)
        return _compute(result, "copy", [temporary])
    compute_step(result, function, operands)
    if tape := current_tape():
        tape.note_step(function, values, result)
    return result


def largest_distribution(values: Sequence[object]) -> TileDistribution | None:
    """That of the tile to which the other values broadcast."""
    layouts = [value.distribution for value in values if isinstance(value, Tile) and value.distribution]
    return max(layouts, key=lambda layout: (math.prod(layout.lengths), len(layout.lengths)), default=None)


def elementwise(function: str, dtype: DType, *values: Tile | Operand) -> Tile:
    """A new tile, laid out as the largest of the values, which have the types that the IR's function takes."""
    return _compute(Tile(dtype, largest_distribution(values)), function, values)


def _copied(tile: Tile) -> Tile:
    kernel().op_count -= 2  # compilers drop it, so it does not count towards the limit
    return elementwise("copy", tile.dtype, tile)


def _may_leave(value: object, dtype: DType) -> bool:
    """Whether it is an index or a whole number that the integer type may not hold."""
    if not isinstance(value, Expr | Integral):
        return False
    (lo, hi), (least, greatest) = bounds(as_index(value, "an operand")), dtypes.integer_range(dtype)
    return lo < least or hi > greatest


def _saturated(index: Index, dtype: DType) -> Index:
    """The nearest value that the integer type holds. No index has more than 64 bits, its sign included."""
    least, greatest = dtypes.integer_range(dtype)
    if not isinstance(index, Expr) or dtype.itemsize < 8:
        return minimum(maximum(index, least), greatest)
    return maximum(index, 0) if dtype == U64 else index


def _operand(index: Index, dtype: DType = I32) -> Tile | Operand:
    """The low bits of an index, as an integer type of 32 or 64."""
    if not isinstance(index, Expr):
        return Constant(dtypes.wrapped(index, dtype), dtype)
    if dtype == U32:
        return elementwise("bitcast", U32, elementwise("copy", I32, index))
    return index if dtype == I32 else elementwise("from_index", dtype, index)


def _from_index(value: Expr, dtype: DType) -> Tile | Operand:
    """An index that int32 may not hold goes to a float directly, and to an integer it saturates."""
    index = as_index(value, "an operand")
    if not fits_int32(index) and dtypes.is_float(dtype):
        return with_dtype(elementwise("from_index", arithmetic_type(dtype), cast(Expr, index)), dtype)
    between = I32 if dtypes.is_float(dtype) else arithmetic_type(dtype)
    if _may_leave(index, between):
        index = _saturated(index, between)
    operand = _operand(index, between)
    return operand if dtype == between else with_dtype(elementwise("copy", I32, operand), dtype)


def _converted(value: Value, dtype: DType) -> Tile | Operand:
    """A value as an operand of the given type."""
    source = type_of(value)
    if isinstance(value, Expr):
        return _from_index(value, dtype)
    if isinstance(value, Tile):
        return with_dtype(value, dtype)
    if source != F32 and dtype in (I32, U32, I64, U64):
        if _may_leave(int(value), dtype):
            refuse(
                f"the constant {value} does not fit in {dtype}; write it as a float, or cast the tile to a wider type."
            )
        return Constant(int(value), dtype)
    number = dtypes.convert(np.asarray(float(value)), dtype)
    return Constant(number.astype(F64).item() if dtypes.is_float(dtype) else int(number), dtype)


def _low_bits(value: Value, function: str, dtype: DType) -> Tile | Operand:
    """An operand of an integer operation that wraps. A hash may mean that; an offset that is added does not."""
    is_sum = function in ("add", "sub")
    if isinstance(value, Expr):
        index = as_index(value, "an operand")
        is_offset = is_sum and dtype == I32 and not fits_int32(index)
        return _operand(in_32_bits(index, "tile") if is_offset else index, dtype)
    is_mask = isinstance(value, Integral) and function in _BITWISE  # as in `tile & 0xFFFF0000`
    if is_mask or (isinstance(value, Known) and not (is_sum and dtype == I32)):
        return _operand(int(cast(int, value)), dtype)
    return _converted(value, dtype)


def low_bits_as(value: Value, dtype: DType) -> Tile:
    """An integer, wrapped to an integer type of 32 or 64 bits."""
    if not isinstance(value, Tile):
        operand = _operand(as_index(value, "an operand"), dtype)
        return operand if isinstance(operand, Tile) else elementwise("copy", dtype, operand)
    if value.dtype.itemsize > dtype.itemsize:
        value = with_dtype(value & 0xFFFFFFFF, U32)
    elif value.dtype.itemsize < dtype.itemsize:
        value = with_dtype(value, I32 if dtype.itemsize == 4 else I64)
    return value if value.dtype == dtype else elementwise("bitcast", dtype, value)


def _compared_beyond(function: str, dtype: DType, a: Value, b: Value) -> Tile:
    """Compares an integer tile with an index or a number that its type may not hold."""
    is_left = _may_leave(a, dtype)
    index = as_index(a if is_left else b, "an operand")
    nearest = _saturated(index, dtype)
    operands = [_converted(value, dtype) for value in ((nearest, b) if is_left else (a, nearest))]
    within = elementwise(function, BOOL, *operands)
    # Beyond the type's range, the index compares with each element as it does with 0.
    beyond = getattr(operator, function)(*((index, 0) if is_left else (0, index)))
    return select(nearest == index, within, beyond)


def _divided_beyond(function: str, dtype: DType, a: Expr | Known, b: Value) -> Tile:
    """Divides an index by an integer tile whose type may not hold it. The result saturates."""
    if dtype != U64:
        return with_dtype(elementwise(function, I64, _converted(a, I64), _converted(b, I64)), dtype)
    divisor = with_dtype(b, U64)
    if function == "floordiv":
        return with_dtype(maximum(a, 0), U64) // divisor
    rest = with_dtype(abs(a), U64) % divisor
    return select(a < 0, (divisor - rest) % divisor, rest)


def _may_pass_uint32(value: Value) -> bool:
    return isinstance(value, Expr | Known) and bounds(value)[1] >= 2**32


def _shift_count(count: Value, dtype: DType) -> Value:
    """All counts that are negative, or too large, mean the same. So one that the type may not hold becomes 64."""
    if not _may_leave(count, dtype):
        return count
    index = as_index(count, "a shift's count")
    return minimum(maximum(index, 0) + 64 * (index < 0), 64)


def _integer_type(values: Sequence[Value]) -> DType:
    dtype = common_type(*values)
    if dtypes.is_float(dtype):
        refuse(
            "`&`, `|`, `^`, `~`, `<<` and `>>` take comparisons or integers, not floats; mind that `&` binds tighter "
            "than `<`. lang.bitcast gives a float's bits."
        )
    return dtype


def _bitwise(function: str, values: Sequence[Value]) -> Tile:
    dtype = _integer_type(values)
    types = {type_of(value) for value in values}
    if function != "and" and BOOL in types:
        for value in values:
            refuse_inverted_bool(value)
    if types == {BOOL}:
        return elementwise(function, BOOL, *(_converted(value, BOOL) for value in values))
    return elementwise(function, dtype, *(_low_bits(value, function, dtype) for value in values))


def _shifted(function: str, value: Value, count: Value) -> Tile:
    count_type = _integer_type([count])
    dtype = _integer_type([value] if isinstance(value, Tile) else [value, count])
    if isinstance(count, Tile) and count_type != dtype:
        count = with_dtype(select(count < 0, 64, arithmetic("min", count, 64)), dtype)
    if function == "shift_right" and isinstance(value, Expr | Known) and _may_leave(value, dtype):
        # The index's high bits come down, so all of them count. The result saturates.
        return with_dtype(_shifted(function, with_dtype(value, I64), with_dtype(count, I64)), dtype)
    return elementwise(
        function, dtype, _low_bits(value, function, dtype), _converted(_shift_count(count, dtype), dtype)
    )


@recorded
def div(a: Tile, b: Tile) -> Tile:
    """By the reciprocal. The name gives it the slopes of a division; those of its two steps would overflow sooner."""
    return a * arithmetic("reciprocal", b)


def _fast_quotient(a: Value, b: Value) -> Tile:
    """In fp32. A constant whose reciprocal is no normal number keeps the exact division."""
    if isinstance(b, Tile | Expr):
        return div(with_dtype(a, F32), with_dtype(b, F32))
    limits = np.finfo(F32)
    if b != 0 and float(limits.tiny) <= abs(1 / float(b)) <= float(limits.max):
        return arithmetic("mul", a, 1 / float(b))
    return elementwise("div", F32, _converted(a, F32), _converted(b, F32))


def arithmetic(function: str, *values: Value) -> Tile:
    """One of the IR's functions, of values that are first promoted to one type."""
    keeps_truth = function in ("mul", "max", "min", "and", "or", "xor") and all(map(is_truth, values))
    return as_truth_if(keeps_truth, _promoted_arithmetic(function, values))


def _promoted_arithmetic(function: str, values: Sequence[Value]) -> Tile:
    if function in _BITWISE:
        return _bitwise(function, values)
    if function in _SHIFTS:
        return _shifted(function, *values)
    dtype = float_type(*values) if function in _FLOAT_ONLY else common_type(*values)
    if (
        function == "div"
        and dtype == F32
        and is_tracing()
        and kernel().divides_fast
        and dtypes.is_float(type_of(values[0]))
    ):
        return _fast_quotient(*values)
    if not dtypes.is_float(dtype):
        first = values[0]
        if function in ("add", "sub", "mul", "mul_hi"):
            return elementwise(function, dtype, *(_low_bits(value, function, dtype) for value in values))
        if function in _COMPARISONS and any(_may_leave(value, dtype) for value in values):
            return _compared_beyond(function, dtype, *values)
        if function in ("floordiv", "mod") and isinstance(first, Expr | Known) and _may_leave(first, dtype):
            return _divided_beyond(function, dtype, first, values[1])
        if function in ("floordiv", "mod") and dtype == U32 and _may_pass_uint32(values[1]):
            return with_dtype(arithmetic(function, with_dtype(first, I64), values[1]), U32)
    result = BOOL if function in _COMPARISONS else dtype
    return elementwise(function, result, *(_converted(value, dtype) for value in values))


def select(condition: Value, a: Value, b: Value) -> Tile:
    """`a` or `b`. If they have one dtype it is kept, unless both are mere numbers."""
    has_tile = isinstance(a, Tile) or isinstance(b, Tile)
    keeps_dtype = type_of(a) == type_of(b) and (has_tile or type_of(a) == BOOL)
    dtype = type_of(a) if keeps_dtype else common_type(a, b)
    return elementwise("select", dtype, _converted(condition, BOOL), _converted(a, dtype), _converted(b, dtype))


@overload
def cast_tile(tile: Value, dtype: DTypeLike, rounding: str = ...) -> Tile: ...
@overload
def cast_tile(tile: np.ndarray, dtype: DTypeLike, rounding: str = ...) -> np.ndarray: ...
def cast_tile(tile: ValueOrArray, dtype: DTypeLike, rounding: str = "nearest_even") -> ValueOrArray:
    """A new tile from a tile, an index or a number. Integers and the smallest floats saturate; bf16 can "truncate"."""
    dtype = dtypes.element_type(dtype)
    if rounding not in dtypes.ROUNDINGS or (rounding == "truncate" and dtype != BF16):
        refuse(f"rounding={rounding!r} to {dtype} is not offered; use 'nearest_even', or 'truncate' to bfloat16.")
    if in_reference():
        return cast_array(tile, dtype)
    result = with_dtype(as_value(tile), dtype, rounding)
    return _copied(result) if result is tile else result


def _as_scalar_tile(value: Expr | float, dtype: DType) -> Tile:
    """An index or a number on its way to `dtype`, in a type that loses nothing which `dtype` could hold."""
    is_integer = arithmetic_type(type_of(value)) == I32
    between = arithmetic_type(dtype) if dtypes.is_float(dtype) or is_integer or dtype.itemsize >= 4 else F32
    operand = _converted(value, between)
    return operand if isinstance(operand, Tile) else elementwise("copy", between, operand)


def with_dtype(value: Value, dtype: DType, rounding: str = "nearest_even") -> Tile:
    """As `cast_tile`, but a tile that has the dtype already is not copied."""
    tile = value if isinstance(value, Tile) else _as_scalar_tile(value, dtype)
    if tile.dtype == dtype:
        return tile
    if tile.dtype in (I4, U4) and dtype in (F16, BF16):  # which is exact, and quicker in pairs
        return elementwise("cast", dtype, tile)
    # Other types of under 4 bytes convert only to and from their arithmetic type, but for bool, which any type gives.
    if tile.dtype.itemsize < 4 and arithmetic_type(tile.dtype) != dtype:
        tile = elementwise("cast", arithmetic_type(tile.dtype), tile)
    if dtype.itemsize < 4 and dtype != BOOL and arithmetic_type(dtype) != tile.dtype:
        tile = elementwise("cast", arithmetic_type(dtype), tile)
    return elementwise("truncate" if rounding == "truncate" else "cast", dtype, tile)


# What an index becomes when it meets a float. `core` lies below this layer, and cannot make a tile itself.
Expr.as_float_tile = staticmethod(lambda index: with_dtype(index, F32) if is_tracing() else None)


def make_tile(
    layout: TileDistribution | Sequence[int], dtype: DTypeLike = F32, fill: Value | None = None, name: str = "t"
) -> Tile:
    """A tile to `assign` to, with a distribution or just a shape: uninitialised, or holding `fill`. () is a scalar."""
    distribution = None
    if isinstance(layout, TileDistribution):
        distribution = layout
    elif layout:
        distribution = default_distribution(layout)
    tile = Tile(dtypes.element_type(dtype), distribution, name)
    if fill is not None:
        tile.assign(fill)
    return tile


def scalar_tile(scalar: Scalar) -> Tile:
    """A tile of shape (), from a number that is passed at launch."""
    return compute_step(Tile(scalar.dtype, None, scalar.name), "copy", [scalar])


def index_tile(distribution: TileDistribution, value: Index) -> Tile:
    """An int32 tile of an index that may depend on `own_coordinates`."""
    return _compute(Tile(I32, distribution, "index"), "copy", [_operand(as_index(value, "an index"))])
