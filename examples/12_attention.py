"""Flash attention, forward, as a lesson. `ops.FmhaForward` is the finished operator.

A block takes some queries, and walks along the keys a tile at a time. It never holds a whole row of scores. For each
query it keeps the largest score so far, the sum of the weights, and the weighted sum of the values; when a larger score
turns up, both sums shrink to match. `lang.pipelined` brings the tiles, and `lang.make_gemm` multiplies, on any target.

Arrays are [batch, head, position, 64 or 128], in fp16 or bf16. Query heads share key and value heads in groups.
`key_lengths` shortens each batch's keys, whose padding must be finite. The causal mask lets the last query see the last
key, and a query that sees none gives 0.
"""

import math

import numpy as np

import pytile as pt
from pytile import lang

ROWS, WARPS = 128, 8  # of a block; each warp has 16 queries to itself


@pt.kernel(
    grid=lambda q: (lang.ceil_div(q.shape[2], ROWS), q.shape[1], q.shape[0]),
    warps=WARPS,
    makes={"out": "q"},
    constant_axes={name: [-1] for name in ("q", "k", "v", "out")},
)
def attention(q, k, v, out: pt.Out, key_lengths=None, causal: pt.Const[bool] = False):
    (batches, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    for one, other in [*zip(out.shape, q.shape), *zip(v.shape, k.shape), (k.shape[0], batches), (k.shape[3], size)]:
        lang.expect(one == other, "out must have q's shape, and v k's; all need one batch and one head size.")
    lang.expect(heads % lang.maximum(key_heads, 1) == 0, "the key heads must divide the query heads.")
    lang.expect(size in (64, 128), "the head size must be 64 or 128.")

    # 1. Find the block's queries, and the keys that they see.
    batch, head = lang.block_id(2), lang.block_id(1)
    key_head = lang.let("key_head", head // (heads // key_heads))
    top = lang.let("top", (lang.grid_size(0) - 1 - lang.block_id(0)) * ROWS)  # the longest blocks start first
    if key_lengths is not None:
        lang.expect(key_lengths.shape[0] == batches, "key_lengths needs a length for each batch.")
        keys = lang.clip(lang.to_index(key_lengths[batch]), 0, keys)
    seen_by_all = seen_by_any = keys
    if causal:
        seen_by_all = top + 1 + keys - queries
        seen_by_any = lang.minimum(keys, seen_by_all + ROWS - 1)

    # 2. Give both products' rows to the same warps, so that the first's result feeds the second from registers.
    columns = 128 if lang.target().has("wgmma") else 32  # keys in a step; their scores must fit the registers
    q_by_k = lang.make_gemm((ROWS, columns, size), q.dtype, block_warps=(WARPS, 1))
    p_by_v = lang.make_gemm((ROWS, size, columns), q.dtype, block_warps=(WARPS, 1))
    q_window, out_window = (lang.make_tile_window(view, (ROWS, size), (batch, head, top, 0)) for view in (q, out))
    q_tile = lang.load_tile(q_window, distribution=q_by_k.a_distribution)

    def windows(step):
        return (
            lang.make_tile_window(k, (columns, size), (batch, key_head, step * columns, 0)),
            lang.make_tile_window(v.mT, (size, columns), (batch, key_head, 0, step * columns)),
        )

    # 3. Walk along the keys. Scores are scaled for exp2, which is the exponential that the hardware has.
    per_row = q_by_k.c_distribution.reduced(1)
    largest = lang.make_tile(per_row, fill=-1e30)  # finite, since a row with no keys would compute inf - inf
    total, result = lang.make_tile(per_row, fill=0), p_by_v.zeros()
    scale = math.log2(math.e) / math.sqrt(size)
    for step, (k_stage, v_stage) in lang.pipelined(lang.ceil_div(seen_by_any, columns), windows):
        scores, left = lang.make_tile(q_by_k.c_distribution, name="scores"), step * columns
        q_by_k(scores, q_tile, k_stage, accumulate=False)
        with lang.when(left + columns > seen_by_all):  # most steps need no mask
            row, column = lang.tile_coordinates(scores)
            seen = lang.minimum(seen_by_all + row, keys) if causal else keys
            scores.assign(lang.where(column < seen - left, scores, -math.inf))

        larger = lang.maximum(largest, lang.reduce(scores, "max", 1, keepdims=True) * scale)
        weights, shrink = lang.exp2(scores * scale - larger), lang.exp2(largest - larger)
        largest.assign(larger)
        total.assign(total * shrink + lang.reduce(weights, "sum", 1, keepdims=True))
        result *= shrink
        p_by_v(result, lang.cast_tile(weights, q.dtype), v_stage)

    # 4. Divide by the sum of the weights, once.
    lang.store_tile(out_window, result * lang.where(total == 0, 0, 1 / total))


def reference(q, k, v, key_lengths=None, causal=False):
    q, k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    keys = np.reshape(k.shape[2] if key_lengths is None else key_lengths, (-1, 1, 1, 1))
    row, column = np.indices((q.shape[2], k.shape[2]))
    seen = (column < keys) & ((column <= row + keys - q.shape[2]) | (not causal))
    powers = np.exp(q @ k.mT / math.sqrt(q.shape[3])) * seen
    return powers @ v / np.maximum(powers.sum(-1, keepdims=True), 1e-300)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for target, size in [("gfx942", 64), ("sm_90", 128)]:
        q, k, v = (rng.standard_normal((2, h, n, size)).astype(np.float16) for h, n in [(4, 150), (2, 200), (2, 200)])
        options = {"key_lengths": np.array([200, 77], np.int32), "causal": True}
        result = attention.replace(target=target)(q, k, v, **options)
        np.testing.assert_allclose(result, reference(q, k, v, **options), atol=2e-3)
        print(f"{target}: heads of {size} are right")
