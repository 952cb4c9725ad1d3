"""A transpose whose tile and warps are chosen by timing each candidate, once it has matched the reference."""

import numpy as np

import pytile as pt
from pytile import lang


@pt.kernel(
    grid=lambda x, tile: (lang.ceil_div(x.shape[0], tile[0]), lang.ceil_div(x.shape[1], tile[1])),
    warps=lambda warps: warps,
    makes={"out": lambda x: pt.TensorSpec(x.shape[::-1], x.dtype)},
    tune={"tile": [(32, 32), (64, 64), (32, 128)], "warps": [2, 4]},
    reference=lambda x, scale: scale * x.T,
)
def transpose(x, scale, out: pt.Out, tile: pt.Const = (32, 32), warps: pt.Const = 4):
    top, left = tile[0] * lang.block_id(0), tile[1] * lang.block_id(1)
    values = lang.load_tile(lang.make_tile_window(x, tile, (top, left)))
    lang.store_tile(lang.make_tile_window(out, tile[::-1], (left, top)), scale * values.T)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((1000, 2000)).astype("float32")
    try:
        best = pt.tune(transpose, x, 0.5, budget=10, records=False)
    except pt.DeviceError:
        print("only a GPU can be timed, so the constants are set by hand")
        best = transpose.replace(constants={"tile": (64, 64), "warps": 2})

    corner = x[:100, :70]
    np.testing.assert_array_equal(best(corner, 0.5), transpose.reference(corner, 0.5))
    print(f"with {best.constants}, the transpose is right")
