"""Everything about a call that its signature settles, worked out once; and running it."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from pytile.core import dtypes
from pytile.core.errors import DeviceError, SpecError
from pytile.core.index import Var, ceil_div
from pytile.ir.host import host_value, launch_expressions
from pytile.kernel.arguments import Arguments, check_overlaps, common_place, layouts
from pytile.kernel.binding import Binding
from pytile.kernel.workspace import refusing, require_room, spelt_size
from pytile.runtime import staging
from pytile.runtime.adapters import library_of, stream_number
from pytile.runtime.arrays import Layout, Place, array_at
from pytile.runtime.device import Device, get_device
from pytile.runtime.launch import Launcher, Packed

if TYPE_CHECKING:
    from pytile.kernel.plan import Plan
    from pytile.sim.options import Request
    from pytile.sim.report import Report
    from pytile.sim.run import Simulation

_MOST_PACKED = 64


def choose_mode(mode: str | None, place: Place) -> str:
    chosen = os.environ.get("PYTILE_MODE") if mode is None else mode
    if chosen == "sim" or (chosen == "gpu" and mode):
        return chosen
    if mode is not None or chosen:
        given = f"mode={mode!r}" if mode is not None else f"PYTILE_MODE={chosen}"
        raise SpecError(f"{given} is not a mode; use mode='gpu', mode='sim' or PYTILE_MODE=sim, or leave it out.")
    return "gpu" if place else "sim"


class Loaded(NamedTuple):
    device: Device
    launcher: Launcher
    starts: dict[str, int]  # of each part of the workspace
    workspace_bytes: int


class Call:
    def __init__(self, plan: "Plan", binding: Binding, signature: Any) -> None:
        self.plan = plan
        self.binding = attrs.evolve(binding, in_place=set(binding.in_place) - plan._program.read_late)
        self.place = common_place(signature)
        self._layouts = given = dict(layouts(signature))
        self._stand_ins = [name for name, layout in given.items() if layout.library is None]
        self.first = next(iter(given), "")
        self.library: Any = given[self.first].library if given else library_of(np.ndarray)
        self._hides_streams = any(layout.library and layout.library.hides_its_stream for layout in given.values())
        self._made = {
            name: binding.made.get(name, binding.views[name].layout)._replace(place=self.place)
            for name in binding.results
            if name not in given
        }
        self._written = [name for name, view in binding.views.items() if view.role != "input"]
        self.overwritten = [name for name in self._written if name in given]
        self.is_empty = all(0 in binding.views[name].layout.shape for name in self._written)
        self._loaded: Loaded | None = None
        self._packed: dict[Any, list[Packed]] = {}
        self.workspace_bytes = self._size_up(plan._compute_units)[2]

    @property
    def can_repeat(self) -> bool:
        """Whether a call is no more than making `fresh` and launching."""
        is_plain = all(layout.library is self.library and layout.dtype.kind != "c" for layout in self._layouts.values())
        return bool(self.place and is_plain and not self.is_empty and not self.binding.returns_list)

    @property
    def fresh(self) -> dict[str, Layout]:
        """What a launch allocates. The workspace is freed at once, as the library reuses memory in stream order."""
        scratch = Layout((max(self.loaded.workspace_bytes, 1),), (1,), dtypes.U8, 16, self.place, True, self.library)
        return self._made | ({"workspace": scratch} if self.loaded.starts else {})

    def _size_up(self, compute_units: int) -> tuple[Any, dict[str, int], int]:
        """The host variables' values, where each workspace starts, and the bytes of them all."""
        program = self.plan._program
        values = self.plan._symbols.values(self.binding, compute_units)
        starts, total = {}, 0
        for space in program.workspaces:
            starts[space.tensor.name] = total
            elements = host_value(f"the size of the workspace {space.tensor.name}", space.elements, values)
            total += ceil_div(elements * space.tensor.dtype.itemsize, 256) * 256
        if self.is_empty:  # nothing is launched
            return values, starts, total
        self._check_launches(values)
        found = [(limit, host_value("a size in the kernel", limit.value, values)) for limit in program.limits]
        if reasons := [limit.reason.format(value) for limit, value in found if value > limit.most]:
            if total >= 2**30:
                reasons[-1] += f" Its workspace would take {spelt_size(total)}."
            raise SpecError(*reasons)
        return values, starts, total

    def _check_launches(self, values: Mapping[Var, int]) -> None:
        for what, expression in launch_expressions(self.plan._program):
            host_value(what, expression, values)

    def require_data(self) -> None:
        if self._stand_ins:
            raise SpecError(f"{self._stand_ins[0]} is a TensorSpec, which holds no data; only `plan` takes one.")

    def make_results(self, arguments: Arguments, stream: int | None) -> None:
        self.require_data()
        for name in self.overwritten:
            self._layouts[name].library.will_overwrite(arguments.arrays[name])  # type: ignore[union-attr]
        for name, layout in self._made.items():
            like = arguments.arrays.get(self.first)
            arguments.arrays[name], arguments.addresses[name] = self.library.empty(like, layout, stream)

    def _results(self, arrays: Mapping[str, Any]) -> Any:
        results = [arrays[name] for name in self.binding.results]
        return results if self.binding.returns_list else results[0] if len(results) == 1 else tuple(results)

    def _arrays(self, arguments: Arguments) -> staging.Arrays:
        return {name: (view.layout, arguments.addresses[name]) for name, view in self.binding.views.items()}

    def _given(self, arguments: Arguments) -> Iterator[tuple[str, tuple[Layout, int]]]:
        return ((name, (layout, arguments.addresses[name])) for name, layout in layouts(arguments.signature))

    def stream(self, stream: Any) -> int:
        if stream is not None:
            return stream_number(stream)
        return int(self.library.current_stream(self.place)) if self.library else 0

    def check(self, arguments: Arguments, mode: str | None, stream: Any, workspace: Any) -> None:
        """The refusals that depend on more than the signature."""
        mode = choose_mode(mode, self.place)
        if stream is not None:
            stream_number(stream)
        supplied = None if workspace is None else self._check_workspace(workspace, self.workspace_bytes)
        check_overlaps(self.binding, arguments.addresses, supplied)
        if self._stand_ins:
            return
        if self.place is None:
            self.plan.spec._check_values({name: array_at(*array) for name, array in self._given(arguments)})
        if self.workspace_bytes and not self.is_empty:
            with contextlib.suppress(DeviceError):  # that there is no GPU is no reason against the arguments
                require_room(self.workspace_bytes, get_device(*self.place or ()) if mode == "gpu" else None)

    def run(self, arguments: Arguments, mode: str | None, stream: Any, workspace: Any) -> Any:
        if choose_mode(mode, self.place) == "sim":
            return self._simulate(arguments, None, stream, workspace)[0]
        device, launcher, starts, needed = self.loaded
        queue = self.stream(stream)
        self.make_results(arguments, None if stream is None else queue)
        if self.is_empty:
            return self._results(arguments.arrays)
        if self.place is None:
            self.check(arguments, mode, stream, workspace)
            with self.on_device(arguments, self._written, queue) as launch:
                launch()
            return self._results(arguments.arrays)
        addresses, numbers = arguments.addresses, arguments.numbers
        supplied = None if workspace is None else self._check_workspace(workspace, needed)
        if supplied:
            addresses["workspace"] = supplied[1]
        elif starts:
            like, empty = arguments.arrays[self.first], refusing(self.library.empty, needed, device)
            workspace, addresses["workspace"] = empty(like, self.fresh["workspace"], queue)
        key = (*addresses.values(), *map(float.hex, numbers.values()))
        packed = self._packed.get(key)
        if packed is None:
            if supplied or self.overwritten:  # a new result cannot overlap anything
                check_overlaps(self.binding, addresses, supplied)
            if len(self._packed) >= _MOST_PACKED:
                self._packed.clear()
            packed = self._packed[key] = self.pack(addresses, numbers)
        if not self._hides_streams:
            launcher.launch(packed, queue)
            return self._results(arguments.arrays)
        borrowed = self.borrow([*arguments.arrays.values(), workspace], queue)
        launcher.launch(packed, queue)
        device.keep_until_done(borrowed, queue)
        made = {name: self.library.hand_over(arguments.arrays[name], device, queue) for name in self._made}
        return self._results(arguments.arrays | made)

    def pack(self, addresses: dict[str, int], numbers: Mapping[str, float]) -> list[Packed]:
        parts = {name: addresses["workspace"] + start for name, start in self.loaded.starts.items()}
        return self.loaded.launcher.pack(addresses | parts, numbers)

    def borrow(self, arrays: Iterable[Any], queue: int) -> list[Any]:
        libraries = [(array, library_of(array.__class__)) for array in arrays]
        return [library.borrow(array, self.place, queue) for array, library in libraries if library]

    @contextlib.contextmanager
    def on_device(self, arguments: Arguments, copied_back: Collection[str], queue: int) -> Iterator[Callable[[], None]]:
        """Copies host arrays to the GPU, and yields a function that launches on the copies."""
        device, launcher, _, needed = self.loaded
        with contextlib.ExitStack() as stack:
            base = refusing(lambda: stack.enter_context(staging.device_memory(device, needed)), needed, device)()
            moved = stack.enter_context(staging.on_device(device, self._arrays(arguments), copied_back, queue))
            yield functools.partial(launcher.launch, self.pack(moved | {"workspace": base}, arguments.numbers), queue)

    @property
    def loaded(self) -> Loaded:
        # Not a cached_property, which in Python 3.11 would hold one lock for all calls while a kernel compiles.
        self._loaded = self._loaded or self._load()
        return self._loaded

    def _load(self) -> Loaded:
        target = self.plan._program.target
        device = get_device(*self.place) if self.place else get_device()
        if device.target is not target and (target.name, device.target.name) != ("sm_80", "sm_90"):
            raise DeviceError(
                f"this kernel is for {target}, but {device.name} is {device.target}; leave `target` out, or pass "
                "mode='sim'."
            )
        values, starts, needed = self._size_up(device.compute_units)
        require_room(needed, device)
        functions = [] if self.is_empty else self.plan._functions(device)
        return Loaded(device, Launcher(self.plan._program, self.plan.name, device, functions, values), starts, needed)

    def _check_workspace(self, workspace: Any, needed: int) -> tuple[Layout, int]:
        library = library_of(workspace.__class__)
        if library is not None:
            layout, address = library.describe("workspace", workspace)
            dense = layout.extent == (0, layout.dtype.itemsize * np.prod(layout.shape))
            if dense and layout.extent[1] >= needed and layout[3:6] == (16, self.place, True):
                return layout, address
        raise SpecError(
            f"workspace must be a contiguous, writable array of {needed} bytes or more (plan.workspace_bytes), aligned "
            "to 16 and on the operands' device; or leave it out."
        )

    def report(self, arguments: Arguments, request: "Request") -> "Report":
        from pytile.sim.summary import summarize

        result, simulation = self._simulate(arguments, request)
        assert simulation is not None
        return summarize(simulation, self.plan.name, result)

    def _simulate(
        self, arguments: Arguments, request: "Request | None", stream: Any = None, workspace: Any = None
    ) -> tuple[Any, "Simulation | None"]:
        from pytile.sim.run import Simulation  # slow to import, and a launch never needs it

        values, _, needed = self._size_up((request and request.options.compute_units) or self.plan._compute_units)
        self.check(arguments, "sim", stream, workspace)
        self.make_results(arguments, None)
        if self.is_empty:
            if request is None:
                return self._results(arguments.arrays), None
            self._check_launches(values)  # a report gives the grid
        device = get_device(*self.place) if self.place else None
        if device:
            self.borrow(arguments.arrays.values(), self.stream(stream))
        with staging.on_host(device, self._arrays(arguments), self._written, self.stream(stream)) as views:
            tensors = {self.plan._symbols.tensors[name]: view for name, view in views.items()}
            new_simulation = refusing(Simulation, needed, None)  # it keeps records of each element, too
            simulation = new_simulation(self.plan._program, values, arguments.numbers, tensors, request)
            if not self.is_empty:
                simulation.run(self.binding.results, fresh=self._made)
        return self._results(arguments.arrays), simulation
