"""A plan pins a spec's choices, serves every size of its kind, and refuses another kind."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import Gemm
from pytile.runtime.device import find_device
from tests.support import BF16, COMP_V3, F16, among_sentinels, assert_product, is_untouched, normal, operands

PADDED = COMP_V3.replace(traits=pt.TileGemmTraits(pad_m=True, pad_n=True, pad_k=True), target="gfx942")


def test_one_plan_serves_many_sizes():
    plan = PADDED.plan(pt.TensorSpec((4096, 4096), F16), pt.TensorSpec((4096, 4096), F16))
    assert (plan.grid, plan.block) == ((64 * 64, 1, 1), 256)
    for m, n, k in [(1, 8, 8), (70, 136, 40)]:
        a, b = normal(m, k), normal(k, n)
        assert_product(plan(a, b), a, b)


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (normal(64, 72)[:, 1:65], normal(64, 64), "a starts on a multiple of 2 bytes, not 16"),
        (normal(64, 65)[:, :64], normal(64, 64), "a has the stride 65 along m"),
        (normal(64, 64), normal(64, 64).T, "b has the stride 1 along k"),
        (normal(64, 64, dtype=BF16), normal(64, 64, dtype=BF16), "a is bfloat16"),
    ],
    ids=["address", "pitch", "layout", "dtype"],
)
def test_a_plan_refuses_another_kind_and_the_spec_serves_it(a, b, reason):
    with pytest.raises(pt.SpecError, match=reason):
        PADDED.plan(normal(64, 64), normal(64, 64))(a, b)
    assert_product(PADDED(a, b), a, b)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_plans_spec_pins_every_choice_and_can_be_pasted(target):
    a, b = pt.TensorSpec((3000, 1000), F16), pt.TensorSpec((1000, 5000), F16)
    plan = Gemm(target=target).plan(a, b)
    pasted = eval(repr(plan.spec), vars(pt) | {"Gemm": Gemm})
    assert pasted == plan.spec == pasted.plan(a, b).spec
    assert pasted.plan(a, b).source == plan.source
    assert "x".join(map(str, plan.spec.shape.block_tile)) in plan.name


def test_a_tensor_spec_holds_no_data():
    with pytest.raises(pt.SpecError, match="only `plan` takes one"):
        PADDED(pt.TensorSpec((8, 8), F16), normal(8, 8))


@pytest.mark.skipif(find_device() is not None, reason="there is a GPU")
def test_without_a_gpu_a_launch_says_what_to_install():
    out = among_sentinels(8, 8)
    for launch in (lambda *args: Gemm()(*args, out=out, mode="gpu"), lambda *args: pt.benchmark(Gemm(), *args)):
        with pytest.raises(pt.DeviceError, match=r"(?s)needs none.*install"):
            launch(*operands(8, 8, 8))
    assert is_untouched(out)


@pytest.mark.gpu
def test_benchmark_times_host_arrays_and_leaves_them_alone():
    out = among_sentinels(256, 256)
    timing = pt.benchmark(Gemm(), *operands(256, 256, 256), out=out)
    assert 0 < timing.fastest <= timing.seconds <= timing.slowest
    assert is_untouched(out)


@pytest.mark.gpu
def test_torch_tensors_give_a_torch_tensor():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(np.ascontiguousarray(x)).cuda() for x in operands(200, 136, 72))
    e = Gemm()(a, b)
    assert (e.device, e.dtype) == (a.device, a.dtype)
    assert_product(e, a, b)
    assert torch.equal(Gemm().plan(a, b)(a, b), e)
    assert_product(Gemm()(a, b, mode="sim"), a, b)
    assert pt.benchmark(Gemm(), a, b).seconds > 0
