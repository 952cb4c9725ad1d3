"""What the copies of `realign` are fitted to, where sizes and strides are known only at run time.

A hint names one of a kind's variables. For a length, it has a typical value, and a long axis has no hint. For a stride,
it has the place among the array's strides, from 1 for the shortest. One more says that an operand's copy follows the
result's order, and another that a copy may be too large for AMD's buffers. Hints decide only the speed.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from pytile import lang
from pytile.core.checks import is_int
from pytile.core.evaluation import evaluate
from pytile.core.index import Index, Var, maximum, same, variables
from pytile.gemm.rounding import Rounding
from pytile.kernel.kind import NARROW_BYTES
from pytile.kernel.operator import Bucket
from pytile.kernel.symbols import Symbols
from pytile.layout.descriptor import memory_axes_of

Hints = tuple[tuple[str, int], ...]

_PREFIX = "copied "  # of a bucket's name
FOLLOWING_HINT = ("in the result's order", 1)
FOLLOWING_BUCKET = _PREFIX + FOLLOWING_HINT[0]
_LARGE_BUCKET = _PREFIX + "past a buffer"
LINE_BYTES = 128  # to which a copy's rows are padded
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


def _most_bytes_of_copy(view: lang.TensorView, is_folded: bool) -> Index:
    """Whichever axis is padded. Batches that are folded into the rows are not."""
    lengths = [length for length, _ in memory_axes_of(view.descriptor)]
    padded = range(len(lengths))[-2:] if is_folded else range(len(lengths))
    rows = sum(math.prod(lengths[:axis] + lengths[axis + 1 :]) for axis in padded)
    return math.prod(lengths) * view.dtype.itemsize + rows * LINE_BYTES


def _is_past_a_buffer(nbytes: int) -> int:
    return int(nbytes >= NARROW_BYTES)


def buffer_buckets(views: Sequence[lang.TensorView], is_folded: bool) -> dict[str, Bucket]:
    """For the same arrays, on a target that has buffers."""
    if not views:
        return {}
    most = functools.reduce(maximum, (_most_bytes_of_copy(view, is_folded) for view in views))
    return {_LARGE_BUCKET: Bucket(most, _is_past_a_buffer)}


def hints_in(sizes: Mapping[str, int]) -> Hints | None:
    """From the values of a call's buckets."""
    hints = [(name.removeprefix(_PREFIX), size) for name, size in sizes.items() if name.startswith(_PREFIX) and size]
    return tuple(hints) or None


class Typical:
    """Gives an index a typical value. Those of strides are only in the right order."""

    def __init__(self, hints: Hints | None, symbols: Symbols) -> None:
        self._hints = dict(hints or ())
        self.has_hints = bool(hints)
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
