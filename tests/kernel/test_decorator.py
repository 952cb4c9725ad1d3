import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F32, among_sentinels, assert_only_wrote, normal, on, refusal


@pt.kernel(grid=lambda x, rows: lang.ceil_div(x.shape[0], rows), warps=2, makes={"out": "x"})
def scale(x, alpha, out: pt.Out, first: int = 0, rows: pt.Const[int] = 8):
    for column in lang.range(0, x.shape[1], 64):
        origin = (lang.block_id() * rows, column)
        tile = lang.load_tile(lang.make_tile_window(x, (rows, 64), (origin[0] + first, column)))
        lang.store_tile(lang.make_tile_window(out, (rows, 64), origin), tile * alpha)


X = normal(21, 72, dtype=F32)


@on("gfx942", "sm_80")
def test_arrays_floats_integers_and_constants(where):
    assert np.array_equal(where(scale, X, 2), 2 * X)
    out = among_sentinels(21, 72, dtype=F32)
    assert where(scale, X, alpha=-1, out=out, first=-2, rows=4) is out
    assert np.array_equal(out, np.pad(-X, ((2, 0), (0, 0)))[:21])
    assert_only_wrote(out)


def test_only_a_constant_needs_a_new_kernel():
    source = scale.plan(X, 1, first=1).source
    assert scale.plan(X[:9], 2, first=-5).source == source != scale.plan(X, 1, first=1, rows=4).source
    with pytest.raises(pt.SpecError, match="constants"):
        scale.plan(X, 1, first=1)(X, 1, first=1, rows=4)


@on("gfx942")
def test_lists_and_several_outputs(where):
    @pt.kernel(grid=1, warps=1, makes={"count": lambda: pt.TensorSpec((1,), "int32")})
    def accumulate(parts, total: pt.InOut, count: pt.Out):
        for part in parts:
            lang.update_tile(lang.make_tile_window(total, (64,)), lang.load_tile(lang.make_tile_window(part, (64,))))
        lang.store_tile(lang.make_tile_window(count, (1,)), len(parts))

    total, count = where(accumulate, [X[0, :50], X[1, :50]], np.ones(50, F32))
    assert np.array_equal(total, 1 + X[0, :50] + X[1, :50]) and count.tolist() == [2]


@pytest.mark.parametrize(
    ("args", "keywords", "reason"),
    [
        ((X,), {}, "needs the argument 'alpha'"),
        ((X, 1), {"first": 0.5}, "first=0.5, but it must be an int"),
        ((X, 1), {"rows": X}, "rows is an array"),
        ((X, 1), {"out": X}, "out overlaps x"),
        ((X, 1), {"out": 3}, "out is a number"),
    ],
)
def test_bad_arguments(args, keywords, reason):
    refusal(scale, reason, *args, **keywords)


def test_bad_definitions():
    with pytest.raises(pt.SpecError, match=r"test_decorator.py:\d+: the kernel has no output"):
        pt.kernel(grid=1, warps=1)(lambda x: None)
    with pytest.raises(pt.SpecError, match="reserve the name 'stream'"):
        pt.kernel(grid=1, warps=1)(lambda stream: None)
    refusal(scale.replace(grid=lambda y: 1), "asks for 'y'; it may name any of", X, 1)
    refusal(scale.replace(grid=lambda x: x.shape[0] - 30), "the grid has -9 blocks", X, 1)
