"""Products with a short M, N or K get kernels that are fitted to them, and that still take every other size."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.gemm import schedule
from pytile.ops import BatchedContraction, Gemm
from pytile.targets import TARGETS
from tests.gemm.choices import Choices
from tests.gemm.test_buckets import BUCKET_ENDS, kernels, weight
from tests.sim.test_mutation import survivors
from tests.support import (
    BF16,
    F16,
    F32,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    f64,
    fp32_steps,
    normal,
    on,
    operands,
    product,
    refusal,
)

# The batch, M, N and K that a kernel is chosen for, the orders of A and B, and their dtype.
PROBLEMS = {
    "4x4": ((65536, 4, 4, 4), "CC", BF16),
    "2x2": ((200000, 2, 2, 2), "FC", F16),
    "3x3": ((100000, 3, 3, 3), "CF", F32),
    "5x7": ((50000, 5, 7, 6), "FF", BF16),
    "dots": ((100000, 1, 1, 40), "CF", F32),
    "outer products": ((50000, 12, 10, 1), "CC", F16),
    "batched vectors": ((30000, 24, 1, 24), "CC", BF16),
    "17x19": ((40000, 17, 19, 21), "CC", F16),
    "one long dot": ((1, 1, 1, 4000000), "CF", F32),
    "long K": ((1, 3, 5, 1000001), "CF", BF16),
    "long M": ((1, 3000000, 3, 3), "CC", F32),
}


def in_order(array, order):
    return array if order == "C" else np.ascontiguousarray(array.mT).mT


def stand_in(shape, order, dtype):
    _, rows, columns = shape
    return pt.TensorSpec(shape, dtype, (rows * columns, *((columns, 1) if order == "C" else (1, rows))))


def plan_for(name, target, **fields):
    (batch, m, n, k), orders, dtype = PROBLEMS[name]
    a, b = stand_in((batch, m, k), orders[0], dtype), stand_in((batch, k, n), orders[1], dtype)
    return Gemm(target=target, **fields).plan(a, b)


def fewer(name):
    """Operands of the problem's kind that are small enough to simulate."""
    (batch, m, n, k), orders, dtype = PROBLEMS[name]
    batch, m, k = min(batch, 36), min(m, 600), min(k, 9000 + k % 8)
    return in_order(normal(batch, m, k, dtype=dtype), orders[0]), in_order(normal(batch, k, n, dtype=dtype), orders[1])


@pytest.mark.parametrize(("name", "target"), list(zip(PROBLEMS, [*TARGETS, *reversed(TARGETS)])))
def test_the_default_is_fitted_and_right(name, target, compiles):
    plan = plan_for(name, target)
    assert type(plan.spec.pipeline) in (pt.GemmPipelineSkinny, pt.GemmPipelineV1)
    a, b = fewer(name)
    assert_product(plan(a, b), a, b)
    compiles(target)
    assert plan.compile().resources.spills == 0


@on("host:gfx942", "host:gfx1100")
@pytest.mark.parametrize("name", ["5x7", "long K"])
def test_on_a_device(where, name):
    a, b = fewer(name)
    assert_product(where.run_plan(plan_for(name, where.target), a, b), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", PROBLEMS)
def test_at_full_size(where, name):
    (batch, m, n, k), orders, dtype = PROBLEMS[name]
    a, b = in_order(normal(batch, m, k, dtype=dtype), orders[0]), in_order(normal(batch, k, n, dtype=dtype), orders[1])
    assert_product(where(Gemm(), a, b), a, b)


@pytest.mark.parametrize("target", TARGETS)
def test_tiny_problems_share_a_block(target):
    assert plan_for("4x4", target).grid[0] <= 65536 // 16


def test_a_contraction_of_tiny_problems_does_too():
    spec = BatchedContraction("gikh,gjkh->ghij", target="sm_90")
    plan = spec.plan(pt.TensorSpec((9000, 3, 4, 8), F16), pt.TensorSpec((9000, 5, 4, 8), F16))
    assert plan.spec.pipeline.batches_per_block > 1
    a, b = normal(5, 3, 4, 8), normal(5, 5, 4, 8)
    assert_product(plan(a, b), a.transpose(0, 3, 1, 2), b.transpose(0, 3, 2, 1))


def test_a_plan_for_tiny_sizes_takes_any_others():
    plan = plan_for("4x4", "sm_90")
    for batch, m, n, k in [(1, 1, 4, 4), (3, 22, 12, 36), (2, 5, 8, 0), (0, 4, 4, 4)]:
        a, b = normal(batch, m, k, dtype=BF16), normal(batch, k, n, dtype=BF16)
        assert_product(plan(a, b), a, b)


@pytest.mark.parametrize("name", ["4x4", "dots", "one long dot", "long K"])
def test_and_sizes_with_more_tiles_than_one_row_of_the_grid_has(name):
    _, orders, dtype = PROBLEMS[name]
    large = plan_for(name, "gfx942").spec.plan(*(stand_in((1, 8192, 8192), order, dtype) for order in orders))
    assert large.grid[1] > 1 and large.workspace_bytes <= 2**30


@pytest.mark.parametrize("split_k", [1, 4])
def test_a_grid_with_rows_covers_each_tile_once(split_k, monkeypatch):
    monkeypatch.setattr(schedule, "_LONGEST_ROW", 4)
    monkeypatch.setattr(schedule, "_MOST_PARTIAL_SUMS", 8 * 16 * 9 * 3)
    a, b = operands(20, 40, 300)
    plan = SHARING_K.replace(split_k=split_k).plan(a, b)
    assert plan.grid[:2] == (4, 3 if split_k == 1 else 7)
    assert_product(plan(a, b), a, b)


def test_a_pasted_spec_gives_the_same_kernel():
    plan = plan_for("5x7", "gfx942")
    pasted = eval(repr(plan.spec), {**vars(pt), "Gemm": Gemm})
    assert pasted.plan(*fewer("5x7")).source == plan.source


def test_small_problems_and_given_fields_keep_the_usual_kernels():
    assert isinstance(Gemm(target="gfx942").plan(*fewer("4x4")).spec.pipeline, pt.GemmPipelineCompV6)
    for fields in (
        {"traits": pt.TileGemmTraits(transpose_c=True)},
        {"epilogue": lambda c: lang.reduce(c, "max", 1, True)},
    ):
        assert isinstance(plan_for("4x4", "gfx942", **fields).spec.pipeline, pt.GemmPipelineCompV6)


@pytest.mark.parametrize(("target", "n", "k"), [("sm_90", 8, 11008), ("sm_90", 30000, 5), ("gfx1201", 3, 50001)])
def test_a_short_weight_has_ten_kernels_at_most(target, n, k):
    found = {spec for _, spec in kernels(target, weight(n, k), [*range(1, 17), *BUCKET_ENDS[::5]]).values()}
    assert len(found) <= 10
    assert any(type(spec.pipeline) in (pt.GemmPipelineSkinny, pt.GemmPipelineV1) for spec in found)


def test_the_tuner_tries_fitted_kernels_beside_the_usual_ones():
    square = pt.TensorSpec((20000, 16, 16), BF16)
    kinds = {type(fields["pipeline"]) for fields in Choices(Gemm(target="sm_90")).for_the_tuner(square, square)}
    assert kinds == {pt.GemmPipelineSkinny, pt.GemmPipelineV1, pt.GemmPipelineWarpSpecialized}


# ---- The skinny pipeline ----

STACKED = Gemm(
    target="sm_80",
    shape=pt.TileGemmShape((4, 8, 4), (1, 1, 1), (2, 4, 4)),
    pipeline=pt.GemmPipelineSkinny(lanes=(4, 2, 2, 2), batch_warps=2),
    out_dtype=F32,
)
SHARING_K = Gemm(
    target="gfx942",
    shape=pt.TileGemmShape((8, 16, 64), (1, 2, 1), (8, 8, 16)),
    pipeline=pt.GemmPipelineSkinny(lanes=(1, 4, 4, 4), k_warps=2),
)
A, B = operands(5, 7, 6, batch=(11,))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"traits": pt.TileGemmTraits(persistent=True)},
        {"partitioner": pt.GemmTile2DPartitioner()},
        {"epilogue": ep.CShuffleEpilogue()},
    ],
    ids=list,
)
@pytest.mark.parametrize("order", "CF")
def test_a_stack_of_batches_writes_only_the_result(fields, order):
    out = among_sentinels(11, 5, 7, dtype=F32, order=order)
    STACKED.replace(**fields).simulate(A, B, out=out, options=pt.SimulationOptions(compute_units=1))
    assert_product(out, A, B)
    assert_only_wrote(out)


def test_nan_and_infinity_stay_in_their_problem():
    a, b = normal(11, 5, 6), normal(11, 6, 7)
    a[3, 4, 5], a[4, 0, 0], b[9, 0, 6] = np.nan, np.inf, np.inf
    spoilt = np.zeros((11, 5, 7), bool)
    spoilt[3, 4] = spoilt[4, 0] = spoilt[9, :, 6] = True
    assert np.array_equal(~np.isfinite(STACKED(a, b)), spoilt)


@pytest.mark.parametrize("shape", [(7,), (11, 5, 7), (11, 1, 1), (5, 1)], ids=str)
def test_a_stacks_epilogue_reads_each_batchs_own_inputs(shape):
    (c, slack), d = product(A, B), normal(*shape)
    assert_close(STACKED.replace(epilogue=lambda c, d: c + d)(A, B, d=d), c + d, slack + fp32_steps(c, d))


def test_a_stacks_epilogue_sees_each_matrix_at_its_own_coordinates():
    chain = ep.ReduceOp("max", to="peaks", axis=(1, 2)) >> ep.CShuffleEpilogue(
        lambda c: c + lang.tile_coordinates(c)[0]
    )
    (c, slack), peaks, rows = product(A, B), np.empty(11, F32), np.arange(5)[:, None]
    spec = STACKED.replace(epilogue=chain, traits=pt.TileGemmTraits(persistent=True))
    out = spec.simulate(A, B, peaks=peaks, options=pt.SimulationOptions(compute_units=1)).output
    assert_close(out, c + rows, slack + fp32_steps(c, rows))
    assert np.allclose(peaks, c.max(axis=(1, 2)), atol=1e-5)


@pytest.mark.parametrize("persistent", [False, True])
def test_each_barrier_between_warps_that_share_k_is_needed(persistent):
    spec = SHARING_K.replace(traits=pt.TileGemmTraits(persistent=persistent), split_k=1)
    assert not list(survivors(spec, [(normal(20, 72), normal(72, 24), {})]))


@pytest.mark.parametrize("dtype", [np.int8, pt.float8_e4m3fnuz])
def test_it_takes_8_bit_operands(dtype):
    a, b = (np.rint(2 * f64(x)).astype(dtype) for x in (normal(9, 70), normal(70, 18)))
    assert np.array_equal(SHARING_K.replace(out_dtype=F32)(a, b), f64(a) @ f64(b))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"target": "gfx942"}, r"lanes=\(4, 2, 2, 2\) are 32 in all, but gfx942 has 64"),
        ({"pipeline": pt.GemmPipelineSkinny(lanes=(2, 4, 2, 2))}, r"no multiple of the \(4, 2, 2\) lanes"),
        ({"pipeline": pt.GemmPipelineSkinny(lanes=(4, 2, 2, 2), k_warps=2)}, "k_warps=2 needs one batch to a block"),
        ({"split_k": 2}, "takes 8 batches to a block, but split_k and Stream-K need one"),
        ({"traits": pt.TileGemmTraits(transpose_c=True)}, "has no matrix instruction"),
    ],
)
def test_what_it_cannot_run_is_refused(changes, reason):
    refusal(STACKED.replace(**changes), reason, A, B)


@pytest.mark.parametrize(("name", "target"), list(zip(PROBLEMS, [*TARGETS, *reversed(TARGETS)])))
def test_a_residual_may_be_the_result_where_threads_share_a_sum(name, target):
    a, b = fewer(name)
    c, slack = product(a, b)
    residual = normal(*c.shape, dtype=a.dtype)
    expected = c + f64(residual)
    spec = plan_for(name, target).spec.replace(epilogue=lambda c, residual: c + residual)
    spec(a, b, residual=residual, out=residual, mode="sim")
    assert_close(residual, expected, slack + fp32_steps(expected))
