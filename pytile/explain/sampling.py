"""Follows a launch's indices through a sample of its blocks, and of each loop's rounds, whatever their numbers.

Every value is an array over [block, round, warp, lane, slot], with a length of 1 along what it does not depend on. A
loop's body is visited once, with its variable at a different round in each sample.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import INT32_MAX, Index, Var
from pytile.explain.guesses import ENDLESS_ROUNDS, Guesser
from pytile.explain.tables import BLOCK, LANE, ROUND, WARP, Table, along, narrowest, tabulate
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import lane_variable, warp_variable
from pytile.ir.walk import walk

_BLOCKS, _ROUNDS = 32, 8  # in the sample
_LARGEST_TABLE = 1 << 20  # elements; fewer blocks are sampled to keep within it
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and fall in step with no grid
# An index that a loop changes is followed round by round, for at least two rounds and at most so many ops.
_FOLLOWED_OPS = 2500


@attrs.frozen
class Scope:
    """Who runs a body, and how often."""

    active: Table  # whether each thread does
    weight: Table  # the executions by one team that each sample stands for
    warps: int  # of a team
    loops: tuple[ops.For, ...] = ()

    def narrowed(self, condition: Table) -> "Scope":
        return attrs.evolve(self, active=self.active & (condition != 0))

    def runs(self) -> np.ndarray:
        """By one team of each sampled block."""
        return (self.weight * self.active.any((WARP, LANE), keepdims=True)).mean(ROUND).ravel()

    def warp_runs(self) -> float:
        """By all the warps of one team, in the mean block."""
        return float((self.weight * self.active.any(LANE, keepdims=True).mean(WARP, keepdims=True)).mean()) * self.warps


class Visit(NamedTuple):
    """An op with the scope that it runs in. The values hold only until the next visit."""

    op: ops.Op
    scope: Scope
    values: Mapping[Var, Table]
    inner: Scope | None = None  # of a block's body


Visitor = Callable[[Visit], None]


def grid_of(launch: Launch, sizes: Mapping[Var, int]) -> list[int]:
    return [max(0, int(evaluate(size, sizes))) for size in launch.grid]


def _fractions(blocks: int, teams: int, depth: int) -> Table:
    """How far through a loop each sample is. Every block's samples cover it evenly, and so do all together.

    Each is repeated for every team, since teams may take turns at the rounds.
    """
    rng = np.random.default_rng(depth)
    strata = rng.permuted(np.tile(np.arange(_ROUNDS), (blocks, 1)), axis=1)
    within = (rng.permutation(blocks)[:, None] + 0.5) / blocks
    return ((strata + within) / _ROUNDS).repeat(teams, ROUND).reshape(blocks, -1, 1, 1, 1)


def _alike_where_active(rounds: Table, active: Table) -> Table:
    """If the active threads agree, the others take their value, which keeps the tables small."""
    rounds = rounds * active
    most = rounds.max((WARP, LANE), keepdims=True)
    return most if (rounds == most * active).all() else rounds


def _changed_by(loop: ops.Block) -> set[Var]:
    """The variables from outside that its rounds change."""
    inside = list(walk(loop.body))
    own = {op.variable for op in inside if isinstance(op, ops.Let)}
    return {op.variable for op in inside if isinstance(op, ops.Assign)} - own


def _rounds_to_follow(loop: ops.Block) -> int:
    inside = list(walk(loop.body))
    if any(isinstance(op, ops.For) and _changed_by(op) for op in inside):
        return 2
    return min(max(2, _FOLLOWED_OPS // len(inside)), 64)


def _after_rounds(history: Sequence[Table], rounds: Table, may_have_ended: bool) -> Table:
    """Beyond its history, a variable that has moved evenly goes on so, one that has stopped stays, and any other
    repeats itself. If the loop `may_have_ended` within the history, one round at rest counts as having stopped.
    """
    table = np.stack(np.broadcast_arrays(*history, rounds)[:-1])
    steps, followed = np.diff(table, axis=0), len(history) - 1
    recent = steps[-1:] if may_have_ended else steps[followed // 2 :]
    beyond = np.where(recent.any(0), rounds % followed, followed)
    repeating = np.take_along_axis(table, np.where(rounds <= followed, rounds, beyond)[None], axis=0)[0]
    return np.where((steps == steps[0]).all(0), table[0] + rounds * steps[0], repeating)


def _first_failure(holds: Callable[[Table], Table], most: Table) -> Table:
    """By bisection: the first number for which a condition does not hold, or `most`."""
    low, high = np.zeros_like(most), most
    while (low < high).any():
        middle = (low + high) // 2
        is_later = holds(middle) & (low < high)
        low, high = narrowest(np.where(is_later, middle + 1, low)), narrowest(np.where(is_later, high, middle))
    return low


class Sampler:
    def __init__(self, launch: Launch, lanes: int, sizes: Mapping[Var, int], guesser: Guesser) -> None:
        self._launch = launch
        self._guesser = guesser
        grid = grid_of(launch, sizes)
        blocks = math.prod(grid)
        slots = max((op.source.slots for op in walk(launch.body) if isinstance(op, ops.ReadIndex)), default=1)
        wanted = max(1, min(_BLOCKS, _LARGEST_TABLE // (_ROUNDS * launch.warps * lanes * slots)))
        spread = np.arange(wanted) * _GOLDEN_RATIO % 1 * blocks
        numbers = np.arange(blocks) if blocks <= wanted else spread.astype(np.int64)
        self._blocks = len(numbers)
        self._teams = math.lcm(*(op.copies for op in walk(launch.body) if isinstance(op, ops.Role)))
        self._declared_under: dict[Var, Table] = {}
        self._values = {variable: along(BLOCK, [value]) for variable, value in sizes.items()}
        for variable, place in zip(launch.block_ids, np.unravel_index(numbers, grid, order="F")):
            self._values[variable] = along(BLOCK, place)
        self._values[lane_variable(lanes)] = along(LANE, range(lanes))

    def run(self, visitor: Visitor) -> None:
        """Visits each op once, in order, and a block before its body."""
        everyone = Scope(along(BLOCK, [1]) != 0, along(BLOCK, [1] * self._blocks).astype(float), self._launch.warps)
        self._values[warp_variable(everyone.warps)] = along(WARP, range(everyone.warps))
        with np.errstate(all="ignore"):  # threads that are not active may divide by zero
            self._body(self._launch.body, everyone, visitor)

    def _value(self, index: Index) -> Table:
        return tabulate(index, self._values)

    def _condition(self, op: ops.If) -> Table:
        return self._value(1 if self._guesser.is_taken_blindly(op) else op.condition)

    def _body(self, body: Sequence[ops.Op], scope: Scope, visitor: Visitor | None) -> None:
        """Without a visitor, it only brings the variables up to date."""
        for op in body:
            if isinstance(op, ops.For):
                self._loop(op, scope, visitor)
            elif isinstance(op, ops.Role):
                self._role(op, scope, visitor)
            elif isinstance(op, ops.Block):
                inner = scope.narrowed(self._condition(op)) if isinstance(op, ops.If) else scope
                self._enter(op, scope, inner, visitor)
            else:
                if visitor:
                    visitor(Visit(op, scope, self._values))
                self._update(op, scope)

    def _enter(self, op: ops.Block, scope: Scope, inner: Scope, visitor: Visitor | None) -> None:
        if visitor:
            visitor(Visit(op, scope, self._values, inner))
        if inner.active.any():
            self._body(op.body, inner, visitor)

    def _update(self, op: ops.Op, scope: Scope) -> None:
        self._guesser.follow(op, self._values)
        if isinstance(op, ops.Let):
            self._values[op.variable] = self._value(op.value)
            self._declared_under[op.variable] = scope.active
        elif isinstance(op, ops.Assign):
            # Threads that do not have the variable may as well follow the others, which keeps its table small.
            anyone = scope.active.any((WARP, LANE), keepdims=True)
            changes = narrowest(np.where(self._declared_under[op.variable], scope.active, anyone))
            self._values[op.variable] = np.where(changes, self._value(op.value), self._values[op.variable])
        elif isinstance(op, ops.ReadIndex):
            self._values[op.variable] = self._guesser.index(op, self._values)

    def _loop(self, op: ops.For, scope: Scope, visitor: Visitor | None) -> None:
        start, stop, step = map(self._value, (op.start, op.stop, op.step))
        rounds = _alike_where_active(np.maximum(-((start - stop) // step), 0), scope.active)

        def scope_of(number: Table | int) -> Scope:
            self._values[op.variable] = start + number * step
            return attrs.evolve(scope.narrowed(number < rounds), loops=(*scope.loops, op))

        def restore(number: Table) -> None:
            for variable, history in histories.items():
                self._values[variable] = _after_rounds(history, number, isinstance(op, ops.While))

        def goes_on(number: Table) -> Table:
            assert isinstance(op, ops.While)
            restore(number)
            self._body(op.body[:-1], scope_of(number), None)
            return self._condition(op.branch) != 0

        if self._guesser.note_loop(op) and not rounds.any():  # the guesses of its two limits do not fit together
            self._guesser.guesses.endless_loops.append(op.origin)
            rounds = rounds + ENDLESS_ROUNDS
        histories = {variable: [self._values[variable]] for variable in _changed_by(op)}
        for number in range(min(max(int(rounds.max()), 1), _rounds_to_follow(op)) if histories else 0):
            self._body(op.body, scope_of(number), None)
            for variable, history in histories.items():
                history.append(self._values[variable])
        if isinstance(op, ops.While):
            rounds = _alike_where_active(_first_failure(goes_on, np.minimum(rounds, INT32_MAX)), scope.active)
            if (rounds == INT32_MAX).any():
                self._guesser.guesses.endless_loops.append(op.origin)
                rounds = np.where(rounds == INT32_MAX, ENDLESS_ROUNDS, rounds)
        if visitor:
            team_rounds = rounds.max((WARP, LANE), keepdims=True)
            sampled = (_fractions(self._blocks, self._teams, len(scope.loops)) * team_rounds).astype(np.int64)
            restore(sampled)
            self._enter(op, scope, attrs.evolve(scope_of(sampled), weight=scope.weight * team_rounds), visitor)
        restore(rounds)

    def _role(self, op: ops.Role, scope: Scope, visitor: Visitor | None) -> None:
        """Each sample follows one of its teams."""
        outer = self._values
        team = along(ROUND, np.arange(_ROUNDS * self._teams) % op.copies if op.copies > 1 else [0])
        warps = op.first + team * op.warps + along(WARP, range(op.warps))

        def own(table: Table) -> Table:
            return table if table.shape[WARP] == 1 else np.take_along_axis(table, warps % table.shape[WARP], WARP)

        self._values = {variable: own(table) for variable, table in outer.items()}
        self._values |= {op.copy: team, warp_variable(op.warps): along(WARP, range(op.warps))}
        inner = Scope(own(scope.active), scope.weight, op.warps, scope.loops)
        self._enter(op, scope, inner, visitor)
        self._values = outer
