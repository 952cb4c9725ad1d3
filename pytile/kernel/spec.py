"""The base of every operator."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs
import numpy as np

from pytile.core.checks import one_of
from pytile.core.dtypes import ELEMENT_TYPES
from pytile.core.errors import SpecError
from pytile.core.reprs import spec_repr
from pytile.kernel.arguments import Arguments, common_place, layouts
from pytile.kernel.binding import Binding
from pytile.kernel.call import Call
from pytile.kernel.captures import Captures
from pytile.kernel.digest import digest
from pytile.kernel.kind import Kind, Symbols
from pytile.kernel.memo import Known, Memo, Reading, Signature, Traced
from pytile.kernel.plan import Plan
from pytile.kernel.repeats import fingerprint
from pytile.lang.trace import ProgramTrace, reference_mode
from pytile.lang.trials import trace_program
from pytile.lang.view import TensorView
from pytile.runtime import staging
from pytile.runtime.adapters import library_of
from pytile.runtime.device import Device, find_device, get_device, is_driver_started
from pytile.runtime.inventory import Card, first_card
from pytile.sim.options import Request, SimulationOptions
from pytile.targets import DEFAULT_TARGET, TARGETS, Target

if TYPE_CHECKING:
    from pytile.sim.report import Report


def _card_for_host_arrays() -> Card | Device | None:
    """The GPU that `mode="gpu"` would use. They may only be simulated, so no driver is started for it."""
    return find_device() if is_driver_started() else first_card()


@attrs.frozen(kw_only=True, repr=False)
class KernelSpec:
    """A frozen description of a kernel. Fields that are left out are chosen for the target and the problem."""

    target: str | None = attrs.field(default=None, validator=one_of(*TARGETS))
    _memo: Memo = attrs.field(factory=Memo, init=False, eq=False, repr=False)

    __repr__ = spec_repr

    # ---- What an operator supplies ----

    _operands: ClassVar[tuple[str, ...]]
    _tuned_fields: ClassVar[tuple[str, ...]] = ()  # that decide its speed, and not its meaning

    @property
    def _symbol(self) -> str:
        """A short name, for the main launch."""
        raise NotImplementedError

    def _positional(self) -> tuple[str, ...]:
        return self._operands

    def _is_literal(self, name: str) -> bool:
        return name.endswith("_shape")

    def _bind(self, given: Mapping[str, Any]) -> Binding:
        """Checks the described arguments, and says how the kernel sees them."""
        raise NotImplementedError

    def _check_values(self, arrays: Mapping[str, Any]) -> None:
        """Refuses arrays by their contents. It is called only for host arrays, since a launch never synchronises."""

    def _resolve(self, binding: Binding, views: Mapping[str, TensorView], target: Target, compute_units: int) -> Self:
        """The spec with every field filled in. The views have this call's sizes."""
        return self.replace(target=target.name)

    def _choices(self) -> Hashable:
        """All that `_resolve` reads of the spec. Until it changes, a call that is traced again keeps its defaults."""
        return repr(self), *(id(getattr(self, field.name)) for field in attrs.fields(type(self)))

    def _candidates(
        self, binding: Binding, views: Mapping[str, TensorView], target: Target, compute_units: int
    ) -> Iterable[dict[str, Any]]:
        """For the tuner: other ways to fill in the open fields, the most promising first. Some may be refused."""
        return ()

    def _refinements(self, best: Self) -> Iterable[dict[str, Any]]:
        """For the tuner: small changes to the fastest so far, in fields that this spec leaves open."""
        return ()

    def _allowed(self, recorded: Self) -> Self:
        """For the tuner: the fields of a record, less the choices that may not be made for this spec."""
        return recorded

    def _trace(self, program: ProgramTrace, symbols: Symbols) -> None:
        raise NotImplementedError

    def _name(self, binding: Binding) -> str:
        return f"{self._symbol}_{self.target}"

    def _reference(self, binding: Binding, values: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _alternatives(self) -> Iterator[dict[str, Any]]:
        """Changes that might make a refused spec work, the smallest first."""
        return iter(())

    # ---- The public surface ----

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        known = [field.alias for field in attrs.fields(type(self)) if field.init]
        if unknown := [name for name in changes if name not in known]:
            raise SpecError(f"{type(self).__name__} has no field {unknown[0]!r}; its fields are {', '.join(known)}.")
        return attrs.evolve(self, **changes)

    def __call__(
        self, /, *args: Any, mode: str | None = None, stream: Any = None, workspace: Any = None, **kwargs: Any
    ) -> Any:
        """Simulates host arrays and launches on device tensors; `mode="gpu"` or `"sim"` says otherwise."""
        memo, key = self._memo, fingerprint(args, kwargs) if mode is stream is workspace is None else None
        captures = memo.captures
        if (repeat := memo.repeats.get(key)) and captures and not captures.changed() and not captures.unwatchable:
            return repeat(args, kwargs)
        if mode == "gpu":
            find_device()  # it will be started anyway, and knows the card best
        return memo.repeats.run_first(key, self, args, kwargs, mode, stream, workspace)

    def simulate(
        self, /, *args: Any, blocks: Any = None, at: Any = None, options: SimulationOptions | None = None, **kwargs: Any
    ) -> "Report":
        """Runs the simulator and reports on the run; only some `blocks`, or those that make the element `at`."""
        arguments = self._arguments(args, kwargs)
        return self._call(arguments).report(arguments, Request.of(blocks, at, options))

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Traces the kernel for this kind of arguments, which may be arrays or `TensorSpec`s. Needs no GPU."""
        arguments = self._arguments(args, kwargs)
        call = self._call(arguments, warns=False)
        return call.plan._for_call(arguments.signature, call)

    def why_unsupported(self, /, *args: Any, **kwargs: Any) -> list[str]:
        """The reasons why this call would be refused; empty if it would not."""
        try:
            options = [kwargs.pop(name, None) for name in ("mode", "stream", "workspace")]
            arguments = self._arguments(args, kwargs)
            self._call(arguments, warns=False).check(arguments, *options)
        except SpecError as error:
            return error.reasons
        return []

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same mathematics in float64 NumPy, with no tiles and no rounding. It changes none of the arguments."""
        arguments = self._arguments(args, kwargs)
        binding, place = self._bind(dict(arguments.signature)), common_place(arguments.signature)
        given = dict(layouts(arguments.signature))
        if stand_ins := given.keys() - arguments.arrays.keys():
            raise SpecError(f"{min(stand_ins)} is a TensorSpec, which holds no data; only `plan` takes one.")
        arrays = {name: (layout, arguments.addresses[name]) for name, layout in given.items()}
        stream = next((layout.library.current_stream(place) for layout in given.values() if layout.library), 0)
        for array in arguments.arrays.values() if place else ():
            library_of(array.__class__).borrow(array, place, stream)  # type: ignore[union-attr]
        with (
            staging.on_host(get_device(*place) if place else None, arrays, (), stream) as views,
            np.errstate(all="ignore"),
        ):
            values = {
                name: view.astype(np.float64) if view.dtype in ELEMENT_TYPES else view.copy()
                for name, view in views.items()
            }
            with reference_mode():
                return self._reference(binding, values | {name: np.float64(x) for name, x in arguments.numbers.items()})

    # ---- From arguments to a plan ----

    def _arguments(self, args: Any, kwargs: Any) -> Arguments:
        return Arguments(self._symbol, self._positional(), self._is_literal, args, kwargs)

    def _call(self, arguments: Arguments, advises: bool = True, warns: bool = True) -> Call:
        memo, signature = self._memo, arguments.signature
        last = memo.calls.get(signature)
        if last and last.reading.holds(memo.captures, signature):
            return last.call
        captures = memo.current_captures(self)
        binding = self._bind(dict(signature))
        try:
            known = self._work_out(binding, signature, captures, last)
        except SpecError as error:
            raise (self._with_advice(error, signature) if advises else error) from None
        memo.keep_call(signature, known)
        if warns:
            memo.warn_once(self._symbol, known.reading, last)
        return known.call

    def _work_out(self, binding: Binding, signature: Signature, captures: Captures, last: Known | None) -> Known:
        """Keeps as much as it can: the last call's defaults, and the last plan if the trace is the same."""
        place, symbols, choices = common_place(signature), Symbols(Kind.of(binding)), self._choices()
        if last and last.choices == choices and last.binding == binding:
            resolved, compute_units = last.resolved, last.call.plan._compute_units
        else:
            last = None
            device = get_device(*place) if place else None if self.target else _card_for_host_arrays()
            target = TARGETS[self.target] if self.target else device.target if device else DEFAULT_TARGET
            compute_units = device.compute_units if device else target.compute_units
            resolved = self._resolve(binding, symbols.actual_views(binding), target, compute_units)
        key = (symbols.kind, place, repr(resolved))
        traced = self._memo.plans.get(key)
        if not (traced and traced.reading.holds(captures, signature)):
            reading = Reading.of(captures, signature)
            program = trace_program(
                TARGETS[str(resolved.target)], symbols.variables, lambda trace: resolved._trace(trace, symbols)
            )
            if traced and traced.digest == digest(program):
                traced.reading = reading
            else:
                traced = Traced(Plan(resolved, program, symbols, binding, place, compute_units), program, reading)
            self._memo.keep_plan(key, traced)
        call = last.call if last and last.call.plan is traced.plan else Call(traced.plan, binding, signature)
        return Known(call, traced.reading, binding, choices, resolved, traced.reading.changed())

    def _with_advice(self, error: SpecError, signature: Signature) -> SpecError:
        """Adds a nearby spec that has been seen to work."""
        for changes in self._alternatives():
            try:
                other = self.replace(**changes)
                captures = other._memo.current_captures(other)
                chosen = other._work_out(other._bind(dict(signature)), signature, captures, None).call.plan.spec
            except SpecError:
                continue
            fix = ", ".join(f"{name}={getattr(chosen, name)!r}" for name in changes)
            *others, last = error.reasons
            error.args = (*others, f"{last} This works: spec.replace({fix})")
            break
        return error
