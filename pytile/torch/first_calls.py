"""Overlaps a first call's compile with those of calls that are foreseen, such as its backward pass's.

All that is Python stays on the calling thread: choosing, tracing and rendering. Workers only run the compiler, which
releases the GIL, and leave the binary in its cache. So they change when a kernel is compiled, and never which one runs.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

from pytile.core.errors import CompileError, SpecError
from pytile.kernel.call import Call, choose_mode
from pytile.kernel.entries import add_launcher
from pytile.kernel.spec import KernelSpec, call_of_spec, prepare_call
from pytile.runtime.arrays import TensorSpec
from pytile.targets import Target


class SpecCall(NamedTuple):
    """A call that is yet to be made. A `TensorSpec` stands for a tensor that does not exist yet."""

    spec: KernelSpec
    args: tuple[Tensor | TensorSpec, ...]
    kwargs: Mapping[str, object]


class _Workers:
    """The threads start with the first compile, and the interpreter waits for them when it exits."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count(), "pytile-compile")
        # By source, since different specs may come to the same one.
        self._compiles: dict[tuple[Target, str], Future[object]] = {}

    def has_compiles(self) -> bool:
        """Whether there are any that no call has waited for yet."""
        return bool(self._compiles)

    def start(self, call: Call) -> None:
        key = _key(call)
        if key in self._compiles:
            return
        with contextlib.suppress(RuntimeError):  # no thread starts while Python exits; the call then compiles
            self._compiles[key] = self._pool.submit(call.kernel.compiled, call.device.target)

    def wait(self, call: Call) -> None:
        """Raises what the compile of the call's kernel raised."""
        key = _key(call)
        if compiling := self._compiles.get(key):
            error = compiling.exception()
            self._compiles.pop(key, None)
            if error:
                raise error


def _key(call: Call) -> tuple[Target, str]:
    return call.device.target, call.kernel.stored_source()


_workers = _Workers()
if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_workers.forget)  # a child has none of the threads


def _is_launched(call: Call) -> bool:
    return not call.is_empty and choose_mode(None, call.passed.place) == "gpu"


def start_compiling(foreseen: SpecCall) -> None:
    with contextlib.suppress(SpecError):  # if that call is ever made, it raises this again
        call = call_of_spec(*foreseen)
        if _is_launched(call):
            _workers.start(call)


def _compile_together(own: Call, foreseen: Sequence[SpecCall]) -> None:
    if foreseen:
        _workers.start(own)  # it compiles while the others are traced
    for each in foreseen:
        start_compiling(each)
    _workers.wait(own)


def load_ahead(calls: Sequence[SpecCall]) -> None:
    """Compiles their kernels in parallel, and loads them, so that an entry will serve each."""
    launched = []
    for each in calls:
        with contextlib.suppress(SpecError):  # if that call is ever made, it raises this again
            prepared = prepare_call(*each)
            if not _is_launched(prepared.call):
                return
            launched.append(prepared)
            _workers.start(prepared.call)
    for prepared in launched:
        with contextlib.suppress(CompileError):  # likewise
            _workers.wait(prepared.call)
            add_launcher(prepared)


def run_first_call(own: SpecCall, foreseen: Sequence[SpecCall]) -> Tensor:
    """For a call that no entry serves. It waits for its own kernel alone."""
    if foreseen or _workers.has_compiles():
        call = call_of_spec(*own)
        if _is_launched(call):
            _compile_together(call, foreseen)
    return own.spec(*own.args, mode=None, **own.kwargs)
