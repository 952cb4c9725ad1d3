"""What the built-in ops use is a user's too: keywords, functions, reductions and LDS."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from tests.gemm.copies import load_copies
from tests.support import (
    COMP_V3,
    F16,
    F32,
    WARP_SPECIALIZED,
    assert_close,
    f64,
    fp32_steps,
    normal,
    on_both_pipelines,
    operands,
    product,
    refusal,
)

M, N = 72, 136
A, B = operands(M, N, 104)
C, SLACK = product(A, B)
TAIL = ep.Default2DEpilogue()
SLICE = ep.SliceShape((64, 32), warps=4, out_dtype=F16, accumulator_dtype=F32)
WINDOWS = 64 * 32 * 2 + 16 * 64  # bytes of a padded slice of F16


def op_of(call, keywords=(), lds=None):
    class Own(ep.EpilogueOp):
        def declare_keywords(self):
            return keywords

        def declare_lds(self, shape):
            return {} if lds is None else lds

        def __call__(self, ctx):
            call(ctx)

    return Own()


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize(("target", "gemm"), [("gfx942", COMP_V3), ("sm_90", WARP_SPECIALIZED)], ids=["amd", "hopper"])
def test_copies_of_the_built_in_ops_give_the_same_bits(target, gemm, split_k, tmp_path, monkeypatch):
    copies = load_copies(tmp_path, monkeypatch, "pytile.epilogue", ["ops", "reduce"])
    bias = normal(N, dtype=F32)

    def run(ops, reduce):
        chain = (
            ops.ElementwiseOp(lambda c, bias: c + bias)
            >> reduce.ReduceOp("max", to="largest", fn=abs, axis=-1)
            >> ops.CastAndStoreToLdsOp(F32)
            >> ops.LoadFromLdsOp()
            >> ops.StoreOp()
            >> ops.MoveWindowsOp()
        )
        spec, largest = gemm.replace(target=target, epilogue=chain, split_k=split_k), np.empty(M, F32)
        return spec(A, B, bias=bias, largest=largest), largest, spec.reference(A, B, bias=bias, largest=largest)

    out, largest, reference = run(copies["ops"], copies["reduce"])
    slack = SLACK + fp32_steps(C, bias)
    assert_close(out, C + bias, slack)
    assert_close(largest, abs(C + bias).max(1), slack.max(1))
    np.testing.assert_allclose(reference, C + f64(bias), atol=1e-9)
    built_in_out, built_in_largest, _ = run(ep, ep)
    assert np.array_equal(out, built_in_out) and np.array_equal(largest, built_in_largest)


class Moments(ep.EpilogueOp):
    """Two reductions in one op, of values that a weight for each row may scale."""

    def declare_keywords(self):
        sums = [ep.Keyword(name, "output", reduces=True, axis=0) for name in ("first", "second")]
        return [*sums, ep.Keyword("weights", "row", optional=True)]

    def declare_lds(self, shape):
        return shape.lds_of_reduction("first") | shape.lds_of_reduction("second")

    def __call__(self, ctx):
        weight = ctx.read("weights") if "weights" in ctx else 1
        ctx.reduce_into("first", weight * ctx.tile, "sum")
        ctx.reduce_into("second", weight, "sum")


@on_both_pipelines
def test_an_op_declares_reductions_and_an_optional_vector(where, gemm):
    gemm = where.spec(gemm.replace(epilogue=Moments() >> TAIL))
    first, second, weights = np.empty(N, F32), np.empty(N, F32), normal(M, dtype=F32)
    where(gemm, A, B, first=first, second=second)
    assert_close(first, C.sum(0), SLACK.sum(0) + 4 * fp32_steps(C).sum(0))
    assert np.all(second == M)  # and not the padded rows' count
    where(gemm, A, B, first=first, second=second, weights=weights)
    assert_close(first, f64(weights) @ C, abs(f64(weights)) @ (SLACK + 4 * fp32_steps(C)))


def test_each_slice_gets_the_same_named_lds():
    buffers = []

    def keep(ctx):
        kept = ctx.allocate_lds(ctx.tile.shape, F32, "kept")
        buffers.append(kept)
        window = lang.make_tile_window(kept, ctx.tile.shape)
        lang.block_sync_lds()
        lang.store_tile(window, 2 * ctx.tile)
        lang.block_sync_lds()
        ctx.tile = lang.load_tile(window)

    shape = pt.TileGemmShape((128, 128, 32), (2, 2, 1), (32, 32, 16))
    gemm = COMP_V3.replace(target="gfx942", shape=shape, epilogue=op_of(keep) >> TAIL, split_k=1)
    assert_close(gemm(A, B), 2 * C, 2 * SLACK)
    assert len(buffers) >= 4 and buffers[1:4] == [buffers[0]] * 3
    with pytest.raises(pt.SpecError, match=r"ctx\.is_reference"):
        gemm.reference(A, B)


# ---- The LDS that a chain declares ----


class Silent(ep.EpilogueOp):
    def __call__(self, ctx):
        ctx.tile = -ctx.tile


class StoreThroughLds(ep.StoreOp):
    def __call__(self, ctx):
        ep.CastAndStoreToLdsOp()(ctx)
        ep.LoadFromLdsOp()(ctx)
        super().__call__(ctx)


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (TAIL, 0),
        (ep.CShuffleEpilogue(), WINDOWS),
        (ep.CastAndStoreToLdsOp(F32) >> ep.CShuffleEpilogue(), WINDOWS + 64 * 32 * 4 + 16 * 64),
        (Silent() >> TAIL, WINDOWS),
        (Silent() >> ep.CShuffleEpilogue(), WINDOWS),
        (StoreThroughLds() >> ep.MoveWindowsOp(), WINDOWS),
        (op_of(id, lds={"table": 100}) >> op_of(id, lds={"table": 300, "flags": 8}), 308),
    ],
    ids=["none", "a cast", "two types", "unstated", "unstated and shared", "a subclass that does more", "by name"],
)
def test_a_chain_adds_up_its_ops_buffers(chain, expected):
    assert chain.lds_bytes(SLICE) == expected


def test_hoppers_stages_leave_room_for_what_an_op_declares():
    def fill(ctx):
        table = ctx.allocate_lds((96, 256), F32, "table")
        if ctx.access == 0:
            lang.store_tile(lang.make_tile_window(table, (8, 256)), 0)

    def spec(lds, by_threads=True):
        pipeline = pt.GemmPipelineWarpSpecialized(cluster=1, pingpong=False)
        chain = op_of(fill, lds=lds) >> ep.StoreOp(by_threads=by_threads) >> ep.MoveWindowsOp()
        return Gemm(target="sm_90", shape=WARP_SPECIALIZED.shape, pipeline=pipeline, epilogue=chain)

    assert spec({"table": 96 * 1024}).plan(A, B).spec.pipeline.stages == 5  # of 24 KiB, in 227
    assert spec({"table": 96 * 1024}, by_threads=False).plan(A, B).spec.pipeline.stages == 4  # and TMA's boxes
    assert spec({"table": 150 * 1024}, by_threads=False).plan(A, B).spec.pipeline.stages == 3  # which now give way
    with pytest.raises(pt.SpecError, match=r"bytes of LDS.*table"):
        spec({}).plan(A, B)


# ---- Refusals ----

TOTAL = [ep.Keyword("total", "output", reduces=True)]


@pytest.mark.parametrize(
    ("keywords", "match"),
    [
        (None, "return a list"),
        (["bias"], "return a list"),
        ([ep.Keyword(3, "input")], "give a string"),
        ([ep.Keyword("x", "inout")], "the use must be one of"),
        ([ep.Keyword("x", "input", reduces=True)], "a reduction needs"),
        ([ep.Keyword("x", "output", optional=True, reduces=True)], "a reduction needs"),
        ([ep.Keyword("x", "output", axis=0)], "with reduces=True"),
        ([ep.Keyword("x", "output", reduces=True, axis="rows")], "an int or a tuple"),
    ],
)
def test_a_bad_keyword_is_refused_with_the_spec(keywords, match):
    with pytest.raises(pt.SpecError, match=match):
        Gemm(epilogue=op_of(id, keywords) >> TAIL)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda ctx: None, "into total 0 times"),
        (lambda ctx: [ctx.reduce_into("total", ctx.tile, "sum") for _ in range(2)], "into total 2 times"),
        (lambda ctx: ctx.reduce_into("total", ctx.tile, "max" if ctx.access else "sum"), "reduce every slice alike"),
        (lambda ctx: ctx.reduce_into("total", ctx.tile, "atomic_add"), "'update', reduces=True"),
        (lambda ctx: ctx.reduce_into("total", ctx.tile, "mean"), "choose from"),
        (lambda ctx: ctx.reduce_into("other", ctx.tile, "sum"), "without declaring it"),
        (lambda ctx: ctx.note_store("other"), "without declaring it"),
        (lambda ctx: [ctx.allocate_lds((n, 8), F32, "t") for n in (8, 16)], "rename this one"),
        (lambda ctx: setattr(ctx, "lds_dtype", "complex64"), r"ctx\.lds_dtype is complex64"),
    ],
)
def test_a_misused_context_is_refused(call, match):
    gemm = WARP_SPECIALIZED.replace(target="sm_90", split_k=1, epilogue=op_of(call, TOTAL) >> TAIL)
    refusal(gemm, match, A, B, total=np.zeros((), F32))


@pytest.mark.parametrize("lds", [4096, {"table": -1}, {"table": "4096"}])
def test_lds_is_declared_as_bytes_by_name(lds):
    with pytest.raises(pt.SpecError, match="return the bytes by name"):
        (op_of(id, lds=lds) >> TAIL).lds_bytes(SLICE)


def test_an_item_that_is_read_after_the_store_may_not_be_the_result():
    chain = ep.StoreOp() >> ep.ElementwiseOp(lambda c, *ds: sum(ds, c)) >> ep.StoreOp(to="late") >> ep.MoveWindowsOp()
    gemm, shared = COMP_V3.replace(target="gfx942", epilogue=chain), normal(M, N)
    with pytest.raises(pt.SpecError, match=r"ds\[1\]"):
        gemm(A, B, ds=[0.5, shared], out=shared, late=np.empty_like(shared))
