"""The function that is given as `@pytile.kernel(reference=)`: what it is passed, and what it has to return."""

from collections.abc import Callable, Mapping
from typing import cast

import attrs
import numpy as np

from pytile.core import dtypes
from pytile.core.errors import SpecError
from pytile.core.origin import definition_of
from pytile.kernel.operator import Reference
from pytile.lang.typed_arrays import typed
from pytile.runtime.arrays import ArrayLayout


@attrs.frozen(repr=False)
class ReferenceFunction:
    """No trace runs it, so it may use any library, and calls need not watch what it reads."""

    is_opaque_to_traces = True

    function: Callable[..., object]

    def __repr__(self) -> str:
        return str(getattr(self.function, "__name__", self.function))


def as_reference(given: object) -> ReferenceFunction | None:
    if given is None or isinstance(given, ReferenceFunction):
        return given
    if not callable(given):
        raise SpecError(f"reference={given!r}, but it must be a function, such as lambda a, b: a @ b.T.")
    return ReferenceFunction(given)


def for_a_reference(values: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    """An array of `dtype`, such that floats do not round, and integers can index and shift.

    Narrow types are widened as a tile's are, and remember their dtype for functions such as `lang.unpack`.
    """
    if dtype == dtypes.F32:  # which a plain array of float64 stands for
        return values.astype(dtypes.F64, copy=False)
    if dtypes.is_float(dtype):
        return typed(values, dtype)
    own = values.astype(dtype, copy=False)
    return own if dtype == dtypes.BOOL or dtype.itemsize >= 4 else typed(own, dtype)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _as_result(where: str, name: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(value)
    if not np.can_cast(array.dtype, dtypes.F64):
        raise SpecError(f"{where} gives a {type(value).__name__} of {array.dtype} for {name}; return real numbers.")
    if _without_ones(array.shape) != _without_ones(shape):
        raise SpecError(f"{where} gives the shape {array.shape} for {name}, which has {shape}; return all of {name}.")
    return array.reshape(shape)


def checked_results(reference: ReferenceFunction, returned: object, results: Mapping[str, ArrayLayout]) -> Reference:
    """In the form that a call returns. None stands for an array whose contents do not matter."""
    where = f"{definition_of(reference.function)}: the reference"
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) != len(results) or all(value is None for value in values):
        count = sum(value is not None for value in values)
        raise SpecError(
            f"{where} returns {count} of the arrays that the kernel writes, which are {', '.join(results)}; "
            "return one for each, in that order."
        )
    arrays = [
        None if value is None else _as_result(where, name, value, layout.shape)
        for value, (name, layout) in zip(values, results.items())
    ]
    return cast(Reference, arrays[0] if len(arrays) == 1 else tuple(arrays))
