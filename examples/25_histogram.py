"""A histogram by `fetch_update`: each block counts in LDS, adds its counts to the total, and the last one finishes."""

import numpy as np

import pytile as pt
from pytile import lang

BINS, CHUNK = 64, 1024


def whole(view):
    return lang.make_tile_window(view, (BINS,))


@pt.kernel(grid=lambda values: lang.ceil_div(values.shape[0], CHUNK), warps=4)
def histogram(values, counts: pt.InOut, arrivals: pt.InOut, fullest: pt.Out):
    """`counts` and `arrivals` start as zeros. Values that are no bin's number are left out."""
    own_counts = lang.allocate_lds((BINS,), "int32")
    lang.store_tile(whole(own_counts), 0)
    lang.block_sync_lds()
    bins = lang.load_tile(lang.make_tile_window(values, (CHUNK,), (CHUNK * lang.block_id(),)), fill=-1)
    lang.fetch_update(own_counts, 1, bins)
    lang.block_sync_lds()
    lang.update_tile(whole(counts), lang.load_tile(whole(own_counts)), "atomic_add")

    # The barrier and the release publish this block's counts, and the acquire shows those of the blocks before it.
    lang.block_sync_lds()
    blocks_before = lang.fetch_update(arrivals, 1, 0, order="acq_rel")
    lang.exit_if(blocks_before != lang.grid_size() - 1)
    lang.store_tile(lang.make_tile_window(fullest, (1,)), lang.argmax(lang.load_tile(whole(counts))))


if __name__ == "__main__":
    values = np.random.default_rng(0).binomial(BINS - 1, 0.3, 5000).astype(np.int32)
    counts, _, fullest = histogram(values, *(np.zeros(size, np.int32) for size in (BINS, 1, 1)))
    expected = np.bincount(values, minlength=BINS)
    assert np.array_equal(counts, expected) and fullest[0] == expected.argmax()
    print(f"the counts of {len(values)} values are right, and bin {fullest[0]} is the fullest")
