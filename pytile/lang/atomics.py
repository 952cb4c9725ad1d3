"""Atomic updates that tell what the memory held before."""

from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.control import lane_id
from pytile.lang.exchange import shuffled, through_lds
from pytile.lang.gather import Coordinate, Place, access_by, place_of, values_to_store
from pytile.lang.holders import holders_of, note_scalar
from pytile.lang.registers import distribution_of, register_of, view_as
from pytile.lang.tile import Tile, Value, select, with_dtype
from pytile.lang.trace import emit
from pytile.lang.window import require_atomic, stored_once
from pytile.layout.distribution import count_of, digits_of

_OPS = {"set": "atomic_exchange"} | {name: op for op in ops.ATOMICS for name in (op, op.removeprefix("atomic_"))}


def _from_first_copy(tile: Tile) -> Tile:
    """Each thread gets what the first of those that hold the same elements has."""
    warps, lanes, _ = digits_of(distribution_of(tile))
    if any(digit.axis is None for digit in warps):
        return through_lds(tile, distribution_of(tile))
    for at, digit in enumerate(lanes):
        for bit in range(digit.size.bit_length() - 1) if digit.axis is None else ():
            step = count_of(lanes[at + 1 :]) << bit
            tile = select(lane_id() // step % 2 == 0, tile, shuffled(tile, step))
    return tile


def fetch_update(
    destination: Place, tile: Value, *indices: Coordinate, op: str = "add", order: str = "relaxed"
) -> Tile:
    """Updates `destination[indices]` atomically, as `scatter` does, and returns what each element held just before.

    `op` is "add", "max", "min", "exchange", "and", "or" or "xor". The destination is an array or LDS; outside it,
    nothing changes and the old value is 0. The value and the coordinates broadcast, and each element of that shape is
    one update, however many threads hold it. Where warps hold copies, they learn the old value through barriers.

    `order` is "relaxed", "acquire", "release" or "acq_rel". What precedes a release also precedes what follows a later
    acquire of the same element, in any block. To release the stores of a whole block, put `block_sync_lds()` first.
    """
    if not isinstance(op, str) or op not in _OPS:
        short = (repr(name.removeprefix("atomic_")) for name in ops.ATOMICS)
        refuse(f"lang.fetch_update has op={op!r}; choose from {', '.join(short)}.")
    if order not in ops.ORDERS:
        refuse(f"lang.fetch_update has order={order!r}; choose from {', '.join(map(repr, ops.ORDERS))}.")
    values = values_to_store("lang.fetch_update", destination, tile, indices, _OPS[op])
    holders = holders_of(values.distribution, place_of(destination, indices), is_atomic=True, counts_warps=True)
    access = stored_once(access_by(destination, indices, values.distribution, masks_lds=True), holders)
    require_atomic(_OPS[op], access.memory)
    given = register_of(with_dtype(values, destination.dtype))
    old = Tile(destination.dtype, holders, "old")
    emit(ops.Atomic, given, access, _OPS[op], register_of(old), order, holders=holders)
    shared = _from_first_copy(old)
    if values.distribution is None:
        note_scalar(shared, holders)
    return view_as(shared, values.distribution)
