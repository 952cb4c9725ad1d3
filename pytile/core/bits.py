"""The meaning of the operations on integers and bits that NumPy lacks. The simulator and the reference share it."""

import functools
from collections.abc import Sequence

import numpy as np

from pytile.core.dtypes import SIGNED, U64, DType, bit_count, bits_type

_LOW_WORD = np.uint64(0xFFFFFFFF)
_PHILOX_ROUNDS = 10
_PHILOX_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_PHILOX_KEY_STEPS = (np.uint64(0x9E3779B9), np.uint64(0xBB67AE85))


def to_bits(values: np.ndarray) -> np.ndarray:
    """Each element's bits, as the low ones of a uint64."""
    return values.view(bits_type(values.dtype)).astype(U64) & np.uint64(2 ** bit_count(values.dtype) - 1)


def from_bits(bits: np.ndarray, dtype: DType) -> np.ndarray:
    """The elements that the low bits of uint64 values stand for."""
    return np.asarray(bits & np.uint64(2 ** bit_count(dtype) - 1)).astype(bits_type(dtype)).view(dtype)


def unpack(values: np.ndarray, positions: np.ndarray, dtype: DType) -> np.ndarray:
    """The element of `dtype` at each position within the wider values."""
    return from_bits(to_bits(values) >> (positions * bit_count(dtype)).astype(U64), dtype)


def pack(parts: Sequence[np.ndarray], dtype: DType) -> np.ndarray:
    """Elements of `dtype` whose lowest bits are those of the first part."""
    placed = [to_bits(part) << np.uint64(at * bit_count(part.dtype)) for at, part in enumerate(parts)]
    return from_bits(functools.reduce(np.bitwise_or, placed), dtype)


def shift_left(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A count that is negative, or not below the type's bits, gives 0."""
    is_within = (counts >= 0) & (counts < bit_count(values.dtype))
    return np.where(is_within, values << np.where(is_within, counts, 0), 0)


def shift_right(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A count that is negative, or not below the type's bits, leaves only the sign: 0 or -1."""
    is_within = (counts >= 0) & (counts < bit_count(values.dtype))
    sign = values >> (bit_count(values.dtype) - 1) >> 1
    return np.where(is_within, values >> np.where(is_within, counts, 0), sign)


def power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NumPy has no negative powers of integers. As in PyTorch, they are rounded towards 0."""
    if x.dtype.kind == "f":
        return np.asarray(np.power(x, y))
    negative_power = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), negative_power)


def mul_hi(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The upper half of the whole product of two arrays of one type, which has 32 or 64 bits."""
    if a.itemsize == 4:
        double = np.dtype(f"{a.dtype.kind}8")
        return np.asarray(a.astype(double) * b.astype(double) >> 32).astype(a.dtype)
    x, y = a.astype(U64), b.astype(U64)
    (x_low, x_high), (y_low, y_high) = ((each & _LOW_WORD, each >> 32) for each in (x, y))
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & _LOW_WORD) >> 32)
    if a.dtype in SIGNED:  # a negative factor was taken as 2**64 more than it is
        high = high - np.where(a < 0, y, 0) - np.where(b < 0, x, 0)
    return np.asarray(high).astype(a.dtype)


def random(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Word `n % 4` of Philox4x32-10 on the block `n // 4`, for each counter `n`."""
    seeds, counters = np.broadcast_arrays(seeds, counters.astype(U64))
    zero = np.zeros_like(counters)
    words = [counters >> 2 & _LOW_WORD, counters >> 34, zero, zero]
    keys = [seeds & _LOW_WORD, seeds >> 32]
    for _ in range(_PHILOX_ROUNDS):
        first, second = words[0] * _PHILOX_MULTIPLIERS[0], words[2] * _PHILOX_MULTIPLIERS[1]
        words = [
            second >> 32 ^ words[1] ^ keys[0],
            second & _LOW_WORD,
            first >> 32 ^ words[3] ^ keys[1],
            first & _LOW_WORD,
        ]
        keys = [key + step & _LOW_WORD for key, step in zip(keys, _PHILOX_KEY_STEPS)]
    return np.asarray(np.choose((counters & 3).astype(np.intp), words)).astype(np.uint32)
