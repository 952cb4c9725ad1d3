"""The machine gives each builtin its meaning, and catches what it claims to."""

import ctypes
import re

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.amd_host import build
from tests.amd_host.device import HostDevice, run
from tests.amd_host.kernels import through_lds
from tests.support import COMP_V3, F32, Where, normal, operands

_PRELUDE = """
#define lds ((int*)pt_lds_bytes)
#define thread int(__builtin_amdgcn_workitem_id_x())
#define flags (out[0] == 1201 ? 0x31004000 : 0x00020000)
#define buffer(bytes) __builtin_amdgcn_make_buffer_rsrc(out, 0, bytes, flags)
#define words host::int4{int(long(out)), int(long(out) >> 32), 512, flags}
#define copy(to, offset) pt_buffer_to_lds(words, to, 4, offset, 0, 0, 0)
"""
_KERNELS = {
    "reverse": "lds[thread] = thread; __builtin_amdgcn_s_barrier(); out[thread] = lds[127 - thread];",
    "race": "lds[thread] = thread; out[thread] = lds[127 - thread];",
    "stale": "out[thread] = lds[thread]; lds[thread] = 7;",
    "permute": "out[thread] = __builtin_amdgcn_ds_bpermute(4 * (thread ^ 5), thread);",
    "masked": "out[thread] = __builtin_amdgcn_raw_buffer_load_b32(buffer(256), 4 * thread, 0, 0);",
    "copies": """int* to = lds + thread / 64 * 128; copy(to, 4 * thread); copy(to + 64, 4 * thread);
        __builtin_amdgcn_s_waitcnt(0x0f71); out[thread] = to[thread % 64 + thread % 2 * 64];""",
    "half_barrier": "if (thread < 64) __builtin_amdgcn_s_barrier();",
    "not_uniform": "out[0] = __builtin_amdgcn_readfirstlane(thread / 2);",
    "half_mfma": "if (thread < 9) __builtin_amdgcn_mfma_f32_16x16x4f32(0, 0, {}, 0, 0, 0);",
    "foreign_mfma": "__builtin_amdgcn_mfma_i32_16x16x16i8(0, 0, {}, 0, 0, 0);",
    "straddle": "__builtin_amdgcn_raw_buffer_load_b128(buffer(24), 16, 0, 0);",
    "stray": "__builtin_amdgcn_raw_buffer_load_b32(buffer(1024), 512, 0, 0);",
    "beyond_lds": "lds[256] = 0;",
    "null": "*(volatile int*)long(out[0]) = 0;",
}
# For each instruction, a target that lacks it, and a call.
_LACKED = {
    "v_cvt_pk_fp8_f32": ("gfx90a", "__builtin_amdgcn_cvt_pk_fp8_f32(1, 2, 0, false);"),
    "v_cvt_pk_f32_bf8": ("gfx1100", "__builtin_amdgcn_cvt_pk_f32_bf8(0, false);"),
    "v_cvt_pk_bf16_f32": ("gfx942", "__builtin_convertvector(host::float2{}, host::V<__bf16, 2>);"),
    "v_cvt_scalef32_pk": ("gfx1201", "__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(0, 1, false);"),
    "row_xmask": ("gfx942", "__builtin_amdgcn_update_dpp(0, 0, 0x164, 15, 15, true);"),
    "v_permlanex16_b32": ("gfx950", "__builtin_amdgcn_permlanex16(0, 0, 0, 0, false, false);"),
    "v_permlane_swap": ("gfx942", "__builtin_amdgcn_permlane32_swap(0, 0, false, false);"),
    "global_load_tr": ("gfx1100", "__builtin_amdgcn_global_load_tr_b128_v8i16(out);"),
    "global_atomic_pk_add_f16": ("gfx1100", "__builtin_amdgcn_global_atomic_fadd_v2f16(out, {});"),
    "global_atomic_pk_add_bf16": ("gfx90a", "__builtin_amdgcn_global_atomic_fadd_v2bf16(out, {});"),
}
_KERNELS |= {name: call for name, (_, call) in _LACKED.items()}


def launch(name, target="gfx942", blocks=1, first=0):
    """Two waves of 64, 1024 bytes of LDS, and an array that counts up from `first`."""
    kernels = (f'extern "C" PT_KERNEL(128, 1) void {n}(int* out) {{ {body} }}\n' for n, body in _KERNELS.items())
    out = np.arange(first, first + 128, dtype=np.int32)
    address = ctypes.c_void_p(out.ctypes.data)
    arguments = ctypes.c_void_p(ctypes.addressof(address))
    kernel, span = build.kernels(_PRELUDE + "".join(kernels))[name], (address.value, address.value + out.nbytes)
    run(kernel, target, (blocks, 1, 1), 128, 1024, ctypes.addressof(arguments), [span])
    return out.tolist()


def test_a_wave_sees_anothers_writes_only_after_a_barrier():
    assert launch("reverse") == list(range(127, -1, -1))
    assert launch("race")[:64] == [-1] * 64


def test_each_block_starts_with_spoilt_lds():
    assert launch("stale", blocks=2) == [-1] * 128


def test_lanes_read_one_another():
    assert launch("permute") == [thread ^ 5 for thread in range(128)]


def test_a_load_beyond_a_buffer_gives_zero():
    assert launch("masked") == [*range(64), *[0] * 64]
    assert launch("masked", "gfx1201", first=1201) == [*range(1201, 1265), *[0] * 64]


@pytest.mark.parametrize(("instruction", "target"), [(name, target) for name, (target, _) in _LACKED.items()])
def test_an_instruction_that_the_target_lacks_is_an_error(instruction, target):
    with pytest.raises(pt.DeviceError, match=f"has no {instruction}"):
        launch(instruction, target)


def test_a_wait_lands_only_the_older_copies():
    assert launch("copies") == [-1 if thread % 2 else thread for thread in range(128)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("half_barrier", "only 64 of 128 threads reach a barrier"),
        ("not_uniform", "differs between lanes: 0 and 1"),
        ("half_mfma", "lane 9 does not reach mfma_f32_16x16x4f32"),
        ("foreign_mfma", "has no mfma_i32_16x16x16i8"),
        ("straddle", "straddle a buffer's end"),
        ("stray", "outside every allocation"),
        ("beyond_lds", "wrote byte 1024 of LDS"),
        ("null", "a bad address"),
    ],
)
def test_a_fault_is_an_error_and_the_next_launch_is_right(name, message):
    with pytest.raises(pt.DeviceError, match=message):
        launch(name)
    assert launch("reverse")[0] == 127


def test_a_gemm_without_its_barriers_fails(monkeypatch):
    kernels = build.kernels
    monkeypatch.setattr(build, "kernels", lambda source: kernels(source.replace("  pt_block_sync();", "")))
    device = HostDevice("gfx942", 2)
    with device.installed():
        assert np.isnan(COMP_V3.replace(target="gfx942")(*operands(64, 64, 64), mode="gpu")).any()


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_copies_to_lds_are_right_and_fail_if_a_wait_is_one_short(target, monkeypatch):
    x, kernels = normal(27, 60, dtype=F32), build.kernels
    assert np.array_equal(Where(f"host:{target}")(through_lds, x), x)

    def one_short(source):
        return kernels(re.sub(r"(?<=pt_copy_wait<)[1-9]\d*", lambda count: f"{count[0]} + 1", source))

    monkeypatch.setattr(build, "kernels", one_short)
    with HostDevice(target, 2).installed():
        assert np.isnan(through_lds.replace(target=target)(x, mode="gpu")).any()


def test_each_axis_of_the_grid_and_each_kind_of_argument_arrives():
    @pt.kernel(grid=(2, 3, 4), warps=1)
    def label(out: pt.Out, scale, shift: int):
        x, y, z = (lang.block_id(axis) for axis in range(3))
        window = lang.make_tile_window(out, (1, 1), (3 * x + y, z + shift))
        lang.store_tile(window, scale * (100 * x + 10 * y + z))

    out, (x, y, z) = np.zeros((6, 3), F32), np.indices((2, 3, 3)).reshape(3, 6, 3)
    assert np.array_equal(Where("host:gfx1100")(label, out, 0.5, -1), 0.5 * (100 * x + 10 * y + z + 1))
