"""Which probabilities are dropped. That follows from the seed and the position alone, on any tiles and target.

Philox takes forty instructions for four words, of which a thread could use two, or in the backward pass one. So it only
gives each head two keys, and a hash of five instructions mixes them with the query and the key.
"""

from typing import TypeVar

import numpy as np

from pytile import lang
from pytile.ops.fmha.functions import Position
from pytile.ops.fmha.problem import SEED_PART_BITS, SEED_PARTS, Problem
from pytile.ops.fmha.tiling import Block, Tiling

Elements = TypeVar("Elements", lang.Tile, np.ndarray)

_GOLDEN = 0x9E3779B1  # spreads neighbouring positions over all the bits


def _folded(word: Elements) -> Elements:
    return word ^ (word >> 16)


def _scrambled(word: Elements) -> Elements:
    """Between two folds, this is MurmurHash3's last step. The upper bits are well mixed without the second."""
    word = word * 0x85EBCA6B
    return (word ^ (word >> 13)) * 0xC2B2AE35


def is_kept(share: float, seed: Elements, batch: Elements, head: Elements, query: Elements, key: Elements) -> Elements:
    """`share` of them are dropped. A reference passes arrays."""
    counter = (lang.cast_tile(batch, "int64") << 32) + 2 * head
    of_query, of_key = (
        _folded(lang.bitcast(position, "uint32") * _GOLDEN + lang.random(seed, counter + at))
        for at, position in enumerate((query, key))
    )
    return _scrambled(_folded(_scrambled(of_query)) ^ of_key) >= min(round(share * 2**32), 2**32 - 1)


def kept_scale(share: float) -> float:
    """What makes up for those that are dropped."""
    return 1 / (1 - share) if share < 1 else 0.0


def _kept_in_kernel(problem: Problem, position: Position) -> lang.Tile:
    if "seed" in problem.views:
        seed = lang.gather(problem.views["seed"], 0)
    else:
        low, middle, high = (lang.make_tile((), "uint64", problem.symbols.sizes[name]) for name in SEED_PARTS)
        seed = (((high << SEED_PART_BITS) | middle) << SEED_PART_BITS) | low
    return is_kept(problem.meaning.dropout, seed, *position)


def with_dropout(tiling: Tiling, block: Block, tile: lang.Tile) -> lang.Tile:
    """The block's tile, with 0 where a probability is dropped."""
    if not tiling.problem.meaning.dropout:
        return tile
    return lang.where(_kept_in_kernel(tiling.problem, tiling.position(block, tile)), tile, 0.0)
