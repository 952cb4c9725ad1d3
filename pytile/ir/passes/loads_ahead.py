"""Starts a round's loads during the round before, on AMD, so that a loop always has some in flight.

AMD's compilers move no load across the end of a loop, and a copy between registers would wait for it. So the loop takes
two rounds at a time, each with its own registers:

    for v:                       even = load(first)
        use(load(v))             for v, in steps of two:
                                     odd = load(v + 1); use(even)
                                     even = load(v + 2); use(odd)
                                 use(even), if a round is left

Where a round has many loads, each starts only a few loads before its use, which for the first lie in the round before.

This is only for pytile's own loops, and of those that multiply matrices, only if an inner loop does. A pipeline, like a
user, says itself when it loads; user_reads.py deals with a user's function within one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from pytile.core.dtypes import F32, I32
from pytile.core.index import Index, Var, as_index, bounds, maximum
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.loops import rounds
from pytile.ir.passes.address_products import keep_address_products
from pytile.ir.passes.duplicates import duplicate
from pytile.ir.passes.moved_loads import count_registers, holder_for, passed_on, reads_a_constant_array
from pytile.ir.passes.user_reads import with_user_reads_early
from pytile.ir.values import LdsBuffer, Register, Tensor
from pytile.ir.walk import map_bodies, mentioned, stored_tensors, walk, written
from pytile.targets import Target

_MOST_REGISTERS = 48  # that are loaded ahead
_USUAL_REGISTERS = 24  # likewise, where a whole round's would be too many

_Held: TypeAlias = Mapping[ops.Load, Register]  # where a round finds what these would load


def _reads_an_array(op: ops.Op) -> bool:
    return any(isinstance(inner, ops.Load) and isinstance(inner.access.memory, Tensor) for inner in walk([op]))


def _is_a_streaming_loop(loop: ops.For) -> bool:
    if isinstance(loop, ops.While) or not loop.origin.is_built_in or bounds(loop.step)[0] < 0:
        return False
    nested = [op for inner in walk(loop.body) if isinstance(inner, ops.For) for op in walk(inner.body)]
    own = set(walk(loop.body)).difference(nested)
    if any(map(_reads_an_array, nested)) or any(isinstance(op, ops.Mma) for op in own):
        return False
    if any(isinstance(op, ops.AsyncCopy) for op in walk(loop.body)):  # whose waits count instructions
        return False
    return rounds(loop.start, loop.stop, loop.step)[1] > 1


def _is_a_pipeline(loop: ops.For) -> bool:
    is_pytiles = loop.origin.is_built_in and not isinstance(loop, ops.While)
    return is_pytiles and any(isinstance(op, ops.Mma) for op in loop.body)


def _lead_of(loads: Sequence[ops.Load]) -> int:
    """How many loads lie between the start of one and its use."""
    sizes = [count_registers(load) for load in loads]
    if sum(sizes) <= _MOST_REGISTERS:
        return len(loads)
    return 0 if max(sizes) > _MOST_REGISTERS else max(1, _USUAL_REGISTERS // max(sizes))


def _declarations(held: _Held) -> list[ops.Op]:
    return [ops.Declare(register, origin=load.origin) for load, register in held.items()]


def _held_in(loads: Iterable[ops.Load], suffix: str) -> _Held:
    return {load: holder_for(load, suffix) for load in loads}


def _only_if(condition: object, body: Iterable[ops.Op], origin: Origin) -> Sequence[ops.Op]:
    holds = as_index(condition, "a condition")
    if isinstance(holds, int):
        return list(body) if holds else ()
    return [ops.If(holds, body=tuple(body), origin=origin)]


class _Loop:
    def __init__(self, loop: ops.For, stored: set[Tensor]) -> None:
        self._loop = loop
        # The indices that follow from the loop's variable, and all else that a round changes.
        self._lets: list[ops.Let] = []
        changed = {value for op in walk(loop.body) for value in written(op)}
        for op in loop.body:
            if isinstance(op, ops.Let) and not op.mutable and changed.isdisjoint(mentioned(op) - {op.variable}):
                self._lets.append(op)
                changed.remove(op.variable)
        self._loads = [
            op
            for op in loop.body
            if isinstance(op, ops.Load) and reads_a_constant_array(op, stored)
            if changed.isdisjoint(mentioned(op) - {op.register})
        ]
        self._lead = _lead_of(self._loads)

    def _start(self, load: ops.Load, register: Register, value: Index, exists: Index = 1) -> tuple[ops.Op, ...]:
        """The load as it is in the round in which the loop's variable has this value."""
        needed = mentioned(load)
        for let in reversed(self._lets):
            if let.variable in needed:
                needed |= mentioned(let)
        lets = [let for let in self._lets if let.variable in needed]
        access = attrs.evolve(load.access, mask=load.access.mask & exists)
        moved = attrs.evolve(load, register=register, access=access)
        pin = ops.Hint("sched_barrier", ((0,),), origin=load.origin)  # or it would sink to its first use
        return duplicate([ops.Let(self._loop.variable, value, origin=load.origin), *lets, moved, pin])

    def _round(self, value: Index, own: _Held, of_next: _Held, has_next: Index) -> Iterator[ops.Op]:
        """The body. If no round follows, its loads are masked and name this one, so indices keep their ranges."""
        loop, within = self._loop, _held_in(self._loads[self._lead :], "early")
        held = {**own, **within}
        starts = [self._start(load, register, value) for load, register in within.items()]
        starts += [self._start(*pair, value + has_next * loop.step, has_next) for pair in of_next.items()]
        still_to_start = iter(starts)
        yield from _declarations(within)
        let, *copied = duplicate([ops.Let(loop.variable, value, origin=loop.origin), *loop.body])
        yield let
        for original, op in zip(loop.body, copied):
            if isinstance(original, ops.Load) and isinstance(op, ops.Load) and original in held:
                yield from next(still_to_start, ())
                yield passed_on("settle", op.register, held[original], op)
            else:
                yield op

    def _settled_sums(self) -> Iterator[ops.Op]:
        """Otherwise the compiler may put a round's arithmetic off, and so keep its loads' registers from the next."""
        inner = list(walk(self._loop.body))
        computes = [op for op in inner if isinstance(op, ops.Compute)]
        own = {op.register for op in inner if isinstance(op, ops.Declare)}
        own |= {register for op in computes for register in op.temporaries}
        for register in dict.fromkeys(step.result.register for op in computes for step in op.steps):
            if register not in own and register.dtype in (F32, I32):
                yield passed_on("settle", register, register, self._loop)

    def with_loads_ahead(self) -> Sequence[ops.Op]:
        loop = self._loop
        if not self._lead:
            return [loop]
        start, stop, step, origin = loop.start, loop.stop, loop.step, loop.origin
        now = Var(loop.variable.name, loop.variable.lo, loop.variable.hi, loop.variable.multiple)
        even, odd = (_held_in(self._loads[: self._lead], name) for name in ("even", "odd"))
        # With a branch between the two, the compiler would see a path on which `odd` is still in flight at the top.
        pair = (
            *self._round(now, even, odd, has_next=1),
            *self._settled_sums(),
            *self._round(now + step, odd, even, has_next=as_index(now + 2 * step < stop, "a condition")),
        )
        later_rounds = (stop - 1 - start) // maximum(step, 1)
        whole = [
            *_declarations(even),
            *_declarations(odd),
            *(op for load, register in even.items() for op in self._start(load, register, start)),
            ops.For(now, start, stop - step, 2 * step, body=pair, origin=origin),
            *_only_if(later_rounds % 2 == 0, self._round(start + later_rounds * step, even, {}, has_next=0), origin),
        ]
        return _only_if(start < stop, whole, origin)


def _with_stores_apart(loop: ops.For, stores: Counter[Tensor | LdsBuffer]) -> ops.For:
    """pytile's only store to an output writes each element once. A barrier that ordered it would drain the loads."""

    def marked(op: ops.Op) -> ops.Op:
        if not isinstance(op, ops.Store) or not isinstance(memory := op.access.memory, Tensor):
            return op
        is_only = memory.role == "output" and stores[memory] == 1 and op.origin.is_built_in
        return attrs.evolve(op, access=attrs.evolve(op.access, stores_apart=True)) if is_only else op

    return attrs.evolve(loop, body=tuple(map(marked, loop.body)))


def load_ahead(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    if target.vendor != "amd":
        return body
    stored = stored_tensors(body)
    stores = Counter(op.access.memory for op in walk(body) if isinstance(op, ops.Store))

    def visit(block: Iterable[ops.Op]) -> Iterator[ops.Op]:
        for op in block:
            if isinstance(op, ops.For) and _is_a_streaming_loop(op):
                yield from _Loop(_with_stores_apart(op, stores), stored).with_loads_ahead()
            elif isinstance(op, ops.For) and _is_a_pipeline(op):
                yield from with_user_reads_early(op, stored)
            else:
                yield op

    body = map_bodies(body, visit)
    return keep_address_products(body) if target.warp_size == 32 else body
