"""Elementwise functions. On tiles they are traced; on arrays and numbers they are float64 NumPy, for `reference`.

The transcendental ones are built from exp2 and log2, because AMD's device libraries may be absent.
"""

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from pytile.core import index
from pytile.core.dtypes import F64
from pytile.core.index import Expr, is_comparison_value, marked
from pytile.core.known import Known, Truth
from pytile.lang.tile import Tile, arithmetic, float_type, select, with_dtype

Function = Callable[..., Any]


def _defined_by(reference: Function) -> Callable[[Function], Function]:
    """Gives a traced function an independent float64 meaning."""

    def decorate(traced: Function) -> Function:
        @functools.wraps(traced)
        def dispatch(x: Any, *rest: Any, **named: Any) -> Any:
            if any(isinstance(value, Tile | Expr) for value in (x, *rest, *named.values())):
                return traced(with_dtype(x, float_type(x, *rest, *named.values())), *rest, **named)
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
    return all(isinstance(value, int) for value in values) or (
        _is_traced_index(*values) and all(isinstance(value, Expr | Integral) for value in values)
    )


def _is_traced_index(*values: object) -> bool:
    return any(isinstance(value, Expr | Known | Truth) for value in values)


def _terms(x: Tile, single: int, double: int) -> int:
    """How far a series has to go for the tile's precision."""
    return double if x.dtype == F64 else single


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`. The value not chosen has no effect, even if it is NaN."""
    index.refuse_inverted_bool(condition)
    if _is_index(condition, a, b):
        chosen = index.select(condition, a, b)
        if not _is_traced_index(condition, a, b):
            return chosen
        return marked(index.as_index(chosen, "a value"), is_comparison_value(a) and is_comparison_value(b))
    traced = any(isinstance(value, Tile | Expr) for value in (condition, a, b))
    return select(condition, a, b) if traced else np.where(condition, a, b)[()]


def _extreme(name: str, of_indices: Function, of_arrays: Function, a: Any, b: Any) -> Any:
    if _is_index(a, b):
        return marked(index.as_index(of_indices(a, b), "a value")) if _is_traced_index(a, b) else of_indices(a, b)
    if isinstance(a, Tile | Expr) or isinstance(b, Tile | Expr):
        return arithmetic(name, a, b)
    return of_arrays(*(int(value) if isinstance(value, Truth) else value for value in (a, b)))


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
    return builtins.abs(x)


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
    """`1 / x` by the hardware's fast instruction: within 1 ulp, with subnormals taken as 0. In fp64 it is exact."""
    return arithmetic("reciprocal", x)


@_defined_by(lambda x: 1 / np.sqrt(x))
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return reciprocal(sqrt(x))


@_defined_by(np.exp2)
def exp2(x: Any) -> Any:
    """`2 ** x`; in fp32, results under 2 ** -126 become 0."""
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
    series = _polynomial(x, [1 / math.factorial(n + 1) for n in range(_terms(x, 7, 13))])
    return where(abs(x) < 0.25, x * series, exp(x) - 1)


@_defined_by(np.log1p)
def log1p(x: Any) -> Any:
    """`log(1 + x)`, accurate near 0."""
    s = x * reciprocal(2 + x)  # log(1 + x) = 2 atanh(s)
    series = 2 * s * _polynomial(s * s, [1 / (2 * n + 1) for n in range(_terms(x, 7, 17))])
    return where(abs(x) < 0.5, series, log(1 + x))


@_defined_by(lambda x, y: np.power(x, np.asarray(y, np.float64)))
def pow(x: Any, y: Any) -> Any:
    """`x ** y`; NaN for a negative `x` unless `y` is whole."""
    if x.dtype == F64:
        return arithmetic("pow", x, y)
    y = with_dtype(y, x.dtype)
    size = where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.0, exp2(y * log2(abs(x))))
    is_whole = floor(y) == y
    is_odd = is_whole & (floor(y * 0.5) != y * 0.5)
    is_negative = (x < 0) | (reciprocal(x) == -math.inf)  # -0 too
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, where(is_negative & is_odd, -size, size))


@_defined_by(np.tanh)
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    if x.dtype == F64:
        series = (grown := expm1(2 * x)) / (grown + 2)
    else:
        series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return where(abs(x) < 0.35, series, 1 - 2 * reciprocal(exp(2 * x) + 1))


# erfc(x) exp(x^2) / t in powers of t = 1 / (1 + x / 2): a least-squares fit on [0, 10.1], within 2e-7 of it.
_ERFC = (0.282077018, 0.2825642262, 0.2415373539, 0.2096986006, -0.04521856388)
_ERFC_TAIL = (0.3080920789, -0.5161566501, 0.2998867683, -0.06248102321)


_ERFC_UNDERFLOWS = 26.5  # in fp64


@functools.cache
def _erfc_in_double() -> "np.polynomial.Chebyshev":
    """The same function of t, interpolated as closely as fp64 allows."""

    def scaled(t: float) -> float:
        x = 2 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    return np.polynomial.Chebyshev.interpolate(np.vectorize(scaled), 26, [1 / (1 + _ERFC_UNDERFLOWS / 2), 1])


def _erfc_of_magnitude(x: Any) -> Any:
    if x.dtype == F64:
        t, fit = reciprocal(minimum(abs(x), _ERFC_UNDERFLOWS) * 0.5 + 1), _erfc_in_double()
        shift, scale = fit.mapparms()
        u, last, before = t * scale + shift, 0.0, 0.0
        for coefficient in fit.coef[:0:-1]:  # Clenshaw's recurrence
            last, before = 2 * u * last - before + coefficient, last
        return t * (u * last - before + fit.coef[0]) * exp(-x * x)
    t = reciprocal(abs(x) * 0.5 + 1)
    return t * _polynomial(t, _ERFC + _ERFC_TAIL) * exp2(x * x * -math.log2(math.e))


@_defined_by(_on_arrays(math.erf))
def erf(x: Any) -> Any:
    """The error function."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(_terms(x, 6, 13))]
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
