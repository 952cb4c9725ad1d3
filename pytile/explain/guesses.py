"""Values for the indices that a kernel takes from its tiles. A plan has no data, so what was loaded is guessed.

An index is taken to stay below the size that the kernel first compares it with. If all threads load the same one, as
with the ends of groups, it rises evenly along its array. If each loads its own, as in a gather, they are scattered.
A branch on any other data is taken.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pytile.core.evaluation import evaluate, parts_of
from pytile.core.index import Call, Expr, Index, Var, linear, terms_of, variables
from pytile.core.origin import Origin
from pytile.explain.tables import LANE, SLOT, WARP, Table, along, in_slots, narrowest, tabulate
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import Constant, Operand, Register, Slot, Tensor
from pytile.ir.walk import mentioned, operands, walk, written

ENDLESS_ROUNDS = 8  # that a loop is taken to run, if only data ends it
_SCRAMBLER = 2654435761  # odd, with its bits well mixed
_ON_INTEGERS: dict[str, Callable[..., Table]] = {
    **{
        "copy": np.asarray,
        "settle": np.asarray,
        "cast": np.asarray,
        "select": np.where,
        "min": np.minimum,
        "max": np.maximum,
    },
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide, "mod": np.mod},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "neg": np.negative, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "from_index": np.asarray},
    **{"shift_left": np.left_shift, "shift_right": np.right_shift},
}


class _Loaded(NamedTuple):
    """Data, of which only its place is known."""

    offsets: Table
    elements: int  # of its array


def _sources_of_indices(launch: Launch) -> set[Var | Register]:
    in_order = list(walk(launch.body))
    found: set[Var | Register] = {op.source for op in in_order if isinstance(op, ops.ReadIndex)}
    for op in reversed(in_order if found else ()):
        if isinstance(op, ops.Compute | ops.Shuffle) and written(op) & found:
            found |= mentioned(op)
    return found


def _bounds_in(part: Expr, sizes: Mapping[Var, int]) -> Iterator[tuple[Index, Index]]:
    """The x and the size in `min(x, size)` and in `x < size`."""
    if isinstance(part, Call) and part.name == "min":
        for x, size in (part.args, part.args[::-1]):
            if variables(size) <= sizes.keys():
                yield x, size
    elif isinstance(part, Call) and part.name == "negative":
        terms, constant = terms_of(part.args[0])
        size = -linear([term for term in terms if term[0].variables <= sizes.keys()], constant)
        yield part.args[0] + size, size


def _values_in(index: Index) -> Iterator[Var]:
    """The variables that it is made of, but for those that it only compares."""
    parts = parts_of(index, lambda part: not (isinstance(part, Call) and part.name in ("negative", "zero")))
    return (part for part in parts if isinstance(part, Var))


def _limits(launch: Launch, sizes: Mapping[Var, int]) -> dict[Var, int]:
    """For each index that is read from a tile, the first size that it, or what is made of it, is compared with."""
    made_of: dict[Var, set[Var]] = {}
    limits: dict[Var, int] = {}
    for op in walk(launch.body):
        if isinstance(op, ops.ReadIndex):
            made_of[op.variable] = {op.variable}
        elif isinstance(op, ops.Let):
            made_of[op.variable] = {source for each in _values_in(op.value) for source in made_of.get(each, ())}
        unsettled = {variable for variable in mentioned(op) if isinstance(variable, Var) and made_of.get(variable)}
        for index in operands(op) if unsettled else ():
            for part in parts_of(index) if isinstance(index, Expr) else ():
                for x, size in _bounds_in(part, sizes):
                    if (limit := int(evaluate(size, sizes))) > (0 if isinstance(size, Var) else 1):
                        for source in (source for each in _values_in(x) for source in made_of.get(each, ())):
                            limits.setdefault(source, limit)
    return limits


class Guesses(NamedTuple):
    """The lines at which data was guessed."""

    indices: list[Origin]
    loops: list[Origin]  # whose count depends on it
    endless_loops: list[Origin]  # which are taken to run `ENDLESS_ROUNDS` rounds
    branches: list[Origin]  # which are taken


class Guesser:
    def __init__(self, launch: Launch, lanes: int, sizes: Mapping[Var, int], elements: Mapping[Tensor, int]) -> None:
        self._followed = _sources_of_indices(launch)
        self._limits = _limits(launch, sizes) if self._followed else {}
        self._lanes, self._elements = lanes, elements
        self._usual_limit = max((value for size, value in sizes.items() if size.lo == 0), default=1)
        self._endings = {op.branch for op in walk(launch.body) if isinstance(op, ops.While)}
        self._tiles: dict[Register, Table | _Loaded] = {}
        self._guessed: set[Var] = set()  # and all that is made of them
        self._unlimited: set[Var] = set()  # those of them that no size bounds
        self.looked_up: set[Var] = set()  # those of them that are taken to be scattered
        self.guesses = Guesses([], [], [], [])

    def note_loop(self, op: ops.For) -> bool:
        """Whether its count is a guess."""
        is_guessed = not self._guessed.isdisjoint(mentioned(op))
        if is_guessed:
            self.guesses.loops.append(op.origin)
        return is_guessed

    def is_taken_blindly(self, op: ops.If) -> bool:
        if (self._guessed if op in self._endings else self._unlimited).isdisjoint(variables(op.condition)):
            return False
        (self.guesses.loops if op in self._endings else self.guesses.branches).append(op.origin)
        return True

    def follow(self, op: ops.Op, values: Mapping[Var, Table]) -> None:
        if isinstance(op, ops.Let | ops.Assign):
            for doubtful in (self._guessed, self._unlimited, self.looked_up):
                if not doubtful.isdisjoint(variables(op.value)):
                    doubtful.add(op.variable)
        if not self._followed or self._followed.isdisjoint(written(op)):
            return
        if isinstance(op, ops.Load):
            access = op.access
            offsets = tabulate(access.offset, values)[..., None] + np.arange(access.width)
            elements = self._elements.get(access.memory, 1) if isinstance(access.memory, Tensor) else 1
            self._tiles[op.register] = _Loaded(offsets.reshape(*offsets.shape[:SLOT], -1), elements)
        elif isinstance(op, ops.Compute):
            for step in op.steps:
                self._follow_step(step.result.register, step.function, step.operands, values)
        else:
            self._tiles = {tile: value for tile, value in self._tiles.items() if tile not in written(op)}

    def _follow_step(
        self, result: Register, function: str, operands: tuple[Operand, ...], values: Mapping[Var, Table]
    ) -> None:
        given = [self._operand(operand, values) for operand in operands]
        tables = [each for each in given if isinstance(each, np.ndarray)]
        if any(not self._guessed.isdisjoint(variables(each)) for each in operands if isinstance(each, Expr)):
            tables = []  # so that what is made of a guess counts as one
        if loaded := [each for each in given if isinstance(each, _Loaded)]:
            self._tiles[result] = loaded[0]
        elif len(tables) == len(given) and function in _ON_INTEGERS and result.dtype.kind in "iub":
            self._tiles[result] = _ON_INTEGERS[function](*tables).astype(np.int64)
        else:
            self._tiles.pop(result, None)

    def _operand(self, operand: Operand, values: Mapping[Var, Table]) -> Table | _Loaded | None:
        if isinstance(operand, Expr):
            return tabulate(operand, values)
        if isinstance(operand, Constant):
            return along(SLOT, [int(operand.value)]) if abs(operand.value) < 2**63 else None
        if not isinstance(operand, Slot) or (tile := self._tiles.get(operand.register)) is None:
            return None
        slots = tabulate(operand.index, values)
        return (
            tile._replace(offsets=in_slots(tile.offsets, slots)) if isinstance(tile, _Loaded) else in_slots(tile, slots)
        )

    def index(self, op: ops.ReadIndex, values: Mapping[Var, Table]) -> Table:
        tile = self._tiles.get(op.source)
        if isinstance(tile, np.ndarray):
            return tile
        self.guesses.indices.append(op.origin)
        if op.typical is not None:
            return tabulate(op.typical, values)
        self._guessed.add(op.variable)
        if op.variable not in self._limits:
            self._unlimited.add(op.variable)
        limit = self._limits.get(op.variable, self._usual_limit)
        if tile is None:
            if op.uniform:
                return along(SLOT, [limit // 2])
            threads = along(LANE, range(self._lanes))
            tile = _Loaded(threads * op.source.slots + along(SLOT, range(op.source.slots)), 1)
        if narrowest(tile.offsets).shape[WARP:] == (1, 1, 1):
            return np.clip((tile.offsets + 1) * limit // max(tile.elements, 1), 0, limit)
        self.looked_up.add(op.variable)
        return (tile.offsets * _SCRAMBLER >> 7) % limit
