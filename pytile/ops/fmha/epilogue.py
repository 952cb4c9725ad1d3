"""From an item's sums to the results: sinks, the division, `lse`, and the launch that joins split keys."""

import math
from collections.abc import Iterable

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.dropout import kept_scale
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.sequences import Sequence, matrix_of, one_split, whole
from pytile.ops.fmha.softmax import Boost, RowSums, Units, finite
from pytile.ops.fmha.tiling import Item, Tiling, scalar

_STORED_COLUMNS = 64  # at a time, which bounds the LDS that they pass through
_FEW_SPLITS = 8


def _passes_through_lds(target: pt.Target, itemsize: int) -> bool:
    """NVIDIA's accumulators give a thread only 4 bytes of a row in a run, and stores should have 16."""
    return target.has("ldmatrix") and itemsize == 2


def count_store_bytes(rows: int, sizes: Iterable[int], target: pt.Target, itemsize: int) -> int:
    """The LDS that `store_rows` takes, for heads of these sizes."""
    widths = {math.gcd(size, _STORED_COLUMNS) for size in sizes}
    return rows * sum(width * itemsize + 16 for width in widths) if _passes_through_lds(target, itemsize) else 0


def store_rows(matrix: lang.TensorView, top: lang.Index, tile: lang.Tile, most_columns: int = _STORED_COLUMNS) -> None:
    (rows, columns), target = tile.shape, lang.target()
    if not _passes_through_lds(target, matrix.dtype.itemsize):
        lang.store_tile(lang.make_tile_window(matrix, tile.shape, (top, 0)), tile)
        return
    width = math.gcd(columns, most_columns)
    by_rows = lang.make_raked_distribution((rows, width), lang.num_warps(), target.warp_size, 8, "warp_raked")
    for left in range(0, columns, width):
        part = lang.cast_tile(lang.slice_tile(tile, (0, left), (rows, width)), matrix.dtype)
        lang.store_tile(lang.make_tile_window(matrix, (rows, width), (top, left)), lang.redistribute(part, by_rows))


def as_column(view: lang.TensorView) -> lang.TensorView:
    """[batch, head, position] with a head size of 1."""
    return view.merge([0], [1], [2], [])


def _normalized(problem: Problem, heads: lang.Tile, sums: RowSums) -> tuple[lang.Tile, lang.Tile]:
    """The factor for each row's sum of values, and its `lse`."""
    units, (largest, total) = Units.of(problem), sums
    factor: lang.Tile | float = kept_scale(problem.meaning.dropout) / Boost.of(problem).probabilities
    if "sinks" in problem.views:
        sinks = units.from_natural(lang.gather(problem.views["sinks"], heads))
        larger = lang.maximum(largest, sinks)
        shrink = units.power(largest - finite(larger))
        largest, total, factor = larger, total * shrink + units.power(sinks - finite(larger)), shrink * factor
    return lang.where(total == 0, 0.0, factor * lang.reciprocal(total)), units.to_natural(largest) + lang.log(total)


def _spoilt_if_unequal(problem: Problem, sequence: Sequence, total: lang.Tile) -> lang.Tile:
    """A band with no corner needs equal lengths, and a launch cannot refuse packed ones that differ."""
    band = problem.meaning.band
    if not band.hides_keys or band.corner or problem.keys.ends is None:
        return total
    is_real = sequence.number < problem.queries.sequences
    return lang.where(is_real & (sequence.queries.stored != sequence.keys.stored), math.nan, total)


@attrs.frozen(eq=False)
class Epilogue:
    tiling: Tiling
    partials: lang.TensorView | None  # [batch, head, position, split, the sums of values and then the RowSums]

    def finish(self, item: Item, top: lang.Index, sums: RowSums, values: lang.Tile) -> None:
        problem, pack, span = self.tiling.problem, self.tiling.pack, whole(item.sequence.queries)
        sums = sums._replace(total=_spoilt_if_unequal(problem, item.sequence, sums.total))
        if self.partials:
            matrix, width = matrix_of(one_split(self.partials, item.split), span, item.head, pack), values.shape[1]
            for left, tile in [(0, values), (width, sums.largest), (width + 1, sums.total)]:
                lang.store_tile(lang.make_tile_window(matrix, tile.shape, (top, left)), tile)
            return
        rows, _ = lang.tile_coordinates(sums.total)
        factor, lse = _normalized(problem, (rows + top) % pack + item.head, sums)
        if "lse" in problem.views:
            matrix = matrix_of(as_column(problem.views["lse"]), span, item.head, pack)
            lang.store_tile(lang.make_tile_window(matrix, lse.shape, (top, 0)), lse)
        store_rows(matrix_of(problem.views["out"], span, item.head, pack), top, values * factor)

    def join_splits(self, program: pt.ProgramTrace) -> None:
        """A warp takes some columns of one query."""
        if self.partials is None:
            return
        problem, splits, units = self.tiling.problem, self.tiling.splits, Units.of(self.tiling.problem)
        partials = self.partials.merge([0, 1, 2], [3], [4])
        rows, size = partials.shape[0], problem.padded_sizes()[1]
        program.require_at_most(rows, 2**26, f"split_kv serves {2**26} queries of all heads, not {{}}; make it 1.")
        width = size if splits <= _FEW_SPLITS else 32
        with program.launch("fmha_join_splits", [rows, size // width], warps=1, auxiliary=True):
            row, left = lang.block_id(0), lang.block_id(1) * width
            height = 1 << (splits - 1).bit_length()
            values = lang.load_tile(lang.make_tile_window(partials, (height, width), (row, 0, left)))
            largest, total = (
                lang.load_tile(lang.make_tile_window(partials, (height, 1), (row, 0, at)), fill, like=values)
                for at, fill in [(size, -math.inf), (size + 1, 0.0)]
            )
            larger = lang.reduce(largest, "max", 0, keepdims=True)
            shrink = units.power(largest - finite(larger))
            sums = RowSums(larger, lang.reduce(total * shrink, "sum", 0, keepdims=True))
            head = row // lang.maximum(problem.queries.positions, 1) % lang.maximum(problem.heads, 1)
            factor, lse = _normalized(problem, scalar(head), sums)
            joined = lang.reduce(values * shrink, "sum", 0, keepdims=True) * factor
            out = problem.views["out"].merge([0, 1, 2], [3])
            lang.store_tile(lang.make_tile_window(out, (1, width), (row, left)), joined)
            if "lse" in problem.views:
                with lang.when(left == 0):
                    column = problem.views["lse"].merge([0, 1, 2], [])
                    lang.store_tile(lang.make_tile_window(column, (1, 1), (row, 0)), lse)


def plan_epilogue(program: pt.ProgramTrace, tiling: Tiling) -> Epilogue:
    if tiling.splits == 1:
        return Epilogue(tiling, None)
    problem = tiling.problem
    width = problem.padded_sizes()[1] + 8  # which keeps rows on whole sectors of memory
    lengths = [problem.queries.batches, problem.heads, problem.queries.positions, tiling.splits, width]
    return Epilogue(tiling, program.workspace("partial sums", "float32", lengths))
