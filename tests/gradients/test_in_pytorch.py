"""A derived function among PyTorch's other parts, and what it refuses."""

import contextlib
import copy
import gc
import os
import pickle
import weakref

import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang, ops

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from pytile.torch import function  # noqa: E402
from tests.gradients.checking import check, leaves  # noqa: E402

F = torch.nn.functional
SPEC = ops.Gemm(epilogue=lambda c, bias, gain, residual: lang.gelu(c + bias) * gain + residual)
layer = function(SPEC)
attend = function(ops.FmhaForward(causal=True, score=lambda s, b, head, q, k, slopes: s + slopes[head] * (k - q)))


def layer_by_torch(a, b, bias, residual):
    return F.gelu(a @ b + bias) * 0.5 + residual


def call_layer(a, b, bias, residual):
    return layer(a, b, bias=bias, gain=0.5, residual=residual)


def layer_leaves(device="cpu", rows=5, dtype=torch.float32):
    return leaves(dtype, device, a=(2, rows, 8), b=(8, 6), bias=(6,), residual=(2, rows, 6))


def attend_by_torch(q, k, v, slopes):
    places = torch.arange(q.shape[2], device=q.device)
    distances = places - places[:, None]
    mask = torch.where(distances <= 0, slopes[:, None, None] * distances, -torch.inf)
    return (q @ k.mT / 4 + mask).softmax(-1) @ v


def attention_leaves(device="cpu"):
    return leaves(device=device, q=(1, 2, 9, 16), k=(1, 2, 9, 16), v=(1, 2, 9, 16), slopes=(2,))


def test_attention_with_a_learned_score(device):
    check(attend, attend_by_torch, attention_leaves(device), 1e-4)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pytile":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("call", "make"), [(call_layer, layer_leaves), (attend, attention_leaves)])
def test_both_ops_pass_opcheck(device, call, make):
    with Recorder() as recorder:
        call(**make(device)).sum().backward()
    (forward, arguments), (backward, backward_arguments) = recorder.calls
    assert set(torch.library.opcheck(forward, arguments).values()) == {"SUCCESS"}
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, backward_arguments)
    assert set(torch.library.opcheck(backward, detached).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_size(device):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(call_layer, backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 11):
        check(compiled, layer_by_torch, layer_leaves(device, rows))
    assert backend.frame_count == 1
    check(torch.compile(attend, backend="aot_eager", fullgraph=True), attend_by_torch, attention_leaves(device), 1e-4)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its compiler takes no spec for a constant")
def test_a_function_and_wrappers_may_be_made_in_compiled_code():
    spec = ops.GroupedGemm(
        epilogue=ep.ElementwiseOp(lambda c, bias: c + bias) >> ep.StoreOp(to="z") >> ep.ElementwiseOp(lang.tanh)
    )
    rows, offsets = torch.tensor([2, 0, 2]), torch.tensor([1, 3], dtype=torch.int32)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def call(x, w, bias):
        return function(spec)(pt.Gathered(x, rows), w, offsets=offsets, bias=pt.PerGroup(bias), z=True)

    def reference(x, w, bias):
        z = (x[rows, None] @ w[[0, 1, 1]])[:, 0] + bias[[0, 1, 1]]
        return z.tanh(), z

    check(call, reference, leaves(x=(4, 8), w=(2, 8, 6), bias=(2, 6)))


def test_autocast_converts_the_operands_alone(device):
    def call(**tensors):
        with torch.autocast(device, torch.bfloat16):
            result = call_layer(**tensors)
        assert result.dtype == torch.bfloat16
        return result

    check(call, layer_by_torch, layer_leaves(device), 1.5e-2)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, use_reentrant):
    plain, saved = layer_leaves(device), layer_leaves(device)
    call_layer(**plain).square().sum().backward()
    checkpoint(call_layer, *saved.values(), use_reentrant=use_reentrant).square().sum().backward()
    assert all(torch.equal(plain[name].grad, saved[name].grad) for name in plain)


@pytest.mark.gpu
def test_a_graph_replays_both_passes_on_new_values():
    graphed = torch.cuda.make_graphed_callables(call_layer, tuple(layer_leaves("cuda").values()))
    tensors = {name: (2 * each).detach().requires_grad_() for name, each in layer_leaves("cuda").items()}
    check(lambda **tensors: graphed(*tensors.values()), layer_by_torch, tensors)


def test_elementwise_sums_over_broadcast_axes(device):
    spec = ops.Elementwise(lambda x, scale, shift, mask: lang.where(mask, lang.silu(x) * (1 + scale), shift) + x)
    tensors = leaves(device=device, x=(2, 5, 40), scale=(2, 1, 40), shift=(5, 1))
    tensors["mask"] = torch.arange(40, device=device) % 3 == 0
    check(spec, lambda x, scale, shift, mask: torch.where(mask, F.silu(x) * (1 + scale), shift) + x, tensors)


def test_a_layer_of_experts_is_a_function_too():
    tensors = leaves(x=(3, 8), w_up=(2, 8, 8), w_down=(2, 8, 4), weights=(3, 1))
    ids = torch.tensor([[1], [0], [1]])

    def reference(x, w_up, w_down, weights):
        gate, up = (w_up[ids[:, 0]] @ x[..., None]).chunk(2, 1)
        return (w_down[ids[:, 0]] @ (gate.tanh() * up))[..., 0] * weights

    moe = function(ops.FusedMoe(lambda gate, up: lang.tanh(gate) * up))
    check(lambda **tensors: moe(ids=ids, **tensors), reference, tensors)


# ---- What is refused ----


def test_what_a_function_reads_may_change_between_steps_but_not_within_one():
    settings = {"slope": 2.0}
    scaled = function(ops.Gemm(epilogue=lambda c: settings["slope"] * c))
    for settings["slope"] in (2.0, 1.0, 3.0):
        check(scaled, lambda a, b: settings["slope"] * (a @ b), leaves(a=(4, 8), b=(8, 4)))
    result = scaled(**leaves(a=(4, 8), b=(8, 4)))
    settings["slope"] = 5.0
    with pytest.raises(pt.SpecError, match="has changed since the forward pass"):
        result.sum().backward()


def bits(x):
    return lang.bitcast(lang.bitcast(x, "int32") & -16, "float32")


@pytest.mark.parametrize(
    ("spec", "match"),
    [
        (ops.Gemm(epilogue=bits), r"test_in_pytorch\.py:\d+.*cannot differentiate lang\.bitcast"),
        (ops.Gemm(a_elementwise=bits), r"test_in_pytorch\.py:\d+.*cannot differentiate lang\.bitcast"),
        (ops.Elementwise(lambda a, b: bits(a) + b), r"test_in_pytorch\.py:\d+.*cannot differentiate lang\.bitcast"),
        (ops.Gemm(epilogue=lambda c: c * len(os.environ)), "os.environ.*could change unseen"),
        (ops.Gemm(epilogue=ep.StoreOp("add") >> ep.MoveWindowsOp()), "combines with what out holds"),
        (ops.MoeSorting(4), "make any other an op by pytile.torch.register"),
        (ops.Gemm(epilogue=lambda c, bias: c + bias), "needs the argument 'bias'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*traced again")
def test_what_has_no_gradient_is_refused_by_name(spec, match):
    with pytest.raises(pt.SpecError, match=match):
        function(spec)(**leaves(a=(8, 8), b=(8, 8)))


def test_no_gradient_is_dropped_in_silence():
    tensors = leaves(a=(8, 8), b=(8, 8))
    result, largest = function(ops.Gemm(epilogue=ep.ReduceOp("max", "largest")))(**tensors, largest=True)
    assert largest == result.max()
    with pytest.raises(pt.SpecError, match="a gradient has reached largest"):
        (result.sum() + largest).backward()
    with pytest.raises(pt.SpecError, match="has reached attention's lse"):
        attend(**attention_leaves(), lse=True)[1].sum().backward()
    [first] = torch.autograd.grad(function(ops.Gemm())(**tensors).square().sum(), tensors["a"], create_graph=True)
    with pytest.raises(pt.SpecError, match="no second gradients"):
        first.sum().backward()


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"bias": [1.0] * 6}, "bias is a list"),
        ({"bias": torch.ones(6).numpy()}, "takes tensors, not ndarray; convert bias"),
        ({"bias": torch.ones(7)}, r"bias has the shape \(7,\)"),
        ({"mode": "sim"}, "takes no mode="),
        ({"out": True}, "out is a bool"),
        ({"gian": 2.0}, "unexpected keyword 'gian'"),
    ],
)
def test_bad_arguments_are_refused_in_the_specs_words(changes, match):
    with pytest.raises(pt.SpecError, match=match):
        layer(**{**layer_leaves(), "gain": 1.0, **changes})


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_second_gradient_is_refused_though_nothing_that_was_kept_requires_one(is_seen):
    a, b = leaves(a=(4, 8), b=(8, 4)).values()
    with Recorder() if is_seen else contextlib.nullcontext():
        result = function(ops.Gemm(epilogue=lang.gelu))(a, b.detach())
    [first] = torch.autograd.grad(result.sum(), a, create_graph=True)
    with pytest.raises(pt.SpecError, match="no second gradients"):
        torch.autograd.grad(first.square().sum() + result.sum(), a)


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_a_function_of_pytorchs_is_told_what_to_use():
    with pytest.raises(pt.SpecError) as caught:
        function(ops.Gemm(epilogue=lambda c: F.gelu(c)))(**leaves(a=(4, 8), b=(8, 4)))
    assert "lang" in str(caught.value) and "unseen" not in str(caught.value)


# ---- Modules and programs ----


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = function(ops.Gemm(epilogue=self.scale))

    def scale(self, c):
        return 2 * c if self.training else c

    def forward(self, a, b):
        return self.layer(a, b)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_modules_copy_has_a_function_that_reads_the_copy(duplicate):
    module, tensors = Scaling(), leaves(a=(4, 8), b=(8, 4))
    check(duplicate(module).eval(), lambda a, b: a @ b, tensors)
    check(module, lambda a, b: 2 * a @ b, tensors)


def test_a_function_keeps_no_module_alive():
    module = Scaling()
    module(**leaves(a=(4, 8), b=(8, 4))).sum().backward()
    reference = weakref.ref(module)
    del module
    for _ in range(3):  # freeing one cycle may let go of another
        gc.collect()
    assert reference() is None


def test_a_program_that_was_exported_without_gradients_has_them():
    class Model(torch.nn.Module):
        def forward(self, a, b, bias, residual):
            return call_layer(a, b, bias, residual)

    with torch.no_grad():
        program = torch.export.export(Model(), tuple(layer_leaves().values())).module()
    check(lambda **tensors: program(*tensors.values()), layer_by_torch, layer_leaves())


def test_a_seed_may_change_under_torch_compile():
    dropping = function(ops.FmhaForward(dropout=0.5))
    compiled = torch.compile(lambda q, seed: dropping(q, q, q, seed=seed), backend="aot_eager", fullgraph=True)
    q = attention_leaves()["q"]
    for seed in (1, 2, 2**40):
        assert torch.equal(compiled(q, seed), dropping(q, q, q, seed=seed))


def test_a_kept_total_changes_no_gradient_of_a_norm():
    tensors = leaves(torch.bfloat16, x=(4, 64), weight=(64,), residual=(4, 64))
    tensors["residual"] = (tensors["residual"].detach() + 100).requires_grad_()
    check(
        lambda **named: function(ops.LayerNorm())(**named, total=True)[0],
        lambda x, weight, residual: F.layer_norm(x + residual, (64,), weight),
        tensors,
    )


def test_a_straight_through_estimator():
    spec = ops.Elementwise(lambda x: x + lang.stop_gradient(lang.rint(x) - x))
    check(spec, lambda x: x + (x.round() - x).detach(), leaves(x=(9,)))
    x = torch.tensor([0.3, 1.6])
    assert spec.backward().reference(x, d_out=x).tolist() == x.tolist()


def test_a_graph_follows_a_change_of_what_a_function_reads_or_refuses_it():
    settings = {"gain": 1.0, "slope": 2.0}
    layer = function(ops.Gemm(epilogue=lambda c, skip: settings["slope"] * c + settings["gain"] * skip))
    compiled = torch.compile(lambda a, b, skip: layer(a, b, skip=skip), backend="aot_eager", fullgraph=True)
    tensors = leaves(a=(4, 8), b=(8, 4), skip=(4, 4))
    for settings["slope"] in (2.0, 3.0):
        check(compiled, lambda a, b, skip: settings["slope"] * a @ b + skip, tensors)
    settings["gain"] = 2.0  # the graph gives `skip` the result's own gradient
    with pytest.raises(pt.SpecError, match="has changed since this graph was traced"):
        compiled(**tensors)
