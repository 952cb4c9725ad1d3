"""RDNA4 loads a matrix's columns from global memory that holds its rows.

Each 16 lanes load a box of 8 rows and 16 columns. A lane names half a row, and lane c receives column c:

    16 bits   columns 0-7   8-15         8 bits    columns 0-7   8-15
    row 0     lane 0        lane 8       row 0     lane 0        lane 4
    row 1     lane 1        lane 9       row 1     lane 1        lane 5
    ...                                  row 4     lane 8        lane 12
"""

import math

import attrs

from pytile.core.evaluation import substitute
from pytile.core.index import Index, Var, multiple_of, variables
from pytile.ir import ops
from pytile.ir.passes.whole_warps import map_in_whole_warps
from pytile.ir.values import Access, Tensor, counted, lane_variable, slot_variable
from pytile.targets import Target

_LANES = 32
_RUN = 8  # the elements that a lane names, and those that it receives


def _transposed(access: Access) -> Access | None:
    """None unless each eight lanes want neighbours in memory, all of them inside the array or all outside."""
    memory, itemsize = access.memory, access.memory.dtype.itemsize
    # An element is fetched by another lane than its own, which must not upset the order of a thread's loads and stores.
    if not isinstance(memory, Tensor) or memory.role != "input" or access.may_be_output:
        return None
    if itemsize > 2 or access.width > 1 or access.count % _RUN or memory.alignment % (_RUN * itemsize):
        return None
    lane, count = lane_variable(_LANES), access.count // _RUN
    box, half, column, row = (
        Var(name, 0, size - 1, age=math.inf)
        for name, size in (("box", 2), ("half", 2), ("column", _RUN), ("row", _RUN))
    )
    digits = {
        lane: 2 * _RUN * box + _RUN * half + column,
        slot_variable(access.count): _RUN * counted(slot_variable(count)) + row,
    }
    start, mask = substitute(access.offset, digits) - column, substitute(access.mask, digits)
    if column in variables(start) | variables(mask) or multiple_of(start) % _RUN:
        return None
    named: dict[Var, Index] = {box: lane // 16, half: lane // 8 % 2, row: lane % 8}
    if itemsize == 1:
        named |= {half: lane // 4 % 2, row: lane // 8 % 2 * 4 + lane % 4}
    offset, mask = substitute(start, named), substitute(mask, named)
    return attrs.evolve(access, offset=offset, mask=mask, count=count, width=_RUN, form="transposed_global", limit="")


def transpose_loads(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    """Of those that `vectorize` left with single elements. The instruction has no form that streams."""
    if not target.has("transposed_loads"):
        return body

    def transposed(op: ops.Op) -> list[ops.Op]:
        if not isinstance(op, ops.Load) or op.streaming:
            return [op]
        return [attrs.evolve(op, access=_transposed(op.access) or op.access)]

    return map_in_whole_warps(body, lane_variable(target.warp_size), transposed)
