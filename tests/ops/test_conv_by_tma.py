"""Convolutions whose channels are no multiples of a box, which Hopper's pipeline pads."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.ops.test_conv import Problem, each_direction
from tests.support import assert_close, on_hopper

PROBLEMS = {
    "72 to 40": (2, 72, 40, (6, 5), (3, 2), 1, 1),
    "8 to 24, 1-D": (3, 8, 24, (30,), (4,), 1, 3, 2),
    "1x1, stride 2": (2, 200, 88, (5, 5), (1, 1), 2),
    "3-D, stride 2": (1, 24, 8, (5, 4, 6), (4, 4, 4), 2, 1),
}


@on_hopper
@each_direction
@pytest.mark.parametrize("name", PROBLEMS)
def test_any_multiple_of_8_channels_is_fed_by_tma(where, direction, name):
    problem = Problem(*PROBLEMS[name])
    plan = problem.plan(direction, direct=False, target="sm_90")
    assert isinstance(plan.spec.pipeline, pt.GemmPipelineWarpSpecialized)
    problem.check(where, direction, direct=False)


@on_hopper
@each_direction
@pytest.mark.parametrize("groups", [1, 2])
def test_padding_meets_no_other_taps_or_groups_nan(where, direction, groups):
    problem = Problem(2, 48 * groups, 80 * groups, (6, 6), (3, 3), groups=groups)
    problem.x[0, -48, 2, 3] = problem.dy[1, -80, 0, 0] = np.inf
    if direction == "forward":  # in the others, a weight also meets the zeros round an image
        problem.w[-80, 0, 1, 1] = np.inf
    spec, operands, keywords = problem.call(direction, direct=False, split_k=2)
    with np.errstate(invalid="ignore"):
        expected = spec.reference(*operands, **keywords)
    out = where(spec, *operands, **keywords)
    assert np.array_equal(np.isfinite(out), np.isfinite(expected))


@on_hopper
def test_an_epilogue_sees_the_weights_own_columns(where):
    problem = Problem(2, 48, 16, (6, 6), (3, 3))
    spec, operands, keywords = problem.call("weight", direct=False, epilogue=lambda c: lang.tile_coordinates(c)[1])
    columns = np.arange(9 * 48).reshape(3, 3, 48).transpose(2, 0, 1)
    assert_close(where(spec, *operands, **keywords), np.broadcast_to(columns, problem.w.shape), 0)


@on_hopper
@each_direction
def test_a_channels_first_1x1_filter_needs_no_copy(where, direction):
    problem = Problem(3, 72, 40, (10, 12), (1, 1), arrange=np.asarray)
    fields = {"direct": False, "traits": pt.TileGemmTraits(realign=False)}
    if direction == "weight":  # so small a result gets a fitted kernel by default
        fields["pipeline"] = pt.GemmPipelineWarpSpecialized()
    plan = problem.plan(direction, target="sm_90", **fields)
    assert isinstance(plan.spec.pipeline, pt.GemmPipelineWarpSpecialized)
    is_gathered = direction == "weight"  # its K has runs of 120, which are too short to pad
    assert ("pt_bulk_load" not in plan.source) == is_gathered
    problem.check(where, direction, **fields)


def test_the_phases_of_a_stride_run_side_by_side_and_end_in_order():
    source = Problem(2, 64, 64, (9, 9), (3, 3), 2, 1).plan("data", direct=False, split_k=1, target="sm_90").source
    assert source.count("void pytile_") == 4
    assert source.count("griddepcontrol.wait") == source.count("== gridDim.x) asm") == 3
