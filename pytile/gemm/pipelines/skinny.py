"""A pipeline for products whose M, N or K is far smaller than a matrix instruction's tile."""

import itertools
import math
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

from pytile import epilogue as ep
from pytile.fields import at_least, is_int, plain, rule, spec_repr
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.pipelines import skinny_cost as cost
from pytile.gemm.pipelines import traffic
from pytile.gemm.pipelines.base import EpilogueFunction, GemmPipeline
from pytile.gemm.pipelines.skinny_kernel import AXES, SkinnyKernel, Spread
from pytile.gemm.pipelines.skinny_tilings import list_tilings, powers_of_two
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork

_USUAL_TILES = ((4, 4, 4), (8, 8, 8), (32, 32, 8), (4, 4, 256))
_ARRANGEMENTS = ((2, 2, 1), (4, 1, 1), (1, 4, 1), (1, 1, 1))
_NEVER = 1e15  # cycles


def _are_lanes(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == len(AXES) and all(is_int(count) and count > 0 for count in value)


@attrs.frozen(kw_only=True, repr=False)
class GemmPipelineSkinny(GemmPipeline):
    """Each thread loads its own elements of A and B, and multiplies them out, with no matrix unit and no LDS between.

    `lanes` says how many lanes of a warp lie along the batch, M, N and K, so a thread takes `warp_tile / lanes[1:]` at
    a time. A block has `batch_warps` x `k_warps` times the shape's `block_warps`. Threads that share K add up their
    sums at the end, and a block takes `lanes[0] * batch_warps` batches.
    """

    lanes: tuple[int, int, int, int] | None = attrs.field(
        default=None, converter=plain, validator=rule(_are_lanes, "four positive integers, for the batch, M, N and K")
    )
    batch_warps: int | None = attrs.field(default=None, converter=plain, validator=at_least(1))
    k_warps: int | None = attrs.field(default=None, converter=plain, validator=at_least(1))

    sums_over_k = True
    __repr__ = spec_repr

    # ---- The kernel ----

    def __call__(self, work: GemmWork) -> None:
        SkinnyKernel(_spreads(work.shape, self), work).trace()

    def launch_warps(self, shape: TileGemmShape) -> int:
        return shape.num_warps * (self.batch_warps or 1) * (self.k_warps or 1)

    @property
    def batches_per_block(self) -> int:
        return (self.lanes[0] if self.lanes else 1) * (self.batch_warps or 1)

    def default_epilogue(
        self, function: EpilogueFunction | None, shape: TileGemmShape, problem: GemmProblem
    ) -> ep.EpilogueChainer:
        return ep.Default2DEpilogue(function)

    # ---- Candidates ----

    def choose_traits(self) -> TileGemmTraits:
        """Its tiles are small, so that a pad which was left out would refuse many sizes."""
        return TileGemmTraits(pad_m=True, pad_n=True, pad_k=True)

    def list_candidates(self, case: GemmCase) -> Iterator[tuple[TileGemmShape, Self]]:
        """These are for a spec that gives some of the tiling. Where all is open, `fit_skinny` has better ones."""
        given = case.shape
        k_warps = self.k_warps or 1
        for m, n, k in [given.block_tile] if given else self._usual_tiles():
            for warps in [given.block_warps] if given and given.block_warps else _ARRANGEMENTS:
                whole_share = (max(1, m // warps[0]), max(1, n // warps[1]), max(1, k // k_warps))
                warp_tile = given.warp_tile if given and given.warp_tile else whole_share
                if m % (warps[0] * warp_tile[0]) or n % (warps[1] * warp_tile[1]) or k % warp_tile[2]:
                    continue
                for lanes in [self.lanes] if self.lanes else _ways_to_place_lanes(warp_tile, case.target.warp_size):
                    filled = attrs.evolve(self, lanes=lanes, batch_warps=self.batch_warps or 1, k_warps=k_warps)
                    yield TileGemmShape((m, n, k), warps, warp_tile), filled

    def _usual_tiles(self) -> list[tuple[int, int, int]]:
        _, m, n, k = self.lanes or (1, 1, 1, 1)
        k *= self.k_warps or 1
        return [(math.lcm(tile[0], m), math.lcm(tile[1], n), math.lcm(tile[2], k)) for tile in _USUAL_TILES]

    def list_refusals(self, shape: TileGemmShape, case: GemmCase) -> list[str]:
        assert self.lanes and self.k_warps and shape.warp_tile
        warp_size = case.target.warp_size
        reasons = []
        if math.prod(self.lanes) != warp_size:
            reasons.append(f"lanes={self.lanes} are {math.prod(self.lanes)} in all, but {case.target} has {warp_size}.")
        if any(length % count for length, count in zip(shape.warp_tile, self.lanes[1:])):
            reasons.append(
                f"warp_tile={shape.warp_tile} is no multiple of the {self.lanes[1:]} lanes along M, N and K."
            )
        if shape.block_tile[2] % (self.k_warps * shape.warp_tile[2]):
            reasons.append(
                f"the block tile's K of {shape.block_tile[2]} is no multiple of {self.k_warps} k_warps x "
                f"{shape.warp_tile[2]}."
            )
        if case.traits.transpose_c:
            reasons.append("GemmPipelineSkinny has no matrix instruction, so transpose_c=True is not offered.")
        if self.batches_per_block > 1 and case.problem.column_parts > 1:
            reasons.append(f"an op that narrows the result needs one batch to a block, and {self} takes several.")
        if self.batches_per_block > 1 and (case.problem.is_grouped or self.k_warps > 1):
            what = "groups need" if case.problem.is_grouped else f"k_warps={self.k_warps} needs"
            reasons.append(f"{what} one batch to a block, and {self} takes {self.batches_per_block}.")
        return reasons

    # ---- Resources and cost ----

    def estimate_lds_bytes(self, shape: TileGemmShape, case: GemmCase) -> int:
        return int(cost.lds_bytes(_tiling(shape, self)))

    def estimate_spare_registers(self, shape: TileGemmShape, case: GemmCase) -> float:
        allowed = case.target.registers_per_thread(self.launch_warps(shape) * (case.traits.blocks_per_cu or 1))
        return float(allowed - cost.registers(case, _tiling(shape, self)))

    def estimate_cycles(self, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes) -> NDArray[np.float64]:
        lengths = {axis: np.maximum(1.0, getattr(sizes, axis)) for axis in AXES}
        blocks = skinny_blocks(case, shape, self, lengths)
        cycles = traffic.launch_cycles(case, blocks, lengths, sizes.split_k, sizes.compute_units)
        return np.where((sizes.split_k > 1) & (self.batches_per_block > 1), _NEVER, cycles)

    def choose_band_rows(self, case: GemmCase, sizes: GemmSizes) -> int:
        return 1


def _spreads(shape: TileGemmShape, pipeline: GemmPipelineSkinny) -> dict[str, Spread]:
    assert pipeline.lanes and shape.block_warps and shape.warp_tile
    spreads = {"batch": Spread(1, pipeline.batch_warps or 1, pipeline.lanes[0], 1)}
    warps = (*shape.block_warps[:2], pipeline.k_warps or 1)
    for axis, length, count, part, lanes in zip(AXES[1:], shape.block_tile, warps, shape.warp_tile, pipeline.lanes[1:]):
        spreads[axis] = Spread(length // (count * part), count, lanes, part // lanes)
    return spreads


def _tiling(shape: TileGemmShape, pipeline: GemmPipelineSkinny) -> traffic.Tilings:
    return {axis: traffic.Dealt(*spread) for axis, spread in _spreads(shape, pipeline).items()}


def skinny_blocks(
    case: GemmCase,
    shape: TileGemmShape,
    pipeline: GemmPipelineSkinny,
    sizes: traffic.Sizes,
    constants: traffic.Constants = traffic.FITTED,
) -> traffic.Blocks:
    return cost.describe_blocks(case, _tiling(shape, pipeline), sizes, constants)


def _ways_to_place_lanes(warp_tile: tuple[int, int, int], warp_size: int) -> list[tuple[int, int, int, int]]:
    """Those that leave the fewest to further batches."""
    counts = [powers_of_two(math.gcd(length, warp_size)) for length in warp_tile]
    within = min(warp_size, math.prod(each[-1] for each in counts))
    return [(warp_size // within, m, n, k) for m, n, k in itertools.product(*counts) if m * n * k == within]


def fit_skinny(case: GemmCase, sizes: traffic.Sizes, units: int, may_split: bool) -> Iterator[traffic.Fitted]:
    """Every tiling that suits the sizes, the cheapest first."""
    tilings, split_k = list_tilings(case, sizes, units, may_split)
    cycles = traffic.launch_cycles(case, cost.describe_blocks(case, tilings, sizes), sizes, split_k, units)
    cycles = np.asarray(cycles + traffic.summing_cycles(sizes, split_k))
    for at in np.argsort(cycles, kind="stable"):
        batch, m, n, k = (Spread(*(int(np.asarray(factor)[at]) for factor in tilings[axis])) for axis in AXES)
        shape = TileGemmShape(
            (math.prod(m), math.prod(n), math.prod(k)),
            (m.warps, n.warps, 1),
            (m.lanes * m.run, n.lanes * n.run, k.lanes * k.run),
        )
        lanes = (batch.lanes, m.lanes, n.lanes, k.lanes)
        pipeline = GemmPipelineSkinny(lanes=lanes, batch_warps=batch.warps, k_warps=k.warps)
        yield traffic.Fitted(shape, pipeline, int(split_k[at]), float(cycles[at]))
