"""Attention has what every spec has: outputs, plans, compiling, explanations, tuning, exports and pickles."""

import contextlib
import json
import pickle
import types

import numpy as np
import pytest

import pytile as pt
from pytile.ops import FmhaForward
from pytile.tuning.trials import Trials
from tests.amd_host.device import host_device
from tests.kernel.test_export import exported  # noqa: F401  (a fixture)
from tests.ops.attention.checks import TARGETS, assert_right, ints, qkv
from tests.ops.attention.exact import exact
from tests.support import BF16, F16, F32, normal, on

CAUSAL = FmhaForward(causal="bottom_right")


def with_bias(s, batch, head, query, key, bias):
    return s + bias[key]


def stand_ins(size, dtype=F16, length=4096):
    """For the backward pass. The forward takes the first three."""
    q, k = pt.TensorSpec((4, 16, length, size), dtype), pt.TensorSpec((4, 4, length, size), dtype)
    return q, k, k, q, pt.TensorSpec(q.shape[:-1], F32), q


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("target", "dtype"), [("gfx942", F16), ("gfx950", BF16)], ids=str)
def test_the_default_kernels_do_not_spill(compiles, target, dtype, size):
    compiles(target)
    spec, arrays = CAUSAL.replace(target=target), stand_ins(size, dtype)
    assert spec.plan(*arrays[:3]).compile().resources.spills == 0
    assert spec.backward().plan(*arrays).compile().resources.spills == 0


@pytest.mark.parametrize("target", [target for target in TARGETS if target not in ("gfx942", "gfx950")])
def test_it_compiles_for_the_other_targets(compiles, target):
    compiles(target)
    spec, arrays = CAUSAL.replace(target=target), stand_ins(32)
    plan = spec.backward(atomic=True).plan(*arrays) if target in ("gfx90a", "gfx1201") else spec.plan(*arrays[:3])
    assert plan.compile().binary


def test_outputs_follow_the_layout_of_their_operands():
    q, k, v = (array.swapaxes(1, 2) for array in (normal(2, 10, 4, 32), normal(2, 12, 2, 32), normal(2, 12, 2, 48)))
    assert CAUSAL.outputs(q, k, v) == pt.TensorSpec((2, 4, 10, 48), F16, (1920, 48, 192, 1))
    assert CAUSAL.outputs(q.copy(), k, v) == pt.TensorSpec((2, 4, 10, 48), F16, (1920, 480, 48, 1))
    o, lse = normal(2, 4, 10, 48), normal(2, 4, 10, dtype=F32)
    backward = CAUSAL.replace(score=with_bias).backward(gradients=("sinks", "bias"))
    results = backward.outputs(q, k, v, o, lse, o, bias=normal(12, dtype=BF16), sinks=normal(4, dtype=F32))
    expected = [(q.shape, F16), (k.shape, F16), (v.shape, F16), ((4,), F32), ((12,), BF16)]
    assert [(each.shape, each.dtype) for each in results] == expected
    assert results[1].strides == (768, 32, 64, 1)


@on("gfx942")
def test_a_plan_serves_other_lengths_and_refuses_other_heads(where):
    plan = where.spec(CAUSAL).plan(*qkv(70, 90))
    assert None not in (plan.spec.pipeline, plan.spec.shape.warps, plan.spec.shape.stages, plan.spec.split_kv)
    arrays = qkv(30, 141, batch=3)
    assert_right({"out": where.run_plan(plan, *arrays)}, exact(CAUSAL, *arrays, {}))
    for others in (qkv(70, 90, 32), qkv(70, 90, heads=(4, 1)), qkv(70, 90, dtype=BF16)):
        with pytest.raises(pt.SpecError):
            where.run_plan(plan, *others)


def test_a_growing_cache_needs_few_kernels():
    spec, q = CAUSAL.replace(target="gfx942"), pt.TensorSpec((1, 32, 1, 128), F16)
    caches = (pt.TensorSpec((1, 8, length, 128), F16) for length in range(100, 40000, 997))
    chosen = {spec.plan(q, cache, cache).spec for cache in caches}
    assert len(chosen) <= 10 and max(each.split_kv for each in chosen) > 1


@pytest.mark.parametrize(("target", "peak"), [("gfx942", 1.3e15), ("sm_90", 1e15)])
def test_an_explanation_estimates_a_time_within_a_few_times_the_least(target, peak):
    explanation = CAUSAL.replace(target=target).plan(*stand_ins(128)[:3]).explain()
    least = 4 * 16 * 4096**2 * 128 * 2 / peak
    assert "fmha_forward" in str(explanation) and 1 < explanation.seconds / least < 6


def test_specs_pickle_and_print_as_they_are_written():
    spec = FmhaForward(window=(3, None), corner="top_left", score=with_bias, shape=pt.TileFmhaShape((64, 32)))
    for each in (spec, spec.backward(atomic=True, gradients=("bias",))):
        assert pickle.loads(pickle.dumps(each)) == each
    plain = spec.replace(score=None)
    assert eval(repr(plain), {"FmhaForward": FmhaForward, "TileFmhaShape": pt.TileFmhaShape}) == plain


def test_the_backward_spec_keeps_the_meaning_and_leaves_the_tiles_open():
    meaning = {"causal": True, "window": (3, None), "corner": "top_left", "scale": 0.5, "dropout": 0.1}
    meaning |= {"score": with_bias, "mask": lambda batch, head, query, key: key > 0, "target": "gfx950"}
    spec = FmhaForward(**meaning, shape=pt.TileFmhaShape((128, 64)), split_kv=2)
    assert spec.backward() == pt.ops.FmhaBackward(**meaning)


@pytest.mark.parametrize(
    ("where", "is_backward"),
    [("host:gfx942", False), *(pytest.param("gpu", each, marks=pytest.mark.gpu) for each in (False, True))],
    indirect=["where"],
)
def test_it_is_tuned_and_recorded(where, is_backward, tmp_path, monkeypatch):
    (q, k, v), records = qkv(*((300, 400) if where.is_gpu else (3, 40)), 32), tmp_path / "records.json"
    keywords, do = {"key_lengths": ints(40, 17)}, normal(*q.shape, seed=3)
    spec, forward = CAUSAL.replace(split_kv=1), exact(CAUSAL, q, k, v, keywords)
    o, lse = forward["out"].value.astype(F16), forward["lse"].value.astype(F32)
    spec, arrays = (spec.backward(), (q, k, v, o, lse, do)) if is_backward else (spec, (q, k, v))
    if where.is_host:  # which has no clock to go by
        monkeypatch.setattr(Trials, "timer", lambda *_: types.SimpleNamespace(round=lambda: 1))
    with host_device(where.target).installed() if where.is_host else contextlib.nullcontext():
        best = pt.tune(spec.replace(), *arrays, **keywords, records=records, budget=60)
        assert pt.tune(spec.replace(), *arrays, **keywords, records=records, budget=60) == best
    assert len(json.loads(records.read_text())["records"]) == 1 and best.shape.warps
    found = where(best, *arrays, **keywords)
    results = dict(zip(("dq", "dk", "dv"), found)) if is_backward else {"out": found}
    assert_right(results, exact(spec, q, k, v, keywords, do, o))


def test_an_export_names_its_arrays(tmp_path):
    paths = CAUSAL.replace(target="gfx942").plan(*qkv(70, 90), key_lengths=ints(90, 33)).export(tmp_path)
    (header,) = (path.read_text() for path in paths if path.suffix == ".h")
    assert all(f"{name}_ptr" in header for name in ("q", "k", "v", "out", "key_lengths"))


@on()
def test_an_export_runs_without_python(exported):  # noqa: F811
    spec, (q, k, v) = CAUSAL.replace(dropout=0.25, split_kv=2), (array.copy() for array in qkv(70, 90, 32))
    out, keywords = np.full_like(q, np.nan), {"key_lengths": ints(90, 33), "seed": 2**50 + 1}
    call = exported(spec, q, k, v, **keywords)
    assert call(q_ptr=q, k_ptr=k, v_ptr=v, out_ptr=out, key_lengths_ptr=keywords["key_lengths"]) is None
    assert_right({"out": out}, exact(spec, q, k, v, keywords))


def test_an_explanation_counts_the_steps_of_both_backward_kernels():
    q, k, v = stand_ins(128)[:3]
    lse = pt.TensorSpec(q.shape[:-1], "float32")
    seconds = CAUSAL.replace(target="sm_90").backward().plan(q, k, v, q, lse, q).explain().seconds
    assert 1 < seconds / (7 * 4 * 16 * 4096**2 * 128 / 1e15) < 3
