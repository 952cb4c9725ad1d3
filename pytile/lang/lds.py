"""Allocation of LDS, the block's shared memory."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.index import Evaluated, Index, ceil_div
from pytile.core.origin import here, refuse
from pytile.ir.values import LdsBuffer, counted
from pytile.lang.trace import kernel
from pytile.lang.view import TensorView, memory_of
from pytile.layout.descriptor import TensorDescriptor, make_naive_tensor_descriptor, make_naive_tensor_descriptor_packed
from pytile.layout.swizzle import make_panel_lds_descriptor, panel_swizzle
from pytile.layout.transforms import packed_strides


def reserve(
    name: str,
    dtype: dtypes.DType,
    nbytes: int,
    alignment: int,
    shape: tuple[int, ...],
    offset_of: Callable[..., Evaluated],
) -> LdsBuffer:
    """Takes the next free bytes. `shape` and `offset_of` let the simulator's reports name an element."""
    trace = kernel()
    buffer = LdsBuffer(name, dtype, ceil_div(trace.lds_top, alignment) * alignment, nbytes, shape, offset_of)
    trace.lds_top = buffer.start + nbytes
    trace.lds_live.append(buffer)
    if trace.lds_top > trace.lds_bytes:
        trace.lds_peak = list(trace.lds_live)
    return buffer


def allocate_lds(
    layout: TensorDescriptor | Sequence[int], dtype: dtypes.DTypeLike, name: str = "lds", stages: int = 1
) -> TensorView:
    """A buffer with this descriptor, or row-major with these lengths. `view.stage(i)` picks one of `stages`."""
    dtype = dtypes.element_type(dtype)
    descriptor = layout if isinstance(layout, TensorDescriptor) else make_naive_tensor_descriptor_packed(layout)
    sizes = (*descriptor.lengths, descriptor.element_space_size, stages)
    constants = [size for size in sizes if is_int(size) and size > 0]
    if len(constants) != len(sizes):
        refuse(f"an LDS buffer needs positive constant sizes, not {stages} stages of {descriptor.lengths}.")
    *lengths, elements, _ = constants
    swizzle = panel_swizzle(descriptor)
    # A swizzle repeats every 8 rows, counted from address 0.
    alignment = 8 * swizzle.span if swizzle else 16
    pitch = ceil_div(elements * dtype.itemsize, alignment) * alignment // dtype.itemsize
    # Each team of a role has stages of its own.
    teams = 1
    team: Index = 0
    for role in kernel().roles:
        teams *= role.copies
        team = team * role.copies + counted(role.copy)
    copies = teams * stages
    shape = tuple(lengths) if copies == 1 else (copies, *lengths)

    def offset_of(*coordinates: np.ndarray) -> Evaluated:
        if copies == 1:
            return descriptor.offset(*coordinates)
        copy, *within = coordinates
        return copy * pitch + descriptor.offset(*within)

    buffer = reserve(name, dtype, copies * pitch * dtype.itemsize, alignment, shape, offset_of)
    return TensorView(buffer, descriptor, team * stages * pitch, stage_size=pitch)


def _scratch(kind: str, layout: TensorDescriptor, dtype: dtypes.DType) -> TensorView:
    trace = kernel()
    key = (kind, layout.lengths, dtype, *trace.roles)
    if key not in trace.scratch or memory_of(trace.scratch[key]) not in trace.lds_live:
        trace.scratch[key] = allocate_lds(layout, dtype, kind)
        trace.buffer_advice[trace.lds_live[-1]] = (
            f"The {kind} holds a {layout.lengths} tile on its way between threads, for {here()}; move a smaller tile, "
            "or one of a narrower dtype."
        )
    return trace.scratch[key]


def scratch_lds(lengths: Sequence[int], dtype: dtypes.DType) -> TensorView:
    """A buffer that exchanges between threads share, so each must begin with a barrier."""
    # Where rows are long, 16 more bytes move the next one's start to other banks.
    pitch = lengths[-1] + (16 // dtype.itemsize if lengths[-1] * dtype.itemsize % 64 == 0 else 0)
    if math.prod(lengths[:-1]) * pitch * dtype.itemsize > kernel().target.lds_bytes:
        pitch = lengths[-1]
    return _scratch("exchange", make_naive_tensor_descriptor(lengths, packed_strides([*lengths[:-1], pitch])), dtype)


def scratch_panels(lengths: Sequence[int], dtype: dtypes.DType) -> TensorView:
    """The same, in the layout that wgmma reads."""
    return _scratch("operand", make_panel_lds_descriptor(lengths, dtype.itemsize), dtype)


@contextlib.contextmanager
def lds_scope() -> Iterator[None]:
    """LDS allocated inside is free for reuse afterwards. A barrier must still separate the two uses."""
    trace = kernel()
    top, live = trace.lds_top, list(trace.lds_live)
    yield
    # Another role may still be running, and must not be given these bytes.
    if not trace.roles:
        trace.lds_top, trace.lds_live = top, live
