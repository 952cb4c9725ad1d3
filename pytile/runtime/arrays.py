"""Describes NumPy's and PyTorch's arrays alike, and makes new ones. No array library but NumPy is imported here."""

import functools
import math
import sys
from typing import Any, NamedTuple

import attrs
import numpy as np

from pytile.core.checks import is_int, plain, rule
from pytile.core.dtypes import DType, as_dtype
from pytile.core.errors import SpecError
from pytile.layout.transforms import packed_strides

Place = tuple[str, int] | None  # a GPU's vendor and number, or None for the host


def _is_ints(value: Any) -> bool:
    return isinstance(value, tuple) and all(map(is_int, value))


@attrs.frozen
class TensorSpec:
    """Stands for an aligned array in `plan`. Strides count elements, and are row-major if left out."""

    shape: tuple[int, ...] = attrs.field(
        converter=plain, validator=rule(lambda v: _is_ints(v) and min(v, default=0) >= 0, "a tuple of sizes")
    )
    dtype: DType = attrs.field(converter=as_dtype)
    strides: tuple[int, ...] | None = attrs.field(
        default=None, converter=plain, validator=rule(_is_ints, "a tuple of ints")
    )

    def __attrs_post_init__(self) -> None:
        if self.strides is not None and len(self.strides) != len(self.shape):
            raise SpecError(f"TensorSpec: strides={self.strides} and shape={self.shape} differ in length.")


class Layout(NamedTuple):
    """All that matters of an array but its address. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    alignment: int  # bytes, up to 16
    place: Place
    writable: bool
    library: "Library | None"  # None for a TensorSpec

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that the array spans, from and to, counted from its address."""
        if 0 in self.shape:
            return 0, 0
        reach = [(n - 1) * stride * self.dtype.itemsize for n, stride in zip(self.shape, self.strides)]
        return sum(min(0, r) for r in reach), sum(max(0, r) for r in reach) + self.dtype.itemsize


class Library:
    def describe(self, name: str, array: Any) -> tuple[Layout, int]:
        raise NotImplementedError

    def empty(self, like: Any, layout: Layout, stream: int | None) -> tuple[Any, int]:
        """A new array and its address. With a stream, it is safe to use on that one."""
        raise NotImplementedError

    def current_stream(self, place: Place) -> int:
        return 0


class _NumPy(Library):
    def describe(self, name: str, array: Any) -> tuple[Layout, int]:
        dtype, address = array.dtype, array.ctypes.data
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise SpecError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(0).")
        if not dtype.isnative:
            raise SpecError(
                f"{name} is byte-swapped ({dtype.str}); pass {name}.astype({name}.dtype.newbyteorder('='))."
            )
        if dtype.hasobject or dtype.names or not dtype.itemsize:
            raise SpecError(
                f"{name} has the dtype {dtype}, which is no plain number; convert it with {name}.astype(...)."
            )
        size = dtype.itemsize
        if array.size and (
            address % math.gcd(size, 8) or any(s % size for s, n in zip(array.strides, array.shape) if n > 1)
        ):
            raise SpecError(
                f"{name} has strides of {array.strides} bytes, or an address, that its {size}-byte elements do not "
                f"divide; pass {name}.copy()."
            )
        strides = tuple(stride // size for stride in array.strides)
        alignment = math.gcd(address, 16) if array.size else 16
        return Layout(array.shape, strides, dtype, alignment, None, array.flags.writeable, self), address

    def empty(self, like: Any, layout: Layout, stream: int | None) -> tuple[Any, int]:
        raw = np.empty(layout.extent[1] + 16, np.uint8)
        strides = [stride * layout.dtype.itemsize for stride in layout.strides]
        array = np.ndarray(layout.shape, layout.dtype, raw, -raw.ctypes.data % 16, strides)
        return array, array.ctypes.data


class _Torch(Library):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def describe(self, name: str, array: Any) -> tuple[Layout, int]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise SpecError(f"{name} requires a gradient, and a plain call records none; pass {name}.detach().")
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
        array = self._torch.empty_strided(
            layout.shape, layout.strides, dtype=self._dtype(layout.dtype), device=like.device
        )
        return array, array.data_ptr()

    def current_stream(self, place: Place) -> int:
        # The public current_stream() takes longer than a launch.
        return int(self._torch._C._cuda_getCurrentRawStream(place[1])) if place else 0


@functools.cache
def library_of(kind: type) -> Library | None:
    if issubclass(kind, np.ndarray):
        return _NumPy() if kind is np.ndarray else library_of(np.ndarray)
    torch = sys.modules.get("torch")
    if torch and issubclass(kind, torch.Tensor):
        return _Torch() if kind is torch.Tensor else library_of(torch.Tensor)
    return None


def spec_layout(spec: TensorSpec, place: Place = None, library: Library | None = None) -> Layout:
    strides = packed_strides([max(n, 1) for n in spec.shape]) if spec.strides is None else spec.strides
    return Layout(spec.shape, strides, spec.dtype, 16, place, True, library)


def stream_number(stream: Any) -> int:
    """Accepts a raw handle, or a stream of PyTorch's, CuPy's or the drivers' bindings."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool | float | str) or not hasattr(handle, "__int__"):
        raise SpecError(f"stream={stream!r} is no stream; pass a torch.cuda.Stream, or a raw handle as an int.")
    return int(handle)


class _Window:
    def __init__(self, layout: Layout, address: int) -> None:
        size = layout.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "shape": layout.shape,
            "typestr": f"|V{size}",
            "strides": tuple(stride * size for stride in layout.strides),
            "data": (address, False),
        }


def array_at(layout: Layout, address: int) -> np.ndarray:
    """A NumPy view of the memory at an address. Whoever owns the memory must keep it alive."""
    if 0 in layout.shape:
        return np.empty(layout.shape, layout.dtype)
    return np.asarray(_Window(layout, address)).view(layout.dtype)
