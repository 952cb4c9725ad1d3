import numpy as np
import pytest

from pytile.core.errors import SpecError
from pytile.layout.curve import SpaceFillingCurve


def test_curves_match_ck_tile(golden):
    for case in golden("space_filling_curve")["cases"]:
        curve = SpaceFillingCurve(case["lengths"], case["access_order"], case["scalars_per_access"], case["snake"])
        assert [list(curve.index(i)) for i in range(curve.num_access)] == case["index"], curve
        assert [list(curve.forward_step(i)) for i in range(curve.num_access - 1)] == case["forward_step"], curve


def test_a_snake_turns_round_at_the_end_of_a_row():
    curve = SpaceFillingCurve((2, 6), order=(0, 1), scalars_per_access=(1, 2))
    assert [curve.index(i) for i in range(curve.num_access)] == [(0, 0), (0, 2), (0, 4), (1, 4), (1, 2), (1, 0)]
    assert curve.forward_step(3) == (0, -2)


def test_lists_and_numpy_integers_make_the_same_curve():
    assert len({SpaceFillingCurve([np.int64(4)], [0], [2]), SpaceFillingCurve((4,), (0,), (2,))}) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: SpaceFillingCurve((4, 0), (0, 1), (1, 1)), r"lengths=\(4, 0\), but it must be a tuple of positive"),
        (lambda: SpaceFillingCurve((4, 6), (0, 0), (1, 1)), r"order=\(0, 0\) must be a permutation of \(0, 1\)"),
        (lambda: SpaceFillingCurve((4, 6), (0.0, 1.0), (1, 1)), "a tuple of axis numbers"),
        (lambda: SpaceFillingCurve((4, 6), (0, 1), (1, 4)), r"\(1, 4\) must divide lengths=\(4, 6\)"),
        (lambda: SpaceFillingCurve((4, 6), (0, 1), (1, 1), snake=1), "snake=1, but it must be True or False"),
        (lambda: SpaceFillingCurve((4,), (0,), (2,)).index(2), "access 2 is not one of its 2"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(SpecError, match=message):
        mistake()
