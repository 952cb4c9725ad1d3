"""What a reduction means, which it shares with its gradient."""

from collections.abc import Sequence

import attrs

import pytile as pt
from pytile import fields
from pytile.ops.reductions import functions


def _is_axes(value: object) -> bool:
    return fields.is_int(value) or (isinstance(value, tuple) and all(map(fields.is_int, value)))


@attrs.frozen(repr=False)
class ReduceFields(pt.Operator):
    op: str = attrs.field(validator=fields.one_of("sum", "mean", "max", "min"))
    axis: int | tuple[int, ...] | None = attrs.field(
        default=None, converter=fields.plain, validator=fields.rule(_is_axes, "an int, a tuple of ints, or None")
    )
    elementwise: functions.Function | None = attrs.field(
        default=None, kw_only=True, validator=fields.rule(callable, "a function")
    )
    keepdims: bool = attrs.field(default=False, kw_only=True, converter=fields.plain, validator=fields.flag)

    def __attrs_post_init__(self) -> None:
        functions.check_keywords(self.elementwise)

    def reduced_axes(self, shape: Sequence[int]) -> list[int]:
        """In rising order, and counted from the first."""
        rank = len(shape)
        axes = range(rank) if self.axis is None else self.axis if isinstance(self.axis, tuple) else (self.axis,)
        if not all(-rank <= axis < rank for axis in axes):
            raise pt.SpecError(f"axis={self.axis}, but x has the shape {tuple(shape)}; name axes of those {rank}.")
        if len({axis % rank for axis in axes}) < len(axes):
            raise pt.SpecError(f"axis={self.axis} names an axis of x, which has {rank}, twice; name each once.")
        if self.op in ("max", "min") and any(shape[axis] == 0 for axis in axes):
            raise pt.SpecError(f"x has the shape {tuple(shape)}, so axis={self.axis} is empty, and has no {self.op}.")
        return sorted(axis % rank for axis in axes)

    def result_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        reduced = self.reduced_axes(shape)
        if self.keepdims:
            return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
        return tuple(size for axis, size in enumerate(shape) if axis not in reduced)
