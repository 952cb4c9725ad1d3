"""Describes each library's arrays, and makes new ones. No array library but NumPy is imported here."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pytile.core.dtypes import DType, as_dtype
from pytile.core.errors import SpecError
from pytile.runtime.arrays import Layout, Library, Place
from pytile.runtime.dlpack import DLPack


def _by_bytes(
    name: str, array: Any, address: int, place: Place, writable: bool, library: Library
) -> tuple[Layout, int]:
    """For NumPy and its likes, whose strides count bytes."""
    dtype, size = array.dtype, array.itemsize
    if not dtype.isnative:
        raise SpecError(f"{name} is byte-swapped ({dtype.str}); pass {name}.astype({name}.dtype.newbyteorder('=')).")
    if dtype.hasobject or dtype.names or not size:
        raise SpecError(f"{name} has the dtype {dtype}, which is no plain number; convert it with {name}.astype(...).")
    if array.size and (
        address % math.gcd(size, 8) or any(s % size for s, n in zip(array.strides, array.shape) if n > 1)
    ):
        raise SpecError(
            f"{name} has strides of {array.strides} bytes, or an address, that its {size}-byte elements do not "
            f"divide; pass {name}.copy()."
        )
    strides, alignment = tuple(s // size for s in array.strides), math.gcd(address, 16) if array.size else 16
    return Layout(array.shape, strides, dtype, alignment, place, writable, library), address


class _NumPy(Library):
    def describe(self, name: str, array: Any) -> tuple[Layout, int]:
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise SpecError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(0).")
        return _by_bytes(name, array, array.ctypes.data, None, array.flags.writeable, self)

    def empty(self, like: Any, layout: Layout, stream: int | None) -> tuple[Any, int]:
        raw = np.empty(layout.extent[1] + 16, np.uint8)
        strides = [stride * layout.dtype.itemsize for stride in layout.strides]
        array = np.ndarray(layout.shape, layout.dtype, raw, -raw.ctypes.data % 16, strides)
        return array, array.ctypes.data


class _Torch(Library):
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._forward = forward = torch.autograd.forward_ad
        self.fingerprint = lambda x: (
            x.data_ptr(),
            x.shape,
            x.stride(),
            x.dtype,
            x.get_device(),
            x.is_neg(),
            x.requires_grad and torch.is_grad_enabled(),
            forward._current_level >= 0 and self._has_tangent(x),
        )

    def _has_tangent(self, array: Any) -> bool:
        return self._forward.unpack_dual(array).tangent is not None

    def describe(self, name: str, array: Any) -> tuple[Layout, int]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise SpecError(
                f"{name} requires a gradient, and a plain call records none; use pytile.torch, or pass {name}.detach()."
            )
        if self._forward._current_level >= 0 and self._has_tangent(array):
            raise SpecError(f"{name} has a forward-mode tangent, which would be lost; pass {name}.detach().")
        if array.is_neg():
            raise SpecError(f"{name} is a negated view, whose memory holds the other sign; pass {name}.resolve_neg().")
        if array.is_conj():
            raise SpecError(f"{name} is a conjugated view, whose memory is not; pass {name}.resolve_conj().")
        try:
            address = array.data_ptr()
            return self._layout(array.shape, array.stride(), array.dtype, array.device, address & 15), address
        except (RuntimeError, SpecError) as error:
            raise SpecError(f"{name} is not a dense tensor of plain numbers on a CPU or a GPU: {error}") from None

    @functools.lru_cache(maxsize=4096)  # noqa: B019  (there is one instance)
    def _layout(self, shape: Any, strides: Any, dtype: Any, device: Any, low_bits: int) -> Layout:
        if device.type not in ("cpu", "cuda"):
            raise SpecError(f"it is on {device}; move it with .cpu() or .cuda().")
        place = None if device.type == "cpu" else ("amd" if self._torch.version.hip else "nvidia", device.index)
        return Layout(tuple(shape), strides, as_dtype(dtype), math.gcd(low_bits, 16), place, True, self)

    @functools.cache  # noqa: B019
    def _dtype(self, dtype: DType) -> Any:
        return getattr(self._torch, dtype.name)

    def empty(self, like: Any, layout: Layout, stream: int | None) -> tuple[Any, int]:
        if stream is not None and layout.place and stream != self.current_stream(layout.place):
            # PyTorch reuses freed memory in the order of the stream on which it was allocated.
            cuda = self._torch.cuda
            with cuda.stream(cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device)):
                return self.empty(like, layout, None)
        return self.maker(layout)(like)

    def maker(self, layout: Layout) -> Callable[[Any], tuple[Any, int]]:
        shape, strides, dtype = layout.shape, layout.strides, self._dtype(layout.dtype)

        def make(like: Any) -> tuple[Any, int]:
            array = like.new_empty_strided(shape, strides, dtype=dtype)
            return array, array.data_ptr()

        return make

    def will_overwrite(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)  # or a backward pass that saved it would be wrong

    def current_stream(self, place: Place) -> int:
        # The public current_stream() takes longer than a launch.
        return int(self._torch._C._cuda_getCurrentRawStream(place[1])) if place else 0


class _CuPy(Library):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self._vendor = "amd" if self._cupy.cuda.runtime.is_hip else "nvidia"

    def describe(self, name: str, array: Any) -> tuple[Layout, int]:
        return _by_bytes(name, array, array.data.ptr, (self._vendor, array.device.id), True, self)

    def empty(self, like: Any, layout: Layout, stream: int | None) -> tuple[Any, int]:
        cuda = self._cupy.cuda
        is_current = stream in (None, self.current_stream(layout.place))
        # CuPy reuses freed memory in the order of the stream on which it was allocated.
        with like.device, contextlib.nullcontext() if is_current else cuda.ExternalStream(stream):
            memory = cuda.alloc(layout.extent[1])
            strides = tuple(stride * layout.dtype.itemsize for stride in layout.strides)
            return self._cupy.ndarray(layout.shape, layout.dtype, memory, strides), memory.ptr

    def current_stream(self, place: Place) -> int:
        return int(self._cupy.cuda.get_current_stream(place[1]).ptr) if place else 0


_DLPACK = DLPack()


@functools.cache
def library_of(kind: type) -> Library | None:
    for module, name, adapter in (
        ("numpy", "ndarray", _NumPy),
        ("torch", "Tensor", _Torch),
        ("cupy", "ndarray", _CuPy),
    ):
        base = getattr(sys.modules.get(module), name, None)
        if base and issubclass(kind, base):
            return adapter() if kind is base else library_of(base)
    return _DLPACK if hasattr(kind, "__dlpack__") else None


def stream_number(stream: Any) -> int:
    """Accepts a raw handle, or a stream of PyTorch's, CuPy's or the drivers' bindings."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool | float | str) or not hasattr(handle, "__int__"):
        raise SpecError(f"stream={stream!r} is no stream; pass a torch.cuda.Stream, or a raw handle as an int.")
    return int(handle)
