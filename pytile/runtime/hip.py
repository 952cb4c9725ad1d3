"""AMD GPUs, through hip-python 7 or 10."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from pytile.core.errors import DeviceError
from pytile.runtime.driver import Device, Handle, Launch, Status, unsupported_card
from pytile.runtime.libraries import import_hip_python, loaded_library, package_dir, rocm_library
from pytile.targets import target_of_device

_RUNTIME = "libamdhip64.so"
_ADVICE = {
    "hipErrorNoDevice": "No AMD GPU is visible; check HIP_VISIBLE_DEVICES, and that you may open /dev/kfd.",
    "hipErrorNoBinaryForGpu": "The kernel was compiled for another target; leave `target` out.",
}


class _Properties(Protocol):
    """What pytile reads of a hipDeviceProp_t."""

    name: str | bytes
    gcnArchName: str | bytes
    multiProcessorCount: int
    sharedMemPerBlock: int
    totalGlobalMem: int


class HipDevice(Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        library = find_runtime()
        if library is None:
            raise DeviceError(f"There is no {_RUNTIME}; install ROCm, or set ROCM_PATH to its directory.")
        try:
            self._hip = import_hip_python("hip", library)
            (count,) = self._query("hipGetDeviceCount")
        except ImportError as error:
            raise DeviceError(f'{error}; run `pip install ".[hip]"` in pytile\'s source directory.') from error
        except RuntimeError as error:
            raise DeviceError(f"hip-python cannot use {library} ({error}); check ROCM_PATH.") from error
        self.note_driver_started(int(count), "AMD")

        properties = self._properties()
        architecture = _text(properties.gcnArchName).partition(":")[0]
        self.name = _text(properties.name) or architecture
        self.compute_units = properties.multiProcessorCount
        self.lds_bytes = properties.sharedMemPerBlock
        self.memory_bytes = properties.totalGlobalMem
        target = target_of_device(architecture, self.compute_units, self.lds_bytes, self.memory_bytes)
        if target is None:
            raise unsupported_card(f"{self.name} is a {architecture}", "amd")
        self.target = target

    def _properties(self) -> _Properties:
        try:
            status, properties = self._hip.hipGetDeviceProperties(self.ordinal)
        except TypeError:  # version 7 fills in a record instead of returning one
            properties = self._hip.hipDeviceProp_t()
            (status,) = self._hip.hipGetDeviceProperties(properties, self.ordinal)
        if status:
            raise self._failure("hipGetDeviceProperties", status)
        return properties

    def driver_version(self) -> str:
        (version,) = map(int, self._query("hipRuntimeGetVersion"))
        return f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"

    def launcher(
        self, function: Handle, threads: int, lds_bytes: int, arguments: int, starts_early: bool = False
    ) -> Launch:
        launch_kernel = self._hip.hipModuleLaunchKernel

        def launch(stream: int, x: int, y: int, z: int) -> None:
            self.refuse_if_forked()
            status, ordinal = self._hip.hipGetDevice()
            with self._current() if status or ordinal != self.ordinal else contextlib.nullcontext():
                (status,) = launch_kernel(function, x, y, z, threads, 1, 1, lds_bytes, stream, arguments, None)
            if status:
                call = f"hipModuleLaunchKernel(grid={x, y, z}, {threads=}, {lds_bytes=}, {stream=:#x})"
                raise self._failure(call, status)

        return launch

    def allocate(self, nbytes: int) -> int:
        (address,) = self._call("hipMalloc", max(nbytes, 1), about=f"{nbytes} bytes")  # 0 would give no address
        return int(address)

    def to_device(self, device_address: int, host_address: int, nbytes: int) -> None:
        if nbytes:
            self._call("hipMemcpy", device_address, host_address, nbytes, self._hip.hipMemcpyKind.hipMemcpyHostToDevice)
            self.synchronize(0)  # a copy from pageable memory may return once it is staged

    def to_host(self, host_address: int, device_address: int, nbytes: int) -> None:
        if nbytes:
            self._call("hipMemcpy", host_address, device_address, nbytes, self._hip.hipMemcpyKind.hipMemcpyDeviceToHost)

    def synchronize(self, stream: int) -> None:
        self._call("hipStreamSynchronize", stream)

    def _load_module(self, binary: bytes) -> Handle:
        (module,) = self._call("hipModuleLoadData", binary)
        return module

    def _get_function(self, module: Handle, name: str, lds_bytes: int) -> Handle:
        (function,) = self._call("hipModuleGetFunction", module, name.encode(), about=name)
        return function  # all of LDS needs no opt-in

    def _free(self, address: int) -> None:
        self._call("hipFree", address)

    @contextlib.contextmanager
    def _event(self) -> Iterator[Handle]:
        (event,) = self._call("hipEventCreate")
        try:
            yield event
        finally:
            self._hip.hipEventDestroy(event)  # unchecked, so that it cannot hide an earlier failure

    def _record(self, event: Handle, stream: int) -> None:
        self._call("hipEventRecord", event, stream)

    def _wait(self, stream: int, event: Handle) -> None:
        self._call("hipStreamWaitEvent", stream, event, 0)

    def _milliseconds(self, start: Handle, end: Handle) -> float:
        self._call("hipEventSynchronize", end)
        with self._current():
            status, milliseconds = self._hip.hipEventElapsedTime(start, end)
        if status:
            raise self._failure("hipEventElapsedTime", status)
        return float(milliseconds)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self.refuse_if_forked()
        (previous,) = self._query("hipGetDevice")
        self._query("hipSetDevice", self.ordinal)
        try:
            yield
        finally:
            self._hip.hipSetDevice(previous)

    def _call(self, name: str, *arguments: object, about: str = "") -> list[Handle]:
        with self._current():
            return self._query(name, *arguments, about=about)

    def _query(self, name: str, *arguments: object, about: str = "") -> list[Handle]:
        """Calls the runtime on whichever device is current, and returns the call's outputs."""
        status, *results = getattr(self._hip, name)(*arguments)
        if status:
            raise self._failure(f"{name}({about})" if about else name, status)
        return results

    def _failure(self, call: str, status: Status) -> DeviceError:
        self._hip.hipGetLastError()  # clears it, or PyTorch would report it as its next kernel's
        return DeviceError(f"{call} failed with {status.name} ({int(status)}). {_ADVICE.get(status.name, '')}".rstrip())


def find_runtime() -> Path | None:
    """Two runtimes in a process do not know each other's streams, so take the one that PyTorch has, or will load."""
    torch = package_dir("torch")
    bundled = next(torch.glob(f"lib/{_RUNTIME}*"), None) if torch else None
    return loaded_library(_RUNTIME) or bundled or rocm_library(_RUNTIME)


def _text(field: str | bytes) -> str:
    """Version 7 gives bytes."""
    return (field.decode(errors="replace") if isinstance(field, bytes) else field).partition("\0")[0]
