"""The way from a chain to memory: TMA stores on Hopper, `by_threads`, and chains that leave it open."""

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ir import ops
from pytile.ir.walk import walk
from pytile.kernel.plan import kernel_of
from pytile.ops import Gemm, GroupedGemm
from tests.gemm.formats import check
from tests.support import (
    BF16,
    F16,
    F32,
    WARP_SPECIALIZED,
    among_nan,
    among_sentinels,
    assert_close,
    assert_only_wrote,
    f64,
    fp32_steps,
    normal,
    on,
    on_hopper,
    operands,
    product,
    refusal,
)

M, N = 135, 136
A, B = operands(M, N, 72)
D = among_nan(normal(M, N))
ADD = ep.ElementwiseOp(lambda c, d: c + d)
CROSSING = ep.CastAndStoreToLdsOp() >> ep.LoadFromLdsOp()


def store(by_threads, to=None):
    return ep.StoreOp(to=to, by_threads=by_threads)


CHAINS = {
    "CShuffle": lambda by_threads: CROSSING >> ADD >> store(by_threads),
    "Default2D": lambda by_threads: ADD >> store(by_threads),
    "truncated": lambda by_threads: (
        ep.CastAndStoreToLdsOp(BF16, "truncate") >> ep.LoadFromLdsOp() >> ADD >> store(by_threads)
    ),
    "kept first": lambda by_threads: store(by_threads, "kept") >> CROSSING >> ADD >> store(by_threads),
    "kept last": lambda by_threads: store(by_threads) >> ADD >> store(by_threads, "kept"),
}


def stores_in_bulk(spec, *args, **kwargs):
    launches = kernel_of(spec.plan(*args, **kwargs)).program.launches
    return any(isinstance(op, ops.BulkStore) for launch in launches for op in walk(launch.body))


def check_same_values(where, gemm, name, a, b, d, dtype=F16, order="C", **keywords):
    results = []
    for by_threads in (False, True):
        spec = where.spec(gemm.replace(epilogue=CHAINS[name](by_threads) >> ep.MoveWindowsOp()))
        outputs = {"out": among_sentinels(*d.shape, dtype=dtype, order=order)}
        if "kept" in name:
            outputs["kept"] = among_sentinels(*d.shape, dtype=F32)
        assert stores_in_bulk(spec, a, b, d=d, **outputs, **keywords) != by_threads
        where.crowded(spec, a, b, d=d, **outputs, **keywords)
        results.append([*outputs.values()])
    for by_tma, by_threads in zip(*results):
        np.testing.assert_array_equal(by_tma, by_threads)
        assert_only_wrote(by_tma)
    return results[0][0]


@on_hopper
@pytest.mark.parametrize("name", CHAINS)
def test_tma_stores_what_threads_would(where, name):
    out = check_same_values(where, WARP_SPECIALIZED, name, A, B, D)
    sums, slack = product(A, B)
    added = 0 if name == "kept last" else f64(D)
    rounding = {"truncated": 2.0**-7, "CShuffle": 2.0**-11, "kept first": 2.0**-11}.get(name, 0)
    assert_close(out, sums + added, slack + rounding * abs(sums) + fp32_steps(sums, D))


@on_hopper
def test_with_large_tiles_in_turns_and_by_columns(where):
    pipeline = pt.GemmPipelineWarpSpecialized(cluster=2, pingpong=True)
    gemm = Gemm(shape=pt.TileGemmShape((128, 128, 64), (4, 1, 1)), pipeline=pipeline)
    check_same_values(where, gemm, "kept first", A, B, D, F32, "F")  # `kept` has that dtype too, but lies by rows


@on_hopper
def test_with_groups_that_start_on_any_row(where):
    gemm = GroupedGemm(shape=WARP_SPECIALIZED.shape, pipeline=WARP_SPECIALIZED.pipeline)
    ends = np.array([3, 3, 70, 130], np.int32)
    check_same_values(where, gemm, "kept first", A, normal(4, 72, N), D, offsets=ends)


def test_snapshots_keep_their_names_and_values():
    chains = (CHAINS["CShuffle"](by_threads) >> ep.MoveWindowsOp() for by_threads in (False, True))
    by_tma, by_threads = (
        WARP_SPECIALIZED.replace(target="sm_90", epilogue=chain).simulate(A, B, d=D).snapshots for chain in chains
    )
    assert list(by_tma) == list(by_threads)
    for name in by_tma:
        np.testing.assert_array_equal(by_tma[name], by_threads[name], name)


class Doubled(ep.EpilogueOp):
    is_value_op = True

    def __call__(self, ctx):
        ctx.tile = 2 * ctx.tile


class Unknown(Doubled):
    def __call__(self, ctx):
        super().__call__(ctx)


def test_threads_store_where_an_op_could_tell():
    def is_bulk(chain, **keywords):
        return stores_in_bulk(WARP_SPECIALIZED.replace(target="sm_90", epilogue=chain), A, B, **keywords)

    tail = ep.Default2DEpilogue()
    assert is_bulk(CROSSING >> Doubled() >> tail)
    assert not is_bulk(CROSSING >> Unknown() >> tail)
    assert not is_bulk(ep.StoreOp() >> Unknown() >> ep.MoveWindowsOp())
    assert not is_bulk(ep.StoreOp("add") >> ep.MoveWindowsOp(), out=D)
    assert is_bulk(Doubled())


@on("gfx942", "gfx1100", "sm_80", "sm_90")
def test_an_open_chain_is_stored_with_one_rounding(where):
    (a, b), d = operands(37, 40, 72), among_nan(normal(37, 40))
    sums, slack = product(a, b)
    gemm = Gemm(epilogue=ep.ScaleScalarOp("alpha") >> Doubled() >> ADD)
    check(where, gemm, a, b, 3 * sums + f64(d), 3 * slack + fp32_steps(3 * sums, d), F16, alpha=1.5, d=d)


@on("gfx942", "sm_90")
def test_an_open_chain_under_split_k_in_place(where):
    sums, slack = product(A, B)
    out = D.copy()
    where(Gemm(epilogue=Doubled() >> ADD, split_k=2), A, B, d=out, out=out)
    assert_close(out, 2 * sums + f64(D), 2 * slack + fp32_steps(2 * sums, D))


def test_a_chain_that_ends_with_another_op_is_not_open():
    refusal(Gemm(target="gfx942", epilogue=Unknown()), "stor", A, B)


@pytest.mark.parametrize("where", [pytest.param("gpu", marks=pytest.mark.gpu(needs="wgmma"))], indirect=True)
@pytest.mark.parametrize("name", CHAINS)
def test_several_waves(where, name):
    check_same_values(where, Gemm(split_k=1), name, *operands(3000, 4400, 520), among_nan(normal(3000, 4400)))
