"""A spec, traced for one kind of arguments. Codegen and the compilers are imported late, for a quick start."""

import functools
import os
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import attrs

from pytile.core.errors import SpecError
from pytile.ir.host import host_value
from pytile.ir.passes import lower
from pytile.ir.printer import format_program
from pytile.ir.program import Program
from pytile.kernel.arguments import Arguments, common_place
from pytile.kernel.binding import Binding
from pytile.kernel.call import Call
from pytile.kernel.kind import Symbols
from pytile.kernel.repeats import Repeats, fingerprint
from pytile.kernel.sources import cached_source, rendered
from pytile.runtime.arrays import Place
from pytile.runtime.device import Device
from pytile.sim.options import Request, SimulationOptions
from pytile.targets import Target

if TYPE_CHECKING:
    from pytile.kernel.spec import KernelSpec
    from pytile.runtime.compilers import CompiledKernel
    from pytile.sim.report import Report

MOST_CALLS = 4096


class Plan:
    """Made by `spec.plan(...)`. It serves any sizes of its kind, never recompiles, and refuses another kind."""

    def __init__(
        self, spec: "KernelSpec", trace: Program, symbols: Symbols, binding: Binding, place: Place, compute_units: int
    ) -> None:
        self._spec, self._symbols, self._place, self._compute_units = spec, symbols, place, compute_units
        self._program = lower(trace)
        self._name, self._binding = spec._name(binding), binding
        self._calls: dict[Any, Call] = {}
        self._repeats = Repeats()
        self._loaded: dict[Device, list[Any]] = {}

    def _for_call(self, signature: Hashable, call: Call) -> "Plan":
        """The same kernel, describing this call's sizes. It keeps the call as it was bound."""
        plan = self
        if self._binding.views != call.binding.views:
            plan = object.__new__(Plan)
            vars(plan).update(vars(self), _binding=call.binding, _calls={}, _repeats=Repeats())
        if len(plan._calls) < MOST_CALLS:
            plan._calls[signature] = call
        return plan

    @property
    def spec(self) -> Any:
        """The spec with every choice filled in."""
        return self._spec

    @property
    def name(self) -> str:
        """The kernel's configuration, spelt out."""
        return self._name

    @property
    def grid(self) -> tuple[int, ...]:
        """The main launch's blocks along x, y and z, for the sizes that the plan was made with."""
        values = self._symbols.values(self._binding, self._compute_units)
        return tuple(host_value("the grid", size, values) for size in self._program.main.grid)

    @property
    def block(self) -> int:
        """The threads in a block of the main launch."""
        return int(self._program.main.warps * self._program.target.warp_size)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs, for the sizes that the plan was made with."""
        return Call(self, self._binding, ()).workspace_bytes

    @property
    def ir(self) -> str:
        """The ops that are simulated and printed, as text for reading. Its form may change."""
        return format_program(self._program)

    @functools.cached_property
    def source(self) -> str:
        """Self-contained HIP."""
        return rendered(self._program, self._spec._symbol)

    def _compiled(self, target: Target) -> "CompiledKernel":
        from pytile.runtime.compilers import compile_source

        if "source" not in vars(self):
            self.source = cached_source(self._program, self._spec._symbol)
        if target.vendor != "amd":
            return compile_source(self.source, target)
        from pytile.ir.outline import outline

        return compile_source(self.source, target, [outline(launch) for launch in self._program.launches])

    def compile(self) -> "CompiledKernel":
        """Compiles the source for the plan's target, or fetches it from the cache. Needs no GPU."""
        compiled = self._compiled(self._program.target)
        lds_bytes = max(launch.lds_bytes for launch in self._program.launches)
        return attrs.evolve(compiled, resources=attrs.evolve(compiled.resources, lds_bytes=lds_bytes))

    def _functions(self, device: Device) -> list[Any]:
        if device not in self._loaded:
            from pytile.codegen.kernel import symbol

            binary = self._compiled(device.target).binary
            self._loaded[device] = [
                device.load(binary, symbol(launch), launch.lds_bytes) for launch in self._program.launches
            ]
        return self._loaded[device]

    def _arguments(self, args: Any, kwargs: Any) -> Arguments:
        return self._spec._arguments(args, kwargs)

    def _call(self, arguments: Arguments) -> Call:
        call = self._calls.get(arguments.signature)
        if call is None:
            binding = self._spec._bind(dict(arguments.signature))
            reasons, place = self._symbols.kind.mismatches(binding), common_place(arguments.signature)
            if self._place and place != self._place:
                reasons.append(
                    f"the arrays are on {f'GPU {place[1]}' if place else 'the host'}, not GPU {self._place[1]}"
                )
            if reasons:
                advice = "Call the spec, which picks a kernel for each kind, or make a plan for these arguments."
                raise SpecError(
                    *(f"this plan serves another kind of arguments: {reason}. {advice}" for reason in reasons)
                )
            if len(self._calls) >= MOST_CALLS:
                self._calls.clear()
            call = self._calls[arguments.signature] = Call(self, binding, arguments.signature)
        return call

    def __call__(
        self, /, *args: Any, mode: str | None = None, stream: Any = None, workspace: Any = None, **kwargs: Any
    ) -> Any:
        """As calling the spec, with less to check."""
        key = fingerprint(args, kwargs) if mode is stream is workspace is None else None
        if repeat := self._repeats.get(key):
            return repeat(args, kwargs)
        return self._repeats.run_first(key, self, args, kwargs, mode, stream, workspace)

    def simulate(
        self, /, *args: Any, blocks: Any = None, at: Any = None, options: SimulationOptions | None = None, **kwargs: Any
    ) -> "Report":
        """As the spec's `simulate`."""
        arguments = self._arguments(args, kwargs)
        return self._call(arguments).report(arguments, Request.of(blocks, at, options))

    def export(self, directory: str | os.PathLike[str], name: str | None = None) -> list[Path]:
        """Writes the source, a C header, a launcher and a Makefile, which build without Python. Returns their paths."""
        from pytile.kernel.export import export

        return export(self, Path(directory), name)

    def __reduce__(self) -> NoReturn:
        raise SpecError("a plan holds a trace and loaded kernels, and cannot be pickled; pickle plan.spec instead.")

    def __repr__(self) -> str:
        return f"<Plan {self.name}>"
