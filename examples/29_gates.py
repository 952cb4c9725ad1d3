"""Epilogues that narrow the result: SwiGLU with a bias, and maxout as an op of your own."""

import functools

import numpy as np

from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm


class Maxout(ep.NarrowingOp):
    """The largest of each four neighbouring columns."""

    parts = 4
    pairing = "interleaved"

    def combine(self, ctx, parts):
        return functools.reduce(lang.maximum, parts)


add_bias = ep.ElementwiseOp(lambda c, bias: c + bias)  # before the gate, so it has the weight's width
swiglu = Gemm(epilogue=add_bias >> ep.GatedOp(lambda gate, up: lang.silu(gate) * up), out_dtype="float32")
maxout = Gemm(epilogue=Maxout(), out_dtype="float32")

rng = np.random.default_rng(0)
x, weight, bias = (rng.standard_normal(shape).astype(np.float16) for shape in [(100, 64), (2 * 88, 64), 2 * 88])
sums = x.astype(float) @ weight.astype(float).T
gate, up = np.split(sums + bias, 2, axis=1)

for target in ("gfx942", "sm_90"):
    gated = swiglu.replace(target=target)(x, weight.T, bias=bias)
    np.testing.assert_allclose(gated, gate / (1 + np.exp(-gate)) * up, rtol=1e-4, atol=1e-3)
    largest = maxout.replace(target=target)(x, weight.T)
    np.testing.assert_allclose(largest, sums.reshape(100, 44, 4).max(-1), atol=1e-4)
    print(f"{target}: sums of {sums.shape} became {gated.shape} by SwiGLU, and {largest.shape} by maxout")
