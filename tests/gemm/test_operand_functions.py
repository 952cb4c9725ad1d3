"""`a_elementwise` and `b_elementwise`."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ops import Gemm, GroupedGemm
from tests.gemm.formats import check, example_pipeline, weight
from tests.support import (
    BF16,
    F16,
    F32,
    among_nan,
    assert_close,
    assert_product,
    f64,
    normal,
    on,
    on_every_pipeline,
    operands,
    product,
    refusal,
    unit,
)

amd_and_hopper = on("gfx942", "sm_90")
PLUS_ONE = {"a_elementwise": lambda a: a + 1, "b_elementwise": lambda b: b + 1}


def eighths(array):
    """In place. Sums and products of a few of these are exact in 16 bits."""
    array[...] = np.round(f64(array) * 8) / 8
    return array


def check_plus_one(run, gemm, m, n, k, orders="CF"):
    """If padding went through the functions, each sum would be too large."""
    a, b = map(eighths, operands(m, n, k, orders=orders))
    check(run, gemm.replace(**PLUS_ONE), a, b, *product(f64(a) + 1, f64(b) + 1))


@on("gfx1201", "sm_80", "sm_90", "host:gfx942")
def test_padding_is_zero_after_the_function(where):
    check_plus_one(where, Gemm(), 37, 24, 75)


@amd_and_hopper
def test_results_are_rounded_to_the_operands_dtype(where):
    a, b = operands(37, 24, 75, orders="FC")
    sums, slack = product(np.exp(f64(a)), 1 / (f64(b) ** 2 + 1))
    gemm = Gemm(a_elementwise=lang.exp, b_elementwise=lambda b: 1 / (b * b + 1))
    check(where, gemm, a, b, sums, slack + 2 * unit(F16) * sums)
    thirds = where(Gemm(a_elementwise=lambda a: a * 1.3, out_dtype=F32), a, b)
    assert_product(thirds, (a.astype(F32) * F32.type(1.3)).astype(F16), b)


@on_every_pipeline("gfx942")
def test_every_pipeline(where, gemm):
    if isinstance(gemm.pipeline, pt.GemmPipelineAsync):
        refusal(gemm.replace(target="gfx942", **PLUS_ONE), "has to pass through registers", *operands(8, 8, 8))
    else:
        check_plus_one(where.crowded, gemm, 70, 24, 75)


@on("gfx942")
def test_a_pipeline_of_the_users(where):
    check_plus_one(where, Gemm(shape=pt.TileGemmShape((64, 64, 64)), pipeline=example_pipeline(), split_k=2), 9, 24, 75)


@amd_and_hopper
def test_copies(where):
    a, b = eighths(normal(37, 67)), eighths(normal(67, 45))
    check(where, Gemm(traits=pt.TileGemmTraits(realign=True), **PLUS_ONE), a, b, *product(f64(a) + 1, f64(b) + 1))


@on("gfx942")
@pytest.mark.parametrize("shape", [(40,), (5, 1), (3, 1, 40), (3, 5, 40)], ids=str)
def test_arrays_broadcast_against_their_operand_where_batches_might_fold(where, shape):
    a, b, s, t = (eighths(normal(*each)) for each in [(3, 5, 40), (40, 24), shape, (24,)])
    gemm = Gemm(a_elementwise=lambda a, s, u: a + s + u, b_elementwise=lambda b, t: b - t)
    assert_product(where(gemm, a, b, s=s, t=t, u=0.5), f64(a) + s + 0.5, f64(b) - t)


@amd_and_hopper
def test_beside_a_quantized_weight_and_on_one(where):
    a, (b, values) = eighths(among_nan(normal(9, 80))), weight("mxfp4", 80, 24)
    check(where, Gemm(a_elementwise=lambda a: a + 1), a, b, *product(f64(a) + 1, values))
    check(where, Gemm(b_elementwise=lambda b: b + 1), a, b, *product(a, values + 1))


@on("gfx950")
def test_an_8_bit_operand_beside_a_quantized_weight_is_rounded_to_its_own_dtype(where):
    a, (b, values) = normal(9, 64, dtype=np.dtype(pt.float8_e4m3fn)), weight("int4", 64, 24)
    if why := where.spec(Gemm()).why_unsupported(a, b):
        pytest.skip(why[0])
    rounded = (a.astype(F32) + 1).astype(a.dtype)
    assert_product(where(Gemm(a_elementwise=lambda a: a + 1, out_dtype=F32), a, b), rounded, values)


@amd_and_hopper
def test_groups(where):
    grouped, ends = GroupedGemm(**PLUS_ONE, out_dtype=F32), np.array([13, 13, 37], np.int32)
    a, b = map(eighths, operands(40, 24, 40, orders="FC"))
    each = [product(f64(a)[:, own] + 1, f64(b)[own] + 1) for own in map(slice, [0, *ends], ends)]
    assert_close(where(grouped, a, b, offsets=ends), *map(np.stack, zip(*each)))
    expected = (f64(a) + 1) @ (f64(b) + 1)
    expected[37:] = 0
    np.testing.assert_array_equal(where(grouped, a, np.stack([b] * 3), offsets=ends), expected)


@on("gfx942")
def test_each_group_in_lists_has_its_own_array(where):
    a, b, s = ([eighths(normal(*shape, seed=seed)) for seed in (0, 1)] for shape in [(9, 16), (16, 8), (16,)])
    for out, of_a, of_b, own in zip(where(GroupedGemm(a_elementwise=lambda a, s: a + s), a, b, s=s), a, b, s):
        assert_product(out, f64(of_a) + own, of_b)


def test_a_function_is_watched():
    offset, (a, b) = [1], map(eighths, operands(8, 8, 8))
    gemm = Gemm(target="gfx942", a_elementwise=lambda a: a + offset[0])
    for offset[0] in (1, 2):
        assert_product(gemm(a, b), f64(a) + offset[0], b)


def test_refusals():
    gemm, (a, b) = Gemm(target="gfx942"), operands(8, 16, 8)
    refusal(gemm.replace(a_elementwise=lambda a: a - lang.reduce(a, "max", 1)), "element by element", a, b)
    refusal(gemm.replace(a_elementwise=lambda a: None), "must return", a, b)
    refusal(gemm.replace(a_elementwise=lambda a, s: a * s), "broadcast", a, b, s=normal(16))
    both = gemm.replace(b_elementwise=lambda b, s: b * s, epilogue=lambda c, s: c * s)
    refusal(both, "a name of its own", a, b, s=normal(16))


@on()
def test_several_waves(where):
    check_plus_one(where, Gemm(), 3000, 4400, 523)
    a, b = map(eighths, operands(3000, 4400, 520, BF16))
    check(where, Gemm(a_elementwise=lang.relu), a, b, *product(np.maximum(f64(a), 0), b), dtype=BF16)
