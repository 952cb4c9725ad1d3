"""The items of one kernel's work, and their order.

An *item* owns a tile of one side, whose positions are the *rows* of its scores. In each *step* it meets a tile of the
other side, which gives the *columns*. The forward pass owns queries, and the backward pass keys or queries.
"""

from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.functions import Position
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.sequences import MOST_POSITIONS, Sequence, Side, Span


class Item(NamedTuple):
    sequence: Sequence
    head: lang.Index  # the first query head
    tile: lang.Index  # within the sequence
    split: lang.Index


class Block(NamedTuple):
    """Where a tile of scores lies, counted within its sequence."""

    sequence: Sequence
    head: lang.Index  # the first query head
    top: lang.Index
    left: lang.Index


def scalar(index: lang.Index) -> lang.Tile:
    return lang.make_tile((), "int32", index)


@attrs.frozen(eq=False)
class Tiling:
    problem: Problem
    owns_keys: bool
    rows: int
    columns: int
    pack: int = 1  # the query heads that have rows in one tile, and so read their keys once
    splits: int = 1  # items that share the steps of a tile

    @property
    def row_side(self) -> Side:
        return self.problem.keys if self.owns_keys else self.problem.queries

    @property
    def column_side(self) -> Side:
        return self.problem.queries if self.owns_keys else self.problem.keys

    def row_span(self, sequence: Sequence) -> Span:
        return sequence.keys if self.owns_keys else sequence.queries

    def column_span(self, sequence: Sequence) -> Span:
        return sequence.queries if self.owns_keys else sequence.keys

    @property
    def item_heads(self) -> int:
        """The query heads that one item serves. One that owns keys takes them in turn."""
        return self.problem.constants.group if self.owns_keys else self.pack

    @property
    def slots(self) -> lang.Index:
        return self.row_side.count_slots(self.rows, self.pack)

    def slot_of(self, sequence: Sequence, tile: lang.Index) -> lang.Index:
        return self.row_side.first_slot(sequence.number, self.row_span(sequence), self.rows, self.pack) + tile

    def tile_in(self, batch: lang.Index, slot: lang.Index) -> tuple[Sequence, lang.Index]:
        """Between packed sequences there may be none; see `holds_tile`."""
        sequence = self.problem.sequence(self.row_side.find_sequence(batch, slot, self.rows, self.pack))
        return sequence, lang.let("tile", lang.maximum(slot - self.slot_of(sequence, 0), 0))

    def holds_tile(self, sequence: Sequence, tile: lang.Index) -> lang.Index:
        if self.row_side.ends is None:
            return True
        return tile * self.rows < self.row_span(sequence).stored * self.pack

    # ---- The order of the items ----

    @property
    def has_even_items(self) -> bool:
        meaning = self.problem.meaning
        return not (meaning.band.hides_keys or meaning.mask or self.problem.is_ragged)

    @property
    def typical_tiles(self) -> lang.Index:
        """Those that a tile of rows meets in each head, for estimates."""
        (left, right, _), columns = self.problem.meaning.band, self.column_side.mean_length
        if self.problem.mask or left is not None or right is not None:
            columns -= lang.minimum(columns, self.row_side.mean_length) // 2
        if left is not None and right is not None:
            columns = lang.minimum(columns, min(left + right, MOST_POSITIONS) + self.rows)
        return lang.ceil_div(columns, self.columns)

    def count_items(self, program: pt.ProgramTrace) -> lang.Index:
        count = self.row_side.batches * (self.problem.heads // self.item_heads) * self.slots * self.splits
        program.require_at_most(count, 2**30, f"there are {{}} tiles, and {2**30} may be; split the problem.")
        return count

    def item(self, number: lang.Index) -> Item:
        """Heads go in sections, few enough to share L2. In each, the tiles that `causal` makes longest are first.

        Two items for each compute unit are enough for the last section to even their loads out. So the count starts
        from the end, and the first section is the one that is cut short.
        """
        heads = self.problem.heads // self.item_heads
        all_heads, per_head = self.row_side.batches * heads, lang.maximum(self.slots * self.splits, 1)
        width = 1 if self.has_even_items else lang.ceil_div(2 * self.problem.symbols.compute_units, per_head)
        from_end = lang.bounded(all_heads * per_head - 1 - number, 0, 2**30, "from_end")
        first = lang.let("first_head", from_end // (width * per_head) * width)
        within = lang.bounded(from_end - first * per_head, 0, 2**30, "within")
        width = lang.let("width", lang.clip(all_heads - first, 1, width))
        rank = lang.let("rank", within // width)
        of_all = lang.bounded(all_heads - 1 - first - within % width, 0, 2**30, "of_all_heads")

        slot = rank // self.splits
        if self.owns_keys:
            slot = self.slots - 1 - slot
        divisor = lang.maximum(heads, 1)
        sequence, tile = self.tile_in(lang.let("batch", of_all // divisor), slot)
        return Item(sequence, lang.let("head", of_all % divisor * self.item_heads), tile, rank % self.splits)

    # ---- A tile of scores ----

    def position(self, block: Block, like: lang.Tile) -> Position:
        rows, columns = lang.tile_coordinates(like)
        # With these bounds, a function's reads of neighbouring elements are proved to be vectors.
        top, left = (lang.bounded(at, 0, 2 * MOST_POSITIONS, "corner") for at in (block.top, block.left))
        return self.position_at(block.sequence, block.head, rows + top, columns + left)

    def position_at(self, sequence: Sequence, head: lang.Index, rows: lang.Tile, columns: lang.Tile) -> Position:
        batch = scalar(sequence.number)
        if self.owns_keys:
            return Position(batch, scalar(head), columns, rows)
        if self.pack == 1:
            return Position(batch, scalar(head), rows, columns)
        return Position(batch, rows % self.pack + head, rows // self.pack, columns)
