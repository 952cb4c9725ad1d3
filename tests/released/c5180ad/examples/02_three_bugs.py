"""Three classic bugs, each planted in an otherwise good kernel, and what the simulator says of them."""

import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm


class LoadWithoutBarrier(ep.EpilogueOp):
    def __call__(self, ctx):
        ctx.out_tile = lang.load_tile(ctx.lds_read_window)  # other waves may still be writing it


@pt.kernel(grid=lambda x: x.shape[0] // 32, warps=2, makes={"out": "x"})  # rounds down
def forgets_the_last_rows(x, out: pt.Out):
    source, result = (lang.make_tile_window(view, (32, 64), (32 * lang.block_id(), 0)) for view in (x, out))
    lang.store_tile(result, lang.load_tile(source))


@pt.kernel(grid=1, warps=2, makes={"out": "x"})
def reads_before_the_copy_lands(x, out: pt.Out):
    staged = lang.make_tile_window(lang.allocate_lds((128, 64), x.dtype, "staged"), (128, 64))
    lang.async_load_tile(staged, lang.make_tile_window(x, (128, 64)))
    lang.commit_group("copy")
    lang.block_sync_lds()  # a barrier does not wait for a copy
    lang.store_tile(lang.make_tile_window(out, (128, 64)), lang.load_tile(staged))


x = np.ones((100, 64), np.float16)
chain = ep.CastAndStoreToLdsOp() >> LoadWithoutBarrier() >> ep.StoreOp() >> ep.MoveWindowsOp()
for title, spec, args, expected in [
    (
        "A missing barrier",
        Gemm(shape=pt.TileGemmShape((64, 64, 32), (2, 2, 1)), epilogue=chain),
        (x, x.T),
        pt.RaceError,
    ),
    ("A grid that misses the ragged edge", forgets_the_last_rows, (x,), pt.UninitializedError),
    ("A missing wait", reads_before_the_copy_lands, (x,), pt.RaceError),
]:
    try:
        spec.replace(target="gfx942")(*args)
    except expected as error:
        print(f"{title}\n  {type(error).__name__}: {error}\n")
    else:
        raise AssertionError(f"{title} went unnoticed")
