"""Ops that make one column of the result from several of the sums."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import Gemm, GroupedGemm
from tests.gemm.formats import check, example_pipeline, gated, quantized, skip_without_float8, swiglu, weight
from tests.support import (
    BF16,
    F16,
    F32,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    fp32_steps,
    normal,
    on,
    on_every_pipeline,
    on_hopper,
    operands,
    product,
    refusal,
)

SWIGLU = Gemm(epilogue=ep.GatedEpilogue(swiglu))
amd_and_hopper = on("gfx942", "sm_90")
either_pairing = pytest.mark.parametrize("pairing", ["halves", "interleaved"])


def check_gate(run, gemm, a, b, pairing="halves", values=None, **options):
    sums = product(a, b if values is None else values)
    check(run, gemm.replace(epilogue=ep.GatedEpilogue(swiglu, pairing)), a, b, *gated(*sums, pairing), **options)


@on("gfx942", "gfx1100", "gfx1201", "sm_80", "sm_90", "host:gfx942")
def test_halves_that_the_tile_does_not_divide(where):
    check_gate(where, Gemm(), *operands(37, 2 * 44, 72), dtype=F16)


@amd_and_hopper
@pytest.mark.parametrize(("half", "orders", "order"), [(85, "CC", "C"), (88, "FC", "F"), (1, "CF", "C")])
def test_other_layouts(where, half, orders, order):
    check_gate(where, Gemm(), *operands(37, 2 * half, 40, orders=orders), order=order)


@on_every_pipeline("gfx942")
def test_every_pipeline(where, gemm):
    check_gate(where.crowded, gemm, *operands(70, 2 * 72, 72))


@on("gfx942")
@either_pairing
def test_a_pipeline_of_the_users(where, pairing):
    gemm = Gemm(shape=pt.TileGemmShape((64, 64, 64)), pipeline=example_pipeline())
    check_gate(where, gemm, *operands(70, 2 * 44, 72), pairing)


@amd_and_hopper
@either_pairing
@pytest.mark.parametrize("fields", [{"split_k": 2}, {"partitioner": pt.StreamKTilePartitioner()}])
def test_arrays_of_both_widths(where, pairing, fields):
    a, b = operands(37, 2 * 72, 200, batch=(2,))
    bias, residual, kept = among_nan(normal(144)), among_nan(normal(37, 72)), among_sentinels(2, 37, 144)
    gate = ep.GatedOp(lambda gate, up, residual: swiglu(gate, up) + residual, pairing)
    gemm = Gemm(epilogue=ep.ElementwiseOp(lambda c, bias: c + bias) >> ep.StoreOp(to="kept") >> gate, **fields)
    sums, slack = product(a, b)
    wide = sums + f64(bias), slack + fp32_steps(sums, bias)
    result, slack = gated(*wide, pairing)
    slack += fp32_steps(result, residual)
    check(where.crowded, gemm, a, b, result + f64(residual), slack, bias=bias, residual=residual, kept=kept)
    assert_close(kept, *wide)
    assert_only_wrote(kept)


@on_hopper
def test_the_sums_and_the_result_may_lie_in_different_orders(where):
    (a, b), kept = operands(40, 2 * 4, 64), among_sentinels(40, 8, dtype=F32, order="F")
    gemm = Gemm(epilogue=ep.StoreOp(to="kept") >> ep.GatedOp(swiglu), pipeline=pt.GemmPipelineWarpSpecialized())
    check(where, gemm, a, b, *gated(*product(a, b)), kept=kept)
    assert_close(kept, *product(a, b))


@amd_and_hopper
@either_pairing
def test_a_quantized_weight_whose_blocks_straddle_the_halves(where, pairing):
    b, values = weight("uint4", 96, 2 * 72, columns=32)
    check_gate(where, Gemm(), among_nan(normal(9, 96)), where.spec(Gemm()).prepare(b), pairing, values)


@amd_and_hopper
def test_block_fp8(where):
    skip_without_float8(where, "fp8")
    a, of_a = quantized("fp8", 40, 256, block=(1, 128), target=where.target)
    b, of_b = weight("fp8", 256, 2 * 144, 128, columns=128, target=where.target)
    sums, slack = product(of_a, of_b)
    check(where, SWIGLU, a, b, *gated(sums, slack * where.coarseness(a.code_dtype)))


@on_hopper
@pytest.mark.parametrize(
    ("half", "columns", "pairing"),
    [(256, 128, "halves"), (192, 128, "halves"), (256, 64, "halves"), (160, 320, "halves"), (192, 128, "interleaved")],
)
def test_block_fp8_in_the_widest_tile_whose_halves_may_have_one_scale_each(where, half, columns, pairing):
    a, of_a = quantized("fp8", 40, 256, block=(1, 128), target=where.target)
    b, of_b = weight("fp8", 256, 2 * half, 128, columns=columns, target=where.target)
    sums, slack = product(of_a, of_b)
    spec = Gemm(epilogue=ep.GatedOp(swiglu, pairing), shape=pt.TileGemmShape((128, 256, 128)))
    check(where, spec, a, b, *gated(sums, slack * where.coarseness(a.code_dtype), pairing))
    assert isinstance(where.spec(spec).plan(a, b).spec.pipeline, pt.GemmPipelineWarpSpecialized)


@amd_and_hopper
@pytest.mark.parametrize(("of_a", "of_b"), [((3,), ()), ((), (3,))])
def test_batches_fold_only_into_rows(where, of_a, of_b):
    a, b = normal(*of_a, 5, 32), normal(*of_b, 48, 32, seed=1).swapaxes(-1, -2)
    assert_close(where(SWIGLU, a, b), *gated(*product(a, b)))


@amd_and_hopper
def test_copies(where):
    check_gate(where, Gemm(traits=pt.TileGemmTraits(realign=True)), normal(37, 67), normal(67, 2 * 45))


@on_hopper
@pytest.mark.parametrize(
    ("tile", "warps", "fields", "pairing"),
    [
        ((128, 256, 64), 8, {"cluster": 2, "pingpong": False}, "halves"),
        ((256, 128, 64), 8, {"cluster": 2, "pingpong": False}, "interleaved"),
        ((128, 128, 64), 4, {"cluster": 1, "pingpong": True}, "halves"),
    ],
    ids=str,
)
def test_hoppers_large_tiles(where, tile, warps, fields, pairing):
    gemm = Gemm(shape=pt.TileGemmShape(tile, (warps, 1, 1)), pipeline=pt.GemmPipelineWarpSpecialized(**fields))
    check_gate(where.crowded, gemm, *operands(300, 2 * 200, 72, BF16), pairing, dtype=BF16)


class SumOfThree(ep.NarrowingOp):
    parts = 3

    def __init__(self, pairing):
        self.pairing = pairing

    def combine(self, ctx, parts):
        return parts[0] + 2 * parts[1] + 4 * parts[2]


@amd_and_hopper
@either_pairing
def test_three_parts(where, pairing):
    a, b = operands(37, 3 * 72, 40)
    shape, axis = ((37, 3, 72), 1) if pairing == "halves" else ((37, 72, 3), 2)
    expected, slack = (np.moveaxis(each.reshape(shape), axis, 2) @ [1, 2, 4] for each in product(a, b))
    check(where, Gemm(epilogue=SumOfThree(pairing), shape=pt.TileGemmShape((64, 96, 64))), a, b, expected, 2 * slack)


@amd_and_hopper
def test_groups_in_lists(where):
    a, b = zip(operands(9, 48, 32), operands(20, 80, 40))
    for out, *each in zip(where(GroupedGemm(epilogue=SWIGLU.epilogue), list(a), list(b)), a, b):
        assert_close(out, *gated(*product(*each)))


def test_a_plan_takes_other_sizes():
    plan = SWIGLU.replace(target="sm_90").plan(*operands(8, 2 * 64, 64))
    a, b = operands(70, 2 * 144, 128)
    assert_close(plan(a, b), *gated(*product(a, b)))
    assert SWIGLU.outputs(a, b).shape == (70, 144)


def test_refusals():
    gemm, (a, b) = SWIGLU.replace(target="gfx942"), operands(8, 16, 8)
    refusal(gemm, "a multiple of 2 columns", *operands(8, 15, 8))
    refusal(gemm, r"the result has \(8, 8\)", a, b, out=np.zeros((8, 16), F32))
    refusal(gemm, "no last axis of columns", a, b[:, 0])
    with pytest.raises(pt.SpecError, match="narrows twice"):
        Gemm(epilogue=ep.GatedOp(swiglu) >> ep.GatedOp(swiglu))


@on()
@either_pairing
@pytest.mark.parametrize("m", [1, 130, 3000])
def test_several_waves(where, m, pairing):
    check_gate(where, Gemm(), *operands(m, 2 * 2200, 520, BF16), pairing, dtype=BF16)
