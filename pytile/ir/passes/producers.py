"""Lets a pass fold an elementwise op into the next one, if nothing else uses its result."""

from collections import Counter
from collections.abc import Callable

import attrs

from pytile.core.index import same
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Register, Slot, counted, slot_variable
from pytile.ir.walk import map_bodies, mentioned, walk


def _fills_its_result(op: ops.Compute) -> bool:
    result = op.steps[0].result
    return result.register.slots == op.count and same(result.index, counted(slot_variable(op.count)))


def fold_producers(body: tuple[ops.Op, ...], fold: Callable[[ops.Compute, Step], Step | None]) -> tuple[ops.Op, ...]:
    """`fold` gets an op of one step, and the step after it. It may return one that does the work of both."""
    users = Counter(value for op in walk(body) if not isinstance(op, ops.Declare) for value in mentioned(op))
    gone: set[Register] = set()

    def folded(producer: ops.Op, op: ops.Op) -> ops.Op | None:
        if not (isinstance(producer, ops.Compute) and isinstance(op, ops.Compute)):
            return None
        if len(producer.steps) != 1 or len(op.steps) != 1 or not _fills_its_result(producer):
            return None
        (first,), (second,) = producer.steps, op.steps
        between = first.result.register
        sources = {operand.register for operand in first.operands if isinstance(operand, Slot)}
        if users[between] != 2 or not sources.isdisjoint({between, second.result.register}):
            return None
        if second.result.register is between or between not in mentioned(op) or not (step := fold(producer, second)):
            return None
        gone.add(between)
        return attrs.evolve(op, steps=(step,))

    def fold_all(block: list[ops.Op]) -> list[ops.Op]:
        kept: list[ops.Op] = []
        last = None  # where the newest op that is no declaration stands in `kept`
        for op in block:
            if last is not None and (both := folded(kept[last], op)):
                del kept[last]
                op = both
            if not isinstance(op, ops.Declare):
                last = len(kept)
            kept.append(op)
        return kept

    def drop_declarations(block: list[ops.Op]) -> list[ops.Op]:
        return [op for op in block if not (isinstance(op, ops.Declare) and op.register in gone)]

    return map_bodies(map_bodies(body, fold_all), drop_declarations)
