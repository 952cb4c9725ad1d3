"""Plain kernels, as a user would first write them. Their options make them fast or slow in many ways."""

import pytile as pt
from pytile import lang


def tiles_of(view, tile):
    """A grid in which neighbouring blocks lie side by side in a row."""
    return lang.ceil_div(view.shape[1], tile[1]), lang.ceil_div(view.shape[0], tile[0])


def own_window(view, tile, vector=8):
    """This block's tile in the grid of `tiles_of`. A thread holds up to `vector` neighbours."""
    layout = lang.make_raked_distribution(tile, lang.num_warps(), lang.target().warp_size, vector, "block_raked")
    return lang.make_tile_window(view, tile, (lang.block_id(1) * tile[0], lang.block_id(0) * tile[1]), layout)


@pt.kernel(grid=lambda x, tile: tiles_of(x, tile), warps=4)
def scale(x, out: pt.Out, tile: pt.Const = (32, 128), vector: pt.Const = 8, idle_lds: pt.Const = 0):
    """`idle_lds` bytes of LDS only keep other blocks off the compute unit."""
    if idle_lds:
        lang.allocate_lds((idle_lds,), "int8")
    values = lang.load_tile(own_window(x, tile, vector))
    lang.store_tile(own_window(out, tile, vector), 2 * values)


@pt.kernel(grid=lambda x, tile: tiles_of(x, tile), warps=4)
def activate(x, gate, out: pt.Out, tile: pt.Const = (32, 128), times: pt.Const = 1, function: pt.Const = "gelu"):
    values = lang.load_tile(own_window(x, tile))
    for _ in range(times):
        values = getattr(lang, function)(values)
    lang.store_tile(own_window(out, tile), values * lang.load_tile(own_window(gate, tile)))


@pt.kernel(grid=lambda count: count, warps=4)
def add_by_strides(x, y, out: pt.Out, count: int, width: pt.Const = 1024):
    for start in lang.range(lang.block_id() * width, x.shape[0], count * width):
        x_part, y_part, out_part = (lang.make_tile_window(view, (width,), (start,)) for view in (x, y, out))
        lang.store_tile(out_part, lang.load_tile(x_part) + lang.load_tile(y_part))


@pt.kernel(grid=lambda x, tile: lang.ceil_div(x.shape[0], tile[0]), warps=4)
def row_sums(x, out: pt.Out, tile: pt.Const = (16, 128), reduces_each_step: pt.Const = False):
    top = lang.block_id() * tile[0]
    partial = lang.make_tile(tile, fill=0)
    total = lang.make_tile(partial.distribution.reduced(1), fill=0)
    for left in lang.range(0, x.shape[1], tile[1]):
        values = lang.load_tile(lang.make_tile_window(x, tile, (top, left)))
        if reduces_each_step:
            total += lang.reduce(values, "sum", axis=1, keepdims=True)
        else:
            partial += values
    if not reduces_each_step:
        total = lang.reduce(partial, "sum", axis=1, keepdims=True)
    lang.store_tile(lang.make_tile_window(out, (tile[0], 1), (top, 0)), total)


@pt.kernel(grid=lambda x, tile: lang.ceil_div(x.shape[0], tile[0]), warps=4)
def pipelined_row_sums(x, out: pt.Out, tile: pt.Const = (32, 64), stages: pt.Const = None):
    top, partial = lang.block_id() * tile[0], lang.make_tile(tile, fill=0)

    def window(step):
        return lang.make_tile_window(x, tile, (top, step * tile[1]))

    for _, stage in lang.pipelined(lang.ceil_div(x.shape[1], tile[1]), window, stages):
        partial += lang.load_tile(stage, distribution=partial.distribution)
    lang.store_tile(lang.make_tile_window(out, (tile[0],), (top,)), lang.reduce(partial, "sum", axis=1))


@pt.kernel(grid=lambda x, tile: tiles_of(x, tile), warps=4)
def column_sums_by_atomics(x, out: pt.InOut, tile: pt.Const = (32, 128)):
    sums = lang.reduce(lang.load_tile(own_window(x, tile)), "sum", axis=0)
    lang.update_tile(lang.make_tile_window(out, (tile[1],), (lang.block_id(0) * tile[1],)), sums, "atomic_add")


@pt.kernel(grid=lambda x, tile: tiles_of(x, tile), warps=4)
def transpose(x, out: pt.Out, tile: pt.Const = (64, 64), pad: pt.Const = 0, vector: pt.Const = 8):
    """Through LDS, with rows that are `pad` elements longer; or with `pad=None`, by scattered stores."""
    values = lang.load_tile(own_window(x, tile, vector))
    origin = (lang.block_id(0) * tile[1], lang.block_id(1) * tile[0])
    if pad is None:
        lang.store_tile(lang.make_tile_window(out, tile[::-1], origin), values.T)
        return
    lds = lang.allocate_lds(lang.make_naive_tensor_descriptor(tile, (tile[1] + pad, 1)), x.dtype, "square")
    lang.store_tile(lang.make_tile_window(lds, tile), values)
    lang.block_sync_lds()
    layout = lang.make_raked_distribution(tile[::-1], lang.num_warps(), lang.target().warp_size, vector, "block_raked")
    turned = lang.load_tile(lang.make_tile_window(lds.mT, tile[::-1], distribution=layout))
    lang.store_tile(lang.make_tile_window(out, tile[::-1], origin), turned)


@pt.kernel(grid=lambda out, tile: tiles_of(out, tile), warps=4)
def matmul(a, b, out: pt.Out, tile: pt.Const = (64, 64, 32), staging: pt.Const = "prefetch", pad: pt.Const = 8):
    """`a @ b.T`. `staging` is "none", "lds", "prefetch" (through registers) or a number of asynchronous stages."""
    m, n, k = tile
    top, left = lang.block_id(1) * m, lang.block_id(0) * n
    gemm = lang.BlockGemm(tile, a.dtype, block_warps=(lang.num_warps() // 2, 2))
    total, steps = gemm.zeros(), lang.ceil_div(a.shape[1], k)

    def sources(step):
        return lang.make_tile_window(a, (m, k), (top, step * k)), lang.make_tile_window(b, (n, k), (left, step * k))

    def padded_lds(rows, name):
        layout = lang.make_naive_tensor_descriptor((rows, k), (k + pad, 1))
        return lang.make_tile_window(lang.allocate_lds(layout, a.dtype, name), (rows, k))

    def multiply_through(staged, tiles, next_step=None):
        lang.block_sync_lds()
        for lds, fetched in zip(staged, tiles):
            lang.store_tile(lds, fetched)
        if next_step is not None:
            for fetched, source in zip(tiles, sources(next_step)):
                fetched.assign(lang.load_tile(source))
        lang.block_sync_lds()
        gemm(total, *staged)

    if staging == "none":
        for step in lang.range(steps):
            gemm(total, *sources(step))
    elif staging == "lds":
        staged = padded_lds(m, "a_lds"), padded_lds(n, "b_lds")
        for step in lang.range(steps):
            fresh = [lang.load_tile(source) for source in sources(step)]
            multiply_through(staged, fresh)
    elif staging == "prefetch":
        staged = padded_lds(m, "a_lds"), padded_lds(n, "b_lds")
        ahead = [lang.load_tile(source) for source in sources(0)]
        for step in lang.range(steps):
            multiply_through(staged, ahead, step + 1)
    else:
        layouts = [lang.make_async_lds_descriptor((rows, k), a.dtype.itemsize, 1) for rows in (m, n)]
        buffers = [lang.allocate_lds(layout, a.dtype, stages=staging) for layout in layouts]

        def stage(step):
            return [lang.make_tile_window(lds.stage(step % staging), (rows, k)) for lds, rows in zip(buffers, (m, n))]

        def copy(step):
            for lds, source in zip(stage(step), sources(step)):
                lang.async_load_tile(lds, source)
            lang.commit_group("copy")

        for step in range(staging - 1):
            copy(step)
        for step in lang.range(steps):
            lang.wait_group("copy", staging - 2)
            lang.block_sync_lds()
            copy(step + staging - 1)
            gemm(total, *stage(step))
        lang.wait_group("copy", 0)
    lang.store_tile(lang.make_tile_window(out, (m, n), (top, left)), total)
