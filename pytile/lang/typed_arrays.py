"""The arrays that stand for tiles in a reference.

A reference computes in float64 and rounds nothing. But a shift, a hash or a bit cast depends on the tile's dtype. So
an array remembers that dtype, and integers promote and wrap as a tile's do. Anything else gives plain float64.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TypeAlias, cast

import numpy as np

from pytile.core import bits, dtypes
from pytile.core.dtypes import BOOL, F32, F64, I32, DType, arithmetic_type
from pytile.core.index import Expr
from pytile.lang.promotion import promoted, with_wide_constants
from pytile.lang.recording import StandIn, recorded
from pytile.lang.registers import TileBase
from pytile.lang.trace import in_reference, is_tracing

_SHIFTS = (np.left_shift, np.right_shift)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, *_SHIFTS)
_KEEP_MASKS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.multiply, np.maximum, np.minimum)
_KEEP_INTEGERS = (
    *(np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.power),
    *(np.negative, np.positive, np.absolute, np.maximum, np.minimum, *_BITWISE),
)
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_Update: TypeAlias = Callable[["TypedArray", object], np.ndarray]


def _in_place(ufunc: np.ufunc) -> _Update:
    """As a tile's `+=`, which may widen it."""

    def update(self: "TypedArray", other: object) -> np.ndarray:
        if isinstance(other, StandIn):
            return cast(np.ndarray, ufunc(self, other, out=self))
        result = ufunc(self, other)
        if (result.dtype, result.shape) != (self.dtype, self.shape):
            return cast(np.ndarray, result)
        self[...] = result
        self.element_type = type_in_reference(result)
        return self

    return update


class TypedArray(np.ndarray):
    """Its `dtype` is how it is stored, and its `element_type` that of the tile."""

    element_type: DType | None

    def __array_finalize__(self, source: object) -> None:
        is_alike = isinstance(source, TypedArray) and source.dtype == self.dtype
        self.element_type = cast(TypedArray, source).element_type if is_alike else None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        if any(isinstance(value, StandIn) for value in inputs):
            return NotImplemented
        function = getattr(ufunc, method)
        if options.get("out") is not None:
            options["out"] = tuple(map(_plain, cast(Sequence[object], options["out"])))
        is_explicit = options.get("out") is not None or options.get("dtype") is not None
        is_foreign = any(np.iscomplexobj(cast(np.ndarray, value)) for value in map(_plain, inputs))
        if is_explicit or is_foreign or method not in ("__call__", "reduce", "accumulate"):
            return function(*map(_plain, inputs), **options)
        is_shift = ufunc in _SHIFTS and not isinstance(inputs[0], Integral)
        dtype = type_of_all(inputs[:1] if is_shift else inputs)
        if ufunc in _COMPARISONS:
            operands = [_as_float(value) if dtypes.is_float(dtype) else _plain(value) for value in inputs]
            return _as_mask(function(*operands, **options))
        has_fraction = ufunc is np.power and isinstance(inputs[-1], Integral) and int(inputs[-1]) < 0
        if dtypes.is_float(dtype) or ufunc not in _KEEP_INTEGERS or has_fraction:
            result = function(*map(_as_float, inputs), **options)
            return typed(result, F64) if dtype == F64 and getattr(result, "dtype", None) == F64 else result
        if ufunc in _KEEP_MASKS and all(type_in_reference(value) == BOOL for value in inputs):
            return _as_mask(function(*(np.asarray(value, BOOL) for value in inputs), **options))
        operands = [as_integers(value, dtype) for value in inputs]
        if ufunc in _SHIFTS and len(inputs) == 2:
            counts = np.asarray(inputs[1], F64)
            operands[1] = np.where((counts >= 0) & (counts < 64), counts, 64).astype(dtype)
        if ufunc is np.power:
            function = bits.power
        return typed(np.asarray(function(*operands, **options)).astype(dtype), dtype, _has_float64(inputs))

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if any(issubclass(kind, StandIn) for kind in types):
            return NotImplemented
        args = tuple(args)
        if function is np.where and len(args) == 3:
            condition, *values = args
            dtype = _type_of_choice(values)
            chosen = np.where(np.asarray(condition), *(_as(value, dtype) for value in values))
            return typed(chosen, dtype, _has_float64(values))
        result = super().__array_function__(function, types, args, kwargs)
        if function is np.concatenate:
            return typed(result, _type_of_choice(cast(Sequence[object], args[0])))
        return result

    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))  # type: ignore[assignment]
    __itruediv__, __ifloordiv__ = map(_in_place, (np.divide, np.floor_divide))  # type: ignore[assignment]
    __imod__, __ipow__ = map(_in_place, (np.remainder, np.power))  # type: ignore[assignment]
    __iand__, __ior__, __ixor__ = map(_in_place, _BITWISE[:3])  # type: ignore[assignment]
    __ilshift__, __irshift__ = map(_in_place, (np.left_shift, np.right_shift))  # type: ignore[assignment]

    def astype(self, *args: object, **kwargs: object) -> np.ndarray:
        """A plain array, on which NumPy's own rules hold."""
        return cast(np.ndarray, np.asarray(self).astype(*args, **kwargs))  # type: ignore[call-overload]

    def __divmod__(self, other: object) -> tuple[np.ndarray, np.ndarray]:
        return np.floor_divide(self, cast(np.ndarray, other)), np.remainder(self, cast(np.ndarray, other))

    def __pow__(self, exponent: object) -> np.ndarray:  # type: ignore[override]
        """NumPy's own takes short cuts for some exponents, by how the array is stored."""
        return cast(np.ndarray, np.power(self, cast(np.ndarray, exponent)))


def _plain(value: object) -> object:
    return value.view(np.ndarray) if isinstance(value, TypedArray) else value


def _as_float(value: object) -> object:
    return np.asarray(value, F64) if isinstance(value, TypedArray) else value


def _as_mask(values: object) -> TypedArray:
    """It can index an array, and yet adds up as a tile's mask does."""
    mask = np.asarray(values).view(TypedArray)
    mask.element_type = BOOL
    return mask


def _has_float64(values: Sequence[object]) -> bool:
    return any(isinstance(value, np.ndarray) and value.dtype == F64 for value in values)


def _as(value: object, dtype: DType) -> np.ndarray:
    return np.asarray(value, F64) if dtypes.is_float(dtype) else as_integers(value, arithmetic_type(dtype))


def _type_of_choice(values: Sequence[object]) -> DType:
    """As in `lang.where`, one dtype is kept."""
    found = {type_in_reference(value) for value in values}
    return found.pop() if len(found) == 1 else type_of_all(values)


def type_in_reference(value: object) -> DType:
    """The dtype of the tile that an array or a number stands for."""
    if isinstance(value, TypedArray) and value.element_type is not None:
        # Code that is written for the reference alone may have stored fractions in it.
        held = np.asarray(value)
        if held.dtype != F64 or dtypes.is_float(value.element_type) or np.array_equal(held, np.rint(held)):
            return value.element_type
    if isinstance(value, Integral) and not isinstance(value, bool):
        return I32
    dtype = np.asarray(value).dtype
    return F32 if dtype == F64 and in_reference() else dtype


def type_of_all(values: Sequence[object]) -> DType:
    """As `common_type` is for tiles."""
    types = [type_in_reference(value) for value in values if not isinstance(value, Integral)]
    return promoted(with_wide_constants(types, values))


def as_integers(value: object, dtype: DType) -> np.ndarray:
    """Whole numbers as a plain array of an integer type of 32 or 64 bits, to which they wrap."""
    if isinstance(value, Integral):
        return np.array(dtypes.wrapped(int(value), dtype), dtype)
    array = np.asarray(value)
    return (array if array.dtype.kind in "biu" else array.astype(np.int64)).astype(dtype)


def typed(values: object, dtype: DType, as_float64: bool = False) -> TypedArray:
    """A new array that stands for a tile of `dtype`. Types that compute in int32 may be stored `as_float64`."""
    array = np.asarray(values)
    stored = arithmetic_type(dtype)
    if dtypes.is_float(dtype) or (stored == I32 and (as_float64 or array.dtype == F64)):
        stored = F64
    result = array.astype(stored, order="C").view(TypedArray)
    result.element_type = dtype
    return result


def are_arrays(*values: object) -> bool:
    """Whether a function of these values is to be computed at once, and not traced."""
    return not is_tracing() and not any(isinstance(value, TileBase | Expr) for value in values)


def elements_of(value: object) -> np.ndarray:
    """As a plain array of the tile's own dtype, to which it is rounded."""
    return dtypes.convert(np.asarray(value), type_in_reference(value))


def as_result(elements: np.ndarray) -> np.ndarray:
    """Outside a reference, the functions on bits take and give plain arrays."""
    return typed(elements, elements.dtype) if in_reference() else elements


@recorded
def cast_array(values: object, dtype: DType) -> TypedArray:
    """`cast_tile` in a reference, which rounds to no float type but those that only serve to quantize."""
    is_kept = dtypes.is_float(dtype) and dtype not in (dtypes.E2M1, dtypes.E8M0)
    converted = values if is_kept else dtypes.convert(np.asarray(values), dtype)
    return typed(converted, dtype, as_float64=True)
