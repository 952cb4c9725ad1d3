"""Every chain means the same under every pipeline, and one that cannot work is refused."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from tests.support import (
    COMP_V3,
    F16,
    F32,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    fp32_steps,
    normal,
    on_both_pipelines,
    operands,
    product,
    refusal,
    unit,
)

M, N, K = 72, 136, 40
CAST, LOAD, STORE, MOVE = ep.CastAndStoreToLdsOp(), ep.LoadFromLdsOp(), ep.StoreOp(), ep.MoveWindowsOp()
A, B = operands(M, N, K)
C, SLACK = product(A, B)
ROUNDED = SLACK + unit(F16) * np.abs(C)


class LoadFromLds(ep.EpilogueOp):
    def __call__(self, ctx):
        lang.block_sync_lds()
        ctx.out_tile = lang.load_tile(ctx.lds_read_window)


class MaskAndShift(ep.EpilogueOp):
    inputs, scalars = ("shift",), ("beta",)

    def __call__(self, ctx):
        row, column = ctx.coordinates
        ctx.tile = lang.where(column <= row, ctx.tile, 0) + ctx.read("beta") * ctx.read("shift")


def add(c, d):
    return c + d


CHAINS = {
    "function": (add, SLACK),
    "Default2D": (ep.Default2DEpilogue(add), SLACK),
    "CShuffle": (ep.CShuffleEpilogue(add), ROUNDED),
    "before the cast": (ep.ElementwiseOp(add) >> CAST >> LOAD >> STORE >> MOVE, SLACK),
    "fp32 LDS": (ep.CastAndStoreToLdsOp(F32) >> LOAD >> ep.ElementwiseOp(add) >> STORE >> MOVE, SLACK),
    "twice through LDS": (CAST >> LOAD >> ep.ElementwiseOp(add) >> CAST >> LOAD >> STORE >> MOVE, ROUNDED),
    "a user's load": (CAST >> LoadFromLds() >> ep.ElementwiseOp(add) >> STORE >> MOVE, ROUNDED),
}


@on_both_pipelines
@pytest.mark.parametrize("name", CHAINS)
def test_every_chain_under_every_pipeline(where, gemm, name):
    (chain, slack), d, out = CHAINS[name], among_nan(normal(M, N)), among_sentinels(M, N)
    where(gemm.replace(epilogue=chain), A, B, d=d, out=out)
    assert_close(out, C + f64(d), slack + fp32_steps(C, d))
    assert_only_wrote(out)


@on_both_pipelines
def test_position_sets_precision(where, gemm):
    a, b = np.array([[2048, 1]], F16), np.ones((2, 1), F16)  # fp16 has no 2049
    results = [
        where(gemm.replace(epilogue=make(lambda c: c - 2048)), a, b).item()
        for make in (ep.CShuffleEpilogue, ep.Default2DEpilogue, lambda function: function)
    ]
    assert results == [0, 1, 1]


@on_both_pipelines
@pytest.mark.parametrize(
    "d",
    [normal(N), normal(M, 1), normal(N, M).T, normal(M, N, dtype=np.float64), normal(M, 2 * N)[::-1, ::2], normal()],
    ids=["row", "column", "transposed", "float64", "strided", "0-d"],
)
def test_an_input_broadcasts_in_its_own_dtype_and_strides(where, gemm, d):
    assert_close(where(gemm.replace(epilogue=add), A, B, d=d), C + f64(d), SLACK + fp32_steps(C, d))


@on_both_pipelines
def test_a_users_op_gets_its_keywords_and_coordinates(where, gemm):
    gemm, shift = gemm.replace(epilogue=MaskAndShift() >> STORE >> MOVE), normal(N)
    expected = np.tril(C) + 0.25 * f64(shift)
    assert_close(where(gemm, A, B, beta=0.25, shift=shift), expected, SLACK + fp32_steps(C, shift))
    np.testing.assert_allclose(gemm.reference(A, B, beta=0.25, shift=shift), expected, atol=1e-12)


def test_scalars_change_without_a_new_kernel():
    gemm = COMP_V3.replace(epilogue=ep.ScaleScalarOp("alpha", "beta") >> STORE >> MOVE)
    plan = gemm.plan(A, B, alpha=1, beta=1)
    for alpha in (1, 0.5, np.float32(2)):
        assert gemm.plan(A, B, alpha=alpha, beta=4) is plan
        assert_close(plan(A, B, alpha=alpha, beta=4), 4 * alpha * C, 4 * alpha * SLACK)


def test_a_parameter_with_a_default_may_be_left_out():
    gemm = COMP_V3.replace(epilogue=lambda c, scale=2.0: c * scale)
    assert_close(gemm(A, B), 2 * C, 2 * SLACK)
    assert_close(gemm(A, B, scale=-4), -4 * C, 4 * SLACK)


@pytest.mark.parametrize(
    ("chain", "reason"),
    [
        (CAST >> LOAD >> MOVE, r"never stores to out; add ep.StoreOp\(\)"),
        (CAST >> LOAD >> STORE, "never moves its windows"),
        (LOAD >> STORE >> MOVE, "reads LDS in LoadFromLdsOp before anything is there"),
        (CAST >> STORE >> MOVE, "put ep.LoadFromLdsOp"),
        (MOVE >> STORE, "after moving it"),
        (STORE >> STORE >> MOVE, "stores to out twice"),
        (STORE >> MOVE >> MOVE, "has not moved the window of out to slice 1"),
        (lambda c: None, "returned None"),
        (lambda c: c if c > 0 else 0, r"test_chains.py:\d+: .*lang.where"),
        (lambda c: np.exp(c), "lang.exp"),
        (lambda c: c + C, "pass it to the call as a keyword"),
    ],
)
def test_a_broken_chain_is_refused(chain, reason):
    gemm = Gemm(shape=pt.TileGemmShape((128, 128, 32)), epilogue=chain, target="gfx942")
    refusal(gemm, reason, A, B, out=among_sentinels(M, N))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: CAST >> ep.LoadFromLdsOp, r"as in LoadFromLdsOp\(\)"),
        (lambda: CAST >> add, "wrap a function in ep.ElementwiseOp"),
        (lambda: ep.ScaleScalarOp(0.5), "name its scalars"),
        (lambda: ep.StoreOp("max"), "'set' or 'add' or 'atomic_add' or 'atomic_max'"),
        (lambda: Gemm(epilogue=ep.CShuffleEpilogue), "has to be called"),
        (lambda: Gemm(epilogue=lambda c, out: c), "'out', which Gemm reserves"),
        (lambda: Gemm(epilogue=lambda c, stream: c), "'stream', which Gemm reserves"),
        (lambda: Gemm(epilogue=lambda c, mode: c), "'mode', which Gemm reserves"),
        (lambda: Gemm(epilogue=lambda c, a: c), "'a', which Gemm reserves"),
    ],
)
def test_a_mistake_in_building_is_refused_at_once(make, reason):
    with pytest.raises(pt.SpecError, match=reason):
        make()
