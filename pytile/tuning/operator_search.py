"""The search among an operator's fields: the model's best tilings first, then small changes to the fastest."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from pytile.core.errors import CompileError, SpecError
from pytile.kernel.call import Call
from pytile.kernel.choosing import exact_context, with_fields
from pytile.kernel.operator import Fields, Reference, fitting
from pytile.kernel.spec import KernelSpec, call_without_advice
from pytile.tuning.checking import Check
from pytile.tuning.race import WORKERS, Race, Timed
from pytile.tuning.trials import Trials

_logger = logging.getLogger("pytile")
_MOST_TILINGS = 48


def _spec_of(call: Call) -> KernelSpec:
    return cast(KernelSpec, call.kernel.spec)


def _spills(call: Call) -> int:
    return call.kernel.compiled(call.device.target).resources.spills


class OperatorSearch:
    def __init__(self, spec: KernelSpec, default: Call, race: Race) -> None:
        self._spec = spec
        self._default = default
        self._race = race
        self._seen = {repr(default.kernel.spec)}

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

    def _try(self, specs: Iterator[KernelSpec], until: float) -> None:
        """In batches, since threads that compile would slow the launches that are being timed."""
        compiling = 0.0
        while self._race.spent() + compiling < until and (batch := list(itertools.islice(specs, WORKERS))):
            before = self._race.spent()
            calls = [call for call in self._pool.map(self._compiled, batch) if call]
            compiling = self._race.spent() - before
            for call in itertools.takewhile(lambda _: self._race.spent() < until, calls):
                try:
                    results = self._trials.results(call)
                except SpecError as error:  # there is no room for its workspace
                    _logger.debug("tuning leaves out %s: %s", call.kernel.name, error)
                    continue
                if all(self._checks[name].passes(result) for name, result in results.items()):
                    self._race.time(call, self._trials, call.kernel.name)
                else:
                    warnings.warn(f"tuning leaves out {call.kernel.name}: it differs from the reference.", stacklevel=5)

    def _rounds(self, candidates: Iterable[Fields]) -> Iterator[Iterator[KernelSpec]]:
        """Where tuned fields hold operators, each is searched in turn, and the others stay as in the fastest so far."""
        chosen = _spec_of(self._default)
        if not any(isinstance(getattr(chosen, name), KernelSpec) for name in chosen.tuned_fields):
            yield itertools.islice(self._unseen(self._spec, candidates), _MOST_TILINGS)
            return
        for _, of_one_part in itertools.groupby(candidates, key=set):
            yield self._unseen(_spec_of(self._race.timed[0].call), of_one_part)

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

    def run(self, reference: Callable[[], Reference], stream: int) -> Timed:
        spec, default = self._spec, self._default
        with contextlib.ExitStack() as stack, self._race.status:
            self._race.show()
            self._pool = ThreadPoolExecutor(WORKERS, "pytile-tune")
            stack.callback(self._pool.shutdown, cancel_futures=True)
            self._pool.submit(_spills, default)
            self._trials = Trials(stack, default, stream)
            self._check_default(reference())
            self._race.time(default, self._trials, default.kernel.name)
            for tilings in self._rounds(fitting(spec, spec.list_candidates(exact_context(spec, default)))):
                self._try(tilings, until=0.65)
            refined = None
            while refined is not self._race.timed[0].call:
                refined = self._race.timed[0].call
                best = _spec_of(refined)
                self._try(self._unseen(best, fitting(spec, spec.list_refinements(best))), until=0.92)
            return self._race.play_off()
