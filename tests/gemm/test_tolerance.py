"""The rule that judges every other test must pass right sums and fail subtly wrong ones."""

import numpy as np
import pytest

from tests.support import BF16, F16, F32, among_sentinels, assert_only_wrote, excess, normal, product

K = 4097


def sample(dtype):
    return normal(32, K, dtype=dtype), normal(K, 64, dtype=dtype)


def summed(a, b):
    return a.astype(F32) @ b.astype(F32)


def without_low_bits(values, count):
    return (values.view(np.uint32) >> count << count).view(F32)


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_a_sum_in_fp32_passes_and_one_dropped_element_fails(dtype):
    a, b = sample(dtype)
    assert excess(summed(a, b).astype(dtype), *product(a, b)) <= 1
    assert excess(summed(a[:, :-1], b[:-1]).astype(dtype), *product(a, b)) > 20


def test_truncation_to_bf16_fails():
    a, b = sample(BF16)
    assert excess(without_low_bits(summed(a, b), 16).astype(BF16), *product(a, b)) > 1.5


def test_tf32_fails():
    a, b = sample(F32)
    a_tf32, b_tf32 = (without_low_bits((x.view(np.uint32) + 0x1000).view(F32), 13) for x in (a, b))
    assert excess(a_tf32 @ b_tf32, *product(a, b)) > 2


def test_one_nan_fails():
    a, b = sample(F16)
    out = summed(a, b)
    out[3, 5] = np.nan
    assert excess(out, *product(a, b)) > 1


@pytest.mark.parametrize("order", "CF")
def test_a_write_beside_the_output_is_noticed(order):
    out = among_sentinels(3, 5, order=order)
    out[...] = 1
    assert_only_wrote(out)
    out.base[0, 0] = 1
    with pytest.raises(AssertionError, match="outside the output"):
        assert_only_wrote(out)
