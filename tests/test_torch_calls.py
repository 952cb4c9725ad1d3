"""Which way a call of pytile.torch goes, what it saves and copies, and what a first one compiles."""

import contextlib
import os
import threading
import warnings
from unittest import mock

import pytest

import pytile as pt
from pytile import lang
from tests.amd_host.device import cpu_tensors_on, host_device

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("pytile.torch")
F = torch.nn.functional

FUNCTIONS = {
    "linear": (bridge.linear, F.linear, [(2, 4, 8), (8, 8), (8,)]),
    "conv1d": (bridge.conv1d, F.conv1d, [(2, 4, 6), (4, 4, 2), (4,)]),
}
each_function = pytest.mark.parametrize(("ours", "theirs", "shapes"), FUNCTIONS.values(), ids=FUNCTIONS)


def tensors(*shapes, device="cpu"):
    """Small whole numbers, whose products and sums are exact."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-3, 4, shape, generator=generator).float().to(device).requires_grad_() for shape in shapes]


def results(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.square().sum(), [x for x in inputs if x.requires_grad])


def forget_specs():
    bridge.contract.contraction_spec.cache_clear()
    bridge.convolve._spec.cache_clear()
    bridge.convolve.convolution_of.cache_clear()
    bridge.convolutions._convolutions.clear()


@pytest.fixture
def gpu():
    """CPU tensors pass for a GPU's."""
    forget_specs()
    bridge.first_calls._workers.forget()
    bridge.lengths._first_lengths.clear()
    with cpu_tensors_on(host_device("gfx942")):
        yield
    forget_specs()


# ---- The two ways ----


@pytest.mark.parametrize("device", ["cpu as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@each_function
def test_a_warm_call_meets_no_custom_op_and_binds_nothing(request, device, ours, theirs, shapes):
    if device != "cuda":
        request.getfixturevalue("gpu")
        device = "cpu"
    results(ours, tensors(*shapes, device=device))
    inputs = tensors(*shapes, device=device)
    expected = results(theirs, inputs)
    with (
        mock.patch.object(torch.library.CustomOpDef, "__call__", side_effect=AssertionError("a custom op")),
        mock.patch("pytile.kernel.choosing.bind", side_effect=AssertionError("a first call")),
    ):
        torch.testing.assert_close(results(ours, inputs), expected)
        with torch.inference_mode():
            torch.testing.assert_close(ours(*inputs), expected[0])


@each_function
def test_modes_and_subclasses_see_the_op(ours, theirs, shapes):
    seen = []

    def note(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return super().__torch_function__(function, types, args, kwargs)

    dispatch_mode = type("Mode", (torch.utils._python_dispatch.TorchDispatchMode,), {"__torch_dispatch__": note})
    function_mode = type("Mode", (torch.overrides.TorchFunctionMode,), {"__torch_function__": note})
    x, w, bias = tensors(*shapes)
    for mode, last in (
        (dispatch_mode, bias),
        (function_mode, bias),
        (contextlib.nullcontext, bias.as_subclass(Noting)),
    ):
        seen.clear()
        with mode():
            y = ours(x, w, last)
        assert sum("pytile" in name for name in seen) == 1
        assert torch.equal(y, theirs(x, w, bias))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace:DeprecationWarning")
@each_function
def test_transforms_and_tensors_that_are_more_than_their_memory(ours, theirs, shapes):
    x, w, bias = inputs = tensors(*shapes)

    def uses(function):
        y = function(*inputs)
        checkpointed = [
            torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False).square().sum(),
            function(*inputs).sgn().sum(),  # whose gradient has no memory
        ]
        return [
            torch.vmap(lambda x: function(x, w, bias))(torch.stack([x, -x])),
            torch.jit.trace(function, tuple(inputs), check_trace=False)(-x, w, bias),
            function(torch._neg_view(x), w, bias),
            function(*(each.to("meta") for each in inputs)).shape,
            torch.autograd.grad(y, inputs, torch.stack([y, -y]), is_grads_batched=True),
            [torch.autograd.grad(loss, inputs) for loss in checkpointed],
        ]

    torch.testing.assert_close(uses(ours), uses(theirs))


@each_function
def test_a_backward_pass_notices_a_changed_operand(ours, theirs, shapes):
    x, w, bias = tensors(*shapes)
    y = ours(x, w, bias).relu_()
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_known_geometry_excuses_no_bad_one():
    x, w = tensors((2, 4, 6), (4, 4, 2))
    bridge.conv1d(x, w, stride=[1], groups=1)
    for options in ({"stride": [1.0], "groups": 1}, {"stride": [1], "groups": 1.0}):
        with pytest.raises(pt.SpecError, match=r"1\.0"):
            bridge.conv1d(x, w, **options)


# ---- What a step saves and copies ----


def test_a_frozen_layer_keeps_only_its_weight():
    x, w = tensors((2, 4, 8), (8, 8))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        found = results(lambda x: bridge.linear(x, w.detach()), [x])
    assert saved == [w.shape, found[0].shape]  # the second is the square's
    torch.testing.assert_close(found, results(lambda x: F.linear(x, w), [x]))


@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "w_strides"),
    [
        ("linear", (4, 8), (6, 8), (8, 1)),
        ("linear", (4, 8), (6, 8), (1, 6)),
        ("matmul", (2, 4, 8), (8, 6), (1, 8)),
        ("conv2d", (1, 4, 3, 3), (2, 4, 2, 2), (16, 1, 8, 4)),
        ("conv2d", (1, 4, 3, 3), (2, 4, 1, 1), (4, 1, 4, 4)),
        ("conv2d", (1, 4, 3, 3), (2, 4, 2, 2), (16, 4, 2, 1)),
    ],
)
def test_a_weights_gradient_lies_as_the_weight_does(name, x_shape, w_shape, w_strides):
    x, w = (tensor.detach() for tensor in tensors(x_shape, w_shape))
    x = x.contiguous(memory_format=torch.channels_last) if name == "conv2d" else x
    w = torch.empty_strided(w_shape, w_strides).copy_(w).requires_grad_()
    found = results(getattr(bridge, name), [x, w])
    assert found[1][0].stride() == w_strides
    torch.testing.assert_close(found, results(getattr(F, name, torch.matmul), [x, w]))


# ---- First calls ----


@contextlib.contextmanager
def noted_compiles(fails=lambda count: False):
    """Each distinct source, with the thread that asked for it first. The real compiler remembers them likewise."""
    from pytile.runtime import compilers

    threads, compile_source, lock = {}, compilers.compile_source, threading.Lock()

    def noting(source, *args):
        with lock:
            threads.setdefault(source, threading.current_thread())
            if fails(source):
                raise pt.CompileError("no such luck")
        return compile_source(source, *args)

    with mock.patch.object(compilers, "compile_source", noting):
        yield threads


@pytest.mark.parametrize("wants_data_gradient", [True, False])
@each_function
def test_workers_compile_just_what_the_backward_pass_needs(gpu, ours, theirs, shapes, wants_data_gradient):
    inputs = tensors(*shapes)
    inputs[0].requires_grad_(wants_data_gradient)
    with noted_compiles() as threads:
        y = ours(*inputs)
        with mock.patch("pytile.kernel.choosing.trace_program", side_effect=AssertionError("not foreseen")):
            found = results(lambda *_: y, inputs)
    torch.testing.assert_close(found, results(theirs, inputs))
    assert len(threads) == (4 if wants_data_gradient else 3)  # the result, and the gradients of all three operands
    assert threading.main_thread() not in threads.values()


def test_a_second_length_readies_a_layer_for_every_other(gpu):
    layer = bridge.convert(torch.nn.Linear(8, 8).half())
    with torch.no_grad(), noted_compiles() as compiled:
        for length in (20, 1, 20):  # as in generating from one prompt
            layer(torch.ones(2, length, 8).half())
        assert len(compiled) <= 2
        layer(torch.ones(2, 150, 8).half())
        with mock.patch("pytile.kernel.choosing.bind", side_effect=AssertionError("a first call")):
            for length in (3, 45, 333, 2001):
                x = torch.randn(2, length, 8).half()
                expected = F.linear(x.float(), layer.weight.float(), layer.bias.float())
                torch.testing.assert_close(layer(x).float(), expected, atol=0.01, rtol=0.01)


def test_a_failed_compile_is_raised_by_the_call_that_needs_it(gpu):
    x, w = tensors((2, 4, 6), (4, 4, 2))
    with noted_compiles(fails=lambda source: "conv_backward_weight" in source):
        y = bridge.conv1d(x, w)
        with pytest.raises(pt.CompileError, match="no such luck"):
            torch.autograd.grad(y.square().sum(), w, retain_graph=True)
    torch.testing.assert_close(results(lambda *_: y, [x, w]), results(F.conv1d, [x, w]))


def test_a_call_waits_for_a_compile_that_is_under_way(gpu):
    """So nothing is compiled twice. The worker is held until the backward pass asks for its result."""
    from concurrent.futures import Future

    from pytile.runtime import compilers

    x, w = tensors((2, 4, 6), (4, 4, 2))
    compile_source, exception, is_awaited, order = compilers.compile_source, Future.exception, threading.Event(), []

    def slow(source, *args):
        if "conv_backward_weight" in source:
            if threading.current_thread() is not threading.main_thread():
                assert is_awaited.wait(60)
            order.append(threading.current_thread() is threading.main_thread())
        return compile_source(source, *args)

    with mock.patch.object(compilers, "compile_source", slow):
        y = bridge.conv1d(x.detach(), w)
        with mock.patch.object(Future, "exception", lambda future: is_awaited.set() or exception(future)):
            y.square().sum().backward()
    assert order == [False, True]


def test_no_thread_starts_for_simulated_calls_or_without_a_gradient(request, monkeypatch):
    x, w = tensors((4, 8), (8, 8))
    with mock.patch.object(threading.Thread, "start", side_effect=AssertionError("a thread")):
        results(bridge.linear, [x, w])
        request.getfixturevalue("gpu")
        with monkeypatch.context() as patch:
            patch.setenv("PYTILE_MODE", "sim")
            results(bridge.linear, [x, w])
        assert torch.equal(bridge.linear(x.detach(), w.detach()), x @ w.T)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_workers_of_its_own(gpu):
    import multiprocessing

    x, w = tensors((4, 8), (8, 8))
    bridge.linear(x, w)
    forget_specs()
    child = multiprocessing.get_context("fork").Process(target=bridge.linear, args=(x, w), daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


# ---- Sizes under torch.compile ----


@pt.kernel(
    grid=lambda x: lang.ceil_div(x.shape[0], 8), warps=1, makes={"sums": lambda x: pt.TensorSpec(x.shape[:1], x.dtype)}
)
def row_sums(x, sums: pt.Out):
    top = 8 * lang.block_id(0)
    rows = lang.load_tile(lang.make_tile_window(x, (8, 8), (top, 0)))
    lang.store_tile(lang.make_tile_window(sums, (8,), (top,)), lang.reduce(rows, "sum", 1))


@pytest.fixture(scope="module")
def dynamic_cases():
    gemm = pt.ops.Gemm(epilogue=lambda c, bias, alpha: alpha * c + bias)
    fused = bridge.register("calls::fused", gemm, "(Tensor a, Tensor b, Tensor bias, float alpha) -> Tensor")
    sums = bridge.register("calls::row_sums", row_sums, "(Tensor x) -> Tensor")
    w, bias, taps = (tensor.detach() for tensor in tensors((8, 8), (8,), (4, 1, 2)))

    def built_in(library, x):
        product = torch.einsum if library is F else bridge.einsum
        matmul = torch.matmul if library is F else bridge.matmul
        y = product("ij,jk", matmul(library.linear(x, w, bias), w), w)
        batched, along = library.conv1d(y[:, None], taps), library.conv1d(y.T[:, None], taps, stride=2)
        return batched + along.sum()

    return {
        "gemm": (lambda x: fused(x, w, bias, 2.0), lambda x: 2 * x @ w + bias),
        "kernel": (lambda x: sums(x), lambda x: x.sum(1)),
        "built in": (lambda x: built_in(bridge, x), lambda x: built_in(F, x)),
    }


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("name", ["gemm", "kernel", "built in"])
def test_several_sizes_are_compiled_once(dynamic_cases, name, is_marked):
    from torch._dynamo.testing import CompileCounterWithBackend

    (ours, theirs), counter = dynamic_cases[name], CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=counter, dynamic=None if is_marked else True)
    for rows in (5, 16, 19):
        [x] = tensors((rows, 8))
        x.requires_grad_(name == "built in")
        if is_marked:
            torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), theirs(x))
    assert counter.frame_count == 1


def test_a_registered_op_binds_nothing_when_it_is_warm(gpu):
    op = bridge.register("calls::warm", pt.ops.Gemm(), "(Tensor a, Tensor b, Tensor? out=None) -> Tensor")
    a, b, out = (tensor.detach() for tensor in tensors((4, 8), (8, 8), (4, 8)))
    op(a, b)
    with mock.patch.object(pt.ops.Gemm, "bind_arguments", side_effect=AssertionError("bound")):
        assert torch.equal(op(-a, b), -a @ b)
    with pytest.raises(pt.SpecError, match=r"Tensor\(a!\) out"):  # another form
        op(a, b, out)
