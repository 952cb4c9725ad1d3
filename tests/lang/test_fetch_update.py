import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.lang import load_tile as load
from pytile.lang import make_tile_window as window
from pytile.lang import store_tile as store
from pytile.targets import TARGETS
from tests.support import BF16, on, refusal

EVERYWHERE = on("sm_80", "host:gfx942")
RNG = np.random.default_rng(0)
FUNCTIONS = {"add": np.add, "max": np.maximum, "min": np.minimum, "exchange": lambda old, new: new}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
DTYPES = ["int32", "uint32", "int64", "uint64", "float16", BF16, "float32", "float64"]


def functions_of(dtype):
    return FUNCTIONS | BITWISE if np.dtype(dtype).kind in "iu" else FUNCTIONS


@pt.kernel(grid=1, warps=2)
def every_op(values, cells: pt.InOut, olds: pt.InOut):
    """Row k of each array is for op k. Its first half is updated where it is, and its second in LDS."""
    for given, held, old in zip(values, cells, olds):
        lds = lang.allocate_lds((8,), held.dtype)
        for row, op in enumerate(functions_of(held.dtype)):
            tile = load(window(given, (8,), (row, 0)))
            (at,) = lang.tile_coordinates(tile)
            store(window(old, (8,), (row, 0)), lang.fetch_update(held, tile, row, at, op=op))
            store(window(lds, (8,)), load(window(held, (8,), (row, 8))))
            lang.block_sync_lds()
            store(window(old, (8,), (row, 8)), lang.fetch_update(lds, tile, at, op=op, order="acq_rel"))
            store(window(held, (8,), (row, 8)), load(window(lds, (8,))))


def arrays(dtype, columns):
    """Large enough for the sign bit and the upper word to count."""
    small = RNG.integers(-99, 99, (len(functions_of(dtype)), columns))
    return (small * (2**33 + 1) if np.dtype(dtype).kind in "iu" else small / 4).astype(dtype)


@EVERYWHERE
def test_every_op_on_every_type_in_an_array_and_in_lds(where):
    values, before = [arrays(dtype, 8) for dtype in DTYPES], [arrays(dtype, 16) for dtype in DTYPES]
    cells, olds = [array.copy() for array in before], [np.zeros_like(array) for array in before]
    where(every_op, values, cells, olds)
    for given, start, held, old in zip(values, before, cells, olds):
        functions = functions_of(given.dtype).values()
        assert np.array_equal(old, start)
        assert np.array_equal(held, [f(row, np.tile(new, 2)) for f, row, new in zip(functions, start, given)])


@pt.kernel(grid=3, warps=2)
def ranks(keys, counts: pt.InOut, out: pt.Out, size: pt.Const):
    """The threads that hold copies of a key each store their copy of its rank, in a column."""
    columns = lang.default_distribution((size, 128))
    tile = load(window(keys, (size, 1), (lang.block_id(), 0, 0), columns.reduced(1)))
    rank = lang.fetch_update(counts, 1, tile)
    store(window(out, (size, 128), (lang.block_id(), 0, 0)), lang.make_tile(columns, "int32", rank))


@EVERYWHERE
@pytest.mark.parametrize("size", [1, 48])
def test_updates_that_meet_take_turns_and_copies_share_one(where, size):
    keys = RNG.integers(-1, 4, (3, size, 1))
    counts, out = where(ranks, keys, np.zeros(3, np.int32), np.empty((3, size, 128), np.int32), size)
    assert (out == out[..., :1]).all() and not out[np.isin(keys[..., 0], (-1, 3))].any()
    for key, count in enumerate(counts):
        assert sorted(out[keys[..., 0] == key][:, 0]) == list(range(count))


@pt.kernel(grid=lambda x: x.shape[0], warps=2)
def last_block_sums(x, parts: pt.InOut, counter: pt.InOut, out: pt.Out, fault: pt.Const = ""):
    block, blocks = lang.block_id(), lang.grid_size()
    store(window(parts, (128,), (block, 0)), 2 * load(window(x, (128,), (block, 0))))
    if fault != "no barrier":
        lang.block_sync_lds()
    ticket = lang.fetch_update(counter, 1, 0, order=fault if fault in ("relaxed", "release", "acquire") else "acq_rel")
    if fault == "late store":
        store(window(parts, (128,), (block, 0)), 0)
    lang.exit_if(block != blocks - 1 if fault == "by number" else ticket != blocks - 1)
    total = lang.make_tile((128,), fill=0)
    for row in lang.range(blocks):
        total += load(window(parts, (128,), (row, 0)))
    store(window(out, (128,)), total)
    store(window(counter, (1,)), 0)


X = RNG.integers(-9, 9, (5, 100)).astype("float32")


def summing_arguments():
    return X, np.zeros_like(X), np.zeros(1, np.int32), np.zeros(100, "float32")


@on("sm_90", "gfx1201", "host:gfx942")
def test_the_last_block_to_arrive_sums_the_parts(where):
    _, counter, out = where(last_block_sums, *summing_arguments())
    assert np.array_equal(out, 2 * X.sum(0)) and counter[0] == 0


@pytest.mark.parametrize("fault", ["relaxed", "release", "acquire", "no barrier", "late store", "by number"])
def test_each_flaw_in_that_protocol_is_a_race(fault):
    with pytest.raises(pt.RaceError, match="blocks run in any order"):
        last_block_sums.replace(target="gfx942")(*summing_arguments(), fault)


def simulate(body):
    def kernel(out: pt.InOut):
        body(out)

    return pt.kernel(grid=1, warps=2, target="sm_80")(kernel)(np.zeros(4, np.int32))


def test_one_element_is_updated_once_by_those_that_name_it():
    def body(out):
        lang.fetch_update(out, 1, 0)
        with lang.when(lang.thread_id() == 37):
            lang.fetch_update(out, 10, 0)
        with lang.when(lang.warp_id() == 1):
            lang.fetch_update(out, 100, 0)
        with lang.when(lang.lane_id() == 2):
            lang.fetch_update(out, 1000, 0)
        lang.fetch_update(out, 1, 1 + lang.warp_id())
        lang.fetch_update(out, 1, 3 + lang.lane_id() // 8)

    assert simulate(body).tolist() == [2111, 1, 1, 16]
    with pytest.raises(pt.SimulationError, match="gives it another value or place"):
        simulate(lambda out: lang.fetch_update(out, lang.thread_id(), 0))


@pytest.mark.parametrize(
    ("missing", "error", "words"),
    [
        ("clearing", pt.UninitializedError, r"updates lds\[\d\], which nothing has written"),
        ("first barrier", pt.RaceError, r"updates lds\[\d\] by atomic_add while the write"),
        ("second barrier", pt.RaceError, r"reads lds\[\d\] while the atomic update"),
    ],
)
def test_a_histogram_in_lds_needs_clearing_and_barriers(missing, error, words):
    def body(out, missing=missing):
        bins = lang.allocate_lds((4,), "int32")
        if missing != "clearing":
            store(window(bins, (4,)), 0)
        if missing != "first barrier":
            lang.block_sync_lds()
        lang.scatter(bins, 1, lang.tile_coordinates(lang.make_tile((640,)))[0] % 5 - 1, op="atomic_add")
        if missing != "second barrier":
            lang.block_sync_lds()
        store(window(out, (4,)), load(window(bins, (4,))))

    assert simulate(lambda out: body(out, None)).tolist() == [128] * 4
    with pytest.raises(error, match=words):
        simulate(body)


@pytest.mark.parametrize(
    ("order", "syncs", "is_right"), [("acq_rel", 1, True), ("relaxed", 1, False), ("acq_rel", 0, False)]
)
def test_the_last_warp_to_arrive_reads_what_the_others_wrote(order, syncs, is_right):
    def body(out):
        parts, arrived = lang.allocate_lds((64,), "int32"), lang.allocate_lds((1,), "int32")
        store(window(arrived, (1,)), 0)
        lang.block_sync_lds()
        store(window(parts, (64,)), 3)
        if syncs:
            lang.warp_sync()
        ticket = lang.make_tile((), "int32", 0)
        for warp in range(2):
            with lang.when(lang.warp_id() == warp):
                ticket.assign(lang.fetch_update(arrived, 1, 0, order=order))
        lang.warp_sync()
        with lang.when(ticket == 1):
            lang.fetch_update(out, parts[5], lang.warp_id())

    if is_right:
        assert simulate(body).sum() == 3
    else:
        with pytest.raises(pt.RaceError, match="reads lds"):
            simulate(body)


@pytest.mark.parametrize(
    ("dtype", "keywords", "reason"),
    [
        ("int32", {"op": "mul"}, "choose from 'add'"),
        ("int32", {"order": "seq_cst"}, "choose from 'relaxed'"),
        ("int8", {}, "not out of int8"),
        ("float32", {"op": "xor"}, "not out of float32"),
    ],
)
def test_a_mistake_is_refused(dtype, keywords, reason):
    @pt.kernel(grid=1, warps=1)
    def kernel(out: pt.InOut):
        lang.fetch_update(out, 1, 0, **keywords)

    refusal(kernel, reason, np.zeros(4, dtype))


@pt.kernel(grid=4, warps=2)
def counts_until_full(counter: pt.InOut, out: pt.InOut):
    """A compiler makes a plain read of the update that adds 0, which the check of its assembly has to allow."""
    seen = lang.allocate_lds((1,), "int32")
    store(window(seen, (1,)), 0)
    lang.block_sync_lds()
    for _ in lang.while_loop(lambda: lang.fetch_update(seen, 0, 0) < 9):
        lang.fetch_update(seen, lang.fetch_update(counter, 1, 0, order="acq_rel"), 0, op="max")
        lang.exit_if(lang.block_id() == 3)
    lang.fetch_update(out, lang.scan(lang.make_tile((256,), fill=1), "sum"), 0, op="min")


@pytest.mark.parametrize("target", TARGETS)
def test_it_compiles(target, compiles):
    compiles(target)
    plan = counts_until_full.replace(target=target).plan(np.zeros(1, np.int32), np.zeros(1, "float16"))
    assert plan.compile().resources.spills == 0


@EVERYWHERE
def test_sums_and_bitwise_updates_take_the_low_bits_of_another_type(where):
    @pt.kernel(grid=1, warps=1)
    def update(small, large, unsigned: pt.InOut, signed: pt.InOut, wide: pt.InOut):
        minus_one, count = small[0], small[1]
        lang.fetch_update(unsigned, minus_one, 0)
        lang.fetch_update(unsigned, ~(1 << count), 1, op="and")
        lang.scatter(unsigned, ~2, 2, op="atomic_and")
        lang.update_tile(window(unsigned, (1,), (3,)), minus_one, "atomic_add")
        lang.fetch_update(signed, large[0], 0, op="xor")
        lang.fetch_update(wide, minus_one, 0)

    cells = np.full(4, 255, "uint32"), np.zeros(1, "int32"), np.full(1, 2**40, "uint64")
    where(update, np.array([-1, 3], "int32"), np.array([0x7_8000_0001], "uint64"), *cells)
    assert [array.tolist() for array in cells] == [[254, 247, 253, 254], [1 - 2**31], [2**40 - 1]]
