"""Races in global memory. Each broken kernel has a mended twin, which must give the right answer."""

import itertools
import random

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.lang import load_tile, store_tile, update_tile
from tests.sim.twins import LINE, ROW, X, columns, exchanged, kernel, partner, row
from tests.support import COMP_V3, F32, WARP_SPECIALIZED, assert_close, fp32_steps, normal, on, product

TARGETS = pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_80"])
OTHER_LANE, OTHER_WARP = 1, 64  # bits of a thread's number


def nothing():
    pass


def race(now, then, advice=""):
    return pytest.raises(
        pt.RaceError, match=rf"{LINE}: block .* {now} .*, which block .* also {then} .*{LINE}.*{advice}"
    )


# ---- Within a block ----


def read_after_write(y, out: pt.Out, bits: pt.Const, sync: pt.Const):
    store_tile(row(out, 1), load_tile(row(y)))
    sync()
    store_tile(row(out), partner(out, bits, top=1))


def write_after_read(y, out: pt.Out, bits: pt.Const, sync: pt.Const):
    store_tile(row(out, 1), load_tile(row(y)))
    lang.block_sync_lds()
    load_tile(row(out, 1))  # the first reader, and the last, is the writer itself
    store_tile(row(out), partner(out, bits, top=1))
    load_tile(row(out, 1))
    sync()
    store_tile(row(out, 1), 0.0)


def write_after_write(y, out: pt.Out, bits: pt.Const, sync: pt.Const):
    store_tile(row(out, 1), 0.0)
    store_tile(row(out), 0.0)
    sync()
    lang.scatter(out, load_tile(row(y)), 0, columns(out) ^ bits)


def read_after_atomic(y, out: pt.Out, bits: pt.Const, sync: pt.Const):
    store_tile(row(out, 1), 0.0)
    update_tile(row(out, 1), load_tile(row(y)), "atomic_add")
    lang.block_sync_lds()
    update_tile(row(out, 1), 0.0, "atomic_add")
    sync()
    store_tile(row(out), partner(out, bits, top=1))


def atomic_after_write(y, out: pt.Out, bits: pt.Const, sync: pt.Const):
    store_tile(row(out, 1), 0.0)
    store_tile(row(out), 0.0)
    sync()
    lang.scatter(out, load_tile(row(y)), 0, columns(out) ^ bits, op="atomic_add")


def two_kinds_of_atomic(y, out: pt.Out, bits: pt.Const, sync: pt.Const):
    store_tile(row(out, 1), 0.0)
    store_tile(row(out), -1.0)
    lang.block_sync_lds()
    update_tile(row(out), 0.0, "atomic_max")
    sync()
    lang.scatter(out, load_tile(row(y)), 0, columns(out) ^ bits, op="atomic_add")


def from_round_to_round(y, out: pt.Out, bits: pt.Const, sync: pt.Const):
    for _ in lang.range(3):
        store_tile(row(out, 1), load_tile(row(y)))
        lang.block_sync_lds()
        store_tile(row(out), partner(out, bits, top=1))
        sync()


MEETINGS = [
    (read_after_write, "reads", "writes"),
    (write_after_read, "writes", "reads"),
    (write_after_write, "writes", "writes"),
    (read_after_atomic, "reads", "updates by atomic_add"),
    (atomic_after_write, "updates", "writes"),
    (two_kinds_of_atomic, "updates", "updates by atomic_max"),
    (from_round_to_round, "writes", "reads"),
]
meetings = pytest.mark.parametrize(("function", "now", "then"), MEETINGS, ids=[x[0].__name__ for x in MEETINGS])


@TARGETS
@meetings
def test_threads_that_meet_need_a_barrier_that_both_pass(target, function, now, then):
    def run(bits, sync):
        return kernel(target)(function)(X, np.zeros((2, ROW), F32), bits, sync)[:1]

    for bits, sync in [
        (OTHER_WARP, lang.block_sync_lds),
        (OTHER_WARP, lang.cluster_sync),
        (OTHER_LANE, lang.warp_sync),
    ]:
        assert np.array_equal(run(bits, sync), exchanged(X, bits))
    with race(now, then, "put a barrier"):
        run(OTHER_WARP, lang.warp_sync)
    with race(now, then, r"put lang.warp_sync\(\) or a barrier"):
        run(OTHER_LANE, nothing)


@on("host:gfx1100")
@meetings
def test_the_mended_kernels_run(where, function, now, then):
    spec = kernel(where.target)(function)
    result = where(spec, X, np.zeros((2, ROW), F32), OTHER_WARP, lang.block_sync_lds)
    assert np.array_equal(result[:1], exchanged(X, OTHER_WARP))


@TARGETS
def test_a_thread_never_races_with_itself(target):
    @kernel(target)
    def in_place(y: pt.InOut):
        for _ in lang.range(3):
            update_tile(row(y), 1.0)
            update_tile(row(y), 2.0, "atomic_add")
            update_tile(row(y), 0.0, "atomic_max")
        kept = load_tile(row(y))
        store_tile(row(y), 0.0)
        store_tile(row(y), kept)

    assert np.array_equal(in_place(X.copy()), X + 9)


@TARGETS
def test_an_output_may_be_written_again_after_a_barrier(target):
    spec = kernel(target)(write_after_write)
    assert np.array_equal(spec(X, np.zeros((2, ROW), F32), 0, lang.block_sync_lds)[:1], X)
    with race("writes", "writes", "write each element once"):
        spec(X, np.zeros((2, ROW), F32), 0, nothing)


@TARGETS
def test_every_thread_reads_what_one_then_overwrites(target):
    @kernel(target)
    def counter(y: pt.InOut, sync: pt.Const):
        first = lang.make_tile_window(y, (1, 1))
        value = load_tile(first)
        sync()
        store_tile(first, value + 1)

    assert counter(X.copy(), lang.block_sync_lds)[0, 0] == 2
    for sync in (nothing, lang.warp_sync):
        with race("writes", "reads"):
            counter(X.copy(), sync)


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_an_asynchronous_copy_reads_until_its_wait(target):
    @kernel(target)
    def staged(y: pt.InOut, bits: pt.Const, steps: pt.Const):
        lds = lang.allocate_lds((1, ROW), F32)
        lang.async_load_tile(row(lds), row(y), row(y).distribution)
        lang.commit_group("copy")
        for step in steps:
            lang.wait_group("copy") if step == "wait" else lang.block_sync_lds()
        lang.scatter(y, lang.make_tile(row(y).distribution, F32, 0), 0, columns(y) ^ bits)
        lang.wait_group("copy")
        store_tile(row(y, 1), load_tile(row(lds)))

    for bits, steps in [
        (0, ("wait",)),
        (OTHER_WARP, ("wait", "barrier")),
        (OTHER_WARP, ("barrier", "wait", "barrier")),
    ]:
        assert np.array_equal(staged(np.vstack([X, 0 * X]), bits, steps), np.vstack([0 * X, X]))
    for bits, steps in [(0, ()), (OTHER_WARP, ("barrier",)), (OTHER_WARP, ("barrier", "wait"))]:
        with race("writes", "reads by an asynchronous copy"):
            staged(np.vstack([X, 0 * X]), bits, steps)


def test_roles_hand_global_memory_over_by_an_mbarrier():
    @pt.kernel(grid=1, warps=8, target="sm_90")
    def relay(x, out: pt.Out, bug: pt.Const = ""):
        done = lang.Mbarriers("done", 1, 1)
        lang.cluster_sync()
        with lang.role("writer", 4):
            store_tile(row(out, 1), load_tile(row(x)))
            lang.warp_sync() if bug == "one warp vouches for all" else lang.block_sync_lds()
            with lang.when(lang.thread_id() == 0):
                done.arrive(0)
        with lang.role("reader", 4):
            with lang.when(lang.lane_id() < (2 if bug == "two lanes wait" else 32)):
                done.wait(0, 0)
            store_tile(row(out), partner(out, OTHER_WARP, top=1))

    assert np.array_equal(relay(X, np.zeros((2, ROW), F32))[:1], exchanged(X, OTHER_WARP))
    for bug in ("one warp vouches for all", "two lanes wait"):
        with race("reads", "writes"):
            relay(X, np.zeros((2, ROW), F32), bug)


# ---- TMA ----


@pt.kernel(grid=1, warps=1, target="sm_90")
def by_tma(y: pt.InOut, steps: pt.Const):
    whole, full = lang.make_tile_window(y, (8, 32)), lang.Mbarriers("full", 1, 1)
    lds = lang.make_tile_window(lang.allocate_lds(lang.make_panel_lds_descriptor((8, 32), 4), F32), (8, 32))
    store_tile(lds, 7.0)
    lang.fence_async_proxy()
    lang.cluster_sync()
    for step in steps:
        with lang.when(lang.lane_id() == 0):
            if step == "bulk load":
                full.arrive(0, 8 * 32 * 4)
                lang.bulk_load(lds, whole, full[0])
            elif step == "bulk store":
                lang.bulk_store(whole, lds)
                lang.commit_group("bulk")
                lang.wait_group("bulk")
        if step == "wait":
            full.wait(0, 0)
        elif step == "load":
            load_tile(whole)
        elif step == "store":
            store_tile(whole, 7.0)
        elif step == "barrier":
            lang.fence_async_proxy()
            lang.block_sync_lds()


@pytest.mark.parametrize(
    ("steps", "value"),
    [
        (("bulk load", "wait", "store"), 7),
        (("bulk load", "wait", "bulk store"), 1),
        (("load", "barrier", "bulk store"), 7),
    ],
)
def test_tma_works_in_place(steps, value):
    assert (by_tma(np.ones((8, 32), F32), steps) == value).all()


@pytest.mark.parametrize(
    ("steps", "now", "then", "advice"),
    [
        (("bulk load", "barrier", "store", "wait"), "writes", "reads by a bulk copy", "wait for the phase"),
        (("load", "bulk store"), "writes", "reads", "warp_sync"),
        # The fence covers only LDS, and the wait only the copy's reading of LDS.
        (("store", "barrier", "bulk load", "wait"), "reads", "writes", "two kernels"),
        (("store", "barrier", "bulk store"), "writes", "writes", "two kernels"),
        (("bulk store", "barrier", "load"), "reads", "writes by a bulk copy", "two kernels"),
        (("bulk store", "barrier", "store"), "writes", "writes by a bulk copy", "two kernels"),
    ],
)
def test_tma_races_with_threads(steps, now, then, advice):
    with race(now, then, advice):
        by_tma(np.ones((8, 32), F32), steps)


# ---- Between blocks ----


def use(y, how):
    if how == "read":
        load_tile(row(y))
    elif how == "write":
        store_tile(row(y), 1.0)
    else:
        update_tile(row(y), 1.0, how)


USES = ["read", "write", "atomic_add", "atomic_max"]
SEQUENCES = [*((how,) for how in USES), *itertools.permutations(USES, 2)]


@pytest.mark.parametrize("first", SEQUENCES, ids=" then ".join)
def test_blocks_share_an_element_only_if_all_read_it_or_all_use_one_atomic(first):
    @kernel("gfx942", grid=2)
    def two(y: pt.InOut, second: pt.Const):
        update_tile(row(y, 1 + lang.block_id()), 1.0)
        for block, uses in enumerate([first, second]):
            with lang.when(lang.block_id() == block):
                for how in uses:
                    use(y, how)

    for second in SEQUENCES:
        if {*first, *second} in ({"read"}, {"atomic_add"}, {"atomic_max"}):
            assert two(np.zeros((3, ROW), F32), second)[0, 0] == {"read": 0, "atomic_add": 2, "atomic_max": 1}[first[0]]
        else:
            with pytest.raises(pt.RaceError, match=rf"{LINE}: block 1.*which block 0.*{LINE}; blocks run in any order"):
                two(np.zeros((3, ROW), F32), second)


def test_only_a_cluster_barrier_orders_global_memory_between_its_blocks():
    @kernel("sm_90", grid=2, cluster=2)
    def swap(y: pt.InOut, sync: pt.Const):
        ready = lang.Mbarriers("ready", 1, ROW)
        lang.cluster_sync()
        theirs = load_tile(row(y, 1 - lang.block_id()))
        if sync == "mbarrier":
            ready.arrive(0, block=1 - lang.block_id())
            ready.wait(0, 0)
        else:
            sync()
        store_tile(row(y, lang.block_id()), theirs)

    assert np.array_equal(swap(np.vstack([X, -X]), lang.cluster_sync), np.vstack([-X, X]))
    for sync in (lang.block_sync_lds, "mbarrier"):
        with race("(reads|writes)", "(reads|writes)", "only lang.cluster_sync"):
            swap(np.vstack([X, -X]), sync)


# ---- A GEMM in place ----


@pytest.mark.parametrize(
    "gemm",
    [
        COMP_V3.replace(target="gfx1100", shape=None, epilogue=ep.Default2DEpilogue(lambda c, d: c + d)),
        COMP_V3.replace(target="gfx942", epilogue=lambda c, d: c + d),
        COMP_V3.replace(target="gfx942", epilogue=ep.ElementwiseOp(lambda c, d: c + d) >> ep.CShuffleEpilogue()),
        WARP_SPECIALIZED.replace(target="sm_90", epilogue=lambda c, d: c + d),
    ],
    ids=["from registers", "ready-made", "read before the shuffle", "TMA"],
)
def test_out_may_be_the_residual(gemm):
    a, b, d = normal(192, 64), normal(256, 64, seed=1).T, normal(192, 256, dtype=F32)
    (c, slack), before = product(a, b), d.copy()
    persistent = gemm.replace(traits=pt.TileGemmTraits(persistent=True))
    persistent.simulate(a, b, d=d, out=d, options=pt.SimulationOptions(compute_units=1))
    assert_close(d, c + before, slack + fp32_steps(c, before))


def test_an_input_that_is_the_output_is_checked_as_one_array():
    class Peek(ep.EpilogueOp):
        inputs = ("d",)

        def __call__(self, ctx):
            load_tile(ctx.aux_windows["d"])  # by other threads than hold the accumulator

    gemm = COMP_V3.replace(epilogue=Peek() >> ep.Default2DEpilogue())
    a, d = np.ones((64, 64), "float16"), np.zeros((64, 64), "float16")
    assert (gemm(a, a.T, d=d) == 64).all()
    with pytest.raises(pt.RaceError, match=rf"writes out\[.* also reads at {LINE} \(Peek\)"):
        gemm(a, a.T, d=d, out=d)


# ---- Random kernels, against a comparison of every pair of accesses ----


def random_steps(rng, depth=0):
    steps = []
    for _ in range(rng.randint(2, 4)):
        kind = rng.choice(["access"] * 4 + ["barrier"] * 2 + ["warp barrier"] + ["loop", "branch"] * (depth < 2))
        if kind == "access":
            how = rng.choice(USES)
            kept_bits = rng.choice([127, 127, 126, 63, 0]) if how != "write" else 127  # threads share elements
            threads = rng.choice([ROW, ROW, 64, 5, 1])
            steps.append((kind, how, rng.choice([0, 0, 1, 64]), kept_bits, threads))
        elif kind in ("loop", "branch"):
            steps.append((kind, rng.randint(0, 2), random_steps(rng, depth + 1)))
        else:
            steps.append((kind,))
    return tuple(steps)


def trace_steps(steps, y, zero):
    for kind, *details in steps:
        if kind == "access":
            how, flipped_bits, kept_bits, threads = details
            at, ones = (columns(y) ^ flipped_bits) & kept_bits, lang.make_tile(row(y).distribution, F32, 1)
            with lang.when(lang.thread_id() < threads):
                lang.gather(y, 0, at) if how == "read" else lang.scatter(y, ones, 0, at, op=how.replace("write", "set"))
        elif kind == "loop":
            for _ in lang.range(zero + details[0]):
                trace_steps(details[1], y, zero)
        elif kind == "branch":
            with lang.when(zero + details[0] > 0):
                trace_steps(details[1], y, zero)
        else:
            lang.block_sync_lds() if kind == "barrier" else lang.warp_sync()


def unrolled(steps):
    for kind, *details in steps:
        if kind in ("loop", "branch"):
            yield from list(unrolled(details[1])) * (details[0] if kind == "loop" else min(1, details[0]))
        else:
            yield kind, *details


def has_race(steps, lanes):
    accesses = []  # since the last block barrier, each with the number of warp barriers before it
    warp_barriers = 0
    for kind, *details in unrolled(steps):
        if kind == "barrier":
            accesses = []
        elif kind == "warp barrier":
            warp_barriers += 1
        else:
            how, flipped_bits, kept_bits, count = details
            threads = np.arange(count)[:, None]
            elements = (threads ^ flipped_bits) & kept_bits
            for other_how, others, other_elements, barriers_then in accesses:
                ordered = (threads == others.T) | (threads // lanes == others.T // lanes) & (
                    barriers_then < warp_barriers
                )
                if (how != other_how or how == "write") and ((elements == other_elements.T) & ~ordered).any():
                    return True
            accesses.append((how, threads, elements, warp_barriers))
    return False


@pytest.mark.parametrize(("target", "lanes"), [("gfx942", 64), ("gfx1100", 32), ("sm_80", 32)])
def test_random_kernels_are_refused_exactly_when_they_race(target, lanes, count=100):
    @kernel(target)
    def spec(y: pt.InOut, zero: int, steps: pt.Const):
        trace_steps(steps, y, zero)

    rng, racy = random.Random(target), 0
    for _ in range(count):
        steps = random_steps(rng)
        if has_race(steps, lanes):
            racy += 1
            with pytest.raises(pt.RaceError):
                spec(X.copy(), 0, steps)
        else:
            spec(X.copy(), 0, steps)
    assert count / 5 < racy < count * 4 / 5
