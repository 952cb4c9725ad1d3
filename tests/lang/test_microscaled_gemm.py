"""`lang.MicroscaledGemm` and `lang.add_scaled`, in the simulator and as source on the CPU."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.gemm.formats import microscaled
from tests.support import F32, assert_product, normal, on, refusal

FP4, FP8, BF8 = (np.dtype(each).name for each in (pt.float4_e2m1fn, pt.float8_e4m3fn, pt.float8_e5m2))
on_gfx950 = pytest.mark.parametrize("where", ["gfx950", "host:gfx950"], indirect=True)


@pt.kernel(grid=1, warps=2)
def multiply(a, b, a_scales, b_scales, out: pt.Out, formats: pt.Const, warp_tile: pt.Const, transpose_c: pt.Const):
    gemm = lang.MicroscaledGemm((64, 64, 256), formats, (1, 2), warp_tile, transpose_c)
    distributions = gemm.a_distribution, gemm.b_distribution, gemm.a_scale_distribution, gemm.b_scale_distribution
    tiles = [
        lang.load_tile(lang.make_tile_window(view, distribution.lengths), distribution=distribution)
        for view, distribution in zip((a, b, a_scales, b_scales), distributions)
    ]
    sums = gemm.zeros()
    gemm(sums, *tiles)
    lang.store_tile(lang.make_tile_window(out, (64, 64)), sums)


def arguments(a, b, warp_tile=None, transpose_c=None):
    arrays = a.codes.view(np.uint8), b.codes.view(np.uint8), a.scales, b.scales, np.empty((64, 64), F32)
    return *arrays, (a.code_dtype.name, b.code_dtype.name), warp_tile, transpose_c


@on_gfx950
@pytest.mark.parametrize(
    ("of_a", "of_b", "warp_tile", "transpose_c"),
    [
        (FP4, FP4, (32, 32, 64), False),
        (FP8, FP4, (16, 16, 128), True),
        (FP4, BF8, (32, 32, 128), True),
        (BF8, FP8, (32, 16, 256), False),
    ],
)
def test_each_block_gets_its_own_scale(where, of_a, of_b, warp_tile, transpose_c):
    (a, a_values), (b, b_values) = microscaled(of_a, 64, 256), microscaled(of_b, 64, 256, seed=1)
    assert_product(where(multiply, *arguments(a, b, warp_tile, transpose_c)), a_values, b_values.T)


@pt.kernel(grid=1, warps=1)
def with_constant_scales(out: pt.Out):
    gemm = lang.MicroscaledGemm((16, 16, 128), (FP4, FP4))
    ones = [lang.make_tile(each, "uint8", 0x22) for each in (gemm.a_distribution, gemm.b_distribution)]
    least = lang.bitcast(lang.make_tile(gemm.a_scale_distribution, "uint8", 0), pt.float8_e8m0fnu)
    sums = gemm.zeros()
    gemm(sums, *ones, least, least)
    lang.store_tile(lang.make_tile_window(out, (16, 16)), sums)


def test_constant_exponents_of_zero_still_scale(compiles):
    compiles("gfx950")
    spec, out = with_constant_scales.replace(target="gfx950"), np.ones((16, 16), F32)
    assert not spec(out).any()
    assert "v_mfma_scale_f32_16x16x128_f8f6f4" in spec.plan(out).compile().assembly


def test_what_it_refuses():
    matrix, _ = microscaled(FP4, 64, 256)
    *arrays, formats, _, _ = arguments(matrix, matrix)
    spec = multiply.replace(target="gfx950")
    refusal(multiply.replace(target="gfx942"), "which gfx950 has and gfx942 lacks", *arrays, formats, None, None)
    refusal(spec, "give a pair, for a and for b", *arrays, (FP4, "int8"), None, None)
    refusal(spec, r"no multiple of gfx950's instructions, \[\(32, 32, 64\)", *arrays, formats, (16, 16, 64), None)
    arrays[2] = matrix.scales.astype(F32)
    refusal(spec, "the operand a_scale is .* needs one of shape .* and float8_e8m0fnu", *arrays, formats, None, None)


@pt.kernel(grid=1, warps=1)
def scale_and_add(total: pt.InOut, sums, scales):
    window = lang.make_tile_window(total, (64, 3))
    held = lang.load_tile(window)
    factors = lang.make_tile_window(sums, (64, 3)), lang.make_tile_window(scales, (64, 1))
    lang.add_scaled(held, *(lang.load_tile(each, like=held) for each in factors))
    lang.store_tile(window, held)


@on("gfx942", "host:gfx942", "sm_80")
def test_add_scaled_converts_and_broadcasts(where):
    total, sums, scales = np.ones((64, 3), F32), np.arange(192, dtype=np.int32).reshape(64, 3), normal(64, 1)
    where(scale_and_add, total, sums, scales)
    np.testing.assert_allclose(total, 1 + sums * scales.astype(float), rtol=1e-6)
    refusal(where.spec(scale_and_add), "three tiles, the first of float32", sums.copy(), sums, scales)


def test_a_tile_64_deep_gets_the_instruction_that_fits_it():
    @pt.kernel(grid=1, warps=1, target="gfx950")
    def shallow(out: pt.Out):
        gemm = lang.MicroscaledGemm((32, 32, 64), (FP4, FP4))
        assert gemm.a_scale_distribution.lengths == (32, 2)
        lang.store_tile(lang.make_tile_window(out, (32, 32)), gemm.zeros())

    assert not shallow(np.ones((32, 32), F32)).any()
