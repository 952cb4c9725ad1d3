"""The first lesson: each block copies one tile, of any matrix with any strides."""

import numpy as np

import pytile as pt
from pytile import lang

TILE = (32, 64)


def grid(x):
    return lang.ceil_div(x.shape[1], TILE[1]), lang.ceil_div(x.shape[0], TILE[0])


@pt.kernel(grid=grid, warps=4, makes={"out": "x"})
def copy(x, out: pt.Out):
    origin = (lang.block_id(1) * TILE[0], lang.block_id(0) * TILE[1])
    tile = lang.load_tile(lang.make_tile_window(x, TILE, origin))  # past the edge it reads zeros
    lang.store_tile(lang.make_tile_window(out, TILE, origin), tile)  # and drops them here


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((100, 200)).astype(np.float16)
    report = copy.simulate(x)
    assert np.array_equal(report.output, x)
    assert np.array_equal(copy(x.T[::-1]), x.T[::-1])
    print(report)
