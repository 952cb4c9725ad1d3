"""Whether a candidate's result is right.

An epilogue may round, cancel or jump, so no bound on its error is known in advance. The default kernel has to be close
to the reference, and its own error then sets the bound for the others.
"""

import ml_dtypes
import numpy as np

from pytile.core import dtypes

_SAMPLES = 1 << 18
_CHUNK = 1 << 20


class Check:
    def __init__(self, expected: np.ndarray, default: np.ndarray, allows_tf32: bool = False) -> None:
        """Both are flat. Where tf32 is allowed, a candidate may take it though the default is exact."""
        dtype = default.dtype
        self._default, self._passed = default, [default]
        # Hashes and random bits have no error, and float64 would not hold them.
        is_exact = dtype not in dtypes.FLOAT64_IN_REFERENCE and expected.dtype in dtypes.INTEGERS
        self._is_numeric = dtype in dtypes.ELEMENT_TYPES and dtype != dtypes.BOOL and not is_exact
        if not self._is_numeric:
            self.trusts_default = expected.astype(dtype).tobytes() == default.tobytes()
            return
        self._expected = dtypes.convert(expected, dtype)
        # Two values that are close can still round apart.
        self._relative = 2 * float(ml_dtypes.finfo(dtype).eps) if dtypes.is_float(dtype) else 0.0
        self._floor = 0.0 if dtypes.is_float(dtype) else 1.0
        every = default.size // _SAMPLES | 1
        wanted, got = (array[::every].astype(np.float64) for array in (self._expected, default))
        size = float(np.mean(abs(wanted[np.isfinite(wanted)]))) if np.isfinite(wanted).any() else 0.0
        usual = float(np.quantile(self._excess(got, wanted), 0.99, method="lower")) if got.size else 0.0
        self.trusts_default = usual <= self._floor + size / 16
        self._floor += max(4 * usual, size * (2**-8 if allows_tf32 else 2**-10))

    def _excess(self, got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The error beyond rounding; infinite where only one is a number."""
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        with np.errstate(all="ignore"):
            excess = np.nan_to_num(abs(got - wanted) - self._relative * abs(wanted), nan=np.inf)
        return np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, excess.clip(0))

    def passes(self, result: np.ndarray) -> bool:
        # Most tilings add in the same order, and comparing bytes is many times quicker.
        if any(np.array_equal(result.view(np.uint8), known.view(np.uint8)) for known in self._passed):
            return True
        if not self._is_numeric:
            return False
        for part in (slice(start, start + _CHUNK) for start in range(0, result.size, _CHUNK)):
            off = self._excess(result[part], self._expected[part]) > self._floor
            if np.any(self._excess(result[part][off], self._default[part][off]) > self._floor):
                return False
        self._passed[1:] = [result]
        return True
