"""Everything that is decided after tracing. The simulator and the code generator both get the result."""

import attrs

from pytile.ir.passes.barriers import drop_repeated_warp_barriers, order_global_memory
from pytile.ir.passes.fences import fence_refills
from pytile.ir.passes.fuse import fuse_computes
from pytile.ir.passes.narrowing import narrow_indices
from pytile.ir.passes.overflow import overflow_limits
from pytile.ir.passes.sharing import name_shared_parts
from pytile.ir.passes.variables import forward_variables
from pytile.ir.passes.vectorize import vectorize
from pytile.ir.program import Launch, Program
from pytile.ir.verify import parameters, verify


def lower(program: Program) -> Program:
    def lower_launch(at: int, launch: Launch) -> Launch:
        verify(launch, program.target.warp_size, program.host_variables)
        body = vectorize(narrow_indices(forward_variables(name_shared_parts(launch.body))), program.target)
        body = fence_refills(drop_repeated_warp_barriers(fuse_computes(body)))
        launch = attrs.evolve(launch, body=order_global_memory(body, program.target))
        if program.target.has("tma"):  # Hopper brought both
            launch = attrs.evolve(launch, starts_early=at > 0, lets_next_start=at + 1 < len(program.launches))
        return attrs.evolve(launch, parameters=parameters(launch, program.host_variables))

    launches = tuple(lower_launch(*pair) for pair in enumerate(program.launches))
    limits = [limit for launch in launches for limit in overflow_limits(launch, program.host_variables)]
    return attrs.evolve(program, launches=launches, limits=(*program.limits, *limits))
