"""Products with a short M, N or K get kernels that are fitted to them, and batches that share B fold into M."""

import numpy as np

import pytile as pt
from pytile.ops import Gemm

gemm = Gemm(target="gfx942")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def describe(what, a_shape, b_shape, dtype):
    """Stand-ins have no data, so the sizes may be large."""
    plan = gemm.plan(pt.TensorSpec(a_shape, dtype), pt.TensorSpec(b_shape, dtype))
    spec = plan.spec
    print(f"{what}:\n    tile {spec.shape.block_tile}, split_k={spec.split_k}, grid {plan.grid}, {spec.pipeline}")
    return plan


rotations = describe("A million 3 x 3 products", (10**6, 3, 3), (10**6, 3, 3), "float32")
describe("A vector times a matrix", (1, 4096), (4096, 4096), "float16")
describe("A long K and a small result", (3, 10**6), (10**6, 5), "float32")
describe("An outer product", (8192, 1), (1, 8192), "float16")
describe("Many 16 x 16 products", (50_000, 16, 16), (50_000, 16, 16), "float16")

# A fitted kernel takes any other sizes too, though it may be slow on them.
for a, b in [(normal(500, 3, 3), normal(500, 3, 3)), (normal(2, 7, 9), normal(2, 9, 5))]:
    assert np.allclose(rotations(a, b), a @ b, atol=1e-5)
print(f"A block takes {rotations.spec.pipeline.batches_per_block} of the 3 x 3 products, and they are right")

# The same by hand. A warp's 64 lanes take 16 batches, with 2 x 2 lanes for each, and a block has two warps.
by_hand = gemm.replace(
    shape=pt.TileGemmShape(block_tile=(4, 4, 4), block_warps=(1, 1, 1), warp_tile=(4, 4, 4)),
    pipeline=pt.GemmPipelineSkinny(lanes=(16, 2, 2, 1), batch_warps=2),
    epilogue=lambda c, shift: c + shift,
)
a, b, shift = normal(100, 4, 4), normal(100, 4, 4), normal(100, 1, 4)
assert np.allclose(by_hand(a, b, shift=shift), a @ b + shift, atol=1e-5)
print(f"100 products of 4 x 4 take {by_hand.plan(a, b, shift=shift).grid[0]} blocks")

# Batches of tokens that meet one weight are one matrix, where their strides allow. One plan takes both kinds.
tokens, weight = normal(40, 4, 64), normal(64, 32)
for a, what in [(tokens[:, :3].copy(), "follow one another"), (tokens[:, :3], "have gaps between them")]:
    plan = gemm.plan(a, weight)
    assert np.allclose(plan(a, weight), a @ weight, atol=1e-4)
    print(f"40 batches of 3 rows that {what} take {plan.grid[0]} tiles of {plan.spec.shape.block_tile[0]} rows")
