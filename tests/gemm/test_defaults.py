"""What the default kernels are like, on every target."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm
from pytile.targets import TARGETS
from tests.support import BF16, F16, F32, assert_product, normal, on


def matrices(size, dtype, orders):
    return [pt.TensorSpec((size, size), dtype, (size, 1) if order == "C" else (1, size)) for order in orders]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("size", "dtype", "orders"),
    [(8192, F16, "CF"), (4097, BF16, "FC"), (5000, F32, "CC"), (8192, np.dtype("int8"), "CC")],
    ids=str,
)
def test_no_default_spills(compiles, target, size, dtype, orders):
    compiles(target)
    assert Gemm(target=target).plan(*matrices(size, dtype, orders)).compile().resources.spills == 0


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_no_fused_default_spills(compiles, target):
    compiles(target)
    gemm, (a, b) = Gemm(target=target, epilogue=lambda c, d: lang.relu(c + d)), matrices(5000, F16, "CF")
    assert gemm.plan(a, b, d=a).compile().resources.spills == 0


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("orders", ["CF", "CC", "FC"])
@pytest.mark.parametrize(
    ("size", "dtype"), [(8192, F16), (1024, BF16), (512, F16), (8192, F32), (8192, np.int8)], ids=str
)
def test_no_default_main_loop_has_bank_conflicts(target, orders, size, dtype):
    spec = Gemm(target=target).plan(*matrices(size, dtype, orders)).spec
    m, n, k = spec.shape.block_tile
    report = spec.simulate(np.zeros((m, k), dtype, orders[0]), np.zeros((k, n), dtype, orders[1]))
    rows = [row for row in report.traffic if row.space == "LDS" and row.memory in ("a", "b")]
    assert rows and all(row.cost == row.least_cost for row in rows)


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_each_trait_changes_the_kernel(target):
    def source(**traits):
        spec = Gemm(
            target=target,
            shape=pt.TileGemmShape((64, 64, 32), (2, 2, 1), (32, 32, 16)),
            pipeline=pt.GemmPipelineCompV3(),
            traits=pt.TileGemmTraits(**traits),
        )
        return spec.plan(*matrices(4096, F16, "CF")).source

    flags = [{name: True} for name in ("pad_m", "pad_n", "pad_k", "transpose_c", "persistent")]
    assert len({source(**traits) for traits in [{}, {"blocks_per_cu": 2}, *flags]}) == 7


@on("gfx942", "sm_90")
def test_rows_a_gibi_element_apart_after_a_small_call(where):
    gemm, b = where.spec(Gemm()), normal(64, 72)
    small = normal(3, 64)
    assert_product(where(gemm, small, b), small, b)
    a, out = (np.zeros(2**31 + 128, F16) for _ in range(2))  # untouched pages take no memory
    a, out = (np.lib.stride_tricks.as_strided(x, (3, n), (2**31, 2)) for x, n in ((a, 64), (out, 72)))
    a[...] = small
    assert_product(where(gemm, a, b, out=out), small, b)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_last_rows_of_over_2_to_the_31_elements(target):
    a, b = np.zeros((175000, 12288), F16), normal(8, 12288).T
    a[-2:] = normal(2, 12288)
    report = Gemm(target=target).simulate(a, b, at=(-1, 0), options=pt.SimulationOptions(compute_units=4096))
    assert_product(report.output[-2:], a[-2:], b)


@pytest.mark.gpu
def test_an_operand_and_a_result_of_over_2_to_the_31_elements():
    torch = pytest.importorskip("torch")
    a, b, c = (torch.randn(shape, device="cuda").half() for shape in [(175000, 64), (64, 12288), (12288, 64)])
    for gemm in (Gemm(), Gemm(pipeline=pt.GemmPipelineCompV3())):
        assert_product(gemm(a[:64], b), a[:64], b)
        large = gemm(a, b)
        assert_product(large[-64:], a[-64:], b)
        assert_product(gemm(large, c)[-64:], large[-64:], c)


def test_fewer_warps_than_wgmma_needs_get_another_pipeline():
    a = pt.TensorSpec((64, 64), "float16")
    plan = Gemm(target="sm_90", shape=pt.TileGemmShape((32, 32, 32), (1, 2, 1))).plan(a, a)
    assert plan.spec.pipeline == pt.GemmPipelineCompV3()
