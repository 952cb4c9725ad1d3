"""A real Gemm through the real hip-python, run by test_device.py as cases.py is.

The stand-in loads the real code object, and has the same source run on the CPU with the arguments that it was given.
"""

import ctypes
import os

import numpy as np
import pytest

import pytile as pt
from pytile.runtime.device import get_device
from tests.amd_host import build
from tests.amd_host.device import run
from tests.support import (
    COMP_V3,
    F32,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    f64,
    fp32_steps,
    is_untouched,
    normal,
    operands,
    product,
)

GPU = ctypes.CDLL(os.environ["STAND_IN_LIBRARY"])
LAUNCHED = (ctypes.c_int64 * 7).in_dll(GPU, "launched")
STREAM = 0x7F12_3456_7890
LAUNCH_FAILURE = 719
A, B = operands(70, 88, 104)
entries = {}


def variable(name):
    return ctypes.c_int64.in_dll(GPU, name)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
def run_kernel(name, arguments):
    x, y, z, threads, lds_bytes, _, _ = LAUNCHED
    allocations = np.array((ctypes.c_uint64 * 2 * 256).in_dll(GPU, "allocations"))
    try:
        run(entries[name.decode()], "gfx942", (x, y, z), threads, lds_bytes, arguments, allocations)
    except Exception as error:  # it cannot cross the C frames
        print(repr(error))
        return LAUNCH_FAILURE
    return 0


def planned(spec, *args, **kwargs):
    plan = spec.plan(*args, **kwargs)
    entries.update(build.kernels(plan.source))
    return plan


@pytest.fixture(autouse=True)
def nothing_leaks():
    variable("run_kernel").value = ctypes.cast(run_kernel, ctypes.c_void_p).value
    variable("most_allocations").value = 256
    entries.clear()
    yield
    assert [variable(name).value for name in ("live_allocations", "live_events", "last_error")] == [0, 0, 0]


def test_the_default_gemm_takes_the_devices_target_and_is_right():
    gemm, out = pt.ops.Gemm(), among_sentinels(70, 88)
    plan = planned(gemm, A, B, out=out)
    assert gemm(A, B, out=out, mode="gpu") is out
    assert_product(out, A, B)
    assert_only_wrote(out)
    assert (plan.spec.target, LAUNCHED[:5]) == ("gfx942", [*plan.grid, plan.block, plan.compile().resources.lds_bytes])


def test_scalars_and_arrays_arrive_on_the_callers_stream_and_the_module_is_loaded_once():
    gemm, bias = COMP_V3.replace(epilogue=lambda c, alpha, bias: alpha * c + bias), normal(88, dtype=F32)
    planned(gemm, A, B, alpha=1, bias=bias)
    before, (exact, slack) = variable("modules_loaded").value, product(A, B)
    for alpha, stream in [(0.5, STREAM), (-1, 0)]:
        out = gemm(A, B, alpha=alpha, bias=bias, mode="gpu", stream=stream)
        assert_close(out, alpha * exact + f64(bias), slack + fp32_steps(exact, bias))
        assert LAUNCHED[5] == variable("synchronized_stream").value == stream
    assert variable("modules_loaded").value == before + 1


def test_a_failed_launch_is_an_error_and_the_next_is_right():
    out = among_sentinels(70, 88)
    with pytest.raises(pt.DeviceError, match=r"hipModuleLaunchKernel.* failed with hipErrorLaunchFailure"):
        COMP_V3(A, B, out=out, mode="gpu")  # there is no entry for it yet
    assert is_untouched(out)
    assert_product(planned(COMP_V3, A, B, out=out)(A, B, out=out, mode="gpu"), A, B)


@pytest.mark.parametrize("room", [0, 2])
def test_running_out_of_memory_frees_what_was_allocated(room):
    variable("most_allocations").value = room
    with pytest.raises(pt.DeviceError, match=r"hipMalloc.*hipErrorOutOfMemory"):
        COMP_V3(A, B, out=among_sentinels(70, 88), mode="gpu")


@pytest.mark.parametrize("split_k", [2**15, 2**18], ids=["more than is free", "more than there is"])
def test_a_workspace_that_the_driver_cannot_allocate_is_refused_with_its_size(split_k):
    gemm, out = COMP_V3.replace(split_k=split_k), among_sentinels(70, 88)
    needed = gemm.plan(A, B, out=out).workspace_bytes
    with pytest.raises(pt.SpecError, match=f"workspace of {needed} bytes .* on Stand-in") as caught:
        gemm(A, B, out=out, mode="gpu")
    assert is_untouched(out)
    foretold = caught.value.reasons if needed > get_device().memory_bytes else []
    assert gemm.why_unsupported(A, B, out=out, mode="gpu") == foretold


def test_a_kernel_for_another_target_is_refused():
    with pytest.raises(pt.DeviceError, match="is for gfx90a, but Stand-in is gfx942"):
        COMP_V3.replace(target="gfx90a")(A, B, mode="gpu")
    binary = COMP_V3.plan(A, B, out=among_sentinels(70, 88)).compile().binary
    with pytest.raises(pt.DeviceError, match="hipErrorNoBinaryForGpu"):
        get_device("amd", 1).load(binary, "pytile_gemm", 0)
