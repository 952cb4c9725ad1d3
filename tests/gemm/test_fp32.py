"""Products of fp32: exact by default, and of rounded operands with `precision="tf32"`."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import BatchedContraction, ConvBackwardData, ConvBackwardWeight, ConvForward, Gemm, GroupedGemm
from pytile.targets import TARGETS, get_target
from pytile.tuning import records
from pytile.tuning.checking import Check
from tests.support import (
    F32,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    excess,
    f64,
    fp32_steps,
    normal,
    on,
    on_hopper,
    operands,
    product,
    refusal,
)

WITH_TF32 = ("gfx942", "sm_80", "sm_90")
ORDERS = ["CFC", "CCF", "FCC", "FFC"]
SQUARE = pt.TensorSpec((4096, 4096), F32)


def rounded(values):
    """To 11 significant bits, by arithmetic alone."""
    mantissa, exponent = np.frexp(f64(values))
    return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)


def as_multiplied(precision, *arrays):
    return [rounded(array) if precision == "tf32" else f64(array) for array in arrays]


def multistage(precision, tile=(64, 32, 16), stages=3, **fields):
    warp_tile = (32, 16, 1) if precision == "exact" else (16, 16, 8)
    shape = pt.TileGemmShape(tile, (2, 1, 1), warp_tile)
    return Gemm(shape=shape, pipeline=pt.GemmPipelineMultistage(stages), precision=precision, **fields)


def require_support(where, spec):
    """The GPU may lack tf32, or have matrix units for fp32 in place of the outer products."""
    if spec.precision == "tf32":
        where.require("tf32")
    elif spec.shape and spec.shape.warp_tile[2] == 1 and get_target(where.target).warp_size == 64:
        pytest.skip(f"{where.target} multiplies fp32 by MFMA")


def check(where, spec, a, b, order="C"):
    require_support(where, spec)
    out = among_sentinels(a.shape[0], b.shape[1], dtype=F32, order=order)
    where(spec, a, b, out=out)
    assert_product(out, *as_multiplied(spec.precision, a, b))
    assert_only_wrote(out)


both_precisions = pytest.mark.parametrize("precision", ["exact", "tf32"])

# ---- The pipeline ----


@on("sm_80")
@both_precisions
@pytest.mark.parametrize("orders", ORDERS)
def test_every_layout(where, precision, orders):
    check(where, multistage(precision), *operands(72, 40, 56, F32, orders), orders[2])


@on("sm_90")
@both_precisions
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_rows_that_are_not_aligned(where, precision, orders):
    a, b = (np.asarray(x, order=order) for x, order in zip(operands(67, 35, 37, F32), orders))
    check(where, multistage(precision, traits=pt.TileGemmTraits(realign=False)), a, b)


@pytest.mark.parametrize("where", ["host:gfx1100", "host:gfx1201"], indirect=True)
@pytest.mark.parametrize("orders", ["CFC", "FCF"])
def test_outer_products_in_amd_source(where, orders):
    check(where, multistage("exact", stages=2), *operands(67, 35, 37, F32, orders), orders[2])


@on("sm_80")
@pytest.mark.parametrize(("stages", "pad_k"), [(2, True), (3, False), (4, True)])
def test_k_of_every_number_of_tiles_around_the_stages(where, stages, pad_k):
    gemm = where.spec(multistage("exact", (64, 16, 8), stages, traits=pt.TileGemmTraits(pad_k=pad_k), split_k=1))
    for tiles in range(stages + 2):
        check(where, gemm, *operands(40, 16, 8 * tiles + (4 if pad_k else 0), F32, "CC"))


@on("sm_90", "gfx1201")
@pytest.mark.parametrize(
    "fields",
    [{"split_k": 3}, {"partitioner": pt.StreamKTilePartitioner()}, {"traits": pt.TileGemmTraits(persistent=True)}],
    ids=lambda fields: next(iter(fields)),
)
def test_every_schedule_with_an_epilogue(where, fields):
    gemm = multistage("exact", epilogue=lambda c, bias, residual: lang.relu(c + bias) + residual, **fields)
    require_support(where, gemm)
    m = 64 * where.compute_units + 8
    (a, b), bias, residual = operands(m, 40, 88, F32), normal(40, dtype=F32), among_nan(normal(m, 40, dtype=F32))
    c, slack = product(a, b)
    out = where.crowded(gemm, a, b, bias=bias, residual=residual)
    assert_close(out, np.maximum(c + bias, 0) + residual, slack + fp32_steps(c, bias, residual))


# ---- Precision ----


@on(*TARGETS, "host:gfx942")
def test_tf32_rounds_where_the_target_has_it_and_the_plan_says_so(where):
    a, b = operands(136, 72, 96, F32)
    gemm = where.spec(Gemm(precision="tf32"))
    plan = gemm.plan(a, b)
    assert plan.spec.precision == ("tf32" if where.target in WITH_TF32 else "exact")
    assert ("tf32" in plan.name) == (where.target in WITH_TF32)
    out = where(gemm, a, b)
    assert_product(out, *as_multiplied(plan.spec.precision, a, b))
    assert (excess(out, *product(a, b)) > 2) == (where.target in WITH_TF32)


@on_hopper
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("realign", [None, False])
def test_wgmma_takes_tf32_in_every_layout(where, orders, realign):
    traits = pt.TileGemmTraits(realign=realign)
    gemm = Gemm(pipeline=pt.GemmPipelineWarpSpecialized(), traits=traits, precision="tf32")
    check(where, gemm, *operands(72, 88, 72, F32, orders), orders[2])


def without_copies(tile, **pipeline):
    return Gemm(
        shape=pt.TileGemmShape(tile),
        pipeline=pt.GemmPipelineWarpSpecialized(**pipeline),
        traits=pt.TileGemmTraits(realign=False),
        precision="tf32",
    )


@on_hopper
@pytest.mark.parametrize(
    ("orders", "tile", "pipeline"),
    [
        ("CC", (64, 96, 32), {"cluster": 2, "stages": 2}),
        ("FC", (128, 128, 32), {"cluster": 2}),
        ("FF", (64, 32, 16), {"pingpong": True, "stages": 2}),
        ("FC", (64, 32, 8), {"stages": 3}),
    ],
)
def test_tiles_that_lie_across_k_are_turned_in_lds(where, orders, tile, pipeline):
    gemm = where.spec(without_copies(tile, **pipeline).replace(epilogue=lambda c, residual: c + residual))
    m = 128 * where.compute_units + 4
    (a, b), residual = operands(m, 100, 104, F32, orders), normal(m, 100, dtype=F32)
    assert "turner" in gemm.plan(a, b, residual=residual).source
    c, slack = product(rounded(a), rounded(b))
    assert_close(where.crowded(gemm, a, b, residual=residual), c + residual, slack + fp32_steps(c, residual))


@on_hopper
@pytest.mark.parametrize(
    ("tile", "k"), [((64, 48, 32), 72), ((64, 32, 64), 72), ((64, 32, 32), 71)], ids=["narrow", "deep", "unaligned a"]
)
def test_a_tile_that_cannot_be_turned_is_gathered(where, tile, k):
    a, b = normal(72, k, dtype=F32), normal(k, 88, dtype=F32)
    assert "turner" not in where.spec(without_copies(tile)).plan(a, b).source
    check(where, without_copies(tile), a, b)
    refusal(without_copies(tile, stream_b=True).replace(target="sm_90"), "32-bit elements have to be transposed", a, b)


def test_few_rows_of_tf32_do_not_wait_for_a_copy_of_b():
    a, b = pt.TensorSpec((512, 7488), F32), pt.TensorSpec((7488, 2944), F32)
    chosen = Gemm(precision="tf32", target="sm_90").plan(a, b).spec
    assert isinstance(chosen.pipeline, pt.GemmPipelineWarpSpecialized) and not chosen.traits.realign


@on(*WITH_TF32)
def test_tf32_keeps_nan_and_infinity(where):
    a, b = np.ones((72, 72), F32), np.ones((72, 72), F32)
    a.view(np.uint32)[0, 0] = 0x7F800001  # a NaN with nothing but a low bit, and one that a carry would wrap
    a.view(np.uint32)[1, 0] = 0x7FFFFFFF
    a[2, 0] = -np.inf
    out = where(Gemm(precision="tf32"), a, b)
    assert np.isnan(out[:2]).all() and (out[2] == -np.inf).all() and (out[3:] == 72).all()


def test_refusals():
    refusal(Gemm(precision="tf32"), "precision='tf32' is for float32 operands, and a is float16", *operands(8, 8, 8))
    with pytest.raises(pt.SpecError, match=r"precision.*'exact'.*'tf32'"):
        Gemm(precision="high")
    exact = Gemm(pipeline=pt.GemmPipelineWarpSpecialized(), target="sm_90")
    refusal(exact, "or float32 with precision='tf32'", *operands(8, 8, 8, F32))


# ---- The other operators ----


@on("sm_90", "gfx1100")
@both_precisions
def test_a_contraction_and_groups(where, precision):
    a, b = normal(9, 2, 72, 8, dtype=F32), normal(72, 2, 80, dtype=F32)
    contraction = where.spec(BatchedContraction("mgkp,kgn->gmpn", precision=precision))
    x, y = as_multiplied(contraction.plan(a, b).spec.precision, a, b)
    expected, size = (np.einsum(contraction.subscripts, *pair) for pair in ((x, y), (abs(x), abs(y))))
    assert_close(where(contraction, a, b), expected, 2.0**-18 * size)

    rows, experts, ends = normal(70, 40, dtype=F32), normal(2, 40, 48, dtype=F32), np.array([25, 70], np.int32)
    grouped = where.spec(GroupedGemm(precision=precision))
    x, y = as_multiplied(grouped.plan(rows, experts, offsets=ends).spec.precision, rows, experts)
    out = where(grouped, rows, experts, offsets=ends)
    assert_product(out[:25], x[:25], y[0])
    assert_product(out[25:], x[25:], y[1])


def in_order(array, order):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1) if order == "last" else array


@on("sm_90")
@pytest.mark.parametrize(
    ("precision", "pipeline"),
    [
        ("exact", pt.GemmPipelineMultistage),
        ("tf32", pt.GemmPipelineMultistage),
        ("tf32", pt.GemmPipelineWarpSpecialized),
    ],
)
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("operator", [ConvForward, ConvBackwardData, ConvBackwardWeight])
def test_convolutions(where, precision, pipeline, order, operator):
    x, w, y = (in_order(normal(*shape, dtype=F32), order) for shape in [(2, 12, 7, 6), (20, 12, 3, 3), (2, 20, 7, 6)])
    arrays, keywords = {
        ConvForward: ((x, w), {}),
        ConvBackwardData: ((y, w), {"input_shape": x.shape}),
        ConvBackwardWeight: ((x, y), {"weight_shape": w.shape}),
    }[operator]
    conv = operator(padding=1, pipeline=pipeline(), precision=precision)
    require_support(where, conv)
    if pipeline is pt.GemmPipelineWarpSpecialized:
        where.require("wgmma")
    first, second = as_multiplied(precision, *arrays)
    expected, size = (
        conv.reference(p.astype(F32), q.astype(F32), **keywords)
        for p, q in ((first, second), (abs(first), abs(second)))
    )
    assert_close(where(conv, *arrays, **keywords), expected, 2.0**-18 * size)


# ---- Defaults and tuning ----


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "precision"), [*((name, "exact") for name in TARGETS), *((name, "tf32") for name in WITH_TF32)]
)
def test_the_default_of_a_large_product_spills_nothing(compiles, target, precision):
    compiles(target)
    plan = Gemm(precision=precision, target=target).plan(SQUARE, SQUARE)
    has_matrix_unit = precision == "tf32" or TARGETS[target].warp_size == 64
    assert has_matrix_unit or plan.spec.shape.warp_tile[2] == 1
    assert plan.compile().resources.spills == 0


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_masked_loads_make_no_default_spill_on_rdna(compiles, target):
    compiles(target)
    x, w = pt.TensorSpec((32, 256, 28, 28), F32), pt.TensorSpec((80, 256, 3, 3), F32)
    assert ConvForward(padding=1, target=target).plan(x, w).compile().resources.spills == 0


@both_precisions
def test_a_record_brings_back_a_tuned_kernel(precision):
    gemm = Gemm(precision=precision, target="sm_80")
    tuned = multistage(precision, stages=5, target="sm_80").plan(SQUARE, SQUARE).spec
    record = records.record_of({"device": {}, "spec": None, "arguments": {}}, tuned, 1e-3, 1)
    assert records.applied(record, gemm).plan(SQUARE, SQUARE).spec == tuned


def test_the_tuner_takes_a_candidate_in_tf32_beside_an_exact_default_only_if_allowed():
    a, b = operands(256, 256, 64, F32)
    expected, coarse = product(a, b)[0].ravel(), (rounded(a) @ rounded(b)).astype(F32).ravel()
    assert Check(expected, expected.astype(F32), allows_tf32=True).passes(coarse)
    assert not Check(expected, expected.astype(F32)).passes(coarse)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
@both_precisions
@pytest.mark.parametrize(("m", "n", "k", "orders"), [(2048, 2048, 512, "CCC"), (999, 301, 2777, "FCC")])
def test_the_defaults_at_full_size(where, precision, m, n, k, orders):
    check(where, Gemm(precision=precision), *operands(m, n, k, F32, orders))
