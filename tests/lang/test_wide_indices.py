"""Index arithmetic never wraps, and what it shares stays shared."""

import itertools
import operator
import random
import re

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm
from tests.support import on

EVERYWHERE = on("gfx942", "host:gfx942")
BIG = 2**31 - 2**20


def put(out, at, value):
    lang.store_tile(lang.make_tile_window(out, (1,), (at,)), value)


@EVERYWHERE
def test_a_product_past_32_bits(where):
    @pt.kernel(grid=304, warps=1)
    def shares(out: pt.Out, n: int):
        put(out, lang.block_id(), lang.let("start", lang.block_id() * n // lang.grid_size()))

    assert np.array_equal(where(shares, np.zeros(304, "int32"), 10_000_001), np.arange(304) * 10_000_001 // 304)


def random_formula(rng, depth):
    """A function of three indices and of `lang` or its stand-in. Its values stay within 2**62."""
    if depth == 0:
        i, j, constant = rng.randrange(3), rng.randrange(3), rng.choice([3, 64, -7, 1000003, 2**31, -(2**33)])
        leaves = [lambda x, _: x[i], lambda x, _: x[i] * x[j] // 64, lambda x, _: x[i] * (constant % 2**22)]
        return rng.choice([*leaves, lambda x, _: x[i] + constant])
    a, b = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    divisor = rng.choice([2, 7, -5, 4096, 2**32, 3 * 2**33])
    infix = rng.choice([operator.add, operator.sub, operator.xor, operator.and_, operator.or_])
    return rng.choice(
        [
            lambda x, on: infix(a(x, on), b(x, on)),
            lambda x, on: a(x, on) // divisor,
            lambda x, on: a(x, on) % divisor,
            lambda x, on: a(x, on) // (2 * b(x, on) + 1),
            lambda x, on: a(x, on) % on.maximum(b(x, on), 1),
            lambda x, on: on.minimum(on.let("part", a(x, on)), b(x, on)),
            lambda x, on: on.where(a(x, on) < b(x, on), b(x, on), -a(x, on)),
        ]
    )


class OnInts:
    maximum, minimum = max, min
    let = staticmethod(lambda name, value: value)
    where = staticmethod(lambda condition, a, b: a if condition else b)


@EVERYWHERE
@pytest.mark.parametrize("seed", range(3))
def test_random_formulas_are_pythons(where, seed):
    rng = random.Random(seed)
    formulas = [random_formula(rng, rng.randint(1, 3)) for _ in range(40)]

    @pt.kernel(grid=1, warps=1)
    def kernel(out: pt.Out, a: int, b: int, c: int):
        for at, formula in enumerate(formulas):
            value = formula([a, b, c], lang)
            for part, digits in enumerate([value % 2**31, value // 2**31]):
                put(out, 2 * at + part, digits)

    plan = where.spec(kernel).plan(np.zeros(80, "int32"), 0, 0, 0)
    for _ in range(12):
        values = [rng.choice([rng.randint(-(2**30), 2**30), rng.randint(-9, 9), 2**30, -(2**30)]) for _ in range(3)]
        low, high = where.run_plan(plan, np.zeros(80, "int32"), *values).reshape(-1, 2).astype(object).T
        assert list(high * 2**31 + low) == [formula(values, OnInts) for formula in formulas], values


@EVERYWHERE
def test_what_a_loop_carries_and_counts_may_pass_32_bits(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(x, out: pt.InOut, n: int):
        total, source = lang.IndexVariable(0), lang.make_tile_window(x, (1,))
        seen = lang.make_tile((1,), fill=0)
        for at in lang.range(0, 5 * n, n):
            total.set(total.get() + at)
            seen += lang.load_tile(source)
            lang.move_tile_window(source, (2**30,))  # which is back at 0 after four moves, in 32 bits
        put(out, 0, total.get())
        put(out, 1, seen)
        put(out, 2**32 + 1 + 0 * n, 7)
        put(out, n * 2 + 2**21 + 1, 7)

    assert where(kernel, np.ones(4, "float32"), np.zeros(2), BIG).tolist() == [10 * BIG, 1]


@EVERYWHERE
def test_a_wide_index_that_turns_out_to_be_constant(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(out: pt.InOut, n: int):
        unchanged = lang.IndexVariable(2**40)
        for at in lang.range(n):
            put(out, at, unchanged.get())

    assert where(kernel, np.zeros(2), 2).tolist() == [2**40] * 2


def test_an_origin_that_follows_a_size_keeps_to_32_bits():
    @pt.kernel(grid=1, warps=1, target="gfx942")
    def kernel(x, out: pt.Out):
        source, total = lang.make_tile_window(x, (64,)), lang.make_tile((64,), fill=0)
        for _ in lang.range(0, x.shape[0], 64):
            total += lang.load_tile(source)
            lang.move_tile_window(source, (64,))
        lang.store_tile(lang.make_tile_window(out, (64,)), total)

    x = np.zeros(64, "float32")
    assert not re.search("long long|LL", kernel.plan(x, x.copy()).source.partition("void pytile_kernel")[2])


@EVERYWHERE
def test_a_wide_index_meets_a_tile(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(x, out: pt.Out, a: int, b: int):
        tile, wide = lang.load_tile(lang.make_tile_window(x, (4,))), a * b
        rows = [tile < wide, tile >= wide, tile == wide, lang.minimum(tile, abs(wide)), tile // wide, wide % tile]
        for row, value in enumerate([*rows, tile * 0.0 + wide, tile ^ wide, lang.cast_tile(wide, "int32")]):
            lang.store_tile(lang.make_tile_window(out, (4,), (row, 0)), value)

    x = np.array([-5, 6, 1000, 2**30])
    for a, b in [(2, 3), (2**20, 2**12), (-(2**20), 3 * 2**12)]:
        wide = a * b
        rows = [x < wide, x >= wide, x == wide, np.minimum(x, abs(wide)), x // wide, wide % x, x * 0 + wide]
        expected = [*rows, (x ^ wide).astype("int32"), x * 0 + np.clip(wide, -(2**31), 2**31 - 1)]
        assert np.array_equal(where(kernel, x.astype("int32"), np.empty((9, 4)), a, b), expected)


@EVERYWHERE
def test_a_call_that_would_pass_64_bits_is_refused(where):
    @pt.kernel(grid=2, warps=1)
    def kernel(out: pt.Out, n: int):
        put(out, lang.block_id(), (lang.block_id() * n * n * n % 1000) + (n * n * n * n & 1023))

    assert where(kernel, np.zeros(2, "int32"), 100_003)[1] == 27 + 100_003**4 % 1024
    with pytest.raises(pt.SpecError, match=r"^test_wide_indices.py:\d+: .*passes 64 bits"):
        where(kernel, np.zeros(2, "int32"), 10**7)


@EVERYWHERE
@pytest.mark.parametrize("how", ["added", "as coordinates"])
def test_an_offset_that_an_int32_tile_cannot_hold_is_refused(where, how):
    @pt.kernel(grid=4, warps=1)
    def kernel(out: pt.Out, n: int, how: pt.Const):
        start = n * lang.block_id()
        (at,) = lang.tile_coordinates(lang.make_tile_window(out, (1,), (start if how != "added" else 0,)))
        put(out, lang.block_id(), at + start if how == "added" else at)

    assert where(kernel, np.zeros(4, "int32"), 700_000_000, how)[3] == 2_100_000_000
    with pytest.raises(pt.SpecError, match=r"^test_wide_indices.py:\d+: .*passes 32 bits"):
        where(kernel, np.zeros(4, "int32"), 800_000_000, how)


@EVERYWHERE
def test_ceil_div_rounds_up_for_every_sign(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(out: pt.Out, a: int, b: int):
        put(out, 0, lang.ceil_div(a, b))

    for a, b in itertools.product([6, 7, -6, -7], [2, -2]):
        assert where(kernel, np.zeros(1, "int32"), a, b) == lang.ceil_div(a, b) == np.ceil(a / b)


def test_the_simulator_sees_data_pass_64_bits():
    @pt.kernel(grid=1, warps=1)
    def kernel(x, out: pt.Out):
        n = lang.to_index(lang.load_tile(lang.make_tile_window(x, (1,)))) + lang.lane_id()
        put(out, 0, n * n * n % 1000)

    with pytest.raises(pt.OutOfBoundsError, match="does not fit in 64 bits"):
        kernel(np.array([10**7], "int32"), np.zeros(1, "int32"))


@EVERYWHERE
def test_a_users_partitioner_may_pass_32_bits(where):
    class Scattering(pt.TilePartitioner):
        def tile_index(self, block_id, m_tiles, n_tiles):
            return divmod(block_id * 2_000_000_011 % (m_tiles * n_tiles), n_tiles)

    a = np.arange(96 * 8).reshape(96, 8).astype("float16") % 7
    gemm = Gemm(shape=pt.TileGemmShape((32, 32, 32)), partitioner=Scattering())
    assert np.array_equal(where(gemm, a, a.T), a @ a.T)


CHAINS = {
    "ring": lambda on, n, k: on.where(n == 2, 0, n + 1),
    "additions": lambda on, n, k: n + on.where(n % 3 == 0, k, 2),
    "squares": lambda on, n, k: (n * n + k) % 1009,
    "collatz": lambda on, n, k: on.where(n % 2 == 0, n // 2, 3 * n + 1),
    "clamps": lambda on, n, k: on.maximum(on.minimum(n * 2, 100 - n), k - n),
}


@EVERYWHERE
@pytest.mark.parametrize("step", CHAINS.values(), ids=CHAINS)
def test_a_long_chain_stays_short(where, step):
    def chain(on, n, k):
        return list(itertools.accumulate(range(300), lambda last, _: step(on, last, k), initial=n))

    @pt.kernel(grid=lambda n, k: 1 + chain(lang, n, k)[-1] % 1, warps=1)
    def kernel(out: pt.Out, n: int, k: int):
        values = chain(lang, n, k)
        lang.expect(values[-1] != -12345, "the host evaluates it too.")
        for at, value in enumerate(values[::30]):
            put(out, at, value)

    assert where(kernel, np.zeros(11, "int32"), 27, 5).tolist() == chain(OnInts, 27, 5)[::30]
    assert len(where.spec(kernel).plan(np.zeros(11, "int32"), 27, 5).source) < 150_000


@EVERYWHERE
def test_a_binary_search(where):
    @pt.kernel(grid=lambda keys: keys.shape[0], warps=1)
    def search(ends, keys, out: pt.Out):
        def read(view, at):
            return lang.to_index(lang.load_tile(lang.make_tile_window(view, (1,), (at,))))

        key, low, high = read(keys, lang.block_id()), 0, ends.shape[0]
        for _ in range(31):
            middle = (low + high) // 2
            is_beyond = (low < high) & (read(ends, middle) < key)
            low, high = lang.where(is_beyond, middle + 1, low), lang.where(is_beyond, high, middle)
        put(out, lang.block_id(), low)

    ends, keys = np.arange(0, 3000, 3, dtype="int32"), np.array([-1, 0, 1, 1500, 2997, 5000], "int32")
    assert np.array_equal(where(search, ends, keys, np.zeros(6, "int32")), np.searchsorted(ends, keys))
    assert len(where.spec(search).plan(ends, keys, np.zeros(6, "int32")).source) < 100_000
