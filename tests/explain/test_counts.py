"""What `explain` counts from a sample agrees with the simulator's count of everything, and with plain arithmetic."""

import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.explain.work import each_work
from pytile.kernel.plan import surveys_of_plan
from pytile.ops import Gemm, GroupedGemm
from pytile.targets import TARGETS

pytestmark = pytest.mark.usefixtures("no_compiler")
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    [path] = EXAMPLES.glob(f"*_{name}.py")
    return runpy.run_path(str(path))


def total(plan, amount):
    """Over the whole call."""
    surveys = surveys_of_plan(plan)
    return sum(each.blocks * runs * amount(work) for each in surveys for work, runs, _ in each_work(each.body))


def matrix_instructions(work):
    return work.warps * work.mix.get("matrix", 0)


def window_at(view, start, length=256):
    return lang.make_tile_window(view, (length,), (start,))


@pytest.mark.parametrize("target", TARGETS)
def test_bytes_bank_cycles_and_products_are_the_simulators(benchmark_module, target):
    a, b, out = (np.ones(shape, np.float16) for shape in [(128, 256), (192, 256), (128, 192)])
    plan = benchmark_module("kernels").matmul.replace(target=target).plan(a, b, out, staging="lds", pad=0)
    report = plan.simulate(a, b, out, staging="lds", pad=0)
    simulated = Counter()
    for row in report.traffic:
        simulated[row.space] += row.nbytes if row.space == "global" else row.cost
    assert total(plan, lambda work: work.transfer.nbytes if work.transfer else 0) == pytest.approx(simulated["global"])
    assert total(plan, lambda work: work.banking.cycles if work.banking else 0) == pytest.approx(simulated["LDS"])
    assert total(plan, matrix_instructions) == pytest.approx(sum(report.matrix_instructions.values()))
    conflicts = {finding.line for finding in plan.explain().findings if finding.cause == "bank conflict"}
    assert conflicts == set(report.bank_conflicts) != set()


@pytest.mark.parametrize("pingpong", [False, True])
def test_a_persistent_gemm_multiplies_and_moves_everything_once(pingpong):
    a, b = pt.TensorSpec((8192, 1024), "float16"), pt.TensorSpec((1024, 4096), "float16")
    plan = Gemm(target="sm_90", pipeline=pt.GemmPipelineWarpSpecialized(pingpong=pingpong, cluster=2)).plan(a, b)
    assert total(plan, lambda work: work.products) == pytest.approx(2 * 8192 * 4096 * 1024, rel=0.05)
    assert plan.explain().launches[0].memory_bytes == pytest.approx(2 * 1024 * (8192 + 4096 + 8 * 4096), rel=0.03)


def test_a_causal_mask_halves_the_products():
    attention, q = (
        example("attention")["attention"].replace(target="gfx942"),
        pt.TensorSpec((8, 8, 8192, 64), "float16"),
    )
    plain, causal = (total(attention.plan(q, q, q, causal=mask), lambda work: work.products) for mask in (False, True))
    assert plain == pytest.approx(4 * 64 * 8192**2 * 64)
    assert causal / plain == pytest.approx(0.5, abs=0.05)


def test_a_window_that_is_moved_reaches_the_edge_and_reads_nothing_past_it():
    @pt.kernel(grid=1, warps=4)
    def sums(x, out: pt.Out, rounds: int):
        window, partial = window_at(x, 0), lang.make_tile((256,), fill=0)
        for _ in lang.range(rounds):
            partial += lang.load_tile(window)
            lang.move_tile_window(window, (256,))
        lang.store_tile(window_at(out, 0), partial)

    plan = sums.plan(pt.TensorSpec((256 * 10**6,), "float32"), pt.TensorSpec((256,), "float32"), 2 * 10**6)
    assert plan.explain().hot_loop.rounds == 2 * 10**6
    assert plan.explain().launches[0].memory_bytes == pytest.approx(1024 * 10**6, rel=0.01)


@pt.kernel(grid=lambda x: lang.ceil_div(x.shape[0], 256), warps=4)
def halve_until(x, out: pt.Out, rounds: int, by_data: pt.Const[bool] = False):
    values, done = lang.load_tile(window_at(x, 256 * lang.block_id())), lang.IndexVariable(0)

    def goes_on():
        return lang.reduce(values, "max") > 1 if by_data else done.get() < rounds

    for _ in lang.while_loop(goes_on):
        values *= 0.5
        done.set(done.get() + 1)
    lang.store_tile(window_at(out, 256 * lang.block_id()), values)


def test_a_while_loop_on_indices_is_counted_and_one_on_data_is_said_to_be_guessed():
    x = pt.TensorSpec((2**20,), "float32")
    counted = halve_until.plan(x, x, 12345).explain()
    assert counted.hot_loop.rounds == 12345 and "data" not in str(counted)
    guessed = halve_until.plan(x, x, 0, by_data=True).explain()
    assert guessed.hot_loop.rounds == 8
    assert f"A loop's count depends on data, at {guessed.hot_loop.line}." in " ".join(guessed.notes)
    assert f"The loop at {guessed.hot_loop.line} is taken to run 8 rounds." in guessed.notes


def test_blocks_that_exit_do_no_work():
    @pt.kernel(grid=4096, warps=4)
    def copy_some(x, out: pt.InOut, count: int):
        lang.exit_if(lang.block_id() >= count)
        lang.store_tile(window_at(out, 256 * lang.block_id()), lang.load_tile(window_at(x, 256 * lang.block_id())))

    x = pt.TensorSpec((2**20,), "float32")
    moved = [copy_some.plan(x, x, count).explain().launches[0].memory_bytes for count in (0, 1024, 4096)]
    assert moved == pytest.approx([0, 2**21, 2**23], rel=0.15)


def test_groups_are_taken_to_be_even():
    a, b = pt.TensorSpec((8192, 512), "float16"), pt.TensorSpec((8, 512, 1024), "float16")
    plan = GroupedGemm(target="sm_80").plan(a, b, offsets=pt.TensorSpec((8,), "int32"))
    assert total(plan, lambda work: work.products) == pytest.approx(2 * 8192 * 512 * 1024, rel=0.1)
    assert "depends on data" in str(plan.explain())


def test_a_gather_by_loaded_indices_is_scattered_and_one_by_computed_indices_is_not():
    @pt.kernel(grid=lambda x: x.shape[0] // 256, warps=8, target="sm_90")
    def take(x, places, out: pt.Out, loads_places: pt.Const[bool]):
        window = window_at(places, 256 * lang.block_id())
        indices = lang.load_tile(window) if loads_places else lang.tile_coordinates(window)[0] ^ 1
        lang.store_tile(window_at(out, 256 * lang.block_id()), lang.gather(x, indices))

    x, places = pt.TensorSpec((2**24,), "float32"), pt.TensorSpec((2**24,), "int32")
    loaded, computed = (take.plan(x, places, x, loads).explain() for loads in (True, False))
    assert loaded.seconds > 2 * computed.seconds
    assert "An index depends on data" in str(loaded) and "data" not in str(computed)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_atomics_on_a_few_bins_are_slower_than_the_bytes_that_they_move(target):
    values, bins, one = (pt.TensorSpec((size,), "int32") for size in (2**26, 64, 1))
    explanation = example("histogram")["histogram"].replace(target=target).plan(values, bins, one, one).explain()
    assert {"LDS atomic", "global atomic"} <= explanation.hot_loop.instructions.keys()
    assert explanation.launches[0].busy["atomics"] > explanation.launches[0].busy["memory"]


def test_a_sector_that_two_stores_fill_goes_to_memory_once():
    @pt.kernel(grid=4096, warps=4, target="sm_90")
    def fill_some(out: pt.InOut):
        lang.store_tile(window_at(out, 2048 * lang.block_id(), 1024), 1.0)

    assert fill_some.plan(pt.TensorSpec((2**23,), "float32")).explain().launches[0].memory_bytes == 2**24


def test_contention_follows_the_addresses_and_not_the_arrays_size():
    @pt.kernel(grid=2**16, warps=4, target="sm_90")
    def count(out: pt.InOut, stride: pt.Const[int]):
        lang.update_tile(window_at(out, stride * lang.block_id(), 32), 1.0, "atomic_add")

    small, large = (pt.TensorSpec((size,), "float32") for size in (32, 2**21))
    in_small, at_one_place, spread = (count.plan(*call).explain() for call in [(small, 0), (large, 0), (large, 32)])
    assert at_one_place.seconds == pytest.approx(in_small.seconds, rel=0.05)
    assert at_one_place.findings[0].cause == "contention" and spread.seconds < at_one_place.seconds / 4


@pytest.mark.parametrize(("target", "dtype", "peak"), [("sm_80", "float32", 19.5e12), ("sm_89", "float64", 1.5e12)])
def test_plain_arithmetic_stays_below_the_vendors_peak(target, dtype, peak):
    @pt.kernel(grid=2**14, warps=4, target=target)
    def iterate(x, out: pt.Out):
        values = lang.load_tile(window_at(x, 1024 * lang.block_id(), 1024))
        for _ in lang.range(1000):
            values.assign(values * values + 0.1)
        lang.store_tile(window_at(out, 1024 * lang.block_id(), 1024), values)

    x = pt.TensorSpec((2**24,), dtype)
    assert 0.5 < 2000 * 2**24 / iterate.plan(x, x).explain().seconds / peak < 1
