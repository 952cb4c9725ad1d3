"""Dropout that stores no mask: an element's fate follows from the seed and its position, so it can be found again."""

import numpy as np

import pytile as pt
from pytile import lang

BLOCK = 2048


@pt.kernel(grid=lambda x: lang.ceil_div(x.shape[0], BLOCK), warps=4, makes={"out": "x"})
def dropout(x, p, seed: int, out: pt.Out):
    source, result = (lang.make_tile_window(view, (BLOCK,), (BLOCK * lang.block_id(),)) for view in (x, out))
    (position,) = lang.tile_coordinates(source)
    uniform = (lang.random(seed, position) >> 8) * 2.0**-24  # from 0 up to 1, in as many bits as fp32 holds
    lang.store_tile(result, lang.where(uniform >= p, lang.load_tile(source) / (1 - p), 0))


if __name__ == "__main__":
    x = np.random.default_rng(0).uniform(1, 2, 10_000).astype(np.float32)
    out = dropout(x, 0.25, 1234)
    kept = lang.random(1234, np.arange(x.size)) >= 2**32 // 4  # on arrays it gives the same bits
    assert np.allclose(out, np.where(kept, x / 0.75, 0))
    # The backward pass is the same call, on the gradient.
    assert np.array_equal(dropout(np.ones_like(x), 0.25, 1234) != 0, kept)
    print(f"dropout kept {kept.mean():.1%} of {x.size} elements, and the same ones of the gradient")
