"""What is known of an array, whichever library it comes from."""

from collections.abc import Callable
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

    def will_overwrite(self, array: Any) -> None:
        """Tells the library that a kernel writes to an array of the caller's."""

    def current_stream(self, place: Place) -> int:
        return 0

    # With these two, a call that has been made before takes a shorter way. The first reads all that `describe` does.
    fingerprint: Callable[[Any], Any] | None = None

    def maker(self, layout: Layout) -> Callable[[Any], tuple[Any, int]]:
        """`empty` for the current stream, as a function of `like`."""
        raise NotImplementedError

    # A library that keeps its stream to itself has to be told when its arrays are used.
    hides_its_stream = False

    def borrow(self, array: Any, place: Place, stream: int) -> Any:
        """Makes the stream wait until the array is ready. Returns something that keeps its memory alive."""

    def hand_over(self, array: Any, device: Any, stream: int) -> Any:
        """The new array, for the library's own work to use once the stream has written it."""
        return array


def spec_layout(spec: TensorSpec, place: Place = None, library: Library | None = None) -> Layout:
    strides = packed_strides([max(n, 1) for n in spec.shape]) if spec.strides is None else spec.strides
    return Layout(spec.shape, strides, spec.dtype, 16, place, True, library)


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
