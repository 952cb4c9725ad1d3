"""The search among a `@pytile.kernel`'s candidates: each in turn is compiled, checked and timed."""

import contextlib
import inspect
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from pytile.core import dtypes
from pytile.core.errors import CompileError, DeviceError, SpecError
from pytile.kernel.call import Call
from pytile.kernel.decorator import Kernel, reference_of
from pytile.kernel.operator import Reference
from pytile.tuning.candidates import Candidates, kernel_in, name_of
from pytile.tuning.race import WORKERS, Race, Timed
from pytile.tuning.tolerance import Expected, default_tolerance
from pytile.tuning.trials import Trials

_logger = logging.getLogger("pytile")
_UNTIL = 0.92  # of the budget; the play-off takes the rest


class _Bench(NamedTuple):
    """The arrays on which candidates run, and what they have to leave in them."""

    trials: Trials
    expected: dict[str, Expected]


def _expected(call: Call, reference: Reference) -> dict[str, Expected]:
    spec, results = kernel_in(call), call.binding.results
    tolerance = spec.tolerance
    if tolerance is None:
        tolerance = default_tolerance(view.layout.dtype for view in call.binding.views.values())
    arrays = zip(results, reference if isinstance(reference, tuple) else [reference])
    checked = {name: np.asarray(array) for name, array in arrays if array is not None and np.size(array)}
    if all(dtypes.is_float(array.dtype) and np.isnan(array).all() for array in checked.values()):
        raise SpecError(f"the reference of {spec.kernel_name} gives only NaN, which checks nothing; tune on real data.")
    return {name: Expected(name, array, results[name].dtype, tolerance) for name, array in checked.items()}


class KernelSearch:
    def __init__(
        self, candidates: Candidates, race: Race, reference: Callable[[Kernel], Reference], stream: int
    ) -> None:
        self._candidates = candidates
        self._race = race
        self._reference = reference
        self._stream = stream
        self._stack = contextlib.ExitStack()
        self._bench: dict[object, _Bench] = {}

    def _bench_for(self, call: Call) -> _Bench:
        """All candidates share one, unless a tuned constant changes the reference or the outputs that are made."""
        spec = kernel_in(call)
        function = reference_of(spec)
        assert function and spec.constants
        named = [spec.constants[name] for name in inspect.signature(function).parameters if name in spec.constants]
        key = (repr(named), *named, *call.binding.results.values())
        if key not in self._bench:
            expected = _expected(call, self._reference(spec))
            self._bench[key] = _Bench(Trials(self._stack, call, self._stream), expected)
        return self._bench[key]

    def _try(self, call: Call, compiled: Future[object]) -> None:
        candidate = kernel_in(call)
        trials, expected = self._bench_for(call)
        try:
            compiled.result()
            results = trials.results(call)
        except (SpecError, CompileError, DeviceError) as error:
            self._candidates.leave_out(candidate, str(error))
            return
        faults = (each.fault_in(results[name]) for name, each in expected.items())
        if fault := next(filter(None, faults), None):
            self._candidates.leave_out(candidate, fault, is_wrong=True)
        else:
            self._race.time(call, trials, name_of(candidate))

    def _goes_on(self) -> bool:
        """Past the budget too, until some candidate is right."""
        return not self._race.timed or self._race.spent() < _UNTIL

    def _tell_what_was_left_out(self) -> None:
        candidates = self._candidates
        for name, reason, is_wrong in candidates.left_out.values():
            if is_wrong:
                warnings.warn(f"tuning leaves out {name}: {reason}", stacklevel=5)
            else:
                _logger.warning("tuning leaves out %s: %s", name, reason)
        count = math.prod(map(len, candidates.open.values()))
        if untried := count - len(candidates.left_out) - len(self._race.timed):
            _logger.warning("tuning had no time for %d of %d candidates; give it a larger budget.", untried, count)

    def run(self, calls: Iterator[Call]) -> Timed:
        """In batches, since threads that compile would slow the launches that are being timed."""
        with self._stack, self._race.status:
            self._race.show()
            pool = ThreadPoolExecutor(WORKERS, "pytile-tune")
            self._stack.callback(pool.shutdown, cancel_futures=True)
            while self._goes_on() and (batch := list(itertools.islice(calls, WORKERS))):
                compiles: list[Future[object]] = [
                    pool.submit(call.kernel.compiled, call.device.target) for call in batch
                ]
                self._bench_for(batch[0])  # the reference is computed meanwhile
                wait(compiles)
                for call, compiled in zip(batch, compiles):
                    self._try(call, compiled)
            if not self._race.timed:
                raise self._candidates.none_is_left()
            best = self._race.play_off()
        self._tell_what_was_left_out()
        return best
