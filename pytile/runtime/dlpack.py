"""JAX's arrays, and any others that offer DLPack. The structures are those of DLPack 1.1."""

import ctypes
import math
import sys
from typing import Any

from pytile.core.dtypes import as_dtype
from pytile.core.errors import SpecError
from pytile.layout.transforms import packed_strides
from pytile.runtime.arrays import Layout, Library, Place

_VENDORS = {1: None, 2: "nvidia", 3: None, 10: "amd", 11: None, 13: "nvidia"}  # pinned memory counts as the host's
_DEFAULT_STREAMS: dict[str | None, int] = {"nvidia": 1, "amd": 0}
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}
_READ_ONLY, _COPIED = 1, 2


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


def _export(array: Any, stream: int | None = None) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # from before DLPack 1.0
        return array.__dlpack__(stream=stream)


def _is_jax(array: Any) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def _stream_for_looking(array: Any) -> int | None:
    """No stream means the default one in DLPack, but JAX then makes the host wait until the array is computed."""
    if not _is_jax(array):
        return None
    return _DEFAULT_STREAMS.get(_VENDORS.get(array.__dlpack_device__()[0]))


class _Written:
    """Offers an array to a consumer, whose stream then waits for the one that writes it."""

    def __init__(self, array: Any, device: Any, stream: int) -> None:
        self._array, self._device, self._stream = array, device, stream
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        self._device.order(self._stream, stream if stream and stream > 2 else 0)
        return self._array.__dlpack__(stream=stream, **options)


class DLPack(Library):
    hides_its_stream = True

    def describe(self, name: str, array: Any) -> tuple[Layout, int]:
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
        dtype = as_dtype(
            _NAMES.get(tensor.code) or f"{_FAMILIES.get(tensor.code)}{tensor.bits}", f"the dtype of {name}"
        )
        shape, address = tuple(tensor.shape[: tensor.ndim]), (tensor.data or 0) + tensor.byte_offset
        if address % math.gcd(dtype.itemsize, 8):
            raise SpecError(
                f"{name} has an address that its {dtype.itemsize}-byte elements do not divide; pass a copy."
            )
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides([max(n, 1) for n in shape])
        place = (vendor, tensor.device_id) if (vendor := _VENDORS[tensor.device_type]) else None
        writable = not (flags & _READ_ONLY or _is_jax(array))
        return Layout(shape, strides, dtype, math.gcd(address, 16), place, writable, self), address

    def empty(self, like: Any, layout: Layout, stream: int | None) -> tuple[Any, int]:
        namespace = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
        if namespace and hasattr(namespace, layout.dtype.name):
            array = namespace.empty(layout.shape, dtype=getattr(namespace, layout.dtype.name), device=like.device)
            made, address = self.describe("the result", array)
            alike = all(n < 2 or one == other for n, one, other in zip(layout.shape, made.strides, layout.strides))
            if (alike or 0 in layout.shape) and (made.dtype, made.alignment) == (layout.dtype, 16):
                return array, address
        raise SpecError(
            f"a {type(like).__name__} of the shape {layout.shape}, {layout.dtype} and the strides {layout.strides} "
            "cannot be made by the array API; pass out=, and workspace= if the plan needs one."
        )

    def borrow(self, array: Any, place: Place, stream: int) -> Any:
        return _export(array, stream or (_DEFAULT_STREAMS[place[0]] if place else 0))

    def hand_over(self, array: Any, device: Any, stream: int) -> Any:
        return array.__array_namespace__().from_dlpack(_Written(array, device, stream))
