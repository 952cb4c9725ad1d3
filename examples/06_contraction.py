"""ck_tile's batched contraction example, part for part: E[G, M, N] = sum over K of A B, plus D0 and D1."""

import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import BatchedContraction

contraction = BatchedContraction.from_ranks(
    g=1,
    m=2,
    n=2,
    k=2,
    shape=pt.TileGemmShape(block_tile=(256, 256, 64), block_warps=(2, 2, 1), warp_tile=(32, 32, 16)),
    partitioner=pt.GemmSpatiallyLocalTilePartitioner(group_num=8, m01=4),
    pipeline=pt.GemmPipelineCompV3(),
    epilogue=ep.CShuffleEpilogue(lambda c, d0, d1: c + d0 + d1),
    target="gfx942",
)

g, m, n, k = (2,), (4, 128), (16, 16), (4, 64)
rng = np.random.default_rng(0)
a, b, d0, d1 = (rng.standard_normal(s).astype(np.float16) for s in (g + m + k, g + n + k, g + m + n, g + m + n))

plan = contraction.plan(a, b, d0=d0, d1=d1)
print(f"{plan.name}\ngrid {plan.grid}, block {plan.block}")

e = plan(a, b, d0=d0, d1=d1)
a64, b64 = a.astype(float), b.astype(float)
c, size = (np.einsum(contraction.subscripts, x, y, optimize=True) for x, y in ((a64, b64), (abs(a64), abs(b64))))
expected = c + d0 + d1
assert np.all(abs(e - expected) <= 2**-11 * (abs(c) + abs(expected)) + 2**-18 * size)  # c is rounded, and so is e
print("the result is right")

[reason] = contraction.replace(target="sm_90").why_unsupported(a, b, d0=d0, d1=d1)
print(f"On an H100, {reason}")

# Left open, the fields are fitted to the sizes: here, many 3 x 3 rotations go to each block.
rotations = pt.TensorSpec((100_000, 3, 3), "float32")
fitted = BatchedContraction("gij,gjk->gik", target="gfx942").plan(rotations, rotations)
print(f"{fitted.spec.pipeline} takes {fitted.spec.pipeline.batches_per_block} products to a block")
