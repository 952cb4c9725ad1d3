"""Permutation of axes, as a `lang.StridedCopy` whose tile is fitted to the sizes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeGuard

import attrs
import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import fields, lang
from pytile.ops.axes import runs, step_of
from pytile.ops.dtypes import optional_type

_WORDS = {1: "uint8", 2: "float16", 4: "int32", 8: "float64"}  # by their bytes; they are moved bit for bit
_MOST_IN_TILE = 256 * 256  # elements
_SHORT = 512  # elements, up to which the tile is fitted to an axis closely
_LONG = 1 << 14  # elements; no tile is longer


def _typical_length(size: int) -> int:
    """A short axis is rounded up by under a quarter, and a longer one to a power of two."""
    if size > _SHORT:
        return min(1 << (size - 1).bit_length(), _LONG)
    step = 1 << max(size.bit_length() - 3, 0)
    return max(1, -(-size // step) * step)


def _is_ints(value: object) -> TypeGuard[tuple[int, ...]]:
    return isinstance(value, tuple) and all(map(fields.is_int, value))


def _is_tile(value: object) -> bool:
    return _is_ints(value) and len(value) == 2 and min(value) > 0


def _is_tile_axes(value: object) -> bool:
    if not isinstance(value, tuple) or not all(_is_ints(axis) and len(axis) == 4 and axis[0] > 0 for axis in value):
        return False
    return all(sorted(axis[at] for axis in value) == list(range(len(value))) for at in (2, 3))


def _as_words(layout: pt.ArrayLayout) -> pt.ArrayLayout:
    """An element of several words gets a further axis."""
    word = np.dtype(_WORDS[math.gcd(layout.dtype.itemsize, 8)])
    count = layout.dtype.itemsize // word.itemsize
    if count == 1:
        return layout._replace(dtype=word)
    strides = (*(stride * count for stride in layout.strides), 1)
    return layout._replace(shape=(*layout.shape, count), strides=strides, dtype=word)


class _TileAxis(NamedTuple):
    """An entry of `tile_axes`. A place counts the axes that are slower in that array's memory."""

    side: int
    is_whole: int  # 1 if the side should cover the axis, else 0
    place_in_x: int
    place_in_out: int


def _block_tile(sides: Sequence[int], symbols: pt.Symbols) -> tuple[int, int]:
    """If the binding transposes, x is fastest along its last axis but one."""
    return sides[-2] if symbols.constants else math.prod(sides[:-1]), sides[-1]


def _matrices(symbols: pt.Symbols) -> list[lang.TensorView]:
    """Both arrays as [batch, row, column], where the rows and the columns are those of `block_tile`."""
    last = len(symbols.views["x"].shape) - 1
    first_row = last - 1 if symbols.constants else 0
    return [symbols.views[name].merge(range(first_row), range(first_row, last), [last]) for name in ("x", "out")]


def _strides(symbols: pt.Symbols, name: str) -> list[lang.Index]:
    return [parts[0].stride for parts in lang.strided_axes(symbols.views[name]) or ()]


def _widest_vector(symbols: pt.Symbols) -> int:
    x, out = _matrices(symbols)
    # Rows that are not aligned are still stored in vectors, if the array starts on one and runs on without gaps.
    flat = lang.make_naive_tensor_descriptor([16], [_strides(symbols, "out")[-1]])
    out = out.with_descriptor(flat)
    loaded = lang.vector_bytes(x, 1 if symbols.constants else 2) // x.dtype.itemsize
    return max(loaded, lang.vector_bytes(out, 0) // out.dtype.itemsize)


def _open_places(symbols: pt.Symbols, name: str) -> list[int]:
    """The axes whose order in an array's memory the binding leaves to the strides. The one left is the fastest."""
    rank = len(symbols.views[name].shape)
    fastest = rank - 2 if name == "x" and symbols.constants else rank - 1
    return [axis for axis in range(rank) if axis != fastest]


def _place_buckets(symbols: pt.Symbols, name: str) -> dict[str, pt.Bucket]:
    """For each of those axes, how many of the others have a shorter stride."""
    steps = {axis: abs(_strides(symbols, name)[axis]) for axis in _open_places(symbols, name)}
    # The binding sorts the result's axes, but for the one that it moves.
    wanted = list(steps) if name == "x" else list(steps)[-1:] if symbols.constants else []
    if len(steps) < 2:
        return {}
    return {
        f"{name}_faster_than{axis}": pt.Bucket(
            sum(steps[other] < steps[axis] for other in steps if other != axis), None
        )
        for axis in wanted
    }


def _memory_order(context: pt.ChoiceContext, name: str) -> list[int]:
    """The array's axes, slowest first."""
    axes = _open_places(context.symbols, name)
    faster = {axis: context.sizes.get(f"{name}_faster_than{axis}", 0) for axis in axes}
    if name == "x":
        order = sorted(axes, key=lambda axis: -faster[axis])
    else:
        order = axes[:-1]
        for moved in axes[-1:]:
            order.insert(len(order) - faster[moved], moved)
    return order + [axis for axis in range(len(axes) + 1) if axis not in axes]


@attrs.frozen(repr=False)
class Permute(pt.Operator):
    """`permute(x)` is `numpy.transpose(x, axes)`, made contiguous, for elements of any size.

    `elementwise` is applied on the way; its further parameters are numbers, passed as keywords. `block_tile` counts
    elements along the input's fastest axis and along the result's. LDS is laid out against bank conflicts, or with
    `lds_pad` has that many more elements in each row. `vector` is the most elements in one access to global memory.
    `tile_axes` is chosen together with `block_tile`, and lets the tile span further axes; see docs/permute.md.
    """

    axes: tuple[int, ...] = attrs.field(
        converter=fields.plain, validator=fields.rule(_is_ints, "a tuple of axis numbers")
    )
    elementwise: Callable[..., lang.Tile] | None = attrs.field(
        default=None, kw_only=True, validator=fields.rule(callable, "a function")
    )
    block_tile: tuple[int, int] | None = attrs.field(
        default=None, kw_only=True, converter=fields.plain, validator=fields.rule(_is_tile, "two sizes")
    )
    lds_pad: int | None = attrs.field(default=None, kw_only=True, converter=fields.plain, validator=fields.at_least(0))
    vector: int | None = attrs.field(
        default=None, kw_only=True, converter=fields.plain, validator=fields.one_of(1, 2, 4, 8, 16)
    )
    out_dtype: lang.DType | None = attrs.field(default=None, kw_only=True, converter=optional_type)
    tile_axes: tuple[tuple[int, int, int, int], ...] | None = attrs.field(
        default=None,
        kw_only=True,
        converter=fields.plain,
        validator=fields.rule(
            _is_tile_axes, "a (side, 0 or 1, place in x, place in out) for each axis, as a plan's spec has"
        ),
    )

    operand_names = ("x",)
    kernel_name = "permute"
    tuned_fields = ("block_tile", "vector", "tile_axes")
    exports_other_sizes = True

    def __attrs_post_init__(self) -> None:
        rank = len(self.axes)
        if sorted(axis + rank if axis < 0 else axis for axis in self.axes) != list(range(rank)):
            raise pt.SpecError(f"Permute: axes={self.axes}, but it must name each of the axes 0 to {rank - 1} once.")
        for keyword in self._function_keywords():
            if pt.Arguments.is_reserved(keyword.name) or keyword.name == "x":
                raise pt.SpecError(f"elementwise uses the name {keyword.name!r}, which Permute reserves; rename it.")

    def _function_keywords(self) -> list[ep.Keyword]:
        return [] if self.elementwise is None else ep.function_keywords(self.elementwise, "Permute")

    # ---- Binding arguments ----

    def _numbers_in(self, given: pt.Arguments) -> list[str]:
        """Checks the call's keywords, and gives those that are for the function."""
        keywords = self._function_keywords()
        names = [keyword.name for keyword in keywords]
        given.check_names(["x", *(keyword.name for keyword in keywords if not keyword.optional)], ["out", *names])
        numbers = [name for name in names if name in given]
        for name in numbers:
            if not given.is_number(name):
                raise pt.SpecError(f"{name} is no number, and the function of a Permute takes only numbers.")
        return numbers

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        # 1. The arrays.
        numbers = self._numbers_in(given)
        x = given.array("x", any_dtype=True)
        if len(x.shape) != len(self.axes):
            raise pt.SpecError(f"x has the shape {x.shape}, but axes={self.axes} is for {len(self.axes)} axes.")
        order = [axis % len(x.shape) for axis in self.axes]
        shape = [x.shape[axis] for axis in order]
        if "out" in given:
            result = given.output("out", shape, any_dtype=True)
        else:
            result = pt.ArrayLayout.of(pt.TensorSpec(shape, self.out_dtype or x.dtype))
        if self.out_dtype is not None and result.dtype != self.out_dtype:
            raise pt.SpecError(f"out is {result.dtype}, but out_dtype is {self.out_dtype}; make them agree.")

        # 2. Elements that are computed with must be ones that tiles can hold. Any others are moved as words.
        if self.elementwise is not None or result.dtype != x.dtype:
            x = given.array("x")
            out = given.array("out") if "out" in given else result
        else:
            x, out = _as_words(x), _as_words(result)
            order += range(len(order), len(x.shape))

        # 3. Merge the result's axes, in the order of its memory, and move the input's fastest next to the last.
        lengths = dict(enumerate(out.shape))
        x_strides = {axis: x.used_strides[source] for axis, source in enumerate(order)}
        out_strides = dict(enumerate(out.used_strides))
        slowest_first = sorted(out_strides, key=lambda axis: abs(out_strides[axis] or 0), reverse=True)
        merged = runs(slowest_first, lengths, [x_strides, out_strides])
        if not merged:  # there is one element
            views = {"x": pt.View(x, ["axis0"], [None]), "out": pt.View(out, ["axis0"], [None], "output")}
            return pt.Binding({"axis0": 1}, views, {"out": result}, numbers, constants=False)
        fastest = min(reversed(merged), key=lambda run: step_of(x_strides[run[-1]]))
        transposes = fastest is not merged[-1]
        if transposes:
            merged.remove(fastest)
            merged.insert(-1, fastest)

        sizes = {f"axis{at}": math.prod(lengths[axis] for axis in run) for at, run in enumerate(merged)}
        views = {
            "x": pt.View(x, sizes.keys(), [x_strides[run[-1]] for run in merged]),
            "out": pt.View(out, sizes.keys(), [out_strides[run[-1]] for run in merged], "output"),
        }
        return pt.Binding(sizes, views, {"out": result}, numbers, constants=transposes)

    # ---- Choosing open fields ----

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        if self.block_tile is not None:
            return {}
        lengths = {name: pt.Bucket(size, _typical_length) for name, size in symbols.sizes.items()}
        return lengths | _place_buckets(symbols, "x") | _place_buckets(symbols, "out")

    def choose_fields(self, context: pt.ChoiceContext) -> Mapping[str, object]:
        symbols = context.symbols
        widest = _widest_vector(symbols)
        if self.vector is not None and self.vector > widest:
            raise pt.SpecError(f"vector={self.vector}, but these arrays' sizes, strides and addresses allow {widest}.")
        if self.block_tile is not None:
            return {"vector": self.vector or widest}
        axes = self.tile_axes
        if axes is None or len(axes) != len(symbols.sizes):
            orders = [_memory_order(context, name) for name in ("x", "out")]
            shape = [context.sizes[name] for name in symbols.sizes]
            copy = lang.StridedCopy(symbols.views["x"], symbols.views["out"], shape, *orders, vector=self.vector)
            axes = tuple(
                (side, int(side >= shape[at]), orders[0].index(at), orders[1].index(at))
                for at, side in enumerate(copy.choose_tile())
            )
        tile = _block_tile([side for side, *_ in axes], symbols)
        return {"block_tile": tile, "vector": self.vector or widest, "tile_axes": axes}

    def list_refinements(self, best: Self) -> Iterable[Mapping[str, object]]:
        if self.block_tile is not None or self.tile_axes is not None or not best.tile_axes or not best.block_tile:
            return
        # The tile's last two axes are halved and doubled. A single axis has a row of 1 above it.
        *outer, (height, *row_places), (width, *column_places) = (1, 0, 0, 0), *best.tile_axes
        for rows, columns in itertools.product(*((max(1, side // 2), side, 2 * side) for side in (height, width))):
            axes = (*outer, (rows, *row_places), (columns, *column_places))[1:]
            yield {"block_tile": (best.block_tile[0] // height * rows, columns), "tile_axes": axes}

    def list_alternatives(self) -> Iterable[Mapping[str, object]]:
        return [{name: None} for name in ("vector", "block_tile") if getattr(self, name) is not None]

    # ---- Tracing, and the reference ----

    def _applied(self, symbols: pt.Symbols, values: lang.Tile) -> lang.Tile:
        assert self.elementwise is not None
        numbers = {name: symbols.number(name) for name in symbols.scalars}
        wide = values if values.dtype == np.bool_ else lang.cast_tile(values, lang.arithmetic_type(values.dtype))
        return lang.make_tile(values.distribution or (), symbols.views["out"].dtype, self.elementwise(wide, **numbers))

    def _copy(self, symbols: pt.Symbols) -> lang.StridedCopy:
        assert self.block_tile is not None
        axes = [_TileAxis(*axis) for axis in self.tile_axes or ()]
        sides = [axis.side for axis in axes]
        if len(axes) == len(symbols.sizes) and _block_tile(sides, symbols) == self.block_tile:
            x, out = symbols.views["x"], symbols.views["out"]
            shape = [axis.side if axis.is_whole else None for axis in axes]
            x_order = sorted(range(len(axes)), key=lambda at: axes[at].place_in_x)
            out_order = sorted(range(len(axes)), key=lambda at: axes[at].place_in_out)
        else:
            x, out = _matrices(symbols)
            shape = [None, None, None]
            sides, x_order, out_order = [1, *self.block_tile], [0, 2, 1] if symbols.constants else [0, 1, 2], [0, 1, 2]
        function = None if self.elementwise is None else functools.partial(self._applied, symbols)
        return lang.StridedCopy(
            x,
            out,
            shape,
            x_order,
            out_order,
            elementwise=function,
            tile=sides,
            vector=self.vector,
            lds_pad=self.lds_pad,
        )

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.block_tile is not None
        if math.prod(self.block_tile) > _MOST_IN_TILE:
            raise pt.SpecError(f"block_tile={self.block_tile} has over {_MOST_IN_TILE} elements; use a smaller one.")
        batches, rows, _ = _matrices(symbols)[0].shape
        for name, size in (("batch", batches), ("rows", rows)):
            reason = f"there are {{}} along {name} in all, and {pt.MAX_SIZE} may be; split the problem."
            program.require_at_most(size, pt.MAX_SIZE, reason)
        self._copy(symbols).launch(program, self.kernel_name)

    def name_plan(self, symbols: pt.Symbols) -> str:
        assert self.block_tile is not None
        tile = "x".join(str(side) for side in self._copy(symbols).choose_tile()).removeprefix("1x")
        pad = "" if self.lds_pad is None else f"_pad{self.lds_pad}"
        return f"permute_{tile}_vector{self.vector}{pad}_{self.target}"

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        binding = self.bind_arguments(given)
        moved = np.transpose(values["x"], self.axes)
        dtype, out_dtype = given.array("x", any_dtype=True).dtype, binding.results["out"].dtype
        if self.elementwise is not None:
            numbers = {name: values[name] for name in binding.scalars}
            wide = lang.cast_tile(moved, dtype if dtype == np.bool_ else lang.arithmetic_type(dtype))
            moved = np.broadcast_to(np.asarray(self.elementwise(wide, **numbers)), moved.shape)
        elif dtype == out_dtype:
            return np.array(moved, order="C")
        return np.array(lang.cast_tile(moved, out_dtype), order="C")
