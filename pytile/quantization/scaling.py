"""How a block's scale, zero and codes follow from its elements. Each rule takes fp32 tiles or NumPy arrays."""

import math
from typing import TypeVar

import ml_dtypes
import numpy as np

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import F32, I32, DType

Values = TypeVar("Values", lang.Tile, np.ndarray)

_LEAST_SCALE = 2.0**-126  # the least normal number, whose reciprocal is finite
_MANTISSA = 2**23 - 1


def largest_code(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max if dtypes.is_float(dtype) else dtypes.integer_range(dtype)[1])


def _usable(scale: Values) -> Values:
    """Most codes cannot say that an element was infinite or NaN, so the scale says it for the whole block."""
    return lang.where(scale < math.inf, lang.maximum(scale, _LEAST_SCALE), math.nan)


def symmetric_scale(amax: Values, dtype: DType) -> Values:
    """The scale that takes a block's largest magnitude to the largest code. It is never 0, and NaN unless finite."""
    return _usable(amax / largest_code(dtype))


def power_of_two_scale(amax: Values, dtype: DType) -> Values:
    """`symmetric_scale`, rounded up, so that no element is clipped."""
    scale = symmetric_scale(amax, dtype)
    return lang.where(scale == scale, lang.bitcast((lang.bitcast(scale, I32) + _MANTISSA) & ~_MANTISSA, F32), scale)


def asymmetric_scale(above: Values, below: Values, dtype: DType) -> Values:
    """The scale that spreads the codes from `-below` to `above`. Neither is negative, so that 0 has a code."""
    return _usable(above / largest_code(dtype) + below / largest_code(dtype))  # the sum of the two might overflow


def scaled(x: Values, scale: Values) -> Values:
    """The codes before rounding, and 0 under a scale of NaN. A division for each element would limit a kernel."""
    return lang.where(scale == scale, x * (1 / scale), 0.0)
