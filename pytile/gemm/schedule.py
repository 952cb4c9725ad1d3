"""From a partitioner to a grid, and to each block's tiles and K ranges."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import NamedTuple, Protocol

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import INT32_MAX, Index, marked
from pytile.core.origin import definition_of
from pytile.gemm.partitioners import GemmTile2DPartitioner, StreamKTilePartitioner, TilePartitioner
from pytile.gemm.problem import GemmProblem, groups_of
from pytile.gemm.regions import Batches, Regions
from pytile.gemm.shape import TileGemmTraits
from pytile.ir.program import Limit
from pytile.lang.control import in_32_bits

_MOST = INT32_MAX // 2

# A plan with a small tile has to take the large sizes too, and then it has very many tiles.
_LEAST_USUAL_LENGTH = 32
_LONGEST_ROW = 2**21  # of its grid, as AMD counts the threads along each axis in 32 bits
_MOST_PARTIAL_SUMS = 2**28  # past which it splits K into fewer parts


@attrs.frozen(kw_only=True)
class Dealing:
    """The settled fields that say how tiles are dealt to blocks."""

    block_tile: tuple[int, int, int]
    partitioner: TilePartitioner
    cluster: int
    batches: int  # that a block takes together
    split_k: int
    persistent: bool
    blocks_per_cu: int


class Place(NamedTuple):
    """A block's tile."""

    origin: tuple[Index, Index, Index]  # in the result
    operand_batches: tuple[Index, Index]
    steps: Index  # of all its K
    first_k: Index = 0


class Assignment(NamedTuple):
    round: Index
    place: Place
    first_step: Index
    steps: Index
    is_whole: Index = True  # whether the steps are all of the tile's
    slot: Index = 0  # for the partial sum, if they are not


class Split(NamedTuple):
    """A tile whose partial sums lie, in K order, in `parts` slots from `first` on."""

    exists: Index
    place: Callable[[Index], Place]  # by the block's rank in its cluster
    first: Index
    parts: Index


class Schedule:
    """Each cluster takes a tile, or one of its `split_k` ranges; if persistent, every so-manyth.

    The blocks of a cluster stack along M, so the partitioner sees tiles of that height.
    """

    def __init__(self, dealing: Dealing, problem: GemmProblem, compute_units: Index) -> None:
        self.cluster = dealing.cluster
        self.batches = dealing.batches
        self.loops = dealing.persistent
        self._tile = dealing.block_tile
        self._partitioner = dealing.partitioner
        self._is_split = dealing.split_k > 1
        batch, m, n, k = problem.sizes
        self._stacks = lang.ceil_div(batch, self.batches)
        self._batches = Batches(problem.out, (self._stacks, m, n, k))
        self._regions: Regions = groups_of(problem) or self._batches
        self._is_exact = not problem.is_grouped  # the host knows the number of tiles, and not just a bound
        self._cluster_tile = (self._tile[0] * self.cluster, self._tile[1])
        self._tiles = self._regions.most(*self._cluster_tile)
        self._resident: Index = lang.maximum(1, compute_units * dealing.blocks_per_cu // self.cluster)
        self._has_small_tiles = min(self._tile[:2]) < _LEAST_USUAL_LENGTH and self.cluster == 1
        self._splits: Index = dealing.split_k
        if self._has_small_tiles and self._is_split:
            affordable = _MOST_PARTIAL_SUMS // (self._tile[0] * self._tile[1]) // lang.maximum(self._tiles, 1)
            self._splits = lang.maximum(1, lang.minimum(affordable, dealing.split_k))
        items = self._tiles * self._splits
        self.grid = (
            (lang.minimum(items, self._resident) * self.cluster,) if self.loops else self.grid_of(items * self.cluster)
        )
        self.limits = [Limit(items, _MOST, "the problem has {} tiles, too many to count; split it.")]
        # For each rank of a cluster: the slots for partial sums, and the tiles that may have some.
        self.slots: Index | None = items if self._is_split else None
        self.split_tiles = self._tiles
        self.finishes_tiles = not self._is_split  # some tiles are whole in the main launch
        self.usual_parts = dealing.split_k  # of a split tile

    def grid_of(self, blocks: Index) -> tuple[Index, ...]:
        """It may have rows, and then a few more blocks."""
        if not self._has_small_tiles:
            return (blocks,)
        return lang.minimum(blocks, _LONGEST_ROW), lang.maximum(1, lang.ceil_div(blocks, _LONGEST_ROW))

    def block_number(self) -> Index:
        """In a launch whose grid is from `grid_of`."""
        if not self._has_small_tiles:
            return lang.block_id()
        return lang.let("block", lang.block_id(1) * _LONGEST_ROW + lang.block_id(0))

    def _open(self) -> tuple[Index, Callable[[Index, Index], Place]]:
        """In a kernel: the number of tiles, and a function that places a tile for a rank of the cluster."""
        count, find = self._regions.open(*self._cluster_tile)

        def place(tile: Index, rank: Index) -> Place:
            region = find(tile)
            tile_index = self._partitioner.tile_index
            found = tile_index(marked(region.number), marked(region.m_tiles), marked(region.n_tiles))
            _check_pair(self._partitioner, found)
            # What a user's partitioner computes is widened as the user's indices are.
            row, column = (in_32_bits(index, "tile number", definition_of(tile_index)) for index in found)
            m0 = lang.let("m0", region.top + (lang.maximum(row, 0) * self.cluster + rank) * self._tile[0])
            n0 = lang.let("n0", lang.maximum(column, 0) * self._tile[1])
            steps = lang.let("steps", lang.ceil_div(region.k, self._tile[2]))
            batch = region.batch * self.batches
            if region.k_start is not None:  # see depth_ranges.py
                first_k = lang.let("first_k", region.k - steps * self._tile[2])
                return Place((batch, m0, n0), (region.k_start, region.k_start), steps, first_k)
            return Place((batch, m0, n0), (batch, batch if region.b_batch is None else region.b_batch), steps)

        return lang.let("tiles", count), place

    def _assignment(self, round: Index, place: Place, tile: Index, split: Index) -> Assignment:
        if not self._is_split:
            return Assignment(round, place, 0, place.steps)
        each, longer = place.steps // self._splits, place.steps % self._splits
        first = lang.let("first_step", _share_start(split, each, longer))
        steps = lang.let("own_steps", _share_length(split, each, longer))
        return Assignment(round, place, first, steps, is_whole=False, slot=tile * self._splits + split)

    def assignments(self) -> Iterator[Assignment]:
        tiles, place = self._open()
        own = (lang.block_id() if self.loops else self.block_number()) // self.cluster
        items = tiles * self._splits

        def take(round: Index, item: Index) -> Assignment:
            split: Index = 0
            tile = item
            if self._is_split:
                split = lang.let("split", item // tiles)
                tile = lang.let("tile", item % tiles)
            return self._assignment(round, place(tile, lang.cluster_rank()), tile, split)

        if self.loops:
            clusters = lang.let("clusters", self.grid[0] // self.cluster)
            rounds = lang.let("rounds", (items - 1 - own) // clusters + 1)
            for round in lang.range(rounds, name="round"):
                yield take(round, lang.let("item", own + round * clusters))
        elif self._is_exact and not self._has_small_tiles:
            yield take(0, own)
        else:
            with lang.when(own < items):
                yield take(0, own)

    def split(self, number: Index) -> Split:
        """In the launch that sums: one of the `split_tiles`."""
        tiles, place = self._open()
        exists = True if self._is_exact and not self._has_small_tiles else number < tiles
        return Split(exists, lambda rank: place(number, rank), number * self._splits, self._splits)


def _check_pair(partitioner: TilePartitioner, found: object) -> None:
    if not isinstance(found, Iterable) or (isinstance(found, Sized) and len(found) != 2):
        raise SpecError(
            f"{type(partitioner).__name__}.tile_index gave {found!r}, but it must give a tile's row and column, such "
            "as (block_id // n_tiles, block_id % n_tiles)."
        )


def _share_start(number: Index, each: Index, longer: Index) -> Index:
    """Steps are shared out `each` at a time, and the first `longer` shares get one more."""
    return number * each + lang.minimum(number, longer)


def _share_length(number: Index, each: Index, longer: Index) -> Index:
    one_more_or_none = number < longer  # a traced comparison is an index of 1 or 0, and adding it needs no select
    return each + one_more_or_none


class Grid2D(Schedule):
    def __init__(self, dealing: Dealing, problem: GemmProblem, compute_units: Index) -> None:
        super().__init__(dealing, problem, compute_units)
        _, m, n, self._k = problem.sizes
        self._m_tiles = lang.ceil_div(m, self._cluster_tile[0])
        self._n_tiles = lang.ceil_div(n, self._cluster_tile[1])
        self.grid = (self._m_tiles * self.cluster, self._n_tiles, self._stacks * self._splits)

    def assignments(self) -> Iterator[Assignment]:
        x, y, z = lang.block_id(0), lang.block_id(1), lang.block_id(2)
        stack = z // self._splits
        batch = stack * self.batches
        steps = lang.let("steps", lang.ceil_div(self._k, self._tile[2]))
        origin = (batch, lang.let("m0", x * self._tile[0]), lang.let("n0", y * self._tile[1]))
        place = Place(origin, (batch, batch), steps)
        tile = self._batches.tile_number(stack, y * self._m_tiles + x // self.cluster, self._m_tiles * self._n_tiles)
        yield self._assignment(0, place, tile, z % self._splits)


class _Shares(NamedTuple):
    """How Stream-K shares the steps of its last tiles among the clusters."""

    clusters: Index
    tile_steps: Index
    tiles: Index  # that are shared
    each: Index  # steps for a cluster
    longer: Index  # clusters that get one more


class StreamK(Schedule):
    """ck_tile's division. Cluster c's share of shared tile t goes to slot c + t, so a tile's slots are consecutive."""

    def __init__(self, dealing: Dealing, problem: GemmProblem, compute_units: Index) -> None:
        super().__init__(dealing, problem, compute_units)
        tiles, clusters = self._tiles, self._resident
        self._steps = lang.ceil_div(problem.sizes[3], self._tile[2])
        over = tiles % clusters
        shared = lang.where(over == 0, 0, lang.minimum(tiles, clusters + over))
        self.split_tiles = lang.where(shared * self._steps < clusters, 0, shared)
        self.slots = lang.where(self.split_tiles == 0, 0, clusters + self.split_tiles)
        self.usual_parts = 4
        self.grid = (lang.where(tiles == 0, 0, clusters) * self.cluster,)
        self.limits.append(Limit(2 * clusters * self._steps, _MOST, "Stream-K would share {} steps; use split_k."))

    def _shares(self) -> _Shares:
        clusters = lang.let("clusters", self._resident)
        steps = lang.let("tile_steps", lang.maximum(1, self._steps))
        shared = lang.let("shared_tiles", self.split_tiles)
        each = lang.let("share", shared * steps // clusters)
        longer = lang.let("longer", shared * steps % clusters)
        return _Shares(clusters, steps, shared, each, longer)

    def assignments(self) -> Iterator[Assignment]:
        tiles, place = self._open()
        clusters, steps, shared, each, longer = self._shares()
        own = lang.block_id() // self.cluster
        unshared = lang.let("unshared", lang.maximum(tiles - shared, 0))
        start = lang.let("start", _share_start(own, each, longer))
        stop = lang.let("stop", start + _share_length(own, each, longer))
        whole_rounds = lang.let("whole_rounds", lang.maximum((unshared - 1 - own) // clusters + 1, 0))
        segments = lang.where(shared == 0, 0, lang.ceil_div(stop, steps) - start // steps)
        for round in lang.range(lang.let("rounds", whole_rounds + segments), name="round"):
            is_shared = round >= whole_rounds
            number = lang.let("shared_tile", start // steps + lang.maximum(round - whole_rounds, 0))
            tile = lang.let("tile", lang.where(is_shared, unshared + number, own + round * clusters))
            placed = place(tile, lang.cluster_rank())
            first = lang.let("first_step", lang.where(is_shared, lang.maximum(start - number * steps, 0), 0))
            end = lang.where(is_shared, lang.minimum(stop - number * steps, placed.steps), placed.steps)
            count = lang.let("own_steps", lang.maximum(end - first, 0))
            yield Assignment(round, placed, first, count, is_whole=count == placed.steps, slot=own + number)

    def split(self, number: Index) -> Split:
        tiles, place = self._open()
        _, steps, shared, each, longer = self._shares()

        def owner(step: Index) -> Index:
            later = longer + lang.maximum(step - longer * (each + 1), 0) // lang.maximum(each, 1)
            return lang.let("owner", lang.where(step < longer * (each + 1), step // (each + 1), later))

        first, last = owner(number * steps), owner(number * steps + steps - 1)
        tile = lang.let("tile", lang.maximum(tiles - shared, 0) + number)
        return Split(
            (first < last) & (number < shared if self._has_small_tiles else True),
            lambda rank: place(tile, rank),
            first + number,
            last - first + 1,
        )


class ScheduleFields(Protocol):
    """The fields of an operator that bear on its schedule. Any may still be open."""

    @property
    def partitioner(self) -> TilePartitioner | None: ...

    @property
    def split_k(self) -> int | None: ...

    @property
    def traits(self) -> TileGemmTraits | None: ...


def why_unschedulable(spec: ScheduleFields, problem: GemmProblem) -> list[str]:
    partitioner = spec.partitioner
    persistent = spec.traits.persistent if spec.traits else None
    name = type(partitioner).__name__
    reasons = []
    if isinstance(partitioner, GemmTile2DPartitioner) and persistent:
        reasons.append(f"{name} gives each tile a block, so persistent=True is not offered.")
    if isinstance(partitioner, StreamKTilePartitioner) and persistent is False:
        reasons.append(f"{name} keeps its blocks resident, so persistent=False is not offered.")
    if isinstance(partitioner, StreamKTilePartitioner) and (spec.split_k or 1) > 1:
        reasons.append(f"{name} splits K by itself, so split_k={spec.split_k} is not offered.")
    if isinstance(partitioner, GemmTile2DPartitioner | StreamKTilePartitioner) and problem.is_grouped:
        reasons.append(f"{name} needs tiles of one GEMM's size, so it cannot deal out groups.")
    return reasons


def make_schedule(dealing: Dealing, problem: GemmProblem, compute_units: Index) -> Schedule:
    is_split = dealing.split_k > 1 or isinstance(dealing.partitioner, StreamKTilePartitioner)
    if dealing.batches > 1 and (is_split or problem.is_grouped or problem.column_parts > 1):
        what = "groups need" if problem.is_grouped else "an op that narrows the result needs"
        what = "split_k and Stream-K need" if is_split else what
        raise SpecError(f"the pipeline takes {dealing.batches} batches to a block, but {what} one; make it take one.")
    if isinstance(dealing.partitioner, GemmTile2DPartitioner):
        return Grid2D(dealing, problem, compute_units)
    if isinstance(dealing.partitioner, StreamKTilePartitioner):
        return StreamK(dealing, problem, compute_units)
    return Schedule(dealing, problem, compute_units)
