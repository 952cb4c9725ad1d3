"""Sums, means, maxima and minima along any axes."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self, cast

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.axes import runs, step_of
from pytile.ops.dtypes import is_float, optional_type
from pytile.ops.reductions import functions
from pytile.ops.reductions.matrix import MatrixReduction, Tiling, choose_tiling, list_nearby, valid_tiling
from pytile.ops.reductions.reduce_backward import ReduceBackward
from pytile.ops.reductions.reduce_fields import ReduceFields


class _Constants(NamedTuple):
    is_kept_faster: bool
    refuses_floats: bool  # from the function, where the result is of integers only since x is


def _wide_integer(dtype: lang.DType) -> lang.DType:
    return np.dtype("uint64" if dtype.name.startswith("uint") else "int64")


@attrs.frozen(repr=False)
class Reduce(ReduceFields):
    """`reduce(x)` is the "sum", "mean", "max" or "min" along `axis`: an int, a tuple, or None for all, as in NumPy.

    `elementwise` is applied to each element first. Its further parameters become keywords, which take numbers, or
    arrays that broadcast to the shape of `x`. Results repeat bit for bit. See docs/reductions.md for `tiling`.
    """

    out_dtype: lang.DType | None = attrs.field(default=None, kw_only=True, converter=optional_type)
    tiling: tuple[int, ...] | None = attrs.field(
        default=None, kw_only=True, converter=fields.plain, validator=valid_tiling
    )

    operand_names = ("x",)
    kernel_name = "reduce"
    tuned_fields = ("tiling",)

    def backward(self, *, gradients: Sequence[str] = ("x",)) -> ReduceBackward:
        """The spec for the gradients of `x`, and of any of the function's arrays that `gradients` names."""
        shared = {"elementwise": self.elementwise, "keepdims": self.keepdims, "target": self.target}
        return ReduceBackward(self.op, self.axis).replace(**shared, gradients=gradients)

    # ---- Binding arguments ----

    def _default_dtype(self, dtype: lang.DType) -> lang.DType:
        if self.op in ("max", "min"):
            return dtype
        if is_float(dtype):
            return dtype if dtype.itemsize > 1 else np.dtype("float32")
        return _wide_integer(dtype) if self.op == "sum" else np.dtype("float64")

    def _bind_out(self, given: pt.Arguments, x: pt.ArrayLayout) -> pt.ArrayLayout:
        shape = self.result_shape(x.shape)
        if "out" in given and self.out_dtype is None:
            return given.output("out", shape)
        return given.result("out", pt.TensorSpec(shape, self.out_dtype or self._default_dtype(x.dtype)))

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        # 1. The arrays.
        functions.check_names(self.elementwise, given, ["x"], ["out"])
        arrays, numbers = functions.sort_keywords(self.elementwise, given)
        layouts = {name: given.array(name) for name in ("x", *arrays)}
        shape = layouts["x"].shape
        reduced = self.reduced_axes(shape)
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        out = self._bind_out(given, layouts["x"])

        # 2. Order the kept axes and the reduced ones as they lie in x, and merge those that every array allows.
        strides = {name: dict(enumerate(pt.broadcast_strides(name, each, shape))) for name, each in layouts.items()}
        out_strides = dict(zip(range(len(shape)) if self.keepdims else kept, out.used_strides))
        lengths = dict(enumerate(shape))

        def step(axis: int) -> float:
            return step_of(strides["x"][axis])

        kept_runs = runs(sorted(kept, key=step, reverse=True), lengths, [*strides.values(), out_strides])
        reduced_runs = runs(sorted(reduced, key=step, reverse=True), lengths, list(strides.values()))
        is_kept_faster = bool(kept_runs and (not reduced_runs or step(kept_runs[-1][-1]) < step(reduced_runs[-1][-1])))

        # 3. The views.
        kept_axes = {f"kept{at}": run for at, run in enumerate(kept_runs)}
        axes = kept_axes | {f"reduced{at}": run for at, run in enumerate(reduced_runs)}
        sizes = {name: math.prod(shape[axis] for axis in run) for name, run in axes.items()}
        views = {
            name: pt.View(layout, axes.keys(), [strides[name][run[-1]] for run in axes.values()])
            for name, layout in layouts.items()
        }
        views["out"] = pt.View(out, kept_axes.keys(), [out_strides[run[-1]] for run in kept_runs], "output")
        refuses_floats = self.out_dtype is None and "out" not in given and not is_float(out.dtype)
        return pt.Binding(sizes, views, {"out": out}, numbers, _Constants(is_kept_faster, refuses_floats))

    # ---- Choosing open fields ----

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        kept, reduced = _matrix(symbols, "x").shape
        buckets = {"kept": pt.Bucket(kept), "reduced": pt.Bucket(reduced)}
        if _constants(symbols).is_kept_faster:
            buckets["kept_run"] = pt.Bucket(symbols.views["out"].shape[-1])
        return buckets | {"compute_units": pt.Bucket(symbols.compute_units, None)}

    def list_candidates(self, context: pt.ChoiceContext) -> Iterable[Mapping[str, object]]:
        x, sizes = _matrix(context.symbols, "x"), context.sizes
        tiling = choose_tiling(x, sizes["kept"], sizes["reduced"], sizes.get("kept_run"), sizes["compute_units"])
        return [{"tiling": tuple(tiling)}]

    def list_refinements(self, best: Self) -> Iterable[Mapping[str, object]]:
        if self.tiling is not None or best.tiling is None:
            return []
        return [{"tiling": tuple(tiling)} for tiling in list_nearby(Tiling(*best.tiling))]

    # ---- Tracing, and the reference ----

    def _elements(self, symbols: pt.Symbols, names: Sequence[str], *windows: lang.TileWindow) -> lang.Tile:
        x = functions.apply_to_windows(self.elementwise, symbols, names, windows)
        if is_float(x.dtype) and _constants(symbols).refuses_floats:
            raise pt.SpecError(
                f"elementwise gives floats, but for an x of {windows[0].dtype} the result would be "
                f"{symbols.views['out'].dtype}; give out_dtype, as in out_dtype='float32'."
            )
        if self.op in ("max", "min") or is_float(x.dtype):
            return lang.cast_tile(x, lang.arithmetic_type(x.dtype))
        return lang.cast_tile(x, _wide_integer(x.dtype))

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.tiling
        names = ["x", *(name for name in symbols.views if name not in ("x", "out"))]
        inputs, out = [_matrix(symbols, name) for name in names], symbols.views["out"]

        def finish(total: lang.Tile) -> lang.Tile:
            if self.op != "mean":
                return total
            return (total if is_float(total.dtype) else lang.cast_tile(total, "float64")) / inputs[0].shape[1]

        MatrixReduction(
            "sum" if self.op == "mean" else self.op,
            inputs,
            out.merge(range(len(out.shape))),
            Tiling(*self.tiling),
            _constants(symbols).is_kept_faster,
            functools.partial(self._elements, symbols, names),
            finish,
        ).launch(program, self.kernel_name)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        x = np.asarray(functions.call(self.elementwise, functions.inputs_in_reference(self.elementwise, values, given)))
        axes = tuple(self.reduced_axes(x.shape))
        if self.op == "mean":  # NumPy's own warns of an empty axis
            return np.asarray(x.sum(axes, np.float64, keepdims=self.keepdims) / math.prod(x.shape[at] for at in axes))
        return np.asarray(getattr(x, self.op)(axes, keepdims=self.keepdims))


def _matrix(symbols: pt.Symbols, name: str) -> lang.TensorView:
    """An input as [kept, reduced]."""
    view, kept = symbols.views[name], len(symbols.views["out"].shape)
    return view.merge(range(kept), range(kept, len(view.shape)))


def _constants(symbols: pt.Symbols) -> _Constants:
    return cast(_Constants, symbols.constants)
