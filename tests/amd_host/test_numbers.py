"""Conversions and extremes give what ml_dtypes and NumPy give, and are made of the instructions that AMD has."""

import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.targets import TARGETS
from tests.support import BF16, F16, F32, elementwise, on

E2M1 = np.dtype(pt.float4_e2m1fn)
OCP = tuple(map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)))
FNUZ = tuple(map(np.dtype, (ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz)))
on_amd = on("gfx950", "host:gfx90a", "host:gfx942", "host:gfx950", "host:gfx1201")


def float8_of(target):
    return FNUZ if target == "gfx942" else OCP


def _window(view, length):
    return lang.make_tile_window(view, (length,), (length * lang.block_id(),))


@pt.kernel(grid=lambda x: x.shape[0] // 1024, warps=1)
def narrow(x, e4m3: pt.Out, e5m2: pt.Out, e2m1: pt.Out, bf16: pt.Out):
    tile = lang.load_tile(_window(x, 1024))
    for out in (e4m3, e5m2, e2m1, bf16):
        lang.store_tile(_window(out, 1024), tile)


@pt.kernel(grid=1, warps=1)
def widen(e4m3, e5m2, nibbles, f16: pt.Out, bf16: pt.Out, f32: pt.Out):
    """Each output has 512 of each 8-bit float, 1024 of packed 4-bit floats, and 512 of unpacked ones."""
    for out in (f16, bf16, f32):
        for at, codes in enumerate((e4m3, e5m2)):
            lang.store_tile(lang.make_tile_window(out, (512,), (512 * at,)), lang.load_tile(_window(codes, 512)))
        packed = lang.load_tile(_window(nibbles, 512))
        lang.store_tile(lang.make_tile_window(out, (1024,), (1024,)), lang.unpack(packed, E2M1))
        lang.store_tile(
            lang.make_tile_window(out, (512,), (2048,)), lang.bitcast(lang.cast_tile(packed & 15, pt.uint4), E2M1)
        )


@pt.kernel(grid=1, warps=1)
def extremes(x, out: pt.Out):
    """Of each row, which one thread holds."""
    lanes = lang.target().warp_size
    by_rows = lang.make_tile_distribution(hs=[[64 // lanes, lanes], [16]], ps=[[], [(1, 1)]], ys=[(1, 0), (2, 0)])
    tile = lang.load_tile(lang.make_tile_window(x, (64, 16)), distribution=by_rows)
    most, least = (lang.reduce(tile, op, 1, keepdims=True) for op in ("max", "min"))
    for at, column in enumerate((most, least, lang.maximum(most, 0.5), lang.minimum(least, -0.5))):
        lang.store_tile(lang.make_tile_window(out, (64, 1), (0, at)), column)


def boundaries():
    """Every bfloat16, which has all the smaller floats and their ties, with the low bits that could sway a rounding."""
    low_bits = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    return (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | low_bits).ravel().view(F32)


def assert_same(out, expected):
    """Bit for bit, but that any NaN will do."""
    is_nan = np.isnan(expected.astype(F32))
    assert np.array_equal(np.isnan(out.astype(F32)), is_nan)
    assert out[~is_nan].tobytes() == expected[~is_nan].tobytes()


def saturated(x, dtype):
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    return np.clip(np.where(np.isnan(x) & (dtype == E2M1), 0, x), -largest, largest).astype(dtype)


@on_amd
@np.errstate(all="ignore")
def test_narrowing_rounds_to_even_saturates_and_keeps_nan(where):
    x = boundaries()
    outs = [np.empty(len(x), dtype) for dtype in (*float8_of(where.target), E2M1, BF16)]
    where(narrow, x, *outs)
    for out in outs[:3]:
        assert_same(out, saturated(x, out.dtype))
    assert_same(outs[3], x.astype(BF16))


@on_amd
@np.errstate(all="ignore")
def test_every_code_is_widened_exactly(where):
    codes = np.random.default_rng(0).permutation(512).astype(np.uint8)
    float8 = [codes.view(dtype) for dtype in float8_of(where.target)]
    outs = [np.empty(2560, dtype) for dtype in (F16, BF16, F32)]
    where(widen, *float8, codes, *outs)
    parts = [*float8, np.stack([codes & 15, codes >> 4], 1).ravel().view(E2M1), (codes & 15).view(E2M1)]
    for out in outs:
        assert_same(out, np.concatenate([part.astype(F32) for part in parts]).astype(out.dtype))


@on("gfx942", "host:gfx942")
def test_a_double_is_narrowed_through_float32(where):
    just_past_a_tie = np.array([1 + 2**-11 + 2**-40])
    assert elementwise(where, lambda x: x, just_past_a_tie, "float16").tolist() == [1]


@on_amd
def test_a_nan_in_any_place_is_the_maximum_and_the_minimum(where):
    x = np.random.default_rng(0).standard_normal((64, 16), F32)
    for first, special in enumerate((np.nan, -np.nan, np.inf, -np.inf)):
        x[14 * first + np.arange(16), np.arange(16)] = special
    x[60], x[61], x[62, :2] = -np.inf, 0.25, (np.inf, -np.inf)
    most, least = x.max(1), x.min(1)
    expected = np.stack([most, least, np.maximum(most, 0.5), np.minimum(least, -0.5)], 1)
    assert_same(where(extremes, x, np.empty((64, 4), F32)), expected)


def narrow_arguments(target):
    return [pt.TensorSpec((1024,), dtype) for dtype in (F32, *float8_of(target), E2M1, BF16)]


def widen_arguments(target):
    inputs = [pt.TensorSpec((512,), dtype) for dtype in (*float8_of(target), np.uint8)]
    return [*inputs, *(pt.TensorSpec((2560,), dtype) for dtype in (F16, BF16, F32))]


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1201"])
def test_conversions_take_one_instruction_for_two(instructions, target):
    pairs = 512 // TARGETS[target].warp_size  # of a thread, in 1024 elements
    counts = instructions(narrow, target, *narrow_arguments(target))
    assert counts["v_cvt_pk_fp8_f32"] == counts["v_cvt_pk_bf8_f32"] == pairs
    assert counts["v_cvt_pk_bf16_f32" if target == "gfx950" else "v_pk_max_u16"] == pairs

    counts = instructions(widen, target, *widen_arguments(target))
    assert counts["v_cvt_pk_f32_fp8"] >= pairs // 2 <= counts["v_cvt_pk_f32_bf8"]
    assert not counts["v_pk_max_u16"] and not counts["v_cvt_pk_bf16_f32"]  # nothing is rounded
    if target == "gfx950":
        assert counts["v_cvt_scalef32_pk_bf16_fp8"] == pairs // 2 and counts["v_cvt_scalef32_pk_f16_fp4"] == pairs


@pytest.mark.parametrize(
    ("target", "instruction"), [("gfx942", "v_max3_f32"), ("gfx950", "v_maximum3_f32"), ("gfx1201", "v_maximum3_f32")]
)
def test_a_maximum_takes_three_numbers_at_once(instructions, target, instruction):
    counts = instructions(extremes, target, pt.TensorSpec((64, 16), F32), pt.TensorSpec((64, 4), F32))
    assert counts[instruction] >= 7 and counts["v_cmp_u_f32"] + counts["v_cmp_o_f32"] <= 8
