"""What an operator makes of a call's arguments: named sizes, and a strided view of each array."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Literal

import attrs

from pytile.core.checks import one_of
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.ir.program import Limit
from pytile.kernel.wrappers import Form
from pytile.runtime.arrays import ArrayLayout as ArrayLayout  # for `gemm`, which knows nothing of `runtime`
from pytile.runtime.arrays import TensorSpec as TensorSpec

# Sizes leave room below 2 ** 31 for a last tile that hangs over the edge.
MAX_SIZE = 2**31 - 2**20
Role = Literal["input", "output", "update"]


@attrs.frozen
class View:
    """How a kernel sees one array.

    Each of `axes` is the name of a size, which stays a run-time value, or a length that the kernel is specialised on.
    `strides` are the array's own unless they are given, one for each axis, with None where any would do; so a view may
    merge, reorder or broadcast axes. An "output" has every element written, and the old contents of an "update" count.
    With `is_static`, the kernel is specialised on the strides too.
    """

    layout: ArrayLayout
    axes: tuple[str | int, ...] = attrs.field(converter=tuple[str | int, ...])
    strides: tuple[int | None, ...] = attrs.field(converter=tuple[int | None, ...])
    role: Role = attrs.field(default="input", validator=one_of("input", "output", "update"))
    is_static: bool = False

    @strides.default
    def _own_strides(self) -> tuple[int | None, ...]:
        return self.layout.used_strides

    def __attrs_post_init__(self) -> None:
        if len(self.axes) != len(self.strides):
            raise SpecError(
                f"an array of the shape {self.layout.shape} is seen with the {len(self.axes)} axes {self.axes} and "
                f"{len(self.strides)} strides; pass an array of {len(self.axes)} axes."
            )


@attrs.frozen
class WrappedView:
    """How a kernel sees a wrapper. It holds no sizes, so it is a part of the call's kind too."""

    name: str
    form: Form
    axes: tuple[str | int, ...]
    along: tuple[int | None, ...]  # for each of the axes, the wrapper's own; None where it is broadcast
    contiguous: int | None  # of the wrapper's own axes
    role: Role


@attrs.frozen
class Binding:
    """What `bind_arguments` returns.

    `views` are by the arguments' names, and `sizes` has the value of each name in their axes. `results` are the arrays
    that the call returns, as the caller sees them; those that it was not given, it makes. `scalars` name the numbers
    that the kernel gets. `constants` is whatever else the trace depends on: each value gets a kernel of its own.

    No written array may overlap another argument, but for the (input, output) pairs of `in_place`, which may be the
    very same array. With `returns_list` the results come as a list. `signed` names the sizes that may be negative.
    For a size in `divisors`, the trace knows how much of that power of two divides it.
    """

    sizes: Mapping[str, int]
    views: Mapping[str, View]
    results: Mapping[str, ArrayLayout]
    scalars: Sequence[str] = ()
    constants: Hashable = ()
    in_place: Collection[tuple[str, str]] = ()
    returns_list: bool = False
    signed: Sequence[str] = ()
    divisors: Mapping[str, int] = attrs.Factory(dict)
    _wrapped: tuple[WrappedView, ...] = attrs.field(default=(), kw_only=True, repr=False)  # see parts.py


def wrapped_in(binding: Binding) -> tuple[WrappedView, ...]:
    return binding._wrapped


def written_by(binding: Binding) -> list[str]:
    return [name for name, view in binding.views.items() if view.role != "input"]


def writes_nothing(binding: Binding) -> bool:
    return all(binding.views[name].layout.is_empty for name in written_by(binding))


def size_limit(name: str, size: Index) -> Limit:
    """For an axis that merges several."""
    return Limit(size, MAX_SIZE, f"there are {{}} along {name} in all, and {MAX_SIZE} may be; split the problem.")


def broadcast_strides(name: str, layout: ArrayLayout, shape: Sequence[int]) -> tuple[int | None, ...]:
    """The strides of the array `name` when it is broadcast to `shape`, as in NumPy, for a `View`."""
    missing = len(shape) - len(layout.shape)
    own = list(zip(layout.shape, shape[missing:], layout.used_strides))
    if missing < 0 or not all(length == 1 or length == wanted for length, wanted, _ in own):
        raise SpecError(f"{name} has the shape {layout.shape}, which does not broadcast to {tuple(shape)}.")
    return (0,) * missing + tuple(stride if length == wanted else 0 for length, wanted, stride in own)
