"""Without a GPU, candidates run as AMD source on the CPU, and a table stands in for the device's clock."""

import contextlib
import json
import logging
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.kernel.traced import TracedKernel
from pytile.tuning import search
from pytile.tuning.tolerance import Expected, default_tolerance
from pytile.tuning.trials import Trials
from tests.amd_host.device import HostDevice
from tests.support import BF16, F16, F32, among_sentinels, assert_product, is_untouched, normal, on

X = normal(21, 64, dtype=F32)


def scaler(factors=None, candidates=(2, 4, 8), **changes):
    """Doubles x, but for the values of `rows` that have another factor."""
    factors = factors or {}

    @pt.kernel(
        grid=lambda x, rows: lang.ceil_div(x.shape[0], rows),
        warps=1,
        makes={"out": "x"},
        tune={"rows": candidates},
        reference=lambda x: 2 * x,
    )
    def double(x, out: pt.Out, rows: pt.Const = 4):
        if rows % 2:
            raise ValueError("rows must be even")
        source, result = (lang.make_tile_window(view, (rows, 64), (rows * lang.block_id(), 0)) for view in (x, out))
        lang.store_tile(result, lang.load_tile(source) * factors.get(rows, 2))

    return double.replace(**changes)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.json"


@pytest.fixture
def tune(where, path, monkeypatch):
    def tune(spec, *args, seconds=lambda constants: 1 / constants["rows"], **kwargs):
        """Afterwards `tune.timed` has the constants that were timed."""
        tune.timed = []

        def timer(_, call):
            constants = dict(call.kernel.spec.constants)
            if constants not in tune.timed:
                tune.timed.append(constants)
            return types.SimpleNamespace(round=lambda: seconds(constants))

        monkeypatch.setattr(Trials, "timer", timer)
        with where._host.installed() if where.is_host else contextlib.nullcontext():
            return pt.tune(spec, *args, **{"records": path, "budget": 600} | kwargs)

    return tune


@on("host:gfx942")
def test_it_returns_the_fastest_and_remembers(tune, where):
    out = among_sentinels(21, 64, dtype=F32)
    best = tune(scaler(), X, out)
    assert best.constants == {"rows": 8} and tune.timed == [{"rows": 4}, {"rows": 2}, {"rows": 8}] and is_untouched(out)
    assert (best.plan(X).grid[0], best.plan(X, rows=2).grid[0]) == (3, 11)
    assert np.array_equal(where(best, X), 2 * X)
    assert tune(scaler(), X, out).constants == {"rows": 8} and not tune.timed
    assert tune(scaler(), X, out, budget=601, seconds=lambda constants: 1).constants == {"rows": 4}  # a tie


@on("host:gfx942")
def test_a_constant_that_is_given_stays(tune):
    assert tune(scaler(), X, rows=2).constants == {"rows": 2}
    assert tune(scaler(constants={"rows": 4}), X).constants == {"rows": 4}
    assert tune(scaler(), X, rows=None).constants == {"rows": 8}


@on("host:gfx942")
@pytest.mark.parametrize(("wrong", "best"), [(8, 4), (4, 8)], ids=["the fastest", "the default"])
def test_a_wrong_candidate_is_left_out(tune, path, wrong, best):
    with pytest.warns(
        UserWarning, match=rf"leaves out double\(rows={wrong}\): out differs .* out\[0, \d+\] is"
    ) as told:
        assert tune(scaler({wrong: 2.002}), X).constants == {"rows": best}
    assert told[0].filename == __file__ and {"rows": wrong} not in tune.timed
    assert [record["fields"]["constants"] for record in json.loads(path.read_text())["records"]] == [
        {"rows": str(best)}
    ]


@on("host:gfx942")
def test_a_fault_that_all_share_in_a_few_elements_stops_it(tune, path):
    def reference(x):
        x[20, 63] += 0.01
        return 2 * x

    with pytest.raises(
        pt.SpecError, match=r"(?s)no candidate of double.*rows=2\): out differs .* in 1 of 1344 elements"
    ):
        tune(scaler(reference=reference), X)
    assert not path.exists()
    assert tune(scaler(reference=reference, tolerance=0.1), X).constants == {"rows": 8}
    with pytest.raises(pt.SpecError, match="only NaN"):
        tune(scaler(), X * np.nan)


@on("host:gfx942")
def test_what_is_refused_or_does_not_compile_is_skipped_with_its_reason(tune, monkeypatch, caplog):
    compiled = TracedKernel.compiled

    def fails_for_8(kernel, target):
        if kernel.spec.constants["rows"] == 8:
            raise pt.CompileError("the compiler gave up")
        return compiled(kernel, target)

    monkeypatch.setattr(TracedKernel, "compiled", fails_for_8)
    assert tune(scaler(candidates=[3, -2, 2, 8]), X).constants == {"rows": 2}
    odd, negative, broken = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert odd == "tuning leaves out double(rows=3): ValueError('rows must be even')"
    assert "rows=-2" in negative and broken == "tuning leaves out double(rows=8): the compiler gave up"
    with pytest.raises(pt.SpecError, match=r"(?s)no candidate .*rows=3.*rows=5"):
        tune(scaler(candidates=[3, 5]), X)


@on("host:gfx942")
def test_the_budget_ends_the_search_once_a_candidate_is_right(tune, monkeypatch, caplog):
    monkeypatch.setattr("pytile.tuning.kernel_search.WORKERS", 1)
    with pytest.warns(UserWarning, match="rows=4"):
        assert tune(scaler({4: 2.002}), X, budget=1e-9).constants == {"rows": 2}
    assert "no time for 1 of 3 candidates" in caplog.text


@on("host:gfx942")
def test_lists_numbers_integers_and_arrays_that_are_added_to(tune, recwarn):
    @pt.kernel(
        grid=lambda total, width: lang.ceil_div(total.shape[0], width),
        warps=1,
        makes={"count": lambda total: pt.TensorSpec(total.shape, "int32")},
        tune={"width": [64, 128], "slip": [0, 1]},
        reference=lambda parts, total, gain, base: (total + gain * sum(parts), base + sum(part > 0 for part in parts)),
    )
    def accumulate(parts, total: pt.InOut, count: pt.Out, gain, base: int, width: pt.Const, slip: pt.Const):
        def piece(view):
            return lang.make_tile_window(view, (width,), (width * lang.block_id(),))

        tiles = [lang.load_tile(piece(part)) for part in parts]
        lang.update_tile(piece(total), gain * sum(tiles))
        lang.store_tile(piece(count), sum(lang.cast_tile(tile > 0, "int32") for tile in tiles) + base + slip)

    parts, total = list(normal(2, 200, dtype=F32)), np.ones(200, F32)
    best = tune(accumulate, parts, total, gain=0.5, base=10**6, seconds=lambda c: 1 / c["width"] / (1 + c["slip"]))
    assert best.constants == {"width": 128, "slip": 0} and len(tune.timed) == 2 and np.all(total == 1)
    assert ["slip=1): count differs" in str(warning.message) for warning in recwarn] == [True, True]


@on("host:gfx942")
def test_a_constant_may_shape_the_outputs_and_the_reference(tune, recwarn):
    @pt.kernel(
        grid=lambda x, rows: x.shape[0] // rows,
        warps=1,
        makes={"out": lambda x, rows: pt.TensorSpec((x.shape[0] // rows, 64), x.dtype)},
        tune={"rows": [2, 4]},
        reference=lambda x, rows: x[::rows],
    )
    def sample(x, out: pt.Out, rows: pt.Const):
        row = lang.load_tile(lang.make_tile_window(x, (1, 64), (rows * lang.block_id(), 0)))
        lang.store_tile(lang.make_tile_window(out, (1, 64), (lang.block_id(), 0)), row)

    assert tune(sample, X[:20]).constants == {"rows": 4} and len(tune.timed) == 2 and not recwarn


@on("host:gfx942")
@pytest.mark.filterwarnings("ignore:tuning leaves out")
@pytest.mark.parametrize(
    ("changed", "best"),
    [
        (scaler({8: 2.002}), 4),
        (scaler({4: 2.002}), 8),
        (scaler(candidates=[2, 4]), 4),
        (scaler(grid=lambda x, rows: 2 if rows == 8 else lang.ceil_div(x.shape[0], rows)), 4),
        (scaler(reference=lambda x: x + x), 8),
    ],
    ids=["the winner's code", "the default's code", "candidates", "the winner's grid", "reference"],
)
def test_a_record_serves_no_kernel_that_has_changed(tune, changed, best):
    tune(scaler(), X, budget=900)
    assert tune(changed, X).constants == {"rows": best} and tune.timed
    assert tune(changed, X).constants == {"rows": best} and not tune.timed


LATER = """
import sys
import pytile as pt
from tests.amd_host.device import HostDevice
from tests.tuning.test_kernels import X, scaler
with HostDevice("gfx942", 304).installed():  # a TensorSpec can be looked up, but not timed
    print(pt.tune(scaler(), pt.TensorSpec(X.shape, X.dtype), records=sys.argv[1]).constants)
"""


@pytest.mark.parametrize("where", ["host:gfx942"], indirect=True)
def test_another_process_finds_the_record_beside_those_of_version_1(tune, path):
    released = (Path(__file__).parent / "records-1.json").read_text()
    path.write_text(released)
    tune(scaler(), X)
    content = json.loads(path.read_text())
    old, new = content["records"]
    assert content | {"records": [old]} == json.loads(released)
    # This is all that the first release asks of a record that is not its own.
    assert all(isinstance(new[name], type(old[name]) | int) for name in old)

    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": "7"}
    later = subprocess.run([sys.executable, "-c", LATER, path], env=environment, capture_output=True, text=True)
    assert later.stdout == "{'rows': 8}\n", later.stderr

    path.write_text(path.read_text().replace('"rows": "8"', '"rows": "exit()"'))
    with pytest.raises(pt.SpecError, match=r"cannot be used: .*exit.* is none of the candidates"):
        tune(scaler(), X)


@pytest.mark.parametrize(
    ("changes", "keywords", "reason"),
    [
        ({"tune": None}, {}, r"no candidates for its constants; list some, as in @pytile.kernel\(tune="),
        ({"reference": None}, {}, "no reference to check its candidates against"),
        ({}, {"row": 2}, "^double got the unexpected keyword 'row'"),
    ],
)
def test_refusals(changes, keywords, reason):
    with pytest.raises(pt.SpecError, match=reason):
        pt.tune(scaler(**changes), X, **keywords)


def test_an_empty_call_needs_no_search(monkeypatch):
    monkeypatch.delattr(search, "KernelSearch")
    with HostDevice("gfx942", 304).installed():
        assert pt.tune(scaler(), X[:0], records=False).constants == {"rows": 4}


def fault(reference, result, *inputs):
    tolerance = default_tolerance([result.dtype, *inputs])
    return Expected("out", np.asarray(reference), result.dtype, tolerance).fault_in(result.ravel())


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_rounded_weights_pass_and_a_missing_term_does_not(dtype):
    """Causal attention: the first rows are far larger than the last."""
    weights = np.tril(np.exp(normal(1024, 1024, dtype=F32).astype(float)))
    weights /= weights.sum(1, keepdims=True)
    values = normal(1024, 64, dtype=dtype).astype(float)
    assert fault(weights @ values, (weights.astype(dtype).astype(float) @ values).astype(F32), dtype) is None
    assert fault(weights @ values, (weights[:, :-8] @ values[:-8]).astype(F32), dtype)


@pytest.mark.parametrize(
    ("reference", "dtype", "right", "wrong"),
    [
        ([np.inf, np.nan, 1], F32, [np.inf, np.nan, 1], [1e38, np.nan, 1]),
        ([1e6, 1], F16, [np.inf, 1], [np.inf, np.nan]),
        ([2**62 + 1], "int64", [2**62 + 1], [2**62]),
        ([1e6], "int32", [10**6], [10**6 + 1]),
        ([2.5, 300.0], "int8", [3, 127], [4, 127]),
        ([300, 300], "uint8", [44, 255], [44, 254]),
        ([-8, 7], pt.int4, [-8, 7], [-8, 6]),
        ([True, False], "bool", [True, False], [True, True]),
        (3.0, F32, 3, 3.01),
    ],
)
def test_what_the_check_lets_pass(reference, dtype, right, wrong):
    assert fault(reference, np.array(right, dtype)) is None and fault(reference, np.array(wrong, dtype))


@pytest.mark.gpu
def test_on_device_tensors_by_the_gpus_own_clock(recwarn):
    torch = pytest.importorskip("torch")
    x, out = torch.randn(1 << 16, 64, device="cuda"), torch.zeros(1 << 16, 64, device="cuda")
    best = pt.tune(scaler({32: 3}, candidates=[2, 16, 32]), x, out, records=False)
    assert best.constants["rows"] in (2, 16) and not out.any() and "rows=32" in str(recwarn.pop(UserWarning).message)
    assert torch.equal(best(x), 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_pipelined_matmul_is_within_the_default_tolerance(dtype, path, recwarn):
    matmul = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "21_matmul.py"))["matmul"]
    arrays = normal(1000, 4096, dtype=dtype), normal(520, 4096, dtype=dtype), np.zeros((1000, 520), dtype)
    best = pt.tune(matmul, *arrays, records=path)
    assert not [warning for warning in recwarn if "tuning" in str(warning.message)]
    assert pt.tune(matmul, *(pt.TensorSpec(x.shape, dtype) for x in arrays), records=path) == best
    assert_product(best(*arrays, mode="gpu"), arrays[0], arrays[1].T)
