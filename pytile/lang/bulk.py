"""Hopper's bulk copies (TMA): one thread moves a whole box between global memory and LDS."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile.core.dtypes import F32
from pytile.core.index import Index, multiple_of, same, variables
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import Bounds, LdsBuffer, Mbarrier, Tensor, TensorMap
from pytile.lang.im2col import Mapping, im2col
from pytile.lang.trace import emit, is_tracing, kernel, require
from pytile.lang.view import (
    Bands,
    TensorView,
    bands_of,
    contiguous_axis,
    is_input,
    memory_of,
    source_of,
    start_of,
    tensor_of,
    unguarded_corners,
)
from pytile.lang.window import TileWindow, record_use
from pytile.layout.affine import whole_axes
from pytile.layout.swizzle import panel_shape, panel_swizzle

MAX_BOX = 256
_MOST_AXES = 5
_BOX_ALIGNMENT = 128  # bytes


class _MapAxis(NamedTuple):
    length: Index
    stride: Index
    box: int
    dimension: int  # of the view
    inner: Index  # the dimension's coordinate is divided by this
    wraps: bool  # and then reduced modulo `span`
    span: Index  # the length, with any padding


class _Copy(NamedTuple):
    """The first fields of a `BulkLoad` or a `BulkStore`."""

    buffer: LdsBuffer
    address: Index  # bytes
    map: TensorMap
    coordinates: tuple[Index, ...]


def _map_axes(view: TensorView, lengths: Sequence[int], contiguous: int) -> list[_MapAxis] | str:
    """A tiled map's axes for a 2-D box, innermost first; or why there can be none."""
    dimensions = whole_axes(view.descriptor)
    if dimensions is None or not same(dimensions[contiguous - 2][-1].stride, 1):
        return "its descriptor does more than merge strided axes"
    rank = len(dimensions)
    axes = []
    for dimension in (rank - 2 + contiguous, rank - 1 - contiguous, *reversed(range(rank - 2))):
        left = lengths[dimension - rank] if dimension >= rank - 2 else 1
        inner: Index = 1
        for at, (span, length, stride) in reversed(list(enumerate(dimensions[dimension]))):
            if at == 0 or multiple_of(span) % left == 0:
                box = left
            elif isinstance(span, int) and left % span == 0:
                box = span
            else:
                return f"a box of {left} would straddle an inner axis of length {span}"
            if not same(stride, 0):
                axes.append(_MapAxis(length, stride, box, dimension, inner, at > 0, span))
            elif box > 1:
                return "it repeats along an axis of the box"
            left, inner = left // box, inner * span
    if any(multiple_of(axis.stride) * view.dtype.itemsize % 16 for axis in axes[1:]):
        return "a stride is not a multiple of 16 bytes"
    if axes[0].box != lengths[contiguous]:
        return f"the box's rows of {lengths[contiguous]} elements are not contiguous"
    return axes


def _surplus(axes: Sequence[_MapAxis]) -> list[_MapAxis]:
    """If there are too many axes: those that can share one, as the box has one element of each and never leaves it."""
    if len(axes) <= _MOST_AXES:
        return []
    inner = [axis for axis in axes[1:] if axis.box == 1 and axis.wraps and same(axis.span, axis.length)]
    return [axis for axis in inner if isinstance(axis.length, int) and isinstance(axis.stride, int) and axis.stride > 0]


def _tiled(view: TensorView, box: Sequence[int], contiguous: int) -> Mapping | str:
    axes = _map_axes(view, box, contiguous)
    if isinstance(axes, str):
        return axes
    surplus = _surplus(axes)
    own = [axis for axis in axes if not any(axis is other for other in surplus)]
    extents = [(axis.length, axis.stride, axis.box) for axis in own]
    pitch = math.gcd(*(int(axis.stride) for axis in surplus))
    if surplus:
        extents.append((1 + sum((axis.length - 1) * axis.stride for axis in surplus) // pitch, pitch, 1))
    if len(extents) > _MOST_AXES:
        return f"it has {len(axes)} axes in memory, and a tensor map has at most {_MOST_AXES}"

    def along(axis: _MapAxis, start: Sequence[Index]) -> Index:
        index = start[axis.dimension] // axis.inner
        if axis.wraps and multiple_of(index) % axis.box:
            refuse(f"{view} has merged axes, so a bulk copy must start at a multiple of its box {box}.")
        return index % axis.span if axis.wraps else index

    def coordinates(start: Sequence[Index]) -> tuple[Index, ...]:
        shared = [sum(along(axis, start) * (axis.stride // pitch) for axis in surplus)] if surplus else []
        return *(along(axis, start) for axis in own), *shared

    lengths, strides, boxes = zip(*extents)
    return Mapping(lengths, strides, boxes, (), coordinates)


def _in_bands(bands: Bands, box: Sequence[int]) -> Mapping | str:
    whole = _mapping(bands.whole, box)
    if isinstance(whole, str):
        return whole
    if bands.rows % box[0]:
        return f"a box of {box[0]} rows would straddle its bands of {bands.rows}"
    if (
        contiguous_axis(bands.whole) == 0
        and multiple_of(bands.row_in_whole(bands.rows)) * bands.whole.dtype.itemsize % 16
    ):
        return "its bands do not start on multiples of 16 bytes"

    def coordinates(start: Sequence[Index]) -> tuple[Index, ...]:
        *others, row, column = start
        return whole.coordinates((*others, bands.row_in_whole(row), column))

    return whole._replace(coordinates=coordinates)


def _mapping(view: TensorView, box: Sequence[int]) -> Mapping | str:
    memory, start = memory_of(view), start_of(view)
    contiguous = contiguous_axis(view)
    if source := source_of(view):
        return f"it {source.nature}"
    if bands := bands_of(view):
        return _in_bands(bands, box)
    if not isinstance(memory, Tensor) or memory.among:
        return "it is not one array in global memory"
    if contiguous is None:
        return "neither axis of the box has a stride of 1"
    if not isinstance(start, int) or start * view.dtype.itemsize % 16 or memory.alignment % 16:
        return "it does not start on a multiple of 16 bytes"
    if memory.reversed or box[contiguous] * view.dtype.itemsize % 16:
        return "it has a negative stride, or the box's rows are no multiples of 16 bytes"
    may_sweep = is_input(view) and whole_axes(view.descriptor) is None
    return im2col(view, box, contiguous) if may_sweep else _tiled(view, box, contiguous)


def _mapping_of_boxes(view: TensorView, lengths: Sequence[int], box: Sequence[int]) -> Mapping | str:
    """For a window of these lengths, which is copied box by box."""
    found = _mapping(view, box)
    if isinstance(found, str):
        return found
    if math.prod(box) < math.prod(lengths) and math.prod(box) * view.dtype.itemsize % _BOX_ALIGNMENT:
        return f"it takes several boxes of {tuple(box)}, which would not all start on multiples of 128 bytes of LDS"
    sizes = (*found.lengths, *found.strides)
    if is_tracing() and not all(variables(size) <= kernel().host_variables for size in sizes):
        return "a length or a stride is known only in the kernel, and the host makes the tensor map"
    return found


def _panel_box(view: TensorView, lengths: Sequence[int], contiguous: int, width: int) -> list[int]:
    """One panel's width, and the most rows that divide the window and that a box may have."""
    rows = lengths[1 - contiguous]
    if contiguous and (bands := bands_of(view)):
        rows = math.gcd(rows, bands.rows)
    rows = next(rows // n for n in range(1, rows + 1) if rows % n == 0 and rows // n <= MAX_BOX)
    return [rows, width] if contiguous else [width, rows]


def why_no_bulk_copy(view: TensorView, lengths: Sequence[int]) -> str | None:
    """Why aligned 2-D windows of these lengths cannot be bulk-copied to a panel layout; None if they can."""
    contiguous = contiguous_axis(view)
    box = lengths
    if contiguous is not None:
        box = _panel_box(view, lengths, contiguous, panel_shape(lengths, view.dtype.itemsize, contiguous)[1])
    found = _mapping_of_boxes(view, lengths, box)
    return found if isinstance(found, str) else None


def _tensor_map(view: TensorView, mapping: Mapping, span: int, round_to_tf32: bool, adds: bool) -> TensorMap:
    """Copies whose maps are equal share one, since each is a parameter of the kernel."""
    tensor, start = tensor_of(view), start_of(view)
    assert isinstance(start, int)  # or there would be no mapping
    fields = (mapping.lengths, mapping.strides, mapping.box, span, start, mapping.sweeps, round_to_tf32, adds)
    return kernel().tensor_maps.setdefault((tensor, repr(fields)), TensorMap(tensor, *fields))


def _boxes(
    lds: TileWindow, tensor: TileWindow, *, round_to_tf32: bool = False, adds: bool = False
) -> tuple[list[_Copy], Bounds | None]:
    """One copy for each panel of the LDS window, and that window's corners."""
    require("tma", "a bulk copy")
    swizzle = panel_swizzle(lds.view.descriptor)
    buffer = memory_of(lds.view)
    if (
        swizzle is None
        or not isinstance(buffer, LdsBuffer)
        or (lds.lengths, lds.dtype) != (tensor.lengths, tensor.dtype)
    ):
        refuse(
            f"a bulk copy needs windows of one shape and dtype, the LDS one in a panel layout; got {lds} and {tensor}."
        )
    if (
        contiguous_axis(tensor.view) not in (None, swizzle.contiguous)
        or lds.lengths[swizzle.contiguous] % swizzle.width
    ):
        refuse(f"{lds} must cover whole panels of {swizzle.width}, along the axis that is contiguous in {tensor.view}.")
    box = _panel_box(tensor.view, lds.lengths, swizzle.contiguous, swizzle.width)
    found = _mapping_of_boxes(tensor.view, lds.lengths, box)
    if isinstance(found, str):
        refuse(f"{tensor.view} cannot be bulk-copied: {found}. Use load_tile and store_tile.")
    tensor_map = _tensor_map(tensor.view, found, swizzle.span, round_to_tf32, adds)
    copies = []
    corners = None
    for row in range(0, lds.lengths[0], box[0]):
        for column in range(0, lds.lengths[1], box[1]):
            coordinates = found.coordinates(tensor.at((row, column)).origin)
            origin = lds.at((row, column)).origin
            if row == column == 0:
                corners = unguarded_corners(lds.view, origin, lds.lengths)
            element = start_of(lds.view) + swizzle.unswizzled(origin)
            copies.append(_Copy(buffer, element * lds.dtype.itemsize, tensor_map, coordinates))
    return copies, corners


def bulk_load(
    destination: TileWindow,
    source: TileWindow,
    barrier: Mbarrier,
    multicast: bool = False,
    streaming: bool = False,
    round_to_tf32: bool = False,
) -> None:
    """Starts a copy to LDS whose bytes count towards `barrier`. One thread issues it; outside the tensor it reads 0.

    With `multicast` it lands, and signals, in every block of the cluster. `streaming` marks data that is read once.
    With `round_to_tf32`, fp32 elements arrive as `lang.round_to_tf32` would make them, which costs nothing.
    """
    if round_to_tf32 and source.dtype != F32:
        refuse(f"round_to_tf32=True is for float32, and {source.view} is {source.dtype}; leave it out.")
    copies, corners = _boxes(destination, source, round_to_tf32=round_to_tf32)
    blocks = kernel().cluster if multicast else 1
    for copy in copies:
        emit(ops.BulkLoad, *copy, barrier, blocks, streaming, bounds=corners)
    record_use(source, "load")


def bulk_store(destination: TileWindow, source: TileWindow, op: str = "set") -> None:
    """Starts a copy out of LDS, in the queue "bulk". One thread issues it; elements outside the tensor are dropped.

    With `op="atomic_add"` it adds float32 elements to the tensor's, so several blocks may add to one box.
    """
    if op not in ("set", "atomic_add"):
        refuse(f"bulk_store got op={op!r}; pass 'set' or 'atomic_add', or use update_tile.")
    adds = op == "atomic_add"
    if adds and destination.dtype != F32:
        refuse(
            f"a bulk store adds only float32, and {destination.view} is {destination.dtype}; add to an array of "
            "float32, or use update_tile."
        )
    copies, corners = _boxes(source, destination, adds=adds)
    if tensor_of(destination.view).role == "input":
        refuse(f"{destination.view} is an input, so it cannot be stored to; declare it as an output.")
    for copy in copies:
        emit(ops.BulkStore, *copy, op, bounds=corners)
    record_use(destination, "store")
