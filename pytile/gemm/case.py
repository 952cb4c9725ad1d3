"""What a pipeline is told when a GEMM's open fields are chosen."""

from typing import TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile.core.dtypes import DType
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.targets import Target, precision_on

Floats: TypeAlias = NDArray[np.float64]


@attrs.frozen(kw_only=True, eq=False)
class GemmCase:
    """A kind of call, without its sizes: the views have dtypes and layouts, and traced indices as their lengths."""

    problems: tuple[GemmProblem, ...]  # all that the choice must serve; most operators have one
    problem: GemmProblem  # the largest of them
    target: Target
    shape: TileGemmShape | None  # as the spec gives it
    traits: TileGemmTraits  # the spec's, then the pipeline's; only the pads may still be open
    pipeline_is_open: bool  # the spec names none, so this one may decline by listing no candidates
    is_fused: bool  # the spec has an epilogue
    loads_by_buffer: bool  # A and B are loaded by range-checked instructions with 32-bit offsets
    fragment_copies: tuple[int, int]  # the lanes that hold each element of A and of B in a matrix instruction

    @property
    def dtype(self) -> DType:
        """Of the operands."""
        return self.problem.a.dtype

    @property
    def precision(self) -> str:
        """It is "tf32" if the spec allows that and the target has it, and else "exact"."""
        return precision_on(self.target, self.problem.precision)


@attrs.frozen(kw_only=True, eq=False)
class GemmSizes:
    """Sizes to estimate a cost for, rounded to their buckets. Of groups, they are those of a typical one.

    Many values of M are judged at once, so `m`, `split_k`, `a_bytes` and the counts are NumPy arrays that broadcast.
    """

    batch: int
    m: Floats
    n: int
    k: int
    split_k: Floats
    compute_units: int
    a_bytes: Floats  # each element once, however many batches or taps see it
    b_bytes: float
    straddles_lines: tuple[bool, bool, bool]  # whether the rows of A, B and the result start within 128-byte lines

    def count_tiles(self, shape: TileGemmShape, cluster: int = 1) -> Floats:
        """The result's tiles, where the blocks of a cluster stack along M and count as one."""
        tile_m, tile_n, _ = shape.block_tile
        across = self.batch * -(-self.n // tile_n)
        return np.maximum(1.0, np.ceil(self.m / (tile_m * cluster)) * across)

    def count_steps(self, shape: TileGemmShape) -> Floats:
        """The K tiles of one work item."""
        return np.ceil(-(-self.k // shape.block_tile[2]) / self.split_k)

    def count_waves(self, shape: TileGemmShape, cluster: int = 1) -> Floats:
        """The work items that the busiest compute unit gets."""
        return np.ceil(self.count_tiles(shape, cluster) * self.split_k / max(1, self.compute_units // cluster))
