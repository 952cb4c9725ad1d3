"""The selftest's cases, its tolerance, and PyTorch's side of its timings."""

import numpy as np
import pytest

import pytile as pt
from pytile import ops
from pytile.selftest import steps
from pytile.selftest.case import FP32_SLACK, Inputs
from pytile.selftest.cases.catalogue import all_cases
from pytile.selftest.errors import worst_error
from pytile.targets import get_target
from tests.support import BF16, F16, normal

GFX942 = get_target("gfx942")
CASES = {case.name: case for case in all_cases(GFX942)}


@pytest.fixture(scope="module")
def calls():
    """A backward case gets its forward results from the reference here, and not from a GPU."""

    def referred(spec, *args, mode, **kwargs):
        return spec.reference(*args, **kwargs).astype(args[0].dtype)

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(pt.KernelSpec, "__call__", referred)
        patch.setattr("pytile.selftest.cases.products.tiled_as_for", lambda spec, a, b: spec)  # tracing is slow
        patch.setattr("pytile.selftest.cases.quantized.tiled_as_for", lambda spec, a, b: spec)
        return {name: case.make(Inputs(name, GFX942, is_large=False)) for name, case in CASES.items()}


def test_every_operator_its_backward_pass_and_every_pipeline_has_a_case(calls):
    assert len(CASES) == len(all_cases(GFX942))
    checked = {type(call.spec) for call in calls.values()}
    timed = {type(calls[name].spec) for name, case in CASES.items() if case.is_timed}
    assert {getattr(ops, name) for name in ops.__all__} <= timed
    assert {type(call.spec.backward()) for call in calls.values() if hasattr(call.spec, "backward")} <= checked
    pipelines = {type(call.spec.pipeline).__name__ for call in calls.values() if type(call.spec) is ops.Gemm}
    exported = {name for name in pt.__all__ if name.startswith("GemmPipeline")}
    assert exported - pipelines == {"GemmPipeline", "GemmPipelineMixedInput"}  # Hopper's default for quantized weights


def test_no_case_would_pass_with_its_largest_element_a_fifth_off(calls):
    for name, call in calls.items():
        with np.errstate(all="ignore"):
            expected = steps.as_list(call.expected())[0]
            result = expected.astype(np.float32)
        result.flat[np.argmax(np.nan_to_num(abs(result), posinf=0))] *= 0.8
        assert worst_error("x", result, expected, call.slack).share > 1, name


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_the_bound_allows_one_rounding_to_nearest_and_no_truncation_or_lost_term(dtype):
    a, b = normal(40, 336).astype(float), normal(336, 40).astype(float)
    rounded = (a @ b).astype(dtype)
    truncated = (rounded.view(np.uint16) - (abs(rounded.astype(float)) > abs(a @ b))).astype(np.uint16).view(dtype)
    assert not worst_error("x", rounded, a @ b, FP32_SLACK).fault
    assert worst_error("x", truncated, a @ b, FP32_SLACK).fault
    assert worst_error("x", (a[:, 1:] @ b[1:]).astype(dtype), a @ b, FP32_SLACK).fault


@pytest.mark.parametrize(
    ("result", "expected", "is_right"),
    [
        (np.float32([np.nan, np.inf, 1]), [np.nan, np.inf, 1], True),
        (np.float32([np.nan, 1]), [0.0, 1], False),
        (np.float32([0, 1]), [np.nan, 1], False),
        (np.float32([3e38, 1]), [np.inf, 1], False),
        (np.float32([1, 1]), [[1.0, 1]], False),
        (np.int32([10**6 + 1]), [10**6], False),
        (np.int8([3, 4]), [3.5, 3.5], True),
        (np.int8([3]), [3.6], False),
    ],
)
def test_special_values_shapes_and_integers(result, expected, is_right):
    assert (not worst_error("x", result, np.array(expected), FP32_SLACK).fault) == is_right


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.peer not in (None, "float8_matmul")])
def test_pytorch_is_timed_on_the_same_work(calls, name):
    pytest.importorskip("torch")
    from pytile.selftest import peers

    call = calls[name]
    args = [peers.as_tensor(value, "cpu") for value in call.args]
    kwargs = {keyword: peers.as_tensor(value, "cpu") for keyword, value in call.kwargs.items()}
    theirs = getattr(peers, CASES[name].peer)(call.spec, *args, **kwargs)()
    first = (theirs[0] if isinstance(theirs, tuple) else theirs).detach().double().numpy()
    assert not worst_error(name, first, steps.as_list(call.expected())[0], 0.05).fault
