"""Compiles for AMD with ROCm's hiprtc, through hip-python.

Each compile has a process of its own. hiprtc answers some input by crashing, hip-python 7 holds the GIL throughout,
and the only way to the assembly is to have it written into the working directory.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import attrs

from pytile.runtime.libraries import package_dir, rocm_library
from pytile.runtime.toolchains import Compiler, Output, UnavailableError, amdgpu, file_identity
from pytile.targets import Target

# The first HIP release that is known to take each target. Given one that it does not know, hiprtc 6.3 crashes.
_OLDEST = {"gfx90a": (6, 3), "gfx942": (6, 3), "gfx950": (7, 0), "gfx1100": (6, 3), "gfx1201": (6, 3)}


@attrs.frozen
class Hiprtc(Compiler):
    library: Path

    def compile(self, source: str, *, need_assembly: bool = False) -> Output:
        # -P keeps the script's directory off the import path; PYTHONPATH finds hip-python wherever this process does.
        worker = [sys.executable, "-P", str(Path(__file__).with_name("hiprtc_worker.py")), str(self.library)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with tempfile.TemporaryDirectory(prefix="pytile-") as directory:
            Path(directory, "kernel.hip").write_bytes(source.encode())
            log = self._run([*worker, *self.flags, *(["-save-temps"] if need_assembly else [])], directory, environment)
            binary = Path(directory, "kernel.hsaco").read_bytes()
            assembly = next((path.read_bytes().decode(errors="replace") for path in Path(directory).glob("*.s")), None)
        return Output(binary, assembly, amdgpu.read_resources(binary), log)


def find(target: Target) -> Compiler:
    if package_dir("hip") is None:
        raise UnavailableError('hip-python is not installed; run `pip install ".[hip]"` in pytile\'s source directory')
    library = rocm_library("libhiprtc.so")
    # The version comes from the file's name, because hiprtcVersion says 9.0 in HIP 6.3.
    version = tuple(map(int, re.findall(r"\.(\d+)", library.name))) if library else ()
    if library is None or not version:
        raise UnavailableError("no libhiprtc.so.<version> was found; install ROCm, or set ROCM_PATH to its directory")
    name = f"hiprtc {'.'.join(map(str, version))}"
    if target.name not in _OLDEST or (*version, 0) < _OLDEST[target.name]:
        raise UnavailableError(f"{name} does not know {target.name}; install a newer ROCm")
    return Hiprtc(name, file_identity(library), amdgpu.flags(target), library)
