"""Has each format's makers pack small random layers and unpack them again, and writes both to samples.npz.

The packages are no dependencies of pytile. Put them in a folder of their own, beside an installed PyTorch:

    pip install --target makers transformers pydantic loguru psutil
    pip install --target makers --no-deps auto-gptq==0.7.1 autoawq==0.2.7.post3 compressed-tensors accelerate
    PYTHONPATH=makers python tests/quantization/make_samples.py

A sample's arrays are "<sample>/<the checkpoint's name>", and "<sample>/expected" is the [..., K, N] matrix that the
makers' code reads from them. Scales have few bits, so that it is exact in any float type. 8-bit floats are kept as
bytes.
"""

import importlib
import importlib.metadata
import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import torch

PACKAGES = ["auto-gptq", "autoawq", "compressed-tensors", "transformers", "torch"]


def module_alone(name):
    """Without running the __init__ of the packages above it, which import whole model zoos."""
    top, *inner, _ = name.split(".")
    if top not in sys.modules:
        root = Path(importlib.util.find_spec(top).origin).parent
        for depth in range(len(inner) + 1):
            package = types.ModuleType(".".join([top, *inner[:depth]]))
            package.__path__ = [str(root.joinpath(*inner[:depth]))]
            sys.modules[package.__name__] = package
    return importlib.import_module(name)


def random_scales(*shape):
    return torch.randint(1, 8, shape) * 2.0 ** torch.randint(-7, -4, shape)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def on_a_grid(n, group_of, bits, least_zero=0):
    """A weight of [N, K] that quantizes without loss, and its scales and zeros of [N, groups]."""
    scales = random_scales(n, int(group_of.max()) + 1)
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    return (torch.randint(0, 2**bits, (n, len(group_of))) - zeros[:, group_of]) * scales[:, group_of], scales, zeros


def gptq(bits, k, group_size, reader="qlinear_cuda_old", is_shuffled=False, has_random_zeros=False):
    """Only qlinear_cuda reads g_idx. The packer cannot write a zero of 0, so random words stand in for those."""
    n, g_idx = 32, torch.arange(k, dtype=torch.int32) // (k if group_size == -1 else group_size)
    g_idx = g_idx[torch.randperm(k)] if is_shuffled else g_idx
    weight, scales, zeros = on_a_grid(n, g_idx, bits, least_zero=1)
    kind = module_alone(f"auto_gptq.nn_modules.qlinear.{reader}").QuantLinear
    layer = kind(bits, group_size, k, n, False, weight_dtype=torch.float32)
    layer.pack(linear_of(weight), scales, zeros, g_idx)
    assert torch.equal(layer(torch.eye(k)), weight.T)
    if has_random_zeros:
        layer.qzeros = torch.randint(-(2**31), 2**31, layer.qzeros.shape, dtype=torch.int32) | (2**bits - 1)
    arrays = {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales.half(), "g_idx": layer.g_idx}
    return arrays | {"expected": layer(torch.eye(k))}


def awq(k, n, group_size):
    weight, scales, zeros = on_a_grid(n, torch.arange(k) // group_size, 4)
    kind = module_alone("awq.modules.linear.gemm").WQLinear_GEMM
    layer = kind.from_linear(linear_of(weight), 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    arrays = {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales}
    expected = module_alone("awq.utils.packing_utils").dequantize_gemm(*arrays.values(), 4, group_size)
    assert torch.equal(expected.float(), weight.T)
    return arrays | {"expected": expected}


def compressed_tensors(bits, k, n, group_size, is_symmetric):
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    strategy = {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    weights = QuantizationArgs(num_bits=bits, symmetric=is_symmetric, **strategy)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    scale = random_scales(n, k // (group_size or k))
    state = {"weight": torch.randn(n, k) * 2.0 ** (bits - 6), "weight_scale": scale}
    if not is_symmetric:
        state["weight_zero_point"] = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), scale.shape, dtype=torch.int8)
    arrays = PackedQuantizationCompressor.compress(state, scheme)
    return arrays | {"expected": PackedQuantizationCompressor.decompress(arrays, scheme)["weight"].T}


def block_fp8(shape, block, scale_format):
    """The packer takes only whole blocks, so the weight is cut short after it."""
    from transformers.integrations import finegrained_fp8

    config = types.SimpleNamespace(weight_block_size=block, scale_fmt=scale_format)
    packer = finegrained_fp8.Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    whole = (*shape[:-2], *(-(-length // size) * size for length, size in zip(shape[-2:], block)))
    packed = packer.convert({"layer.weight": torch.randn(whole) * torch.rand(whole[-1]) * 3})
    weight, scales = packed["layer.weight"][..., : shape[-2], : shape[-1]], packed["layer.weight_scale_inv"]
    expected = finegrained_fp8._dequantize_fp8_weight(weight, scales, block, torch.float32)
    return {"weight": weight, "weight_scale_inv": scales, "block": torch.tensor(block), "expected": expected.mT}


def mxfp4(experts, k, n):
    """Its packer needs a GPU, but any bytes are a valid layer."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (experts, n, k // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 132, blocks.shape[:-1], dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"blocks": blocks, "scales": scales, "expected": expected}


def as_numpy(tensor):
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return np.ascontiguousarray((tensor.view(torch.uint8) if is_float8 else tensor).numpy())


def main():
    import transformers.pytorch_utils  # noqa: F401  (AutoGPTQ uses it without importing it)

    torch.manual_seed(0)
    samples = {
        "gptq-4": gptq(4, 64, 32),
        "gptq-8": gptq(8, 32, 16),
        "gptq-one_group": gptq(4, 32, -1),
        "gptq-wrapping_zeros": gptq(4, 32, 16, has_random_zeros=True),
        "gptq-wrapping_zeros_8": gptq(8, 32, 16, has_random_zeros=True),
        "gptq-shuffled_ragged": gptq(4, 96, 64, "qlinear_cuda", is_shuffled=True),
        "gptq-shuffled_8": gptq(8, 32, 8, "qlinear_cuda", is_shuffled=True),
        "awq-4": awq(64, 32, 32),
        "compressed_tensors-symmetric": compressed_tensors(4, 64, 12, 32, True),
        "compressed_tensors-zeros": compressed_tensors(4, 64, 12, 16, False),
        "compressed_tensors-symmetric_8": compressed_tensors(8, 32, 10, 16, True),
        "compressed_tensors-zeros_8": compressed_tensors(8, 30, 10, None, False),
        "compressed_tensors-ragged": compressed_tensors(4, 22, 9, None, False),
        "compressed_tensors-odd": compressed_tensors(4, 21, 9, None, True),
        "block_fp8-ragged": block_fp8((10, 136), (128, 128), "float"),
        "block_fp8-stacked_e8m0": block_fp8((2, 12, 40), (8, 16), "ue8m0"),
        "mxfp4-stacked": mxfp4(2, 64, 6),
    }
    arrays = {f"{sample}/{name}": as_numpy(each) for sample, named in samples.items() for name, each in named.items()}
    versions = [f"{name}=={importlib.metadata.version(name)}" for name in PACKAGES]
    np.savez_compressed(Path(__file__).with_name("samples.npz"), versions=versions, **arrays)


if __name__ == "__main__":
    with torch.no_grad():
        main()
