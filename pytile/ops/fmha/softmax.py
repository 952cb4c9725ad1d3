"""The online softmax, which takes a row's scores one tile at a time."""

import functools
import math
from typing import NamedTuple

import numpy as np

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

    gfx90a's matrix instructions take fp16 below 2**-14 for zero, and in a long row that is most probabilities. gfx942
    needs no factor, but it packs two products into fp16 by two instructions, and two plain numbers by three.
    """

    probabilities: float
    d_scores: float  # which have no bound, so a large factor would make them overflow

    @staticmethod
    def of(problem: Problem) -> "Boost":
        of_float16 = {"gfx90a": Boost(2.0**14, 2.0**6), "gfx942": Boost(2.0**14, 1)}
        return of_float16.get(lang.target().name, Boost(1, 1)) if problem.dtype == "float16" else Boost(1, 1)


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

    def _largest(self, scores: lang.Tile) -> lang.Tile:
        return lang.reduce(scores, "max", 1, keepdims=True)

    def _origin(self, largest: lang.Tile) -> lang.Tile:
        return finite(largest)

    def _summed(self, powers: lang.Tile) -> lang.Tile:
        return lang.reduce(powers, "sum", 1, keepdims=True)

    def absorb(self, block: Block, is_edge: lang.Index, products: lang.Tile) -> tuple[lang.Tile, lang.Tile]:
        """The weights of this tile's values, and the factor for each row's earlier sum of values."""
        units, (largest, total), tiling = self._units, self.sums, self._mask.tiling
        scores = scores_of(self._mask, block, products)
        hide_on_edge(self._mask, block, is_edge, scores)
        larger = lang.maximum(largest, self._largest(scores) * units.before)
        origin = self._origin(larger)
        powers, shrink = units.power(scores * units.before - origin), units.power(largest - origin)
        total.assign(total * shrink + self._summed(powers))
        largest.assign(larger)
        powers = with_dropout(tiling, block, powers)
        return powers * Boost.of(tiling.problem).probabilities, shrink


class LanewiseSoftmax(OnlineSoftmax):
    """For CDNA, where `lanes` lanes take turns at a row's columns, four at a time. Their totals meet only at the end.

    Each has one for its even columns and one for its odd ones, since an instruction adds two neighbouring registers.
    """

    def __init__(self, mask: Mask, scores: lang.TileDistribution, lanes: int) -> None:
        super().__init__(mask, scores)
        self._lanes = lanes
        least = lang.make_tile(scores.reduced(1), fill=float(np.finfo(np.float32).min))
        self.sums = RowSums(least, self._summed(lang.make_tile(scores, fill=0)))

    def _origin(self, largest: lang.Tile) -> lang.Tile:
        """It starts from the least float, and so is never -inf."""
        return largest

    def _largest(self, scores: lang.Tile) -> lang.Tile:
        """An instruction takes the largest of three, which a lane's two chains use in full. A NaN spoils its row."""
        larger = lang.maximum if lang.target().has("nan_maximum") else lang.fmax
        rows, columns = scores.shape
        runs = lang.split(lang.reshape(scores, (rows, -1, 4)), columns // (4 * self._lanes), axis=1)
        pairs = [pair for run in runs for pair in lang.split(run, 2, axis=2)]
        return super()._largest(lang.reshape(functools.reduce(larger, pairs), (rows, -1)))

    def _summed(self, powers: lang.Tile) -> lang.Tile:
        rows = powers.shape[0]
        parts = lang.reduce(lang.reshape(powers, (rows, -1, self._lanes, 2, 2)), "sum", (1, 3))
        return lang.reshape(parts, (rows, -1))

    def whole_sums(self) -> RowSums:
        return self.sums._replace(total=super()._summed(self.sums.total))
