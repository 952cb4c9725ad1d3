"""The examples' softmax, RMSNorm and attention, on every target."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import pytile as pt
from pytile.targets import TARGETS
from tests.support import BF16, F16, assert_close, f64, normal, on, refusal, unit

FOLDER = Path(__file__).resolve().parents[2] / "examples"
PATHS = {name: next(FOLDER.glob(f"*_{name}.py")) for name in ("softmax", "rmsnorm", "attention")}
SOFTMAX, RMSNORM, ATTENTION = (runpy.run_path(str(path)) for path in PATHS.values())
everywhere = on(*TARGETS, "host:gfx942")


def test_they_are_short():
    lines = [len(path.read_text().splitlines()) for path in PATHS.values()]
    assert all(count <= most for count, most in zip(lines, (60, 70, 110))), lines


@everywhere
def test_softmax(where):
    for length in (1, 777, 4096, 9000):
        x = (30 * normal(3, length, dtype=np.float32) - 200).astype(BF16)
        expected = SOFTMAX["reference"](x)
        assert_close(where(SOFTMAX["softmax"], x), expected, 2**-15 * expected + 2**-126)


@everywhere
def test_rmsnorm(where):
    for length in (5, 4096, 4104):
        arrays = normal(3, length, dtype=BF16), normal(3, length, dtype=BF16, seed=1), normal(length, dtype=BF16)
        for result, expected in zip(
            where(RMSNORM["rmsnorm"], *arrays, epsilon=0.5), RMSNORM["reference"](*arrays, 0.5)
        ):
            assert_close(result, expected, 2**-19 * abs(expected))


@everywhere
@pytest.mark.parametrize(
    ("size", "dtype", "queries", "keys", "options"),
    [
        (128, BF16, 130, 520, {"causal": True}),
        (64, F16, 70, 135, {}),
        (64, BF16, 140, 200, {"causal": True, "key_lengths": np.array([0, 100], np.int32)}),
    ],
    ids=["causal", "full", "short keys"],
)
def test_attention(where, size, dtype, queries, keys, options):
    batch = len(options.get("key_lengths", [0]))
    q = normal(batch, queries, 4, size, dtype=dtype).swapaxes(1, 2)
    k, v = (normal(batch, 2, keys, size, dtype=dtype, seed=seed) for seed in (1, 2))
    expected, size_of_terms = (ATTENTION["reference"](q, k, x, **options) for x in (v, abs(f64(v))))
    # Each weight is rounded to the operands' type before the second product.
    assert_close(where(ATTENTION["attention"], q, k, v, **options), expected, 1.1 * unit(dtype) * size_of_terms)


@on("sm_90")
def test_attention_on_arrays_that_tma_cannot_read(where):
    q = normal(1, 1, 40, 65)[..., 1:]
    np.testing.assert_allclose(where(ATTENTION["attention"], q, q, q), ATTENTION["reference"](q, q, q), atol=4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_they_compile_without_spills(compiles, target):
    compiles(target)
    rows, weight = pt.TensorSpec((16384, 4096), BF16), pt.TensorSpec((4096,), BF16)
    plans = [
        SOFTMAX["softmax"].replace(target=target).plan(rows),
        RMSNORM["rmsnorm"].replace(target=target).plan(rows, rows, weight),
    ]
    # On gfx1100 each lane holds a whole row of q, and one of 128 leaves it too few registers.
    for size in (64,) if target == "gfx1100" else (64, 128):
        heads = pt.TensorSpec((4, 32, 4096, size), BF16)
        plans.append(ATTENTION["attention"].replace(target=target).plan(heads, heads, heads, causal=True))
    assert [plan.compile().resources.spills for plan in plans] == [0] * len(plans)


@pytest.mark.parametrize("target", sorted(set(TARGETS) - {"gfx1100"}))  # whose lanes each need a whole row
def test_the_first_products_result_feeds_the_second_from_registers(target):
    q = normal(1, 1, 8, 64)
    buffers = ATTENTION["attention"].replace(target=target).simulate(q, q, q).lds_buffers
    assert set(buffers) <= {"k_stages", "v_stages", "stages_full", "stages_empty"}


def test_shapes_that_do_not_fit_are_refused():
    q, k = normal(1, 3, 8, 64), normal(1, 2, 8, 64)
    refusal(ATTENTION["attention"], r"attention.py:\d+: the key heads must divide", q, k, k)
    refusal(ATTENTION["attention"], "v k's", q, q, q[:, :, 1:])
    refusal(ATTENTION["attention"], "64 or 128", *[normal(1, 1, 8, 32)] * 3)
