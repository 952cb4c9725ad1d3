import logging
import os
import pickle
import shutil
import subprocess
import sys

import attrs
import pytest

import pytile as pt
from pytile.core.errors import CompileError
from pytile.runtime.compilers import compile_source, find_compiler
from pytile.runtime.libraries import package_dir, rocm_library
from pytile.targets import TARGETS

pytestmark = pytest.mark.usefixtures("cold_cache")

PRELUDE = """
#ifdef __AMDGCN__
#define KERNEL extern "C" __attribute__((global))
#define SHARED __attribute__((shared))
#define THREAD __builtin_amdgcn_workitem_id_x()
#else
#define KERNEL extern "C" __global__
#define SHARED __shared__
#define THREAD threadIdx.x
#endif
"""
TINY = PRELUDE + "KERNEL void twice(float* x) { x[THREAD] *= 2; }  // \N{GREEK SMALL LETTER BETA}\n"
HUNGRY = """
KERNEL void hungry(float* x, int* i) {
  SHARED volatile float lds[256];
  volatile float stack[300];
  stack[i[0]] = lds[i[1]], lds[i[2]] = x[0], x[1] = stack[i[3]];
}
"""
EACH_COMPILER = [("zig", "gfx942"), ("hiprtc", "gfx942"), ("nvrtc", "sm_90")]


@pytest.fixture
def use(monkeypatch):
    def use(compiler, target):
        if compiler == "hiprtc" and "ROCM_PATH" not in os.environ:
            pytest.skip("needs ROCM_PATH")
        if compiler != "nvrtc":
            monkeypatch.setenv("PYTILE_COMPILER", compiler)
        try:
            find_compiler(TARGETS[target])
        except CompileError as error:
            pytest.skip(str(error))
        return TARGETS[target]

    return use


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """A PATH and a ROCm directory with nothing in them."""
    for name in ("bin", "lib"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "_rocm_sdk_core", None)
    monkeypatch.setitem(sys.modules, "torch", None)
    return tmp_path


def install_clang(root, version, linker=True):
    """Lays out a system clang whose work the ziglang wheel does."""
    pytest.importorskip("ziglang")
    (root / "lib" / "clang" / str(version)).mkdir(parents=True)
    for tool in ("clang", "ld.lld") if linker else ("clang",):
        (root / "bin" / tool).write_text(f'#!/bin/sh\nexec "{package_dir("ziglang") / "zig"}" {tool} "$@"\n')
        (root / "bin" / tool).chmod(0o755)


@pytest.mark.parametrize(
    ("compiler", "target"),
    [("zig" if target.vendor == "amd" else "nvrtc", name) for name, target in TARGETS.items()] + [("hiprtc", "gfx942")],
)
def test_a_tiny_kernel_compiles(use, compiler, target):
    kernel = compile_source(TINY, use(compiler, target))
    assert kernel.binary.startswith(b"\x7fELF") and b"twice" in kernel.binary
    assert kernel.compiler.startswith(f"{compiler} ")
    assert 0 < kernel.resources.registers < 32 and attrs.astuple(kernel.resources)[1:] == (0, 0)
    assert {"sm_90": "sm_90a"}.get(target, target) in kernel.assembly
    assert ("st.global" if compiler == "nvrtc" else "s_endpgm") in kernel.assembly
    assert ("ptxas" in kernel.log) == (compiler == "nvrtc")
    changed = attrs.evolve(kernel, resources=attrs.evolve(kernel.resources, lds_bytes=64))
    assert pickle.loads(pickle.dumps(changed)).assembly == kernel.assembly


@pytest.mark.parametrize(("compiler", "target"), EACH_COMPILER)
def test_resources_are_the_maximum_over_the_kernels(use, compiler, target):
    resources = compile_source(TINY + HUNGRY + "KERNEL void idle() {}", use(compiler, target)).resources
    assert 1200 <= resources.spills < 1300 and resources.lds_bytes == 1024


@pytest.mark.parametrize(("compiler", "target"), EACH_COMPILER)
def test_a_failure_carries_the_compilers_message(use, compiler, target):
    with pytest.raises(CompileError, match=rf"(?s)^{compiler} .*error.*misspelt"):
        compile_source(PRELUDE + "KERNEL void broken() { misspelt(); }", use(compiler, target))


@pytest.mark.parametrize(("compiler", "target"), [("zig", "gfx942"), ("nvrtc", "sm_80")])
def test_a_source_without_a_kernel_is_refused(use, compiler, target):
    with pytest.raises(CompileError, match="no kernel"):
        compile_source("", use(compiler, target))


@pytest.mark.parametrize(("target", "native"), [("gfx942", True), ("gfx90a", False)])
def test_float_atomics_are_native_only_where_confirmed(use, target, native):
    source = PRELUDE + "KERNEL void add(float* x) { __hip_atomic_fetch_add(x + THREAD, 1.0f, __ATOMIC_RELAXED, 4); }"
    assert ("global_atomic_add_f32" in compile_source(source, use("zig", target)).assembly) == native


@pytest.mark.parametrize(("compiler", "target"), EACH_COMPILER)
def test_a_warm_hit_compiles_nothing_and_starts_no_process(use, compiler, target, forget, monkeypatch, caplog):
    target = use(compiler, target)
    with caplog.at_level(logging.INFO, "pytile"):
        kernel = compile_source(TINY, target)
        assert compile_source(TINY, target) is kernel
        forget()
        monkeypatch.delattr(subprocess, "Popen")
        assert compile_source(TINY, target) == kernel
    (message,) = caplog.messages
    assert f"for {target} with {kernel.compiler}" in message


@pytest.mark.parametrize(
    ("version", "linker", "target", "expected"),
    [
        (22, True, "gfx950", "clang 22"),
        (19, True, "gfx942", "clang 19"),
        (19, True, "gfx950", "zig"),
        (22, False, "gfx942", "zig"),
    ],
)
def test_a_system_clang_must_be_new_enough_and_have_a_linker(
    bare_machine, monkeypatch, version, linker, target, expected
):
    monkeypatch.setitem(sys.modules, "hip", None)
    install_clang(bare_machine, version, linker)
    assert compile_source(TINY, TARGETS[target]).compiler.startswith(expected)


@pytest.mark.parametrize(
    ("version", "target", "expected"),
    [("6.3.42134", "gfx942", "hiprtc 6.3.42134"), ("6.3.42134", "gfx950", "clang 22"), ("7", "gfx950", "hiprtc 7")],
)
def test_hiprtc_comes_first_but_only_for_targets_that_it_knows(bare_machine, version, target, expected):
    pytest.importorskip("hip")
    install_clang(bare_machine, 22)
    (bare_machine / "lib" / f"libhiprtc.so.{version}").touch()
    assert find_compiler(TARGETS[target]).name == expected


def install_torch(root, monkeypatch, hip):
    """Lays out a ROCm wheel of PyTorch that cannot be imported, and returns the directory of its libraries."""
    pytest.importorskip("hip")
    (root / "torch" / "lib").mkdir(parents=True)
    (root / "torch" / "__init__.py").write_text("raise AssertionError")
    (root / "torch" / "version.py").write_text(f"__version__ = '2.7.0'\nhip: Optional[str] = {hip!r}\n")
    monkeypatch.syspath_prepend(root)
    monkeypatch.delitem(sys.modules, "torch")
    return root / "torch" / "lib"


@pytest.mark.parametrize(
    ("rocm", "bundled", "target", "expected"),
    [
        (None, "6.3.42131-fa1d09cbd", "gfx942", "hiprtc 6.3.42131"),
        (None, "6.3.42131-fa1d09cbd", "gfx950", "clang 22"),
        (None, "6.2.41133-dd7f95766", "gfx942", "clang 22"),
        ("6.4.1", "7.0.51831", "gfx942", "hiprtc 6.4.1"),
        ("6.4.1", "7.0.51831", "gfx950", "hiprtc 7.0.51831"),
    ],
)
def test_pytorchs_hiprtc_comes_after_rocms(bare_machine, monkeypatch, rocm, bundled, target, expected):
    install_clang(bare_machine, 22)
    (install_torch(bare_machine, monkeypatch, bundled) / "libhiprtc.so").touch()
    if rocm:
        (bare_machine / "lib" / f"libhiprtc.so.{rocm}").touch()
    assert find_compiler(TARGETS[target]).name == expected


def test_pytorchs_hiprtc_compiles_although_no_file_name_has_a_version(request, monkeypatch):
    hiprtc, comgr = rocm_library("libhiprtc.so"), rocm_library("libamd_comgr.so")
    if not (hiprtc and comgr):
        pytest.skip("needs ROCm")
    folder = install_torch(request.getfixturevalue("bare_machine"), monkeypatch, "6.3.0")
    shutil.copy(hiprtc, folder / "libhiprtc.so")
    shutil.copy(comgr, folder / "libamd_comgr.so")
    for needed in hiprtc.parent.glob("*.so*"):
        if not needed.name.startswith(("libhiprtc.", "libamd_comgr.")):
            (folder / needed.name).symlink_to(needed)
    kernel = compile_source(TINY, TARGETS["gfx942"])
    assert kernel.compiler == "hiprtc 6.3.0" and b"twice" in kernel.binary


@pytest.mark.parametrize("compiler", ["zig", "hiprtc"])
def test_code_objects_are_of_version_5(use, compiler):
    """The ELF header's ABI version is 3 for version 5, and 4 for version 6."""
    assert compile_source(TINY, use(compiler, "gfx942")).binary[8] == 3


def test_an_exported_code_object_is_of_version_5(tmp_path):
    if not shutil.which("make"):
        pytest.skip("needs make")
    (tmp_path / "bin").mkdir()
    install_clang(tmp_path, 22)
    a = pt.TensorSpec((64, 64), "float16")
    pt.ops.Gemm(target="gfx942").plan(a, a).export(tmp_path, "k")
    tools = f"HIPCXX={tmp_path}/bin/clang", f"HIPLD={tmp_path}/bin/ld.lld"
    subprocess.run(["make", "-f", "k.mk", "k.bin", *tools], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "k.bin").read_bytes()[8] == 3


def test_a_compiler_that_crashes_is_an_error(bare_machine, monkeypatch):
    install_clang(bare_machine, 22)
    (bare_machine / "bin" / "clang").write_text("#!/bin/sh\nkill -KILL $$\n")
    monkeypatch.setenv("PYTILE_COMPILER", "clang")
    with pytest.raises(CompileError, match="died of signal 9"):
        compile_source(TINY, TARGETS["gfx942"])


@pytest.mark.parametrize(("target", "extras"), [("gfx942", ["hip", "clang"]), ("sm_90", ["cuda"])])
def test_no_compiler_says_what_to_install(bare_machine, monkeypatch, target, extras):
    for package in ("hip", "ziglang", "cuda.bindings"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CompileError, match=f"No compiler for {target}") as failure:
        compile_source(TINY, TARGETS[target])
    assert all(f'pip install ".[{extra}]"' in str(failure.value) for extra in extras)


@pytest.mark.parametrize(("forced", "message"), [("gcc", "one of hiprtc, clang, zig"), ("clang", "no clang 19")])
def test_a_forced_compiler_is_never_replaced(bare_machine, monkeypatch, forced, message):
    monkeypatch.setenv("PYTILE_COMPILER", forced)
    with pytest.raises(CompileError, match=message):
        compile_source(TINY, TARGETS["gfx942"])
