"""Plain kernels to which no constant is fitted."""

from explain_model.kernels import own_window, tiles_of

import pytile as pt
from pytile import lang


@pt.kernel(grid=lambda x, tile: tiles_of(x, tile), warps=4)
def add_bias(x, bias, out: pt.Out, tile: pt.Const = (32, 128)):
    values = lang.load_tile(own_window(x, tile))
    biases = lang.load_tile(lang.make_tile_window(bias, (1, tile[1]), (0, lang.block_id(0) * tile[1])), like=values)
    lang.store_tile(own_window(out, tile), lang.relu(values + biases))


@pt.kernel(grid=lambda x, tile: tiles_of(x, tile), warps=4)
def blur(x, out: pt.Out, tile: pt.Const = (32, 128)):
    centre = own_window(x, tile)
    total = sum(lang.load_tile(centre.at(step)) for step in [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
    lang.store_tile(own_window(out, tile), total / 5)


@pt.kernel(grid=lambda x: x.shape[0], warps=4)
def layer_norm(x, out: pt.Out, width: pt.Const = 1024):
    """In three passes over its row."""

    def pieces():
        for left in lang.range(0, x.shape[1], width):
            yield left, lang.load_tile(lang.make_tile_window(x, (width,), (lang.block_id(), left)))

    sums, squares = lang.make_tile((width,), fill=0), lang.make_tile((width,), fill=0)
    for _, values in pieces():
        sums += values
    mean = lang.reduce(sums, "sum") / x.shape[1]
    for _, values in pieces():
        squares += (values - mean) ** 2
    scale = lang.rsqrt(lang.reduce(squares, "sum") / x.shape[1] + 1e-5)
    for left, values in pieces():
        lang.store_tile(lang.make_tile_window(out, (width,), (lang.block_id(), left)), (values - mean) * scale)


@pt.kernel(grid=lambda x, tile: lang.ceil_div(x.shape[0], tile[0]), warps=4)
def matrix_by_vector(x, vector, out: pt.Out, tile: pt.Const = (4, 256)):
    top, sums = lang.block_id() * tile[0], lang.make_tile(tile, fill=0)
    for left in lang.range(0, x.shape[1], tile[1]):
        values = lang.load_tile(lang.make_tile_window(x, tile, (top, left)))
        sums += values * lang.load_tile(lang.make_tile_window(vector, (1, tile[1]), (0, left)), like=values)
    lang.store_tile(lang.make_tile_window(out, (tile[0],), (top,)), lang.reduce(sums, "sum", axis=1))


@pt.kernel(grid=lambda x, tile: lang.ceil_div(x.shape[1], tile[1]), warps=4)
def column_maxima(x, out: pt.Out, tile: pt.Const = (32, 64)):
    left, largest = lang.block_id() * tile[1], lang.make_tile(tile, fill=0)
    for top in lang.range(0, x.shape[0], tile[0]):
        largest.assign(lang.maximum(largest, lang.load_tile(lang.make_tile_window(x, tile, (top, left)))))
    lang.store_tile(lang.make_tile_window(out, (tile[1],), (left,)), lang.reduce(largest, "max", axis=0))


@pt.kernel(grid=lambda x, tile: tiles_of(x, tile), warps=4)
def transpose_by_exchange(x, out: pt.Out, tile: pt.Const = (64, 64)):
    turned = lang.redistribute(lang.load_tile(own_window(x, tile)).T, lang.default_distribution(tile[::-1]))
    origin = lang.block_id(0) * tile[1], lang.block_id(1) * tile[0]
    lang.store_tile(lang.make_tile_window(out, tile[::-1], origin), turned)


@pt.kernel(grid=lambda out, tile: tiles_of(out, tile)[::-1], warps=4)
def matmul_of_rows(a, b, out: pt.Out, tile: pt.Const = (64, 64, 32)):
    """`a @ b`, so that `b` is turned on its way out of LDS."""
    m, n, k = tile
    top, left = lang.block_id(0) * m, lang.block_id(1) * n
    a_lds, b_lds = lang.allocate_lds((m, k), a.dtype), lang.allocate_lds((k, n), b.dtype)
    gemm = lang.BlockGemm(tile, a.dtype)
    total = gemm.zeros()
    for at in lang.range(0, a.shape[1], k):
        for view, lds, origin in [(a, a_lds, (top, at)), (b, b_lds, (at, left))]:
            fetched = lang.load_tile(lang.make_tile_window(view, lds.shape, origin))
            lang.store_tile(lang.make_tile_window(lds, lds.shape), fetched)
        lang.block_sync_lds()
        gemm(total, lang.make_tile_window(a_lds, (m, k)), lang.make_tile_window(b_lds.mT, (n, k)))
        lang.block_sync_lds()
    lang.store_tile(lang.make_tile_window(out, (m, n), (top, left)), total)
