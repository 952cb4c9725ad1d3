"""The kind of a call's arguments: all that a trace may assume of them. Sizes and strides stay run-time values."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import attrs

from pytile.core.dtypes import DType
from pytile.core.index import INT32_MAX, Index, Var
from pytile.ir.values import Tensor
from pytile.kernel.binding import MAX_SIZE, Binding, View
from pytile.lang.view import TensorView
from pytile.layout.descriptor import make_naive_tensor_descriptor

# Under this span, byte offsets and their partial sums fit in 32 bits, and AMD's buffer loads reach every element.
NARROW_BYTES = 2**30


class Stride(NamedTuple):
    fixed: int | None  # None for a run-time value
    multiple: int = 1

    def __str__(self) -> str:
        return str(self.fixed) if self.fixed is not None else f"a non-zero multiple of {self.multiple}"


@attrs.frozen
class ViewKind:
    name: str
    dtype: DType
    role: str
    axes: tuple[str | int, ...]
    strides: tuple[Stride, ...]
    alignment: int
    wide: bool
    reversed: bool

    def mismatches(self, view: View) -> Iterator[str]:
        other = view_kind(self.name, view)
        if (other.dtype, other.axes, other.role) != (self.dtype, self.axes, self.role):
            yield f"is {other.dtype} with the axes {other.axes}, not {self.dtype} with {self.axes}"
            return
        for axis, (stride, wanted) in enumerate(zip(view.strides, self.strides)):
            if stride is not None and (
                stride != wanted.fixed if wanted.fixed is not None else not stride or stride % wanted.multiple
            ):
                yield f"has the stride {stride} along {self.axes[axis]}, not {wanted}"
        if view.layout.alignment < self.alignment:
            yield f"starts on a multiple of {view.layout.alignment} bytes, not {self.alignment}"
        if other.wide > self.wide:
            yield f"spans {NARROW_BYTES} bytes or more, which needs 64-bit offsets"
        if other.reversed > self.reversed:
            yield "has a negative stride"

    def settled(self, view: View) -> tuple[int, ...]:
        """The view's strides, with a fitting one wherever any would do."""
        free = [wanted.multiple if wanted.fixed is None else wanted.fixed for wanted in self.strides]
        return tuple(default if stride is None else stride for stride, default in zip(view.strides, free))


def view_kind(name: str, view: View) -> ViewKind:
    layout, strides = view.layout, list(view.strides)
    free = [axis for axis in range(len(strides))[-2:] if strides[axis] is None]
    if free and 1 not in strides and not view.is_static:
        strides[free[-1]] = 1
    # Alignment matters only to vectors, which need a stride of 1.
    vector = max(1, layout.alignment // layout.dtype.itemsize) if 1 in strides else 1
    kinds = tuple(
        Stride(s or 0) if s in (0, 1) or view.is_static else Stride(None, math.gcd(s or 0, vector)) for s in strides
    )
    start, stop = layout.extent
    alignment = vector * layout.dtype.itemsize
    return ViewKind(name, layout.dtype, view.role, view.axes, kinds, alignment, stop - start >= NARROW_BYTES, start < 0)


@attrs.frozen
class Kind:
    views: tuple[ViewKind, ...]
    multiples: tuple[tuple[str, int], ...]  # for each size, a number that divides it
    scalars: tuple[str, ...]
    constants: Hashable
    signed: tuple[str, ...]

    @staticmethod
    def of(binding: Binding) -> "Kind":
        views = tuple(view_kind(name, view) for name, view in binding.views.items())
        multiples = {name: binding.multiples.get(name, 1) for name in binding.sizes}
        for view in views:
            for axis, stride in zip(view.axes, view.strides):
                if isinstance(axis, str) and stride.fixed == 1:
                    vector = math.gcd(binding.sizes[axis], view.alignment // view.dtype.itemsize)
                    multiples[axis] = max(multiples[axis], vector)
        return Kind(views, tuple(multiples.items()), tuple(binding.scalars), binding.constants, tuple(binding.signed))

    def mismatches(self, binding: Binding) -> list[str]:
        own = {view.name: view for view in self.views}
        if own.keys() != binding.views.keys() or set(self.scalars) != set(binding.scalars):
            return [
                f"the arrays are {list(binding.views)} and the numbers {list(binding.scalars)}, "
                f"not {list(own)} and {list(self.scalars)}"
            ]
        found = [f"{name} {reason}" for name, view in binding.views.items() for reason in own[name].mismatches(view)]
        if not found and (binding.constants, tuple(binding.signed)) != (self.constants, self.signed):
            found.append(f"the constants are {binding.constants}, not {self.constants}")
        sizes = [] if found else [(name, binding.sizes[name], multiple) for name, multiple in self.multiples]
        return found + [
            f"{name} is {size}, not a multiple of {multiple}" for name, size, multiple in sizes if size % multiple
        ]


class Symbols:
    """A kind's arrays as views, with a variable for each run-time size and stride."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.compute_units = Var("compute_units", 1, 1 << 16)
        self.sizes = {
            name: Var(name, -MAX_SIZE * (name in kind.signed), MAX_SIZE, multiple) for name, multiple in kind.multiples
        }
        self._strides: dict[str, list[Index]] = {}
        self.tensors = {v.name: Tensor(v.name, v.dtype, v.role, v.alignment, v.wide, v.reversed) for v in kind.views}
        for view in kind.views:
            most = 2**62 if view.wide else INT32_MAX
            self._strides[view.name] = [
                Var(f"{view.name}_stride{axis}", -most if view.reversed else 1, most, multiple)
                if fixed is None
                else fixed
                for axis, (fixed, multiple) in enumerate(view.strides)
            ]
        self.views = self._views(self.sizes, self._strides)
        strides = [stride for own in self._strides.values() for stride in own if isinstance(stride, Var)]
        self.variables = frozenset([self.compute_units, *self.sizes.values(), *strides])

    def _views(
        self, sizes: Mapping[str, Index], strides: Mapping[str, "list[Index] | tuple[int, ...]"]
    ) -> dict[str, TensorView]:
        views = {}
        for view in self.kind.views:
            lengths = [sizes[axis] if isinstance(axis, str) else axis for axis in view.axes]
            views[view.name] = TensorView(
                self.tensors[view.name], make_naive_tensor_descriptor(lengths, strides[view.name])
            )
        return views

    def actual_views(self, binding: Binding) -> dict[str, TensorView]:
        """The views with one call's sizes, for choosing defaults."""
        return self._views(
            binding.sizes, {view.name: view.settled(binding.views[view.name]) for view in self.kind.views}
        )

    def values(self, binding: Binding, compute_units: int) -> dict[Var, int]:
        values = {self.compute_units: compute_units} | {var: binding.sizes[name] for name, var in self.sizes.items()}
        for view in self.kind.views:
            pairs = zip(self._strides[view.name], view.settled(binding.views[view.name]))
            values |= {stride: value for stride, value in pairs if isinstance(stride, Var)}
        return values
