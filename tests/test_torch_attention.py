"""`scaled_dot_product_attention` against PyTorch's math back end in float64.

Each kind of call is traced anew, so the CPU's tests keep to a few kinds, and the GPU's have the rest.
"""

import contextlib
import functools
import subprocess
import sys
from unittest import mock

import pytest

import pytile as pt
from tests.amd_host.device import cpu_tensors_on, host_device

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("pytile.torch")
attention = bridge.scaled_dot_product_attention

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
pytestmark = pytest.mark.filterwarnings("error:.*traced")

USUAL = [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]
# As a share of a result's largest element. Probabilities and results are each rounded to the dtype.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def cases(names, everywhere, on_a_gpu):
    """Parametrizes by the device and by `names`. Both dicts go from a case's id to its values."""
    rows = [pytest.param("cpu", *row, id=f"cpu-{name}") for name, row in everywhere.items()]
    for name, row in (everywhere | on_a_gpu).items():
        rows.append(pytest.param("cuda", *row, id=f"cuda-{name}", marks=pytest.mark.gpu))
    return pytest.mark.parametrize(f"device, {names}", rows)


def tensors(device, *shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def bools(device, shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.7).to(device)


def math_attention(*args, **kwargs):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def results(function, inputs):
    """The result, and the gradient of each input that requires one. That of the result is exact in every dtype."""
    out = function(*inputs)
    grad = torch.randint(-4, 5, out.shape, generator=torch.Generator().manual_seed(1)).to(out) / 4
    wanted = [x for x in inputs if x.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, wanted, grad, materialize_grads=True) if wanted else ())]


def assert_near(found, expected, dtype=torch.float32):
    for ours, theirs in zip(found, expected, strict=True):
        largest = float(theirs.abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=TOLERANCES[dtype] * max(largest, 1))


def check(inputs, ours=attention, theirs=math_attention, **options):
    exact = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    found = results(functools.partial(ours, **options), inputs)
    assert found[0].dtype == inputs[0].dtype
    assert_near(found, results(functools.partial(theirs, **options), exact), inputs[0].dtype)
    return found


def seeded(function):
    def call(*args, **kwargs):
        torch.manual_seed(5)
        return function(*args, **kwargs)

    return call


def check_dropout(inputs, dropout_p, **options):
    """Values that are rows of the identity show which probabilities a seed drops. There must be few keys."""
    q, k, v = (x.detach() for x in inputs)
    keys = k.shape[-2]
    rows = torch.eye(*v.shape[-2:]).to(v).expand(v.shape).contiguous().requires_grad_()
    kept = seeded(attention)(q * 0, k, rows, dropout_p=dropout_p, **options)[..., :keys] != 0

    def theirs(q, k, v, dropout_p, **options):
        probabilities = math_attention(q, k, rows.detach().double(), **options)[..., :keys]
        return probabilities * kept / (1 - dropout_p) @ v

    check(inputs, seeded(attention), theirs, dropout_p=dropout_p, **options)
    return kept


@contextlib.contextmanager
def noted_calls():
    """Each operator's call, as (spec, arguments, keywords)."""
    with mock.patch.object(bridge.attention_op, "run_if_warm", wraps=bridge.attention_op.run_if_warm) as run:
        calls = []
        yield calls
    calls += [call.args for call in run.call_args_list]


def compiled(function, device, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


# ---- PyTorch's own samples ----

SAVE_SAMPLES = """
import sys, types, unittest, torch
sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)  # which no sample needs
from torch.testing._internal.common_methods_invocations import op_db
[op] = [op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention"]
samples = op.sample_inputs("cpu", torch.float32)
torch.save([([sample.input, *sample.args], sample.kwargs) for sample in samples], sys.argv[1])
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """From another process, since importing them freezes `torch.backends` for every later test."""
    path = tmp_path_factory.mktemp("samples") / "samples.pt"
    done = subprocess.run([sys.executable, "-c", SAVE_SAMPLES, path], capture_output=True, text=True)
    if "ModuleNotFoundError" in done.stderr:
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stderr
    return torch.load(path)


@cases("dtype", {"fp32": [torch.float32]}, {"fp16": [torch.float16], "bf16": [torch.bfloat16]})
def test_pytorchs_samples(samples, device, dtype):
    assert len(samples) > 20
    if device == "cpu":  # they come in pairs that differ only in their values
        samples = samples[::2]
    for args, options in samples:
        options = dict(options)
        mask = options.pop("attn_mask", None)
        # They reach 9, where the softmax is all but a maximum, and would hide a wrong key.
        inputs = [(x / 4).to(device, dtype).requires_grad_() for x in (args if mask is None else [*args, mask])]
        (check_dropout if options["dropout_p"] else check)(inputs, **options)


# ---- Shapes ----


@cases(
    "shapes, options",
    {
        "no leading axes": ([(5, 8), (7, 8), (7, 8)], {}),
        "three, which broadcast": ([(2, 1, 2, 5, 8), (3, 2, 7, 8), (2, 3, 2, 7, 8)], {}),
        "one query head": ([(2, 1, 5, 8), *USUAL[1:]], {}),
        "one key head": ([USUAL[0], (2, 1, 7, 8), (2, 1, 7, 4)], {"scale": -0.7}),
        "unlike groups": ([(1, 6, 5, 8), (1, 2, 7, 8), (1, 3, 7, 8)], {"enable_gqa": True}),
    },
    {
        "groups": ([(2, 6, 70, 32), (2, 2, 90, 32), (2, 2, 90, 32)], {"enable_gqa": True, "is_causal": True}),
        "fewer value heads": ([(2, 8, 5, 8), (2, 4, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True}),
        "one value head": ([*USUAL[:2], (7, 8)], {}),
        "more queries than keys": ([(2, 2, 9, 8), *USUAL[1:]], {"is_causal": True}),
        "heads of no size": ([(2, 2, 5, 0), (2, 2, 7, 0), USUAL[2]], {"scale": 1.0}),
    },
)
def test_shapes(device, shapes, options):
    check(tensors(device, *shapes), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (256, 256), (20, 36)])
def test_heads_as_a_projection_leaves_them(dtype, size, value_size):
    shapes = (2, 300, 4, size), (2, 333, 2, size), (2, 333, 2, value_size)
    inputs = [x.transpose(1, 2) for x in tensors("cuda", *shapes, dtype=dtype)]
    assert check(inputs, is_causal=True, enable_gqa=True)[0].transpose(1, 2).is_contiguous()


@each_device
@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8)],
        [(2, 0, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8)],
        [(2, 2, 0, 8), *USUAL[1:]],
        [USUAL[0], (2, 2, 0, 8), (2, 2, 0, 8)],
        [*USUAL[:2], (2, 2, 7, 0)],
    ],
    ids=["batch", "heads", "queries", "keys", "values"],
)
def test_an_empty_axis(device, shapes):
    inputs = tensors(device, *shapes, (shapes[0][2], shapes[1][2]))
    out, *gradients = results(attention, inputs)
    assert out.shape == (*shapes[0][:3], shapes[2][3])
    assert [x.shape for x in gradients] == [x.shape for x in inputs]
    assert not any(x.any() for x in (out, *gradients))


def test_operands_that_broadcast_are_not_copied():
    inputs = [x.detach() for x in tensors("cpu", (3, 2, 2, 5, 8), (2, 7, 8), (7, 8))]
    with mock.patch.object(bridge.attention_op, "run_if_warm", return_value=torch.empty(6, 2, 5, 8)) as run:
        attention(*inputs)
    assert [x.data_ptr() for x in run.call_args.args[1]] == [x.data_ptr() for x in inputs]


# ---- Masks ----

MASK_SHAPES = [(), (7,), (5, 1), (5, 7), (2, 1, 7), (2, 1, 1, 1), (2, 1, 5, 7), (2, 2, 5, 7)]


@cases("shape", {"padding": [(2, 1, 1, 7)]}, {str(shape): [shape] for shape in MASK_SHAPES})
def test_a_bool_mask(device, shape):
    mask = bools(device, shape)
    if len(shape) == 4:
        mask[0] = False
    out = check([*tensors(device, *USUAL), mask])[0]
    assert len(shape) < 4 or not out[0].any()


@cases("shape", {"shared": [(1, 5, 7)]}, {str(shape): [shape] for shape in MASK_SHAPES})
def test_a_float_mask_and_its_gradient(device, shape):
    *inputs, mask = tensors(device, *USUAL, shape)
    if shape[-2:] == (5, 7):
        mask.detach()[..., 1, :] = mask.detach()[..., 2] = -torch.inf
    check([*inputs, mask])


@pytest.mark.gpu
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 1, 333), (300, 333), (4, 300, 333)], ids=str)
def test_masks_over_many_tiles(mask_dtype, shape):
    inputs = tensors("cuda", (2, 4, 300, 64), (2, 4, 333, 64), (2, 4, 333, 64), dtype=torch.bfloat16)
    mask = bools("cuda", shape) if mask_dtype == torch.bool else tensors("cuda", shape, dtype=mask_dtype)[0]
    mask.detach()[..., 128:256] = False if mask_dtype == torch.bool else -torch.inf
    check([*inputs, mask])


@cases("shape, is_bool", {"outer": [(2, 1, 1, 5, 7), False]}, {"inner": [(3, 1, 1, 7), True]})
def test_a_mask_along_some_axes_of_the_batch(device, shape, is_bool):
    *inputs, mask = tensors(device, (2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), shape)
    check([*inputs, bools(device, shape) if is_bool else mask])


def expanding(function):
    return lambda q, k, v, mask: function(q, k, v, mask.expand(*q.shape[:-1], k.shape[-2]))


@each_device
def test_an_expanded_mask_is_read_and_differentiated_unexpanded(device):
    inputs, padding = tensors(device, *USUAL, (5, 7)), bools(device, (2, 1, 1, 7))
    with noted_calls() as calls:
        check(inputs, expanding(attention), expanding(math_attention))
        check([*inputs[:3], padding], expanding(attention))
    assert [keywords["attn_mask"].shape for _, _, keywords in calls] == [(5, 7), (5, 7), (2, 7), (2, 7)]
    mask = inputs[3].expand(2, 2, 5, 7)
    assert torch.autograd.grad(attention(*inputs[:3], mask).sum(), mask)[0].stride()[:2] == (0, 0)


@each_device
def test_an_expanded_leaf_has_a_gradient_for_each_element(device):
    check([*tensors(device, *USUAL), torch.zeros(7, device=device).expand(5, 7).requires_grad_()])


@each_device
def test_causal_biases(device):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    inputs = [x.detach() for x in tensors(device, *USUAL)]
    for make, diagonal in [(causal_upper_left, 0), (causal_lower_right, 2)]:
        expected = math_attention(*inputs, torch.ones(5, 7, dtype=torch.bool, device=device).tril(diagonal))
        assert_near([attention(*inputs, make(5, 7))], [expected])
    with pytest.raises(pt.SpecError, match=r"causal_lower_right\(5, 6\), but there are 5 queries and 7 keys"):
        attention(*inputs, causal_lower_right(5, 6))
    with pytest.raises(pt.SpecError, match="leave is_causal out"):
        attention(*inputs, causal_lower_right(5, 7), is_causal=True)


@pytest.mark.gpu
def test_a_mask_and_is_causal_both_apply():
    inputs, mask = tensors("cuda", *USUAL), bools("cuda", (5, 7))
    check([*inputs, mask], functools.partial(attention, is_causal=True), lambda *x: math_attention(*x[:3], x[3].tril()))


# ---- Dropout ----


@each_device
def test_dropout_follows_the_generator(device):
    inputs = tensors(device, *USUAL)
    assert 0.6 < check_dropout(inputs, 0.25).float().mean() < 0.9
    assert not torch.equal(attention(*inputs, dropout_p=0.25), attention(*inputs, dropout_p=0.25))
    attention_then_draw = seeded(lambda: (attention(*inputs), torch.rand(4, device=device))[1])
    assert torch.equal(attention_then_draw(), seeded(torch.rand)(4, device=device))


@each_device
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_drops_the_same_elements_again(device, use_reentrant):
    drop, gradients = functools.partial(attention, dropout_p=0.25), []
    for function in (drop, functools.partial(torch.utils.checkpoint.checkpoint, drop, use_reentrant=use_reentrant)):
        inputs = tensors(device, *USUAL)
        seeded(function)(*inputs).square().sum().backward()
        gradients.append([x.grad for x in inputs])
    assert_near(*gradients)


@pytest.mark.gpu
def test_a_cuda_graph_of_both_passes_draws_anew():
    inputs = [*tensors("cuda", *USUAL), bools("cuda", (2, 1, 1, 7))]

    def step():
        out = attention(*inputs, dropout_p=0.25)
        return [out.detach(), *torch.autograd.grad(out.square().sum(), inputs[:3])]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = seeded(step)()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    seeded(graph.replay)()
    assert_near(found, expected)
    graph.replay()
    assert not torch.equal(found[0], expected[0])


# ---- What a call asks of the operators ----


@each_device
def test_only_a_call_that_records_makes_lse(device):
    inputs = tensors(device, *USUAL)
    with noted_calls() as calls:
        expected = attention(*inputs)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_near([attention(*inputs)], [expected.detach()])
    assert ["lse" in keywords for _, _, keywords in calls] == [True, False, False]


@each_device
def test_the_gradient_of_a_sum_needs_no_kernel_of_its_own(device):
    inputs = tensors(device, *USUAL)
    results(attention, inputs)
    with (
        mock.patch.object(torch.library.CustomOpDef, "__call__", side_effect=AssertionError("a custom op")),
        mock.patch("pytile.kernel.choosing.trace_program", side_effect=AssertionError("another kernel")),
    ):
        for axes in [(0, 1, 2, 3), (2,), (3,)]:
            ours, theirs = (f(*inputs).sum(axes).square().sum() for f in (attention, math_attention))
            assert_near(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


@each_device
def test_deterministic_algorithms_use_no_atomics(device):
    inputs = tensors(device, *USUAL)
    for function in (attention, compiled(attention, device)):
        with noted_calls() as calls:
            check(inputs, function)
            torch.use_deterministic_algorithms(True)
            try:
                check(inputs, function)
            finally:
                torch.use_deterministic_algorithms(False)
        assert [spec.atomic for spec, _, _ in calls[1::2]] == [True, False]


def test_a_first_call_traces_its_backward_pass_and_a_warm_one_binds_nothing():
    inputs = tensors("cpu", *USUAL, (7,))
    attend = functools.partial(attention, scale=0.3)  # which no other test has traced
    with cpu_tensors_on(host_device("gfx942")):
        out = attend(*inputs)
        with mock.patch("pytile.kernel.choosing.trace_program", side_effect=AssertionError("not foreseen")):
            results(lambda *_: out, inputs)
        with mock.patch("pytile.kernel.choosing.bind", side_effect=AssertionError("a first call")):
            check(inputs, scale=0.3)


# ---- PyTorch's machinery ----


@cases("is_transposed, has_mask, dropout", {"mask": [False, True, 0.0]}, {"dropout": [True, False, 0.25]})
def test_opcheck(device, is_transposed, has_mask, dropout):
    q, k, v, mask, grad = tensors(device, *USUAL, (5, 7), USUAL[0])
    if is_transposed:
        q, k, v = (x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in (q, k, v))
    seed = torch.tensor([3], device=device) if dropout else None
    inputs = [q, k, v, mask if has_mask else None, None, seed, "query key" if has_mask else "", None, None, dropout]
    assert set(torch.library.opcheck(torch.ops.pytile.attention, [*inputs, True]).values()) == {"SUCCESS"}
    inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    inputs += [*torch.ops.pytile.attention(*inputs, True), grad.detach(), has_mask]
    assert set(torch.library.opcheck(torch.ops.pytile.attention_backward, inputs).values()) == {"SUCCESS"}


@each_device
def test_one_graph_serves_every_length(device):
    function = compiled(expanding(attention), device, dynamic=True)
    check(tensors(device, (3, 2, 5, 8), (3, 2, 7, 8), (3, 2, 7, 8), (5, 7)), function)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(tensors(device, (4, 2, 3, 8), (4, 2, 9, 8), (4, 2, 9, 8), (3, 9)), function)


@each_device
def test_compiled_dropout(device):
    function = compiled(lambda *x: [attention(*x, dropout_p=0.25) for _ in range(2)], device)
    inputs = tensors(device, *USUAL)
    (first, second), (again, _) = (seeded(function)(*inputs) for _ in range(2))
    assert torch.equal(first, again) and not torch.equal(first, second)
    # The result is linear in the values, so this holds only if both passes drop the same elements.
    [gradient] = torch.autograd.grad(first.square().sum() / 2, inputs[2])
    torch.testing.assert_close((gradient * inputs[2]).sum(), first.square().sum(), rtol=1e-4, atol=0)


@cases("is_compiled", {"eager": [False]}, {"compiled": [True]})
def test_autocast_casts_the_mask_too(device, is_compiled):
    inputs = tensors(device, *USUAL, (5, 7))
    function = compiled(expanding(attention), device) if is_compiled else expanding(attention)
    with noted_calls() as calls, torch.autocast(device, torch.bfloat16):
        out = function(*inputs)
    mask = calls[0][2]["attn_mask"]
    assert (out.dtype, mask.dtype, mask.shape) == (torch.bfloat16, torch.bfloat16, (5, 7))
    assert_near(results(lambda *_: out, inputs), results(math_attention, inputs), torch.bfloat16)


@each_device
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(device):
    check(tensors(device, *[(2, *shape) for shape in USUAL]), torch.vmap(attention))


def test_meta_tensors():
    inputs = tensors("meta", (3, 2, 4, 5, 8), (2, 7, 8), (2, 7, 16), (5, 7))
    out = attention(*inputs, dropout_p=0.5, enable_gqa=True)
    assert out.shape == (3, 2, 4, 5, 16)
    assert [x.shape for x in torch.autograd.grad(out.sum(), inputs)] == [x.shape for x in inputs]


# ---- Refusals ----


@each_device
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: attention(x.double(), x.double(), x.double()), "query is torch.float64"),
        (lambda x: attention(x, x.half(), x), "key is torch.float16"),
        (lambda x: attention(*[x.repeat(1, 1, 1, 33)] * 3), "from 1 to 256"),
        (lambda x: attention(torch.nested.as_nested_tensor(list(x)), x, x), "query is a nested tensor"),
        (lambda x: attention(x, x, x, x.to_sparse()), "attn_mask has the layout"),
        (lambda x: attention(x, x, None), "convert value"),
        (lambda x: attention(x, x, x, 0.1), "convert attn_mask"),
        (lambda x: attention(x, x, x, torch.ones((), device="meta")), "attn_mask on meta"),
        (lambda x: attention(x, x, x, x[..., :5].long()), "attn_mask is torch.int64"),
        (lambda x: attention(x, x, x, x), r"does not broadcast to \(2, 4, 5, 5\)"),
        (lambda x: attention(x, x[..., :4], x), r"\[..., L, E\]"),
        (lambda x: attention(x, x[:, :2], x[:, :2]), "pass enable_gqa=True"),
        (lambda x: attention(x, x[:, :3], x[:, :3], enable_gqa=True), "must divide the query's 4"),
        (lambda x: attention(x, x, x, dropout_p=1.5), "dropout_p is 1.5"),
        (lambda x: attention(x, x, x, scale=x.sum()), "scale is a Tensor"),
        (lambda x: torch.func.jvp(lambda q: attention(q, q, q), (x.detach(),), (x.detach(),)), "no forward-mode"),
    ],
)
def test_bad_arguments(device, call, reason):
    with pytest.raises(pt.SpecError, match=reason):
        call(*tensors(device, (2, 4, 5, 8)))


@each_device
def test_second_gradients_are_refused(device):
    inputs = tensors(device, *USUAL)
    [gradient] = torch.autograd.grad(attention(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(pt.SpecError, match="no second gradients"):
        gradient.square().sum().backward()
