"""Faults of the compilers for AMD. The source is right in each, so only the assembly shows them."""

import itertools
import re

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm


def half(*shape):
    return np.empty(shape, "float16")


def compiled(monkeypatch, compiler, plan):
    monkeypatch.setenv("PYTILE_COMPILER", compiler)
    try:
        return plan.compile()
    except pt.CompileError as error:
        if "No compiler" not in str(error):
            raise
        pytest.skip(f"needs {compiler}: {' '.join(str(error).split())}")


def instructions(assembly):
    """Each one as its name followed by its operands."""
    return [line.replace(",", " ").split() for line in re.findall(r"^\s+([a-z]+_\w+[^;\n]*)", assembly, re.M)]


def registers(operand):
    match = re.fullmatch(r"([va])\[?(\d+):?(\d*)\]?", operand)
    return {(match[1], n) for n in range(int(match[2]), int(match[3] or match[2]) + 1)} if match else set()


def test_lds_writes_stay_before_their_barrier(monkeypatch):
    """Given sched_group_barrier hints, LLVM 19 turns CompV3's `|WWWWW|RR` into `|WW|RRWWW`, and the product is wrong.

    | is a barrier, W an LDS write and R an LDS read. CompV3 has one LDS buffer, so a barrier must part R from W.
    """
    plan = Gemm(target="gfx942", pipeline=pt.GemmPipelineCompV3()).plan(half(67, 131), half(131, 93))
    kernel = compiled(monkeypatch, "hiprtc", plan)
    if not kernel.compiler.startswith("hiprtc 6."):
        pytest.skip(f"needs the hiprtc of ROCm 6, not {kernel.compiler}; set ROCM_PATH to ROCm 6.3")
    marks = {"s_barrier": "|", "ds_write": "W", "ds_read": "R", ".LBB": " "}  # a space starts a basic block
    order = "".join(marks[m] for m in re.findall(r"^\s*(s_barrier|ds_write|ds_read|\.LBB)", kernel.assembly, re.M))
    assert "W|R" in order
    assert "RW" not in order and "WR" not in order, order


@pytest.mark.parametrize("compiler, target, fused", [("hiprtc", "gfx942", False), ("zig", "gfx950", True)])
def test_a_wide_store_keeps_its_data_for_a_wait_state(monkeypatch, compiler, target, fused):
    """On gfx942 and gfx950, a buffer store of over 8 bytes goes wrong if the next VALU overwrites its data.

    LLVM leaves out the wait state when the store's soffset is an SGPR (llvm/llvm-project pull request 197267).
    """
    a = half(4096, 4096)
    if fused:
        plan = Gemm(target=target, epilogue=lambda c, bias: lang.relu(c + bias)).plan(a, a.T, bias=half(4096))
    else:
        plan = Gemm(target=target).plan(a, a.T)
    code = instructions(compiled(monkeypatch, compiler, plan).assembly)
    assert any("_store_" in name for name, *_ in code)
    hazards = [
        f"{' '.join(store)}; {' '.join(then)}"
        for store, then in itertools.pairwise(code)
        if store[0] in ("buffer_store_dwordx3", "buffer_store_dwordx4")
        and then[0].startswith("v_")
        and any(registers(store[1]) & registers(written) for written in then[1:2])
    ]
    assert not hazards


def test_an_exchange_between_lanes_stays_out_of_the_branch_that_uses_it(monkeypatch):
    """LLVM 19 sinks the last step of a warp's sum to where lane 0 stores it, and lane 16 is inactive there."""
    plan = pt.ops.RmsNorm(target="gfx1100").plan(half(19, 1000))
    names = [name for name, *_ in instructions(compiled(monkeypatch, "hiprtc", plan).assembly)]
    first_step = next(index for index, name in enumerate(names) if name.endswith("_dpp"))
    between = names[first_step : names.index("v_permlanex16_b32")]
    assert not [name for name in between if "saveexec" in name or name.startswith("v_cmpx")]
