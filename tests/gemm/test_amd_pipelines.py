"""AMD's default pipeline: its ways through LDS, its order of tiles, and what compilers make of its loop."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile.ops import Gemm, GroupedGemm
from tests.gemm.choices import Choices
from tests.support import BF16, F16, assert_product, normal, on, operands, operands_of, refusal

SHAPE = pt.TileGemmShape((64, 128, 64), (2, 2, 1))


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    return importlib.import_module


@on("gfx950", "host:gfx950")
@pytest.mark.parametrize(
    ("dtype", "warp_tile", "in_flight"), [(F16, (32, 32, 16), 2), (BF16, (16, 16, 32), 3)], ids=["32x32", "16x16"]
)
def test_direct_copies_and_transposed_reads_at_every_number_of_tiles(where, dtype, warp_tile, in_flight):
    shape = pt.TileGemmShape(SHAPE.block_tile, SHAPE.block_warps, warp_tile)
    gemm = Gemm(shape=shape, pipeline=pt.GemmPipelineCompV6(in_flight), split_k=1)
    for k in (8, 64, 72, 136, 256, 264, 392):
        where.check(gemm, *operands(72, 136, k, dtype, "FC"))


@on("gfx950", "host:gfx950")
def test_bytes_are_read_transposed(where):
    a, b = operands_of(np.dtype("int8"), 80, 144, 208, "FC")
    gemm = Gemm(shape=SHAPE, pipeline=pt.GemmPipelineCompV6())
    assert np.array_equal(where(gemm, a, b), a.astype(int) @ b.astype(int))
    assert ("pt_load_transposed_b8" in where.spec(gemm).plan(a, b).source) == (where.target == "gfx950")


def test_operands_that_direct_copies_cannot_take_pass_through_registers():
    """So the fields that one call has chosen serve any other."""
    a, b = operands(72, 136, 200)
    chosen = Gemm(target="gfx950", shape=SHAPE).plan(a, b).spec
    assert chosen.pipeline == pt.GemmPipelineCompV6(2) and "pt_async_copy" in chosen.plan(a, b).source
    odd_a, odd_b = normal(72, 199), normal(199, 136)
    assert "pt_async_copy" not in chosen.plan(odd_a, odd_b).source
    assert_product(chosen(odd_a, odd_b), odd_a, odd_b)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_a_ragged_tile_under_a_split_and_at_a_groups_start(target):
    a, b = operands(40, 72, 456, orders="FC")
    assert_product(Gemm(target=target, shape=SHAPE, split_k=3)(a, b), a, b)
    ends = np.array([200, 200, 208, 456], np.int32)
    sums = GroupedGemm(target=target, shape=SHAPE)(a, b, offsets=ends)
    for own, start, end in zip(sums, [0, *ends], ends):
        assert_product(own, a[:, start:end], b[start:end])


@pytest.mark.parametrize(
    ("target", "compiler", "layout", "dtype"),
    [
        ("gfx942", "hiprtc", "rc", "float16"),
        ("gfx942", "zig", "cr", "bfloat16"),
        ("gfx950", "zig", "rc", "bfloat16"),
        ("gfx950", "zig", "rr", "float16"),
    ],
)
def test_the_default_loop_keeps_to_its_budget(benchmark, compiles, monkeypatch, target, compiler, layout, dtype):
    monkeypatch.setenv("PYTILE_COMPILER", compiler)
    compiles(target)
    counting = benchmark("amd_main_loop")
    compiled = Gemm(target=target).plan(*counting.operands(layout, dtype, 5000, 7016, 3000)).compile()
    loop = counting.main_loop(compiled.assembly)
    assert counting.others_for_the_work(loop) <= counting.BUDGETS[target][counting.LAYOUTS[layout]]
    assert not loop.waits_for_all_loads and compiled.resources.spills == 0 and "PT_CAUTIOUS" not in compiled.log


def test_ck_tiles_configurations_can_be_expressed(benchmark):
    script = benchmark("ck_tile_configurations")
    listed = list(script.configurations())
    of_v6 = [each for each in listed if isinstance(each.gemm.pipeline, pt.GemmPipelineCompV6)]
    assert (len(listed), len(of_v6)) == (106, 20)
    assert all(map(script.is_right, of_v6[2::8]))


def test_ping_pong_takes_eight_warps_and_refuses_an_odd_number():
    gemm, a = Gemm(target="gfx942", pipeline=pt.GemmPipelinePingPong()), pt.TensorSpec((4096, 4096), F16)
    assert Choices(gemm)(a, a)[1].shape.num_warps == 8
    refusal(gemm.replace(shape=pt.TileGemmShape((32, 32, 32), (1, 1, 1))), "use an even number", *operands(8, 8, 8))


@pytest.mark.parametrize(("card", "units", "chiplets"), [("MI250X", 110, 1), ("MI300A", 228, 6), ("MI325X", 304, 8)])
def test_the_defaults_follow_the_card(card, units, chiplets):
    """The result has few tiles, so a long K has to be split until the blocks fill this card."""
    a, b = pt.TensorSpec((256, 2**17), F16), pt.TensorSpec((2**17, 512), F16, (1, 2**17))
    plan = Gemm(target=card).plan(a, b)
    assert plan.grid in ((units, 1, 1), (2 * units, 1, 1))
    assert plan.spec.partitioner.group_num == chiplets
    assert plan.spec.target == card
