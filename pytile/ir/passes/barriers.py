"""Parts that are written apart each order their own LDS accesses; side by side, one warp barrier may serve both."""

from collections.abc import Iterator

from pytile.ir import ops
from pytile.ir.values import LdsBuffer
from pytile.ir.walk import map_bodies, walk


def _needs_ordering(op: ops.Op) -> bool:
    if isinstance(op, ops.Load | ops.Store):
        return isinstance(op.access.memory, LdsBuffer)
    return isinstance(op, ops.WaitGroups | ops.WaitPhase | ops.Fence | ops.InitBarriers | ops.AsyncCopy)


def drop_repeated_warp_barriers(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    def drop(block: list[ops.Op]) -> Iterator[ops.Op]:
        joined = False
        for op in block:
            if not (joined and isinstance(op, ops.Barrier) and op.scope == "warp"):
                yield op
            joined = isinstance(op, ops.Barrier) or (joined and not any(map(_needs_ordering, walk([op]))))

    return map_bodies(body, drop)
