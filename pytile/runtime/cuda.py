"""NVIDIA GPUs, through the driver API and the primary context, which PyTorch uses too."""

import contextlib
import ctypes
from collections.abc import Iterator

from pytile.core.errors import DeviceError
from pytile.ir.values import TensorMap
from pytile.runtime.driver import SPAWN_ADVICE, Device, Handle, Launch, Status, unsupported_card
from pytile.runtime.tensor_maps import EncodedMap, MapDriver
from pytile.targets import target_of_device

INSTALL_ADVICE = 'run `pip install ".[cuda]"` in pytile\'s source directory, or ".[cuda12]" for a CUDA 12 driver'
_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": SPAWN_ADVICE,
    "CUDA_ERROR_NO_DEVICE": "No NVIDIA GPU is visible; check CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "The kernel was compiled for another target; leave `target` out.",
    "CUDA_ERROR_INVALID_IMAGE": f"The driver may be older than NVRTC; update it, or {INSTALL_ADVICE}.",
}

_STARTS_EARLY = (ctypes.c_int64 * 9)(6, 1)  # a CUlaunchAttribute: PROGRAMMATIC_STREAM_SERIALIZATION, set to 1


class _LaunchConfig(ctypes.Structure):
    """A CUlaunchConfig."""

    _fields_ = (
        ("x", ctypes.c_uint),
        ("y", ctypes.c_uint),
        ("z", ctypes.c_uint),
        ("threads", ctypes.c_uint * 3),
        ("lds_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class CudaDevice(Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        try:
            self._library = ctypes.CDLL("libcuda.so.1")  # fails far sooner than importing the bindings does
            self._quick_calls = ctypes.PyDLL("libcuda.so.1")  # for calls that never wait, and so may keep the GIL
        except OSError as error:
            raise DeviceError(f"There is no NVIDIA driver ({error}); install one if there is an NVIDIA GPU.") from None
        try:
            from cuda.bindings import driver

            self._driver = driver
            self._query("cuInit", 0)
        except (ImportError, RuntimeError) as error:
            raise DeviceError(f"{error}; {INSTALL_ADVICE}.") from error
        (count,) = self._query("cuDeviceGetCount")
        self.note_driver_started(int(count), "NVIDIA")
        (self._handle,) = self._query("cuDeviceGet", ordinal)
        self._context = -1  # retained on first use: it takes device memory, and choosing a target needs none

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            (value,) = self._query("cuDeviceGetAttribute", which, self._handle)
            return int(value)

        status, name = driver.cuDeviceGetName(256, self._handle)
        if status:
            raise _failure("cuDeviceGetName", status)
        self.name = name.partition(b"\0")[0].decode().strip()
        self.compute_units = attribute("MULTIPROCESSOR_COUNT")
        self.lds_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        (memory_bytes,) = self._query("cuDeviceTotalMem", self._handle)
        self.memory_bytes = int(memory_bytes)
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        target = target_of_device(f"sm_{major}{minor}", self.compute_units, self.lds_bytes)
        if target is None:
            raise unsupported_card(f"{self.name} has compute capability {major}.{minor}", "nvidia")
        self.target = target

    def driver_version(self) -> str:
        (version,) = map(int, self._query("cuDriverGetVersion"))
        return f"CUDA {version // 1000}.{version // 10 % 100}"

    def launcher(
        self, function: Handle, threads: int, lds_bytes: int, arguments: int, starts_early: bool = False
    ) -> Launch:
        # Through ctypes and with arguments that are made once, since the bindings take some microseconds longer.
        config = _LaunchConfig(threads=(threads, 1, 1), lds_bytes=lds_bytes)
        if starts_early:
            config.attributes, config.attribute_count = ctypes.addressof(_STARTS_EARLY), 1
        launch_arguments = ctypes.byref(config), ctypes.c_void_p(int(function)), ctypes.c_void_p(arguments), None
        launch_kernel, get_context = self._library.cuLaunchKernelEx, self._quick_calls.cuCtxGetCurrent
        context = ctypes.c_void_p()
        context_pointer = ctypes.byref(context)

        def launch(stream: int, x: int, y: int, z: int) -> None:
            if self.is_forked:
                raise DeviceError(SPAWN_ADVICE)
            config.x = x
            config.y = y
            config.z = z
            config.stream = stream
            if get_context(context_pointer) or context.value != self._context:
                with self._current():
                    status = launch_kernel(*launch_arguments)
            else:
                status = launch_kernel(*launch_arguments)
            if status:
                call = f"cuLaunchKernelEx(grid={x, y, z}, {threads=}, {lds_bytes=}, {stream=:#x})"
                raise self._raw_failure(call, status)

        return launch

    def tensor_map(self, form: TensorMap) -> EncodedMap:
        self.refuse_if_forked()
        return EncodedMap(MapDriver(self._quick_calls, self._current, self._raw_failure), form)

    def _raw_failure(self, call: str, status: int, advice: str = "") -> DeviceError:
        """Of a call that went through ctypes."""
        return _failure(call, self._driver.CUresult(status), advice)

    def allocate(self, nbytes: int) -> int:
        (address,) = self._call("cuMemAlloc", max(nbytes, 1), about=f"{nbytes} bytes")  # the driver refuses 0
        return int(address)

    def to_device(self, device_address: int, host_address: int, nbytes: int) -> None:
        if nbytes:
            self._call("cuMemcpyHtoD", device_address, host_address, nbytes)
            self.synchronize(0)  # a copy from pageable memory returns once it is staged

    def to_host(self, host_address: int, device_address: int, nbytes: int) -> None:
        if nbytes:
            self._call("cuMemcpyDtoH", host_address, device_address, nbytes)

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def _load_module(self, binary: bytes) -> Handle:
        (module,) = self._call("cuModuleLoadData", binary)
        return module

    def _get_function(self, module: Handle, name: str, lds_bytes: int) -> Handle:
        (function,) = self._call("cuModuleGetFunction", module, name.encode(), about=name)
        limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        (allowed,) = self._call("cuFuncGetAttribute", limit, function)
        if lds_bytes > int(allowed):  # never lowered: the handle is shared
            self._call("cuFuncSetAttribute", function, limit, lds_bytes, about=f"{name}, {lds_bytes} bytes of LDS")
        return function

    def _free(self, address: int) -> None:
        self._call("cuMemFree", address)

    @contextlib.contextmanager
    def _event(self) -> Iterator[Handle]:
        (event,) = self._call("cuEventCreate", 0)
        try:
            yield event
        finally:
            self._driver.cuEventDestroy(event)  # unchecked, so that it cannot hide an earlier failure

    def _record(self, event: Handle, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def _wait(self, stream: int, event: Handle) -> None:
        self._call("cuStreamWaitEvent", stream, event, 0)

    def _milliseconds(self, start: Handle, end: Handle) -> float:
        self._call("cuEventSynchronize", end)
        with self._current():
            status, milliseconds = self._driver.cuEventElapsedTime(start, end)
        if status:
            raise _failure("cuEventElapsedTime", status)
        return float(milliseconds)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self.refuse_if_forked()
        if self._context == -1:
            (context,) = self._query("cuDevicePrimaryCtxRetain", self._handle)
            self._context = int(context)
        self._query("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _call(self, name: str, *arguments: object, about: str = "") -> list[Handle]:
        with self._current():
            return self._query(name, *arguments, about=about)

    def _query(self, name: str, *arguments: object, about: str = "") -> list[Handle]:
        """Calls the driver in whichever context is current, and returns the call's outputs."""
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            raise _failure(f"{name}({about})" if about else name, status)
        return results


def _failure(call: str, status: Status, advice: str = "") -> DeviceError:
    return DeviceError(f"{call} failed with {status.name} ({int(status)}). {_ADVICE.get(status.name, advice)}".rstrip())
