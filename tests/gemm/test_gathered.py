"""`Gathered` operands and results, `PerGroup` arrays, and groups along K."""

import pickle
from unittest import mock

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import Gemm, GroupedGemm
from tests.amd_host.device import cpu_tensors_on, host_device
from tests.gemm.formats import check, example_pipeline, gated, quantized, skip_without_float8, swiglu, weight
from tests.support import (
    BF16,
    COMP_V3,
    F32,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    assert_product,
    f64,
    fp32_steps,
    normal,
    on,
    on_every_pipeline,
    operands,
    product,
    refusal,
)

amd_and_hopper = on("gfx942", "sm_90")
ATOMIC = ep.StoreOp("atomic_add") >> ep.MoveWindowsOp()


def some_rows(count, among, dtype=np.int32):
    return np.random.default_rng([count, among]).integers(0, among, count).astype(dtype)


def check_gathered(run, gemm, m, n, k, orders="CF", index=np.int32):
    """Rows that are not asked for hold NaN."""
    (a, b), rows = operands(40, n, k, orders=orders), some_rows(m, 40, index)
    a[np.setdiff1d(np.arange(40), rows)] = np.nan
    check(run, gemm, pt.Gathered(a, rows), b, *product(a[rows], b))


@pytest.fixture(params=["cpu as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def to_device(request):
    """Makes tensors whose contents a call does not look at."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda":
        yield lambda array: torch.from_numpy(array).cuda()
    else:
        with cpu_tensors_on(host_device("gfx942")):
            yield torch.from_numpy


# ---- Operands ----


@on("gfx950", "gfx1100", "sm_80", "sm_90")
def test_rows_that_repeat(where):
    check_gathered(where, Gemm(), 70, 24, 72)


@on_every_pipeline("gfx942")
def test_every_pipeline(where, gemm):
    check_gathered(where.crowded, gemm, 135, 24, 136, index=np.int64)


@on("gfx942")
def test_a_pipeline_of_the_users(where):
    check_gathered(where, Gemm(shape=pt.TileGemmShape((64, 64, 64)), pipeline=example_pipeline()), 70, 24, 72, "FC")


@amd_and_hopper
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_copies(where, orders):
    a, b, rows = normal(40, 67).copy(orders[0]), normal(67, 45).copy(orders[1]), some_rows(70, 40)
    check(where, Gemm(traits=pt.TileGemmTraits(realign=True)), pt.Gathered(a, rows), b, *product(a[rows], b))


@amd_and_hopper
def test_rows_of_b_and_of_an_array_of_the_epilogue(where):
    (a, b), d, along_k, along_m = operands(37, 24, 72), among_nan(normal(9, 24)), some_rows(72, 72), some_rows(37, 9)
    sums, slack = product(a, b[along_k])
    expected = sums + f64(d[along_m]), slack + fp32_steps(sums, d[along_m])
    check(where, Gemm(epilogue=lambda c, d: c + d), a, pt.Gathered(b, along_k), *expected, d=pt.Gathered(d, along_m))


def test_a_bad_row_is_refused_on_the_host():
    a, b = operands(8, 8, 8)
    for row in (-1, 8):
        refusal(Gemm(target="gfx942"), rf"a.rows\[1\] is {row}", pt.Gathered(a, np.array([0, row])), b)


def test_bad_rows_on_the_device_and_warm_calls(to_device):
    gemm, a, b = COMP_V3.replace(out_dtype=F32), normal(8, 32), normal(32, 32, seed=1)

    def run(rows):
        out = gemm(pt.Gathered(to_device(a), to_device(np.array(rows))), to_device(b))
        assert_product(out, np.stack([a[row] if 0 <= row < 8 else 0 * a[0] for row in rows]), b)

    run([3, -1, 8, 2**32 + 1, -(2**32), 2**31 - 1, 7])
    with mock.patch.object(Gemm, "bind_arguments", side_effect=AssertionError("a first call")):
        run([1, 1, 2**40, 0, 5])
    assert_product(gemm(to_device(a), to_device(b)), a, b)


def test_wrappers_pickle_and_cannot_be_pointed_elsewhere():
    gathered, per_group = pickle.loads(pickle.dumps((pt.Gathered(normal(4, 4), np.arange(3)), pt.PerGroup(normal(4)))))
    assert gathered.shape == (3, 4)
    for wrapper, name in [(gathered, "rows"), (gathered, "array"), (per_group, "array")]:
        with pytest.raises(AttributeError):
            setattr(wrapper, name, np.arange(3))


# ---- Results ----


@on("gfx942", "sm_90", "host:gfx942")
def test_a_result_drops_bad_rows_and_keeps_the_others(where):
    (a, b), out = operands(37, 24, 136), among_sentinels(50, 24)
    rows, before = np.random.default_rng(0).permutation(50)[:37], out.copy()
    rows[:4] = -1, -1, 50, 2**32 + 3
    assert where(Gemm(split_k=2 if where.target == "sm_90" else 1), a, b, out=pt.Gathered(out, rows)) is out
    assert_product(out[rows[4:]], a[4:], b)
    np.testing.assert_array_equal(np.delete(out, rows[4:], 0), np.delete(before, rows[4:], 0))
    assert_only_wrote(out)


@amd_and_hopper
def test_rows_of_a_result_repeat_under_an_atomic_store(where):
    (a, b), rows, out = operands(70, 24, 40), some_rows(70, 9), np.ones((9, 24), F32)
    expected, slack = ((rows == np.arange(9)[:, None]) @ each for each in product(a, b))
    gemm, gathered = Gemm(epilogue=ATOMIC), pt.Gathered(out, rows)
    np.testing.assert_allclose(gemm.reference(a, b, out=gathered), expected + 1)
    assert_close(where(gemm, a, b, out=gathered), expected + 1, 2 * slack)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@pytest.mark.parametrize("op", ["set", "add"])
def test_any_other_repeat_is_a_race(target, op):
    """At some of these distances, one thread holds both rows."""
    gemm, (a, b) = Gemm(target=target, epilogue=ep.StoreOp(op) >> ep.MoveWindowsOp()), operands(70, 8, 8)
    for distance in (1, 2, 4, 8, 16, 32, 64):
        rows = np.arange(70)
        rows[distance] = 0
        with pytest.raises(pt.RaceError, match=rf"out.rows\[0\] and out.rows\[{distance}\] are both 0"):
            gemm(a, b, out=pt.Gathered(np.zeros((70, 8), F32), rows))


def test_a_gathered_result_in_a_list():
    grouped, (a, b), rows = GroupedGemm(target="gfx942"), operands(3, 8, 8), np.array([4, 0, 2])
    out = pt.Gathered(np.zeros((5, 8), F32), rows)
    [reference], [result] = grouped.reference([a], [b], out=[out]), grouped([a], [b], out=[out])
    assert_product(result[rows], a, b)
    np.testing.assert_allclose(reference, result, atol=1e-5)


def test_a_gathered_result_may_not_overlap_its_inputs():
    x, rows = normal(8, 8), np.arange(8)[::-1].copy()
    gemm = Gemm(target="gfx942", epilogue=lambda c, d: c + d)
    refusal(gemm, "overlap|share", *operands(8, 8, 8), d=x, out=pt.Gathered(x, rows))
    refusal(gemm, "overlap|share", *operands(8, 8, 8), d=pt.Gathered(x, rows), out=x)


# ---- Groups of rows ----


def check_experts(where, gemm, name, ends, m, n, k, run=None):
    """With a bias for each expert, and a gate. The rows after the last group get neither sums nor a bias."""
    rows, biases = some_rows(m, 40), among_nan(normal(len(ends), n))
    a = of_a = among_nan(normal(40, k, dtype=BF16))
    b = of_b = among_nan(normal(len(ends), k, n, dtype=BF16), "F")
    if name:
        b, of_b = weight(name, k, n, 128, (len(ends),), 128 if name == "fp8" else 1, target=where.target)
    if name == "fp8":
        a, of_a = quantized(name, 40, k, block=(1, 128), target=where.target)
    sums, slack = np.zeros((2, m, n))
    for group, own in enumerate(map(slice, [0, *ends], ends)):
        sums[own], slack[own] = product(of_a[rows[own]], of_b[group])
        slack[own] += fp32_steps(sums[own], biases[group])
        sums[own] += f64(biases[group])
    if name == "fp8":
        slack *= where.coarseness(a.code_dtype)
    gemm = gemm.replace(epilogue=ep.ElementwiseOp(lambda c, bias: c + bias) >> ep.GatedOp(swiglu))
    keywords = {"offsets": np.array(ends, np.int32), "bias": pt.PerGroup(biases)}
    check(run or where, gemm, pt.Gathered(a, rows), b, *gated(sums, slack), **keywords)


@amd_and_hopper
@pytest.mark.parametrize("name", [None, "uint4", "fp8"])
def test_experts(where, name):
    skip_without_float8(where, name)
    check_experts(where, GroupedGemm(), name, [10, 10, 77, 95], 100, 144, 160, where.crowded)


@amd_and_hopper
def test_groups_that_start_anywhere_in_a_copy_of_a_column_major_a(where):
    (a, _), b, ends = operands(40, 8, 32, orders="FC"), normal(2, 32, 24), np.array([6, 40], np.int32)
    out = where(GroupedGemm(traits=pt.TileGemmTraits(realign=True)), a, b, offsets=ends)
    assert_product(out[:6], a[:6], b[0])
    assert_product(out[6:], a[6:], b[1])


def test_per_group_arrays_are_refused_elsewhere():
    (a, b), ends, bias = operands(8, 8, 8), np.array([3, 8], np.int32), pt.PerGroup(normal(3, 8))
    fields = {"target": "gfx942", "epilogue": lambda c, bias: c + bias}
    refusal(Gemm(**fields), "GroupedGemm with offsets", a, b, bias=bias)
    refusal(GroupedGemm(**fields), "there are 2 groups", a, normal(2, 8, 8), offsets=ends, bias=bias)


# ---- Groups along K ----


def check_along_k(run, gemm, a, b, ends, values=None):
    """Each group has a scale of its own."""
    (of_a, of_b), scales = values or (a, b), among_nan(2.0 ** np.arange(len(ends), dtype=F32))
    each = [product(of_a[:, own], of_b[own]) for own in map(slice, [0, *ends], ends)]
    expected, slack = (np.stack(part) * f64(scales)[:, None, None] for part in zip(*each))
    keywords = {"offsets": np.array(ends, np.int32), "s": pt.PerGroup(scales)}
    out = among_sentinels(*expected.shape, dtype=F32)
    gemm = gemm.replace(epilogue=lambda c, s: c * s)
    run(gemm, a, b, out=out, **keywords)
    assert_only_wrote(out)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(out), is_finite)
    assert_close(out[is_finite], expected[is_finite], slack[is_finite])
    np.testing.assert_allclose(gemm.reference(a, b, **keywords), expected, atol=1e-9)


def with_nan_between(m, n, orders):
    """The second group, and the K after the last, are NaN."""
    a, b = operands(m, n, 200, orders=orders)
    for spoilt in (slice(13, 20), slice(190, 200)):
        a[:, spoilt] = b[spoilt] = np.nan
    return a, b, [13, 20, 20, 21, 190]


@on("gfx942", "gfx1100", "sm_80", "sm_90", "host:gfx942")
def test_nan_in_a_neighbouring_group_has_no_effect(where):
    check_along_k(where, GroupedGemm(), *with_nan_between(40, 24, "FC"))


@on_every_pipeline("gfx942")
def test_every_pipeline_along_k(where, gemm):
    grouped = GroupedGemm(shape=gemm.shape, pipeline=gemm.pipeline)
    check_along_k(where.crowded, grouped, *with_nan_between(72, 24, "FC"))


@amd_and_hopper
def test_groups_along_a_contiguous_k(where):
    check_along_k(where, GroupedGemm(), *with_nan_between(40, 24, "CF"))


@amd_and_hopper
def test_gathered_and_quantized_operands_along_k(where):
    (a, b), rows = operands(40, 24, 96, orders="FC"), some_rows(96, 96)
    check_along_k(where, GroupedGemm(), a, pt.Gathered(b, rows), [13, 13, 90], (a, b[rows]))
    b, values = weight("uint4", 96, 24)
    check_along_k(where, GroupedGemm(), a, b, [13, 13, 90], (a, values))


# ---- Several waves ----


@on()
@pytest.mark.parametrize("name", [None, "uint4", "mxfp4", "fp8"])
def test_several_waves_of_experts(where, name):
    skip_without_float8(where, name)
    check_experts(where, GroupedGemm(), name, [0, 1, 700, 700, 2500, 2517, 3990], 4000, 2080, 544)


@on()
def test_several_waves(where):
    check_gathered(where, Gemm(), 3000, 4400, 520)
    check_along_k(where, GroupedGemm(), *with_nan_between(1400, 1720, "FC"))
