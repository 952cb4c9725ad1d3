"""The end of a language model, forward and backward: a modulated norm with a residual, the logits, and the loss."""

import numpy as np

from pytile import ops

BATCH, TOKENS, HIDDEN, VOCABULARY = 2, 5, 64, 300


def modulate(y, scale):
    """`scale` becomes a keyword of the call. Its gradient is derived from this function."""
    return y * (1 + scale)


norm, gemm, loss = ops.RmsNorm(epilogue=modulate), ops.Gemm(), ops.CrossEntropy()


def exact_loss(x, residual, weight, scale, head, targets):
    return loss.reference(norm.reference(x, weight, residual=residual, scale=scale) @ head, targets).mean()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((2, BATCH, TOKENS, HIDDEN), "float32")
    weight, scale = np.ones(HIDDEN, "float32"), rng.standard_normal((BATCH, 1, HIDDEN), "float32") / 4
    head = rng.standard_normal((HIDDEN, VOCABULARY), "float32") / HIDDEN**0.5
    targets = rng.integers(0, VOCABULARY, (BATCH, TOKENS))

    total = np.empty_like(x)
    logits = gemm(norm(x, weight, residual=residual, total=total, scale=scale), head)

    # One pass gives the losses, and replaces the logits by the gradient of their mean.
    losses = loss(logits, targets, d_logits=logits, d_loss=1 / targets.size)
    assert np.isclose(losses.mean(), exact_loss(x, residual, weight, scale, head, targets))
    print(f"the loss is {losses.mean():.4f}")

    # The total stands for x and the residual. The gradient of scale is summed over each sequence's tokens.
    backward = norm.backward(gradients=("x", "weight", "scale"))
    d_x, d_weight, d_scale = backward(total, weight, gemm(logits, head.T), scale=scale)

    step = 1e-3 * d_scale.astype(float)
    above, below = (exact_loss(x, residual, weight, scale + sign * step, head, targets) for sign in (1, -1))
    assert np.isclose((above - below) / 2, (d_scale * step).sum(), rtol=1e-4, atol=0)
    print(f"the gradient of scale has the shape {d_scale.shape}, and agrees with finite differences")
