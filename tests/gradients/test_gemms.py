"""Derived gradients of products and their epilogues."""

from unittest import mock

import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang, ops
from tests.amd_host.device import cpu_tensors_on, host_device

torch = pytest.importorskip("torch")
from pytile.torch import function  # noqa: E402
from tests.gradients.checking import check, leaves, saved_shapes  # noqa: E402

F = torch.nn.functional
BF16 = torch.bfloat16


def fused(c, bias, gate, residual):
    return lang.fast_gelu(c + bias) * gate + residual


def fused_by_torch(a, b, bias, gate, residual):
    return F.gelu(a @ b + bias, approximate="tanh") * gate + residual


def swiglu(gate, up):
    return lang.silu(gate) * up


@pytest.mark.parametrize(
    ("target", "dtype"), [("gfx942", BF16), ("sm_90", BF16), ("gfx1100", torch.float16), ("sm_80", torch.float32)]
)
def test_a_fused_layer_on_both_vendors(target, dtype):
    tensors = leaves(dtype, a=(40, 24), b=(24, 56), bias=(56,), gate=(40, 56), residual=(40, 56))
    check(ops.Gemm(epilogue=fused, target=target), fused_by_torch, tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_large_sums_are_right_and_repeat_bit_for_bit(dtype):
    tensors = leaves(dtype, "cuda", a=(3, 1111, 64), b=(64, 1000), bias=(1000,), gate=(3, 1, 1000), residual=(1111, 1))
    first, second = (check(ops.Gemm(epilogue=fused), fused_by_torch, tensors) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 5, 8), (8, 6)),
        ((5, 8), (3, 8, 6)),
        ((2, 1, 5, 8), (3, 8, 6)),
        ((8,), (8, 6)),
        ((5, 8), (8,)),
        ((0, 8), (8, 6)),
    ],
)
def test_batches_vectors_and_nothing(device, a, b):
    spec = ops.Gemm(epilogue=lambda c, alpha: lang.tanh(alpha * c))
    check(spec, lambda a, b, alpha: torch.tanh(alpha * (a @ b)), leaves(device=device, a=a, b=b, alpha=()))


def test_it_keeps_only_what_the_wanted_gradients_read():
    tensors = leaves(BF16, a=(5, 8), b=(8, 6), bias=(6,), gate=(5, 1), residual=(1, 6))
    assert saved_shapes(function(ops.Gemm(epilogue=fused)), **tensors) == [(5, 8), (8, 6), (6,), (5, 1), (5, 6)]
    linear = function(ops.Gemm(epilogue=lambda c, bias, residual: 2 * c + bias + residual))
    del tensors["gate"]
    assert saved_shapes(linear, **tensors) == [(5, 8), (8, 6)]
    assert saved_shapes(linear, **{**tensors, "b": tensors["b"].detach()}) == [(8, 6)]


def test_a_residual_gets_the_very_gradient_and_a_weight_its_own_layout():
    x, weight, residual = leaves(x=(5, 8), weight=(6, 8), residual=(5, 6)).values()
    y = function(ops.Gemm(epilogue=lambda c, residual: c + residual))(x, weight.T, residual=residual)
    grad = torch.randn(5, 6)
    of_weight, of_residual = torch.autograd.grad(y, (weight, residual), grad)
    assert of_residual.data_ptr() == grad.data_ptr() and of_weight.is_contiguous()


def test_a_kink_is_on_the_side_where_the_forward_pass_saw_it(device):
    """The sum of 257 would be 256 in bf16, and leave relu at 0."""
    a, b = torch.tensor([[256.0, 1.0]]).to(device, BF16), torch.ones(2, 8).to(device, BF16).requires_grad_()
    bias = torch.full((8,), -256.5, device=device, requires_grad=True)
    spec = ops.Gemm(epilogue=lambda c, bias: lang.relu(c + bias))
    function(spec)(a, b, bias=bias).sum().backward()
    assert bias.grad.tolist() == [1] * 8 and b.grad[0].tolist() == [256] * 8
    assert saved_shapes(function(spec), a, b, bias=bias) == [(1, 2), (2, 8), (1, 8)]


def test_sums_that_fp16_cannot_hold():
    a, b = (torch.full(shape, 100.0).half().requires_grad_() for shape in [(4, 8), (8, 8)])
    spec = ops.Gemm(epilogue=lambda c: 1000 * lang.tanh(c * 1e-5))
    check(spec, lambda a, b: 1000 * torch.tanh(a @ b * 1e-5), {"a": a, "b": b})


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_ties_and_unchosen_branches_are_as_in_pytorch(device, dtype):
    def epilogue(c, y):
        return lang.where(c > 0, lang.log(c), 0) + lang.relu(c) + abs(c) + lang.maximum(c, y) + y * y

    def reference(a, b, y):
        c = a @ b
        return torch.where(c > 0, torch.where(c > 0, c, 1).log(), 0) + c.relu() + c.abs() + torch.maximum(c, y) + y * y

    a, y = torch.tensor([[-1.0], [0.0], [2.0]]), torch.tensor([0.0, 2.0, -1.0, 5.0])
    tensors = {"a": a, "b": torch.ones(1, 4), "y": y}
    check(ops.Gemm(epilogue=epilogue), reference, {n: t.to(device, dtype).requires_grad_() for n, t in tensors.items()})


def test_a_function_of_its_elements_places(device):
    def striped(c, bias):
        row, column = lang.tile_coordinates(c)
        return lang.where((row + column) % 3 == 0, 0, lang.sin(c + bias)) * c.shape[1]

    def reference(a, b, bias):
        places = torch.arange(70, device=device)[:, None] + torch.arange(40, device=device)
        return torch.where(places % 3 == 0, 0, torch.sin(a @ b + bias)) * 40

    check(ops.Gemm(epilogue=striped), reference, leaves(device=device, a=(70, 8), b=(8, 40), bias=(40,)))


@pytest.mark.parametrize("pairing", ["halves", "interleaved"])
@pytest.mark.parametrize("has_kink", [False, True])
def test_a_gate_between_other_ops(device, pairing, has_kink):
    def gate(gate, up, gain):
        return (lang.relu(gate) if has_kink else lang.silu(gate)) * up * gain

    def reference(a, b, bias, gain, alpha):
        c = a @ b + bias
        first, second = c.chunk(2, -1) if pairing == "halves" else (c[..., ::2], c[..., 1::2])
        return (first.relu() if has_kink else F.silu(first)) * second * gain * alpha

    chain = ep.ElementwiseOp(lambda c, bias: c + bias) >> ep.GatedOp(gate, pairing) >> ep.ScaleScalarOp("alpha")
    tensors = leaves(BF16, device, a=(2, 20, 16), b=(16, 48), bias=(48,), gain=(24,), alpha=(1,))
    check(ops.Gemm(epilogue=chain), reference, tensors, 3e-2)


@pytest.mark.parametrize(
    ("pairing", "width", "columns"),
    [("halves", 8, 32), ("halves", 16, None), ("interleaved", 8, None), ("interleaved", 16, 16)],
)
def test_rotary_embedding_and_its_tables(device, pairing, width, columns):
    def reference(a, b, cos, sin):
        c = a @ b
        heads = c[..., :columns].unflatten(-1, (-1, 16))
        if pairing == "halves":
            turned, spread = torch.cat([-heads[..., 8:], heads[..., :8]], -1), lambda t: t.repeat(1, 16 // width)
        else:
            turned = torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2)
            spread = lambda t: t.repeat_interleave(16 // width, -1)  # noqa: E731
        rotated = (heads * spread(cos)[:, None] + turned * spread(sin)[:, None]).flatten(-2)
        return torch.cat([rotated, c[..., rotated.shape[-1] :]], -1)

    spec = ops.Gemm(epilogue=ep.RotaryOp("cos", "sin", 16, pairing, columns=columns))
    check(spec, reference, leaves(device=device, a=(2, 9, 8), b=(8, 48), cos=(9, width), sin=(9, width)))


def test_further_outputs_pass_gradients_on(device):
    chain = (
        ep.ScaleRowColOp("r", "c")
        >> ep.ReduceOp("sum", "squares", lambda c, gain: gain * c * c, axis=-1)
        >> ep.CastAndStoreToLdsOp()
        >> ep.LoadFromLdsOp()
        >> ep.StoreOp(to="before")
        >> ep.ElementwiseOp(lang.silu)
        >> ep.StoreOp()
        >> ep.MoveWindowsOp()
    )
    layer = function(ops.Gemm(epilogue=chain))

    def reference(a, b, r, c, gain):
        before = (a @ b) * r[:, None] * c
        return F.silu(before), before, (gain * before * before).sum(-1)

    def into_brought(**tensors):
        out, before = torch.empty(2, 9, 9, device=device).unbind()
        out, before = out.clone(), before.clone()
        _, squares = layer(**tensors, out=out, before=before, squares=True)
        return out, before, squares

    tensors = leaves(device=device, a=(9, 8), b=(8, 9), r=(9,), c=(9,), gain=(9,))
    check(lambda **tensors: layer(**tensors, before=True, squares=True), reference, tensors)
    check(into_brought, reference, tensors)


class Wave(ep.EpilogueOp):
    inputs = ("phase",)
    is_value_op = True

    def __call__(self, ctx):
        ctx.tile = lang.where(ctx.valid, lang.sin(ctx.tile + ctx.read("phase")), 0)


def test_an_op_of_ones_own_and_a_list_of_arrays(device):
    layer = function(ops.Gemm(epilogue=Wave() >> ep.ElementwiseOp(lambda c, *ds: c * ds[0] + ds[1] * ds[0])))
    check(
        lambda a, b, phase, d, e: layer(a, b, phase=phase, ds=[d, e]),
        lambda a, b, phase, d, e: torch.sin(a @ b + phase) * d + e * d,
        leaves(device=device, a=(9, 8), b=(8, 6), phase=(6,), d=(9, 6), e=(9, 1)),
    )


def test_functions_of_the_operands(device):
    spec = ops.Gemm(a_elementwise=lambda x, gain: lang.silu(x) * gain, b_elementwise=lambda w, scale: w * scale)
    tensors = leaves(device=device, a=(2, 9, 8), b=(8, 6), gain=(8,), scale=(8, 1))
    check(spec, lambda a, b, gain, scale: (F.silu(a) * gain) @ (b * scale), tensors)


def test_a_quantized_weight_passes_the_gradient_on(device):
    weight = pt.quantize(torch.randn(64, 32).to(device), pt.uint4, (32, 1))
    layer = function(ops.Gemm(epilogue=ep.GatedEpilogue(swiglu)))

    def reference(a):
        gate, up = (a @ weight.dequantize().double()).chunk(2, -1)
        return F.silu(gate) * up

    check(lambda a: layer(a, weight), reference, leaves(BF16, device, a=(9, 64)))
    weight.scales.requires_grad_()
    with pytest.raises(pt.SpecError, match=r"b\.scales requires a gradient.*detach"):
        layer(torch.ones(1, 64).to(device, BF16), weight)


def test_the_scales_of_an_int8_product(device):
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8, device=device) for shape in [(9, 32), (32, 16)])
    spec = ops.Gemm(epilogue=ep.ScaleRowColOp("r", "c"), out_dtype="float32")
    tensors = {"a": a, "b": b, **leaves(device=device, r=(9,), c=(16,))}
    check(spec, lambda a, b, r, c: (a.double() @ b.double()) * r[:, None] * c, tensors)


# ---- Groups, contractions and convolutions ----


@pytest.mark.parametrize("is_transposed", [False, True])
def test_gathered_rows_in_groups_with_a_bias_for_each(device, is_transposed):
    rows, ends = torch.tensor([3, 0, 3, 5, 1, 3, 2], device=device), [2, 2, 6]
    layer = function(ops.GroupedGemm(epilogue=lambda c, bias, gain: lang.tanh(c + bias) * gain))

    def call(x, w, bias, gain):
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        w = w.mT if is_transposed else w
        return layer(pt.Gathered(x, rows), w, offsets=offsets, bias=pt.PerGroup(bias), gain=gain)[:6]

    def reference(x, w, bias, gain):
        groups, w = [0, 0, 2, 2, 2, 2], w.mT if is_transposed else w
        return torch.tanh((x[rows[:6], None] @ w[groups])[:, 0] + bias[groups]) * gain

    check(call, reference, leaves(device=device, x=(6, 8), w=(3, 8, 8), bias=(3, 8), gain=(8,)))


def test_groups_along_k(device):
    layer = function(ops.GroupedGemm(epilogue=lambda c, gain: lang.sin(c * gain)))
    offsets = torch.tensor([3, 3, 10], dtype=torch.int32, device=device)

    def reference(a, b, gain):
        products = [a[:, start:end] @ b[start:end] for start, end in [(0, 3), (3, 3), (3, 10)]]
        return torch.sin(torch.stack(products) * gain[:, None])

    tensors = leaves(device=device, a=(5, 12), b=(12, 6), gain=(3, 6))
    check(lambda a, b, gain: layer(a, b, offsets=offsets, gain=pt.PerGroup(gain)), reference, tensors)


def test_lists_of_matrices(device):
    layer = function(ops.GroupedGemm(epilogue=lambda c, bias, alpha: lang.tanh(alpha * c + bias)))
    tensors = leaves(device=device, a=(5, 8), b=(8, 6), c=(3, 4), d=(4, 6), bias=(6,))
    check(
        lambda a, b, c, d, bias: layer([a, c], [b, d.detach()], bias=[bias, bias], alpha=0.5),
        lambda a, b, c, d, bias: [torch.tanh(0.5 * (a @ b) + bias), torch.tanh(0.5 * (c @ d.detach()) + bias)],
        tensors,
    )


@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("bshd,bthd->bhst", (2, 5, 3, 8), (2, 4, 3, 8)),
        ("iik,kj->ij", (3, 3, 8), (8, 4)),
        ("...ks,jk", (2, 8, 3), (4, 1)),
        ("ikl,kj->ij", (3, 8, 2), (8, 4)),
    ],
)
def test_contractions(device, subscripts, a, b):
    spec = ops.BatchedContraction(subscripts, epilogue=lambda c, alpha: lang.sigmoid(c * alpha))
    reference = lambda a, b, alpha: torch.sigmoid(torch.einsum(subscripts, a, b) * alpha)  # noqa: E731
    check(spec, reference, leaves(device=device, a=a, b=b, alpha=()))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution(device, memory_format):
    spec = ops.ConvForward(stride=2, padding=1, groups=2, epilogue=lambda c, bias, skip: lang.relu(c + bias + skip))
    tensors = leaves(torch.float16, device, x=(2, 4, 7, 6), w=(6, 2, 3, 3), bias=(6,), skip=(2, 6, 4, 3))
    tensors["x"] = tensors["x"].detach().contiguous(memory_format=memory_format).requires_grad_()
    check(spec, lambda x, w, bias, skip: (F.conv2d(x, w, bias, 2, 1, 1, 2) + skip).relu(), tensors)


def test_a_transposed_convolution_and_a_weights_gradient(device):
    transposed = function(ops.ConvBackwardData(stride=2, epilogue=lambda c, bias: lang.silu(c + bias)))
    check(
        lambda dy, w, bias: transposed(dy, w, input_shape=(2, 3, 9), bias=bias),
        lambda dy, w, bias: F.silu(F.conv_transpose1d(dy, w, bias, 2)),
        leaves(device=device, dy=(2, 4, 4), w=(4, 3, 3), bias=(3,)),
    )
    of_weight = function(ops.ConvBackwardWeight(epilogue=lang.tanh))
    check(
        lambda x, dy: of_weight(x, dy, weight_shape=(4, 3, 3)),
        lambda x, dy: F.conv1d(x.transpose(0, 1), dy.transpose(0, 1)).transpose(0, 1).tanh(),
        leaves(device=device, x=(2, 3, 9), dy=(2, 4, 7)),
    )


def test_two_vectors_with_equal_gradients_do_not_share_one():
    tensors = leaves(x=(1, 2, 5), w=(3, 2, 3), one=(3,), other=(3,))
    function(ops.ConvForward(epilogue=lambda c, one, other: c + one + other))(**tensors).sum().backward()
    tensors["one"].grad.zero_()
    assert tensors["other"].grad.tolist() == [3, 3, 3]


def test_a_sum_is_not_rounded_across_a_pole():
    """The sum of 257 would be 256 in bf16, and its root that of a negative number."""
    a, b = torch.tensor([[256.0, 1.0]]).to(BF16), torch.ones(2, 8).to(BF16)
    bias = torch.full((8,), -256.75, requires_grad=True)
    function(ops.Gemm(epilogue=lambda c, bias: lang.sqrt(c + bias)))(a, b, bias=bias).sum().backward()
    assert bias.grad.tolist() == [1] * 8


def test_a_smooth_gate_keeps_its_sums_whole():
    gated = function(ops.Gemm(epilogue=ep.GatedEpilogue(swiglu)))
    assert saved_shapes(gated, **leaves(BF16, a=(5, 8), b=(8, 6))) == [(5, 8), (8, 6), (5, 6)]


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_amd_source_runs_on_the_cpu_and_later_steps_are_warm(activation):
    ours, theirs = getattr(lang, activation), getattr(F, activation)
    layer = function(ops.Gemm(epilogue=lambda c, bias: ours(c + bias), target="gfx942"))
    tensors = leaves(BF16, a=(20, 16), b=(16, 24), bias=(24,))
    with cpu_tensors_on(host_device("gfx942")):
        check(layer, lambda a, b, bias: theirs(a @ b + bias), tensors)
        with mock.patch("pytile.kernel.choosing.bind", side_effect=AssertionError("a first call")):
            check(layer, lambda a, b, bias: theirs(a @ b + bias), tensors)
