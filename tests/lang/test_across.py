"""Scans, reductions by a function, positions of extremes, and splitting and joining, in several distributions."""

import functools
import itertools

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import ConvForward, Gemm
from tests.support import F32, on, refusal

SHAPE = (96, 64)
LAYOUTS = {
    "rows": lambda: lang.default_distribution(SHAPE),
    "columns": lambda: lang.default_distribution(SHAPE[::-1]).transposed(),
    "accumulator": lambda: lang.BlockGemm((*SHAPE, 16), "float16", (2, 2), transpose_c=False).c_distribution,
}
on_each_layout = pytest.mark.parametrize(
    ("where", "layout"),
    [
        *zip(["host:gfx942", "sm_80", "gfx1100"], LAYOUTS),
        *(pytest.param("gpu", layout, marks=pytest.mark.gpu) for layout in LAYOUTS),
    ],
    indirect=["where"],
)
RNG = np.random.default_rng(0)
INTS = RNG.integers(-9, 10, SHAPE).astype(np.int32)


@pt.kernel(grid=1, warps=4)
def apply(x, outs: pt.Out, function: pt.Const, layout: pt.Const = "rows"):
    tile = lang.load_tile(lang.make_tile_window(x, SHAPE, None, LAYOUTS[layout]()))
    for out, result in zip(outs, function(tile), strict=True):
        lang.store_tile(lang.make_tile_window(out, result.shape or (1,)), result)


def check(where, function, x, expected, layout="rows"):
    outs = [np.empty(np.shape(value) or (1,), x.dtype) for value in expected]
    where(apply, x, outs, function, layout)
    for out, value in zip(outs, expected):
        np.testing.assert_array_equal(out, value)


def then(first, second):
    """Composes the maps `x -> a x + b`, which do not commute. int32 wraps, so it is exact."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def recurrence(a, b):
    """Along the first axis."""
    return np.array([offset for _, offset in itertools.accumulate(zip(a, b), then)])


@on_each_layout
def test_scans_and_reductions_keep_the_order(where, layout):
    def function(x):
        maps = (2 * x + 1, x)
        scans = [lang.scan(x, "sum", 0), lang.scan(x, "max"), lang.scan(maps, then, 0)[1], lang.scan(maps, then, 1)[1]]
        return [*scans, lang.reduce(maps, then, 0)[1], lang.reduce(maps, then)[1], lang.scan(x > 0, "sum", 1)]

    a, b = 2 * INTS + 1, INTS
    scans = [INTS.cumsum(0), np.maximum.accumulate(INTS, 1), recurrence(a, b), recurrence(a.T, b.T).T]
    totals = [recurrence(a, b)[-1], recurrence(a.reshape(-1, 1), b.reshape(-1, 1))[-1]]
    check(where, function, INTS, [*scans, *totals, (INTS > 0).cumsum(1)], layout)


@on_each_layout
def test_the_first_of_equals_wins_and_nan_beats_all(where, layout):
    x = INTS.astype(F32)
    x[5], x[:, 7] = -np.inf, np.inf
    x[[3, 3, 50], [40, 9, 40]] = np.nan

    def positions(module, x):
        return [function(x, axis) for function in (module.argmax, module.argmin) for axis in (0, -1, None)]

    check(where, functools.partial(positions, lang), x, positions(np, x), layout)


@on("gfx942")
def test_top_k_of_each_row(where):
    def top(x):
        (_, columns), found = lang.tile_coordinates(x), []
        for _ in range(3):
            found.append(lang.argmax(x, 1, keepdims=True))
            x = lang.where(columns == found[-1], -100, x)
        return [lang.join(found, 1)]

    check(where, top, INTS, [np.argsort(-INTS, 1, kind="stable")[:, :3]])


@on_each_layout
def test_split_join_and_reshape_are_numpys(where, layout):
    def shapes(split, join, reshape, x):
        left, right = split(x, 2, 1)
        pairs = split(reshape(x, (96, -1, 2)), 2, 2)
        return [
            *split(x, 3, 0),
            join([right, left, right], -1),
            join([right, left], 1) + x,
            join(split(x, [5, 40], 0)[::-1], 0),
            join(split(x, [32], 0)[::-1], 0),
            reshape(join(pairs[::-1], 2), SHAPE),
            reshape(x, (4, 16, 96)),
        ]

    x = RNG.integers(-999, 999, SHAPE).astype("float16")
    expected = shapes(np.split, np.concatenate, np.reshape, x)
    check(where, functools.partial(shapes, lang.split, lang.join, lang.reshape), x, expected, layout)


def test_what_stays_in_its_threads_needs_no_lds():
    def swapped(x):
        even, odd = lang.split(lang.reshape(x, (96, 32, 2)), 2, 2)
        return [x + lang.reshape(lang.join([odd, even], 2), SHAPE) + lang.join(lang.split(x, [32], 0)[::-1], 0)]

    report = apply.replace(target="sm_80").simulate(INTS, [np.empty_like(INTS)], swapped)
    assert report.lds_bytes == 0


def test_a_tile_that_is_larger_than_lds_passes_through_it_in_halves():
    @pt.kernel(grid=1, warps=4, target="gfx942", makes={"out": "x"})
    def rotate_half(x, out: pt.Out):
        tile = lang.load_tile(lang.make_tile_window(x, (192, 128)))
        left, right = lang.split(tile, 2, 1)
        lang.store_tile(lang.make_tile_window(out, (192, 128)), tile + lang.join([-right, left], 1))

    x = RNG.integers(-999, 999, (192, 128)).astype(F32)
    assert np.array_equal(rotate_half(x), x + np.hstack([-x[:, 64:], x[:, :64]]))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: lang.split(x, 5, 0), "divides it"),
        (lambda x: lang.split(x, [9, 9], 0), "rising"),
        (lambda x: lang.split(x, 2, 2), "axis=2 does not exist"),
        (lambda x: lang.join([x, x.T], 0), "differ only along axis 0"),
        (lambda x: lang.join(x, 0), "a list of tiles"),
        (lambda x: lang.reshape(x, (-1, -1)), "as many elements"),
        (lambda x: lang.scan(x, "prod"), "give a function"),
        (lambda x: lang.scan((x, x), "sum"), "two such tuples"),
        (lambda x: lang.reduce(x, lambda a, b: None), "returned None"),
        (lambda x: lang.argmax(x, (0, 1)), "does not exist"),
    ],
)
def test_a_mistake_is_refused_at_its_line(function, reason):
    assert "test_across.py:" in refusal(apply, reason, INTS, [np.empty_like(INTS)], function)


def across_a_row(c):
    last_positive = lang.reduce(c, lambda earlier, later: lang.where(later >= 0, later, earlier), 1, keepdims=True)
    return lang.scan(c, "sum", 1) + 100 * lang.argmax(c - 50, 1, keepdims=True) + last_positive


@pytest.mark.parametrize("batch", [(), (3,)])
def test_an_epilogues_function_is_right_or_refused(batch):
    gemm = Gemm(epilogue=across_a_row, out_dtype="float32", target="gfx942")
    a, b = (RNG.integers(-2, 3, (*batch, *shape)).astype("float16") for shape in [(20, 8), (8, 13)])
    c = a.astype(float) @ b
    last = np.take_along_axis(c, np.where(c >= 0, np.arange(13), 0).max(-1, keepdims=True), -1)
    expected = c.cumsum(-1) + 100 * c.argmax(-1, keepdims=True) + last
    np.testing.assert_array_equal(gemm(a, b), expected)
    np.testing.assert_array_equal(gemm.reference(a, b), expected)
    refusal(gemm, "looks across elements", a, np.ones((*batch, 8, 2000), "float16"))


@pytest.mark.parametrize("axes", ["NCHW", "NHWC"])
def test_the_reference_of_a_convolution_looks_across_the_same_matrix(axes):
    conv = ConvForward(axes=axes, epilogue=across_a_row, out_dtype="float32", target="gfx942")
    x = RNG.integers(-2, 3, (2, 4, 4, 4)).astype("float16")
    w = RNG.integers(-2, 3, (8, 4, 1, 1) if axes == "NCHW" else (8, 1, 1, 4)).astype("float16")
    np.testing.assert_array_equal(conv(x, w), conv.reference(x, w))
