"""pytile.torch.moe against autograd on a loop over the experts in float64, and `register` with wrappers."""

import copy
import functools
import gc

import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang, ops

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("pytile.torch")
moe_layers = pytest.importorskip("pytile.torch.moe_layers")
moe_op = pytest.importorskip("pytile.torch.moe_op")

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
IS_2_6 = bool(torch.__version__ < "2.7")
SMALL = {"tokens": 6, "experts": 3, "top_k": 2, "hidden": 32, "intermediate": 16}
MODERATE = {"tokens": 777, "experts": 16, "top_k": 4, "hidden": 512, "intermediate": 384}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def layer(device, dtype=torch.bfloat16, biases=False, seed=0, **sizes):
    """The last expert is idle, the first token has one expert twice, and the second has an id of -1 with NaN."""
    tokens, experts, top_k, hidden, width = ((SMALL if device == "cpu" else MODERATE) | sizes).values()
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, scale=1.0, dtype=dtype):
        return (torch.randn(shape, generator=generator) * scale).to(dtype)

    named = {
        "x": normal(tokens, hidden),
        "w_up": normal(experts, 2 * width, hidden, scale=hidden**-0.5),
        "w_down": normal(experts, hidden, width, scale=width**-0.5),
        "ids": torch.randint(experts - 1, (tokens, top_k), generator=generator),
        "weights": normal(tokens, top_k, dtype=torch.float32),
    }
    if tokens > 1:
        named["ids"][0], named["ids"][1, 0], named["weights"][1, 0] = 1, -1, torch.nan
    if biases:
        named |= {"bias_up": normal(experts, 2 * width), "bias_down": normal(experts, hidden, dtype=torch.float32)}
    return {name: each.to(device).requires_grad_(each.is_floating_point()) for name, each in named.items()}


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def by_loop(x, w_up, w_down, ids, weights, bias_up=None, bias_down=None, activation=swiglu, pairing="halves"):
    result = torch.zeros_like(x)
    for expert in range(len(w_up)):
        z = x @ w_up[expert].T + (0 if bias_up is None else bias_up[expert])
        y = activation(*(z.chunk(2, -1) if pairing == "halves" else (z[..., 0::2], z[..., 1::2])))
        share = torch.where(ids == expert, weights, 0).sum(-1, keepdim=True)
        result = result + share * (y @ w_down[expert].T + (0 if bias_down is None else bias_down[expert]))
    return result


def with_gradients(function, named):
    result = function(**named)
    leaves = [each for each in named.values() if getattr(each, "requires_grad", False)]
    grad = torch.arange(result.numel(), device=result.device).view(result.shape) * 7 % 13 / 8 - 0.75
    return [result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


def in_float64(value):
    if isinstance(value, pt.Quantized):
        return value.dequantize().double()
    return value.detach().double().requires_grad_(value.requires_grad) if value.is_floating_point() else value


def assert_right(found, named, theirs=by_loop):
    expected = with_gradients(theirs, {name: in_float64(value) for name, value in named.items()})
    for at, (own, exact) in enumerate(zip(found, expected, strict=True)):
        assert own.shape == exact.shape
        assert (own - exact).norm() <= TOLERANCES[found[0].dtype] * exact.norm(), f"result {at}"
        assert not own[exact == 0].any()


def check(ours, named, theirs=by_loop):
    found = with_gradients(ours, named)
    assert_right(found, named, theirs)
    return found


def quantized(named):
    """In blocks of 16 along each product's K."""
    spec = ops.FusedMoe()
    weights = {name: pt.quantize(named[name].detach().mT, pt.int4, (16, 1)).mT for name in ("w_up", "w_down")}
    return named | {name: spec.prepare(weight) for name, weight in weights.items()}


def with_gain(gate, up, gain):
    return gain * lang.silu(gate) * up


def capped(gate, up, limit):
    return gate * lang.sigmoid(1.702 * gate) * (limit * lang.tanh(up / limit) + 1)


def capped_by_torch(gate, up, limit):
    return gate * torch.sigmoid(1.702 * gate) * (limit * torch.tanh(up / limit) + 1)


@on_both
def test_gradients_are_right_and_repeat(device):
    named = layer(device)
    first = check(bridge.moe, named)
    assert all(map(torch.equal, first, with_gradients(bridge.moe, named)))
    assert not first[2][-1].any() and not first[3][-1].any()
    with torch.no_grad():
        unrecorded = bridge.moe(**named)
    assert_right([unrecorded, *first[1:]], named)


@on_both
def test_biases_pairs_numbers_batches_and_transposed_weights(device):
    named = layer(device, torch.float16, biases=True, tokens=6 if device == "cpu" else 600)
    for name in ("x", "ids", "weights"):
        named[name] = named[name].unflatten(0, (2, -1))
    for name in ("w_up", "w_down"):
        named[name] = named[name].detach().mT.contiguous().mT.requires_grad_()
    ours = functools.partial(bridge.moe, activation=capped, pairing="interleaved", limit=2.0)
    theirs = functools.partial(by_loop, activation=functools.partial(capped_by_torch, limit=2), pairing="interleaved")
    found = check(ours, named, theirs)
    assert [each.stride() for each in found[2:4]] == [named["w_up"].stride(), named["w_down"].stride()]


@on_both
def test_odd_sizes_and_an_activation_that_is_nan_at_zero(device):
    named = layer(device, torch.float32, hidden=7, intermediate=5)
    ours = functools.partial(bridge.moe, activation=lambda gate, up: gate / lang.abs(gate) * up)
    found = with_gradients(ours, named)
    expected = with_gradients(functools.partial(by_loop, activation=lambda gate, up: gate.sign() * up), named)
    for own, exact in zip(found, expected):
        torch.testing.assert_close(own, exact, atol=1e-2 * exact.abs().max().item(), rtol=0)


@on_both
@pytest.mark.parametrize("wanted", ["x", "w_down", "weights"])
def test_only_what_is_needed_is_computed(device, wanted, monkeypatch):
    backward = pytest.importorskip("pytile.torch.moe_backward")
    needed = {"x": ["_through_down", "_through_up"], "w_down": ["_for_w_down"], "weights": ["_through_down"]}[wanted]
    for spec in {"_through_down", "_through_up", "_for_w_down", "_for_w_up"} - set(needed):
        monkeypatch.setattr(backward, spec, None)
    check(bridge.moe, {name: each.detach().requires_grad_(name == wanted) for name, each in layer(device).items()})


@on_both
def test_no_tokens_and_no_experts_chosen(device):
    check(bridge.moe, layer(device, tokens=0))
    named = layer(device)
    check(bridge.moe, named | {"ids": torch.full_like(named["ids"], -1)})


@on_both
def test_quantized_experts_pass_gradients_on(device):
    named = quantized(layer(device))
    found = check(bridge.moe, named)
    compiled = torch.compile(bridge.moe, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, found, with_gradients(compiled, copy.deepcopy(named))))


@on_both
def test_autocast_and_checkpointing(device):
    def under_both(**named):
        with torch.autocast(device, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(bridge.moe, *named.values(), use_reentrant=False)

    pytest.importorskip("torch.utils.checkpoint")
    found = check(under_both, layer(device, torch.float32))
    assert [each.dtype for each in found[:2]] == [torch.bfloat16, torch.float32]


@on_both
def test_it_compiles_once_for_any_number_of_tokens(device):
    torch.compiler.reset()

    def block(**named):
        if IS_2_6:
            return bridge.moe(**named, activation=with_gain, gain=1.0)
        return bridge.moe(**named, activation=lambda gate, up, gain: with_gain(gate, up, gain), gain=1.0)

    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for at, tokens in enumerate([5, 7] if device == "cpu" else [300, 1001]):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            check(compiled, layer(device, tokens=tokens))


def scaled_by(gain):
    return lambda gate, up: gain * lang.silu(gate) * up


def test_a_fresh_lambda_is_known_again_by_its_captures():
    torch.compiler.reset()
    named = {name: each.detach() for name, each in layer("cpu").items()}
    compiled = torch.compile(lambda function: bridge.moe(**named, activation=function), fullgraph=True, backend="eager")
    if IS_2_6:
        with pytest.raises(Exception, match="pass them as keywords"):
            compiled(scaled_by(1.0))
        return
    once = compiled(scaled_by(1.0))
    count = len(moe_layers._by_name)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(scaled_by(1.0)), once)
    assert torch.equal(bridge.moe(**named, activation=scaled_by(1.0)), once)
    assert len(moe_layers._by_name) == count
    assert torch.equal(compiled(scaled_by(2.0)), 2 * once)


def test_layers_are_bounded_and_keep_the_captures_of_their_call():
    find = functools.partial(moe_layers.find_layer, pairing="halves", up=None, down=None, copy_rows=None)
    for gain in range(600):
        last = find(lambda gate, up: gain * gate * up)  # noqa: B023
    gain = -1
    gc.collect()
    assert len(moe_layers._by_name) < 300
    assert last.gate_gradients.activation(1, 1) == 599


@on_both
def test_opcheck(device):
    arguments = *layer(device, tokens=1).values(), None, None, [], [], "", "", "halves", "", [], True
    torch.library.opcheck(moe_op.moe_op, arguments)


def test_a_second_gradient_through_frozen_experts_is_refused_and_not_dropped():
    named = {name: each.detach().requires_grad_(name == "x") for name, each in layer("cpu").items()}
    [dx] = torch.autograd.grad(bridge.moe(**named).sum(), named["x"], create_graph=True)
    with pytest.raises(pt.SpecError, match="no second gradients"):
        (dx.square().sum() + named["x"].sum()).backward()


def test_an_attribute_of_the_activation_may_change_only_between_steps():
    class Clamped:
        limit = 0.5

        def activation(self, gate, up):
            return lang.minimum(gate, self.limit) * up

    owner, named = Clamped(), layer("cpu")
    y = bridge.moe(**named, activation=owner.activation)
    owner.limit = 0.1
    later = bridge.moe(**named, activation=owner.activation)
    with pytest.raises(pt.SpecError, match="has changed since the forward pass"):
        y.sum().backward()
    later.sum().backward()
    assert named["x"].grad.any()


def test_a_constant_activation_passes_no_gradient():
    named = layer("cpu")
    bridge.moe(**named, activation=lambda gate, up: 1.5).sum().backward()
    assert not named["x"].grad.any() and not named["w_up"].grad.any() and named["w_down"].grad.any()


def test_refusals():
    named = layer("cpu")
    [dx] = torch.autograd.grad(bridge.moe(**named).sum(), named["x"], create_graph=True)
    with pytest.raises(pt.SpecError, match="no second gradients"):
        dx.sum().backward()
    for changes, match in [
        ({"w_down": named["w_down"].mT}, r"pass w_down\.mT"),
        ({"ids": named["ids"] + 5}, "experts are 0 to 2"),
        ({"ids": named["ids"].numpy()}, "convert ids"),
        ({"x": named["x"][None]}, "same leading axes"),
        ({"limit": 1.0}, "unexpected keyword 'limit'"),
        ({"bias": named["x"]}, "no number"),
        ({"pairing": "odd"}, "pairing='odd'"),
    ]:
        with pytest.raises(pt.SpecError, match=match):
            bridge.moe(**named | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("sizes", [{}, {"tokens": 3000, "hidden": 256, "intermediate": 2112}, {"tokens": 3}], ids=str)
def test_a_step_never_synchronises_and_replays_under_new_routing(is_quantized, sizes):
    named = quantized(layer("cuda", **sizes)) if is_quantized else layer("cuda", **sizes)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(bridge.moe, named)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with_gradients(bridge.moe, named)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        found = with_gradients(bridge.moe, named)
    ids = named["ids"]
    with torch.no_grad():
        named["weights"].nan_to_num_(0.5)
    for routing in (torch.randint_like(ids, -3, 19), torch.full_like(ids, 15), torch.full_like(ids, -1)):
        ids.copy_(routing)
        graph.replay()
        assert_right(found, named)


# ---- Wrappers in a registered op ----


@functools.cache
def registered(name, spec, schema, arguments):
    return bridge.register(f"test_wrappers::{name}", spec, schema, arguments=arguments)


def of_int8(a, codes, scales):
    return {"a": a, "b": pt.Quantized(codes, scales, block=(16, 1))}


def scattering(a, b, total, rows):
    return {"a": a, "b": b, "out": pt.Gathered(total, rows)}


@on_both
def test_register_with_a_quantized_operand_and_symbolic_sizes(device):
    op = registered("int8", ops.Gemm(), "(Tensor a, Tensor codes, Tensor scales) -> Tensor", of_int8)
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    codes, scales = torch.randint(-9, 9, (48, 24), dtype=torch.int8, device=device), torch.rand(3, 24, device=device)
    for at, rows in enumerate([5, 7]):
        a = torch.randn(rows, 48, device=device).half()
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            found = compiled(a, codes, scales)
        expected = a.float() @ (codes * scales.repeat_interleave(16, 0))
        torch.testing.assert_close(found.float(), expected, atol=0.1, rtol=2e-3)


@on_both
def test_register_with_a_gathered_result(device):
    spec = ops.Gemm(epilogue=ep.StoreOp("atomic_add") >> ep.MoveWindowsOp())
    op = registered("scatter", spec, "(Tensor a, Tensor b, Tensor(a!) total, Tensor rows) -> ()", scattering)
    a, b, total = (torch.ones(shape, device=device) for shape in [(3, 16), (16, 8), (4, 8)])
    rows = torch.tensor([2, 0, 2], device=device)
    torch.compile(lambda *args: op(*args), fullgraph=True, dynamic=True, backend="aot_eager")(a, b, total, rows)
    assert total[:, 0].tolist() == [17, 1, 33, 1]
    unmarked = registered("unmarked", spec, "(Tensor a, Tensor b, Tensor total, Tensor(a!) rows) -> ()", scattering)
    with pytest.raises(pt.SpecError, match=r"Tensor\(a!\) total"):
        unmarked(a, b, total, rows)
    with pytest.raises(pt.SpecError, match="function of the schema's a, b"):
        bridge.register("test_wrappers::wrong", spec, "(Tensor a, Tensor b) -> ()", arguments=scattering)


@on_both
def test_register_with_prepared_weights(device):
    spec = ops.Gemm()
    one, other = (spec.prepare(pt.quantize(torch.randn(64, n, device=device), pt.int4, (32, 1))) for n in (16, 32))

    def arguments(a, codes, scales):
        return {"a": a, "b": one.with_arrays(codes=codes, scales=scales)}

    op = registered(f"prepared_{device}", spec, "(Tensor a, Tensor codes, Tensor scales) -> Tensor", arguments)
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    a = torch.randn(3, 64, device=device).half()
    assert torch.equal(compiled(a, *other.arrays.values()), spec(a, other))
    with pytest.raises(pt.SpecError, match="scales has the shape"):
        op(a, other.arrays["codes"], one.scales)


def test_preshuffled_weights_pass_gradients_on_to_the_activations():
    x, gemm = torch.randn(5, 32, dtype=torch.bfloat16, requires_grad=True), ops.Gemm(target="gfx942")
    w_up, w_down = (torch.randn(2, n, k, dtype=torch.bfloat16) / 4 for n, k in ((32, 32), (32, 16)))
    ids, weights = torch.tensor([[0], [1], [1], [0], [1]]), torch.ones(5, 1)
    for_cdna = ops.FusedMoe(target="gfx942")
    for run, given in [
        (lambda w: pt.torch.function(gemm)(x, w), [(w_up[0],), (gemm.prepare(w_up[0]),)]),
        (lambda *w: pt.torch.moe(x, *w, ids, weights), [(w_up, w_down), map(for_cdna.prepare, (w_up, w_down))]),
    ]:
        plain, prepared = (torch.autograd.grad(run(*each).sum(), x)[0] for each in given)
        torch.testing.assert_close(prepared, plain)
