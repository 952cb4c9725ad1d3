"""Batches that share B are folded into M where their strides allow, and nothing that a user writes can tell."""

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from tests.gemm.choices import Choices
from tests.support import (
    BF16,
    COMP_V3,
    F32,
    WARP_SPECIALIZED,
    among_nan,
    assert_close,
    assert_product,
    f64,
    fp32_steps,
    normal,
    on,
    on_both_pipelines,
    product,
)

PADDED = COMP_V3.replace(target="gfx942", traits=pt.TileGemmTraits(pad_m=True, pad_n=True, pad_k=True))
A, B = normal(9, 7, 32), normal(32, 40)


def tiles(spec, *args, **kwargs):
    return spec.plan(*args, **kwargs).grid[0]


@pytest.mark.parametrize(
    ("a", "b", "count"),
    [
        (A, B, 1),
        (normal(70, 1, 32), B, 2),
        (normal(70, 5, 32)[:, -1:], B, 2),  # a lone row may have any stride
        (normal(3, 4, 5, 32), B, 1),
        (normal(3, 5, 5, 32)[:, :4], B, 3),  # only the inner batch axis continues
        (normal(3, 4, 5, 32), normal(3, 1, 32, 40), 3),  # and only it shares B
        (normal(9, 7, 40)[..., :32], B, 1),
        (normal(9, 8, 32)[:, :7], B, 9),
        (A[::-1], B, 9),
        (A[::-1, ::-1], B, 1),
        (normal(40, 32), normal(70, 32, 1), 2),  # vectors that share A fold into N
        (normal(0, 7, 32), B, 0),
    ],
    ids=lambda x: "x".join(map(str, x.shape)) if isinstance(x, np.ndarray) else None,
)
def test_a_tile_spans_the_batches_whose_strides_continue(a, b, count):
    assert tiles(PADDED, a, b) == count
    assert_product(PADDED(a, b), a, b)


@on_both_pipelines
def test_a_plan_from_a_contiguous_a_takes_any_strides_and_sizes(where, gemm):
    plan = where.spec(gemm).plan(A, B)
    for a in (A, among_nan(A), normal(12, 9, 32)[::2, 2:], normal(1, 70, 32), normal(5, 1, 32), normal(2, 64, 32)):
        assert_product(where.run_plan(plan, a, B), a, B)


@on("host:gfx942", "sm_90")
@pytest.mark.parametrize("shape", [(40,), (9, 7, 40), (9, 7, 1), (7, 40), (9, 1, 40), (7, 1)], ids=str)
def test_an_epilogues_array_keeps_its_place(where, shape):
    gemm, d = WARP_SPECIALIZED if where.has("wgmma") else COMP_V3, normal(*shape)
    c, slack = product(A, B)
    assert_close(where(gemm.replace(epilogue=lambda c, d: c + d), A, B, d=d), c + d, slack + fp32_steps(c, d))


def test_only_arrays_that_continue_too_let_it_fold():
    fused = PADDED.replace(epilogue=lambda c, d: c + d)
    assert [tiles(fused, A, B, d=normal(*shape)) for shape in [(40,), (9, 7, 40), (7, 40)]] == [1, 1, 9]
    out = np.zeros((9, 8, 40), A.dtype)
    assert tiles(PADDED, A, B, out=out[:, :7]) == 9
    assert_product(PADDED(A, B, out=out[:, :7]), A, B)
    assert not out[:, 7].any()


class AddRows(ep.EpilogueOp):
    def __call__(self, ctx):
        ctx.tile = ctx.tile + ctx.coordinates[0]


@pytest.mark.parametrize(
    ("epilogue", "added"),
    [
        (lambda c: c + lang.tile_coordinates(c)[0], np.arange(7)[:, None]),
        (lambda c: c + c.shape[0], 7),
        (AddRows() >> ep.Default2DEpilogue(), np.arange(7)[:, None]),
    ],
    ids=["coordinates", "shape", "op"],
)
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_an_epilogue_sees_the_rows_of_its_own_matrix(target, epilogue, added):
    c, slack = product(A, B)
    assert_close(Gemm(target=target, epilogue=epilogue, out_dtype=F32)(A, B), c + added, slack + fp32_steps(c, added))


def test_a_reduction_keeps_its_batches_apart():
    sums = np.empty((9, 40), F32)
    PADDED.replace(epilogue=ep.ReduceOp("sum", to="sums", axis=1) >> ep.Default2DEpilogue())(A, B, sums=sums)
    assert np.allclose(sums, (f64(A) @ f64(B)).sum(axis=1), atol=1e-3)


@attrs.frozen
class OwnPartitioner(pt.GemmTile1DPartitioner):
    pass


class OwnPipeline(pt.GemmPipelineV1):
    pass


@pytest.mark.parametrize("part", [{"partitioner": OwnPartitioner()}, {"pipeline": OwnPipeline()}], ids=list)
def test_a_users_part_gets_the_tiles_of_each_batch(part):
    assert tiles(PADDED.plan(A, B).spec.replace(**part), A, B) == 9


def test_a_pad_of_false_still_promises_each_matrix():
    spec = PADDED.replace(traits=pt.TileGemmTraits(pad_m=False))
    assert "M is a multiple of 64" in spec.why_unsupported(normal(2, 32, 32), B)[0]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_one_weight_has_ten_kernels_for_any_batches_of_short_matrices(target):
    choices, b = Choices(Gemm(target=target)), pt.TensorSpec((768, 3072), BF16, (1, 768))
    sizes = [(batch, m) for batch in (2, 7, 64) for m in (1, 3, 16, 40, 128, 197, 256, 700, 1024, 2500, 4096)]
    assert len({choices(pt.TensorSpec((batch, m, 768), BF16), b)[1] for batch, m in sizes}) <= 10


def test_the_choice_is_for_all_the_rows():
    b = pt.TensorSpec((4096, 4096), BF16, (1, 4096))
    flat, folded = (Gemm(target="sm_90").plan(pt.TensorSpec(shape, BF16), b) for shape in [(448, 4096), (64, 7, 4096)])
    assert (folded.spec, folded.grid) == (flat.spec, flat.grid)


def test_many_folded_rows_of_a_narrow_weight_get_a_large_tile():
    # Up to 4096 rows, only small tiles fill the card, so the menu would have no other.
    a, b = pt.TensorSpec((64, 400, 8192), BF16), pt.TensorSpec((8192, 576), BF16)
    rows, columns, _ = Gemm(target="sm_90").plan(a, b).spec.shape.block_tile
    assert rows * columns >= 128 * 192
