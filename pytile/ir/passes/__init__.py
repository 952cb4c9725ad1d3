"""Everything that is decided after tracing. The simulator and the code generator both get the result."""

import attrs

from pytile.ir.passes.accumulators import pin_accumulators
from pytile.ir.passes.addressing import use_buffers
from pytile.ir.passes.atomics import pair_atomic_adds
from pytile.ir.passes.barriers import drop_repeated_warp_barriers, order_global_memory
from pytile.ir.passes.branches import keep_branches
from pytile.ir.passes.coordinates import forward_coordinates
from pytile.ir.passes.exits import branch_round_exits
from pytile.ir.passes.extremes import join_extremes
from pytile.ir.passes.fences import fence_refills
from pytile.ir.passes.fuse import fuse_computes
from pytile.ir.passes.held_operands import refresh_held_operands
from pytile.ir.passes.loads_ahead import load_ahead
from pytile.ir.passes.narrowing import narrow_indices
from pytile.ir.passes.overflow import overflow_limits
from pytile.ir.passes.quads import widen_stores_by_quads
from pytile.ir.passes.repeats import load_repeats_once
from pytile.ir.passes.roles import settle_roles
from pytile.ir.passes.sharing import name_shared_parts
from pytile.ir.passes.transposed_loads import transpose_loads
from pytile.ir.passes.variables import forward_variables
from pytile.ir.passes.vectorize import vectorize
from pytile.ir.passes.waits import count_waits
from pytile.ir.passes.widening import widen_directly
from pytile.ir.program import Launch, Program
from pytile.ir.verify import parameters, verify


def _lowered(launch: Launch, program: Program) -> Launch:
    target = program.target
    verify(launch, target.warp_size, program.host_variables)

    # What the ops compute.
    body = name_shared_parts(launch.body)
    body = forward_variables(body)
    body = forward_coordinates(body)
    body = load_repeats_once(body)
    body = narrow_indices(body)
    body = branch_round_exits(body)
    body = widen_stores_by_quads(body, target)
    body = vectorize(body, target)
    body = transpose_loads(body, target)
    body = pair_atomic_adds(body, target)
    body = widen_directly(body, target)
    body = join_extremes(body, target)
    body = fuse_computes(body)
    body = load_ahead(body, target)

    # What orders them.
    body = drop_repeated_warp_barriers(body)
    body = fence_refills(body)
    body = order_global_memory(body, target)

    # What the target's instructions are given.
    body = use_buffers(body, target)
    body = count_waits(body, target)
    body = keep_branches(body)
    body = refresh_held_operands(body)
    body = pin_accumulators(body, target.registers_per_thread(launch.warps * launch.blocks_per_cu))
    body = settle_roles(attrs.evolve(launch, body=body), target)

    launch = attrs.evolve(launch, body=body)
    return attrs.evolve(launch, parameters=parameters(launch, program.host_variables))


def lower(program: Program) -> Program:
    launches = [_lowered(launch, program) for launch in program.launches]
    if program.target.has("tma"):  # Hopper brought both
        launches = [
            attrs.evolve(launch, starts_early=at > 0, lets_next_start=at + 1 < len(launches))
            for at, launch in enumerate(launches)
        ]
    limits = [limit for launch in launches for limit in overflow_limits(launch, program.host_variables)]
    return attrs.evolve(program, launches=tuple(launches), limits=(*program.limits, *limits))
