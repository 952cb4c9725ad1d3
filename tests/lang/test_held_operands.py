"""A loop that holds one wgmma's operand in registers, and makes another's. ptxas 13.0 would mix the two up."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F16, F32, on_hopper

ROWS = 64


@pt.kernel(grid=1, warps=4, constant_axes={"a": [1]})
def two_products(a, b, out: pt.Out):
    size = a.shape[1]
    gemm = lang.make_gemm((ROWS, size, size), a.dtype)
    layout = lang.make_panel_lds_descriptor((ROWS, size), 2)
    staged = lang.make_tile_window(lang.allocate_lds(layout, a.dtype), (ROWS, size))
    lang.store_tile(staged, lang.load_tile(lang.make_tile_window(a, (ROWS, size))))
    lang.block_sync_lds()
    held, total = lang.load_tile(staged, distribution=gemm.a_distribution), gemm.zeros()

    def windows(step):
        rows = lang.make_tile_window(b, (size, size), (step * size, 0))
        return rows, lang.make_tile_window(b.mT, (size, size), (0, step * size))

    for _, (rows, columns) in lang.pipelined(b.shape[0] // size, windows):
        first = gemm.zeros()
        gemm(first, held, rows)
        gemm(total, lang.cast_tile(first, a.dtype), columns)
    lang.store_tile(lang.make_tile_window(out, (ROWS, size)), total)


@on_hopper
@pytest.mark.parametrize("size", [32, 64, 128])
def test_a_held_operand_serves_every_round(where, size):
    rng = np.random.default_rng(size)
    a, b = (rng.integers(-1, 2, (rows, size)) for rows in (ROWS, 3 * size))
    result = where(two_products, a.astype(F16), b.astype(F16), np.empty((ROWS, size), F32))
    assert np.array_equal(result, a @ b.T @ b)


def test_only_the_held_operand_is_refreshed():
    a, out = pt.TensorSpec((ROWS, 64), F16), pt.TensorSpec((ROWS, 64), F32)
    kernel = two_products.replace(target="sm_90").plan(a, a, out).source.partition("__global__")[2]
    assert kernel.count("pt_refresh(") == 1
