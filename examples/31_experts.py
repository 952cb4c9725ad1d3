"""A mixture of experts: routed, run as one operator, and then run again on weights of 4 bits."""

import numpy as np

import pytile as pt
from pytile import lang, ops

TOKENS, EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 24, 4, 2, 64, 32


def geglu(gate, up, limit):
    """`limit` becomes a keyword of the call."""
    return lang.gelu(gate) * lang.clip(up, -limit, limit)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.standard_normal((TOKENS, HIDDEN)).astype("float16")
    router, w_up, w_down = (
        (rng.standard_normal(shape) / shape[-1] ** 0.5).astype("float16")
        for shape in [(EXPERTS, HIDDEN), (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)]
    )

    weights, ids = ops.TopkSoftmax(TOP_K, renormalize=True)(ops.Gemm()(x, router.T))
    print(f"the experts get {np.bincount(ids.ravel(), minlength=EXPERTS)} tokens")

    moe = ops.FusedMoe(geglu)
    expected = moe.reference(x, w_up, w_down, ids, weights, limit=7)
    error = relative_error(moe(x, w_up, w_down, ids, weights, limit=7), expected)
    assert error < 1e-3
    print(f"in fp16, the layer is {error:.2%} off")

    # A checkpoint's rows run along each product's K, so that is where 32 weights share a scale.
    q_up, q_down = (moe.prepare(pt.quantize(w, pt.int4, (1, 32))) for w in (w_up, w_down))
    found = moe(x, q_up, q_down, ids, weights, limit=7)
    assert relative_error(found, moe.reference(x, q_up, q_down, ids, weights, limit=7)) < 1e-3
    print(f"with weights of 4 bits, it is {relative_error(found, expected):.0%} off")
