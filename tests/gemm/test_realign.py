"""Unaligned operands through padded copies."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import BatchedContraction, Gemm
from tests.support import F32, advised, among_nan, assert_product, normal, on, refusal

REALIGNING = Gemm(traits=pt.TileGemmTraits(realign=True))
everywhere = on("sm_90", "gfx942", "host:gfx942")


def odd(*shape, order="C", dtype=np.float16):
    """Off every alignment, among NaN."""
    return among_nan(normal(*shape[:-2], shape[-2] + 1, shape[-1] + 1, dtype=dtype), order)[..., 1:, 1:]


@everywhere
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_both_operands_in_either_layout(where, orders):
    where.check(REALIGNING, odd(67, 261, order=orders[0]), odd(261, 75, order=orders[1]))


@everywhere
def test_one_operand_that_is_shared_by_the_batch_is_copied_once(where):
    a, b, gemm = normal(3, 40, 72), odd(72, 33), REALIGNING.replace(split_k=1)
    assert where.spec(gemm).plan(a, b).workspace_bytes == 72 * 64 * 2
    where.check(gemm, a, b)
    where.check(gemm.replace(split_k=2), odd(2, 9, 131), normal(2, 131, 16))


@on("sm_90", "gfx1201")
def test_steps_reversals_other_types_and_empty_sums(where):
    where.check(REALIGNING, normal(40, 90)[::-1, ::2], normal(45, 24))
    where.check(REALIGNING, odd(20, 35, dtype=F32), odd(35, 9, dtype=F32))
    a, b = (x.astype(np.int8) for x in (50 * normal(20, 35), 50 * normal(9, 35).T))
    np.testing.assert_array_equal(where(REALIGNING, a, b), a.astype(int) @ b)
    plan = where.spec(REALIGNING).plan(odd(20, 35), odd(35, 9))
    assert not plan(odd(20, 35)[:, :0], odd(35, 9)[:0], mode=where.mode).any()


def test_padding_does_not_keep_a_promise_for_the_user():
    spec = Gemm(traits=pt.TileGemmTraits(realign=True, pad_k=False), shape=pt.TileGemmShape((64, 64, 32)))
    refusal(spec, "promises that K is a multiple of 32, but 31 are left", normal(64, 63), normal(63, 64))


def test_it_is_refused_where_it_would_change_nothing():
    a, b = normal(8, 8), normal(8, 8)
    text = refusal(REALIGNING, "realign=True copies .* and there is none", a, b)
    assert_product(advised(text, r"spec\.replace", spec=REALIGNING)(a, b), a, b)
    exact = normal(16, 8, dtype=F32)  # only wgmma, which takes no exact fp32, would want it turned
    refusal(REALIGNING.replace(target="sm_90"), "realign=True copies .* and there is none", exact, exact.T.copy())
    refusal(pt.ops.GroupedGemm(traits=REALIGNING.traits), "not offered for groups", [odd(7, 33)], [odd(33, 9)])


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942"])
def test_only_a_large_product_chooses_it_and_the_plan_says_so(target):
    def plan(spec, size):
        return spec.replace(target=target).plan(*[pt.TensorSpec((size, size), "float16")] * 2)

    for large in (plan(Gemm(), 2047), plan(BatchedContraction("mk,kn->mn"), 2047)):
        assert "realign" in large.name and large.workspace_bytes == 2 * 2047 * 2048 * 2
        assert isinstance(large.spec.pipeline, pt.GemmPipelineWarpSpecialized) == (target == "sm_90")
    for other in [plan(Gemm(), 33), plan(Gemm(), 2048), plan(Gemm(traits=pt.TileGemmTraits(realign=False)), 2047)]:
        assert other.spec.traits.realign is False and other.workspace_bytes == 0


def test_on_amd_a_copy_is_read_through_a_buffer_unless_it_might_outgrow_one():
    gemm = REALIGNING.replace(target="gfx942")
    b = pt.TensorSpec((257, 512), "float16")
    small, padded_past_a_gib = (pt.TensorSpec((rows, 257), "float16") for rows in (512, 2_000_000))
    plan = gemm.plan(small, b)
    assert "pt_load_global" not in plan.source
    for spec in (gemm, plan.spec):
        assert "pt_load_global" in spec.plan(padded_past_a_gib, b).source
