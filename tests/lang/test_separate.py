"""lang.separate against brute force in NumPy, and lang.fast_division."""

import operator
import types

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.lang.trace import reference_mode
from tests.support import F32, Where, elementwise, normal, on

BLOCKS, SIZE = 8, 8
LENGTH = BLOCKS * SIZE
POSITIONS = np.arange(LENGTH, dtype=np.int32)
SIMULATOR = Where("gfx942")


def _ranges(terms, axis=1):
    def extreme(term, op):
        return lang.reduce(term, op, axis) if term.shape else term

    return [(extreme(term, "min"), extreme(term, "max")) for term in terms]


@pt.kernel(grid=1, warps=1)
def _decide(data, out: pt.Out, masks: pt.Const, note: pt.Const = None):
    """Each row of the tiles is a pair of blocks. `out[mask]` gets `never` and `always` for each."""
    pair, offset = lang.tile_coordinates(lang.make_tile((BLOCKS * BLOCKS, SIZE)))
    queries, keys = pair // BLOCKS * SIZE + offset, pair % BLOCKS * SIZE + offset
    for number, mask in enumerate(masks):
        parts = lang.separate(lambda q, k, mask=mask: mask(lang, data, q, k), (queries,), (keys,))
        if note:
            note(parts)
        for row, proof in enumerate(parts.decide(_ranges(parts.first_terms), _ranges(parts.second_terms))):
            lang.store_tile(lang.make_tile_window(out, (BLOCKS * BLOCKS,), (number, row, 0)), proof)


def _cast(x, dtype):
    x = np.asarray(x)
    if np.dtype(dtype).kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    whole = np.nan_to_num(np.rint(x)) if x.dtype.kind == "f" else x
    return np.vectorize(lambda value: min(max(int(value), limits.min), limits.max), otypes=[dtype])(whole)


# Each mask takes either this or `lang` as `m`.
NUMPY = types.SimpleNamespace(
    cast_tile=_cast, **{name: getattr(np, name) for name in ("where", "minimum", "maximum", "floor", "rint")}
)


def _brute_force(mask, data):
    with np.errstate(all="ignore"):
        values = np.broadcast_to(mask(NUMPY, data, *np.meshgrid(POSITIONS, POSITIONS, indexing="ij")), (LENGTH, LENGTH))
    blocks = (values != 0).reshape(BLOCKS, SIZE, BLOCKS, SIZE)
    return np.array([~blocks.any((1, 3)), blocks.all((1, 3))]).reshape(2, -1)


def _proofs(where, masks, data, note=None):
    return where(_decide, data, np.empty((len(masks), 2, BLOCKS * BLOCKS), bool), tuple(masks), note)


DOCUMENTS = np.repeat([3, 4, 9, 10], [19, 5, 27, 13])
DATA = [
    DOCUMENTS.astype(np.int32),
    DOCUMENTS.astype(np.int64) + 2**62,
    np.array([21, 12], np.int32),
    (POSITIONS * 0.13).astype(F32),
    POSITIONS < 43,
    np.random.default_rng(0).random((LENGTH, LENGTH)) < 0.5,
    DOCUMENTS.astype(np.uint64) * 2**60,
]
IDS, WIDE_IDS, WIDTHS, TIMES, IS_REAL, DENSE, UNSIGNED_IDS = range(len(DATA))


def _in_place(m, data, q, k):
    before = q - k
    q += 20
    k *= 2
    before -= 3
    return (before >= 0) | (q < k)


TIGHT = {
    "causal": lambda m, d, q, k: q >= k,
    "window": lambda m, d, q, k: abs(q - k) < d[WIDTHS][1],
    "causal window": lambda m, d, q, k: (q >= k) & (q - k <= 20),
    "prefix": lambda m, d, q, k: (k < d[WIDTHS][0]) | (q >= k),
    "documents": lambda m, d, q, k: (q >= k) & (d[IDS][q] == d[IDS][k]),
    "int64 documents": lambda m, d, q, k: d[WIDE_IDS][q] == d[WIDE_IDS][k],
    "uint64 documents": lambda m, d, q, k: d[UNSIGNED_IDS][q] > d[UNSIGNED_IDS][k],
    "sinks and window": lambda m, d, q, k: (q >= k) & ((k < 4) | (q - k < 24)),
    "blocks": lambda m, d, q, k: q // 16 == k // 16,
    "bands": lambda m, d, q, k: (q - k) // 20 == 1,
    "stripes": lambda m, d, q, k: (q - k) % 64 < 30,
    "shifted": lambda m, d, q, k: (q - k) >> 4 != 0,
    "where": lambda m, d, q, k: m.where(q < 32, q >= k, k < 40),
    "negated": lambda m, d, q, k: ~(q < k) ^ (q < 16),
    "product of masks": lambda m, d, q, k: (q >= k) * (k >= 8) & (q < 48),
    "times": lambda m, d, q, k: d[TIMES][q] - d[TIMES][k] < 2.5,
    "fraction": lambda m, d, q, k: m.floor((q - k) / 24) == 0,
    "square": lambda m, d, q, k: (q - k) * (q - k) < d[WIDTHS][0] * d[WIDTHS][0],
    "never a negative square": lambda m, d, q, k: (q - k) ** 2 < 0,
    "padding": lambda m, d, q, k: d[IS_REAL][q] & d[IS_REAL][k],
    "keys alone": lambda m, d, q, k: k // 24,
    "neither side": lambda m, d, q, k: d[WIDTHS][0] > 5,
    "true": lambda m, d, q, k: True,
    "zero": lambda m, d, q, k: 0.0,
}


@on("gfx942")
def test_the_common_masks_are_decided_wherever_they_can_be(where):
    def note(parts):
        assert not parts.is_opaque

    for (name, mask), proofs in zip(TIGHT.items(), _proofs(where, TIGHT.values(), DATA, note)):
        assert np.array_equal(proofs, _brute_force(mask, DATA)), name


def test_a_term_has_the_value_from_before_an_update_in_place():
    masks = [_in_place, lambda m, d, q, k: (q - k - 3 >= 0) | (q + 20 < k * 2), TIGHT["causal"]]
    updated, plain, later = _proofs(SIMULATOR, masks, DATA)
    assert plain.any() and np.array_equal(updated, plain)
    assert np.array_equal(later, _brute_force(TIGHT["causal"], DATA))


def test_the_rest_of_an_opaque_mask_still_decides():
    def note(parts):
        assert parts.is_opaque

    ((never, always),) = _proofs(SIMULATOR, [lambda m, d, q, k: (q >= k) & d[DENSE][q, k]], DATA, note)
    assert np.array_equal(never, _brute_force(TIGHT["causal"], DATA)[0]) and not always.any()


def _looped(m, data, q, k):
    """One loop, in which the sides never meet."""
    for _ in lang.range(lang.to_index(data[WIDTHS][1])):
        q += 2
        k += 1
    return q >= k


def test_a_loop_that_keeps_the_sides_apart_is_exact():
    (proofs,) = _proofs(SIMULATOR, [_looped], DATA)
    assert np.array_equal(proofs, _brute_force(lambda m, d, q, k: q + 12 >= k, DATA))


# ---- What the parts say ----


def _trace(body):
    @pt.kernel(grid=2, warps=1, target="gfx942")
    def traced(data, out: pt.Out):
        body(data)
        lang.scatter(out, 0, lang.block_id())

    return traced(DATA, np.empty(2, np.int32), mode="sim")


def _positions(shape):
    return lang.tile_coordinates(lang.make_tile(shape))[-1] if shape else lang.cast_tile(3, "int32")


def _meeting_in_later_round(data, head, q, k):
    seen, carried = +q, +q
    for _ in lang.range(lang.to_index(data[WIDTHS][1])):
        seen.assign(carried)
        carried.assign(k)
    return seen > 0


def _branching(data, head, q, k):
    with lang.when(head > 0):
        k += 1
    return k > 5


@pytest.mark.parametrize(
    ("predicate", "counts", "is_opaque", "used"),
    [
        (lambda d, h, q, k: (q >= k) & (q - k < 9), (1, 1), False, (False, True, True)),
        (lambda d, h, q, k: (q >= k) & (d[IDS][q] == d[IDS][k]), (2, 2), False, (False, True, True)),
        (lambda d, h, q, k: abs(q - k) < d[WIDTHS][h], (2, 1), False, (True, True, True)),
        (lambda d, h, q, k: abs(q - k - lang.block_id()) < lang.block_id(), (2, 1), False, (False, True, True)),
        (lambda d, h, q, k: lang.where(q > k, lang.cast_tile(1, "float16"), 0.0), (1, 1), False, (False, True, True)),
        (lambda d, h, q, k: [q - h - k, k < 4][1], (0, 1), False, (False, False, True)),
        (lambda d, h, q, k: lang.block_id() > 0, (1, 0), False, (False, False, False)),
        (lambda d, h, q, k: True, (0, 0), False, (False, False, False)),
        (lambda d, h, q, k: d[DENSE][q, k], (0, 0), True, (False, True, True)),
        (lambda d, h, q, k: lang.gather(d[IDS], q - k, fill=7) > 3, (0, 0), True, (False, True, True)),
        (lambda d, h, q, k: lang.random(1, q * 64 + k) % 2, (0, 0), True, (False, True, True)),
        (_meeting_in_later_round, (0, 0), True, (False, True, True)),
        (_branching, (0, 0), True, (True, False, True)),
    ],
)
def test_the_parts_do_not_depend_on_the_shape(predicate, counts, is_opaque, used):
    def body(data):
        for shape in [(), (64,), (16, 32)]:
            first, second = (_positions(()), _positions(shape)), (_positions(shape),)
            parts = lang.separate(lambda *tiles: predicate(data, *tiles), first, second)
            assert (len(parts.first_terms), len(parts.second_terms)) == counts
            assert (parts.is_opaque, parts.used) == (is_opaque, used)
            for term in parts.first_terms + parts.second_terms:
                assert term.dtype == "int64" and term.shape in ((), shape)

    _trace(body)


@on("gfx942")
def test_it_decides_in_a_loop_of_another_launch(where):
    found = []
    _proofs(SIMULATOR, [TIGHT["causal"]], DATA, lambda parts: found.append(parts))

    @pt.kernel(grid=1, warps=1)
    def walk(out: pt.Out, count: int, parts: pt.Const):
        for block in lang.range(count):
            keys = [(lang.cast_tile(8 * block, "int64"), lang.cast_tile(8 * block + 7, "int64"))]
            never, always = parts.decide([(lang.cast_tile(8, "int64"), lang.cast_tile(15, "int64"))], keys)
            assert never.shape == always.shape == ()
            lang.scatter(out, lang.where(never, 0, lang.where(always, 2, 1)), block)

    assert where(walk, np.empty(3, np.int32), 3, found[-1]).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda q: lang.separate(q, (q,), (q,)), "takes a predicate"),
        (lambda q: lang.separate(operator.ge, q, (q,)), "a tuple of tiles for each side, and got first=Tile"),
        (lambda q: lang.separate(operator.ge, (q,), (3,)), r"second=\(3,\)"),
        (lambda q: lang.separate(operator.ge, (q,), (_positions((128,)),)), r"\(64,\), \(128,\)"),
        (lambda q: lang.separate(lambda q: None, (q,), ()), "returned None"),
        (lambda q: lang.separate(lambda q: q[:, None], (q,), ()), "element by element"),
        (lambda q: lang.separate(operator.ge, (q,), (q,)).decide([], []), "each of the 1 first terms"),
        (lambda q: lang.separate(abs, (), (q,)).decide([], [(q, q)]), "two tiles of int64, and that of second term 0"),
    ],
)
def test_bad_arguments_are_refused(call, match):
    with pytest.raises(pt.SpecError, match=rf"test_separate.py:\d+: .*{match}"):
        _trace(lambda data: call(_positions((64,))))


# ---- Soundness ----

_ANY_NUMBERS = ["{} + {}", "{} - {}", "{} * {}", "-{}", "abs({})", "m.minimum({}, {})", "m.maximum({}, {})"]
_INTEGERS = ["{} // {}", "{} % {}", "{} & {}", "{} | {}", "{} ^ {}", "~{}", "{} >> 3", "{} << 2", "{} ** 2"]
_FLOATS = ["{} / {}", "m.floor({})", "m.rint({})"]
_TYPES = ["int32", "float32", "int64", "uint32", "float64"]


def _hard_values(rng, dtype):
    """Each block lies close to one value, so that ranges are narrow enough to prove something."""
    if np.dtype(dtype).kind == "f":
        limits = np.finfo(dtype)
        centres = [0.0, -0.0, 1, -3, 7.5, 2**31, limits.max, limits.min, limits.smallest_subnormal, np.inf, -np.inf]
        steps = rng.integers(0, 3, (BLOCKS, SIZE)) * rng.choice([0, -0.25], (BLOCKS, 1))
        values = (rng.choice(centres, (BLOCKS, 1)) * (1 + steps)).astype(dtype).ravel()
        values[rng.integers(LENGTH, size=2)] = np.nan, -np.nan
        return values
    limits = np.iinfo(dtype)
    centres = [0, 0, 1, 5, 40, 46340, limits.max // 2, limits.max - 2, limits.min, max(limits.min, -1), limits.min // 2]
    steps = rng.integers(0, 3, (BLOCKS, SIZE)) * rng.integers(0, 2, (BLOCKS, 1))
    return (rng.choice(np.array(centres, dtype), (BLOCKS, 1)) + steps.astype(dtype)).ravel()


def _number(rng, dtype, depth, side):
    """The text of a random expression. The operands of a function tend to be of different sides."""
    if depth == 0:
        return f"d[{_TYPES.index(dtype)}][{'qk'[side % 2]}]"
    kind = rng.random()
    if kind < 0.15:
        return f"m.cast_tile({_number(rng, rng.choice(_TYPES), depth - 1, side)}, '{dtype}')"
    if kind < 0.2:
        return f"m.cast_tile({_condition(rng, depth - 1)}, '{dtype}')"
    operands = [f"({_number(rng, dtype, depth - 1, side)})", f"({_number(rng, dtype, rng.integers(depth), side + 1)})"]
    if kind < 0.3:
        return f"m.where({_condition(rng, depth - 1)}, {operands[0]}, {operands[1]})"
    if depth > 1 and kind < 0.5:
        operands[1] = str(rng.choice([0, 1, 2, 7, 2**31 - 1]))
    return rng.choice(_ANY_NUMBERS + (_FLOATS if "float" in dtype else _INTEGERS) * 2).format(*operands)


def _condition(rng, depth):
    dtype = str(rng.choice(_TYPES))
    right = rng.choice([_number(rng, dtype, 0, rng.integers(2)), "0", "3"])
    return f"({_number(rng, dtype, depth, rng.integers(2))}) {rng.choice(['<', '<=', '>', '==', '!='])} {right}"


def _check_random_masks(where, seed, count):
    rng = np.random.default_rng(seed)
    data = [_hard_values(rng, dtype) for dtype in _TYPES]
    texts = [_condition(rng, rng.integers(1, 4)) for _ in range(count)]
    masks = [eval(f"lambda m, d, q, k: {text}") for text in texts]
    proofs = _proofs(where, masks, data)
    for text, mask, proved in zip(texts, masks, proofs):
        assert not (proved & ~_brute_force(mask, data)).any(), text
    assert proofs.any(1).mean() > 0.2


@on("gfx942")
@pytest.mark.parametrize("seed", range(6))
def test_no_proof_of_a_random_mask_is_wrong(where, seed):
    _check_random_masks(where, seed, 12)


def test_a_proof_holds_whether_or_not_a_product_is_fused():
    x = np.full(LENGTH, 1 + 2.0**-12, F32)
    data = [x, x * x]  # which is rounded down, so a fused difference is positive
    assert not _proofs(SIMULATOR, [lambda m, d, q, k: d[0][q] * d[0][q] - d[1][k] > 0], data).any()


# ---- Fast division ----


def _fast(function):
    def inside(x):
        with lang.fast_division():
            return function(x)

    return inside


@on("gfx942")
def test_fast_division_multiplies(where):
    x = normal(256, dtype=F32)
    assert np.array_equal(elementwise(where, _fast(lambda x: x / 7), x), x * F32.type(1 / 7))
    by_reciprocal = elementwise(where, lambda x: x * lang.reciprocal(x + 9), x)
    assert np.array_equal(elementwise(where, _fast(lambda x: x / (x + 9)), x), by_reciprocal)
    assert np.array_equal(elementwise(where, lambda x: _fast(abs)(x) / 7, x), abs(x) / 7)


@pytest.mark.parametrize(("divisor", "dtype"), [(0, F32), (np.inf, F32), (3e38, F32), (1e-40, F32), (7, np.float64)])
def test_fast_division_stays_exact_in_fp64_and_without_a_normal_reciprocal(divisor, dtype):
    x = normal(256, dtype=dtype)
    with np.errstate(all="ignore"):
        assert np.array_equal(elementwise(SIMULATOR, _fast(lambda x: x / divisor), x), x / divisor)


def test_fast_division_changes_nothing_in_a_reference():
    x = normal(256, dtype=np.float64)
    with reference_mode():
        assert np.array_equal(_fast(lambda x: x / 7)(x), x / 7)


def test_gradients_are_right_inside_fast_division():
    def slope(x):
        return lang.vjp(lambda x: x / 7 + 1e-25 / (x * 1e-25) + x / (x * x + 1), x)[1](1.0)[0]

    x = np.linspace(2, 4, 256)
    expected = 1 / 7 - 1 / x**2 + (1 - x * x) / (x * x + 1) ** 2
    assert np.allclose(elementwise(SIMULATOR, _fast(slope), x.astype(F32)), expected, atol=1e-6)


def test_fast_division_does_not_have_a_body_traced_again(capsys):
    def body(data):
        print("traced")
        total = lang.make_tile((64,), fill=1.0)
        with lang.fast_division():
            for _ in lang.range(data[IDS].shape[0]):
                total /= 3
        for _ in lang.range(data[IDS].shape[0]):
            with lang.fast_division():
                total /= 3

    _trace(body)
    assert capsys.readouterr().out == "traced\n"
