"""How a quantized matrix's elements are encoded, and where each code lies."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import attrs
import numpy as np

from pytile import lang
from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.core.origin import definition_of
from pytile.lang.elementwise import element_by_element

Length = TypeVar("Length", int, Index)
Position = TypeVar("Position", Index, np.ndarray)
Codes = TypeVar("Codes", lang.Tile, np.ndarray)

WHOLE_AXIS = 2**31 - 2**10  # a block's length where one block covers the axis, so that its length makes no new kernel
INTERLEAVED_RUN = 32  # codes


def stored_position(position: Position) -> Position:
    """In the interleaved order, each word has the eight codes that one thread feeds to NVIDIA's matrix instructions.

    Thread t of four takes the pairs 8 p + 2 t and 8 p + 2 t + 1 of a run. They lie in its word at the nibbles p and
    p + 4, so that one shift and one mask leave a pair in the two halves of a register.
    """
    pair, thread, half = position // 8 % 4, position // 2 % 4, position % 2
    return position // INTERLEAVED_RUN * INTERLEAVED_RUN + 8 * thread + 4 * half + pair


@attrs.frozen(kw_only=True)
class Encoding:
    code_dtype: DType
    block: tuple[int, int]
    packed_axis: int | None = None  # -1 or -2, where two codes share a byte
    is_stored_as_bytes: bool = False  # an array of uint8 holds codes of another 8-bit type
    is_interleaved: bool = False  # along the packed axis
    zero: float = 0  # where all blocks have the same
    decode: Callable[..., object] | None = None  # a user's

    def shape_of(self, codes: Sequence[Length]) -> tuple[Length, ...]:
        """The matrix's, from that of its array of codes."""
        shape = list(codes)
        if self.packed_axis is not None:
            shape[self.packed_axis] *= 2
        return tuple(shape)

    def transposed(self) -> "Encoding":
        packed_axis = None if self.packed_axis is None else -3 - self.packed_axis
        return attrs.evolve(self, block=(self.block[1], self.block[0]), packed_axis=packed_axis)

    def decoded(self, codes: Codes, tables: Mapping[str, object]) -> Codes:
        """The codes' values before zeros and scales, as fp32."""
        if self.decode is None:
            return lang.cast_tile(codes, "float32")
        with element_by_element("a format's decode", codes):
            value = self.decode(lang.cast_tile(codes, lang.arithmetic_type(self.code_dtype)), **tables)
        if not isinstance(value, lang.Tile | np.ndarray) or value.shape != codes.shape:
            raise SpecError(f"{definition_of(self.decode)}: decode returned {value!r}; return a value for each code.")
        return lang.cast_tile(cast("Codes", value), "float32")
