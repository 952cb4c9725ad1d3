"""How far a result is from its reference, and how far it may be."""

import attrs
import ml_dtypes
import numpy as np

from pytile.core.dtypes import is_float


@attrs.frozen
class WorstError:
    """Of the element that uses the most of its bound."""

    error: float
    bound: float
    share: float  # of the bound; over 1 is wrong
    fault: str  # empty if every element is right


def _neighbourhood(expected: np.ndarray) -> np.ndarray:
    """The size of the terms that make an element, which cancellation may leave far smaller than its error."""
    squares = np.square(np.where(np.isfinite(expected), expected, 0))
    of_the_row = squares.mean(-1, keepdims=True)
    return np.sqrt(np.maximum(squares, np.maximum(of_the_row, squares.mean())))


def _bounds(expected: np.ndarray, result_type: np.dtype, is_whole: bool, slack: float | None) -> np.ndarray:
    if slack is None or is_whole:
        return np.zeros(expected.shape)
    if not is_float(result_type):
        return 0.5 + slack * _neighbourhood(expected)
    limits = ml_dtypes.finfo(result_type)
    rounding = np.maximum(float(limits.eps) * abs(expected), float(limits.smallest_subnormal)) / 2
    return np.where(np.isfinite(expected), rounding + slack * _neighbourhood(expected), 0)


def worst_error(name: str, result: np.ndarray, reference: np.ndarray, slack: float | None) -> WorstError:
    """An element may be off by one rounding to its type, plus `slack` times the size of it and of those around it.

    With no slack, and where the reference has integers, it has to be equal. Infinities and NaNs have to match.
    """
    if result.shape != reference.shape:
        return WorstError(np.inf, 0, np.inf, f"{name} has the shape {result.shape}, and should have {reference.shape}.")
    with np.errstate(all="ignore"):
        got, expected = (np.atleast_1d(array).astype(np.float64) for array in (result, reference))
        is_equal = (got == expected) | (np.isnan(got) & np.isnan(expected))
        errors = np.where(is_equal, 0, np.nan_to_num(abs(got - expected), nan=np.inf, posinf=np.inf))
        bounds = _bounds(expected, result.dtype, not is_float(reference.dtype), slack)
        shares = np.where(is_equal, 0, errors / bounds)
    worst = np.unravel_index(np.argmax(shares), shares.shape)
    fault = ""
    if shares[worst] > 1:
        fault = (
            f"{name} is wrong in {np.count_nonzero(shares > 1)} of {got.size} elements. "
            f"The worst, at {[int(i) for i in worst]}, is {got[worst]:.8g}, and should be {expected[worst]:.8g}."
        )
    return WorstError(float(errors[worst]), float(bounds[worst]), float(shares[worst]), fault)
