"""Contractions whose result has a short last axis, and orders an operand's axes otherwise than the operand does."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ops import BatchedContraction
from pytile.targets import TARGETS
from tests.ops.test_contraction import arrays, einsum
from tests.support import among_sentinels, assert_close, assert_only_wrote, on, refusal

REALIGN = pt.TileGemmTraits(realign=True)
SIZES = {"a": 5, "b": 7, "c": 3, "d": 4, "e": 10, "f": 8}
REORDERING = "fbac,efd->deabc"


def copies_back(plan):
    return "copy_back" in plan.source


def plan_of(subscripts, target="sm_90", **sizes):
    return BatchedContraction(subscripts, target=target).plan(*arrays(subscripts, **sizes))


@on("sm_90", "gfx942", "host:gfx942")
@pytest.mark.parametrize("subscripts", [REORDERING, "efd,bfac->edcab", "bfac,fe->eabc"])
def test_the_operand_is_copied_in_the_results_order(where, subscripts):
    a, b = arrays(subscripts, **SIZES)
    spec = where.spec(BatchedContraction(subscripts, traits=REALIGN))
    assert not copies_back(spec.plan(a, b))
    assert_close(where(spec, a, b), *einsum(subscripts, a, b))


@on("sm_90", "gfx942")
def test_such_a_plan_takes_a_result_with_gaps_and_other_sizes(where):
    plan = where.spec(BatchedContraction(REORDERING, traits=REALIGN)).plan(*arrays(REORDERING, **SIZES))
    a, b = arrays(REORDERING, **SIZES | {"a": 3, "b": 2, "c": 5})
    out = among_sentinels(4, 10, 3, 2, 5)
    plan(a, b, out=out, mode=where.mode)
    assert_close(out, *einsum(REORDERING, a, b))
    assert_only_wrote(out)


@pytest.mark.parametrize("target", TARGETS)
def test_the_smaller_of_the_operand_and_the_result_is_copied(target):
    sizes = {"a": 41, "b": 16, "c": 3, "d": 48, "e": 160, "f": 16}
    plan = plan_of(REORDERING, target, **sizes)
    assert "realign" in plan.name and plan.workspace_bytes < 2**20  # the result has 30 MB
    assert plan.spec.plan(*arrays(REORDERING, **sizes)).source == plan.source


def test_the_result_is_copied_where_no_order_of_the_rows_gives_long_runs():
    assert copies_back(plan_of("fbac,efd->abdec", a=41, b=16, c=3, d=48, e=160, f=16))


def test_an_epilogue_sees_the_rows_in_the_operands_order():
    class Number(ep.EpilogueOp):
        def __call__(self, ctx):
            ctx.tile = 0 * ctx.tile + ctx.coordinates[0]

    a, b = arrays(REORDERING, **SIZES)
    chain = Number() >> ep.Default2DEpilogue()
    numbering = BatchedContraction(REORDERING, epilogue=chain, target="gfx942")
    rows = np.arange(7 * 5 * 3).reshape(7, 5, 3).transpose(1, 0, 2)
    np.testing.assert_array_equal(numbering.replace(traits=REALIGN)(a, b), np.broadcast_to(rows, (4, 10, 5, 7, 3)))


@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("badcg,begfa->fcbdae", (3, 32, 68, 29, 6), (3, 2, 6, 493, 32)),
        ("bcehad,afghb->eafdcgb", (2, 8, 64, 4, 24, 4), (24, 176, 6, 4, 2)),
    ],
    ids=["columns", "batch"],
)
def test_a_large_result_in_runs_of_two_elements_is_copied(subscripts, a, b):
    spec = BatchedContraction(subscripts, target="sm_90")
    assert copies_back(spec.plan(pt.TensorSpec(a, "float16"), pt.TensorSpec(b, "float16")))


def test_the_refusal_names_a_pipeline_of_the_users_as_the_cause():
    class Own(pt.GemmPipelineCompV3):
        pass

    spec = BatchedContraction("bak,nk->nab", pipeline=Own(), traits=REALIGN, target="gfx942")
    refusal(spec, "not copied under a pipeline", *arrays("bak,nk->nab", b=4, a=64, k=32, n=128))
