"""The kind of a call's arguments: all that a trace may assume of them. Sizes and strides stay run-time values."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from pytile.core.dtypes import DType
from pytile.kernel.arguments import Constant
from pytile.kernel.binding import Binding, Role, View, WrappedView, wrapped_in

# Under this span, byte offsets and their partial sums fit in 32 bits, and AMD's buffer loads reach every element.
NARROW_BYTES = 2**30
_WRAPPED_VECTOR = 32  # elements; 16 bytes of the narrowest


def _dividing_part(size: int, power_of_two: int) -> int:
    """As `math.gcd`, which would need the size's whole value."""
    while power_of_two > 1 and size % power_of_two != 0:
        power_of_two //= 2
    return power_of_two


class Stride(NamedTuple):
    fixed: int | None  # None for a run-time value
    multiple: int = 1

    def admits(self, stride: int) -> bool:
        if self.fixed is not None:
            return stride == self.fixed
        return stride != 0 and stride % self.multiple == 0

    @property
    def example(self) -> int:
        return self.multiple if self.fixed is None else self.fixed

    def __str__(self) -> str:
        return str(self.fixed) if self.fixed is not None else f"a non-zero multiple of {self.multiple}"


def _stride_kind(stride: int | None, is_static: bool, vector: int) -> Stride:
    if stride is None:
        return Stride(0) if is_static else Stride(None, vector)
    if is_static or stride in (0, 1):
        return Stride(stride)
    return Stride(None, _dividing_part(stride, vector))


def _is_wide(view: View) -> bool:
    start, stop = view.layout.extent
    return stop - start >= NARROW_BYTES


def _is_reversed(view: View) -> bool:
    return view.layout.extent[0] < 0


@attrs.frozen
class ViewKind:
    name: str
    dtype: DType
    role: Role
    axes: tuple[str | int, ...]
    strides: tuple[Stride, ...]
    alignment: int
    wide: bool
    reversed: bool

    @staticmethod
    def of(name: str, view: View) -> "ViewKind":
        layout, strides = view.layout, list(view.strides)
        free = [axis for axis in range(len(strides))[-2:] if strides[axis] is None]
        if free and 1 not in strides and not view.is_static:
            strides[free[-1]] = 1
        # Alignment matters only to vectors, which need a stride of 1.
        vector = max(1, layout.alignment // layout.dtype.itemsize) if 1 in strides else 1
        kinds = tuple(_stride_kind(stride, view.is_static, vector) for stride in strides)
        alignment = vector * layout.dtype.itemsize
        return ViewKind(name, layout.dtype, view.role, view.axes, kinds, alignment, _is_wide(view), _is_reversed(view))

    def mismatches(self, view: View) -> Iterator[str]:
        dtype = view.layout.dtype
        if (dtype, view.axes, view.role) != (self.dtype, self.axes, self.role):
            yield f"is {dtype} with the axes {view.axes}, not {self.dtype} with {self.axes}"
            return
        for axis, stride, wanted in zip(self.axes, view.strides, self.strides):
            if stride is not None and not wanted.admits(stride):
                yield f"has the stride {stride} along {axis}, not {wanted}"
        if view.layout.alignment < self.alignment:
            yield f"starts on a multiple of {view.layout.alignment} bytes, not {self.alignment}"
        if not self.wide and _is_wide(view):
            yield f"spans {NARROW_BYTES} bytes or more, which needs 64-bit offsets"
        if not self.reversed and _is_reversed(view):
            yield "has a negative stride"


def _constants_of(binding: Binding) -> Constant:
    """Values that are equal and spelt apart, as 1 and 1.0 are, may give different kernels."""
    return Constant(binding.constants, repr(binding.constants))


@attrs.frozen(cache_hash=True)
class Kind:
    views: tuple[ViewKind, ...]
    multiples: tuple[tuple[str, int], ...]  # for each size, a number that divides it
    scalars: tuple[str, ...]
    constants: Constant
    signed: tuple[str, ...]
    wrapped: tuple[WrappedView, ...]

    @staticmethod
    def of(binding: Binding) -> "Kind":
        views = tuple(ViewKind.of(name, view) for name, view in binding.views.items())
        noted = {name: binding.divisors.get(name, 1) for name in binding.sizes}
        for view in views:
            for axis, stride in zip(view.axes, view.strides):
                if isinstance(axis, str) and stride.fixed == 1:  # vectors run along it
                    noted[axis] = max(noted[axis], view.alignment // view.dtype.itemsize)
        for wrapped in wrapped_in(binding):
            for axis, own in zip(wrapped.axes, wrapped.along):
                if isinstance(axis, str) and own is not None and own == wrapped.contiguous:
                    noted[axis] = max(noted[axis], _WRAPPED_VECTOR)
        multiples = tuple((name, _dividing_part(size, noted[name])) for name, size in binding.sizes.items())
        scalars, signed = tuple(binding.scalars), tuple(binding.signed)
        return Kind(views, multiples, scalars, _constants_of(binding), signed, wrapped_in(binding))

    def mismatches(self, binding: Binding) -> list[str]:
        """Why a kernel for this kind cannot serve the call. It may well serve one of a stricter kind."""
        own = {view.name: view for view in self.views}
        if own.keys() != binding.views.keys() or set(self.scalars) != set(binding.scalars):
            return [
                f"the arrays are {list(binding.views)} and the numbers {list(binding.scalars)}, "
                f"not {list(own)} and {list(self.scalars)}"
            ]
        found = [f"{name} {reason}" for name, view in binding.views.items() for reason in own[name].mismatches(view)]
        found += [
            f"{wrapped.name} has another format or order of axes"
            for wrapped in wrapped_in(binding)
            if wrapped not in self.wrapped
        ]
        if found:
            return found
        if (_constants_of(binding), tuple(binding.signed)) != (self.constants, self.signed):
            return [f"the constants are {binding.constants}, not {self.constants}"]
        return [
            f"{name} is {binding.sizes[name]}, not a multiple of {multiple}"
            for name, multiple in self.multiples
            if binding.sizes[name] % multiple != 0
        ]
