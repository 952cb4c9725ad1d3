"""`convert(model, precision="tf32")`. CPU tensors are simulated for gfx942, which has xf32."""

import copy
import pickle

import pytest

import pytile as pt

torch = pytest.importorskip("torch")
nn = torch.nn

from pytile.torch import convert  # noqa: E402

LAYERS = {
    "linear": (lambda: nn.Linear(24, 16), (8, 24)),
    "convolution": (lambda: nn.Conv1d(32, 32, 2), (1, 32, 5)),
}


def rounded(tensor):
    """To 11 significant bits, by arithmetic alone."""
    mantissa, exponent = torch.frexp(tensor.detach().double())
    return torch.ldexp(torch.round(mantissa * 2**11), exponent - 11)


def step(layer, call, x, grad):
    x = x.clone().requires_grad_()
    y = call(x)
    return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad)


def new_layer(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape)
    return layer, x, torch.randn_like(layer(x))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_product_of_a_step_takes_rounded_operands(name, is_compiled):
    layer, x, grad = new_layer(name)
    twin = copy.deepcopy(layer).double()
    twin.weight.data = rounded(twin.weight)
    *products, _ = step(twin, twin, rounded(x), rounded(grad))
    *_, bias_gradient = step(twin, twin, x.double(), grad.double())
    convert(layer, precision="tf32")
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    for found, expected in zip(step(layer, call, x, grad), [*products, bias_gradient], strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5)  # exact fp32 is 1e-4 and more away


def test_copies_keep_the_precision_and_converting_again_changes_it():
    layer, x, _ = new_layer("linear")
    names = list(layer.state_dict())
    with torch.no_grad():
        exact = convert(layer)(x)
        coarse = convert(layer, precision="tf32")(x)
        assert not torch.equal(coarse, exact) and list(layer.state_dict()) == names
        assert torch.equal(copy.deepcopy(layer)(x), coarse)
        assert torch.equal(pickle.loads(pickle.dumps(layer))(x), coarse)
        assert torch.equal(convert(layer)(x), exact)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_run_in_16_bits_are_not_affected(name):
    layer, x, _ = new_layer(name)
    plain, allowed = convert(copy.deepcopy(layer)), convert(layer, precision="tf32")
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(allowed(x), plain(x))
        assert torch.equal(allowed.bfloat16()(x.bfloat16()), plain.bfloat16()(x.bfloat16()))


def test_an_unknown_precision_converts_nothing():
    layer = nn.Linear(4, 4)
    with pytest.raises(pt.SpecError, match="precision='high', but it must be 'exact' or 'tf32'"):
        convert(layer, precision="high")
    assert type(layer) is nn.Linear
