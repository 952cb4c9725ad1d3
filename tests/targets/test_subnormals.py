"""gfx90a's fp16 and bf16 MFMAs take subnormal operands and sums as zero. No other instruction does."""

import ml_dtypes
import numpy as np
import pytest

from pytile.ops import Gemm
from tests.support import BF16, F16, F32, f64, on

everywhere = on("gfx90a", "gfx942", "host:gfx90a", "host:gfx942")


def dot(where, a, b, dtype):
    """`a * b`, as the one term of a product that is not zero."""
    left, right = np.zeros((32, 32), dtype), np.zeros((32, 32), dtype)
    left[3, 5], right[5, 7] = a, b
    return f64(where(Gemm(out_dtype="float32"), left, right))[3, 7]


@everywhere
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_subnormal_operands(where, dtype):
    least = float(ml_dtypes.finfo(dtype).smallest_normal)
    expected = 0 if where.target == "gfx90a" and dtype != F32 else -512 * least
    assert dot(where, least, 1024, dtype) == 1024 * least
    assert dot(where, -least / 2, 1024, dtype) == dot(where, 1024, -least / 2, dtype) == expected


@everywhere
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_subnormal_sums(where, dtype):
    assert dot(where, 2.0**-63, 2.0**-63, dtype) == 2.0**-126
    assert dot(where, 2.0**-63, 2.0**-64, dtype) == (0 if where.target == "gfx90a" and dtype == BF16 else 2.0**-127)
