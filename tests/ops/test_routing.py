"""The routing side of a mixture of experts: the choice, the sort, and the kernels that move rows."""

import pickle

import attrs
import ml_dtypes
import numpy as np
import pytest

import pytile as pt
from pytile.ops import MoeSorting, TopkSoftmax
from pytile.ops.moe.counting_sort import sort_by_expert
from pytile.ops.moe.rows import copy_rows, sum_rows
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

pytestmark = pytest.mark.filterwarnings("error:.*traced again")
everywhere = on("gfx942", "host:gfx942", "sm_90")
simulated = on("gfx942", "sm_90")

# ---- TopkSoftmax ----


def check_choice(where, logits, k, renormalize=False):
    route = TopkSoftmax(k, renormalize)
    expected_ids = np.argsort(-f64(logits), kind="stable")[..., :k]
    powers = np.exp(f64(logits) - f64(logits).max(-1, keepdims=True))
    chosen = np.take_along_axis(powers, expected_ids, -1)
    expected = chosen / (chosen if renormalize else powers).sum(-1, keepdims=True)
    for weights, ids in (where(route, logits), route.reference(logits)):
        np.testing.assert_array_equal(ids, expected_ids.astype(np.int32), strict=True)
        np.testing.assert_allclose(weights, expected, rtol=1e-5)


@simulated
@pytest.mark.parametrize(
    ("experts", "k", "dtype", "renormalize"),
    [(1, 1, F32, False), (7, 7, ml_dtypes.float8_e4m3fn, False), (128, 8, BF16, True), (2049, 3, F16, False)],
)
def test_it_chooses_the_largest(where, experts, k, dtype, renormalize):
    check_choice(where, among_nan(normal(3 if experts > 128 else 35, experts, dtype=dtype)), k, renormalize)


@on("sm_90")
def test_logits_of_any_rank_and_strides(where):
    check_choice(where, normal(20, 5, 6).T[::2, ::-1], 2)
    check_choice(where, normal(20), 2)


@on("gfx942")
def test_float64_logits_are_ranked_unrounded(where):
    check_choice(where, 1e9 + 1e-3 * normal(5, 40, dtype=np.float64), 4)


@everywhere
def test_ties_infinities_and_nan(where):
    inf, nan = np.inf, np.nan
    rows = {
        (1, 2, 2, 1, 2): [1, 2, 4],
        (-0.0, 0.0, -0.0, 0.0, -1): [0, 1, 2],
        (-inf, -inf, -inf, 5, -inf): [3, 0, 1],
        (-1e4, -2e4, 1e4, -3e4, 0): [2, 4, 0],
        (-inf, -inf, -inf, -inf, -inf): [0, 1, 2],
        (inf, 0, nan, 1, -nan): [2, 4, 0],
        (0, inf, 0, 1, 0): [1, 3, 0],
    }
    logits, route = np.array(list(rows), F32), TopkSoftmax(k=3)
    for weights, ids in (where(route, logits), route.reference(logits)):
        assert ids.tolist() == list(rows.values())
        assert weights[2:4].tolist() == [[1, 0, 0]] * 2 and np.isnan(weights[4:]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 8192])
def test_routing_replays_in_a_graph(tokens):
    torch = pytest.importorskip("torch")
    route, sort = TopkSoftmax(8), MoeSorting(128)
    logits, graph = torch.zeros(tokens, 128, device="cuda"), torch.cuda.CUDAGraph()
    sort(route(logits)[1])
    with torch.cuda.graph(graph):
        weights, ids = route(logits)
        positions, ends = sort(ids)
    for seed in range(3):
        logits.copy_(torch.from_numpy(normal(tokens, 128, dtype=F32, seed=seed)))
        graph.replay()
        torch.testing.assert_close(weights, logits.softmax(-1).topk(8).values)
        assert torch.equal(ids.long(), logits.argsort(dim=-1, descending=True, stable=True)[:, :8])
        np.testing.assert_equal((positions.cpu().numpy(), ends.cpu().numpy()), sorted_by_numpy(ids.cpu().numpy(), 128))


# ---- MoeSorting ----


def random_ids(experts, *shape, dtype=np.int32):
    """Some lie on either side of the experts."""
    return np.random.default_rng(shape).integers(-1, experts + 1, shape).astype(dtype)


def sorted_by_numpy(ids, experts):
    bins = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    return np.argsort(bins, kind="stable"), np.searchsorted(np.sort(bins), np.arange(experts), "right")


def check_sort(where, sort, ids):
    for results in (where(sort, ids), sort.reference(ids)):
        for result, expected in zip(results, sorted_by_numpy(ids, sort.experts), strict=True):
            np.testing.assert_array_equal(result, expected.astype(np.int32), strict=True)


@everywhere
def test_the_sort_is_stable(where):
    sort = where.spec(MoeSorting(8))
    for shape in [(0, 2), (), (75, 8), (8193,)]:
        check_sort(where, sort, random_ids(8, *shape))
    for expert in (7, -1):
        check_sort(where, sort, np.full(300, expert, np.int32))


@on("host:gfx942")
def test_a_share_of_several_rounds(where):
    check_sort(where, MoeSorting(8), random_ids(8, 512 * 256 + 300))


@on("sm_90")
@pytest.mark.parametrize("experts", [1, 1024])
def test_wide_strided_ids(where, experts):
    ids = random_ids(experts, 6, 100, dtype=np.int64)
    ids[0, :3] = 2**32, -(2**32), 2**63 - 1  # the low words of two name an expert
    check_sort(where, MoeSorting(experts=experts), ids[::2].T[::-1])


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "count"), [(128, 8192), (128, 65536), (4096, 3_000_001)])
def test_many_ids(experts, count):
    ids = random_ids(experts, count)
    for result, expected in zip(MoeSorting(experts)(ids, mode="gpu"), sorted_by_numpy(ids, experts)):
        np.testing.assert_array_equal(result, expected)


# ---- Both operators ----


def test_outputs_and_no_tokens():
    route, sort = pickle.loads(pickle.dumps((TopkSoftmax(2, renormalize=True), MoeSorting(8))))
    for leading, count in [((3, 5), 30), ((4, 0), 0)]:
        weights, ids = route(normal(*leading, 8))
        told = [*route.outputs(normal(*leading, 8)), *sort.outputs(ids)]
        expected = [((*leading, 2), F32), ((*leading, 2), np.int32), ((count,), np.int32), ((8,), np.int32)]
        for described in (told, [weights, ids, *sort(ids)]):
            assert [(each.shape, each.dtype) for each in described] == expected


def test_results_may_be_passed():
    logits, route = normal(5, 8), TopkSoftmax(2)
    weights, ids = among_sentinels(5, 2, dtype=F32), among_sentinels(5, 2, dtype=np.int32, order="F")
    positions, ends = among_sentinels(10, dtype=np.int32), among_sentinels(8, dtype=np.int32)
    route(logits, weights=weights, ids=ids)
    MoeSorting(8)(ids, positions=positions, ends=ends)
    np.testing.assert_equal((weights, ids, positions, ends), (*route(logits), *sorted_by_numpy(ids, 8)))
    for result in (weights, ids, positions, ends):
        assert_only_wrote(result)


def test_one_kernel_serves_every_token_count():
    for spec, width, dtype in [(TopkSoftmax(8), 128, BF16), (MoeSorting(128), 8, np.int32)]:
        shapes = [(1, width), (3, width), (2, 64, width), (10**6, width)]
        assert len({spec.plan(pt.TensorSpec(shape, dtype)).source for shape in shapes}) == 1


def test_an_export_takes_the_token_count(tmp_path):
    for spec, array, size in [(TopkSoftmax(2), normal(4, 8), "tokens"), (MoeSorting(8), random_ids(8, 4), "count")]:
        text = "".join(path.read_text() for path in spec.plan(array).export(tmp_path))
        assert f"{size}_size" in text and f"{size}_size must stay" not in text


def test_refusals():
    refusal(TopkSoftmax(9), "k=9.*8 experts", normal(4, 8))
    refusal(TopkSoftmax(1), "0 experts", normal(4, 0))
    refusal(TopkSoftmax(1), "8192 at most", normal(1, 8193))
    refusal(TopkSoftmax(1), "no axes", normal())
    refusal(TopkSoftmax(1), "int32; convert it to a float", random_ids(8, 4, 8))
    refusal(TopkSoftmax(1), "ids", normal(4, 8), ids=np.zeros((4, 1), np.int64))
    refusal(MoeSorting(8), "float16; convert it to int32 or int64", normal(4))
    refusal(MoeSorting(8), "ends", random_ids(8, 4), ends=np.zeros(9, np.int32))
    for wrong in (0, 2.0, True, None):
        with pytest.raises(pt.SpecError, match="k="):
            TopkSoftmax(wrong)
    for wrong in (0, 4097, 2.0, True, None):
        with pytest.raises(pt.SpecError, match=r"experts=.*from 1 to 4096"):
            MoeSorting(wrong)


# ---- The rows ----


@attrs.frozen(kw_only=True, repr=False)
class ThereAndBack(pt.Operator):
    """Sorts, copies `x` into the experts' order, and sums `rows`, which stand for the experts' results."""

    experts: int = 4

    operand_names = ("x", "ids", "rows", "weights")

    def bind_arguments(self, given):
        given.check_names(["x", "ids", "rows"], optional=["weights"])
        x, ids, rows = map(given.array, ("x", "ids", "rows"))
        top_k = given.specialize(ids.shape[1])
        results = {
            "copied": given.result("copied", pt.TensorSpec(rows.shape, x.dtype)),
            "summed": given.result("summed", pt.TensorSpec(x.shape, x.dtype)),
        }
        views = {
            "x": pt.View(x, ["tokens", "width"]),
            "ids": pt.View(ids, ["tokens", top_k]),
            "rows": pt.View(rows, ["count", "width"]),
            "copied": pt.View(results["copied"], ["count", "width"], role="output"),
            "summed": pt.View(results["summed"], ["tokens", "width"], role="output"),
        }
        if "weights" in given:
            views["weights"] = pt.View(given.array("weights"), ["tokens", top_k])
        sizes = {"tokens": x.shape[0], "width": x.shape[1], "count": rows.shape[0]}
        return pt.Binding(sizes, views, results)

    def trace_launches(self, program, symbols):
        views, count = symbols.views, symbols.sizes["count"]
        ids, weights = views["ids"], views.get("weights")
        top_k = ids.shape[1]
        ends = program.workspace("ends", "int32", [self.experts])
        tokens = program.workspace("tokens", "int32", [count])
        places = program.workspace("places", "int32", [count] if weights is None else ids.shape)
        sort_by_expert(program, ids, self.experts, None, ends, top_k=top_k, tokens=tokens, places=places)
        copy_rows(program, views["x"], tokens, views["copied"])
        sum_rows(program, views["rows"], places, top_k, views["summed"], weights=weights)


def check_rows(where, tokens, top_k, width, dtype, weight_dtype):
    x, rows = (
        among_nan(normal(count, width, dtype=dtype, seed=at)) for at, count in enumerate([tokens, tokens * top_k])
    )
    ids, weights = random_ids(4, tokens, top_k), normal(tokens, top_k, dtype=weight_dtype or F32)
    positions, ends = sorted_by_numpy(ids, 4)
    has_expert = (ids >= 0) & (ids < 4)
    rows[ends[-1] :], weights[~has_expert] = np.nan, np.nan
    copied, summed = where(ThereAndBack(), x, ids, rows, weights if weight_dtype else None)

    np.testing.assert_array_equal(f64(copied[: ends[-1]]), f64(x[positions[: ends[-1]] // top_k]))
    assert not f64(copied[ends[-1] :]).any()
    terms = f64(rows)[np.argsort(positions).reshape(ids.shape)] * (f64(weights)[..., None] if weight_dtype else 1)
    terms[~has_expert] = 0
    assert_close(summed, terms.sum(1), 2.0**-21 * np.abs(terms).sum(1))


@everywhere
def test_rows_go_there_and_back(where):
    check_rows(where, 13, 2, 520, BF16, F32)


@on("sm_90")
@pytest.mark.parametrize(
    ("tokens", "top_k", "width", "dtype", "weight_dtype"),
    [(5, 11, 259, F32, None), (5, 9, 7, F16, BF16), (0, 1, 8, F16, np.float64)],
)
def test_rows_of_other_sizes(where, tokens, top_k, width, dtype, weight_dtype):
    check_rows(where, tokens, top_k, width, dtype, weight_dtype)


def test_it_compiles_without_spills(compiles):
    compiles("gfx942")
    x, rows = pt.TensorSpec((8192, 2048), BF16), pt.TensorSpec((65536, 2048), BF16)
    ids, weights = pt.TensorSpec((8192, 8), "int32"), pt.TensorSpec((8192, 8), F32)
    compiled = ThereAndBack(experts=128, target="gfx942").plan(x, ids, rows, weights).compile()
    assert compiled.resources.spills == 0
