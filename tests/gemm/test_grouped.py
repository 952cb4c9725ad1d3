import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import GroupedGemm
from tests.support import (
    BF16,
    COMP_V3,
    F32,
    WARP_SPECIALIZED,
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

SIZES = [(72, 136, 40), (0, 64, 8), (8, 8, 200), (130, 16, 0), (1, 200, 72)]


def grouped(gemm, **fields):
    return GroupedGemm(shape=gemm.shape, pipeline=gemm.pipeline, **fields)


def lists(sizes, orders="CF"):
    return map(list, zip(*(operands(*size, orders=orders) for size in sizes)))


def by_rows(a, b, ends):
    starts, expected, slack = [0, *ends], *np.zeros((2, len(a), b.shape[2]))
    for start, end, matrix in zip(starts, ends, b):
        expected[start:end], slack[start:end] = product(a[start:end], matrix)
    return expected, slack


@on_every_pipeline("gfx942")
def test_lists_with_empty_groups(where, gemm):
    if getattr(gemm.pipeline, "cluster", 1) > 1:
        gemm = gemm.replace(pipeline=pt.GemmPipelineWarpSpecialized(cluster=1))  # only TMA shares B out
    (a, b), outs = lists(SIZES), [among_sentinels(m, n) for m, n, _ in SIZES]
    results = where.crowded(grouped(gemm), a, b, out=outs)
    assert all(result is out for result, out in zip(results, outs, strict=True))
    for out, one, other in zip(outs, a, b):
        assert_product(out, one, other)
        assert_only_wrote(out)


@on_every_pipeline("gfx942")
def test_offsets_with_empty_groups_and_rows_left_over(where, gemm):
    a, b, ends = normal(300, 72), normal(5, 72, 136), [0, 67, 67, 200, 281]
    out = among_sentinels(300, 136)
    where.crowded(grouped(gemm), a, b, offsets=np.array(ends, np.int32), out=out)
    assert_close(out, *by_rows(a, b, ends))
    assert_only_wrote(out)


@on("gfx1201", "sm_90", "host:gfx942")
@pytest.mark.parametrize("split_k", [None, 2])
def test_defaults_with_an_epilogue_in_both_forms(where, split_k):
    spec = GroupedGemm(epilogue=lambda c, alpha, bias: alpha * c + bias, split_k=split_k)
    a, b = lists(SIZES, "FC")
    a[0], biases = np.ascontiguousarray(a[0]), [normal(n) for _, n, _ in SIZES]
    results, references = where(spec, a, b, alpha=2, bias=biases), spec.reference(a, b, alpha=2, bias=biases)
    for result, reference, one, other, bias in zip(results, references, a, b, biases, strict=True):
        c, slack = product(one, other)
        assert_close(result, 2 * c + f64(bias), 2 * slack + fp32_steps(c, bias))
        np.testing.assert_allclose(reference, 2 * c + f64(bias), atol=1e-12)
    a, b, ends, bias = normal(136, 200).T, normal(3, 136, 72), [5, 150, 199], normal(200, 72)
    (c, slack), keywords = by_rows(a, b, ends), {"offsets": np.array(ends, np.int32), "alpha": 2, "bias": bias}
    assert_close(where(spec, a, b, **keywords), 2 * c + f64(bias), 2 * slack + fp32_steps(c, bias))
    np.testing.assert_allclose(spec.reference(a, b, **keywords), 2 * c + f64(bias), atol=1e-12)


@on("gfx942")
def test_a_list_longer_than_one_launch_takes(where):
    a, b = lists([(8 + group, 8, 16) for group in range(70)])
    for result, one, other in zip(where(grouped(COMP_V3), a, b), a, b, strict=True):
        assert_product(result, one, other)


@on("gfx942")
def test_nothing_to_do(where):
    assert where(GroupedGemm(), [], []) == []
    out = where(GroupedGemm(), normal(5, 8), normal(0, 8, 16), offsets=np.zeros(0, np.int32))
    assert out.shape == (5, 16) and not out.any()


@on("gfx942")
def test_an_amax_for_each_group(where):
    chain = ep.ReduceOp("atomic_max", to="amax", fn=abs) >> ep.Default2DEpilogue()
    (a, b), amax = lists(SIZES[::2]), [np.zeros((), F32) for _ in range(3)]
    where(grouped(COMP_V3, epilogue=chain), a, b, amax=amax)
    np.testing.assert_allclose(amax, [abs(product(*pair)[0]).max() for pair in zip(a, b)], rtol=1e-5)


def test_one_element_of_one_group():
    a, b = lists(SIZES)
    report = grouped(WARP_SPECIALIZED, target="sm_90").simulate(a, b, at=(4, 0, 150))
    assert report.blocks_run == 1
    assert report.snapshots["accumulator"]["out[4]"][0, 150] == pytest.approx(product(a[4], b[4])[0][0, 150], rel=1e-5)


A, B, ENDS, SHARED = normal(16, 8), normal(2, 8, 8), np.array([4, 16], np.int32), normal(16, 8, seed=1)


@pytest.mark.parametrize(
    ("args", "keywords", "reason"),
    [
        ((A, B), {}, "two lists of matrices, or"),
        (([A, A], [B[0]]), {}, "b must be a list of 2 arrays"),
        (([A, A.T], list(B)), {}, "group 1: .* K is both 16 and 8"),
        (([A, A.astype(BF16)], [B[0], B[1].astype(BF16)]), {}, r"a\[1\] is bfloat16 and a\[0\] is float16"),
        (([A, A], list(B)), {"out": [SHARED, SHARED]}, r"out\[0\] overlaps out\[1\]"),
        ((A, B), {"offsets": ENDS.astype(np.int64)}, "convert it to int32"),
        ((A, B), {"offsets": ENDS[:1]}, r"must be \[T, K\], \[E, K, N\] and \[E\]"),
        ((A, B), {"offsets": ENDS[::-1]}, r"offsets\[1\] is 4, but end rows must rise"),
        ((A, B), {"offsets": ENDS + 1}, r"offsets\[1\] is 17"),
    ],
)
def test_bad_groups(args, keywords, reason):
    refusal(GroupedGemm(), reason, *args, **keywords)


@pytest.mark.gpu
def test_bad_offsets_on_the_device_are_clamped():
    torch = pytest.importorskip("torch")
    a, b = normal(300, 64), normal(4, 64, 64)
    ends = torch.tensor([100, -5, 250, 9999], dtype=torch.int32, device="cuda")
    out = GroupedGemm()(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda(), offsets=ends)
    assert_close(out, *by_rows(a, b, [100, 100, 250, 300]))
