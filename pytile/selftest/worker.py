"""A process that runs cases, so that one which hangs or crashes takes no other with it."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import attrs

import pytile as pt
from pytile.runtime.compilers import find_compiler
from pytile.runtime.device import Device, describe
from pytile.selftest import steps
from pytile.selftest.case import Case
from pytile.selftest.steps import Outcome

Step = Literal["check", "time"]
Catalogue = Callable[[pt.Target], list[Case]]
_LEAST_START_SECONDS = 120  # a driver may take long to start, however short a case's limit is
_LOG_LINES = 25


@attrs.frozen
class Machine:
    """What a worker has found when it is ready."""

    device: str
    driver: str
    compiler: str
    is_timed: dict[str, bool]  # for each case, in order


@attrs.frozen
class Source:
    """Where a worker finds its GPU and its cases. Both are pickled, so they are functions of a module."""

    open_device: Callable[[], Device]
    catalogue: Catalogue


# ---- In the worker ----


def _progress(case: Case, step: Step, device: Device) -> Iterator[Outcome]:
    """The outcome so far, before each part that may not return."""
    outcome = Outcome()
    try:
        call = steps.make_call(case, device, is_large=step == "time")
        yield (outcome := steps.describe(call))
        if step == "check":
            yield steps.check(call, outcome)
            return
        yield (outcome := steps.time_alone(call, outcome))
        if case.peer:
            yield steps.time_peer(case.peer, call, device, outcome)
    except Exception as error:
        if case.may_be_refused and isinstance(error, pt.SpecError) and not outcome.kernel:
            yield Outcome(verdict="skipped", details=error.reasons[0])
        else:
            yield attrs.evolve(outcome, verdict="raised", details=traceback.format_exc(limit=-8))


def _serve(connection: Connection, source: Source, log: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):  # a driver prints its last words itself
        os.dup2(descriptor, stream)
    faulthandler.enable(2, all_threads=False)
    try:
        device = source.open_device()
        compiler = find_compiler(device.target).name
    except pt.PytileError as error:
        connection.send(str(error))
        return
    cases = {case.name: case for case in source.catalogue(device.target)}
    is_timed = {name: case.is_timed for name, case in cases.items()}
    connection.send(Machine(describe(device), device.driver_version(), compiler, is_timed))
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            name, step = connection.recv()
            for outcome in _progress(cases[name], step, device):
                connection.send(outcome)
            connection.send(None)


# ---- In the parent ----


class Worker:
    """The parent's end. It starts with a process, and is of no more use once a step has left it not `is_alive`."""

    def __init__(self, source: Source, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._folder = tempfile.TemporaryDirectory(prefix="pytile-selftest-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        context = multiprocessing.get_context("spawn")  # a forked child may be unable to use the GPU
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, source, str(self._log)), daemon=True)
        self._process.start()
        theirs.close()
        self.is_alive = True

    def wait_until_ready(self) -> Machine:
        seconds = max(self._limit_seconds, _LEAST_START_SECONDS)
        try:
            found = self._receive(time.monotonic() + seconds)
        except TimeoutError:
            found = f"The GPU's driver had not started after {seconds:g} seconds.\n{self._last_words()}"
        except (EOFError, ConnectionError):
            found = f"The process that opens the GPU {self._cause_of_death()}.\n{self._last_words()}"
        if isinstance(found, Machine):
            return found
        self.stop()
        raise pt.DeviceError(str(found).rstrip())

    def run(self, name: str, step: Step) -> Outcome:
        outcome, deadline = Outcome(), time.monotonic() + self._limit_seconds
        self._log.write_text("")
        try:
            self._connection.send((name, step))
            while isinstance(message := self._receive(deadline), Outcome):
                outcome = message
        except TimeoutError:
            what = f"had not ended after {self._limit_seconds:g} seconds, which --limit sets"
            return self._lost(attrs.evolve(outcome, verdict="hung"), what)
        except (EOFError, ConnectionError):
            return self._lost(attrs.evolve(outcome, verdict="crashed"), self._cause_of_death())
        if outcome.verdict == "raised":  # after a fault, a driver may refuse all further work
            self.stop()
        return outcome

    def kill(self) -> None:
        """From any thread. A step that is running then returns."""
        self._process.kill()

    def stop(self) -> None:
        self.is_alive = False
        self.kill()
        self._process.join(timeout=10)  # a process that waits for a hung GPU may be slow to die
        self._connection.close()
        self._folder.cleanup()

    def _receive(self, deadline: float) -> object:
        if not self._connection.poll(max(deadline - time.monotonic(), 0)):
            raise TimeoutError
        return self._connection.recv()

    def _lost(self, outcome: Outcome, what: str) -> Outcome:
        if outcome.seconds is None:
            outcome = attrs.evolve(outcome, details=f"The process {what}.\n{self._last_words()}".rstrip())
        else:  # pytile's own kernel was timed already
            outcome = attrs.evolve(outcome, verdict="passed", details=f"In PyTorch, the process {what}.")
        self.stop()
        return outcome

    def _cause_of_death(self) -> str:
        self._process.join(timeout=10)
        status = self._process.exitcode
        if status is not None and status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    def _last_words(self) -> str:
        """The first lines, since a driver's message comes before Python's stack."""
        return "\n".join(line[:300] for line in self._log.read_text(errors="replace").splitlines()[:_LOG_LINES])
