"""Turns source into a binary: chooses the compiler, checks its results, and remembers them in memory and on disk."""

import functools
import json
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from pytile.core.errors import CompileError
from pytile.runtime import cache
from pytile.runtime.forking import delaying_fork
from pytile.runtime.toolchains import Compiler, Output, Resources, UnavailableError, amdgpu, clang, hiprtc, nvrtc
from pytile.targets import Target

if TYPE_CHECKING:
    from pytile.ir.outline import Outline

__all__ = ["CompiledKernel", "Resources", "compile_source", "find_compiler", "resources_of_each"]

_logger = logging.getLogger("pytile")
_FORMAT = "2"  # raise this when an entry's layout, or the steps that make or check it, change
_MOST_FAULTS_SHOWN = 5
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
    assembly: str = attrs.field(repr=False, eq=False)  # the ISA text for AMD, and PTX for NVIDIA


def compile_source(source: str, target: Target, outlines: "Sequence[Outline]" = ()) -> CompiledKernel:
    """Compiles header-free source with one or more `extern "C"` kernels. Needs no GPU; threads run in parallel.

    AMD's assembly is checked for hazards, and against `outlines` if the source is a program's: one for each launch.
    """
    return _compile(source, target, find_compiler(target), tuple(outlines))


def resources_of_each(compiled: CompiledKernel, source: str, target: Target) -> list[Resources]:
    """Of each kernel of the source, in its order."""
    if target.vendor == "amd":
        return [amdgpu.read_resources(compiled.binary, name) for name in _kernel_names(source)]
    return [nvrtc.read_resources(compiled.log, name) for name in _kernel_names(source)]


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
def _compile(source: str, target: Target, compiler: Compiler, outlines: "tuple[Outline, ...]") -> CompiledKernel:
    # The source settles the outlines, so the key need only say whether there were any.
    checked = "with outlines" if outlines else "without outlines"
    key = cache.make_key(_FORMAT, checked, source, target.name, compiler.name, compiler.build, *compiler.flags)
    if entry := cache.load(key):
        header, _, binary = entry.partition(b"\0")
        assembly, resources, log = json.loads(header)
        _logger.debug("found %s for %s in the cache", _title(source, key), target)
        return CompiledKernel(binary, Resources(*resources), compiler.name, log, assembly)

    start = time.perf_counter()
    if target.vendor == "amd":
        output = _compile_and_check(source, target, compiler, outlines)
    else:
        output = _run(compiler, source)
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
    return CompiledKernel(output.binary, output.resources, compiler.name, output.log, output.assembly)


def _compile_and_check(source: str, target: Target, compiler: Compiler, outlines: "Sequence[Outline]") -> Output:
    from pytile.runtime.inspection import find_faults  # a warm start never needs it
    from pytile.runtime.inspection.assembly import without_line_tables

    by_name = dict(zip(_kernel_names(source), outlines, strict=True)) if outlines else {}
    output = _run(compiler, source)
    if faults := find_faults(output.assembly, source, target, by_name):
        note = f"{compiler.name} made wrong code, so the source was compiled again with {amdgpu.CAUTIOUS}. {faults[0]}"
        _logger.info("%s", note)
        output = _run(attrs.evolve(compiler, flags=(*compiler.flags, amdgpu.CAUTIOUS)), source)
        output = attrs.evolve(output, log=f"{note}\n{output.log}")
        if faults := find_faults(output.assembly, source, target, by_name):
            listed = "".join(f"\n  {fault}" for fault in faults[:_MOST_FAULTS_SHOWN])
            raise CompileError(
                f"{compiler.name} made wrong code for {target.name}, also without scheduling hints:{listed}\n"
                f"Set PYTILE_COMPILER to another of {', '.join(_FINDERS['amd'])}, or change the kernel's tile sizes."
            )
    return attrs.evolve(output, assembly=without_line_tables(output.assembly))


def _run(compiler: Compiler, source: str) -> Output:
    try:
        with delaying_fork():
            return compiler.compile(source)
    except OSError as error:
        raise CompileError(f"{compiler.name} could not run: {error}. Check its files, and TMPDIR.") from error


def _kernel_names(source: str) -> list[str]:
    return re.findall(r"^void (pytile_\w+)", source, re.M)


def _title(source: str, key: str) -> str:
    return " ".join([*(name.removeprefix("pytile_") for name in _kernel_names(source)), f"({key[:12]})"])
