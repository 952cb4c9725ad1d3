"""What each op does. An executor is called once for an op, and returns the action that runs it for a team."""

from pytile.ir import ops
from pytile.sim.execute import atomics, bulk, control, matrix, memory, registers, sync
from pytile.sim.machine import Executors, executor_of

EXECUTORS: Executors = dict(
    [
        executor_of(ops.Let, control.let),
        executor_of(ops.Assign, control.assign),
        executor_of(ops.ReadIndex, control.read_index),
        executor_of(ops.Choose, control.choose),
        executor_of(ops.For, control.loop),
        executor_of(ops.While, control.loop_while),
        executor_of(ops.If, control.branch),
        executor_of(ops.Roles, control.roles),
        executor_of(ops.Declare, registers.declare),
        executor_of(ops.Compute, registers.compute),
        executor_of(ops.Shuffle, registers.shuffle),
        executor_of(ops.TradeInQuads, registers.trade_in_quads),
        executor_of(ops.Debug, registers.debug),
        executor_of(ops.Load, memory.load),
        executor_of(ops.Store, memory.store),
        executor_of(ops.Atomic, atomics.atomic),
        executor_of(ops.AsyncCopy, memory.async_copy),
        executor_of(ops.Probe, memory.probe),
        executor_of(ops.BulkLoad, bulk.load),
        executor_of(ops.BulkStore, bulk.store),
        executor_of(ops.Mma, matrix.mma),
        executor_of(ops.Wgmma, matrix.wgmma),
        executor_of(ops.AddProducts, matrix.add_products),
        executor_of(ops.ComputeNow, matrix.compute_now),
        executor_of(ops.Barrier, sync.barrier),
        executor_of(ops.Stagger, sync.stagger),
        executor_of(ops.Pin, sync.pin),
        executor_of(ops.Hint, sync.hint),
        executor_of(ops.Fence, sync.fence),
        executor_of(ops.Commit, sync.commit),
        executor_of(ops.WaitGroups, sync.wait_groups),
        executor_of(ops.InitBarriers, sync.init_barriers),
        executor_of(ops.RetireBarriers, sync.retire_barriers),
        executor_of(ops.Arrive, sync.arrive),
        executor_of(ops.WaitPhase, sync.wait_phase),
    ]
)
