import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytile.core.errors import SpecError
from pytile.core.evaluation import evaluate
from pytile.core.index import Var
from pytile.layout.distribution import is_first_copy, make_raked_distribution, make_tile_distribution, sliced, slot_of

PATTERNS = ("thread_raked", "warp_raked", "block_raked")
EXAMPLE = make_tile_distribution([[2, 2, 2], [2, 2]], [[(1, 1)], [(1, 2), (2, 0)]], [(1, 0), (2, 1)])


@st.composite
def distributions(draw):
    """Any two-dimensional encoding with a few small factors."""
    rs, *hs = (draw(st.lists(st.integers(1, 3), min_size=least, max_size=least + 2)) for least in (0, 1, 1))
    names = [(major, minor) for major, sizes in enumerate([rs, *hs]) for minor in range(len(sizes))]
    warp, lane, slot = [], [], []
    for name in draw(st.permutations(names)):
        [warp, lane, slot, slot][draw(st.integers(0, 3 if name[0] else 1))].append(name)
    return make_tile_distribution(hs, [warp, lane], slot, rs)


def check_first_copies_cover_the_tile_once(distribution):
    threads = (distribution.warps, distribution.lanes)
    first = np.broadcast_to(is_first_copy(distribution, *np.indices(threads)), threads).astype(bool)
    counts = np.zeros(distribution.lengths, int)
    np.add.at(counts, tuple(distribution.table()[first].T), 1)
    assert (counts == 1).all()


def test_encodings_match_ck_tile(golden):
    for case in golden("tile_distributions")["cases"]:
        ps = [list(zip(*names)) for names in zip(case["Ps2RHs_major"], case["Ps2RHs_minor"])]
        ys = list(zip(case["Ys2RHs_major"], case["Ys2RHs_minor"]))
        distribution = make_tile_distribution(case["Hs"], ps, ys, case["Rs"])
        assert list(distribution.lengths) == case["x_lengths"], case["name"]
        assert distribution.table().tolist() == case["x"], case["name"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_raked_patterns_match_ck_tile(golden, pattern):
    [case] = [case for case in golden("tile_distributions")["cases"] if case["name"].startswith(pattern)]
    assert make_raked_distribution((64, 32), 4, 64, 4, pattern).table().tolist() == case["x"]


def test_the_worked_example():
    assert (EXAMPLE.lengths, EXAMPLE.warps, EXAMPLE.lanes, EXAMPLE.slots) == ((8, 4), 2, 4, 4)
    assert [EXAMPLE.coordinates(1, 3, slot) for slot in range(4)] == [(3, 2), (3, 3), (7, 2), (7, 3)]
    assert EXAMPLE.transposed().coordinates(1, 3, 2) == (2, 7)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_raked_patterns_follow_ck_tiles_formulas_on_192_rows_and_3_warps(pattern):
    warp, lane, i, v = np.indices((3, 64, 4, 8))
    r = lane // 4
    row = {
        "thread_raked": (warp * 16 + r) * 4 + i,
        "warp_raked": (warp * 4 + i) * 16 + r,
        "block_raked": (i * 3 + warp) * 16 + r,
    }
    expected = np.stack([row[pattern], lane % 4 * 8 + v], -1).reshape(3, 64, 32, 2)
    np.testing.assert_array_equal(make_raked_distribution((192, 32), 3, 64, 8, pattern).table(), expected)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("lengths", [(192, 32), (128, 96), (1, 1), (1, 1024), (7, 5), (2, 8), (48, 1), (16, 24)])
def test_raking_covers_any_size(lengths, pattern):
    for warps, lanes, vector in [(1, 32, 1), (3, 64, 8), (4, 64, 8), (8, 32, 16), (6, 32, 3)]:
        distribution = make_raked_distribution(lengths, warps, lanes, vector, pattern)
        assert (distribution.lengths, distribution.warps, distribution.lanes) == (lengths, warps, lanes)
        check_first_copies_cover_the_tile_once(distribution)


def test_the_vector_narrows_to_keep_threads_busy():
    assert make_raked_distribution((16, 32), 4, 64, 8).table()[0, 1].tolist() == [[0, 2], [0, 3]]


def test_equal_maps_are_equal_however_they_are_factored():
    whole = make_tile_distribution([[4, 6]], [[(1, 0)]], [(1, 1)])
    assert len({whole, make_tile_distribution([[2, 2, 1, 2, 3]], [[(1, 0), (1, 1)]], [(1, 3), (1, 4)])}) == 1
    assert whole != make_tile_distribution([[4, 2, 3]], [[(1, 0)]], [(1, 2), (1, 1)])


@given(distributions())
def test_each_element_has_one_first_copy_and_one_slot(distribution):
    check_first_copies_cover_the_tile_once(distribution)
    assert np.all(slot_of(distribution, np.moveaxis(distribution.table(), -1, 0)) == np.arange(distribution.slots))


@given(distributions())
def test_traced_coordinates_match_the_table(distribution):
    table = distribution.table()
    ids = [Var("id", 0, count - 1) for count in table.shape[:3]]
    values = dict(zip(ids, np.indices(table.shape[:3])))
    for axis, coordinate in enumerate(distribution.coordinates(*ids)):
        assert np.all(evaluate(coordinate, values) == table[..., axis])


@given(distributions())
def test_slices_stay_in_their_threads(distribution):
    table = distribution.table()
    assert sliced(distribution, distribution.lengths) == distribution
    for box in itertools.product(
        *([n for n in range(1, whole + 1) if whole % n == 0] for whole in distribution.lengths)
    ):
        if (part := sliced(distribution, box)) is None:
            continue
        check_first_copies_cover_the_tile_once(part)
        assert part.slots * math.prod(distribution.lengths) == distribution.slots * math.prod(box)
        for corner in itertools.product(*(range(0, whole, n) for whole, n in zip(distribution.lengths, box))):
            wanted = part.table() + corner
            slots = np.broadcast_to(slot_of(distribution, wanted[0, 0].T), part.slots)
            assert (table[:, :, slots] == wanted).all()


def test_a_slice_must_reach_every_thread():
    assert sliced(EXAMPLE, (4, 4)).table()[1, 3].tolist() == [[3, 2], [3, 3]]
    assert [sliced(EXAMPLE, box) for box in ((2, 4), (8, 2), (6, 4), (16, 4))] == [None] * 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make_tile_distribution([[2]], [], [(1, 0)]), "ps has 0 entries"),
        (lambda: make_tile_distribution([[2]], [[(1, 0)]], [(2, 0)]), r"the factor \(2, 0\) does not exist"),
        (lambda: make_tile_distribution([[2, 4]], [[(1, 0)]], []), r"\(1, 1\) of size 4 is used 0 times"),
        (lambda: make_tile_distribution([[2]], [[(1, 0)]], [(1, 0)]), "used 2 times"),
        (lambda: make_tile_distribution([[0]], [[(1, 0)]], []), "has size 0; each must be 1 or more"),
        (lambda: make_tile_distribution([[2]], [[(1, 0)]], [(0, 0)], [2]), "only ps can replicate"),
        (lambda: make_raked_distribution((8, 8), 1, 32, 4, "raked"), "thread_raked.*'raked'"),
        (lambda: make_raked_distribution((8,), 1, 32, 4), "needs two lengths"),
        (lambda: make_raked_distribution((8, 8), 1, 32, 0), "vector=0; each must be a positive int"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(SpecError, match=message):
        mistake()
