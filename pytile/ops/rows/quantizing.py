"""Turns rows into codes of 8 bits with a scale for each, by the rules of `pt.quantize`."""

import functools
import math

import ml_dtypes
import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops.rows.piece import Piece, Reader
from pytile.ops.rows.summaries import Asking, Question, Summary

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_LARGEST_CODES = {"int8": 127.0} | {name: float(ml_dtypes.finfo(name).max) for name in _FLOAT8}
_LEAST_SCALE = 2.0**-126  # the least normal number, whose reciprocal is finite


def require_code_type(dtype: lang.DType) -> None:
    if dtype.name not in _LARGEST_CODES:
        raise pt.SpecError(
            f"scales makes the result codes, but its dtype is {dtype}; set out_dtype to one of "
            f"{', '.join(_LARGEST_CODES)}, or leave scales out."
        )


def _larger(left: Summary, right: Summary) -> Summary:
    return (lang.maximum(left[0], right[0]),)


def quantize_rows(piece: Piece, values: Reader, dtype: lang.DType) -> Asking[Reader]:
    """Stores the scales, and gives the codes before their rounding."""

    def summarize() -> Summary:
        sizes = (chunk.padded_with(0.0, abs(values(chunk))) for chunk in piece.chunks)
        return (lang.reduce(functools.reduce(lang.maximum, sizes), "max", 1, keepdims=True),)

    (largest,) = yield Question(summarize, _larger, (0.0,))
    scale = lang.maximum(largest / _LARGEST_CODES[dtype.name], _LEAST_SCALE)
    # Most codes cannot say that an element was infinite or NaN, so the scale says it for the row.
    is_finite, inverse = scale < math.inf, 1 / scale
    piece.store_per_row("scales", lang.where(is_finite, scale, math.nan))
    return lambda chunk: lang.where(is_finite, values(chunk) * inverse, 0.0)


def reference_codes(values: np.ndarray, dtype: lang.DType) -> np.ndarray:
    scales = np.maximum(abs(values).max(-1, keepdims=True, initial=0) / _LARGEST_CODES[dtype.name], _LEAST_SCALE)
    return np.asarray(lang.cast_tile(np.where(np.isfinite(scales), values / scales, 0), dtype), np.float64)
