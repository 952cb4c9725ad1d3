"""Runs candidates on the GPU, on copies of a call's arrays."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytile.kernel.arguments import Arguments, layouts
from pytile.kernel.benchmark import Timer
from pytile.kernel.call import Call
from pytile.runtime import staging
from pytile.runtime.arrays import Layout, array_at
from pytile.runtime.device import Device


def _host_copy(layout: Layout, values: Any) -> tuple[np.ndarray, int]:
    """Memory with the layout's strides and alignment, and the address of its first element."""
    start, stop = layout.extent
    memory = np.full(stop - start + 32, 0xFF, np.uint8)  # as floats, NaN
    address = memory.ctypes.data - start + (layout.alignment - memory.ctypes.data + start) % 16
    if values is not None:
        array_at(layout, address)[...] = values
    return memory, address


class Trials:
    """Inputs are copied to the device once. Whatever a kernel writes is set afresh before each check."""

    def __init__(
        self, stack: contextlib.ExitStack, device: Device, call: Call, arguments: Arguments, stream: int
    ) -> None:
        self._device, self._numbers, self._stream = device, arguments.numbers, stream
        views, given = call.binding.views, dict(layouts(arguments.signature))
        self._layouts = {name: view.layout for name, view in views.items()}
        self._written = [name for name, view in views.items() if view.role != "input"]
        read = {name: (view.layout, arguments.addresses[name]) for name, view in views.items() if name in given}
        if call.place:
            call.borrow(arguments.arrays.values(), stream)
        with staging.on_host(device if call.place else None, read, (), stream) as values:
            self._before = {
                name: _host_copy(view.layout, None if view.role == "output" else values.get(name))
                for name, view in views.items()
            }
        arrays = {name: (self._layouts[name], address) for name, (_, address) in self._before.items()}
        self._addresses = stack.enter_context(staging.on_device(device, arrays, (), stream))
        self._workspace = stack.enter_context(contextlib.ExitStack())
        self._workspace_bytes = self._addresses["workspace"] = 0
        self._types = {name: call.binding.made.get(name, layout) for name, layout in self._layouts.items()}

    def _spans(self) -> Iterator[tuple[str, int, int]]:
        for name in self._written:
            start, stop = self._layouts[name].extent
            yield name, start, stop - start

    def _launcher(self, call: Call) -> Any:
        if call.loaded.workspace_bytes > self._workspace_bytes:
            self._workspace.close()
            self._workspace_bytes = call.loaded.workspace_bytes
            memory = staging.device_memory(self._device, self._workspace_bytes)
            self._addresses["workspace"] = self._workspace.enter_context(memory)
        return functools.partial(call.loaded.launcher.launch, call.pack(self._addresses, self._numbers), self._stream)

    def results(self, call: Call) -> dict[str, np.ndarray]:
        """Each array that one launch writes, flattened."""
        for name, start, nbytes in self._spans():
            self._device.to_device(self._addresses[name] + start, self._before[name][1] + start, nbytes)
        self._launcher(call)()
        written = {name: (self._types[name], self._addresses[name]) for name in self._written}
        with staging.on_host(self._device, written, (), self._stream) as views:
            return {name: view.flatten() for name, view in views.items()}

    def timer(self, call: Call) -> Timer:
        """It is valid until a call needs a larger workspace than any before."""
        return Timer(self._device, self._launcher(call), self._stream)
