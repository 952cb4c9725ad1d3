"""Attention with a mask and a bias of your own: learning the bias, and then decoding from pages with the same spec."""

import numpy as np

import pytile as pt
from pytile import lang, ops

HEADS, KEY_HEADS, LENGTH, SIZE, DISTANCES, PAGE = 4, 2, 64, 32, 8, 16


def with_bias(s, batch, head, query, key, bias, first):
    """A learned number for each head and distance. `first` is the position of the first query."""
    return s + bias[head, lang.minimum(first + query - key, DISTANCES - 1)]


def near_or_at_start(batch, head, query, key, first):
    return (first + query - key < 24) | (key < 4)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, HEADS, LENGTH, SIZE)).astype("float16")
    k, v = rng.standard_normal((2, 1, KEY_HEADS, LENGTH, SIZE)).astype("float16")
    attend = ops.FmhaForward(causal="bottom_right", score=with_bias, mask=near_or_at_start)
    backward = attend.backward(gradients=("bias",))

    # Recover a bias from the results that it gives.
    wanted = attend(q, k, v, bias=rng.standard_normal((HEADS, DISTANCES)).astype("float32"), first=0)
    bias, lse, losses = np.zeros((HEADS, DISTANCES), "float32"), np.empty(q.shape[:-1], "float32"), []
    for _ in range(5):
        o = attend(q, k, v, lse=lse, bias=bias, first=0)
        losses.append(np.square(o - wanted, dtype="float32").sum() / 2)
        *_, d_bias = backward(q, k, v, o, lse, o - wanted, bias=bias, first=0)
        bias -= 0.02 * d_bias
    assert losses[-1] < losses[0] / 2
    print(f"the loss falls from {losses[0]:.0f} to {losses[-1]:.0f}")

    # The last query again, from a cache whose pages are out of order.
    table = np.int32([[2, 0, 3, 1]])
    caches = [x[0].reshape(KEY_HEADS, -1, PAGE, SIZE).swapaxes(0, 1)[np.argsort(table[0])] for x in (k, v)]
    paged = [pt.Paged(cache, table) for cache in caches]
    last = attend(q[:, :, -1:], *paged, bias=bias, first=LENGTH - 1)
    np.testing.assert_allclose(last, attend(q, k, v, bias=bias, first=0)[:, :, -1:], atol=2e-3)
    print("decoding gives the last row")
