"""Arguments that stand for an array, and hold several: `Gathered`, `PerGroup`, and the base of the others."""

import sys
from collections.abc import Callable, Iterable, Mapping

import attrs
import numpy as np

from pytile.core.dtypes import I32, I64, DType
from pytile.core.errors import SpecError
from pytile.ir.program import Limit
from pytile.lang.sources import gathered_along, make_tags
from pytile.lang.view import TensorView
from pytile.runtime.adapters import library_owning
from pytile.runtime.arrays import ArrayLayout, TensorSpec


class WrappedLayout(ArrayLayout):
    """Of the array that a wrapper stands for. Its strides are tags, which name its axes: see lang/sources.py."""

    @property
    def used_strides(self) -> tuple[int, ...]:
        return self.strides


def tagged_like(shape: tuple[int, ...], dtype: DType, stored: ArrayLayout) -> WrappedLayout:
    """`stored` has the same axes. Of its last two, the one that is contiguous is tagged so."""
    strides, last_two = stored.used_strides, range(len(shape))[:-3:-1]
    candidates = [axis for axis in last_two if strides[axis] == 1] or [at for at in last_two if strides[at] is None]
    return WrappedLayout(shape, make_tags(len(shape), next(iter(candidates), None)), dtype)


def outline_of(name: str, array: object) -> ArrayLayout:
    """For the checks of a wrapper's constructor."""
    if isinstance(array, TensorSpec):
        return ArrayLayout.of(array)
    library = library_owning(array)
    if library is None:
        cure = "its unshuffle()" if hasattr(array, "unshuffle") else "a NumPy array or a tensor"
        raise SpecError(f"{name} is a {type(array).__name__}; pass {cure}.")
    return library.outline(name, array)


def can_check_arrays() -> bool:
    """torch.compile cannot trace a constructor's checks. `pytile.torch` makes its wrappers again, which checks them."""
    torch = sys.modules.get("torch")
    return torch is None or not torch.compiler.is_dynamo_compiling()


@attrs.frozen
class Form:
    """All that a kernel needs to know of a wrapper, beside its arrays. The methods get those by their parts' names."""

    @property
    def title(self) -> str:
        """For messages."""
        raise NotImplementedError

    @property
    def is_quantized(self) -> bool:
        return False

    @property
    def users_code(self) -> Callable[..., object] | None:
        """A function of the user's that a trace calls, whose captures have to be watched."""
        return None

    def describe(self, layouts: Mapping[str, ArrayLayout]) -> ArrayLayout:
        """The array that it stands for."""
        raise NotImplementedError

    def as_stored(self, part: str, layout: ArrayLayout) -> ArrayLayout:
        """How kernels see one of its arrays."""
        return layout

    def make_view(self, name: str, views: Mapping[str, TensorView]) -> TensorView:
        raise NotImplementedError

    def list_limits(self, name: str, views: Mapping[str, TensorView]) -> Iterable[Limit]:
        """What its constructor has checked of the arrays' lengths, for an exported launcher to check too."""
        return ()

    def compute(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The array that it stands for, as a reference gets it."""
        raise NotImplementedError

    def check_values(self, name: str, arrays: Mapping[str, np.ndarray], is_written: bool) -> None:
        """Refuses host arrays by their contents."""


class Wrapper:
    """A call reads `form`, and the `arrays` in their order. The part named "" takes the argument's own name."""

    form: Form
    arrays: dict[str, object]


@attrs.frozen
class Wrapped:
    """A wrapper, as an operator's arguments describe it."""

    form: Form
    layouts: Mapping[str, ArrayLayout]

    @property
    def is_preshuffled(self) -> bool:
        """Whether it is a plain weight from `prepare`, whose `unshuffle()` gives an array."""
        return "bands" in self.layouts and not self.form.is_quantized


@attrs.frozen
class GatheredForm(Form):
    inner: Form | None  # None for a plain array

    @property
    def title(self) -> str:
        return "pt.Gathered"

    @property
    def is_quantized(self) -> bool:
        return self.inner is not None

    @property
    def users_code(self) -> Callable[..., object] | None:
        return self.inner.users_code if self.inner else None

    def describe(self, layouts: Mapping[str, ArrayLayout]) -> ArrayLayout:
        whole = self.inner.describe(layouts) if self.inner else layouts["array"]
        return tagged_like((*layouts["rows"].shape, *whole.shape[1:]), whole.dtype, whole)

    def as_stored(self, part: str, layout: ArrayLayout) -> ArrayLayout:
        return self.inner.as_stored(part, layout) if self.inner else layout

    def make_view(self, name: str, views: Mapping[str, TensorView]) -> TensorView:
        return gathered_along(self.inner.make_view(name, views) if self.inner else views["array"], views["rows"], 0)

    def list_limits(self, name: str, views: Mapping[str, TensorView]) -> Iterable[Limit]:
        return self.inner.list_limits(name, views) if self.inner else ()

    def compute(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        whole = self.inner.compute(values) if self.inner else values["array"]
        rows = values["rows"].astype(np.int64)
        is_inside = (rows >= 0) & (rows < len(whole))
        gathered = np.zeros((len(rows), *whole.shape[1:]), whole.dtype)
        gathered[is_inside] = whole[rows[is_inside]]
        return gathered

    def check_values(self, name: str, arrays: Mapping[str, np.ndarray], is_written: bool) -> None:
        if self.inner:
            self.inner.check_values(name, arrays, is_written)
        layouts = {part: outline_of(part, array) for part, array in arrays.items()}
        rows, count = arrays["rows"], (self.inner.describe(layouts) if self.inner else layouts["array"]).shape[0]
        outside = np.flatnonzero((rows < 0) | (rows >= count))
        if len(outside) and not is_written:
            raise SpecError(
                f"{name}.rows[{outside[0]}] is {rows[outside[0]]}, but the array has the rows 0 to {count - 1}; pass "
                "one of those. On a GPU, where a call cannot look, such a row reads as zeros."
            )


_GATHERED_PLAIN = GatheredForm(None)  # torch.compile could not trace its making


def _check_gathered(array: object, rows: object) -> None:
    indices = outline_of("Gathered: rows", rows)
    if len(indices.shape) != 1 or indices.dtype not in (I32, I64):
        raise SpecError(
            f"Gathered: rows is {indices.dtype} of the shape {indices.shape}; pass a vector of int32 or int64."
        )
    if isinstance(array, Gathered) or (isinstance(array, Wrapper) and not array.form.is_quantized):
        cure = "its unshuffle()" if hasattr(array, "unshuffle") else "an array, or a pt.Quantized"
        raise SpecError(f"Gathered got a {array.form.title}; pass {cure}.")
    if not isinstance(array, Wrapper) and not outline_of("Gathered: array", array).shape:
        raise SpecError("Gathered: array has no axes, and so no rows; pass a vector or a matrix.")


class Gathered(Wrapper):
    """Stands for `array[rows]`, with no copy made: as a GEMM's operand, its `out`, or an array of its epilogue.

    `rows` is a vector of int32 or int64, and `array` may be a `Quantized`. On a GPU, a row outside the array reads as
    zeros. As `out`, such a row is dropped, rows may repeat only under an atomic store, and the call returns `array`.
    """

    def __init__(self, array: object, rows: object) -> None:
        if can_check_arrays():
            _check_gathered(array, rows)
        if isinstance(array, Wrapper):
            self.form = GatheredForm(array.form)
            self.arrays = {**array.arrays, "rows": rows}
        else:
            self.form = _GATHERED_PLAIN
            self.arrays = {"array": array, "rows": rows}
        self._array = array

    @property
    def array(self) -> object:
        return self._array

    @property
    def rows(self) -> object:
        """Their contents may change between calls. For another vector, make another `Gathered`."""
        return self.arrays["rows"]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `array[rows]`."""
        return self.form.describe({part: outline_of(part, array) for part, array in self.arrays.items()}).shape

    def __repr__(self) -> str:
        return f"Gathered(shape={self.shape})"


@attrs.frozen
class PerGroupForm(Form):
    @property
    def title(self) -> str:
        return "pt.PerGroup"

    def describe(self, layouts: Mapping[str, ArrayLayout]) -> ArrayLayout:
        return layouts[""]


_PER_GROUP = PerGroupForm()


class PerGroup(Wrapper):
    """An array of a grouped GEMM's epilogue whose first axis is the group: `bias=pt.PerGroup(biases)` for [E, N].

    What follows that axis broadcasts against the result as usual.
    """

    def __init__(self, array: object) -> None:
        if can_check_arrays() and not outline_of("PerGroup: array", array).shape:
            raise SpecError("PerGroup: array has no axes; pass one whose first axis is the group.")
        self.form = _PER_GROUP
        self.arrays = {"": array}

    @property
    def array(self) -> object:
        return self.arrays[""]

    def __repr__(self) -> str:
        return f"PerGroup(shape={outline_of('array', self.array).shape})"
