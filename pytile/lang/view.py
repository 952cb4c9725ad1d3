"""A tensor view is memory seen through a descriptor."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn, cast

import attrs

from pytile.core.dtypes import DType
from pytile.core.index import Index, Var, all_of, bounds, same, variables
from pytile.core.origin import refuse
from pytile.ir.passes.vectorize import widest
from pytile.ir.values import Access, Bounds, LdsBuffer, Tensor, slot_variable
from pytile.layout.affine import affine_form, coalesced
from pytile.layout.descriptor import TensorDescriptor, merge_dimensions, strided_axes, transform_tensor_descriptor
from pytile.layout.transforms import Transform


@attrs.frozen(eq=False, kw_only=True)
class Source:
    """Where a derived view's elements come from: see sources.py."""

    tags: tuple[int, ...]

    @property
    def nature(self) -> str:
        """The end of a sentence about its view."""
        raise NotImplementedError

    @property
    def is_computed(self) -> bool:
        """Whether the elements lie nowhere in memory, and so have to pass through registers."""
        return True


@attrs.frozen(eq=False)
class Bands:
    """A view whose rows are those of `whole` in another order, in bands of `rows`. Bulk copies take them from there."""

    whole: "TensorView"
    rows: int
    row_in_whole: Callable[[Index], Index]


@attrs.frozen(eq=False, repr=False)
class TensorView:
    """A kernel's array argument, or a buffer from `allocate_lds`."""

    _memory: Tensor | LdsBuffer
    descriptor: TensorDescriptor
    _start: Index = 0  # elements
    _unchecked: frozenset[int] = frozenset()
    _stage_size: int = 0  # elements
    # See `Access`.
    _may_be_output: bool = False
    _stores_apart: bool = False
    _stands_for_input: bool = False  # a workspace that an earlier launch has filled
    _source: Source | None = None  # with one, the memory is only a stand-in
    _bands: Bands | None = None
    # Tiles belong to a later module, which sets this.
    read_elements: ClassVar["Callable[[TensorView, tuple[object, ...]], object]"]

    @property
    def dtype(self) -> DType:
        return self._memory.dtype

    @property
    def shape(self) -> tuple[Index, ...]:
        return self.descriptor.lengths

    def with_descriptor(self, descriptor: TensorDescriptor) -> "TensorView":
        """The same memory, seen another way."""
        return attrs.evolve(self, descriptor=descriptor, unchecked=frozenset(), bands=None)

    def transform(
        self, transforms: Sequence[Transform], lower_ids: Sequence[Sequence[int]], upper_ids: Sequence[Sequence[int]]
    ) -> "TensorView":
        """See `transform_tensor_descriptor`."""
        return self.with_descriptor(transform_tensor_descriptor(self.descriptor, transforms, lower_ids, upper_ids))

    def merge(self, *groups: Sequence[int]) -> "TensorView":
        """One axis for each group of axes: `merge([1], [0])` transposes, and an empty group adds an axis of 1."""
        return self.with_descriptor(merge_dimensions(self.descriptor, *groups))

    @property
    def mT(self) -> "TensorView":
        """With the last two axes exchanged."""
        rank = len(self.shape)
        if rank < 2:
            refuse(f"{self} has no two axes to exchange.")
        return self.merge(*([axis] for axis in (*range(rank - 2), rank - 1, rank - 2)))

    def in_bounds(self, *axes: int) -> "TensorView":
        """Promises that windows never pass the ends of these axes, which then need no mask. The simulator checks."""
        return attrs.evolve(self, unchecked=self._unchecked | {axis % len(self.shape) for axis in axes})

    def stage(self, number: Index) -> "TensorView":
        """One of the copies that `allocate_lds(stages=)` made."""
        if not self._stage_size:
            refuse(f"{self._memory.name} has no stages; they come from lang.allocate_lds(..., stages=n).")
        return attrs.evolve(self, start=self._start + number * self._stage_size)

    def __getitem__(self, key: object) -> float:
        """`view[i, j]` is one element, or with tiles of integers a gather. What lies outside reads 0, as -1 does.

        The result is a tile. Those belong to a later module, so here its type is `float`, which combines with them.
        """
        return cast(float, TensorView.read_elements(self, key if isinstance(key, tuple) else (key,)))

    def _not_offered(self, *_: object) -> NoReturn:
        refuse(
            f"{self._memory.name} lies in GPU memory, so Python cannot iterate over it or assign to its items; loop "
            "with lang.range, and write with lang.store_tile or lang.scatter."
        )

    __iter__ = __setitem__ = _not_offered

    def __repr__(self) -> str:
        return f"TensorView({self._memory.name}, shape={self.shape}, dtype={self.dtype})"


def memory_of(view: TensorView) -> Tensor | LdsBuffer:
    return view._memory


def tensor_of(view: TensorView) -> Tensor:
    """The memory of a view that is known to be global."""
    assert isinstance(view._memory, Tensor)
    return view._memory


def source_of(view: TensorView) -> Source | None:
    return view._source


def is_computed(view: TensorView) -> bool:
    """Whether its elements lie nowhere in memory, as a quantized array's do, so that only loads can give them."""
    return view._source is not None and view._source.is_computed


def bands_of(view: TensorView) -> Bands | None:
    return view._bands


def start_of(view: TensorView) -> Index:
    """The offset in its memory, in elements, from which the view's descriptor counts."""
    return view._start


def is_global(view: TensorView) -> bool:
    return isinstance(view._memory, Tensor)


def as_input(view: TensorView) -> TensorView:
    """A view of a workspace that is only read from here on."""
    return attrs.evolve(view, stands_for_input=True)


def is_input(view: TensorView) -> bool:
    return view._stands_for_input or (isinstance(view._memory, Tensor) and view._memory.role == "input")


def is_inside(view: TensorView, coordinates: Sequence[Index]) -> Index:
    """Only global memory is masked at the lengths."""
    checked = [axis for axis in range(len(coordinates)) if is_global(view) and axis not in view._unchecked]
    return all_of((coordinates[axis] >= 0) & (coordinates[axis] < view.shape[axis]) for axis in checked)


def locate(view: TensorView, coordinates: Sequence[Index]) -> tuple[Index, Index]:
    """An element's offset, and whether it exists."""
    offset, valid = view.descriptor.locate(coordinates)
    return view._start + offset, is_inside(view, coordinates) & valid


def unguarded(view: TensorView, coordinates: Sequence[Index], count: int) -> Bounds | None:
    """What the simulator has to check of these coordinates: the axes that have no mask, and may be passed."""
    unmasked = sorted(view._unchecked) if is_global(view) else range(len(coordinates))
    axes = [
        axis
        for axis in unmasked
        if bounds(coordinates[axis])[0] < 0 or bounds(coordinates[axis])[1] >= bounds(view.shape[axis])[0]
    ]
    if axes:  # past the end of an axis that repeats, there is the same element again
        repeats = repeats_along(view)
        axes = [axis for axis in axes if repeats[axis] != {True}]
    return Bounds(tuple(coordinates), view.shape, tuple(axes), count) if axes else None


def unguarded_corners(view: TensorView, origin: Sequence[Index], lengths: Sequence[int]) -> Bounds | None:
    """The same for a whole window, by its first element and its last."""
    extents = (1,) * (len(origin) - len(lengths)) + tuple(lengths)
    return unguarded(view, [at + slot_variable(2) * (extent - 1) for at, extent in zip(origin, extents)], 2)


def access_at(view: TensorView, coordinates: Sequence[Index], count: int, wanted: Index = 1) -> Access:
    """Each thread's `count` elements, where `wanted` holds."""
    if view._source is not None:
        refuse(f"{view} {view._source.nature}, so this cannot reach its elements; use lang.load_tile on a window.")
    offset, exists = locate(view, coordinates)
    mask = exists if same(wanted, 1) else exists & wanted
    return Access(
        view._memory,
        offset,
        mask,
        count,
        may_be_output=view._may_be_output,
        stores_apart=view._stores_apart,
        bounds=unguarded(view, coordinates, count),
    )


def in_epilogue(view: TensorView) -> TensorView:
    """The view, with what holds for an array of a GEMM's chain, which saves barriers from ordering global memory.

    A chain stores each element once. An input may be the result's own memory, unless it repeats.
    """
    may_be_output = is_input(view) and {True} not in repeats_along(view)[1:]
    return attrs.evolve(view, may_be_output=may_be_output, stores_apart=True)


def cut_short(view: TensorView, lengths: Sequence[Index]) -> TensorView:
    """The view, masked at other lengths. Bulk copies would not heed them."""
    return attrs.evolve(view, descriptor=attrs.evolve(view.descriptor, lengths=tuple(lengths)))


def repeats_along(view: TensorView) -> list[set[bool]]:
    """For each axis, whether each of the memory axes that it merges has a stride of 0; both if it is unknown."""
    axes = strided_axes(view.descriptor)
    if not axes:
        return [{False, True} for _ in view.shape]
    return [{same(part.stride, 0) for part in axis} for axis in axes]


def simplified(view: TensorView) -> TensorView:
    descriptor, start = coalesced(view.descriptor)
    return attrs.evolve(view.with_descriptor(descriptor), start=view._start + start)


def _axis_of_tag_one(view: TensorView) -> int | None:
    """For a derived view that cuts an axis which it has merged, as pages are cut at a sequence's length."""
    coordinates = [Var("at", 0) for _ in view.shape]
    offset, _ = view.descriptor.locate(coordinates)
    return next((at for at in (1, 0) if coordinates[at - 2] not in variables(offset - coordinates[at - 2])), None)


def contiguous_axis(view: TensorView) -> int | None:
    """Which of the view's last two axes (0 or 1) has neighbours that are neighbours in memory, if it can be told."""
    if (form := affine_form(view.descriptor)) is None:
        return _axis_of_tag_one(view) if view._source else None
    for at in (1, 0):
        parts = form.dimensions[at - 2]
        moving = [part for part in parts if not same(part.length, 1)]
        _, axis, step = (moving or parts)[-1]  # the fastest
        if axis is not None and same(step * form.strides[axis], 1):
            return at
    return None


def vector_bytes(view: TensorView, axis: int) -> int:
    """The most that one access is sure to move along an axis, from a multiple of 16 elements on."""
    rank = len(view.shape)
    coordinates: list[Index] = [Var("at", 0, multiple=16 if at == axis % rank else 1) for at in range(rank)]
    coordinates[axis] += slot_variable(16)
    offset, exists = locate(view, coordinates)
    return widest(Access(view._memory, offset, exists, 16))[0].vector_bytes
