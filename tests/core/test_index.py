import gc
import itertools

import numpy as np
import pytest

from pytile.core import index
from pytile.core.errors import SpecError
from pytile.core.evaluation import evaluate, substitute
from pytile.core.index import INT32_MAX, Var, bounds, maximum, minimum, same, select

# Terms are printed in the order in which their variables were made.
k = Var("k", 8, 4096, multiple=8)
n = Var("n", 1, 100)
s = Var("s", -10, 10)
lane = Var("lane", 0, 63)
r = Var("r", 0, 7)
three = Var("three", 3, 3)
NAMES = {"k": k, "n": n, "s": s, "lane": lane, "r": r, "three": three, "select": select, "min": minimum, "max": maximum}


@pytest.mark.parametrize(
    ("expression", "simplified", "lo", "hi"),
    [
        ("lane + r - lane", "r", 0, 7),
        ("2 * (lane + 3) - r", "(2 * lane + -1 * r + 6)", -1, 132),
        ("(lane + 1) * n", "(n + (n * lane))", 1, 6400),
        ("s * r", "(s * r)", -70, 70),
        ("three * three + r", "(r + 9)", 9, 16),
        ("r // 8", "0", 0, 0),
        ("r % 8", "r", 0, 7),
        ("(8 * lane + r) // 32", "(lane // 4)", 0, 15),
        ("(8 * lane + r) % 32", "(8 * (lane % 4) + r)", 0, 31),
        ("(8 * lane + r) // 24", "(lane // 3)", 0, 21),
        ("(8 * lane + r) // 3", "((8 * lane + r) // 3)", 0, 170),
        ("(64 * n + lane) // 16", "(4 * n + (lane // 16))", 4, 403),
        ("(k + r) % 8", "r", 0, 7),
        ("lane // 2 // 4", "(lane // 8)", 0, 7),
        ("lane % 16 // 4", "((lane // 4) % 4)", 0, 3),
        ("lane % 16 % 4", "(lane % 4)", 0, 3),
        ("s // 4", "(s // 4)", -3, 2),
        ("s % 4", "(s % 4)", 0, 3),
        ("(8 * lane + r) // k", "((8 * lane) // k)", 0, 504),
        ("(8 * lane + r) % k", "(((8 * lane) % k) + r)", 0, 511),
        ("r // k", "0", 0, 0),
        ("r % k", "r", 0, 7),
        ("8 * lane + r < k", "((-1 * k + 8 * lane) < 0)", 0, 1),
        ("8 * lane + r < n", "((-1 * n + 8 * lane + r) < 0)", 0, 1),
        ("~(s < 0)", "((-1 * s + -1) < 0)", 0, 1),
        ("lane < 64", "1", 1, 1),
        ("~(lane < 64)", "0", 0, 0),
        ("lane == 64", "0", 0, 0),
        ("(s < 0) & (lane < 64)", "(s < 0)", 0, 1),
        ("(s < 0) | (lane < 64)", "1", 1, 1),
        ("lane & 7", "(lane % 8)", 0, 7),
        ("(8 * lane + r) ^ (n % 8 * 8)", "(8 * ((n % 8) ^ lane) + r)", 0, 511),
        ("(8 * lane + r) ^ 5", "(8 * lane + (r ^ 5))", 0, 511),
        ("min(r, 7)", "r", 0, 7),
        ("max(s, 0)", "max(s, 0)", 0, 10),
        ("select(s < 0, r, 20)", "select((s < 0), r, 20)", 0, 20),
    ],
)
def test_simplified_form_and_range(expression, simplified, lo, hi):
    value = eval(expression, NAMES)
    assert (repr(value), bounds(value)) == (simplified, (lo, hi))


@pytest.mark.parametrize("vector", [2, 3, 4, 8])
@pytest.mark.parametrize("divisor", ["constant", "run-time", "perhaps zero"])
def test_a_vector_keeps_one_base_and_one_mask(vector, divisor):
    """A padded image, indexed by (tap, channel) merged, as a convolution reads it."""
    least = 0 if divisor == "perhaps zero" else 1
    channels = 6 * vector if divisor == "constant" else Var("channels", least, multiple=vector)
    pitch, length = Var("pitch", multiple=vector), Var("length", 0, multiple=vector)
    step, element = Var("step", 0, 1000), Var("element", 0, vector - 1)

    def access(at):
        i = 32 * vector * step + vector * (lane % 4) + at
        pixel = i // channels - 2
        return pixel * pitch + i % channels, (i < length) & (pixel >= 0) & (pixel < n)

    base, mask = access(0)
    assert index.multiple_of(base) % vector == 0
    for at in (element, *range(vector)):
        offset, its_mask = access(at)
        assert same(offset, base + at)
        assert its_mask is mask


def test_a_divisor_that_splits_a_vector_keeps_the_element():
    assert r in index.variables((8 * lane + r) // n)
    assert r in index.variables((8 * lane + r) % 12 - r)


def test_division_rounds_down():
    assert [evaluate(x, {s: -7}) for x in (s // 2, s % 2, s // -2, s % -2)] == [-4, 1, 3, -1]


def test_rounding_up_to_a_known_multiple_stays_within_32_bits():
    length = Var("length", 1, INT32_MAX, multiple=8)
    assert bounds(length + 7) == (15, INT32_MAX)
    assert bounds((8 * Var("q") + r) % length)[1] <= INT32_MAX


def test_arrays_evaluate_like_ints():
    def formula(s, lane):
        return select((s < 0) & (lane != 3), maximum(s * lane, -20) // 3, (lane ^ 5) % 7)

    rows, columns = np.arange(-10, 11), np.arange(64)
    expected = [[formula(int(a), int(b)) for b in columns] for a in rows]
    assert evaluate(formula(s, lane), {s: rows[:, None], lane: columns}).tolist() == expected


def test_substitution_is_simultaneous_and_simplifies():
    assert substitute(n - 2 * lane, {n: lane + 1, lane: r}) is lane + 1 - 2 * r
    assert substitute(lane // 8, {lane: 8 * (n % 8) + r}) is n % 8
    assert substitute(lane * n, {lane: np.int8(50), n: np.int8(50)}) == 2500


def test_equal_structure_is_one_object_but_equal_names_are_not():
    assert (lane + r) // 3 is (r + lane) // 3
    assert Var("lane", 0, 63) // 3 is not lane // 3


def test_interning_survives_the_reuse_of_addresses():
    for hi in range(1, 200):
        assert bounds(Var("x", 0, hi) * n + 1) == (1, 100 * hi + 1)
        gc.collect(0)


def test_an_int_that_hashes_like_an_expression_is_another_key():
    x = Var("x", 0, 2**62)
    assert [repr(x // n), repr(hash(x) // n), repr(x // n)] == ["(x // n)", f"({hash(x)} // n)", "(x // n)"]


@pytest.mark.parametrize("one", [True, np.True_, np.int64(1), index.Truth(1)], ids=repr)
def test_constants_become_plain_ints(one):
    x = Var("x", -5, 5)
    for call in (select(x < 0, one, x), minimum(x, one), x ^ one, x | one):
        assert [type(arg) for arg in call.args if not isinstance(arg, index.Expr)] == [int]


def test_decided_comparisons_leave_a_mask_boolean():
    mask, true = np.array([True, False]), lane < 64
    for conditions in itertools.permutations([mask, true, True]):
        assert np.arange(2)[index.all_of(conditions)].tolist() == [0]
    assert (~(~true | mask)).tolist() == [False, True]
    assert ~index.all_of([]) == 0


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: 1 if lane < 3 else 2, "cannot branch on it; write `with lang.when"),
        (lambda: range(lane), "lang.range"),
        (lambda: lane * 0.5, "meets the float 0.5"),
        (lambda: ~lane, "lane is not one"),
        (lambda: lane // 0, "lane is divided by zero"),
        (lambda: lane % 0, "lane is divided by zero"),
        (lambda: select(lane < 3, 0.5, 1), r"not float \(0.5\)"),
        (lambda: index.as_index("3", "the origin"), "the origin must be an int"),
    ],
)
def test_mistakes_are_refused_at_the_authors_line(mistake, advice):
    with pytest.raises(SpecError, match=f"^test_index.py:{mistake.__code__.co_firstlineno}: .*{advice}"):
        mistake()
