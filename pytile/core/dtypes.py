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
F16, F32, F64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E4M3_FNUZ, E5M2_FNUZ = np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz)

FLOAT8 = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)
FLOATS = (F16, BF16, F32, F64, *FLOAT8)
ELEMENT_TYPES = (*FLOATS, BOOL, U8, I8, I32)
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
    return F64 if dtype == F64 else F32 if is_float(dtype) else I32


def bits_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


@functools.cache
def _float32_table(dtype: DType) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=bits_type(dtype)).view(dtype).astype(F32)


_BEYOND_TF32 = np.uint32(0x1FFF)  # the 13 bits of fp32's mantissa that tf32 lacks


def truncated_to_tf32(values: np.ndarray) -> np.ndarray:
    """What a tf32 instruction sees of these fp32 values."""
    return (values.view(np.uint32) & ~_BEYOND_TF32).view(F32)


def rounded_to_tf32(values: np.ndarray) -> np.ndarray:
    """The nearest fp32 values that have only 10 bits of mantissa, ties to even."""
    bits = values.view(np.uint32)
    rounded = truncated_to_tf32(bits + (_BEYOND_TF32 >> 1) + (bits >> 13 & 1))
    return np.where(np.isnan(values), np.float32("nan"), rounded)


def convert(values: np.ndarray, dtype: DType, rounding: str = "nearest_even") -> np.ndarray:
    """Rounds to nearest even; only bfloat16 can truncate instead.

    8-bit floats and all integers saturate, and NaN becomes the integer 0.
    """
    source = values.dtype
    if source == dtype:
        return values
    if is_float(source) and source.itemsize < 4:
        # A table is several times faster than NumPy's own conversion from float16.
        return convert(_float32_table(source).take(values.view(bits_type(source))), dtype, rounding)
    with np.errstate(all="ignore"):
        if dtype in (BOOL, F32, F64):
            return values.astype(dtype)
        if not is_float(dtype):
            limits = np.iinfo(dtype.name)
            return np.clip(np.nan_to_num(np.rint(values.astype(F64))), limits.min, limits.max).astype(dtype)
        values = values.astype(F32, copy=False)
        if dtype in FLOAT8:
            largest = np.float32(ml_dtypes.finfo(dtype).max)
            return np.clip(values, -largest, largest).astype(dtype)
        if rounding == "truncate" and dtype == BF16:
            quieted = np.where(np.isnan(values), np.float32("nan"), values)
            return (quieted.view(np.uint32) >> 16).astype(np.uint16).view(dtype)
        return values.astype(dtype)
