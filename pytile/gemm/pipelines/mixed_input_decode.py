"""From a stage of codes in LDS to the register operand of wgmma, which is `codes - zeros` in 16 bits.

4-bit codes are converted two at a time, by putting their bits where a 16-bit float has them: in bf16 the bits
0x4300 + n stand for 128 + n, and in fp16 0x6400 + n stand for 1024 + n.
"""

import functools
from collections.abc import Callable

import numpy as np

from pytile import lang
from pytile.gemm.quantization import GemmQuantization

_IS_MACHINERY = True

RUN = 32  # codes, of which a thread has a word in each of its rows
_BF16, _F16 = lang.element_type("bfloat16"), lang.element_type("float16")
_INT4, _UINT4, _FLOAT4 = (lang.element_type(name) for name in ("int4", "uint4", "float4_e2m1fn"))
_INT8, _UINT8 = lang.element_type("int8"), lang.element_type("uint8")
_FLOAT8_NAMES = {lang.element_type("float8_e4m3fn"): "e4m3", lang.element_type("float8_e5m2"): "e5m2"}
_BOTH_HALVES = 0x00010001
_OFFSETS = {_BF16: (0x4300, 128), _F16: (0x6400, 1024)}  # the bits, and their value
_FLOAT4_PLACES = {_BF16: (6, 2.0**126), _F16: (9, 2.0**14)}  # of e2m1's three bits, and what makes up the bias
_LARGEST_FOLDED_ZERO = 64


def _pair_of(value: float, dtype: lang.DType) -> lang.Tile:
    return lang.cast_tile(int(np.array(value, dtype).view(np.uint16)) * _BOTH_HALVES, "uint32")


def _on_pairs(ufunc: np.ufunc, dtype: lang.DType, *words: np.ndarray) -> np.ndarray:
    halves = [word[..., None].view(dtype).astype(np.float32) for word in words]
    return np.asarray(ufunc(*halves).astype(dtype).view(np.uint32)[..., 0])


_MEANINGS = {
    (name, dtype): functools.partial(_on_pairs, ufunc, dtype)
    for name, ufunc in (("sub", np.subtract), ("mul", np.multiply))
    for dtype in (_BF16, _F16)
}


def _in_pairs(name: str, dtype: lang.DType, one: lang.Tile, other: lang.Tile) -> lang.Tile:
    text = f"{name}.rn.{'bf16' if dtype == _BF16 else 'f16'}x2 %0, %1, %2;"
    return lang.inline_asm({"nvidia": text}, _MEANINGS[name, dtype], one, other, dtype="uint32")


def _masked_and_flipped(words: np.ndarray, mask: np.ndarray, bits: np.ndarray) -> np.ndarray:
    return np.asarray(words & mask ^ bits)


def _mask_and_flip(words: lang.Tile, mask: int, bits: int) -> lang.Tile:
    """With two constants, the compiler would make two instructions of it."""
    constants = (lang.cast_tile(each * _BOTH_HALVES, "uint32") for each in (mask, bits))
    return lang.inline_asm(
        {"nvidia": "lop3.b32 %0, %1, %2, %3, 0x6a;"}, _masked_and_flipped, words, *constants, dtype="uint32"
    )


def _widened_pairs(dtype: lang.DType, words: np.ndarray) -> np.ndarray:
    return np.asarray(words.astype(np.uint16)[..., None].view(dtype).astype(_F16).view(np.uint32)[..., 0])


_WIDENINGS = {dtype: functools.partial(_widened_pairs, dtype) for dtype in _FLOAT8_NAMES}


def _float8_as_float16(codes: lang.Tile) -> lang.Tile:
    """Exactly, by one instruction for each pair."""
    text = f"{{ .reg .b16 pair; cvt.u16.u32 pair, %1; cvt.rn.f16x2.{_FLOAT8_NAMES[codes.dtype]}x2 %0, pair; }}"
    words = lang.cast_tile(lang.pack(codes, "uint16"), "uint32")
    return lang.unpack(lang.inline_asm({"nvidia": text}, _WIDENINGS[codes.dtype], words, dtype="uint32"), _F16)


def is_converted_in_pairs(side: GemmQuantization, dtype: lang.DType) -> bool:
    """Otherwise each code goes through fp32."""
    if side.codes_per_byte != 2 or side.has_own_decode:
        return False
    if side.zeros_dtype is not None:
        return side.zeros_dtype in (_INT4, _UINT4, _INT8, _UINT8, dtype)
    return side.zero == 0 or (side.code_dtype != _FLOAT4 and side.zero in range(_LARGEST_FOLDED_ZERO))


class Decoder:
    """For the fragments of one `WarpgroupGemm`, whose K is a multiple of `RUN`."""

    def __init__(self, side: GemmQuantization, gemm: lang.WarpgroupGemm) -> None:
        self._side = side
        self._dtype = gemm.dtype
        self._fragments = gemm.a_distribution
        self._pairs = lang.make_packed_distribution(gemm.a_distribution, 2)

    def __call__(self, window_at: Callable[[int], lang.TileWindow], zeros: lang.Tile | None) -> lang.Tile:
        """`window_at` gives the codes' window of so many bytes. `zeros` has one for each row."""
        side = self._side
        if side.codes_per_byte == 1:
            codes = lang.load_tile(window_at(self._fragments.lengths[1]), distribution=self._fragments)
            return self._through_fp32(codes, zeros)
        window = window_at(self._pairs.lengths[1])
        pairs = self._load_interleaved(window) if side.is_interleaved else self._load_in_order(window)
        if is_converted_in_pairs(side, self._dtype):
            return lang.unpack(self._convert_pairs(pairs, zeros), self._dtype)
        nibbles = lang.cast_tile(lang.unpack(pairs & 15 * _BOTH_HALVES, "uint16"), _UINT4)
        return self._through_fp32(lang.bitcast(nibbles, side.code_dtype), zeros)

    # ---- These give a word for each pair, whose codes are the lowest bits of its halves. ----

    def _load_in_order(self, window: lang.TileWindow) -> lang.Tile:
        return lang.cast_tile(lang.load_tile(window, distribution=self._pairs), "uint32") * (1 + (1 << 12))

    def _load_interleaved(self, window: lang.TileWindow) -> lang.Tile:
        rows, columns = window.lengths
        runs, warps = 2 * columns // RUN, lang.num_warps()
        own_words = lang.make_tile_distribution(
            hs=[[warps, 2, 8], [runs, 4, 4]], ps=[[(1, 0)], [(1, 2), (2, 1)]], ys=[(2, 0), (1, 1), (2, 2)]
        )
        words = lang.pack(lang.load_tile(window, distribution=own_words), "uint32")
        words = lang.reshape(words, (rows, runs, 1, 4))
        pairs = lang.join([words >> 4 * pair for pair in range(4)], 2)
        return lang.redistribute(lang.reshape(pairs, (rows, columns)), self._pairs)  # within each thread

    # ---- Conversions ----

    def _convert_pairs(self, pairs: lang.Tile, zeros: lang.Tile | None) -> lang.Tile:
        side, dtype = self._side, self._dtype
        if side.code_dtype == _FLOAT4:
            shift, factor = _FLOAT4_PLACES[dtype]
            placed = (pairs << shift) & (7 << shift) * _BOTH_HALVES | (pairs << 12) & 0x8000 * _BOTH_HALVES
            values = _in_pairs("mul", dtype, placed, _pair_of(factor, dtype))
        else:
            bits, offset = _OFFSETS[dtype]
            sign = 8 if side.code_dtype == _INT4 else 0  # flipping it adds 8
            values = _in_pairs(
                "sub", dtype, _mask_and_flip(pairs, 15, bits | sign), _pair_of(offset + sign + side.zero, dtype)
            )
        if zeros is None:
            return values
        zero_bits = lang.cast_tile(lang.bitcast(lang.cast_tile(zeros, dtype), "uint16"), "uint32")
        return _in_pairs("sub", dtype, values, zero_bits * _BOTH_HALVES)

    def _through_fp32(self, codes: lang.Tile, zeros: lang.Tile | None) -> lang.Tile:
        side = self._side
        if side.code_dtype in (_INT8, _UINT8) and not side.has_own_decode:
            # The conversion's own instruction is four times as slow. The bits 0x4b000000 + n stand for 2**23 + n.
            sign = 128 if side.code_dtype == _INT8 else 0
            bits = lang.cast_tile(lang.bitcast(codes, "uint8"), "uint32") ^ (0x4B000000 | sign)
            values = lang.bitcast(bits, "float32") - (2.0**23 + sign)
        elif side.code_dtype in _FLOAT8_NAMES and not side.has_own_decode:
            values = _float8_as_float16(codes)
        else:
            values = side.decode(codes)
        if zeros is not None or side.zero:
            values = lang.cast_tile(values, "float32") - (side.zero if zeros is None else zeros)
        return lang.cast_tile(values, self._dtype)
