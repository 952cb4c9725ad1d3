"""JAX's arrays, and any others that offer DLPack. The structures are those of DLPack 1.1."""

import ctypes
import math
import sys
import types
from typing import Protocol

from pytile.core.dtypes import DType, as_dtype
from pytile.core.errors import SpecError
from pytile.runtime.arrays import WIDEST_ALIGNMENT, ArrayLayout, Library, Location, row_major_strides
from pytile.runtime.driver import Device

_VENDORS = {1: None, 2: "nvidia", 3: None, 10: "amd", 11: None, 13: "nvidia"}  # pinned memory counts as the host's
_DEFAULT_STREAMS: dict[str | None, int] = {"nvidia": 1, "amd": 0}
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_READ_ONLY, _COPIED = 1, 2


class Exporter(Protocol):
    def __dlpack__(self, *, stream: int | None = None, **options: object) -> object: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_uint64) for name in ("version", "manager", "deleter", "flags")), ("tensor", _Tensor))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _export(array: Exporter, stream: int | None = None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # from before DLPack 1.0
        return array.__dlpack__(stream=stream)


def _namespace(array: Exporter) -> types.ModuleType | None:
    """The array API's functions, if the array's library has them."""
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else None


def _is_jax(array: Exporter) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def _stream_for_looking(array: Exporter) -> int | None:
    """No stream means the default one in DLPack, but JAX then makes the host wait until the array is computed."""
    if not _is_jax(array):
        return None
    return _DEFAULT_STREAMS.get(_VENDORS.get(array.__dlpack_device__()[0]))


class _Written:
    """Offers an array to a consumer, whose stream then waits for the one that writes it."""

    def __init__(self, array: Exporter, device: Device, stream: int) -> None:
        self._array, self._device, self._stream = array, device, stream
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None, **options: object) -> object:
        self._device.order(self._stream, stream if stream and stream > 2 else 0)
        return self._array.__dlpack__(stream=stream, **options)


class DLPack(Library[Exporter]):
    hides_its_stream = True

    def describe(self, name: str, array: Exporter) -> tuple[ArrayLayout, Location]:
        try:
            capsule = _export(array, _stream_for_looking(array))
        except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise SpecError(
                f"{name} does not give its memory by DLPack ({error}); pass a concrete array on one device."
            ) from None
        label = _capsule_name(capsule)
        pointer, is_versioned = _capsule_pointer(capsule, label), label == b"dltensor_versioned"
        flags = _Versioned.from_address(pointer).flags if is_versioned else 0
        tensor = _Versioned.from_address(pointer).tensor if is_versioned else _Tensor.from_address(pointer)
        if tensor.device_type not in _VENDORS or tensor.lanes != 1 or flags & _COPIED:
            raise SpecError(
                f"{name} is on another kind of device, has vectors for elements, or gives only a copy; convert it."
            )
        if tensor.bits < 8:  # DLPack packs these, where NumPy gives each a byte
            raise SpecError(f"{name} has elements of {tensor.bits} bits; pass its bytes as uint8, and use lang.unpack.")
        dtype = as_dtype(
            _NAMES.get(tensor.code) or f"{_FAMILIES.get(tensor.code)}{tensor.bits}", f"the dtype of {name}"
        )
        shape, address = tuple(tensor.shape[: tensor.ndim]), (tensor.data or 0) + tensor.byte_offset
        if address % math.gcd(dtype.itemsize, 8):
            raise SpecError(
                f"{name} has an address that its {dtype.itemsize}-byte elements do not divide; pass a copy."
            )
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
        place = (vendor, tensor.device_id) if (vendor := _VENDORS[tensor.device_type]) else None
        writable = not (flags & _READ_ONLY or _is_jax(array))
        return ArrayLayout(shape, strides, dtype, math.gcd(address, WIDEST_ALIGNMENT)), Location(
            address, place, writable
        )

    def empty(
        self, like: Exporter, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, stream: int | None
    ) -> tuple[Exporter, int]:
        namespace = _namespace(like)
        if namespace and hasattr(namespace, dtype.name):
            array = namespace.empty(shape, dtype=getattr(namespace, dtype.name), device=getattr(like, "device", None))
            made, location = self.describe("the result", array)
            has_strides = made.used_strides == ArrayLayout(shape, strides, dtype).used_strides
            if has_strides and made.dtype == dtype and made.alignment == WIDEST_ALIGNMENT:
                return array, location.address
        raise SpecError(
            f"a {type(like).__name__} of the shape {shape}, {dtype} and the strides {strides} "
            "cannot be made by the array API; pass out=, and workspace= if the plan needs one."
        )

    def borrow(self, array: Exporter, vendor: str, stream: int) -> object:
        return _export(array, stream or _DEFAULT_STREAMS[vendor])

    def hand_over(self, array: Exporter, device: Device, stream: int) -> Exporter:
        namespace = _namespace(array)
        assert namespace is not None  # since it made the array
        ordered: Exporter = namespace.from_dlpack(_Written(array, device, stream))
        return ordered
