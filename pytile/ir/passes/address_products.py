"""Keeps a loop on RDNA from waiting for a load that it does not need.

Of an address `a * b + c`, LLVM makes a multiply-add of 64 bits, which also reads the register after that of c. If a
load is on its way to that register, the loop waits for it. LLVM leaves a product alone that has a second use, so this
gives it one.
"""

from collections.abc import Iterator

import attrs

from pytile.core.dtypes import I32
from pytile.core.evaluation import is_power_of_two
from pytile.core.index import Call, Expr, Var, terms_of, variables
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Access, Register, Slot, Tensor, slot_variable
from pytile.ir.walk import map_ops, walk, written


def _has_a_stride(term: Expr, factor: int) -> bool:
    """One that is known only at run time, or a variable's that is no shift."""
    if isinstance(term, Call):
        return term.name == "*"
    return not is_power_of_two(abs(factor))


def _changing_products(access: Access, changing: set[Var | Register], looked_up: set[Var]) -> Iterator[Expr]:
    """In bytes. Where the mask stays the same, the instruction adds them as a scalar, and there is no multiply-add."""
    memory = access.memory
    if not isinstance(memory, Tensor) or memory.wide or changing.isdisjoint(variables(access.mask)):
        return
    for term, factor in terms_of(access.offset)[0]:
        is_one_number = slot_variable(access.count) not in term.variables and looked_up.isdisjoint(term.variables)
        if is_one_number and _has_a_stride(term, factor) and not changing.isdisjoint(term.variables):
            product = term * (factor * memory.dtype.itemsize)
            assert isinstance(product, Expr)
            yield product


def _with_products_kept(loop: ops.Op) -> ops.Op:
    if not isinstance(loop, ops.For) or isinstance(loop, ops.While) or not loop.origin.is_built_in:
        return loop
    changing = {value for op in walk([loop]) for value in written(op)}
    looked_up = {op.variable for op in walk(loop.body) if isinstance(op, ops.ReadIndex)}
    body: list[ops.Op] = []
    for op in loop.body:
        for product in _changing_products(op.access, changing, looked_up) if isinstance(op, ops.Load) else ():
            register = Register("kept_product", I32, 1)
            step = Step(Slot(register, 0), "settle", (product,), op.origin)
            body += [ops.Declare(register, origin=op.origin), ops.Compute(1, (step,), origin=op.origin)]
        body.append(op)
    return attrs.evolve(loop, body=tuple(body))


def keep_address_products(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    return map_ops(body, _with_products_kept)
