"""Weights of 4 bits: quantized here, and in a format of your own, a codebook of 16 values."""

import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm


class Codebook(pt.Quantized):
    """Each code picks one of 16 values, as in NF4."""

    @staticmethod
    def decode(codes, book):
        return book[codes]


def with_codebook(weight, book, group):
    """The [K, N] matrix of a layer's [N, K] weight, with the nearest value for each element."""
    groups = weight.reshape(len(weight), -1, group)
    scales = np.abs(groups).max(-1)
    codes = np.abs((groups / scales[..., None])[..., None] - book).argmin(-1).reshape(weight.shape).astype(np.uint8)
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    return Codebook(pairs, scales, block=(1, group), code_dtype=pt.uint4, tables={"book": book}).mT


rng = np.random.default_rng(0)
x = rng.standard_normal((5, 256)).astype(np.float16)
weight = rng.standard_normal((2 * 48, 256), np.float32) / 16
steps = np.linspace(-1, 1, 16)
book = (0.6 * steps + 0.4 * steps**3).astype(np.float16)  # finer near 0, where most weights lie
formats = {"int4": pt.quantize(weight.T, pt.int4, (64, 1)), "codebook": with_codebook(weight, book, 64)}

for target in ("gfx942", "sm_90"):
    swiglu = Gemm(epilogue=ep.GatedEpilogue(lambda gate, up: lang.silu(gate) * up), out_dtype="float32", target=target)
    for name, quantized in formats.items():
        prepared = swiglu.prepare(quantized)  # once, when the weight is loaded
        gate, up = np.split(x.astype(float) @ quantized.dequantize(), 2, axis=1)
        np.testing.assert_allclose(swiglu(x, prepared), gate / (1 + np.exp(-gate)) * up, rtol=1e-4, atol=1e-5)
        error = np.linalg.norm(quantized.dequantize() - weight.T) / np.linalg.norm(weight)
        pipeline = type(swiglu.plan(x, prepared).spec.pipeline).__name__
        print(f"{target}: {name} is {error:.1%} from the weight, and is multiplied by {pipeline}")
