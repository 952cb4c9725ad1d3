"""Widens a store of NVIDIA's 16-bit accumulator layout, in which four lanes hold 4 bytes each of every 16.

Stored as they lie, those fill half of a 32-byte sector at a time, which costs a 4096-cubed product on an H100 an eighth
of its speed. So the four lanes of each quad first trade words, until each has 16 bytes that are neighbours.
"""

import attrs

from pytile.core.index import Index, Var, same
from pytile.ir import ops
from pytile.ir.passes.vectorize import widest
from pytile.ir.passes.whole_warps import map_in_whole_warps
from pytile.ir.values import Access, Register, Tensor, lane_variable, slot_variable
from pytile.ir.walk import replace_variables, walk
from pytile.targets import Target

_WIDTH = 8  # elements


def _traded(access: Access, lane: Var) -> Access | None:
    """The access after the trade, if that takes it from 4 bytes to 16."""
    holds_runs = access.memory.dtype.itemsize == 2 and access.count % ops.TradeInQuads.RUN == 0
    if not isinstance(access.memory, Tensor) or not holds_runs or widest(access)[0].vector_bytes != 4:
        return None
    slot = slot_variable(access.count)

    def after_trade(new_slot: Index) -> Access:
        return replace_variables(access, dict(zip((lane, slot), ops.TradeInQuads.source_of(lane, new_slot))))

    # The simplifier does not join a slot's digits again, so the elements of a vector are compared one by one.
    start = slot // _WIDTH * _WIDTH
    first = after_trade(start)
    for element in range(1, _WIDTH):
        other = after_trade(start + element)
        if not (same(other.offset - first.offset, element) and same(other.mask, first.mask)):
            return None
    traded = attrs.evolve(first, offset=first.offset + slot % _WIDTH, bounds=after_trade(slot).bounds)
    return traded if widest(traded)[0].width == _WIDTH else None


def widen_stores_by_quads(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    """pytile's own stores stay as they are: a chain of epilogue ops says by which way its result goes."""
    if target.vendor != "nvidia" or all(op.origin.is_built_in for op in walk(body) if isinstance(op, ops.Store)):
        return body
    lane = lane_variable(target.warp_size)

    def widened(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.Store) or op.combine != "set" or op.origin.is_built_in:
            return [op]
        access = _traded(op.access, lane)
        if access is None:
            return [op]
        traded = Register("traded", op.register.dtype, op.register.slots)
        # An element now has another lane, so barriers keep the store in order with its first lane's other accesses.
        return [
            ops.Declare(traded, origin=op.origin),
            ops.TradeInQuads(traded, op.register, origin=op.origin),
            ops.Barrier("warp", origin=op.origin),
            attrs.evolve(op, register=traded, access=access),
            ops.Barrier("warp", origin=op.origin),
        ]

    return map_in_whole_warps(body, lane, widened)
