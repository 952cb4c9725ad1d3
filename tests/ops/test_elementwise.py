"""Elementwise and its gradients, against formulas in NumPy."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Elementwise
from pytile.targets import TARGETS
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

SPEC = Elementwise(lambda x, y, z: lang.sin(x + y) * z)
BACKWARD = SPEC.backward(gradients=("x", "y", "z"))


def summed(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, length in enumerate(padded) if length == 1)).reshape(shape)


def check_both(where, shapes, dtype, backward=BACKWARD):
    arrays = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    x, y, z = np.broadcast_arrays(*map(f64, arrays))
    assert_close(where(SPEC, *arrays), np.sin(x + y) * z, 2e-6 * (1 + abs(z)))
    d_out = normal(*x.shape, dtype=dtype, seed=9)
    expected = [f64(d_out) * slope for slope in (np.cos(x + y) * z, np.cos(x + y) * z, np.sin(x + y))]
    references = backward.reference(*arrays, d_out=d_out)
    for found, terms, shape, reference in zip(where(backward, *arrays, d_out=d_out), expected, shapes, references):
        assert_close(found, summed(terms, shape), 4e-6 * summed(1 + abs(terms), shape))
        np.testing.assert_allclose(reference, summed(terms, shape), atol=1e-6)


@on("gfx942")
@pytest.mark.parametrize(
    "shapes",
    [
        [(37, 300), (300,), (37, 1)],
        [(3, 7, 40), (3, 1, 40), ()],
        [(2, 3, 5, 8), (3, 1, 1), (5, 8)],
        [(70, 1), (1, 9), (4, 1, 1)],
        [(5001,), (1,), (5001,)],
        [(), (), ()],
        [(0, 4), (4,), (0, 1)],
    ],
)
def test_any_broadcast_and_its_sums(where, shapes):
    check_both(where, shapes, F32)


@on(*TARGETS, "host:gfx942", "host:gfx1100")
def test_every_target(where):
    check_both(where, [(21, 72), (72,), (21, 1)], BF16)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_large_backward_pass_compiles_without_spills(target):
    whole, bias = pt.TensorSpec((40000, 65536), BF16), pt.TensorSpec((65536,), BF16)
    assert BACKWARD.replace(target=target).plan(whole, bias, whole, d_out=whole).compile().resources.spills == 0


@on("sm_90")
def test_a_block_that_walks_many_rows(where):
    x, y = normal(900, 8, dtype=F32), normal(8, dtype=F32)
    spec = Elementwise(lambda x, y: x * y).backward(gradients=("y",)).replace(tile=(32, 8))
    assert_close(where.crowded(spec, x, y, d_out=x), (f64(x) ** 2).sum(0), 1e-3)


@on("gfx942")
def test_strides_outputs_and_wrappers(where):
    x, y = among_nan(normal(9, 20), "F"), among_nan(normal(9, 20, seed=1))[::-1]
    add, out = Elementwise(lambda x, y: x + y), among_sentinels(9, 20)
    assert_close(where(add, x, y, out=out), f64(x) + f64(y), 0)
    assert_only_wrote(out)
    assert add.outputs(x, y).strides == (1, 9)
    rows, table = np.int32([4, 0, 4]), np.zeros((5, 20), F16)
    where(add, pt.Gathered(x, rows), 1.0, out=pt.Gathered(table, np.int32([3, 1, 0])))
    assert_close(table[[3, 1, 0]], f64(x)[rows] + 1, 0)
    assert not table[[2, 4]].any()
    expected = f64(out) + f64(y)
    assert_close(where(add, out, y, out=out), expected, 0)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (np.ones(3, F16), np.ones(3, BF16), F32),
        (np.ones(3, F16), np.ones((), F32), F16),
        (np.ones(3, "int64"), np.ones((), F16), F16),
        (np.ones(3, "int8"), np.ones(3, "int32"), "int32"),
        (np.ones(3, "float64"), 2.0, "float64"),
    ],
)
def test_the_results_dtype(x, y, expected):
    assert Elementwise(lambda x, y: x * y)(x, y).dtype == expected


def test_wide_types_keep_their_bits():
    add = Elementwise(lambda x, y: x + y)
    assert add(np.int64([2**40]), np.int64([1])) == 2**40 + 1 and add(np.ones(1), np.float64([2**-40])) == 1 + 2**-40


def test_refusals():
    x = np.ones((4, 6), F32)
    refusal(SPEC, r"x has the shape \(4, 6\) and z has \(4,\), which do not broadcast", x, 1, x[:, 0])
    refusal(SPEC, "only numbers", 1, 2, 3)
    refusal(Elementwise(lambda x: x / 2), "fn gives floats.*out_dtype", x.astype("int32"))
    refusal(Elementwise(lambda x: x - lang.reduce(x, "max")), "works element by element", x)
    refusal(BACKWARD, r"d_out has the shape \(6,\)", x, x, x, d_out=x[0])
    refusal(BACKWARD, "y is int32, and only floats", x, x.astype("int32"), x, d_out=x)
    with pytest.raises(pt.SpecError, match="'out', which Elementwise reserves"):
        Elementwise(lambda x, out: x)
    with pytest.raises(pt.SpecError, match="some of fn's x, y, z"):
        SPEC.backward(gradients=("w",))
