"""Limits on the sizes and integers of a call, where a user's product of indices could pass even 64 bits."""

import functools
import operator
from collections.abc import Iterator

from pytile.core.errors import SpecError
from pytile.core.evaluation import factors_of, may_pass_64_bits, needs_only_low_bits, parts_of
from pytile.core.index import Call, Expr, Index, Sum, Var, as_index, maximum, terms_of
from pytile.ir import ops
from pytile.ir.program import Launch, Limit
from pytile.ir.walk import operands, walk

_MOST = 2**60  # so that a sum of several still fits
_SMALL = 2**16  # a range that can stand for the values that a call really has


def _whole_values(op: ops.Op) -> Iterator[Index]:
    """The op's indices of which every bit counts."""
    if isinstance(op, ops.Let | ops.Assign):
        yield op.value
    if isinstance(op, ops.For):
        yield from (op.start, op.stop, op.step)
    for step in op.steps if isinstance(op, ops.Compute) else ():
        yield from (x for x in step.operands if isinstance(x, Expr) and step.function == "from_index")
    for x in operands(op):
        for part in parts_of(x) if isinstance(x, Expr) else ():
            if isinstance(part, Call) and not needs_only_low_bits(part):
                yield from part.args


class _Magnitudes:
    """Host expressions that indices do not exceed in magnitude. Of what is read from memory, nothing is known."""

    def __init__(self, launch: Launch, host_variables: frozenset[Var]) -> None:
        self._host = host_variables
        self._reaching: dict[Expr, list[Index]] = {at: [size - 1] for at, size in zip(launch.block_ids, launch.grid)}
        for op in walk(launch.body):
            if isinstance(op, ops.For):
                self._reaching[op.variable] = [op.start, op.stop]
            elif isinstance(op, ops.Let) and not op.mutable:
                self._reaching[op.variable] = [op.value]

    def of(self, x: Index, depth: int = 8) -> "Index | None":
        if not isinstance(x, Expr):
            return abs(x)
        if x.variables <= self._host:
            return as_index(abs(x), "a size")
        weights = [abs(k) for _, k in x.terms] if isinstance(x, Sum) else []
        if isinstance(x, Sum):
            parts: list[Index] = [term for term, _ in x.terms]
        else:
            parts = list(x.args) if isinstance(x, Call) and x.name == "*" else self._reaching.get(x, [])
        found = [size for part in parts if depth and (size := self.of(part, depth - 1)) is not None]
        if not parts or len(found) < len(parts):
            return max(-x.lo, x.hi) if max(-x.lo, x.hi) <= _SMALL else None
        if isinstance(x, Sum):
            return sum(map(operator.mul, weights, found), abs(x.constant))
        return functools.reduce(operator.mul if isinstance(x, Call) else maximum, found)


def product_limits(launch: Launch, host_variables: frozenset[Var]) -> Iterator[Limit]:
    users = (op for op in walk(launch.body) if not op.origin.is_built_in)
    doubtful = [(x, op.origin) for op in users for x in _whole_values(op) if may_pass_64_bits(x)]
    magnitudes = _Magnitudes(launch, host_variables)
    for x, origin in doubtful:
        terms, constant = terms_of(x)
        if may_pass_64_bits(constant):
            raise SpecError(f"{origin}: the constant {constant} does not fit in an index's 64 bits.")
        for term, k in terms:
            factors = list(factors_of(term))
            sizes = [size for size in map(magnitudes.of, factors) if size is not None]
            if len(sizes) == len(factors):
                # By division, since an exported launcher has only 64 bits itself.
                room = functools.reduce(lambda left, size: left // maximum(size, 1), sizes[1:], _MOST // abs(k))
                reason = f"{origin}: with these sizes and integers, the index {term * k} passes 64 bits."
                advice = " Divide, or take a remainder, before you multiply."
                excess = as_index(sizes[0] - room, "a limit")
                yield Limit(excess, 0, reason.replace("{", "{{").replace("}", "}}") + advice)
