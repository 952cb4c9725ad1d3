"""Split-K and Stream-K: partial sums stay fp32, the chain runs once, and no block waits for another."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from tests.support import (
    BF16,
    COMP_V3,
    WARP_SPECIALIZED,
    advised,
    assert_close,
    assert_product,
    f64,
    fp32_steps,
    normal,
    on,
    on_both_pipelines,
    on_every_pipeline,
    on_hopper,
    operands,
    product,
    refusal,
    unit,
)

STREAM_K = pt.StreamKTilePartitioner()
TEN_UNITS = pt.SimulationOptions(compute_units=10)


def relu_with_bias(c, bias):
    return lang.relu(c + bias)


@on("gfx942", "host:gfx942")
def test_splitting_a_long_sum_costs_no_accuracy(where):
    a, b = operands(32, 512, 7168, BF16)
    shape = pt.TileGemmShape((32, 256, 64))
    errors = [f64(where(Gemm(shape=shape, split_k=n), a, b)) - product(a, b)[0] for n in (1, 16)]
    whole, split = (np.sqrt(np.mean(error**2)) for error in errors)
    assert split == pytest.approx(whole, rel=0.01)


@on_every_pipeline("gfx942")
@pytest.mark.parametrize("k", [40, 520])
def test_split_k_into_nan_twice_with_empty_splits(where, gemm, k):
    gemm, (a, b) = where.spec(gemm.replace(split_k=16 if k == 40 else 3)), operands(72, 136, k, batch=(2,))
    first, second = (where.crowded(gemm, a, b, out=np.full((2, 72, 136), np.nan, a.dtype)) for _ in range(2))
    assert_product(first, a, b)
    assert np.array_equal(first, second)


@on_both_pipelines
@pytest.mark.parametrize("partitioner", [None, pt.GemmTile2DPartitioner()], ids=["spatial", "2-D"])
def test_a_chain_runs_once_on_the_whole_sum(where, gemm, partitioner):
    (a, b), bias = operands(136, 200, 200, batch=(2,)), normal(200)
    gemm = gemm.replace(split_k=3, partitioner=partitioner, epilogue=ep.CShuffleEpilogue(relu_with_bias))
    c, slack = product(a, b)
    out = np.empty((2, 200, 136), a.dtype).swapaxes(1, 2)
    assert_close(
        where(gemm, a, b, bias=bias, out=out),
        np.maximum(c + f64(bias), 0),
        slack + unit(a.dtype) * abs(c) + fp32_steps(c, bias),
    )


@on_both_pipelines
@pytest.mark.parametrize("bias", [normal(640), normal(384, 1)], ids=["columns", "rows"])
def test_stream_k_with_a_bias(where, gemm, bias):
    gemm, (a, b) = where.spec(gemm.replace(partitioner=STREAM_K, epilogue=relu_with_bias)), operands(384, 640, 1000)
    (c, slack), first = product(a, b), where(gemm, a, b, bias=bias)
    assert gemm.plan(a, b, bias=bias).workspace_bytes > 0
    assert_close(first, np.maximum(c + f64(bias), 0), slack + fp32_steps(c, bias))
    if where.is_gpu:
        assert np.array_equal(where(gemm, a, b, bias=bias), first)


@pytest.mark.parametrize("gemm", [COMP_V3.replace(target="gfx942"), WARP_SPECIALIZED.replace(target="sm_90")], ids=str)
def test_stream_k_divides_the_steps_as_ck_tile_does(gemm):
    """The timeline of each block counts its steps: 7 tiles of 5 on 3 blocks are one whole round, and 20 shared."""
    rows, _, depth = gemm.shape.block_tile
    gemm, (a, b) = gemm.replace(partitioner=STREAM_K), operands(7 * rows, 64, 5 * depth)
    reports = [gemm.simulate(a, b, blocks=[n], options=pt.SimulationOptions(compute_units=3)) for n in range(3)]
    assert [sum(event.activity == "multiply" for event in r.timeline) for r in reports] == [5 + 7, 5 + 7, 5 + 6]


@pytest.mark.parametrize("units", [1, 2, 3, 5, 7, 12, 40])
def test_stream_k_on_any_number_of_compute_units(units):
    gemm = COMP_V3.replace(partitioner=STREAM_K, target="gfx942", traits=pt.TileGemmTraits(pad_k=True))
    for k in (0, 8, 104):
        a, b = operands(136, 72, k)
        assert_product(gemm.simulate(a, b, options=pt.SimulationOptions(compute_units=units)).output, a, b)


@on_hopper
@pytest.mark.parametrize("pipeline", [{"cluster": 2, "pingpong": False}, {"cluster": 1, "pingpong": True}], ids=str)
def test_stream_k_with_clusters_and_teams(where, pipeline):
    gemm = WARP_SPECIALIZED.replace(partitioner=STREAM_K, pipeline=pt.GemmPipelineWarpSpecialized(**pipeline))
    a, b = operands(3 * 64, 3 * 128, 64 * 50 if where.is_gpu else 328)
    run = where if where.is_gpu else lambda spec, *args: where.spec(spec).simulate(*args, options=TEN_UNITS).output
    assert_product(run(gemm, a, b), a, b)


@on("host:gfx942")
def test_stream_k_with_more_blocks_than_can_be_resident(where):
    gemm = COMP_V3.replace(partitioner=STREAM_K, traits=pt.TileGemmTraits(blocks_per_cu=4), out_dtype="float32")
    a, b = operands(136, 136, 64 * 200 if where.is_gpu else 200)
    assert_product(where.crowded(gemm, a, b), a, b)


def test_at_finds_the_blocks_of_both_launches():
    a, b = operands(200, 200, 256)
    report = COMP_V3.replace(split_k=4).simulate(a, b, at=(150, 70))
    assert report.blocks_run == 4 + 1
    assert report.output[150, 70] == pytest.approx(product(a, b)[0][150, 70], rel=1e-3)


def test_a_workspace_may_be_supplied():
    gemm, (a, b) = COMP_V3.replace(split_k=2), operands(64, 64, 64)
    assert gemm.plan(a, b).workspace_bytes == 2 * 64 * 64 * 4
    assert_product(gemm(a, b, workspace=np.empty(2 * 64 * 64, np.float32)), a, b)
    refusal(gemm, "32768 bytes or more", a, b, workspace=np.empty(100, np.uint8))


def test_few_tiles_and_a_long_k_are_split_by_default():
    a = pt.TensorSpec((128, 65536), BF16)
    for target in ("gfx942", "sm_90"):
        assert Gemm(target=target).plan(a, pt.TensorSpec((65536, 128), BF16)).spec.split_k > 8


@pytest.mark.parametrize(
    ("fields", "reasons"),
    [
        ({"partitioner": STREAM_K, "split_k": 2, "traits": pt.TileGemmTraits(persistent=False)}, 2),
        ({"partitioner": pt.GemmTile2DPartitioner(), "traits": pt.TileGemmTraits(persistent=True)}, 1),
        (
            {
                "pipeline": pt.GemmPipelineAsync(),
                "target": "gfx1100",
                "shape": pt.TileGemmShape((64, 64, 8), None, (8, 8, 8)),
            },
            2,
        ),
    ],
)
def test_parts_that_do_not_fit_get_every_reason_and_a_fix(fields, reasons):
    spec, (a, b) = COMP_V3.replace(**fields), operands(64, 64, 64)
    text = refusal(spec, "This works", a, b)
    assert len(text.splitlines()) == reasons
    assert_product(advised(text, r"spec\.replace", spec=spec)(a, b), a, b)


@pytest.mark.gpu
def test_one_split_plan_on_two_streams_and_in_a_graph():
    torch = pytest.importorskip("torch")
    a, b, c = (torch.randn(shape, device="cuda").half() for shape in [(96, 4096), (4096, 136), (4096, 136)])
    plan, streams = Gemm(split_k=8).plan(a, b), [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    results = [[plan(a, x, stream=stream) for x, stream in zip((b, c), streams)] for _ in range(20)]
    torch.cuda.synchronize()
    assert_product(results[0][0], a, b)
    assert_product(results[0][1], a, c)
    assert all(torch.equal(one, first) for pair in results for one, first in zip(pair, results[0]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = plan(a, b)
    for scale in (2, 0.5, -1):
        b *= scale
        plan(torch.cat([a, a]), c)
        graph.replay()
        assert_product(out, a, b)
