"""Finds, in the ops that a function has emitted, how its value depends on its arguments.

Only ops that were noted as elementwise, or as part of a function with a rule, can be differentiated. Any other that
touches what depends on an argument makes an obstacle of all that it writes, so no dependence is ever lost.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytile.core.dtypes import BOOL, is_float
from pytile.core.index import Expr
from pytile.core.origin import Origin, here
from pytile.ir import ops
from pytile.ir.values import Constant, Register
from pytile.ir.walk import changed, touched, walk
from pytile.lang.recording import recording_on
from pytile.lang.registers import move_pinned, pinned, register_of
from pytile.lang.slopes import FLAT, RULES, Node, Obstacle, Source, follow
from pytile.lang.tile import Tile
from pytile.lang.trace import kernel
from pytile.layout.distribution import TileDistribution

# They are `x * cdf(x)`. The rule for that product reuses the cdf, which a rule for the whole would compute again.
_PRODUCTS = ("gelu", "fast_gelu")


class _Call(NamedTuple):
    function: str
    operands: tuple[object, ...]
    result: object
    op_count: int
    origin: Origin


def _kept(value: object) -> object:
    if isinstance(value, Constant):
        return value.value
    return pinned(value) if isinstance(value, Tile) else value


def _described(outer: ops.Op, inner: ops.Op) -> str:
    """`inner` is the first op, of `outer` and its body, that touches what depends on an argument."""
    if isinstance(inner, ops.Store):
        return "a round trip through memory"
    if isinstance(outer, ops.Block):
        return "a run-time loop" if isinstance(outer, ops.For) else "a run-time branch"
    return "a matrix product" if isinstance(inner, ops.Mma | ops.Wgmma) else "a move across elements"


class TileTape:
    """Notes calls while the function is traced. `finish` then goes through its ops."""

    def __init__(self, arguments: Sequence[Tile]) -> None:
        self._scope = kernel().scopes[-1]
        self._start = len(self._scope.body)
        self._calls: dict[ops.Op, _Call] = {}  # by the first op
        self._names: dict[ops.Op, str] = {}  # of the functions without a rule that ops belong to
        self._sources: dict[object, Node | Obstacle] = {}  # for registers, variables and memory
        self._layouts: dict[Register, TileDistribution | None] = {}  # in which the nodes' registers were written
        self._needed: defaultdict[object, list[Tile]] = defaultdict(list)  # by register, the nodes' tiles
        self.nodes = [Node("argument", None) for _ in arguments]  # each comes after its sources
        for tile, node in zip(arguments, self.nodes):
            self._set(tile, node)

    def call(self, function: Callable[..., object], arguments: Sequence[object], options: dict[str, object]) -> object:
        name, body = function.__name__, self._scope.body
        if name in _PRODUCTS:
            return function(*arguments, **options)
        start = len(body)
        with recording_on(None):
            result = function(*arguments, **options)
        if name not in RULES and name not in FLAT:
            self._names.update(dict.fromkeys(body[start:], f"lang.{name}"))
        elif len(body) > start and isinstance(result, Tile):
            origin = here(kernel().part)
            self._calls[body[start]] = _Call(
                name, tuple(map(_kept, arguments)), pinned(result), len(body) - start, origin
            )
        return result

    def note_step(self, function: str, operands: Sequence[object], result: object) -> None:
        if kernel().scopes[-1] is not self._scope:
            return
        assert isinstance(result, Tile)
        is_of_floats = isinstance(operands[0], Tile) and is_float(operands[0].dtype)
        if function == "cast" and (result.dtype == BOOL or (is_of_floats and not is_float(result.dtype))):
            function = "to_integer"
        elif function == "floordiv" and is_float(result.dtype):
            function = "whole_quotient"
        call = _Call(function, tuple(map(_kept, operands)), pinned(result), 1, here(kernel().part))
        self._calls[self._scope.body[-1]] = call

    @property
    def functions(self) -> set[str]:
        return {*(call.function for call in self._calls.values()), *self._names.values()}

    def finish(self, value: Tile) -> Source:
        """The ops are emitted anew, with a copy before each that overwrites a register which a rule may read."""
        body = self._scope.body
        traced = body[:]
        del body[self._start :]
        at = self._start
        while at < len(traced):
            call = self._calls.get(traced[at])
            group = traced[at : at + (call.op_count if call else 1)]
            if call:
                self._follow_call(call)
            else:
                self._follow_other(traced[at])
            body += group
            at += len(group)
        return self._source_of(value, here(kernel().part))

    def _set(self, tile: Tile, source: Source) -> None:
        register = register_of(tile)
        self._layouts[register] = tile.distribution
        if source is None:
            self._sources.pop(register, None)
        else:
            self._sources[register] = source

    def _source_of(self, operand: object, origin: Origin) -> Source:
        if isinstance(operand, Expr):
            return min((self._sources[v] for v in operand.variables if v in self._sources), key=str, default=None)
        if not isinstance(operand, Tile):
            return None
        source = self._sources.get(register_of(operand))
        if isinstance(source, Node) and self._layouts[register_of(operand)] != operand.distribution:
            return Obstacle("a transpose or a new axis", origin)
        return source

    def _save(self, register: object) -> None:
        """Before the register is overwritten."""
        for tile in self._needed.pop(register, []):
            move_pinned(tile, +tile)

    def _need(self, *values: object) -> None:
        for value in values:
            if isinstance(value, Tile):
                self._needed[register_of(value)].append(value)

    def _follow_call(self, call: _Call) -> None:
        assert isinstance(call.result, Tile)
        sources = [self._source_of(operand, call.origin) for operand in call.operands]
        source = follow(call.function, call.result, call.operands, sources, f"`{call.function}`", call.origin)
        if isinstance(source, Node):
            self.nodes.append(source)
            self._need(*call.operands)
        self._save(register_of(call.result))
        if isinstance(source, Node):
            self._need(call.result)
        self._set(call.result, source)

    def _follow_other(self, op: ops.Op) -> None:
        all_ops = list(walk([op]))
        overwritten = set().union(*map(changed, all_ops))
        for register in [register for register in self._needed if register in overwritten]:
            self._save(register)
        for inner in all_ops:
            sources = [self._sources[name] for name in touched(inner) if name in self._sources]
            if sources:
                earlier = [source for source in sources if isinstance(source, Obstacle)]
                own = Obstacle(self._names.get(op) or _described(op, inner), op.origin)
                self._sources.update(dict.fromkeys(overwritten, min(earlier, default=own)))
                return
