"""Copies ops, for a pass that wants them twice."""

from collections.abc import Mapping, Sequence

import attrs

from pytile.core.index import Index, Var
from pytile.ir import ops
from pytile.ir.values import Node, Register
from pytile.ir.walk import N, map_ops, operand_fields, replace_variables, walk


def _with_registers(node: N, copies: Mapping[Register, Register]) -> N:
    def visit(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(visit, value))
        if isinstance(value, Register):
            return copies.get(value, value)
        return _with_registers(value, copies) if isinstance(value, Node) else value

    return attrs.evolve(node, **{name: visit(getattr(node, name)) for name in operand_fields(type(node))})


def duplicate(body: Sequence[ops.Op]) -> tuple[ops.Op, ...]:
    """New ops, in which the variables and registers that they define are new too."""
    variables: dict[Var, Index] = {}
    registers: dict[Register, Register] = {}
    for op in walk(body):
        if isinstance(op, ops.Let | ops.ReadIndex | ops.For):
            old = op.variable
            variables[old] = Var(old.name, old.lo, old.hi, old.multiple)
        elif isinstance(op, ops.Declare):
            registers[op.register] = attrs.evolve(op.register)
        elif isinstance(op, ops.Compute):
            registers |= {register: attrs.evolve(register) for register in op.temporaries}
    return map_ops(body, lambda op: _with_registers(replace_variables(op, variables), registers))
