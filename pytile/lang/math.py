"""Elementwise functions. On tiles they are traced; on arrays and numbers they are float64 NumPy, for `reference`.

The transcendental ones are built from exp2 and log2, because AMD's device libraries may be absent.
"""

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytile.core import index
from pytile.core.dtypes import F32
from pytile.core.index import Expr
from pytile.lang.tile import Tile, arithmetic, cast_tile, float_type, select

Function = Callable[..., Any]


def _defined_by(reference: Function) -> Callable[[Function], Function]:
    """Gives a traced function an independent float64 meaning."""

    def decorate(traced: Function) -> Function:
        @functools.wraps(traced)
        def dispatch(x: Any, *rest: Any, **named: Any) -> Any:
            if any(isinstance(value, Tile | Expr) for value in (x, *rest, *named.values())):
                return traced(cast_tile(x, float_type(x)), *rest, **named)
            with np.errstate(all="ignore"):
                return reference(np.asarray(x, np.float64), *rest, **named)[()]

        return dispatch

    return decorate


def _on_arrays(function: Callable[[float], float]) -> Function:
    return np.vectorize(function, otypes=[np.float64])


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _is_index(*values: Any) -> bool:
    return all(isinstance(value, Expr | int) for value in values)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`. The value not chosen has no effect, even if it is NaN."""
    if _is_index(condition, a, b):
        return index.select(condition, a, b)
    traced = any(isinstance(value, Tile | Expr) for value in (condition, a, b))
    return select(condition, a, b) if traced else np.where(condition, a, b)[()]


def _extreme(name: str, of_indices: Function, of_arrays: Function, a: Any, b: Any) -> Any:
    if _is_index(a, b):
        return of_indices(a, b)
    return arithmetic(name, a, b) if isinstance(a, Tile | Expr) or isinstance(b, Tile | Expr) else of_arrays(a, b)


def maximum(a: Any, b: Any) -> Any:
    """The larger of two tiles, indices or numbers; NaN if either is."""
    return _extreme("max", index.maximum, np.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two tiles, indices or numbers; NaN if either is."""
    return _extreme("min", index.minimum, np.minimum, a, b)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x`, kept between `low` and `high`."""
    return minimum(maximum(x, low), high)


def abs(x: Any) -> Any:
    """The magnitude."""
    return maximum(x, -x) if isinstance(x, Expr) else builtins.abs(x)


@_defined_by(np.floor)
def floor(x: Any) -> Any:
    """Rounds down."""
    return arithmetic("floor", x)


@_defined_by(np.ceil)
def ceil(x: Any) -> Any:
    """Rounds up."""
    return -floor(-x)


@_defined_by(np.rint)
def rint(x: Any) -> Any:
    """Rounds to the nearest whole number, ties to even."""
    return arithmetic("rint", x)


@_defined_by(np.sqrt)
def sqrt(x: Any) -> Any:
    """The square root."""
    return arithmetic("sqrt", x)


@_defined_by(np.reciprocal)
def reciprocal(x: Any) -> Any:
    """`1 / x` by the hardware's fast instruction: within 1 ulp, with subnormals taken as 0."""
    return arithmetic("reciprocal", x)


@_defined_by(lambda x: 1 / np.sqrt(x))
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return reciprocal(sqrt(x))


@_defined_by(np.exp2)
def exp2(x: Any) -> Any:
    """`2 ** x`; results under 2 ** -126 become 0."""
    return arithmetic("exp2", x)


@_defined_by(np.exp)
def exp(x: Any) -> Any:
    """`e ** x`."""
    return exp2(x * math.log2(math.e))


@_defined_by(np.log2)
def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return arithmetic("log2", x)


@_defined_by(np.log)
def log(x: Any) -> Any:
    """The natural logarithm."""
    return log2(x) * math.log(2)


@_defined_by(np.expm1)
def expm1(x: Any) -> Any:
    """`exp(x) - 1`, accurate near 0."""
    return where(abs(x) < 0.25, x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)]), exp(x) - 1)


@_defined_by(np.log1p)
def log1p(x: Any) -> Any:
    """`log(1 + x)`, accurate near 0."""
    s = x * reciprocal(2 + x)  # log(1 + x) = 2 atanh(s)
    return where(abs(x) < 0.5, 2 * s * _polynomial(s * s, [1 / n for n in range(1, 15, 2)]), log(1 + x))


@_defined_by(lambda x, y: np.power(x, np.asarray(y, np.float64)))
def pow(x: Any, y: Any) -> Any:
    """`x ** y`; NaN for a negative `x` unless `y` is whole."""
    y = cast_tile(y, F32)
    size = where((y == 0) | (abs(x) == 1), 1.0, exp2(y * log2(abs(x))))
    signed = where(floor(y) == y, where(floor(y * 0.5) == y * 0.5, size, -size), math.nan)
    return where(x < 0, signed, size)


@_defined_by(np.tanh)
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return where(abs(x) < 0.35, series, 1 - 2 * reciprocal(exp(2 * x) + 1))


# erfc(x) exp(x^2) / t in powers of t = 1 / (1 + x / 2): a least-squares fit on [0, 10.1], within 2e-7 of it.
_ERFC = (0.282077018, 0.2825642262, 0.2415373539, 0.2096986006, -0.04521856388)
_ERFC_TAIL = (0.3080920789, -0.5161566501, 0.2998867683, -0.06248102321)


def _erfc_of_magnitude(x: Any) -> Any:
    t = reciprocal(abs(x) * 0.5 + 1)
    return t * _polynomial(t, _ERFC + _ERFC_TAIL) * exp2(x * x * -math.log2(math.e))


@_defined_by(_on_arrays(math.erf))
def erf(x: Any) -> Any:
    """The error function."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    size = 1 - _erfc_of_magnitude(x)
    return where(abs(x) < 0.5, x * _polynomial(x * x, terms), where(x < 0, -size, size))


@_defined_by(lambda x: 0.5 * x * _on_arrays(math.erfc)(-x / math.sqrt(2)))
def gelu(x: Any) -> Any:
    """`x (1 + erf(x / sqrt 2)) / 2`."""
    tail = 0.5 * _erfc_of_magnitude(x * math.sqrt(0.5))
    return x * where(x < 0, tail, 1 - tail)


@_defined_by(lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
def fast_gelu(x: Any) -> Any:
    """GELU's tanh form."""
    slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x * reciprocal(1 + exp2(x * (x * x * (0.044715 * slope) + slope)))


@_defined_by(lambda x: 1 / (1 + np.exp(-x)))
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return reciprocal(1 + exp2(x * -math.log2(math.e)))


def silu(x: Any) -> Any:
    """`x sigmoid(x)`."""
    return x * sigmoid(x)


def swish(x: Any, beta: Any = 1.0) -> Any:
    """`x sigmoid(beta x)`."""
    return x * sigmoid(x * beta)


def logistic(x: Any, alpha: Any = 1.0) -> Any:
    """`alpha / (1 + alpha exp(-x))`."""
    return alpha / (1 + alpha * exp(-x))


def relu(x: Any) -> Any:
    """`maximum(x, 0)`; NaN stays NaN."""
    return maximum(x, 0)


def leaky_relu(x: Any, alpha: Any = 0.01) -> Any:
    """`x`, or `alpha x` below 0."""
    return where(x < 0, x * alpha, x)


def clipped_relu(x: Any, alpha: Any = 0.0, beta: Any = 1.0) -> Any:
    """`clip(x, alpha, beta)`."""
    return clip(x, alpha, beta)


def elu(x: Any, alpha: Any = 1.0) -> Any:
    """`x`, or `alpha (exp(x) - 1)` below 0."""
    return where(x > 0, x, alpha * expm1(x))


def soft_relu(x: Any, alpha: Any = 1.0) -> Any:
    """`log(1 + exp(alpha x)) / alpha`, without overflow."""
    scaled = x * alpha
    return (relu(scaled) + log1p(exp(-abs(scaled)))) / alpha


def power(x: Any, alpha: Any = 0.0, beta: Any = 1.0, gamma: Any = 2.0) -> Any:
    """ck_tile's Power: `(alpha + beta x) ** gamma`."""
    return pow(alpha + beta * x, gamma)
