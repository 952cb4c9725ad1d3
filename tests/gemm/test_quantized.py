"""Products with a `Quantized` operand."""

import pickle
import re
from unittest import mock

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm, GroupedGemm
from tests.amd_host.device import cpu_tensors_on, host_device
from tests.gemm.choices import Choices
from tests.gemm.formats import (
    FLOAT4,
    FORMATS,
    TARGETS,
    Codebook,
    check,
    example_pipeline,
    float8_of,
    gated,
    packed,
    quantized,
    skip_without_float8,
    swiglu,
    weight,
)
from tests.support import (
    BF16,
    COMP_V3,
    F16,
    F32,
    among_nan,
    assert_close,
    assert_product,
    f64,
    normal,
    on,
    on_every_pipeline,
    on_hopper,
    product,
    refusal,
)

amd_and_hopper = on("gfx942", "sm_90")


def activations(*shape, dtype=BF16):
    return among_nan(normal(*shape, dtype=dtype))


def check_weight(run, spec, a, b, values, **options):
    return check(run, spec, a, b, *product(a, values), **options)


def check_eight_bits(where, spec, name, m, n, k, a_block, b_block, run=None):
    skip_without_float8(where, name)
    a, of_a = quantized(name, m, k, block=a_block, target=where.target)
    b, of_b = weight(name, k, n, b_block[1], columns=b_block[0], target=where.target)
    sums, slack = product(of_a, of_b)
    check(run or where, spec, a, b, sums, slack * where.coarseness(a.code_dtype))
    return where.spec(spec).plan(a, b)


def check_block_fp8(where, spec, m, n, k, run=None):
    check_eight_bits(where, spec, "fp8", m, n, k, (1, 128), (128, 128), run)


# ---- Formats ----


@on(*TARGETS)
@pytest.mark.parametrize("name", FORMATS)
def test_each_format(where, name):
    """Neither the groups nor the tiles divide the matrix. Targets take turns with the dtypes and with `prepare`."""
    turn = FORMATS.index(name) + TARGETS.index(where.target)
    a, (b, values) = activations(5, 160, dtype=(F16, BF16)[turn % 2]), weight(name, 160, 40, 64, target=where.target)
    check_weight(where, Gemm(), a, where.spec(Gemm()).prepare(b) if turn // 2 % 2 else b, values)


@on_hopper
@pytest.mark.parametrize("name", FORMATS)
def test_hopper_converts_each_format_in_registers(where, name):
    """With the other dtype and order than above."""
    turn, gemm = FORMATS.index(name) + TARGETS.index("sm_90"), where.spec(Gemm())
    a, (b, values) = activations(20, 160, dtype=(BF16, F16)[turn % 2]), weight(name, 160, 72, 64)
    b = b if turn // 2 % 2 else gemm.prepare(b)
    check_weight(where, gemm, a, b, values, dtype=a.dtype)
    assert isinstance(gemm.plan(a, b).spec.pipeline, pt.GemmPipelineMixedInput)


@pytest.mark.parametrize(
    ("where", "name"), [*(("host:gfx942", name) for name in FORMATS), ("host:gfx1100", "uint4")], indirect=["where"]
)
def test_each_format_as_amd_source(where, name):
    a, (b, values) = activations(5, 96), weight(name, 96, 40, 64, target=where.target)
    gemm = Gemm(target=where.target, shape=pt.TileGemmShape((32, 32, 32)))
    check_weight(where, gemm, a, gemm.prepare(b) if FORMATS.index(name) % 2 else b, values)


@amd_and_hopper
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_code_against_every_zero_and_the_ends_of_the_scales(where, dtype):
    codes, zeros = np.tile(np.arange(16), (64, 2)), np.tile(np.arange(16, dtype=np.uint8), 4)[:, None]
    scales = np.array([1, 0, 2.0**-24, 65504], F16).repeat(16)[:, None]
    b = pt.Quantized(packed(codes), scales, zeros, block=(1, 32), code_dtype=pt.uint4).mT
    out = where(Gemm(out_dtype=F32), np.eye(32, dtype=dtype), b)
    np.testing.assert_array_equal(out, ((codes - f64(zeros)) * f64(scales)).T)


@amd_and_hopper
def test_the_ends_of_e8m0(where):
    codes, exponents = np.tile(np.arange(16), (8, 2)), np.array([0, 254, 255, 127] * 2, np.uint8)[:, None]
    b = pt.Quantized(packed(codes), exponents.view(pt.float8_e8m0fnu), block=(1, 32), code_dtype=pt.float4_e2m1fn).mT
    a = (np.eye(32) * np.tile([2.0**-4, 2.0**20], 16)[:, None]).astype(BF16)
    scales = np.where(exponents == 255, np.nan, 2.0 ** (f64(exponents) - 127))
    with np.errstate(over="ignore"):
        expected = (f64(a) @ FLOAT4[codes].T * scales.T).astype(F32)
    np.testing.assert_array_equal(where(Gemm(out_dtype=F32), a, b), expected)


@amd_and_hopper
@pytest.mark.parametrize("zero", [8, np.full((24, 2), 3, F32), np.full((24, 2), -5, np.int32)], ids=["one", "f", "i"])
def test_other_kinds_of_zeros(where, zero):
    codes = np.random.default_rng(0).integers(0, 16, (24, 64))
    b = pt.Quantized(packed(codes), np.ones((24, 2), F32), zero, block=(1, 32), code_dtype=pt.uint4).mT
    check_weight(where, Gemm(), activations(5, 64), b, (codes - np.max(zero)).T)


def test_ocp_codes_on_gfx942_are_refused_until_prepared():
    gemm, a, (b, values) = Gemm(target="gfx942", out_dtype=F32), activations(5, 64), weight("fp8", 64, 24)
    b.codes[:2], values[:2] = -0.0, 0  # whose bits are NaN there
    refusal(gemm, r"b = spec\.prepare\(b\)", a, b)
    assert_product(gemm(a, gemm.prepare(b)), a, values)


@amd_and_hopper
@pytest.mark.parametrize(("checkpoint_format", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_with_shuffled_groups(where, checkpoint_format, less):
    rng, k, n = np.random.default_rng(0), 160, 24
    codes, zeros, groups = rng.integers(0, 16, (k, n)), rng.integers(1, 16, (3, n)), rng.permutation(k) // 64
    scales = rng.uniform(0.5, 1, (3, n)).astype(F16)
    words = packed(codes.T).copy("C").view(np.int32).T, packed(zeros - less).view(np.int32)
    b = pt.Quantized.from_gptq(*words, scales, groups.astype(np.int32), checkpoint_format=checkpoint_format)
    values, a = (codes - zeros[groups]) * f64(scales)[groups], activations(5, k, dtype=F16)
    check_weight(where, Gemm(), a, where.spec(Gemm()).prepare(b) if less else b, values)
    if less:  # the shuffled axis as N, as the gradient of the activations has it
        check_weight(where, Gemm(), activations(5, n), b.mT, values.T)


# ---- Blocks, and which operand has them ----


@amd_and_hopper
@pytest.mark.parametrize(("group", "columns"), [(24, 1), (16, 16), (200, 1), (96, 24)])
def test_blocks_that_suit_no_tile(where, group, columns):
    check_weight(where, Gemm(), activations(9, 200, dtype=F16), *weight("uint4", 200, 40, group, columns=columns))


@amd_and_hopper
@pytest.mark.parametrize("fields", [{"split_k": 3}, {"partitioner": pt.StreamKTilePartitioner()}], ids=str)
def test_parts_of_k_that_cut_a_block(where, fields):
    gemm = Gemm(shape=pt.TileGemmShape((64, 64, 64)), **fields)
    check_weight(where.crowded, gemm, activations(20, 448), *weight("uint4", 448, 136, 192))


@amd_and_hopper
@pytest.mark.parametrize(("of_a", "of_b"), [("uint4", None), ("int8", "mxfp4")])
def test_a_quantized_a(where, of_a, of_b):
    a, values = quantized(of_a, 40, 96, block=(1, 64))
    b, other = weight(of_b, 96, 24) if of_b else [activations(96, 24, dtype=F16)] * 2
    check(where, Gemm(), a, b, *product(values, other))
    assert Gemm().outputs(a, b) == pt.TensorSpec((40, 24), BF16 if of_b else F16, (24, 1))


@on("gfx942", "gfx950", "gfx1201", "sm_90")
def test_block_fp8(where):
    check_block_fp8(where, Gemm(), 40, 136, 272)


@on("gfx90a", "gfx950", "gfx1100", "sm_80", "sm_90")
def test_two_operands_of_int8_are_multiplied_as_such(where):
    plan = check_eight_bits(where, Gemm(), "int8", 40, 72, 272, (1, 128), (1, 64))
    assert re.search(r"mfma_i32|wmma_i32|s32\.s8\.s8", plan.source)


@on_hopper
@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize(
    "fields",
    [
        {"split_k": 4},  # the last part has no step
        {"pipeline": pt.GemmPipelineWarpSpecialized(pingpong=True), "shape": pt.TileGemmShape((64, 64, 128))},
        {"pipeline": pt.GemmPipelineWarpSpecialized(cluster=2, stages=2), "shape": pt.TileGemmShape((128, 64, 128))},
    ],
    ids=["split", "pingpong", "cluster"],
)
def test_scales_of_rows_and_columns_are_applied_after_the_loop(where, name, fields):
    check_eight_bits(where, Gemm(**fields), name, 150, 200, 272, (1, 272), (1, 272), where.crowded)


@on_hopper
@pytest.mark.parametrize("code_dtype", [pt.float8_e4m3fn, pt.float8_e5m2])
def test_every_code_of_an_8_bit_float(where, code_dtype):
    codes = np.zeros((256, 32), np.uint8)
    codes[np.arange(256), np.arange(256) % 32] = np.arange(256)
    b = pt.Quantized(codes.view(code_dtype), np.ones((256, 1), F32), block=(1, 32)).mT
    result = where(Gemm(pipeline=pt.GemmPipelineMixedInput(), out_dtype=F32), np.ones((1, 32), BF16), b)
    np.testing.assert_array_equal(result[0], np.arange(256, dtype=np.uint8).view(code_dtype).astype(F32))


@amd_and_hopper
@pytest.mark.parametrize(("of_a", "of_b"), [((3, 1), ()), ((), (2,)), ((2, 1), (3,))])
def test_batches_fold_and_broadcast(where, of_a, of_b):
    a, (b, values) = normal(*of_a, 5, 64, dtype=BF16), weight("uint4", 64, 24, batch=of_b)
    assert_product(where(Gemm(), a, b), a, values)


@amd_and_hopper
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (5, 0, 32), (5, 8, 0)])
def test_empty_sizes(where, m, n, k):
    b = pt.Quantized(np.ones((n, k), np.int8), np.ones((n, k // 32), F32), block=(1, 32)).mT
    np.testing.assert_array_equal(where(Gemm(), normal(m, k), b), np.zeros((m, n)))


@amd_and_hopper
@pytest.mark.parametrize(("name", "group"), [("int8", 32), ("int4", 24)])
def test_groups_in_lists_with_formats_of_their_own(where, name, group):
    other = weight(name, 96, 8, group)
    a, (b, values) = [activations(9, 64), activations(3, 96)], zip(weight("int4", 64, 24), other)
    for out, each, matrix in zip(where(GroupedGemm(), a, list(b)), a, values):
        assert_product(out, each, matrix)


@amd_and_hopper
def test_copies(where):
    a, b, values = normal(70, 131, dtype=BF16)[:, 1:], *weight("uint4", 130, 72)
    check_weight(where, Gemm(traits=pt.TileGemmTraits(realign=True)), a, b, values)
    a, values = quantized("int8", 70, 130)
    b = normal(130, 73, dtype=BF16)
    check(where, Gemm(traits=pt.TileGemmTraits(realign=True)), a, b, *product(values, b))


# ---- Pipelines ----


@on_every_pipeline("gfx942")
def test_every_pipeline_scales_without_rounding_or_overflow(where, gemm):
    a, (b, values) = activations(70, 160, dtype=F16), weight("uint4", 160, 40, 64)
    b.scales[...] *= 2**8
    b.scales[...] *= 2**8  # so that many weights pass the largest fp16
    if isinstance(gemm.pipeline, pt.GemmPipelineAsync):
        refusal(gemm.replace(target="gfx942"), "has to pass through registers", a, b)
    elif getattr(gemm.pipeline, "cluster", 1) > 1:
        refusal(where.spec(gemm), "shares B out by TMA, but it is quantized", a, b)
    else:
        check_weight(where, gemm, a, b, values * 2**16)


@on("gfx942", "sm_80")
def test_a_pipeline_that_knows_no_scales_gets_rounded_elements(where):
    a, (b, values) = activations(70, 160, dtype=F16), weight("uint4", 160, 40, 64)
    gemm = Gemm(shape=pt.TileGemmShape((64, 64, 64)), pipeline=example_pipeline(), split_k=2, out_dtype=F32)
    assert_product(where(gemm, a, b), a, values.astype(F16))


def test_the_mixed_input_pipeline_says_what_it_cannot_take():
    gemm, a, (b, _) = Gemm(pipeline=pt.GemmPipelineMixedInput(), target="sm_90"), normal(8, 64), weight("int4", 64, 64)
    assert "by a pt.Quantized b" in gemm.why_unsupported(a, normal(64, 64))[0]
    assert "spec.prepare(b)" in gemm.why_unsupported(a, quantized("int4", 64, 64, block=(32, 1))[0])[0]
    assert "needs TMA and wgmma" in gemm.replace(target="gfx942").why_unsupported(a, b)[0]


@on_hopper
@pytest.mark.parametrize(
    ("tile", "warps", "fields"),
    [
        ((256, 128, 128), 8, {"cluster": 2, "pingpong": False}),
        ((64, 128, 256), 4, {"cluster": 1, "pingpong": True}),
        ((128, 192, 128), 8, {"cluster": 1, "pingpong": False}),
    ],
    ids=str,
)
def test_hoppers_large_tiles_of_block_fp8(where, tile, warps, fields):
    gemm = Gemm(shape=pt.TileGemmShape(tile, (warps, 1, 1)), pipeline=pt.GemmPipelineWarpSpecialized(**fields))
    check_block_fp8(where, gemm, 260, 264, 400, where.crowded)


@on_hopper
@pytest.mark.parametrize("tile", [(48, 192, 128), (160, 128, 64)], ids=str)
def test_hoppers_mixed_tiles_with_several_to_a_block(where, tile):
    gemm = where.spec(Gemm(shape=pt.TileGemmShape(tile), pipeline=pt.GemmPipelineMixedInput(stages=2)))
    b, values = weight("uint4", 352, 200, 96)
    check_weight(where.crowded, gemm, activations(2 * tile[0] + 3, 352), gemm.prepare(b), values)


@on_hopper
def test_stages_that_the_warps_of_the_scales_do_not_divide(where):
    gemm = Gemm(shape=pt.TileGemmShape((8, 64, 64)), pipeline=pt.GemmPipelineMixedInput(stages=4), split_k=1)
    check_weight(where, gemm, activations(5, 704), *weight("int4", 704, 8, 64))


@amd_and_hopper
def test_the_tuners_candidates(where):
    gemm, a, (b, values) = where.spec(Gemm(out_dtype=F32)), activations(20, 256), weight("uint4", 256, 72, 128)
    candidates = Choices(gemm).for_the_tuner(a, b)
    of_each_kind = {type(fields["pipeline"]): fields for fields in candidates}
    for fields in [candidates[0], *of_each_kind.values()]:
        assert_product(where(gemm.replace(**fields), a, b), a, values)


# ---- Plans, and warm calls ----


def test_a_plan_takes_other_sizes_and_no_other_format():
    a, (b, _) = activations(5, 64), weight("int4", 64, 32)
    plan = Gemm(target="gfx942").plan(a, b)
    a, (b, values) = activations(70, 192), weight("int4", 192, 96)
    assert_product(plan(a, b), a, values)
    others = [weight("int4", 192, 96, 64)[0], weight("uint4", 192, 96)[0], activations(96, 192).T]
    others.append(pt.Quantized(b.codes, b.scales, block=(32, 1), code_dtype=pt.uint4, packed_axis=-2))
    others.append(pt.Quantized(b.codes, b.scales, 1, block=(32, 1), code_dtype=pt.int4, packed_axis=-2))
    others.append(Gemm(target="sm_90").prepare(b))
    for other in others:
        with pytest.raises(pt.SpecError):
            plan(a, other)


def test_a_weight_cannot_be_put_together_from_parts_that_do_not_belong_together():
    b, _ = weight("uint4", 64, 8)
    with pytest.raises(pt.SpecError, match="lacks zeros"):
        b.with_arrays(codes=b.codes, scales=b.scales)
    ready = Gemm(target="sm_90").prepare(b)
    with pytest.raises(pt.SpecError, match=r"reordered\) is prepared for wgmma"):
        pt.Quantized(ready.codes, ready.scales, block=ready.block)
    plain, values = weight("int8", 64, 8)
    again = pt.Quantized(plain.codes, plain.scales, block=plain.block, packed_axis=plain.packed_axis)
    np.testing.assert_array_equal(again.dequantize(), values.astype(F32))


@pytest.mark.parametrize(("code_dtype", "entries"), [(pt.int4, 16), (pt.uint4, 8)])
def test_a_code_that_a_users_table_lacks_is_refused_on_the_host(code_dtype, entries):
    codes, tables = np.full((8, 16), 0x91, np.uint8), {"book": np.ones(entries, F32)}
    b = Codebook(codes, np.ones((8, 1), F32), block=(1, 32), code_dtype=code_dtype, tables=tables).mT
    for run in (b.dequantize, lambda: Gemm()(normal(4, 32), b), lambda: Gemm().reference(normal(4, 32), b)):
        with pytest.raises(pt.SpecError, match=f"reads book at -?[789], but it has the entries 0 to {entries - 1}"):
            run()


@on_hopper
def test_codes_of_the_other_vendors_8_bit_floats(where):
    check_weight(where, Gemm(), activations(5, 64), *weight("fp8", 64, 24, target="gfx942"))


def test_a_users_format_keeps_its_ocp_codes_on_gfx942():
    class Squares(pt.Quantized):
        @staticmethod
        def decode(codes):
            return codes * codes

    b = Squares(np.full((32, 8), 1.5, pt.float8_e4m3fn), np.ones((1, 8), F32), block=(32, 1))
    gemm = Gemm(target="gfx942")
    assert (gemm(np.ones((2, 32), F16), gemm.prepare(b)) == 72).all()


def test_stand_ins_explanations_and_pickles():
    gemm, a, (b, values) = Gemm(target="gfx942"), activations(5, 64), weight("codebook", 64, 32)
    codes, scales = pt.TensorSpec((32, 32), "uint8"), pt.TensorSpec((32, 2), F32)
    stand_ins = pt.TensorSpec((5, 64), BF16), pt.Quantized(codes, scales, block=(1, 32), code_dtype=pt.int4).mT
    assert gemm.outputs(*stand_ins).shape == (5, 32)
    assert "gemm_int4" in str(gemm.plan(*stand_ins).explain())
    resolved, restored = pickle.loads(pickle.dumps((gemm.plan(a, b).spec, b)))
    assert_product(resolved(a, gemm.prepare(restored)), a, values)


STEP = 1


class Stepped(pt.Quantized):
    @staticmethod
    def decode(codes):
        return codes * STEP


def test_warm_calls_follow_the_arrays_the_format_and_its_code(monkeypatch):
    torch = pytest.importorskip("torch")
    gemm, a = COMP_V3.replace(out_dtype=F32), normal(5, 64)

    def run(seed, factor):
        codes, scales = np.random.default_rng(seed).integers(-9, 9, (32, 64), np.int8), normal(32, 2, seed=seed)
        b = Stepped(torch.from_numpy(codes), torch.from_numpy(scales), block=(1, 32)).mT
        assert_product(gemm(torch.from_numpy(a), b), a, factor * (codes * f64(scales).repeat(32, 1)).T)

    with cpu_tensors_on(host_device("gfx942")):
        run(0, 1)
        with mock.patch.object(Gemm, "bind_arguments", side_effect=AssertionError("a first call")):
            run(1, 1)
        monkeypatch.setitem(globals(), "STEP", 2)
        run(1, 2)
        monkeypatch.setattr(Stepped, "decode", staticmethod(lambda codes: -codes))
        run(1, -1)


# ---- Models' sizes ----


def model_operands(name, target, m, n=4096, k=4096):
    if name == "block fp8":
        a, b = (
            pt.Quantized(
                pt.TensorSpec((rows, k), float8_of(target)),
                pt.TensorSpec((lang.ceil_div(rows, block), k // 128), F32),
                block=(block, 128),
            )
            for rows, block in ((m, 1), (n, 128))
        )
        return a, b.mT
    codes, scales, zeros = (pt.TensorSpec((n, k // by), dtype) for by, dtype in ((2, "u1"), (128, F16), (128, "u1")))
    b = pt.Quantized(codes, scales, zeros, block=(1, 128), code_dtype=pt.uint4).mT
    return pt.TensorSpec((m, k), BF16), Gemm(target=target).prepare(b)


@pytest.mark.parametrize(
    ("target", "name", "m", "epilogue"),
    [("gfx950", "block fp8", 4096, None), ("gfx1100", "uint4", 4096, ep.GatedEpilogue(swiglu))],
)
def test_defaults_do_not_spill(compiles, target, name, m, epilogue):
    compiles(target)
    assert Gemm(target=target, epilogue=epilogue).plan(*model_operands(name, target, m)).compile().resources.spills == 0


def test_the_producer_has_registers_for_the_scales_of_small_blocks(compiles):
    compiles("sm_90")
    codes, scales = pt.TensorSpec((32, 2880, 1440), "u1"), pt.TensorSpec((32, 2880, 90), pt.float8_e8m0fnu)
    experts = pt.Quantized(codes, scales, block=(1, 32), code_dtype=pt.float4_e2m1fn).mT
    plan = GroupedGemm(target="sm_90").plan(pt.TensorSpec((4, 2880), BF16), experts, offsets=pt.TensorSpec((32,), "i4"))
    assert plan.compile().resources.spills == 0


@on()
@pytest.mark.parametrize("m", [1, 16, 128, 1500])
@pytest.mark.parametrize("name", FORMATS)
def test_several_waves(where, name, m):
    a, (b, values) = activations(m, 1120), weight(name, 1120, 4400, 128, target=where.target)
    check_weight(where, Gemm(), a, b, values, dtype=BF16)
    check(where, Gemm(epilogue=ep.GatedEpilogue(swiglu)), a, Gemm().prepare(b), *gated(*product(a, values)))


@on()
@pytest.mark.parametrize("m", [1, 128, 3000])
def test_several_waves_of_block_fp8(where, m):
    skip_without_float8(where, "fp8")
    check_block_fp8(where, Gemm(), m, 4400, 1168)


@on()
@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_several_waves_with_scales_of_rows_and_columns(where, name):
    check_eight_bits(where, Gemm(), name, 3000, 4400, 1168, (1, 1168), (1, 1168))


@on()
def test_tuning(where, tmp_path):
    a, (b, values) = activations(16, 1024), weight("uint4", 1024, 512, 128)
    tuned = pt.tune(Gemm(out_dtype=F32), a, b, records=tmp_path / "records.json")
    assert_close(where(tuned, a, b), *product(a, values))
