"""Compiles for NVIDIA with NVRTC, to a cubin."""

import ctypes
import re
import sys
from pathlib import Path
from typing import SupportsInt

import attrs

from pytile.core.errors import CompileError
from pytile.runtime.cuda import INSTALL_ADVICE
from pytile.runtime.libraries import loaded_library
from pytile.runtime.toolchains import Compiler, Output, Resources, UnavailableError, file_identity
from pytile.targets import Target, compiler_architecture

# The first release that takes each of the newer targets. For sm_89 it is the first with fp8 in mma.sync.
_OLDEST = {"sm_89": (12, 4), "sm_100": (12, 8), "sm_103": (12, 9), "sm_120": (12, 8), "sm_121": (12, 9)}


@attrs.frozen
class Nvrtc(Compiler):
    def compile(self, source: str) -> Output:
        from cuda.bindings import nvrtc

        def call(name: str, *arguments: object) -> list[SupportsInt]:
            """Returns the call's outputs: sizes and handles."""
            status, *results = getattr(nvrtc, name)(*arguments)
            if status:
                raise self.failure(f"{name} failed with {status.name}.")
            return results

        def read(what: str) -> bytes:
            (size,) = call(f"nvrtcGet{what}Size", program)
            buffer = bytearray(int(size))
            call(f"nvrtcGet{what}", program, buffer)
            return bytes(buffer)

        def read_text(what: str) -> str:
            return read(what).rstrip(b"\0").decode(errors="replace")

        (program,) = call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(self.flags), [flag.encode() for flag in self.flags])
            log = read_text("ProgramLog")
            if status:
                raise self.failure(log or status.name)
            return Output(read("CUBIN"), read_text("PTX"), read_resources(log), log)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def find(target: Target) -> Compiler:
    try:
        from cuda.bindings import __version__, nvrtc

        if __version__.startswith("12."):
            _load_nvrtc_12()
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UnavailableError(f"{cause}; {INSTALL_ADVICE}") from error
    oldest = _OLDEST.get(target.name)
    if oldest and (major, minor) < oldest:
        raise UnavailableError(
            f"nvrtc {major}.{minor} cannot compile for {target.name}, which needs {oldest[0]}.{oldest[1]} or newer; "
            "run `pip install --upgrade nvidia-cuda-nvrtc-cu12`"
        )
    architecture = compiler_architecture(target)
    flags = (f"--gpu-architecture={architecture}", "--std=c++17", "--ptxas-options=-v")
    # NVRTC's own cache would duplicate pytile's, and the resources come from a log that only a real compile writes.
    no_cache = ("--no-cache",) if (major, minor) >= (12, 9) else ()
    library = loaded_library(f"libnvrtc.so.{major}")
    return Nvrtc(f"nvrtc {major}.{minor}", file_identity(library) if library else "", flags + no_cache)


def _load_nvrtc_12() -> None:
    """The bindings take an NVRTC that is loaded, or else the newest. A CUDA 12 driver cannot load what 13 compiles."""
    for directory in sys.path:
        library = Path(directory, "nvidia", "cuda_nvrtc", "lib", "libnvrtc.so.12")
        if library.exists():
            ctypes.CDLL(str(library))
            return


def read_resources(log: str, kernel: str = "") -> Resources:
    """Of the kernel with that name, or else the most of any."""
    if kernel:
        log = log.partition(f"Compiling entry function '{kernel}'")[2].partition("Compiling entry function")[0]

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    registers = largest(r"Used (\d+) registers")
    if not registers:
        raise CompileError(f'ptxas reports no kernel; declare one `extern "C" __global__`.\n{log}'.rstrip())
    # Spilled values live in the stack frame.
    return Resources(registers, largest(r"(\d+) bytes (?:stack frame|cumulative stack)"), largest(r"(\d+) bytes smem"))
