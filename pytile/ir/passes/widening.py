"""Widens 4-bit and 8-bit floats straight to 16 bits on AMD. That is exact, so the rounding of the way through fp32 is
wasted. Where an instruction takes 4-bit floats two to a byte, they are not unpacked first either.
"""

import attrs

from pytile.core.dtypes import BF16, E2M1, F16, F32
from pytile.core.index import same
from pytile.ir import ops
from pytile.ir.passes.producers import fold_producers
from pytile.ir.steps import Step
from pytile.ir.values import Slot, slot_variable
from pytile.targets import Target
from pytile.targets.target import converts_by_instruction


def widen_directly(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    def joined(producer: ops.Compute, step: Step) -> Step | None:
        (first,) = producer.steps
        source, operand = first.operands[0], step.operands[0]
        if step.function != "cast" or not isinstance(source, Slot) or not isinstance(operand, Slot):
            return None
        is_in_pairs = producer.count % 2 == 0 and step.result.register.slots == producer.count
        if not is_in_pairs or not same(operand.index, slot_variable(producer.count)):
            return None
        narrow, between, wide = source.register.dtype, first.result.register.dtype, step.result.register.dtype

        if first.function == "unpack" and (between, wide) == (E2M1, F32) and target.has("scaled_conversions"):
            return attrs.evolve(step, function="unpack_float4", operands=first.operands)
        is_small_float = first.function == "cast" and (narrow == E2M1 or converts_by_instruction(target, narrow))
        if between == F32 and wide in (F16, BF16) and (is_small_float or first.function == "unpack_float4"):
            return attrs.evolve(step, function=first.function, operands=first.operands)
        return None

    return fold_producers(body, joined) if target.vendor == "amd" else body
