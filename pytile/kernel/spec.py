"""The ways to call an operator."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self, cast, overload

import attrs
import numpy as np

from pytile.core.dtypes import FLOAT64_IN_REFERENCE
from pytile.core.errors import SpecError
from pytile.kernel.call import Call, as_returned, bind
from pytile.kernel.checks import check_form
from pytile.kernel.choosing import Chooser
from pytile.kernel.entries import Prepared, run_first
from pytile.kernel.entry import NO_ENTRY
from pytile.kernel.memo import Memo, Trace
from pytile.kernel.operator import OperatorBase, Reference, bound_by
from pytile.kernel.parts import wrapped_values
from pytile.kernel.passed import Outlined, Passed
from pytile.kernel.plan import Plan, is_plan_of
from pytile.lang.trace import reference_mode
from pytile.runtime import staging
from pytile.runtime.arrays import Array, TensorSpec
from pytile.runtime.device import find_device, get_device
from pytile.sim.options import Request, SimulationOptions

if TYPE_CHECKING:
    from pytile.sim.report import Report


@attrs.frozen(kw_only=True, repr=False)
class KernelSpec(OperatorBase):
    """A frozen description of a kernel. Fields that are left out are chosen for the target and the problem."""

    _memo: Memo = attrs.field(factory=Memo, init=False, eq=False, repr=False)

    @overload
    def __call__(self, first: Array, /, *args: object, mode: str | None = None, **kwargs: object) -> Array: ...

    @overload
    def __call__(self, /, *, mode: str | None = None, **kwargs: object) -> object: ...

    def __call__(
        self,
        /,
        *args: object,
        mode: str | None = None,
        stream: object = None,
        workspace: object = None,
        **kwargs: object,
    ) -> object:
        """Simulates host arrays and launches on device tensors; `mode="gpu"` or `"sim"` says otherwise."""
        state = self._memo.state
        if state is not None and not state.captures.changed():
            result = state.entries.latest(args, kwargs, mode, stream, workspace)
            if result is NO_ENTRY:
                result = state.entries.search(args, kwargs, mode, stream, workspace)
            if result is not NO_ENTRY:
                return result
        if mode == "gpu":
            find_device()  # it will be started anyway, and knows the card best
        return run_first(prepare_call(self, args, kwargs), args, kwargs, mode, stream, workspace)

    def simulate(
        self,
        /,
        *args: object,
        blocks: object = None,
        at: object = None,
        options: SimulationOptions | None = None,
        **kwargs: object,
    ) -> "Report":
        """Runs the simulator and reports on the run; only some `blocks`, or those that make the element `at`."""
        return call_of_spec(self, args, kwargs).report(Request.of(blocks, at, options))

    def plan(self, /, *args: object, **kwargs: object) -> Plan[Self]:
        """Traces the kernel for this kind of arguments, which may be arrays or `TensorSpec`s. Needs no GPU."""
        prepared, trace = _prepare(self, Passed(self, args, kwargs), warns=False)
        plan = trace.plan
        if plan is None or not is_plan_of(plan, prepared.call):
            plan = trace.plan = Plan(prepared.call)
        return cast(Plan[Self], plan)

    def outputs(self, /, *args: object, **kwargs: object) -> TensorSpec | Sequence[TensorSpec]:
        """A `TensorSpec` for each array that the call would return, in the same form, with nothing traced.

        Arguments may be arrays, `TensorSpec`s, or PyTorch's fake or meta tensors, and sizes may be its symbolic ints.
        """
        for name in ("mode", "stream", "workspace"):
            kwargs.pop(name, None)
        outlined = Outlined(self, args, kwargs)
        binding = bound_by(self, outlined.arguments)
        check_form(self.kernel_name, binding, outlined.array_names, outlined.number_names)
        specs = [TensorSpec(layout.shape, layout.dtype, layout.strides) for layout in binding.results.values()]
        return cast(TensorSpec | Sequence[TensorSpec], as_returned(binding, [*specs]))

    def why_unsupported(self, /, *args: object, **kwargs: object) -> list[str]:
        """The reasons why this call would be refused; empty if it would not."""
        mode, stream, workspace = (kwargs.pop(name, None) for name in ("mode", "stream", "workspace"))
        try:
            call = _prepare(self, Passed(self, args, kwargs), warns=False)[0].call
            call.check(cast(str | None, mode), stream, workspace)
        except SpecError as error:
            return error.reasons
        return []

    def reference(self, /, *args: object, **kwargs: object) -> Reference:
        """The same mathematics in float64 NumPy, with no tiles and no rounding. It changes none of the arguments."""
        passed = Passed(self, args, kwargs)
        binding = bind(self, passed)
        passed.require_data()
        stream = passed.current_stream()
        passed.borrow(stream)
        arrays = {name: (each.layout, each.location.address) for name, each in passed.arrays.items()}
        with staging.on_host(get_device(*passed.place) if passed.place else None, arrays, (), stream) as views:
            values = {
                name: view.astype(np.float64) if view.dtype in FLOAT64_IN_REFERENCE else view.copy()
                for name, view in views.items()
            }
        values |= {name: cast(np.ndarray, np.float64(number)) for name, number in passed.numbers.items()}
        with np.errstate(all="ignore"), reference_mode():
            values |= wrapped_values(binding, values)
            reference = self.compute_reference(values, passed.arguments)
        if reference is None or isinstance(reference, Mapping):
            raise SpecError(
                f"{type(self).__name__}.compute_reference returned {'None' if reference is None else 'a dict'}; "
                "return an array, or a tuple of them in the order of the binding's results."
            )
        return reference


@attrs.frozen(kw_only=True, repr=False)
class Operator(KernelSpec):
    """The base of the built-in operators, and of yours. docs/operators.md shows how to write one.

    A subclass is a frozen attrs class whose fields describe the kernel. It names its `operand_names`, and writes
    `bind_arguments`, `trace_launches` and `compute_reference`. If it lists `tuned_fields`, it fills them in by
    `list_candidates` or `choose_fields`. Calls, plans, the simulator, the tuner, export and PyTorch then all serve it.
    """


def run_if_warm(spec: KernelSpec, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The call's result if an entry serves it, and else NO_ENTRY, with nothing done."""
    state = spec._memo.state
    if state is None or state.captures.changed():
        return NO_ENTRY
    result = state.entries.latest(args, kwargs, None, None, None)
    return state.entries.search(args, kwargs, None, None, None) if result is NO_ENTRY else result


def attached_to(spec: KernelSpec) -> dict[str, object]:
    return spec._memo.attached


def prepare_call(spec: KernelSpec, args: Sequence[object], kwargs: Mapping[str, object]) -> Prepared:
    return _prepare(spec, Passed(spec, args, kwargs), warns=True)[0]


def call_of_spec(spec: KernelSpec, args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
    return prepare_call(spec, args, kwargs).call


def call_without_advice(spec: KernelSpec, passed: Passed) -> Call:
    return Chooser(spec, spec._memo, passed).choose()[0].call


def _prepare(spec: KernelSpec, passed: Passed, warns: bool) -> tuple[Prepared, Trace]:
    chooser = Chooser(spec, spec._memo, passed)
    try:
        chosen = chooser.choose()
    except SpecError as error:
        raise _with_advice(spec, passed, error) from None
    if warns:
        chooser.warn_if_traced_again()
    return chosen


def _with_advice(spec: KernelSpec, passed: Passed, error: SpecError) -> SpecError:
    """Adds a nearby spec that has been seen to work."""
    for changes in spec.list_alternatives():
        try:
            chosen = call_without_advice(spec.replace(**changes), passed).kernel.spec
        except SpecError:
            continue
        fix = ", ".join(f"{name}={getattr(chosen, name)!r}" for name in changes)
        *others, last = error.reasons
        error.args = (*others, f"{last} This works: spec.replace({fix})")
        break
    return error
