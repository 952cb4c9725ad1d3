"""What AMD's real compilers make of real kernels, and that it relies on nothing unconfirmed."""

import re

import attrs
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import Gemm
from pytile.runtime.compilers import compile_source, find_compiler
from pytile.targets import TARGETS
from tests.amd_host.kernels import through_lds
from tests.support import BF16, COMP_V3, F16, F32

AMD = [name for name, target in TARGETS.items() if target.vendor == "amd"]
RAGGED = pt.TensorSpec((1000, 1000), F16)


@pytest.fixture(params=["zig", "hiprtc"])
def compiled(request, monkeypatch):
    """Compiles a spec with one compiler, or skips if that cannot serve the target."""
    monkeypatch.setenv("PYTILE_COMPILER", request.param)

    def compiled(spec, target, *args, **kwargs):
        try:
            find_compiler(TARGETS[target])
        except pt.CompileError as error:
            pytest.skip(str(error))
        kernel = spec.replace(target=target).plan(*args, **kwargs).compile()
        assert kernel.compiler.startswith(request.param)
        return kernel

    return compiled


def atomics(kernel):
    return set(re.findall(r"^\s+(\w+_atomic_\w+)", kernel.assembly, re.M))


def with_store(op):
    chain = ep.CastAndStoreToLdsOp() >> ep.LoadFromLdsOp() >> ep.StoreOp(op) >> ep.MoveWindowsOp()
    return Gemm(shape=pt.TileGemmShape((16, 16, 16), (1, 1, 1), (16, 16, 16)), epilogue=chain)


@pytest.mark.slow
@pytest.mark.parametrize("target", AMD)
def test_the_default_gemm_uses_matrix_instructions_and_does_not_spill(compiled, target):
    kernel = compiled(Gemm(), target, RAGGED, RAGGED)
    assert kernel.binary.startswith(b"\x7fELF") and kernel.resources.spills == 0
    assert ("v_mfma_f32" if target.startswith("gfx9") else "v_wmma_f32") in kernel.assembly
    assert "buffer_load" in kernel.assembly and "buffer_store" in kernel.assembly


@pytest.mark.parametrize("compiled", ["hiprtc"], indirect=True)
def test_a_gate_on_the_largest_tile_does_not_spill(compiled):
    gate = Gemm(epilogue=ep.GatedEpilogue(lambda gate, up: pt.lang.silu(gate) * up))
    kernel = compiled(gate, "gfx942", pt.TensorSpec((8192, 4096), BF16), pt.TensorSpec((4096, 22016), BF16))
    assert kernel.resources.spills == 0 and kernel.resources.registers > 256


def test_the_largest_tile_of_float8_does_not_spill(compiled):
    a, b = (pt.TensorSpec((8192, 8192), "float8_e4m3fn", strides) for strides in ((8192, 1), (1, 8192)))
    assert compiled(Gemm(), "gfx950", a, b).resources.spills == 0


def test_a_float_add_is_a_compare_and_swap_loop_on_gfx90a(compiled):
    kernel = compiled(with_store("atomic_add"), "gfx90a", RAGGED, RAGGED, out=pt.TensorSpec((1000, 1000), F32))
    assert atomics(kernel) == {"global_atomic_cmpswap"}


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("gfx90a", F16, "cmpswap"),
        ("gfx942", F16, "pk_add_f16"),
        ("gfx950", BF16, "pk_add_bf16"),
        ("gfx1201", BF16, "pk_add_bf16"),
    ],
    ids=str,
)
def test_16_bit_floats_are_added_in_pairs_where_that_is_confirmed(compiled, target, dtype, instruction):
    kernel = compiled(with_store("atomic_add"), target, RAGGED, RAGGED, out=pt.TensorSpec((1000, 1000), dtype))
    assert atomics(kernel) == {f"global_atomic_{instruction}"}


@pytest.mark.parametrize("target", ["gfx90a", "gfx950"])
def test_copies_to_lds_are_buffer_loads(compiled, target):
    assembly = compiled(through_lds, target, pt.TensorSpec((32, 64), F32)).assembly
    assert re.search(r"buffer_load_dword.* lds", assembly) and "global_load_lds" not in assembly


@pytest.mark.parametrize(("rows", "buffered"), [(2**15, True), (2**15 + 1, False)])
def test_an_array_that_would_pass_a_buffers_end_is_read_without_one(rows, buffered):
    """A buffer spans 1 GiB, so no vector can straddle its end."""
    a, b = pt.TensorSpec((rows, 2**14 - 8), F16, (2**14, 1)), pt.TensorSpec((2**14 - 8, 64), F16)
    assert ("pt_load_buffer<16>(a_ptr" in COMP_V3.replace(target="gfx942").plan(a, b).source) == buffered


@pytest.fixture
def old_hiprtc(monkeypatch):
    monkeypatch.delenv("PYTILE_COMPILER", raising=False)
    try:
        compiler = find_compiler(TARGETS["gfx942"])
    except pt.CompileError as error:
        pytest.skip(str(error))
    if not compiler.name.startswith("hiprtc 6"):
        pytest.skip("needs ROCm 6's hiprtc")
    return compiler


def test_gfx950_passes_over_a_hiprtc_that_it_would_crash(old_hiprtc, compiles):
    compiles("gfx950")
    kernel = COMP_V3.replace(target="gfx950").plan(RAGGED, RAGGED).compile()
    assert kernel.compiler.startswith(("clang", "zig")) and "gfx950" in kernel.assembly


def test_an_unknown_architecture_is_an_error_and_no_crash(old_hiprtc):
    source = 'extern "C" __attribute__((global)) void idle() {}'
    with pytest.raises(pt.SpecError, match="gfx9999"):
        Gemm(target="gfx9999")
    with pytest.raises(pt.CompileError, match="gfx9999"):
        compile_source(source, attrs.evolve(TARGETS["gfx942"], name="gfx9999"))
    with pytest.raises(pt.CompileError, match=r"hiprtc 6.*gfx9999"):
        attrs.evolve(old_hiprtc, flags=("--offload-arch=gfx9999",)).compile(source)
