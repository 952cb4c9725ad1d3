"""Tuning chooses between a convolution's two kernels, and records from before there were two still serve."""

import json

import pytest

import pytile as pt
from pytile.ops import ConvForward
from pytile.tuning import operator_search
from tests.amd_host.device import HostDevice
from tests.support import assert_close, normal, on
from tests.tuning.test_records import RECORD, STORED
from tests.tuning.test_search import tune  # noqa: F401

X, W = normal(2, 4, 6, 6), normal(4, 1, 3, 3)


@on("host:gfx942")
def test_both_kernels_are_tried_and_a_direct_tile_is_remembered(tune, where, monkeypatch):  # noqa: F811
    monkeypatch.setattr(operator_search, "_MOST_TILINGS", 3)
    spec, timed = ConvForward(groups=4), []
    default = where.spec(spec).plan(X, W).spec

    def seconds(candidate):
        timed.append(candidate)
        return 0.5 if candidate.direct and candidate.direct_tile != default.direct_tile else 1

    best = tune(spec, X, W, seconds=seconds)
    assert {candidate.direct for candidate in timed} == {True, False}
    assert best.direct_tile not in (None, default.direct_tile)
    assert eval(repr(best), vars(pt) | vars(pt.ops)) == best
    assert_close(where(best, X, W), spec.reference(X, W), 2.0**-18 * spec.reference(abs(X), abs(W)))
    timed.clear()
    assert tune(spec, X, W, seconds=seconds) == best
    assert not timed


@pytest.mark.parametrize("fields", [{}, {"algorithm": "implicit_gemm"}], ids=str)
def test_a_record_of_the_first_release_keeps_its_gemm(tmp_path, fields):
    """That release left the default algorithm out of the key, whether it was given or not."""
    arguments = {
        "x": {"dtype": "float16", "shape": [2, 4, 6, 6], "strides": [144, 36, 6, 1], "alignment": 16},
        "w": {"dtype": "float16", "shape": [4, 1, 3, 3], "strides": [9, 0, 3, 1], "alignment": 16},
    }
    traits = RECORD["fields"]["traits"] | dict.fromkeys(["pad_m", "pad_n", "pad_k"], True)
    record = RECORD | {"spec": {"type": "ConvForward", "groups": 4}, "arguments": arguments}
    record["fields"] = RECORD["fields"] | {"split_k": 1, "traits": traits}
    path = tmp_path / "records.json"
    path.write_text(json.dumps(json.loads(STORED) | {"records": [record]}))
    with HostDevice("gfx942", 304).installed():
        tuned = pt.tune(ConvForward(groups=4, **fields), X, W, records=path)
    assert (tuned.direct, tuned.pipeline) == (False, pt.GemmPipelineMem("interwave"))
