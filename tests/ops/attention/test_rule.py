"""The check notices small faults, and `spec.reference` agrees with the tests' own formulas."""

import numpy as np
import pytest

from pytile.ops import FmhaForward
from tests.ops.attention.checks import ints, paged, qkv, worst
from tests.ops.attention.exact import Expected, exact, tanh
from tests.support import BF16, F16, F32, f64, normal

RESULTS = ("out", "dq", "dk", "dv")


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize(
    "fault",
    [
        FmhaForward(mask=lambda batch, head, query, key: key != 137),
        FmhaForward(mask=lambda batch, head, query, key: (key != 137) | (query != 5)),
        FmhaForward(scale=1.02 / 8),
    ],
    ids=["a dropped key", "a key dropped for one query", "a scale 2% off"],
)
def test_rounding_passes_and_a_fault_fails(dtype, fault):
    (q, k, v), do = qkv(100, 300, dtype=dtype), normal(2, 4, 100, 64, dtype=dtype, seed=3)
    right, wrong = (exact(spec, q, k, v, {}, do) for spec in (FmhaForward(), fault))
    for name in (*RESULTS, "lse"):
        stored = F32 if name == "lse" else dtype
        assert worst(right[name].value.astype(stored), right[name]) <= 1
        assert worst(wrong[name].value.astype(stored), right[name]) > 1.5, name


def test_nan_fails_and_only_minus_infinity_passes_for_itself():
    expected = Expected(np.array([1, -np.inf]), np.ones(2))
    assert worst(np.float32([1, -np.inf]), expected) == 0
    for values in [(np.nan, -np.inf), (1, np.nan), (1, np.inf), (1, -3e38), (-np.inf, -np.inf)]:
        assert worst(np.float32(values), expected) == np.inf


EVERYTHING = FmhaForward(
    causal="bottom_right",
    window=(9, None),
    scale=-0.3,
    dropout=0.25,
    score=lambda s, batch, head, query, key, bias, gain, cap=3.0: cap * tanh(s * gain / cap) + bias[head, query - key],
    mask=lambda batch, head, query, key, shown: shown[batch, key] != 0,
)
KEYWORDS = {
    "bias": normal(4, 6, dtype=F32),
    "gain": np.array(0.75, F32),
    "shown": normal(2, 20) > -1,
    "sinks": normal(4),
    "seed": 2**63 + 5,
}


def test_the_formulas_for_the_gradients_match_differences_of_the_result():
    names, do = ("bias", "gain", "sinks"), normal(2, 4, 7, 8, seed=3)
    arrays = dict(zip("qkv", map(f64, qkv(7, 20, 8)))) | {name: f64(KEYWORDS[name]) for name in names}
    found = exact(EVERYTHING, *(arrays[name] for name in "qkv"), KEYWORDS | arrays, do, gradients=names)

    def loss(**changes):
        moved = arrays | {name: np.asarray(value) for name, value in changes.items()}
        return (exact(EVERYTHING, *(moved[name] for name in "qkv"), KEYWORDS | moved)["out"].value * do).sum()

    for name, array in arrays.items():
        step = 1e-6 * f64(normal(*array.shape, seed=4))
        difference = (loss(**{name: array + step}) - loss(**{name: array - step})) / 2
        gradient = found[f"d_{name}" if name in names else f"d{name}"].value
        assert (gradient * step).sum() == pytest.approx(difference, rel=1e-6, abs=1e-13), name


@pytest.mark.parametrize(
    ("spec", "arrays", "keywords"),
    [
        (FmhaForward(), qkv(5, 9, 8, value_size=16), {}),
        (FmhaForward(causal=True), qkv(9, 9, 8, dtype=BF16), {"key_lengths": ints(0, 4)}),
        (FmhaForward(window=(2, 1), corner="top_left"), qkv(12, 5, 8), {}),
        (FmhaForward(window=(None, 1), corner="bottom_right"), qkv(12, 5, 8), {}),
        (EVERYTHING, qkv(7, 20, 8), KEYWORDS | {"key_lengths": ints(20, 4)}),
        (EVERYTHING, qkv(12, 30, 8, batch=None), KEYWORDS | {"q_offsets": ints(3, 10), "kv_offsets": ints(8, 25)}),
    ],
)
def test_the_specs_own_reference_agrees(spec, arrays, keywords):
    names = tuple(name for name in ("bias", "gain", "sinks") if name in keywords)
    do = normal(*arrays[0].shape[:-1], arrays[2].shape[-1], dtype=arrays[0].dtype, seed=3)
    expected = exact(spec, *arrays, keywords, do, gradients=names)
    o, lse = expected["out"].value.astype(do.dtype), expected["lse"].value.astype(F32)
    gradients = spec.backward(gradients=names).reference(*arrays, o, lse, do, **keywords)
    results = [spec.reference(*arrays, **keywords), *gradients]
    for name, result in zip([*RESULTS, *(f"d_{name}" for name in names)], results, strict=True):
        np.testing.assert_allclose(result, expected[name].value, rtol=1e-9, atol=1e-12, err_msg=name)


def test_the_specs_own_reference_follows_pages():
    (q, k, v), lengths = qkv(3, 20, 8), ints(20, 7)
    result = FmhaForward().reference(q, paged(k, lengths, 4), paged(v, lengths, 10), key_lengths=lengths)
    np.testing.assert_allclose(result, exact(FmhaForward(), q, k, v, {"key_lengths": lengths})["out"].value, atol=1e-12)
