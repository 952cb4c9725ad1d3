"""`codes - zeros` for integers, straight in 16 bits on AMD, where a GEMM's main loop has few instructions to spare.

The difference is a whole number that 16 bits hold, so nothing has to be rounded. These functions take and give each
thread's slots as a tile of one axis, and the zeros are fp32, one for each code.
"""

import itertools
from collections.abc import Sequence

from pytile import lang
from pytile.core.dtypes import BF16, E4M3, E4M3_FNUZ, F16, F32, I4, I8, U4, U8, U32, DType, integer_range
from pytile.lang.eagerness import compute_now
from pytile.lang.placement import own_slot
from pytile.lang.registers import distribution_of
from pytile.lang.slicing import pick_slots
from pytile.quantization.encoding import Encoding
from pytile.targets.target import converts_by_instruction

_LARGEST_EXACT = 256  # in bf16
_BOTH_HALVES = 0x00010001
_LOW_NIBBLES = 0x0F0F0F0F
# In fp16, the first plus n stands for 1024 + n, and the second plus 16 n for 64 + n.
_BITS_OF_1024, _BITS_OF_64 = 0x6400, 0x5400
_FLOAT8_UNITS = {E4M3: 2.0**-9, E4M3_FNUZ: 2.0**-10}  # as e4m3, a byte n below 16 stands for n of these


def is_exact_in_16_bits(encoding: Encoding, zeros_dtype: DType | None) -> bool:
    if encoding.decode is not None or encoding.code_dtype not in (I4, U4, I8, U8):
        return False
    if zeros_dtype not in (None, I4, U4, I8, U8) or not float(encoding.zero).is_integer():
        return False
    codes = integer_range(encoding.code_dtype)
    zeros = integer_range(zeros_dtype) if zeros_dtype else [encoding.zero]
    return all(abs(code - zero) <= _LARGEST_EXACT for code in codes for zero in zeros)


def _every(tile: lang.Tile, count: int) -> list[lang.Tile]:
    """Dealt to so many tiles, slot by slot."""
    return [lang.slice_tile(tile, (first,), (tile.shape[0] // count,), (count,)) for first in range(count)]


def _in_turn(tiles: Sequence[lang.Tile]) -> lang.Tile:
    """The inverse of `_every`."""
    return lang.reshape(lang.join([lang.reshape(each, (-1, 1)) for each in tiles], 1), -1)


def _narrowed(values: lang.Tile, dtype: DType) -> lang.Tile:
    """From fp32. Where no instruction rounds to bf16, one joins two upper halves, since the lower ones are 0."""
    if dtype == F16 or lang.target().has("bfloat16_conversions") or values.shape[0] % 2:
        return lang.cast_tile(values, dtype)
    even, odd = _every(lang.bitcast(values, U32), 2)
    return lang.unpack(even >> 16 | odd, BF16)


def codes_less_zeros(codes: lang.Tile, zeros: lang.Tile, dtype: DType) -> lang.Tile:
    return _narrowed(lang.cast_tile(codes, F32) - zeros, dtype)


def _in_a_register(bits: int) -> lang.Tile:
    """An instruction can have one constant. With a mask and this one, the compiler would make two."""
    held = lang.bitcast(lang.cast_tile(bits, U32), F32)
    compute_now(held)
    return lang.bitcast(held, U32)


def _nibbles_in_fp16(words: lang.Tile, zeros: lang.Tile, encoding: Encoding) -> lang.Tile:
    """Each pair of codes is put in the mantissas of a word's halves, and one subtraction serves both."""
    low, nothing = _in_a_register(_BITS_OF_1024 * _BOTH_HALVES), _in_a_register(0)

    def less_zeros(pairs: lang.Tile, own_zeros: lang.Tile, offset: int) -> lang.Tile:
        # LLVM 19 would subtract in fp32, if it saw that the offsets come from there.
        offsets = lang.pack(lang.cast_tile(lang.unpack(own_zeros, F16) + offset, F16), U32) ^ nothing
        return lang.pack(lang.cast_tile(lang.unpack(pairs, F16) - lang.unpack(offsets, F16), F16), U32)

    zeros = lang.pack(lang.cast_tile(zeros, F16), U32)
    if not encoding.has_pairs_in_halves:  # a product then moves each byte's codes to the halves of a word
        spread = lang.cast_tile(lang.unpack(words, U8), U32) * (1 + (1 << 12))
        return lang.unpack(less_zeros(spread & 0x0F * _BOTH_HALVES | low, zeros, 1024), F16)
    high = _in_a_register(_BITS_OF_64 * _BOTH_HALVES)
    places = itertools.product((words, words >> 8), [(0x0F, low, 1024), (0xF0, high, 64)])
    pairs = [
        less_zeros(shifted & mask * _BOTH_HALVES | bits, own_zeros, offset)
        for (shifted, (mask, bits, offset)), own_zeros in zip(places, _every(zeros, 4))
    ]
    return lang.unpack(_in_turn(pairs), F16)


def _nibbles_in_fp32(words: lang.Tile, zeros: lang.Tile, encoding: Encoding) -> lang.Tile:
    """The bytes' low nibbles, and then their high ones. An instruction for 8-bit floats converts two at once."""
    float8 = next((each for each in _FLOAT8_UNITS if converts_by_instruction(lang.target(), each)), None)
    factor = 1 / _FLOAT8_UNITS[float8] if float8 else 1
    threads = distribution_of(zeros)
    slot = own_slot(threads)
    place = encoding.place_of(slot) if encoding.has_pairs_in_halves else slot
    position = encoding.place_of(place) if encoding.has_pairs_in_halves else slot  # since a third move undoes the two
    halves = []
    for nibbles, own_zeros in zip((words, words >> 4), _every(pick_slots(zeros, threads, position), 2)):
        halves.append(lang.cast_tile(lang.unpack(nibbles & _LOW_NIBBLES, float8 or U8), F32) * factor - own_zeros)
        compute_now(halves[-1])  # in the pairs that the conversion gave, which takes no moves
    return pick_slots(_in_turn(halves), threads, place)


def nibbles_less_zeros(loaded: lang.Tile, zeros: lang.Tile, encoding: Encoding, dtype: DType) -> lang.Tile:
    """`loaded` has the bytes as they are stored, which make whole words."""
    words = lang.pack(loaded, U32)
    if encoding.code_dtype == I4:  # flipping the sign adds 8
        words, zeros = words ^ 0x88888888, zeros + 8
    if dtype == F16:
        return _nibbles_in_fp16(words, zeros, encoding)
    return _narrowed(_nibbles_in_fp32(words, zeros, encoding), dtype)
