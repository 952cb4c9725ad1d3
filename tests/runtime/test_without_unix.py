"""What needs no GPU works in a Python that lacks what Windows lacks."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HIDING = """
import ctypes, os, sys
import numpy  # which goes by sys.platform

for name in "register_at_fork fork geteuid getuid getegid getgid sysconf uname sched_getaffinity fchmod chown".split():
    vars(os).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource", "termios"]))
sys.modules.update(dict.fromkeys(["cuda", "cuda.bindings", "hip"]))  # the builds that are installed are for Linux


def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/")):
        raise FileNotFoundError(arguments[0])
    if event == "ctypes.dlopen" and arguments[0] is None:
        raise TypeError("LoadLibrary() argument 1 must be str, not None")
    if event == "ctypes.dlopen" and ".so" in str(arguments[0]):
        raise FileNotFoundError(arguments[0])


sys.addaudithook(refuse)
"""
USING = """
import json, pathlib, runpy
import numpy as np
from pytile import *
from pytile.cli import main
from pytile.tuning import records

a = np.ones((8, 8), "float16")
gemm = ops.Gemm(epilogue=lambda c: lang.relu(c) + 1)
assert (gemm(a, a) == 9).all() and "LDS" in str(gemm.simulate(a, a))
assert "pytile_gemm" in gemm.plan(a, a).source and len(gemm.plan(a, a).export("exported")) == 4

root = pathlib.Path(sys.argv[1])
runpy.run_path(str(root / "examples" / "02_three_bugs.py"), run_name="__main__")
stored = root / "tests" / "tuning" / "records-1.json"
[record] = json.loads(stored.read_text())["records"]
assert records.applied(records.find(stored, record), ops.Gemm()).split_k == 3

pathlib.Path("specs.py").write_text("from pytile.ops import Gemm\\ngemm = Gemm()")
show = ["show", "specs.py:gemm", "a=fp16[8,8]", "b=fp16[8,8]"]
commands = [show, [*show, "--what=ir"], ["info"], ["cache"], ["cache", "clear"], ["bench", *show[1:]]]
assert [main(command) for command in commands] == [0, 0, 0, 0, 0, 1]
"""


def test_the_simulator_the_source_the_commands_and_stored_records(tmp_path):
    paths = {"PYTHONPATH": str(ROOT), "PYTILE_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", HIDING + USING, ROOT]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "No usable GPU" in result.stderr
