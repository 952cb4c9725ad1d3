"""What shares registers and what does not, and what `~` means, whatever the dtype and whatever was folded."""

import copy
import operator

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from tests.support import elementwise, on

X = np.arange(1, 9)
UPDATES = ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"]


@on("gfx942")
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int8"])
def test_every_alias_and_view_sees_an_update(where, dtype):
    for name in UPDATES[:7] if dtype.startswith("float") else UPDATES:

        def update(tile, name=name):
            aliases, column = [tile], tile[:, None]
            assert getattr(operator, name)(tile, 3) is tile
            return aliases[0] + lang.reduce(column, "sum", 1)

        expected = 2 * getattr(operator, f"__{name[1:]}__")(X, 3)
        np.testing.assert_allclose(elementwise(where, update, X.astype(dtype), "float32"), expected, 1e-6, err_msg=name)


@on("gfx942")
def test_widening_keeps_every_bit(where):
    def update(tile):
        tile += 2048
        tile *= 64
        return tile

    assert np.array_equal(elementwise(where, update, X.astype("float16"), "float32"), (X + 2048) * 64)


NEW_TILES = {
    "cast": lambda t: lang.cast_tile(t, t.dtype),
    "plus": operator.pos,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "power": lambda t: t**1,
    "where": lambda t: lang.where(lang.warp_id() == 0, t, t),
    "maximum": lambda t: lang.maximum(t, t),
    "redistribute": lambda t: lang.redistribute(t, t.distribution),
    "slice": lambda t: lang.slice_tile(t, (0,), t.shape),
}


@on("gfx942")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("make", NEW_TILES.values(), ids=NEW_TILES)
def test_all_else_makes_a_new_tile(where, dtype, make):
    def spoil(tile):
        make(tile).assign(0)
        return tile

    assert np.array_equal(elementwise(where, spoil, X.astype(dtype)), X)


@pytest.mark.parametrize("warps", [1, 2])
@pytest.mark.parametrize("blocks", [1, 2])
def test_negation_is_logical_whether_or_not_a_comparison_is_decided(warps, blocks):
    @pt.kernel(grid=blocks, warps=warps, target="gfx942")
    def kernel(out: pt.InOut):
        warp, block, nothing = lang.warp_id(), lang.block_id(), lang.make_tile((), fill=0) > 1
        truths = [
            *(warp == 0, (warp + block) * 2 < 1, lang.lane_id() // 64 == 0, lang.grid_size() > 0),
            *(True & (warp == 0), (warp == 0) ^ (block == 1), lang.let("first", warp == 0)),
            *(lang.IndexVariable(block == 0).get(), lang.where(warp == 0, block == 0, False)),
            *(lang.minimum(warp, 1) == 0, nothing | (warp == 0), (block == 0) & ~nothing),
        ]
        with lang.when((block == 0) & (lang.thread_id() == 0)):
            for at, truth in enumerate(truths):
                lang.store_tile(lang.make_tile_window(out, (1,), (at,)), lang.where(~truth, 0.0, 1.0))

    assert kernel(np.zeros(12, "float32")).all()


def test_negating_a_number_is_refused_whatever_its_range():
    @pt.kernel(grid=2, warps=1)
    def kernel(out: pt.Out):
        lang.store_tile(lang.make_tile_window(out, (1,), (lang.block_id(),)), ~lang.block_id())

    with pytest.raises(pt.SpecError, match="block_x is not one"):
        kernel(np.zeros(2, "int32"))


# ---- An epilogue's function stands for the whole result ----

RNG = np.random.default_rng(0)
A, B = RNG.integers(1, 4, (100, 16)).astype("float16"), RNG.integers(1, 4, (16, 200)).astype("float16")


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_reduction_is_right_where_a_slice_holds_the_whole_row(target):
    gemm = Gemm(epilogue=lambda c: c - lang.reduce(c + 1, "min", -1, keepdims=True), target=target)
    product = A.astype(float) @ B[:, :24]
    assert np.array_equal(gemm(A, B[:, :24]), product - 1 - product.min(1, keepdims=True))
    with pytest.raises(pt.SpecError, match=r"^test_aliases.py:\d+.*looks across elements.*columns.*ReduceOp"):
        gemm(A, B)


def test_coordinates_count_in_the_whole_result():
    def lower_triangle(c):
        row, column = lang.tile_coordinates(c)
        return lang.where(column <= row, c, 0)

    gemm, expected = Gemm(epilogue=lower_triangle), np.tril(A.astype(float) @ B)
    assert np.array_equal(gemm(A, B), expected) and np.array_equal(gemm.reference(A, B), expected)


def test_a_shape_is_the_whole_results():
    gemm = Gemm(epilogue=lambda c: c / c.shape[-1] + c.shape[0], out_dtype="float32")
    np.testing.assert_allclose(gemm(A, B), A.astype(float) @ B / 200 + 100, rtol=1e-6)


def test_a_tile_serves_one_slice_alone():
    kept = {}

    def keeping(c, bias):
        kept["bias"] = kept.get("bias", bias)
        return c + kept["bias"]

    def handing_on(c):
        kept["before"] = c
        return 2 * c

    with pytest.raises(pt.SpecError, match=r"^test_aliases.py:\d+.*left from another slice"):
        Gemm(epilogue=keeping, shape=pt.TileGemmShape((128, 128, 32))).plan(A, B, bias=B[0])
    chain = ep.ElementwiseOp(handing_on) >> ep.Default2DEpilogue(lambda c: c - kept["before"])
    assert np.array_equal(
        Gemm(epilogue=chain, shape=pt.TileGemmShape((128, 128, 32))).plan(A, B)(A, B), A.astype(float) @ B
    )
