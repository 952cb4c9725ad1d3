"""A store of NVIDIA's accumulator layout is widened by a trade between lanes, and means the same."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import BF16, F16, among_sentinels, assert_only_wrote, normal, on, places


@pt.kernel(grid=1, warps=2)
def copy(x, out: pt.InOut, rounds: int = 1, lanes: pt.Const = None):
    layout = lang.BlockGemm((32, 64, 16), x.dtype).c_distribution
    window = lang.make_tile_window(out, (32, 64), distribution=layout)
    lang.store_tile(window, lang.load_tile(lang.make_tile_window(x, (32, 64)), distribution=layout))
    for _ in lang.range(rounds - 1):
        with lang.when(True if lanes is None else lang.lane_id() < lanes):
            lang.store_tile(window, 2 * lang.load_tile(window))


@on("sm_80")
@pytest.mark.parametrize(("dtype", "columns", "is_traded"), [(F16, 64, True), (BF16, 40, True), (F16, 44, False)])
def test_a_thread_reads_back_what_it_stored_with_no_barrier(where, dtype, columns, is_traded):
    x, out = normal(27, columns, dtype=dtype), among_sentinels(27, columns, dtype=dtype)
    assert np.array_equal(where(copy, x, out, 3), 4 * x)
    assert_only_wrote(out)
    if where.target.startswith("sm"):
        assert ("pt_trade_in_quads" in where.spec(copy).plan(x, out).source) == is_traded


def test_lanes_that_part_do_not_trade():
    x = normal(32, 64)
    rows, columns = np.indices(x.shape)
    is_of_first_lanes = (rows % 8 == 0) & (columns % 8 < 4)
    out = copy.replace(target="sm_80")(x, np.empty_like(x), 2, lanes=2)
    assert np.array_equal(out, np.where(is_of_first_lanes, 2 * x, x))


@pt.kernel(grid=1, warps=2)
def double_while_lanes_remain(x, out: pt.InOut):
    layout = lang.BlockGemm((32, 64, 16), x.dtype).c_distribution
    tile = lang.load_tile(lang.make_tile_window(x, (32, 64)), distribution=layout)
    left = lang.IndexVariable(2 - lang.lane_id())
    for _ in lang.while_loop(lambda: left.get() > 0):
        lang.store_tile(lang.make_tile_window(out, (32, 64), distribution=layout), 2 * tile)
        left.set(0)


@pytest.mark.parametrize("where", places("sm_80", needs="ldmatrix"), indirect=True)
def test_lanes_that_leave_a_loop_do_not_trade(where):
    x = normal(32, 64)
    rows, columns = np.indices(x.shape)
    is_of_first_lanes = (rows % 8 == 0) & (columns % 8 < 4)
    assert np.array_equal(where(double_while_lanes_remain, x, x.copy()), np.where(is_of_first_lanes, 2 * x, x))
