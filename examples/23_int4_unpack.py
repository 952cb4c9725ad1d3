"""A product with 4-bit weights: each thread loads the bytes that it multiplies, and widens them in its registers."""

import numpy as np

import pytile as pt
from pytile import lang

M, N, K = 32, 64, 64  # of a block's tile; one scale serves K weights of a row


@pt.kernel(grid=lambda x, codes: (lang.ceil_div(x.shape[0], M), lang.ceil_div(codes.shape[0], N)), warps=2)
def int4_linear(x, codes, scales, out: pt.Out):
    """`x @ w.T`, where each byte of `codes` holds two neighbours in a row of w, the first in its low bits."""
    top, left = M * lang.block_id(0), N * lang.block_id(1)
    gemm = lang.BlockGemm((M, N, K), x.dtype)
    of_bytes = lang.make_packed_distribution(gemm.b_distribution, 2)
    total = gemm.zeros()
    for step in lang.range(scales.shape[1]):
        packed = lang.load_tile(lang.make_tile_window(codes, (N, K // 2), (left, step * K // 2), of_bytes))
        # No element changes its thread, so this `redistribute` costs nothing.
        weights = lang.redistribute(lang.unpack(packed, pt.int4), gemm.b_distribution)
        part = gemm.zeros()
        gemm(part, lang.make_tile_window(x, (M, K), (top, step * K)), lang.cast_tile(weights, x.dtype))
        total += part * lang.load_tile(lang.make_tile_window(scales.mT, (1, N), (step, left)), like=part)
    lang.store_tile(lang.make_tile_window(out, (M, N), (top, left)), total)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 256)).astype(np.float16)
    weights = rng.integers(-8, 8, (100, 256))
    scales = rng.uniform(0.5, 2, (100, 256 // K)).astype(np.float32)
    codes = (weights[:, 0::2] & 15 | (weights[:, 1::2] & 15) << 4).astype(np.uint8)
    out = int4_linear(x, codes, scales, np.empty((40, 100), np.float32))
    assert np.allclose(out, x.astype(np.float64) @ (weights * scales.repeat(K, 1)).T, atol=1e-3)
    print(f"the product with {weights.size} weights in {codes.nbytes} bytes is right")
