import itertools

import numpy as np
import pytest

from pytile.core import dtypes
from pytile.core.dtypes import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, F32, F64, I8, I32, U8, convert
from pytile.core.errors import SpecError

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("dtype", "rounding", "values", "expected"),
    [
        (E4M3, "nearest_even", [465, 1e6, INF, -INF, NAN], [448, 448, 448, -448, NAN]),
        (E4M3_FNUZ, "nearest_even", [465, 1e6, INF, -INF, NAN, -0.0], [240, 240, 240, -240, NAN, 0]),
        (E5M2, "nearest_even", [465, 1e6, INF, -INF, NAN], [448, 57344, 57344, -57344, NAN]),
        (E5M2_FNUZ, "nearest_even", [465, 1e6, INF, -INF, NAN], [448, 57344, 57344, -57344, NAN]),
        (BF16, "nearest_even", [0.26914088, 1.00390625, 1.01171875], [0.26953125, 1.0, 1.015625]),
        (BF16, "truncate", [0.26914088, -0.26914088, INF], [0.267578125, -0.267578125, INF]),
        (F16, "nearest_even", [65519, 65520], [65504, INF]),
        (F16, "truncate", [1.0, 0.25], [1.0, 0.25]),
        (I8, "nearest_even", [300, 2.5, 3.5, NAN, -INF], [127, 2, 4, 0, -128]),
        (U8, "nearest_even", [300, -1], [255, 0]),
        (I32, "nearest_even", [3e9, -3e9, INF], [2**31 - 1, -(2**31), 2**31 - 1]),
    ],
    ids=lambda value: str(value) if isinstance(value, np.dtype | str) else "",
)
def test_conversion_from_float32(dtype, rounding, values, expected):
    result = convert(np.array(values, F32), dtype, rounding)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(F64), expected)


@pytest.mark.parametrize("rounding", dtypes.ROUNDINGS)
def test_every_nan_stays_one_in_bfloat16(rounding):
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFF800001], np.uint32).view(F32)
    assert all(convert(nans, BF16, rounding).view(np.uint16) & 0x7FFF > 0x7F80)


def test_integers_saturate_and_do_not_pass_through_float32():
    values = np.array([300, -300, 16790289], I32)
    assert convert(values, I8).tolist() == [127, -128, 127]
    assert convert(values, F64).tolist() == [300, -300, 16790289]


@pytest.mark.parametrize("dtype", [F16, BF16, *dtypes.FLOAT8], ids=str)
def test_every_narrow_float_widens_exactly(dtype):
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)[::-1]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(convert(values, F32), values.astype(F32))


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_any_type_converts_to_any_other(shape):
    for source, dtype, rounding in itertools.product(dtypes.ELEMENT_TYPES, dtypes.ELEMENT_TYPES, dtypes.ROUNDINGS):
        result = convert(np.broadcast_to(np.ones((), source), shape), dtype, rounding)
        assert (result.dtype, result.shape) == (dtype, shape)
        assert np.all(result.astype(F64) == 1), (source, dtype, rounding)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "out_dtype=None is not a dtype"),
        ("halve", "out_dtype='halve' is not a dtype"),
        (np.complex64, "out_dtype is complex64, which kernels cannot hold; use one of float16"),
        (">f2", "out_dtype is >f2"),
    ],
)
def test_other_types_are_refused(value, message):
    with pytest.raises(SpecError, match=message):
        dtypes.element_type(value, "out_dtype")
