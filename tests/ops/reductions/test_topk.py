"""TopK and its gradient, against Python's own sort."""

import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile.ops import TopK, TopkSoftmax
from tests.support import BF16, F16, F32, among_nan, among_sentinels, assert_only_wrote, f64, normal, on, refusal


def ranked(row, k):
    row = (row if row.dtype.kind in "iub" else f64(row)).tolist()
    return sorted(range(len(row)), key=lambda at: (0, 0) if row[at] != row[at] else (1, -row[at]))[:k]


def check(where, x, k, **fields):
    spec = TopK(k, **fields)
    expected = np.array([ranked(row, k) for row in x.reshape(-1, x.shape[-1])], np.int32).reshape(*x.shape[:-1], k)
    indices = among_sentinels(*expected.shape, dtype=np.int32)
    values, _ = where(spec, x, indices=indices)
    np.testing.assert_array_equal(indices, expected)
    assert values.tobytes() == np.take_along_axis(x, expected, -1).tobytes()
    assert_only_wrote(indices)
    np.testing.assert_array_equal(spec.reference(x)[1], expected)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [((37, 30), 3, F32), ((3, 1), 1, F16), ((2, 700), 50, BF16), ((2, 100), 100, F16), ((2, 9001), 5, F32)],
)
def test_it_finds_the_largest(where, shape, k, dtype):
    check(where, among_nan(normal(*shape, dtype=dtype)), k)


@on("sm_90")
@pytest.mark.parametrize("k", [1, 50])
def test_a_vocabulary(where, k):
    x = normal(1, 128256, dtype=BF16)
    x[0, -1] = x.max()
    check(where, x, k)


@on("gfx1201", "sm_80", "host:gfx942")
def test_several_levels_on_the_other_targets(where):
    check(where, np.round(normal(1, 1001, dtype=F32) * 4), 40, tiling=(64, 4, 2))
    if not where.is_host:
        check(where, np.round(normal(3, 1001) * 4), 2, tiling=(64, 16, 1))


@on("sm_90")
@pytest.mark.parametrize("k", [4, 40])
@pytest.mark.parametrize("tiling", [None, (16, 32, 1)])
def test_ties_zeros_infinities_and_nan(where, k, tiling):
    x = np.zeros((5, 333), F16)
    x[0, ::2] = -0.0
    x[1] = -np.inf
    x[2], x[2, [7, 300]] = -np.inf, -6e4
    x[3], x[3, [5, 200, 100, 332]] = np.arange(333), [np.inf, np.nan, -np.nan, np.nan]
    x[4] = -(2.0**-24) * np.arange(333)[::-1]
    check(where, x, k, tiling=tiling)


@on("gfx942")
@pytest.mark.parametrize(
    "x",
    [
        1e9 + 1e-3 * normal(300, dtype=np.float64),
        np.iinfo(np.int64).min + np.arange(300) % 9,
        np.uint64(2**63 - 296) + np.arange(300, dtype=np.uint64),
        np.arange(300, dtype=np.uint32) + np.uint32(2**31 - 296),
        (np.arange(300) % 7 - 128).astype(np.int8),
        -np.abs(normal(300, dtype=F32)).astype(ml_dtypes.float8_e4m3fn),
    ],
    ids=lambda x: x.dtype.name,
)
def test_every_dtype_is_ranked_exactly(where, x):
    check(where, x, 40 if x.dtype == np.float64 else 8, tiling=(128, 4, 1))


@on("sm_90")
def test_any_rank_and_strides_and_no_rows(where):
    check(where, normal(20, 5, 6).T[::2, ::-1], 2)
    assert where(TopK(2), normal(0, 9000))[0].shape == (0, 2)
    assert where(TopK(1), np.arange(5), indices=np.zeros(1, np.int64))[1].tolist() == [4]


@on("gfx942", "sm_90", "host:gfx942")
@pytest.mark.parametrize(("shape", "k"), [((35, 3, 10), 4), ((2, 9000), 300)])
def test_the_gradient_goes_to_the_indices(where, shape, k):
    indices, d_values = np.argsort(normal(*shape, dtype=F32))[..., :k], normal(*shape[:-1], k)
    expected = np.zeros(shape, F16)
    for place in np.ndindex(indices.shape):
        expected[(*place[:-1], indices[place])] = d_values[place]
    dx, backward = among_sentinels(*shape), TopK(k).backward()
    np.testing.assert_array_equal(where(backward, indices, d_values, dx=dx), expected)
    assert_only_wrote(dx)
    np.testing.assert_array_equal(backward.reference(indices, d_values, length=shape[-1]), expected)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(("experts", "renormalize"), [(7, False), (600, True)])
def test_the_routers_gradient(where, experts, renormalize):
    torch = pytest.importorskip("torch")
    logits, d_weights = among_nan(normal(5, experts, dtype=F32)), normal(5, 3, dtype=F32)
    leaf = torch.tensor(f64(logits), requires_grad=True)
    weights, ids = leaf.softmax(-1).topk(3)
    (weights / weights.sum(-1, keepdim=True) if renormalize else weights).backward(torch.tensor(f64(d_weights)))
    backward, args = TopkSoftmax(3, renormalize).backward(), (logits, ids.int().numpy(), d_weights)
    for found in (where(backward, *args), backward.reference(*args)):
        np.testing.assert_allclose(found, leaf.grad.numpy(), atol=1e-6)


def test_refusals():
    x, indices = normal(3, 4), np.zeros((3, 4), np.int32)
    refusal(TopK(5), r"k=5, but x has the shape \(3, 4\)", x)
    refusal(TopK(1), "k=1, but x has the shape", normal())
    refusal(TopK(4), "indices is float16", x, indices=x.copy())
    refusal(TopK(1, tiling=(2, 1, 0)), "too long for tiling", x)
    refusal(TopK(4).backward(), "rows of 3 elements", indices, x, length=3)
    refusal(TopK(4).backward(), "needs the argument 'length'", indices, x)
    for match, make in {
        "k=0": lambda: TopK(0),
        "2048 at most": lambda: TopK(2049),
        "tiling=": lambda: TopK(1, tiling=(64, 4, 0)),
        "smaller groups": lambda: TopK(100, tiling=(64, 64, 1)),
    }.items():
        with pytest.raises(pt.SpecError, match=match):
            make()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("shape", "k"),
    [((64, 128256), 1), ((64, 128256), 50), ((2048, 4096), 8), ((8, 50257), 2048), ((1, 5_000_001), 200)],
)
def test_large_rows(shape, k, dtype):
    x = normal(*shape, dtype=dtype)
    np.testing.assert_array_equal(TopK(k)(x, mode="gpu")[1], np.argsort(-x.astype(F32), kind="stable")[:, :k])
