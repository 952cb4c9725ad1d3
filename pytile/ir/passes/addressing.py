"""Settles how each access to global memory forms its address, on a target that has buffers."""

import attrs

from pytile.core.evaluation import substitute
from pytile.core.index import (
    Call,
    Index,
    Var,
    all_of,
    as_index,
    bounds,
    is_condition,
    linear,
    same,
    terms_of,
    variables,
)
from pytile.ir import ops
from pytile.ir.passes.vectorize import lane_dependent
from pytile.ir.values import Access, Register, Tensor, lane_variable, slot_variable
from pytile.ir.walk import map_ops, walk, written
from pytile.targets import Target

_MOST_ADDRESS_REGISTERS = 4  # for one access
# With a scalar offset, LLVM leaves out a wait state that gfx942 and gfx950 need after a store of over 8 bytes.
# It also merges stores of whole words into such a one.
_LEAST_MERGED_STORE_BYTES = 4


def _fits_a_buffer(access: Access) -> bool:
    memory = access.memory
    return isinstance(memory, Tensor) and not memory.wide and not memory.reversed and access.form == "vector"


def _scalar_part(access: Access, per_lane: set[Var]) -> Index:
    """The terms of the offset that are best left to the instruction, which adds a scalar for nothing."""
    slot = slot_variable(access.count)
    uniform = [(term, k) for term, k in terms_of(access.offset)[0] if per_lane.isdisjoint(term.variables)]
    if access.count <= _MOST_ADDRESS_REGISTERS:
        # Each vector keeps its address in a register, and the innermost loop's step, which sorts last, is scalar.
        chosen = [(term, k) for term, k in uniform if slot not in term.variables][-1:]
    else:
        # The vectors share one register, and the distances between them are scalar.
        chosen = [(term, k) for term, k in uniform if slot in term.variables]
    scalar: Index = linear(chosen)
    if bounds(scalar)[0] < 0 or bounds(access.offset - scalar)[0] < 0:  # the hardware takes both as unsigned
        return 0
    return scalar


def _conditions(mask: Index) -> list[Index]:
    """They must all hold."""
    if isinstance(mask, Call) and mask.name == "&" and all(map(is_condition, mask.args)):
        return [condition for part in mask.args for condition in _conditions(part)]
    return [mask]


def _changed_by_loops(body: tuple[ops.Op, ...]) -> dict[ops.Op, set[Var | Register]]:
    """For each load and copy in a loop, what the innermost loop gives a value."""
    found: dict[ops.Op, set[Var | Register]] = {}
    for loop in walk(body):  # outer ones come first
        if isinstance(loop, ops.For):
            changed = {value for op in walk([loop]) for value in written(op)}
            found |= {op: changed for op in walk(loop.body) if isinstance(op, ops.Load | ops.AsyncCopy)}
    return found


def _masked_in_a_loop(access: Access, changed: set[Var | Register], per_lane: set[Var]) -> Access:
    """If the loop changes only the scalar offset and a part of the mask, each vector's address is masked by the other
    part once, before the loop. A round then has one instruction for each vector, and not three.
    """
    scalar = _scalar_part(access, per_lane)
    if same(scalar, 0) or not changed.isdisjoint(variables(access.offset - scalar)):
        return access
    steady: list[Index] = []
    changing: list[Index] = []
    for condition in _conditions(access.mask):
        (steady if changed.isdisjoint(variables(condition)) else changing).append(condition)
    parts = tuple(as_index(all_of(conditions), "a mask") for conditions in (steady, changing))
    return attrs.evolve(access, scalar_offset=scalar, mask_parts=parts)


def _stepped_by_a_scalar(access: Access, changed: set[Var | Register], per_lane: set[Var]) -> Access | None:
    """If the loop changes only a scalar part of the offset, and not the mask, a round computes no address at all."""
    stepping = [(term, k) for term, k in terms_of(access.offset)[0] if not changed.isdisjoint(term.variables)]
    scalar: Index = linear(stepping)
    is_scalar = (per_lane | {slot_variable(access.count)}).isdisjoint(variables(scalar))
    if not stepping or not is_scalar or not changed.isdisjoint(variables(access.mask)):
        return None
    if bounds(scalar)[0] < 0 or bounds(access.offset - scalar)[0] < 0:
        return None
    return attrs.evolve(access, scalar_offset=scalar, mask_parts=() if same(access.mask, 1) else (access.mask, 1))


def use_buffers(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    if not target.has("buffer"):
        return body
    lane = lane_variable(target.warp_size)
    per_lane = lane_dependent(body, lane)
    changed_around = _changed_by_loops(body)

    def settle(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.AsyncCopy):
            lane_zero = substitute(op.destination.offset, {lane: 0})
            source = attrs.evolve(op.source, buffered=True)
            stepped = _stepped_by_a_scalar(source, changed_around.get(op, set()), per_lane)
            return attrs.evolve(op, source=stepped or source, warp_destination=lane_zero)
        if not isinstance(op, ops.Load | ops.Store) or not _fits_a_buffer(op.access):
            return op
        if isinstance(op, ops.Store) and op.combine != "set":  # atomics take a pointer
            return op
        access = attrs.evolve(op.access, buffered=True)
        is_merged_store = isinstance(op, ops.Store) and access.vector_bytes >= _LEAST_MERGED_STORE_BYTES
        if same(access.mask, 1) and not is_merged_store:
            access = attrs.evolve(access, scalar_offset=_scalar_part(access, per_lane))
        elif stepped := _stepped_by_a_scalar(access, changed_around.get(op, set()), per_lane):
            access = stepped
        elif op in changed_around and not op.origin.is_built_in:  # whose registers are budgeted for the plain form
            access = _masked_in_a_loop(access, changed_around[op], per_lane)
        return attrs.evolve(op, access=access)

    return map_ops(body, settle)
