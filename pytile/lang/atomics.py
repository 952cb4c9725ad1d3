"""Atomic updates that tell what the memory held before."""

import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import Evaluated, Expr, Var, variables
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import lane_variable, warp_variable
from pytile.lang.control import conditions_here, lane_id
from pytile.lang.exchange import shuffled, through_lds
from pytile.lang.gather import Coordinate, Place, access_by, values_to_store
from pytile.lang.registers import distribution_of, register_of, view_as
from pytile.lang.tile import Tile, Value, select, with_dtype
from pytile.lang.trace import emit, kernel
from pytile.lang.window import require_atomic, stored_once
from pytile.layout.distribution import Digit, TileDistribution, count_of, digits_of

_OPS = {"set": "atomic_exchange"} | {name: op for op in ops.ATOMICS for name in (op, op.removeprefix("atomic_"))}


def _thread_variables() -> tuple[Var, Var]:
    return warp_variable(kernel().warps), lane_variable(kernel().target.warp_size)


def _may_be_running() -> np.ndarray:
    """For each [warp, lane], whether the branches and exits on thread numbers let it reach this line."""
    warp, lane = _thread_variables()
    numbers: dict[Var, Evaluated] = dict(zip((warp, lane), np.indices((warp.hi + 1, lane.hi + 1))))
    running = np.ones((warp.hi + 1, lane.hi + 1), bool)
    for condition in conditions_here():
        if variables(condition) <= {warp, lane}:
            running &= evaluate(condition, numbers) != 0
    return running


def _holders(values: Tile, indices: tuple[Coordinate, ...]) -> TileDistribution:
    """A distribution in which the threads that make one update between them hold copies.

    Where a branch lets in only one warp, or one lane of each, those make updates of their own. So does each warp or
    thread whose number is in the coordinates of a single element.
    """
    warp, lane = _thread_variables()
    running = _may_be_running()
    are_lanes_apart = running.sum(1).max() <= 1
    are_warps_apart = running.any(1).sum() <= 1 or are_lanes_apart
    source = values.distribution
    if source is None:
        source = TileDistribution((1,), [Digit(warp.hi + 1)], [Digit(lane.hi + 1)], [])
        named = {variable for index in indices if isinstance(index, Expr) for variable in index.variables}
        are_warps_apart |= warp in named or lane in named
        are_lanes_apart |= lane in named

    # Each digit that tells no copies apart any more gets an axis of its own.
    lengths = list(source.lengths)
    warps, lanes, slots = map(list, digits_of(source))
    for digits, are_apart in ((warps, are_warps_apart), (lanes, are_lanes_apart)):
        for at, digit in enumerate(digits):
            if are_apart and digit.axis is None:
                digits[at] = Digit(digit.size, len(lengths), 1)
                lengths.append(digit.size)
    return TileDistribution(lengths, warps, lanes, slots)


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
    values = values_to_store("lang.fetch_update", destination, tile, indices)
    holders = _holders(values, indices)
    access = stored_once(access_by(destination, indices, values.distribution, masks_lds=True), holders)
    require_atomic(_OPS[op], access.memory)
    given = register_of(with_dtype(values, destination.dtype))
    old = Tile(destination.dtype, holders, "old")
    emit(ops.Atomic, given, access, _OPS[op], register_of(old), order, holders)
    return view_as(_from_first_copy(old), values.distribution)
