"""Loads once what several of a thread's slots would each load.

`ids[rows]`, where `rows` are the coordinates of a whole tile, reads a few elements many times over. Compilers merge
such loads unless they are masked, as a user's gathers are.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from pytile.core.evaluation import substitute
from pytile.core.index import Index, Var, same, variables
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Access, Register, Slot, Tensor, counted, slot_variable
from pytile.ir.walk import map_bodies, replace_variables


class _Digit(NamedTuple):
    """Of a slot's number."""

    size: int
    stride: int


def _prime_digits(count: int) -> Iterator[_Digit]:
    """The fastest first. Distributions have their powers of two there."""
    stride = 1
    while stride < count:
        size = next(factor for factor in range(2, count + 1) if count // stride % factor == 0)
        yield _Digit(size, stride)
        stride *= size


def _digits_that_matter(access: Access) -> list[_Digit]:
    digits = {digit: Var("digit", 0, digit.size - 1, age=math.inf) for digit in _prime_digits(access.count)}
    slot: dict[Var, Index] = {slot_variable(access.count): sum(at * digit.stride for digit, at in digits.items())}
    used = variables(substitute(access.offset, slot)) | variables(substitute(access.mask, slot))
    found: list[_Digit] = []
    for digit in (digit for digit, at in digits.items() if at in used):
        if found and found[-1].size * found[-1].stride == digit.stride:
            found[-1] = _Digit(found[-1].size * digit.size, found[-1].stride)
        else:
            found.append(digit)
    return found


def _without_repeats(op: ops.Load) -> list[ops.Op]:
    slots, digits = op.access.count, _digits_that_matter(op.access)
    count = math.prod(digit.size for digit in digits)
    if count == slots:
        return [op]
    distinct = Register(op.register.name, op.register.dtype, count)
    of_all, of_distinct = counted(slot_variable(slots)), counted(slot_variable(count))
    first_holder: Index = 0
    source: Index = 0
    step = 1
    for size, stride in digits:
        first_holder += of_distinct // step % size * stride
        source += of_all // stride % size * step
        step *= size
    access = attrs.evolve(replace_variables(op.access, {slot_variable(slots): first_holder}), count=count)
    spread = Step(Slot(op.register, of_all), "copy", (Slot(distinct, source),), op.origin)
    return [
        ops.Declare(distinct, origin=op.origin),
        attrs.evolve(op, register=distinct, access=access),
        ops.Compute(slots, (spread,), origin=op.origin),
    ]


def _is_users_masked_load(op: ops.Load) -> bool:
    is_users = isinstance(op.access.memory, Tensor) and not op.origin.is_built_in
    return is_users and not same(op.access.mask, 1) and op.access.bounds is None


def load_repeats_once(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    def visit(block: list[ops.Op]) -> Iterator[ops.Op]:
        for op in block:
            if isinstance(op, ops.Load) and _is_users_masked_load(op):
                yield from _without_repeats(op)
            else:
                yield op

    return map_bodies(body, visit)
