"""Arithmetic that AMD's compiler may not put off.

Before it schedules a loop, it may move arithmetic down to its last use, past any "sched_barrier", and keep all the
operands in registers until then.
"""

from pytile.core.dtypes import F32
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.registers import compute_step, own_element, register_of
from pytile.lang.tile import Tile, with_dtype
from pytile.lang.trace import emit, kernel


def add_scaled(total: Tile, sums: Tile, scale: Tile) -> None:
    """`total += sums * scale` in float32, for the sums of one block of a quantized product. The last two may broadcast.

    On AMD it is done where it stands, two elements to an instruction, so that `sums` can be overwritten at once.
    """
    if not all(isinstance(each, Tile) for each in (total, sums, scale)) or total.dtype != F32:
        refuse(f"lang.add_scaled takes three tiles, the first of float32, not {total!r}, {sums!r} and {scale!r}.")
    factors = [
        compute_step(Tile(F32, total.distribution), "copy", [own_element(with_dtype(each, F32), total.distribution)])
        for each in (sums, scale)
    ]
    if kernel().target.vendor == "amd":
        emit(ops.AddProducts, register_of(total), *map(register_of, factors))
    else:
        total += factors[0] * factors[1]


def compute_now(tile: Tile) -> None:
    """On AMD, for float32. Afterwards the compiler knows nothing of the tile's values."""
    assert tile.dtype == F32 and kernel().target.vendor == "amd"
    emit(ops.ComputeNow, register_of(tile))
