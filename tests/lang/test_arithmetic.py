"""Within the promoted type, tiles' arithmetic gives NumPy's results, for every sign and range."""

import math
import operator

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import elementwise, on

EVERYWHERE = on("gfx942", "host:gfx942")


@pt.kernel(grid=lambda x: lang.ceil_div(x.shape[0], 64), warps=1)
def combine(x, y, out: pt.Out, function: pt.Const):
    first, second, result = (lang.make_tile_window(view, (64,), (64 * lang.block_id(),)) for view in (x, y, out))
    lang.store_tile(result, function(lang.load_tile(first), lang.load_tile(second)))


def pairs(dtype):
    """Each awkward value with each, then random ones of every size."""
    rng = np.random.default_rng(0)
    if dtype == "int32":
        sizes = [0, 1, 2, 3, 7, 31, 32, 46341, 2**31 - 1]
        awkward, random = [*sizes, *(-n for n in sizes), -(2**31)], rng.integers(-(2**31), 2**31, (2, 2000))
        random >>= rng.integers(0, 31, random.shape)
    else:
        info = np.finfo(dtype)
        sizes = [0.0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 2, 3, math.pi, 36, 1e9, 2749682432, info.max]
        awkward = [*sizes, *(-float(n) for n in sizes), math.inf, -math.inf, math.nan]
        exponents = rng.uniform(-1, 1, (2, 2000)) * rng.choice([3, 30, info.maxexp - 2], 2000)
        random = rng.uniform(-2, 2, exponents.shape) * 2**exponents
    grid = np.array(np.meshgrid(awkward, awkward)).reshape(2, -1)
    return np.concatenate([grid, random], 1).astype(dtype)


@EVERYWHERE
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("function", [operator.floordiv, operator.mod])
def test_division_is_numpys_bit_for_bit(where, dtype, function):
    x, y = pairs(dtype)
    with np.errstate(all="ignore"):
        expected = function(x, y)
    result = where(combine, x, y, np.empty_like(x), function)
    np.testing.assert_array_equal(result, expected)
    assert np.array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


@EVERYWHERE
@pytest.mark.parametrize(
    ("function", "dtype", "tolerance"),
    [(operator.pow, "float32", 2e-7), (operator.pow, "float64", 1e-12), (lang.pow, "float32", 1e-4)],
)
def test_powers_of_floats(where, function, dtype, tolerance):
    x, y = pairs(dtype)
    x[abs(x) == np.finfo(dtype).max] /= 2  # whose first power may be rounded up
    with np.errstate(all="ignore"):
        expected = (x.astype(float) ** y).astype(dtype)
    result = where(combine, x, y, np.empty_like(x), function)
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=np.finfo(dtype).tiny)


@EVERYWHERE
def test_powers_of_integers_wrap(where):
    x, y = pairs("int32")
    expected = [pow(int(a), int(b), 2**32) if b >= 0 or abs(int(a)) == 1 else 0 for a, b in zip(x, y)]
    assert where(combine, x, y, np.empty_like(x), operator.pow).view("uint32").tolist() == expected


def _erfc(x):
    return np.vectorize(math.erfc)(x)


IN_DOUBLE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh")},
    "reciprocal": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "gelu": lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)),
    "soft_relu": lambda x: np.logaddexp(0, x),
}


@EVERYWHERE
@pytest.mark.parametrize("name", IN_DOUBLE)
def test_double_precision_keeps_its_range_and_its_digits(where, name):
    sizes = np.concatenate([[0, 5e-324, math.inf], np.geomspace(1e-310, 1e308, 150), np.linspace(0.01, 40, 400)])
    x = np.concatenate([sizes, -sizes, 1 + np.geomspace(1e-15, 1, 30), [math.nan, 709.7, -745]])
    with np.errstate(all="ignore"):
        expected = IN_DOUBLE[name](x)
    np.testing.assert_allclose(elementwise(where, getattr(lang, name), x), expected, rtol=2e-12, atol=1e-300)


@EVERYWHERE
def test_a_number_keeps_its_digits_in_double_precision(where):
    def constants(x):
        return lang.cast_tile(0.1, "float64") * x + lang.pow(1e-60, x * 0 + 1) * 1e60

    np.testing.assert_allclose(elementwise(where, constants, np.array([1e100, 3])), [1e99, 1.3], rtol=1e-14)


@EVERYWHERE
def test_what_users_write_of_powers_masks_and_sizes(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(x, bits, floats: pt.Out, ints: pt.Out, nothing: pt.Const):
        assert nothing is None
        tile, whole = (lang.load_tile(lang.make_tile_window(view, (4,))) for view in (x, bits))
        size = x.shape[0]
        rows = [tile * (1 / size), tile * size**-0.5, tile + size / 8 - 0.5 * size, 2**tile, tile**-1, tile**0.5]
        for out, values in [(floats, rows), (ints, [whole & 0xFFFF0000, 2 ** (whole % 9), whole + size**2])]:
            for row, value in enumerate(values):
                lang.store_tile(lang.make_tile_window(out, (4,), (row, 0)), value)

    x, bits = np.array([1, 2.5, 3, 10], "float32"), np.array([-1, 70000, 5, -70000], "int32")
    floats, ints = where(kernel, x, bits, np.empty((6, 4), "float32"), np.empty((3, 4), "int32"), None)
    np.testing.assert_allclose(floats, [x / 4, x / 2, x - 1.5, 2**x, 1 / x, x**0.5], rtol=2e-7)
    assert np.array_equal(ints, [bits & -65536, 2 ** (bits % 9), bits + 16])


MISUSES = {
    "a shift of floats": lambda tile, n: tile << 1,
    "a power of indices": lambda tile, n: 2**n,
    "a matrix product": lambda tile, n: tile @ tile,
    "an item that is set": lambda tile, n: tile.__setitem__(0, 1),
    "a length": lambda tile, n: len(tile),
    "rounding": lambda tile, n: round(n),
    "a method of NumPy's": lambda tile, n: tile.sum(),
    "a function that is not there": lambda tile, n: lang.cosh(tile),
    "an argument too few": lambda tile, n: lang.where(tile > 0, tile),
    "a misspelt keyword": lambda tile, n: lang.reduce(tile, "sum", dim=0),
    "a string": lambda tile, n: n + "1",
    "None": lambda tile, n: tile + None,
    "a shape that is a number": lambda tile, n: lang.make_tile(64),
    "a fourth axis of the grid": lambda tile, n: lang.block_id(3),
    "a tile as a key": lambda tile, n: lang.reduce(tile, [tile]),
    "a float as a limit": lambda tile, n: lang.range(n / 2),
    "an index that is unpacked": lambda tile, n: [*n],
    "a loop as a context": lambda tile, n: lang.range(n).__enter__(),
    "no distribution": lambda tile, n: lang.load_tile(tile, distribution=3),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_a_misuse_is_refused_at_its_line(misuse):
    @pt.kernel(grid=1, warps=1)
    def kernel(out: pt.Out, n: int):
        misuse(lang.make_tile((64,), fill=0), n)

    with pytest.raises(pt.SpecError, match=f"^test_arithmetic.py:{misuse.__code__.co_firstlineno}: "):
        kernel(np.zeros(1, "float32"), 1)
