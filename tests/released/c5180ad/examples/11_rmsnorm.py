"""RMSNorm with a fused residual: total = x + residual, and out = total / rms(total) * weight, along rows."""

import numpy as np

import pytile as pt
from pytile import lang


@pt.kernel(
    grid=lambda x: x.shape[0],
    warps=lambda target: 256 // target.warp_size,
    makes={"out": "x", "total": "x"},
)
def rmsnorm(x, residual, weight, out: pt.Out, total: pt.Out, epsilon=1e-6, width: pt.Const[int] = 4096):
    rows, length = x.shape
    for view in (residual, out, total):
        lang.expect((view.shape[0] == rows) & (view.shape[1] == length), "the matrices must have one shape.")
    lang.expect(weight.shape[0] == length, "weight must be as long as a row.")

    def piece(view, column):
        return lang.make_tile_window(view, (width,), (lang.block_id(), column))

    def summed(column):
        return lang.load_tile(piece(x, column)) + lang.load_tile(piece(residual, column))  # in fp32

    first = summed(0)  # stays in registers; a longer row's other pieces are read twice
    squares = first * first
    for column in lang.range(width, length, width):
        squares += summed(column) ** 2
    scale = lang.rsqrt(lang.reduce(squares, "sum") / length + epsilon)

    def finish(column, values):
        weights = lang.load_tile(lang.make_tile_window(weight, (width,), (column,)))
        lang.store_tile(piece(total, column), values)
        lang.store_tile(piece(out, column), values * scale * weights)

    finish(0, first)
    for column in lang.range(width, length, width):
        finish(column, summed(column))


def reference(x, residual, weight, epsilon=1e-6):
    total = x.astype(float) + residual.astype(float)
    return total / np.sqrt(np.mean(total**2, 1, keepdims=True) + epsilon) * weight.astype(float), total


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for length in (7, 4096, 5000):
        arrays = [rng.standard_normal(shape).astype(pt.bfloat16) for shape in [(3, length), (3, length), length]]
        for result, expected in zip(rmsnorm(*arrays), reference(*arrays)):
            np.testing.assert_allclose(result.astype(float), expected, rtol=1.01 * 2**-8)
        print(f"rows of {length} are right")
