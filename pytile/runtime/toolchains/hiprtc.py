"""Compiles for AMD with ROCm's hiprtc, through hip-python.

Each compile has a process of its own. hiprtc answers some input by crashing, hip-python 7 holds the GIL throughout,
and the only way to the assembly is to have it written into the working directory.
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from pytile.core.errors import CompileError
from pytile.runtime.libraries import package_dir, rocm_library
from pytile.runtime.toolchains import Compiler, Output, UnavailableError, amdgpu, file_identity
from pytile.targets import Target

_LIBRARY = "libhiprtc.so"
# The first HIP release that is known to take each target. Given one that it does not know, hiprtc 6.3 crashes.
_OLDEST = {
    **dict.fromkeys(("gfx90a", "gfx942", "gfx1100", "gfx1101", "gfx1102", "gfx1151", "gfx1200", "gfx1201"), (6, 3)),
    "gfx950": (7, 0),
}
# pytile's sources use no header, and parsing hiprtc's own takes half of a compile. HIP 7 may drop the option.
_WITHOUT_HEADER = "--hiprtc-no-builtin-header"


@attrs.frozen
class Hiprtc(Compiler):
    library: Path

    def compile(self, source: str) -> Output:
        # -P keeps the script's directory off the import path; PYTHONPATH finds hip-python wherever this process does.
        worker = [sys.executable, "-P", str(Path(__file__).with_name("hiprtc_worker.py")), str(self.library)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "AMD_COMGR_CACHE": "0",  # a result from ROCm's own cache would come without its assembly
        }
        with tempfile.TemporaryDirectory(prefix="pytile-") as directory:
            Path(directory, "kernel.hip").write_bytes(source.encode())
            # With -save-temps the binary is assembled from the very file that is left behind.
            log = self.run_step([*worker, *self.flags, *amdgpu.LINE_TABLES, "-save-temps"], directory, environment)
            binary = Path(directory, "kernel.hsaco").read_bytes()
            listing = next(Path(directory).glob("*.s"), None)
            if listing is None:
                raise CompileError(f"{self.name} wrote no assembly to check; set PYTILE_COMPILER to clang or zig.")
            assembly = listing.read_bytes().decode(errors="replace")
        return Output(binary, assembly, amdgpu.read_resources(binary), log)


def find(target: Target) -> Compiler:
    if package_dir("hip") is None:
        raise UnavailableError('hip-python is not installed; run `pip install ".[hip]"` in pytile\'s source directory')
    reason = f"no {_LIBRARY}.<version> was found; install ROCm, or set ROCM_PATH to its directory"
    for library, version in _libraries():
        name = f"hiprtc {version}"
        if target.name in _OLDEST and (*map(int, version.split(".")), 0) >= _OLDEST[target.name]:
            quicker = (_WITHOUT_HEADER,) if version.partition(".")[0] == "6" else ()
            return Hiprtc(name, file_identity(library), (*amdgpu.flags(target), *quicker), library)
        reason = f"{name} does not know {target.name}; install a newer ROCm"
    raise UnavailableError(reason)


def _libraries() -> Iterator[tuple[Path, str]]:
    """ROCm's, then the one in PyTorch's ROCm wheel, each with its HIP version. hiprtcVersion says 9.0 in HIP 6.3."""
    library = rocm_library(_LIBRARY)
    if library and (version := re.search(r"\.so\.(\d+(?:\.\d+)*)", library.name)):
        yield library, version[1]
    torch = package_dir("torch")
    if torch and (bundled := next(torch.glob(f"lib/{_LIBRARY}*"), None)):
        # This file's name need not have a version, and importing PyTorch to ask would take seconds.
        versions = (torch / "version.py").read_text("utf-8")
        if version := re.search(r"""^hip\b.*= ['"](\d+(?:\.\d+)*)""", versions, re.M):
            yield bundled, version[1]
