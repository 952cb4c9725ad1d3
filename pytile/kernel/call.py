"""One call, bound and given its kernel: its checks, its simulation, and its launch on copies of host arrays."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from pytile.core.errors import DeviceError, SpecError
from pytile.core.index import Var
from pytile.ir.host import host_value
from pytile.kernel.binding import Binding, writes_nothing, written_by
from pytile.kernel.checks import check_form, check_sizes, usable_bytes
from pytile.kernel.operator import OperatorBase, bound_by
from pytile.kernel.overlaps import check_overlaps, in_place_pairs
from pytile.kernel.parts import check_scattered_rows, checked_stand_ins
from pytile.kernel.passed import Passed, PassedArray, passed_array
from pytile.kernel.traced import TracedKernel
from pytile.kernel.workspace import refusing_no_room, require_room, spelt_size
from pytile.runtime import staging
from pytile.runtime.adapters import library_of, stream_number
from pytile.runtime.arrays import Library, Place, array_at
from pytile.runtime.device import Device, get_device
from pytile.targets import Target

if TYPE_CHECKING:
    from pytile.sim.options import Request
    from pytile.sim.report import Report
    from pytile.sim.run import Simulation


def choose_mode(mode: str | None, place: Place) -> str:
    chosen = os.environ.get("PYTILE_MODE") if mode is None else mode
    if chosen == "sim" or (chosen == "gpu" and mode):
        return chosen
    if mode is not None or chosen:
        given = f"mode={mode!r}" if mode is not None else f"PYTILE_MODE={chosen}"
        raise SpecError(f"{given} is not a mode; use mode='gpu', mode='sim' or PYTILE_MODE=sim, or leave it out.")
    return "gpu" if place else "sim"


def bind(operator: OperatorBase, passed: Passed, known: Binding | None = None) -> Binding:
    """The operator's binding, or one that is known to be it, once it has passed the checks that need no kernel."""
    binding = known or bound_by(operator, passed.arguments)
    check_form(operator.kernel_name, binding, passed.array_names, passed.number_names)
    for name in written_by(binding):
        if name in passed.arrays and not passed.arrays[name].location.is_writable:
            raise SpecError(f"{name} is read-only; pass a writable array, such as {name}.copy().")
    check_sizes(binding, passed.layouts)
    return binding


def compute_units_of(target: Target, place: Place) -> int:
    return get_device(*place).compute_units if place else target.compute_units


def as_returned(binding: Binding, results: list[object]) -> object:
    if binding.returns_list:
        return results
    return results[0] if len(results) == 1 else tuple(results)


def checked_sizes(kernel: TracedKernel, binding: Binding, compute_units: int) -> tuple[dict[Var, int], int]:
    """The host variables' values and the workspace's bytes, unless the kernel refuses them."""
    values = kernel.variables.values(binding, compute_units)
    workspace_bytes = host_value("the size of the workspace", kernel.work.workspace_bytes, values)
    if writes_nothing(binding):  # nothing is launched
        return values, workspace_bytes
    for what, size in kernel.work.fallible:
        host_value(what, size, values)
    found = [(limit, host_value("a size in the kernel", limit.value, values)) for limit in kernel.work.limits]
    if reasons := [limit.reason.format(value) for limit, value in found if value > limit.most]:
        if workspace_bytes >= 2**30:
            reasons[-1] += f" Its workspace would take {spelt_size(workspace_bytes)}."
        raise SpecError(*reasons)
    return values, workspace_bytes


class Call:
    def __init__(self, kernel: TracedKernel, passed: Passed, binding: Binding) -> None:
        self.kernel = kernel
        self.passed = passed
        self.binding = binding
        self.compute_units = compute_units_of(kernel.program.target, passed.place)
        self.workspace_bytes = checked_sizes(kernel, binding, self.compute_units)[1]
        self.is_empty = writes_nothing(binding)

    @property
    def device(self) -> Device:
        """The arrays' own, or for host arrays the first."""
        return get_device(*self.passed.place or ())

    def stream(self, stream: object) -> int:
        return self.passed.current_stream() if stream is None else stream_number(stream)

    # ---- Checks ----

    def check(self, mode: str | None, stream: object, workspace: object) -> None:
        """The refusals that depend on more than sizes."""
        mode = choose_mode(mode, self.passed.place)
        if stream is not None:
            stream_number(stream)
        self._check_overlaps(None if workspace is None else self.checked_workspace(workspace))
        if self.passed.stand_ins:
            return
        if self.passed.place is None:
            arrays = {name: array_at(each.layout, each.location.address) for name, each in self.passed.arrays.items()}
            self.kernel.spec.check_values(arrays | checked_stand_ins(self.binding, self.passed.arguments, arrays))
        if self.workspace_bytes and not self.is_empty:
            with contextlib.suppress(DeviceError):  # that there is no GPU is no reason against the arguments
                require_room(self.workspace_bytes, self.device if mode == "gpu" else None)

    def checked_workspace(self, workspace: object) -> PassedArray:
        array = passed_array("workspace", workspace)
        is_usable = array and array.location.is_writable and array.location.place == self.passed.place
        if not array or not is_usable or usable_bytes(array.layout) < self.workspace_bytes:
            found = f" This one has {usable_bytes(array.layout)} usable bytes." if array and is_usable else ""
            raise SpecError(
                f"workspace must be a contiguous, writable array of {self.workspace_bytes} bytes or more "
                f"(plan.workspace_bytes), aligned to 16 and on the operands' device; or leave it out.{found}"
            )
        return array

    def _check_overlaps(self, workspace: PassedArray | None) -> None:
        """A new result cannot overlap anything."""
        arrays = dict(self.given_views())
        written = [name for name in written_by(self.binding) if name in arrays]
        if workspace:
            arrays["workspace"] = workspace.layout, workspace.location.address
            written.append("workspace")
        check_overlaps(arrays, written, set(in_place_pairs(self.binding)) - self.kernel.program.read_late)

    # ---- Arrays ----

    def given_views(self) -> staging.Arrays:
        """The caller's arrays, as the kernel sees them."""
        arrays = self.passed.arrays
        views = self.binding.views.items()
        return {name: (view.layout, arrays[name].location.address) for name, view in views if name in arrays}

    def with_results(self) -> tuple[object, staging.Arrays]:
        """Makes the results that were not passed. Gives what the call returns, and all the views."""
        self.passed.require_data()
        given = self.passed.arrays
        for name in written_by(self.binding):
            if name in given:
                given[name].library.will_overwrite(given[name].array)
        first = next(iter(given.values()), None)
        library = first.library if first else cast(Library[object], library_of(np.ndarray))
        results, views = [], dict(self.given_views())
        for name, layout in self.binding.results.items():
            if name in given:
                results.append(given[name].array)
                continue
            array, address = library.empty(first and first.array, layout.shape, layout.strides, layout.dtype, None)
            results.append(array)
            views[name] = self.binding.views[name].layout, address
        return as_returned(self.binding, results), {name: views[name] for name in self.binding.views}

    # ---- Launching on memory of pytile's own ----

    def launch_at(self, addresses: Mapping[str, int], workspace: int, stream: int) -> Callable[[], None]:
        """A function that launches the kernel on other memory, in which each view lies as it does in the call."""
        device = self.device
        sizes = checked_sizes(self.kernel, self.binding, device.compute_units)[0].values()
        in_order = [addresses[name] for name in self.kernel.variables.tensors]
        numbers = [self.passed.numbers[name] for name in self.kernel.variables.kind.scalars]
        return functools.partial(self.kernel.launcher(device).launch, stream, workspace, *in_order, *sizes, *numbers)

    def device_workspace_bytes(self) -> int:
        return checked_sizes(self.kernel, self.binding, self.device.compute_units)[1]

    @contextlib.contextmanager
    def staged(self, views: staging.Arrays, copied_back: Collection[str], stream: int) -> Iterator[Callable[[], None]]:
        """Copies host arrays to the GPU, and yields a function that launches on the copies."""
        device, nbytes = self.device, self.device_workspace_bytes()
        self.kernel.launcher(device)  # so that a kernel which does not compile costs no copies
        with contextlib.ExitStack() as stack:
            with refusing_no_room(nbytes, device):
                workspace = stack.enter_context(staging.device_memory(device, nbytes))
            addresses = stack.enter_context(staging.on_device(device, views, copied_back, stream))
            yield self.launch_at(addresses, workspace, stream)

    def run_staged(self, stream: object, workspace: object) -> object:
        self.kernel.check_device(self.device)
        self.check("gpu", stream, workspace)
        returned, views = self.with_results()
        if not self.is_empty:
            with self.staged(views, written_by(self.binding), self.stream(stream)) as launch:
                launch()
        return returned

    # ---- Simulating ----

    def report(self, request: "Request") -> "Report":
        from pytile.sim.summary import summarize

        result, simulation = self.simulate(request)
        assert simulation is not None
        return summarize(simulation, self.kernel.name, result)

    def simulate(
        self, request: "Request | None", stream: object = None, workspace: object = None
    ) -> tuple[object, "Simulation | None"]:
        from pytile.sim.run import Simulation  # slow to import, and a launch never needs it

        compute_units = (request and request.options.compute_units) or self.compute_units
        values, workspace_bytes = checked_sizes(self.kernel, self.binding, compute_units)
        self.check("sim", stream, workspace)
        returned, views = self.with_results()
        if self.is_empty and request is None:
            return returned, None
        for what, size in self.kernel.work.fallible:  # a report gives the grid of an empty call too
            host_value(what, size, values)
        device, queue = self.device if self.passed.place else None, self.stream(stream)
        self.passed.borrow(queue)
        with staging.on_host(device, views, written_by(self.binding), queue) as arrays:
            tensors = {self.kernel.variables.tensors[name]: array for name, array in arrays.items()}
            with refusing_no_room(workspace_bytes, None):  # the simulator keeps records of each element, too
                simulation = Simulation(self.kernel.program, values, self.passed.numbers, tensors, request)
            if not self.is_empty:
                check_scattered_rows(self.binding, self.kernel.program, arrays)
                fresh = [name for name in self.binding.results if name not in self.passed.arrays]
                simulation.run(list(self.binding.results), fresh)
        return returned, simulation
