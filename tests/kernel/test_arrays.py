"""Arrays as they come: strided, overlapping, read-only, or of a type that cannot be served."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import Gemm, GroupedGemm, Permute
from tests.support import (
    BF16,
    COMP_V3,
    F16,
    F32,
    SENTINEL,
    advised,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    f64,
    fp32_steps,
    normal,
    on,
    operands,
    product,
    refusal,
)

everywhere = on("gfx942", "sm_90")
ADDING = ep.StoreOp("add") >> ep.MoveWindowsOp()
A, B = normal(40, 64), normal(64, 48)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@on("gfx942", "sm_90", "host:gfx942")
@pytest.mark.parametrize(
    "a",
    [A[::-1], A[:, ::-1], normal(40, 128)[:, ::2], np.broadcast_to(A[0], A.shape), read_only(A)],
    ids=["reversed rows", "reversed columns", "every other column", "zero stride", "read-only"],
)
def test_a_strided_input(where, a):
    where.check(Gemm(), a, B)


@everywhere
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.swapaxes(1, 2), lambda x: x[::-1, ::-1, ::-1]],
    ids=["plain", "transposed", "reversed"],
)
def test_a_strided_output_keeps_its_gaps(where, view):
    (a, b), big = operands(40, 40, 24, batch=(2,)), among_sentinels(4, 40, 42)
    out = view(big[::2, :, 1:-1])
    assert_product(where(Gemm(), a, b, out=out), a, b)
    assert_only_wrote(out)


@everywhere
def test_an_unaligned_call_after_an_aligned_one(where):
    gemm = where.spec(Gemm())
    plan = gemm.plan(A, B)
    assert_product(where(gemm, A, B), A, B)
    for a in (normal(40, 72)[:, 1:65], normal(40, 65)[:, :64]):
        assert_product(where(gemm, a, B), a, B)
        with pytest.raises(pt.SpecError, match="another kind of arguments"):
            plan(a, B, mode=where.mode)


@everywhere
def test_an_output_may_not_overlap_what_is_read(where):
    square, other, wide = normal(64, 64), normal(64, 64, seed=1), normal(65, 64)
    gemm, options = where.spec(Gemm()), {"mode": where.mode}
    refusal(gemm, "out overlaps a", square, other, out=square, **options)
    refusal(gemm, "out overlaps b", other, square, out=square.T, **options)
    refusal(where.spec(Permute((1, 0))), "out overlaps x", square, out=square, **options)
    residual = gemm.replace(epilogue=lambda c, residual: c + residual)
    refusal(residual, "out overlaps residual", square, other, residual=wide[1:], out=wide[:-1], **options)
    refusal(residual, "out overlaps residual", square, other, residual=wide[1:].T, out=wide[1:], **options)
    outs = [wide[1:], wide[:-1]]
    refusal(where.spec(GroupedGemm()), r"out\[.\] overlaps out\[.\]", [square] * 2, [other] * 2, out=outs, **options)


@everywhere
def test_arrays_that_share_a_buffer_harmlessly(where):
    residual, (exact, slack) = normal(40, 48), product(A, B)
    expected = exact + f64(residual)
    where(Gemm(epilogue=lambda c, residual: c + residual), A, B, residual=residual, out=residual)
    assert_close(residual, expected, slack + fp32_steps(expected))

    halves, b = normal(40, 128), normal(64, 64)
    a = halves[:, :64].copy()
    assert_product(where(Gemm(), halves[:, :64], b, out=halves[:, 64:]), a, b)
    assert np.array_equal(halves[:, :64], a)
    assert_product(where(Gemm(), b, b), b, b)


@pytest.mark.parametrize(
    ("spec", "out", "reason"),
    [
        (Gemm(), read_only(normal(40, 48)), "out is read-only"),
        (Gemm(), np.lib.stride_tricks.as_strided(normal(48), (40, 48), (0, 2)), "its own elements overlap"),
        (Gemm(), normal(48, 40), r"out has the shape \(48, 40\), but the result has \(40, 48\)"),
        (Gemm(out_dtype=F32), normal(40, 48), "out is float16, but out_dtype is float32"),
        (Gemm(epilogue=ADDING), None, "pass out="),
    ],
)
def test_an_output_that_cannot_be_written(spec, out, reason):
    refusal(spec, reason, A, B, out=out)


@on("host:gfx942")
def test_a_host_output_is_copied_in_and_its_gaps_survive(where):
    big, (exact, slack) = among_sentinels(40, 96, dtype=F32), product(A, B)
    out = big[:, ::2]
    out[...] = old = normal(40, 48, dtype=F32)
    where(COMP_V3.replace(epilogue=ADDING), A, B, out=out)
    assert_close(out, exact + old, slack + fp32_steps(exact))
    assert np.all(big[:, 1::2].copy().view(np.uint8) == SENTINEL)


def packed_field():
    records = np.zeros(A.shape, [("flag", "u1"), ("value", "f2")])
    records["value"] = A
    return records["value"]


@pytest.mark.parametrize(
    ("a", "reason"),
    [
        (A.astype(">f2"), "byte-swapped"),
        (packed_field(), r"strides of \(192, 3\) bytes"),
        (np.ma.masked_array(A), "masked array"),
    ],
    ids=["byte-swapped", "field", "masked"],
)
def test_memory_that_is_not_what_it_seems_comes_with_a_conversion(a, reason):
    converted = advised(refusal(Gemm(), reason, a, B), r"(?<=pass )a\.", a=a)
    assert_product(Gemm()(converted, B), A, B)


@pytest.mark.parametrize(
    ("target", "first", "second", "reason"),
    [
        *[("gfx942", dtype, dtype, f"a has the dtype {dtype}") for dtype in ("float64", "complex64", "bool")],
        ("gfx942", F16, BF16, "a is float16 and b is bfloat16"),
        ("gfx942", pt.float8_e4m3fn, pt.float8_e4m3fn, "a is float8_e4m3fn, which gfx942 lacks"),
        ("sm_90", pt.float8_e4m3fnuz, pt.float8_e4m3fnuz, "a is float8_e4m3fnuz, which sm_90 lacks"),
    ],
)
def test_a_type_is_never_cast_or_reinterpreted(target, first, second, reason):
    gemm, native = Gemm(target=target), pt.float8_e4m3fnuz if target == "gfx942" else pt.float8_e4m3fn
    gemm.plan(A.astype(native), B.astype(native))  # a kernel for the other 8-bit type must not be found
    refusal(gemm, reason, A.astype(first), B.astype(second))


@everywhere
def test_a_float64_bias_is_read_as_fp32(where):
    bias, (exact, slack) = normal(48, dtype=np.float64) + 1e-10, product(A, B)
    out = where(Gemm(epilogue=lambda c, bias: c + bias), A, B, bias=bias)
    assert_close(out, exact + bias, slack + fp32_steps(exact, bias))


def test_a_bias_for_each_row_and_keywords_that_are_wrong():
    gemm, bias, (exact, slack) = Gemm(epilogue=lambda c, bias: c + bias), normal(40), product(A, B)
    column = advised(refusal(gemm, "does not broadcast", A, B, bias=bias), r"(?<=pass )bias", bias=bias)
    assert_close(gemm(A, B, bias=column), exact + f64(column), slack + fp32_steps(exact, column))
    refusal(gemm, "needs the argument 'bias'", A, B)
    refusal(gemm, "did you mean 'bias'", A, B, bais=column)


@pytest.mark.parametrize("function", [lambda c, out: c, lambda c, stream: c, lambda c, mode: c])
def test_an_epilogue_may_not_take_the_calls_own_names(function):
    with pytest.raises(pt.SpecError, match="reserves; rename it"):
        Gemm(epilogue=function)
