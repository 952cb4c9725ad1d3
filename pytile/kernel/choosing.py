"""From a call's binding to its kernel: the card, the kind, the buckets, the open fields and the trace."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import attrs

from pytile.core.errors import SpecError
from pytile.core.index import Var, variables
from pytile.ir.host import host_value
from pytile.kernel.binding import Binding
from pytile.kernel.call import Call, bind, compute_units_of
from pytile.kernel.digest import digest
from pytile.kernel.entries import Prepared
from pytile.kernel.entry import Route
from pytile.kernel.kind import Kind
from pytile.kernel.memo import Choices, Memo, State, Trace
from pytile.kernel.operator import Bucket, ChoiceContext, Fields, OperatorBase, checked_fields
from pytile.kernel.passed import Passed
from pytile.kernel.reading import Reading, objects_in
from pytile.kernel.symbols import HostVariables
from pytile.kernel.traced import TracedKernel
from pytile.lang.trace import ProgramTrace, add_limits
from pytile.lang.trials import trace_program
from pytile.runtime.arrays import Place
from pytile.runtime.device import Device, find_device, get_device, is_driver_started
from pytile.runtime.inventory import first_target
from pytile.targets import DEFAULT_TARGET, Target, get_target, target_on

Spec = TypeVar("Spec", bound=OperatorBase)
_MOST_BUCKETS = 1 << 14


def target_for(name: str | None, place: Place) -> Target:
    """Host arrays may only be simulated, so no driver is started for them."""
    if place:
        own = get_device(*place).target
        return target_on(own, name) if name else own
    if name:
        return get_target(name)
    if not is_driver_started():
        return first_target() or DEFAULT_TARGET
    device = find_device()
    return device.target if device else DEFAULT_TARGET


def _checked_buckets(spec: OperatorBase, host: HostVariables, target: Target) -> Mapping[str, Bucket]:
    buckets = spec.size_buckets(host.symbols, target)
    if not isinstance(buckets, Mapping):
        raise SpecError(f"{type(spec).__name__}.size_buckets returned {buckets!r}; return a dict of pytile.Buckets.")
    for name, bucket in buckets.items():
        if not isinstance(bucket, Bucket) or not variables(bucket.size) <= set(host.in_order):
            raise SpecError(
                f"{type(spec).__name__}.size_buckets gives {bucket!r} for {name!r}; give a pytile.Bucket of an index "
                "that is made from the symbols' sizes."
            )
        if bucket.rule is not None and not callable(bucket.rule):
            raise SpecError(
                f"{type(spec).__name__}.size_buckets gives {name!r} the rule {bucket.rule!r}; give a function that "
                "rounds a size, or None."
            )
    return buckets


def _bucket_sizes(buckets: Mapping[str, Bucket], values: Mapping[Var, int]) -> dict[str, int]:
    return {name: host_value(f"the bucket {name}", bucket.size, values) for name, bucket in buckets.items()}


def exact_context(spec: OperatorBase, call: Call) -> ChoiceContext:
    """For the tuner: a call's sizes as they are."""
    host, target = call.kernel.variables, call.kernel.program.target
    sizes = _bucket_sizes(_checked_buckets(spec, host, target), host.values(call.binding, call.compute_units))
    return ChoiceContext(host.symbols, sizes, target)


def with_fields(spec: Spec, fields: Fields, target: Target) -> Spec:
    """A card's name is kept, since its architecture alone would stand for another card."""
    names_this_card = spec.target is not None and get_target(spec.target) is target
    return spec.replace(**{**fields, "target": spec.target if names_this_card else target.name})


def _spelt_fields(spec: OperatorBase) -> Hashable:
    return tuple(repr(getattr(spec, field.name)) for field in attrs.fields(type(spec)) if field.init)


class Chooser:
    """Does for a first call as little as the spec's memo leaves to do."""

    def __init__(self, spec: OperatorBase, memo: Memo, passed: Passed) -> None:
        self._spec = spec
        self._memo = memo
        self._passed = passed
        self._state: State = memo.current_state(spec)
        self._binding = bind(spec, passed)
        self._kind = Kind.of(self._binding)
        self._target = target_for(spec.target, passed.place)
        self._traced_after_change: bool | None = None  # None unless this call is traced

    def choose(self) -> tuple[Prepared, Trace]:
        choices, compute_units = self._choices(), compute_units_of(self._target, self._passed.place)
        exact = _bucket_sizes(choices.buckets, choices.variables.values(self._binding, compute_units))
        sizes = {
            name: exact[name] if bucket.rule is None else bucket.rule(exact[name])
            for name, bucket in choices.buckets.items()
        }
        bucket = tuple(sizes.values())
        if len(choices.by_bucket) >= _MOST_BUCKETS:
            choices.forget_buckets()
        trace = choices.by_bucket.get(bucket) or choices.by_bucket.setdefault(bucket, self._choose(choices, sizes))
        call = Call(trace.kernel, self._passed, self._binding)
        reading = self._reading = choices.reading
        # The spec's own captures are looked at before any entry, and those of a call's constants by the entry.
        may_be_kept = reading.holds_for(objects_in(self._passed.arguments))

        def route(device: Device) -> Route:
            launchers = choices.launchers.setdefault(device, {})
            kept_reading = reading if may_be_kept else None
            return Route(self._spec, self._is_of_the_kind, choices.variables, choices.buckets, launchers, kept_reading)

        return Prepared(call, self._state.entries if may_be_kept else None, route, bucket), trace

    def warn_if_traced_again(self) -> None:
        if self._traced_after_change is not None:
            self._memo.warn_once(self._spec.kernel_name, self._reading, self._traced_after_change)

    def _is_of_the_kind(self, binding: Binding) -> bool:
        return Kind.of(binding) == self._kind

    def _choices(self) -> Choices:
        key, objects = (self._kind, self._target), objects_in(self._passed.arguments)
        choices = self._state.find(key, objects)
        if choices is None:
            reading, host = Reading(self._state.captures, objects), HostVariables(self._kind)
            choices = Choices(reading, host, _checked_buckets(self._spec, host, self._target))
            self._state.keep(key, choices)
        return choices

    def _choose(self, choices: Choices, sizes: Mapping[str, int]) -> Trace:
        target = self._target
        fields = self._spec.choose_fields(ChoiceContext(choices.variables.symbols, sizes, target))
        resolved = with_fields(self._spec, checked_fields(self._spec, fields), target)
        spelt = _spelt_fields(resolved)
        return choices.by_fields.get(spelt) or choices.by_fields.setdefault(
            spelt, self._trace(choices, resolved, spelt)
        )

    def _trace(self, choices: Choices, resolved: OperatorBase, spelt: Hashable) -> Trace:
        """Keeps the last kernel if the trace is the same."""
        host, target = choices.variables, self._target

        def trace_launches(program: ProgramTrace) -> None:
            add_limits(program, host.limits)
            resolved.trace_launches(program, host.symbols)

        program = trace_program(target, frozenset(host.in_order), trace_launches)
        if all(launch.auxiliary for launch in program.launches):
            raise SpecError(
                f"{type(resolved).__name__}.trace_launches has no main launch; add `with program.launch(...):`."
            )
        key = (self._kind, target, spelt)
        trace = self._memo.traces.get(key)
        self._traced_after_change = bool(trace and trace.changed_state)
        if trace is None or trace.digest != digest(program):
            trace = Trace(TracedKernel(resolved, program, host), program)
        trace.changed_state = choices.reading.changed()
        self._memo.keep_trace(key, trace)
        return trace
