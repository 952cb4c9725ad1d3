"""What ops work on: registers, memory, and the indices that every thread knows."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import attrs

from pytile.core.dtypes import DType
from pytile.core.index import Evaluated, Expr, Index, Var


@functools.cache
def warp_variable(warps: int) -> Var:
    """The warp's number within its role."""
    return Var("warp", 0, warps - 1, age=-2)


@functools.cache
def lane_variable(lanes: int) -> Var:
    return Var("lane", 0, lanes - 1, age=-1)


@functools.cache
def slot_variable(count: int) -> Var:
    """Counts the elements, or vectors, that one op handles in each thread."""
    return Var("i", 0, count - 1, age=math.inf)


def is_warp_variable(variable: Var) -> bool:
    return variable.order[0] == -2


def is_slot_variable(variable: Var) -> bool:
    return variable.order[0] == math.inf


def is_per_thread(variable: Var) -> bool:
    """Whether it is the number of a warp, a lane or a slot."""
    return not 0 <= variable.order[0] < math.inf


def counted(variable: Var) -> Index:
    """The variable, or 0 if that is its only value."""
    return variable if variable.hi else 0


@attrs.frozen(eq=False)
class Register:
    """A mutable array of `slots` elements in every thread."""

    name: str
    dtype: DType
    slots: int
    is_loose: bool = False  # even narrow elements each have a word. Only loads of single elements and copies name it


@attrs.frozen(eq=False)
class Scalar:
    """A number that is passed at launch."""

    name: str
    dtype: DType


@attrs.frozen(eq=False)
class Tensor:
    """An array in global memory. Offsets count elements from the one whose coordinates are all 0."""

    name: str
    dtype: DType
    role: str  # "input"; "output", whose every element is written; "update"; or "workspace"
    alignment: int  # bytes
    wide: bool = False  # byte offsets need 64 bits
    reversed: bool = False  # some offsets are negative
    among: "tuple[Tensor, ...]" = ()  # if it stands for whichever of these a `Choose` picks


@attrs.frozen(eq=False)
class LdsBuffer:
    """A part of the block's LDS. Buffers whose lifetimes differ may overlap."""

    name: str
    dtype: DType
    start: int  # bytes
    nbytes: int
    # Only so that reports can name an element: the logical shape, and the offsets of coordinates.
    shape: tuple[int, ...]
    offset_of: Callable[..., Evaluated]

    @property
    def alignment(self) -> int:
        return math.gcd(self.start, 1024)


class Sweep(NamedTuple):
    """Along one spatial axis, im2col's pixels go from `lower` to the last element plus `upper`, `step` apart."""

    lower: int
    upper: int
    step: int


@attrs.frozen(eq=False)
class TensorMap:
    """What a bulk copy knows of a tensor. Axes run innermost first, in elements; the host evaluates them."""

    tensor: Tensor
    lengths: tuple[Index, ...]
    strides: tuple[Index, ...]
    box: tuple[int, ...]
    swizzle: int  # bytes; 16 is none
    start: int = 0
    # With these it is an im2col map: its axes are the channel, the spatial ones and the image, and its box is
    # (channels, pixels), the pixels running on from row to row and from image to image.
    sweeps: tuple[Sweep, ...] = ()
    rounds_to_tf32: bool = False  # each fp32 element that is loaded through it
    adds_floats: bool = False  # a store that adds takes its arithmetic from the map, where others only move bits


@attrs.frozen(eq=False)
class Node:
    """A record that passes look inside."""


@attrs.frozen(eq=False)
class Constant:
    value: float
    dtype: DType


@attrs.frozen(eq=False)
class Slot(Node):
    """One element of a register in each thread. `index` depends on nothing but the op's slot variable."""

    register: Register
    index: Index


Operand: TypeAlias = Slot | Scalar | Constant | Expr


@attrs.frozen(eq=False)
class Bounds(Node):
    """The coordinates of each thread's `count` elements, which along `axes` should lie within `lengths`.

    Only the simulator looks at them, so they are no operands: they must not change what is printed.
    """

    coordinates: tuple[Index, ...]
    lengths: tuple[Index, ...]
    axes: tuple[int, ...]
    count: int


@attrs.frozen(eq=False)
class Access(Node):
    """Vector `i` of each thread is the `width` elements at `offset`, where `mask` holds.

    In the "matrix" forms a lane's offset names a 16-byte row, and ldmatrix or stmatrix deals the rows to the lanes.
    In "transposed_b16" and "transposed_b8" it names 8 bytes of a row: see passes/transposed_reads.py.
    In "transposed_global" it names 8 elements of one, and the mask is theirs: see passes/transposed_loads.py.
    """

    memory: Tensor | LdsBuffer
    offset: Index
    mask: Index
    count: int
    width: int = 1
    form: str = "vector"  # or "matrix", "transposed_matrix", "transposed_b16", "transposed_b8" or "transposed_global"
    limit: str = ""  # why the vectors are no wider
    may_be_output: bool = False  # it reads an input that a call may also pass as an output
    stores_apart: bool = False  # no two plain stores that say so meet at an element
    streams_out: bool = False  # it stores what will not be read soon, so the caches should evict it first
    bounds: Bounds | None = None
    buffered: bool = False  # it goes through a buffer of 1 GiB, which checks ranges, and not through a pointer
    scalar_offset: Index = 0  # the part of `offset` that a buffer's instruction takes once for the whole warp
    # `mask` as two conditions that must both hold: one that the innermost loop leaves alone, and one that it changes.
    mask_parts: tuple[Index, ...] = ()

    @property
    def vector_bytes(self) -> int:
        return self.width * self.memory.dtype.itemsize

    @property
    def is_of_matrices(self) -> bool:
        return self.form in ("matrix", "transposed_matrix")


@attrs.frozen(eq=False)
class Mbarrier(Node):
    buffer: LdsBuffer
    index: Index


@attrs.frozen(eq=False)
class MatrixDescriptor(Node):
    """A wgmma operand in LDS. All fields are bytes, and `starts` has one address for each instruction."""

    buffer: LdsBuffer
    starts: tuple[Index, ...]
    leading: int
    stride: int
    swizzle: int
    transposed: bool
    bounds: Bounds | None = None  # of the window
