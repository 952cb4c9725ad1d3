"""Puts the formula of a tile of coordinates into the accesses that use it, where there is one.

A gather reads its coordinates from registers, and nothing can be proved of those. But columns that come from
`tile_coordinates`, perhaps moved and scaled, are an index like a window's, and then a row is loaded in whole vectors.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from pytile.core.dtypes import I32, wrapped
from pytile.core.evaluation import parts_of, rebuilt, substitute
from pytile.core.index import INT32_MAX, Call, Expr, Index, Var, as_index, bounds, fits_int32, variables
from pytile.ir import ops
from pytile.ir.passes.vectorize import lane_dependent
from pytile.ir.steps import Step
from pytile.ir.values import Constant, Operand, Register, Slot, counted, is_per_thread, is_slot_variable, slot_variable
from pytile.ir.walk import map_bodies, map_expressions, walk, written

# int32 wraps, and a formula does not. With these functions the two still have the same low 32 bits.
_FUNCTIONS: dict[str, Callable[..., Index]] = {
    "copy": operator.pos,
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
# A coordinate in this range that does wrap lies outside any axis either way, as an axis ends 2**20 short of 2**31.
_LEAST, _GREATEST = -INT32_MAX - 2**20, 2 * INT32_MAX
_LARGEST = 64  # nodes of a formula


class _Formulas:
    """Of the int32 registers that get their one value in the scope that declares them."""

    def __init__(self, body: tuple[ops.Op, ...]) -> None:
        self._dependent_on = functools.cache(functools.partial(lane_dependent, body))
        every_op = list(walk(body))
        writes = Counter(value for op in every_op if not isinstance(op, ops.Declare) for value in written(op))
        self._formulas: dict[Register, Index] = {}
        for block in (body, *(op.body for op in every_op if isinstance(op, ops.Block))):
            declared = {op.register for op in block if isinstance(op, ops.Declare) and op.register.dtype == I32}
            for op in block:
                for register, formula in self._made_by(op):
                    is_small = not isinstance(formula, Expr) or formula.size <= _LARGEST
                    if register in declared and writes[register] == 1 and is_small:
                        self._formulas[register] = formula
        # An index that is checked to fit in 32 bits gets a variable, which knows less about what divides it.
        lets = [op for op in every_op if isinstance(op, ops.Let) and not op.mutable and not op.promised]
        mutable = {op.variable for op in every_op if isinstance(op, ops.Let) and op.mutable}
        self._checked = {
            op.variable: op.value
            for op in lets
            if fits_int32(op.variable) and not fits_int32(op.value) and op.value not in mutable
        }

    def _made_by(self, op: ops.Op) -> Iterator[tuple[Register, Index]]:
        if isinstance(op, ops.Move) and (formula := self.after(op)) is not None:
            yield op.result, formula
        for step in op.steps if isinstance(op, ops.Compute) else ():
            if (formula := self._of_step(step)) is not None:
                yield step.result.register, formula

    def _of_step(self, step: Step) -> Index | None:
        if step.function not in _FUNCTIONS or step.result.register.dtype != I32:
            return None
        values = [self._of_operand(operand) for operand in step.operands]
        if any(value is None for value in values):
            return None
        return as_index(_FUNCTIONS[step.function](*values), "a coordinate")

    def _of_operand(self, operand: Operand) -> Index | None:
        if isinstance(operand, Slot) and operand.register in self._formulas:
            return substitute(self._formulas[operand.register], {slot_variable(operand.register.slots): operand.index})
        if isinstance(operand, Constant):
            return int(operand.value)
        return operand if isinstance(operand, Expr | int) else None

    def after(self, move: ops.Move) -> Index | None:
        """Another thread can compute it, unless it names a variable that has another value there."""
        formula = self._formulas.get(move.source)
        if formula is None:
            return None
        named = {variable for variable in variables(formula) if not is_per_thread(variable)}
        threads = [variable for variable, _ in move.holder if not is_slot_variable(variable)]
        if named and any(named & self._dependent_on(variable) for variable in threads):
            return None
        return substitute(formula, dict(move.holder))

    def as_coordinates(self, register: Register) -> Index | None:
        formula = self._formulas.get(register)
        if formula is None or bounds(formula)[0] < _LEAST or bounds(formula)[1] > _GREATEST:
            return None
        return substitute(formula, self._checked)


def forward_coordinates(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    """It also settles each `Move`."""
    reads = [op for op in walk(body) if isinstance(op, ops.ReadIndex) and op.source.slots > 1]
    if not reads and not any(isinstance(op, ops.Move) for op in walk(body)):
        return body
    formulas = _Formulas(body)
    known: dict[Expr, tuple[Var, Index]] = {}  # for an array of coordinates, its slot variable and its formula
    for op in reads:
        if (formula := formulas.as_coordinates(op.source)) is not None:
            known[op.variable] = slot_variable(op.source.slots), formula

    def with_formulas(x: Expr) -> Index:
        done: dict[Expr, Index] = {}
        for part in parts_of(x, lambda part: part not in known and not known.keys().isdisjoint(part.variables)):
            if isinstance(part, Call) and isinstance(array := part.args[0], Expr) and array in known:
                slot, formula = known[array]
                done[part] = substitute(formula, {slot: part.args[1]})
            else:
                done[part] = rebuilt(part, done)
        return done.get(x, x)

    def settle(block: list[ops.Op]) -> Iterable[ops.Op]:
        for op in block:
            if isinstance(op, ops.Move):
                yield from _computed_or_moved(op, formulas.after(op))
            elif not (isinstance(op, ops.ReadIndex) and op.variable in known):
                yield map_expressions(op, with_formulas)

    return map_bodies(body, settle)


def _computed_or_moved(move: ops.Move, formula: Index | None) -> Iterable[ops.Op]:
    if formula is None:
        return move.body
    count = move.result.slots
    value = formula if isinstance(formula, Expr) else Constant(wrapped(formula, I32), I32)
    step = Step(Slot(move.result, counted(slot_variable(count))), "copy", (value,), move.origin)
    return [ops.Compute(count, (step,), origin=move.origin)]
