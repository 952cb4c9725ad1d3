"""Sums of rows of different lengths: a binary search on indices, a run-time loop, and offsets that may pass 32 bits."""

import numpy as np

import pytile as pt
from pytile import lang

CHUNK = 64


def read(view, at):
    return lang.to_index(lang.load_tile(lang.make_tile_window(view, (1,), (at,))))


def first_end_beyond(ends, position):
    """Python's loop is unrolled, so `low` and `high` may be rebound: each step is a new index."""
    low, high = 0, ends.shape[0]
    for _ in range(16):
        middle = (low + high) // 2
        is_before = (low < high) & (read(ends, middle) <= position)
        low, high = lang.where(is_before, middle + 1, low), lang.where(is_before, high, middle)
    return low


@pt.kernel(grid=lambda blocks_wanted: blocks_wanted, warps=1)
def row_sums(values, ends, out: pt.InOut, blocks_wanted: int):
    """Each block takes an equal share of the values, and adds its part of each row that it meets to `out`."""
    lang.expect(ends.shape[0] < 2**16, "the search covers 65,535 rows.")
    start, stop = (values.shape[0] * (lang.block_id() + side) // lang.grid_size() for side in (0, 1))
    # A run-time loop's body is traced once, so what it carries lives in an IndexVariable, or in a tile.
    done = lang.IndexVariable(start)
    for row in lang.range(first_end_beyond(ends, start), first_end_beyond(ends, stop - 1) + 1):
        end, total = lang.minimum(read(ends, row), stop), lang.make_tile((CHUNK,), fill=0)
        for at in lang.range(done.get(), end, CHUNK):
            window = lang.make_tile_window(values, (CHUNK,), (at,))
            total += lang.where(lang.tile_coordinates(window)[0] < end, lang.load_tile(window), 0)
        lang.update_tile(lang.make_tile_window(out, (1,), (row,)), lang.reduce(total, "sum"), "atomic_add")
        done.set(end)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(0, 200, 40)).astype(np.int32)
    values = rng.integers(-9, 10, ends[-1]).astype(np.float32)
    sums = row_sums(values, ends, np.zeros(40, np.float32), 7)
    assert sums.tolist() == [row.sum() for row in np.split(values, ends[:-1])]
    print(f"the sums of {len(ends)} rows are right")
