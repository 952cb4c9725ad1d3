"""Each pipeline counts every K tile once, whatever the layouts, the sizes and the schedule."""

import itertools

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm
from tests.support import (
    BF16,
    COMP_V3,
    F16,
    F32,
    WARP_SPECIALIZED,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    fp32_steps,
    normal,
    on,
    on_both_pipelines,
    on_every_pipeline,
    on_hopper,
    operands,
    product,
    small_spec,
)

# The orders of A, B and E, each with one of the two types.
LAYOUTS = [
    pytest.param("".join(orders), dtype, id=f"{''.join(orders)}-{dtype}")
    for orders, dtype in zip(itertools.product("CF", repeat=3), [F16, BF16, BF16, F16, BF16, F16, F16, BF16])
]
PADDED = pt.TileGemmTraits(pad_m=True, pad_n=True, pad_k=True)


def specialized(tile, warps, **pipeline):
    shape = pt.TileGemmShape(tile, (warps, 1, 1), (16, tile[1], 16))
    return Gemm(shape=shape, pipeline=pt.GemmPipelineWarpSpecialized(**pipeline))


SCHEDULES = {
    "cooperative": specialized((128, 64, 64), 8, stages=3, cluster=1, pingpong=False),
    "cooperative-cluster": specialized((128, 64, 64), 8, stages=2, cluster=2, pingpong=False),
    "pingpong": specialized((64, 128, 64), 4, stages=2, cluster=1, pingpong=True),
    "pingpong-cluster": specialized((64, 64, 64), 4, stages=3, cluster=2, pingpong=True),
}


@on("gfx942", "sm_80")
@pytest.mark.parametrize(("orders", "dtype"), LAYOUTS)
def test_comp_v3_takes_every_layout(where, orders, dtype):
    where.check(COMP_V3, *operands(72, 88, 104, dtype, orders), orders[2])


@on_hopper
@pytest.mark.parametrize(("orders", "dtype"), LAYOUTS)
def test_warp_specialized_takes_every_layout(where, orders, dtype):
    where.check(WARP_SPECIALIZED, *operands(72, 136, 104, dtype, orders), orders[2])


@on_both_pipelines
@pytest.mark.parametrize("orders", ["CCC", "FFF"])
def test_odd_sizes_in_aligned_rows(where, gemm, orders):
    where.check(gemm, *operands(67, 131, 69, F16, orders), orders[2])


@on_both_pipelines
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_odd_sizes_in_unaligned_rows(where, gemm, orders):
    a, b = np.asarray(normal(67, 69), order=orders[0]), np.asarray(normal(69, 131), order=orders[1])
    assert_product(where(gemm, a, b), a, b)


@on_every_pipeline("gfx942", "host:gfx942")
def test_k_of_every_number_of_tiles_around_the_stages(where, gemm):
    traits = attrs.evolve(PADDED, realign=False)  # or the pipeline would get copies, and never see a long odd K
    gemm, depth = where.spec(gemm.replace(traits=traits)), gemm.shape.block_tile[2]
    most = 9 if isinstance(gemm.pipeline, pt.GemmPipelineMem) else 6  # which keeps four tiles of this shape in flight
    extras = (0,) if isinstance(gemm.pipeline, pt.GemmPipelineAsync) else (-1, 0, 1)  # a copy moves 4 bytes or more
    for k in [0, 8, *(tiles * depth + extra for tiles in range(1, most + 1) for extra in extras)]:
        where.check(gemm, *operands(40, 32, k))


@on_every_pipeline("gfx950", "sm_80")
@pytest.mark.parametrize("orders", ["CCC", "FFF"])
def test_every_pipeline_persistent_with_transposed_operands(where, gemm, orders):
    gemm = gemm.replace(traits=pt.TileGemmTraits(persistent=True), partitioner=pt.GemmTile1DPartitioner())
    a, b = operands(64 * where.compute_units + 8, 136, 200, BF16, orders)
    assert_product(where.crowded(gemm, a, b), a, b)


def test_each_pipeline_is_a_schedule_of_its_own():
    """Of A's accesses: G loads, W writes LDS, R reads it and C copies to it; X multiplies, and | is a barrier."""
    letters = {
        "global read": "G",
        "LDS write": "W",
        "LDS read": "R",
        "copy to LDS": "C",
        "multiply": "X",
        "barrier": "|",
    }

    def schedule(pipeline, tiles):
        events = small_spec(pipeline).replace(target="gfx942").simulate(*operands(64, 64, 32 * tiles)).timeline
        text = "".join(letters.get(event.activity, "") for event in events if event.memory in ("a", ""))
        return text.rstrip("|")

    assert schedule(pt.GemmPipelineV1(), 3) == "GW" + "G|RX|W" * 2 + "|RX"
    assert schedule(pt.GemmPipelineMem(), 6) == "GWGGG" + "|RX|WG" * 4 + "|RX|W" + "|RX"
    assert schedule(pt.GemmPipelineMem("interwave"), 2) == "GWGGG" + "|RXR|XW" + "|RXRX"
    assert schedule(pt.GemmPipelineCompV3(), 3) == "GWG|R" + "|WGX|R" * 2 + "X"
    assert schedule(pt.GemmPipelineCompV4(), 4) == "GWG|RWG" + "|RWGX" * 2 + "X|RX"
    assert schedule(pt.GemmPipelineAsync(3), 3) == "CC" + "|CRX" * 3


@pytest.mark.parametrize(
    ("pipeline", "hint"),
    [
        (pt.GemmPipelineCompV3(), "pt_sched_group_barrier(8, 1, 0)"),
        (pt.GemmPipelineCompV4(), "pt_sched_group_barrier(256, 2, 0)"),
        (pt.GemmPipelineMem("interwave"), "pt_s_setprio(1)"),
    ],
)
def test_only_amd_gets_scheduling_hints(pipeline, hint):
    sources = [
        small_spec(pipeline).replace(target=name).plan(*operands(64, 64, 64)).source for name in ("gfx942", "sm_80")
    ]
    assert [hint in source for source in sources] == [True, False]


@on_both_pipelines
def test_a_long_sum_of_signs_is_exact(where, gemm):
    a, b = (among_nan(np.where(x < 0, -1, 1).astype(BF16)) for x in (normal(32, 4097), normal(4097, 32)))
    assert np.array_equal(where(gemm.replace(out_dtype=F32), a, b), product(a, b)[0])


@on_both_pipelines
def test_nan_and_infinity_stay_in_their_rows(where, gemm):
    a, b = operands(40, 32, 72, batch=(2,))
    clean = where(gemm := where.spec(gemm), a, b)
    a[0, 3, -1], a[1, 0, 0] = np.nan, np.inf
    changed = where(gemm, a, b) != clean
    assert np.argwhere(changed.any(axis=2)).tolist() == [[0, 3], [1, 0]]


@on("gfx942", "sm_90")
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_a_block_tile_need_not_be_a_power_of_two(where, orders):
    gemm = COMP_V3.replace(shape=pt.TileGemmShape((192, 64, 32), (2, 2, 1), (32, 32, 16)))
    where.check(gemm, *operands(200, 72, 72, orders=orders))


@on("host:gfx942")
def test_fragments_of_one_register(where):
    """Their offset is a bare shift, which binds more loosely in C++ than the `+` before it."""
    gemm = COMP_V3.replace(shape=pt.TileGemmShape((32, 64, 16), (1, 1, 1), (32, 32, 8)))
    where.check(gemm, *operands(40, 72, 40, F32))


def test_a_warp_tile_of_one_instruction():
    gemm = COMP_V3.replace(shape=pt.TileGemmShape((192, 64, 32), (2, 2, 1), (32, 32, 8)), target="gfx942")
    a, b = operands(200, 72, 72)
    assert_product(gemm(a, b), a, b)


@on("gfx942", "sm_90")
def test_comp_v3_can_be_persistent_and_transposed(where):
    gemm = COMP_V3.replace(traits=pt.TileGemmTraits(persistent=True, transpose_c=True))
    a, b = operands(64 * where.compute_units + 8, 136, 72)
    assert_product(where.crowded(gemm, a, b), a, b)


@on_hopper
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_block_takes_several_tiles(where, schedule, fused):
    gemm = SCHEDULES[schedule]
    rows, columns, _ = gemm.shape.block_tile
    m, n = rows * where.compute_units + 8, 2 * columns + 8  # a cluster's last block lies below the result
    (a, b), out = operands(m, n, 136), among_sentinels(m, n)
    c, slack = product(a, b)
    if fused:
        bias, residual = among_nan(normal(n)), among_nan(normal(m, n))
        gemm = gemm.replace(epilogue=lambda c, bias, residual: lang.relu(c + bias) + residual)
        where.crowded(gemm, a, b, bias=bias, residual=residual, out=out)
        assert_close(out, np.maximum(c + bias, 0) + residual, slack + fp32_steps(c, bias, residual))
    else:
        assert_close(where.crowded(gemm, a, b, out=out), c, slack)
    assert_only_wrote(out)


@on_hopper
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_with_one_tile_and_with_no_k(where, schedule):
    gemm = where.spec(SCHEDULES[schedule].replace(traits=PADDED))
    a, b = operands(8, 16, 64)
    where.check(gemm, a, b)
    where.check(gemm, a[:, :0], b[:0])


@on_hopper
@pytest.mark.parametrize(
    ("schedule", "unaligned"), [("cooperative", "a"), ("cooperative-cluster", "a"), ("pingpong", "b")]
)
def test_an_operand_that_tma_cannot_read_is_gathered(where, schedule, unaligned):
    gemm = SCHEDULES[schedule]
    a, b = operands(gemm.shape.block_tile[0] * where.compute_units + 8, 136, 137)
    a, b = (a[:, 1:], b[:-1]) if unaligned == "a" else (a[:, :-1], b[1:])
    assert_product(where.crowded(gemm, a, b), a, b)


@on_hopper
def test_a_grid_need_not_be_persistent(where):
    gemm = SCHEDULES["cooperative-cluster"].replace(traits=pt.TileGemmTraits(persistent=False))
    where.check(gemm, *operands(3 * 128, 72, 72))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2048, 2048, 2048), (4096, 4096, 512), (256, 256, 4097), (32, 512, 7168), (1999, 3001, 777)]
)
@pytest.mark.parametrize(("orders", "dtype"), [("CFC", F16), ("CCC", BF16), ("FCF", BF16)], ids=str)
def test_the_defaults_at_full_size(where, m, n, k, orders, dtype):
    where.check(Gemm(), *operands(m, n, k, dtype, orders), orders[2])


def test_the_default_on_hopper_is_wgmma_fed_by_tma(compiles):
    compiles("sm_90")
    square = pt.TensorSpec((4096, 4096), BF16)
    compiled = Gemm(target="sm_90").plan(square, square).compile()
    assert "wgmma.mma_async" in compiled.assembly and "cp.async.bulk.tensor" in compiled.assembly
    assert compiled.resources.spills == 0
