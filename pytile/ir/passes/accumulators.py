"""Keeps a large accumulator in CDNA's accumulation registers.

A thread has 256 of those and 256 ordinary ones. LLVM splits a value that enters or leaves a loop or a branch into
single words, and has to put them together again for each MFMA. With more than 128 it then shuffles them between the two
kinds, and spills. So each instruction's share is pinned, as a whole, on both sides.
"""

from collections.abc import Iterator, Mapping

from pytile.ir import ops
from pytile.ir.values import Register, Slot
from pytile.ir.walk import map_bodies, mentioned, walk

_MOST_UNPINNED, _ACCUMULATION_REGISTERS = 128, 256


def _pins(block: ops.Block) -> list[ops.Op]:
    inside = list(walk(block.body))
    local = {op.register for op in inside if isinstance(op, ops.Declare)}
    runs = {
        op.accumulator: op.instruction.c.slots
        for op in inside
        if isinstance(op, ops.Mma) and op.instruction.family == "mfma" and op.accumulator not in local
    }
    if not _MOST_UNPINNED < sum(register.slots for register in runs) <= _ACCUMULATION_REGISTERS:
        return []
    return [ops.Pin(register, run, origin=block.origin) for register, run in runs.items()]


def _large_parts(op: ops.Compute, runs: Mapping[Register, int]) -> dict[Register, int]:
    """The copies that the op makes of much of a pinned accumulator, as a gate's epilogue does, with their runs."""
    found = {}
    for step in op.steps:
        source, part = step.operands[0], step.result.register
        run = runs.get(source.register) if step.function == "copy" and isinstance(source, Slot) else None
        if run and part.slots > _MOST_UNPINNED // 2 and part.slots % run == 0:
            found[part] = run
    return found


def _with_parts_pinned(block: list[ops.Op]) -> Iterator[ops.Op]:
    """Before each use, or LLVM 19 would move all of a part to ordinary registers at once."""
    runs: dict[Register, int] = {}
    parts: dict[Register, int] = {}
    for op in block:
        if isinstance(op, ops.Pin):
            runs[op.accumulator] = op.run
        elif isinstance(op, ops.Compute):
            used = mentioned(op)
            yield from (ops.Pin(part, run, origin=op.origin) for part, run in parts.items() if part in used)
            parts |= _large_parts(op, runs)
        yield op


def pin_accumulators(body: tuple[ops.Op, ...], registers: int) -> tuple[ops.Op, ...]:
    """`registers` are the most that a thread may have. With 256 or fewer, LLVM takes only ordinary ones."""
    if registers <= _ACCUMULATION_REGISTERS:
        return body

    def pinned(block: list[ops.Op]) -> Iterator[ops.Op]:
        for op in block:
            is_last_branch = op is block[-1] and isinstance(op, ops.If)  # which nothing may follow in a `While`
            if isinstance(op, ops.Block) and not is_last_branch:
                yield from (*_pins(op), op, *_pins(op))
            else:
                yield op

    return map_bodies(map_bodies(body, pinned), _with_parts_pinned)
