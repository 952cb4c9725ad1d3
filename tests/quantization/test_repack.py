"""`dequantize` and `prepared` keep a matrix's meaning, however it is stored."""

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import Quantized
from pytile.quantization.quantized import with_storage
from pytile.quantization.repack import prepared
from pytile.runtime.arrays import ArrayLayout
from tests.quantization.ways import assert_same_bits, meaning, random_bytes, random_scales, ways
from tests.support import BF16, F32, normal


class Lookup(Quantized):
    @staticmethod
    def decode(codes, table):
        return table[codes] * 2


def shuffled(matrix):
    order = np.random.default_rng(0).permutation(matrix.shape[-2]).astype(np.int32)
    vectors = {"positions": np.argsort(order).astype(np.int32), "order": order}
    return with_storage(matrix, attrs.evolve(matrix.form, shuffled_axis=-2), vectors)


def every_byte(dtype, zeros=None):
    codes = np.arange(256, dtype=np.uint8).reshape(32, 8)
    scales = np.array([[65504], [6e-8], [1], [0.3]], np.float16)
    return Quantized(codes.view(dtype), scales, zeros, block=(8, 8))


_ALONG_K = Quantized(
    random_bytes(2, 10, 32), random_scales(2, 10, 2), random_bytes(2, 10, 2) % 16, block=(1, 48), code_dtype=pt.uint4
).mT
_TABLE = {"table": random_scales(16)}
MATRICES = {
    "along_k": _ALONG_K,
    "along_n": Lookup(random_bytes(64, 5), random_scales(2, 10), block=(32, 1), code_dtype=pt.uint4, tables=_TABLE),
    "shuffled": shuffled(_ALONG_K),
    "shuffled_along_n": shuffled(_ALONG_K).mT,
    "interleaved_along_n": prepared(pt.quantize(normal(32, 7), pt.int4, (16, 1)), "sm_90").mT,
    "ragged": pt.quantize(normal(38, 6), pt.float4_e2m1fn, (1, 4)),
    "preshuffled": pt.quantize(normal(2, 64, 32), pt.int4, (32, 1)),
    "preshuffled_along_n": prepared(pt.quantize(normal(32, 16), pt.uint4, (16, 1)), "gfx942").mT,
    "bytes": Quantized(random_bytes(21, 9), random_scales(3, 3, dtype=BF16), 3, block=(8, 4), code_dtype=np.int8),
}


def assert_aligned_along_k(array):
    assert array.strides[-2] == array.itemsize and array.ctypes.data % 16 == 0
    assert all(stride % 16 == 0 for stride in (*array.strides[:-2], array.strides[-1]))


@ways("numpy", "torch", "gfx942")
@pytest.mark.parametrize("name", MATRICES)
def test_dequantize(way, name):
    values = way.get(way(Quantized.dequantize, MATRICES[name]))
    np.testing.assert_array_equal(values, meaning(MATRICES[name]).astype(F32), strict=True)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", MATRICES)
def test_a_prepared_matrix_is_equal_and_lies_along_k(target, name):
    matrix = MATRICES[name]
    ready = prepared(matrix, target)
    assert (type(ready), ready.shape, ready.block) == (type(matrix), matrix.shape, matrix.block)
    np.testing.assert_array_equal(meaning(ready), meaning(matrix))
    np.testing.assert_array_equal(ready.dequantize(), matrix.dequantize())
    assert_aligned_along_k(ready.arrays["codes"])
    for part in {"scales", "zeros"} & ready.arrays.keys():
        assert ready.arrays[part].strides[-1] == ready.arrays[part].itemsize or ready.arrays[part].shape[-1] == 1
    k = matrix.shape[-2]
    assert ready.packed_axis == (matrix.packed_axis and (-1 if k % 2 else -2))
    assert ready.form.encoding.is_interleaved == (target == "sm_90" and k % 32 == 0)
    assert prepared(ready, target) is ready
    assert_same_bits(prepared(prepared(matrix, "gfx942" if target == "sm_90" else "sm_90"), target), ready)

    specs = {
        part: pt.TensorSpec(a.shape, a.dtype, [s // a.itemsize for s in a.strides]) for part, a in matrix.arrays.items()
    }
    outline = prepared(with_storage(matrix, matrix.form, specs), target)
    assert (outline.form, ArrayLayout.of(outline.arrays["codes"]).strides) == (
        ready.form,
        ready.arrays["codes"].strides,
    )


@ways("torch", "sm_90")
@pytest.mark.parametrize("name", ["along_k", "along_n", "interleaved_along_n", "bytes"])
def test_every_way_prepares_the_same_bits(way, name):
    assert_same_bits(way.get(way(prepared, MATRICES[name], "sm_90")), prepared(MATRICES[name], "sm_90"))


def test_4_bit_codes_with_a_byte_each_are_packed():
    codes = np.arange(-8, 8).repeat(4).reshape(32, 2).astype(pt.int4)
    matrix = Quantized(codes, random_scales(1, 2), block=(32, 1))
    assert prepared(matrix, "sm_90").arrays["codes"].shape == (16, 2)
    np.testing.assert_array_equal(prepared(matrix, "sm_90").dequantize(), meaning(matrix))


@ways("numpy", "torch", "gfx942")
@pytest.mark.parametrize("dtype", [pt.float8_e4m3fn, pt.float8_e5m2])
def test_every_ocp_byte_becomes_fnuz_and_returns(way, dtype):
    matrix = every_byte(dtype)
    expected = np.where(np.isinf(meaning(matrix)), np.nan, meaning(matrix))
    ready = way.get(way(prepared, matrix, "gfx942"))
    assert ready.arrays["codes"].dtype == ready.code_dtype == np.dtype(f"{np.dtype(dtype).name.removesuffix('fn')}fnuz")
    np.testing.assert_array_equal(meaning(ready), expected)
    assert prepared(ready, "gfx942") is ready
    back = way.get(way(prepared, ready, "sm_90"))
    assert back.code_dtype == dtype
    np.testing.assert_array_equal(meaning(back), expected)


@pytest.mark.parametrize("zeros", [3, random_bytes(4, 1)])
def test_zeros_follow_the_codes_to_fnuz(zeros):
    matrix = every_byte(pt.float8_e4m3fn, zeros)
    np.testing.assert_array_equal(meaning(prepared(matrix, "gfx942")), meaning(matrix))


def test_codes_stay_where_no_conversion_is_exact_or_of_use():
    assert prepared(every_byte(pt.float8_e4m3fnuz), "sm_90").code_dtype == pt.float8_e4m3fnuz
    assert prepared(every_byte(pt.float8_e4m3fn), "gfx90a").code_dtype == pt.float8_e4m3fn


@ways("numpy", "torch", "gfx942")
def test_a_plain_weight(way):
    weight = normal(2, 21, 12, dtype=BF16)
    ready = way(prepared, weight, None)
    np.testing.assert_array_equal(way.get(ready), weight, strict=True)
    assert prepared(ready, None) is ready
    if way.name != "gpu":  # whose copy to the host is compact
        assert_aligned_along_k(way.get(ready))


@ways("numpy", "torch", "gfx942")
def test_preshuffling_and_back(way):
    weight, matrix = normal(2, 24, 32, dtype=BF16), MATRICES["preshuffled"]
    assert_same_bits(way.get(way(prepared, matrix, "gfx950")), prepared(matrix, "gfx950"))
    bands = way(lambda each: prepared(each, "gfx950").arrays["bands"], weight)
    ready = prepared(weight, "gfx950")
    np.testing.assert_array_equal(way.get(bands), ready.arrays["bands"], strict=True)
    assert prepared(ready, "gfx90a") is ready
    plain = way(lambda each: prepared(prepared(each, "gfx950"), "sm_90"), weight)
    np.testing.assert_array_equal(way.get(plain), weight, strict=True)
    assert prepared(pt.TensorSpec(weight.shape, BF16), "gfx950").mT.shape == (2, 32, 24)


def test_a_tensor_spec_and_what_is_no_weight():
    assert prepared(pt.TensorSpec((21, 12), BF16), "sm_90") == pt.TensorSpec((21, 12), BF16, (1, 24))
    gathered = pt.Gathered(normal(4, 4), np.arange(2))
    for weight, message in [(normal(8), r"shape \(8,\)"), (gathered, "got a pt.Gathered"), (None, "NoneType")]:
        with pytest.raises(pt.SpecError, match=message):
            prepared(weight, "sm_90")
