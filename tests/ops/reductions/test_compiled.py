"""What the compilers make of the reductions: no spills, and wide loads."""

import re

import pytest

import pytile as pt
from pytile.ops import Pool, Reduce, TopK
from pytile.ops.reductions.sum_gathered import SumGathered

TARGETS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90"]


def spec_of(*shape, dtype=pt.bfloat16):
    return pt.TensorSpec(shape, dtype)


CALLS = {
    "reduce": (Reduce("max", 0), spec_of(8192, 4096)),
    "topk": (TopK(40), spec_of(8192, 512)),
    "pool": (Pool("max", 2).backward(), *(spec_of(8, 64, n, n) for n in (56, 112, 56))),
}


def check(plan):
    kernel = plan.compile()
    assert kernel.resources.spills == 0
    assert re.search(r"ld\.global\S*\.v4|load_dwordx4|load_b128", kernel.assembly)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CALLS)
def test_it_compiles_with_wide_loads_and_no_spills(compiles, name, target):
    compiles(target)
    spec, *args = CALLS[name]
    check(spec.replace(target=target).plan(*args))


def test_so_does_sum_gathered(compiles):
    target = "sm_90"
    compiles(target)
    check(SumGathered(target=target).plan(spec_of(8192, 2048), spec_of(8192, dtype="int64"), out=spec_of(128256, 2048)))


@pytest.mark.parametrize(("shape", "axis"), [((1 << 26,), None), ((1 << 20, 64), 0), ((4, 1 << 24), 1)])
def test_few_results_still_fill_the_gpu(shape, axis):
    plan = Reduce("sum", axis, target="sm_90").plan(spec_of(*shape))
    assert plan.grid[0] * plan.grid[1] >= 4 * 132
