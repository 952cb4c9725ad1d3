"""Comments that tell a reader how a kernel is launched, and what it takes on trust.

They say only what follows from the code below them. Binaries are cached by their source, and kinds of arguments that
differ in a promise which the code does not use must go on sharing one. So no `Var.multiple` or `Limit` is printed.
"""

from pytile.codegen.layout import comment_lines
from pytile.codegen.names import Names
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import Tensor
from pytile.ir.walk import walk
from pytile.targets import Target

UNITS_AND_PROMISES = (
    "Sizes and strides count elements; the offsets that loads and stores take count bytes. A stride that is no "
    "parameter is built in, or unused.",
    "The host checks each call: alignment, the multiples that spare a mask, limits on sizes and on the grid, and that "
    "an array spans under 1 GiB unless the kernel was made for more. plan.export writes a launcher with the exact "
    "checks.",
)


def _widest_accesses(launch: Launch) -> dict[Tensor, int]:
    """In bytes, through each pointer."""
    widest: dict[Tensor, int] = {}
    for op in walk(launch.body):
        if not isinstance(op, ops.Load | ops.Store | ops.AsyncCopy):
            continue
        access = op.source if isinstance(op, ops.AsyncCopy) else op.access
        if isinstance(access.memory, Tensor):
            for tensor in access.memory.among or (access.memory,):
                widest[tensor] = max(access.vector_bytes, widest.get(tensor, 0))
    return widest


def launch_contract(launch: Launch, target: Target, names: Names) -> list[str]:
    """The lines above a kernel, whose parameters have their `names` already."""
    threads = launch.warps * target.warp_size
    block = f"A block has {threads} threads along x, in warps of {target.warp_size}"
    clusters = (
        f" Clusters have {launch.cluster} blocks along {'xyz'[launch.cluster_axis]}." if launch.cluster > 1 else ""
    )
    lines = comment_lines(f"{block}, and {launch.lds_bytes} bytes of dynamic LDS.{clusters}")

    widest = _widest_accesses(launch)
    pointers: dict[int, list[str]] = {}
    for parameter in launch.parameters:
        if isinstance(parameter, Tensor) and widest.get(parameter, 0) > parameter.dtype.itemsize:
            pointers.setdefault(widest[parameter], []).append(names.of(parameter))
    for nbytes, listed in sorted(pointers.items()):
        lines += comment_lines(
            f"Vectors of {nbytes} bytes go through {', '.join(listed)}: the address, and the strides and lengths that "
            f"place those vectors, are promised to be multiples of {nbytes} bytes."
        )
    return lines
