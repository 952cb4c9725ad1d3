"""A partitioner of your own: every other row of tiles runs backwards, so that B's last tile is still in cache."""

import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops import Gemm


class Snake(pt.TilePartitioner):
    def tile_index(self, block_id, m_tiles, n_tiles):
        row, along = block_id // n_tiles, block_id % n_tiles
        return row, lang.where(row % 2 == 0, along, n_tiles - 1 - along)


order = [Snake().tile_index(block, 2, 3) for block in range(6)]  # it takes plain ints too
print("blocks 0 to 5 take the tiles", order)
assert order == [(0, 0), (0, 1), (0, 2), (1, 2), (1, 1), (1, 0)]

rng = np.random.default_rng(0)
a, b = rng.standard_normal((200, 64)).astype(np.float16), rng.standard_normal((64, 136)).astype(np.float16)
# The simulator would raise if a tile were missed, or taken twice.
e = Gemm(shape=pt.TileGemmShape((64, 64, 32)), partitioner=Snake(), out_dtype="float32")(a, b)
np.testing.assert_allclose(e, a.astype(float) @ b.astype(float), atol=1e-4)
print("the product is right")
