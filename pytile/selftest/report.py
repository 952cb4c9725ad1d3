"""The report, in Markdown. It names no user and no host."""

import collections
import contextlib
import getpass
import importlib.metadata
import os
import platform
import re
import shlex
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

import pytile as pt
from pytile.selftest.errors import WorstError
from pytile.selftest.steps import Outcome
from pytile.selftest.worker import Machine

_PACKAGES = ("numpy", "ml_dtypes", "hip-python", "ziglang", "cuda-bindings", "torch")
# By name and not by prefix, so that no secret is among them.
_VARIABLES = (
    *("PYTILE_COMPILER", "PYTILE_MODE", "PYTILE_CACHE_DIR", "PYTILE_CACHE_LIMIT_MB"),
    *("ROCM_PATH", "ROCM_HOME", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "LD_PRELOAD"),
)


@attrs.define
class Run:
    """All that is known so far."""

    machine: Machine
    names: list[str]  # of the cases that were chosen
    checks: dict[str, Outcome] = attrs.Factory(dict)
    timings: dict[str, Outcome] = attrs.Factory(dict)
    seconds: float = 0
    is_complete: bool = False

    def failures(self) -> dict[str, Outcome]:
        outcomes = {name: self.timings.get(name) or self.checks.get(name) for name in self.names}
        return {name: outcome for name, outcome in outcomes.items() if outcome and outcome.has_failed}

    def summary(self) -> str:
        failed = len(self.failures())
        skipped = sum(outcome.verdict == "skipped" for outcome in self.checks.values())
        counts = f"{len(self.checks) - failed - skipped} passed, {failed} failed, {skipped} skipped"
        text = f"{counts} and {len(self.timings)} timed, in {self.seconds:.0f} s"
        return text if self.is_complete else f"Unfinished, after {len(self.checks)} of {len(self.names)} cases: {text}"


def anonymous(text: str) -> str:
    """Without the folders that hold Python and pytile, and the names of the user and the host."""
    folders = {
        str(Path(pt.__file__).parent): "pytile",
        sysconfig.get_path("purelib"): "<site-packages>",
        sysconfig.get_path("stdlib"): "<python>",
        os.path.expanduser("~"): "~",
    }
    for folder in sorted(folders, key=len, reverse=True):
        if len(folder) > 1:
            text = re.sub(re.escape(folder) + r"(?![\w.-])", folders[folder], text)
    text = re.sub(r"/(home|Users)/[^/\s]+", "~", text)
    names = {platform.node(): "<host>", platform.node().partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in filter(None, names):
        text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9>])", names[name], text)
    return text


def error_against_bound(worst: WorstError | None) -> str:
    if worst is None:
        return ""
    return f"{worst.error:.2g} of {worst.bound:.2g}" if worst.error else "exact"


def microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.1f}"


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    cells.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _versions() -> str:
    found = []
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(found)


def _system() -> str:
    try:
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        name = platform.system()
    return f"{name}, kernel {platform.release()}, {platform.machine()}"


def _setting(machine: Machine) -> str:
    rows = {
        "Device": machine.device,
        "Driver": machine.driver,
        "Compiler": anonymous(machine.compiler),
        "System": _system(),
        "Python": f"{platform.python_implementation()} {sys.version.split()[0]}",
        "Packages": _versions(),
    }
    rows |= {_code(name): _code(anonymous(os.environ[name])) for name in _VARIABLES if name in os.environ}
    return _table(["pytile", pt.__version__], rows.items())


def _failures(run: Run) -> Iterable[str]:
    for name, outcome in run.failures().items():
        is_in_timing = name in run.timings
        command = shlex.join(["pytile", "selftest", name, *([] if is_in_timing else ["--no-timing"])])
        yield f"### {name}: {outcome.verdict}{' while it was timed' if is_in_timing else ''}"
        yield f"```\n{anonymous(outcome.details).rstrip()}\n```"
        yield f"To run it alone: `{command}`"


def _checks(run: Run) -> str:
    rows = []
    for name in filter(run.checks.__contains__, run.names):
        outcome = run.checks[name]
        verdict = f"**{outcome.verdict}**" if outcome.has_failed else outcome.verdict
        kernel = anonymous(outcome.details) if outcome.verdict == "skipped" else _code(outcome.kernel)
        rows.append([name, verdict, error_against_bound(outcome.worst), _code(outcome.arguments), kernel])
    return _table(["Case", "Result", "Worst error, of its bound", "Arguments", "Kernel"], rows)


def _timings(run: Run) -> Iterable[str]:
    rows, notes = [], collections.defaultdict(list)
    for name, outcome in run.timings.items():
        ours, theirs = outcome.seconds, outcome.peer_seconds
        speed = f"{theirs / ours:.2f}" if ours and theirs else ""
        own = f"**{outcome.verdict}**" if outcome.has_failed else microseconds(ours)
        rows.append([name, own, microseconds(theirs), speed, _code(outcome.arguments), _code(outcome.kernel)])
        if outcome.details and not outcome.has_failed:
            notes[anonymous(outcome.details)].append(name)
    yield _table(["Case", "pytile, us", "PyTorch, us", "PyTorch / pytile", "Arguments", "Kernel"], rows)
    for note, names in notes.items():
        yield note if len(names) > 3 else f"{', '.join(names)}: {note}"


def markdown(run: Run) -> str:
    parts = ["# pytile selftest", f"{run.summary()}.", _setting(run.machine)]
    if run.failures():
        parts += ["## Failures", *_failures(run)]
    parts += ["## Checks", _checks(run)]
    if run.timings:
        parts += ["## Times", *_timings(run)]
    return "\n\n".join(parts) + "\n"
