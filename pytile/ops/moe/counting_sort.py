"""A stable counting sort of expert ids.

Each expert has a *bin*, and one more takes the ids of no expert. Each block takes a *share*, a run of the ids. If it
knows each bin's total, and how many of them the earlier shares hold, it can place its own ids with no other's help.

With few ids, every block finds both by counting them all, in one launch. With many, a launch counts each share and
another sums those counts. The grids of these two are empty otherwise, so one program serves every size.

Atomics only count, and nothing reads the order in which they came, so the result is repeatable.
"""

from typing import NamedTuple

import pytile as pt
from pytile import lang

MOST_EXPERTS = 4096  # LDS holds two words for each
_THREADS = 256  # and the ids that a block places in one round
_GROUP = 64  # ids that are compared with one another. A round's four groups each count in one byte of a word
_FEW = 8192  # ids, up to which counting them all in each block should cost less than two more launches
_COUNTED = 2048  # ids that a block counts in one round
_MOST_SHARES = 512  # so that one tile holds a bin's counts
_SUMMED_BINS = 8  # by one block; their counts fill a sector of 32 bytes


class _Problem(NamedTuple):
    ids: lang.TensorView
    experts: int
    share: lang.Index  # the ids of each block, a multiple of _THREADS

    @property
    def bins(self) -> int:
        """With empty ones, so that each thread has as many."""
        return -(-(self.experts + 1) // _THREADS) * _THREADS

    def load_bins(self, start: lang.Index, distribution: lang.TileDistribution) -> lang.Tile:
        """The bins of the ids from `start` on. Past the end, it is that of no expert."""
        ids = lang.load_tile(lang.make_tile_window(self.ids, distribution.lengths, (start,), distribution), fill=-1)
        return lang.cast_tile(lang.where((ids >= 0) & (ids < self.experts), ids, self.experts), "int32")


def _flat(view: lang.TensorView) -> lang.TensorView:
    return lang.coalesce_view(view.merge(range(len(view.shape))))


def _in_runs(length: int, run: int) -> lang.TileDistribution:
    """The threads take turns along a vector, with `run` neighbours each."""
    factors = [length // (_THREADS * run), lang.num_warps(), lang.target().warp_size, run]
    return lang.make_tile_distribution([factors], [[(1, 1)], [(1, 2)]], [(1, 0), (1, 3)])


def _bins_window(problem: _Problem, view: lang.TensorView, *row: lang.Index) -> lang.TileWindow:
    """A thread's bins are neighbours, which leaves a scan the least to exchange."""
    return lang.make_tile_window(view, (problem.bins,), (*row, 0), _in_runs(problem.bins, problem.bins // _THREADS))


def _count(problem: _Problem, start: lang.Index, middle: lang.Index, stop: lang.Index) -> tuple[lang.Tile, lang.Tile]:
    """For each bin, how many ids it has from `start` to `middle`, and how many from `start` to `stop`."""
    with lang.lds_scope():
        counts = lang.allocate_lds((2, problem.bins), "int32", "counts")
        for half in (0, 1):
            lang.store_tile(_bins_window(problem, counts, half), 0)
        lang.block_sync_lds()
        for first in lang.range(start, stop, _COUNTED):
            bins = problem.load_bins(first, _in_runs(_COUNTED, 1))
            positions = lang.tile_coordinates(bins)[0] + first
            halves = lang.where(positions < middle, 0, 1)
            lang.scatter(counts, 1, halves, lang.where(positions < stop, bins, -1), op="atomic_add")
        lang.block_sync_lds()
        early, late = (lang.load_tile(_bins_window(problem, counts, half)) for half in (0, 1))
        lang.block_sync_lds()  # what follows may reuse this LDS
    return early, early + late


def _count_share(problem: _Problem, counts: lang.TensorView) -> None:
    start = problem.share * lang.block_id()
    stop = lang.minimum(start + problem.share, problem.ids.shape[0])
    lang.store_tile(_bins_window(problem, counts, lang.block_id()), _count(problem, start, start, stop)[1])


def _sum_counts(counts: lang.TensorView, earlier: lang.TensorView, totals: lang.TensorView) -> None:
    lengths, left = (_MOST_SHARES, _SUMMED_BINS), _SUMMED_BINS * lang.block_id()
    distribution = lang.make_raked_distribution(lengths, lang.num_warps(), lang.target().warp_size, 4)
    own = lang.load_tile(lang.make_tile_window(counts, lengths, (0, left), distribution))
    lang.store_tile(lang.make_tile_window(earlier, lengths, (0, left)), lang.scan(own, "sum", 0) - own)
    lang.store_tile(lang.make_tile_window(totals, (_SUMMED_BINS,), (left,)), lang.reduce(own, "sum", 0))


class _Placer:
    """Gives a block's ids their sorted rows, one round after another."""

    def __init__(self, problem: _Problem, first_rows: lang.Tile) -> None:
        self._next_rows = lang.allocate_lds((problem.bins,), "int32", "next_rows")
        self._tallies = lang.allocate_lds((problem.bins,), "int32", "tallies")  # a byte for each group of the round
        self._bins = lang.allocate_lds((_THREADS,), "int32", "round_bins")
        lang.store_tile(_bins_window(problem, self._next_rows), first_rows)
        lang.store_tile(_bins_window(problem, self._tallies), 0)
        lang.block_sync_lds()

    def _equals_before_in_group(self, bins: lang.Tile) -> lang.Tile:
        down = [lang.num_warps(), lang.target().warp_size]
        pairs = lang.make_tile_distribution([down, [_GROUP]], [[(1, 0)], [(1, 1)]], [(2, 0)])
        _, other = lang.tile_coordinates(lang.make_tile(pairs, "int32", 0))
        others = lang.gather(self._bins, other + lang.thread_id() // _GROUP * _GROUP)
        return lang.reduce((others == bins[:, None]) & (other < lang.thread_id() % _GROUP), "sum", 1)

    def place(self, bins: lang.Tile) -> lang.Tile:
        """The rows of one id from each thread."""
        shift = lang.make_tile(_in_runs(_THREADS, 1), "int32", 8 * (lang.thread_id() // _GROUP))
        lang.store_tile(lang.make_tile_window(self._bins, (_THREADS,)), bins)
        lang.scatter(self._tallies, 1 << shift, bins, op="atomic_add")
        lang.block_sync_lds()

        # Each byte of this product sums the bytes below it, which come to 192 at most.
        in_earlier_groups = (self._tallies[bins] * 0x01010100 >> shift) & 0xFF
        rows = self._next_rows[bins] + in_earlier_groups + self._equals_before_in_group(bins)
        lang.block_sync_lds()

        # Taking the tally back commutes with the next round's additions, where clearing it would need a barrier.
        lang.scatter(self._tallies, -1 << shift, bins, op="atomic_add")
        lang.scatter(self._next_rows, 1, bins, op="atomic_add")
        return rows


def sort_by_expert(
    program: pt.ProgramTrace,
    ids: lang.TensorView,
    experts: int,
    positions: lang.TensorView | None,
    ends: lang.TensorView,
    *,
    top_k: int = 1,
    tokens: lang.TensorView | None = None,
    places: lang.TensorView | None = None,
    name: str = "moe_sorting",
    auxiliary: bool = False,
) -> None:
    """Sorts the row-major positions of `ids` stably by expert. Those of no expert come last.

    The outputs are int32, and each is written whole. `ends` has an element for each expert, and the others one for
    each id. `tokens[row]` is `positions[row] // top_k`, and `places[position]` is the row; both are -1 for an id of no
    expert. `name` starts the names of the launches and the workspaces.
    """
    if experts > MOST_EXPERTS:
        raise pt.SpecError(f"there are {experts} experts, and {MOST_EXPERTS} at most can be sorted.")
    ids = _flat(ids)
    count = ids.shape[0]
    program.require_at_most(count, pt.MAX_SIZE, f"there are {{}} ids, and {pt.MAX_SIZE} may be; split the tokens.")
    rounds = lang.maximum(lang.ceil_div(count, _THREADS), 1)  # with no ids, a block still writes the ends
    rounds_per_share = lang.ceil_div(rounds, _MOST_SHARES)
    shares = lang.ceil_div(rounds, rounds_per_share)
    problem = _Problem(ids, experts, _THREADS * rounds_per_share)
    warps = _THREADS // program.target.warp_size

    is_many = count > _FEW
    counted_shares, bin_tiles = lang.where(is_many, shares, 0), experts // _SUMMED_BINS + 1
    counts = program.workspace(f"{name}_counts", "int32", [counted_shares, bin_tiles * _SUMMED_BINS])
    earlier = program.workspace(f"{name}_earlier", "int32", counts.shape)
    totals = program.workspace(f"{name}_totals", "int32", [lang.where(is_many, counts.shape[1], 0)])
    with program.launch(f"{name}_count", [counted_shares], warps, auxiliary=True):
        _count_share(problem, counts)
    with program.launch(f"{name}_sum", [lang.where(is_many, bin_tiles, 0)], warps, auxiliary=True):
        _sum_counts(counts, earlier, totals)

    with program.launch(name, [shares], warps, auxiliary=auxiliary):
        # 1. Find the row of this share's first id in each bin.
        start, one_each = problem.share * lang.block_id(), _in_runs(_THREADS, 1)
        upcoming = problem.load_bins(start, one_each)
        in_earlier_shares = lang.load_tile(_bins_window(problem, earlier, lang.block_id()))
        in_all_shares = lang.load_tile(_bins_window(problem, totals))
        with lang.when(count <= _FEW):
            for tile, counted in zip((in_earlier_shares, in_all_shares), _count(problem, 0, start, count)):
                tile.assign(counted)
        bin_ends = lang.scan(in_all_shares, "sum")
        with lang.when(lang.block_id() == 0):
            lang.store_tile(_bins_window(problem, ends), bin_ends)
        placer = _Placer(problem, bin_ends - in_all_shares + in_earlier_shares)

        # 2. Place the ids. The padding comes last in the last bin, so its rows lie outside the outputs.
        for first in lang.range(start, lang.minimum(start + problem.share, count), _THREADS):
            bins = +upcoming
            upcoming.assign(problem.load_bins(first + _THREADS, one_each))
            rows = placer.place(bins)
            own, has_expert = lang.tile_coordinates(bins)[0] + first, bins < experts
            if positions is not None:
                lang.scatter(positions, own, rows)
            if tokens is not None:
                lang.scatter(tokens, lang.where(has_expert, own // top_k, -1), rows)
            if places is not None:
                window = lang.make_tile_window(_flat(places), (_THREADS,), (first,))
                lang.store_tile(window, lang.where(has_expert, rows, -1))
