"""Convolutions and contractions on copies of arrays that TMA and wide accesses cannot reach."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import Gemm
from tests.ops.test_conv import Problem, each_direction, spaced
from tests.support import assert_product, normal, on

REALIGN = pt.TileGemmTraits(realign=True)
everywhere = on("sm_90", "gfx942")

CONVOLUTIONS = {
    "channels first": {"n": 2, "c": 24, "k": 40, "size": (7, 6), "taps": (3, 3), "padding": 1, "arrange": np.asarray},
    "strided": {
        "n": 2,
        "c": 19,
        "k": 21,
        "size": (9, 8),
        "taps": (3, 3),
        "stride": 2,
        "padding": 1,
        "arrange": np.asarray,
    },
    "groups": {"n": 2, "c": 36, "k": 42, "size": (11,), "taps": (3,), "padding": 2, "dilation": 2, "groups": 2},
    "stem": {"n": 2, "c": 3, "k": 20, "size": (12, 13), "taps": (5, 7), "stride": 2, "padding": 3},
    "patches": {"n": 2, "c": 3, "k": 20, "size": (8, 13), "taps": (4, 4), "stride": 4, "arrange": np.asarray},
    "pointwise": {"n": 3, "c": 24, "k": 16, "size": (7, 7), "taps": (1, 1), "arrange": np.asarray},
    "steps": {"n": 2, "c": 17, "k": 16, "size": (3, 4, 5), "taps": (1, 2, 3), "padding": 1, "arrange": spaced},
}


@everywhere
@each_direction
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_on_copies(where, direction, name):
    problem = Problem(**CONVOLUTIONS[name])
    problem.check(where, direction, traits=REALIGN)
    if where.target == "sm_90":
        assert "WarpSpecialized" in problem.plan(direction, traits=REALIGN, target="sm_90").name


@everywhere
def test_a_copy_of_rows_of_a_few_hundred_elements_gives_each_block_many(where):
    a, b = normal(200, 301), normal(301, 72)
    gemm = where.spec(Gemm(traits=REALIGN))
    assert_product(where(gemm, a, b), a, b)
    assert gemm.simulate(a, b).blocks < len(a) / 2


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_stores_of_phases_with_no_taps_count_against_a_channels_first_gradient(target):
    dy, w = pt.TensorSpec((17, 1016, 117, 18), "float16"), pt.TensorSpec((1016, 128, 1, 1), "float16")
    plan = pt.ops.ConvBackwardData(stride=2, target=target).plan(dy, w, input_shape=(17, 128, 233, 36))
    assert "realign" in plan.name
