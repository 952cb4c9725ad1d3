"""Softmax along rows of any length. A block takes a row, and keeps its first `width` elements in registers."""

import math

import numpy as np

import pytile as pt
from pytile import lang


@pt.kernel(grid=lambda x: x.shape[0], warps=lambda target: 128 // target.warp_size, makes={"out": "x"})
def softmax(x, out: pt.Out, width: pt.Const[int] = 4096):
    lang.expect((out.shape[0] == x.shape[0]) & (out.shape[1] == x.shape[1]), "out must have the shape of x.")

    def piece(view, column):
        return lang.make_tile_window(view, (width,), (lang.block_id(), column))

    def load(column):
        return lang.cast_tile(lang.load_tile(piece(x, column), fill=-math.inf), "float32")

    first = load(0)
    largest = lang.reduce(first, "max")
    for column in lang.range(width, x.shape[1], width):
        largest.assign(lang.maximum(largest, lang.reduce(load(column), "max")))

    powers = lang.exp(first - largest)
    total = lang.reduce(powers, "sum")
    for column in lang.range(width, x.shape[1], width):
        total += lang.reduce(lang.exp(load(column) - largest), "sum")

    scale = 1 / total
    lang.store_tile(piece(out, 0), powers * scale)
    for column in lang.range(width, x.shape[1], width):
        lang.store_tile(piece(out, column), lang.exp(load(column) - largest) * scale)


def reference(x):
    powers = np.exp(x.astype(float) - x.astype(float).max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


if __name__ == "__main__":
    for length in (1, 1000, 4096, 10001):
        x = (4 * np.random.default_rng(0).standard_normal((3, length))).astype(pt.bfloat16)
        np.testing.assert_allclose(softmax(x).astype(float), reference(x), rtol=1.01 * 2**-8)
        print(f"rows of {length} are right")
