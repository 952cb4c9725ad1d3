"""Scales, lists of inputs, the four stores, further outputs and reductions."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from tests.support import (
    BF16,
    COMP_V3,
    F32,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    fp32_steps,
    normal,
    on,
    on_both_pipelines,
    operands,
    product,
    refusal,
    unit,
)

M, N = 72, 136
A, B = operands(M, N, 104)
C, SLACK = product(A, B)
TAIL = ep.Default2DEpilogue()


@on_both_pipelines
def test_row_and_column_scales_follow_the_slices(where, gemm):
    row, col = normal(M, dtype=F32), normal(N, dtype=F32)
    out = where(gemm.replace(epilogue=ep.ScaleRowColOp("row", "col") >> ep.CShuffleEpilogue()), A, B, row=row, col=col)
    scale = np.outer(f64(row), f64(col))
    assert_close(out, C * scale, abs(scale) * (SLACK + fp32_steps(C)))


@on_both_pipelines
def test_any_number_of_ds(where, gemm):
    gemm = where.spec(gemm.replace(epilogue=lambda c, *ds: sum(ds, c)))
    for ds in ([], [normal(M, N), normal(N, dtype=BF16), 0.5]):
        total = sum(f64(np.asarray(d)) for d in ds)
        assert_close(where(gemm, A, B, ds=ds), C + total, SLACK + fp32_steps(C, *ds))


@on_both_pipelines
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("op", ["add", "atomic_add", "atomic_max"])
def test_stores_that_combine(where, gemm, op, dtype):
    out, old = among_sentinels(M, N, dtype=dtype), (normal(M, N) - 10).astype(dtype)
    out[...] = old
    gemm = gemm.replace(epilogue=ep.ElementwiseOp(lambda c: -abs(c)) >> ep.StoreOp(op) >> ep.MoveWindowsOp())
    expected = np.maximum(-abs(C), f64(old)) if op == "atomic_max" else f64(old) - abs(C)
    assert_close(where(gemm, A, B, out=out), expected, SLACK + unit(dtype) * abs(C) + fp32_steps(C))
    assert_only_wrote(out)
    refusal(gemm, "pass out=", A, B)


@on_both_pipelines
def test_a_pre_activation_and_an_output_in_place_of_its_residual(where, gemm):
    chain = ep.StoreOp(to="before") >> ep.Default2DEpilogue(lambda c, residual: lang.relu(c) + residual)
    before, residual = among_sentinels(M, N, dtype=F32, order="F"), normal(M, N)
    expected = np.maximum(C, 0) + f64(residual)
    assert_close(
        where(gemm.replace(epilogue=chain), A, B, before=before, residual=residual, out=residual),
        expected,
        SLACK + fp32_steps(expected),
    )
    assert_close(before, C, SLACK)
    assert_only_wrote(before)


@on_both_pipelines
@pytest.mark.parametrize(
    ("op", "axis", "fields"),
    [
        ("sum", None, {}),
        ("sum", -2, {"split_k": 2}),
        ("max", -1, {}),
        ("min", (0, 1), {}),
        ("sum", 2, {"partitioner": pt.StreamKTilePartitioner()}),
        ("atomic_add", (0, 2), {}),
        ("atomic_max", 0, {}),
    ],
    ids=str,
)
def test_reductions_leave_the_padding_out(where, gemm, op, axis, fields):
    """All values are negative, and 1 / c is infinite in the padding."""
    a, b = (abs(x) for x in operands(M, N, 200, batch=(3,)))
    chain = ep.ReduceOp(op, to="total", fn=lambda c, scale: scale / c, axis=axis) >> TAIL
    expected = getattr(np, {"atomic_add": "sum", "atomic_max": "max"}.get(op, op))(-3 / product(a, b)[0], axis)
    total = np.full(expected.shape, {"atomic_add": 0, "atomic_max": -np.inf}.get(op, np.nan), F32)
    out = where.crowded(gemm.replace(epilogue=chain, **fields), a, b, total=total, scale=-3)
    np.testing.assert_allclose(total, expected, rtol=2e-5)
    assert_close(out, *product(a, b))


@on("gfx1100", "host:gfx942")
def test_a_reduction_after_lds_and_of_nothing(where):
    gemm = COMP_V3.replace(
        epilogue=ep.CastAndStoreToLdsOp(F32) >> ep.LoadFromLdsOp() >> ep.ReduceOp("sum", "total", axis=0) >> TAIL
    )
    total = np.full((1, N), np.nan, F32)
    where(gemm, A, B, total=total)
    assert_close(total[0], C.sum(0), SLACK.sum(0))
    where(gemm, A[:0], B, total=total)
    assert not total.any()


@pytest.mark.parametrize(
    ("reduce", "total", "reason"),
    [
        (ep.ReduceOp("sum", "total", axis=-1), np.zeros(M, F32), r"the reduction has \(2, 2, 72\)"),
        (ep.ReduceOp("sum", "total", axis=4), np.zeros(M, F32), "has axis=4"),
        (ep.ReduceOp("sum", "total", axis=(0, 2, 3)), np.zeros(2, F32), "use 'atomic_add' or 'atomic_max'"),
    ],
)
def test_bad_reductions(reduce, total, reason):
    refusal(COMP_V3.replace(epilogue=reduce >> TAIL), reason, *operands(M, N, 8, batch=(2, 2)), total=total)
