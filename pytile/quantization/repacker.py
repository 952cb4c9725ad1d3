"""The operators that move codes and scales into another order in memory."""

from collections.abc import Callable, Mapping
from typing import Literal, TypeVar, cast

import attrs
import numpy as np

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import F32, I32, U8, DType
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import Binding, View
from pytile.kernel.symbols import Symbols
from pytile.lang.trace import ProgramTrace
from pytile.quantization.conversion import Conversion, list_bands, locate_tile, make_grid, name_batch
from pytile.quantization.encoding import INTERLEAVED_RUN, Encoding, stored_position
from pytile.quantization.storage import with_aligned_rows
from pytile.runtime.arrays import ArrayLayout, TensorSpec

Integers = TypeVar("Integers", lang.Tile, np.ndarray)

_WARPS = 4
_TILE = (32, 64)  # bytes of the result; square enough that the cache serves a source that lies the other way round
# Each order moves the low bits of a code's position. These are the places that they go to.
_BIT_PLACES = {
    "plain": (),
    "awq": (2, 0, 1),  # a word's nibbles hold the codes 0, 2, 4, 6, 1, 3, 5, 7
    "interleaved": tuple(
        int(np.log2(stored_position(np.array(1 << bit)))) for bit in range(INTERLEAVED_RUN.bit_length() - 1)
    ),
}


def _with_bits_moved(position: Integers, places: tuple[int, ...]) -> Integers:
    moved = position >> len(places) << len(places)
    for bit, place in enumerate(places):
        moved = moved | (position >> bit & 1) << place
    return moved


@attrs.frozen
class Packing:
    """How codes lie in an array of bytes or wider words, lowest bits first."""

    bits: int
    axis: int | None = None  # -1 or -2; None if each code has a byte to itself
    order: Literal["plain", "awq", "interleaved"] = "plain"

    @staticmethod
    def of(encoding: Encoding) -> "Packing":
        bits, axis = dtypes.bit_count(encoding.code_dtype), encoding.packed_axis
        if encoding.has_pairs_in_halves:
            return Packing(bits, axis, "awq")
        return Packing(bits, axis, "interleaved" if encoding.is_interleaved else "plain")

    def count_in(self, word: DType) -> int:
        return 1 if self.axis is None else 8 * word.itemsize // self.bits

    def place_of(self, position: Integers) -> Integers:
        """Where a code lies along the axis, counted in codes."""
        return _with_bits_moved(position, _BIT_PLACES[self.order])

    def position_at(self, place: Integers) -> Integers:
        """The inverse of `place_of`."""
        places = _BIT_PLACES[self.order]
        return _with_bits_moved(place, tuple(map(places.index, range(len(places)))))

    def unpack(self, words: np.ndarray, top: int, bottom: int) -> np.ndarray:
        """A byte for each code of these rows. `top` is a multiple of INTERLEAVED_RUN."""
        if self.axis is None:
            return words[..., top:bottom, :].view(U8) & (2**self.bits - 1)
        count = self.count_in(words.dtype) if self.axis == -2 else 1
        band = words[..., top // count : -(-bottom // count), :]
        codes = np.ascontiguousarray(band.swapaxes(self.axis, -1)).view(U8)
        if self.bits == 4:
            wide = codes.astype(np.uint16)
            codes = ((wide | wide << 4) & 0x0F0F).view(U8)
        if self.order != "plain":
            codes = codes.take(self.place_of(np.arange(codes.shape[-1])), -1)
        return codes.swapaxes(self.axis, -1)[..., : bottom - top, :]


@attrs.frozen(kw_only=True, repr=False)
class Repacker(Conversion):
    """Gives the codes in `words` as bytes with contiguous rows, along which the `result` may pack them.

    `length` counts the codes along the source's packed axis, if its last words are not full. Column j of the result is
    column `order[j]` of the source.
    """

    source: Packing
    result: Packing
    change: Callable[..., object] | None = None  # of each code's bits, as int32
    aligns_rows: bool = False

    operand_names = ("words",)
    integer_names = ("length",)
    kernel_name = "repack"

    def bind_arguments(self, given: Arguments) -> Binding:
        given.check_names(["words"], optional=["length", "order"])
        words = given.array("words")
        batch, shape = name_batch(words.shape), list(words.shape)
        if axis := self.source.axis:
            shape[axis] = (
                given.integer("length") if "length" in given else shape[axis] * self.source.count_in(words.dtype)
            )
        shape[-1] //= self.result.count_in(U8)
        out = ArrayLayout.of(with_aligned_rows(shape, U8) if self.aligns_rows else TensorSpec(tuple(shape), U8))
        sizes = dict(batch, word_rows=words.shape[-2], word_columns=words.shape[-1], rows=shape[-2], columns=shape[-1])
        views = {
            "words": View(words, [*batch, "word_rows", "word_columns"]),
            "out": View(out, [*batch, "rows", "columns"], role="output"),
        }
        if "order" in given:
            sizes["positions"] = given.array("order").shape[0]
            views["order"] = View(given.array("order"), ["positions"])
        return Binding(sizes=sizes, views=views, results={"out": out})

    def compute_on_host(self, arrays: Mapping[str, np.ndarray], given: Arguments) -> None:
        out, is_packed = arrays["out"], self.result.count_in(U8) == 2
        count = out.shape[-1] * self.result.count_in(U8)
        columns = self.result.position_at(np.arange(count))
        if "order" in arrays:
            columns = arrays["order"][columns]
        is_in_order = np.array_equal(columns, np.arange(count))
        table = self.change and np.asarray(self.change(np.arange(256, dtype=I32))).astype(U8)
        for batch, top, bottom in list_bands(out.shape, INTERLEAVED_RUN):
            codes = self.source.unpack(arrays["words"][batch], top, bottom)
            codes = codes[..., :count] if is_in_order else codes.take(columns, -1)
            if table is not None:
                codes = table.take(codes)
            if is_packed:
                pairs = np.ascontiguousarray(codes).view(np.uint16)
                codes = (pairs | pairs >> 4).astype(U8)
            out[*batch, top:bottom] = codes

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        words, out = symbols.views["words"], symbols.views["out"]
        in_word, in_byte = self.source.count_in(words.dtype), self.result.count_in(U8)
        with program.launch("repack", make_grid(out.shape, _TILE), _WARPS):
            *batch, row, column = locate_tile(out.shape, _TILE)
            window = lang.make_tile_window(out, _TILE, (*batch, row * _TILE[0], column * _TILE[1]))
            rows, columns = lang.tile_coordinates(window)[-2:]

            def code_at(place: lang.Tile) -> lang.Tile:
                at = [rows, self.result.position_at(place)]
                if "order" in symbols.views:
                    at[-1] = lang.gather(symbols.views["order"], at[-1])
                if axis := self.source.axis:
                    stored = self.source.place_of(at[axis])
                    at[axis] = stored // in_word
                    code = lang.gather(words, *batch, *at) >> stored % in_word * self.source.bits
                else:
                    code = lang.gather(words, *batch, *at)
                code = lang.cast_tile(code & (2**self.source.bits - 1), I32)
                return cast(lang.Tile, self.change(code)) if self.change else code

            first = code_at(columns * in_byte)
            lang.store_tile(window, first | code_at(columns * 2 + 1) << 4 if in_byte == 2 else first)


@attrs.frozen(kw_only=True, repr=False)
class AlignedCopy(Conversion):
    """Gives `x`, or `factor * x` in fp32, with contiguous rows that start on multiples of 16 bytes."""

    factor: float | None = None

    operand_names = ("x",)
    kernel_name = "aligned_copy"

    def bind_arguments(self, given: Arguments) -> Binding:
        given.check_names(["x"])
        x = given.array("x")
        sizes = {f"length{axis}": length for axis, length in enumerate(x.shape)}
        out = ArrayLayout.of(with_aligned_rows(x.shape, x.dtype if self.factor is None else F32))
        views = {"x": View(x, list(sizes)), "out": View(out, list(sizes), role="output")}
        return Binding(sizes=sizes, views=views, results={"out": out})

    def compute_on_host(self, arrays: Mapping[str, np.ndarray], given: Arguments) -> None:
        x, out = arrays["x"], arrays["out"]
        if self.factor is not None:
            x = dtypes.convert(x, F32) * np.float32(self.factor)
        bits = dtypes.bits_type(x.dtype)
        for batch, top, bottom in list_bands(out.shape, 32):
            # Going by a compact copy spares a transposition the cache misses of strides that are powers of two.
            out.view(bits)[*batch, top:bottom] = x.view(bits)[*batch, top:bottom].copy("K")

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        factor = self.factor
        scaled = None if factor is None else lambda tile: lang.cast_tile(tile, F32) * factor
        lang.StridedCopy(symbols.views["x"], symbols.views["out"], elementwise=scaled).launch(program, "aligned_copy")
