"""Pool and its gradient, against PyTorch in float64."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import Pool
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

torch = pytest.importorskip("torch")


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def by_pytorch(op, x, window, stride=None, padding=0, dilation=1, tiling=None):
    """Pairs of pads are applied first. No input is as low as they are."""
    if isinstance(padding, list):
        pads = [pad for pair in reversed(padding) for pad in pair]
        x, padding = torch.nn.functional.pad(x, pads, value=-1e9 if op == "max" else 0), 0
    if op == "max":
        return getattr(torch.nn.functional, f"max_pool{x.dim() - 2}d")(x, window, stride, padding, dilation)
    return getattr(torch.nn.functional, f"avg_pool{x.dim() - 2}d")(x, window, stride, padding)


def check(where, op, x, window, **fields):
    spec, leaf = Pool(op, window, **fields), torch.tensor(f64(x), requires_grad=True)
    expected = by_pytorch(op, leaf, window, **fields)
    dy = np.empty_like(x, shape=expected.shape)
    dy[...] = normal(*expected.shape, dtype=x.dtype, seed=1)
    expected.backward(torch.tensor(f64(dy)))
    y, backward = where(spec, x), spec.backward()
    args, kwargs = ((dy, x, y), {}) if op == "max" else ((dy,), {"input_shape": x.shape})
    dx = where(backward, *args, **kwargs)
    if op == "max":
        np.testing.assert_array_equal(f64(y), expected.detach().numpy())
    else:
        assert_close(y, expected.detach().numpy(), 16 * 2.0 ** (-53 if x.itemsize == 8 else -24))
    assert_close(dx, leaf.grad.numpy(), 64 * 2.0 ** (-53 if x.itemsize == 8 else -24))
    np.testing.assert_allclose(spec.reference(x), expected.detach().numpy(), atol=1e-12)
    np.testing.assert_allclose(backward.reference(*args, **kwargs), leaf.grad.numpy(), atol=1e-12)
    return y, dx


def with_ties(*shape, dtype=F16):
    return np.round(2 * normal(*shape, dtype=F32)).astype(dtype)


CASES = [
    ("max", (2, 8, 9, 16), 3, {"stride": 2, "padding": 1}),
    ("mean", (2, 3, 17), 2, {}),
    ("avg", (1, 4, 7, 9), (3, 2), {"stride": 1, "padding": [(2, 0), (0, 1)]}),
    ("max", (1, 4, 5, 6, 8), (2, 3, 2), {"stride": (1, 2, 3), "padding": (1, 1, 0), "dilation": (1, 2, 2)}),
    ("mean", (3, 8, 7, 7), 7, {}),
    ("max", (1, 2, 20, 41), (13, 20), {"stride": (5, 7), "padding": 3}),
]


@on("sm_90")
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("op", "shape", "window", "fields"), CASES)
def test_windows_in_both_orders_of_memory(where, op, shape, window, fields, is_last):
    x = with_ties(*shape)
    y, dx = check(where, op, channels_last(x) if is_last else among_nan(x), window, **fields)
    for result in [y, dx] if y[0, 0].size > 1 else [y]:  # a dy of one position has no order
        assert (np.moveaxis(result, 1, -1) if is_last else result).flags.c_contiguous


@on("gfx90a", "gfx1100", "sm_80", "host:gfx942")
def test_the_other_targets(where):
    check(where, "max", channels_last(with_ties(2, 8, 6, 7, dtype=BF16)), 3, stride=2, padding=1)
    if not where.is_host:
        check(where, "mean", with_ties(2, 3, 40, dtype=np.float64), 18, stride=5, padding=2)


@on("gfx942")
@pytest.mark.parametrize("tiling", [None, (2, 1, 1, 1, 2)])
def test_nan_wins_and_padding_never_does(where, tiling):
    x = with_ties(1, 2, 6, 8, dtype=F32)
    x[0, 0], x[0, 1, 2, 2:4], x[0, 1, 5, 7] = -np.inf, np.nan, np.inf
    check(where, "max", x, 3, stride=2, padding=1, tiling=tiling)


@on("sm_90")
def test_axes_outputs_integers_and_empty_arrays(where):
    x = (np.arange(2 * 5 * 3).reshape(2, 5, 3) - 128).astype(np.int8)
    out = among_sentinels(2, 5, 3, dtype=np.int8)
    where(Pool("max", 2, stride=1, padding="same", axes="NWC"), x, out=out)
    np.testing.assert_array_equal(out, x[:, [1, 2, 3, 4, 4]])
    assert_only_wrote(out)
    assert where(Pool("max", 2), normal(0, 3, 4, 4)).shape == (0, 3, 2, 2)
    assert where(Pool("mean", 4), normal(2, 0, 4, 4)).shape == (2, 0, 1, 1)


def test_a_dilated_mean_and_its_gradient():
    spec, x = Pool("mean", 2, stride=1, dilation=3), np.arange(5, dtype=F32).reshape(1, 1, 5)
    assert spec(x).tolist() == [[[1.5, 2.5]]]
    assert spec.backward()(np.array([[[2, 4]]], F32), input_shape=x.shape).tolist() == [[[1, 2, 0, 1, 2]]]


def test_refusals():
    x, y = normal(1, 2, 4, 4), normal(1, 2, 2, 2)
    refusal(Pool("max", 2), "3, 4 or 5 axes", normal(4, 4))
    refusal(Pool("max", (2, 2, 2)), r"window=\(2, 2, 2\), but there are 2", x)
    refusal(Pool("max", 5), "reaches over 5", x)
    refusal(Pool("max", 2, padding=2), "holds only padding", x)
    refusal(Pool("max", 2, stride=1, padding=[(0, 2), (0, 0)]), "holds only padding", x)
    refusal(Pool("max", 2, stride=1, padding=1, dilation=5), "holds only padding", x)
    refusal(Pool("max", 2, padding="same"), "stride of 1", x)
    refusal(Pool("mean", 2), "x is int32", x.astype(np.int32))
    refusal(Pool("max", 2).backward(), "needs the argument 'y'", y, x)
    refusal(Pool("max", 2).backward(), "y is float32", y, x, y.astype(F32))
    refusal(Pool("mean", 2).backward(), "dy has the shape", x, input_shape=x.shape)
    for match, make in {"op='min'": lambda: Pool("min", 2), "window=0": lambda: Pool("max", 0)}.items():
        with pytest.raises(pt.SpecError, match=match):
            make()


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("op", "window", "fields"), [("max", 3, {"stride": 2, "padding": 1}), ("mean", 2, {}), ("max", 112, {})]
)
def test_large_images(where, op, window, fields, is_last):
    x = with_ties(4, 64, 112, 112, dtype=BF16)
    check(where, op, channels_last(x) if is_last else x, window, **fields)
