"""The fused GEMM that introduces the library, used in every way that the introduction shows."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from tests.support import BF16, F16, assert_close, fp32_steps, gelu, normal, on, operands, product, unit

gemm = Gemm(
    shape=pt.TileGemmShape(block_tile=(128, 128, 32), block_warps=(2, 2, 1), warp_tile=(32, 32, 16)),
    partitioner=pt.GemmSpatiallyLocalTilePartitioner(group_num=8, m01=4),
    pipeline=pt.GemmPipelineCompV3(),
    epilogue=ep.ScaleScalarOp("alpha")
    >> ep.CastAndStoreToLdsOp()
    >> ep.LoadFromLdsOp()
    >> ep.ElementwiseOp(lambda c, bias, residual: lang.gelu(c + bias) + residual)
    >> ep.StoreOp()
    >> ep.MoveWindowsOp(),
)


def problem(m, n, k, dtype=F16):
    a, b = operands(m, n, k, dtype)
    return a, b, {"alpha": 0.5, "bias": normal(n, dtype=dtype), "residual": normal(m, n, dtype=dtype)}


def expected(a, b, alpha, bias, residual):
    c, slack = product(a, b)
    through_lds = alpha * (slack + unit(a.dtype) * np.abs(c))
    value = gelu(alpha * c + bias.astype(float)) + residual.astype(float)
    return value, 1.13 * through_lds + fp32_steps(c, bias, residual)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(256, 128, 96, F16), (130, 135, 67, BF16)], ids=str)
def test_it_is_right(where, m, n, k, dtype):
    a, b, args = problem(m, n, k, dtype)
    e = where(gemm, a, b, **args)
    assert (type(e), e.dtype) == (np.ndarray, dtype)
    assert_close(e, *expected(a, b, **args))


def test_a_call_a_report_and_a_plan_agree_with_each_other_and_the_reference():
    a, b, args = problem(128, 128, 64)
    e = gemm(a, b, **args)
    assert_close(e, *expected(a, b, **args))
    assert np.array_equal(gemm.simulate(a, b, **args).output, e)
    assert np.array_equal(gemm.plan(a, b, **args)(a, b, **args), e)
    np.testing.assert_allclose(gemm.reference(a, b, **args), expected(a, b, **args)[0], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("target", "instruction"), [("gfx942", "v_mfma_f32_32x32x8"), ("sm_90", "mma.sync")])
def test_it_compiles_to_matrix_instructions_without_spills(compiles, target, instruction):
    compiles(target)
    square = pt.TensorSpec((4096, 4096), F16)
    plan = gemm.replace(target=target).plan(square, square, alpha=1, bias=pt.TensorSpec((4096,), F16), residual=square)
    assert "#include" not in plan.source
    compiled = plan.compile()
    assert compiled.binary.startswith(b"\x7fELF")
    assert instruction in compiled.assembly
    assert compiled.resources.spills == 0
    assert compiled.resources.registers >= 128 * 128 // plan.block
    assert compiled.resources.lds_bytes >= 2 * 128 * 32 * 2


@on("gfx942", "sm_80", "sm_90")
def test_the_short_way(where):
    fast = Gemm(epilogue=lambda c, bias: lang.relu(c + bias))
    a, b, args = problem(200, 136, 72)
    c, slack = product(a, b)
    bias = args["bias"]
    assert_close(where(fast, a, b, bias=bias), np.maximum(c + bias, 0), slack + fp32_steps(c, bias))
