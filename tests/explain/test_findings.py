"""Each planted fault is named at its line, and its mended twin is free of it."""

import csv
import linecache
import warnings
from pathlib import Path

import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm
from pytile.targets import TARGETS

MODEL = Path(__file__).parents[2] / "benchmarks" / "explain_model"
BOUNDS = {
    "narrow access": "memory",
    "bank conflict": "lds",
    "spill": "memory",
    "low occupancy": "memory",
    "short last wave": "latency",
    "no prefetch": "latency",
}


def text_at(line, folder=MODEL):
    name, number = line.split(":")
    return linecache.getline(str(folder / name), int(number))


def cost_of(explanation, cause):
    return sum(finding.seconds for finding in explanation.findings if finding.cause == cause) / explanation.seconds


@pytest.mark.parametrize("cause", BOUNDS)
def test_on_the_h100_it_comes_first_and_the_times_are_near_the_measured_ones(benchmark_module, compiles, cause):
    compiles("sm_90")
    fault = benchmark_module("faults").FAULTS[cause]
    planted, mended = (launch.plan("sm_90").explain() for launch in (fault.planted, fault.mended))
    first = planted.findings[0]
    assert first.cause == cause and f"1. {cause.capitalize()} at {first.line}" in str(planted)
    assert any(fault.line in text_at(finding.line) for finding in planted.findings if finding.cause == cause)
    assert cost_of(mended, cause) < cost_of(planted, cause) / 3
    with (MODEL / "h100.csv").open() as file:
        times = {name: float(microseconds) / 1e6 for _, name, microseconds in csv.reader(file)}
    measured = times[f"{cause}: planted"], times[f"{cause}: mended"]
    assert (planted.bound, type(planted.seconds)) == (BOUNDS[cause], float)
    assert measured[0] > 1.15 * measured[1]
    assert (planted.seconds, mended.seconds) == pytest.approx(measured, rel=0.3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cause", ["narrow access", "bank conflict"])
def test_a_fault_of_an_access_is_named_on_every_target(benchmark_module, no_compiler, target, cause):
    fault = benchmark_module("faults").FAULTS[cause]
    planted, mended = (launch.plan(target).explain() for launch in (fault.planted, fault.mended))
    assert any(fault.line in text_at(finding.line) for finding in planted.findings if finding.cause == cause)
    assert planted.seconds > mended.seconds and cost_of(mended, cause) < cost_of(planted, cause) / 3


def test_the_occupancy_and_the_waves_are_those_of_the_hardwares_limits(benchmark_module, no_compiler):
    planted = benchmark_module("faults").FAULTS["low occupancy"].planted  # with 59,776 bytes of LDS, in 65,536 blocks
    on_amd, on_hopper = planted.plan("gfx942").explain(), planted.plan("sm_90").explain()
    assert (on_amd.occupancy.blocks, on_amd.occupancy.limit, on_amd.waves) == (1, "lds", 65536 / 304)
    assert (on_hopper.occupancy.blocks, on_hopper.occupancy.warps, on_hopper.waves) == (3, 12, 65536 / 396)
    assert on_amd.findings[0].cause == "low occupancy"


def test_a_pipeline_of_one_stage_does_not_prefetch(benchmark_module, no_compiler):
    x, out = pt.TensorSpec((4224, 16384), "float16"), pt.TensorSpec((4224,), "float16")
    for target in ("sm_80", "sm_90"):
        spec = benchmark_module("kernels").pipelined_row_sums.replace(target=target)
        one, four = (spec.plan(x, out, stages=stages).explain() for stages in (1, 4))
        assert cost_of(one, "no prefetch") > 0.3 and cost_of(four, "no prefetch") == 0


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_mma_sync_is_an_older_instruction_only_where_there_is_wgmma(benchmark_module, compiles, target):
    compiles(target)
    x, spec = pt.TensorSpec((4096, 4096), "float16"), benchmark_module("kernels").matmul.replace(target=target, warps=8)
    findings = spec.plan(x, x, x, tile=(128, 128, 64), staging=3).explain().findings
    lines = [text_at(finding.line).strip() for finding in findings if finding.cause == "older instruction"]
    assert lines == (["gemm(total, *stage(step))"] if target == "sm_90" else [])


@pt.kernel(grid=lambda x: lang.ceil_div(x.shape[0], 256), warps=4)
def column_sums(x, out: pt.Out, width: pt.Const[int]):
    large = lang.make_tile((256, width), fill=0)
    for left in lang.range(0, x.shape[1], width):
        large += lang.load_tile(lang.make_tile_window(x, (256, width), (256 * lang.block_id(), left)))
    lang.store_tile(lang.make_tile_window(out, (256, width), (256 * lang.block_id(), 0)), large)


@pytest.mark.parametrize("target", ["gfx1201", "sm_80"])
def test_a_spill_is_one_warning_at_the_callers_line_that_names_the_largest_tile(compiles, target):
    compiles(target)
    x, spec = pt.TensorSpec((4096, 4096), "float16"), column_sums.replace(target=target)
    spilling, fitting = spec.plan(x, x, width=128), spec.plan(x, x, width=16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitting.compile()
        assert spilling.explain().spills > 0 and not caught
        spills = spilling.compile().resources.spills
        spilling.compile()
    [warning] = caught
    text = str(warning.message)
    assert warning.filename == __file__ and f"spills {spills} bytes" in text
    largest = text.split("live together: ")[1].split(" at ")[1]
    assert "large = " in text_at(largest.split()[0], Path(__file__).parent) and "(256 registers)" in largest


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_each_launch_has_its_own_registers_and_the_plan_their_whole_time(compiles, target):
    compiles(target)
    a, b = pt.TensorSpec((128, 8192), "float16"), pt.TensorSpec((8192, 128), "float16")
    plan = Gemm(target=target, split_k=4).plan(a, b)
    explanation = plan.explain()
    product, summing = explanation.launches
    assert summing.registers != product.registers
    assert max(product.registers, summing.registers) == plan.compile().resources.registers
    assert explanation.seconds == product.seconds + summing.seconds
    assert "in 2 launches" in str(explanation) and f"Launch {summing.name}" in str(explanation)


def test_a_spill_outside_any_loop_costs_its_trip_to_memory(compiles):
    @pt.kernel(grid=lambda x, rows: x.shape[0] // rows, warps=4, target="sm_90")
    def centre(x, out: pt.Out, rows: pt.Const[int]):
        values = lang.load_tile(lang.make_tile_window(x, (rows, 8192), (rows * lang.block_id(), 0)))
        centred = values - lang.reduce(values, "sum", 1, keepdims=True)
        lang.store_tile(lang.make_tile_window(out, (rows, 8192), (rows * lang.block_id(), 0)), centred)

    compiles("sm_90")
    x = pt.TensorSpec((8192, 8192), "float32")
    spilling, fitting = (centre.plan(x, x, rows).explain() for rows in (8, 1))
    assert spilling.findings[0].cause == "spill" and spilling.seconds > 1.3 * fitting.seconds


def test_blocks_that_do_too_little_are_named(benchmark_module, no_compiler):
    x, scale = pt.TensorSpec((8192, 8192), "float16"), benchmark_module("kernels").scale.replace(target="sm_90")
    tiny, ample = (scale.plan(x, x, tile=tile, vector=1).explain() for tile in [(1, 128), (32, 128)])
    assert (tiny.bound, tiny.findings[0].cause) == ("latency", "tiny blocks")
    assert cost_of(ample, "tiny blocks") == 0
