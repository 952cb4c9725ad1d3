"""What the passes share that start a load before its place."""

import attrs

from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Register, Slot, Tensor, counted, slot_variable


def reads_a_constant_array(load: ops.Load, stored: set[Tensor]) -> bool:
    """An input that is also passed as an output must read as it was, so that too may be read earlier."""
    memory = load.access.memory
    return isinstance(memory, Tensor) and memory not in stored and not memory.among


def count_registers(load: ops.Load) -> int:
    return load.access.count * -(-load.access.vector_bytes // 4)


def holder_for(load: ops.Load, suffix: str) -> Register:
    """Narrow elements that are loaded alone stay apart, since joining them would wait for them."""
    return attrs.evolve(load.register, name=f"{load.register.name}_{suffix}", is_loose=load.access.width == 1)


def passed_on(function: str, result: Register, source: Register, like: ops.Op) -> ops.Compute:
    """By "copy" or by "settle"."""
    own, origin = counted(slot_variable(source.slots)), like.origin
    return ops.Compute(source.slots, (Step(Slot(result, own), function, (Slot(source, own),), origin),), origin=origin)
