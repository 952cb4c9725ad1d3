"""The command, with AMD's source run on the CPU in place of a GPU."""

import getpass
import os
import platform

import pytest

import pytile as pt
from pytile.cli import main
from pytile.runtime.device import find_device
from pytile.selftest import command, report
from tests.amd_host import build
from tests.selftest import sources


@pytest.fixture
def selftest(tmp_path, monkeypatch, capsys, compiles):
    """Gives the exit status, all that was printed, and the report."""
    compiles("gfx942")
    build.require_compiler()
    monkeypatch.chdir(tmp_path)

    def run(source, *arguments):
        monkeypatch.setattr(command, "THE_GPU", source)
        status, path = main(["selftest", *arguments]), tmp_path / "pytile-selftest.md"
        return status, "".join(capsys.readouterr()), path.read_text() if path.exists() else None

    return run


def row(text, name):
    return next(line for line in text.splitlines() if line.startswith(f"| {name} |"))


def test_right_kernels_pass_and_the_report_says_what_ran_where(selftest, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "77")
    monkeypatch.setenv("PYTILE_TOKEN", "hush")
    status, printed, text = selftest(sources.REAL_CASES, "permute/int8", "--no-timing", "*/add-float32", "--jobs=2")
    assert status == 0 and "check 2/2" in printed and "2 passed, 0 failed" in text
    assert "| passed | exact | `int8[3,45,7,11]` | `permute_" in row(text, "permute/int8")
    assert "gfx942 on the host" in row(text, "Device") and "numpy" in row(text, "Packages")
    assert "77" in row(text, "`PYTILE_CACHE_LIMIT_MB`") and "hush" not in text
    assert "## Times" not in text and "## Failures" not in text


def test_a_case_that_is_wrong_raises_or_crashes_fails_alone(selftest):
    status, printed, text = selftest(sources.TROUBLES, "bad", "good", "--jobs=1")
    assert status == 1 and "1 passed, 4 failed, 1 skipped and 2 timed" in printed
    assert "### bad/wrong: wrong" in text and "wrong in 1 of 64 elements. The worst, at [63]" in text
    assert "`pytile selftest bad/wrong --no-timing`" in text
    assert "OSError: cannot open ~/secret.txt" in text
    assert "signal 11" in text and "Memory access fault by GPU" in text and "`double" in row(text, "bad/crashes")
    assert "### bad/when-large: crashed while it was timed" in text and "`pytile selftest bad/when-large`" in text
    assert "| skipped |" in row(text, "good/refused") and "needs TMA" in text
    times = text.partition("## Times")[2]
    assert float(row(times, "good/right").split("|")[2].replace(",", "")) > 0 and "bad/wrong" not in times
    assert os.path.dirname(pt.__file__) not in text


def test_a_case_that_hangs_is_ended(selftest):
    status, _, text = selftest(sources.TROUBLES, "hangs", "--limit=0.2")
    assert status == 1 and "### hangs: hung" in text and "after 0.2 seconds" in text


def test_a_pattern_that_matches_nothing_is_refused_and_leaves_no_report(selftest):
    status, printed, text = selftest(sources.TROUBLES, "good", "goo")
    assert (status, text) == (1, None) and "matches 'goo'. Pass one of bad, hangs, good" in printed


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("--report=nowhere/r.md", "cannot be written"), ("--report=.", "directory"), ("--jobs=0", "positive")],
)
def test_bad_options_are_refused_before_a_worker_starts(selftest, option, complaint):
    status, printed, _ = selftest(None, option)
    assert status == 1 and complaint in printed


def test_without_a_gpu_it_says_what_is_missing_and_keeps_the_last_report(selftest, tmp_path):
    if find_device():
        pytest.skip("there is a GPU")
    (tmp_path / "pytile-selftest.md").write_text("earlier")
    status, printed, text = selftest(command.THE_GPU)
    assert (status, text) == (1, "earlier") and "No usable GPU" in printed and "amd: " in printed


def test_a_report_names_no_user_and_no_host(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "rig7.lab.example")
    text = "ann@rig7.lab.example: rig7 cannot read /home/bob/x or /tmp/cache-ann/y, of channel 2"
    assert report.anonymous(text) == "<user>@<host>: <host> cannot read ~/x or /tmp/cache-<user>/y, of channel 2"
