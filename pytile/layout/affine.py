"""What a descriptor does to the axes of memory, where that is linear.

A convolution's input, padded by 1, swept by 3 taps at a stride of 2, and merged to [pixel, (tap, channel)], has

    dimensions  [Part(N, axis 0, step 1), Part(Wo, axis 1, step 2)], [Part(3, axis 1, step 1), Part(C, axis 2, step 1)]
    starts      0, -1, 0
    padded      {1}
"""

from typing import NamedTuple

from pytile.core.index import Index, same
from pytile.layout.descriptor import (
    StridedAxis,
    TensorDescriptor,
    make_naive_tensor_descriptor,
    memory_axes_of,
    merge_dimensions,
    stages_of,
    strided_axes,
)
from pytile.layout.transforms import Embed, Merge, Pad


class Part(NamedTuple):
    """A digit of a dimension's coordinate, which moves `step` at a time along a memory axis, or along none."""

    length: Index
    axis: int | None
    step: Index


class AffineForm(NamedTuple):
    dimensions: list[list[Part]]  # the slowest part first
    starts: list[Index]  # for each memory axis
    padded: set[int]  # the memory axes that are masked at their own ends
    lengths: tuple[Index, ...]
    strides: tuple[Index, ...]


def affine_form(descriptor: TensorDescriptor) -> AffineForm | None:
    """None if a transform is not linear, or pads anything but a whole axis of memory at both ends."""
    memory_axes = memory_axes_of(descriptor)
    lengths = tuple(axis.length for axis in memory_axes)
    dimensions = [[Part(length, axis, 1)] for axis, length in enumerate(lengths)]
    starts: list[Index] = [0] * len(lengths)
    padded = set()
    for stage in stages_of(descriptor):
        above: dict[int, list[Part]] = {}
        for transform, lower, upper in stage:
            parts = [part for below in lower for part in dimensions[below]]
            if isinstance(transform, Merge):
                above |= {at: parts or [Part(length, None, 0)] for at, length in zip(upper, transform.upper_lengths)}
                continue
            if len(parts) != 1 or (axis := parts[0].axis) is None:
                return None
            length, _, step = parts[0]
            if isinstance(transform, Embed):
                starts[axis] += transform.offset * step
                digits = zip(upper, transform.upper_lengths, transform.coefficients)
                above |= {at: [Part(count, axis, coefficient * step)] for at, count, coefficient in digits}
            elif (
                isinstance(transform, Pad)
                and transform.tests_left
                and transform.tests_right
                and same(length, lengths[axis])
                and same(step, 1)
                and same(starts[axis], 0)
            ):
                starts[axis] -= transform.left
                padded.add(axis)
                above[upper[0]] = [Part(transform.upper_lengths[0], axis, 1)]
            else:
                return None
        dimensions = [above[at] for at in range(len(above))]
    return AffineForm(dimensions, starts, padded, lengths, tuple(axis.stride for axis in memory_axes))


class WholeAxis(NamedTuple):
    """An axis of memory as a digit of a dimension. Where `span` passes `length`, the rest is masked."""

    span: Index
    length: Index
    stride: Index


def whole_axes(descriptor: TensorDescriptor) -> list[list[WholeAxis]] | None:
    """The memory axes that each dimension merges, slowest first; None if it does more than merge and pad ends."""
    if (axes := strided_axes(descriptor)) is not None:
        return [[WholeAxis(length, length, stride) for length, stride in parts] for parts in axes]
    form = affine_form(descriptor)
    if form is None:
        return None
    used = [part.axis for parts in form.dimensions for part in parts if part.axis is not None]
    if sorted(used) != list(range(len(form.lengths))):
        return None
    dimensions: list[list[WholeAxis]] = []
    for parts in form.dimensions:
        dimensions.append([])
        for span, axis, step in parts:
            if axis is None:
                dimensions[-1].append(WholeAxis(span, span, 0))
                continue
            length = form.lengths[axis]
            is_padded = axis in form.padded and isinstance(span, int) and isinstance(length, int) and span > length
            if not (same(step, 1) and same(form.starts[axis], 0) and (is_padded or same(span, length))):
                return None
            dimensions[-1].append(WholeAxis(span, length, form.strides[axis]))
    return dimensions


def coalesced(descriptor: TensorDescriptor) -> tuple[TensorDescriptor, Index]:
    """The same offsets, less a start, from as few strided axes as can be. A masked descriptor stays as it is."""
    form = affine_form(descriptor)
    if form is None or form.padded:
        return descriptor, 0
    axes: list[StridedAxis] = []
    groups = []
    for parts in form.dimensions:
        first = len(axes)
        for length, axis, step in (part for part in parts if not same(part.length, 1)):
            stride = 0 if axis is None else step * form.strides[axis]
            if len(axes) > first and same(axes[-1].stride, length * stride):
                length *= axes.pop().length
            axes.append(StridedAxis(length, stride))
        groups.append(range(first, len(axes)))
    naive = make_naive_tensor_descriptor([axis.length for axis in axes], [axis.stride for axis in axes])
    return merge_dimensions(naive, *groups), sum(start * stride for start, stride in zip(form.starts, form.strides))
