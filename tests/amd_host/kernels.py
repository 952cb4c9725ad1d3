"""Kernels for tests of both the machine and the assembly."""

import pytile as pt
from pytile import lang


@pt.kernel(grid=1, warps=2, makes={"out": "x"})
def through_lds(x, out: pt.Out):
    stages = lang.allocate_lds((16, 64), x.dtype, stages=2)
    for stage in range(2):
        source = lang.make_tile_window(x, (16, 64), (16 * stage, 0))
        lang.async_load_tile(lang.make_tile_window(stages.stage(stage), (16, 64)), source)
        lang.commit_group("copy")
    for stage in range(2):
        lang.wait_group("copy", 1 - stage)
        lang.block_sync_lds()
        tile = lang.load_tile(lang.make_tile_window(stages.stage(stage), (16, 64)))
        lang.store_tile(lang.make_tile_window(out, (16, 64), (16 * stage, 0)), tile)
