"""Holds the row operators, and their own references, to PyTorch's functions and autograd in float64."""

import numpy as np
import pytest

from pytile.ops import LayerNorm
from tests.support import BF16, assert_close, f64, normal

torch = pytest.importorskip("torch")
functional = torch.nn.functional

_SLACK = 2.0**-18  # of the size of the terms, as for a product


def across(*rows):
    """Each row is a simulated place and the test's arguments. The GPU gets all the arguments."""
    return [*rows, *(pytest.param("gpu", *row[1:], marks=pytest.mark.gpu) for row in rows)]


def leaf(array):
    return torch.tensor(f64(array), requires_grad=True)


def largest(*arrays):
    """In each row."""
    return sum(np.abs(np.where(np.isfinite(each), each, 0)).max(-1, keepdims=True, initial=0) for each in arrays)


def assert_matches(result, reference, expected, size):
    """What is not finite must be the same. `size` is that of the terms that make each element."""
    expected = expected.detach().numpy()
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.where(is_finite, 0, f64(result)), np.where(is_finite, 0, expected))
    slack = np.broadcast_to(_SLACK * size, expected.shape)
    assert_close(result[is_finite], expected[is_finite], slack[is_finite])
    assert reference.shape == expected.shape
    np.testing.assert_allclose(reference, expected, rtol=1e-7, atol=1e-7 * float(np.max(size, initial=0)))


def tuned(spec):
    return {name: getattr(spec, name) for name in spec.tuned_fields}


def check_norm(where, norm, arrays, gradients=(), twin=None, d_total=None, **fields):
    """`twin` is the epilogue in PyTorch. The backward spec gets the tuned fields of `norm`, or else `fields`."""
    leaves = {name: leaf(array) if np.ndim(array) or name in gradients else array for name, array in arrays.items()}
    total = leaves["x"] + leaves.get("residual", 0)
    is_centred = isinstance(norm, LayerNorm)
    normalize = functional.layer_norm if is_centred else functional.rms_norm
    values = normalize(total, total.shape[-1:], eps=norm.epsilon)
    y = values * leaves.get("weight", 1) + leaves.get("bias", 0)
    further = {name: each for name, each in leaves.items() if name not in ("x", "residual", "weight", "bias")}
    expected = twin(y, **further) if twin else y
    size = largest(f64(y.detach()), f64(expected.detach()), f64(np.asarray(arrays.get("weight", [1]))))
    assert_matches(where(norm, **arrays), norm.reference(**arrays), expected, size)
    if not gradients:
        return

    d_out = normal(*y.shape, dtype=arrays["x"].dtype, seed=9)
    loss = (expected * torch.tensor(f64(d_out))).sum()
    if d_total is not None:
        loss = loss + (total * torch.tensor(f64(d_total))).sum()
    g, *wanted = torch.autograd.grad(loss, [values, *(leaves[name] for name in gradients)])
    backward = norm.backward(gradients=gradients, **(fields or tuned(norm)))
    given = arrays | {"d_out": d_out, "d_total": d_total}
    results, references = where(backward, **given), backward.reference(**given)
    if len(gradients) == 1:
        results, references = [results], [references]
    rows = f64(total.detach())
    spread = np.sqrt((rows.var(-1, keepdims=True) if is_centred else (rows**2).mean(-1, keepdims=True)) + norm.epsilon)
    for name, result, reference, gradient in zip(gradients, results, references, wanted, strict=True):
        assert (result.shape, result.dtype) == (arrays[name].shape, arrays[name].dtype)
        if name in ("x", "residual"):
            size = largest(f64(g) / spread, f64(gradient))
        else:
            size = np.abs(f64(gradient)).max() + np.sqrt(d_out.size / result.size)
        assert_matches(result, reference, gradient, size)


def check_softmax(where, softmax, x):
    expected = (torch.log_softmax if softmax.log else torch.softmax)(leaf(x), -1)
    y = where(softmax, x)
    size = np.nan_to_num(np.abs(f64(expected.detach())), posinf=0) + (1 if softmax.log else 2.0**-100)
    assert_matches(y, softmax.reference(x), expected, size)

    # The gradient is a function of the result as it was rounded.
    d_out, backward = normal(*x.shape, dtype=x.dtype, seed=9), softmax.backward(**tuned(softmax))
    rule = torch.ops.aten._log_softmax_backward_data if softmax.log else torch.ops.aten._softmax_backward_data
    gradient = rule(leaf(d_out), leaf(y), -1, torch.float64)
    shares = np.nan_to_num(np.exp(f64(y)) if softmax.log else f64(y))
    size = np.abs(f64(d_out)) + shares * np.abs(f64(d_out)).sum(-1, keepdims=True) if softmax.log else 4 * shares
    assert_matches(where(backward, y, d_out), backward.reference(y, d_out), gradient, size)


def check_cross_entropy(where, loss, logits, targets):
    """The loss alone, the gradient with and without statistics, and both in one pass over the logits themselves."""
    flat = leaf(logits.reshape(-1, logits.shape[-1]))
    options = {"ignore_index": loss.ignore_index, "label_smoothing": loss.label_smoothing, "reduction": "none"}
    expected = functional.cross_entropy(flat, torch.tensor(targets.ravel().astype(np.int64)), **options)
    d_loss = normal(*targets.shape, dtype=BF16, seed=9)
    (gradient,) = torch.autograd.grad(expected, flat, torch.tensor(f64(d_loss).ravel()))
    expected, gradient = expected.reshape(targets.shape), gradient.reshape(logits.shape)
    reference, backward = loss.reference(logits, targets), loss.backward(**tuned(loss))
    d_reference = backward.reference(logits, targets, d_loss)
    size = 1 + np.nan_to_num(np.abs(reference), posinf=0)
    is_target = np.arange(logits.shape[-1]) == targets[..., None]
    terms = is_target + loss.label_smoothing / logits.shape[-1] + 2.0**-100
    d_size = np.nan_to_num(np.abs(d_reference)) + terms * np.abs(f64(d_loss))[..., None]

    statistics = np.empty((*targets.shape, 2), "float32")
    assert_matches(where(loss, logits, targets, statistics=statistics), reference, expected, size)
    for kept in (statistics, None):
        assert_matches(where(backward, logits, targets, d_loss, statistics=kept), d_reference, gradient, d_size)
    own = logits.copy()
    assert_matches(where(loss, own, targets, d_logits=own, d_loss=d_loss), reference, expected, size)
    assert_matches(own, d_reference, gradient, d_size)
