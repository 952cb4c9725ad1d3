"""For a mask function: two launches that list, for each tile of rows, the tiles of columns that it has to visit.

The first finds the range, within each tile of columns, of the values that the function makes of the columns alone. The
second does so for the rows, and bounds the function from both ranges. Where that cannot be done, as for an array that
is indexed by both, it tries each element.

A list has a fixed length, so that memory does not grow with the square of the sequence's. In a sequence that has more
tiles than that, each entry stands for a *run* of neighbours.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.mask import Mask
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.sequences import MOST_POSITIONS, Sequence, read_index
from pytile.ops.fmha.tiling import Block, Tiling, scalar

_ENTRIES = 511  # they follow the number of steps; each is twice a run's number, plus 1 for an edge
_BLOCKS_PER_UNIT = 16
_THREADS_FOR_ELEMENTS = 256

_Range = tuple[lang.Tile, lang.Tile]


def _keeps_list_in_lds(target: pt.Target) -> bool:
    """AMD's loads finish in order, so a step that waited for its entry would wait for all the tiles on their way."""
    return target.vendor == "amd"


def count_list_bytes(problem: Problem, target: pt.Target) -> int:
    """Of LDS."""
    return 4 * (1 + _ENTRIES) if problem.mask and _keeps_list_in_lds(target) else 0


def _run_length(tiling: Tiling, sequence: Sequence) -> lang.Index:
    tiles = lang.ceil_div(tiling.column_span(sequence).length, tiling.columns)
    return lang.let("run", lang.maximum(lang.ceil_div(tiles, _ENTRIES), 1))


def _list_number(tiling: Tiling, head: lang.Index, is_per_head: bool) -> lang.Index:
    return head // tiling.pack if is_per_head else 0


@attrs.frozen(eq=False)
class TileLists:
    tiling: Tiling
    lists: lang.TensorView  # [batch, head, slot, entry]
    is_per_head: bool

    def place(self, sequence: Sequence, head: lang.Index, tile: lang.Index) -> tuple[lang.Index, ...]:
        tiling = self.tiling
        return (
            tiling.row_span(sequence).batch,
            _list_number(tiling, head, self.is_per_head),
            tiling.slot_of(sequence, tile),
        )

    def _copy_to_lds(self, place: tuple[lang.Index, ...], entries: lang.Index) -> lang.TensorView:
        """Every loop over a list ends with a barrier, so nobody still reads the one before."""
        copy, at = lang.allocate_lds((1 + _ENTRIES,), "int32", "tile_list"), _positions(0, 1 + _ENTRIES, MOST_POSITIONS)
        listed = lang.gather(self.lists, *place, lang.where(at <= entries, at, -1))
        lang.store_tile(lang.make_tile_window(copy, listed.shape), listed)
        lang.block_sync_lds()
        return copy

    def open(
        self, sequence: Sequence, head: lang.Index, tile: lang.Index
    ) -> tuple[lang.Index, Callable[[lang.Index], tuple[lang.Index, lang.Index]]]:
        """The number of steps, and what gives a step's tile and whether it is an edge."""
        place, run = self.place(sequence, head, tile), _run_length(self.tiling, sequence)
        # Offsets that are out of order can leave a list unwritten, and must not lead outside an array.
        tiles = lang.ceil_div(self.tiling.column_span(sequence).length, self.tiling.columns)
        listed = read_index(self.lists, *place, 0, typical=self.tiling.typical_tiles)
        count = lang.bounded(lang.clip(listed, 0, tiles), 0, MOST_POSITIONS, "steps")

        source = self.lists
        if _keeps_list_in_lds(lang.target()):
            source, place = self._copy_to_lds(place, lang.ceil_div(count, run)), ()

        def read(step: lang.Index) -> tuple[lang.Index, lang.Index]:
            # The portable loop looks ahead, at the first step even where there is none.
            entry = read_index(source, *place, lang.where(step < count, 1 + step // run, 0), typical=2 * (step // run))
            entry = lang.clip(entry, 0, 2 * _ENTRIES)
            return lang.let("listed_tile", entry // 2 * run + step % run), entry % 2

        return count, read


class _Findings(NamedTuple):
    ranges: lang.TensorView  # [batch, head, slot, 2 * term + (0 for the least, 1 for the greatest)]
    is_per_head: bool
    is_opaque: bool


def _separate(
    tiling: Tiling, sequence: Sequence, head: lang.Index, rows: lang.Tile, columns: lang.Tile
) -> lang.Separated:
    function = tiling.problem.mask
    assert function is not None
    return lang.separate(lambda *at: function(*tiling.position_at(sequence, head, *at)), (rows,), (columns,))


def _depends_on_head(tiling: Tiling) -> bool:
    function, zero = tiling.problem.mask, scalar(0)
    assert function is not None
    return lang.separate(lambda head: function(zero, head, zero, zero), (zero,), ()).used[0]


def _positions(first: lang.Index, count: int, end: lang.Index) -> lang.Tile:
    """The last one stands in for those beyond the end, which would only widen the ranges."""
    (steps,) = lang.tile_coordinates(lang.make_tile((count,), "int32", 0))
    return lang.minimum(steps + first, end - 1)


def _range_of(term: lang.Tile) -> _Range:
    return (lang.reduce(term, "min"), lang.reduce(term, "max")) if term.shape else (term, term)


def _grid(tiling: Tiling, slots: lang.Index) -> list[lang.Index]:
    """Only the trace finds whether each head needs its own list, so the blocks loop over what there is to do."""
    most = tiling.problem.queries.sequences * tiling.problem.heads * slots
    return [lang.minimum(most, _BLOCKS_PER_UNIT * tiling.problem.symbols.compute_units)]


def _each_slot(view: lang.TensorView) -> Iterator[tuple[lang.Index, lang.Index, lang.Index]]:
    """This block's share of a workspace's first three axes."""
    batches, heads, slots = view.shape[:3]
    for number in lang.range(lang.block_id(), batches * heads * slots, lang.grid_size(), name="number"):
        of_all_heads = number // lang.maximum(slots, 1)
        batch = lang.let("batch", of_all_heads // lang.maximum(heads, 1))
        yield batch, lang.let("head", of_all_heads % lang.maximum(heads, 1)), number % lang.maximum(slots, 1)


def _find_column_ranges(program: pt.ProgramTrace, tiling: Tiling) -> _Findings:
    of_columns = Tiling(tiling.problem, not tiling.owns_keys, tiling.columns, tiling.rows)
    with program.launch("fmha_mask_ranges", _grid(tiling, of_columns.slots), warps=1, auxiliary=True):
        is_per_head = _depends_on_head(tiling)
        sample = _separate(tiling, tiling.problem.sequence(0), 0, scalar(0), scalar(0))
        heads = tiling.problem.heads // tiling.pack if is_per_head else 1
        lengths = [tiling.column_side.batches, heads, of_columns.slots, 2 * len(sample.second_terms)]
        ranges = program.workspace("mask ranges", "int64", lengths)
        for batch, head, slot in _each_slot(ranges):
            sequence, tile = of_columns.tile_in(batch, slot)
            columns = _positions(tile * tiling.columns, tiling.columns, tiling.column_span(sequence).length)
            terms = _separate(tiling, sequence, head * tiling.pack, columns * 0, columns).second_terms
            for at, end in enumerate(end for term in terms for end in _range_of(term)):
                lang.scatter(ranges, end, batch, head, slot, at)
    return _Findings(ranges, is_per_head, sample.is_opaque)


@attrs.frozen(eq=False)
class _Lister:
    """Of one tile of rows."""

    mask: Mask
    findings: _Findings
    sequence: Sequence
    head: lang.Index
    top: lang.Index

    def _column_ranges(self, tiles: lang.Tile) -> list[_Range]:
        """A tile's number of -1 reads nothing."""
        tiling, ranges = self.mask.tiling, self.findings.ranges
        span = tiling.column_span(self.sequence)
        first = tiling.column_side.first_slot(self.sequence.number, span, tiling.columns)
        head, slots = (
            _list_number(tiling, self.head, self.findings.is_per_head),
            lang.where(tiles < 0, -1, tiles + first),
        )
        ends = [lang.gather(ranges, span.batch, head, slots, at) for at in range(int(ranges.shape[3]))]
        return list(zip(ends[0::2], ends[1::2]))

    def _try_elements(self, tiles: lang.Tile, is_seen: lang.Tile, is_full: lang.Tile) -> None:
        """Settles each tile that the ranges left open."""
        tiling = self.mask.tiling
        open_tiles = lang.where(is_seen & ~is_full, tiles, -1)
        for _ in lang.while_loop(lambda: lang.reduce(open_tiles, "max") >= 0):
            tile = lang.bounded(lang.to_index(lang.reduce(open_tiles, "max")), 0, MOST_POSITIONS, "tile")
            block = Block(self.sequence, self.head, self.top, tile * tiling.columns)
            visible = self.mask.visible(block, lang.make_tile((tiling.rows, tiling.columns), "int32", 0))
            seen = lang.reduce(lang.where(visible, 1, 0), "sum")
            is_seen.assign(lang.where(tiles == tile, seen > 0, is_seen))
            is_full.assign(lang.where(tiles == tile, seen == tiling.rows * tiling.columns, is_full))
            open_tiles.assign(lang.where(tiles == tile, -1, open_tiles))

    def write(self, lists: lang.TensorView, place: tuple[lang.Index, ...]) -> None:
        tiling, sequence = self.mask.tiling, self.sequence
        rows = _positions(self.top, tiling.rows, tiling.row_span(sequence).length * tiling.pack)
        parts = _separate(tiling, sequence, self.head, rows, rows * 0)
        row_ranges = [_range_of(term) for term in parts.first_terms]
        first, count = self.mask.reached_tiles(sequence, self.top)
        full_start, full_end = self.mask.full_columns(sequence, self.top)
        run, end = _run_length(tiling, sequence), first + count
        threads = lang.num_warps() * lang.target().warp_size

        entries, steps = scalar(0), scalar(0)
        for start in lang.range(first // run, lang.ceil_div(end, run), threads, name="start"):
            # 1. A run for each thread.
            runs = _positions(start, threads, MOST_POSITIONS)
            is_visited, is_edge = (lang.make_tile(runs.distribution or (), "bool", False) for _ in range(2))
            for within in lang.range(run, name="within"):
                tiles = runs * run + within
                is_reached = (tiles >= first) & (tiles < end)
                never, always = parts.decide(row_ranges, self._column_ranges(lang.where(is_reached, tiles, -1)))
                lefts = tiles * tiling.columns
                is_seen = is_reached & ~never
                is_full = is_reached & always & (lefts >= full_start) & (lefts + tiling.columns <= full_end)
                if self.findings.is_opaque:
                    self._try_elements(tiles, is_seen, is_full)
                is_visited.assign(is_visited | is_seen)
                is_edge.assign(is_edge | ~is_full)

            # 2. Those that are visited close ranks. Only the last can be cut short.
            visits = lang.where(is_visited, 1, 0)
            at = lang.where(is_visited, entries + lang.scan(visits, "sum"), -1)
            lang.scatter(lists, 2 * runs + lang.where(is_edge, 1, 0), *place, at)
            entries += lang.reduce(visits, "sum")
            steps += lang.reduce(visits * lang.minimum(end - runs * run, run), "sum")
        lang.scatter(lists, steps, *place, 0)


def list_tiles(program: pt.ProgramTrace, mask: Mask) -> TileLists:
    tiling = mask.tiling
    findings = _find_column_ranges(program, tiling)
    lengths = [tiling.row_side.batches, findings.ranges.shape[1], tiling.slots, 1 + _ENTRIES]
    lists = program.workspace("mask lists", "int32", lengths)
    warps = _THREADS_FOR_ELEMENTS // program.target.warp_size if findings.is_opaque else 1
    with program.launch("fmha_mask_lists", _grid(tiling, tiling.slots), warps, auxiliary=True):
        for batch, head, slot in _each_slot(lists):
            sequence, tile = tiling.tile_in(batch, slot)
            _Lister(mask, findings, sequence, head * tiling.pack, tile * tiling.rows).write(lists, (batch, head, slot))
    return TileLists(tiling, lists, findings.is_per_head)
