"""What looks across a tile, on random distributions, against NumPy.

For a longer search: `python -m tests.lang.fuzz.test_layouts FIRST_SEED LAST_SEED`.
"""

import sys

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.targets import TARGETS
from tests.lang.fuzz.layouts import case
from tests.support import Where, on


def check(where, seed):
    warps, layout, x, table, operations, expected = case(seed, TARGETS[where.target].warp_size)

    @pt.kernel(grid=1, warps=warps, target=where.target)
    def kernel(x, table, out: pt.Out):
        distribution = lang.make_tile_distribution(*layout)
        tile = lang.load_tile(lang.make_tile_window(x, distribution.lengths, None, distribution))
        for _, operation in operations:
            tile = operation(tile, table)
        lang.store_tile(lang.make_tile_window(out, tile.shape or (1,)), tile)

    out = np.empty(expected.shape or (1,), expected.dtype)
    result = where.run_plan(kernel.plan(x, table, out), x, table, out)
    np.testing.assert_array_equal(result, expected, f"seed {seed}: {[name for name, _ in operations]}")


@pytest.mark.parametrize(("target", "first"), [("gfx942", 0), ("sm_80", 40)])
def test_any_distribution_serves(target, first):
    for seed in range(first, first + 25):
        check(Where(target), seed)


@on("host:gfx1100")
def test_the_printed_source_agrees(where):
    for seed in range(1000, 1003):
        check(where, seed)


if __name__ == "__main__":
    where = Where(sys.argv[3] if len(sys.argv) > 3 else "gfx942")
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check(where, seed)
        except Exception as error:
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
