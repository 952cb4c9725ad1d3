"""Broadcasting, masks, transposes, gathers, atomics and run-time control, in kernels that name no distribution."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.targets import TARGETS
from tests.support import F16, F32, assert_close, normal, on, operands_of, product

EVERYWHERE = on("gfx942", "sm_80", "host:gfx942")
X, TILE = normal(20, 40, dtype=F32), (32, 64)


def window(view, lengths=TILE):
    return lang.make_tile_window(view, lengths)


@EVERYWHERE
def test_rows_and_columns_broadcast_and_padding_is_masked(where):
    @pt.kernel(grid=1, warps=4, makes={"out": "x"})
    def kernel(x, by_row, by_column, out: pt.Out):
        tile = lang.load_tile(window(x))
        tile = tile * lang.load_tile(window(by_row, (32, 1)), like=tile) + lang.load_tile(
            window(by_column, (64,)), like=tile
        )
        row, column = lang.tile_coordinates(tile)
        smallest = lang.reduce(lang.where(lang.tile_mask(window(x)), tile + 100, np.inf), "min", axis=1)
        lang.store_tile(window(out), lang.where(column >= row, tile, smallest[:, None]))

    expected = X * X[:, :1] + X[0]
    expected = np.where(np.triu(np.ones(X.shape, bool)), expected, expected.min(1, keepdims=True) + 100)
    np.testing.assert_allclose(where(kernel, X, X[:, :1], X[0]), expected, rtol=1e-6, atol=1e-6)


@EVERYWHERE
def test_three_ways_to_transpose(where):
    @pt.kernel(grid=1, warps=2)
    def kernel(x, out: pt.Out):
        tile = lang.load_tile(window(x))
        moved = lang.redistribute(tile.T, lang.default_distribution((64, 32)))
        lang.store_tile(window(out, (64, 32)), moved + 2 * lang.load_tile(window(x.mT, (64, 32))))

    assert np.array_equal(where(kernel, X, np.empty((40, 20), F32)), X.T + 2 * X.T)


@pt.kernel(grid=1, warps=2)
def embed(table, ids, out: pt.Out):
    like = lang.make_tile(TILE)
    rows = lang.load_tile(window(ids, (32, 1)), like=like)
    lang.store_tile(window(out), lang.gather(window(table), rows, None, fill=-1))


@EVERYWHERE
def test_gathering_rows_keeps_wide_loads_and_masks_bad_indices(where):
    ids = np.array([[3], [19], [3], [-1], [20], [0]], np.int32)
    expected = np.where((ids >= 0) & (ids < 20), X[ids[:, 0] % 20], -1)
    assert np.array_equal(where(embed, X, ids, np.empty((6, 40), F32)), expected)
    report = where.spec(embed).simulate(X, ids, np.empty((6, 40), F32))
    assert [row.vector_bytes for row in report.traffic if row.memory == "table"] == [16]


@EVERYWHERE
def test_a_histogram_by_atomics_from_many_blocks(where):
    @pt.kernel(grid=lambda x: x.shape[0], warps=1)
    def histogram(x, counts: pt.InOut):
        bins = lang.load_tile(lang.make_tile_window(x, (64,), (lang.block_id(), 0)), fill=-1)
        lang.scatter(counts, bins * 0 + 1, bins, op="atomic_add")

    values = (abs(X) * 3).astype(np.int32)
    assert np.array_equal(where(histogram, values, np.zeros(16, np.int32)), np.bincount(values.ravel(), minlength=16))


def test_scattering_twice_to_one_element_is_a_race():
    @pt.kernel(grid=1, warps=1)
    def kernel(out: pt.InOut):
        (at,) = lang.tile_coordinates(lang.make_tile((64,)))
        lang.scatter(out, at, at // 2)

    with pytest.raises(pt.RaceError, match="give each element to one thread"):
        kernel(np.zeros(64, np.int32))


@EVERYWHERE
def test_loops_and_branches_carry_tiles_indices_and_windows(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(x, out: pt.Out, every: int):
        source, total, count = window(x, (1, 64)), lang.make_tile((1, 64), fill=0), lang.IndexVariable(0)
        for row in lang.range(x.shape[0]):
            with lang.when(row % every == 0):
                total += lang.load_tile(source)
                count.set(count.get() + 1)
            lang.move_tile_window(source, (1, 0))
        lang.store_tile(window(out, (1, 64)), total / count.get())

    np.testing.assert_allclose(where(kernel, X, np.empty((1, 40), F32), 3)[0], X[::3].mean(0), atol=1e-6)


@on(*TARGETS)
@pytest.mark.parametrize("dtype", [F16, F32, np.int8], ids=str)
def test_a_block_gemm_with_every_default_reads_windows(where, dtype):
    @pt.kernel(grid=1, warps=4)
    def kernel(a, b, out: pt.Out):
        gemm = lang.BlockGemm((32, 64, 64), a.dtype)
        total = gemm.zeros()
        gemm(total, window(a), window(b.mT, (64, 64)))
        lang.store_tile(window(out), total)

    a, b = operands_of(dtype, 20, 40, 48)
    assert_close(where(kernel, a, b, np.empty((20, 40), F32)), *product(a, b))
