"""Views whose elements do not simply lie in memory: they are gathered by indices, or computed as they are loaded.

Such a *derived* view has a `Source`, and a descriptor like any other, so it can be transposed, merged and broadcast.
Its strides are only tags, each of which names an axis of the source. The tag 1 marks the axis that is best read in
vectors, so that whoever picks a distribution by `contiguous_axis` picks well.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from pytile.core.dtypes import BOOL, U8, DType
from pytile.core.evaluation import substitute
from pytile.core.index import Index, Var, all_of, multiple_of, same, variables
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.passes.vectorize import widest
from pytile.ir.values import Access, Tensor, counted, slot_variable
from pytile.lang.placement import own_slot
from pytile.lang.reading import index_in_slot
from pytile.lang.registers import register_of
from pytile.lang.slicing import only_slots, pick_slots, side_by_side
from pytile.lang.tile import Tile, index_tile, select, with_dtype
from pytile.lang.trace import emit, kernel
from pytile.lang.view import (
    Source,
    TensorView,
    access_at,
    contiguous_axis,
    is_computed,
    is_inside,
    source_of,
    tensor_of,
)
from pytile.layout.descriptor import make_naive_tensor_descriptor, memory_axes_of, memory_coordinates
from pytile.layout.distribution import TileDistribution

Later: TypeAlias = Callable[[], Tile]  # makes a tile of what has been loaded
_MOST_LOADED_APART = 16


def make_tags(rank: int, contiguous: int | None) -> tuple[int, ...]:
    """They allow any vector, and none is a multiple of another, which a transform could then pass for."""
    return tuple(1 if axis == contiguous else 64 * (1009 + 2 * axis) for axis in range(rank))


def tags_like(view: TensorView) -> tuple[int, ...]:
    """For a source that has the view's axes."""
    rank = len(view.shape)
    contiguous = contiguous_axis(view if rank > 1 else view.merge([], [0]))
    return make_tags(rank, None if contiguous is None else rank - 2 + contiguous)


def derived_view(source: Source, shape: Sequence[Index], stand_in: Tensor) -> TensorView:
    """`stand_in` gives the view its name, dtype and role, and is never accessed."""
    return TensorView(stand_in, make_naive_tensor_descriptor(shape, source.tags), source=source)


class Elements(NamedTuple):
    """Each thread's elements of a view or a source, as indices of the slot. Those not `wanted` read 0."""

    coordinates: tuple[Index, ...]
    wanted: Index
    distribution: TileDistribution


def _in_source(view: TensorView, source: Source, elements: Elements) -> Elements:
    along_memory, is_valid = memory_coordinates(view.descriptor, elements.coordinates)
    coordinates: list[Index] = [0] * len(source.tags)
    for at, (_, stride) in zip(along_memory, memory_axes_of(view.descriptor)):
        if isinstance(stride, int) and stride in source.tags:
            coordinates[source.tags.index(stride)] += at
        elif not same(stride, 0):
            refuse(f"{view} {source.nature}, so it has no strides to compute with; use its `transform` or `merge`.")
    wanted = all_of([elements.wanted, is_inside(view, elements.coordinates), is_valid])
    return Elements(tuple(coordinates), wanted, elements.distribution)


def in_runs(index: Index, slots: int, run: int, within: Index = 0) -> Index:
    """The index, with the slot counting runs of so many, at the place `within` each."""
    return substitute(index, {slot_variable(slots): run * counted(slot_variable(slots // run)) + within})


def place_in_run(run: int) -> Var:
    return Var("within", 0, run - 1, age=math.inf)


def _longest_run(indices: Sequence[Index], slots: int) -> int:
    """Of neighbouring slots, for which the indices are sure to be the same."""
    for run in (slots // count for count in range(1, slots) if slots % count == 0):
        within = place_in_run(run)
        if not any(within in variables(in_runs(index, slots, run, within)) for index in indices):
            return run
    return 1


class Fetch:
    """The loads for one tile. What neighbouring slots share, as they do a scale, is loaded and held once."""

    def __init__(self, distribution: TileDistribution) -> None:
        self.distribution = distribution
        self.held: list[Tile] = []

    def load_runs(self, access: Access, run: int) -> Tile:
        """The first element of each run."""
        slots = access.count
        offset, mask = (in_runs(index, slots, run) for index in (access.offset, access.mask))
        dtype = U8 if access.memory.dtype == BOOL else access.memory.dtype
        tile = Tile(dtype, only_slots(self.distribution, slots // run), access.memory.name)
        emit(ops.Load, register_of(tile), Access(access.memory, offset, mask, slots // run), False)
        self.held.append(tile)
        return tile

    def _load_apart(self, access: Access, run: int) -> list[Tile]:
        """On AMD, a few narrow elements that are no neighbours each get a tile. To pack them, a thread would wait."""
        count, memory = access.count // run, access.memory
        is_narrow = memory.dtype.itemsize < 4 and memory.dtype != BOOL
        if kernel().target.vendor != "amd" or not is_narrow or not 1 < count <= _MOST_LOADED_APART:
            return []
        offset, mask = (in_runs(index, access.count, run) for index in (access.offset, access.mask))
        if widest(Access(memory, offset, 1, count))[0].width > 1:  # whatever the mask, so that all fetches are alike
            return []
        each = [[substitute(index, {slot_variable(count): at}) for index in (offset, mask)] for at in range(count)]
        return [self.load_runs(Access(memory, own_offset, own_mask, 1), 1) for own_offset, own_mask in each]

    def _spread(self, tile: Tile, run: int, dtype: DType) -> Later:
        return lambda: pick_slots(with_dtype(tile, dtype), self.distribution, own_slot(self.distribution) // run)

    def index(self, value: Index, dtype: DType) -> Later:
        slots = self.distribution.slots
        run = _longest_run([value], slots)
        tile = with_dtype(index_tile(only_slots(self.distribution, slots // run), in_runs(value, slots, run)), dtype)
        self.held.append(tile)
        return self._spread(tile, run, dtype)

    def read(self, view: TensorView, elements: Elements, dtype: DType | None = None) -> Later:
        """The view's elements, converted to `dtype`."""
        dtype = dtype or view.dtype
        view, elements = past_indirections(view, elements)
        source = source_of(view)
        if not isinstance(source, Computation):
            access = access_at(view, elements.coordinates, self.distribution.slots, elements.wanted)
            run = _longest_run([access.offset, access.mask], access.count)
            if apart := self._load_apart(access, run):
                return lambda: self._spread(side_by_side([with_dtype(tile, dtype) for tile in apart]), run, dtype)()
            return self._spread(self.load_runs(access, run), run, dtype)
        elements = _in_source(view, source, elements)
        compute = source.fetch(self, elements)
        if source.keeps_zeros or same(elements.wanted, 1):
            return lambda: with_dtype(with_dtype(compute(), view.dtype), dtype)
        is_wanted = self.index(elements.wanted, BOOL)

        def masked() -> Tile:
            value = compute()
            return with_dtype(with_dtype(select(is_wanted(), value, with_dtype(0, value.dtype)), view.dtype), dtype)

        return masked


@attrs.frozen(eq=False, kw_only=True)
class Computation(Source):
    """Elements that are computed from others."""

    @property
    def keeps_zeros(self) -> bool:
        """Whether an element comes out as 0 where its loads are masked. If not, it is replaced by 0."""
        return False

    def fetch(self, fetch: Fetch, elements: Elements) -> Later:
        raise NotImplementedError


@attrs.frozen(eq=False, kw_only=True)
class Indirection(Source):
    """`inner`, with `indices[i]` for each coordinate i along an axis. An index outside `inner` masks its element."""

    inner: TensorView
    indices: TensorView
    axis: int
    inverse: TensorView | None = None  # if the indices are a permutation
    loaded: tuple[tuple[Index, TileDistribution, Index], ...] = ()  # a coordinate, for these threads, and its index

    @property
    def nature(self) -> str:
        return "is gathered by indices"

    @property
    def is_computed(self) -> bool:
        return is_computed(self.inner)

    def index_at(self, elements: Elements) -> Index:
        coordinate, distribution = elements.coordinates[self.axis], elements.distribution
        for known, threads, index in self.loaded:
            if threads == distribution and same(known, coordinate):
                return index
        access = access_at(self.indices, [coordinate], distribution.slots)
        run = _longest_run([access.offset, access.mask], access.count)
        indices = with_dtype(Fetch(distribution).load_runs(access, run), self.indices.dtype)
        return index_in_slot(indices, own_slot(distribution) // run, "row", saturates=True)


def past_indirections(view: TensorView, elements: Elements) -> tuple[TensorView, Elements]:
    """The same elements, in a view that is plain or computed. It loads the indices on the way."""
    while isinstance(source := source_of(view), Indirection):
        elements = _in_source(view, source, elements)
        coordinates = list(elements.coordinates)
        coordinates[source.axis] = source.index_at(elements)
        others = (axis for axis in range(len(coordinates)) if axis != source.axis)
        view, elements = source.inner.in_bounds(*others), elements._replace(coordinates=tuple(coordinates))
    return view, elements


def with_indices_loaded(view: TensorView, elements: Elements) -> TensorView:
    source = source_of(view)
    if not isinstance(source, Indirection):
        return view
    elements = _in_source(view, source, elements)
    loaded = (elements.coordinates[source.axis], elements.distribution, source.index_at(elements))
    return attrs.evolve(view, source=attrs.evolve(source, loaded=(*source.loaded, loaded)))


def gathered_along(view: TensorView, indices: TensorView, axis: int, inverse: TensorView | None = None) -> TensorView:
    memory, tags = tensor_of(view), tags_like(view)
    strides = [stride for _, stride in memory_axes_of(view.descriptor) if not same(stride, 1)]
    alignment = math.gcd(memory.alignment, *(multiple_of(stride) * view.dtype.itemsize for stride in strides))
    if tags[axis] == 1:  # neighbours along it are no neighbours in memory
        alignment = view.dtype.itemsize
    shape = (*view.shape[:axis], indices.shape[0], *view.shape[axis + 1 :])
    source = Indirection(tags=tags, inner=view, indices=indices, axis=axis, inverse=inverse)
    return derived_view(source, shape, attrs.evolve(memory, alignment=alignment))
