"""One pass that computes several outputs from the same elements, and sums each over the axes that it lacks.

The common axes are seen as [batch..., rows, columns]. A block takes a strip of columns, and walks down some of its
rows. What it has summed goes to a workspace, and a further launch adds those parts in order, so results repeat.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pytile as pt
from pytile import lang
from pytile.ops.dtypes import widened
from pytile.ops.elementwise.binding import Roles

THREADS = 256
_BLOCKS_PER_CU = 6  # where rows are summed: whole waves if two or three fit, and so few that the parts stay small
_PARTS_TILE = (128, 32)  # parts by totals
_PARTS_OF_ONE_TOTAL = (2048, 1)

Axes = tuple[str, ...]
Compute = Callable[[Mapping[str, lang.Tile]], Sequence[lang.Tile | float]]


def _product(lengths: Iterable[lang.Index]) -> lang.Index:
    return functools.reduce(operator.mul, lengths, 1)


class Arrangement(NamedTuple):
    """Groups of the common axes. Each output keeps a group whole, or sums it whole."""

    batches: tuple[Axes, ...]
    rows: Axes
    columns: Axes

    @property
    def groups(self) -> tuple[Axes, ...]:
        return *self.batches, self.rows, self.columns


def arrange(roles: Roles) -> Arrangement:
    """The rows are the group that most outputs sum over, since a block sums rows in its registers."""
    groups: dict[tuple[bool, ...], Axes] = {}
    for axis in roles.axes[:-1]:
        sums = tuple(axis not in kept for _, kept in roles.kept)
        groups[sums] = (*groups.get(sums, ()), axis)
    rows = groups.pop(max(reversed(groups), key=sum)) if groups else ()
    return Arrangement(tuple(groups.values()), rows, roles.axes[-1:])


def length_of(group: Axes, symbols: pt.Symbols) -> lang.Index:
    return _product(symbols.sizes[axis] for axis in group)


def _seen_by_groups(view: lang.TensorView, axes: Axes, groups: Sequence[Sequence[str]]) -> lang.TensorView:
    return view.merge(*([axes.index(axis) for axis in group] for group in groups))


def _vector(symbols: pt.Symbols) -> int:
    """The elements that a thread holds in a run. It narrows where no array could be read in wider ones."""
    views = [view for view in symbols.views.values() if view.shape and not lang.is_computed(view)]
    return min(8, max((lang.vector_bytes(view, -1) // view.dtype.itemsize for view in views), default=8))


def _distribution(tile: tuple[int, int], vector: int, target: pt.Target) -> lang.TileDistribution:
    return lang.make_raked_distribution(tile, THREADS // target.warp_size, target.warp_size, vector, "block_raked")


def _by_columns(tile: Sequence[int], target: pt.Target) -> lang.TileDistribution:
    """Each thread has as much of a column as can be, so that summing the rows needs few exchanges."""
    rows, columns = tile
    lanes = min(columns, target.warp_size)
    warps = min(columns, THREADS) // lanes
    down = [rows * lanes * warps // THREADS, THREADS // target.warp_size // warps, target.warp_size // lanes]
    along = [columns // (lanes * warps), warps, lanes]
    return lang.make_tile_distribution([down, along], [[(1, 1), (2, 1)], [(1, 2), (2, 2)]], [(1, 0), (2, 0)])


class _Sum:
    """An output that lacks some axes, and the workspace for its parts."""

    def __init__(
        self,
        program: pt.ProgramTrace,
        symbols: pt.Symbols,
        name: str,
        kept: Axes,
        arrangement: Arrangement,
        blocks: Sequence[lang.Index],
    ) -> None:
        """`blocks` has the number of blocks along each group."""
        groups = arrangement.groups
        self._name = name
        self._is_summed = [any(axis not in kept for axis in group) for group in groups]
        self._out = _seen_by_groups(
            symbols.views[name], kept, [[axis for group in groups for axis in group if axis in kept]]
        )
        self._summed = [at for at, is_summed in enumerate(self._is_summed) if is_summed]
        self._others = [at for at, is_summed in enumerate(self._is_summed) if not is_summed]
        lengths = [*(blocks[at] for at in self._summed), *(length_of(groups[at], symbols) for at in self._others)]
        dtype = "float64" if self._out.dtype == "float64" else "float32"
        self._parts = program.workspace(f"parts of {name}", dtype, lengths)
        self._is_one_total = not kept
        program.require_at_most(_product(lengths[: len(self._summed)]), pt.MAX_SIZE, "a sum has {} parts; split it.")
        program.require_at_most(self._out.shape[0], pt.MAX_SIZE, "a sum has {} elements; split it.")

    @property
    def sums_rows(self) -> bool:
        return self._is_summed[-2]

    def zeros(self, distribution: lang.TileDistribution) -> lang.Tile:
        return lang.make_tile(distribution, self._parts.dtype, 0)

    def store_part(self, terms: lang.Tile, origin: Sequence[lang.Index], block: Sequence[lang.Index]) -> None:
        """`origin` is the tile's among the groups, and `block` the block's number along each."""
        terms = lang.cast_tile(terms, self._parts.dtype)
        axes = tuple(axis for axis in (0, 1) if self._is_summed[axis - 2])
        part = lang.reduce(terms, "sum", axes, keepdims=True) if axes else terms
        stored = self._summed + self._others
        view = self._parts.merge(*([stored.index(at)] for at in range(len(stored))))
        place = [number if is_summed else start for start, number, is_summed in zip(origin, block, self._is_summed)]
        lang.store_tile(lang.make_tile_window(view, part.shape, place), part)

    def add_parts(self, program: pt.ProgramTrace, kernel_name: str) -> None:
        rank, count = len(self._is_summed), len(self._summed)
        parts = lang.coalesce_view(self._parts.merge(range(count), range(count, rank)))
        tile = _PARTS_OF_ONE_TOTAL if self._is_one_total else _PARTS_TILE
        grid = [lang.ceil_div(self._out.shape[0], tile[1])]
        with program.launch(f"{kernel_name}_sums", grid, THREADS // program.target.warp_size, auxiliary=True):
            left, distribution = lang.block_id() * tile[1], _by_columns(tile, program.target)
            total = self.zeros(distribution)
            for top in lang.range(0, parts.shape[0], tile[0]):
                total += lang.load_tile(lang.make_tile_window(parts, tile, (top, left), distribution))
            lang.store_tile(lang.make_tile_window(self._out, tile[1:], (left,)), lang.reduce(total, "sum", 0))


def trace_map(
    program: pt.ProgramTrace, symbols: pt.Symbols, name: str, tile: tuple[int, int], who: str, compute: Compute
) -> None:
    """`compute` takes the inputs' elements by name, and gives those of each output. Errors call it `who`."""
    # 1. The blocks.
    roles = symbols.constants
    assert isinstance(roles, Roles)
    arrangement = arrange(roles)
    *batches, rows, columns = (length_of(group, symbols) for group in arrangement.groups)
    program.require_at_most(rows, pt.MAX_SIZE, "the axes before the fastest have {} elements; split the arrays.")
    row_blocks, column_blocks = lang.ceil_div(rows, tile[0]), lang.ceil_div(columns, tile[1])
    has_row_sums = any(axis not in kept for axis in arrangement.rows for _, kept in roles.kept)
    if has_row_sums:
        strips = lang.maximum(_product([*batches, column_blocks]), 1)
        row_blocks = lang.minimum(row_blocks, lang.maximum(_BLOCKS_PER_CU * symbols.compute_units // strips, 1))
    blocks = [*batches, row_blocks, column_blocks]

    # 2. The arrays.
    whole = [output for output, kept in roles.kept if kept == roles.axes]
    arrays = [each for each in (*roles.inputs, *whole) if each not in symbols.scalars]
    views = {each: _seen_by_groups(symbols.views[each], roles.axes, arrangement.groups) for each in arrays}
    sums = {
        output: _Sum(program, symbols, output, kept, arrangement, blocks)
        for output, kept in roles.kept
        if output not in whole
    }
    distribution = _distribution(tile, _vector(symbols), program.target)

    with program.launch(name, [_product(blocks)], THREADS // program.target.warp_size):
        # 3. The block's place.
        block: list[lang.Index] = []
        rest: lang.Index = lang.block_id()
        for count in reversed(blocks[1:]):
            block.insert(0, rest % lang.maximum(count, 1))
            rest = rest // lang.maximum(count, 1)
        block.insert(0, lang.bounded(rest, 0, pt.MAX_SIZE))
        totals = {output: each.zeros(distribution) for output, each in sums.items() if each.sums_rows}
        left = block[-1] * tile[1]

        def window_of(array: str, top: lang.Index) -> lang.TileWindow:
            return lang.make_tile_window(views[array], tile, (*block[:-2], top, left), distribution)

        def load(array: str, top: lang.Index) -> lang.Tile:
            return widened(lang.load_tile(window_of(array, top)), views[array].dtype)

        def work_on_tile(top: lang.Index) -> None:
            inputs = {each: load(each, top) if each in views else symbols.number(each) for each in roles.inputs}
            with lang.element_by_element(who, lang.make_tile(distribution)):
                values = compute(inputs)
            for (output, _), value in zip(roles.kept, values, strict=True):
                dtype = value.dtype if isinstance(value, lang.Tile) else symbols.views[output].dtype
                spread = lang.make_tile(distribution, dtype, value)
                if output in views:
                    lang.store_tile(window_of(output, top), spread)
                    continue
                down, along = lang.tile_coordinates(spread)
                terms = lang.where((down < rows - top) & (along < columns - left), spread, 0)
                if output in totals:
                    totals[output] += terms
                else:
                    sums[output].store_part(terms, (*block[:-2], top, left), block)

        # 4. Its tiles, and its part of each sum over rows.
        if has_row_sums:
            for step in lang.range(block[-2], lang.ceil_div(rows, tile[0]), lang.maximum(row_blocks, 1)):
                work_on_tile(step * tile[0])
        else:
            work_on_tile(block[-2] * tile[0])
        for output, total in totals.items():
            by_columns = lang.redistribute(total, _by_columns(tile, program.target)) if tile[0] > 1 else total
            sums[output].store_part(by_columns, (*block[:-2], 0, left), block)

    for each in sums.values():
        each.add_parts(program, name)
