"""A tensor descriptor maps coordinates to an offset, in elements, through a chain of transforms.

image = make_naive_tensor_descriptor_packed((4, 6))           offset(1, 2) = 8
flat = transform_tensor_descriptor(image, [make_merge_transform((6, 4))], [(1, 0)], [(0,)])
                                                              offset(9) = image.offset(1, 2): column by column
"""

from collections.abc import Sequence
from typing import NamedTuple, cast, overload

import attrs

from pytile.core.index import Evaluated, Index, IndexOrArray, all_of
from pytile.core.origin import refuse
from pytile.layout.transforms import Merge, Transform, make_merge_transform, packed_strides


class Link(NamedTuple):
    transform: Transform
    lower: tuple[int, ...]
    upper: tuple[int, ...]


@attrs.frozen(eq=False)
class TensorDescriptor:
    """Made by `make_naive_tensor_descriptor` and `transform_tensor_descriptor`."""

    lengths: tuple[Index, ...]
    element_space_size: Index
    _base_lengths: tuple[Index, ...]
    _base_strides: tuple[Index, ...]
    _stages: tuple[tuple[Link, ...], ...] = ()  # nearest memory first

    # Ints fit the first two forms. They give an `Index`, since the strides may be traced; arrays need constant ones.
    @overload
    def locate(self, coordinates: Sequence[Index]) -> tuple[Index, Index]: ...  # type: ignore[overload-overlap]
    @overload
    def locate(self, coordinates: Sequence[Evaluated]) -> tuple[Evaluated, Evaluated]: ...
    @overload
    def locate(self, coordinates: Sequence[IndexOrArray]) -> tuple[IndexOrArray, IndexOrArray]: ...
    def locate(self, coordinates: Sequence[IndexOrArray]) -> tuple[IndexOrArray, IndexOrArray]:
        """The offset of an element, and whether every pad accepts it. Top lengths are not tested."""
        coordinates, is_valid = _lowered(self, coordinates)
        return sum(index * stride for index, stride in zip(coordinates, self._base_strides)), is_valid

    @overload
    def offset(self, *coordinates: Index) -> Index: ...  # type: ignore[overload-overlap]
    @overload
    def offset(self, *coordinates: Evaluated) -> Evaluated: ...
    @overload
    def offset(self, *coordinates: IndexOrArray) -> IndexOrArray: ...
    def offset(self, *coordinates: IndexOrArray) -> IndexOrArray:
        """The offset of an element, whether or not a pad accepts it."""
        return self.locate(coordinates)[0]


def _lowered(
    descriptor: TensorDescriptor, coordinates: Sequence[IndexOrArray]
) -> tuple[Sequence[IndexOrArray], IndexOrArray]:
    if len(coordinates) != len(descriptor.lengths):
        refuse(f"{len(coordinates)} coordinates index a descriptor of {len(descriptor.lengths)} dimensions.")
    tests = []
    for stage in reversed(descriptor._stages):
        below: dict[int, IndexOrArray] = {}
        for transform, lower, upper in stage:
            above = [coordinates[axis] for axis in upper]
            below.update(zip(lower, transform.lower(above)))
            tests.append(transform.valid(above))
        coordinates = [below[axis] for axis in range(len(below))]
    return coordinates, all_of(tests)


def memory_coordinates(descriptor: TensorDescriptor, coordinates: Sequence[Index]) -> tuple[Sequence[Index], Index]:
    """An element's coordinates along the axes below all the transforms, and whether every pad accepts it."""
    return cast("tuple[Sequence[Index], Index]", _lowered(descriptor, coordinates))


class StridedAxis(NamedTuple):
    length: Index
    stride: Index


def memory_axes_of(descriptor: TensorDescriptor) -> list[StridedAxis]:
    """The axes below all the transforms."""
    return [StridedAxis(*axis) for axis in zip(descriptor._base_lengths, descriptor._base_strides)]


def stages_of(descriptor: TensorDescriptor) -> tuple[tuple[Link, ...], ...]:
    """One for each call of `transform_tensor_descriptor`, nearest memory first."""
    return descriptor._stages


def strided_axes(descriptor: TensorDescriptor) -> list[list[StridedAxis]] | None:
    """The memory axes that each dimension merges, slowest first; None if the chain does more than merge."""
    axes = [[axis] for axis in memory_axes_of(descriptor)]
    for stage in descriptor._stages:
        above: dict[int, list[StridedAxis]] = {}
        for transform, lower, upper in stage:
            if not isinstance(transform, Merge):
                return None
            for axis, length in zip(upper, transform.upper_lengths):
                above[axis] = [part for below in lower for part in axes[below]] or [StridedAxis(length, 0)]
        axes = [above[axis] for axis in range(len(above))]
    return axes


def make_naive_tensor_descriptor(lengths: Sequence[Index], strides: Sequence[Index]) -> TensorDescriptor:
    """A strided tensor. Strides count elements."""
    if len(lengths) != len(strides):
        refuse(
            f"the lengths {tuple(lengths)} and strides {tuple(strides)} differ in number; give one of each per axis."
        )
    size = 1 + sum((length - 1) * stride for length, stride in zip(lengths, strides))
    return TensorDescriptor(tuple(lengths), size, tuple(lengths), tuple(strides))


def make_naive_tensor_descriptor_packed(lengths: Sequence[Index]) -> TensorDescriptor:
    """A row-major tensor with no gaps."""
    return make_naive_tensor_descriptor(lengths, packed_strides(lengths))


def transform_tensor_descriptor(
    descriptor: TensorDescriptor,
    transforms: Sequence[Transform],
    lower_ids: Sequence[Sequence[int]],
    upper_ids: Sequence[Sequence[int]],
) -> TensorDescriptor:
    """Transform i consumes the old dimensions `lower_ids[i]` and yields the new ones numbered `upper_ids[i]`."""
    if not len(transforms) == len(lower_ids) == len(upper_ids):
        refuse(f"{len(transforms)} transforms have {len(lower_ids)} lower and {len(upper_ids)} upper lists of ids.")
    stage = tuple(Link(t, tuple(lower), tuple(upper)) for t, lower, upper in zip(transforms, lower_ids, upper_ids))
    consumed = sorted(axis for link in stage for axis in link.lower)
    if consumed != list(range(len(descriptor.lengths))):
        refuse(f"lower_ids names {consumed}; it must name each of the {len(descriptor.lengths)} old dimensions once.")
    made = sorted(axis for link in stage for axis in link.upper)
    if made != list(range(len(made))):
        refuse(f"upper_ids names {made}; it must name each of 0 to {len(made) - 1} once.")
    lengths: dict[int, Index] = {}
    for number, (transform, lower, upper) in enumerate(stage):
        needs, gives = len(transform.lower_lengths), len(transform.upper_lengths)
        if (len(lower), len(upper)) != (needs, gives):
            refuse(f"transform {number} takes {needs} dimensions and gives {gives}, but has the ids {lower}, {upper}.")
        for axis, wanted in zip(lower, transform.lower_lengths):
            actual = descriptor.lengths[axis]
            if isinstance(wanted, int) and isinstance(actual, int) and wanted != actual:
                refuse(f"transform {number} expects dimension {axis} to have length {wanted}, but it has {actual}.")
        lengths.update(zip(upper, transform.upper_lengths))
    return attrs.evolve(descriptor, lengths=tuple(lengths[axis] for axis in made), stages=(*descriptor._stages, stage))


def merge_dimensions(descriptor: TensorDescriptor, *groups: Sequence[int]) -> TensorDescriptor:
    """One dimension for each group of old ones. Groups of one transpose; an empty group has length 1."""
    lengths = [[descriptor.lengths[axis] for axis in group] for group in groups]
    merges = [make_merge_transform(group) for group in lengths]
    return transform_tensor_descriptor(descriptor, merges, groups, [(axis,) for axis in range(len(groups))])
