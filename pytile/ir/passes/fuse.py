"""Joins runs of elementwise ops into one loop, whose intermediate tiles become scalars."""

from collections import Counter
from collections.abc import Iterator

import attrs

from pytile.core.index import same
from pytile.ir import ops
from pytile.ir.values import Register, Slot, counted, slot_variable
from pytile.ir.walk import map_bodies, operands, walk


def _slots(op: ops.Compute) -> list[Slot]:
    return [x for step in op.steps for x in (step.result, *step.operands) if isinstance(x, Slot)]


def _in_order(slot: Slot, count: int) -> bool:
    return slot.register.slots == count and same(slot.index, counted(slot_variable(count)))


def _is_packed(op: ops.Compute) -> bool:
    """Results narrower than a word keep a loop of their own, in which they can be made in pairs."""
    result = op.steps[0].result.register.dtype
    return result.itemsize < 4 and result.kind != "b"


def _join(body: list[ops.Op]) -> Iterator[ops.Op]:
    run: list[ops.Compute] = []
    written: set[Register] = set()
    shuffled: set[Register] = set()

    def flush() -> Iterator[ops.Op]:
        if run:
            yield attrs.evolve(run[0], steps=tuple(step for op in run for step in op.steps))
        run.clear()
        written.clear()
        shuffled.clear()

    for op in body:
        if isinstance(op, ops.Compute) and not _is_packed(op):
            writes = {step.result.register for step in op.steps}
            out_of_order = {slot.register for slot in _slots(op) if not _in_order(slot, op.count)}
            # In one loop, an element that is used out of order could be seen before or after its update.
            if run and (
                op.count != run[0].count
                or out_of_order & written
                or writes & shuffled
                or (written & shuffled & {slot.register for slot in _slots(op)})
            ):
                yield from flush()
            run.append(op)
            written |= writes
            shuffled |= out_of_order
            continue
        if not isinstance(op, ops.Declare):
            yield from flush()
        yield op
    yield from flush()


def fuse_computes(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    body = map_bodies(body, _join)
    users = Counter(
        register
        for op in walk(body)
        if not isinstance(op, ops.Declare)
        for register in {value for value in operands(op) if isinstance(value, Register)}
    )

    def temporaries(op: ops.Compute, declared: set[Register]) -> tuple[Register, ...]:
        results = Counter(step.result.register for step in op.steps)
        unfit = {slot.register for slot in _slots(op) if not _in_order(slot, op.count)}
        made: set[Register] = set()
        for step in op.steps:
            unfit |= {x.register for x in step.operands if isinstance(x, Slot)} - made
            made.add(step.result.register)
        return tuple(r for r, n in results.items() if n == 1 and users[r] == 1 and r in declared and r not in unfit)

    def localise(block: list[ops.Op]) -> list[ops.Op]:
        declared = {op.register for op in block if isinstance(op, ops.Declare)}
        block = [
            attrs.evolve(op, temporaries=temporaries(op, declared))
            if isinstance(op, ops.Compute) and not _is_packed(op)
            else op
            for op in block
        ]
        gone = {register for op in block if isinstance(op, ops.Compute) for register in op.temporaries}
        return [op for op in block if not (isinstance(op, ops.Declare) and op.register in gone)]

    return map_bodies(body, localise)
