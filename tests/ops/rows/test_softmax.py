"""Softmax and CrossEntropy, and their gradients."""

import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile.ops import CrossEntropy, Softmax
from tests.ops.rows.checks import across, check_cross_entropy, check_softmax
from tests.support import BF16, F16, F32, among_nan, among_sentinels, assert_close, assert_only_wrote, normal, on

pytestmark = pytest.mark.filterwarnings("error:.*traced again")


def random_targets(logits, dtype=np.int64):
    return np.asarray(np.random.default_rng(0).integers(0, logits.shape[-1], logits.shape[:-1]), dtype)


def in_pieces(where, pieces):
    if pieces in (2, 4, 8) and where.target != "sm_90":
        pytest.skip("needs clusters")
    return {"threads": 64, "per_thread": 4, "pieces": pieces, "stages": 1} if pieces else {}


def extreme_rows(length):
    x = 3 * normal(8, length, dtype=F32)
    x[0] = -np.inf
    x[1, : length // 2] = -np.inf  # whole pieces, where there are several
    x[2] += 1e4
    x[3] = np.finfo(F32).min
    x[4, -1] = np.nan
    x[5, 3] = np.inf
    x[6, -1] = 20
    return x


@pytest.mark.parametrize(
    ("where", "shape", "dtype", "log"),
    across(
        ("sm_90", (5, 1), F32, False),
        ("gfx1100", (2, 40, 7), F16, True),
        ("gfx90a", (7,), ml_dtypes.float8_e4m3fn, False),
        ("host:gfx942", (9, 768), BF16, False),
        ("sm_80", (2, 4099), F32, True),
        ("sm_90", (1, 40000), BF16, False),
        ("host:gfx942", (1, 1_000_003), F32, True),
    ),
    indirect=["where"],
)
def test_softmax(where, shape, dtype, log):
    check_softmax(where, Softmax(log=log), among_nan((2 * normal(*shape, dtype=F32)).astype(dtype)))


@pytest.mark.parametrize(
    ("where", "pieces", "log"),
    across(("gfx942", None, False), ("sm_90", 4, True), ("gfx942", "any", False)),
    indirect=["where"],
)
def test_softmax_of_extreme_rows(where, pieces, log):
    check_softmax(where, Softmax(log=log, **in_pieces(where, pieces)), extreme_rows(600))


@on("sm_90")
def test_softmax_in_place_and_of_nothing(where):
    x = among_sentinels(3, 50, dtype=F32)
    x[...] = normal(3, 50)
    expected = Softmax().reference(x)
    assert where(Softmax(), x, out=x) is x
    assert_close(x, expected, 2.0**-18 * expected)
    assert_only_wrote(x)
    for shape in [(0, 5), (5, 0)]:
        assert where(Softmax(), np.empty(shape, F32)).shape == Softmax().reference(np.empty(shape, F32)).shape == shape


@pytest.mark.parametrize(
    ("where", "shape", "dtype", "integers", "smoothing"),
    across(
        ("sm_90", (6, 1), F32, np.int64, 0),
        ("gfx1201", (3, 30, 7), F16, np.uint8, 0.1),
        ("host:gfx942", (9, 1000), BF16, np.int32, 0),
        ("sm_90", (33001,), F32, np.int64, 1),
    ),
    indirect=["where"],
)
def test_cross_entropy(where, shape, dtype, integers, smoothing):
    logits = among_nan((2 * normal(*shape, dtype=F32)).astype(dtype))
    targets, ignored = random_targets(logits, integers), 3 if integers == np.uint8 else -100
    if targets.ndim:
        targets[1] = ignored
    check_cross_entropy(where, CrossEntropy(ignore_index=ignored, label_smoothing=smoothing), logits, targets)


@pytest.mark.parametrize(
    ("where", "pieces", "smoothing"),
    across(("gfx942", None, 0), ("sm_90", 4, 0), ("gfx942", "any", 0.25)),
    indirect=["where"],
)
def test_cross_entropy_of_extreme_rows(where, pieces, smoothing):
    logits = extreme_rows(600)
    if smoothing:
        logits[3] = -1e4  # the sum of that row would overflow in any float32 arithmetic
    loss = CrossEntropy(label_smoothing=smoothing, **in_pieces(where, pieces))
    check_cross_entropy(where, loss, logits, np.array([0, 1, 599, 256, 0, 7, 599, -100]))


@on("sm_90")
@pytest.mark.parametrize("d_loss", [None, 0.5, np.array(3, F32), np.array([[2], [-1]], F32)])
def test_the_scale_of_the_gradient_broadcasts(where, d_loss):
    logits, d_logits = normal(2, 3, 8, dtype=BF16), among_sentinels(2, 3, 8, dtype=F32)
    targets = random_targets(logits)
    where(CrossEntropy(), logits, targets, d_logits=d_logits, d_loss=d_loss)
    scale = np.asarray(1 if d_loss is None else d_loss)[..., None]
    assert_close(d_logits, (Softmax().reference(logits) - np.eye(8)[targets]) * scale, 2.0**-18)
    assert_only_wrote(d_logits)


class Unchecked(CrossEntropy):
    """As on a GPU, where nothing looks at the targets first."""

    def check_values(self, arrays):
        pass


@on("gfx942")
def test_a_target_that_is_no_class(where):
    logits, targets = normal(5, 10, dtype=F32), np.array([3, 10, -1, 2**32 + 3, -100])
    logits[4] = -np.inf
    with pytest.raises(pt.SpecError, match=r"targets\[1\] is 10, but logits has 10 classes"):
        where(CrossEntropy(), logits, targets)
    d_logits, is_bad = np.empty_like(logits), [False, True, True, True, False]
    losses = where(Unchecked(), logits, targets), where(Unchecked(), logits, targets, d_logits=d_logits)
    for loss in (*losses, CrossEntropy().reference(logits, targets)):
        assert np.isnan(loss).tolist() == is_bad and loss[4] == 0
    assert np.isnan(d_logits).all(1).tolist() == is_bad and not d_logits[4].any()


@on("sm_90")
def test_cross_entropy_of_nothing(where):
    assert where(CrossEntropy(), np.empty((0, 5), F32), np.empty(0, int)).shape == (0,)
    assert where(CrossEntropy(), np.empty((2, 0), F32), np.full(2, -100)).tolist() == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [
        (30001, 96, BF16),
        (701, 4096, BF16),
        (100, 32000, F32),
        (70, 50257, BF16),
        (40, 128256, BF16),
        (9, 262144, F16),
    ],
)
def test_large_arrays(where, rows, length, dtype):
    logits = normal(rows, length, dtype=dtype)
    check_softmax(where, Softmax(), logits)
    check_cross_entropy(where, CrossEntropy(), logits, random_targets(logits))
