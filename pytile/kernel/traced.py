"""A program with its source, binaries and launchers. Codegen and the compilers are imported late, for a quick start."""

from typing import TYPE_CHECKING

from pytile.core.errors import DeviceError
from pytile.ir.host import host_work
from pytile.ir.passes import lower
from pytile.ir.program import Program
from pytile.kernel.launcher import Launcher, make_launcher
from pytile.kernel.operator import OperatorBase
from pytile.kernel.sources import cached_source, rendered
from pytile.kernel.symbols import HostVariables
from pytile.kernel.warning import warn_at_users_line
from pytile.runtime.device import Device
from pytile.runtime.launch import LoadedLaunch
from pytile.targets import Target, can_run

if TYPE_CHECKING:
    from pytile.runtime.compilers import CompiledKernel


class TracedKernel:
    """It serves any sizes of its kind. `spec` has every field filled in."""

    def __init__(self, spec: OperatorBase, trace: Program, variables: HostVariables) -> None:
        self.spec = spec
        self.variables = variables
        self.program = lower(trace)
        self.work = host_work(self.program)
        self.name = spec.name_plan(variables.symbols)
        self._source: str | None = None
        self._has_warned = False
        self._launchers: dict[Device, Launcher] = {}

    @property
    def source(self) -> str:
        if self._source is None:
            self._source = rendered(self.program, self.spec.kernel_name)
        return self._source

    def stored_source(self) -> str:
        """The same, by way of the disk cache."""
        if self._source is None:
            self._source = cached_source(self.program, self.spec.kernel_name)
        return self._source

    def compiled(self, target: Target) -> "CompiledKernel":
        from pytile.runtime.compilers import compile_source

        if target.vendor != "amd":
            return compile_source(self.stored_source(), target)
        from pytile.ir.outline import outline

        return compile_source(self.stored_source(), target, [outline(launch) for launch in self.program.launches])

    def warn_of_spills(self, compiled: "CompiledKernel", target: Target) -> None:
        """Once. Compiling alone says nothing, so that the tuner can pass over a candidate that spills."""
        if not compiled.resources.spills or self._has_warned:
            return
        from pytile.explain.pressure import spill_warning
        from pytile.runtime.compilers import resources_of_each

        self._has_warned = True
        for launch, used in zip(self.program.launches, resources_of_each(compiled, self.stored_source(), target)):
            if text := spill_warning(launch, target, used):
                warn_at_users_line(text)

    def check_device(self, device: Device) -> None:
        if not can_run(device.target, self.program.target):
            raise DeviceError(
                f"this kernel is for {self.program.target}, but {device.name} is {device.target}; leave `target` out, "
                "or pass mode='sim'."
            )

    def launcher(self, device: Device) -> Launcher:
        """Compiles and loads the kernel, the first time."""
        if device not in self._launchers:
            from pytile.codegen.kernel import symbol

            self.check_device(device)
            compiled = self.compiled(device.target)
            self.warn_of_spills(compiled, device.target)
            kernels = [
                LoadedLaunch(device, device.load(compiled.binary, symbol(launch), launch.lds_bytes), launch, self.name)
                for launch in self.program.launches
            ]
            self._launchers[device] = make_launcher(self.work, self.variables, kernels, self.program.read_late)
        return self._launchers[device]
