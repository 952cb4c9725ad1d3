"""LDS layouts that spread a tile's columns over the banks.

With 16-byte pieces in 64-byte rows, Hopper's 64-byte swizzle puts piece `c` of row `r` at `c ^ (r // 2 % 4)`:

    rows 0, 1    0 1 2 3
    rows 2, 3    1 0 3 2
    rows 4, 5    2 3 0 1
    rows 6, 7    3 2 1 0
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import attrs
import numpy as np

from pytile.core.index import Evaluated, Index, IndexOrArray
from pytile.core.origin import refuse
from pytile.layout.descriptor import (
    TensorDescriptor,
    make_naive_tensor_descriptor,
    make_naive_tensor_descriptor_packed,
    stages_of,
    transform_tensor_descriptor,
)
from pytile.layout.transforms import (
    Transform,
    make_merge_transform,
    make_pass_through_transform,
    make_unmerge_transform,
    make_xor_transform,
)

SWIZZLE_ROWS = 8  # after which a panel's swizzle repeats

_Address = TypeVar("_Address", int, np.ndarray, Index, Evaluated)


def make_xor_lds_descriptor(
    rows: int, columns: int, pack: int, layers: int = 1, shifts: Sequence[int] = (0,)
) -> TensorDescriptor:
    """ck_tile's layout: `layers` rows share a line of LDS, whose number permutes its pieces of `pack` elements."""
    if min(pack, layers) < 1 or rows % layers or columns % pack:
        refuse(f"an xor layout of {rows} x {columns} needs {layers=} to divide its rows, and {pack=} its columns.")
    lines, pieces = rows // layers, columns // pack
    pass_through = make_pass_through_transform
    memory = make_naive_tensor_descriptor((lines, pieces * layers, pack), (columns * layers, pack, 1))
    permuted = transform_tensor_descriptor(
        memory,
        [make_xor_transform((lines, pieces * layers), shifts), pass_through(pack)],
        [(0, 1), (2,)],
        [(0, 1), (2,)],
    )
    split = transform_tensor_descriptor(
        permuted,
        [pass_through(lines), make_unmerge_transform((layers, pieces)), pass_through(pack)],
        [(0,), (1,), (2,)],
        [(0,), (1, 2), (3,)],
    )
    merges = [make_merge_transform((lines, layers)), make_merge_transform((pieces, pack))]
    return transform_tensor_descriptor(split, merges, [(0, 1), (2, 3)], [(0,), (1,)])


def swizzle_bytes(address: _Address, span: int) -> _Address:
    """Where the hardware puts the byte at `address` under the swizzle of `span` bytes (16 is none)."""
    return address ^ (address // 128 % (span // 16) * 16)


@attrs.frozen(eq=False)
class PanelSwizzle(Transform):
    """What TMA writes and wgmma reads: the contiguous axis is cut into panels `span` bytes wide, one after another."""

    upper_lengths: tuple[int, ...]
    lower_lengths: tuple[int]
    contiguous: int  # which of the two upper axes
    span: int
    itemsize: int
    width: int  # of a panel, in elements

    @property
    def rows(self) -> int:
        return self.upper_lengths[1 - self.contiguous]

    def unswizzled(self, upper: Sequence[Index]) -> Index:
        row, column = upper[1 - self.contiguous], upper[self.contiguous]
        return (column // self.width * self.rows + row) * self.width + column % self.width

    def lower(self, upper: Sequence[IndexOrArray]) -> Sequence[IndexOrArray]:
        row, column = upper[1 - self.contiguous], upper[self.contiguous]
        piece = 16 // self.itemsize
        key = row * self.span // 128 % (self.span // 16)
        within = (column % self.width // piece ^ key) * piece + column % piece
        return ((column // self.width * self.rows + row) * self.width + within,)


def panel_shape(lengths: Sequence[int], itemsize: int, contiguous: int) -> tuple[int, int]:
    """The swizzle's span and a panel's width. A swizzle repeats every 8 rows, so other heights have none."""
    if lengths[1 - contiguous] % 8:
        return 16, math.gcd(256, lengths[contiguous]) if lengths[contiguous] > 256 else lengths[contiguous]
    span = math.gcd(128, lengths[contiguous] * itemsize)
    return span, span // itemsize


def make_panel_lds_descriptor(lengths: Sequence[int], itemsize: int, contiguous: int = 1) -> TensorDescriptor:
    """A 2-D tile in the layout of bulk copies and wgmma, with the widest swizzle that divides its rows."""
    if len(lengths) != 2 or contiguous not in (0, 1):
        refuse(f"a panel layout needs two lengths and a contiguous axis of 0 or 1, not {lengths} and {contiguous}.")
    span, width = panel_shape(lengths, itemsize, contiguous)
    if width * itemsize % 16:
        refuse(
            f"a panel layout of {tuple(lengths)} has {lengths[1 - contiguous]} rows of "
            f"{lengths[contiguous] * itemsize} bytes; each must be a multiple of 16 bytes."
        )
    size = math.prod(lengths)
    swizzle = PanelSwizzle(tuple(lengths), (size,), contiguous, span, itemsize, width)
    return transform_tensor_descriptor(make_naive_tensor_descriptor_packed((size,)), [swizzle], [(0,)], [(0, 1)])


def panel_swizzle(descriptor: TensorDescriptor) -> PanelSwizzle | None:
    """The swizzle of a descriptor that `make_panel_lds_descriptor` made."""
    transforms = [link.transform for stage in stages_of(descriptor) for link in stage]
    return transforms[0] if len(transforms) == 1 and isinstance(transforms[0], PanelSwizzle) else None
