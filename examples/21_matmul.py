"""A fast `a @ b.T` for every target. `lang.pipelined` brings the tiles to LDS, and `lang.make_gemm` multiplies them."""

import numpy as np

import pytile as pt
from pytile import lang


@pt.kernel(
    grid=lambda a, b, tile: (lang.ceil_div(a.shape[0], tile[0]), lang.ceil_div(b.shape[0], tile[1])),
    warps=8,
    tune={"tile": [(128, 128, 64), (128, 256, 64)]},
    reference=lambda a, b: a @ b.T,
)
def matmul(a, b, out: pt.Out, tile: pt.Const = (128, 128, 64)):
    m, n, k = tile
    top, left = m * lang.block_id(0), n * lang.block_id(1)
    gemm = lang.make_gemm(tile, a.dtype)  # the newest instruction that fits: wgmma, MFMA, WMMA or mma.sync
    c = gemm.zeros()

    def windows(step):
        return lang.make_tile_window(a, (m, k), (top, step * k)), lang.make_tile_window(b, (n, k), (left, step * k))

    for _step, (a_stage, b_stage) in lang.pipelined(lang.ceil_div(a.shape[1], k), windows):
        gemm(c, a_stage, b_stage)  # windows on LDS
    lang.store_tile(lang.make_tile_window(out, (m, n), (top, left)), c)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 328)).astype(np.float16) for rows in (150, 100))
    for target in ("gfx942", "gfx1201", "sm_80", "sm_90"):
        report = matmul.replace(target=target).simulate(a, b, np.empty((150, 100), np.float32))
        np.testing.assert_allclose(report.output, a.astype(float) @ b.astype(float).T, atol=1e-3)
        print(f"{target}: right, with {sum(report.bank_conflicts.values())} bank conflicts")
