"""Makes one step of a tree of maxima or minima, where the hardware's own instruction ignores NaN.

There a maximum of two takes three instructions, two of them for NaN. One of many takes a half for each number, and
another half to look for NaN.
"""

from collections.abc import Iterator

import attrs

from pytile.core.dtypes import F32
from pytile.core.evaluation import substitute
from pytile.ir import ops
from pytile.ir.passes.producers import fold_producers
from pytile.ir.steps import Step
from pytile.ir.values import Operand, Slot, slot_variable
from pytile.targets import Target

_OF_MANY = {"max": "max_of_many", "max_of_many": "max_of_many", "min": "min_of_many", "min_of_many": "min_of_many"}
_MOST_OPERANDS = 32  # beyond these little is saved, and the statement is hard to read


def _leaves(step: Step, producer: ops.Compute) -> Iterator[Operand]:
    (level,) = producer.steps
    for operand in step.operands:
        assert isinstance(operand, Slot)
        for leaf in level.operands:
            assert isinstance(leaf, Slot)
            yield Slot(leaf.register, substitute(leaf.index, {slot_variable(producer.count): operand.index}))


def _joined(producer: ops.Compute, step: Step) -> Step | None:
    (level,) = producer.steps
    below = level.result.register
    is_tree = (
        step.function in _OF_MANY
        and _OF_MANY.get(level.function) == _OF_MANY[step.function]
        and below.dtype == F32
        and below.slots == len(step.operands) * step.result.register.slots
        and all(isinstance(operand, Slot) and operand.register is below for operand in step.operands)
        and all(isinstance(leaf, Slot) for leaf in level.operands)
    )
    if not is_tree or len(step.operands) * len(level.operands) > _MOST_OPERANDS:
        return None
    return attrs.evolve(step, function=_OF_MANY[step.function], operands=tuple(_leaves(step, producer)))


def join_extremes(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    if target.vendor != "amd" or target.has("nan_maximum"):
        return body
    return fold_producers(body, _joined)
