"""PyTorch's functions of rows, converted norms, and the gradients of the reductions, against PyTorch in float64."""

import contextlib
import copy
import functools
import pickle

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import pytile as pt  # noqa: E402
import pytile.torch as ptt  # noqa: E402
from pytile import lang, ops  # noqa: E402
from tests.amd_host.device import cpu_tensors_on, host_device  # noqa: E402

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def randn(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def run(function, args, kwargs, is_exact=False, constants=()):
    """The first result, and its gradients for every float tensor but the `constants`."""
    leaves = []

    def leaf(name, value):
        if not is_float(value):
            return value
        value = value.detach().double() if is_exact else value.detach()
        if name not in constants:
            leaves.append(value.requires_grad_())
        return value

    result = function(*[leaf(*each) for each in enumerate(args)], **{name: leaf(name, v) for name, v in kwargs.items()})
    result = result[0] if isinstance(result, tuple) else result
    cotangent = randn(*result.shape, dtype=torch.bfloat16, seed=7).to(result)
    return [result, *torch.autograd.grad(result, leaves, cotangent)]


def check(ours, theirs, *args, constants=(), **kwargs):
    found = run(ours, args, kwargs, constants=constants)
    tolerance = max(TOLERANCES[each.dtype] for each in found)
    for own, exact in zip(found, run(theirs, args, kwargs, is_exact=True, constants=constants), strict=True):
        scale = max(exact.detach().nan_to_num(0, 0, 0).abs().max().item(), 1e-2) if exact.numel() else 1
        torch.testing.assert_close(own.double(), exact, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    return found[0]


# ---- PyTorch's own samples ----


@functools.cache
def op_infos():
    pytest.importorskip("expecttest")
    return pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db


def check_samples(name, device, dtype):
    ours, theirs = getattr(ptt, name), getattr(F, name)
    infos = [info for info in op_infos() if info.name.removeprefix("nn.functional.") == name]
    samples = [sample for info in infos for sample in info.sample_inputs(device, dtype)]
    assert len(samples) >= 6
    for sample in samples:
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        if kwargs.get("eps", 0) < 0:
            with pytest.raises(pt.SpecError, match=r"eps is -0\.5"):
                ours(*args, **kwargs)
            continue
        # PyTorch has no gradient for the weights of class indices.
        constants = ["weight"] if name == "cross_entropy" and not is_float(args[1]) else []
        result, expected = check(ours, theirs, *args, constants=constants, **kwargs), theirs(*args, **kwargs)
        assert result.dtype == expected.dtype and result.is_contiguous()


NAMES = ["rms_norm", "layer_norm", "softmax", "cross_entropy"]


@pytest.mark.parametrize("name", NAMES)
def test_op_info_samples(name):
    check_samples(name, "cpu", torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_op_info_samples_on_the_gpu(name, dtype):
    check_samples(name, "cuda", dtype)


# ---- The functions ----


@devices
def test_norms_of_strided_16_bit_inputs(device):
    x, weight = randn(24, 3, dtype=torch.bfloat16, device=device).T, randn(24, device=device)
    assert check(ptt.layer_norm, F.layer_norm, x, [24], weight, None).dtype == torch.bfloat16
    assert check(ptt.rms_norm, F.rms_norm, x, [24], weight.bfloat16(), 1e-6).dtype == torch.bfloat16
    torch.testing.assert_close(ptt.rms_norm(x / 64, [24]), F.rms_norm(x / 64, [24]), rtol=0.02, atol=0)  # default eps


@devices
def test_softmax_of_a_middle_axis_with_a_row_of_no_numbers(device):
    x = randn(2, 5, 3, device=device)
    x[0, :, 1], x[1, 2] = -torch.inf, -torch.inf
    assert check(ptt.softmax, F.softmax, x, 1).is_contiguous()


@devices
def test_cross_entropy_with_ignored_targets_weights_and_smoothing(device):
    x, target = randn(4, 5, device=device), torch.tensor([1, -100, 4, 0], device=device)
    weight = randn(5, device=device).abs()
    ours, theirs = (functools.partial(each, label_smoothing=0.25) for each in (ptt.cross_entropy, F.cross_entropy))
    check(ours, theirs, x, target)
    check(ours, theirs, x, target, weight, constants=[2])
    check(ours, theirs, x, x.softmax(1).flip(0), weight)
    check(ptt.cross_entropy, F.cross_entropy, x, torch.full_like(target, -100))
    check(ptt.cross_entropy, F.cross_entropy, x[:0], target[:0])
    check(ptt.cross_entropy, F.cross_entropy, x[0], target[0])
    assert check(ptt.cross_entropy, F.cross_entropy, x.half(), target).dtype == torch.float16
    assert ptt.cross_entropy(x, target, reduce=False).shape == (4,)
    torch.testing.assert_close(ptt.cross_entropy(x, target, size_average=False), 3 * F.cross_entropy(x, target))


@devices
def test_autocast_gives_pytorchs_dtypes(device):
    x, target = randn(4, 8, dtype=torch.bfloat16, device=device), torch.arange(4, device=device)
    with torch.autocast(device, torch.bfloat16):
        for name, args in zip(NAMES, [([8], None, 1e-6), ([8],), (1,), (target,)]):
            result = check(getattr(ptt, name), getattr(F, name), x, *args)
            assert result.dtype == getattr(F, name)(x, *args).dtype, name


def model(functions, x, weight, target, eps):
    x = functions.rms_norm(functions.layer_norm(x, [8], weight, None, eps), [8], weight)
    return functions.cross_entropy(functions.softmax(x, -1), target, label_smoothing=eps)


def test_pytorch_computes_nothing():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.name())
            return func(*args, **(kwargs or {}))

    seen, x, weight, target = set(), randn(4, 8).requires_grad_(), randn(8), torch.arange(4)
    with Watch():
        model(ptt, x, weight, target, 0.25).backward()
    assert "pytile::function_backward" in seen
    assert not [
        name for name in seen if any(word in name for word in ("norm", "softmax", "loss", "sum", "mean", "div"))
    ]


@devices
def test_one_graph_serves_any_batch(device):
    backend = "aot_eager" if device == "cpu" else "inductor"
    torch._dynamo.reset()
    compiled = torch.compile(functools.partial(model, ptt), backend=backend, fullgraph=True, dynamic=True)
    for rows in (4, 3):
        args = randn(rows, 8, device=device), randn(8, device=device), torch.arange(rows, device=device), 0.25
        with torch._dynamo.config.patch(error_on_recompile=rows == 3):
            check(compiled, functools.partial(model, F), *args)
    check(compiled, functools.partial(model, F), *args[:3], 0.5)


X, TARGET = randn(3, 4), torch.arange(3)


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "match"),
    [
        ("layer_norm", (X.double(), [4]), {}, "input is torch.float64"),
        ("layer_norm", (X, [3]), {}, r"normalized_shape is \[3\]"),
        ("layer_norm", (X, [4], None, X), {}, "bias has the shape"),
        ("rms_norm", (X.numpy(), [4]), {}, "not ndarray"),
        ("rms_norm", (X.to_sparse(), [4]), {}, "input is nested or sparse"),
        ("softmax", (X,), {}, "dim is None"),
        ("softmax", (X, 2), {}, "dim is 2"),
        ("softmax", (TARGET, 0), {}, "input is torch.int64"),
        ("cross_entropy", (X, TARGET[:2]), {}, r"pass classes in the shape \(3,\)"),
        ("cross_entropy", (X, TARGET + 2), {}, "is 4, but logits has 4 classes"),
        ("cross_entropy", (X, TARGET, X), {}, "weight has the shape"),
        ("cross_entropy", (X, X), {"ignore_index": 1}, "target holds probabilities"),
        ("cross_entropy", (X, TARGET), {"reduction": "max"}, "reduction is 'max'"),
        ("cross_entropy", (X, TARGET), {"label_smoothing": 2}, "label_smoothing is 2"),
    ],
)
def test_refusals(name, args, kwargs, match):
    with pytest.raises(pt.SpecError, match=match):
        getattr(ptt, name)(*args, **kwargs)


# ---- convert ----


@devices
def test_convert_takes_the_norms(device):
    norms = nn.LayerNorm(8, eps=0.25), nn.RMSNorm(8, eps=1e-3), nn.LayerNorm((4, 8), elementwise_affine=False)
    original = nn.Sequential(*norms).to(device)
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    converted = pickle.loads(pickle.dumps(ptt.convert(copy.deepcopy(original))))
    assert all(type(ours).__module__ == "pytile.torch.modules" for ours in converted)
    assert converted.state_dict().keys() == original.state_dict().keys()
    check(converted, original.double(), randn(4, 8, device=device))
    assert type(ptt.convert(nn.LayerNorm(8).double())) is nn.LayerNorm


def test_a_converted_norm_takes_a_jagged_input():
    parts = [randn(1, 8), randn(3, 8)]
    result = ptt.convert(nn.LayerNorm(8))(torch.nested.nested_tensor(parts, layout=torch.jagged))
    torch.testing.assert_close(list(result.unbind()), [F.layer_norm(part, [8]) for part in parts])


# ---- The gradients of the reductions ----


def routed(logits, renormalize):
    weights = logits.softmax(-1).topk(3).values
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights


RULES = {
    "mean": (ops.Reduce("mean", (0, 2)), lambda x: x.mean((0, 2))),
    "top": (ops.TopK(3), lambda x: x.topk(3)),
    "router": (ops.TopkSoftmax(3), lambda x: routed(x, False)),
    "renormalized": (ops.TopkSoftmax(3, True), lambda x: routed(x, True)),
    "max pool": (ops.Pool("max", 3, stride=2, padding=1), lambda x: F.max_pool1d(x, 3, 2, 1)),
    "mean pool": (ops.Pool("mean", 3, stride=2, padding=1), lambda x: F.avg_pool1d(x, 3, 2, 1)),
    "permute": (ops.Permute((2, 0, -2), out_dtype="float16"), lambda x: x.permute(2, 0, 1)),
    "permute a function": (ops.Permute((1, 2, 0), elementwise=lang.tanh), lambda x: x.permute(1, 2, 0).tanh()),
}


@devices
@pytest.mark.parametrize("name", RULES)
def test_rules(name, device):
    spec, theirs = RULES[name]
    check(ptt.function(spec), theirs, randn(2, 3, 10, device=device))


def test_a_gradient_lies_in_memory_as_its_array_does():
    x = randn(2, 4, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    for spec in (ops.Pool("mean", 3), ops.Reduce("mean", (2, 3))):
        [gradient] = torch.autograd.grad(ptt.function(spec)(x).sum(), x)
        assert gradient.stride() == x.stride()
        torch.testing.assert_close(gradient, torch.full_like(x, 1 / 9))


def test_rules_compile_with_a_dynamic_batch():
    functions = [
        ptt.function(RULES[name][0]) for name in ("max pool", "mean pool", "permute a function", "top", "mean")
    ]

    def chain(functions, x):
        for function in functions:
            x = function(x)
            x = x[0] if isinstance(x, tuple) else x
        return x

    theirs = [RULES[name][1] for name in ("max pool", "mean pool", "permute a function", "top", "mean")]
    torch._dynamo.reset()
    compiled = torch.compile(functools.partial(chain, functions), backend="aot_eager", fullgraph=True, dynamic=True)
    check(compiled, functools.partial(chain, theirs), randn(4, 3, 10))


@devices
def test_a_reduction_of_a_function_has_gradients_for_its_arrays(device):
    largest = ptt.function(ops.Reduce("max", -1, elementwise=lambda x, w, b, scale: lang.tanh(x * w + b) * scale))
    x, w, b = randn(5, 12, device=device), randn(12, device=device), randn(5, 1, device=device)
    check(largest, lambda x, w, b, scale: ((x * w + b).tanh() * scale).amax(-1), x / 4, w=w, b=b, scale=2.0)


def test_a_function_with_no_derivative_is_refused_in_the_forward_pass():
    total = ptt.function(
        ops.Reduce("sum", elementwise=lambda x: lang.bitcast(lang.bitcast(x, "int32") & -256, "float32"))
    )
    with pytest.raises(pt.SpecError, match="bitcast"):
        total(randn(4).requires_grad_())


@devices
@pytest.mark.parametrize(("frozen", "eps"), [(None, 0.011), (0, 0.012), (1, 0.013)])
def test_a_warm_norm_gives_what_its_first_call_gave(device, frozen, eps):
    """Each case has an eps of its own, and so a spec that has never run."""
    eps += 0.01 if device == "cuda" else 0
    x, weight, bias, grad = (torch.randn(shape, device=device) for shape in [(3, 5, 64), (64,), (64,), (3, 5, 64)])
    wanted = [each.requires_grad_() for at, each in enumerate((x, weight, bias)) if at != frozen]
    with cpu_tensors_on(host_device("gfx942")) if device == "cpu" else contextlib.nullcontext():
        outs = [ptt.layer_norm(x, (64,), weight, bias, eps) for _ in range(3)]
        assert ["WarmNorm" in out.grad_fn.name() for out in outs] == [False, True, True]
        first, *others = (torch.autograd.grad(out, wanted, grad, create_graph=out is outs[2]) for out in outs)
        assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))
        with pytest.raises(pt.SpecError, match="no second gradients"):
            others[1][0].sum().backward()
        with torch.no_grad():
            assert torch.equal(ptt.layer_norm(x, (64,), weight, bias, eps), outs[0])
        with pytest.raises(pt.SpecError, match="make them equal"):
            ptt.layer_norm(x, (64,), weight[:1], bias, eps)
    expected = F.layer_norm(x, (64,), weight, bias, eps)
    torch.testing.assert_close((outs[1], others[0]), (expected, torch.autograd.grad(expected, wanted, grad)))
