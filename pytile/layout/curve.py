"""The order in which a tile is visited, piece by piece.

SpaceFillingCurve((2, 6), order=(0, 1), scalars_per_access=(1, 2))      0 0 1 1 2 2
                                                                        5 5 4 4 3 3
"""

import math

import attrs

from pytile.core.checks import flag, is_int, plain, rule
from pytile.core.errors import SpecError

_positive = rule(lambda v: isinstance(v, tuple) and all(is_int(n) and n > 0 for n in v), "a tuple of positive ints")
_axes = rule(lambda v: isinstance(v, tuple) and all(map(is_int, v)), "a tuple of axis numbers, slowest first")


@attrs.frozen
class SpaceFillingCurve:
    """`order` lists the dimensions slowest first. With `snake`, every other run goes backwards."""

    lengths: tuple[int, ...] = attrs.field(converter=plain, validator=_positive)
    order: tuple[int, ...] = attrs.field(converter=plain, validator=_axes)
    scalars_per_access: tuple[int, ...] = attrs.field(converter=plain, validator=_positive)
    snake: bool = attrs.field(default=True, validator=flag)

    def __attrs_post_init__(self) -> None:
        axes = tuple(range(len(self.lengths)))
        if tuple(sorted(self.order)) != axes:
            raise SpecError(f"SpaceFillingCurve: order={self.order} must be a permutation of {axes}.")
        steps = self.scalars_per_access
        if len(steps) != len(axes) or any(length % step for length, step in zip(self.lengths, steps)):
            raise SpecError(f"SpaceFillingCurve: scalars_per_access={steps} must divide lengths={self.lengths}.")

    @property
    def num_access(self) -> int:
        return math.prod(self.lengths) // math.prod(self.scalars_per_access)

    def index(self, access: int) -> tuple[int, ...]:
        """The coordinates at which an access starts."""
        if not 0 <= access < self.num_access:
            raise SpecError(f"SpaceFillingCurve: access {access} is not one of its {self.num_access}, counted from 0.")
        start = [0] * len(self.lengths)
        for axis in reversed(self.order):
            count = self.lengths[axis] // self.scalars_per_access[axis]
            access, digit = divmod(access, count)
            start[axis] = (count - 1 - digit if self.snake and access % 2 else digit) * self.scalars_per_access[axis]
        return tuple(start)

    def forward_step(self, access: int) -> tuple[int, ...]:
        """The move from this access to the next."""
        return tuple(to - at for at, to in zip(self.index(access), self.index(access + 1)))
