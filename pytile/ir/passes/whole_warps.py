"""Finds the ops in which one lane may do another's work."""

from collections.abc import Callable, Iterable, Iterator

import attrs

from pytile.core.index import Var
from pytile.ir import ops
from pytile.ir.passes.vectorize import lane_dependent
from pytile.ir.walk import steering


def map_in_whole_warps(
    body: tuple[ops.Op, ...], lane: Var, change: Callable[[ops.Op], Iterable[ops.Op]]
) -> tuple[ops.Op, ...]:
    """Changes each op that all of a warp's lanes run, if its indices can be worked out for any lane."""
    per_lane = lane_dependent(body, lane)
    opaque = per_lane - {lane}  # another lane's value of these cannot be worked out

    def visit(block: Iterable[ops.Op]) -> Iterator[ops.Op]:
        for op in block:
            if isinstance(op, ops.Block) and per_lane.isdisjoint(steering(op)):
                yield attrs.evolve(op, body=tuple(visit(op.body)))
            elif opaque.isdisjoint(steering(op)):
                yield from change(op)
            else:
                yield op

    return tuple(visit(body))
