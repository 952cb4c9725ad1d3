"""Drives the real hip-python and cuda-bindings against a stand-in for the vendors' libraries.

A process keeps the library that it first loaded, so each test has a process of its own.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytile.core.errors import DeviceError
from pytile.runtime.device import get_device
from tests.amd_host.build import require_compiler

HERE = Path(__file__).parent
LIBRARIES = {"amd": "libamdhip64.so", "nvidia": "libcuda.so.1"}
BINDINGS = {"amd": "hip", "nvidia": "cuda.bindings"}


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=HERE.parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Gives the environment in which a vendor's library is the stand-in."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    built = tmp_path_factory.mktemp("stand_in") / "gpu.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "stand_in" / "gpu.c", "-o", built, "-ldl"], check=True)

    def environment(vendor):
        pytest.importorskip(BINDINGS[vendor])
        directory = tmp_path_factory.mktemp(vendor)
        library = shutil.copy(built, directory / LIBRARIES[vendor])
        # The HIP stand-in is on no search path: it can only be found by being loaded already, as PyTorch's is.
        search = {"LD_LIBRARY_PATH": f"{directory}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}
        return {"STAND_IN_VENDOR": vendor, "STAND_IN_LIBRARY": str(library), **(search if vendor == "nvidia" else {})}

    return environment


def run_cases(name, environment):
    arguments = "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", HERE / "stand_in" / name
    return python(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **environment)


@pytest.mark.parametrize("vendor", LIBRARIES)
def test_driver_cases(stand_in, vendor):
    assert " passed" in run_cases("cases.py", stand_in(vendor))


def test_a_gemm_goes_the_whole_way_through_hip_python(stand_in, compiles):
    compiles("gfx942")
    require_compiler()
    summary = run_cases("gemm_cases.py", stand_in("amd"))
    assert " passed" in summary and " skipped" not in summary


@pytest.mark.parametrize("vendor", LIBRARIES)
@pytest.mark.parametrize("missing", ["gpu", "bindings"])
def test_what_is_missing_is_named(stand_in, vendor, missing):
    script = f"""
import ctypes, os, sys
from pytile.core.errors import DeviceError
from pytile.runtime import device

ctypes.CDLL(os.environ["STAND_IN_LIBRARY"])
device._VENDORS = {{"{vendor}": device._VENDORS["{vendor}"]}}  # the machine may have a real GPU of the other kind
if "{missing}" == "bindings":
    sys.modules["{BINDINGS[vendor]}"] = None
assert device.find_device() is None
try:
    device.get_device()
except DeviceError as error:
    print(error)
"""
    install = 'pip install ".[hip]"' if vendor == "amd" else 'pip install ".[cuda]"'
    advice = "GPU is visible" if missing == "gpu" else install
    assert advice in python("-c", script, STAND_IN_NO_GPU="1", **stand_in(vendor))


def test_importing_loads_no_vendor_package():
    script = "import sys, pytile.runtime.compilers, pytile.runtime.device; print(*sys.modules)"
    assert not {"hip", "rocm", "cuda.bindings", "torch", "ziglang"} & set(python("-c", script).split())


def test_an_unknown_vendor_is_refused():
    with pytest.raises(DeviceError, match="vendor='cuda', but it must be 'amd', 'nvidia' or None"):
        get_device("cuda")
