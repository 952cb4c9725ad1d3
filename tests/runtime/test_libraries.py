"""PyTorch's, CuPy's and JAX's arrays, and any others that offer DLPack."""

import os
import subprocess
import sys

import numpy as np
import pytest

import pytile as pt
from pytile.ops import Gemm, Permute
from tests.support import BF16, COMP_V3, advised, assert_product, normal, refusal

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
A, B = normal(40, 64), normal(64, 48)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Foreign:
    """An array of a library that pytile has never heard of."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __dlpack__(self):
        """The class has to show that it has one."""


def test_importing_loads_no_array_library_no_driver_and_nothing_slow():
    script = "import sys, pytile; pytile.ops.Gemm(); print(*sys.modules, open('/proc/self/maps').read())"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "cupy", "jax", "hip", "cuda.bindings", "mako", "matplotlib"} & set(loaded.split())
    assert "libcuda" not in loaded and "libamdhip64" not in loaded


@on_each_device
def test_torch_in_and_out_without_copies(torch, device):
    a, b = (torch.from_numpy(x).to(device, torch.bfloat16) for x in (A, B))
    e, whole = Gemm()(a, b), torch.zeros(48, 80, dtype=torch.bfloat16, device=device)
    assert (type(e), e.dtype, e.device) == (torch.Tensor, torch.bfloat16, a.device)
    assert_product(e, a, b)
    Gemm()(a, b, out=whole.T[::2])
    assert_product(whole.T[::2], a, b)
    assert not whole.T[1::2].any()


@on_each_device
def test_a_sign_or_a_gradient_is_never_dropped(torch, device):
    b = torch.from_numpy(B).to(device, torch.float32)
    negated = torch.view_as_complex(torch.randn(40, 64, 2, device=device)).conj().imag
    for a, reason in ((negated, "negated view"), (negated.clone().requires_grad_(), "requires a gradient")):
        converted = advised(refusal(Gemm(), reason, a, b), r"(?<=pass )a\.", a=a)
        assert_product(Gemm()(converted, b), a.detach(), b)


@on_each_device
def test_autograd_notices_that_a_saved_tensor_was_overwritten(torch, device):
    a, b = (torch.from_numpy(x).to(device) for x in (A, B))
    weight, saved = torch.ones(40, 48, device=device, requires_grad=True), (a @ b).float()
    loss = (weight * saved).sum()
    Gemm()(a, b, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_plain_memory_are_refused(torch):
    b = torch.from_numpy(B)
    refusal(Gemm(), "a is not a dense tensor", torch.from_numpy(A).to_sparse(), b)
    refusal(Gemm(), "it is on meta", torch.from_numpy(A).to("meta"), b)


@pytest.mark.gpu
def test_host_and_device_arrays_do_not_mix(torch):
    a, b = (torch.from_numpy(x).cuda() for x in (A, B))
    refusal(Gemm(), "b is on the host.*move all the arrays to one device", a, B)
    with pytest.raises(pt.SpecError, match="the arrays are on the host, not GPU 0"):
        Gemm().plan(a, b)(A, B)


@pytest.mark.gpu
def test_cupy_on_its_current_stream(torch):
    cupy = pytest.importorskip("cupy")
    gemm, a, b = Gemm(split_k=2), cupy.zeros_like(cupy.asarray(A)), cupy.asarray(B)
    source, _ = cupy.asarray(A), gemm(a, b)
    a[...] = 0 * source
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(1 << 28)
        a[...] = source
        e = gemm(a, b)
        assert isinstance(e, cupy.ndarray)
        assert_product(e.get(), A, B)
    assert_product(gemm(a[::-1], b).get(), A[::-1], B)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax_in_and_out(platform):
    jax = pytest.importorskip("jax")
    if platform == "gpu" and jax.default_backend() == "cpu":
        pytest.skip("needs a JAX for the GPU")
    a, b = (jax.device_put(x.astype(BF16), jax.devices(platform)[0]) for x in (A, B))
    gemm = COMP_V3.replace(split_k=2)
    results = [gemm(a * scale, b) for scale in (1, 2, 4, 8)]  # the operands are dropped at once
    for scale, e in zip((1, 2, 4, 8), results):
        assert isinstance(e, jax.Array) and e.device == a.device
        assert_product(np.asarray(e / scale), np.asarray(a), np.asarray(b))
    assert np.array_equal(Permute((1, 0))(a), A.astype(BF16).T)
    refusal(gemm, "out is read-only", a, b, out=results[0])
    with pytest.raises(pt.SpecError, match=r"^a "):
        jax.jit(lambda x: gemm(x, b))(a)


@pytest.mark.parametrize(("device_type", "stream"), [(1, None), (2, 1), (10, 0)], ids=["cpu", "cuda", "rocm"])
def test_jax_is_given_a_stream_whenever_a_gpus_array_is_looked_at(monkeypatch, device_type, stream):
    """Without one, it makes the host wait."""
    a = pytest.importorskip("jax").numpy.asarray(A, device=sys.modules["jax"].devices("cpu")[0])
    export, streams = type(a).__dlpack__, []
    monkeypatch.setattr(type(a), "__dlpack_device__", lambda self: (device_type, 0))
    monkeypatch.setattr(type(a), "__dlpack__", lambda self, stream, **_: streams.append(stream) or export(self))
    Gemm().plan(a, B)
    assert streams == [stream]


@pytest.mark.gpu
def test_a_jax_call_returns_while_its_operand_is_still_being_computed():
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("needs a JAX for the GPU")

    @jax.jit
    def slowly(x, identity):
        for _ in range(40):  # about a second on an H100
            x = jax.numpy.matmul(x, identity, precision="highest")
        return x, x[:40, :64].astype("float16")

    gpu, whole = jax.devices("gpu")[0], np.zeros((8192, 8192), np.float32)
    whole[:40, :64] = A
    x, identity, b = jax.block_until_ready(jax.device_put([whole, np.eye(8192, dtype=np.float32), B], gpu))
    gemm = COMP_V3.replace(split_k=2)  # so that there is a workspace too
    for scale in (1, 2, 4):  # the first round compiles and loads
        _, a = slowly(scale * x, identity)
        doubled = 2 * gemm(a, b)
        assert scale == 1 or not a.is_ready()
        del a
        assert_product(np.asarray(doubled), 2 * scale * A, B)


@on_each_device
def test_anything_with_dlpack(torch, device):
    a, b = (torch.from_numpy(x).to(device) for x in (A, B.T.copy()))
    out = torch.zeros(40, 48, device=device)
    wrapped = Foreign(out)
    assert Gemm()(Foreign(a), Foreign(b.T), out=wrapped) is wrapped
    assert_product(out, A, B)
    assert_product(Gemm()(a, Foreign(b.T)), A, B)
    with pytest.raises(pt.SpecError, match="cannot be made by the array API; pass out="):
        Gemm()(Foreign(a), b.T)


def test_dlpacks_read_only_flag_is_obeyed():
    out = np.zeros((40, 48), np.float16)
    out.flags.writeable = False
    refusal(Gemm(), "out is read-only", A, B, out=Foreign(out))


@pytest.mark.gpu
def test_a_repeated_call_notices_all_that_has_changed(torch, monkeypatch):
    """The arrays stay at their addresses, which is what lets a call take the short way."""
    a, b = (torch.from_numpy(normal(64, 64, seed=seed)).cuda() for seed in (1, 2))
    scale, out = [1], torch.empty(64, 64, device="cuda", dtype=torch.float16)
    gemm = Gemm(split_k=2, epilogue=lambda c, alpha: alpha * scale[0] * c)

    def check(a, b, alpha=1, **kwargs):
        results = [gemm(a, b, alpha=alpha, **kwargs) for _ in range(3)]
        assert len({result.data_ptr() for result in results}) == (3 if kwargs.get("out") is None else 1)
        for result in results:
            assert_product(result, alpha * scale[0] * a.detach().double(), b)

    for arguments in [(a, b), (a.T, b), (b, a), (a[:32], b), (a, b, 2), (a, b, -0.5)]:
        check(*arguments)
    check(a.view(torch.bfloat16).copy_(b), a.view(torch.bfloat16))
    check(a.copy_(b.flip(0)), b, out=None)
    check(a, b, out=out)
    assert out._version == 3
    scale[0] = 4
    check(a, b)
    refusal(gemm, "negated view", a._neg_view(), b, alpha=1)
    with torch.no_grad():
        check(a.requires_grad_(), b)
    refusal(gemm, "requires a gradient", a, b, alpha=1)
    monkeypatch.setenv("PYTILE_MODE", "simulate")
    refusal(gemm, "is not a mode", a.detach(), b, alpha=1)
