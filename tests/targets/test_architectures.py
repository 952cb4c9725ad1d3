"""The architectures that the rest of the tests leave out: operators compile for each, fit it, and are right."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.core.dtypes import E4M3, F16, F32
from pytile.ops import ConvForward, Gemm, Permute
from pytile.targets import TARGET_NAMES, TARGETS, get_target
from tests.support import assert_product, normal, operands

OTHERS = [name for name in TARGET_NAMES if name not in TARGETS]
BLACKWELL = ["sm_100", "sm_103", "sm_120", "sm_121"]
WITH_FLOAT8 = ["gfx1200", "sm_89", *BLACKWELL]
# The most for a block: AMD's from its compiler, and NVIDIA's from libcu++'s traits of each architecture.
LDS_KIB = {"sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_103": 227, "sm_120": 99, "sm_121": 99}
AMD_LDS_KIB = 64


def large_gemm(name, dtype, **fields):
    a, b = pt.TensorSpec((4096, 4096), dtype), pt.TensorSpec((4096, 4096), dtype, (1, 4096))
    return Gemm(target=name, **fields).plan(a, b)


def assert_compiles_and_fits(plan, name):
    compiled = plan.compile()
    assert name in compiled.assembly
    assert 0 < compiled.resources.lds_bytes <= 1024 * LDS_KIB.get(name, AMD_LDS_KIB)
    return compiled


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_a_default_gemm_a_convolution_and_a_permute_compile(compiles, name):
    compiles(name)
    gemm = assert_compiles_and_fits(large_gemm(name, F16), name)
    assert ("v_wmma" if name.startswith("gfx") else "mma.sync") in gemm.assembly
    assert gemm.resources.spills == 0
    x, w = pt.TensorSpec((32, 28, 28, 64), F16), pt.TensorSpec((64, 3, 3, 64), F16)
    assert_compiles_and_fits(ConvForward(padding=1, axes="NHWC", target=name).plan(x, w), name)
    assert_compiles_and_fits(Permute((0, 3, 1, 2), target=name).plan(x), name)


@pytest.mark.parametrize("name", WITH_FLOAT8)
def test_an_fp8_gemm_compiles(compiles, name):
    compiles(name)
    gemm = assert_compiles_and_fits(large_gemm(name, E4M3), name)
    assert ("fp8_fp8" if name.startswith("gfx") else "e4m3.e4m3") in gemm.assembly
    assert gemm.resources.spills == 0


@pytest.mark.parametrize("name", [name for name in OTHERS if name not in WITH_FLOAT8])
def test_the_rest_refuse_fp8(name):
    with pytest.raises(pt.SpecError, match="float8_e4m3fn"):
        large_gemm(name, E4M3)


@pytest.mark.parametrize(
    ("name", "dtype"), [("sm_86", F16), ("sm_89", E4M3), ("sm_120", F16), ("gfx1102", F16), ("gfx1200", E4M3)]
)
def test_a_gemm_is_right_in_the_simulator(name, dtype):
    a, b = operands(136, 72, 144, dtype)
    assert_product(Gemm(target=name)(a, b, mode="sim"), a, b)


@pytest.mark.parametrize("name", ["sm_86", "sm_89"])
def test_what_needs_an_a100s_lds_is_refused_when_it_is_planned(name):
    fields = {"shape": pt.TileGemmShape((128, 128, 64)), "pipeline": pt.GemmPipelineAsync(stages=4)}
    assert large_gemm("sm_80", F16, **fields).spec.pipeline.stages == 4
    with pytest.raises(pt.SpecError, match="LDS"):
        large_gemm(name, F16, **fields)


@pytest.mark.parametrize("name", BLACKWELL)
def test_blackwell_refuses_the_pipeline_that_needs_wgmma(name):
    assert not get_target(name).has("wgmma")
    with pytest.raises(pt.SpecError, match="wgmma"):
        large_gemm(name, F16, pipeline=pt.GemmPipelineWarpSpecialized())


@pt.kernel(grid=2, warps=12, cluster=2, makes={"out": "x"})
def doubled_by_tma(x, out: pt.Out):
    """Each block loads half of the rows for both, and doubles them."""
    shape, own = (64, 64), (32 * lang.block_id(), 0)
    lds = lang.make_tile_window(lang.allocate_lds(lang.make_panel_lds_descriptor(shape, 4), F32, "tile"), shape)
    full = lang.Mbarriers("full", 1, 1)
    lang.fence_async_proxy()
    lang.cluster_sync()
    with lang.role("producer", 4, registers=40), lang.when(lang.thread_id() == 0):
        full.arrive(0, 64 * 64 * 4)
        lang.bulk_load(lds.at(own, (32, 64)), lang.make_tile_window(x, (32, 64), own), full[0], multicast=True)
    with lang.role("consumer", 8, registers=232):
        full.wait(0, 0)
        lang.store_tile(lang.make_tile_window(out, (32, 64), own), 2 * lang.load_tile(lds.at(own, (32, 64))))


@pytest.mark.parametrize("name", BLACKWELL)
def test_blackwell_has_tma_roles_and_clusters(compiles, name):
    x, kernel = normal(64, 64, dtype=F32), doubled_by_tma.replace(target=name)
    assert np.array_equal(kernel(x, mode="sim"), 2 * x)
    compiles(name)
    assembly = kernel.plan(x).compile().assembly
    assert "setmaxnreg" in assembly and "cp.async.bulk.tensor" in assembly
