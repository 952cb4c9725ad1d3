import contextlib
import logging
import runpy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from pytile import TensorSpec, cli_arguments
from pytile.cli import main
from pytile.core.errors import DeviceError
from pytile.ops import Gemm
from pytile.runtime.device import find_device
from pytile.targets import TARGET_NAMES, target_of_device
from tests.amd_host.device import host_device
from tests.support import normal

ARRAYS = ["a=float16[200,64]", "b=float16[64,96].T", "bias=float32[96]", "alpha=0.5"]
KERNELS = """
import pytile as pt
from pytile import lang

@pt.kernel(grid=lambda ids, width: lang.ceil_div(ids.shape[0], width[0]), warps=1,
           tune={"width": [(64,), (128,)]}, reference=lambda ids, base: ids + base)
def shift(ids, out: pt.Out, base: int, width: pt.Const = (64,), op: pt.Const = "add"):
    assert op == "add" and width != (64,)
    source, result = (lang.make_tile_window(view, width, (width[0] * lang.block_id(),)) for view in (ids, out))
    lang.store_tile(result, lang.load_tile(source) + base)

untuned = shift.replace(tune=None)
"""
OF_SHIFT = ["ids=i32[300]~-5:5", "out=i32[300]", "base=7", "op=add"]


@pytest.fixture
def pytile(tmp_path, monkeypatch, capsys):
    """Runs the command beside a file of specs. Returns what it printed: its errors, if it has to fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "specs.py").write_text(
        "from pytile.ops import Gemm\nprint('noise')\n"
        "fused = Gemm(epilogue=lambda c, alpha, bias: alpha * c + bias)\n"
        "many = Gemm(epilogue=lambda c, *ds: c + sum(ds))"
    )
    (tmp_path / "kernels.py").write_text(KERNELS)

    def run(*arguments, status=0):
        assert main(arguments) == status
        return capsys.readouterr()[status != 0]

    return run


def test_show_prints_the_plan_for_those_types_and_nothing_else(pytile):
    plan = Gemm(target="gfx90a", epilogue=lambda c, *ds: c + sum(ds)).plan(
        normal(200, 72)[:, :64], normal(96, 64).T, ds=[normal(96), normal(200, 96)]
    )
    arrays = "a=float16[200,64]@72,1", "b=float16[64,96].T", "ds[]=float16[96]", "ds[]=float16[200,96]"
    shown = pytile("show", "specs.py:many", "--target", "gfx90a", *arrays)
    code = [[line.partition("//")[0] for line in text.strip().splitlines()] for text in (shown, plan.source)]
    assert code[0] == code[1]


def test_show_compiles_into_the_cache_and_clear_empties_it(pytile, compiles):
    compiles("gfx950")
    show = "show", "specs.py:fused", *ARRAYS, "--target", "gfx950", "--what"
    assert "0 bytes spilled" in pytile(*show, "resources")
    assert "v_mfma" in pytile(*show, "assembly")
    assert "barrier" in pytile(*show, "ir").lower()
    assert ": 2 entries" in pytile("cache")
    assert ": 0 entries" in pytile("cache", "clear")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["nothing.py:fused"], "names no file; write FILE:SPEC"),
        (["specs.py:fuzed"], "no spec called 'fuzed'; it has fused, many"),
        (["specs.py:fused", "a=1", "a[]=2"], "'a' is given twice"),
        (["specs.py:fused", "a"], "'a' has no value"),
        (["specs.py:fused", "a=float16[2,"], "is no value"),
        (["specs.py:fused", "a=flot16[2,2]"], "flot16"),
        (["specs.py:fused", *ARRAYS[:3]], "alpha"),
        (["specs.py:fused", "a=u8[2]~0:257"], "lies within 0:256"),
        (["specs.py:fused", "a=f16[2]~1:1"], "has no values"),
        (["specs.py:fused", "a=i32[2]~0:0.5"], "is no value"),
        (["specs.py:fused", "a=missing.npy"], "missing.npy cannot be read as an array"),
        (["kernels.py:shift", *OF_SHIFT[:2], "base=seven"], "'seven' is no value"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(pytile, arguments, reason):
    assert reason in pytile("show", *arguments, status=1)


@pytest.mark.parametrize(
    ("short", "name"),
    [
        *((short, "float16") for short in ("fp16", "f16", "half")),
        ("bf16", "bfloat16"),
        ("f32", "float32"),
        ("i8", "int8"),
    ],
)
def test_a_dtype_has_its_short_names(pytile, short, name):
    show = "show", "specs.py:many", "--what=ir", "ds[]=fp32[8]"
    assert pytile(*show, f"a={short}[8,8]", f"b={short}[8,8]") == pytile(*show, f"a={name}[8,8]", f"b={name}[8,8]")


@pytest.mark.parametrize("command", ["show", "explain", "bench", "tune"])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("gemm = 1 / 0", "ZeroDivisionError"),
        ("import json; json.loads('{')", "JSONDecodeError"),
        ("gemm = Gemm(split_k=0)", "split_k=0"),
        ("gemm = Gemm(", "SyntaxError"),
        ("raise SystemExit(0)", "__main__"),
    ],
)
def test_a_file_that_raises_is_told_by_its_own_line(pytile, tmp_path, command, line, reason):
    (tmp_path / "bad.py").write_text(f"from pytile.ops import Gemm\n{line}\n")
    text = pytile(command, "bad.py:gemm", *ARRAYS[:2], status=1)
    assert 'File "bad.py", line 2' in text and line in text and reason in text
    assert text.count("File ") == 1


def test_so_is_a_function_that_raises_when_it_is_traced(pytile, tmp_path):
    (tmp_path / "bad.py").write_text("from pytile.ops import Gemm\ngemm = Gemm(epilogue=lambda c: c + missing)")
    text = pytile("show", "bad.py:gemm", *ARRAYS[:2], status=1)
    assert "bad.py" in text and "'missing' is not defined" in text and text.count("File ") <= 1


def test_a_file_that_parses_its_arguments_sees_none_of_ours(pytile, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(
        "import argparse\nfrom pytile.ops import Gemm\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--target', default='gfx90a')\ngemm = Gemm(target=parser.parse_args().target)"
    )
    ours = ["pytile", "show", "script.py:gemm", *ARRAYS[:2]]
    monkeypatch.setattr(sys, "argv", [*ours])
    assert "gfx90a" in pytile(*ours[1:])
    assert sys.argv == ours


def test_info_says_what_to_install(pytile, monkeypatch):
    monkeypatch.setenv("PYTILE_COMPILER", "clang")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("ROCM_PATH", "nowhere")
    text = pytile("info")
    assert "install your system's clang" in text and "Devices\n  amd" in text and "0 entries" in text


def test_info_describes_a_devices_own_card_and_lists_every_target(pytile, monkeypatch):
    def get_device(vendor, ordinal):
        if (vendor, ordinal) != ("amd", 0):
            raise DeviceError("there is none")
        return types.SimpleNamespace(name="MI300A", target=target_of_device("gfx942", 228))

    monkeypatch.setattr("pytile.cli.get_device", get_device)
    text = pytile("info")
    card = "MI300A, gfx942 (cdna3), 228 compute units on 6 chiplets, 64 KiB of LDS for a block"
    assert f"  amd 0: {card}\n  nvidia: there is none\n" in text
    assert all(name in text for name in TARGET_NAMES)


def test_show_takes_any_architecture(pytile):
    assert "mma.sync" in pytile("show", "specs.py:fused", *ARRAYS, "--target=sm_120")


@pytest.mark.gpu
def test_bench_times_on_the_gpu(pytile):
    assert f" on {find_device().name}" in pytile("bench", "specs.py:fused", *ARRAYS)
    assert " us " in pytile("bench", "specs.py:fused", "a=bf16[64,64]", "b=bf16[64,64]", "bias=f32[64]", "alpha=1")


def test_bench_needs_a_gpu(pytile):
    if find_device():
        pytest.skip("there is one")
    assert "GPU" in pytile("bench", "specs.py:fused", *ARRAYS, status=1)


def test_verbose_logs_each_compile(pytile, compiles):
    compiles("gfx942")
    command = [sys.executable, "-m", "pytile", "-v", "show", "specs.py:fused", *ARRAYS, "--target=gfx942"]
    result = subprocess.run([*command, "--what=resources"], capture_output=True, text=True, check=True)
    assert "pytile: compiled gemm" in result.stderr


@pytest.mark.parametrize("where", ["host:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_each_launch_is_logged(where, caplog):
    with caplog.at_level(logging.DEBUG, "pytile"):
        where(Gemm(), normal(64, 64), normal(64, 64))
    assert [text for text in caplog.messages if text.startswith("launching gemm") and "grid (" in text]


@pytest.mark.gpu
def test_tune_prints_a_spec_and_records_it(pytile, tmp_path):
    *times, spec = pytile("tune", "specs.py:fused", *ARRAYS, "--budget=5", "--records=ours.json").splitlines()
    assert len(times) == 2 and "epilogue=lambda c, alpha, bias: alpha * c + bias" in spec
    assert "block_tile" in (tmp_path / "ours.json").read_text()


def test_show_takes_a_kernel_with_its_constants_and_a_stored_array(pytile):
    np.save("ids.npy", np.arange(300, dtype="int32"))
    assert "128" in pytile("show", "kernels.py:shift", "ids=ids.npy", *OF_SHIFT[1:], "width=128,", "--what=ir")


@pytest.mark.parametrize("where", ["host:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_tune_takes_a_kernel_whose_default_cannot_run(pytile, where, tmp_path):
    with host_device("gfx942").installed() if where.is_host else contextlib.nullcontext():
        default, tuned, result = pytile("tune", "kernels.py:shift", *OF_SHIFT, "--records=ours.json").splitlines()
    assert "cannot run" in default and " us " in tuned and result == "shift.replace(constants={'width': (128,)})"
    assert "(128,)" in (tmp_path / "ours.json").read_text()


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_explain_prints_the_plans_explanation(pytile, target):
    ids, matrix = TensorSpec((300,), "int32"), TensorSpec((64, 64), "float16")
    pages = [
        pytile("explain", "kernels.py:shift", *OF_SHIFT, "width=128,", "--target", target),
        pytile("explain", "specs.py:many", "a=f16[64,64]", "b=f16[64,64]", "ds[]=f16[64,64]", "--target", target),
    ]
    shift, many = runpy.run_path("kernels.py")["shift"], runpy.run_path("specs.py")["many"]
    plans = [
        shift.replace(target=target).plan(ids, ids, 7, width=(128,)),
        many.replace(target=target).plan(matrix, matrix, ds=[matrix]),
    ]
    assert pages == [f"{plan.explain()}\n" for plan in plans]


def test_a_kernel_without_candidates_is_told_before_a_gpu_is_sought(pytile):
    assert "no candidates for its constants" in pytile("tune", "kernels.py:untuned", *OF_SHIFT, status=1)


def test_random_arrays_differ_and_keep_to_their_ranges():
    kernel = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "28_tune_own_kernel.py"))["transpose"]
    texts = ["a=f16[7,300]", "b=f16[7,300]", "rows=i32[300]", "codes=u8[9000]~0:256", "positive=f32[300]~1:2"]
    made = cli_arguments.filled(kernel, cli_arguments.parsed(kernel, texts))
    assert not np.array_equal(made["a"], made["b"]) and 1 <= made["positive"].min() < made["positive"].max() <= 2
    assert set(made["rows"]) == set(range(7)) and set(made["codes"]) == set(range(256))
    assert not cli_arguments.filled(Gemm(), cli_arguments.parsed(Gemm(), texts))["rows"].any()


def test_a_constants_bare_word_is_text_unless_it_spells_a_truth_value():
    kernel = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "27_explain.py"))["transpose"]
    words = {"false": False, "TRUE": True, "none": None, "sum": "sum"}
    assert {word: cli_arguments.parsed(kernel, [f"through_lds={word}"])["through_lds"] for word in words} == words
