"""gfx950 reads a matrix's columns from LDS that holds its rows.

Each 16 lanes read a box of 16 columns, and of as many rows as a lane's 8 bytes hold: 4 of 16 bits, or 8 of 8. The lanes
name the box's pieces of 8 bytes row after row, and lane c receives column c. For 16 bits:

    names     columns 0-3   4-7      8-11     12-15
    row 0     lane 0        lane 1   lane 2   lane 3
    row 1     lane 4        lane 5   ...
"""

import math

import attrs

from pytile.core.evaluation import substitute
from pytile.core.index import Index, Var, multiple_of, same, variables
from pytile.ir.values import Access, counted, lane_variable, slot_variable

_LANES, _BOX_COLUMNS, _PIECE_BYTES = 64, 16, 8


def as_transposed_read(access: Access) -> Access | None:
    """For an access whose every slot is still one element. None unless neighbouring lanes want neighbours in LDS."""
    itemsize = access.memory.dtype.itemsize
    run = _PIECE_BYTES // itemsize  # the elements of a piece, and the rows of a box
    if itemsize > 2 or access.count % run or not same(access.mask, 1):
        return None
    lane, pieces = lane_variable(_LANES), _BOX_COLUMNS // run
    box, piece, column, row = (
        Var(name, 0, size - 1, age=math.inf)
        for name, size in (("box", _LANES // _BOX_COLUMNS), ("piece", pieces), ("column", run), ("row", run))
    )
    vector = counted(slot_variable(access.count // run))
    digits = {lane: _BOX_COLUMNS * box + run * piece + column, slot_variable(access.count): run * vector + row}
    start = substitute(access.offset, digits) - column
    if column in variables(start) or multiple_of(start) % run or access.memory.alignment % _PIECE_BYTES:
        return None
    named: dict[Var, Index] = {box: lane // _BOX_COLUMNS, row: lane % _BOX_COLUMNS // pieces, piece: lane % pieces}
    form = f"transposed_b{8 * itemsize}"
    return attrs.evolve(access, offset=substitute(start, named), count=access.count // run, width=run, form=form)
