"""Reduce and its gradients, against NumPy and PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Reduce
from tests.support import (
    BF16,
    F16,
    F32,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    normal,
    on,
    refusal,
)

pytestmark = pytest.mark.filterwarnings("error:.*traced again")


def check(where, op, x, axis, keepdims=False, **fields):
    spec = Reduce(op, axis, keepdims=keepdims, **fields)
    expected = getattr(f64(x), op)(axis, keepdims=keepdims)
    slack = 2.0**-20 * getattr(np.abs(f64(x)), op)(axis, keepdims=keepdims) if op in ("sum", "mean") else 0
    out = among_sentinels(*expected.shape, dtype=x.dtype) if expected.shape else None
    result = where(spec, x, out=out)
    assert_close(result, expected, slack)
    np.testing.assert_allclose(spec.reference(x), expected, rtol=1e-9)
    if out is not None:
        assert_only_wrote(out)
    return result


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    ("op", "shape", "axis", "dtype"),
    [
        ("sum", (37, 304), 1, F16),
        ("max", (37, 7), -1, BF16),
        ("mean", (300, 24), 0, F32),
        ("min", (2, 40001), 1, F16),
        ("sum", (9000, 3), 0, F32),
        ("mean", (4, 5, 6, 8), (0, -2), BF16),
        ("max", (4, 5, 6, 8), (3, 1), F32),
        ("sum", (3, 4), (), F32),
    ],
)
def test_any_axes(where, op, shape, axis, dtype):
    check(where, op, among_nan(normal(*shape, dtype=dtype)), axis, keepdims=op == "mean")


@on("gfx90a", "gfx950", "gfx1100", "gfx1201", "sm_80", "host:gfx942", "host:gfx1100")
def test_split_rows_on_the_other_targets(where):
    check(where, "sum", normal(700, 24, dtype=F32), 0, tiling=(16, 1, 4, 4, 3))
    if not where.is_host:
        check(where, "max", -np.abs(normal(3, 2100, dtype=BF16)), 1, tiling=(128, 2, 1, 4, 5))


@on("sm_90")
def test_any_strides(where):
    x = normal(6, 10, 16, dtype=F32)
    check(where, "sum", x.transpose(2, 0, 1)[::-1, :, 1::2], (1, 2))
    check(where, "mean", np.broadcast_to(x[:1], (5, 10, 16)), 0)
    check(where, "min", x, None)
    check(where, "sum", x[0, 0, 0, ...], None)


@on("sm_90")
def test_a_long_odd_row_counts_each_element_once(where):
    signs = np.sign(normal(1_000_003, dtype=F32) + 1e-9).astype(BF16)
    assert where(Reduce("sum", out_dtype="float32"), signs) == f64(signs).sum()


@on("gfx942")
def test_empty_axes_nan_and_infinities(where):
    assert where(Reduce("sum", 0), np.ones((0, 3), F32)).tolist() == [0, 0, 0]
    assert np.isnan(where(Reduce("mean"), np.ones((0, 3), F32)))
    assert where(Reduce("max", 1), np.ones((0, 3), F32)).shape == (0,)
    x = np.array([[1, np.nan, 2], [-np.inf] * 3, [np.inf, -np.inf, 0]], F16)
    for op in ("max", "min", "sum"):
        with np.errstate(invalid="ignore"):
            np.testing.assert_equal(where(Reduce(op, 1), x), getattr(x, op)(1))


@on("sm_90")
@pytest.mark.parametrize(
    ("op", "x"),
    [
        ("sum", np.full((2, 5), 2**31 - 1, np.int32)),
        ("sum", np.full((2, 300), 255, np.uint8)),
        ("sum", np.eye(2, 5, dtype=bool)),
        ("max", np.eye(2, 5, 4, dtype=bool)),
        ("mean", 2**40 + np.arange(10).reshape(2, 5)),
        ("max", -(2**62) - np.arange(10).reshape(2, 5)),
        ("min", np.full((2, 5), 2**64 - 2, np.uint64)),
        ("sum", 2.0**40 + np.arange(10).reshape(2, 5) / 8),
        ("max", -np.ones((2, 5), ml_dtypes.float8_e4m3fn)),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_dtypes_are_numpys_and_nothing_wraps(where, op, x):
    np.testing.assert_array_equal(where(Reduce(op, 1), x), getattr(x, op)(1), strict=True)
    np.testing.assert_array_equal(Reduce(op, 1).reference(x), getattr(x, op)(1))


def squared_distance(value, centre, scale, keep=True, *, shift=1):
    return lang.where(keep, (value - centre) ** 2 * scale + shift, 0.0)


@on("gfx942", "sm_90")
def test_a_function_with_arrays_and_numbers_sees_no_padding(where):
    x, centre, keep = normal(3, 5, 21), normal(5, 1, dtype=F32), normal(21) > 0
    spec = Reduce("sum", (0, 2), elementwise=squared_distance, out_dtype="float32")
    expected = (((f64(x) - centre) ** 2 * 0.5 + 1) * keep).sum((0, 2))
    arguments = {"centre": centre, "scale": 0.5, "keep": keep}
    assert_close(where(spec, x, **arguments), expected, 2.0**-20 * expected)
    np.testing.assert_allclose(spec.reference(x, **arguments), expected)
    count = Reduce("sum", 2, elementwise=lambda value: value > 0, out_dtype="int32")
    np.testing.assert_array_equal(where(count, x), (x > 0).sum(2))
    np.testing.assert_array_equal(where(Reduce("sum", 2, elementwise=lambda value: 2), x), np.full((3, 5), 42))


@on("gfx942", "sm_90")
@pytest.mark.parametrize(("op", "axis"), [("sum", 1), ("mean", (0, 2)), ("max", 2), ("min", 0), ("max", None)])
def test_gradients_with_ties(where, op, axis):
    torch = pytest.importorskip("torch")
    x, weight = np.round(normal(5, 6, 12, dtype=F32)), np.round(normal(6, 1, dtype=F32) * 2)
    leaves = [torch.tensor(f64(each), requires_grad=True) for each in (x, weight)]
    y = getattr(torch, op if op in ("sum", "mean") else f"a{op}")(leaves[0].abs() * leaves[1], axis)
    dy = normal(*y.shape, dtype=F32)
    expected = torch.autograd.grad(y, leaves, torch.tensor(f64(dy)))
    backward = Reduce(op, axis, elementwise=lambda x, weight: lang.abs(x) * weight).backward(gradients=("x", "weight"))
    for found in (where(backward, x, dy, weight=weight), backward.reference(x, dy, weight=weight)):
        for own, exact in zip(found, expected, strict=True):
            np.testing.assert_allclose(own, exact.numpy(), rtol=1e-5, atol=2e-5)


@on("sm_90")
def test_the_gradient_of_a_rounded_maximum_finds_no_false_ties(where):
    x = np.array([[1, 1 + 2**-20, 0], [2, 2, 2]], F32).T
    backward = Reduce("max", 0, keepdims=True, out_dtype=F16).backward()
    assert where(backward, x, np.broadcast_to(F16.type(3), (1, 2))).T.tolist() == [[0, 3, 0], [1, 1, 1]]


def test_refusals():
    x = normal(3, 4)
    refusal(Reduce("sum", 2), r"axis=2, but x has the shape \(3, 4\)", x)
    refusal(Reduce("sum", (1, -1)), "twice", x)
    refusal(Reduce("max", 0), "is empty", x[:0])
    refusal(Reduce("sum", 0), r"out has the shape \(3,\)", x, out=np.zeros(3, F16))
    refusal(Reduce("sum", 0, out_dtype=F32), "out is float16", x, out=np.zeros(4, F16))
    refusal(Reduce("sum", elementwise=lambda x, w: x * w), "does not broadcast", x, w=normal(3))
    refusal(Reduce("sum", elementwise=lambda x, w: x * w), "needs the argument 'w'", x)
    refusal(Reduce("sum", elementwise=lambda x: x / 2), "give out_dtype", np.ones(3, np.int32))
    refusal(Reduce("sum", elementwise=lambda x: x - lang.reduce(x, "max")), "elementwise", x)
    refusal(Reduce("sum", 0).backward(), r"dy has the shape \(3,\)", x, normal(3))
    refusal(Reduce("sum").backward(), "only floats", np.ones(3, np.int32), np.ones((), F32))
    for match, make in {
        "op='prod'": lambda: Reduce("prod"),
        "axis=1.0": lambda: Reduce("sum", 1.0),
        "tiling=": lambda: Reduce("sum", tiling=(3, 1, 1, 1, 1)),
        "reserves": lambda: Reduce("sum", elementwise=lambda x, out: x),
        r"\*ds": lambda: Reduce("sum", elementwise=lambda x, *ds: x),
        "gradients=": lambda: Reduce("sum").backward(gradients=("w",)),
    }.items():
        with pytest.raises(pt.SpecError, match=match):
            make()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4099, 4096), 0), ((4099, 4096), 1), ((20_000_003,), None), ((1 << 20, 3), 0), ((16, 64, 56, 56), (0, 2, 3))],
)
def test_large_reductions_repeat(shape, axis):
    spec, x = Reduce("sum", axis, out_dtype="float32"), normal(*shape, dtype=BF16)
    result = spec(x, mode="gpu")
    assert_close(result, f64(x).sum(axis), 2.0**-20 * np.abs(f64(x)).sum(axis))
    assert result.tobytes() == spec(x, mode="gpu").tobytes()


@pytest.mark.gpu
def test_each_kernel_finds_the_same_maximum_of_fused_products():
    x, w = normal(512, 1000, dtype=F32), normal(1000, dtype=F32)
    spec = Reduce("max", 1, elementwise=lambda x, w: x * w + lang.gelu(x) * x)
    dx = spec.backward()(x, np.ones(512, F32), w=w, mode="gpu")
    assert np.isfinite(dx).all() and ((dx != 0).sum(1) == 1).all()
