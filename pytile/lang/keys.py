"""Keys: int64s that are in the order of the values for which they stand, whatever their dtype.

An integer or a bool is its own key, but for a uint64, which is 2**63 more than its key. A float's key is the bits of
its magnitude, with its sign. So both zeros have the key 0, neighbouring floats have neighbouring keys, and the NaNs lie
beyond the infinities. Narrow floats have the keys of fp32.
"""

import numpy as np

from pytile.core.dtypes import BOOL, F64, I32, I64, U64, DType, arithmetic_type, integer_range, is_float
from pytile.lang.bits import bitcast
from pytile.lang.tile import Tile, select, with_dtype

_TOP_BIT = -(2**63)


def _signed_bits(dtype: DType) -> DType:
    return I64 if dtype == F64 else I32


def key_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest key of a dtype."""
    if is_float(dtype):
        _, greatest = integer_range(_signed_bits(dtype))
        return -greatest, greatest
    if dtype == BOOL:
        return 0, 1
    return integer_range(I64 if dtype == U64 else dtype)


def key_of_infinity(dtype: DType) -> int:
    return int(np.array(np.inf, arithmetic_type(dtype)).view(_signed_bits(dtype)))


def to_keys(values: Tile) -> Tile:
    if is_float(values.dtype):
        bits = bitcast(with_dtype(values, arithmetic_type(values.dtype)), _signed_bits(values.dtype))
        _, all_but_sign = key_range(values.dtype)
        return with_dtype(select(bits < 0, -(bits & all_but_sign), bits), I64)
    if values.dtype == U64:
        return bitcast(values, I64) ^ _TOP_BIT
    return with_dtype(values, I64)


def from_keys(keys: Tile, dtype: DType) -> Tile:
    """The values, in the type in which `dtype` computes."""
    if is_float(dtype):
        magnitude = bitcast(with_dtype(abs(keys), _signed_bits(dtype)), arithmetic_type(dtype))
        return select(keys < 0, -magnitude, magnitude)
    if dtype == U64:
        return bitcast(keys ^ _TOP_BIT, U64)
    return with_dtype(keys, arithmetic_type(dtype))
