"""Elementwise functions. On tiles they are traced; on arrays and numbers they are float64 NumPy, for `reference`.

The transcendental ones are built from exp2 and log2, because AMD's device libraries may be absent.
"""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, SupportsAbs, TypeVar, cast, overload

import numpy as np

from pytile.core.dtypes import F32, F64, rounded_to_tf32
from pytile.core.index import Expr, Index
from pytile.lang.promotion import float_type
from pytile.lang.recording import recorded
from pytile.lang.selection import clip, is_traced, maximum, minimum, where
from pytile.lang.tile import Tile, Value, ValueOrArray, arithmetic, as_value, with_dtype
from pytile.lang.trace import is_tracing, kernel

Elements = TypeVar("Elements", Tile, np.ndarray, float)
_Reference = Callable[[np.ndarray], np.ndarray]


class _Function(Protocol):
    @overload
    def __call__(self, x: Tile | Expr) -> Tile: ...
    @overload
    def __call__(self, x: np.ndarray) -> np.ndarray: ...
    @overload
    def __call__(self, x: float) -> float: ...


def _defined_by(reference: _Reference) -> Callable[[Callable[[Tile], Tile]], _Function]:
    """Gives a function of a tile of fp32 or fp64 an independent float64 meaning."""

    def decorate(traced: Callable[[Tile], Tile]) -> _Function:
        @functools.wraps(traced)
        def dispatch(x: ValueOrArray) -> ValueOrArray:
            if isinstance(x, Tile | Expr):
                return traced(with_dtype(x, float_type(x)))
            with np.errstate(all="ignore"):
                return reference(np.asarray(x, np.float64))[()]

        return cast(_Function, recorded(dispatch))

    return decorate


def _on_arrays(function: Callable[[float], float]) -> _Reference:
    return np.vectorize(function, otypes=[np.float64])


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """The constant term comes first."""
    *lower, second, highest = coefficients
    total = highest * x + second
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def _terms(x: Tile, single: int, double: int) -> int:
    """How far a series has to go for the tile's precision."""
    return double if x.dtype == F64 else single


@overload
def abs(x: int) -> int: ...
@overload
def abs(x: Index) -> Index: ...
@overload
def abs(x: Elements) -> Elements: ...
def abs(x: SupportsAbs[ValueOrArray]) -> ValueOrArray:
    """The magnitude."""
    return builtins.abs(x)


@_defined_by(np.floor)
def floor(x: Tile) -> Tile:
    """Rounds down."""
    return arithmetic("floor", x)


@_defined_by(np.ceil)
def ceil(x: Tile) -> Tile:
    """Rounds up."""
    return -floor(-x)


@_defined_by(np.rint)
def rint(x: Tile) -> Tile:
    """Rounds to the nearest whole number, ties to even."""
    return arithmetic("rint", x)


@overload
def fmax(a: Tile, b: Tile | float) -> Tile: ...
@overload
def fmax(a: np.ndarray, b: np.ndarray | float) -> np.ndarray: ...
def fmax(a: Tile | np.ndarray, b: Tile | np.ndarray | float) -> Tile | np.ndarray:
    """The larger of two, in fp32. Unlike `maximum` it passes over a NaN, which is quicker on AMD before gfx950."""
    if not isinstance(a, Tile | Expr) and not isinstance(b, Tile | Expr):
        return np.fmax(np.asarray(a, np.float64), np.asarray(b, np.float64))
    assert not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray)
    return arithmetic("fmax", with_dtype(a, F32), with_dtype(b, F32))


@_defined_by(lambda x: rounded_to_tf32(x.astype(F32)).astype(F64))
def round_to_tf32(x: Tile) -> Tile:
    """The nearest fp32 that has only tf32's 10 bits of mantissa, ties to even."""
    return arithmetic("round_to_tf32", with_dtype(x, F32))


@_defined_by(np.sqrt)
def sqrt(x: Tile) -> Tile:
    """The square root."""
    return arithmetic("sqrt", x)


@_defined_by(np.reciprocal)
def reciprocal(x: Tile) -> Tile:
    """`1 / x` by the hardware's fast instruction: within 1 ulp, with subnormals taken as 0. In fp64 it is exact."""
    return arithmetic("reciprocal", x)


@contextlib.contextmanager
def fast_division() -> Iterator[None]:
    """Inside it, `a / b` in fp32 is `a * reciprocal(b)`, or `a` times the rounded `1 / b` if `b` is a Python number.

    It changes nothing in fp64, in a reference, or for an `a` of integers, whose quotient may well be rounded down next.
    """
    if not is_tracing():
        yield
        return
    trace = kernel()
    before, trace.divides_fast = trace.divides_fast, True
    try:
        yield
    finally:
        trace.divides_fast = before


@_defined_by(lambda x: 1 / np.sqrt(x))
def rsqrt(x: Tile) -> Tile:
    """`1 / sqrt(x)`."""
    return reciprocal(sqrt(x))


@_defined_by(np.exp2)
def exp2(x: Tile) -> Tile:
    """`2 ** x`; in fp32, results under 2 ** -126 become 0."""
    return arithmetic("exp2", x)


@_defined_by(np.exp)
def exp(x: Tile) -> Tile:
    """`e ** x`."""
    return exp2(x * math.log2(math.e))


@_defined_by(np.log2)
def log2(x: Tile) -> Tile:
    """The logarithm to base 2."""
    return arithmetic("log2", x)


@_defined_by(np.log)
def log(x: Tile) -> Tile:
    """The natural logarithm."""
    return log2(x) * math.log(2)


@_defined_by(np.expm1)
def expm1(x: Tile) -> Tile:
    """`exp(x) - 1`, accurate near 0."""
    series = _polynomial(x, [1 / math.factorial(n + 1) for n in range(_terms(x, 7, 13))])
    return where(abs(x) < 0.25, x * series, exp(x) - 1)


@_defined_by(np.log1p)
def log1p(x: Tile) -> Tile:
    """`log(1 + x)`, accurate near 0."""
    s = x * reciprocal(2 + x)  # log(1 + x) = 2 atanh(s)
    series = 2 * s * _polynomial(s * s, [1 / (2 * n + 1) for n in range(_terms(x, 7, 17))])
    return where(abs(x) < 0.5, series, log(1 + x))


@overload
def pow(x: Tile | Expr, y: Value) -> Tile: ...
@overload
def pow(x: Value, y: Tile | Expr) -> Tile: ...
@overload
def pow(x: float, y: float) -> float: ...
@overload
def pow(x: np.ndarray, y: np.ndarray | float) -> np.ndarray: ...
@overload
def pow(x: float, y: np.ndarray) -> np.ndarray: ...
@recorded
def pow(x: ValueOrArray, y: ValueOrArray) -> ValueOrArray:
    """`x ** y`; NaN for a negative `x` unless `y` is whole."""
    if is_traced(x, y):
        return _power_of_tile(with_dtype(as_value(x), float_type(x, y)), as_value(y))
    with np.errstate(all="ignore"):
        return np.power(np.asarray(x, np.float64), np.asarray(y, np.float64))[()]


def _power_of_tile(x: Tile, y: Value) -> Tile:
    if x.dtype == F64:
        return arithmetic("pow", x, y)
    y = with_dtype(y, x.dtype)
    size = where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.0, exp2(y * log2(abs(x))))
    is_whole = floor(y) == y
    is_odd = is_whole & (floor(y * 0.5) != y * 0.5)
    is_negative = (x < 0) | (reciprocal(x) == -math.inf)  # -0 too
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, where(is_negative & is_odd, -size, size))


@_defined_by(np.sin)
def sin(x: Tile) -> Tile:
    """The sine of an angle in radians, however large."""
    return arithmetic("sin", x)


@_defined_by(np.cos)
def cos(x: Tile) -> Tile:
    """The cosine of an angle in radians, however large."""
    return arithmetic("cos", x)


@_defined_by(np.tanh)
def tanh(x: Tile) -> Tile:
    """The hyperbolic tangent."""
    if x.dtype == F64:
        less_one = expm1(2 * x)
        series = less_one / (less_one + 2)
    else:
        series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return where(abs(x) < 0.35, series, 1 - 2 * reciprocal(exp(2 * x) + 1))


# erfc(x) exp(x^2) / t in powers of t = 1 / (1 + x / 2): a least-squares fit on [0, 10.1], within 2e-7 of it.
_ERFC = (
    0.282077018,
    0.2825642262,
    0.2415373539,
    0.2096986006,
    -0.04521856388,
    0.3080920789,
    -0.5161566501,
    0.2998867683,
    -0.06248102321,
)
_ERFC_UNDERFLOWS = 26.5  # in fp64


@functools.cache
def _erfc_in_double() -> "np.polynomial.Chebyshev":
    """The same function of t, interpolated as closely as fp64 allows."""

    def scaled(t: float) -> float:
        x = 2 / t - 2
        return math.erfc(x) * math.exp(x * x) / t

    return np.polynomial.Chebyshev.interpolate(np.vectorize(scaled), 26, [1 / (1 + _ERFC_UNDERFLOWS / 2), 1])


def _erfc_of_magnitude(x: Tile) -> Tile:
    if x.dtype == F64:
        t = reciprocal(minimum(abs(x), _ERFC_UNDERFLOWS) * 0.5 + 1)
        fit = _erfc_in_double()
        shift, scale = fit.mapparms()
        u = t * scale + shift
        last: Tile | float = 0.0
        before: Tile | float = 0.0
        for coefficient in fit.coef[:0:-1]:  # Clenshaw's recurrence
            last, before = 2 * u * last - before + coefficient, last
        return t * (u * last - before + fit.coef[0]) * exp(-x * x)
    t = reciprocal(abs(x) * 0.5 + 1)
    return t * _polynomial(t, _ERFC) * exp2(x * x * -math.log2(math.e))


@_defined_by(_on_arrays(math.erf))
def erf(x: Tile) -> Tile:
    """The error function."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(_terms(x, 6, 13))]
    size = 1 - _erfc_of_magnitude(x)
    return where(abs(x) < 0.5, x * _polynomial(x * x, terms), where(x < 0, -size, size))


@_defined_by(lambda x: 0.5 * _on_arrays(math.erfc)(-x / math.sqrt(2)))
def normal_cdf(x: Tile) -> Tile:
    """`(1 + erf(x / sqrt 2)) / 2`."""
    tail = 0.5 * _erfc_of_magnitude(x * math.sqrt(0.5))
    return where(x < 0, tail, 1 - tail)


@_defined_by(lambda x: 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
def fast_normal_cdf(x: Tile) -> Tile:
    """Its approximation by tanh."""
    slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return reciprocal(1 + exp2(x * (x * x * (0.044715 * slope) + slope)))


@_defined_by(lambda x: 0.5 * x * _on_arrays(math.erfc)(-x / math.sqrt(2)))
def gelu(x: Tile) -> Tile:
    """`x (1 + erf(x / sqrt 2)) / 2`."""
    return x * normal_cdf(x)


@_defined_by(lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
def fast_gelu(x: Tile) -> Tile:
    """GELU's tanh form."""
    return x * fast_normal_cdf(x)


@_defined_by(lambda x: 1 / (1 + np.exp(-x)))
def sigmoid(x: Tile) -> Tile:
    """`1 / (1 + exp(-x))`."""
    return reciprocal(1 + exp2(x * -math.log2(math.e)))


def silu(x: Elements) -> Elements:
    """`x sigmoid(x)`."""
    return x * sigmoid(x)


def swish(x: Elements, beta: Elements | float = 1.0) -> Elements:
    """`x sigmoid(beta x)`."""
    return x * sigmoid(x * beta)


@recorded
def logistic(x: Elements, alpha: Elements | float = 1.0) -> Elements:
    """`alpha / (1 + alpha exp(-x))`."""
    return alpha / (1 + alpha * exp(-1.0 * x))  # a float, since an unsigned integer has no negative


@recorded
def stop_gradient(x: Elements) -> Elements:
    """The same values, which derived gradients take for constants."""
    return +x


@recorded
def relu(x: Elements) -> Elements:
    """`maximum(x, 0)`; NaN stays NaN."""
    return maximum(x, 0)


@recorded
def leaky_relu(x: Elements, alpha: Elements | float = 0.01) -> Elements:
    """`x`, or `alpha x` below 0."""
    return where(x < 0, x * alpha, x)


def clipped_relu(x: Elements, alpha: Elements | float = 0.0, beta: Elements | float = 1.0) -> Elements:
    """`clip(x, alpha, beta)`."""
    return clip(x, alpha, beta)


def elu(x: Elements, alpha: Elements | float = 1.0) -> Elements:
    """`x`, or `alpha (exp(x) - 1)` below 0."""
    return where(x > 0, x, alpha * expm1(x))


@recorded
def soft_relu(x: Elements, alpha: Elements | float = 1.0) -> Elements:
    """`log(1 + exp(alpha x)) / alpha`, without overflow."""
    scaled = x * alpha
    return (relu(scaled) + log1p(exp(-1.0 * abs(scaled)))) / alpha


def power(
    x: Elements, alpha: Elements | float = 0.0, beta: Elements | float = 1.0, gamma: Elements | float = 2.0
) -> Elements:
    """ck_tile's Power: `(alpha + beta x) ** gamma`."""
    return pow(alpha + beta * x, gamma)
