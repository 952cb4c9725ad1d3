"""The row operators under `pytile.torch.function`."""

import importlib

import pytest

import pytile as pt
from pytile import lang
from pytile.ops import CrossEntropy, LayerNorm, RmsNorm, Softmax
from tests.ops.rows.checks import functional, torch

function = importlib.import_module("pytile.torch").function  # only once PyTorch is known to be there
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def leaves(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def compare(ours, theirs, inputs, tolerance=1e-5):
    """Each gives a list of results."""
    exact = [each.detach().double().requires_grad_() for each in inputs]
    results, expected = ours(*inputs), theirs(*exact)
    grads = [torch.randn_like(result) for result in results]
    gradients = torch.autograd.grad(results, inputs, grads, materialize_grads=True)
    wanted = torch.autograd.grad(expected, exact, [grad.double() for grad in grads], materialize_grads=True)
    for one, other in zip([*results, *gradients], [*expected, *wanted], strict=True):
        torch.testing.assert_close(one.double(), other, rtol=tolerance, atol=tolerance)
    return gradients


@devices
@pytest.mark.parametrize("used", [slice(0, 2), slice(0, 1), slice(1, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_norm_with_a_residual(device, used, dtype):
    x, residual, weight = leaves(device, (2, 3, 16), (2, 3, 16), 16)
    norm = function(RmsNorm())
    gradients = compare(
        lambda x, residual, weight: norm(x, weight, residual=residual, total=True)[used],
        lambda x, residual, weight: (functional.rms_norm(x + residual, (16,), weight, 1e-5), x + residual)[used],
        [x.detach().to(dtype).requires_grad_(), residual, weight],
        1e-5 if dtype == torch.float32 else 2e-3,
    )
    assert (gradients[0].data_ptr() == gradients[1].data_ptr()) == (dtype == torch.float32)


@devices
def test_a_norm_with_an_epilogue(device):
    norm = function(LayerNorm(epilogue=lambda y, scale, gain: lang.silu(y * (1 + scale)) * gain))
    compare(
        lambda x, bias, scale: [norm(x, bias=bias, scale=scale, gain=2)],
        lambda x, bias, scale: [functional.silu((functional.layer_norm(x, (16,)) + bias) * (1 + scale)) * 2],
        leaves(device, (2, 3, 16), 16, (2, 1, 16)),
    )


@devices
@pytest.mark.parametrize("log", [False, True])
def test_softmax(device, log):
    theirs = torch.log_softmax if log else torch.softmax
    compare(lambda x: [function(Softmax(log=log))(x)], lambda x: [theirs(x, -1)], leaves(device, (3, 10)))


@devices
def test_the_mean_cross_entropy(device):
    targets, loss = torch.tensor([4, -100, 0], device=device), function(CrossEntropy(label_smoothing=0.1))
    compare(
        lambda logits: [loss(logits, targets).sum() / 2],
        lambda logits: [functional.cross_entropy(logits, targets, label_smoothing=0.1)],
        leaves(device, (3, 10)),
    )


def test_what_has_no_gradient_is_refused_in_the_forward_pass():
    (x,) = leaves("cpu", (3, 16))
    with pytest.raises(pt.SpecError, match=r"cannot differentiate.*bitcast"):
        function(RmsNorm(epilogue=lambda y: lang.bitcast(lang.bitcast(y, "int32") & -256, "float32")))(x)
    with pytest.raises(pt.SpecError, match="leave d_logits out"):
        function(CrossEntropy())(x, torch.zeros(3, dtype=torch.long), d_logits=torch.empty(3, 16))
