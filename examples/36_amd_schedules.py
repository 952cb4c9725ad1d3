"""AMD's schedules without a card: what each card gets by default, and a staggered pipeline of your own."""

import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops import Gemm

tokens, weight = pt.TensorSpec((512, 8192), "bfloat16"), pt.TensorSpec((8192, 8192), "bfloat16", (1, 8192))
for card in ("MI250X", "MI300X", "MI355X"):
    chosen = Gemm(target=card).plan(tokens, weight).spec
    print(f"{card}: {chosen.pipeline} at {chosen.shape.block_tile}, with split_k={chosen.split_k}")


class TakingTurns(pt.GemmPipeline):
    """Half of the warps multiply while the others bring the next tile to the other buffer."""

    sums_over_k = True

    def estimate_lds_bytes(self, shape, case):
        return 2 * super().estimate_lds_bytes(shape, case)

    def choose_traits(self):
        return pt.TileGemmTraits(pad_k=True)  # the loop loads one tile past the last

    def __call__(self, work):
        shape, dtype = work.shape, work.a.dtype
        m, n, k = shape.block_tile
        gemm = lang.BlockGemm(shape.block_tile, dtype, shape.block_warps, shape.warp_tile, work.traits.transpose_c)
        for item in work.items():
            total = gemm.zeros()
            with lang.lds_scope():
                a, b = (lang.allocate_lds(lang.make_xor_lds_descriptor(rows, k, 8), dtype, stages=2) for rows in (m, n))

                def in_lds(step, a=a, b=b):
                    return lang.make_tile_window(a.stage(step % 2), (m, k)), lang.make_tile_window(
                        b.stage(step % 2), (n, k)
                    )

                def bring(step, item=item):
                    for to, source in zip(in_lds(step), (item.a_window(step), item.b_window(step))):
                        lang.store_tile(to, lang.load_tile(source))

                if work.has_many_items:
                    lang.block_sync_lds()  # the tile before may still be reading
                bring(0)
                lang.block_sync_lds()
                with lang.staggered() as next_phase:
                    for step in lang.range(item.steps):
                        a_lds, b_lds = in_lds(step)
                        a_tile = lang.load_tile(a_lds, distribution=gemm.a_distribution)
                        b_tile = lang.load_tile(b_lds, distribution=gemm.b_distribution)
                        bring(step + 1)
                        next_phase()
                        gemm(total, a_tile, b_tile)
                        next_phase()  # without it, the simulator reports a race
            work.finish(item, total)


rng = np.random.default_rng(0)
a, b = rng.standard_normal((200, 328)).astype(np.float16), rng.standard_normal((136, 328)).astype(np.float16).T
for pipeline in (TakingTurns(), pt.GemmPipelinePingPong()):
    gemm = Gemm(shape=pt.TileGemmShape((128, 128, 32), (4, 2, 1)), pipeline=pipeline, out_dtype="float32")
    report = gemm.replace(target="gfx942").simulate(a, b)
    np.testing.assert_allclose(report.output, a.astype(float) @ b.astype(float), atol=1e-3)
    print(f"{type(pipeline).__name__}: right, and free of races")
