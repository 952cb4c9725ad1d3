"""SumGathered, against a loop over the rows."""

import numpy as np
import pytest

from pytile.ops.reductions.sum_gathered import SumGathered
from tests.support import (
    BF16,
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


def check(where, values, rows, count):
    expected, size = np.zeros((2, count, values.shape[1]))
    for row, value in zip(rows, f64(values)):
        if 0 <= row < count:
            expected[row] += value
            size[row] += np.abs(value)
    spec, out = SumGathered(), among_sentinels(*expected.shape, dtype=values.dtype)
    where(spec, values, rows, out=out)
    assert_close(out, expected, 2.0**-20 * size)
    assert_only_wrote(out)
    np.testing.assert_allclose(spec.reference(values, rows, out=out), expected)
    return out


@on("gfx1100", "sm_90", "host:gfx942")
def test_rows_that_repeat_are_missing_or_lie_outside(where):
    rows = np.repeat([3, 1100, 7, -1, 1200, 2**32 + 5, 0, 9], [64, 65, 130, 3, 2, 1, 1, 2])
    check(where, among_nan(normal(len(rows), 8, dtype=BF16)), np.random.default_rng(0).permutation(rows), 1200)


@on("gfx942")
def test_no_values(where):
    assert not check(where, normal(0, 5), np.zeros(0, np.int32), 3).any()


@on("sm_90")
def test_a_short_list_is_summed_in_the_order_of_its_positions(where):
    values, rows = normal(300, 3, dtype=F32), np.arange(300, dtype=np.int32) % 5
    np.testing.assert_array_equal(check(where, values, rows, 5), values.reshape(60, 5, 3).cumsum(0)[-1])


def test_refusals():
    values, rows, out = normal(3, 4), np.zeros(3, np.int32), normal(2, 4)
    refusal(SumGathered(), r"pass \[T, N\]", values, rows[:2], out=out)
    refusal(SumGathered(), "rows is float32", values, rows.astype(F32), out=out)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
def test_many_rows_repeat_bit_for_bit(where):
    values, rows = normal(100_000, 72, dtype=F32), np.random.default_rng(0).zipf(1.2, 100_000)
    assert len({check(where, values, rows, 100_000).tobytes() for _ in range(3)}) == 1
