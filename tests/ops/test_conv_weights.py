"""The direct kernel for the weights' gradient, against PyTorch in float64."""

import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import ConvBackwardWeight
from pytile.targets import TARGETS
from tests.ops.test_conv import Problem, channels_last, spaced
from tests.support import BF16, F16, F32, assert_close, f64, normal, on, refusal

THREADS, MATRIX = 1, 2
each_kind = pytest.mark.parametrize("kind", [THREADS, MATRIX], ids=["threads", "matrix"])
AMD = [name for name, target in TARGETS.items() if target.vendor == "amd"]


def tile_2d(kind, bundle=1, bundles=3, taps=(3, 3), tile=(2, 4, 6), patch=(1, 3), teams=2, stages=1, parts=2):
    """With boxes of 16 channels and filters for the matrix units, and else of 2."""
    if kind == MATRIX:
        return (MATRIX, bundle, bundles, 16, 16, 8, 16, *taps, *tile, 1, 1, teams, stages, parts)
    return (THREADS, 1, bundles, 2, 2, 1, 2, *taps, *tile, *patch, teams, stages, parts)


@st.composite
def problems(draw, dtypes):
    rank, groups = draw(st.sampled_from([2, 2, 1, 3])), draw(st.sampled_from([5, 1, 8, 16]))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    arguments = {
        "n": draw(st.integers(1, 3)),
        "c": groups * draw(st.sampled_from([1, 1, 2, 3, 4, 12])),
        "k": groups * draw(st.sampled_from([1, 1, 2, 3, 4, 9])),
        "size": each(*range([0, 90, 13, 6][rank], 0, -1)),
        "taps": each(3, 1, 2, [0, 11, 5, 3][rank]),
        "stride": each(1, 1, 2, 3),
        "padding": tuple(zip(each(1, 0, 3), each(1, 0, 2))),
        "dilation": each(1, 1, 2, 3),
        "groups": groups,
        "dtype": draw(st.sampled_from(dtypes)),
        "arrange": draw(st.sampled_from([channels_last, channels_last, np.asarray, spaced])),
    }
    note(str(arguments))
    assume((problem := Problem(**arguments)).is_valid)
    return problem


@st.composite
def tiles(draw, problem, kind):
    """Any that follow the rules, however slow."""
    rank = problem.x.ndim - 2

    def up_to(most):
        return draw(st.integers(1, most))

    taps = [up_to(count) for count in problem.w.shape[2:]]
    tile = [up_to(2), *(up_to([0, 70, 7, 3][rank]) for _ in range(rank))]
    if kind == MATRIX:
        box, patch = [up_to(4), up_to(2), 8 * up_to(2), 16, 8, 16], [1, 1]
    else:
        filters, height, width = up_to(2), *(1, *problem.dy.shape[2:])[-2:]
        box = [1, draw(st.sampled_from([8, 3, 1])), up_to(3), filters * up_to(2), 1, filters]
        patch = [draw(st.sampled_from([count for count in (3, 2, 1) if height % count == 0])), up_to(min(width, 4))]
        tile[-1] = lang.ceil_div(tile[-1], patch[1]) * patch[1]
        tile[-2] *= patch[0]
    return (kind, *box, *taps, *tile, *patch, up_to(3), up_to(3), up_to(3))


@on("gfx942", "sm_90")
def test_any_convolution_with_the_tile_that_is_chosen(where):
    @settings(max_examples=4)
    @given(problems([F16, BF16, F32]))
    def check(problem):
        problem.check(where, "weight", direct=True)

    check()


@on("gfx942", "sm_90")
@each_kind
def test_any_convolution_with_any_tile(where, kind):
    @settings(max_examples=4)
    @given(st.data())
    def check(data):
        problem = data.draw(problems([F16, BF16] if kind == MATRIX else [F32, BF16]))
        *numbers, stages, parts = data.draw(tiles(problem, kind))
        spec, operands, keywords = problem.call("weight", direct_tile=(*numbers, stages, parts), target=where.target)
        if spec.why_unsupported(*operands, **keywords):  # the copies cannot be asynchronous
            stages = 1
        problem.check(where, "weight", direct_tile=(*numbers, stages, parts))

    check()


@pytest.mark.parametrize("where", [f"host:{name}" for name in AMD], indirect=True)
@each_kind
def test_amds_source(where, kind):
    problem = Problem(3, 20, 10, (7, 8), (3, 3), padding=1, groups=5, arrange=[np.asarray, channels_last][kind - 1])
    problem.check(where, "weight", direct_tile=tile_2d(kind, bundle=2))


@on("sm_90")
@each_kind
@pytest.mark.parametrize("stages", [2, 3])
def test_stages_are_reused(where, kind, stages):
    if where.target.startswith("gfx"):
        pytest.skip("AMD's kernel has one stage")
    problem = Problem(3, 32, 32, (9, 10), (3, 3), padding=1, groups=16 if kind == THREADS else 2)
    problem.check(where, "weight", direct_tile=tile_2d(kind, bundles=4, stages=stages))


@on("gfx942", "sm_90")
@each_kind
@pytest.mark.parametrize("stride", [1, 2])
def test_infinities_and_nans_stay_where_the_reference_has_them(where, kind, stride):
    """The tiles hang over the output's ends, and a bundle has several groups."""
    problem = Problem(3, 10, 10, (8, 10), (3, 3), stride, groups=5)
    for channel, (row, column) in enumerate([(7, 9), (7, 0), (0, 9), (6, 8), (3, 4)]):
        problem.x[2, 2 * channel, row, column] = np.inf if channel < 4 else np.nan
    problem.dy[0, 1, 0, 0] = -np.inf
    spec, operands, keywords = problem.call("weight", direct_tile=tile_2d(kind, bundle=4), out_dtype="float32")
    with np.errstate(invalid="ignore"):
        expected = spec.reference(*operands, **keywords)
        assert np.isinf(expected).any()
        assert np.isfinite(expected).mean() > 0.7
        np.testing.assert_allclose(where(spec, *operands, **keywords), expected, atol=1e-3)


@on("gfx942", "sm_90")
@each_kind
def test_tf32_rounds_the_operands_of_the_matrix_units_alone(where, kind):
    if kind == MATRIX:
        where.require("tf32")
    problem = Problem(2, 24, 36, (7, 8), (3, 3), padding=1, groups=3, dtype=F32)
    fields = {"direct_tile": tile_2d(kind, bundles=2), "precision": "tf32"}
    spec, operands, keywords = problem.call("weight", **fields)
    found = where(spec, *operands, **keywords)
    assert problem.plan("weight", **fields, target=where.target).spec.precision == ("exact", "tf32")[kind - 1]
    if kind == MATRIX:
        problem.x, problem.dy = (array.astype(F16).astype(F32) for array in operands)  # fp16 has tf32's mantissa
    assert_close(found, *problem.expected("weight"))


@on("gfx942", "sm_90")
def test_an_epilogue_sees_what_it_does_in_the_gemm(where):
    def function(c, scale, old):
        row, column = lang.tile_coordinates(c)
        return c * scale + old + row + 8 * column

    problem = Problem(2, 12, 18, (6, 6), (3, 3), padding=1, groups=6)
    chain = ep.ReduceOp("sum", "total", axis=(1, 2, 3)) >> ep.CShuffleEpilogue(function)
    found = []
    for direct in (True, False):
        spec, operands, keywords = problem.call("weight", epilogue=chain, direct=direct, out_dtype="float32")
        total = np.empty(18, F32)
        found.append((where(spec, *operands, **keywords, scale=normal(18), old=problem.w, total=total), total))
    for ours, gemms in zip(*found):
        np.testing.assert_allclose(ours, gemms, atol=1e-3)
    expected, slack = problem.expected("weight")
    assert_close(found[0][1], expected.sum((1, 2, 3)), slack.sum((1, 2, 3)))


@pytest.mark.parametrize("batch", [0, 1, 9])
def test_a_plan_serves_any_batch(batch):
    plan = Problem(4, 8, 8, (6, 6), (3, 3), groups=8).plan("weight", direct=True)
    problem = Problem(9, 8, 8, (6, 6), (3, 3), groups=8)
    x, dy = problem.x[:batch], problem.dy[:batch]
    expected = np.einsum("nchwij,nchw->cij", np.lib.stride_tricks.sliding_window_view(f64(x), (3, 3), (2, 3)), f64(dy))
    assert_close(plan(x, dy, weight_shape=problem.w.shape)[:, 0], expected, 1e-3)


def planned(target, channels, groups, space, taps, axes=None, dtype=BF16, **fields):
    rank = len(space)
    x, w = (64, channels, *space), (channels, channels // groups, *[taps] * rank)
    if axes:
        x, w = ((shape[0], *shape[2:], shape[1]) for shape in (x, w))
    spec = ConvBackwardWeight(padding="same", groups=groups, axes=axes, target=target, **fields)
    return spec.plan(pt.TensorSpec(x, dtype), pt.TensorSpec(x, dtype), weight_shape=w)


LAYERS = [
    (96, 96, (56, 56), 7, "NHWC"),
    (128, 32, (28, 28), 3, "NHWC"),
    (75, 75, (37, 37), 31),
    (64, 64, (4000,), 255, None, F32),
    (48, 6, (9, 14, 14), 3, None, F16),
]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_narrow_groups_get_it_by_default_and_without_spills(compiles, target):
    compiles(target)
    first = list(TARGETS).index(target)
    for number in (first, first + 3):
        plan = planned(target, *LAYERS[number % len(LAYERS)])
        assert plan.spec.direct
        assert plan.compile().resources.spills == 0


def test_the_chosen_tile_pastes_back():
    plan = planned("sm_90", *LAYERS[1])
    assert planned("sm_90", *LAYERS[1], direct_tile=plan.spec.direct_tile).source == plan.source


@pytest.mark.parametrize(
    ("tile", "dtype", "reason"),
    [
        ((1, 2, 3), F16, "has 3 numbers, but in 2-D it must have 17"),
        (tile_2d(MATRIX), F32, 'float32 is not multiplied on the matrix units, as precision is not "tf32"'),
        ((MATRIX, 1, 1, 16, 8, 8, 8, *tile_2d(MATRIX)[7:]), F16, "must be a multiple of 16 on gfx942, not 8"),
        ((MATRIX, 1, 1, 16, 16, 4, *tile_2d(MATRIX)[6:]), F16, "task_channels must be a multiple of 8, not 4"),
        ((*tile_2d(MATRIX)[:12], 2, 1, 1, 1, 1), F16, r"the patch must be \(1, 1\), not \(2, 1\)"),
        (
            (MATRIX, 1, 1, 64, 32, 64, 32, *tile_2d(MATRIX)[7:]),
            F16,
            "registers, and in a block of 128 threads it gets 256",
        ),
        (tile_2d(MATRIX, teams=3), F16, "6 tasks x 3 teams take 1152 threads, and gfx942 allows 1024"),
        ((THREADS, 2, *tile_2d(THREADS)[2:]), F16, "bundle and task_channels must be 1, not 2 and 1"),
        (tile_2d(THREADS, patch=(1, 4)), F16, r"\(4, 6\), must be multiples of a patch's, \(1, 4\)"),
        (tile_2d(THREADS, patch=(2, 3)), F16, "a patch's height, 2, must divide dy's, 5"),
        (tile_2d(THREADS, patch=(1, 6)), F16, "its width, 6, may not pass dy's, 5"),
        (tile_2d(THREADS, stages=2), F16, "stages must be 1 on gfx942, not 2"),
        (tile_2d(THREADS, tile=(64, 30, 30)), F16, "bytes of LDS"),
    ],
)
def test_a_tile_that_cannot_be_obeyed_is_refused(tile, dtype, reason):
    problem = Problem(2, 8, 8, (7, 7), (3, 3), groups=4, dtype=dtype)
    spec, operands, keywords = problem.call("weight", direct_tile=tile, target="gfx942")
    refusal(spec, reason, *operands, **keywords)


@pytest.mark.parametrize(
    ("arrange", "channels", "filters", "reason"),
    [
        (np.asarray, 2, 2, "x is not channels-last, so stages must be 1, not 2"),
        (channels_last, 3, 2, "x would be read 2 at a time.*a bundle's 8 channels and a box's 3"),
        (channels_last, 2, 1, "dy would be read 2 at a time.*a bundle's 8 filters and a box's 1"),
    ],
)
def test_refused_stages_name_the_array_and_the_cause(arrange, channels, filters, reason):
    tile = (THREADS, 1, 1, channels, filters, 1, 1, *tile_2d(THREADS, stages=2)[7:])
    problem = Problem(2, 8, 8, (7, 7), (3, 3), arrange=arrange)
    spec, operands, keywords = problem.call("weight", direct_tile=tile, target="sm_90")
    refusal(spec, reason, *operands, **keywords)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("direct", [True, False])
def test_a_depthwise_gradient_is_added_in_place(direct, target):
    problem = Problem(2, 8, 8, (9, 9), (3, 3), padding=1, groups=8)
    fields = {"direct": direct, "target": target, "out_dtype": "float32", "epilogue": lambda c, old: c + old}
    spec, operands, keywords = problem.call("weight", **fields)
    (c, slack), total = problem.expected("weight"), np.full(problem.w.shape, 3, "float32")
    spec(*operands, **keywords, old=total, out=total, mode="sim")
    assert_close(total, c + 3, slack + 2.0**-20 * (abs(c) + 3))
