"""Every element type: its conversions, its promotion, and its way into and out of a kernel."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm, Permute
from tests.support import Where, elementwise, on, refusal

INTEGERS = [np.dtype(f"{sign}int{bits}") for bits in (4, 8, 16, 32, 64) for sign in ("", "u")]
everywhere = on("gfx942", "host:gfx942")


def clipped(value, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return min(max(value, int(limits.min)), int(limits.max))


def integers(values, dtype):
    return np.array([clipped(value, dtype) for value in values], "uint64" if dtype == np.uint64 else "int64").astype(
        dtype
    )


EDGES = [
    sign * 2**power + step
    for power in (0, 3, 4, 7, 8, 15, 16, 31, 32, 53, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0, 1)
]


@pt.kernel(grid=1, warps=1)
def convert_each(sources, results: pt.Out):
    """Row i of each result is the i-th source."""
    for row, source in enumerate(sources):
        tile = lang.load_tile(lang.make_tile_window(source, (128,)))
        for result in results:
            lang.store_tile(lang.make_tile_window(result, (128,), (row, 0)), tile)


@everywhere
def test_conversions_to_integers_round_and_saturate(where):
    sources = [integers(EDGES, dtype) for dtype in INTEGERS]
    floats = [0.5, 1.5, 2.5, -0.5, -7.5, math.nan, math.inf, -math.inf, 2.0**63 - 1024, 2.0**32 - 0.5, *EDGES[10:]]
    sources += [np.array(floats, "float64"), np.array(floats, "float32")]
    results = [np.empty((len(sources), len(EDGES)), dtype) for dtype in INTEGERS]
    where(convert_each, sources, results)
    for result in results:
        for source, row in zip(sources, result):
            whole = [0 if x != x else round(min(max(x, -(2**70)), 2**70)) for x in source.tolist()]
            assert row.tolist() == [clipped(x, result.dtype) for x in whole], (source.dtype, result.dtype)


@everywhere
def test_the_smallest_floats(where):
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    codes = np.arange(256, dtype="uint8")
    # The upper half of a 4-bit element's byte means nothing.
    assert elementwise(where, abs, codes.view(pt.float4_e2m1fn), "float32").tolist() == sizes * 32
    powers = elementwise(where, abs, codes.view(pt.float8_e8m0fnu), "float64")
    assert powers[:255].tolist() == [2.0 ** (code - 127) for code in range(255)] and np.isnan(powers[255])

    x = np.array([*np.arange(-7, 7, 0.125), 1e30, -math.inf, 0.2500001, 4.999], "float32")
    nearest = [
        min(sizes, key=lambda size: (abs(Fraction(min(abs(v), 9)) - Fraction(size)), sizes.index(size) % 2))
        for v in x.tolist()
    ]
    got = elementwise(where, operator.pos, np.append(x, np.float32("nan")), pt.float4_e2m1fn)
    assert got.astype("float32").tolist() == [*np.copysign(nearest, x), 0]

    x = np.array([1, 1.49, 1.5, 3, 2**-127, 2**-126, 0, -5, 3e38, math.inf, math.nan], "float32")
    got = elementwise(where, operator.pos, x, pt.float8_e8m0fnu)
    assert got.view("uint8").tolist() == [127, 127, 128, 129, 0, 1, 0, 0, 254, 254, 255]


def test_integers_promote_as_in_numpy_but_never_below_int32():
    found = {}

    @pt.kernel(grid=1, warps=1, target="gfx942")
    def kernel(out: pt.Out):
        for left, right in itertools.product(INTEGERS[2:], repeat=2):
            try:
                found[left, right] = (lang.make_tile((), left, 1) + lang.make_tile((), right, 1)).dtype
            except pt.SpecError as error:
                found[left, right] = str(error)

    kernel.plan(np.empty(1, "float32"))
    for (left, right), got in found.items():
        expected = np.result_type(left, right)
        if expected.kind == "f":
            assert "no integer type holds both uint64 and int" in got
        else:
            assert got == (expected if expected.itemsize >= 4 else np.int32)


@everywhere
def test_constants_keep_all_64_bits(where):
    x = np.array([2**64 - 1, 2**63 + 1, 2**53 + 1, 0], "uint64")
    got = elementwise(where, lambda x: lang.where(x == 2**53 + 1, 2**64 - 3, x * 0x9E3779B97F4A7C15 + (2**62 + 1)), x)
    assert got.tolist() == [
        2**64 - 3 if v == 2**53 + 1 else (v * 0x9E3779B97F4A7C15 + 2**62 + 1) % 2**64 for v in x.tolist()
    ]


@pytest.mark.parametrize(
    ("dtype", "constant"), [("uint32", -1), ("uint32", 2**32), ("int64", 2**63), ("uint64", 2**64)]
)
def test_a_constant_that_the_type_cannot_hold_is_refused(dtype, constant):
    with pytest.raises(pt.SpecError, match=f"the constant {constant} does not fit in {dtype}"):
        elementwise(Where("gfx942"), lambda x: x + constant, np.zeros(4, dtype))


def test_functions_that_negate_take_unsigned_tiles():
    where, x = Where("gfx942"), np.array([0, 1, 7, 2**32 - 1], "uint32")
    assert elementwise(where, lambda x: lang.ceil_div(x, 3), x).tolist() == [0, 1, 3, (2**32 - 1) // 3]
    got = elementwise(where, lambda x: lang.logistic(x) + lang.soft_relu(x, 1), x, "float32")
    np.testing.assert_allclose(got, 1 / (1 + np.exp(-1.0 * x)) + np.logaddexp(0, 1.0 * x), rtol=1e-6)


def test_uint32_is_divided_by_all_of_a_wider_index():
    @pt.kernel(grid=1, warps=1, target="gfx942")
    def kernel(out: pt.Out, n: int):
        lang.store_tile(lang.make_tile_window(out, (1,)), lang.make_tile((), "uint32", 2**32 - 1) % (n * n))

    assert [kernel(np.empty(1, "uint32"), n)[0] for n in (10, 2**20)] == [95, 2**32 - 1]


@pytest.mark.parametrize("dtype", ["int16", "uint32", "int64", pt.int4, pt.float4_e2m1fn, pt.float8_e8m0fnu])
def test_a_gemm_refuses_them_as_operands_and_as_its_result(dtype):
    a, name = np.ones((16, 16), "float16"), np.dtype(dtype).name
    refusal(Gemm(target="gfx942"), name, a.astype(dtype), a.astype(dtype))
    refusal(Gemm(target="gfx942"), name, a, a, out=a.astype(dtype))


@on("gfx942", "sm_90", "host:gfx942")
def test_an_epilogue_and_its_reference_take_64_bit_inputs_whole(where):
    a, b = np.arange(16 * 32).reshape(16, 32).astype("int8"), np.ones((32, 24), "int8")
    keys = (np.arange(24) + 2**60).astype("int64")
    gemm = Gemm(epilogue=lambda c, keys: (keys + (c >> 2)) % 1000 ^ c * 0x7FFF1234)
    sums = (a.astype("int32") @ b).astype("int32")
    expected = (keys + (sums >> 2)) % 1000 ^ sums * np.int32(0x7FFF1234)
    assert np.array_equal(where(gemm, a, b, keys=keys), expected)
    assert np.array_equal(gemm.reference(a, b, keys=keys), expected)


def test_a_reference_still_widens_integers_in_place():
    def halved(c):
        alias = c
        c *= 0.5
        return alias + c**-1

    a = np.ones((4, 5), "int8")
    assert np.array_equal(Gemm(epilogue=halved, out_dtype="float32").reference(a, a.T), np.full((4, 4), 2.9))


@everywhere
def test_permute_computes_with_them(where):
    x = (np.arange(6 * 40, dtype="uint64") + 2**63).reshape(6, 40)
    permute = Permute((1, 0), elementwise=lambda x: (x >> 1) + 3, out_dtype="int64")
    for got in where(permute, x), permute.reference(x):
        assert got.tolist() == ((x.T >> 1) + 3).tolist()


@pytest.mark.parametrize("name", ["int16", "uint16", "uint32", "int64", "uint64", "float8_e8m0fnu"])
def test_tensors_of_pytorch(name):
    torch = pytest.importorskip("torch")

    @pt.kernel(grid=1, warps=1, makes={"out": "x"}, target="gfx942")
    def double(x, out: pt.Out):
        lang.store_tile(lang.make_tile_window(out, (4,)), 2 * lang.load_tile(lang.make_tile_window(x, (4,))))

    x = torch.tensor([1, 2, 4, 1024]).to(getattr(torch, name))
    out = double(x, mode="sim")
    assert out.dtype == x.dtype and out.float().tolist() == [2, 4, 8, 2048]

    class ByDLPack:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    assert double(ByDLPack(), np.empty(4, name), mode="sim").astype("float32").tolist() == [2, 4, 8, 2048]


@everywhere
def test_what_numpy_keeps_a_mask_is_negated_as_one(where):
    @pt.kernel(grid=1, warps=1)
    def negate(x, out: pt.Out):
        mask = lang.load_tile(lang.make_tile_window(x, (4, 2))) > 0
        any_of, all_of = (lang.reduce(mask, op, 1, keepdims=True) for op in ("max", "min"))
        made = [any_of, any_of | all_of, lang.scan(mask, "max"), mask * all_of, lang.maximum(mask, any_of)]
        for at, truth in enumerate(made):
            lang.store_tile(lang.make_tile_window(out, (4, 2), (at, 0, 0)), ~truth | (mask != mask))

    x = np.array([[1, 1], [1, 0], [0, 1], [0, 0]], "float32")
    mask = x > 0
    any_of, all_of = mask.any(1, keepdims=True), mask.all(1, keepdims=True)
    made = np.broadcast_arrays(any_of, any_of, np.maximum.accumulate(mask, 1), mask * all_of, any_of)
    assert np.array_equal(where(negate, x, np.empty((5, 4, 2), "int32")), ~np.stack(made))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda c: (c > 0) + (c > 1), 2),
        (lambda c: (c < 0) - (c > 0), -1),
        (lambda c: -(c > 0), -1),
        (lambda c: ~((c > 0) * (c > 1)), 0),
        (lambda c: lang.cast_tile(c, pt.float4_e2m1fn), 6),
        (lambda c: lang.cast_tile(c + 3, pt.float8_e8m0fnu), 16),
        (lambda c: lang.cast_tile(c, "uint32") * np.uint64(2**40) >> 42, 4),
        (lambda c: lang.cast_tile(c, pt.uint4) * np.uint64(2**40) >> 40, 15),
        (lambda c: lang.cast_tile(c, "uint32") << (lang.cast_tile(c, "int32") + 12), 0),
    ],
)
def test_an_epilogue_and_its_reference_agree_on_masks_casts_and_shifts(function, expected):
    gemm, ones = Gemm(epilogue=function, out_dtype="float32"), np.ones((16, 16), "float16")
    assert (gemm(ones, ones) == expected).all() and (gemm.reference(ones, ones) == expected).all()


@pytest.mark.parametrize("dtype", ["uint4", "uint8"])
def test_a_negative_fill_of_an_unsigned_array_is_refused(dtype):
    @pt.kernel(grid=1, warps=1)
    def pad(x, out: pt.Out):
        lang.store_tile(lang.make_tile_window(out, (8,)), lang.load_tile(lang.make_tile_window(x, (8,)), fill=-1))

    refusal(pad, f"fill=-1 does not fit in {dtype}", np.ones(3, dtype), np.empty(8, "int32"))
