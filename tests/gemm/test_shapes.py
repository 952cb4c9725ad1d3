"""Gemm has numpy.matmul's shapes."""

import numpy as np
import pytest

from pytile.ops import Gemm
from tests.support import (
    among_nan,
    among_sentinels,
    assert_close,
    assert_product,
    fp32_steps,
    is_untouched,
    normal,
    on,
    on_both_pipelines,
    operands,
    product,
)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 64), (64, 40)),
        ((40, 64), (64, 1)),
        ((40, 1), (1, 24)),
        ((1, 1), (1, 1)),
        ((64,), (64, 40)),
        ((40, 65), (65,)),
        ((65,), (65,)),
        ((64,), (3, 64, 8)),
        ((2, 1, 9, 16), (3, 16, 24)),
    ],
    ids=str,
)
def test_sizes_of_one_vectors_and_broadcasting(where, a_shape, b_shape):
    a, b = among_nan(normal(*a_shape, seed=1)), among_nan(normal(*b_shape, seed=2))
    assert_product(where(Gemm(), a, b), a, b)


@on_both_pipelines
@pytest.mark.parametrize(("a_batch", "b_batch"), [((3,), (3,)), ((2,), ()), ((2, 1), (1, 3))], ids=str)
def test_batches(where, gemm, a_batch, b_batch):
    where.check(gemm, among_nan(normal(*a_batch, 72, 40)), among_nan(normal(*b_batch, 40, 24)))


@on_both_pipelines
def test_an_axis_of_one_may_have_any_stride(where, gemm):
    a, b = operands(1, 1, 64)
    strided = np.lib.stride_tricks.as_strided
    a, b = strided(a, strides=(-6, 2)), strided(b, strides=(2, 1 << 40))
    where.check(gemm, a, b)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(("batch", "m", "n"), [(2, 0, 8), (2, 8, 0), (0, 8, 8)])
def test_an_empty_result(where, batch, m, n):
    gemm, (a, b) = where.spec(Gemm()), operands(m, n, 16, batch=(batch,))
    assert where(gemm, a, b).shape == (batch, m, n)
    out = among_sentinels(batch, m, n)
    assert is_untouched(where(gemm, a, b, out=out))


@on_both_pipelines
def test_no_k_gives_the_epilogue_of_zeros(where, gemm):
    bias = normal(24)
    out = where(gemm.replace(epilogue=lambda c, bias: c + bias), normal(70, 0), normal(0, 24), bias=bias)
    assert np.array_equal(out, np.broadcast_to(bias, (70, 24)))


@on("gfx942")
@pytest.mark.parametrize(("a_shape", "b_shape"), [((16,), (16, 24)), ((24, 16), (16,)), ((16,), (16,))], ids=str)
def test_an_input_broadcasts_against_a_result_that_lost_an_axis(where, a_shape, b_shape):
    a, b = normal(*a_shape, seed=1), normal(*b_shape, seed=2)
    c, slack = product(a, b)
    bias = normal(*c.shape)
    gemm = Gemm(epilogue=lambda c, bias: c + bias)
    assert_close(where(gemm, a, b, bias=bias), c + bias, slack + fp32_steps(c, bias))
    np.testing.assert_allclose(gemm.reference(a, b, bias=bias), c + bias, rtol=1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
def test_more_batches_than_a_grid_axis_holds(where):
    a, b = normal(70000, 8, 16), normal(70000, 16, 8)
    assert_product(where(Gemm(), a, b), a, b)
