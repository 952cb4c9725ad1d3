"""Prepared weights on CDNA, `GemmPipelinePreshuffle`, and MXFP4 and MXFP8 on gfx950."""

import pickle

import numpy as np
import pytest

import pytile as pt
from benchmarks.amd_loops import main_loop
from pytile import epilogue as ep
from pytile.ops import Elementwise, FusedMoe, Gemm, GroupedGemm
from tests.gemm.formats import FLOAT4, check, gated, microscaled, packed, quantized, swiglu, weight
from tests.support import (
    BF16,
    COMP_V3,
    F16,
    F32,
    Where,
    among_nan,
    assert_product,
    f64,
    normal,
    on,
    operands_of,
    pipelines,
    product,
    refusal,
    small_spec,
)

FP4, FP8, BF8 = pt.float4_e2m1fn, pt.float8_e4m3fn, pt.float8_e5m2
PRESHUFFLE = pt.GemmPipelinePreshuffle()
FOR_CDNA = Gemm(target="gfx942")


def only(*places):
    return pytest.mark.parametrize("where", places, indirect=True)


def activations(*shape, dtype=BF16):
    return among_nan(normal(*shape, dtype=dtype))


def check_default(where, spec, a, b, expected, slack, **keywords):
    """Returns the source."""
    check(where.crowded, spec, a, b, expected, slack, **keywords)
    plan = where.spec(spec).plan(a, b, **keywords)
    assert plan.spec.pipeline == PRESHUFFLE
    return plan.source


# ---- Plain weights ----


@pytest.mark.parametrize(
    ("where", "dtype"),
    [("gfx90a", F16), ("host:gfx942", BF16), ("gfx942", np.dtype(pt.float8_e4m3fnuz)), ("gfx950", np.dtype(np.int8))],
    indirect=["where"],
    ids=str,
)
def test_a_prepared_weight_bypasses_lds(where, dtype):
    a, b = operands_of(dtype, 70, 272, 336, "CC")
    gemm = where.spec(Gemm())
    ready = gemm.prepare(b)
    assert (ready.shape, ready.dtype) == (b.shape, dtype)
    source = check_default(where, gemm, a, ready, *product(a, b))
    assert "a_lds" in source and "b_lds" not in source and "b_bands_lds" not in source


def test_each_load_of_a_wave_is_one_kib():
    stored = FOR_CDNA.prepare(np.arange(32 * 64, dtype=np.int16).view(F16).reshape(32, 64).T).arrays["bands"]
    lanes = np.ascontiguousarray(stored.T).view(np.int16).reshape(2, 2, 64, 8)  # bands, loads, lanes and elements
    band, load, lane, element = np.indices(lanes.shape)
    np.testing.assert_array_equal(lanes, (16 * band + lane % 16) * 64 + 32 * load + 8 * (lane // 16) + element)


@pytest.mark.parametrize("shape", [(64, 24), (60, 32), (0, 32)])
def test_sizes_that_the_order_does_not_divide_stay_plain(shape):
    b = normal(*shape)
    np.testing.assert_array_equal(FOR_CDNA.prepare(b), b, strict=True)


@pytest.mark.parametrize("pipeline", {type(each): each for each in pipelines()}.values(), ids=str)
def test_every_pipeline_takes_a_prepared_weight(pipeline):
    a, b = activations(20, 72, dtype=F16), normal(72, 48)
    where = Where("sm_90" if isinstance(pipeline, pt.GemmPipelineWarpSpecialized) else "gfx950")
    assert_product(where(small_spec(pipeline), a, FOR_CDNA.prepare(b)), a, b)


@on("gfx942", "sm_90")
def test_a_prepared_weight_in_other_roles(where):
    w, x = normal(2, 48, 32), normal(3, 1, 5, 48)
    ready = pickle.loads(pickle.dumps(FOR_CDNA.prepare(w)))
    assert_product(where(Gemm(), x, ready), x, w)
    assert_product(where(Gemm(), x[..., :32], ready.mT), x[..., :32], w.mT)
    assert_product(where(Gemm(), ready.mT, x.mT), w.mT, x.mT)
    assert_product(where(Gemm(b_elementwise=lambda b: 2 * b), x, ready), x, 2 * w)
    np.testing.assert_array_equal(where(Elementwise(lambda w: -w), ready), -w, strict=True)
    copied = ready.with_arrays(bands=np.ascontiguousarray(ready.arrays["bands"]))  # in another order of memory
    assert_product(where(Gemm(), x, copied), x, w)


def test_a_prepared_weight_with_unaligned_activations_and_a_gate():
    a, b = normal(20, 73)[:, 1:], normal(72, 96)
    gemm = FOR_CDNA.replace(epilogue=ep.GatedEpilogue(swiglu), traits=pt.TileGemmTraits(realign=True))
    check_default(Where("gfx942"), gemm, a, gemm.prepare(b), *gated(*product(a, b)))


def test_prepared_experts():
    x, w_up, w_down = normal(9, 32), normal(3, 96, 32) / 4, normal(3, 32, 48) / 4
    ids, weights = np.arange(18, dtype=np.int32).reshape(9, 2) % 3, normal(9, 2, dtype=F32)
    moe = FusedMoe(target="gfx942")
    ready = moe.prepare(w_up), moe.prepare(w_down)
    expected = moe.reference(x, w_up, w_down, ids, weights)
    np.testing.assert_array_equal(moe.reference(x, *ready, ids, weights), expected)
    np.testing.assert_allclose(moe(x, *ready, ids, weights), expected, atol=0.03)
    assert "Preshuffle" in repr(moe.plan(x, *ready, ids, weights).spec)


def test_what_a_prepared_weight_refuses():
    ready = FOR_CDNA.prepare(normal(32, 16))
    with pytest.raises(pt.SpecError, match="which no prepared weight's has"):
        ready.with_arrays(bands=ready.arrays["bands"][:-8])
    with pytest.raises(pt.SpecError, match="pass float16, with 2 axes"):
        ready.with_arrays(bands=normal(512, 1, dtype=BF16))
    refusal(FOR_CDNA, "a is bfloat16 and b is float16", normal(4, 32, dtype=BF16), ready)


@pytest.mark.parametrize("use", [np.asarray, np.sum, lambda w: normal(4, 32) @ w, lambda w: w[0], lambda w: w.T])
def test_a_prepared_weight_is_not_taken_for_an_array(use):
    with pytest.raises((pt.SpecError, AttributeError), match=r"call its unshuffle\(\)"):
        use(FOR_CDNA.prepare(normal(32, 16)))


def test_pytorch_does_not_take_a_prepared_weight_for_a_tensor():
    torch = pytest.importorskip("torch")
    plain = torch.ones(32, 32, dtype=torch.float16)
    with pytest.raises(pt.SpecError, match=r"PyTorch's linear cannot read .* unshuffle\(\)"):
        torch.nn.functional.linear(plain, FOR_CDNA.prepare(plain))


# ---- Quantized weights ----


def test_a_quantized_weight_is_not_taken_for_an_array():
    with pytest.raises(pt.SpecError, match=r"call its dequantize\(\)"):
        np.asarray(weight("int4", 32, 16)[0])


@pytest.mark.parametrize(
    ("where", "name", "group", "dtype"),
    [
        ("host:gfx942", "uint4", 128, BF16),
        ("host:gfx942", "int4", 128, F16),
        ("gfx90a", "int4", 32, BF16),
        ("gfx950", "uint4", 416, BF16),
        ("gfx950", "mxfp4", 32, F16),
        ("gfx942", "int8", 416, BF16),
        ("gfx942", "codebook", 96, F16),
    ],
    indirect=["where"],
    ids=str,
)
def test_prepared_codes(where, name, group, dtype):
    a, (b, values) = activations(20, 416, dtype=dtype), weight(name, 416, 80, group)
    ready = where.spec(Gemm()).prepare(b)
    assert ready.form.encoding.preshuffled_axis == -2
    check_default(where, Gemm(), a, ready, *product(a, values))


@pytest.mark.parametrize(
    ("where", "code_dtype", "zeros_dtype", "dtype"),
    [
        ("gfx942", pt.int4, np.int8, F16),
        ("gfx942", pt.uint4, np.uint8, BF16),
        ("gfx942", pt.int4, np.uint8, BF16),  # whose differences have to be rounded
        ("gfx950", pt.uint4, np.uint8, F16),
        ("gfx950", pt.int4, np.int8, BF16),
    ],
    indirect=["where"],
)
def test_every_code_against_every_byte_of_zeros(where, code_dtype, zeros_dtype, dtype):
    nibbles, zeros = np.tile(np.arange(16), (256, 2)), np.arange(256, dtype=np.uint8).view(zeros_dtype)[:, None]
    b = pt.Quantized(packed(nibbles), np.ones((256, 1), F32), zeros, block=(1, 32), code_dtype=code_dtype).mT
    expected = (nibbles if code_dtype == pt.uint4 else (nibbles ^ 8) - 8) - f64(zeros)
    gemm = where.spec(Gemm(out_dtype=F32))
    for each in (b, gemm.prepare(b)):
        np.testing.assert_array_equal(where(gemm, np.eye(32, dtype=dtype), each), f64(expected.astype(dtype)).T)


def test_prepared_integers_are_not_offered_as_bytes_in_another_order():
    seen = []

    class Looking(pt.GemmPipelineCompV3):
        def list_refusals(self, shape, case):
            seen.append(case.problem.quantization[1])
            return super().list_refusals(shape, case)

    FOR_CDNA.replace(pipeline=Looking()).plan(normal(4, 64), FOR_CDNA.prepare(weight("int4", 64, 16)[0]))
    assert seen[-1].is_preshuffled and seen[-1].codes is None


@on("gfx942")
def test_the_loop_on_one_two_and_three_steps_of_a_large_tile(where):
    """Such a tile has enough parts to carry the later steps' accesses."""
    gemm = where.spec(Gemm(shape=pt.TileGemmShape((64, 64, 128), (1, 2, 1), (16, 16, 64)), pipeline=PRESHUFFLE))
    gemm = gemm.replace(traits=pt.TileGemmTraits(pad_k=True, persistent=True))
    for k in (128, 224, 320):
        a, (b, values) = activations(70, k), weight("uint4", k, 80, 64)
        check(where.crowded, gemm, a, FOR_CDNA.prepare(b), *product(a, values))


def test_the_default_for_int4_has_a_lean_loop(compiles):
    compiles("gfx942")
    codes, scales = pt.TensorSpec((8192, 4096), "uint8"), pt.TensorSpec((8192, 64), F16)
    b = FOR_CDNA.prepare(pt.Quantized(codes, scales, block=(1, 128), code_dtype=pt.int4).mT)
    plan = FOR_CDNA.plan(pt.TensorSpec((8192, 8192), F16), b)
    compiled = plan.compile()
    loop = main_loop(compiled.assembly)
    assert compiled.resources.spills == 0 and not loop.waits_for_all_loads
    assert loop.others < 2 * loop.counts["matrix"]
    assert not [
        each for each in plan.explain().findings if each.cause == "bank conflict" and "epilogue" not in each.line
    ]


@on("sm_90")
@pytest.mark.parametrize("name", ["uint4", "int8"])
def test_codes_that_were_prepared_for_cdna_elsewhere(where, name):
    a, (b, values) = activations(5, 128), weight(name, 128, 48, 64)
    ready = FOR_CDNA.prepare(b)
    check(where, Gemm(), a, ready, *product(a, values))
    check(where, Gemm(), a[:, :48], ready.mT, *product(a[:, :48], values.T))


@on("gfx942")
@pytest.mark.parametrize("a_block", [(1, 64), (1, 320)])
def test_both_operands_scaled_in_groups_of_rows(where, a_block):
    (a, of_a), (b, of_b) = quantized("int8", 50, 320, block=a_block), weight("int8", 320, 48, 320, batch=(3,))
    a.scales[-1] = np.nan
    ends, gemm = np.array([7, 7, 41], np.int32), GroupedGemm(pipeline=PRESHUFFLE, split_k=2)
    parts = product(of_a[:7], of_b[0]), product(of_a[7:41], of_b[2]), np.zeros((2, 9, 48))
    expected, slack = map(np.concatenate, zip(*parts))
    out = where(gemm, a, FOR_CDNA.prepare(b), offsets=ends, out=np.empty((50, 48), F32))
    assert np.all(abs(out - expected) <= slack + 2.0**-22 * abs(expected))


@pytest.mark.parametrize(("where", "columns"), [("gfx942", 32), ("host:gfx950", 64)], indirect=["where"])
def test_both_operands_scaled_in_blocks_under_a_tile_of_192_rows(where, columns):
    """The two scales are joined on their way to LDS, and a wave has too many sums to read ahead."""
    shape = pt.TileGemmShape((192, 64, 64), (2, 1, 1), (32, 32, 32))
    gemm = where.spec(Gemm(pipeline=PRESHUFFLE, shape=shape))
    a, of_a = quantized("fp8", 200, 160, block=(1, 64), target=where.target)
    b, of_b = weight("fp8", 160, 80, 64, columns=columns, target=where.target)
    check(where.crowded, gemm, a, gemm.prepare(b), *product(of_a, of_b))


def test_the_default_for_block_fp8_has_a_lean_loop(compiles):
    compiles("gfx950")
    codes, gemm = pt.TensorSpec((8192, 8192), FP8), Gemm(target="gfx950")
    a, b = (pt.Quantized(codes, pt.TensorSpec((8192 // rows, 64), F32), block=(rows, 128)) for rows in (1, 128))
    compiled = gemm.plan(a, gemm.prepare(b.mT)).compile()
    loop = main_loop(compiled.assembly)
    assert compiled.resources.spills == 0 and not loop.waits_for_all_loads
    assert loop.others < 12 * loop.counts["matrix"]  # Triton's has 12 for each


# ---- MXFP4 and MXFP8 ----


def microscaled_pair(of_a, of_b, m, n, k, batch=()):
    (a, a_values), (b, b_values) = microscaled(of_a, m, k), microscaled(of_b, *batch, n, k, seed=1)
    return a, b.mT, a_values, b_values.mT


@pytest.mark.parametrize(
    ("where", "of_a", "of_b", "n", "k"),
    [
        ("gfx950", FP4, FP4, 80, 800),
        ("gfx950", FP8, FP8, 72, 400),
        ("host:gfx950", FP8, FP4, 80, 416),
        ("gfx950", FP4, BF8, 80, 256),
    ],
    indirect=["where"],
)
def test_microscaled_operands_take_the_scaled_instruction(where, of_a, of_b, n, k):
    a, b, a_values, b_values = microscaled_pair(of_a, of_b, 37, n, k)
    b = where.spec(Gemm()).prepare(b) if n == 80 else b
    assert "pt_mfma_microscaled_16x16x128" in check_default(where, Gemm(), a, b, *product(a_values, b_values))


@pytest.mark.parametrize(
    ("fields", "instruction"),
    [
        ({"split_k": 3}, "microscaled_16x16x128"),
        ({"partitioner": pt.StreamKTilePartitioner()}, "microscaled_16x16x128"),
        ({"shape": pt.TileGemmShape((64, 64, 128), (1, 2, 1), (32, 32, 64))}, "microscaled_32x32x64"),
        ({"traits": pt.TileGemmTraits(transpose_c=False)}, "microscaled_16x16x128"),
        ({"shape": COMP_V3.shape}, "32x32x16_bf16"),
    ],
    ids=str,
)
def test_microscaled_operands_under_other_fields(fields, instruction):
    a, b, a_values, b_values = microscaled_pair(FP8, FP4, 37, 136, 544)
    assert instruction in check_default(Where("gfx950"), Gemm(**fields), a, b, *product(a_values, b_values))


def test_microscaled_groups_with_a_gate():
    a, b, a_values, b_values = microscaled_pair(FP4, FP4, 40, 96, 288, batch=(3,))
    parts = product(a_values[:7], b_values[0]), product(a_values[7:37], b_values[2]), np.zeros((2, 3, 96))
    expected = gated(*map(np.concatenate, zip(*parts)))
    gemm = GroupedGemm(target="gfx950", epilogue=ep.GatedEpilogue(swiglu))
    source = check_default(Where("gfx950"), gemm, a, gemm.prepare(b), *expected, offsets=np.array([7, 7, 37], "i4"))
    assert "microscaled" in source


def test_microscaled_operands_that_cannot_be_loaded_in_vectors_are_converted():
    a, b, a_values, b_values = microscaled_pair(FP4, FP4, 9, 24, 72)
    gemm, rows = Gemm(target="gfx950"), np.array([3, 0, 3], np.int32)
    assert "microscaled" not in gemm.plan(a, b).source
    check(Where("gfx950"), gemm, a, b, *product(a_values, b_values))
    a, b, a_values, b_values = microscaled_pair(FP8, FP8, 9, 24, 128)
    check(Where("gfx950"), gemm, pt.Gathered(a, rows), b, *product(a_values[rows], b_values))


def test_mxfp4_with_a_byte_for_each_code_is_converted():
    codes = normal(32, 128).astype(pt.float4_e2m1fn)
    a = pt.Quantized(codes, np.full((32, 4), 2, pt.float8_e8m0fnu), block=(1, 32))
    assert_product(Gemm(target="gfx950", out_dtype=F32)(a, a.mT), 2 * f64(codes), 2 * f64(codes).T)


@only("gfx950", "host:gfx950")
def test_the_ends_of_e8m0_in_the_scaled_instruction(where):
    """Each row has one code that is not 0, in the second of its blocks."""
    exponents = np.full((16, 2), 127, np.uint8)
    exponents[:, 1] = [0, 254, 255, 127] * 4
    nibbles = np.zeros((16, 64), np.int64)
    nibbles[:, 40] = np.arange(16) // 4 * 4 + 2
    matrix = pt.Quantized(packed(nibbles), exponents.view(pt.float8_e8m0fnu), block=(1, 32), code_dtype=FP4)
    values = FLOAT4[nibbles[:, 40]] * np.where(exponents[:, 1] == 255, np.nan, 2.0 ** (f64(exponents[:, 1]) - 127))
    with np.errstate(over="ignore"):
        expected = np.outer(values, values).astype(F32)
    np.testing.assert_array_equal(where(Gemm(out_dtype=F32), matrix, matrix.mT), expected)
