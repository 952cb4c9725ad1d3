"""Shifts of indices, packing, random numbers, the sine and users' assembly. fuzz/test_numbers.py mixes them."""

import math
import re

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.core.evaluation import evaluate
from pytile.core.index import Var, bounds, marked, multiple_of
from pytile.ops import Gemm
from tests.lang.fuzz.test_numbers import philox
from tests.support import Where, elementwise, on

everywhere = on("gfx942", "host:gfx942")
SEVEN = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90"]


def load(view, *lengths):
    return lang.load_tile(lang.make_tile_window(view, lengths))


def store(view, tile):
    lang.store_tile(lang.make_tile_window(view, tile.shape), tile)


# ---- Shifts of indices ----


def left(x, count):
    return x << count if 0 <= count < 64 else 0


def right(x, count):
    return x >> count if 0 <= count < 64 else -(x < 0)


@pytest.mark.parametrize("counts", [(0, 3), (2, 5), (-2, 1), (30, 40), (63, 66), (64, 70), (-5, -1)], ids=str)
def test_a_shifted_index_has_its_value_within_its_range(counts):
    x, n = Var("x", -64, 96, 32), Var("n", *counts)
    for shift, meaning in ((lambda a, b: a << b, left), (lambda a, b: a >> b, right)):
        for value, count in [(value, count) for value in (-64, 0, 32, 96) for count in range(n.lo, n.hi + 1)]:
            for index in shift(x, n), shift(x, count), shift(value, n), shift(marked(value), count):
                assert evaluate(index, {x: value, n: count}) == meaning(value, count)
                assert bounds(index)[0] <= meaning(value, count) <= bounds(index)[1]
                assert meaning(value, count) % (multiple_of(index) or 1) == 0


def test_a_shifted_index_keeps_what_is_known_of_it():
    x, n = Var("x", 0, 96, 32), Var("n", 1, 3)
    assert (x << 3) is x * 8 and (x >> 3) is x // 8
    assert (bounds(x << n), multiple_of(x << n)) == ((0, 768), 64)
    assert (bounds(x >> n), multiple_of(x >> n)) == ((0, 48), 4)


@pt.kernel(grid=lambda n: (200 >> n) + (1 << n) % 3 + 1, warps=1)
def shift_indices(counts, out: pt.InOut, x: int, n: int):
    with lang.when(lang.block_id() == 0):
        for row in lang.range(counts.shape[0]):
            count = lang.to_index(lang.load_tile(lang.make_tile_window(counts, (1,), (row,))))
            for column, value in enumerate([x << count, x >> count, x * x >> count, 1 << count, lang.grid_size()]):
                lang.store_tile(lang.make_tile_window(out, (1,), (row, column)), value)


@everywhere
@pytest.mark.parametrize(("x", "n"), [(-2_000_000_001, 3), (77, -1), (5, 64)])
def test_indices_shift_by_any_count(where, x, n):
    counts = [0, 1, 5, 31, 32, 64, 65, 2**31 - 1, -1, -32, -(2**31)]
    out = where(shift_indices, np.array(counts, "int32"), np.zeros((len(counts), 5), "int64"), x, n)
    grid = right(200, n) + left(1, n) % 3 + 1
    assert out.tolist() == [[left(x, c), right(x, c), right(x * x, c), left(1, c), grid] for c in counts]


@everywhere
def test_shifts_place_windows_and_bound_loops(where):
    @pt.kernel(grid=2, warps=1)
    def kernel(x, out: pt.Out, n: int):
        total = lang.make_tile((64,), "int64", 0)
        for step in lang.range(1 << n):
            at = (lang.block_id() << n + 6) + (step >> 1 << step % 3)
            total += lang.load_tile(lang.make_tile_window(x, (64,), (at,))) & (1 << step) - 1
        lang.store_tile(lang.make_tile_window(out, (64,), (lang.block_id() << 6,)), total)

    x = np.random.default_rng(0).integers(0, 2**62, 4096)
    parts = [[x[2048 * block + step // 2 * 2 ** (step % 3) :][:64] % 2**step for step in range(32)] for block in (0, 1)]
    assert np.array_equal(where(kernel, x, np.empty(128, "int64"), 5), np.sum(parts, 1).ravel())


def test_a_shift_past_64_bits_is_refused():
    @pt.kernel(grid=1, warps=1, target="gfx942")
    def kernel(out: pt.Out, x: int, n: int):
        lang.store_tile(lang.make_tile_window(out, (1,)), x << n)

    assert kernel(np.empty(1, "int64"), 3, 50)[0] == 3 << 50
    with pytest.raises(pt.SpecError, match="64 bits"):
        kernel(np.empty(1, "int64"), 2**20, 50)


# ---- Packing ----


@pt.kernel(grid=1, warps=2)
def widen(codes, halves: pt.Out, again: pt.Out, dtype: pt.Const):
    nibbles = lang.unpack(load(codes, 16, 24), dtype)
    for out in halves:
        store(out, lang.cast_tile(nibbles, out.dtype))
    store(again, lang.pack(nibbles, again.dtype))


@everywhere
@pytest.mark.parametrize(("word", "dtype"), [("uint8", pt.int4), ("int32", pt.uint4)])
def test_nibbles_become_16_bit_floats_and_words_again(where, word, dtype):
    codes = np.random.default_rng(0).integers(0, 256, (16, 24 * np.dtype(word).itemsize), "uint8")
    nibbles = np.stack([codes % 16, codes // 16], -1).reshape(16, -1).astype(int)
    halves = [np.empty(nibbles.shape, half) for half in ("float16", pt.bfloat16)]
    again = np.empty_like(codes).view("uint16")
    where(widen, codes.view(word), halves, again, dtype)
    expected = np.where(nibbles > 7, nibbles - 16, nibbles) if dtype == pt.int4 else nibbles
    assert all(np.array_equal(out.astype(int), expected) for out in halves)
    assert again.tobytes() == codes.tobytes()
    assert np.array_equal(lang.unpack(codes.view(word), dtype).astype(int), expected)


@everywhere
def test_neighbours_in_other_threads_are_packed_too(where):
    @pt.kernel(grid=1, warps=2)
    def kernel(x, rows: pt.Out, columns: pt.Out):
        tile = load(x, 16, 32) > 0
        store(rows, lang.pack(tile, "uint8"))
        store(columns, lang.pack(tile.T, "uint8"))

    x = np.random.default_rng(0).standard_normal((16, 32), "float32")
    rows, columns = where(kernel, x, np.empty((16, 4), "uint8"), np.empty((32, 2), "uint8"))
    assert np.array_equal(rows, np.packbits(x > 0, 1, "little"))
    assert np.array_equal(columns, np.packbits(x.T > 0, 1, "little"))


@pytest.mark.parametrize("target", SEVEN)
def test_unpacked_weights_reach_a_product_without_lds(target):
    @pt.kernel(grid=1, warps=2, target=target)
    def kernel(a, codes, out: pt.Out):
        gemm = lang.BlockGemm((32, 32, 32), a.dtype)
        window = lang.make_tile_window(codes, (32, 16), None, lang.make_packed_distribution(gemm.b_distribution, 2))
        b = lang.redistribute(lang.unpack(lang.load_tile(window), pt.uint4), gemm.b_distribution)
        c = gemm.zeros()
        gemm(c, lang.make_tile_window(a, (32, 32)), lang.cast_tile(b, a.dtype))
        store(out, c)

    codes = np.random.default_rng(0).integers(0, 256, (32, 16), "uint8")
    arguments = np.eye(32, dtype="float16"), codes, np.empty((32, 32), "float32")
    assert np.array_equal(kernel(*arguments, mode="sim").T, np.stack([codes % 16, codes // 16], -1).reshape(32, 32))
    assert " 0 bytes of LDS" in kernel.plan(*arguments).ir


# ---- Random numbers ----


@everywhere
def test_every_kind_of_seed_and_counter(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(seeds, out: pt.Out, seed: int, start: int):
        (at,) = lang.tile_coordinates(lang.make_tile_window(out, (512,)))
        far = lang.cast_tile(at, "int64") + start * 2**20
        from_memory = lang.reduce(load(seeds, 1), "max")
        draws = [(2**64 - 5, at), (seed, at + start), (from_memory, far), (at // 3, 7), (seed, start)]
        for row, (key, counters) in enumerate(draws):
            lang.store_tile(lang.make_tile_window(out, (512,), (row, 0)), lang.random(key, counters))

    out = where(kernel, np.array([2**63 + 9], "uint64"), np.empty((5, 512), "uint32"), -3, 123_457)
    draws = [
        [(2**64 - 5, n), (-3, n + 123_457), (2**63 + 9, n + 123_457 * 2**20), (n // 3, 7), (-3, 123_457)]
        for n in range(512)
    ]
    assert out.T.tolist() == [[philox(*draw) for draw in column] for column in draws]


def test_on_plain_arrays_it_gives_the_published_answer():
    bits = lang.random(0, np.arange(4))
    assert bits.dtype == np.uint32 and bits.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_four_neighbours_take_one_run_of_philox(compiles):
    @pt.kernel(grid=8, warps=1, target="sm_90")
    def kernel(out: pt.Out, seed: int):
        window = lang.make_tile_window(out, (128,), (128 * lang.block_id(),))
        lang.store_tile(window, lang.random(seed, lang.tile_coordinates(window)[0]))

    compiles("sm_90")
    assembly = kernel.plan(np.empty(1024, "uint32"), 1).compile().assembly
    assert 10 < len(re.findall(r"\bmul\.(?:wide|hi|lo)\.[us](?:32|64)", assembly)) < 40  # a run has 20 products


@everywhere
def test_an_epilogue_and_its_reference_agree_on_bits(where):
    def scramble(c, seed, codes):
        row, column = lang.tile_coordinates(c)
        keep = lang.random(seed, row * 1000 + column) >= 2**31
        exponent = lang.bitcast(c, "int32") >> 23 & 255
        swapped = lang.pack(
            lang.cast_tile(15 - lang.unpack(lang.cast_tile(codes, "uint8"), pt.uint4), pt.uint4), "uint8"
        )
        half = lang.bitcast(lang.cast_tile(c, "float16"), "uint16")
        return lang.where(keep, exponent + swapped + half, lang.mul_hi(row * 0x7FFFFFF1, column << 8))

    rng = np.random.default_rng(0)
    a, b = rng.integers(1, 9, (20, 16)).astype("float16"), rng.integers(1, 9, (16, 24)).astype("float16")
    given = {"seed": np.array([2**60 + 1], "uint64"), "codes": np.arange(200, 224, dtype="uint8")}
    c, (row, column) = (a @ b).astype("float32"), np.indices((20, 24), "int32")
    keep = np.vectorize(lambda n: philox(2**60 + 1, int(n)) >= 2**31)(row * 1000 + column)
    kept = np.frexp(c)[1] + 126 + (255 - given["codes"]) + c.astype("float16").view("uint16")
    expected = np.where(keep, kept, (row * np.int32(0x7FFFFFF1)).astype("int64") * column * 256 >> 32)
    gemm = Gemm(epilogue=scramble, out_dtype="float32")
    assert np.array_equal(where(gemm, a, b, **given), expected)
    assert np.array_equal(gemm.reference(a, b, **given), expected)


# ---- The sine and the cosine ----


@everywhere
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_sine_and_cosine_of_any_angle(where, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = 2.0 ** np.concatenate([rng.uniform(-30, 32, 3000), rng.uniform(0, limits.maxexp - 1e-3, 3000)])
    near_zeros = np.pi / 2 * rng.integers(1, 2**19, 2000)
    x = np.concatenate([[-0.0, 0.0, math.inf, math.nan, limits.max], sizes, -near_zeros]).astype(dtype)
    for function, exact in (lang.sin, math.sin), (lang.cos, math.cos):
        expected = np.array([exact(angle) if math.isfinite(angle) else math.nan for angle in x.tolist()])
        got = elementwise(where, function, x)
        np.testing.assert_allclose(got, expected, rtol=2 * limits.eps, atol=2.0**-70)
        assert np.array_equal(np.signbit(got[:2]), np.signbit(expected[:2]))


# ---- Assembly ----

COUNT = {"amd": "v_bcnt_u32_b32 %0, %1, 0", "nvidia": "popc.b32 %0, %1;"}
DISTANCE = {"amd": "v_sad_u32 %0, %1, %2, 0", "nvidia": "sad.u32 %0, %1, %2, 0;"}
FRACTION = {
    "amd": "v_fract_f32 %0, %1",
    "nvidia": "{\n\t.reg .f32 t;\n\tcvt.rmi.f32.f32 t, %1;\n\tsub.f32 %0, %1, t;\n}",
}


def with_assembly(x):
    count = lang.inline_asm(COUNT, np.bitwise_count, x, dtype="uint32")
    distance = lang.inline_asm(DISTANCE, lambda a, b: abs(a.astype(int) - b), count, 9, dtype="int32")
    return lang.inline_asm(FRACTION, lambda x: x % 1, distance / 8, dtype="float32")


@everywhere
def test_assembly_and_its_meaning(where):
    x = np.random.default_rng(0).integers(0, 2**32, 300, "uint32")
    expected = [abs(value.bit_count() - 9) % 8 / 8 for value in x.tolist()]
    assert elementwise(where, with_assembly, x, "float32").tolist() == expected
    assert pt.ops.Permute((0,), elementwise=with_assembly, out_dtype="float32").reference(x).tolist() == expected


def source_with(texts, target):
    @pt.kernel(grid=1, warps=1, target=target)
    def kernel(x, out: pt.Out):
        store(out, lang.inline_asm(texts, np.copy, load(x, 64), dtype="int32"))

    return kernel.plan(np.ones(64, "int32"), np.ones(64, "int32"))


def test_an_architectures_text_comes_before_its_vendors():
    texts = {"amd": "v_mov_b32 %0, %1", "gfx950": "v_or_b32 %0, 0, %1"}
    assert "v_or_b32" in source_with(texts, "gfx950").source and "v_or_b32" not in source_with(texts, "gfx942").source
    with pytest.raises(pt.SpecError, match=r"test_bits.py:\d+: .* texts for amd, gfx950, but none for sm_90"):
        source_with(texts, "sm_90")


@pytest.mark.parametrize(("target", "move"), [("gfx942", "v_mov_b32 %0, %1 ;"), ("sm_90", "mov.b32 %0, %1; //")])
def test_the_text_stays_text(target, move, compiles):
    compiles(target)
    remark = '"); no_such_function(); ("\\" ??/ */ ${x} %laneid ' + "long " * 40 + "\\"
    plan = source_with({target: f"{move} {remark}\n"}, target)
    [literal] = re.findall(r'asm\("([^"\n]*no_such_function[^"\n]*)"\n', plan.source)
    assert literal.encode().decode("unicode_escape") == f"{move} {remark}\n".replace("%l", "%%l")
    assert plan.compile().binary


@pytest.mark.parametrize("target", SEVEN)
def test_all_of_it_compiles(target, compiles):
    @pt.kernel(grid=1, warps=1, target=target)
    def kernel(x, out: pt.Out, n: int):
        x = load(x, 64)
        bits = lang.random(n << 3, lang.mul_hi(x, x) >> (n >> n))
        nibbles = lang.unpack(bits, pt.int4)
        halves = lang.cast_tile(nibbles, "float16") + lang.cast_tile(nibbles, pt.bfloat16)
        codes = lang.pack(lang.cast_tile(halves, pt.float4_e2m1fn), "float32")
        move = {"amd": "v_mov_b32 %0, %1", "nvidia": "mov.b16 %0, %1;"}
        moved = lang.inline_asm(move, np.copy, lang.cast_tile(codes, "float16"), dtype="float16")
        store(out, lang.sin(moved) + lang.cos(lang.bitcast(x, "float64")) + with_assembly(bits))

    compiles(target)
    compiled = kernel.plan(np.ones(64, "int64"), np.ones(64, pt.float8_e8m0fnu), 1).compile()
    assert compiled.resources.spills == 0 and not re.search(r"\.local|scratch_store", compiled.assembly)


MISTAKES = {
    "but float32 has 32 and int16 has 16": lambda x: lang.bitcast(x, "int16"),
    "cast it back first": lambda x: lang.pack(lang.cast_tile(x, pt.uint4) + 1, "uint8"),
    "Use lang.pack": lambda x: lang.unpack(x, "int64"),
    "a scalar has none": lambda x: lang.unpack(lang.reduce(x, "sum"), "int8"),
    "no multiple": lambda x: lang.pack(lang.make_tile((4, 6), pt.int4, 0), "int32"),
    "no thread holds whole runs of 8": lambda x: lang.make_packed_distribution(x.distribution, 8),
    "integers of one sign, not float32": lambda x: lang.mul_hi(x, x),
    "not int32 and uint32": lambda x: lang.mul_hi(lang.cast_tile(x, "int32"), lang.cast_tile(x, "uint32")),
    "the seed of lang.random must be of an integer type": lambda x: lang.random(0.5, 1),
    "the counters of lang.random must be of an integer type": lambda x: lang.random(1, x),
    "must fit in 64 bits": lambda x: lang.random(2**64, 1),
    "text for 'cuda', which is none of": lambda x: lang.inline_asm({"cuda": "%0"}, abs, x, dtype="int32"),
    "give a dict": lambda x: lang.inline_asm("v_mov_b32 %0, %1", abs, x, dtype="int32"),
    "must name the result as %0": lambda x: lang.inline_asm({"amd": "v_add_f32 %0, %1, %2"}, abs, x, dtype="int32"),
    "printable ASCII": lambda x: lang.inline_asm({"amd": "%0\0"}, abs, x, dtype="int32"),
    "a number for each element": lambda x: lang.inline_asm(FRACTION, np.sum, x, dtype="float32"),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_explained_at_its_line(message, mistake):
    with pytest.raises(pt.SpecError, match=f"^test_bits.py:{mistake.__code__.co_firstlineno}: .*{message}"):
        elementwise(Where("gfx942"), mistake, np.ones(256, "float32"))
