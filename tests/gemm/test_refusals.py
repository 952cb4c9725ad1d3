"""Bad input is refused with its numbers, before anything is written, and the advice works as it is written."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import Gemm
from tests.support import BF16, COMP_V3, F32, advised, among_sentinels, assert_product, normal, operands, refusal

A, B = operands(40, 24, 100)


def test_a_tile_that_does_not_divide():
    with pytest.raises(pt.SpecError, match="M of 100 is not a multiple of 2 warps x 32 = 64") as caught:
        pt.TileGemmShape((100, 128, 32), (2, 2, 1), (32, 32, 16))
    shape = pt.TileGemmShape(advised(str(caught.value), r"(?<=block_tile=)"), (2, 2, 1), (32, 32, 16))
    assert_product(Gemm(shape=shape)(A, B), A, B)


def shaped(*shape, target="gfx942", **fields):
    return Gemm(shape=pt.TileGemmShape(*shape), target=target, **fields)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (shaped((256, 256, 128)), r"131072 bytes of LDS, 65536 \(a\) \+ 65536 \(b\), and gfx942 has 65536"),
        (shaped((256, 128, 32), (8, 4, 1), (32, 32, 16)), "2048 threads, and gfx942 allows 1024"),
        (shaped((64, 64, 32), (2, 2, 1), (8, 8, 16)), "no multiple of gfx942's float16 instructions, 32x32x8"),
        (shaped((256, 256, 64), (2, 2, 1), (32, 32, 16), target="sm_90"), "256 x 256 / 128 threads = 512 registers"),
        (Gemm(pipeline=pt.GemmPipelineWarpSpecialized(), target="gfx942"), "sm_90 has and gfx942 lacks"),
        (Gemm(pipeline=pt.GemmPipelineWarpSpecialized(stages=40), target="sm_90"), "sm_90 has 232448"),
        (COMP_V3.replace(traits=pt.TileGemmTraits(pad_k=False)), "multiple of 32, but 4 are left over"),
    ],
    ids=["lds", "threads", "warp tile", "registers", "pipeline", "stages", "pad"],
)
def test_parts_that_cannot_run_come_with_a_spec_that_can(spec, reason):
    text = refusal(spec, reason, A, B, out=among_sentinels(40, 24))
    assert_product(advised(text, r"spec\.replace", spec=spec)(A, B), A, B)


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (A, B.T, "K is both 100 and 24; if b is stored as"),
        (A, B[:-1], "K is both 100 and 99"),
        (A, B.astype(BF16), r"a is float16 and b is bfloat16; convert one, as in b.astype\(a.dtype\)"),
        (A.astype(float), B.astype(float), "a has the dtype float64"),
        (A.astype(complex), B.astype(complex), "a has the dtype complex128"),
        (A > 0, B > 0, "a has the dtype bool"),
        (normal(2, 4, 8), normal(3, 8, 4), "batch axes do not broadcast"),
        (A.tolist(), B, "a is a list"),
        (2.0, B, "a is a number"),
    ],
    ids=range(9),
)
def test_operands_that_do_not_match(a, b, reason):
    refusal(COMP_V3, reason, a, b)


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({}, "needs the argument 'bias'"),
        ({"baias": normal(24)}, "unexpected keyword 'baias'; did you mean 'bias'"),
        ({"bias": normal(40)}, r"does not broadcast to \(40, 24\). For one value in each row, pass bias\[:, None\]"),
        ({"bias": "1"}, "bias is a str"),
        ({"bias": 1, "out": normal(24, 40)}, r"the result has \(40, 24\)"),
        ({"bias": 1, "out": normal(40, 24, dtype=F32)}, "out is float32, but out_dtype is float16"),
        ({"bias": 1, "mode": "cpu"}, "mode='cpu' is not a mode"),
    ],
)
def test_keywords_that_do_not_match(keywords, reason):
    refusal(COMP_V3.replace(epilogue=lambda c, bias: c + bias, out_dtype=np.float16), reason, A, B, **keywords)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Gemm(target="gfx906"), "target='gfx906', but it must be 'gfx90a' or"),
        (lambda: Gemm(shape=(128, 128, 32)), r"such as TileGemmShape\(\(128, 128, 32\)\)"),
        (lambda: Gemm(pipeline=pt.GemmPipelineCompV3), r"such as GemmPipelineCompV3\(\)"),
        (lambda: Gemm(split_k=0), "an integer of 1 or more"),
        (lambda: Gemm(out_dtype="float64"), "the result would be float64"),
        (lambda: Gemm().replace(tile=1), "no field 'tile'"),
        (lambda: pt.TileGemmShape((128, 128)), "three positive integers"),
    ],
)
def test_a_bad_field_is_refused_at_once(make, reason):
    with pytest.raises(pt.SpecError, match=reason):
        make()


def test_a_wgmma_that_ptxas_could_not_place():
    spec = Gemm(shape=pt.TileGemmShape((192, 224, 64), (12, 1, 1)), pipeline=pt.GemmPipelineWarpSpecialized())
    refusal(spec.replace(target="sm_90"), "needs 138 registers .* start with 128", normal(8, 8), normal(8, 8))
