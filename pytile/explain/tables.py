"""Indices as arrays over the sample's [block, round, warp, lane, slot]."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from pytile.core.evaluation import FUNCTIONS, parts_of
from pytile.core.index import Call, Expr, Index, Var, terms_of
from pytile.ir.values import is_slot_variable

Table: TypeAlias = np.ndarray
BLOCK, ROUND, WARP, LANE, SLOT = AXES = range(5)


def along(axis: int, values: Iterable[int]) -> Table:
    return np.fromiter(values, np.int64).reshape([-1 if each == axis else 1 for each in AXES])


def narrowest(table: Table) -> Table:
    """With a length of 1 along the warps, and along the lanes, if they agree."""
    for axis in (WARP, LANE):
        if (table == (first := table.take([0], axis))).all():
            table = first
    return table


def in_slots(table: Table, slots: Table) -> Table:
    """Picks from a table of each thread's slots."""
    return table[..., slots.ravel() % table.shape[SLOT]]


def tabulate(index: Index, values: Mapping[Var, Table]) -> Table:
    """A slot variable takes all its values."""
    if not isinstance(index, Expr):
        return along(SLOT, [index])
    known: dict[Expr, Table] = {}
    for part in parts_of(index):
        if isinstance(part, Var):
            known[part] = along(SLOT, range(part.hi + 1)) if is_slot_variable(part) else values[part]
        elif isinstance(part, Call):
            operands = [known[arg] if isinstance(arg, Expr) else along(SLOT, [arg]) for arg in part.args]
            known[part] = np.asarray(in_slots(*operands) if part.name == "element" else FUNCTIONS[part.name](*operands))
        else:
            terms, constant = terms_of(part)
            known[part] = sum((known[term] * factor for term, factor in terms), along(SLOT, [constant]))
    return known[index]
