"""Which barriers order global memory. tests/sim/test_global_memory.py shows that enough of them do."""

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ir import ops
from pytile.ir.walk import map_bodies, walk
from pytile.kernel.plan import kernel_of
from tests.sim.twins import X, kernel, partner, row
from tests.support import COMP_V3, normal, staging_pipelines

SINGLE_ROLE = [x for x in staging_pipelines() if not isinstance(x, pt.GemmPipelineWarpSpecialized)]
A, B, D = normal(128, 256), normal(128, 256).T, normal(128, 128)


def ordering(body):
    return [op.orders_global for op in walk(body) if isinstance(op, ops.Barrier)]


@kernel("gfx1100")
def reverse(y: pt.InOut):
    lang.block_sync_lds()
    tile = partner(y, 127)
    lang.block_sync_lds()
    lang.block_sync_lds()
    lang.store_tile(row(y), tile)
    lang.block_sync_lds()


def test_the_first_barrier_between_two_accesses_orders_them():
    plan = reverse.plan(X.copy())
    assert ordering(kernel_of(plan).program.main.body) == [False, True, False, False]
    assert plan.source.count("  pt_block_sync_global();") == 1


def test_the_simulator_relies_on_the_pass():
    def weakened(block):
        return [attrs.evolve(op, orders_global=False) if isinstance(op, ops.Barrier) else op for op in block]

    plan = reverse.replace().plan(X.copy())
    whole = kernel_of(plan).program
    kernel_of(plan).program = attrs.evolve(
        whole, launches=(attrs.evolve(whole.main, body=map_bodies(whole.main.body, weakened)),)
    )
    try:
        with pytest.raises(pt.RaceError):
            plan.simulate(X.copy())
    finally:
        kernel_of(plan).program = whole


@pytest.mark.parametrize("pipeline", SINGLE_ROLE, ids=str)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_gemms_main_loop_keeps_its_prefetches_in_flight(pipeline, persistent):
    gemm = COMP_V3.replace(target="gfx942", pipeline=pipeline, traits=pt.TileGemmTraits(persistent=persistent))
    with_bias = gemm.replace(epilogue=lambda c, bias: c + bias).plan(A, B, bias=np.ones(128, "float16"))
    assert not any(ordering(kernel_of(with_bias).program.main.body))
    for plan in (
        gemm.replace(epilogue=lambda c, d: c + d).plan(A, B, d=D),
        gemm.replace(epilogue=ep.Default2DEpilogue(lambda c, d: c + d)).plan(A, B, d=D),
        gemm.replace(epilogue=ep.StoreOp("add") >> ep.MoveWindowsOp()).plan(A, B, out=D),
        gemm.replace(partitioner=pt.StreamKTilePartitioner(), traits=None).plan(A, B),
    ):
        loops = [
            op
            for op in walk(kernel_of(plan).program.main.body)
            if isinstance(op, ops.For) and op.variable.name == "step"
        ]
        assert any(ordering(loop.body) for loop in loops)
        assert not any(any(ordering(loop.body)) for loop in loops)
