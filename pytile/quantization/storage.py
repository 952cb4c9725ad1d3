"""Views of arrays of any library, and of the `TensorSpec`s that stand for them. None of them computes anything."""

import sys
from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np

from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.kernel.wrappers import outline_of
from pytile.runtime import staging
from pytile.runtime.adapters import library_owning
from pytile.runtime.arrays import WIDEST_ALIGNMENT, ArrayLayout, Library, Place, TensorSpec, row_major_strides
from pytile.runtime.device import get_device


class _Array(Protocol):
    def swapaxes(self, first: int, second: int, /) -> object: ...

    def view(self, dtype: object, /) -> object: ...

    def reshape(self, shape: tuple[int, ...], /) -> object: ...

    def __getitem__(self, key: object, /) -> object: ...


def _library(array: object) -> Library[object]:
    library = library_owning(array)
    assert library is not None
    return library


def place_of(name: str, array: object) -> Place:
    library = library_owning(array)
    return library.describe(name, array)[1].place if library else None


def transposed(array: object) -> object:
    if isinstance(array, TensorSpec):
        shape, strides, dtype, _ = ArrayLayout.of(array)
        return TensorSpec((*shape[:-2], shape[-1], shape[-2]), dtype, (*strides[:-2], strides[-1], strides[-2]))
    return cast(_Array, array).swapaxes(-1, -2)


def viewed_as(array: object, dtype: DType) -> object:
    """For a narrower type, the last axis must be contiguous, and grows."""
    shape, strides, own, _ = outline_of("an array", array)
    if own == dtype:
        return array
    if isinstance(array, TensorSpec):
        if (ratio := own.itemsize // dtype.itemsize) > 1:
            shape, strides = (*shape[:-1], shape[-1] * ratio), (*(stride * ratio for stride in strides[:-1]), 1)
        return TensorSpec(shape, dtype, strides)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return cast(_Array, array).view(dtype)
    if not hasattr(torch, dtype.name):
        raise SpecError(f"PyTorch {torch.__version__} has no tensors of {dtype}; use a later version.")
    return array.view(getattr(torch, dtype.name))


def first_columns(array: object, count: int) -> object:
    if isinstance(array, TensorSpec):
        return TensorSpec((*array.shape[:-1], count), array.dtype, ArrayLayout.of(array).strides)
    return cast(_Array, array)[..., :count]


def last_axes_merged(array: object) -> object:
    """The last two, which must be contiguous together."""
    (*others, outer, inner), strides, dtype, _ = outline_of("an array", array)
    if isinstance(array, TensorSpec):
        return TensorSpec((*others, outer * inner), dtype, (*strides[:-2], 1))
    return cast(_Array, array).reshape((*others, outer * inner))


def with_aligned_rows(shape: Sequence[int], dtype: DType) -> TensorSpec:
    step = WIDEST_ALIGNMENT // dtype.itemsize
    return TensorSpec(tuple(shape), dtype, row_major_strides((*shape[:-1], (shape[-1] + step - 1) // step * step)))


def has_contiguous_rows(array: object) -> bool:
    return outline_of("an array", array).used_strides[-1] in (1, None)


def has_aligned_rows(name: str, array: object) -> bool:
    """Whether each is contiguous, and starts on a multiple of 16 bytes."""
    layout = ArrayLayout.of(array) if isinstance(array, TensorSpec) else _library(array).describe(name, array)[0]
    starts = [layout.alignment, *((stride or 0) * layout.dtype.itemsize for stride in layout.used_strides[:-1])]
    return layout.is_empty or (has_contiguous_rows(array) and not any(at % WIDEST_ALIGNMENT for at in starts))


def copy_to_host(name: str, array: object) -> np.ndarray:
    """It waits for the array's stream."""
    library = _library(array)
    layout, (address, place, _) = library.describe(name, array)
    device, stream = (get_device(*place), library.current_stream(place[1])) if place else (None, 0)
    _borrowed = library.borrow(array, place[0], stream) if place else None
    with staging.on_host(device, {name: (layout, address)}, (), stream) as views:
        return views[name].copy()


def copy_beside(like: object, values: np.ndarray) -> object:
    """An array of `like`'s library, in its place. It waits for that array's stream."""
    spec = TensorSpec(values.shape, values.dtype)
    if isinstance(like, TensorSpec):
        return spec
    library, layout, place = _library(like), ArrayLayout.of(spec), place_of("an array", like)
    device, stream = (get_device(*place), library.current_stream(place[1])) if place else (None, 0)
    array, address = library.empty(like, layout.shape, layout.strides, layout.dtype, None)
    with staging.on_host(device, {"copy": (layout, address)}, ["copy"], stream) as views:
        views["copy"][...] = values
    return array
