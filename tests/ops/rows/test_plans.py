"""The row operators have what every spec has: refusals, compiling, plans, tuning, exports and pickles."""

import contextlib
import json
import pickle
import types

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import CrossEntropy, LayerNorm, RmsNorm, Softmax
from pytile.tuning.trials import Trials
from tests.amd_host.device import host_device
from tests.kernel.test_export import exported  # noqa: F401  (a fixture)
from tests.support import BF16, F32, assert_close, normal, on, refusal

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90")
X, WEIGHT, CLASSES = normal(3, 16, dtype=F32), normal(16, dtype=F32), np.zeros(3, int)


def scaled(y, scale):
    return y * scale


def default_plans(target, rows, length, dtype=BF16):
    x, vector = pt.TensorSpec((rows, length), dtype), pt.TensorSpec((length,), dtype)
    targets, layer_norm = pt.TensorSpec((rows,), "int64"), LayerNorm(target=target)
    return {
        "RmsNorm": lambda: RmsNorm(target=target).plan(x, vector, residual=x, total=x),
        "RmsNorm backward": lambda: RmsNorm(target=target).backward().plan(x, vector, x, d_total=x),
        "LayerNorm": lambda: layer_norm.plan(x, vector, bias=vector),
        "LayerNorm backward": lambda: layer_norm.backward(gradients=("x", "weight", "bias")).plan(
            x, vector, x, bias=vector
        ),
        "Softmax": lambda: Softmax(target=target).plan(x),
        "Softmax backward": lambda: Softmax(target=target).backward().plan(x, x),
        "CrossEntropy": lambda: CrossEntropy(target=target).plan(x, targets),
        "CrossEntropy backward": lambda: CrossEntropy(target=target).backward().plan(x, targets, 1.0),
        "CrossEntropy in one pass": lambda: CrossEntropy(target=target).plan(x, targets, d_logits=x),
    }


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_default_kernels_do_not_spill(compiles, target):
    compiles(target)
    for name in default_plans(target, 1, 1):
        plan = default_plans(target, 4096, 4096 if "Norm" in name else 128256)[name]()
        assert plan.compile().resources.spills == 0, name


@pytest.mark.slow
@pytest.mark.parametrize("target", [target for target in TARGETS if target not in ("sm_90", "gfx942")])
def test_they_compile_for_the_other_targets(compiles, target):
    compiles(target)
    assert default_plans(target, 1000, 768)["LayerNorm backward"]().compile().binary
    assert default_plans(target, 1000, 50257)["CrossEntropy in one pass"]().compile().binary


@pytest.mark.parametrize("target", ["sm_90", "sm_86", "gfx942", "gfx1100"])
def test_every_length_has_a_default(target):
    """A plan is refused if its tiling cannot hold the row, or needs too much LDS."""
    rng = np.random.default_rng(list(target.encode()))
    for length in [*(int(2**power) * step for power in rng.uniform(0, 17, 6) for step in (1, 8)), 2**22]:
        plans = default_plans(target, int(rng.choice([1, 5000])), length, [BF16, F32][rng.integers(2)])
        assert plans[rng.choice(list(plans))]().spec.threads


def test_a_cluster_reads_a_long_row_once():
    plans = default_plans("sm_90", 4096, 128256)
    for name in ("Softmax", "Softmax backward", "CrossEntropy in one pass"):
        assert plans[name]().source.count("__global__") == 1


def test_growing_rows_need_few_kernels():
    softmax = Softmax(target="sm_90")
    assert len({softmax.plan(pt.TensorSpec((64, length), BF16)).spec for length in range(1024, 4097, 64)}) <= 9


@on("gfx942")
def test_a_plan_serves_shorter_rows_and_refuses_longer_ones(where):
    plan, x = where.spec(Softmax()).plan(normal(3, 64, dtype=F32)), normal(50, 40, dtype=F32)
    assert_close(where.run_plan(plan, x), Softmax().reference(x), 2.0**-20)
    with pytest.raises(pt.SpecError, match="a row has 4000 elements"):
        where.run_plan(plan, normal(3, 4000, dtype=F32))


def test_specs_pickle_and_backward_keeps_the_meaning():
    norm = LayerNorm(epsilon=0.5, epilogue=scaled, out_dtype="float16", threads=64, target="gfx950")
    backward = norm.backward(gradients=["scale"])
    assert (backward.epsilon, backward.epilogue, backward.target, backward.threads) == (0.5, scaled, "gfx950", None)
    for spec in (norm, backward, Softmax(log=True).backward(), CrossEntropy(ignore_index=0).backward()):
        assert pickle.loads(pickle.dumps(spec)) == spec
    assert RmsNorm() != LayerNorm() and repr(RmsNorm(epsilon=0.5)) == "RmsNorm(epsilon=0.5)"


@on("host:gfx942")
def test_it_is_tuned_and_recorded(where, tmp_path, monkeypatch):
    x, records = normal(*((4000, 1000) if where.is_gpu else (3, 100)), dtype=F32), tmp_path / "records.json"
    if where.is_host:  # which has no clock to go by
        monkeypatch.setattr(Trials, "timer", lambda *_: types.SimpleNamespace(round=lambda: 1))
    with host_device(where.target).installed() if where.is_host else contextlib.nullcontext():
        best = pt.tune(RmsNorm(), x, records=records, budget=60)
    assert len(json.loads(records.read_text())["records"]) == 1 and best.threads
    assert_close(where(best, x), best.reference(x), 2.0**-18)


@on()
def test_an_export_runs_without_python(exported):  # noqa: F811
    x, out = normal(3, 40000, dtype=F32), np.full((3, 40000), np.nan, F32)
    assert exported(Softmax(), x)(x_ptr=x, out_ptr=out) is None
    assert_close(out, Softmax().reference(x), 2.0**-26)


@pytest.mark.parametrize(
    ("spec", "match", "args", "kwargs"),
    [
        (RmsNorm(), "x has no axes", [np.array(1, F32)], {}),
        (Softmax(), "x is int64; convert", [CLASSES], {}),
        (Softmax(), "x is float64, but rows are computed in float32", [np.ones(3)], {}),
        (RmsNorm(), r"weight has the shape \(15,\), but the rows of x have 16", [X, WEIGHT[1:]], {}),
        (LayerNorm(), r"residual has the shape \(16,\), but x has \(3, 16\)", [X], {"residual": WEIGHT}),
        (RmsNorm(), "there is no residual", [X], {"total": X.copy()}),
        (RmsNorm(), "out overlaps x", [X], {"out": X[::-1]}),
        (RmsNorm(out_dtype="float16"), "out is float32, but the result is float16", [X], {"out": X.copy()}),
        (RmsNorm(), "set out_dtype to one of int8", [X], {"scales": np.empty((3, 1), F32)}),
        (RmsNorm(out_dtype="int8"), r"pass float32 with the shape \(3, 1\)", [X], {"scales": np.empty(3, F32)}),
        (RmsNorm(epilogue=scaled), "needs the argument 'scale'", [X], {}),
        (RmsNorm(epilogue=scaled), "does not broadcast", [X], {"scale": WEIGHT[:3]}),
        (RmsNorm(epilogue=lambda y: y / lang.reduce(y, "max")), "works element by element", [X], {}),
        (RmsNorm().backward(), "names 'weight', which was not passed", [X, None, X], {}),
        (RmsNorm(epilogue=scaled).backward(gradients=["scale"]), "not an array of floats", [X, None, X], {"scale": 2}),
        (RmsNorm().backward(gradients=["weight"]), "d_total is added to", [X, WEIGHT, X], {"d_total": X}),
        (CrossEntropy(), "targets is float32", [X, WEIGHT[:3]], {}),
        (CrossEntropy(), r"in the shape \(3,\)", [X, CLASSES[:1]], {}),
        (CrossEntropy(), "pass d_logits=", [X, CLASSES], {"d_loss": 2.0}),
        (Softmax(threads=48, target="sm_90"), "a warp of sm_90 has 32 lanes", [X], {}),
        (Softmax(pieces=2, target="gfx942"), "needs clusters", [X], {}),
        (Softmax(stages=2), "stages=2", [X], {}),
        (Softmax(threads=4, per_thread=2, pieces=1), "a row has 16 elements", [X], {}),
    ],
)
def test_bad_calls_are_refused(spec, match, args, kwargs):
    refusal(spec, match, *args, **kwargs)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: RmsNorm(epsilon=-1), "epsilon=-1"),
        (lambda: RmsNorm(epilogue=lambda y, bias: y + bias), "rename that parameter"),
        (lambda: RmsNorm(epilogue=lambda y, *ds: y), "a parameter of its own"),
        (lambda: LayerNorm().backward(gradients=("gain",)), "choose from x, weight, bias, residual"),
        (lambda: LayerNorm().backward(gradients="x"), "a tuple of one or more"),
        (lambda: Softmax().backward(X, X), r"write backward\(\)\(y, d_out\)"),
        (lambda: CrossEntropy(label_smoothing=2), "from 0 to 1"),
    ],
)
def test_bad_fields_are_refused(make, match):
    with pytest.raises(pt.SpecError, match=match):
        make()
