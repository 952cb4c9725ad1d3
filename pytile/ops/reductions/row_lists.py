"""Lists, for each row of a matrix, the positions in a vector of row numbers that name it, in rising order.

Atomics on integers count the positions and deal out room, so where a list lies differs from run to run. Each list is
then put in order, so what it holds does not.

A list is *long* if it has over CHUNK entries. Long lists come first, and start on multiples of CHUNK, so a *chunk* of
the entries belongs to one row. Together they take under twice the number of positions, and the short ones follow.
"""

from typing import NamedTuple

import pytile as pt
from pytile import lang
from pytile.ops.reductions.layouts import THREADS, along_vector, row_numbers, spread

CHUNK = 64
_ROWS = 4 * THREADS  # that a block clears, or finds room for
_RANKED = 16  # positions that a block ranks; few, so that a long list keeps many blocks busy
_COMPARED = 8  # entries that each thread loads in one round of ranking


class RowLists(NamedTuple):
    entries: lang.TensorView
    starts: lang.TensorView  # in `entries`, for each row
    counts: lang.TensorView  # for each row
    room: lang.TensorView  # the entries that the long lists take in all, and those of the short ones


def _own_window(view: lang.TensorView, length: int) -> lang.TileWindow:
    distribution = along_vector(THREADS, length // THREADS, lang.target().warp_size)
    return lang.make_tile_window(view, (length,), (length * lang.block_id(),), distribution)


def _checked(rows: lang.Tile, count: lang.Index) -> lang.Tile:
    """As int32, with -1 for those outside."""
    return lang.cast_tile(lang.where((rows >= 0) & (rows < count), rows, -1), "int32")


def _find_room(lists: RowLists, first_short: lang.Index) -> None:
    counts = lang.load_tile(_own_window(lists.counts, _ROWS))
    is_long = counts > CHUNK
    needs = lang.where(is_long, (counts + CHUNK - 1) // CHUNK * CHUNK, 0), lang.where(is_long, 0, counts)
    long, short = (
        lang.fetch_update(lists.room, lang.reduce(need, "sum"), at) + lang.scan(need, "sum") - need
        for at, need in enumerate(needs)
    )
    lang.store_tile(_own_window(lists.starts, _ROWS), lang.where(is_long, long, short + first_short))


def _put_in_order(lists: RowLists, rows: lang.TensorView, unordered: lang.TensorView) -> None:
    """A position's place in its list is the number of lower ones there."""
    pairs = spread((_RANKED, THREADS // _RANKED), (1, _COMPARED), 1, 1, lang.target().warp_size)
    positions = row_numbers(pairs) + _RANKED * lang.block_id()
    own_rows = _checked(lang.gather(rows, positions, fill=-1), lists.counts.shape[0])
    starts, counts = lang.gather(lists.starts, own_rows), lang.gather(lists.counts, own_rows)
    lower = lang.make_tile(pairs, "int32", 0)
    for first in lang.range(0, lang.to_index(lang.reduce(counts, "max"), typical=1), pairs.lengths[1]):
        places = lang.tile_coordinates(lower)[1] + first
        others = lang.gather(unordered, lang.where(places < counts, starts + places, -1), fill=pt.MAX_SIZE)
        lower += others < positions
    ranks = lang.reduce(lower, "sum", 1, keepdims=True)
    lang.scatter(lists.entries, positions, lang.where(own_rows >= 0, starts + ranks, -1))


def list_positions(program: pt.ProgramTrace, rows: lang.TensorView, row_count: lang.Index, name: str) -> RowLists:
    """`name` starts the names of the launches."""
    count, most = rows.shape[0], pt.MAX_SIZE // 3
    program.require_at_most(count, most, f"rows has {{}} elements, and {most} may be; split it.")
    lengths = {"entries": 3 * count, "starts": row_count, "counts": row_count, "room": 2}
    lists = RowLists(**{part: program.workspace(part, "int32", [length]) for part, length in lengths.items()})
    arrivals = program.workspace("arrivals", "int32", [count])
    unordered = program.workspace("unordered", "int32", [3 * count])
    warps = THREADS // program.target.warp_size
    by_rows, by_positions = [lang.ceil_div(row_count, _ROWS)], [lang.ceil_div(count, THREADS)]

    def load_rows() -> lang.Tile:
        return _checked(lang.load_tile(_own_window(rows, THREADS), fill=-1), row_count)

    with program.launch(f"{name}_clear", by_rows, warps, auxiliary=True):
        for view in (lists.counts, lists.room):
            lang.store_tile(_own_window(view, _ROWS), 0)
    with program.launch(f"{name}_count", by_positions, warps, auxiliary=True):
        lang.store_tile(_own_window(arrivals, THREADS), lang.fetch_update(lists.counts, 1, load_rows()))
    with program.launch(f"{name}_room", by_rows, warps, auxiliary=True):
        _find_room(lists, 2 * count)
    with program.launch(f"{name}_place", by_positions, warps, auxiliary=True):
        own_rows, window = load_rows(), _own_window(arrivals, THREADS)
        places = lang.where(own_rows >= 0, lang.gather(lists.starts, own_rows) + lang.load_tile(window), -1)
        lang.scatter(unordered, lang.tile_coordinates(window)[0], places)
    with program.launch(f"{name}_order", [lang.ceil_div(count, _RANKED)], warps, auxiliary=True):
        _put_in_order(lists, rows, unordered)
    return lists
