"""How a quantized matrix's elements are encoded, and where each code lies."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import attrs
import numpy as np

from pytile import lang
from pytile.core.dtypes import I4, U4, DType
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.core.origin import definition_of
from pytile.lang.elementwise import element_by_element
from pytile.quantization.preshuffling import Length, matrix_array, matrix_shape

Position = TypeVar("Position", Index, np.ndarray)
Codes = TypeVar("Codes", lang.Tile, np.ndarray)

WHOLE_AXIS = 2**31 - 2**10  # a block's length where one block covers the axis, so that its length makes no new kernel
INTERLEAVED_RUN = 32  # codes
WORD = 8  # codes of 4 bits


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
    preshuffled_axis: int | None = None  # K's, where the codes lie as preshuffling.py describes
    zero: float = 0  # where all blocks have the same
    decode: Callable[..., object] | None = None  # a user's

    def shape_of(self, codes: Sequence[Length]) -> tuple[Length, ...]:
        """The matrix's, from that of its array of codes."""
        shape = list(codes) if self.preshuffled_axis is None else matrix_shape(codes, self.preshuffled_axis)
        if self.packed_axis is not None:
            shape[self.packed_axis] *= 2
        return tuple(shape)

    @property
    def has_pairs_in_halves(self) -> bool:
        """Whether a word's nibbles hold the codes 0, 2, 4, 6, 1, 3, 5, 7, so that one mask leaves a pair of fp16."""
        return self.preshuffled_axis is not None and self.code_dtype in (I4, U4)

    def place_of(self, position: Position) -> Position:
        """Where a code lies along the packed axis, counted in codes."""
        if self.has_pairs_in_halves:
            return position // WORD * WORD + position % 2 * (WORD // 2) + position % WORD // 2
        return stored_position(position) if self.is_interleaved else position

    def in_plain_order(self, codes: np.ndarray) -> np.ndarray:
        """The array of codes, with its bytes in the order of the matrix."""
        return codes if self.preshuffled_axis is None else matrix_array(codes, self.preshuffled_axis, itemsize=1)

    def transposed(self) -> "Encoding":
        packed, preshuffled = (
            None if axis is None else -3 - axis for axis in (self.packed_axis, self.preshuffled_axis)
        )
        return attrs.evolve(
            self, block=(self.block[1], self.block[0]), packed_axis=packed, preshuffled_axis=preshuffled
        )

    def decoded(self, codes: Codes, tables: Mapping[str, object]) -> Codes:
        """The codes' values before zeros and scales, as fp32."""
        if self.decode is None:
            return lang.cast_tile(codes, "float32")
        with element_by_element("a format's decode", codes):
            value = self.decode(lang.cast_tile(codes, lang.arithmetic_type(self.code_dtype)), **tables)
        if not isinstance(value, lang.Tile | np.ndarray) or value.shape != codes.shape:
            raise SpecError(f"{definition_of(self.decode)}: decode returned {value!r}; return a value for each code.")
        return lang.cast_tile(cast("Codes", value), "float32")
