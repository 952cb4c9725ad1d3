"""Every operand type on every target, and the corners of each conversion."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from pytile.targets import TARGETS
from tests.support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_product,
    elementwise,
    f64,
    on,
    operands_of,
    product,
    refusal,
)

EVERYWHERE = on("gfx942", "host:gfx942")
FAMILIES = {"mfma": ("gfx90a", "gfx942", "gfx950"), "wmma": ("gfx1100", "gfx1201"), "mma": ("sm_80",)}


@on(*TARGETS)
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_every_type_that_the_target_has(where, orders):
    for dtype in TARGETS[where.target].operand_dtypes:
        a, b = operands_of(dtype, 80, 144, 176, orders)
        out, (c, slack) = where(Gemm(), a, b), product(a, b)
        assert out.dtype == (np.int32 if dtype == np.int8 else BF16 if dtype.itemsize == 1 else dtype)
        if dtype == np.int8:
            assert np.array_equal(out, c)
        else:
            assert_close(out, c, slack * where.coarseness(dtype))


@pytest.mark.parametrize("target", TARGETS)
def test_matrix_instructions_are_used_where_the_target_has_them(target):
    family = next((name for name, targets in FAMILIES.items() if target in targets), "wgmma")
    for dtype in TARGETS[target].operand_dtypes:
        [name] = Gemm(target=target).simulate(*operands_of(dtype, 256, 256, 128)).matrix_instructions
        assert name.startswith("fma" if dtype == F32 and family != "mfma" else family)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("gfx942", pt.float8_e4m3fn),
        ("sm_90", pt.float8_e4m3fnuz),
        ("gfx950", pt.float8_e5m2fnuz),
        ("gfx90a", pt.float8_e5m2),
    ],
)
def test_an_8_bit_float_that_the_target_lacks_is_refused(target, dtype):
    refusal(Gemm(target=target), f"{np.dtype(dtype)}, which {target} lacks", *operands_of(np.dtype(dtype), 8, 8, 16))


@pytest.mark.gpu(needs="wgmma")
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
def test_promoting_fp8_sums_keeps_a_long_one_accurate(where):
    a, b = operands_of(np.dtype(pt.float8_e4m3fn), 256, 256, 16384)
    c, slack = product(a, b)
    specs = [
        Gemm(out_dtype=F32, split_k=1, pipeline=pt.GemmPipelineWarpSpecialized(fast_accumulate=fast))
        for fast in (False, True)
    ]
    careful, fast = (float(np.max(abs(where(spec, a, b) - c) / slack)) for spec in specs)
    print(f"times the rule's slack: {careful:.2f} promoted, {fast:.2f} fast")
    assert careful <= where.coarseness(a.dtype) and careful < fast / 4


@on("gfx942", "sm_90", "host:gfx942")
def test_int8_sums_never_pass_through_fp32(where):
    a = np.full((8, 1041), 127, np.int8)
    assert (where(Gemm(), a, a.T) == 16790289).all()
    assert (where(Gemm(epilogue=lambda c: c + 1, split_k=2), a, a.T) == 16790290).all()
    a = np.full((1, 131072), -128, np.int8)
    assert where(Gemm(shape=pt.TileGemmShape((64, 32, 256)), split_k=1), a, a.T).item() == -(2**31)


@EVERYWHERE
@pytest.mark.parametrize(
    ("dtype", "largest"),
    [(pt.float8_e4m3fn, 448), (pt.float8_e4m3fnuz, 240), (pt.float8_e5m2, 57344), (pt.float8_e5m2fnuz, 57344)],
)
def test_fp8_saturates_and_keeps_nan(where, dtype, largest):
    x = np.array([465, 1e6, np.inf, -np.inf, np.nan], F32)
    np.testing.assert_array_equal(
        f64(elementwise(where, lambda x: x, x, dtype)), [min(448, largest), largest, largest, -largest, np.nan]
    )


@EVERYWHERE
def test_rounding_to_bf16(where):
    x = np.array([0.26914088, 1.00390625, 1.01171875, *np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(F32)], F32)
    nearest, truncated = (
        f64(elementwise(where, lambda x, r=r: lang.cast_tile(x, BF16, r), x, BF16))
        for r in ("nearest_even", "truncate")
    )
    np.testing.assert_array_equal(nearest, [0.26953125, 1.0, 1.015625, np.nan, np.nan])
    np.testing.assert_array_equal(truncated, [0.267578125, 1.0, 1.0078125, np.nan, np.nan])


@EVERYWHERE
def test_the_chain_can_truncate_as_ck_tile_does(where):
    chain = ep.CastAndStoreToLdsOp(rounding="truncate") >> ep.LoadFromLdsOp() >> ep.Default2DEpilogue()
    a, b = np.array([[0.26914088]], F32), np.ones((1, 1), F32)
    assert where(Gemm(epilogue=chain, out_dtype=BF16), a, b).item() == 0.267578125


@EVERYWHERE
def test_integers_saturate_and_fp16_overflows(where):
    assert elementwise(where, lambda x: x, np.array([300, 2.5, np.nan, -300], F32), np.int8).tolist() == [
        127,
        2,
        0,
        -128,
    ]
    assert elementwise(where, lambda x: x, np.array([65519, 65520], F32), F16).tolist() == [65504, np.inf]


@EVERYWHERE
def test_activations_at_their_extremes(where):
    assert np.isnan(elementwise(where, lang.relu, np.array([np.nan], F32))).all()
    for function in (lang.gelu, lang.fast_gelu, lang.silu):
        assert elementwise(where, function, np.array([1e4, -1e4], F32)).tolist() == [1e4, 0]


@on("gfx942", "sm_90", "host:gfx942")
def test_padding_raises_no_warning_and_reaches_no_store(where):
    a, b = (abs(x) for x in operands_of(F16, 5, 7, 24))
    out = where(Gemm(epilogue=lambda c: lang.log(c) + 1 / c, out_dtype=F32), a, b)
    np.testing.assert_allclose(out, np.log(product(a, b)[0]) + 1 / product(a, b)[0], rtol=1e-5)


@on("gfx942", "sm_90", "host:gfx1100")
def test_fp32_is_not_tf32(where):
    a, b = operands_of(F32, 64, 64, 257)
    assert_product(where(Gemm(), a, b), a, b)
