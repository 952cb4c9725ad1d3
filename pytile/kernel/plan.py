"""A spec, traced for one kind of arguments."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar, cast, overload

import attrs

from pytile.core.errors import SpecError
from pytile.ir.host import host_value
from pytile.ir.printer import format_program
from pytile.kernel.binding import Binding
from pytile.kernel.call import Call, bind, checked_sizes
from pytile.kernel.entries import Entries, Prepared, run_first
from pytile.kernel.entry import NO_ENTRY, Route
from pytile.kernel.launcher import Launcher
from pytile.kernel.operator import OperatorBase, bound_by
from pytile.kernel.passed import Passed, spelt_place
from pytile.kernel.traced import TracedKernel
from pytile.runtime.arrays import Array
from pytile.runtime.device import Device
from pytile.sim.options import Request, SimulationOptions

if TYPE_CHECKING:
    from pytile.explain.explanation import Explanation
    from pytile.explain.survey import Survey
    from pytile.runtime.compilers import CompiledKernel
    from pytile.sim.report import Report

Spec_co = TypeVar("Spec_co", bound=OperatorBase, covariant=True)


class Plan(Generic[Spec_co]):
    """Made by `spec.plan(...)`. It serves any sizes of its kind, never recompiles, and refuses another kind."""

    def __init__(self, call: Call) -> None:
        """It keeps the call's sizes, and none of its arrays."""
        self._kernel = call.kernel
        self._arguments = call.passed.arguments
        self._binding = call.binding
        self._place = call.passed.place
        self._compute_units = call.compute_units
        self._entries = Entries()
        self._launchers: dict[Device, dict[tuple[int, ...], Launcher]] = {}

    @property
    def spec(self) -> Spec_co:
        """The spec with every choice filled in."""
        return cast(Spec_co, self._kernel.spec)

    @property
    def name(self) -> str:
        """The kernel's configuration, spelt out."""
        return self._kernel.name

    @property
    def grid(self) -> tuple[int, ...]:
        """The main launch's blocks along x, y and z, for the sizes that the plan was made with."""
        values = self._kernel.variables.values(self._binding, self._compute_units)
        return tuple(host_value("the grid", size, values) for size in self._kernel.program.main.grid)

    @property
    def block(self) -> int:
        """The threads in a block of the main launch."""
        program = self._kernel.program
        return int(program.main.warps * program.target.warp_size)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs, for the sizes that the plan was made with."""
        return checked_sizes(self._kernel, self._binding, self._compute_units)[1]

    @property
    def ir(self) -> str:
        """The ops that are simulated and printed, as text for reading. Its form may change."""
        return format_program(self._kernel.program)

    @property
    def source(self) -> str:
        """Self-contained HIP."""
        return self._kernel.source

    def compile(self) -> "CompiledKernel":
        """Compiles the source for the plan's target, or fetches it from the cache. Needs no GPU."""
        program = self._kernel.program
        compiled = self._kernel.compiled(program.target)
        self._kernel.warn_of_spills(compiled, program.target)
        lds_bytes = max(launch.lds_bytes for launch in program.launches)
        return attrs.evolve(compiled, resources=attrs.evolve(compiled.resources, lds_bytes=lds_bytes))

    def explain(self) -> "Explanation":
        """Why the kernel is as fast as it is, at the sizes that the plan was made with. Print it. Needs no GPU."""
        from pytile.kernel.explaining import explanation_of

        return explanation_of(self._kernel, self._binding, self._compute_units)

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
        """As calling the spec, with less to check."""
        result = self._entries.latest(args, kwargs, mode, stream, workspace)
        if result is NO_ENTRY:
            result = self._entries.search(args, kwargs, mode, stream, workspace)
        if result is not NO_ENTRY:
            return result
        call = call_of_plan(self, args, kwargs)
        # An entry that binds in another way might serve the plan's own call too, and change its meaning.
        may_be_kept = call.binding is self._binding or self._binds_as_it_did()
        prepared = Prepared(call, self._entries if may_be_kept else None, self._route, ())
        return run_first(prepared, args, kwargs, mode, stream, workspace)

    def _binds_as_it_did(self) -> bool:
        try:
            return bound_by(self._kernel.spec, self._arguments) == self._binding
        except SpecError:
            return False

    def _route(self, device: Device) -> Route:
        variables = self._kernel.variables

        def is_served(binding: Binding) -> bool:
            return not variables.kind.mismatches(binding)

        return Route(self._kernel.spec, is_served, variables, {}, self._launchers.setdefault(device, {}))

    def simulate(
        self,
        /,
        *args: object,
        blocks: object = None,
        at: object = None,
        options: SimulationOptions | None = None,
        **kwargs: object,
    ) -> "Report":
        """As the spec's `simulate`."""
        return call_of_plan(self, args, kwargs).report(Request.of(blocks, at, options))

    def export(self, directory: str | os.PathLike[str], name: str | None = None) -> list[Path]:
        """Writes the source, a C header, a launcher and a Makefile, which build without Python. Returns their paths."""
        from pytile.kernel.export import export

        return export(self._kernel, self._binding, self._compute_units, Path(directory), name)

    def __reduce__(self) -> NoReturn:
        raise SpecError("a plan holds a trace and loaded kernels, and cannot be pickled; pickle plan.spec instead.")

    def __repr__(self) -> str:
        return f"<Plan {self.name}>"


def kernel_of(plan: Plan[OperatorBase]) -> TracedKernel:
    return plan._kernel


def surveys_of_plan(plan: Plan[OperatorBase]) -> "list[Survey]":
    """What `explain` counts, for fitting the rates at which it times that."""
    from pytile.kernel.explaining import surveys_of

    return surveys_of(plan._kernel, plan._binding, plan._compute_units)


def is_plan_of(plan: Plan[OperatorBase], call: Call) -> bool:
    made_with = plan._binding, plan._place, plan._compute_units
    return made_with == (call.binding, call.passed.place, call.compute_units)


def call_of_plan(plan: Plan[OperatorBase], args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
    kernel = plan._kernel
    passed = Passed(kernel.spec, args, kwargs)
    # The very call that the plan was made with keeps its meaning, whatever has changed that binding reads.
    binding = bind(kernel.spec, passed, plan._binding if passed.arguments == plan._arguments else None)
    reasons = kernel.variables.kind.mismatches(binding)
    if plan._place and passed.place != plan._place:
        reasons.append(f"the arrays are on {spelt_place(passed.place)}, not {spelt_place(plan._place)}")
    if reasons:
        advice = "Call the spec, which picks a kernel for each kind, or make a plan for these arguments."
        raise SpecError(f"this plan serves another kind of arguments: {'; '.join(reasons)}. {advice}")
    return Call(kernel, passed, binding)
