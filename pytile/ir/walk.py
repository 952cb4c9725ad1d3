"""Generic traversal, so that passes name only the ops they care about."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import attrs

from pytile.core.evaluation import substitute
from pytile.core.index import Expr, Index, Var
from pytile.ir import ops
from pytile.ir.ops import Block, Op
from pytile.ir.values import Bounds, LdsBuffer, Node, Register, Tensor, TensorMap

N = TypeVar("N", bound=Node)


_FIELDS: dict[type[Node], tuple[str, ...]] = {}
_OPERANDS: weakref.WeakKeyDictionary[Node, Sequence[object]] = weakref.WeakKeyDictionary()  # each pass asks anew


def operand_fields(kind: type[Node]) -> tuple[str, ...]:
    if kind not in _FIELDS:
        _FIELDS[kind] = tuple(field.name for field in attrs.fields(kind) if field.name not in ("origin", "body"))
    return _FIELDS[kind]


def operands(node: Node) -> Sequence[object]:
    """Everything that the op itself refers to; its body and its `Bounds` are left out."""
    if (known := _OPERANDS.get(node)) is not None:
        return known
    found: list[object] = []

    def visit(value: object) -> None:
        if isinstance(value, Bounds):
            return
        if isinstance(value, Node):
            for name in operand_fields(type(value)):
                visit(getattr(value, name))
        elif type(value) is tuple:
            for item in value:
                visit(item)
        else:
            found.append(value)

    visit(node)
    _OPERANDS[node] = found
    return found


def map_expressions(node: N, change: Callable[[Expr], Index]) -> N:
    """Applies `change` to each index that the op itself refers to. What does not change stays the same object."""

    def visit(value: object) -> object:
        if isinstance(value, Expr):
            return change(value)
        if type(value) is tuple:
            items = tuple(map(visit, value))
            return value if all(new is old for new, old in zip(items, value)) else items
        return map_expressions(value, change) if isinstance(value, Node) else value

    fields = {}
    for name in operand_fields(type(node)):
        old = getattr(node, name)
        new = visit(old)
        if new is not old:
            fields[name] = new
    return attrs.evolve(node, **fields) if fields else node


def replace_variables(node: N, values: Mapping[Var, Index]) -> N:
    return map_expressions(node, lambda x: substitute(x, values)) if values else node


def walk(body: Iterable[Op]) -> Iterator[Op]:
    for op in body:
        yield op
        if isinstance(op, Block):
            yield from walk(op.body)


def stored_tensors(body: Iterable[Op]) -> set[Tensor]:
    """The arrays that the ops may change."""
    found: set[Tensor] = set()
    for op in walk(body):
        if isinstance(op, ops.BulkStore):
            found.add(op.map.tensor)
        elif isinstance(op, ops.Store) and isinstance(op.access.memory, Tensor):
            found.update(op.access.memory.among or [op.access.memory])
    return found


def map_bodies(body: Iterable[Op], change: Callable[[list[Op]], Iterable[Op]]) -> tuple[Op, ...]:
    """Applies `change` to every list of ops, innermost first. A block whose body stays the same stays itself."""
    block = []
    for op in body:
        if isinstance(op, Block) and (inner := map_bodies(op.body, change)) != op.body:
            op = attrs.evolve(op, body=inner)
        block.append(op)
    return tuple(change(block))


def map_ops(body: Iterable[Op], change: Callable[[Op], Op]) -> tuple[Op, ...]:
    """Replaces each op by `change(op)`, a block after its body."""
    return map_bodies(body, lambda block: map(change, block))


def written(op: Op) -> set[Var | Register]:
    """The variables and registers that the op itself gives a value."""
    if isinstance(op, ops.Compute):
        return {step.result.register for step in op.steps}
    if isinstance(op, (ops.Declare, ops.Load)):
        return {op.register}
    if isinstance(op, (ops.Let, ops.Assign, ops.ReadIndex, ops.For)):
        return {op.variable}
    if isinstance(op, (ops.Mma, ops.Wgmma, ops.AddProducts)):
        return {op.accumulator}
    if isinstance(op, (ops.Shuffle, ops.TradeInQuads)):
        return {op.result}
    if isinstance(op, ops.Atomic) and op.old:
        return {op.old}
    return set()


def mentioned(op: Op) -> set[Var | Register]:
    """The variables and registers that the op itself names."""
    found: set[Var | Register] = set()
    for value in operands(op):
        if isinstance(value, Register):
            found.add(value)
        elif isinstance(value, Expr):
            found |= value.variables
    return found


def steering(op: Op) -> set[Var | Register]:
    """As `mentioned`, with the variables that decide when a `While` ends, which its body defines."""
    return mentioned(op) | mentioned(op.branch) if isinstance(op, ops.While) else mentioned(op)


def touched(op: Op) -> set[object]:
    """The registers, variables and memory that the op itself names."""
    found: set[object] = set(mentioned(op))
    for value in operands(op):
        memory = value.tensor if isinstance(value, TensorMap) else value
        if isinstance(memory, Tensor):
            found.update([memory, *memory.among])
        elif isinstance(memory, LdsBuffer):
            found.add(memory)
    return found


def changed(op: Op) -> set[object]:
    """Those of them that it gives a value."""
    found: set[object] = {*written(op), *stored_tensors([op])}
    if isinstance(op, ops.Store | ops.AsyncCopy | ops.BulkLoad):
        found |= {memory for memory in touched(op) if isinstance(memory, LdsBuffer)}
    if isinstance(op, ops.Choose):
        found.add(op.tensor)
    return found
