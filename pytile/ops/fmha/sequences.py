"""Where each sequence's queries and keys lie in their arrays.

Every array is seen as [batch, head, position, size]. One of packed sequences has a batch of 1, and whatever follows
the last sequence's end counts as one more sequence, which sees nothing and so gets zeros.
"""

from typing import NamedTuple

import attrs

from pytile import lang

# Of the positions in an array. It leaves room in 32 bits for the sum of two positions and a window.
MOST_POSITIONS = 2**29


class Span(NamedTuple):
    """One sequence's queries, or its keys."""

    batch: lang.Index  # along the arrays' first axis
    start: lang.Index
    stored: lang.Index  # the positions that belong to it
    length: lang.Index  # those of them that take part


class Sequence(NamedTuple):
    number: lang.Index
    queries: Span
    keys: Span


def read_index(view: lang.TensorView, *coordinates: lang.Index, typical: lang.Index) -> lang.Index:
    """One int32, or 0 outside the view."""
    return lang.to_index(lang.gather(view, *coordinates), typical=typical)


def _read_position(view: lang.TensorView, at: lang.Index, low: lang.Index, high: lang.Index) -> lang.Index:
    """A launch cannot refuse what an array holds, so the value is forced into range."""
    position = lang.cast_tile(lang.gather(view, at), "int32")
    return lang.bounded(lang.clip(lang.to_index(position), low, high), 0, MOST_POSITIONS, "position")


@attrs.frozen(eq=False)
class Side:
    """All the queries, or all the keys.

    Tiles never straddle sequences, so each has a *slot*, which numbers it within a batch and a head. A packed
    sequence's first slot is `start // size + number`, which leaves room for the cut tile of each one before it.
    """

    sequences: lang.Index
    positions: lang.Index  # of the arrays
    ends: lang.TensorView | None  # of packed sequences
    lengths: lang.TensorView | None = None

    @property
    def is_ragged(self) -> bool:
        return self.ends is not None or self.lengths is not None

    @property
    def batches(self) -> lang.Index:
        return self.sequences if self.ends is None else 1

    @property
    def mean_length(self) -> lang.Index:
        return self.positions if self.ends is None else lang.ceil_div(self.positions, lang.maximum(self.sequences, 1))

    def span(self, sequence: lang.Index) -> Span:
        is_real = sequence < self.sequences
        if self.ends is None:
            span = Span(sequence, 0, self.positions, self.positions)
        else:
            start = _read_position(self.ends, sequence - 1, 0, self.positions)
            stored = lang.where(is_real, _read_position(self.ends, sequence, start, self.positions), self.positions)
            stored = lang.bounded(stored - start, 0, MOST_POSITIONS, "stored")
            span = Span(0, start, stored, stored)
        if self.lengths is not None:
            span = span._replace(length=_read_position(self.lengths, sequence, 0, span.stored))
        return span

    def count_slots(self, size: int, pack: int = 1) -> lang.Index:
        """For tiles of `size` rows, where each position has `pack` rows."""
        if self.ends is None:
            return lang.ceil_div(self.positions * pack, size)
        return self.positions * pack // size + self.sequences + 1

    def first_slot(self, sequence: lang.Index, span: Span, size: int, pack: int = 1) -> lang.Index:
        return 0 if self.ends is None else span.start * pack // size + sequence

    def find_sequence(self, batch: lang.Index, slot: lang.Index, size: int, pack: int = 1) -> lang.Index:
        """The last one whose first slot is no later, by bisection."""
        if self.ends is None:
            return batch
        low, high = lang.IndexVariable(0, "low"), lang.IndexVariable(self.sequences, "high")
        for _ in lang.while_loop(lambda: low.get() < high.get()):
            middle = lang.let("middle", (low.get() + high.get() + 1) // 2)
            start = _read_position(self.ends, middle - 1, 0, self.positions)
            is_reached = start * pack // size + middle <= slot
            low.set(lang.where(is_reached, middle, low.get()))
            high.set(lang.where(is_reached, high.get(), middle - 1))
        return lang.bounded(low.get(), 0, MOST_POSITIONS, "sequence")


@attrs.frozen(eq=False)
class PagedView:
    pages: lang.TensorView
    table: lang.TensorView


def _in_order(paged: PagedView, batch: lang.Index) -> lang.TensorView:
    """One sequence's pages, as an array with a batch of 1."""
    transforms = [lang.make_freeze_transform(batch), lang.make_pass_through_transform(paged.table.shape[1])]
    own_pages = paged.table.transform(transforms, [[0], [1]], [[], [0]])
    return lang.make_gathered_view(paged.pages, own_pages).merge([], [1], [0, 2], [3])


def matrix_of(array: lang.TensorView | PagedView, span: Span, head: lang.Index, pack: int = 1) -> lang.TensorView:
    """One sequence and head, as [position, size], masked at the span's length.

    With `pack`, each position has a row for each of so many heads from this one on.
    """
    view, batch = (_in_order(array, span.batch), 0) if isinstance(array, PagedView) else (array, span.batch)
    transforms = [
        lang.make_freeze_transform(batch),
        lang.make_embed_transform([pack], [1], head),
        lang.make_embed_transform([span.length], [1], span.start),
        lang.make_pass_through_transform(view.shape[3]),
    ]
    return view.transform(transforms, [[0], [1], [2], [3]], [[], [1], [0], [2]]).merge([0, 1], [2])


def whole(span: Span) -> Span:
    """For results, which are written also where the positions take no part."""
    return span._replace(length=span.stored)


def one_split(parts: lang.TensorView, split: lang.Index) -> lang.TensorView:
    """Of partial results, which are [batch, head, position, split, size]."""
    transforms = [lang.make_pass_through_transform(length) for length in parts.shape]
    transforms[3] = lang.make_freeze_transform(split)
    return parts.transform(transforms, [[0], [1], [2], [3], [4]], [[0], [1], [2], [], [3]])
