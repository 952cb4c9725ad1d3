"""Finds, in the ops that a predicate has emitted, which values depend on its first arguments, its second, or both.

What depends on both becomes a formula. For `(q >= k) & (ids[q] == ids[k])` that is `and(le(k, q), eq(a, b))`, whose
terms are `q`, `k`, and the two loaded values `a` and `b`. How a term was computed does not matter.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from pytile.core.dtypes import I32, DType
from pytile.core.index import Expr, same
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Constant, Operand, Register, Slot, counted, slot_variable
from pytile.ir.walk import changed, steering, touched, walk
from pytile.lang.intervals import has_rule

Arguments: TypeAlias = frozenset[int]  # the positions of those that a value depends on


@attrs.frozen(eq=False)
class Term:
    """A run-time value that depends on one side at most."""

    dtype: DType
    is_second: bool


@attrs.frozen(eq=False)
class Opaque:
    """A value that depends on both sides, through something that has no rule."""

    dtype: DType


@attrs.frozen(eq=False)
class Application:
    """One of the IR's functions, which has a rule."""

    dtype: DType
    function: str
    operands: "tuple[Part, ...]"


Part: TypeAlias = Term | Constant | Opaque | Application


class Reading(NamedTuple):
    """Where a term can be found: in `operand`, just before the op at `position`."""

    position: int
    operand: Operand
    origin: Origin


def _is_in_order(slot: Slot, count: int) -> bool:
    """Whether an op over `count` slots goes through all of the register's, each in its turn."""
    return slot.register.slots == count and same(slot.index, counted(slot_variable(count)))


def _is_whole_value(slot: Slot, count: int) -> bool:
    return slot.register.slots == 1 or _is_in_order(slot, count)


def _is_constant(part: Part) -> bool:
    return isinstance(part, Constant) or (isinstance(part, Application) and all(map(_is_constant, part.operands)))


def _copied_operand(step: Step) -> Operand | None:
    """What the step passes on unchanged, if anything. `x ** 2` starts with `x * 1`."""
    last = step.operands[-1]
    is_times_one = step.function == "mul" and isinstance(last, Constant) and last.value == 1
    return step.operands[0] if step.function == "copy" or is_times_one else None


class Dependence:
    """Follows the ops in their order. `slots` are those of the arguments that are not scalars."""

    def __init__(self, first: Sequence[Register], second: Sequence[Register], slots: int) -> None:
        self._first_count = len(first)
        self._slots = slots
        # For registers, variables and memory.
        self._arguments: dict[object, Arguments] = {
            register: frozenset({position}) for position, register in enumerate([*first, *second])
        }
        self._held: dict[Register, Part] = {}
        self._indices: list[tuple[Expr, Part]] = []
        self._constants: dict[tuple[float, DType], Constant] = {}
        self._applications: dict[tuple[DType, str, tuple[Part, ...]], Application] = {}  # each after its operands
        self.readings: dict[Term, Reading] = {}

    def follow(self, op: ops.Op, position: int) -> None:
        if isinstance(op, ops.Compute) and len(op.steps) == 1 and _is_in_order(op.steps[0].result, op.count):
            self._follow_step(op.steps[0], op.count, position)
            return
        # In a loop, an op also depends on those that follow it.
        while self._spread(op, frozenset()):
            pass
        for inner in walk([op]):
            for name in changed(inner):
                if isinstance(name, Register):
                    self._held.pop(name, None)

    def arguments_of(self, names: Iterable[object]) -> Arguments:
        return frozenset(position for name in names for position in self._arguments.get(name, ()))

    def read(self, reading: Reading, count: int) -> Part:
        """What an op over `count` slots reads. If that is a term, it is noted in `readings`."""
        part = self._part_of(reading.operand, count)
        if isinstance(part, Term):
            self.readings.setdefault(part, reading)
        return part

    def formula_of(self, result: Part) -> list[Part]:
        """The parts that the result is made of, and then the result. Each comes after its operands."""
        needed: dict[Part, None] = {result: None}
        for application in reversed(self._applications.values()):
            if application in needed:
                needed.update(dict.fromkeys(application.operands))
        terms = [term for term in self.readings if term in needed]
        other_leaves = [part for part in needed if isinstance(part, Constant | Opaque)]
        applications = [part for part in self._applications.values() if part in needed]
        return [*terms, *other_leaves, *applications]

    def _spread(self, op: ops.Op, control: Arguments) -> bool:
        """Adds to the arguments of what the op changes, and says whether any were new. `control` decides if it runs."""
        arguments = control | self.arguments_of(touched(op) | steering(op))
        has_grown = False
        for name in changed(op):
            before = self._arguments.get(name, frozenset())
            self._arguments[name] = before | arguments
            has_grown |= not arguments <= before
        if isinstance(op, ops.Block):
            for inner in op.body:
                has_grown |= self._spread(inner, arguments)
        return has_grown

    def _follow_step(self, step: Step, count: int, position: int) -> None:
        register = step.result.register
        arguments = frozenset[int]().union(*map(self._arguments_of_operand, step.operands))
        part = self._result_of(step, count, position, arguments)
        self._arguments[register] = arguments
        self._held[register] = part

    def _result_of(self, step: Step, count: int, position: int, arguments: Arguments) -> Part:
        dtype = step.result.register.dtype
        copied = _copied_operand(step)
        if isinstance(copied, Slot | Constant):
            return self._part_of(copied, count)
        last = self._part_of(step.operands[-1], count)
        is_converted_constant = step.function == "cast" and _is_constant(last)
        is_bounded = self._has_both_sides(arguments) and has_rule(step.function, last.dtype)
        if not (is_converted_constant or is_bounded) or count not in (1, self._slots):
            return self._leaf(dtype, arguments)
        operands = tuple(self.read(Reading(position, operand, step.origin), count) for operand in step.operands)
        application = Application(dtype, step.function, operands)
        # One part for a value that is computed twice, so that `(q - k) * (q - k)` is seen to be a square.
        return self._applications.setdefault((dtype, step.function, operands), application)

    def _part_of(self, operand: Operand, count: int) -> Part:
        if isinstance(operand, Constant):
            return self._constants.setdefault((operand.value, operand.dtype), operand)
        arguments = self._arguments_of_operand(operand)
        if isinstance(operand, Expr):
            return self._part_of_index(operand, arguments)
        if not isinstance(operand, Slot):
            return self._leaf(operand.dtype, arguments)
        leaf = self._leaf(operand.register.dtype, arguments)
        return self._held.setdefault(operand.register, leaf) if _is_whole_value(operand, count) else leaf

    def _part_of_index(self, index: Expr, arguments: Arguments) -> Part:
        for known, part in self._indices:
            if same(known, index):
                return part
        part = self._leaf(I32, arguments)
        self._indices.append((index, part))
        return part

    def _leaf(self, dtype: DType, arguments: Arguments) -> Term | Opaque:
        if self._has_both_sides(arguments):
            return Opaque(dtype)
        return Term(dtype, is_second=any(position >= self._first_count for position in arguments))

    def _arguments_of_operand(self, operand: Operand) -> Arguments:
        if isinstance(operand, Slot):
            return self.arguments_of([operand.register])
        return self.arguments_of(operand.variables if isinstance(operand, Expr) else ())

    def _has_both_sides(self, arguments: Arguments) -> bool:
        return bool(arguments) and min(arguments) < self._first_count <= max(arguments)
