"""Adds 16-bit floats to global memory two at a time on AMD, where they are proved to come in aligned pairs."""

import attrs

from pytile.core.dtypes import BF16, F16
from pytile.ir import ops
from pytile.ir.passes.vectorize import widest
from pytile.ir.walk import map_ops
from pytile.targets import Target


def pair_atomic_adds(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    """Even with no instruction for a pair, it halves the swaps, and two of them no longer fight over one word."""

    def paired(op: ops.Op) -> ops.Op:
        if type(op) is not ops.Store or op.combine != "atomic_add" or op.register.dtype not in (F16, BF16):
            return op
        (access,) = widest(op.access, most_bytes=4)
        return attrs.evolve(op, access=access)

    return map_ops(body, paired) if target.vendor == "amd" else body
