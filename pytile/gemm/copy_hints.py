"""What the copies of `realign` are fitted to, where sizes and strides are known only at run time.

A hint names one of a kind's variables. For a length, it has a typical value, and a long axis has no hint. For a stride,
it has the place among the array's strides, from 1 for the shortest. One more says that an operand's copy follows the
result's order. Hints decide only the speed.
"""

from collections.abc import Iterable, Mapping

from pytile import lang
from pytile.core.checks import is_int
from pytile.core.evaluation import evaluate
from pytile.core.index import Index, Var, same, variables
from pytile.gemm.rounding import Rounding
from pytile.kernel.operator import Bucket
from pytile.kernel.symbols import Symbols
from pytile.layout.descriptor import memory_axes_of

Hints = tuple[tuple[str, int], ...]

_PREFIX = "copied "  # of a bucket's name
FOLLOWING_HINT = ("in the result's order", 1)
FOLLOWING_BUCKET = _PREFIX + FOLLOWING_HINT[0]
_SHORT = 256  # elements, up to which a copy's tile is fitted to an axis
_LONG = 1 << 14  # stands for any other
_TYPICAL_LENGTHS = [Rounding(grain=1, bits=3).largest(length) for length in range(_SHORT + 1)]


def is_hints(value: object) -> bool:
    def is_hint(pair: object) -> bool:
        return (
            isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) and is_int(pair[1]) and pair[1] > 0
        )

    return isinstance(value, tuple) and all(map(is_hint, value))


def _typical_length(length: int) -> int:
    """0 gives no hint."""
    return _TYPICAL_LENGTHS[length] if length <= _SHORT else 0


def hint_buckets(views: Iterable[lang.TensorView], is_folded: bool) -> dict[str, Bucket]:
    """For the arrays that may be copied. The rows of a matrix get none, as their number changes from call to call."""
    buckets = {}
    for view in views:
        axes = memory_axes_of(view.descriptor)
        if all(isinstance(stride, int) for _, stride in axes):  # then the kernel is specialised on the sizes too
            continue
        if is_folded or len(axes) <= 2:
            axes = [axis for axis in axes if same(axis.stride, 1)]
        for length, _ in axes:
            if isinstance(length, Var):
                buckets[_PREFIX + length.name] = Bucket(length, _typical_length)
        strides = [stride for _, stride in axes if isinstance(stride, Var)]
        for stride in strides if len(strides) > 1 else ():
            shorter = sum(abs(other) < abs(stride) for other in strides if other is not stride)
            buckets[_PREFIX + stride.name] = Bucket(1 + shorter, None)
    return buckets


def hints_in(sizes: Mapping[str, int]) -> Hints | None:
    """From the values of a call's buckets."""
    hints = [(name.removeprefix(_PREFIX), size) for name, size in sizes.items() if name.startswith(_PREFIX) and size]
    return tuple(hints) or None


class Typical:
    """Gives an index a typical value. Those of strides are only in the right order."""

    def __init__(self, hints: Hints | None, symbols: Symbols) -> None:
        self._hints = dict(hints or ())
        self.follows_result = FOLLOWING_HINT in (hints or ())
        self.lengths = frozenset(variable for size in symbols.sizes.values() for variable in variables(size))

    def _value(self, variable: Var, unhinted: int) -> int:
        if variable in self.lengths:
            return self._hints.get(variable.name, unhinted)
        return _LONG * self._hints.get(variable.name, 1)

    def __call__(self, index: Index) -> int:
        return evaluate(index, {variable: self._value(variable, _LONG) for variable in variables(index)})

    def at_least(self, length: Index) -> int:
        """If the long axes are only just too long for a hint."""
        return evaluate(length, {variable: self._value(variable, _SHORT) for variable in variables(length)})
