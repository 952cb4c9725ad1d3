"""The search: the model's best tilings first, then small changes to the fastest, then a play-off."""

import contextlib
import itertools
import logging
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import numpy as np

from pytile.core.errors import CompileError, SpecError
from pytile.core.status import StatusLine, progress_bar
from pytile.kernel.call import Call
from pytile.kernel.choosing import exact_context, with_fields
from pytile.kernel.operator import Fields, Reference, fitting
from pytile.kernel.spec import KernelSpec, call_of_spec, call_without_advice
from pytile.runtime.cache import cache_dir
from pytile.tuning import records as record_file
from pytile.tuning.checking import Check
from pytile.tuning.trials import Trials

Spec = TypeVar("Spec", bound=KernelSpec)
_logger = logging.getLogger("pytile")
_MOST_TILINGS = 48
_FINALISTS, _FINAL_ROUNDS = 3, 7
_WORTHWHILE = 0.99  # of the default's time; a smaller gain is noise


class _Timed(NamedTuple):
    seconds: float
    call: Call


def _spec_of(call: Call) -> KernelSpec:
    return cast(KernelSpec, call.kernel.spec)


def _spills(call: Call) -> int:
    return call.kernel.compiled(call.device.target).resources.spills


class _Search:
    def __init__(self, spec: KernelSpec, default: Call, budget: float) -> None:
        self._spec = spec
        self._default = default
        self._budget = budget
        self._start = time.monotonic()
        self._workers = min(os.cpu_count() or 1, 8)
        self._seen = {repr(default.kernel.spec)}
        self._timed: list[_Timed] = []
        self._status = StatusLine()

    def _spent(self) -> float:
        return (time.monotonic() - self._start) / self._budget

    def _show(self) -> None:
        best = f", the fastest {self._timed[0].seconds * 1e6:.1f} us" if self._timed else ""
        self._status.show(
            f"tuning {self._spec.kernel_name} {progress_bar(self._spent())} {len(self._timed)} timed{best}"
        )

    def _compiled(self, spec: KernelSpec) -> Call | None:
        try:
            call = call_without_advice(spec, self._default.passed)
            call.check("gpu", None, None)
            spills = _spills(call)
        except (SpecError, CompileError) as error:
            _logger.debug("tuning leaves out %r: %s", spec, error)
            return None
        return call if spills <= _spills(self._default) else None

    def _unseen(self, base: KernelSpec, changes: Iterable[Fields]) -> Iterator[KernelSpec]:
        for spec in (with_fields(base, fields, self._default.kernel.program.target) for fields in changes):
            if repr(spec) not in self._seen:
                self._seen.add(repr(spec))
                yield spec

    def _time(self, call: Call) -> None:
        timer = self._trials.timer(call)
        seconds = min(timer.round(), timer.round())
        _logger.info("tuning timed %s at %.1f us", call.kernel.name, seconds * 1e6)
        self._timed = sorted([*self._timed, _Timed(seconds, call)], key=lambda timed: timed.seconds)
        self._show()

    def _try(self, specs: Iterator[KernelSpec], until: float) -> None:
        """In batches, since threads that compile would slow the launches that are being timed."""
        compiling = 0.0
        while self._spent() + compiling < until and (batch := list(itertools.islice(specs, self._workers))):
            before = self._spent()
            calls = [call for call in self._pool.map(self._compiled, batch) if call]
            compiling = self._spent() - before
            for call in itertools.takewhile(lambda _: self._spent() < until, calls):
                try:
                    results = self._trials.results(call)
                except SpecError as error:  # there is no room for its workspace
                    _logger.debug("tuning leaves out %s: %s", call.kernel.name, error)
                    continue
                if all(self._checks[name].passes(result) for name, result in results.items()):
                    self._time(call)
                else:
                    warnings.warn(f"tuning leaves out {call.kernel.name}: it differs from the reference.", stacklevel=4)

    def _check_default(self, reference: Reference) -> None:
        results, names = self._trials.results(self._default), self._default.binding.results
        # Further outputs have no reference, and are held to the default's.
        expected = dict(zip(names, reference if isinstance(reference, list | tuple) else [reference]))
        allows_tf32 = getattr(self._spec, "precision", None) == "tf32"
        self._checks = {
            name: Check(np.ravel(expected.get(name, own)), own, allows_tf32) for name, own in results.items()
        }
        if wrong := [name for name, check in self._checks.items() if not check.trusts_default]:
            raise SpecError(
                f"{wrong[0]} of {self._default.kernel.name} is far from the reference, so candidates cannot be "
                "checked. Compare the call with spec.reference; the usual cause is an epilogue that overflows or jumps."
            )

    def _play_off(self) -> _Timed:
        """A GPU slows as it warms, so the best are timed again, in turns."""
        calls = list(dict.fromkeys([self._default, *(timed.call for timed in self._timed[:_FINALISTS])]))
        timers = [self._trials.timer(call) for call in calls]
        rounds = [[timer.round() for timer in timers] for _ in range(_FINAL_ROUNDS)]
        default, *others = map(_Timed, map(statistics.median, zip(*rounds)), calls)
        best = min(others, key=lambda timed: timed.seconds, default=default)
        return best if best.seconds < _WORTHWHILE * default.seconds else default

    def run(self, reference: Callable[[], Reference], stream: int) -> _Timed:
        spec, default = self._spec, self._default
        with contextlib.ExitStack() as stack, self._status:
            self._show()
            self._pool = ThreadPoolExecutor(self._workers, "pytile-tune")
            stack.callback(self._pool.shutdown, cancel_futures=True)
            self._pool.submit(_spills, default)
            self._trials = Trials(stack, default, stream)
            self._check_default(reference())
            self._time(default)
            tilings = fitting(spec, spec.list_candidates(exact_context(spec, default)))
            self._try(itertools.islice(self._unseen(spec, tilings), _MOST_TILINGS), until=0.65)
            refined = None
            while refined is not self._timed[0].call:
                refined = self._timed[0].call
                best = _spec_of(refined)
                self._try(self._unseen(best, fitting(spec, spec.list_refinements(best))), until=0.92)
            return self._play_off()


def _records_path(records: object) -> Path | None:
    if isinstance(records, bool):
        return (cache_dir() / "tuning.json").resolve() if records else None
    if not isinstance(records, str | os.PathLike):
        raise SpecError(f"records={records!r}, but it must be the path of a file, True for the usual one, or False.")
    return Path(records).expanduser().resolve()


def tune(
    spec: Spec, /, *args: object, budget: float = 30, records: str | os.PathLike[str] | bool = True, **kwargs: object
) -> Spec:
    """The spec with its open fields filled in by timing candidates for `spec(*args, **kwargs)`, for `budget` seconds.

    Each candidate is checked against the reference, and the arrays are left as they were. The result is kept in the
    file `records`, by default tuning.json in the cache directory, and is returned at once the next time.
    """
    if not isinstance(spec, KernelSpec):
        raise SpecError(f"tune got {spec!r}; pass a spec, such as pytile.ops.Gemm(), and then its arguments.")
    if not spec.tuned_fields:
        raise SpecError(f"{spec.kernel_name} has no fields to leave open; compare its variants with pytile.benchmark.")
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise SpecError(f"budget={budget!r}, but it must be a positive number of seconds.")
    path = _records_path(records)
    mode, stream, _ = (kwargs.pop(name, None) for name in ("mode", "stream", "workspace"))
    if mode not in (None, "gpu"):
        raise SpecError(f"mode={mode!r}, but only a GPU can be timed; leave mode out.")
    call = call_of_spec(spec, args, kwargs)
    call.check("gpu", stream, None)
    device = call.device
    if call.is_empty:
        return cast(Spec, call.kernel.spec)
    key = record_file.key_of(device, spec, call.passed.arguments)
    if path and (record := record_file.find(path, key)) and record["budget"] >= budget:
        try:
            recorded = spec.restrict_record(record_file.applied(record, spec))
        except SpecError as error:
            raise record_file.unusable(path, f"the fields for this problem are damaged: {error}") from None
        if not recorded.why_unsupported(*args, **kwargs):  # it may be for another epilogue of the same name
            return recorded.plan(*args, **kwargs).spec
    call.passed.require_data()
    seconds, best = _Search(spec, call, budget).run(lambda: spec.reference(*args, **kwargs), call.stream(stream))
    tuned = cast(Spec, best.kernel.spec)
    if path:
        try:
            record_file.merge(path, record_file.record_of(key, tuned, seconds, budget))
        except (OSError, SpecError) as error:
            warnings.warn(f"the tuned spec could not be recorded in {path}: {error}", stacklevel=2)
    return tuned
