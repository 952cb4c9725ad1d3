"""Exchanges between lanes, and loads that deal elements to other lanes, by AMD's own instructions."""

import re

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F16, F32, assert_product, normal, on, operands_of

AMD = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


@pt.kernel(grid=1, warps=2)
def across_lanes(x, sums: pt.Out, running: pt.Out):
    """A sum cannot tell one partner from another of its group, and a scan can."""
    lanes = lang.target().warp_size
    one_each = lang.make_tile_distribution(hs=[[2], [lanes]], ps=[[(1, 0)], [(2, 0)]], ys=[])
    tile = lang.load_tile(lang.make_tile_window(x, (2, lanes)), distribution=one_each)
    lang.store_tile(lang.make_tile_window(sums, (2, 1)), lang.reduce(tile, "sum", 1, keepdims=True))
    lang.store_tile(lang.make_tile_window(running, (2, lanes)), lang.scan(tile + 1, "sum", 1))


@on(*(f"host:{target}" for target in AMD))
def test_each_lane_meets_its_partners(where):
    x = np.random.default_rng(0).integers(2**50, size=(2, 64 if where.target.startswith("gfx9") else 32))
    sums, running = np.zeros((2, 1), np.int64), np.zeros_like(x)
    where(across_lanes, x, sums, running)
    assert np.array_equal(sums[:, 0], x.sum(1)) and np.array_equal(running, (x + 1).cumsum(1))


@pytest.mark.parametrize("target", AMD)
def test_only_rows_of_older_cdna_meet_through_the_crossbar(instructions, target):
    counts = instructions(across_lanes, target, *(pt.TensorSpec((2, length), F32) for length in (64, 1, 64)))
    through_lds = {name for name in counts if name.startswith("ds_")}
    assert through_lds == ({"ds_swizzle_b32", "ds_bpermute_b32"} if target in ("gfx90a", "gfx942") else set())
    assert counts["v_add_f32_dpp"] + counts["v_add_f32_e64_dpp"] >= 4
    if target == "gfx950":
        assert counts["v_permlane16_swap_b32"] and counts["v_permlane32_swap_b32"]


@pt.kernel(grid=1, warps=2)
def straight_from_memory(a, b, out: pt.Out):
    gemm = lang.make_gemm((32, 32, 32), a.dtype)
    sums = gemm.zeros()
    for k in lang.range(0, a.shape[1], 32):
        gemm(sums, *(lang.make_tile_window(view, (32, 32), (0, k)) for view in (a, b.mT)))
    lang.store_tile(lang.make_tile_window(out, (32, 32)), sums)


@on("gfx1201", "host:gfx1201")
@pytest.mark.parametrize("dtype", [F16, np.dtype(np.int8)], ids=str)
@pytest.mark.parametrize(("m", "n", "transposed"), [(24, 16, 2), (21, 16, 1)])
def test_operands_that_do_not_run_along_k_are_loaded_transposed(where, dtype, m, n, transposed):
    """Unless the array's edge may cut a run of eight."""
    a, b = operands_of(dtype, m, n, 45, "FC")
    out = np.zeros((m, n), F32)
    source = where.spec(straight_from_memory).plan(a, b, out).source
    assert len(set(re.findall(r"pt_load_transposed_global<\d+>\((\w+)", source))) == (
        transposed if where.target.startswith("gfx12") else 0
    )
    assert_product(where(straight_from_memory, a, b, out), a, b)


@pytest.mark.parametrize(("dtype", "instruction"), [(F16, "global_load_tr_b128"), (np.int8, "global_load_tr_b64")])
def test_a_transposed_load_is_one_instruction_for_eight_elements(instructions, dtype, instruction):
    a, b = pt.TensorSpec((32, 64), dtype, (1, 32)), pt.TensorSpec((64, 32), dtype)
    counts = instructions(straight_from_memory, "gfx1201", a, b, pt.TensorSpec((32, 32), F32))
    assert {name for name in counts if name.startswith(("global_load", "buffer_load"))} == {instruction}


@on("gfx1201", "host:gfx1201")
def test_a_thread_may_overwrite_what_a_transposed_load_gave_it(where):
    """x is misaligned, so each lane takes single elements."""
    x, residual, norm = normal(4, 2049)[:, 1:], normal(4, 2048), where.spec(pt.ops.RmsNorm())
    expected = (x.astype(F32) + residual).astype(F16)
    is_transposed = "pt_load_transposed_global<" in norm.plan(x, residual=residual, total=residual).source
    assert is_transposed == where.target.startswith("gfx12")
    where(norm, x, residual=residual, total=residual)
    assert np.array_equal(residual, expected)
