"""Moves rows from the tokens' order into the experts', and sums them back."""

import pytile as pt
from pytile import lang

_THREADS = 128
_ROW_THREADS = 64  # those that share a row of a tile, with 16 bytes each
_LEAST_LOADS = 4  # that each thread has in flight
_MOST_LOADS = 8


def _distribution(
    target: pt.Target, source: lang.TensorView, out: lang.TensorView, rows_per_thread: int
) -> lang.TileDistribution:
    """Where rows are not aligned, the vectors narrow, so that neighbouring lanes still touch neighbouring bytes."""
    per_thread = 16 // source.dtype.itemsize
    vector = min(per_thread, max(lang.vector_bytes(view, 1) // view.dtype.itemsize for view in (source, out)))
    down = [rows_per_thread, _THREADS // _ROW_THREADS]
    along = [per_thread // vector, _ROW_THREADS // target.warp_size, target.warp_size, vector]
    return lang.make_tile_distribution([down, along], [[(1, 1), (2, 1)], [(2, 2)]], [(1, 0), (2, 0), (2, 3)])


def _grid(out: lang.TensorView, distribution: lang.TileDistribution) -> list[lang.Index]:
    """Blocks run down the rows first, so a strip of a row that several experts read is likely to stay in L2."""
    return [lang.ceil_div(size, length) for size, length in zip(out.shape, distribution.lengths)]


def _own_window(view: lang.TensorView, distribution: lang.TileDistribution) -> lang.TileWindow:
    origin = [length * lang.block_id(axis) for axis, length in enumerate(distribution.lengths)]
    return lang.make_tile_window(view, distribution.lengths, origin, distribution)


def _own_rows(distribution: lang.TileDistribution) -> lang.Tile:
    """The numbers of the block's rows, as a column."""
    rows, _ = lang.tile_coordinates(lang.make_tile(distribution.reduced(1), "int32", 0))
    return rows + distribution.lengths[0] * lang.block_id(0)


def copy_rows(
    program: pt.ProgramTrace,
    x: lang.TensorView,
    tokens: lang.TensorView,
    out: lang.TensorView,
    *,
    name: str = "copy_rows",
    auxiliary: bool = False,
) -> None:
    """`out[r, :] = x[tokens[r], :]`, or zeros where the token is -1."""
    distribution = _distribution(program.target, x, out, _LEAST_LOADS)
    with program.launch(name, _grid(out, distribution), _THREADS // program.target.warp_size, auxiliary=auxiliary):
        sources = lang.gather(tokens, _own_rows(distribution), fill=-1)
        lang.store_tile(_own_window(out, distribution), lang.gather(_own_window(x, distribution), sources, None))


def sum_rows(
    program: pt.ProgramTrace,
    rows: lang.TensorView,
    places: lang.TensorView,
    top_k: int,
    out: lang.TensorView,
    *,
    weights: lang.TensorView | None = None,
    name: str = "sum_rows",
    auxiliary: bool = False,
) -> None:
    """`out[t, :]` is the sum over j of `weights[t, j] * rows[places[t, j], :]`, in fp32 and in the order of j.

    A place of -1 adds nothing, whatever its weight. `places` and `weights` are `[tokens, top_k]`, or flat.
    """
    distribution = _distribution(program.target, rows, out, max(1, _LEAST_LOADS // top_k))
    batches = -(-top_k // _MOST_LOADS)
    batch = -(-top_k // batches)

    def load_slot(view: lang.TensorView, tokens: lang.Tile, slot: lang.Index, fill: int) -> lang.Tile:
        if len(view.shape) == 2:
            return lang.gather(view, tokens, slot, fill=fill)
        return lang.gather(view, lang.where(slot < top_k, tokens * top_k + slot, -1), fill=fill)

    with program.launch(name, _grid(out, distribution), _THREADS // program.target.warp_size, auxiliary=auxiliary):
        tokens, window = _own_rows(distribution), _own_window(rows, distribution)
        total = lang.make_tile(distribution, "float32", 0)
        for first in lang.range(0, top_k, batch):
            # A batch sends all its loads before it waits for any row.
            slots = [first + step for step in range(batch)]
            sources = [load_slot(places, tokens, slot, -1) for slot in slots]
            factors = [None if weights is None else load_slot(weights, tokens, slot, 0) for slot in slots]
            loaded = [lang.gather(window, source, None) for source in sources]
            for source, factor, row in zip(sources, factors, loaded):
                term = lang.cast_tile(row, "float32")
                if factor is not None:
                    term = term * lang.where(source >= 0, lang.cast_tile(factor, "float32"), 0.0)
                total += term
        lang.store_tile(_own_window(out, distribution), total)
