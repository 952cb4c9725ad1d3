import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import BatchedContraction
from pytile.targets import TARGETS
from tests.support import (
    F16,
    F32,
    advised,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    fp32_steps,
    normal,
    on,
    on_every_pipeline,
    refusal,
)


def einsum(subscripts, a, b):
    return np.einsum(subscripts, f64(a), f64(b)), 2.0**-18 * np.einsum(subscripts, abs(f64(a)), abs(f64(b)))


def arrays(subscripts, dtype=F16, **sizes):
    terms = subscripts.partition("->")[0].split(",")
    return [normal(*(sizes[label] for label in term), dtype=dtype, seed=seed) for seed, term in enumerate(terms)]


@st.composite
def strided(draw, values):
    """The values with their axes in any order in memory, some reversed or spaced out."""
    order = draw(st.permutations(range(values.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 1, 2, -1])) for _ in order]
    whole = np.full([values.shape[axis] * abs(step) for axis, step in zip(order, steps)], np.nan, values.dtype)
    view = whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


@on("gfx942", "sm_90")
def test_any_labels_orders_and_strides_agree_with_numpy(where):
    @settings(max_examples=25)
    @given(st.data())
    def check(data):
        g, m, n, k = (letters[: data.draw(st.integers(0, 2))] for letters in ("gh", "ab", "cd", "kl"))
        a, b, e = ("".join(data.draw(st.permutations(term))) for term in (g + m + k, g + n + k, g + m + n))
        sizes = {
            label: data.draw(st.sampled_from([2, 3] if label in g else [8, 3, 16, 1, 5])) for label in g + m + n + k
        }
        subscripts = f"{a},{b}->{e}"
        operands = [data.draw(st.one_of(st.just(x), strided(x))) for x in arrays(subscripts, **sizes)]
        expected, slack = einsum(subscripts, *operands)
        d, spec = (
            data.draw(strided(normal(*expected.shape))),
            BatchedContraction(subscripts, epilogue=lambda c, d: c + d),
        )
        note(f"{subscripts} {sizes} {[x.strides for x in (*operands, d)]}")
        out = where(spec, *operands, d=d, out=data.draw(strided(np.zeros_like(d))))
        assert_close(out, expected + f64(d), slack + fp32_steps(expected, d))

    check()


@on("gfx942", "sm_90", "host:gfx942")
@pytest.mark.parametrize("ranks", ["1111", "2111", "2221", "1211", "1112", "2222", "4444"])
def test_ck_tiles_ranks_with_axes_that_cannot_merge(where, ranks):
    g, m, n, k = ([*[2, 2, 1][: int(count) - 1], last] for count, last in zip(ranks, (2, 9, 8, 16)))
    spec = BatchedContraction.from_ranks(g=len(g), m=len(m), n=len(n), k=len(k), split_k=2 if ranks == "2222" else None)
    a, b = (normal(*(size + 8 * (size > 4) + 1 * (size < 4) for size in g + rows + k)) for rows in (m, n))
    a, b = (x[tuple(map(slice, g + rows + k))] for x, rows in ((a, m), (b, n)))
    assert_close(where(spec, a, b), *einsum(spec.subscripts, a, b))


@on_every_pipeline("gfx942")
def test_every_pipeline_with_two_ds(where, gemm):
    spec = BatchedContraction(
        "akbl,ckdl->acbd", shape=gemm.shape, pipeline=gemm.pipeline, epilogue=lambda c, *ds: sum(ds, c)
    )
    a, b = arrays(spec.subscripts, a=3, b=32, c=3, d=64, k=3, l=64)
    (c, slack), ds, out = (
        einsum(spec.subscripts, a, b),
        [normal(3, 3, 32, 64), normal(3, 1, 1)],
        among_sentinels(3, 3, 32, 64),
    )
    assert_close(where(spec, a, b, ds=ds, out=out), c + f64(ds[0]) + f64(ds[1]), slack + fp32_steps(c, *ds))
    assert_only_wrote(out)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    ("subscripts", "a_shape", "b_shape"),
    [
        ("bmk,bkn->bmn", (2, 3, 4), (2, 4, 5)),
        ("mm,mn->n", (4, 4), (4, 5)),
        ("ij,jk", (3, 4), (4, 5)),
        ("i,j->", (3,), (5,)),
        (",i->i", (), (5,)),
        ("...mk,...kn->...mn", (2, 1, 3, 4), (5, 4, 6)),
        ("bk,bk->b", (1, 4), (7, 4)),
        ("mk,kn->mn", (3, 0), (0, 5)),
        ("akl,klb->ab", (0, 2, 3), (2, 3, 5)),
    ],
)
def test_einsums_corners_in_fp32(where, subscripts, a_shape, b_shape):
    a, b = normal(*a_shape, dtype=F32), normal(*b_shape, dtype=F32, seed=1)
    assert_close(where(BatchedContraction(subscripts), a, b), *einsum(subscripts, a, b))
    np.testing.assert_allclose(BatchedContraction(subscripts).reference(a, b), einsum(subscripts, a, b)[0], atol=1e-12)


def test_scales_and_reductions_follow_the_labels():
    chain = ep.ScaleRowColOp("row", "col") >> ep.ReduceOp("sum", "total", axis=(1, 2)) >> ep.Default2DEpilogue()
    spec, (a, b) = BatchedContraction("abk,nk->nba", epilogue=chain), arrays("abk,nk", F32, a=3, b=5, n=7, k=9)
    row, col, total = normal(5, 3, dtype=F32), normal(7, dtype=F32), np.empty(7, F32)
    expected = einsum(spec.subscripts, a, b)[0] * row * col[:, None, None]
    np.testing.assert_allclose(spec(a, b, row=row, col=col, total=total), expected, atol=1e-5)
    np.testing.assert_allclose(total, expected.sum((1, 2)), atol=1e-4)


def test_contiguous_axes_merge_into_a_plain_gemms_kernel():
    merged = BatchedContraction("ghabkl,ghcdkl->ghabcd").plan(
        *arrays("ghabkl,ghcdkl", g=2, h=2, a=4, b=32, c=4, d=32, k=2, l=32)
    )
    plain = BatchedContraction("gmk,gnk->gmn").plan(*arrays("gmk,gnk", g=4, m=128, n=128, k=64))
    assert merged.source == plain.source


@pytest.mark.parametrize(
    ("subscripts", "sizes", "rank"),
    [("akbl,ckdl->acbd", {"k": 32}, 4), ("bshd,bthd->bhst", {"b": 4, "h": 16, "s": 2048, "t": 2048}, 4)],
)
def test_hopper_reads_unmerged_axes_by_tma_with_no_copy(subscripts, sizes, rank):
    specs = [
        pt.TensorSpec([sizes.get(label, 64) for label in term], F16) for term in subscripts.split("->")[0].split(",")
    ]
    plan = BatchedContraction(subscripts, target="sm_90").plan(*specs)
    assert f"pt_bulk_load_{rank}d" in plan.source and "pt_load_global" not in plan.source and plan.workspace_bytes == 0


@pytest.mark.parametrize("target", TARGETS)
def test_it_compiles_without_spills(compiles, target):
    compiles(target)
    specs = [pt.TensorSpec((48, 24, 40, 72), F16)] * 2
    assert BatchedContraction("akbl,ckdl->acbd", target=target).plan(*specs).compile().resources.spills == 0


def test_offsets_past_2_to_the_31():
    a, b = np.zeros((2**14 + 8, 2, 2**10, 64), F16)[:, :, :2], normal(8, 2, 64)
    a[-1] = normal(2, 2, 64)
    spec = BatchedContraction("akbl,nkl->abn")
    assert_close(spec.simulate(a, b, at=(-1, -1, -1)).output[-1:], *einsum(spec.subscripts, a[-1:], b))


def test_ck_tiles_example_tile_does_not_fit_hopper():
    spec = BatchedContraction(
        "gmk,gnk->gmn", shape=pt.TileGemmShape((256, 256, 64), (2, 2, 1), (32, 32, 16)), target="sm_90"
    )
    a, b = arrays(spec.subscripts, g=2, m=8, n=8, k=8)
    text = refusal(spec, r"256 x 256 / 128 threads = 512 registers in each thread, and sm_90 has 255", a, b)
    assert_close(advised(text, r"spec\.replace", spec=spec)(a, b), *einsum(spec.subscripts, a, b))


def test_bad_subscripts_and_shapes():
    for subscripts, reason in [
        ("mk->m", "two operands"),
        ("mk,kn->mm", "name 'm' once"),
        ("mk,kn->mx", "an operand must have it"),
    ]:
        with pytest.raises(pt.SpecError, match=reason):
            BatchedContraction(subscripts)
    refusal(BatchedContraction("mk,kn->mn"), "the axis 'k' of 'mk,kn->mn' is both 3 and 4", normal(2, 3), normal(4, 5))
    refusal(BatchedContraction("mm,mn->n"), "is both 3 and 1", normal(3, 1), normal(3, 5))
    refusal(BatchedContraction("mk,kn->mn"), "gives it the axes 'mk'", normal(2, 3, 4), normal(4, 5))
    huge = pt.TensorSpec((2**16, 8, 2**16), F16)
    assert "split the problem" in BatchedContraction("akb,kn->abn").why_unsupported(huge, normal(8, 8))[0]


@pytest.mark.parametrize("target", TARGETS)
def test_a_result_without_rows_is_added_to_in_place(target):
    a, b, total = np.full((), 2, "float32"), np.ones((3, 4, 5), "float32"), np.ones((4, 5), "float32")
    BatchedContraction(",cbg->bg", epilogue=lambda c, old: c + old, target=target)(a, b, old=total, out=total)
    assert (total == 7).all()
