"""On AMD, pytile's own loops load a round ahead. They take each round once, and never wait for all their loads."""

import numpy as np
import pytest

import pytile as pt
from benchmarks.amd_loops import hot_loops
from pytile.ops import Reduce, RmsNorm
from tests.support import BF16, on

ROUND = 512  # elements of a row, for two loads of one element by each of 256 threads


@on("gfx942", "host:gfx942", "host:gfx1100")
@pytest.mark.parametrize(("dtype", "splits"), [("int8", 1), ("int32", 2)])
def test_each_round_counts_once_however_many_there_are(where, dtype, splits):
    spec = where.spec(Reduce("sum", 1, tiling=(256, 1, 2, 1, splits)))
    for rounds in range(8):
        x = np.random.default_rng(rounds).integers(-128, 128, (2, rounds * ROUND + 3)).astype(dtype)
        assert np.array_equal(where(spec, x), x.sum(1))
    assert ("x_even" in spec.plan(x).source) == (not where.target.startswith("sm_"))


@pytest.mark.parametrize(("target", "compiler"), [("gfx942", "zig"), ("gfx1100", "hiprtc")])
def test_loads_stay_in_flight(target, compiler, compiles, monkeypatch):
    """On RDNA a barrier that ordered the norm's stores would drain them."""
    monkeypatch.setenv("PYTILE_COMPILER", compiler)
    compiles(target)
    x, weight = pt.TensorSpec((16384, 2048), BF16), pt.TensorSpec((2048,), BF16)
    plans = {
        "pytile_reduce": Reduce("sum", 0, target=target).plan(x),
        "pytile_rms_norm_backward": RmsNorm(target=target).backward().plan(x, weight, x),
    }
    for kernel, plan in plans.items():
        assert not hot_loops(plan.compile().assembly)[kernel].waits_for_all_loads
