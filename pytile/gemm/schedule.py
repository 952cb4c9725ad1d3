"""From a partitioner to a grid, and to each block's tiles."""

from collections.abc import Iterator
from typing import Any

from pytile import lang
from pytile.core.index import Index
from pytile.gemm.partitioners import TilePartitioner


class Schedule:
    """The blocks of a cluster stack along M, so the partitioner sees tiles of that height."""

    def __init__(
        self,
        sizes: tuple[Any, ...],
        tile: tuple[int, ...],
        partitioner: TilePartitioner,
        cluster: int,
        resident: "Index | None",
    ) -> None:
        self._batches, m, n, k = sizes
        self._tile, self._partitioner, self._cluster = tile, partitioner, cluster
        self._counts = lang.ceil_div(m, tile[0] * cluster), lang.ceil_div(n, tile[1])
        self._steps = lang.ceil_div(k, tile[2])
        self.loops = resident is not None
        self.items = self._batches * self._counts[0] * self._counts[1]
        clusters = self.items if resident is None else lang.minimum(self.items, lang.maximum(1, resident // cluster))
        self.grid = (clusters * cluster,)

    def assignments(self) -> Iterator[tuple[Any, ...]]:
        """Each item's round, origin, first step and number of steps."""
        m_tiles, n_tiles = lang.let("m_tiles", self._counts[0]), lang.let("n_tiles", self._counts[1])
        steps, own = lang.let("steps", self._steps), lang.block_id() // self._cluster
        clusters = lang.let("clusters", self.grid[0] // self._cluster) if self.loops else 0
        rounds = (
            lang.range(lang.let("rounds", (self.items - 1 - own) // clusters + 1), name="round") if self.loops else [0]
        )
        for round in rounds:
            item = lang.let("item", own + round * clusters)
            batch, tile = (
                (0, item)
                if isinstance(self._batches, int) and self._batches == 1
                else (item // (m_tiles * n_tiles), item % (m_tiles * n_tiles))
            )
            row, column = self._partitioner.tile_index(lang.let("tile", tile), m_tiles, n_tiles)
            m0 = lang.let("m0", (lang.maximum(row, 0) * self._cluster + lang.cluster_rank()) * self._tile[0])
            n0 = lang.let("n0", lang.maximum(column, 0) * self._tile[1])
            yield round, (lang.let("batch", batch), m0, n0), 0, steps
