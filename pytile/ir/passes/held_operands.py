"""Works round a fault of ptxas, seen in CUDA 12.8 and 13.0, that silently spoils attention and its kin.

A loop may hold a wgmma's operand `a` in registers from round to round, as attention holds its queries. If another wgmma
in that loop takes registers too, ptxas may give both the same ones, and the first product is wrong from the second
round on. So a held operand passes through an instruction that changes nothing, each time it is used.
"""

from collections.abc import Iterator

import attrs

from pytile.ir import ops
from pytile.ir.values import LdsBuffer, Register
from pytile.ir.walk import map_bodies, mentioned, walk, written


def _surely_new(loop: ops.For) -> set[object]:
    """The registers that no compiler could fill before the loop: those made from its products and its reads of LDS."""
    inside = list(walk(loop.body))
    found: set[object] = set()
    for op in inside:
        reads_lds = isinstance(op, ops.Load) and isinstance(op.access.memory, LdsBuffer)
        if reads_lds or isinstance(op, ops.Mma | ops.Wgmma):
            found |= written(op)
        elif isinstance(op, ops.Compute):
            for step in op.steps:
                if any(getattr(operand, "register", None) in found for operand in step.operands):
                    found.add(step.result.register)
        elif isinstance(op, ops.Shuffle) and not found.isdisjoint(mentioned(op)):
            found |= written(op)
    return found


def refresh_held_operands(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    held: dict[ops.Op, Register] = {}
    for loop in (op for op in walk(body) if isinstance(op, ops.For)):
        operands = {op: op.a for op in walk(loop.body) if isinstance(op, ops.Wgmma) and isinstance(op.a, Register)}
        if len(set(operands.values())) > 1:
            new = _surely_new(loop)
            held |= {op: register for op, register in operands.items() if register not in new}

    def at_fences(block: list[ops.Op]) -> Iterator[ops.Op]:
        for at, op in enumerate(block):
            if isinstance(op, ops.Fence) and op.kind == "wgmma":
                product = next((later for later in block[at:] if isinstance(later, ops.Wgmma)), op)
                op = attrs.evolve(op, refreshed=held[product]) if product in held else op
            yield op

    return map_bodies(body, at_fences) if held else body
