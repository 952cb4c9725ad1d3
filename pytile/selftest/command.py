"""Chooses the cases, shares them among workers, shows the progress and writes the report."""

import fnmatch
import os
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import attrs

import pytile as pt
from pytile.runtime.device import get_device
from pytile.selftest import report
from pytile.selftest.cases.catalogue import all_cases
from pytile.selftest.steps import Outcome
from pytile.selftest.worker import Machine, Source, Step, Worker

THE_GPU = Source(get_device, all_cases)


@attrs.frozen(kw_only=True)
class Options:
    patterns: Sequence[str] = ()
    report: Path
    has_timing: bool = True
    limit_seconds: float
    jobs: int = 1


class _Workers:
    """Lends each thread a worker, and replaces those that are lost."""

    def __init__(self, source: Source, limit_seconds: float) -> None:
        self._source, self._limit_seconds = source, limit_seconds
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._started: list[Worker] = []
        self._starting = threading.Lock()
        self._is_killed = False

    def start_one(self) -> Machine:
        worker = self._start()
        machine = worker.wait_until_ready()
        self._idle.put(worker)
        return machine

    def run(self, name: str, step: Step) -> Outcome:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._start()
            worker.wait_until_ready()
        outcome = worker.run(name, step)
        if worker.is_alive:
            self._idle.put(worker)
        return outcome

    def stop_idle(self) -> None:
        while not self._idle.empty():
            self._idle.get().stop()

    def kill(self) -> None:
        with self._starting:
            self._is_killed = True
            for worker in self._started:
                worker.kill()

    def _start(self) -> Worker:
        with self._starting:
            if self._is_killed:
                raise pt.DeviceError("The selftest has been stopped.")
            self._started.append(Worker(self._source, self._limit_seconds))
            return self._started[-1]


def _chosen(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """A pattern is a name, or its leading parts, and may have a shell's wildcards."""
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = {name for name in names if fnmatch.fnmatchcase(f"{name}/", f"{pattern.rstrip('/')}/*")}
        if not matches:
            groups = ", ".join(dict.fromkeys(name.partition("/")[0] for name in names))
            raise pt.SpecError(
                f"No case on this GPU matches {pattern!r}. Pass one of {groups}; or a name that --list prints; or a "
                "pattern such as '*backward*'."
            )
        chosen |= matches
    return [name for name in names if name in chosen]


def _check_writable(path: Path) -> None:
    """Leaves an earlier report as it is, in case this run cannot start."""
    existed = os.path.lexists(path)
    _write(path, "", "a")
    if not existed:
        path.unlink()


def _write(path: Path, text: str, mode: str = "w") -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise pt.SpecError(
            f"The report cannot be written to {path} ({error.strerror}); pass another --report."
        ) from None


def _progress_line(name: str, outcome: Outcome) -> str:
    if outcome.has_failed:
        lines = outcome.details.splitlines()
        return f"{name}: {outcome.verdict.upper()}. {lines[-1] if outcome.verdict == 'raised' else lines[0]}"
    if outcome.seconds is not None:
        peer = f", and PyTorch {report.microseconds(outcome.peer_seconds)} us" if outcome.peer_seconds else ""
        return f"{name}: {report.microseconds(outcome.seconds)} us{peer}"
    return f"{name}: {outcome.verdict}" + (f" ({report.error_against_bound(outcome.worst)})" if outcome.worst else "")


class _Selftest:
    def __init__(self, options: Options, workers: _Workers) -> None:
        self._options, self._workers, self._start = options, workers, time.monotonic()
        machine = workers.start_one()
        self.run = report.Run(machine, _chosen(list(machine.is_timed), options.patterns))

    def carry_out(self) -> None:
        run = self.run
        print(f"{run.machine.device}\n{run.machine.compiler}", flush=True)
        self._take_step("check", run.names, run.checks, self._options.jobs)
        if self._options.has_timing:
            self._workers.stop_idle()  # so that one process has the GPU and its memory
            right = [name for name in run.names if run.machine.is_timed[name] and run.checks[name].verdict == "passed"]
            self._take_step("time", right, run.timings, jobs=1)
        run.is_complete = True

    def save(self) -> None:
        self.run.seconds = time.monotonic() - self._start
        _write(self._options.report, report.markdown(self.run))

    def _take_step(self, step: Step, names: Sequence[str], outcomes: dict[str, Outcome], jobs: int) -> None:
        with ThreadPoolExecutor(jobs) as threads:
            try:
                running = {threads.submit(self._workers.run, name, step): name for name in names}
                for done in as_completed(running):
                    name = running[done]
                    outcomes[name] = done.result()
                    print(f"{step} {len(outcomes)}/{len(names)} {_progress_line(name, outcomes[name])}", flush=True)
                    self.save()  # a GPU that hangs may take the whole machine with it
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                self._workers.kill()
                raise


def list_cases(options: Options) -> list[str]:
    workers = _Workers(THE_GPU, options.limit_seconds)
    try:
        return _chosen(list(workers.start_one().is_timed), options.patterns)
    finally:
        workers.stop_idle()


def selftest(options: Options) -> report.Run:
    """An interrupt, or a GPU that can no longer be opened, leaves a report of the cases that have run."""
    _check_writable(options.report)
    workers = _Workers(THE_GPU, options.limit_seconds)
    try:
        test = _Selftest(options, workers)
        try:
            test.carry_out()
        finally:
            test.save()
            print(f"{test.run.summary()}. The report is {options.report}.")
        return test.run
    finally:
        workers.stop_idle()
