"""The arithmetic of one element. A `Compute` op runs a list of these steps for each slot."""

import attrs

from pytile.core.origin import Origin
from pytile.ir.values import Node, Operand, Slot

# What a `Step` can compute. Operands share one type, except for a select's condition. An index is an
# int32, cut to its low bits, except for "from_index", which converts all of it to the result's type.
FUNCTIONS = (
    *("copy", "cast", "truncate", "select", "from_index", "bitcast"),
    *("add", "sub", "mul", "div", "floordiv", "mod", "pow", "neg", "abs", "max", "min"),
    *("lt", "le", "eq", "ne", "and", "or", "xor", "not", "shift_left", "shift_right", "mul_hi"),
    *("exp2", "log2", "sqrt", "reciprocal", "floor", "rint", "round_to_tf32"),
)


@attrs.frozen(eq=False)
class Step(Node):
    result: Slot
    function: str
    operands: tuple[Operand, ...]
    origin: Origin
