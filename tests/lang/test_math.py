"""Traced functions against float64 formulas written here."""

import math

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F32, elementwise, gelu, on

X = np.concatenate([np.linspace(-12, 12, 481), np.geomspace(1e-6, 30, 60), -np.geomspace(1e-6, 30, 60)]).astype(F32)
FORMULAS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: 1 / x,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "abs": np.abs,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "gelu": gelu,
    "fast_gelu": lambda x: x / (1 + np.exp(-2 * x * (0.0356774081 * x * x + 0.7978845608))),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x < 0, x / 100, x),
    "clipped_relu": lambda x: np.clip(x, 0, 1),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "soft_relu": lambda x: np.logaddexp(0, x),
    "power": np.square,
}


@on("gfx942")
@pytest.mark.parametrize("name", FORMULAS)
def test_a_function_traced_and_on_arrays(where, name):
    with np.errstate(all="ignore"):
        expected = FORMULAS[name](X.astype(float))
    np.testing.assert_allclose(elementwise(where, getattr(lang, name), X), expected, rtol=4e-6, atol=3e-7)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(getattr(lang, name)(X.astype(float)), expected, rtol=1e-8, atol=1e-10)


@on("gfx942", "host:gfx942")
def test_fmax_passes_over_nan(where):
    x, expected = np.array([np.nan, -1, 3, np.inf], F32), [0.5, 0.5, 3, np.inf]
    assert elementwise(where, lambda x: lang.fmax(x, 0.5), x).tolist() == expected
    assert lang.fmax(x, 0.5).tolist() == expected


@on("gfx942")
def test_integers_divide_as_in_python(where):
    x = np.array([-7, 7, -8, 0], np.int32)
    assert elementwise(where, lambda x: x // 2, x).tolist() == [-4, 3, -4, 0]
    assert elementwise(where, lambda x: x % 2, x).tolist() == [1, 1, 0, 0]
    assert elementwise(where, lambda x: x % -3, x).tolist() == [-1, -2, -2, 0]


@on("gfx942")
def test_indices_divide_as_in_python(where):
    @pt.kernel(grid=1, warps=1)
    def divide(out: pt.Out, a: int, b: int):
        for at, value in enumerate([a // 2, a % 2, a // b, a % b]):
            lang.store_tile(lang.make_tile_window(out, (1,), (at,)), value)

    assert where(divide, np.zeros(4, np.int32), -7, 3).tolist() == [-4, 1, -3, 2]
