"""An exported plan is built by its own Makefile, and called from C++ with no Python in between."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import ConvBackwardData, Gemm
from pytile.runtime.libraries import rocm_library
from tests.amd_host import build
from tests.amd_host.device import run
from tests.support import F16, F32, assert_close, f64, fp32_steps, normal, on, product

HERE = Path(__file__).parent
MAIN = HERE / "exported" / "main.cpp"
everywhere = on("host:gfx942")


def shell(directory, *command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    result = subprocess.run([*map(str, command)], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def make(plan, directory):
    plan.export(directory, "k")
    fields = re.findall(r"^  (?:const )?\w+\*? (\w+);", (directory / "k.h").read_text(), re.M)
    (directory / "fields.h").write_text("".join(f"FIELD({field})\n" for field in fields))
    tools = []
    if plan.spec.target.startswith("gfx"):
        compiler = build.require_compiler()
        tools = [f"HIPCXX={' '.join(compiler.clang)}", f"HIPLD={' '.join(compiler.linker)}"]
    elif not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    shell(directory, "make", "-f", "k.mk", "CXXFLAGS=-Wall -Wextra -Werror", *tools)


def link_for_gpu(plan, directory):
    if plan.spec.target.startswith("sm"):
        return shell(directory, "nvcc", "-std=c++17", "-I.", MAIN, "libk.a", "-lcuda", "-o", "main")
    if not (runtime := rocm_library("libamdhip64.so")):
        pytest.skip("needs ROCm")
    flags = "-std=c++17", "-DAMD", "-I.", f"-Wl,-rpath,{runtime.parent},--allow-shlib-undefined"
    return shell(directory, "c++", *flags, MAIN, "libk.a", runtime, "-o", "main")


def with_stand_in(plan, directory):
    """The program as a function, with a driver that runs the kernels' source on the CPU."""
    shell(directory, "cc", "-fPIC", "-c", HERE.parent / "runtime" / "stand_in" / "gpu.c")
    flags = "-std=c++17", "-DAMD", "-I.", "-shared", "-fPIC", "-Wl,-Bsymbolic"
    shell(directory, "c++", *flags, MAIN, "libk.a", "gpu.o", "-ldl", "-o", "main.so")
    library, entries = ctypes.CDLL(str(directory / "main.so")), build.kernels((directory / "k.hip").read_text())

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
    def run_kernel(name, arguments):
        x, y, z, threads, lds_bytes, _, _ = (ctypes.c_int64 * 7).in_dll(library, "launched")
        allocations = np.array((ctypes.c_uint64 * 2 * 256).in_dll(library, "allocations"))
        run(entries[name.decode()], plan.spec.target, (x, y, z), threads, lds_bytes, arguments, allocations)
        return 0

    def main(texts):
        ctypes.c_void_p.in_dll(library, "run_kernel").value = ctypes.cast(run_kernel, ctypes.c_void_p).value
        return library.run(len(texts), (ctypes.c_char_p * len(texts))(*map(str.encode, texts)))

    return main


@pytest.fixture
def exported(where, tmp_path, monkeypatch):
    """Builds a spec into a function of the header's fields, which updates the arrays and returns any refusal."""
    monkeypatch.chdir(tmp_path)

    def exported(spec, *args, **kwargs):
        plan = where.spec(spec).plan(*args, **kwargs)
        make(plan, tmp_path)
        if where.is_gpu:
            link_for_gpu(plan, tmp_path)
        main = (lambda texts: subprocess.run(texts).returncode) if where.is_gpu else with_stand_in(plan, tmp_path)

        def call(**fields):
            arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
            for name, array in arrays.items():
                array.tofile(name)
            texts = [f"{name}@{name}+0" if name in arrays else f"{name}={value}" for name, value in fields.items()]
            status = main(["./main", *(text.replace("=@", "@") for text in texts)])
            for name, array in arrays.items():
                array[...] = np.fromfile(name, array.dtype).reshape(array.shape)
            assert status in (0, 1)
            return Path("refusal").read_text() if status else None

        return call

    return exported


@everywhere
def test_a_fused_split_gemm_serves_other_sizes_and_refuses_bad_arguments(exported):
    any_size = pt.TileGemmTraits(pad_m=True, pad_n=True, pad_k=True)
    gemm = Gemm(split_k=2, traits=any_size, epilogue=lambda c, alpha, bias: alpha * c + bias)
    call = exported(gemm, normal(200, 512), normal(512, 96), alpha=1.0, bias=normal(96, dtype=F32))
    for m, n, k in [(200, 96, 512), (77, 136, 264)]:
        a, b, bias, out = normal(m, k), normal(k, n), normal(n, dtype=F32), np.full((m, n), np.nan, F16)
        fields = {"a_ptr": a, "b_ptr": b, "bias_ptr": bias, "out_ptr": out, "alpha_value": 0.5}
        if m != 200:
            fields |= {"m_size": m, "n_size": n, "k_size": k}
            fields |= {"a_stride0_elements": k, "b_stride1_elements": n, "out_stride0_elements": n}
        assert call(**fields) is None
        exact, slack = product(a, b)
        assert_close(out, 0.5 * exact + f64(bias), slack + fp32_steps(exact, bias))

    out[...] = 7
    for change, reason in [
        ({"k_size": 260}, "k_size is 260, but it must be a multiple of 8"),
        ({"m_size": -1}, "m_size is -1, but"),
        ({"a_ptr": "@a_ptr+2"}, "a_ptr must point to a multiple of 16 bytes"),
        ({"out_stride0_elements": 8}, "out_ptr's own elements overlap"),
        ({"b_ptr": "@out_ptr+0"}, "out_ptr overlaps b_ptr"),
        ({"a_stride0_elements": 2**24}, "a_ptr spans 1 GiB or more"),
    ]:
        assert reason in call(**fields | change)
        assert np.all(out == 7)


@everywhere
def test_wrappers_are_passed_as_their_arrays(exported):
    x, rows, out = normal(9, 64), np.array([8, 0, 8, 3, 5], np.int32), np.full((5, 16), np.nan, F32)
    codes, scales = np.random.default_rng(0).integers(-9, 9, (32, 64), np.int8), normal(32, 2)
    gemm = Gemm(epilogue=ep.GatedEpilogue(lambda gate, up: gate - up), out_dtype=F32)
    call = exported(gemm, pt.Gathered(x, rows), pt.Quantized(codes, scales, block=(1, 32)).mT)
    fields = {"a_array_ptr": x, "a_rows_ptr": rows, "b_codes_ptr": codes, "b_scales_ptr": scales, "out_ptr": out}
    assert call(**fields) is None
    sums, slack = product(x[rows], (codes * f64(scales).repeat(32, 1)).T)
    assert_close(out, sums[:, :16] - sums[:, 16:], slack[:, :16] + slack[:, 16:])
    assert "more than the arrays of a hold" in call(**fields, m_size=6)
    assert "b.scales is 16 too short" in call(**fields, b_scales_length1_size=16)
    assert "2 columns for each" in call(**fields, result_columns_size=32, out_stride0_elements=32)


@everywhere
def test_a_plan_of_several_launches(exported):
    spec = ConvBackwardData(stride=2, padding=1, axes="NHWC", out_dtype="float32")
    dy, w, dx = normal(2, 5, 5, 64), normal(64, 3, 3, 64), np.full((2, 9, 9, 64), np.nan, F32)
    assert exported(spec, dy, w, input_shape=dx.shape)(dy_ptr=dy, w_ptr=w, out_ptr=dx) is None
    slack = 2.0**-18 * spec.reference(abs(dy), abs(w), input_shape=dx.shape)
    assert_close(dx, spec.reference(dy, w, input_shape=dx.shape), slack)


@everywhere
def test_a_grid_that_divides_by_zero_is_reported_unless_there_is_nothing_to_write(exported):
    @pt.kernel(grid=lambda out, n: lang.ceil_div(out.shape[0], n), warps=1)
    def fill(out: pt.Out, n: int):
        lang.store_tile(lang.make_tile_window(out, (1,), (lang.block_id(),)), n)

    out = np.zeros(4, np.int32)
    call = exported(fill, out, 1)
    assert re.search("divides by zero.* n_size is 0", call(out_ptr=out, n_size=0))
    assert call(out_ptr=out, n_size=0, out_shape_0_size=0) is None
    assert not out.any()
    assert call(out_ptr=out) is None
    assert list(out) == [1] * 4


@pytest.mark.parametrize("target", ["gfx1201", "sm_80", "sm_90"])
def test_it_builds_without_a_gpu_and_its_header_is_c(target, tmp_path):
    plan = Gemm(target=target, epilogue=lambda c, int: c * int).plan(normal(64, 64), normal(64, 64), int=2.0)
    make(plan, tmp_path)
    shell(tmp_path, "cc", "-std=c99", "-pedantic-errors", "-fsyntax-only", "-x", "c", "k.h")
    if target.startswith("gfx"):
        link_for_gpu(plan, tmp_path)
    assert (tmp_path / "k.bin").read_bytes().startswith(b"\x7fELF")


def test_a_bad_name_or_directory_is_refused(tmp_path):
    plan = Gemm().plan(normal(8, 8), normal(8, 8))
    with pytest.raises(pt.SpecError, match=r"name='\.\./k' has to begin C identifiers"):
        plan.export(tmp_path, "../k")
    assert not list(tmp_path.iterdir())
    header = plan.export(tmp_path)[1]
    with pytest.raises(pt.SpecError, match=r"cannot export to .*gemm\.h"):
        plan.export(header)
