"""The gradients of a reduction: `dy` is spread over the reduced axes, and goes back through the function."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.dtypes import is_float
from pytile.ops.elementwise.binding import Roles, bind_map, dense_like, memory_order
from pytile.ops.elementwise.kernel import trace_map
from pytile.ops.elementwise.operators import MapAndSum
from pytile.ops.reductions import functions
from pytile.ops.reductions.matrix import MatrixReduction, Tiling, choose_tiling, valid_tiling
from pytile.ops.reductions.reduce_fields import ReduceFields

# Inputs that the kernels find themselves, under names that no parameter can have.
_PEAK, _TIES = "the extreme", "the ties"
_Values = TypeVar("_Values", lang.Tile, np.ndarray)
_ANY_MAP = MapAndSum(max)  # chooses the tile, for which its function does not matter


class _Constants(NamedTuple):
    roles: Roles
    kept: tuple[str, ...]  # the axes that the result has


def _is_names(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(name, str) for name in value) and len(set(value)) == len(value)


def _constants(symbols: pt.Symbols) -> _Constants:
    return cast(_Constants, symbols.constants)


def _of_map(symbols: pt.Symbols) -> pt.Symbols:
    return attrs.evolve(symbols, constants=_constants(symbols).roles)


def _matrix(symbols: pt.Symbols, view: lang.TensorView) -> lang.TensorView:
    """An input as [kept, reduced]."""
    roles, kept = _constants(symbols)
    return view.merge(*([at for at, axis in enumerate(roles.axes) if (axis in kept) == side] for side in (True, False)))


def _is_kept_faster(symbols: pt.Symbols) -> bool:
    roles, kept = _constants(symbols)
    return bool(kept) and kept[-1] == roles.axes[-1]


def _repeated(symbols: pt.Symbols, vector: lang.TensorView) -> lang.TensorView:
    """A workspace with an element for each result, seen by all the axes."""
    roles, kept = _constants(symbols)
    strides: list[lang.Index] = []
    stride: lang.Index = 1
    for axis in reversed(roles.axes):
        strides.insert(0, stride if axis in kept else 0)
        if axis in kept:
            stride = stride * symbols.sizes[axis]
    lengths = [symbols.sizes[axis] for axis in roles.axes]
    return vector.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides))


@attrs.frozen(repr=False)
class ReduceBackward(ReduceFields):
    """`backward(x, dy)` gives the gradient of each array that `gradients` names. Make it by `Reduce.backward()`.

    It takes the forward call's keywords. Equal extremes share `dy` evenly, as with `torch.amax`. A gradient has its
    array's shape and dtype, and may be passed, to be written: `dx`, or `d_<name>`.
    """

    gradients: tuple[str, ...] = attrs.field(
        default=("x",),
        kw_only=True,
        converter=fields.plain,
        validator=fields.rule(_is_names, "a tuple of different names, such as ('x', 'weight')"),
    )
    tile: tuple[int, int] | None = attrs.field(
        default=None, kw_only=True, converter=fields.plain, validator=attrs.fields(MapAndSum).tile.validator
    )
    tiling: tuple[int, ...] | None = attrs.field(
        default=None, kw_only=True, converter=fields.plain, validator=valid_tiling
    )

    operand_names = ("x", "dy")
    kernel_name = "reduce_backward"

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        known = ["x", *(keyword.name for keyword in functions.keywords_of(self.elementwise))]
        if not self.gradients or not set(self.gradients) <= set(known):
            raise pt.SpecError(f"gradients={self.gradients}, but it must name some of {', '.join(known)}.")
        if taken := [name for name in self._result_names if name in known]:
            raise pt.SpecError(f"elementwise has the parameter {taken[0]!r}, which also names a gradient; rename it.")
        if self.tiling is not None and not self._finds_extremes:
            raise pt.SpecError(f"tiling={self.tiling}, but the gradient of a {self.op} reduces nothing; leave it out.")

    @property
    def _finds_extremes(self) -> bool:
        return self.op in ("max", "min")

    @property
    def _result_names(self) -> list[str]:
        return ["dx" if name == "x" else f"d_{name}" for name in self.gradients]

    @property
    def tuned_fields(self) -> Sequence[str]:
        return ("tile", "tiling") if self._finds_extremes else ("tile",)

    def _bind_dy(self, given: pt.Arguments, shape: Sequence[int]) -> pt.ArrayLayout:
        """With the reduced axes kept."""
        dy, wanted, reduced = given.array("dy"), self.result_shape(shape), self.reduced_axes(shape)
        if dy.shape != wanted:
            raise pt.SpecError(f"dy has the shape {dy.shape}, but the result has {wanted}; make them equal.")
        if self.keepdims:
            return dy
        own = iter(zip(dy.shape, dy.strides))
        axes = [(1, 0) if axis in reduced else next(own) for axis in range(len(shape))]
        return dy._replace(shape=tuple(size for size, _ in axes), strides=tuple(stride for _, stride in axes))

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        # 1. The arrays.
        functions.check_names(self.elementwise, given, ["x", "dy"], self._result_names)
        arrays, numbers = functions.sort_keywords(self.elementwise, given)
        x = given.array("x")
        dy = self._bind_dy(given, x.shape)
        inputs = {name: given.array(name) for name in ("x", *arrays)} | dict.fromkeys(numbers) | {"dy": dy}
        results = {}
        for name, result in zip(self.gradients, self._result_names):
            array = given.array(name)
            if not is_float(array.dtype):
                raise pt.SpecError(f"{name} is {array.dtype}, and only floats have gradients; leave it out of those.")
            results[result] = given.result(result, dense_like(array, memory_order(array.shape, [array])))

        # 2. An output like dy keeps the reduced axes from merging with the others, and tells which they are.
        stand_in = pt.ArrayLayout.of(dense_like(dy, memory_order(x.shape, [*results.values(), x])))
        binding = bind_map(x.shape, inputs, {**results, _PEAK: stand_in})
        roles = cast(Roles, binding.constants)
        *outputs, (_, kept) = roles.kept
        views = {name: view for name, view in binding.views.items() if name != _PEAK}
        constants = _Constants(roles._replace(kept=tuple(outputs)), kept)
        return attrs.evolve(binding, views=views, results=results, constants=constants, in_place=())

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        buckets = dict(_ANY_MAP.size_buckets(_of_map(symbols), target))
        if self._finds_extremes:
            x = symbols.views["x"]
            buckets["kept"], buckets["reduced"] = map(pt.Bucket, _matrix(symbols, x).shape)
            buckets["compute_units"] = pt.Bucket(symbols.compute_units, None)
            if _is_kept_faster(symbols):
                buckets["kept_run"] = pt.Bucket(x.shape[-1])
        return buckets

    def list_candidates(self, context: pt.ChoiceContext) -> Iterable[Mapping[str, object]]:
        symbols, sizes = context.symbols, context.sizes
        candidates = _ANY_MAP.list_candidates(attrs.evolve(context, symbols=_of_map(symbols)))
        if not self._finds_extremes:
            return candidates
        x = _matrix(symbols, symbols.views["x"])
        tiling = choose_tiling(x, sizes["kept"], sizes["reduced"], sizes.get("kept_run"), sizes["compute_units"])
        return [{**candidate, "tiling": tuple(tiling)} for candidate in candidates]

    def _find_extremes(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> dict[str, lang.TensorView]:
        """Each result's extreme, and how many elements equal it. The forward's own may have been rounded."""
        assert self.tiling
        names = [name for name in _constants(symbols).roles.inputs if name in symbols.views and name != "dy"]
        inputs = [_matrix(symbols, symbols.views[name]) for name in names]
        is_double = any(view.dtype == np.float64 for view in inputs)
        peak = program.workspace("extremes", "float64" if is_double else "float32", inputs[0].shape[:1])
        ties = program.workspace("ties", "int32", inputs[0].shape[:1])

        def values(*windows: lang.TileWindow) -> lang.Tile:
            return lang.cast_tile(functions.apply_to_windows(self.elementwise, symbols, names, windows), peak.dtype)

        def is_extreme(*windows: lang.TileWindow) -> lang.Tile:
            return lang.cast_tile(values(*windows[:-1]) == lang.load_tile(windows[-1]), "int32")

        found = {_PEAK: _repeated(symbols, peak), _TIES: _repeated(symbols, ties)}
        search = MatrixReduction(self.op, inputs, peak, Tiling(*self.tiling), _is_kept_faster(symbols), values)
        search.launch(program, "reduce_extremes", auxiliary=True)
        count = search._replace(
            op="sum", inputs=[*inputs, _matrix(symbols, found[_PEAK])], out=ties, elements=is_extreme
        )
        count.launch(program, "reduce_ties", auxiliary=True)
        return found

    def _gradients(self, inputs: Mapping[str, _Values], count: lang.Index) -> Sequence[_Values]:
        """Before their sums. `count` elements make one result."""

        def of_wanted(*wanted: _Values) -> _Values:
            return functions.call(self.elementwise, {**inputs, **dict(zip(self.gradients, wanted))})

        value, pullback = lang.vjp(of_wanted, *(inputs[name] for name in self.gradients))
        dy = inputs["dy"]
        if self._finds_extremes:
            return pullback(dy / inputs[_TIES] * (value == inputs[_PEAK]))
        return pullback(dy / count if self.op == "mean" else dy)

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.tile
        count, roles = _matrix(symbols, symbols.views["x"]).shape[1], _constants(symbols).roles
        found = self._find_extremes(program, symbols) if self._finds_extremes else {}
        roles = roles._replace(inputs=(*roles.inputs, *found))
        with_found = attrs.evolve(symbols, views={**symbols.views, **found}, constants=roles)
        trace_map(
            program, with_found, self.kernel_name, self.tile, "elementwise", lambda tiles: self._gradients(tiles, count)
        )

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray | list[np.ndarray]:
        inputs = functions.inputs_in_reference(self.elementwise, values, given)
        shape = inputs["x"].shape
        axes = tuple(self.reduced_axes(shape))
        inputs["dy"] = np.broadcast_to(values["dy"] if self.keepdims else np.expand_dims(values["dy"], axes), shape)
        if self._finds_extremes:
            elements = np.asarray(functions.call(self.elementwise, inputs))
            inputs[_PEAK] = getattr(elements, self.op)(axes, keepdims=True)
            inputs[_TIES] = (elements == inputs[_PEAK]).sum(axes, keepdims=True)
        results = []
        for name, terms in zip(self.gradients, self._gradients(inputs, math.prod(shape[axis] for axis in axes))):
            own = values[name].shape
            summed = tuple(axis for axis, size in enumerate((1,) * (len(shape) - len(own)) + own) if size == 1)
            results.append(np.asarray(np.broadcast_to(np.asarray(terms), shape).sum(summed)).reshape(own))
        return results[0] if len(results) == 1 else results
