"""SwiGLU, `silu(x @ gate.T) * (x @ up.T)`, in one kernel: two products share each tile of `x`."""

import numpy as np

import pytile as pt
from pytile import lang


def reference(x, gate, up):
    gated = x @ gate.T
    return gated / (1 + np.exp(-gated)) * (x @ up.T)


@pt.kernel(
    grid=lambda x, up, tile: (lang.ceil_div(x.shape[0], tile[0]), lang.ceil_div(up.shape[0], tile[1])),
    warps=8,
    makes={"out": lambda x, up: pt.TensorSpec((x.shape[0], up.shape[0]), x.dtype)},
    tune={"tile": [(128, 128, 64), (128, 64, 64), (64, 64, 64)]},
    reference=reference,
)
def swiglu(x, gate, up, out: pt.Out, tile: pt.Const = (128, 128, 64)):
    lang.expect((gate.shape[1] == x.shape[1]) & (up.shape[1] == x.shape[1]), "the weights need x's columns.")
    lang.expect(gate.shape[0] == up.shape[0], "gate and up need the same rows.")
    m, n, k = tile
    top, left = m * lang.block_id(0), n * lang.block_id(1)
    gemm = lang.make_gemm(tile, x.dtype)
    gated, linear = gemm.zeros(), gemm.zeros()

    def windows(step):
        return (
            lang.make_tile_window(x, (m, k), (top, step * k)),
            lang.make_tile_window(gate, (n, k), (left, step * k)),
            lang.make_tile_window(up, (n, k), (left, step * k)),
        )

    for _step, (x_stage, gate_stage, up_stage) in lang.pipelined(lang.ceil_div(x.shape[1], k), windows):
        gemm(gated, x_stage, gate_stage)
        gemm(linear, x_stage, up_stage)
    lang.store_tile(lang.make_tile_window(out, (m, n), (top, left)), lang.silu(gated) * linear)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, gate, up = (rng.standard_normal((rows, 200)).astype(np.float16) / 4 for rows in (70, 136, 136))
    for target in ("gfx942", "sm_90"):
        result = swiglu.replace(target=target)(x, gate, up)
        np.testing.assert_allclose(result, swiglu.reference(x, gate, up), rtol=1e-3, atol=1e-4)
        print(f"{target}: SwiGLU is right")
