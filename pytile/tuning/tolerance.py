"""Whether an output of a `@pytile.kernel` is what its reference says.

Any candidate may be wrong, the default too, so none of them sets the bound, and every element counts.
"""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from pytile.core import dtypes

_LEAST_TOLERANCE = 2**-12  # long sums in fp32 stay within it
_ROUNDINGS = 4


def default_tolerance(types: Iterable[dtypes.DType]) -> float:
    """A kernel may round what it works on to the coarsest type of its arrays, but hardly to less than bfloat16."""
    coarsest = max((float(ml_dtypes.finfo(dtype).eps) for dtype in types if dtypes.is_float(dtype)), default=0)
    return max(_LEAST_TOLERANCE, _ROUNDINGS * min(coarsest, float(ml_dtypes.finfo(dtypes.BF16).eps)))


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """An element that is small by cancellation has the error of its neighbours: those in line with it on any axis."""
    own = np.where(np.isfinite(values), abs(values), 0)
    largest = own
    for axis in range(own.ndim):
        largest = np.maximum(largest, own.mean(axis, keepdims=True))
    return largest


class Expected:
    """One array, which is not empty."""

    def __init__(self, name: str, reference: np.ndarray, dtype: dtypes.DType, tolerance: float) -> None:
        self._name = name
        self._reference = np.atleast_1d(reference)
        self._dtype = dtype
        self._tolerance = tolerance
        self._passed: np.ndarray | None = None

    def fault_in(self, result: np.ndarray) -> str | None:
        """What is wrong with a flat result, if anything is."""
        # Most candidates add in the same order, and comparing bytes is many times quicker.
        if self._passed is not None and np.array_equal(result.view(np.uint8), self._passed.view(np.uint8)):
            return None
        got = result.reshape(self._reference.shape)
        with np.errstate(all="ignore"):
            is_right = self._right_floats(got) if dtypes.is_float(self._dtype) else self._right_integers(got)
        if is_right.all():
            self._passed = result
            return None
        first = np.unravel_index(np.argmin(is_right), got.shape)
        return (
            f"{self._name} differs from the reference in {np.count_nonzero(~is_right)} of {got.size} elements; "
            f"{self._name}[{', '.join(map(str, first))}] is {got[first]}, and should be {self._reference[first]}."
        )

    def _right_floats(self, got: np.ndarray) -> np.ndarray:
        limits = ml_dtypes.finfo(self._dtype)
        wanted = dtypes.convert(self._reference.astype(np.float64), self._dtype).astype(np.float64)
        got = got.astype(np.float64)
        last_place = np.maximum(float(limits.eps) * abs(wanted), float(limits.smallest_subnormal))
        is_close = abs(got - wanted) <= last_place + self._tolerance * _magnitudes(wanted)
        return np.where(np.isfinite(wanted), is_close, (got == wanted) | (np.isnan(got) & np.isnan(wanted)))

    def _right_integers(self, got: np.ndarray) -> np.ndarray:
        """Whole numbers have to be equal, and a fraction may be rounded either way."""
        reference = self._reference
        if self._dtype == dtypes.BOOL or reference.dtype == dtypes.BOOL:
            return np.equal(got, reference.astype(self._dtype))
        limits = ml_dtypes.iinfo(self._dtype)
        if dtypes.is_float(reference.dtype):
            wanted = np.clip(np.nan_to_num(reference.astype(np.float64)), limits.min, limits.max)
            return np.less(abs(got.astype(np.float64) - wanted), 1)
        # Of a number that does not fit, arithmetic keeps the low bits, and a store keeps the nearest that does fit.
        is_saturated = ((reference > limits.max) & (got == limits.max)) | (
            (reference < limits.min) & (got == limits.min)
        )
        return np.logical_or(got == reference.astype(self._dtype), is_saturated)
