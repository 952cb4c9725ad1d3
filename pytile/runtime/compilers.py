"""Turns source into a binary: chooses the compiler, and remembers its results in memory and on disk."""

import functools
import json
import logging
import os
import re
import time
from collections.abc import Callable

import attrs

from pytile.core.errors import CompileError
from pytile.runtime import cache
from pytile.runtime.forking import delaying_fork
from pytile.runtime.toolchains import Compiler, Output, Resources, UnavailableError, clang, hiprtc, nvrtc
from pytile.targets import Target

__all__ = ["CompiledKernel", "Resources", "compile_source", "find_compiler"]

_logger = logging.getLogger("pytile")
_FORMAT = "1"  # raise this when an entry's layout, or the steps that make it, change
_FINDERS: dict[str, dict[str, Callable[[Target], Compiler]]] = {  # in order of preference
    "amd": {"hiprtc": hiprtc.find, "clang": clang.find_system, "zig": clang.find_zig},
    "nvidia": {"nvrtc": nvrtc.find},
}
_SEARCH_VARIABLES = ("PATH", "ROCM_PATH", "ROCM_HOME", "LD_LIBRARY_PATH")


@attrs.frozen
class CompiledKernel:
    """A code object (AMD) or a cubin (NVIDIA), with what the compiler said of it."""

    binary: bytes = attrs.field(repr=False)
    resources: Resources
    compiler: str  # name and version
    log: str = attrs.field(repr=False)
    _assembly: str | Callable[[], str] = attrs.field(repr=False, eq=False)

    @property
    def assembly(self) -> str:
        """The ISA text for AMD, and PTX for NVIDIA. With hiprtc, the first use compiles again."""
        return self._assembly if isinstance(self._assembly, str) else self._assembly()


def compile_source(source: str, target: Target) -> CompiledKernel:
    """Compiles header-free source with one or more `extern "C"` kernels. Needs no GPU; threads run in parallel."""
    return _compile(source, target, find_compiler(target))


def find_compiler(target: Target) -> Compiler:
    """The first that can serve the target. PYTILE_COMPILER forces the choice among AMD's."""
    forced = os.environ.get("PYTILE_COMPILER", "") if target.vendor == "amd" else ""
    return _find_compiler(target, forced, *map(os.environ.get, _SEARCH_VARIABLES))


@functools.lru_cache(maxsize=64)
def _find_compiler(target: Target, forced: str, *search_paths: str | None) -> Compiler:
    """The search paths are here to key the memo."""
    finders = _FINDERS[target.vendor]
    if forced and forced not in finders:
        raise CompileError(f"PYTILE_COMPILER={forced!r}, but it must be unset or one of {', '.join(finders)}.")
    reasons = ""
    for name in [forced] if forced else finders:
        try:
            with delaying_fork():
                return finders[name](target)
        except UnavailableError as reason:
            reasons += f"\n  {name}: {reason}."
    restriction = f" under PYTILE_COMPILER={forced}" if forced else ""
    raise CompileError(f"No compiler for {target.name} was found{restriction}.{reasons}")


@functools.lru_cache(maxsize=256)
def _compile(source: str, target: Target, compiler: Compiler) -> CompiledKernel:
    output = _load_or_compile(source, target, compiler, need_assembly=False)
    assembly = output.assembly or functools.partial(_compile_assembly, source, target, compiler)
    return CompiledKernel(output.binary, output.resources, compiler.name, output.log, assembly)


@functools.lru_cache(maxsize=16)
def _compile_assembly(source: str, target: Target, compiler: Compiler) -> str:
    assembly = _load_or_compile(source, target, compiler, need_assembly=True).assembly
    if assembly is None:
        raise CompileError(f"{compiler.name} wrote no assembly; set PYTILE_COMPILER to clang or zig to read theirs.")
    return assembly


def _load_or_compile(source: str, target: Target, compiler: Compiler, need_assembly: bool) -> Output:
    product = "assembly" if need_assembly else "binary"
    key = cache.make_key(_FORMAT, product, source, target.name, compiler.name, compiler.build, *compiler.flags)
    if entry := cache.load(key):
        header, _, binary = entry.partition(b"\0")
        assembly, resources, log = json.loads(header)
        _logger.debug("found %s for %s in the cache", _title(source, key), target)
        return Output(binary, assembly, Resources(*resources), log)

    start = time.perf_counter()
    try:
        with delaying_fork():
            output = compiler.compile(source, need_assembly=need_assembly)
    except OSError as error:
        raise CompileError(f"{compiler.name} could not run: {error}. Check its files, and TMPDIR.") from error
    seconds = time.perf_counter() - start
    _logger.info(
        "compiled %s for %s with %s in %.2f s: %s",
        _title(source, key),
        target,
        compiler.name,
        seconds,
        output.resources,
    )

    header = json.dumps([output.assembly, attrs.astuple(output.resources), output.log]).encode()
    cache.store(key, header + b"\0" + output.binary)
    return output


def _title(source: str, key: str) -> str:
    return " ".join([*re.findall(r"void pytile_(\w+)", source), f"({key[:12]})"])
