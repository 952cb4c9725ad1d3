"""MXFP4 on both sides of a product: gfx950's matrix instruction takes the codes and their scales as they are."""

import numpy as np

import pytile as pt
from pytile.ops import Gemm

rng = np.random.default_rng(0)
x = pt.quantize(rng.standard_normal((24, 512), np.float32), pt.float4_e2m1fn, (1, 32))
w = pt.quantize(rng.standard_normal((512, 96), np.float32), pt.float4_e2m1fn, (32, 1))
expected = x.dequantize().astype(float) @ w.dequantize()

for target in ("gfx950", "gfx942"):
    gemm = Gemm(out_dtype="float32", target=target)
    prepared = gemm.prepare(w)  # once, when the weight is loaded
    report = gemm.simulate(x, prepared)
    np.testing.assert_allclose(report.output, expected, rtol=1e-5, atol=1e-4)
    is_scaled = "mfma_scale" in gemm.plan(x, prepared).source
    print(f"{target}: {'the MFMA applies the scales' if is_scaled else 'the codes are converted to bfloat16'}")
