"""`pytile.tune`: it answers from the records if it can, and else searches and records the winner."""

import contextlib
import itertools
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from pytile.core.errors import SpecError
from pytile.kernel.call import bind
from pytile.kernel.decorator import Kernel, reference_of
from pytile.kernel.passed import Passed
from pytile.kernel.spec import KernelSpec, call_of_spec
from pytile.runtime.cache import cache_dir
from pytile.runtime.device import get_device
from pytile.tuning import kernel_records
from pytile.tuning import records as record_file
from pytile.tuning.candidates import Candidates, kernel_in
from pytile.tuning.kernel_search import KernelSearch
from pytile.tuning.operator_search import OperatorSearch
from pytile.tuning.race import Race
from pytile.tuning.records import Key, Record

Spec = TypeVar("Spec", bound=KernelSpec)


class _Request(NamedTuple):
    args: Sequence[object]
    kwargs: Mapping[str, object]
    stream: object
    budget: float
    path: Path | None  # of the records

    def find(self, key: Key) -> Record | None:
        """A record of a search that was at least as long."""
        record = record_file.find(self.path, key) if self.path else None
        return record if record and record["budget"] >= self.budget else None

    @contextlib.contextmanager
    def applying_a_record(self) -> Iterator[None]:
        assert self.path
        try:
            yield
        except SpecError as error:
            raise record_file.unusable(self.path, f"the fields for this problem are damaged: {error}") from None

    def keep(self, record: Record, outdated: Record | None = None) -> None:
        if self.path is None:
            return
        try:
            record_file.merge(self.path, record, outdated)
        except (OSError, SpecError) as error:
            warnings.warn(f"the tuned spec could not be recorded in {self.path}: {error}", stacklevel=4)


def _tune_operator(spec: KernelSpec, request: _Request) -> KernelSpec:
    args, kwargs = request.args, request.kwargs
    call = call_of_spec(spec, args, kwargs)
    call.check("gpu", request.stream, None)
    device = call.device
    if call.is_empty:
        return cast(KernelSpec, call.kernel.spec)
    key = record_file.key_of(device, spec, call.passed.arguments)
    if record := request.find(key):
        with request.applying_a_record():
            recorded = spec.restrict_record(record_file.applied(record, spec))
        if not recorded.why_unsupported(*args, **kwargs):  # it may be for another epilogue of the same name
            return recorded.plan(*args, **kwargs).spec
    call.passed.require_data()
    search = OperatorSearch(spec, call, Race(spec.kernel_name, request.budget, time.monotonic))
    seconds, best = search.run(lambda: spec.reference(*args, **kwargs), call.stream(request.stream))
    tuned = cast(KernelSpec, best.kernel.spec)
    request.keep(record_file.record_of(key, tuned, seconds, request.budget))
    return tuned


def _tune_kernel(spec: Kernel, request: _Request) -> Kernel:
    args, kwargs = request.args, request.kwargs
    passed = Passed(spec, args, kwargs)
    bind(spec, passed)  # so that a mistake in the arguments is not blamed on each candidate
    device = get_device(*passed.place or ())
    candidates = Candidates(spec, passed)
    calls = filter(None, map(candidates.traced, candidates.choices()))
    first = next(calls, None)
    if first is None:
        raise candidates.none_is_left()
    first.kernel.check_device(device)
    if first.is_empty:
        return kernel_in(first)
    key = kernel_records.key_for(candidates, first)
    if record := request.find(key):
        with request.applying_a_record():
            recorded = kernel_records.recorded_call(record, candidates)
        if recorded:
            return kernel_in(recorded)
    passed.require_data()
    race = Race(spec.kernel_name, request.budget, time.monotonic)
    search = KernelSearch(candidates, race, lambda each: each.reference(*args, **kwargs), first.stream(request.stream))
    best = search.run(itertools.chain([first], calls))
    request.keep(kernel_records.record_of(key, candidates, best, request.budget), outdated=record)
    return kernel_in(best.call)


def check_tunable(spec: object) -> None:
    if not isinstance(spec, KernelSpec):
        raise SpecError(f"tune got {spec!r}; pass a spec, such as pytile.ops.Gemm(), and then its arguments.")
    name = spec.kernel_name
    if not isinstance(spec, Kernel):
        if not spec.tuned_fields:
            raise SpecError(f"{name} has no fields to leave open; compare its variants with pytile.benchmark.")
    elif not spec.tune:
        raise SpecError(
            f"{name} has no fields to leave open, and no candidates for its constants; list some, as in "
            "@pytile.kernel(tune={'rows': [4, 8]}, reference=...)."
        )
    elif reference_of(spec) is None:
        raise SpecError(
            f"{name} has no reference to check its candidates against; give it one, as in "
            "@pytile.kernel(reference=lambda a, b: a @ b.T, ...)."
        )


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

    For a `@pytile.kernel`, the candidates are those of its `tune`, and the result has the winners as its `constants`.
    """
    check_tunable(spec)
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise SpecError(f"budget={budget!r}, but it must be a positive number of seconds.")
    path = _records_path(records)
    mode, stream, _ = (kwargs.pop(name, None) for name in ("mode", "stream", "workspace"))
    if mode not in (None, "gpu"):
        raise SpecError(f"mode={mode!r}, but only a GPU can be timed; leave mode out.")
    request = _Request(args, kwargs, stream, budget, path)
    return cast(Spec, _tune_kernel(spec, request) if isinstance(spec, Kernel) else _tune_operator(spec, request))
