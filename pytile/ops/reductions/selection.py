"""Picks the k best of the candidates in a tile, and leaves their positions in LDS, the best first.

A candidate is a *key*, an integer in the order of its value, and a *position*. The larger key is better, and among
equals the lower position. What stands for no candidate has the lowest key and the position NONE, so it loses to all.
"""

import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops.conv.mapping import mapped
from pytile.ops.reductions.layouts import along_vector, power_of_two, row_numbers

NONE = pt.MAX_SIZE
_FEWEST_SORTED = 64  # a warp sorts so many as quickly as it does fewer


def key_type(dtype: lang.DType) -> lang.DType:
    return np.dtype("int32" if lang.arithmetic_type(dtype) in (np.float32, np.int32) else "int64")


def lowest_key(dtype: lang.DType) -> int:
    return np.iinfo(dtype.name).min


def keys_of(values: lang.Tile) -> lang.Tile:
    """Both zeros get one key, and every NaN the greatest."""
    wide, dtype = lang.cast_tile(values, lang.arithmetic_type(values.dtype)), key_type(values.dtype)
    if wide.dtype == np.uint64:
        return lang.bitcast(wide, dtype) ^ lowest_key(dtype)
    if wide.dtype.kind != "f":
        return lang.cast_tile(wide, dtype)
    bits, greatest = lang.bitcast(wide, dtype), ~lowest_key(dtype)
    return lang.where(wide != wide, greatest, lang.where(bits < 0, -(bits & greatest), bits))


def _masked(lds: lang.TensorView) -> lang.TensorView:
    """LDS has no masks of its own."""
    return mapped(lds, lds.shape, lambda at: ([at], at >= 0))


class ByRounds:
    """Takes out the best of each row, k times. Rows may be many to a block."""

    def __init__(self, k: int, rows: int) -> None:
        self._k = k
        self.chosen = lang.allocate_lds((rows, k), "int32", "chosen")

    def select(self, keys: lang.Tile, positions: lang.Tile) -> None:
        assert keys.distribution
        rows = row_numbers(keys.distribution)
        for rank in lang.range(self._k):
            is_largest = keys == lang.reduce(keys, "max", 1, keepdims=True)
            best = lang.reduce(lang.where(is_largest, positions, NONE), "min", 1, keepdims=True)
            lang.scatter(self.chosen, best, rows, rank)
            if self._k > 1:
                is_taken = positions == best
                keys.assign(lang.where(is_taken, lowest_key(keys.dtype), keys))
                positions.assign(lang.where(is_taken, NONE, positions))
        lang.block_sync_lds()


def _allocate_for_sorting(length: int, dtype: lang.DTypeLike, name: str) -> lang.TensorView:
    """On AMD every second row of banks is mirrored. The pairs that a wave compares then never meet in a bank."""
    buffer, banks = lang.allocate_lds((length,), dtype, name), lang.target().lds_banks
    if lang.target().vendor != "amd" or length <= banks:
        return buffer
    return mapped(buffer, (length,), lambda at: ([at ^ at // banks % 2 * (banks - 1)], 1))


class BySorting:
    """Bisects for a key that few more than k candidates reach, and sorts those. A block has one row."""

    def __init__(self, k: int, most: int, dtype: lang.DType) -> None:
        """`most` is a power of two, and no tile has more candidates. `dtype` is that of the values."""
        self._k, self._most = k, most
        self._fewest = min(max(power_of_two(k + k // 4), _FEWEST_SORTED), most)
        is_narrow = lang.arithmetic_type(dtype) == np.float32 and dtype.itemsize < 4
        self._unused_bit = 1 << 12 if is_narrow else 0  # the highest that no number's key sets
        self._keys = _allocate_for_sorting(most, key_type(dtype), "keys")
        self._positions = _allocate_for_sorting(most, "int32", "positions")
        self.chosen = self._positions.merge([], [0])

    def _put(self, places: lang.Tile, keys: lang.Tile | int, positions: lang.Tile | int) -> None:
        """Nothing goes to a place of -1."""
        lang.scatter(_masked(self._keys), keys, places)
        lang.scatter(_masked(self._positions), positions, places)

    def _find_threshold(self, keys: lang.Tile) -> lang.Tile:
        """From the highest bit down, until those that reach it are as few as the smallest sort takes."""
        threshold = lang.make_tile((), keys.dtype, lowest_key(keys.dtype))
        step = +threshold  # the sign's bit, which turns the lowest key into 0
        reaching = lang.make_tile((), "int32", keys.shape[1])
        for _ in lang.while_loop(lambda: (reaching > self._fewest) & (step != self._unused_bit)):
            trial = threshold ^ step
            count = lang.reduce(keys >= trial, "sum")
            threshold.assign(lang.where(count >= self._k, trial, threshold))
            reaching.assign(lang.where(count >= self._k, count, reaching))
            step.assign(step >> 1 & ~lowest_key(keys.dtype) & ~step)
        return threshold

    def _sort(self, bits: lang.Index, numbers: lang.Tile) -> None:
        """A bitonic sort of the first `2**bits`. Each thread has one of the `numbers`, and takes a pair at a time."""
        pair_count = 1 << (bits - 1)
        for run in lang.range(1, bits + 1):
            for gap in lang.range(run - 1, -1, -1):
                for first in lang.range(0, pair_count, numbers.shape[0]):
                    pair = numbers + first
                    low = lang.where(pair < pair_count, pair + (pair >> gap << gap), -1)
                    high = lang.where(pair < pair_count, low + (1 << gap), -1)
                    low_key, high_key = (lang.gather(_masked(self._keys), at) for at in (low, high))
                    low_position, high_position = (lang.gather(_masked(self._positions), at) for at in (low, high))
                    is_high_better = (high_key > low_key) | ((high_key == low_key) & (high_position < low_position))
                    is_falling = (low >> run & 1) == 0
                    is_swapped = is_high_better == is_falling
                    for at, key, position in ((low, high_key, high_position), (high, low_key, low_position)):
                        self._put(lang.where(is_swapped, at, -1), key, position)
                lang.block_sync_lds()

    def select(self, keys: lang.Tile, positions: lang.Tile) -> None:
        # 1. Pack those that reach the threshold.
        is_kept = (keys >= self._find_threshold(keys)) & (positions != NONE)
        places = lang.where(is_kept, lang.scan(is_kept, "sum", 1) - 1, -1)
        self._put(places, keys, positions)

        # 2. Pad them to a power of two, and sort.
        lanes = lang.target().warp_size
        threads = int(lang.num_warps()) * lanes
        (numbers,) = lang.tile_coordinates(lang.make_tile(along_vector(threads, 1, lanes), "int32", 0))
        count = lang.to_index(lang.reduce(is_kept, "sum"), typical=self._k)
        fewest_bits, most_bits = self._fewest.bit_length() - 1, self._most.bit_length() - 1
        further_bits = sum(lang.where(count > 1 << bit, 1, 0) for bit in range(fewest_bits, most_bits))
        bits = lang.let("bits", fewest_bits + further_bits)
        for first in lang.range(count, 1 << bits, threads):
            padding = lang.where(numbers + first < 1 << bits, numbers + first, -1)
            self._put(padding, lowest_key(keys.dtype), NONE)
        lang.block_sync_lds()
        self._sort(bits, numbers)
