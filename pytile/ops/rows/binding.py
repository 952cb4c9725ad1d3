"""Binds arrays that share their leading axes, so that a kernel sees each as [outer, inner, columns].

A block's rows have one outer index. Where gradients are summed over rows, the inner axes are those that every sum runs
over, so a block may add up all that it sees. Otherwise every leading axis is an inner one.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, cast

import pytile as pt
from pytile import lang
from pytile.ops.axes import runs
from pytile.ops.dtypes import is_float


class SummedGradient(NamedTuple):
    """The gradient of an array that was broadcast, and the axes that the array has for itself."""

    name: str
    outer_axes: tuple[int, ...]
    has_inner_axes: bool
    has_columns: bool


class RowConstants(NamedTuple):
    outer_axes: int
    summed: tuple[SummedGradient, ...]


class _Bound(NamedTuple):
    layout: pt.ArrayLayout
    strides: Sequence[int | None]  # along the leading axes, and then the last
    last_axis: str | int
    role: Literal["input", "output"]


def float_array(given: pt.Arguments, name: str) -> pt.ArrayLayout:
    layout = given.array(name)
    if not is_float(layout.dtype):
        raise pt.SpecError(f"{name} is {layout.dtype}; convert it to a float type, such as float32.")
    return layout


def constants_of(symbols: pt.Symbols) -> RowConstants:
    return cast(RowConstants, symbols.constants)


class RowBinder:
    """`first` names the array whose shape the others follow."""

    def __init__(self, given: pt.Arguments, first: str) -> None:
        self._given, self._first = given, first
        self._bound: dict[str, _Bound] = {}
        self._results: dict[str, pt.ArrayLayout] = {}
        self._scalars: list[str] = []
        self._own_axes: dict[str, list[bool]] = {}  # of each gradient: for each axis, whether it is not summed over
        layout = float_array(given, first)
        if not layout.shape:
            raise pt.SpecError(f"{first} has no axes, and the rows lie along the last; pass [..., length].")
        self.shape, self.dtype = layout.shape, layout.dtype
        self.leading = self.shape[:-1]
        self.rows(first)

    def rows(self, name: str, role: Literal["input", "output"] = "input") -> None:
        """An array of floats with the first one's shape."""
        layout = float_array(self._given, name)
        if layout.shape != self.shape:
            raise pt.SpecError(
                f"{name} has the shape {layout.shape}, but {self._first} has {self.shape}; pass one of that shape."
            )
        self._bound[name] = _Bound(layout, layout.used_strides, "length", role)

    def result(self, name: str, dtype: lang.DType) -> None:
        layout = self._results[name] = self._given.result(name, pt.TensorSpec(self.shape, dtype))
        self._bound[name] = _Bound(layout, layout.used_strides, "length", "output")

    def broadcast(self, name: str) -> None:
        """A number, or an array that broadcasts against the rows."""
        if self._given.is_number(name):
            self._scalars.append(name)
            return
        layout = self._given.array(name)
        self._bound[name] = _Bound(layout, pt.broadcast_strides(name, layout, self.shape), "length", "input")

    def per_row(self, name: str) -> None:
        """A number, or an array that broadcasts against the leading axes."""
        if self._given.is_number(name):
            self._scalars.append(name)
            return
        layout = self._given.array(name)
        self._bound[name] = _Bound(layout, (*pt.broadcast_strides(name, layout, self.leading), None), 1, "input")

    def per_row_result(self, name: str) -> None:
        layout = self._results[name] = self._given.result(name, pt.TensorSpec(self.leading, "float32"))
        self._bound[name] = _Bound(layout, (*layout.used_strides, None), 1, "output")

    def per_row_floats(self, name: str, count: int, role: Literal["input", "output"]) -> None:
        """An array with `count` float32 for each row."""
        layout, shape = self._given.array(name), (*self.leading, count)
        if layout.shape != shape or layout.dtype != lang.element_type("float32"):
            raise pt.SpecError(
                f"{name} is {layout.dtype} with the shape {layout.shape}, but it holds {count} float32 for each row of "
                f"{self._first}; pass float32 with the shape {shape}."
            )
        self._bound[name] = _Bound(layout, layout.used_strides, count, role)

    def gradient(self, name: str) -> None:
        """The result `d_<name>`, for an array that is bound already."""
        if name not in self._bound or not is_float(self._bound[name].layout.dtype):
            what = "was not passed" if name not in self._given else "is not an array of floats"
            raise pt.SpecError(f"gradients names {name!r}, which {what}; pass such an array, or leave that name out.")
        array, result = self._bound[name].layout, f"d_{name}"
        layout = self._results[result] = self._given.result(result, pt.TensorSpec(array.shape, array.dtype))
        self._bound[result] = _Bound(layout, pt.broadcast_strides(result, layout, self.shape), "length", "output")
        lengths = (1,) * (len(self.shape) - len(array.shape)) + array.shape
        self._own_axes[result] = [bool(own == length) for own, length in zip(lengths, self.shape)]

    def _merged(self, axes: Sequence[int]) -> list[list[int]]:
        """Runs of axes that every array steps through as one, and that each gradient sums over wholly or not at all."""
        lengths = dict(enumerate(self.leading))
        strides = [dict(enumerate(bound.strides)) for bound in self._bound.values()]
        groups = itertools.groupby(axes, lambda axis: [own[axis] for own in self._own_axes.values()])
        return [run for _, group in groups for run in runs(group, lengths, strides)]

    def binding(self, in_place: Collection[tuple[str, str]]) -> pt.Binding:
        """Of the `in_place` pairs, those count whose arrays are both there."""
        axes = [axis for axis, length in enumerate(self.leading) if length != 1]
        across_rows = [own for own in self._own_axes.values() if not all(own[:-1])]
        outer = self._merged([axis for axis in axes if any(own[axis] for own in across_rows)])
        inner = self._merged([axis for axis in axes if not any(own[axis] for own in across_rows)])
        named = {f"outer{at}": run for at, run in enumerate(outer)}
        named |= {f"inner{at}": run for at, run in enumerate(inner or [[]])}
        sizes = {name: math.prod(self.leading[axis] for axis in run) for name, run in named.items()}

        views, summed = {}, []
        for name, bound in self._bound.items():
            own = self._own_axes.get(name, [True] * len(self.shape))
            kept = {size: run for size, run in named.items() if all(own[axis] for axis in run)}
            strides = [bound.strides[run[-1]] if run else None for run in kept.values()]
            last_axis, last_stride = (bound.last_axis, bound.strides[-1]) if own[-1] else (1, None)
            views[name] = pt.View(bound.layout, [*kept, last_axis], [*strides, last_stride], bound.role)
            if not all(own):
                outer_axes = tuple(at for at, run in enumerate(outer) if own[run[0]])
                summed.append(SummedGradient(name, outer_axes, all(own[:-1]), own[-1]))
        pairs = [pair for pair in in_place if set(pair) <= views.keys()]
        constants = RowConstants(len(outer), tuple(summed))
        return pt.Binding(sizes | {"length": self.shape[-1]}, views, self._results, self._scalars, constants, pairs)
