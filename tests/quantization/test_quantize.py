"""`pt.quantize` follows its rules, and gives the same bits wherever it runs."""

import functools

import numpy as np
import pytest

import pytile as pt
from pytile.quantization import conversion
from pytile.quantization.quantized import CODE_TYPES
from pytile.quantization.quantizer import Quantizer
from tests.amd_host.device import cpu_tensors_on, host_device
from tests.quantization.ways import Way, assert_same_bits, meaning, ways
from tests.support import BF16, F16, F32, normal

# The largest code, and the largest error in units of the scale.
LIMITS = {"int4": (7, 0.5), "int8": (127, 0.5), "uint4": (15, 0.5), "uint8": (255, 0.5), "float4_e2m1fn": (6, 1)}
LIMITS |= {"float8_e4m3fn": (448, 16), "float8_e4m3fnuz": (240, 8)}
LIMITS |= dict.fromkeys(["float8_e5m2", "float8_e5m2fnuz"], (57344, 4096))
CASES = [
    (pt.float8_e4m3fn, (1, 128), (2, 5, 300), BF16),
    (pt.float8_e4m3fnuz, (128, 128), (130, 72), F16),
    (pt.int4, (128, 1), (134, 24), F16),
    (pt.uint4, (32, 1), (2, 1, 70, 9), F32),
    (pt.float4_e2m1fn, (1, 32), (9, 80), F32),
    (np.int8, (1, 200), (3, 200), BF16),
    (np.uint8, (600, 1), (600, 8), F16),
    (pt.int4, (1, 17000), (1, 17000), F16),
    (pt.uint4, (3, 6), (7, 20), F32),
    (pt.float4_e2m1fn, (3, 5), (7, 9), np.float64),
    (pt.float8_e5m2, (140, 150), (141, 160), F16),
]


def with_hard_values(shape, dtype):
    x = normal(*shape, dtype=F32)
    x[..., -1, :] = 0
    x[..., 0, :] = normal(shape[-1], dtype=F32) * 1e-39
    if min(shape[-2:]) > 2:
        x[..., -1, -1], x[..., 0, -1], x[..., -1, 0] = np.nan, -np.inf, -0.0
    return (x if shape[-2] > 1 else normal(*shape, dtype=F32)).astype(dtype)


@pytest.mark.parametrize("dtype", CODE_TYPES, ids=str)
@pytest.mark.parametrize("block", [(1, 8), (4, 1), (3, 5), (1, 1), (100, 100)], ids=str)
def test_each_block_follows_the_rule(dtype, block):
    x = normal(2, 10, 12, dtype=F32)
    matrix = pt.quantize(x, dtype, block)
    assert (matrix.shape, matrix.block) == (x.shape, block)
    (largest, step), errors = LIMITS[dtype.name], np.abs(meaning(matrix) - x)
    for index in np.ndindex(matrix.scales.shape):
        part = index[0], *(slice(at * size, (at + 1) * size) for at, size in zip(index[1:], block))
        span = max(x[part].max(), 0) - min(x[part].min(), 0) if dtype.name[0] == "u" else np.abs(x[part]).max()
        scale = 2 ** np.ceil(np.log2(span / 6)) if dtype == pt.float4_e2m1fn else span / largest
        assert float(matrix.scales[index]) == pytest.approx(scale, rel=1e-6)
        assert errors[part].max() <= step * scale * 1.0001
    assert matrix.scales.dtype == (pt.float8_e8m0fnu if dtype == pt.float4_e2m1fn else F32)


@pytest.mark.parametrize("dtype", CODE_TYPES, ids=str)
def test_zeros_stay_and_what_is_not_finite_spoils_its_own_block(dtype):
    x = np.array([[0, 0], [1, np.nan], [-np.inf, 1], [1e-45, 0], [2e38, -2e38]], F32)
    matrix = pt.quantize(x, dtype, (1, 2))
    values = matrix.dequantize()
    assert values[0].tolist() == [0, 0] and np.isnan(values[1:3]).all() and float(matrix.scales[0, 0]) > 0
    np.testing.assert_allclose(values[3:], x[3:], rtol=0.25, atol=1e-38)


@ways("torch", "sm_90")
@pytest.mark.parametrize(("dtype", "block", "shape", "source"), CASES, ids=[str(case[1]) for case in CASES])
def test_every_way_gives_the_same_bits(way, dtype, block, shape, source):
    x = with_hard_values(shape, source)
    assert_same_bits(way.get(way(pt.quantize, x, dtype, block)), pt.quantize(x, dtype, block))


@ways("numpy", "gfx942")
def test_the_codes_follow_the_order_in_memory(way):
    w = normal(24, 128)
    matrix = way.get(way(pt.quantize, w.T, pt.uint4, (32, 1)))
    assert matrix.packed_axis == -2 and matrix.codes.strides == (1, 64)
    assert_same_bits(matrix, pt.quantize(np.ascontiguousarray(w.T), pt.uint4, (32, 1)))
    spaced = way.get(way(pt.quantize, w[::2, 1::2], pt.int4, (2, 1)))
    assert_same_bits(spaced, pt.quantize(w[::2, 1::2].copy(), pt.int4, (2, 1)))


def test_a_device_s_later_calls_may_have_other_sizes(monkeypatch):
    """It runs the AMD source, compiled for the CPU. A spec remembers its device, so this one gets specs of its own."""
    way = Way("torch")
    monkeypatch.setattr(conversion, "_first_equal", functools.cache(lambda spec: spec))
    with cpu_tensors_on(host_device("gfx942")):
        for rows in (70, 134, 6):
            x = with_hard_values((rows, 48), BF16)
            assert_same_bits(way.get(way(pt.quantize, x, pt.uint4, (32, 1))), pt.quantize(x, pt.uint4, (32, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["gpu"], indirect=True)
@pytest.mark.parametrize("dtype", CODE_TYPES, ids=str)
@pytest.mark.parametrize("block", [(1, 128), (128, 128), (32, 1), (1, 2048), (1000, 1)], ids=str)
def test_a_gpu_rounds_as_the_host_does(way, dtype, block):
    x = with_hard_values((1000, 2048), BF16)
    assert_same_bits(way.get(way(pt.quantize, x, dtype, block)), pt.quantize(x, dtype, block))


@pytest.mark.parametrize("shape", [(600, 500), (3, 500, 30, 10)], ids=str)
@pytest.mark.parametrize("block", [(1, 128), (6, 1), (600, 1)], ids=str)
def test_the_host_s_bands_leave_no_seams(shape, block):
    x = normal(*shape)
    matrix = pt.quantize(x, pt.uint4, block)
    last = (-1,) * (x.ndim - 2)
    assert np.array_equal(matrix.dequantize()[last][:, :10], meaning(matrix)[last][:, :10].astype(F32))
    assert np.abs(matrix.dequantize() - x).max() <= 0.501 * matrix.scales.max()


@pytest.mark.parametrize(
    ("shape", "block", "axis"),
    [((8, 8), (4, 1), -2), ((8, 8), (1, 4), -1), ((8, 8), (4, 4), -1), ((7, 8), (4, 1), -1), ((7, 7), (4, 1), None)],
)
def test_4_bit_codes_pair_up_where_they_can(shape, block, axis):
    matrix = pt.quantize(normal(*shape), pt.int4, block)
    assert (matrix.packed_axis, matrix.code_dtype) == (axis, pt.int4 if axis else np.int8)


@ways("numpy", "gfx942")
@pytest.mark.parametrize("shape", [(0, 64), (0, 4, 64)], ids=str)
def test_an_empty_matrix(way, shape):
    matrix = way(pt.quantize, np.empty(shape, F16), np.int8, (1, 32))
    assert way.get(way(pt.Quantized.dequantize, matrix)).shape == shape


def test_the_usual_blocks_take_one_launch_that_reads_in_vectors():
    for block, width in [((1, 128), 16), ((128, 1), 8)]:
        spec = Quantizer(dtype=np.dtype(np.int8), block=block, stored_dtype=np.dtype(np.int8), packed_axis=None)
        source = spec.replace(target="sm_90").plan(pt.TensorSpec((14336, 4096), BF16)).source
        assert source.count("__global__") == 1 and f"Vectors of {width} bytes go through x_ptr" in source


@pytest.mark.parametrize(
    ("x", "dtype", "block", "message"),
    [
        (normal(8), "int8", (1, 8), r"x has the shape \(8,\)"),
        (np.ones((2, 2), np.int32), "int8", (1, 2), "x is int32"),
        ([[1.0]], "int8", (1, 1), "x is a list"),
        (normal(2, 2), "float16", (1, 2), "dtype=float16; give the codes' type"),
        (normal(2, 2), "int8", 128, "quantize has block=128"),
        (normal(2, 2), "int8", (1, -1), r"block=\(1, -1\)"),
    ],
)
def test_bad_arguments_are_refused(x, dtype, block, message):
    with pytest.raises(pt.SpecError, match=message):
        pt.quantize(x, dtype, block)
