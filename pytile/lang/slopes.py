"""The derivative of each elementwise function, written once for tiles and for the reference's arrays.

A function that is built from exp2, reciprocals or a series has a rule of its own. Its parts would give `inf * 0`
where it saturates, and the derivative of a fit is less accurate than the fit.
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple, TypeAlias, cast

import attrs
import numpy as np

from pytile.core.origin import Origin
from pytile.lang import math as functions
from pytile.lang.math import exp, exp2, reciprocal, sigmoid
from pytile.lang.selection import where
from pytile.lang.tile import Tile

# Typed as a tile, though arrays and numbers pass through the same arithmetic.
Term: TypeAlias = Tile


class Slope(NamedTuple):
    """A derivative: `factor` where `mask` holds, and elsewhere 0, even if it is multiplied by an infinity or NaN."""

    factor: Term | float
    mask: Term | None = None


def _not(mask: Term) -> Term:
    return ~mask if isinstance(mask, Tile) else cast(Term, np.logical_not(mask))


def _of_larger(a: Term, b: Term) -> Slope:
    """A tie is shared equally."""
    return Slope(where(a == b, 0.5, 1.0), _not(a < b))


def _of_base(value: Term, x: Term, y: Term) -> Slope:
    exponent: object = y
    if not isinstance(exponent, Real):
        return Slope(y * functions.pow(x, y - 1.0), y != 0)
    if exponent in (0, 1):
        return Slope(1.0, cast(Term, np.bool_(exponent)))
    is_multiplied = exponent in range(2, 18)
    return Slope(y * (x ** (y - 1.0) if is_multiplied else functions.pow(x, y - 1.0)))


def _of_exponent(value: Term, x: Term, y: Term) -> Slope:
    return Slope(value * functions.log(x), (y < 0) | (x != 0))


def _normal_density(x: Term) -> Term:
    return exp2(x * x * (-0.5 * math.log2(math.e))) * (1 / math.sqrt(2 * math.pi))


def _fast_normal_density(cdf: Term, x: Term) -> Term:
    scale = 2 * math.sqrt(2 / math.pi)
    return cdf * (1 - cdf) * (x * x * (3 * 0.044715 * scale) + scale)


def _of_fast_gelu(value: Term, x: Term) -> Slope:
    cdf = functions.fast_normal_cdf(x)
    return Slope(cdf + x * _fast_normal_density(cdf, x))


def _logistic_over_alpha(x: Term, alpha: Term) -> Term:
    return reciprocal(1 + alpha * exp(-1.0 * x))


def _of_soft_relu_alpha(value: Term, x: Term, alpha: Term) -> Slope:
    """`(x sigmoid(alpha x) - value) / alpha`, without the terms that cancel."""
    size = abs(x * alpha)
    return Slope((size * sigmoid(-size) + functions.log1p(exp(-size))) / (-1.0 * alpha * alpha))


def _one(*_: Term) -> Slope:
    return Slope(1.0)


def _minus_one(*_: Term) -> Slope:
    return Slope(-1.0)


# For each function, a rule for each operand, which takes the function's value and then all its operands. The keys
# are the IR's functions, and the names of the language's `recorded` ones. None is for a condition.
RULES: dict[str, tuple[Callable[..., Slope] | None, ...]] = {
    **dict.fromkeys(("copy", "cast", "truncate", "round_to_tf32"), (_one,)),
    "add": (_one, _one),
    "sub": (_one, _minus_one),
    "neg": (_minus_one,),
    "mul": (lambda value, a, b: Slope(b), lambda value, a, b: Slope(a)),
    "div": (lambda value, a, b: Slope(reciprocal(b)), lambda value, a, b: Slope(-value * reciprocal(b))),
    "mod": (_one, lambda value, a, b: Slope(-(a // b))),
    "pow": (_of_base, _of_exponent),
    "select": (
        None,
        lambda value, chosen, a, b: Slope(1.0, chosen),
        lambda value, chosen, a, b: Slope(1.0, _not(chosen)),
    ),
    "abs": (lambda value, x: Slope(where(x < 0, -1.0, 1.0), x != 0),),
    "max": (lambda value, a, b: _of_larger(a, b), lambda value, a, b: _of_larger(b, a)),
    "min": (lambda value, a, b: _of_larger(b, a), lambda value, a, b: _of_larger(a, b)),
    "clip": (
        lambda value, x, low, high: Slope(1.0, value == x),
        lambda value, x, low, high: Slope(1.0, (value != x) & (value == low) & (value != high)),
        lambda value, x, low, high: Slope(1.0, (value != x) & (value == high)),
    ),
    "relu": (lambda value, x: Slope(1.0, x > 0),),
    "leaky_relu": (lambda value, x, alpha: Slope(where(x > 0, 1.0, alpha)), lambda value, x, alpha: Slope(x, x < 0)),
    "sqrt": (lambda value, x: Slope(0.5 * reciprocal(value)),),
    "rsqrt": (lambda value, x: Slope(-0.5 * value * value * value),),
    "reciprocal": (lambda value, x: Slope(-value * value),),
    "exp": (lambda value, x: Slope(value),),
    "exp2": (lambda value, x: Slope(value * math.log(2)),),
    "expm1": (lambda value, x: Slope(exp(x)),),
    "log": (lambda value, x: Slope(reciprocal(x)),),
    "log2": (lambda value, x: Slope(reciprocal(x) * math.log2(math.e)),),
    "log1p": (lambda value, x: Slope(reciprocal(1 + x)),),
    "sin": (lambda value, x: Slope(functions.cos(x)),),
    "cos": (lambda value, x: Slope(-functions.sin(x)),),
    "tanh": (lambda value, x: Slope(1 - value * value),),
    "erf": (lambda value, x: Slope(exp2(x * x * -math.log2(math.e)) * (2 / math.sqrt(math.pi))),),
    "sigmoid": (lambda value, x: Slope(value * (1 - value)),),
    "normal_cdf": (lambda value, x: Slope(_normal_density(x)),),
    "fast_normal_cdf": (lambda value, x: Slope(_fast_normal_density(value, x)),),
    "gelu": (lambda value, x: Slope(functions.normal_cdf(x) + x * _normal_density(x)),),
    "fast_gelu": (_of_fast_gelu,),
    "logistic": (
        lambda value, x, alpha: Slope(value * (1 - _logistic_over_alpha(x, alpha))),
        lambda value, x, alpha: Slope(_logistic_over_alpha(x, alpha) ** 2),
    ),
    "soft_relu": (lambda value, x, alpha: Slope(sigmoid(x * alpha)), _of_soft_relu_alpha),
}
# These are constant between their jumps, so what they give does not count as depending on an argument.
FLAT = (
    *("lt", "le", "eq", "ne", "floor", "ceil", "rint", "whole_quotient", "to_integer"),
    *("argmax", "argmin", "tile_coordinates", "stop_gradient"),
)


@attrs.define(eq=False)
class Node:
    """A value that depends on an argument. An argument itself has no operands."""

    function: str
    value: object
    operands: tuple[object, ...] = ()
    sources: "tuple[Node | None, ...]" = ()  # for each operand; None for a constant


class Obstacle(NamedTuple):
    """A value that depends on an argument through something that has no derivative."""

    what: str
    origin: Origin


Source: TypeAlias = Node | Obstacle | None


def follow(
    function: str, value: object, operands: tuple[object, ...], sources: list[Source], what: str, origin: Origin
) -> Source:
    """How a function's value depends on the arguments, given how its operands do. `what` names it in an error."""
    if function in FLAT:
        return None
    if function in RULES:
        sources = [source if rule else None for source, rule in zip(sources, RULES[function])]
    if all(source is None for source in sources):
        return None
    for source in sources:
        if isinstance(source, Obstacle):
            return source
    if function not in RULES:
        return Obstacle(what, origin)
    return Node(function, value, operands, cast("tuple[Node | None, ...]", tuple(sources)))
