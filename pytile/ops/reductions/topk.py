"""The k largest elements of each row.

A row that is too long for a block is cut into *groups* of neighbours, and a first launch finds each group's maximum.
The k largest elements lie in the k groups whose maxima are largest, so a block picks those groups, and then picks among
their elements. If the maxima are still too many, they are grouped in turn: each such *level* takes a launch.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.conv.mapping import mapped
from pytile.ops.moe.flat_axes import bind_flat_axes
from pytile.ops.reductions.layouts import THREADS, power_of_two, spread, vector_of
from pytile.ops.reductions.matrix import MatrixReduction, choose_tiling, load_padded
from pytile.ops.reductions.selection import NONE, ByRounds, BySorting, keys_of, lowest_key
from pytile.ops.reductions.topk_backward import TopKBackward

_MOST_CANDIDATES = 4096  # that a block holds in registers, and may have to sort in LDS
_MOST_K = _MOST_CANDIDATES // 2
_LARGEST_GROUP = 512
_PER_THREAD = 8  # candidates, as long as there are threads enough
_MOST_IN_A_WARP = 512  # candidates, beyond which warps share a row, at the price of barriers
_MANY_ELEMENTS = 1 << 22  # in all, from which the work that a level saves outweighs its launch


class _Tiling(NamedTuple):
    top: int  # the most elements that a row of the last level may have
    group: int
    levels: int


def _is_tiling(value: object) -> bool:
    if not isinstance(value, tuple) or len(value) != 3 or not all(map(fields.is_int, value)):
        return False
    top, group, levels = value
    are_powers = top == power_of_two(top) <= _MOST_CANDIDATES and group == power_of_two(group)
    return bool(are_powers and 0 <= levels < 32 and (group > 1) == (levels > 0))


def _choose_tiling(k: int, rows: int, length: int) -> _Tiling:
    """For sizes that are powers of two."""
    saves_work = rows * length >= _MANY_ELEMENTS and length >= max(128 * k, 2 * _MOST_IN_A_WARP)
    if length <= _MOST_CANDIDATES and not saves_work:
        return _Tiling(length, 1, 0)
    # At the square root, the maxima are as many as the elements of k groups.
    balanced = max(power_of_two(math.isqrt(length // k)), length // _MOST_CANDIDATES)
    group, levels = min(balanced, _MOST_CANDIDATES // power_of_two(k), _LARGEST_GROUP), 1
    while length // group**levels > _MOST_CANDIDATES:
        levels += 1
    return _Tiling(max(length // group**levels, 1), group, levels)


def _find_maxima(program: pt.ProgramTrace, x: lang.TensorView, group: int, name: str) -> lang.TensorView:
    """Of each row's groups."""
    rows, length = x.shape
    groups = lang.maximum(lang.ceil_div(length, group), 1)
    maxima = program.workspace(name, lang.arithmetic_type(x.dtype), [rows, groups])
    flat = lang.coalesce_view(maxima.merge([0, 1]))

    def place(number: lang.Index, member: lang.Index) -> tuple[list[lang.Index], lang.Index]:
        column = number % groups * group
        return [number // groups, column + member], column + member < length

    grouped = mapped(x, (flat.shape[0], group), place)
    tiling = choose_tiling(grouped, pt.MAX_SIZE, group, None, compute_units=1)
    elements = functools.partial(load_padded, "max")
    MatrixReduction("max", [grouped], flat, tiling, False, elements).launch(program, name, auxiliary=True)
    return maxima


class _Block(NamedTuple):
    """How a block's threads share its rows."""

    rows: int
    row_threads: int
    sorts: bool

    @staticmethod
    def choose(k: int, candidates: int, lanes: int) -> "_Block":
        threads = min(max(candidates // _PER_THREAD, 1), THREADS)
        rounds_are_few = k <= 8 or (k <= 32 and candidates <= _MOST_IN_A_WARP) or candidates <= 64
        if not rounds_are_few:
            return _Block(1, max(threads, 64), sorts=True)
        if candidates <= _MOST_IN_A_WARP:
            threads = min(threads, lanes)
        return _Block(THREADS // threads, threads, sorts=False)

    def distribution(self, length: int, vector: int = 1) -> lang.TileDistribution:
        """Of `length` columns or more. To be sorted, a thread's are neighbours, which leaves a scan the least to do."""
        each = -(-length // self.row_threads)
        vector = each if self.sorts else math.gcd(vector, each)
        return spread((self.rows, self.row_threads), (1, each // vector), vector, 1, lang.target().warp_size)


@attrs.frozen(repr=False)
class TopK(pt.Operator):
    """`top(x)` gives `(values, indices)`: the `k` largest elements along the last axis, largest first.

    The lowest index comes first among equals, and NaN is largest. Either result may be passed, to be written. The
    indices are int32, unless an array of int64 is passed. See docs/reductions.md for `tiling`.
    """

    k: int = attrs.field(converter=fields.plain, validator=fields.at_least(1))
    tiling: tuple[int, ...] | None = attrs.field(
        default=None,
        kw_only=True,
        converter=fields.plain,
        validator=fields.rule(
            _is_tiling,
            f"(top, group, levels), with powers of two for the first two, a top of at most {_MOST_CANDIDATES}, and a "
            "group of 1 just where there are no levels",
        ),
    )

    operand_names = ("x",)
    kernel_name = "topk"
    tuned_fields = ("tiling",)

    def __attrs_post_init__(self) -> None:
        if self.k > _MOST_K:
            raise pt.SpecError(f"TopK: k={self.k}, but it may be {_MOST_K} at most; for more, sort the rows.")
        if self.tiling and self.k * self.tiling[1] > _MOST_CANDIDATES:
            raise pt.SpecError(
                f"TopK: k={self.k} groups of {self.tiling[1]} are over {_MOST_CANDIDATES} elements; use smaller groups."
            )

    def backward(self) -> TopKBackward:
        """The spec for the gradient of `x`."""
        return TopKBackward(target=self.target)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(["x"], optional=["values", "indices"])
        x = given.array("x")
        if not x.shape or x.shape[-1] < self.k:
            raise pt.SpecError(f"k={self.k}, but x has the shape {x.shape}; its last axis must be at least that long.")
        shape = (*x.shape[:-1], self.k)
        is_long = "indices" in given and given.array("indices").dtype == np.int64
        values = given.result("values", pt.TensorSpec(shape, x.dtype))
        indices = given.result("indices", pt.TensorSpec(shape, "int64" if is_long else "int32"))
        sizes, strides = bind_flat_axes("rows", x.shape[:-1], [x, values, indices])
        views = {
            "x": pt.View(x, [*sizes, "length"], [*strides[0], x.used_strides[-1]]),
            "values": pt.View(values, [*sizes, self.k], [*strides[1], values.used_strides[-1]], "output"),
            "indices": pt.View(indices, [*sizes, self.k], [*strides[2], indices.used_strides[-1]], "output"),
        }
        return pt.Binding(sizes | {"length": x.shape[-1]}, views, {"values": values, "indices": indices})

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        rows, length = _matrix(symbols, "x").shape
        return {"rows": pt.Bucket(rows), "length": pt.Bucket(length)}

    def list_candidates(self, context: pt.ChoiceContext) -> Iterable[Mapping[str, object]]:
        rows, length = (power_of_two(context.sizes[name]) for name in ("rows", "length"))
        return [{"tiling": tuple(_choose_tiling(self.k, rows, length))}]

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.tiling
        top, group, level_count = self.tiling
        x, values, indices = (_matrix(symbols, name) for name in ("x", "values", "indices"))
        program.require_at_most(x.shape[0], pt.MAX_SIZE, f"there are {{}} rows, and {pt.MAX_SIZE} may be; split x.")
        reason = f"x has rows of {{}}, which are too long for tiling={self.tiling}; leave it open."
        program.require_at_most(x.shape[1], min(top * group**level_count, pt.MAX_SIZE), reason)
        levels = [x]
        for number in range(level_count):
            levels.append(_find_maxima(program, levels[-1], group, f"{self.kernel_name}_maxima{number}"))

        lanes, members = program.target.warp_size, power_of_two(self.k * group)
        block = _Block.choose(self.k, max(top, members), lanes)
        warps = block.rows * block.row_threads // lanes
        with program.launch(self.kernel_name, [lang.ceil_div(x.shape[0], block.rows)], warps):
            origin = block.rows * lang.block_id(), 0
            most = max(top, members, block.row_threads)
            selector = BySorting(self.k, most, x.dtype) if block.sorts else ByRounds(self.k, block.rows)

            def select(elements: lang.Tile, positions: lang.Tile, is_real: lang.Tile) -> None:
                keys = keys_of(elements)
                selector.select(lang.where(is_real, keys, lowest_key(keys.dtype)), lang.where(is_real, positions, NONE))

            # 1. Pick among the last level.
            distribution = block.distribution(top, vector_of(levels[-1], 1))
            window = lang.make_tile_window(levels[-1], distribution.lengths, origin, distribution)
            columns = lang.tile_coordinates(window)[1]
            select(lang.load_tile(window), columns, columns < levels[-1].shape[1])

            # 2. Pick among the members of the chosen groups, down to the elements of x.
            for level in reversed(levels[:-1]):
                rows, slots = lang.tile_coordinates(lang.make_tile(block.distribution(members), "int32", 0))
                groups = lang.gather(selector.chosen, rows, lang.minimum(slots // group, self.k - 1))
                lang.block_sync_lds()
                columns = lang.where((slots < self.k * group) & (groups != NONE), groups * group + slots % group, NONE)
                select(lang.gather(level, rows + origin[0], columns), columns, columns < level.shape[1])

            # 3. The values are read again, since a key tells neither a zero's sign nor a NaN's bits.
            distribution = block._replace(sorts=False).distribution(self.k)
            rows, ranks = lang.tile_coordinates(lang.make_tile(distribution, "int32", 0))
            columns = lang.gather(selector.chosen, rows, lang.minimum(ranks, self.k - 1))
            for view, tile in ((indices, columns), (values, lang.gather(x, rows + origin[0], columns))):
                lang.store_tile(lang.make_tile_window(view, distribution.lengths, origin), tile)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> tuple[np.ndarray, ...]:
        x = np.asarray(values["x"])
        # NumPy sorts NaN last, and a stable sort from the row's end leaves the lowest index last among equals.
        indices = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., : self.k]
        return np.take_along_axis(x, indices, -1), indices.astype(np.int32)


def _matrix(symbols: pt.Symbols, name: str) -> lang.TensorView:
    last = len(symbols.views[name].shape) - 1
    return symbols.views[name].merge(range(last), [last])
