import pickle
import threading

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F32, normal


@pt.kernel(
    grid=lambda x, tile: (lang.ceil_div(x.shape[0], tile[0]), lang.ceil_div(x.shape[1], tile[1])),
    warps=1,
    makes={"out": "x"},
    tune={"tile": [(4, 64), [16, 32]]},
    reference=lambda x, alpha: alpha * x,
)
def scale(x, out: pt.Out, alpha=2.0, tile: pt.Const = (8, 64)):
    origin = tile[0] * lang.block_id(0), tile[1] * lang.block_id(1)
    values = lang.load_tile(lang.make_tile_window(x, tile, origin))
    lang.store_tile(lang.make_tile_window(out, tile, origin), values * alpha)


X = normal(21, 72, dtype=F32)
PINNED = scale.replace(constants={"tile": [16, 32]})


def test_a_call_overrides_the_specs_constants_which_override_the_default():
    assert scale.plan(X).grid == (3, 2, 1)
    assert PINNED.plan(X).grid == PINNED.plan(X, tile=None).grid == (2, 3, 1)
    assert PINNED.plan(X, tile=(4, 64)).grid == (6, 2, 1)
    assert np.array_equal(PINNED(X), 2 * X)


def test_a_tuned_constant_without_a_default_takes_its_first_candidate():
    @pt.kernel(grid=lambda rows: rows, warps=1, tune={"rows": range(3, 6)})
    def fill(out: pt.Out, rows: pt.Const):
        lang.store_tile(lang.make_tile_window(out, (1, 64), (lang.block_id(), 0)), 1)

    assert fill.plan(X).grid == (3, 1, 1)


def test_constants_count_in_equality_and_survive_a_pickle():
    same = scale.replace(constants={"tile": (16, 32)})
    assert scale != PINNED == same == pickle.loads(pickle.dumps(PINNED)) and hash(PINNED) == hash(same)
    assert PINNED.constants == {"tile": (16, 32)} and "constants={'tile': (16, 32)}" in repr(PINNED)


def test_the_reference_gets_what_it_names_in_wide_types():
    seen = {}

    def reference(parts, ids, flags, total, made, gain, first, rows, extra="own"):
        seen.update(locals())
        return total + gain * sum(parts)[ids], None

    @pt.kernel(grid=1, warps=1, makes={"made": "ids"}, reference=reference)
    def mixed(parts, ids, flags, total: pt.InOut, made: pt.Out, gain, first: int, rows: pt.Const = 8):
        pass

    ids, total = np.array([2, 0], np.int8), np.ones(2, np.float16)
    result, unchecked = mixed.reference([X[0], X[1]], ids, ids > 0, total, gain=3, first=-1)
    assert np.array_equal(result, 1 + 3 * X[:2].astype(float).sum(0)[[2, 0]]) and unchecked is None
    assert [seen[name].dtype for name in ("ids", "flags", "total", "made")] == ["int32", "bool", "float64", "int32"]
    assert (seen["first"], seen["rows"], seen["extra"]) == (-1, 8, "own")
    assert np.array_equal(scale.reference(X), 2 * X)


def test_integers_mean_in_a_reference_what_they_do_in_the_kernel():
    def computed(function, x):
        return scale.replace(reference=function).reference(x).tolist()

    assert computed(lambda x: x @ x.T, np.full((2, 2), 100, np.int8)) == [[20000] * 2] * 2
    assert computed(lambda x: (x & 15) - 8, np.array([0xF1], np.uint8)) == [-7]
    assert computed(lambda x: x * 4 >> 2, np.array([2**31 + 1], np.uint32)) == [1]
    assert computed(lambda x: x + 1, np.array([2**62], np.int64)) == [2**62 + 1]
    assert computed(lambda x: x.cumsum(), np.array([2**30] * 2, np.int32)) == [2**30, 2**31]


def test_calls_watch_neither_the_reference_nor_the_candidates(recwarn):
    lock = threading.Lock()  # which cannot be watched
    bare, full = scale.replace(tune=None, reference=None), PINNED.replace(reference=lambda x: lock and x)
    for spec in (bare, full, bare, full):
        spec(X)
    assert not recwarn and full._memo.state.captures.watches.cost == bare._memo.state.captures.watches.cost


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tune": [4, 8]}, "must be a dict of lists"),
        ({"tune": {"tile": []}}, "a list of one or more"),
        ({"tune": {"tile": [{}]}}, "must be hashable"),
        ({"tune": {"alpha": [1]}}, "tune names 'alpha', which is no parameter marked Const"),
        ({"constants": {"tiles": 1}}, "constants names 'tiles'"),
        ({"tolerance": -1}, "tolerance=-1, but"),
        ({"reference": 3}, "must be a function"),
        ({"reference": lambda y: y}, "asks for 'y'; it may name any of x, out, alpha, tile"),
        ({"reference": np.exp}, "may name any of"),
        ({"reference": None}, "scale has no reference; give"),
        ({"reference": lambda x: None}, "returns 0 of the arrays"),
        ({"reference": lambda x: (x, x)}, "returns 2 of the arrays"),
        ({"reference": lambda x: x.T}, r"the shape \(72, 21\) for out, which has \(21, 72\)"),
        ({"reference": lambda x: {"out": x}}, "gives a dict"),
    ],
)
def test_refusals(changes, reason):
    with pytest.raises(pt.SpecError, match=reason):
        scale.replace(**changes).reference(X)
