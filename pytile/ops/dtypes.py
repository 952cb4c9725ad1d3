"""What several operators ask of dtypes."""

from typing import TypeVar

import numpy as np

from pytile import lang

_Values = TypeVar("_Values", lang.Tile, np.ndarray)


def is_float(dtype: lang.DType) -> bool:
    return lang.arithmetic_type(dtype).kind == "f"


def optional_type(value: lang.DTypeLike | None) -> lang.DType | None:
    """The converter of a field such as `out_dtype`."""
    return None if value is None else lang.element_type(value)


def widened(values: _Values, dtype: lang.DType) -> _Values:
    """As a user's function gets an array of this dtype. Masks stay masks."""
    return lang.cast_tile(values, dtype if dtype == np.bool_ else lang.arithmetic_type(dtype))
