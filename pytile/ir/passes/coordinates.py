"""Finds what is known of the tiles of coordinates that gathers use, so that a row is loaded in whole vectors.

A gather reads its coordinates from registers, and by themselves those prove nothing. But two things can be traced back:
  - a *formula*. Columns that come from `tile_coordinates`, perhaps moved and scaled, are an index like a window's;
  - a *run* of neighbouring slots that are equal, as are the numbers of rows that were looked up by such coordinates.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable

from pytile.core.dtypes import I32, wrapped
from pytile.core.evaluation import parts_of, rebuilt, substitute
from pytile.core.index import INT32_MAX, Call, Expr, Index, Var, as_index, bounds, element, fits_int32, variables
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
_LARGEST_FORMULA = 64  # nodes
_RUNS = (16, 8, 4, 2)  # slots; no vector is longer


def _run_of(indices: Iterable[Index], count: int) -> int:
    """The most slots, from a multiple of that many on, over which all these indices stay the same."""
    varying = [index for index in indices if slot_variable(count) in variables(index)]
    for run in _RUNS:
        if count % run == 0:
            within = Var("within", 0, run - 1, age=slot_variable(count).order[0])
            slot = {slot_variable(count): run * counted(slot_variable(count // run)) + within}
            if all(within not in variables(substitute(index, slot)) for index in varying):
                return run
    return 1


def _checked_values(every_op: list[ops.Op]) -> dict[Var, Index]:
    """An index that is checked to fit in 32 bits gets a variable, which knows less about what divides it."""
    lets = [op for op in every_op if isinstance(op, ops.Let)]
    mutable = {op.variable for op in lets if op.mutable}
    return {
        op.variable: op.value
        for op in lets
        if fits_int32(op.variable)
        and not fits_int32(op.value)
        and not (op.mutable or op.promised or op.value in mutable)
    }


class _Coordinates:
    """It knows only of registers that get their one value in the scope that declares them."""

    def __init__(self, body: tuple[ops.Op, ...]) -> None:
        every_op = list(walk(body))
        self._dependent_on = functools.cache(functools.partial(lane_dependent, body))
        self._checked = _checked_values(every_op)
        self._formulas: dict[Register, Index] = {}
        self._runs: dict[Register, int] = {}
        self._arrays: dict[Expr, tuple[Var, Index]] = {}  # for a `ReadIndex`, its slot variable and what that slot has
        self.unread: set[Var] = set()  # those that a formula replaces

        writes = Counter(value for op in every_op if not isinstance(op, ops.Declare) for value in written(op))
        for block in (body, *(op.body for op in every_op if isinstance(op, ops.Block))):
            self._constant = {op.register for op in block if isinstance(op, ops.Declare) and writes[op.register] == 1}
            for op in block:
                self._note(op)

    def _note(self, op: ops.Op) -> None:
        if isinstance(op, ops.ReadIndex) and op.source.slots > 1:
            self._note_array(op)
        elif isinstance(op, ops.Move):
            self._note_register(op.result, self.formula_after(op), 1)
        elif isinstance(op, ops.Load) and op.register.dtype.kind in "biu":
            place = [self.put_in(x) for x in (op.access.offset, op.access.mask)]
            self._note_register(op.register, None, _run_of(place, op.access.count))
        for step in op.steps if isinstance(op, ops.Compute) else ():
            result = step.result.register
            if result.dtype.kind in "biu":
                run = _run_of(map(self._steady_part, step.operands), result.slots)
                self._note_register(result, self._formula_of_step(step), run)

    def _note_register(self, register: Register, formula: Index | None, run: int) -> None:
        if register not in self._constant:
            return
        self._runs[register] = run
        if formula is not None and (not isinstance(formula, Expr) or formula.size <= _LARGEST_FORMULA):
            self._formulas[register] = formula

    def _note_array(self, op: ops.ReadIndex) -> None:
        slot = slot_variable(op.source.slots)
        formula, run = self._formulas.get(op.source), self._runs.get(op.source, 1)
        if formula is not None and bounds(formula)[0] >= _LEAST and bounds(formula)[1] <= _GREATEST:
            self._arrays[op.variable] = slot, substitute(formula, self._checked)
            self.unread.add(op.variable)
        elif run > 1:
            self._arrays[op.variable] = slot, element(op.variable, slot // run * run)

    def _steady_part(self, operand: Operand) -> Index:
        """An index that changes from slot to slot wherever the operand may."""
        if isinstance(operand, Slot):
            return operand.index // self._runs.get(operand.register, 1)
        return operand if isinstance(operand, Expr) else 0

    def _formula_of_step(self, step: Step) -> Index | None:
        if step.function not in _FUNCTIONS or step.result.register.dtype != I32:
            return None
        values = [self._formula_of_operand(operand) for operand in step.operands]
        if any(value is None for value in values):
            return None
        return as_index(_FUNCTIONS[step.function](*values), "a coordinate")

    def _formula_of_operand(self, operand: Operand) -> Index | None:
        if isinstance(operand, Slot) and operand.register in self._formulas:
            return substitute(self._formulas[operand.register], {slot_variable(operand.register.slots): operand.index})
        if isinstance(operand, Constant):
            return int(operand.value)
        return self.put_in(operand) if isinstance(operand, Expr | int) else None

    def formula_after(self, move: ops.Move) -> Index | None:
        """Another thread can compute it, unless it names a variable that has another value there."""
        formula = self._formulas.get(move.source)
        if formula is None:
            return None
        named = {variable for variable in variables(formula) if not is_per_thread(variable)}
        threads = [variable for variable, _ in move.holder if not is_slot_variable(variable)]
        if named and any(named & self._dependent_on(variable) for variable in threads):
            return None
        return substitute(formula, dict(move.holder))

    def put_in(self, x: Index) -> Index:
        """`x`, with what is known in place of each element of an array of coordinates."""
        arrays = self._arrays
        done: dict[Expr, Index] = {}
        for part in parts_of(x, lambda part: part not in arrays and not arrays.keys().isdisjoint(part.variables)):
            if isinstance(part, Call) and isinstance(array := part.args[0], Expr) and array in arrays:
                slot, value = arrays[array]
                done[part] = substitute(value, {slot: part.args[1]})
            else:
                done[part] = rebuilt(part, done)
        return done.get(x, x) if isinstance(x, Expr) else x


def _computed_or_moved(move: ops.Move, formula: Index | None) -> Iterable[ops.Op]:
    if formula is None:
        return move.body
    count = move.result.slots
    value = formula if isinstance(formula, Expr) else Constant(wrapped(formula, I32), I32)
    step = Step(Slot(move.result, counted(slot_variable(count))), "copy", (value,), move.origin)
    return [ops.Compute(count, (step,), origin=move.origin)]


def forward_coordinates(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    """It also settles each `Move`."""
    if not any(
        isinstance(op, ops.Move) or (isinstance(op, ops.ReadIndex) and op.source.slots > 1) for op in walk(body)
    ):
        return body
    coordinates = _Coordinates(body)

    def settle(block: list[ops.Op]) -> Iterable[ops.Op]:
        for op in block:
            if isinstance(op, ops.Move):
                yield from _computed_or_moved(op, coordinates.formula_after(op))
            elif not (isinstance(op, ops.ReadIndex) and op.variable in coordinates.unread):
                yield map_expressions(op, coordinates.put_in)

    return map_bodies(body, settle)
