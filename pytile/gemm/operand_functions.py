"""A function of each element of an operand, which runs as the operand is loaded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import attrs
import numpy as np

from pytile import lang
from pytile.core.dtypes import F32, DType
from pytile.epilogue.keywords import Keyword, call_with_keywords, function_keywords, widened
from pytile.ir.values import Scalar
from pytile.kernel.binding import Binding
from pytile.kernel.names import argument_of
from pytile.lang.elementwise import element_by_element
from pytile.lang.registers import distribution_of
from pytile.lang.sources import Computation, Elements, Fetch, Later, derived_view, tags_like
from pytile.lang.tile import Value, scalar_tile
from pytile.lang.typed_arrays import typed
from pytile.lang.view import tensor_of

_IS_MACHINERY = True


@attrs.frozen(eq=False)
class OperandFunction:
    field: str  # by which errors call it
    function: Callable[..., object]
    arrays: Mapping[str, lang.TensorView]  # seen like the operand
    numbers: Sequence[str]


@attrs.frozen(eq=False, kw_only=True)
class _Applied(Computation):
    inner: lang.TensorView
    applied: OperandFunction | None  # None only converts

    @property
    def nature(self) -> str:
        return f"passes through {self.applied.field}" if self.applied else f"is converted from {self.inner.dtype}"

    @property
    def keeps_zeros(self) -> bool:
        return self.applied is None

    def fetch(self, fetch: Fetch, elements: Elements) -> Later:
        def read(view: lang.TensorView) -> Later:
            return fetch.read(view.in_bounds(0, 1, 2), elements)

        own, applied = read(self.inner), self.applied
        if applied is None:
            return own
        arrays = {name: read(view) for name, view in applied.arrays.items()}

        def keyword(name: str) -> lang.Tile:
            if name in arrays:
                return widened(arrays[name](), applied.arrays[name].dtype)
            return scalar_tile(Scalar(name, F32))

        def compute() -> lang.Tile:
            value = widened(own(), self.inner.dtype)
            with element_by_element(applied.field, value):
                result = call_with_keywords(applied.function, [value], [*arrays, *applied.numbers], keyword)
            if isinstance(result, lang.Tile) and result.distribution == value.distribution:
                return result
            return lang.make_tile(distribution_of(value), value.dtype, cast(Value, result))

        return compute


def applied_to(view: lang.TensorView, applied: OperandFunction | None, dtype: DType) -> lang.TensorView:
    """A view of the function's results, rounded to `dtype`. What lies outside the operand is 0, whatever it gives."""
    if applied is None and view.dtype == dtype:
        return view
    stand_in = attrs.evolve(tensor_of(view), dtype=dtype)
    return derived_view(_Applied(tags=tags_like(view), inner=view, applied=applied), view.shape, stand_in)


@attrs.frozen(eq=False)
class OperandField:
    """A spec's function of one operand, or its lack of one."""

    operand: str
    function: Callable[..., object] | None

    @property
    def name(self) -> str:
        return f"{self.operand}_elementwise"

    @property
    def keywords(self) -> list[Keyword]:
        return [] if self.function is None else function_keywords(self.function, self.name)

    def asked_among(self, names: Iterable[str]) -> list[str]:
        """Those of a call's arrays or numbers that the function takes."""
        asked = [keyword.name for keyword in self.keywords]
        return [name for name in names if argument_of(name) in asked]

    def bound(self, arrays: Mapping[str, lang.TensorView], numbers: Sequence[str]) -> OperandFunction | None:
        return None if self.function is None else OperandFunction(self.name, self.function, arrays, numbers)

    def evaluate(self, values: Mapping[str, np.ndarray], binding: Binding) -> np.ndarray:
        """Its results, for the reference."""
        assert self.function is not None

        def read(name: str) -> object:
            if name not in binding.views:
                return values[name]
            dtype = binding.views[name].layout.dtype
            return widened(cast("lang.Tile", typed(values[name], dtype)), dtype)

        asked = self.asked_among([*binding.views, *binding.scalars])
        result = np.asarray(call_with_keywords(self.function, [read(self.operand)], asked, read))
        rounded = lang.cast_tile(result, binding.views[self.operand].layout.dtype)
        return np.broadcast_to(np.asarray(rounded, np.float64), values[self.operand].shape)
