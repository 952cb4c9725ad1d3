"""A commit, a wait, a fence or an arrival counts for exactly the lanes that take part."""

import itertools

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.lang import load_tile, store_tile
from tests.sim.twins import LINE, ROW, X, kernel, row
from tests.support import F16, F32, on

# Each gives its condition for the simulator and for NumPy alike. `five` is known only when the kernel runs.
LANES = {
    "all": lambda lane, thread, five: lane >= 0,
    "lane 0": lambda lane, thread, five: lane == 0,
    "lanes 0 to 4": lambda lane, thread, five: lane < five,
    "odd lanes": lambda lane, thread, five: (lane % 2 == 1) & (five > 0),
    "threads 0 to 69": lambda lane, thread, five: thread < 70,
}


def only(name, five):
    return lang.when(LANES[name](lang.lane_id(), lang.thread_id(), five))


def members(name, lanes=32):
    return LANES[name](np.arange(ROW) % lanes, np.arange(ROW), 5)


def is_within(name, *others, lanes=32):
    return all((members(name, lanes) <= members(other, lanes)).all() for other in others)


@pytest.mark.parametrize(("target", "lanes"), [("sm_80", 32), ("gfx942", 64)])
@pytest.mark.parametrize("copying", LANES)
def test_each_lane_that_copies_must_commit_and_wait(target, lanes, copying):
    @kernel(target)
    def copy(x, out: pt.Out, five: int, committing: pt.Const, waiting: pt.Const):
        staged = row(lang.allocate_lds((1, ROW), F32))
        store_tile(staged, 0.0)
        with only(copying, five):
            lang.async_load_tile(staged, row(x), staged.distribution)
        with only(committing, five):
            lang.commit_group("copy")
        with only(waiting, five):
            lang.wait_group("copy")
        lang.block_sync_lds()
        store_tile(row(out), load_tile(staged))

    for committing, waiting in itertools.product(LANES, repeat=2):
        if is_within(copying, committing, waiting, lanes=lanes):
            assert np.array_equal(copy(X, 0 * X, 5, committing, waiting), X * members(copying, lanes))
        else:
            with pytest.raises(pt.RaceError, match=rf"{LINE}.* in flight; .* in every thread that issued it"):
                copy(X, 0 * X, 5, committing, waiting)


def test_lanes_that_a_distribution_leaves_idle_need_not_wait():
    @pt.kernel(grid=1, warps=1, target="sm_80")
    def copy(x, out: pt.Out, waiting: pt.Const):
        spread = lang.make_raked_distribution((1, 8), 1, 32, 1)
        staged = lang.make_tile_window(lang.allocate_lds((1, 8), F32), (1, 8), distribution=spread)
        lang.async_load_tile(staged, lang.make_tile_window(x, (1, 8)), spread)
        with lang.when(lang.lane_id() < waiting):
            lang.commit_group("copy")
            lang.wait_group("copy")
        lang.warp_sync()
        store_tile(lang.make_tile_window(out, (1, 8)), load_tile(staged))

    assert np.array_equal(copy(X[:, :8], np.zeros((1, 8), F32), 8), X[:, :8])
    with pytest.raises(pt.RaceError, match="in flight"):
        copy(X[:, :8], np.zeros((1, 8), F32), 7)


def test_on_amd_the_lanes_of_a_wave_copy_to_one_window():
    @kernel("gfx942")
    def copy(x, out: pt.Out, rows: int):
        staged = row(lang.allocate_lds((2, ROW), F32), lang.let("top", lang.lane_id() % rows))
        lang.async_load_tile(staged, row(x), staged.distribution)
        lang.commit_group("copy")
        lang.wait_group("copy")
        store_tile(row(out), load_tile(staged))

    assert np.array_equal(copy(X, 0 * X, 1), X)
    with pytest.raises(pt.SimulationError, match=rf"{LINE}: block 0, wave 0, lane 1 copies to a place of its own"):
        copy(X, 0 * X, 2)


def test_a_loop_whose_length_differs_between_lanes_tells_them_apart():
    @kernel("sm_80")
    def copy(x, out: pt.Out, least: int):
        staged = row(lang.allocate_lds((1, ROW), F32))
        lang.async_load_tile(staged, row(x))
        lang.commit_group("copy")
        for _ in lang.range(least + lang.let("extra", lang.lane_id() % 3)):
            lang.wait_group("copy")
        lang.block_sync_lds()
        store_tile(row(out), load_tile(staged))

    assert np.array_equal(copy(X, 0 * X, 1), X)
    with pytest.raises(pt.RaceError, match="in flight"):
        copy(X, 0 * X, 0)


@pytest.mark.parametrize("writing", LANES)
def test_an_mbarrier_orders_the_lanes_that_arrive_before_those_that_wait(writing):
    @pt.kernel(grid=1, warps=8, target="sm_90")
    def relay(x, out: pt.InOut, five: int, arriving: pt.Const, waiting: pt.Const):
        lds, done = lang.allocate_lds((1, ROW), F32), lang.Mbarriers("done", 1, int(members(arriving).sum()))
        lang.cluster_sync()
        with lang.role("writer", 4):
            with only(writing, five):
                store_tile(row(lds), load_tile(row(x)))
            with only(arriving, five):
                done.arrive(0)
        with lang.role("reader", 4):
            with only(waiting, five):
                done.wait(0, 0)
            with only(writing, five):
                store_tile(row(out), load_tile(row(lds)))

    for arriving, waiting in itertools.product(LANES, repeat=2):
        if is_within(writing, arriving, waiting):
            assert np.array_equal(relay(X, 0 * X, 5, arriving, waiting), X * members(writing))
        else:
            with pytest.raises(pt.RaceError, match="is unordered"):
                relay(X, 0 * X, 5, arriving, waiting)


@kernel("sm_90")
def bulk_out(x, out: pt.Out, five: int, writing: pt.Const, fencing: pt.Const, waiting_lane: pt.Const = 3):
    lds = lang.allocate_lds(lang.make_panel_lds_descriptor((8, ROW), 4), F32)
    whole = lang.make_tile_window(lds, (8, ROW))
    store_tile(whole, 0.0)
    lang.fence_async_proxy()
    lang.block_sync_lds()
    with only(writing, five):
        store_tile(row(lds), load_tile(row(x)))
    with only(fencing, five):
        lang.fence_async_proxy()
    lang.block_sync_lds()
    with lang.when(lang.thread_id() == 3):
        lang.bulk_store(lang.make_tile_window(out, (8, ROW)), whole)
        lang.commit_group("bulk")
    with lang.when(lang.thread_id() == waiting_lane):
        lang.wait_group("bulk")


@pytest.mark.parametrize(("writing", "fencing"), list(itertools.product(LANES, repeat=2)))
def test_a_proxy_fence_covers_the_lanes_that_pass_it(writing, fencing):
    if is_within(writing, fencing):
        assert np.array_equal(bulk_out(X, 0 * X, 5, writing, fencing), X * members(writing))
    else:
        with pytest.raises(pt.RaceError, match="has passed no proxy fence"):
            bulk_out(X, 0 * X, 5, writing, fencing)


def test_only_the_lane_that_issued_a_bulk_store_can_wait_for_it():
    with pytest.raises(pt.RaceError, match="ends while this may still be using its LDS"):
        bulk_out(X, 0 * X, 5, "all", "all", waiting_lane=4)


def test_wgmma_needs_its_whole_warpgroup():
    @kernel("sm_90")
    def square(out: pt.Out, warps: int, committing: int):
        ones = lang.make_tile_window(lang.allocate_lds(lang.make_panel_lds_descriptor((64, 64), 2), F16), (64, 64))
        store_tile(ones, 1.0)
        lang.fence_async_proxy()
        lang.block_sync_lds()
        gemm = lang.WarpgroupGemm((64, 64, 64), F16)
        total = gemm.zeros()
        with lang.when(lang.warp_id() < warps):
            gemm(total, ones, ones)
        with lang.when(lang.lane_id() < committing):
            lang.commit_group("wgmma")
        lang.wait_group("wgmma", 0, [total])
        store_tile(lang.make_tile_window(out, (64, 64)), total)

    assert (square(np.zeros((64, 64), F32), 4, 32) == 64).all()
    with pytest.raises(pt.DeadlockError, match=r"all four warps of a warpgroup.* warp 2, lane 0"):
        square(np.zeros((64, 64), F32), 2, 32)
    with pytest.raises(pt.DeadlockError, match="a commit of wgmma"):
        square(np.zeros((64, 64), F32), 4, 1)


@on("gfx942", "host:gfx942")
@pytest.mark.parametrize("extra", [0, 1])
def test_a_wait_covers_older_groups_whether_or_not_a_branch_adds_copies(where, extra):
    """AMD's wait counts instructions, so it must not count on those that a branch may skip."""
    if where.is_gpu and where.target.startswith("gfx1"):
        pytest.skip("needs asynchronous copies")

    @kernel(where.target)
    def copy(x, out: pt.Out, extra: int):
        lds = lang.allocate_lds((4, ROW), F32)

        def start(top):
            lang.async_load_tile(row(lds, top), row(x), row(x).distribution)

        start(0)
        start(1)
        lang.commit_group("copy")
        with lang.when(extra > 0):
            start(2)
        start(3)
        lang.commit_group("copy")
        lang.wait_group("copy", 1)
        store_tile(row(out), load_tile(row(lds, 0)) + load_tile(row(lds, 1)))
        lang.wait_group("copy")

    assert np.array_equal(where(copy, X, 0 * X, extra), 2 * X)
