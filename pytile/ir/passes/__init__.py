"""Everything that is decided after tracing. The simulator and the code generator both get the result."""

import attrs

from pytile.ir.passes.barriers import drop_repeated_warp_barriers
from pytile.ir.passes.fuse import fuse_computes
from pytile.ir.passes.variables import forward_variables
from pytile.ir.passes.vectorize import vectorize
from pytile.ir.program import Launch, Program
from pytile.ir.verify import parameters, verify


def lower(program: Program) -> Program:
    def lower_launch(launch: Launch) -> Launch:
        verify(launch, program.target.warp_size, program.host_variables)
        body = vectorize(forward_variables(launch.body), program.target)
        launch = attrs.evolve(launch, body=drop_repeated_warp_barriers(fuse_computes(body)))
        return attrs.evolve(launch, parameters=parameters(launch, program.host_variables))

    return attrs.evolve(program, launches=tuple(map(lower_launch, program.launches)))
