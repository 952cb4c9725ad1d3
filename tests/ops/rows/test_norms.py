"""RmsNorm and LayerNorm, and their gradients."""

import ml_dtypes
import numpy as np
import pytest

from pytile import lang
from pytile.ops import LayerNorm, RmsNorm
from tests.ops.rows.checks import across, check_norm, functional, torch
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
)

pytestmark = pytest.mark.filterwarnings("error:.*traced again")
AFFINE = ("x", "weight", "bias")


def affine(*shape, dtype=F32, weights=None):
    vectors = {name: normal(shape[-1], dtype=weights or dtype, seed=at) for at, name in enumerate(AFFINE[1:], 1)}
    return {"x": among_nan(normal(*shape, dtype=dtype)), **vectors}


@pytest.mark.parametrize(
    ("where", "kind", "shape", "dtype", "weights"),
    across(
        ("sm_90", LayerNorm, (5, 1), F32, F32),
        ("gfx942", RmsNorm, (70, 1), BF16, BF16),
        ("gfx1100", LayerNorm, (3, 30, 7), F16, F32),
        ("sm_80", RmsNorm, (37, 128), BF16, F32),
        ("host:gfx942", LayerNorm, (9, 768), BF16, BF16),
        ("gfx1201", RmsNorm, (3, 1001), F32, np.float64),
        ("sm_90", LayerNorm, (3, 4096), F16, ml_dtypes.float8_e4m3fn),
        ("gfx950", LayerNorm, (2056,), F32, BF16),
    ),
    indirect=["where"],
)
def test_results_and_gradients(where, kind, shape, dtype, weights):
    check_norm(where, kind(), affine(*shape, dtype=dtype, weights=weights), AFFINE)


def gated(y, gate, scale, shift=0.25):
    return y * lang.silu(gate) * scale + shift


def gated_twin(y, gate, scale, shift=0.25):
    return y * functional.silu(gate) * scale + shift


@pytest.mark.parametrize(
    ("where", "kind", "threads", "pieces", "stages", "length"),
    across(
        ("sm_90", LayerNorm, 32, 4, 1, 1100),
        ("sm_90", RmsNorm, 64, 2, 0, 1024),
        ("host:gfx942", LayerNorm, 64, "any", 0, 1100),
    ),
    indirect=["where"],
)
@pytest.mark.parametrize("has_epilogue", [False, True])
def test_rows_in_pieces(where, kind, threads, pieces, stages, length, has_epilogue):
    """The pieces' means differ, and the last of four is empty."""
    if pieces != "any" and where.is_gpu and where.target != "sm_90":
        pytest.skip("needs clusters")
    norm, arrays = kind(threads=threads, per_thread=512 // threads, pieces=pieces, stages=stages), affine(3, length)
    arrays["x"] += np.linspace(-3, 5, length, dtype=F32)
    if has_epilogue:
        arrays |= {"gate": normal(3, 1, dtype=F32), "scale": np.array(1.5, F32)}
        check_norm(where, norm.replace(epilogue=gated), arrays, (*AFFINE, "gate", "scale"), gated_twin)
    else:
        check_norm(where, norm, arrays, AFFINE)


@on("host:gfx942")
def test_a_row_of_a_million(where):
    check_norm(where, LayerNorm(), affine(1, 1_000_003), AFFINE)


@pytest.mark.parametrize(
    ("where", "norm"),
    across(("sm_90", LayerNorm()), ("gfx942", LayerNorm(threads=64, per_thread=4, pieces="any"))),
    indirect=["where"],
)
def test_a_large_mean_and_constant_rows(where, norm):
    x = (1e4 + 1e-2 * f64(normal(4, 1000, dtype=F32))).astype(F32)
    x[2], x[3] = 12345.678, 0
    check_norm(where, norm, {"x": x}, ("x",))


@pytest.mark.parametrize(("where", "stages"), across(("sm_90", 0), ("sm_90", 3), ("gfx942", 2)), indirect=["where"])
def test_a_block_takes_many_steps_and_repeats_its_bits(where, stages):
    tiling = {"threads": 64, "per_thread": 16, "blocks_per_cu": 2, "stages": stages}
    arrays, norm = affine(75, 520, dtype=BF16, weights=F32), LayerNorm(epsilon=0)
    backward = norm.backward(gradients=AFFINE, **tiling)
    given = arrays | {"d_out": normal(75, 520, dtype=BF16)}
    check_norm(where.crowded, norm, arrays, AFFINE, **tiling)
    for one, other in zip(where.crowded(backward, **given), where.crowded(backward, **given)):
        assert one.tobytes() == other.tobytes()


@pytest.mark.parametrize(
    ("where", "gate", "scale"),
    across(
        ("sm_90", (2, 3, 5, 24), (24,)),
        ("gfx942", (2, 1, 1, 24), ()),
        ("host:gfx942", (3, 1, 24), (2, 3, 5, 1)),
        ("sm_80", (2, 1, 5, 1), (3, 1, 24)),
    ),
    indirect=["where"],
)
def test_gradients_are_summed_over_broadcast_axes(where, gate, scale):
    arrays = affine(2, 3, 5, 24) | {"gate": normal(*gate, dtype=F32, seed=4), "scale": normal(*scale, dtype=F32)}
    check_norm(where, RmsNorm(epilogue=gated), arrays | {"shift": 2.0}, ("scale", "weight", "x", "gate"), gated_twin)


@on("sm_90")
def test_a_slope_that_is_not_finite_in_the_padding(where):
    arrays = affine(5, 20) | {"by": 1 + np.abs(normal(20, dtype=F32)), "keep": normal(5, 20) > 0}
    norm = LayerNorm(epilogue=lambda y, by, *, keep: lang.where(~keep, y / by, 0))
    check_norm(where, norm, arrays, (*AFFINE, "by"), lambda y, by, keep: torch.where(keep == 0, y / by, 0))


@on("gfx942")
@pytest.mark.parametrize("gradients", [("weight",), ("residual", "x")])
def test_a_residual_and_the_gradient_of_the_total(where, gradients):
    arrays = affine(6, 72, dtype=BF16) | {"residual": normal(6, 72, dtype=F32, seed=5)}
    d_total = normal(6, 72, dtype=F32, seed=6) if "x" in gradients else None
    check_norm(where, RmsNorm(epsilon=0.5), arrays, gradients, d_total=d_total)


@on("sm_90")
@pytest.mark.parametrize("pieces", [1, "any"])
def test_results_may_replace_the_inputs(where, pieces):
    x, residual = (among_sentinels(3, 300, dtype=BF16) for _ in range(2))
    x[...], residual[...] = normal(3, 300), normal(3, 300, seed=1)
    total, norm = f64(x) + f64(residual), RmsNorm(threads=64, per_thread=4 if pieces == "any" else 8, pieces=pieces)
    assert where(norm, x, residual=residual, total=residual, out=x) is x
    assert_close(residual, total, 0)
    assert_close(x, total / np.sqrt((total**2).mean(1, keepdims=True) + 1e-5), 2.0**-18)
    assert_only_wrote(x)
    assert_only_wrote(residual)


@on("gfx942")
def test_any_strides(where):
    x = normal(20, 5, 6, dtype=F32).T[::2, ::-1]
    weight = np.broadcast_to(np.float32(1.5), (20,))
    check_norm(where, LayerNorm(), {"x": x, "weight": weight, "bias": normal(40)[::-2]}, AFFINE)


@on("sm_90")
def test_the_dtype_of_the_result(where):
    x = normal(3, 16, dtype=BF16)
    for result in (where(RmsNorm(out_dtype="float32"), x), where(RmsNorm(), x, out=np.empty(x.shape, F32))):
        assert result.dtype == F32
        assert_close(result, RmsNorm().reference(x), 2.0**-20)


@pytest.mark.parametrize(
    ("where", "dtype", "largest", "tiling"),
    across(
        ("gfx942", "int8", 127, {}), ("sm_90", "float8_e4m3fn", 448, {"threads": 64, "per_thread": 2, "pieces": "any"})
    ),
    indirect=["where"],
)
def test_rows_are_quantized(where, dtype, largest, tiling):
    arrays, scales = affine(4, 300), np.empty((4, 1), F32)
    arrays["x"][3, 7] = np.nan
    smooth = 1 + np.abs(normal(300, dtype=F32))
    norm = LayerNorm(epilogue=lambda y, smooth: y / smooth, out_dtype=dtype, **tiling)
    codes = where(norm, **arrays, smooth=smooth, scales=scales)
    x, weight, bias = (torch.tensor(f64(array)) for array in arrays.values())
    exact = f64(functional.layer_norm(x[:3], (300,), weight, bias)) / smooth
    np.testing.assert_allclose(scales[:3], np.abs(exact).max(1, keepdims=True) / largest, rtol=1e-5)
    assert np.isnan(scales[3]) and not f64(codes[3]).any()
    half_step = 0.5 if dtype == "int8" else 2.0**-4 * np.abs(exact / scales[:3]) + 2.0**-10
    for found in (codes, norm.reference(**arrays, smooth=smooth, scales=scales)):
        assert (np.abs(f64(found[:3]) - exact / scales[:3]) <= half_step + 1e-3).all()


@on("sm_90")
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (0, 2, 8), (3, 0)])
def test_empty_arrays_have_zero_gradients(where, shape):
    norm = LayerNorm(epilogue=lambda y, scale: y * scale)
    arrays = affine(*shape) | {"scale": np.ones((*shape[:-2], 1, 1), F32)}
    assert where(norm, **arrays).shape == norm.reference(**arrays).shape == shape
    backward = norm.backward(gradients=tuple(arrays))
    written = {f"d_{name}": np.full_like(array, np.nan) for name, array in arrays.items()}
    where(backward, d_out=arrays["x"], **arrays, **written)
    for result, reference in zip(written.values(), backward.reference(d_out=arrays["x"], **arrays)):
        assert result.shape == reference.shape and not result.any() and not reference.any()


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
@pytest.mark.parametrize("kind", [RmsNorm, LayerNorm])
@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [(30001, 96, BF16), (1101, 4096, BF16), (900, 5120, F32), (300, 16384, F16), (50, 50257, BF16), (40, 128256, BF16)],
)
def test_large_arrays(where, kind, rows, length, dtype):
    check_norm(where, kind(), affine(rows, length, dtype=dtype), AFFINE)
