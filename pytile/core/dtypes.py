"""Element types, and conversions between them as the generated code does them."""

import functools
from collections.abc import Iterable
from typing import TypeAlias

import ml_dtypes
import numpy as np

from pytile.core.errors import SpecError

DType = np.dtype[np.generic]
# How a user may spell one. PyTorch's dtypes are accepted too, but naming them here would import it.
DTypeLike: TypeAlias = DType | type | str

BOOL, U8, I8, I32 = (np.dtype(name) for name in ("bool", "uint8", "int8", "int32"))
I16, U16, U32, I64, U64 = (np.dtype(name) for name in ("int16", "uint16", "uint32", "int64", "uint64"))
F16, F32, F64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E4M3_FNUZ, E5M2_FNUZ = np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)  # a power of two, with no sign and no zero
# In arrays and in registers, each of these takes the low half of a byte.
I4, U4, E2M1 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4), np.dtype(ml_dtypes.float4_e2m1fn)

FLOAT8 = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)  # those that matrix instructions take
FLOATS = (F16, BF16, F32, F64, *FLOAT8, E8M0, E2M1)
SIGNED = (I4, I8, I16, I32, I64)
UNSIGNED = (U4, U8, U16, U32, U64)
INTEGERS = (*SIGNED, *UNSIGNED)
ELEMENT_TYPES = (*FLOATS, BOOL, *INTEGERS)
# A reference gets arrays of these types as float64, and the others as they are.
FLOAT64_IN_REFERENCE = (F16, BF16, F32, F64, *FLOAT8, BOOL, U8, I8, I32)
PRECISIONS = ("exact", "tf32")  # of a product of fp32 matrices
ROUNDINGS = ("nearest_even", "truncate")


def as_dtype(value: object, what: str = "dtype") -> DType:
    """Accepts whatever NumPy does, and PyTorch's dtypes."""
    name = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
    try:
        if name is not None:
            return np.dtype(name)  # type: ignore[call-overload]  # NumPy is the judge of it
    except (TypeError, ValueError):
        pass
    raise SpecError(f"{what}={value!r} is not a dtype; pass one such as numpy.float16 or pytile.bfloat16.")


def element_type(value: object, what: str = "dtype") -> DType:
    """A dtype that a tile can hold."""
    dtype = as_dtype(value, what)
    if dtype not in ELEMENT_TYPES:
        raise SpecError(f"{what} is {dtype}, which kernels cannot hold; use one of {names(ELEMENT_TYPES)}.")
    return dtype


def names(dtypes: Iterable[DType]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def arithmetic_type(dtype: DType) -> DType:
    """The type in which sums and products of `dtype` are computed."""
    if dtype in (F64, U32, I64, U64):
        return dtype
    return F32 if is_float(dtype) else I32


def bit_count(dtype: DType) -> int:
    """The bits that carry an element's value."""
    if dtype == BOOL:
        return 1
    return 4 if dtype in (I4, U4, E2M1) else 8 * dtype.itemsize


@functools.cache
def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    count = 1 << bit_count(dtype)
    return (-count // 2, count // 2 - 1) if dtype in SIGNED else (0, count - 1)


def wrapped(value: int, dtype: DType) -> int:
    """The value of an integer type that has the same low bits."""
    least, greatest = integer_range(dtype)
    return (value - least) % (greatest - least + 1) + least


def bits_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


@functools.cache
def _float32_table(dtype: DType) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        codes = np.arange(256**dtype.itemsize) % 2 ** bit_count(dtype)
        return codes.astype(bits_type(dtype)).view(dtype).astype(F32)


_BEYOND_TF32 = np.uint32(0x1FFF)  # the 13 bits of fp32's mantissa that tf32 lacks


def truncated_to_tf32(values: np.ndarray) -> np.ndarray:
    """What a tf32 instruction sees of these fp32 values."""
    return (values.view(np.uint32) & ~_BEYOND_TF32).view(F32)


def rounded_to_tf32(values: np.ndarray) -> np.ndarray:
    """The nearest fp32 values that have only 10 bits of mantissa, ties to even."""
    bits = values.view(np.uint32)
    rounded = truncated_to_tf32(bits + (_BEYOND_TF32 >> 1) + (bits >> 13 & 1))
    return np.where(np.isnan(values), np.float32("nan"), rounded)


def _saturated(values: np.ndarray, dtype: DType) -> np.ndarray:
    """To an integer type. No integer goes through a float, which would lose the low ones of 64 bits."""
    least, greatest = integer_range(dtype)
    between = arithmetic_type(dtype)
    if values.dtype.kind in "iu":
        limits = np.iinfo(values.dtype.name)
        return np.clip(values, max(least, limits.min), min(greatest, limits.max)).astype(between).astype(dtype)
    whole = np.nan_to_num(np.rint(values.astype(F64)))
    is_too_large = whole >= float(greatest + 1)  # a power of two, which a float holds exactly
    within = np.where(is_too_large, 0, np.maximum(whole, float(least))).astype(between)
    return np.where(is_too_large, np.array(greatest, between), within).astype(dtype)


def convert(values: np.ndarray, dtype: DType, rounding: str = "nearest_even") -> np.ndarray:
    """Rounds to nearest even; only bfloat16 can truncate instead.

    Integers, and floats of 8 bits or fewer, saturate. NaN becomes 0 in a type that has none.
    """
    source = values.dtype
    if source == dtype:
        return values
    if is_float(source) and source.itemsize < 4:
        # A table is several times faster than NumPy's own conversion from float16.
        return convert(_float32_table(source).take(values.view(bits_type(source))), dtype, rounding)
    if source in (I4, U4):
        values = values.astype(I32)
    with np.errstate(all="ignore"):
        if dtype in (BOOL, F32, F64):
            return values.astype(dtype)
        if not is_float(dtype):
            return _saturated(values, dtype)
        values = values.astype(F32, copy=False)
        if dtype == E2M1:
            values = np.nan_to_num(values)
        if dtype.itemsize == 1:
            limits = ml_dtypes.finfo(dtype)
            return np.clip(values, np.float32(limits.min), np.float32(limits.max)).astype(dtype)
        if rounding == "truncate" and dtype == BF16:
            quieted = np.where(np.isnan(values), np.float32("nan"), values)
            return (quieted.view(np.uint32) >> 16).astype(np.uint16).view(dtype)
        return values.astype(dtype)
