import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F32, normal, on

SHAPE = (96, 64)
LAYOUTS = {
    "rows": lambda: lang.default_distribution(SHAPE),
    "columns": lambda: lang.default_distribution(SHAPE[::-1]).transposed(),
    "accumulator": lambda: lang.BlockGemm((*SHAPE, 16), "float16", (2, 2), transpose_c=False).c_distribution,
}
X = normal(*SHAPE, dtype=F32)


@pt.kernel(grid=1, warps=4, makes={"out": "x"})
def apply(x, out: pt.Out, layout: pt.Const, function: pt.Const):
    tile = lang.load_tile(lang.make_tile_window(x, SHAPE, None, LAYOUTS[layout]()))
    lang.store_tile(lang.make_tile_window(out, SHAPE), function(tile))


@on("gfx942", "gfx1100", "sm_80", "host:gfx942")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_thread_that_took_part_gets_the_reduction(where, layout):
    def mix(x, reduce=lang.reduce):
        return (
            x
            - reduce(x, "max", 1, True)
            + 2 * reduce(x, "min", 0, True)
            + reduce(x, "sum", -2) / 8
            + reduce(x, "sum") / 64
        )

    expected = mix(X.astype(float), lambda x, op, axis=None, keep=False: getattr(np, op)(x, axis, keepdims=keep))
    np.testing.assert_allclose(where(apply, X, layout=layout, function=mix), expected, atol=1e-5)


@on("gfx942", "sm_80")
def test_redistribute_lets_tiles_of_two_layouts_meet(where):
    def double(x):
        rows = lang.redistribute(x, LAYOUTS["rows"]())
        return lang.redistribute(rows, x.distribution) + x

    assert np.array_equal(where(apply, X, layout="accumulator", function=double), 2 * X)
