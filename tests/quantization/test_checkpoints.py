"""Checkpoints are read as their makers read them. make_samples.py says where the samples come from."""

import functools
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile import Quantized
from tests.quantization.ways import assert_same_bits, meaning, random_bytes, random_scales, ways

with np.load(Path(__file__).with_name("samples.npz")) as _file:
    ARRAYS = {name: _file[name] for name in _file if "/" in name}
SAMPLES = sorted({name.partition("/")[0] for name in ARRAYS})
from_gptq = functools.partial(Quantized.from_gptq, checkpoint_format="gptq")


def sample(name):
    """Its loader, the keywords for that, and the matrix."""
    arrays = {key.partition("/")[2]: array.copy() for key, array in ARRAYS.items() if key.startswith(f"{name}/")}
    if "weight" in arrays:
        arrays |= {"weight": arrays["weight"].view(pt.float8_e4m3fn), "block": arrays["block"].tolist()}
    kind, expected = name.partition("-")[0], arrays.pop("expected")
    return from_gptq if kind == "gptq" else getattr(Quantized, f"from_{kind}"), arrays, expected


def words(word, *shape):
    return np.full(shape, word, np.uint32).view(np.int32)


def gptq_layer(k, groups, n=8):
    return random_bytes(k // 8, 4 * n).view(np.int32), words(0x77777777, groups, n // 8), random_scales(groups, n)


@ways("numpy", "torch")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_layer_is_what_its_makers_read(way, name):
    load, arrays, expected = sample(name)
    matrix = way(load, **arrays)
    np.testing.assert_array_equal(way.get(matrix.dequantize()), expected.astype(np.float32), strict=True)
    stored = way.get(matrix)
    np.testing.assert_array_equal(meaning(stored).astype(np.float32), expected)
    assert stored.arrays["codes"].strides[-2] == 1 and stored.packed_axis in (-2, None)
    assert not stored.form.has_zeros or stored.zeros.dtype == np.uint8


@ways("gfx942")
@pytest.mark.parametrize("name", ["gptq-shuffled_ragged", "gptq-wrapping_zeros_8", "awq-4", "compressed_tensors-odd"])
def test_the_kernels_give_the_bits_of_the_host(way, name):
    load, arrays, _ = sample(name)
    assert_same_bits(way.get(way(load, **arrays)), load(**arrays))


@ways("numpy", "sm_90")
@pytest.mark.parametrize("name", ["gptq-4", "awq-4", "compressed_tensors-zeros"])
def test_experts_may_be_stacked(way, name):
    load, arrays, _ = sample(name)
    other = {key: each if key in ("g_idx", "weight_shape") else each[::-1, ::-1] for key, each in arrays.items()}
    stacked = {key: [arrays[key], other[key]] for key in arrays}
    matrix = way(load, **{key: both if key == "weight_shape" else np.stack(both) for key, both in stacked.items()})
    np.testing.assert_array_equal(meaning(way.get(matrix)), [meaning(load(**arrays)), meaning(load(**other))])


@pytest.mark.parametrize("name", [name for name in SAMPLES if name[0] in "bcm" and "odd" not in name])
def test_codes_that_lie_along_k_are_not_copied(name):
    load, arrays, _ = sample(name)
    codes = next(arrays[key] for key in ("weight", "weight_packed", "blocks") if key in arrays)
    assert np.shares_memory(load(**arrays).codes, codes)


@pytest.mark.parametrize("name", SAMPLES)
def test_any_strides_and_tensor_specs_will_do(name):
    load, arrays, expected = sample(name)
    matrices = {key: each for key, each in arrays.items() if np.ndim(each) > 1}
    turned = load(**arrays | {key: np.asfortranarray(each) for key, each in matrices.items()})
    np.testing.assert_array_equal(turned.dequantize(), expected)
    assert turned.arrays["codes"].strides[-2] == 1
    outline = load(**arrays | {key: pt.TensorSpec(each.shape, each.dtype) for key, each in matrices.items()})
    assert (outline.form, outline.shape) == (turned.form, expected.shape)
    assert all(isinstance(array, pt.TensorSpec) for array in outline.arrays.values())


def test_the_worked_examples():
    steps, half = np.arange(-8, 0) / 2, np.full((1, 8), 0.5, np.float16)
    for checkpoint_format, zeros in [("gptq", 0x77777777), ("gptq_v2", 0x88888888)]:
        gptq = from_gptq(words(0x76543210, 1, 8), words(zeros, 1, 1), half, checkpoint_format=checkpoint_format)
        assert gptq.dequantize()[:, 0].tolist() == steps.tolist()
    assert from_gptq(words(0, 1, 8), words(0xFFFFFF77, 1, 1), half).zeros.tolist() == [[8, 8, 0, 0, 0, 0, 0, 0]]
    awq = Quantized.from_awq(words(0x75316420, 1, 1), words(0x88888888, 1, 1), half)
    assert awq.dequantize()[0].tolist() == steps.tolist()
    signed = Quantized.from_compressed_tensors(words(0xFA987610, 1, 1), np.ones((1, 1), "float32"))
    assert signed.zeros == 8 and signed.dequantize()[:, 0].tolist() == [-8, -7, -2, -1, 0, 1, 2, 7]
    scales = np.array([[1], [1], [1], [1], [0.25]], "float32")
    fp8 = Quantized.from_block_fp8(np.full((576, 2), 0x3C, np.uint8).view(pt.float8_e4m3fn), scales)
    assert fp8.dequantize()[0, 511:].tolist() == [1.5] + [0.375] * 64
    exponents = np.array([[125], [0], [254], [255]], np.uint8)
    for scales in (exponents, exponents.view(pt.float8_e8m0fnu)):
        mx = Quantized.from_mxfp4(np.full((4, 1, 16), 0xE3, np.uint8), scales).dequantize()
        np.testing.assert_array_equal(mx[0], [0.375, 1.5 * 2.0**-127, 1.5 * 2.0**127, np.nan])
        assert mx[1, 0] == -1


def test_only_a_shuffled_g_idx_is_kept():
    assert list(from_gptq(**sample("gptq-4")[1]).arrays) == ["codes", "scales", "zeros"]
    arrays = sample("gptq-shuffled_ragged")[1]
    matrix = from_gptq(**arrays)
    order, positions = matrix.arrays["order"], matrix.arrays["positions"]
    assert (matrix.form.shuffled_axis, order.dtype, positions.dtype) == (-2, np.int32, np.int32)
    assert arrays["g_idx"][order].tolist() == [0] * 64 + [1] * 32 and order[positions].tolist() == list(range(96))


def test_compressed_tensors_follow_their_g_idx():
    load, arrays, _ = sample("compressed_tensors-symmetric")
    codes = load(arrays["weight_packed"], np.ones_like(arrays["weight_scale"])).dequantize()
    g_idx = np.random.default_rng(0).permutation(64) // 32
    expected = codes * arrays["weight_scale"].T[g_idx]
    np.testing.assert_array_equal(load(**arrays, weight_g_idx=g_idx).dequantize(), expected)
    assert load(**arrays | {"weight_shape": np.array([12, 64])}, weight_g_idx=np.full(64, -1)).block == (32, 1)


@pytest.mark.parametrize(("k", "groups", "size"), [(256, 2, 128), (200, 1, 200), (960, 10, 96)])
def test_the_shapes_tell_the_group_size(k, groups, size):
    assert from_gptq(*gptq_layer(k, groups)).block == (size, 1)


@pytest.mark.parametrize(("k", "groups"), [(192, 2), (320, 3), (4544, 36)])
def test_a_short_last_group_is_never_guessed(k, groups):
    layer = gptq_layer(k, groups)
    with pytest.raises(pt.SpecError, match=r"pass group_size= .* probably 128"):
        from_gptq(*layer)
    assert from_gptq(*layer, group_size=128).block == from_gptq(*layer, np.arange(k) // 128).block == (128, 1)


def _changed(name, load=None, /, **changes):
    own, arrays, _ = sample(name)
    changed = {key: change(arrays[key]) if callable(change) else change for key, change in changes.items()}
    return (load or own)(**arrays | changed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _changed("awq-4", from_gptq), "seem to be AWQ's, so use Quantized.from_awq"),
        (lambda: Quantized.from_awq(*gptq_layer(64, 2)), "seem to be GPTQ's, so use Quantized.from_gptq"),
        (lambda: from_gptq(words(0, 16, 8), words(0, 2, 4), random_scales(16, 4)), "compressed-tensors's"),
        (lambda: _changed("gptq-4", scales=np.transpose), r"scales is \(32, 2\).*pass scales.mT"),
        (lambda: _changed("awq-4", scales=np.transpose), "pass scales.mT"),
        (lambda: _changed("compressed_tensors-zeros", weight_scale=np.transpose), "pass weight_scale.mT"),
        (lambda: _changed("block_fp8-ragged", weight_scale_inv=np.transpose), "pass weight_scale_inv.mT"),
        (lambda: _changed("mxfp4-stacked", scales=lambda each: each.mT), "pass scales.mT"),
        (lambda: _changed("mxfp4-stacked", blocks=lambda each: each.reshape(2, 6, 32)), r"reshape\(\(2, 6, 2, 16"),
        (lambda: _changed("block_fp8-ragged", block=(64, 64)), "weight_block_size"),
        (lambda: _changed("block_fp8-ragged", block=128), "from_block_fp8 has block=128"),
        (lambda: _changed("block_fp8-ragged", weight=lambda each: each.astype("float16")), "weight is float16"),
        (lambda: _changed("gptq-4", qzeros=lambda each: each[:, :3]), "3 bits"),
        (lambda: _changed("gptq-4", qzeros=None), "qzeros is a NoneType"),
        (lambda: _changed("gptq-4", scales=lambda each: each[:0]), "a matrix with elements"),
        (lambda: _changed("gptq-4", checkpoint_format="marlin"), "'gptq' or 'gptq_v2'"),
        (lambda: _changed("gptq-4", group_size=16), "into 4, but the scales have 2"),
        (lambda: _changed("gptq-4", group_size=40), "groups of 32, but group_size is 40"),
        (lambda: _changed("gptq-4", group_size=0), "group_size=0"),
        (lambda: _changed("gptq-4", g_idx=lambda each: each[1:]), "63 entries"),
        (lambda: _changed("gptq-4", g_idx=lambda each: each + 1), r"g_idx\[32\] is 2"),
        (lambda: _changed("gptq-4", g_idx=lambda each: each * 0), "group 1 0 of the 64"),
        (lambda: _changed("gptq-4", g_idx=lambda each: np.stack([each, each[::-1]])), "differs between"),
        (lambda: _changed("compressed_tensors-symmetric", weight_shape=(12, 128)), "codes of 2 bits"),
        (lambda: _changed("compressed_tensors-symmetric", weight_shape=(64, 12)), r"\(N, K\) with N = 12"),
    ],
)
def test_what_does_not_fit_is_refused_with_advice(call, message):
    with pytest.raises(pt.SpecError, match=message):
        call()
