"""The bound and the page, for the built-in operators on every target."""

import pytest

import pytile as pt
from pytile.ops import ConvForward, Gemm, Permute
from pytile.targets import TARGETS, get_target

pytestmark = pytest.mark.usefixtures("no_compiler")


def gemm(target, m, n, k):
    return Gemm(target=target).plan(pt.TensorSpec((m, k), "float16"), pt.TensorSpec((k, n), "float16", strides=(1, k)))


@pytest.mark.parametrize("target", TARGETS)
def test_the_bound_is_the_rooflines_and_the_time_is_a_little_above_it(target):
    card = get_target(target).card
    square = gemm(target, 8192, 8192, 8192).explain()
    assert square.bound == "matrix" and 1 < square.seconds / (2 * 8192**3 / card.matrix_rate) < 2.5
    assert square.hot_loop.instructions["matrix"] > 0 and square.hot_loop.line.startswith("pytile/gemm/")
    turned = Permute((1, 0), target=target).plan(pt.TensorSpec((16384, 16384), "float32")).explain()
    assert turned.bound == "memory" and 1 < turned.seconds / (2**31 / card.memory_bandwidth) < 2
    assert ("the vendor's, and unmeasured" in " ".join(square.notes)) == (target != "sm_90")


def test_a_few_rows_are_bound_by_memory_and_a_tiny_product_by_latency():
    assert gemm("sm_90", 16, 8192, 8192).explain().bound == "memory"
    tiny = gemm("sm_90", 64, 64, 64).explain()
    assert tiny.bound == "latency" and "starting it counts" in str(tiny)


def test_it_says_that_registers_are_guessed_where_there_is_no_compiler():
    x, w = pt.TensorSpec((64, 56, 56, 64), "float16"), pt.TensorSpec((64, 3, 3, 64), "float16")
    assert "No compiler for gfx950" in str(ConvForward(padding=1, axes="NHWC", target="gfx950").plan(x, w).explain())


def test_an_empty_call_takes_no_time():
    explanation = gemm("sm_90", 0, 64, 64).explain()
    assert explanation.seconds == 0 and explanation.findings == [] and "launches nothing" in str(explanation)
