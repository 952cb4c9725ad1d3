"""Flash attention, forward. Arrays are [batch, head, position, 64 or 128], in fp16 or bf16.

Query heads share key and value heads in groups. Lengths are any; `key_lengths` shortens each batch's keys, whose
padding must be finite. The causal mask lets the last query see the last key, and a query that sees none gives 0.
On Hopper a producer brings tiles by TMA for wgmma; elsewhere every warp copies and multiplies.
"""

import math

import numpy as np

import pytile as pt
from pytile import lang


def by_tma(q, k, v, target):
    copyable = (lang.contiguous_axis(x) == 1 and not lang.why_no_bulk_copy(x, (128, 64)) for x in (q, k, v))
    return target.has("wgmma") and all(copyable)


def grid(q, k, v, target):
    return lang.ceil_div(q.shape[2], 128 if by_tma(q, k, v, target) else 64), q.shape[1], q.shape[0]


@pt.kernel(
    grid=grid,
    warps=lambda q, k, v, target: 12 if by_tma(q, k, v, target) else 4,
    makes={"out": "q"},
    constant_axes={name: [-1] for name in ("q", "k", "v", "out")},
)
def attention(q, k, v, out: pt.Out, key_lengths=None, causal: pt.Const[bool] = False):
    (batches, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    for one, other in [*zip(out.shape, q.shape), *zip(v.shape, k.shape), (k.shape[0], batches), (k.shape[3], size)]:
        lang.expect(one == other, "out must have q's shape, and v k's; all need one batch and one head size.")
    lang.expect(heads % lang.maximum(key_heads, 1) == 0, "the key heads must divide the query heads.")
    lang.expect(size in (64, 128), "the head size must be 64 or 128.")

    hopper = by_tma(q, k, v, lang.target())
    rows, columns, stages = (128, 128, 3) if hopper else (64, 32, 1)
    batch, head = lang.block_id(2), lang.block_id(1)
    key_head = lang.let("key_head", head // (heads // key_heads))
    top = lang.let("top", (lang.grid_size(0) - 1 - lang.block_id(0)) * rows)  # the longest blocks start first
    if key_lengths is not None:
        lang.expect(key_lengths.shape[0] == batches, "key_lengths needs a length for each batch.")
        keys = lang.clip(lang.to_index(lang.load_tile(lang.make_tile_window(key_lengths, (1,), (batch,)))), 0, keys)
    diagonal = top + keys - queries  # the last key that the block's first query sees
    steps = lang.let("steps", lang.ceil_div(lang.minimum(keys, diagonal + rows) if causal else keys, columns))

    def staging(name, lengths, contiguous, count):
        buffer = lang.allocate_lds(lang.make_panel_lds_descriptor(lengths, 2, contiguous), q.dtype, name, count)
        return lambda stage=0: lang.make_tile_window(buffer.stage(stage), lengths)

    q_lds = staging("q", (rows, size), 1, 1)
    k_lds, v_lds = staging("k", (columns, size), 1, stages), staging("v", (size, columns), 0, stages)

    def q_window(view):
        return lang.make_tile_window(view, (rows, size), (batch, head, top, 0))

    def kv_windows(step):
        k_window = lang.make_tile_window(k, (columns, size), (batch, key_head, step * columns, 0))
        return k_window, lang.make_tile_window(v.mT, (size, columns), (batch, key_head, 0, step * columns))

    def attend(each_stage):
        """The online softmax, over the tiles of keys and values that `each_stage` puts in LDS."""
        Gemm = lang.WarpgroupGemm if hopper else lang.BlockGemm
        q_by_k, p_by_v = Gemm((rows, columns, size), q.dtype), Gemm((rows, size, columns), q.dtype)

        def multiply(gemm, c, a, b, accumulate):
            gemm(c, a, b, accumulate=accumulate)
            if hopper:
                lang.wait_group("wgmma", 0, [c])

        result, per_row = p_by_v.zeros(), q_by_k.c_distribution.reduced(1)
        largest, total = lang.make_tile(per_row, fill=-1e30), lang.make_tile(per_row, fill=0)
        to_log2 = math.log2(math.e) / math.sqrt(size)
        for step, stage in each_stage:
            scores, left = lang.make_tile(q_by_k.c_distribution, name="scores"), step * columns
            multiply(q_by_k, scores, q_lds(), k_lds(stage), accumulate=False)
            with lang.when(left + columns > (lang.minimum(keys, diagonal + 1) if causal else keys)):
                row, column = lang.tile_coordinates(scores)
                last = lang.minimum(row + diagonal, keys - 1) if causal else keys - 1
                scores.assign(lang.where(column <= last - left, scores, -math.inf))
            larger = lang.maximum(largest, lang.reduce(scores, "max", 1, keepdims=True) * to_log2)
            powers, shrink = lang.exp2(scores * to_log2 - larger), lang.exp2(largest - larger)
            total.assign(total * shrink + lang.reduce(powers, "sum", 1, keepdims=True))
            largest.assign(larger)
            result *= shrink
            weights = lang.redistribute(lang.cast_tile(powers, q.dtype), p_by_v.a_distribution)
            multiply(p_by_v, result, weights, v_lds(stage), accumulate=True)
        lang.store_tile(q_window(out), result * lang.where(total == 0, 0, 1 / total))

    def copied_by_all():
        lang.store_tile(q_lds(), lang.load_tile(q_window(q)))
        by_columns = lang.default_distribution((columns, size)).transposed()
        for step in lang.range(steps):
            k_window, v_window = kv_windows(step)
            k_tile, v_tile = lang.load_tile(k_window), lang.load_tile(v_window, distribution=by_columns)
            lang.block_sync_lds()  # the step before may still be reading
            lang.store_tile(k_lds(), k_tile)
            lang.store_tile(v_lds(), v_tile)
            lang.block_sync_lds()
            yield step, 0

    if not hopper:
        attend(copied_by_all())
        return

    def brought_by_tma():
        q_ready.wait(0, 0)
        for step in lang.range(steps):
            yield step, ring.wait(step)
            ring.release(step)

    q_ready, ring = lang.Mbarriers("q_ready", 1, 1), lang.Ring("kv", stages, writers=1, readers=8)
    lang.fence_async_proxy()
    lang.cluster_sync()
    with lang.role("producer", 4, registers=24), lang.when(lang.thread_id() == 0):
        q_ready.arrive(0, expect_bytes=2 * rows * size)
        lang.bulk_load(q_lds(), q_window(q), q_ready[0])
        for step in lang.range(steps):
            stage = ring.acquire(step)
            full = ring.commit(step, expect_bytes=4 * columns * size)
            for lds, window in zip((k_lds, v_lds), kv_windows(step)):
                lang.bulk_load(lds(stage), window, full)
    with lang.role("consumer", 8, registers=240):
        attend(brought_by_tma())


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
