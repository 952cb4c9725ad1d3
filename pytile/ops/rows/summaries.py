"""What a kernel may ask about whole rows. Each piece summarises its own elements, and the summaries are merged."""

import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from pytile import lang
from pytile.ops.rows.piece import Piece, Reader

Summary: TypeAlias = tuple[lang.Tile, ...]  # each has one float32 for each row
Result = TypeVar("Result")


class Question(NamedTuple):
    summarize: Callable[[], Summary]  # of the block's own piece
    merge: Callable[[Summary, Summary], Summary]
    empty: tuple[float, ...]  # the summary of no elements, which `merge` gets only on the right


# Yields questions, and is sent the summary of the whole row for each.
Asking: TypeAlias = Generator[Question, Summary, Result]


def _row_sums(piece: Piece, terms: Callable[[Piece], Sequence[lang.Tile]]) -> Summary:
    """Stacked, they pass the barriers of one reduction together."""
    tiles = functools.reduce(_added, (tuple(terms(chunk)) for chunk in piece.chunks))
    if len(tiles) == 1:
        return (lang.reduce(tiles[0], "sum", 1, keepdims=True),)
    sums = lang.reduce(lang.join([lang.reshape(tile, (1, *tile.shape)) for tile in tiles], 0), "sum", 2, keepdims=True)
    return tuple(lang.reshape(part, part.shape[1:]) for part in lang.split(sums, len(tiles), 0))


def _added(left: Summary, right: Summary) -> Summary:
    return tuple(one + other for one, other in zip(left, right))


def sums_of(piece: Piece, count: int, terms: Callable[[Piece], Sequence[lang.Tile]]) -> Question:
    """Of `count` tiles for each chunk, whose padding is 0."""
    return Question(lambda: _row_sums(piece, terms), _added, (0.0,) * count)


def finite_peak(peak: lang.Tile) -> lang.Tile:
    """What to subtract before `exp`. Where there is only -inf, that must give 0, and not NaN."""
    return lang.where(peak == -math.inf, 0.0, peak)


def _merge_exponentials(left: Summary, right: Summary) -> Summary:
    peak = lang.maximum(left[0], right[0])
    shift = finite_peak(peak)
    total = left[1] * lang.exp(left[0] - shift) + right[1] * lang.exp(right[0] - shift)
    return peak, total, *_added(left[2:], right[2:])


def exponentials_of(piece: Piece, x: Reader, *others: Reader) -> Question:
    """The largest x, the sum of `exp(x - finite_peak(largest))`, and the others' sums. The padding of x is -inf."""

    def summarize() -> Summary:
        peak = lang.reduce(functools.reduce(lang.maximum, map(x, piece.chunks)), "max", 1, keepdims=True)
        shift = finite_peak(peak)
        return peak, *_row_sums(piece, lambda chunk: [lang.exp(x(chunk) - shift), *(read(chunk) for read in others)])

    return Question(summarize, _merge_exponentials, (-math.inf, 0.0) + (0.0,) * len(others))


def _merge_moments(left: Summary, right: Summary) -> Summary:
    """Chan's update, about the left side's centre."""
    left_count, centre, left_offset, left_squares, *left_weighted = left
    right_count, right_centre, right_offset, right_squares, *right_weighted = right
    count = left_count + right_count
    distance = lang.where(right_count == 0, 0.0, (right_centre - centre) + (right_offset - left_offset))
    step = distance * right_count * lang.reciprocal(lang.maximum(count, 1.0))  # from the left mean to that of both
    merged = count, centre, left_offset + step, left_squares + right_squares + distance * step * left_count
    if not left_weighted:
        return merged
    (left_total, left_products), (right_total, right_products) = left_weighted, right_weighted
    products = left_products + right_products - step * left_total + (distance - step) * right_total
    return *merged, left_total + right_total, products


def moments_of(piece: Piece, x: Reader, g: Reader | None) -> Question:
    """The count, a centre, the mean's offset from it, and the sum of `(x - mean) ** 2`. The padding is 0.

    With `g`, the sums of g and of `g * (x - mean)` follow. The mean is kept in two parts because one float32 cannot
    tell it exactly enough where it is much larger than the spread.
    """

    def summarize() -> Summary:
        count = piece.count()
        share = lang.reciprocal(lang.maximum(count, 1.0))
        centre = _row_sums(piece, lambda chunk: [x(chunk)])[0] * share
        if lang.target().vendor == "amd":
            # Changes no value. LLVM would else fuse that product into `x - centre`, unrounded, unlike the one returned.
            centre = lang.where(count > 0, centre, 0.0)

        def terms(chunk: Piece) -> list[lang.Tile]:
            near = chunk.padded_with(0.0, x(chunk) - centre)
            if g is None:
                return [near, near * near]
            weights = g(chunk)
            return [near, near * near, weights, weights * near]

        total, squares, *weighted = _row_sums(piece, terms)
        offset = total * share
        if weighted:
            weighted[1] = weighted[1] - offset * weighted[0]
        return count, centre, offset, lang.maximum(squares - total * offset, 0.0), *weighted

    return Question(summarize, _merge_moments, (0.0,) * (4 if g is None else 6))
