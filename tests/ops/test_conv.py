"""Convolutions against PyTorch in float64, or without it against their definition."""

import importlib.util

import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import ConvBackwardData, ConvBackwardWeight, ConvForward
from pytile.targets import TARGETS
from tests.support import (
    BF16,
    F16,
    F32,
    assert_close,
    f64,
    fp32_steps,
    normal,
    on,
    on_every_pipeline,
    on_hopper,
    refusal,
)

DIRECTIONS = {"forward": ConvForward, "data": ConvBackwardData, "weight": ConvBackwardWeight}
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def by_definition(x, w, dy, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), *padding])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    for k, c, *taps in np.ndindex(w.shape):
        met = np.ix_(*(np.arange(n) * s + tap * d for n, s, d, tap in zip(y.shape[2:], stride, dilation, taps)))
        at = (slice(None), k // (len(w) // groups) * w.shape[1] + c, *met)
        y[:, k] += x[at] * w[k, c, *taps]
        dx[at] += dy[:, k] * w[k, c, *taps]
        dw[k, c, *taps] = (x[at] * dy[:, k]).sum()
    return y, dx[:, :, *(slice(left, n - right) for n, (left, right) in zip(x.shape[2:], padding))], dw


def by_pytorch(x, w, dy, stride, padding, dilation, groups):
    import torch

    x, w = (torch.tensor(array.copy(), requires_grad=True) for array in (x, w))
    padded = torch.nn.functional.pad(x, [pad for pair in reversed(padding) for pad in pair])
    y = getattr(torch, f"conv{len(stride)}d")(padded, w, None, stride, 0, dilation, groups)
    return y.detach().numpy(), *(grad.numpy() for grad in torch.autograd.grad(y, (x, w), torch.tensor(dy.copy())))


reference = by_pytorch if importlib.util.find_spec("torch") else by_definition


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


class Problem:
    def __init__(
        self, n, c, k, size, taps, stride=1, padding=0, dilation=1, groups=1, dtype=F16, arrange=channels_last
    ):
        rank = len(size)
        stride, dilation = ((x,) * rank if isinstance(x, int) else x for x in (stride, dilation))
        padding = ((padding, padding),) * rank if isinstance(padding, int) else padding
        self.fields = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        outputs = [
            (n + sum(p) - d * (t - 1) - 1) // s + 1 for n, p, d, t, s in zip(size, padding, dilation, taps, stride)
        ]
        self.is_valid = min(outputs) > 0
        shapes = [(n, c, *size), (k, c // groups, *taps), (n, k, *np.maximum(outputs, 0))]
        self.x, self.w, self.dy = (arrange(normal(*shape, dtype=dtype, seed=seed)) for seed, shape in enumerate(shapes))

    def expected(self, direction):
        arrays, at = [f64(array) for array in (self.x, self.w, self.dy)], list(DIRECTIONS).index(direction)
        return reference(*arrays, **self.fields)[at], 2.0**-18 * reference(*map(abs, arrays), **self.fields)[at]

    def call(self, direction, **fields):
        """The spec, its operands and its keywords."""
        arguments = {
            "forward": ((self.x, self.w), {}),
            "data": ((self.dy, self.w), {"input_shape": self.x.shape}),
            "weight": ((self.x, self.dy), {"weight_shape": self.w.shape}),
        }
        return DIRECTIONS[direction](**self.fields | fields), *arguments[direction]

    def check(self, where, direction, **fields):
        (spec, operands, keywords), (expected, slack) = self.call(direction, **fields), self.expected(direction)
        out = where(spec, *operands, **keywords)
        assert_close(out, expected, slack)
        return out

    def plan(self, direction, **fields):
        spec, operands, keywords = self.call(direction, **fields)
        return spec.plan(*operands, **keywords)


def spaced(array):
    whole = np.full([2 * n for n in array.shape], np.nan, array.dtype)
    view = whole[(slice(None, None, -2),) * 2 + (slice(None, None, 2),) * (array.ndim - 2)]
    view[...] = array
    return view


@st.composite
def problems(draw, channels, arrangements, dtypes):
    rank, groups = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([1, 1, 2, 3]))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    arguments = {
        "n": draw(st.integers(1, 3)),
        "c": groups * draw(st.sampled_from(channels)),
        "k": groups * draw(st.sampled_from(channels)),
        "size": each(*range(1, [0, 20, 10, 6][rank])),
        "taps": each(3, 1, 2, 5 - rank),
        "stride": each(1, 2, 3) if rank < 3 else each(1, 1, 2),
        "padding": tuple(zip(each(1, 0, 3), each(1, 0, 2))),
        "dilation": each(1, 1, 2),
        "groups": groups,
        "dtype": draw(st.sampled_from(dtypes)),
        "arrange": draw(st.sampled_from(arrangements)),
    }
    note(str(arguments))
    assume((problem := Problem(**arguments)).is_valid)
    return problem


ANY = problems([8, 3, 1, 5], [channels_last, np.asarray, spaced], [F16, BF16, F32])


def test_the_references_agree():
    @settings(max_examples=30)
    @given(ANY)
    def check(problem):
        expected = by_definition(*map(f64, (problem.x, problem.w, problem.dy)), **problem.fields)
        for direction, one in zip(DIRECTIONS, expected):
            spec, operands, keywords = problem.call(direction)
            np.testing.assert_allclose(spec.reference(*operands, **keywords), one, atol=1e-10)
            np.testing.assert_allclose(problem.expected(direction)[0], one, atol=1e-10)

    check()


@on("gfx942")
@each_direction
@pytest.mark.parametrize("algorithm", ["implicit_gemm", "naive"])
def test_any_convolution(where, direction, algorithm):
    @settings(max_examples=10)
    @given(ANY)
    def check(problem):
        problem.check(where, direction, algorithm=algorithm)

    check()


@on_hopper
@each_direction
@pytest.mark.parametrize("channels", [[64], [16, 32, 96]], ids=str)
def test_any_convolution_that_tma_can_feed(where, direction, channels):
    @settings(max_examples=6)
    @given(problems(channels, [channels_last], [F16, BF16]))
    def check(problem):
        problem.check(where, direction)

    check()


@on_hopper
@pytest.mark.parametrize(
    ("direction", "c", "k", "stride", "fields"),
    [
        ("forward", 448, 16, 1, {"split_k": 5}),
        ("forward", 392, 16, 2, {"partitioner": pt.StreamKTilePartitioner()}),
        ("data", 16, 384, 2, {"split_k": 1}),
    ],
)
def test_many_channels_are_walked_a_few_at_a_time(where, direction, c, k, stride, fields):
    problem = Problem(2, c, k, (7, 6), (3, 3), stride, padding=1)
    problem.check(where, direction, pipeline=pt.GemmPipelineWarpSpecialized(), **fields)


@on("sm_90", "host:gfx942", "host:gfx1100")
@each_direction
@pytest.mark.parametrize("algorithm", ["implicit_gemm", "naive"])
def test_groups_strides_and_unequal_pads(where, direction, algorithm):
    Problem(2, 16, 24, (7, 9), (3, 2), (2, 1), ((1, 2), (0, 1)), (1, 2), groups=2).check(
        where, direction, algorithm=algorithm
    )


@on_every_pipeline("gfx942")
@each_direction
def test_every_pipeline(where, gemm, direction):
    Problem(2, 64, 128, (6, 7), (3, 3), padding=1).check(where, direction, shape=gemm.shape, pipeline=gemm.pipeline)


@on("gfx942", "sm_90")
@pytest.mark.parametrize("partitioner", [pt.StreamKTilePartitioner(), pt.GemmTile2DPartitioner()], ids=str)
@each_direction
def test_other_partitioners_with_groups(where, partitioner, direction):
    split_k = 2 if isinstance(partitioner, pt.GemmTile2DPartitioner) else None
    Problem(3, 128, 128, (7, 7), (3, 3), padding=1, groups=2).check(
        where, direction, partitioner=partitioner, split_k=split_k
    )


@on("gfx942")
@each_direction
@pytest.mark.parametrize("size", [224, 225])
def test_a_stem_with_unequal_pads(where, direction, size):
    problem = Problem(1, 3, 8, (size if where.is_gpu else 9, size), (7, 7), 2, ((3, 2), (3, 2)))
    assert problem.dy.shape[-1] == 112
    problem.check(where, direction)


@on("gfx942", "sm_90")
def test_inputs_that_no_tap_reaches_still_run_the_epilogue(where):
    dy, w, out = np.full((1, 1, 1, 1), 2, F16), np.full((1, 1, 1, 1), 3, F16), np.full((1, 1, 2, 2), np.nan, F16)
    assert where(ConvBackwardData(stride=2), dy, w, input_shape=out.shape, out=out)[0, 0].tolist() == [[6, 0], [0, 0]]
    fused = ConvBackwardData(stride=2, epilogue=lambda c: c + 1)
    assert where(fused, dy, w, input_shape=out.shape)[0, 0].tolist() == [[7, 1], [1, 1]]


def test_backward_data_multiplies_no_zeros_between_strides():
    def instructions(direction):
        spec, operands, keywords = Problem(4, 64, 64, (16, 16), (3, 3), 2, 1).call(
            direction, shape=pt.TileGemmShape((64, 64, 64)), target="gfx942"
        )
        return sum(spec.simulate(*operands, **keywords).matrix_instructions.values())

    assert instructions("data") == instructions("forward")


def test_a_patch_embeddings_256_phases_are_one_launch():
    assert Problem(1, 3, 8, (32, 32), (16, 16), 16).plan("data").source.count("void pytile_") == 1


@each_direction
def test_hopper_feeds_a_filter_by_im2col_and_a_1x1_as_a_plain_gemm(direction):
    sources = [
        Problem(8, 64, 64, (14, 14), (taps, taps), padding=taps // 2).plan(direction, target="sm_90", split_k=1).source
        for taps in (3, 1)
    ]
    assert ["im2col" in source for source in sources] == [True, False]
    assert all("pt_bulk_load" in source and "pt_bulk_store" in source for source in sources)


@on("gfx942", "sm_90")
@pytest.mark.parametrize("algorithm", ["implicit_gemm", "naive"])
def test_a_bias_is_per_channel_and_channels_can_be_summed(where, algorithm):
    problem, bias, total = (
        Problem(2, 16, 16, (16, 16), (3, 3), padding=1, arrange=np.asarray),
        normal(16),
        np.empty(16, F32),
    )
    chain = ep.ReduceOp("sum", "total", axis=(0, 2, 3)) >> ep.Default2DEpilogue(
        lambda c, bias, skip: lang.relu(c + bias) + skip
    )
    (spec, operands, _), (c, slack) = (
        problem.call("forward", epilogue=chain, algorithm=algorithm),
        problem.expected("forward"),
    )
    out = where(spec, *operands, bias=bias, skip=problem.dy, total=total)
    assert out.flags.c_contiguous
    assert_close(
        out, np.maximum(c + f64(bias)[:, None, None], 0) + f64(problem.dy), slack + fp32_steps(c, problem.dy, 4)
    )
    assert_close(total, c.sum((0, 2, 3)), slack.sum((0, 2, 3)))


@each_direction
def test_channels_last_indexing_and_the_results_memory_order(direction):
    problem = Problem(2, 8, 16, (5, 6), (3, 2), 2, 1)
    spec, operands, keywords = problem.call(direction, axes="NHWC")
    shapes = {name: (shape[0], *shape[2:], shape[1]) for name, shape in keywords.items()}
    out = spec(*(np.moveaxis(x, 1, -1) for x in operands), **shapes)
    assert out.flags.c_contiguous
    assert_close(np.moveaxis(out, -1, 1), *problem.expected(direction))
    assert np.moveaxis(spec.replace(axes=None)(*operands, **keywords), 1, -1).flags.c_contiguous


def test_same_puts_the_extra_pad_on_the_right():
    problem = Problem(1, 2, 2, (5, 6), (2, 4), padding=((0, 1), (1, 2)))
    assert_close(ConvForward(padding="same")(problem.x, problem.w), *problem.expected("forward"))


def test_one_plan_serves_every_batch():
    traits = pt.TileGemmTraits(pad_m=True)
    plan = Problem(1, 8, 8, (5, 5), (3, 3)).plan("forward", traits=traits)
    problem = Problem(3, 8, 8, (5, 5), (3, 3))
    assert_close(plan(problem.x, problem.w), *problem.expected("forward"))


@on("gfx942", "sm_90")
def test_an_empty_batch(where):
    x, w, dy = np.zeros((0, 64, 5, 5), F16), normal(64, 64, 3, 3), np.zeros((0, 64, 3, 3), F16)
    assert where(ConvForward(), x, w).shape == dy.shape
    assert not where(ConvBackwardWeight(), x, dy, weight_shape=w.shape).any()


@on("gfx942", "sm_90", "host:gfx942")
@pytest.mark.parametrize("algorithm", ["implicit_gemm", "naive"])
@pytest.mark.parametrize(("batch", "rank", "groups"), [(2, 2, 1), (1, 1, 2), (0, 3, 1)])
def test_no_input_channels_as_in_pytorch(where, algorithm, batch, rank, groups):
    """Its output has no channels either, and its gradients take a dy with or without them."""
    torch = pytest.importorskip("torch")
    x, w, bias = normal(batch, 0, *[7] * rank), normal(4, 0, *[3] * rank), normal(4)
    options, fields = {"stride": 2, "groups": groups}, {"stride": 2, "groups": groups, "algorithm": algorithm}
    expected = getattr(torch, f"conv{rank}d")(*map(torch.from_numpy, (x, w, bias)), **options).numpy()
    forward = ConvForward(epilogue=lambda c, bias: c + bias, **fields)
    y = where(forward, x, w, bias=bias)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    assert forward.reference(x, w, bias=bias).shape == expected.shape
    for dy in (y, normal(batch, 4, *y.shape[2:])):
        dx = getattr(torch.nn.grad, f"conv{rank}d_input")(x.shape, torch.tensor(w), torch.tensor(dy), **options)
        dw = getattr(torch.nn.grad, f"conv{rank}d_weight")(torch.tensor(x), w.shape, torch.tensor(dy), **options)
        assert where(ConvBackwardData(**fields), dy, w, input_shape=x.shape).shape == dx.shape
        assert where(ConvBackwardWeight(**fields), x, dy, weight_shape=w.shape).shape == dw.shape


@on("gfx942", "sm_90", "host:gfx942")
def test_no_input_channels_last_and_under_a_reduction(where):
    x, w, total = normal(2, 5, 5, 0), normal(4, 3, 3, 0), np.full((2, 3, 3), np.nan, F32)
    chain = ep.ReduceOp("sum", "total", axis=3) >> ep.Default2DEpilogue(lambda c, bias: c + bias)
    spec = ConvForward(axes="NHWC", epilogue=chain)
    assert where(spec, x, w, bias=normal(1, 1, 4), total=total).shape == (2, 3, 3, 0)
    assert not total.any()
    refusal(spec, "does not broadcast", x, w, bias=normal(3), total=total)


@each_direction
@pytest.mark.parametrize("channels", [4, 0])
def test_no_filters_are_refused_as_in_pytorch(direction, channels):
    problem = Problem(2, channels, 0, (5, 5), (3, 3))
    spec, operands, keywords = problem.call(direction)
    refusal(spec, "only the batch and the input's channels may be empty", *operands, **keywords)
    if reference is by_pytorch:
        with pytest.raises(RuntimeError, match="expected weight to be at least 1"):
            problem.expected(direction)


@on("gfx942")
def test_the_naive_kernel_sums_in_double(where):
    x, w = np.array([2**30, 1, -(2**30)], F32).reshape(1, 3, 1), np.ones((1, 3, 1), F32)
    assert where(ConvForward(algorithm="naive"), x, w).item() == 1


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_offsets_past_2_to_the_31(target):
    x, w = np.zeros((2**15 + 2, 1024, 64), F16)[:, :4], normal(8, 3, 64)
    x[-1] = normal(4, 64)
    spec = ConvForward(padding=1, axes="NWC", target=target)
    out = spec.simulate(x, w, at=(-1, -1, -1), options=pt.SimulationOptions(compute_units=4096)).output[-1:]
    assert_close(out, spec.reference(x[-1:], w), 2.0**-18 * spec.reference(abs(x[-1:]), abs(w)))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@each_direction
def test_it_compiles_without_spills(compiles, target, direction):
    compiles(target)
    x, w = (pt.TensorSpec(shape, F16) for shape in [(128, 28, 28, 256), (256, 3, 3, 256)])
    operands, keywords = {
        "forward": ((x, w), {}),
        "data": ((x, w), {"input_shape": x.shape}),
        "weight": ((x, x), {"weight_shape": w.shape}),
    }[direction]
    plan = DIRECTIONS[direction](padding=1, axes="NHWC", target=target).plan(*operands, **keywords)
    assert plan.compile().resources.spills == 0


def test_a_default_leaves_registers_for_storing_the_result(compiles):
    compiles("sm_90")
    dy, w = pt.TensorSpec((4, 41, 97, 97), BF16), pt.TensorSpec((41, 273, 2, 2), BF16)
    plan = DIRECTIONS["data"](padding=1, target="sm_90").plan(dy, w, input_shape=(4, 273, 96, 96))
    assert plan.compile().resources.spills == 0


X, W = normal(1, 4, 5, 5), normal(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("spec", "operands", "keywords", "reason"),
    [
        (ConvForward(padding="same", stride=2), (X, W), {}, "needs a stride of 1"),
        (ConvForward(dilation=3), (X, W), {}, "reaches over 7 of 5 padded elements"),
        (ConvForward(groups=3), (X, W), {}, "groups=3 must divide both the 4 channels"),
        (ConvForward(groups=2), (X, W), {}, "a filter has 4 channels where a group has 2"),
        (ConvForward(stride=(1, 2, 3)), (X, W), {}, "there are 2 spatial axes"),
        (ConvForward(padding=(1, 2)), (X[..., 0], W[..., 0]), {}, r"padding=\[\(1, 2\)\]"),
        (ConvForward(axes="NWC"), (X, W), {}, "both must have 3 axes"),
        (ConvBackwardData(), (normal(1, 6, 4, 4), W), {"input_shape": X.shape}, r"dy.shape must be \(1, 6, 3, 3\)"),
        (ConvBackwardData(), (normal(1, 6, 3, 3), W), {}, "needs input_shape="),
        (ConvBackwardWeight(), (X, normal(1, 6, 3, 3)), {"weight_shape": 3}, "needs weight_shape="),
    ],
)
def test_bad_convolutions(spec, operands, keywords, reason):
    refusal(spec, reason, *operands, **keywords)


def test_bad_fields():
    for fields, reason in [
        ({"stride": 0}, "a positive int"),
        ({"padding": -1}, "0 or more"),
        ({"algorithm": "naive", "split_k": 2}, "takes no split_k"),
    ]:
        with pytest.raises(pt.SpecError, match=reason):
            ConvForward(**fields)


@on("gfx942", "sm_90", "host:gfx942")
@pytest.mark.parametrize(
    "fields",
    [
        {"partitioner": pt.StreamKTilePartitioner()},
        {"split_k": 2},
        {"traits": pt.TileGemmTraits(realign=True)},
        {"traits": pt.TileGemmTraits(persistent=True)},
    ],
    ids=["stream_k", "split_k", "realign", "persistent"],
)
def test_phases_that_no_tap_reaches_under_each_schedule(where, fields):
    dy, w, expected = normal(2, 5, 4, 4), normal(6, 3, 1, 1)[1:], np.zeros((2, 3, 8, 8))
    expected[..., ::2, ::2] = np.einsum("nkhw,kc->nchw", f64(dy), f64(w[..., 0, 0]))
    dx = where(ConvBackwardData(stride=2, out_dtype="float32", **fields), dy, w, input_shape=expected.shape)
    np.testing.assert_allclose(dx, expected, atol=1e-5)


def test_a_bias_of_the_wrong_length_is_told_the_channels():
    spec = ConvForward(padding=1, epilogue=lambda c, bias: c + bias)
    with pytest.raises(pt.SpecError, match=r"bias has 9 values, .* axis 1 of the result \(2, 8, 9, 9\); pass 8"):
        spec(normal(2, 4, 9, 9), normal(8, 4, 3, 3), bias=normal(9))
