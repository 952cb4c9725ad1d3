"""Compiles the machine, and generated AMD source, for the CPU."""

import atexit
import ctypes
import functools
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from pytile.runtime.toolchains import UnavailableError, clang
from pytile.targets import TARGETS

HERE = Path(__file__).parent
# The pattern makes a register that is never written NaN. As on the GPU, multiplies and adds may fuse.
_FLAGS = "-std=c++17 -march=native -fPIC -fno-exceptions -ftrivial-auto-var-init=pattern -ffp-contract=fast -w"


@functools.cache
def require_compiler():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the fibers are written for x86-64 Linux")
    for find in (clang.find_zig, clang.find_system):
        try:
            return find(TARGETS["gfx942"])
        except UnavailableError:
            continue
    pytest.skip("needs clang or ziglang")


@functools.cache
def _root():
    root = tempfile.mkdtemp(prefix="pytile-host-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _library(files, *flags, links=()):
    compiler, directory = require_compiler(), Path(tempfile.mkdtemp(dir=_root()))
    for name, text in files.items():
        (directory / name).write_text(text, "utf-8")
    for command in (
        [*compiler.clang, *_FLAGS.split(), *flags, f"-I{HERE}", "-c", "main.cpp", "-o", "main.o"],
        [*compiler.linker, "-shared", "-Bsymbolic-functions", "main.o", *links, "-o", "main.so"],
    ):
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    return ctypes.CDLL(str(directory / "main.so"))


@functools.cache
def machine():
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # for the kernels' exp2f and log2f
    flags = "-O2", "-fno-strict-aliasing", "-ftrivial-auto-var-init=uninitialized"
    main = '#include "machine.cpp"\nnamespace host { int running_target() { return launch.target; } }'
    library = _library({"main.cpp": main}, *flags)
    library.host_launch.restype = library.host_describe.restype = ctypes.c_char_p
    return library


# The users' assembly that tests may hold, as C++. `result` is %0, and `x1` is %1.
_ASSEMBLY = {
    "v_bcnt_u32_b32 %0, %1, 0": "__builtin_popcount(x1)",
    "v_sad_u32 %0, %1, %2, 0": "x1 > x2 ? x1 - x2 : x2 - x1",
    "v_fract_f32 %0, %1": "x1 - __builtin_floorf(x1)",
}


@functools.cache
def kernels(source):
    """The address of each kernel's entry, by name. The source is compiled as it stands, but for users' assembly."""
    source = re.sub(r'asm\("(.*)"\n +: "=&v"\(result\).*', lambda found: f"result = {_ASSEMBLY[found[1]]};", source)
    names = re.findall(r'^extern "C" PT_KERNEL\(.*\)\s+void (\w+)\(', source, re.M)
    main = '#include "builtins.h"\n#include "kernel.hip"\n' + "".join(f"HOST_ENTRY({name})\n" for name in names)
    library = _library({"main.cpp": main, "kernel.hip": source}, "-O1", links=[machine()._name])
    return {name: ctypes.cast(library[f"host_{name}"], ctypes.c_void_p).value for name in names}
