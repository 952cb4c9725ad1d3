"""The online softmax, which takes a row's scores one tile at a time."""

import math
from typing import NamedTuple

from pytile import lang
from pytile.ops.fmha.dropout import with_dropout
from pytile.ops.fmha.mask import Mask
from pytile.ops.fmha.problem import LOG2_E, Problem
from pytile.ops.fmha.tiling import Block


class Units(NamedTuple):
    """A power is `exp2((x * before - largest) * after)`, where x is a product or what a score function made of it.

    A plain problem needs one multiply-add. A function may give -3e38, which must not be multiplied until it has met
    its row's largest.
    """

    before: float
    after: float

    @staticmethod
    def of(problem: Problem) -> "Units":
        return Units(problem.scale * LOG2_E, 1.0) if problem.is_plain else Units(1.0, LOG2_E)

    def from_natural(self, logarithm: lang.Tile) -> lang.Tile:
        return logarithm * (LOG2_E / self.after)

    def to_natural(self, largest: lang.Tile) -> lang.Tile:
        return largest * (self.after / LOG2_E)

    def power(self, difference: lang.Tile) -> lang.Tile:
        return lang.exp2(difference * self.after)


class Boost(NamedTuple):
    """Factors for what is rounded to 16 bits and then multiplied. The results are divided by them again.

    gfx90a's matrix instructions take fp16 below 2**-14 for zero, and in a long row that is most probabilities.
    """

    probabilities: float
    d_scores: float  # which have no bound, so a large factor would make them overflow

    @staticmethod
    def of(problem: Problem) -> "Boost":
        return Boost(2.0**14, 2.0**6) if lang.target().name == "gfx90a" and problem.dtype == "float16" else Boost(1, 1)


class RowSums(NamedTuple):
    """For each row: its largest score, in `Units`, and the sum of its powers relative to that."""

    largest: lang.Tile
    total: lang.Tile


def finite(largest: lang.Tile) -> lang.Tile:
    """A row that has seen no key would subtract -inf from -inf."""
    return lang.where(largest == -math.inf, 0.0, largest)


def scores_of(mask: Mask, block: Block, products: lang.Tile) -> lang.Tile:
    """The x of `Units`."""
    problem = mask.tiling.problem
    if problem.is_plain:
        return products
    scaled = products * problem.scale
    return problem.score(scaled, *mask.tiling.position(block, products)) if problem.score else scaled


def hide_on_edge(mask: Mask, block: Block, is_edge: lang.Index, scores: lang.Tile) -> None:
    with lang.when(is_edge):
        scores.assign(lang.where(mask.visible(block, scores), scores, -math.inf))


class OnlineSoftmax:
    def __init__(self, mask: Mask, scores: lang.TileDistribution) -> None:
        self._mask = mask
        self._units = Units.of(mask.tiling.problem)
        per_row = scores.reduced(1)
        self.sums = RowSums(lang.make_tile(per_row, fill=-math.inf), lang.make_tile(per_row, fill=0))

    def restart(self) -> RowSums:
        """Returns the sums so far."""
        earlier = RowSums(+self.sums.largest, +self.sums.total)
        self.sums.largest.assign(-math.inf)
        self.sums.total.assign(0)
        return earlier

    def absorb(self, block: Block, is_edge: lang.Index, products: lang.Tile) -> tuple[lang.Tile, lang.Tile]:
        """The weights of this tile's values, and the factor for each row's earlier sum of values."""
        units, (largest, total), tiling = self._units, self.sums, self._mask.tiling
        scores = scores_of(self._mask, block, products)
        hide_on_edge(self._mask, block, is_edge, scores)
        larger = lang.maximum(largest, lang.reduce(scores, "max", 1, keepdims=True) * units.before)
        origin = finite(larger)
        powers, shrink = units.power(scores * units.before - origin), units.power(largest - origin)
        total.assign(total * shrink + lang.reduce(powers, "sum", 1, keepdims=True))
        largest.assign(larger)
        powers = with_dropout(tiling, block, powers)
        return powers * Boost.of(tiling.problem).probabilities, shrink
