"""Without a GPU, candidates run as AMD source on the CPU, and a table stands in for the device's clock."""

import contextlib
import json
import logging
import sys
import types

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.kernel.choosing import exact_context
from pytile.kernel.spec import call_of_spec
from pytile.ops import ConvForward, Gemm, GroupedGemm, Permute
from pytile.tuning import search
from pytile.tuning.checking import Check
from pytile.tuning.trials import Trials
from tests.amd_host.device import host_device
from tests.support import BF16, COMP_V3, F16, F32, among_sentinels, assert_product, is_untouched, normal, on, operands

A, B = operands(72, 64, 96)
# Only the partitioner is open.
ALMOST_PINNED = COMP_V3.replace(
    split_k=1, traits=pt.TileGemmTraits(transpose_c=False, persistent=False, blocks_per_cu=1)
)


@pytest.fixture
def tune(where, tmp_path, monkeypatch):
    def tune(spec, *args, seconds=None, **kwargs):
        """`seconds` gives a spec's time."""
        if seconds:
            monkeypatch.setattr(
                Trials, "timer", lambda _, call: types.SimpleNamespace(round=lambda: seconds(call.kernel.spec))
            )
        with where._host.installed() if where.is_host else contextlib.nullcontext():
            return pt.tune(spec.replace(), *args, **{"records": tmp_path / "r.json", "budget": 600} | kwargs)

    return tune


def timed(caplog):
    return [text.split()[2] for text in caplog.messages if text.startswith("tuning timed")]


@on("host:gfx942")
def test_it_returns_the_fastest_keeps_what_was_given_and_remembers(tune, where, caplog, tmp_path):
    caplog.set_level(logging.INFO, "pytile")
    out, given = among_sentinels(72, 64), COMP_V3.replace(traits=pt.TileGemmTraits(blocks_per_cu=1, persistent=False))
    best = tune(given, A, B, out=out, seconds=lambda s: 1 - 0.1 * s.traits.transpose_c - 0.1 * (s.partitioner.m01 == 8))
    assert (best.traits.transpose_c, best.partitioner.m01) == (True, 8)
    assert (best.shape, best.pipeline, best.traits.persistent) == (given.shape, given.pipeline, False)
    assert is_untouched(out)
    assert eval(repr(best), vars(pt) | vars(pt.ops)) == best
    where.check(best, A, B)

    caplog.clear()
    assert tune(given, A, B, out=out) == best and not timed(caplog)
    tune(ALMOST_PINNED, A, B, seconds=lambda s: 1)
    assert len(timed(caplog)) == 4 and len(json.loads((tmp_path / "r.json").read_text())["records"]) == 2


@on("host:gfx942")
def test_a_wrong_candidate_is_left_out_however_fast(tune, monkeypatch):
    right = pt.GemmSpatiallyLocalTilePartitioner.tile_index

    def skips_a_tile(self, block, *tiles):
        return right(self, 0 * block if self.m01 == 8 else block, *tiles)

    monkeypatch.setattr(pt.GemmSpatiallyLocalTilePartitioner, "tile_index", skips_a_tile)
    with pytest.warns(UserWarning, match="leaves out .*m01_8.* differs from the reference"):
        best = tune(ALMOST_PINNED, A, B, seconds=lambda s: {8: 0.1, 16: 0.5}.get(s.partitioner.m01, 1))
    assert best.partitioner.m01 == 16


@on("host:gfx942")
def test_a_wrong_default_stops_it(tune, tmp_path):
    differs = ALMOST_PINNED.replace(epilogue=lambda c: c * (2 if isinstance(c, np.ndarray) else 1))
    with pytest.raises(pt.SpecError, match=r"out of gemm.* is far from the reference"):
        tune(differs, A, B)
    assert not (tmp_path / "r.json").exists()


@on("host:gfx942")
def test_outputs_that_are_added_to_start_afresh_for_each_candidate(tune, recwarn, caplog):
    caplog.set_level(logging.INFO, "pytile")
    chain = ep.ReduceOp("max", to="top") >> ep.StoreOp("add") >> ep.MoveWindowsOp()
    out, top = 50 * normal(72, 64, dtype=F32), np.zeros((), F32)
    tune(ALMOST_PINNED.replace(epilogue=chain), A, B, out=out, top=top, seconds=lambda s: 1)
    assert len(timed(caplog)) == 4 and not recwarn
    assert np.array_equal(out, 50 * normal(72, 64, dtype=F32)) and top == 0


def test_the_budget_ends_the_search_and_a_terminal_sees_a_bar(monkeypatch, caplog, capsys):
    caplog.set_level(logging.INFO, "pytile")
    monkeypatch.setattr(search, "time", types.SimpleNamespace(monotonic=lambda: 10 * len(timed(caplog))))
    monkeypatch.setattr(Trials, "timer", lambda *_: types.SimpleNamespace(round=lambda: 1e-3))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with host_device("gfx942").installed():
        pt.tune(Gemm(), A, B, budget=30, records=False)
    assert len(timed(caplog)) == 3
    assert "tuning gemm [#############       ] 2 timed, the fastest 1000.0 us" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_candidates_are_distinct_and_agree_with_what_was_given(target):
    spec = Gemm(target=target, split_k=2, traits=pt.TileGemmTraits(pad_k=True))
    call = call_of_spec(spec, [pt.TensorSpec((2048, 2048), "float16")] * 2, {})
    found = [spec.replace(**fields) for fields in spec.list_candidates(exact_context(spec, call))]
    assert len(set(found)) == len(found) > 8
    found += [found[0].replace(**fields) for fields in spec.list_refinements(found[0])]
    assert {(other.split_k, other.traits.pad_k) for other in found} == {(2, True)}


@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.dtype(np.int32)])
def test_the_check_lets_rounding_pass_and_no_more(dtype):
    exact = 100 * np.random.default_rng(0).standard_normal(3000)
    check = Check(exact, exact.astype(dtype))
    assert check.trusts_default and check.passes((exact * (1 + 2**-16) + 0.01).astype(dtype))
    for wrong in (exact[7] + 10, np.nan if dtype.kind != "i" else 0):
        assert not check.passes(np.where(np.arange(3000) == 7, wrong, exact).astype(dtype))


def test_the_check_holds_wide_integers_to_every_bit():
    bits = np.array([2**62, 2**40], np.uint64)
    check = Check(bits, bits.copy())
    assert check.trusts_default and check.passes(bits.copy()) and not check.passes(bits + np.uint64(1))


@pt.kernel(grid=1, warps=1)
def copy(a, b: pt.Out):
    lang.store_tile(lang.make_tile_window(b, (8, 8)), lang.load_tile(lang.make_tile_window(a, (8, 8))))


@pytest.mark.parametrize(
    ("spec", "keywords", "reason"),
    [
        (Gemm, {}, "pass a spec"),
        (copy, {}, "no fields to leave open"),
        (Gemm(), {"budget": 0}, "budget=0, but"),
        (Gemm(), {"records": 3}, "records=3, but"),
        (Gemm(), {"mode": "sim"}, "only a GPU can be timed"),
        (Gemm(), {"bias": 1}, "unexpected keyword 'bias'"),
    ],
)
def test_refusals(spec, keywords, reason):
    with pytest.raises(pt.SpecError, match=reason):
        pt.tune(spec, A, B, **keywords)


def test_a_repr_spells_out_functions():
    first, second = (lambda c, bias: lang.relu(c + bias)), (lambda c: c * 2)
    assert repr(Gemm(epilogue=first)) == "Gemm(epilogue=lambda c, bias: lang.relu(c + bias))"
    chain = ep.ElementwiseOp(second) >> ep.CastAndStoreToLdsOp("float32") >> ep.StoreOp()
    assert repr(chain) == "ElementwiseOp(fn=lambda c: c * 2) >> CastAndStoreToLdsOp(dtype='float32') >> StoreOp()"
    assert repr(Gemm(epilogue=lang.relu)) == "Gemm(epilogue=lang.relu)"
    assert repr(ep.ReduceOp("max", to="top", fn=abs)) == "ReduceOp(op='max', to='top', fn=abs)"
    assert repr(Permute((1, 0), elementwise=timed)) == "Permute(axes=(1, 0), elementwise=timed)"


@pytest.mark.gpu
@pytest.mark.parametrize("operator", ["gemm", "grouped", "conv", "permute"])
def test_each_operator_on_device_tensors(operator, recwarn):
    torch = pytest.importorskip("torch")
    a, b, x, w = (
        torch.randn(s, device="cuda").half() for s in [(500, 1000), (1000, 333), (2, 9, 9, 64), (64, 3, 3, 64)]
    )
    spec, args = {
        "gemm": (Gemm(), (a, b)),
        "grouped": (GroupedGemm(), ([a, a[:70]], [a.T, a.T])),
        "conv": (ConvForward(axes="NHWC"), (x, w)),
        "permute": (Permute((1, 0)), (a,)),
    }[operator]
    best = pt.tune(spec, *args, budget=8, records=False)
    assert not [warning for warning in recwarn if "tuning" in str(warning.message)]
    torch.testing.assert_close(best(*args), spec(*args), rtol=2e-3, atol=1e-2)
    if operator == "gemm":
        assert_product(best(a, b), a, b)
