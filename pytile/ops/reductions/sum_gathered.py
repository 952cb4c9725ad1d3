"""The gradient of `array[rows]`: each row of the result sums the rows of `values` that were gathered from it."""

from collections.abc import Callable, Mapping

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.reductions.layouts import THREADS, power_of_two, row_numbers, spread, vector_of
from pytile.ops.reductions.row_lists import CHUNK, RowLists, list_positions

_LOADS = 8  # that each thread has in flight
_ROWS_PER_THREAD = 2  # of the result; most are often empty, and one would leave a block too little to store
_WIDEST = 8 * THREADS  # columns of a tile


def _add_rows(
    total: lang.Tile, window: lang.TileWindow, counts: lang.Tile, row_at: Callable[[lang.Tile], lang.Tile], loads: int
) -> None:
    """Adds to each row of `total`, in order, the window's rows `row_at(0)` to `row_at(count - 1)`."""
    for first in lang.range(0, lang.to_index(lang.reduce(counts, "max"), typical=1), loads):
        steps = [lang.where(counts > first + step, first + step, -1) for step in range(loads)]
        sources = [lang.where(step >= 0, row_at(step), -1) for step in steps]
        for row in [lang.gather(window, source, None) for source in sources]:
            total += row


def _entries_from(lists: RowLists, starts: lang.Tile) -> Callable[[lang.Tile], lang.Tile]:
    return lambda step: lang.gather(lists.entries, lang.where(step >= 0, starts + step, -1))


def _own_window(view: lang.TensorView, distribution: lang.TileDistribution) -> lang.TileWindow:
    origin = [length * lang.block_id(axis) for axis, length in enumerate(distribution.lengths)]
    return lang.make_tile_window(view, distribution.lengths, origin, distribution)


@attrs.frozen(kw_only=True, repr=False)
class SumGathered(pt.Operator):
    """`sum_gathered(values, rows, out=out)` writes each `out[m]` as the sum of the `values[t]` with `rows[t] == m`.

    Rows outside `out` are dropped. Sums are in fp32, or fp64 for fp64, and repeat bit for bit.
    `row_threads` threads share a row.
    """

    row_threads: int | None = attrs.field(default=None, validator=fields.one_of(*(1 << bit for bit in range(9))))

    operand_names = ("values", "rows")
    kernel_name = "sum_gathered"
    tuned_fields = ("row_threads",)
    exports_other_sizes = True

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(["values", "rows", "out"])
        values, rows, out = (given.array(name) for name in ("values", "rows", "out"))
        ranks = len(values.shape), len(out.shape)
        if ranks != (2, 2) or rows.shape != values.shape[:1] or out.shape[1] != values.shape[1]:
            raise pt.SpecError(
                f"values is {values.shape}, rows is {rows.shape} and out is {out.shape}; pass [T, N], [T] and [M, N]."
            )
        if rows.dtype not in (np.int32, np.int64):
            raise pt.SpecError(f"rows is {rows.dtype}; convert it to int32 or int64.")
        for name, layout in (("values", values), ("out", out)):
            if lang.arithmetic_type(layout.dtype).kind != "f":
                raise pt.SpecError(f"{name} is {layout.dtype}; pass an array of floats.")
        sizes = {"positions": values.shape[0], "out_rows": out.shape[0], "columns": out.shape[1]}
        views = {
            "values": pt.View(values, ["positions", "columns"]),
            "rows": pt.View(rows, ["positions"]),
            "out": pt.View(out, ["out_rows", "columns"], role="output"),
        }
        return pt.Binding(sizes, views, {"out": out})

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        return {"columns": pt.Bucket(lang.minimum(symbols.sizes["columns"], _WIDEST))}

    def choose_fields(self, context: pt.ChoiceContext) -> Mapping[str, object]:
        vectors = context.sizes["columns"] // vector_of(context.symbols.views["values"], 1)
        return {"row_threads": self.row_threads or min(power_of_two(vectors), THREADS // 2)}

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.row_threads
        values, rows, out = (symbols.views[name] for name in ("values", "rows", "out"))
        lanes, dtype, vector = program.target.warp_size, lang.arithmetic_type(values.dtype), vector_of(values, 1)
        threads = THREADS // self.row_threads, self.row_threads
        lists = list_positions(program, rows, out.shape[0], self.kernel_name)
        chunk_count = 2 * values.shape[0] // CHUNK
        chunk_sums = program.workspace("chunk_sums", dtype, [chunk_count, out.shape[1]])

        def grid(view: lang.TensorView, distribution: lang.TileDistribution) -> list[lang.Index]:
            return [lang.ceil_div(size, length) for size, length in zip(view.shape, distribution.lengths)]

        # 1. Sum each chunk of the long lists, so that a row which is named very often occupies many blocks.
        tile = spread(threads, (1, 1), vector, 1, lanes)
        with program.launch(f"{self.kernel_name}_chunks", grid(chunk_sums, tile), THREADS // lanes, auxiliary=True):
            used = lang.to_index(lang.gather(lists.room, 0), typical=0)
            lang.exit_if(CHUNK * threads[0] * lang.block_id(0) >= used)
            starts = CHUNK * (row_numbers(tile) + threads[0] * lang.block_id(0))
            first_entries = lang.gather(lists.entries, lang.where(starts < used, starts, -1), fill=-1)
            owners = lang.gather(rows, first_entries, fill=-1)
            counts = lang.minimum(lang.gather(lists.starts, owners) + lang.gather(lists.counts, owners) - starts, CHUNK)
            total = lang.make_tile(tile, dtype, 0)
            _add_rows(total, _own_window(values, tile), counts, _entries_from(lists, starts), _LOADS)
            lang.store_tile(_own_window(chunk_sums, tile), total)

        # 2. Sum each row's short list, or the chunks of its long one.
        tile = spread(threads, (_ROWS_PER_THREAD, 1), vector, 1, lanes)
        with program.launch(self.kernel_name, grid(out, tile), THREADS // lanes):
            own_rows = row_numbers(tile) + tile.lengths[0] * lang.block_id(0)
            starts, counts = lang.gather(lists.starts, own_rows), lang.gather(lists.counts, own_rows)
            shorts = lang.where(counts > CHUNK, 0, counts)
            chunks = lang.where(counts > CHUNK, (counts + CHUNK - 1) // CHUNK, 0)
            total, loads = lang.make_tile(tile, dtype, 0), _LOADS // _ROWS_PER_THREAD
            _add_rows(total, _own_window(values, tile), shorts, _entries_from(lists, starts), loads)
            _add_rows(total, _own_window(chunk_sums, tile), chunks, lambda step: starts // CHUNK + step, loads // 2)
            lang.store_tile(_own_window(out, tile), total)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        out = np.zeros(given.array("out").shape)
        rows = np.asarray(values["rows"]).astype(np.int64)
        is_inside = (rows >= 0) & (rows < len(out))
        np.add.at(out, rows[is_inside], np.asarray(values["values"])[is_inside])
        return out
