"""Sizes that no launch can serve: a workspace with no room, and a division by zero on the host."""

import os

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm
from pytile.runtime.device import find_device
from tests.support import COMP_V3, among_sentinels, assert_product, is_untouched, normal, on, refusal

A, B = normal(64, 64), normal(64, 64, seed=1)
LARGE_TILES = pt.TileGemmShape((128, 128, 32))


@on("gfx942", "sm_90")
def test_a_workspace_that_cannot_be_allocated_is_refused_with_its_size(where):
    a, out = normal(1024, 64), among_sentinels(1024, 1024)
    gemm = where.spec(Gemm(shape=LARGE_TILES, split_k=2**17 - 1))
    needed = gemm.plan(a, a.T, out=out).workspace_bytes
    assert needed >= 4 * out.size * gemm.split_k
    if where.mode == "sim" and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") > needed:
        pytest.skip("this host has 512 GiB")
    with pytest.raises(pt.SpecError, match=rf"workspace of {needed} bytes \(512.0 GiB\).*smaller split_k") as caught:
        where(gemm, a, a.T, out=out)
    assert is_untouched(out)
    assert gemm.why_unsupported(a, a.T, out=out, mode=where.mode) == caught.value.reasons
    assert gemm.why_unsupported(*(pt.TensorSpec(x.shape, x.dtype) for x in (a, a.T))) == []  # a plan allocates none


def test_so_is_one_that_the_simulator_finds_no_room_for(monkeypatch):
    monkeypatch.setattr("pytile.sim.run.Simulation", lambda *_: np.empty(2**62, np.uint8))
    with pytest.raises(pt.SpecError, match=r"workspace of 32768 bytes .* on the host"):
        COMP_V3.replace(split_k=2)(A, B)


def test_a_split_with_too_many_blocks_tells_of_its_workspace_too():
    refusal(COMP_V3.replace(split_k=2**30, target="gfx942"), f"workspace would take {2**44} bytes", A, B)


@pytest.mark.gpu
def test_device_tensors_are_refused_when_the_gpu_is_too_small_or_too_full():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x).cuda() for x in (A, B))
    large = torch.zeros(1024, 64, dtype=torch.float16, device="cuda")
    refusal(Gemm(shape=LARGE_TILES, split_k=2**17 - 1), r"workspace of \d+ bytes \(512.0 GiB\)", large, large.T)

    warm, cold = (COMP_V3.replace(split_k=2**16) for _ in range(2))
    assert_product(warm(a, b), A, B)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / find_device().memory_bytes)
    try:
        for gemm in (warm, cold):
            with pytest.raises(pt.SpecError, match=f"workspace of {2**30} bytes"):
                gemm(a, b)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_product(warm(a, b), A, B)


@pt.kernel(grid=lambda out, n: lang.ceil_div(out.shape[0], n), warps=1)
def fill(out: pt.Out, n: int):
    lang.store_tile(lang.make_tile_window(out, (1,), (lang.block_id(),)), n)


@on("gfx942", "sm_90", "host:gfx942")
@pytest.mark.parametrize("grid", [fill.grid, lambda out, n: (4, 1 + out.shape[0] % n)], ids=["quotient", "remainder"])
def test_a_grid_that_divides_by_zero_names_the_values(where, grid):
    spec, out = where.spec(fill.replace(grid=grid)), np.zeros(4, np.int32)
    reason = r"the grid of fill divides by zero.* n is 0 and out.shape\[0\] is 4"
    refusal(spec, reason, out, 0, mode=where.mode)
    plan = spec.plan(out, 1)
    for way in (spec.plan, spec.simulate, plan, plan.simulate):
        with pytest.raises(pt.SpecError, match=reason):
            way(out, 0)
    assert list(where(spec, out, 1)) == [1] * 4


@on("gfx942", "host:gfx942")
def test_an_empty_result_needs_no_grid(where):
    spec, out = where.spec(fill), np.zeros(0, np.int32)
    assert where(spec, out, 0) is out
    for way in (lambda: spec.plan(out, 0).grid, lambda: spec.simulate(out, 0)):
        with pytest.raises(pt.SpecError, match="divides by zero"):
            way()


def test_a_bulk_copys_view_that_divides_by_zero():
    @pt.kernel(grid=1, warps=1, target="sm_90")
    def copy(x, out: pt.Out, n: int):
        rows = x.with_descriptor(lang.make_naive_tensor_descriptor_packed((x.shape[0] // n, 64)))
        tile = lang.allocate_lds(lang.make_panel_lds_descriptor((8, 64), 2), x.dtype)
        full = lang.Mbarriers("full", 1, 1)
        with lang.when(lang.thread_id() == 0):
            lang.bulk_load(*(lang.make_tile_window(view, (8, 64), (0, 0)) for view in (tile, rows)), full[0])

    refusal(copy, "view of x divides by zero.* n is 0", normal(512), normal(8, 64), 0)
