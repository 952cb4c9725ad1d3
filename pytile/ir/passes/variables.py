"""Removes the mutable indices that no loop or branch changes, and finds what stays true of the others.

Every window's origin is such an index. If it starts at 0 and a loop moves it by 32, it is a multiple of 32 and never
negative, which is what keeps the loop's loads wide.
"""

import math
from collections.abc import Iterable, Iterator

import attrs

from pytile.core.evaluation import substitute
from pytile.core.index import Index, Var, bounds, multiple_of
from pytile.ir import ops
from pytile.ir.walk import replace_variables, walk

Facts = tuple[bool, int]  # never negative; a multiple of


def forward_variables(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    mutable = {op.variable for op in walk(body) if isinstance(op, ops.Let) and op.mutable}
    copies = {op.variable: op.value for op in walk(body) if isinstance(op, ops.Let) and op.value in mutable}
    carried = set(_assigned_from_inside(body)) & set(copies.values())

    def rewrite(block: Iterable[ops.Op], values: dict[Var, Index], whole: bool) -> Iterator[ops.Op]:
        for op in block:
            if isinstance(op, ops.Let | ops.Assign) and op.variable in mutable:
                value = substitute(op.value, values)
                if op.variable in carried:
                    positive, multiple = facts[op.variable]
                    facts[op.variable] = positive and bounds(value)[0] >= 0, math.gcd(multiple, multiple_of(value))
                    yield attrs.evolve(op, value=value)
                else:
                    values[op.variable] = value
            elif isinstance(op, ops.Let) and op.variable in copies:
                source = copies[op.variable]
                assert isinstance(source, Var)
                if source in carried:
                    positive, multiple = facts[source]
                    lo = 0 if positive else source.lo
                    values[op.variable] = copy = Var(
                        op.variable.name, lo, source.hi, multiple or 1 << 30, op.variable.order[0]
                    )
                    yield attrs.evolve(op, variable=copy)
                else:
                    values[op.variable] = values[source]
            elif isinstance(op, ops.Block):
                yield attrs.evolve(replace_variables(op, values), body=tuple(rewrite(op.body, values, whole)))
            elif whole:
                yield replace_variables(op, values)

    # Start from the best case, and weaken it until every assignment keeps it true.
    facts: dict[Var, Facts] = dict.fromkeys(carried, (True, 0))
    assumed: dict[Var, Facts] = {}
    while assumed != facts:
        assumed = dict(facts)
        list(rewrite(body, {}, whole=False))
    return tuple(rewrite(body, {}, whole=True))


def _assigned_from_inside(body: tuple[ops.Op, ...]) -> Iterator[Var]:
    own = {op.variable for op in body if isinstance(op, ops.Let)}
    for op in body:
        if isinstance(op, ops.Assign) and op.variable not in own:
            yield op.variable
        elif isinstance(op, ops.Block):
            yield from _assigned_from_inside(op.body)
