"""The arithmetic of one element. A `Compute` op runs a list of these steps for each slot."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from pytile.core.dtypes import ELEMENT_TYPES, DType, convert, is_float
from pytile.core.errors import SpecError
from pytile.core.origin import Origin
from pytile.ir.values import Node, Operand, Slot

# What a `Step` can compute. Operands share one type, except for a select's condition. An index is an
# int32, cut to its low bits, except for "from_index", which converts all of it to the result's type.
FUNCTIONS = (
    *("copy", "cast", "truncate", "select", "from_index", "bitcast"),
    *("add", "sub", "mul", "div", "floordiv", "mod", "pow", "neg", "abs", "max", "min"),
    *("lt", "le", "eq", "ne", "and", "or", "xor", "not", "shift_left", "shift_right", "mul_hi"),
    *("exp2", "log2", "sqrt", "reciprocal", "floor", "rint", "round_to_tf32", "sin", "cos"),
    *("max_of_many", "min_of_many"),  # of any number of fp32 operands; a pass makes them
    "settle",  # as "copy", but the compiler moves no arithmetic across it; a pass makes it
    "fmax",  # of two fp32 numbers; the other if one is NaN
    "unpack",  # of a wider element and a position in it, counted from the lowest bits
    "unpack_float4",  # as "unpack" to a 4-bit float, which is then widened; a pass makes it
    "pack",  # of all the narrower elements, the lowest bits first
    "random",  # of a uint64 seed, and a counter of 32 or 64 bits
    "inline_asm",  # in an `AssemblyStep`, of any types
)


@attrs.frozen(eq=False)
class Step(Node):
    result: Slot
    function: str
    operands: tuple[Operand, ...]
    origin: Origin


@attrs.frozen(eq=False)
class AssemblyStep(Step):
    """The compiler gets the `text`, and the simulator calls `meaning`."""

    text: str
    meaning: Callable[..., object]


def apply_meaning(
    meaning: Callable[..., object], operands: Sequence[np.ndarray], dtype: DType, origin: Origin
) -> np.ndarray:
    """What a user's assembly is said to give. An integer keeps its low bits, as it would in a register."""
    arrays = [array.copy() for array in np.broadcast_arrays(*operands)]  # it may change them
    result = np.asarray(meaning(*arrays))
    is_number = result.dtype.kind in "biuf" or result.dtype in ELEMENT_TYPES
    if result.shape != arrays[0].shape or not is_number:
        raise SpecError(
            f"{origin}: the meaning of lang.inline_asm gave {result.dtype} of the shape {result.shape} for arrays of "
            f"{arrays[0].shape}; it must give a number for each element."
        )
    return convert(result, dtype) if is_float(result.dtype) else result.astype(dtype)
