"""Describes each library's arrays, and makes new ones. No array library but NumPy is imported here."""

import contextlib
import functools
import math
import sys
from typing import TYPE_CHECKING, SupportsInt, cast

import numpy as np

from pytile.core.dtypes import DType, as_dtype
from pytile.core.errors import SpecError
from pytile.runtime.arrays import WIDEST_ALIGNMENT, ArrayLayout, ArrayReading, Library, Location, NewArray, Place, Refer
from pytile.runtime.dlpack import DLPack

if TYPE_CHECKING:
    import cupy
    import torch


def _by_bytes(name: str, array: "np.ndarray | cupy.ndarray", address: int) -> ArrayLayout:
    """For NumPy and its likes, whose strides count bytes."""
    dtype, size = array.dtype, array.itemsize
    if not dtype.isnative:
        raise SpecError(f"{name} is byte-swapped ({dtype.str}); pass {name}.astype({name}.dtype.newbyteorder('=')).")
    if dtype.hasobject or dtype.names or not size:
        raise SpecError(f"{name} has the dtype {dtype}, which is no plain number; convert it with {name}.astype(...).")
    has_odd_stride = any(stride % size for stride, length in zip(array.strides, array.shape) if length > 1)
    if array.size and (address % math.gcd(size, 8) or has_odd_stride):
        raise SpecError(
            f"{name} has strides of {array.strides} bytes, or an address, that its {size}-byte elements do not "
            f"divide; pass {name}.copy()."
        )
    alignment = math.gcd(address, WIDEST_ALIGNMENT) if array.size else WIDEST_ALIGNMENT
    return ArrayLayout(array.shape, tuple(stride // size for stride in array.strides), dtype, alignment)


class _NumPy(Library[np.ndarray]):
    def describe(self, name: str, array: np.ndarray) -> tuple[ArrayLayout, Location]:
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise SpecError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(0).")
        address = array.ctypes.data
        return _by_bytes(name, array, address), Location(address, None, array.flags.writeable)

    def empty(
        self, like: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, stream: int | None
    ) -> tuple[np.ndarray, int]:
        raw = np.empty(ArrayLayout(shape, strides, dtype).extent[1] + WIDEST_ALIGNMENT, np.uint8)
        offset = -raw.ctypes.data % WIDEST_ALIGNMENT
        array: np.ndarray = np.ndarray(shape, dtype, raw, offset, [stride * dtype.itemsize for stride in strides])
        return array, array.ctypes.data


class _Torch(Library["torch.Tensor"]):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._forward_mode = self._torch.autograd.forward_ad
        self._plain_types = (self._torch.Tensor, self._torch.nn.Parameter)
        self._dtypes: dict[DType, torch.dtype] = {}

    def _has_tangent(self, array: "torch.Tensor") -> bool:
        return self._forward_mode.unpack_dual(array).tangent is not None

    def describe(self, name: str, array: "torch.Tensor") -> tuple[ArrayLayout, Location]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise SpecError(
                f"{name} requires a gradient, and a plain call records none; use pytile.torch, or pass {name}.detach()."
            )
        if self._forward_mode._current_level >= 0 and self._has_tangent(array):
            raise SpecError(f"{name} has a forward-mode tangent, which would be lost; pass {name}.detach().")
        if array.is_neg():
            raise SpecError(f"{name} is a negated view, whose memory holds the other sign; pass {name}.resolve_neg().")
        if array.is_conj():
            raise SpecError(f"{name} is a conjugated view, whose memory is not; pass {name}.resolve_conj().")
        try:
            location = Location(array.data_ptr(), self.place_of(array.device))
        except (RuntimeError, SpecError) as error:
            raise _not_dense(name, error) from None
        layout = self.outline(name, array)
        return layout._replace(alignment=math.gcd(location.address, WIDEST_ALIGNMENT)), location

    def outline(self, name: str, array: "torch.Tensor") -> ArrayLayout:
        try:
            return ArrayLayout(tuple(array.shape), array.stride(), as_dtype(array.dtype))
        except (RuntimeError, SpecError) as error:
            raise _not_dense(name, error) from None

    def place_of(self, device: "torch.device") -> Place:
        if device.type == "meta":
            raise SpecError("it is on meta, and has no data; to plan without data, pass a pytile.TensorSpec.")
        if device.type not in ("cpu", "cuda"):
            raise SpecError(f"it is on {device}; move it with .cpu() or .cuda().")
        return None if device.type == "cpu" else ("amd" if self._torch.version.hip else "nvidia", device.index)

    def reading(self, array: "torch.Tensor", variable: str, refer: Refer) -> ArrayReading:
        """All that `describe` looks at, since calling that would take longer than the launch."""
        forward_mode, has_tangent = refer("forward_mode", self._forward_mode), refer("has_tangent", self._has_tangent)
        kinds = self._plain_types if type(array) in self._plain_types else (array.__class__,)
        conditions = [
            f"{variable}.__class__ in {refer('kinds', kinds)}",
            f"{variable}.dtype is {refer('dtype', array.dtype)}",
            f"{variable}.device == {refer('device', array.device)}",
            f"not ({variable}.requires_grad and {refer('is_grad_enabled', self._torch.is_grad_enabled)}())",
            f"not ({forward_mode}._current_level >= 0 and {has_tangent}({variable}))",
            f"not {variable}.is_neg()",
        ]
        if array.is_complex():
            conditions.append(f"not {variable}.is_conj()")
        return ArrayReading(conditions, f"{variable}.data_ptr()", f"{variable}.shape", f"{variable}.stride()")

    def making(self, like: "torch.Tensor", new: NewArray, refer: Refer) -> list[str]:
        sizes, dtype = f"{new.shape}, {new.strides}", refer("dtype", self._own_dtype(new.dtype))
        array = f"{new.like}.new_empty_strided({sizes}, dtype={dtype})"
        if like.is_cuda and type(like) in self._plain_types:
            # What torch.compile's own code allocates with. It takes half as long, but knows only the current device.
            empty = refer("empty_strided_cuda", self._torch._C._dynamo.guards._empty_strided_cuda)
            current = refer("current_device", self._torch._C._cuda_getDevice)
            array = f"{empty}({sizes}, {dtype}) if {current}() == {like.get_device()} else {array}"
        return [f"{new.variable} = {array}", f"{new.variable}_address = {new.variable}.data_ptr()"]

    def _own_dtype(self, dtype: DType) -> "torch.dtype":
        if dtype not in self._dtypes:
            if not hasattr(self._torch, dtype.name):
                raise SpecError(f"PyTorch has no tensors of {dtype}; use lang.pack, and make the result uint8.")
            self._dtypes[dtype] = getattr(self._torch, dtype.name)
        return self._dtypes[dtype]

    def empty(
        self, like: "torch.Tensor", shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, stream: int | None
    ) -> tuple["torch.Tensor", int]:
        if stream is not None and like.is_cuda and stream != self.current_stream(like.get_device()):
            # PyTorch reuses freed memory in the order of the stream on which it was allocated.
            cuda = self._torch.cuda
            with cuda.stream(cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device)):
                return self.empty(like, shape, strides, dtype, None)
        array = like.new_empty_strided(shape, strides, dtype=self._own_dtype(dtype))
        return array, array.data_ptr()

    def will_overwrite(self, array: "torch.Tensor") -> None:
        self._torch.autograd.graph.increment_version(array)  # or a backward pass that saved it would be wrong

    def current_stream(self, ordinal: int) -> int:
        # The public current_stream() takes longer than a launch.
        stream: int = self._torch._C._cuda_getCurrentRawStream(ordinal)
        return stream


def _not_dense(name: str, error: Exception) -> SpecError:
    return SpecError(f"{name} is not a dense tensor of plain numbers on a CPU or a GPU: {error}")


class _CuPy(Library["cupy.ndarray"]):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self._vendor = "amd" if self._cupy.cuda.runtime.is_hip else "nvidia"

    def describe(self, name: str, array: "cupy.ndarray") -> tuple[ArrayLayout, Location]:
        return _by_bytes(name, array, array.data.ptr), Location(array.data.ptr, (self._vendor, array.device.id))

    def empty(
        self, like: "cupy.ndarray", shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, stream: int | None
    ) -> tuple["cupy.ndarray", int]:
        cuda = self._cupy.cuda
        is_current = stream in (None, self.current_stream(like.device.id))
        # CuPy reuses freed memory in the order of the stream on which it was allocated.
        with like.device, contextlib.nullcontext() if is_current else cuda.ExternalStream(stream):
            memory = cuda.alloc(ArrayLayout(shape, strides, dtype).extent[1])
            byte_strides = tuple(stride * dtype.itemsize for stride in strides)
            return self._cupy.ndarray(shape, dtype, memory, byte_strides), memory.ptr

    def current_stream(self, ordinal: int) -> int:
        return int(self._cupy.cuda.get_current_stream(ordinal).ptr)


_DLPACK = DLPack()
_ADAPTERS = (("numpy", "ndarray", _NumPy), ("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy))


@functools.cache
def library_of(kind: type) -> Library[object] | None:
    """The library whose arrays have this type, which are the only ones that it may be given."""
    for module, name, adapter in _ADAPTERS:
        base = getattr(sys.modules.get(module), name, None)
        if base and issubclass(kind, base):
            return cast(Library[object], adapter()) if kind is base else library_of(base)
    return cast(Library[object], _DLPACK) if hasattr(kind, "__dlpack__") else None


def library_owning(value: object) -> Library[object] | None:
    """None if the value is no array."""
    kind: type = value.__class__
    return library_of(kind)


def stream_number(stream: object) -> int:
    """Accepts a raw handle, or a stream of PyTorch's, CuPy's or the drivers' bindings."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool | float | str) or not hasattr(handle, "__int__"):
        raise SpecError(f"stream={stream!r} is no stream; pass a torch.cuda.Stream, or a raw handle as an int.")
    return int(cast(SupportsInt, handle))
