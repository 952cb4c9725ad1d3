"""MXFP4 on both sides of a product: gfx950's matrix instruction takes the codes and their scales as they are."""

import numpy as np

import pytile as pt
from pytile import lang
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


@pt.kernel(grid=1, warps=2, target="gfx950")
def small_product(a, b, a_scales, b_scales, out: pt.Out):
    """The instruction in a kernel of your own. Each row of b is a column of the product."""
    gemm = lang.MicroscaledGemm((32, 96, 512), (pt.float4_e2m1fn, pt.float4_e2m1fn))

    def load(view, distribution):
        return lang.load_tile(lang.make_tile_window(view, distribution.lengths), distribution=distribution)

    codes = load(a, gemm.a_distribution), load(b, gemm.b_distribution)
    scales = load(a_scales, gemm.a_scale_distribution), load(b_scales, gemm.b_scale_distribution)
    sums = gemm.zeros()
    gemm(sums, *codes, *scales)
    lang.store_tile(lang.make_tile_window(out, (32, 96)), sums)


out = small_product(x.codes, w.mT.codes, x.scales, w.mT.scales, np.empty((24, 96), np.float32), mode="sim")
np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-4)
print("lang.MicroscaledGemm gives the same product")
