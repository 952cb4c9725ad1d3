"""Running totals of rows of any length by `scan`, and a moving average by a scan with a function of one's own."""

import numpy as np

import pytile as pt
from pytile import lang

CHUNK = 512


@pt.kernel(grid=lambda x: x.shape[0], warps=4, makes={"out": "x"})
def prefix_sum(x, out: pt.Out):
    before = lang.make_tile((), lang.arithmetic_type(x.dtype), fill=0)  # the sum of the earlier chunks
    for start in lang.range(0, x.shape[1], CHUNK):
        chunk = lang.load_tile(lang.make_tile_window(x, (CHUNK,), (lang.block_id(), start)))
        lang.store_tile(
            lang.make_tile_window(out, (CHUNK,), (lang.block_id(), start)), before + lang.scan(chunk, "sum")
        )
        before += lang.reduce(chunk, "sum")


def one_after_another(first, second):
    """A pair `(a, b)` stands for the step `y -> a * y + b`. Two steps make one, and their order matters."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@pt.kernel(grid=lambda x: x.shape[0], warps=4, makes={"out": "x"})
def moving_average(x, out: pt.Out, decay):
    lang.expect(x.shape[1] <= CHUNK, f"a row may have {CHUNK} elements.")
    row = lang.load_tile(lang.make_tile_window(x, (CHUNK,), (lang.block_id(), 0)))
    _, averages = lang.scan((lang.make_tile((CHUNK,), fill=decay), (1 - decay) * row), one_after_another)
    lang.store_tile(lang.make_tile_window(out, (CHUNK,), (lang.block_id(), 0)), averages)


if __name__ == "__main__":
    x = np.random.default_rng(0).integers(-9, 10, (3, 1300), np.int32)
    assert np.array_equal(prefix_sum(x), x.cumsum(1))
    short = x[:, :300].astype(np.float32)
    expected = [np.convolve(row, 0.1 * 0.9 ** np.arange(300))[:300] for row in short]
    assert np.allclose(moving_average(short, decay=0.9), expected, atol=1e-4)
    print(f"the running totals and the moving averages of {len(x)} rows are right")
