"""Lets neighbouring blocks of a pipelined loop share a window: each fetches half, and TMA delivers it to both.

With small tiles, L2 cannot feed the matrix units, and this takes a quarter off its traffic. The launch becomes one of
clusters of two along y. Where the grid is odd it gains blocks that do nothing, and their partners fetch both halves.

Pairs along x measured slower than none on an H100. Blocks start in the order of x, so the many that run together
already ask for the same window at the same time.
"""

import contextlib
from collections.abc import Iterable, Iterator

from pytile.core.index import Index, Var, variables
from pytile.ir import ops
from pytile.ir.walk import walk
from pytile.lang.control import block_id, grid_size, let, when
from pytile.lang.sync import block_sync_lds, cluster_sync
from pytile.lang.trace import kernel


def is_alike_along_y(indices: Iterable[Index], step: Var | None = None) -> bool:
    """Whether they are made of nothing but sizes, integer arguments, the step, and the block's x and z."""
    trace = kernel()
    alike = {*trace.host_variables, trace.block_ids[0], trace.block_ids[2], step}
    for scope in trace.scopes:
        for op in scope.body:
            if isinstance(op, ops.Let) and not op.mutable and variables(op.value) <= alike:
                alike.add(op.variable)
    return all(variables(index) <= alike for index in indices)


def can_pair(count: Index) -> bool:
    """Both blocks must reach the loop, and take the same steps."""
    trace = kernel()
    is_surely_odd = isinstance(trace.grid[1], int) and trace.grid[1] % 2 == 1
    return (
        trace.target.has("wgmma")  # later GPUs are slow at it
        and trace.cluster == 1
        and len(trace.scopes) == 1
        and not is_surely_odd
        and not any(isinstance(op, ops.Exit | ops.While) for op in walk(trace.scopes[0].body))
        and is_alike_along_y([count])
    )


class Pair:
    """This block and its neighbour."""

    def __init__(self) -> None:
        kernel().pairs_blocks = True
        self.rank = block_id(1) % 2
        self.has_partner = let("has_partner", block_id(1) - self.rank + 1 < grid_size(1))

    @contextlib.contextmanager
    def as_cluster(self) -> Iterator[None]:
        """The user's own ops still see a block that is alone."""
        kernel().cluster = 2
        yield
        kernel().cluster = 1

    def sync(self) -> None:
        with when(self.has_partner), self.as_cluster():
            cluster_sync()
        with when(self.has_partner == 0):
            block_sync_lds()
