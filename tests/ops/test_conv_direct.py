"""The direct kernels for the forward direction and backward data, against PyTorch in float64."""

import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import ConvBackwardData, ConvForward
from pytile.targets import TARGETS
from tests.ops.test_conv import Problem, channels_last, spaced
from tests.support import (
    BF16,
    F16,
    F32,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    fp32_steps,
    normal,
    on,
    refusal,
)

# For any 2-D convolution whose groups have an even count of channels, and at most 16 filters.
TILES = {"fma": (2, 2, 2, 2, 4, 1, 3, 1, 2), "matrix": (2, 1, 16, 2, 1, 3, 5, 16, 1, 2, 2)}
each_kernel = pytest.mark.parametrize("kernel", TILES)
each_direction = pytest.mark.parametrize("direction", ["forward", "data"])
ORDERS = {"last": channels_last, "first": np.asarray}
AMD = [name for name, target in TARGETS.items() if target.vendor == "amd"]


@st.composite
def problems(draw, dtypes):
    rank, groups = draw(st.sampled_from([2, 2, 1, 3])), draw(st.sampled_from([5, 1, 8, 2]))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    arguments = {
        "n": draw(st.integers(1, 3)),
        "c": groups * draw(st.sampled_from([1, 1, 2, 3, 4, 8, 24])),
        "k": groups * draw(st.sampled_from([1, 1, 2, 3, 4, 9, 16])),
        "size": each([0, 64, 8, 4][rank], *range([0, 70, 12, 5][rank], 0, -1)),
        "taps": each(3, 1, 2, [0, 17, 5, 3][rank]),
        "stride": each(1, 1, 2, [0, 4, 3, 2][rank]),
        "padding": tuple(zip(each(1, 0, 3), each(1, 0, 2))),
        "dilation": each(1, 1, 2, 3),
        "groups": groups,
        "dtype": draw(st.sampled_from(dtypes)),
        "arrange": draw(st.sampled_from([channels_last, np.asarray, channels_last, np.asarray, spaced])),
    }
    note(str(arguments))
    assume((problem := Problem(**arguments)).is_valid)
    return problem


@st.composite
def tiles(draw, problem, direction, kernel):
    """Any that follow the rules, however slow."""

    def up_to(most):
        return draw(st.integers(1, most))

    channels, filters = problem.w.shape[1], len(problem.w) // problem.fields["groups"]
    phases = 1
    if direction == "data":
        channels, filters, phases = filters, channels, problem.fields["stride"][-1]
    if kernel == "fma":
        together = draw(st.sampled_from([count for count in (4, 3, 2, 1) if channels % count == 0]))
        patch, split = (up_to(3), phases * up_to(4)), draw(st.sampled_from([1, 4, 2]))
        return (up_to(2), up_to(3), together, *patch, split, up_to(5), up_to(2), up_to(3))
    parts, rounds = up_to(2), up_to(3)
    groups = up_to(3) if 16 * parts >= filters else 1
    box = (up_to(2), up_to(2), up_to(3), draw(st.sampled_from([8, 5, 1, 16])))
    return (groups, parts, 16, *box, 16 * up_to(2), up_to(2), up_to(min(2, rounds)), rounds)


@on("gfx942", "sm_90")
@each_direction
def test_any_convolution_with_the_tile_that_is_chosen(where, direction):
    @settings(max_examples=5)
    @given(problems([F16, BF16, F32]))
    def check(problem):
        problem.check(where, direction, direct=True)

    check()


@on("gfx942", "sm_90")
@each_direction
@each_kernel
def test_any_convolution_with_any_tile(where, direction, kernel):
    @settings(max_examples=4)
    @given(st.data())
    def check(data):
        problem = data.draw(problems([BF16, F32, F16]))
        tile = data.draw(tiles(problem, direction, kernel))
        spec, operands, keywords = problem.call(direction, direct_tile=tile, target=where.target)
        assume(not any("LDS" in reason for reason in spec.why_unsupported(*operands, **keywords)))
        problem.check(where, direction, direct_tile=tile)

    check()


@pytest.mark.parametrize("where", [f"host:{name}" for name in AMD], indirect=True)
@each_kernel
def test_amds_source(where, kernel):
    """The targets share the directions and the orders between them."""
    direction, order = divmod((AMD.index(where.target) + len(kernel)) % 4, 2)
    problem = Problem(3, 20, 10, (7, 8), (3, 3), (1, 2), 1, groups=5, arrange=[*ORDERS.values()][order])
    problem.check(where, ["forward", "data"][direction], direct_tile=TILES[kernel])


@on("sm_90")
@each_kernel
@each_direction
def test_infinities_and_nans_stay_where_the_reference_has_them(where, kernel, direction):
    """Groups share threads, loads and blocks, and the tiles hang over every end."""
    problem = Problem(3, 20, 20, (7, 9), (3, 3), (2, 1), groups=5)
    spec, (image, w), keywords = problem.call(direction, direct_tile=TILES[kernel], out_dtype="float32")
    image[0, 3, 0, 0], image[1, 4, -1, -1], image[2, 19, 1, 3], w[9, 1, 0, 2] = np.nan, np.inf, np.nan, np.nan
    with np.errstate(invalid="ignore"):
        expected, out = spec.reference(image, w, **keywords), where(spec, image, w, **keywords)
    assert np.isinf(expected).any()
    assert np.isnan(out[:, 8:12]).any()
    others = np.r_[:8, 12:20]  # at a border, the padding's zeros may meet the NaN among that group's own weights
    np.testing.assert_allclose(out[:, others], expected[:, others], atol=1e-4)


@on("gfx942", "sm_90")
@each_kernel
def test_tf32_rounds_the_operands_of_the_matrix_units_alone(where, kernel):
    if kernel == "matrix":
        where.require("tf32")
    problem = Problem(2, 24, 36, (7, 8), (3, 3), padding=1, groups=3, dtype=F32)
    spec, operands, _ = problem.call("forward", direct_tile=TILES[kernel], precision="tf32", target=where.target)
    assert spec.plan(*operands).spec.precision == {"fma": "exact", "matrix": "tf32"}[kernel]
    if kernel == "matrix":
        problem.x, problem.w = (array.astype(F16).astype(F32) for array in operands)  # fp16 has tf32's mantissa
    assert_close(where(spec, *operands), *problem.expected("forward"))


@on("gfx942")
@each_kernel
@pytest.mark.parametrize("order", ORDERS)
def test_an_elementwise_epilogue_runs_in_the_one_launch(where, kernel, order):
    problem, bias = Problem(2, 12, 12, (6, 8), (3, 3), padding=1, groups=3, arrange=ORDERS[order]), normal(12)
    spec, operands, _ = problem.call(
        "forward", direct_tile=TILES[kernel], epilogue=lambda c, bias, skip, scale: lang.relu(c + bias) * scale + skip
    )
    (c, slack), out = problem.expected("forward"), among_sentinels(*problem.dy.shape)
    keywords = {"bias": bias, "skip": problem.dy, "scale": 0.5, "out": out}
    assert where.spec(spec).plan(*operands, **keywords).workspace_bytes == 0
    where(spec, *operands, **keywords)
    expected = np.maximum(c + f64(bias)[:, None, None], 0) / 2 + f64(problem.dy)
    assert_close(out, expected, slack + fp32_steps(c, problem.dy, 4))
    assert_only_wrote(out)


@on("gfx942")
@each_kernel
@each_direction
def test_any_other_epilogue_sees_what_it_does_in_the_gemm(where, kernel, direction):
    def function(c, scale):
        row, column = lang.tile_coordinates(c)
        return c * scale + row + 8 * column

    problem = Problem(2, 12, 12, (6, 6), (3, 3), 2, 1, groups=3)
    op = "sum" if direction == "forward" else "atomic_add"  # the phases of a stride are several products
    chain = ep.ReduceOp(op, "total", axis=(0, 2, 3)) >> ep.CShuffleEpilogue(function)
    found = []
    for fields in ({"direct_tile": TILES[kernel]}, {"direct": False}):
        spec, operands, keywords = problem.call(direction, epilogue=chain, out_dtype="float32", **fields)
        total = np.zeros(12, F32)
        found.append((where(spec, *operands, **keywords, scale=normal(12), total=total), total))
    for ours, gemms in zip(*found):
        np.testing.assert_allclose(ours, gemms, atol=1e-3)
    expected, slack = problem.expected(direction)
    assert_close(found[0][1], expected.sum((0, 2, 3)), slack.sum((0, 2, 3)))


@each_kernel
def test_a_plan_serves_any_batch(kernel):
    plan = Problem(4, 8, 8, (6, 6), (3, 3), groups=2).plan("forward", direct_tile=TILES[kernel])
    problem = Problem(9, 8, 8, (6, 6), (3, 3), groups=2)
    expected, slack = problem.expected("forward")
    for batch in (0, 1, 9):
        assert_close(plan(problem.x[:batch], problem.w), expected[:batch], slack[:batch])


def planned(target, kind, channels, groups, space, taps, stride=1, axes=None, dtype=BF16, **fields):
    x, w = (64, channels, *space), (channels, channels // groups, *[taps] * len(space))
    y = (64, channels, *((size - 1) // stride + 1 for size in space))
    if axes:
        x, w, y = ((shape[0], *shape[2:], shape[1]) for shape in (x, w, y))
    spec = kind(stride=stride, padding=taps // 2, groups=groups, axes=axes, target=target, **fields)
    if kind is ConvForward:
        return spec.plan(pt.TensorSpec(x, dtype), pt.TensorSpec(w, dtype))
    return spec.plan(pt.TensorSpec(y, dtype), pt.TensorSpec(w, dtype), input_shape=x)


LAYERS = [
    (ConvForward, 96, 96, (56, 56), 7, 1, "NHWC"),
    (ConvBackwardData, 144, 144, (56, 56), 3, 2),
    (ConvForward, 64, 64, (4000,), 31, 1, None, F32),
    (ConvForward, 512, 32, (28, 28), 3, 1, "NHWC"),
    (ConvBackwardData, 48, 6, (9, 14, 14), 3, 2, None, F16),
]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_narrow_groups_get_it_by_default_and_without_spills(compiles, target):
    compiles(target)
    first = list(TARGETS).index(target)
    for number in (first, first + 3):
        plan = planned(target, *LAYERS[number % len(LAYERS)])
        assert "_direct_" in plan.name
        assert plan.workspace_bytes == 0
        assert plan.compile().resources.spills == 0


@on("sm_90", "host:gfx942")
def test_a_long_list_of_planes_is_read_several_at_a_time(where):
    problem = Problem(2, 1, 96, (40,), (4,), 2, 2, dtype=F32, arrange=np.asarray)
    spec, operands, keywords = problem.call("data", direct=True)
    _, _, channels, *_ = where.spec(spec).plan(*operands, **keywords).spec.direct_tile
    assert channels > 1
    problem.check(where, "data", direct=True)


@on("sm_90", "host:gfx942")
@pytest.mark.parametrize("order", ORDERS)
def test_threads_share_the_channels_of_few_pixels(where, order):
    problem = Problem(1, 2, 202, (9, 5), (3, 1), dtype=F32, arrange=ORDERS[order])
    spec, operands, keywords = problem.call("data", direct=True)
    *_, split, _, _, _ = where.spec(spec).plan(*operands, **keywords).spec.direct_tile
    assert split > 1
    problem.check(where, "data", direct=True)


@on("sm_90", "host:gfx942")
def test_with_one_channel_the_threads_follow_the_order_of_the_result(where):
    spec, (x, w), _ = Problem(2, 1, 32, (12, 12), (2, 2)).call("forward", direct=True)
    x = x.reshape(2, 12, 12, 1).transpose(0, 3, 1, 2)
    _, filters, *_, units, _, _ = where.spec(spec).plan(x, w).spec.direct_tile
    assert filters * units == 32  # so a block stores whole pixels
    windows = np.lib.stride_tricks.sliding_window_view(f64(x), (2, 2), (2, 3))
    np.testing.assert_allclose(where(spec, x, w), np.einsum("nchwrs,kcrs->nkhw", windows, f64(w)), 2e-3, 1e-3)


def test_a_result_in_the_other_order_gets_the_gemm():
    x, w, out = (pt.TensorSpec(shape, F16) for shape in [(64, 2, 56, 56), (8, 2, 3, 3), (64, 8, 56, 56)])
    other_order = pt.TensorSpec(out.shape, F16, (8 * 56 * 56, 1, 56 * 8, 8))
    spec = ConvForward(padding=1, target="sm_90")
    assert spec.plan(x, w, out=out).spec.direct
    assert not spec.plan(x, w, out=other_order).spec.direct


def test_a_long_loop_over_channels_does_not_spill_on_rdna(compiles):
    compiles("gfx1201")
    dy, w = pt.TensorSpec((32, 256, 7, 7, 7), F16), pt.TensorSpec((256, 1, 3, 3, 3), F16)
    plan = ConvBackwardData(padding=1, direct=True, target="gfx1201").plan(dy, w, input_shape=(32, 1, 7, 7, 7))
    assert plan.compile().resources.spills == 0


def test_it_serves_where_lds_holds_only_one_filter():
    plan = planned("gfx942", ConvForward, 1024, 1, (7, 7), 3, 1, None, F32, direct=True)
    assert plan.spec.direct_tile[1] == 1


def test_the_chosen_tile_pastes_back():
    plan = planned("sm_90", *LAYERS[3])
    assert planned("sm_90", *LAYERS[3], direct_tile=plan.spec.direct_tile).source == plan.source


@pytest.mark.parametrize("fields", [{"direct": False}, {"algorithm": "implicit_gemm"}, {"split_k": 1}], ids=str)
def test_a_field_of_the_gemm_keeps_the_gemm(fields):
    spec = planned("gfx942", ConvForward, 8, 8, (9, 9), 3, **fields).spec
    assert (spec.direct, spec.direct_tile) == (False, None)
    assert spec.shape is not None


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"direct": True, "split_k": 2}, "split_k=2 for the GEMM kernel"),
        ({"direct": False, "direct_tile": TILES["fma"]}, "direct=False for the GEMM kernel"),
        ({"direct": True, "algorithm": "implicit_gemm"}, "rules out the direct kernel"),
        ({"direct": True, "algorithm": "naive"}, "takes no direct"),
        ({"direct_tile": (2, 0)}, "a tuple of positive ints"),
    ],
)
def test_fields_that_disagree_are_refused(fields, reason):
    with pytest.raises(pt.SpecError, match=reason):
        ConvForward(**fields)


@pytest.mark.parametrize(
    ("tile", "dtype", "reason"),
    [
        ((1, 2, 3), F16, r"it must be \(groups, filters, channels"),
        ((1, 1, 3, 1, 2, 1, 1, 1, 1), F16, "its channels must divide a group's 20 filters"),
        ((1, 1, 1, 1, 3, 1, 1, 1, 1), F16, "a multiple of the last stride, 2"),
        ((1, 1, 1, 1, 2, 2, 33, 1, 1), F16, "split x units is 66, but with warps=1 a block has 64 threads"),
        ((1, 1, 1, 1, 2, 3, 1, 2, 1), F16, "must be powers of two, not 3 and 2"),
        ((2, 8, 1, 1, 2, 1, 16, 1, 1), F16, "filters x units take 92160 bytes of LDS"),
        ((1, 8, 1, 16, 8, 128, 1, 16, 1), F16, "its split passes 65536 bytes of sums"),
        ((1, 1, 1, 64, 64, 1, 1, 1, 1), F16, "height x width is 4096, and a thread holds 1024 sums"),
        ((1, 1, 16, 1, 1, 4, 4, 16, 64, 1, 1), F16, "row_warps is 64 warps, and gfx942 allows 16"),
        ((1,) * 11, F16, "its rows, 1, must be a multiple of 16 on gfx942"),
        ((1, 1, 8, 1, 1, 4, 4, 16, 1, 1, 1), F16, "its filters, 8, must be a multiple of 16 on gfx942"),
        ((2, 1, 16, 1, 1, 4, 4, 16, 1, 1, 1), F16, "it needs all 20 filters"),
        ((1, 1, 16, 8, 1, 40, 40, 16, 1, 1, 1), F16, "bytes of LDS"),
        (TILES["fma"], np.int8, "takes float32, float16 or bfloat16, not int8"),
    ],
)
def test_a_tile_that_cannot_be_obeyed_is_refused(tile, dtype, reason):
    problem = Problem(2, 40, 40, (7, 7), (3, 3), 2, groups=2, dtype=dtype)
    spec, operands, keywords = problem.call("data", direct_tile=tile, target="gfx942")
    refusal(spec, reason, *operands, **keywords)
