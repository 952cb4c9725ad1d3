"""Fills in the fields that a spec leaves open, from a small model of waves, tiles and traffic."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.gemm.partitioners import GemmSpatiallyLocalTilePartitioner
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.pipelines.register_staged import GemmPipelineCompV3
from pytile.gemm.pipelines.warp_specialized import GemmPipelineWarpSpecialized, why_gathered
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import Problem
from pytile.targets import Target, instructions, registers_per_thread
from pytile.targets.matrix import PTX_TYPES


class Candidate(NamedTuple):
    shape: TileGemmShape
    pipeline: GemmPipeline


def _agrees(given: TileGemmShape | None, warps: tuple[int, ...], warp_tile: tuple[int, ...]) -> bool:
    return given is None or (given.block_warps in (None, warps) and given.warp_tile in (None, warp_tile))


def _register_staged(spec: Any, problem: Problem, target: Target) -> Iterator[Candidate]:
    given, dtype, pipeline = spec.shape, problem.a.dtype, spec.pipeline or GemmPipelineCompV3()
    natives = [instruction.shape for instruction in instructions(target, dtype)]
    # A lane reads 16 bytes of K at once.
    warp_tiles = [
        (max(m, n), max(m, n), max(k, 16 // dtype.itemsize * target.warp_size // m if target.warp_size == 64 else k))
        for m, n, k in natives
    ]
    sizes = (256, 128, 64, 32) if target.warp_size == 64 else (128, 64, 32)
    tiles = [(m, n, nbytes // dtype.itemsize) for m in sizes for n in sizes for nbytes in (128, 64)]
    for tile in [given.block_tile] if given else tiles:
        arrangements = (
            [given.block_warps]
            if given and given.block_warps
            else [(2, 2, 1), (4, 2, 1), (2, 4, 1), (4, 1, 1), (1, 4, 1), (2, 1, 1), (1, 2, 1), (1, 1, 1)]
        )
        for warp_tile, warps in itertools.product(
            [given.warp_tile] if given and given.warp_tile else warp_tiles + natives, arrangements
        ):
            if not any(size % (count * part) for size, count, part in zip(tile, warps, warp_tile)):
                yield Candidate(TileGemmShape(tile, warps, warp_tile), pipeline)


def _warp_specialized(spec: Any, problem: Problem) -> Iterator[Candidate]:
    given, pipeline = spec.shape, spec.pipeline or GemmPipelineWarpSpecialized()
    depth = 32 // problem.a.dtype.itemsize
    tiles = [(m, n, 4 * depth) for m in (128, 256, 64) for n in (256, 224, 192, 160, 128, 96, 64)]
    for tile in [given.block_tile] if given else tiles:
        for warps, pingpong in (
            ((8, False), (4, False), (4, True)) if not (given and given.block_warps) else ((0, False), (0, True))
        ):
            arrangement = (given and given.block_warps) or (warps, 1, 1)
            warp_tile = (given and given.warp_tile) or (16, tile[1], depth)
            if pipeline.pingpong not in (None, pingpong) or any(
                s % (c * p) for s, c, p in zip(tile, arrangement, warp_tile)
            ):
                continue
            for cluster in [pipeline.cluster] if pipeline.cluster else (1, 2):
                once = problem.sizes[1] <= tile[0] * cluster if pipeline.stream_b is None else pipeline.stream_b
                yield Candidate(
                    TileGemmShape(tile, arrangement, warp_tile),
                    attrs.evolve(pipeline, pingpong=pingpong, cluster=cluster, stream_b=once),
                )


def _register_use(shape: TileGemmShape, problem: Problem, target: Target) -> tuple[int, int]:
    """Per thread: the accumulator, and the operands in flight."""
    (m, n, k), threads = shape.block_tile, shape.num_warps * target.warp_size
    instruction = instructions(target, problem.a.dtype)[0]
    copies = instruction.a.slots * target.warp_size // math.prod(instruction.a.lengths)
    elements = (m + n + copies * (m * shape.block_warps[1] + n * shape.block_warps[0])) * k
    return m * n // threads, elements * problem.a.dtype.itemsize // (4 * threads)


def _why_unsupported(candidate: Candidate, problem: Problem, target: Target, traits: TileGemmTraits) -> list[str]:
    shape, pipeline = candidate
    reasons = pipeline._why_unsupported(shape, problem, target, bool(traits.transpose_c))
    blocks = traits.blocks_per_cu or 1
    if isinstance(pipeline, GemmPipelineWarpSpecialized):
        if blocks > 1:
            reasons.append(
                f"GemmPipelineWarpSpecialized fills a compute unit, so blocks_per_cu={blocks} is not offered."
            )
        if pipeline.pingpong and traits.persistent is False:
            reasons.append("pingpong=True takes tiles in turn, so it needs persistent=True.")
        return reasons
    needed, allowed = _register_use(shape, problem, target)[0], registers_per_thread(target, shape.num_warps * blocks)
    if needed >= allowed:
        (m, n, _), threads = shape.block_tile, shape.num_warps * target.warp_size
        reasons.append(
            f"the accumulator needs {m} x {n} / {threads} threads = {needed} registers in each thread, and {target} "
            f"has {allowed} for it and all the rest" + f", with blocks_per_cu={blocks}" * (blocks > 1) + "."
        )
    return reasons


def _register_staged_cycles(
    shape: TileGemmShape, problem: Problem, target: Target, units: int, traits: TileGemmTraits
) -> float:
    (m, n, k), (batch, rows, columns, depth) = shape.block_tile, problem.sizes
    itemsize, (accumulator, operands) = problem.a.dtype.itemsize, _register_use(shape, problem, target)
    allowed = registers_per_thread(target, shape.num_warps * (traits.blocks_per_cu or 1))
    vector_bytes = min(getattr(view._memory, "alignment", 16) for view in (problem.a, problem.b))
    awkward = (
        any(lang.contiguous_axis(view) != 1 for view in (problem.a, problem.b))
        or vector_bytes < 16
        or depth * itemsize % 16
    )
    spills = (
        accumulator > 128
        or accumulator + operands * (1.6 if awkward else 1) + 56 > allowed
        or (m + n) * k * itemsize > target.lds_bytes
    )
    waves = lang.ceil_div(batch * lang.ceil_div(rows, m) * lang.ceil_div(columns, n), units)
    multiply = m * n * k * itemsize / 4096 * 4 / min(4, shape.num_warps)
    through_lds = (m * (1 + shape.block_warps[1]) + n * (1 + shape.block_warps[0])) * k * itemsize / 128
    step = max(multiply, through_lds, (m + n) * k * itemsize / 32) + 0.1 * through_lds + 100
    return float(max(1, waves) * (lang.ceil_div(depth, k) * step + m * n / 16 + 1000) * (100 if spills else 1))


def _soft_maximum(*terms: float, power: int) -> float:
    """Work that overlaps costs a little more than its longest part."""
    return float(sum(term**power for term in terms) ** (1 / power))


def _warp_specialized_cycles(candidate: Any, problem: Problem, units: int, fused: bool) -> float:
    """The constants are fitted to an H100's times for 40 tilings of 22 problems."""
    shape, pipeline = candidate
    (m, n, k), (batch, rows, columns, depth) = shape.block_tile, problem.sizes
    itemsize, cluster = problem.a.dtype.itemsize, pipeline.cluster
    clusters = max(1, batch * lang.ceil_div(rows, m * cluster) * lang.ceil_div(columns, n))
    waves, lines = lang.ceil_div(clusters, max(1, units // cluster)), k * itemsize / 128
    # wgmma reads B once for every 64 rows, and TMA's writes take LDS cycles too.
    in_lds = 1.16 * (m + n * m / 64) + 0.76 * (m + n)
    # Rows that straddle cache lines cost L2 over twice as much.
    from_l2 = (min(m, rows) + n / cluster) * (2.5 if depth * itemsize % 128 else 1) * clusters * cluster / waves / 67
    step = _soft_maximum(m * n / 64, in_lds, from_l2, power=6) * lines + 40 * (cluster > 1)
    main, epilogue = lang.ceil_div(depth, k) * step, m * n * (2.85 if fused else 0.22) / shape.num_warps
    total = waves * (main + epilogue)
    if pipeline.pingpong and waves > 1:
        total = (waves - 1) * max(main, (main + epilogue) / 2) + main + 0.66 * epilogue
    operands = batch * (rows + columns) * depth * itemsize
    if cluster == 1 and operands > 80e6 and min(rows, columns) > 1024:  # past L2, multicast saves memory's power too
        total *= 1.08
    from_memory = (operands + batch * rows * columns * problem.e.out.dtype.itemsize * (1 + 2 * fused)) / 1400
    spills = fused and m * n // (32 * shape.num_warps) > 128
    return (_soft_maximum(total, from_memory, power=4) + 1200 * (cluster > 1)) * (100 if spills else 1)


def _candidates(spec: Any, problem: Problem, target: Target) -> list[Candidate]:
    if isinstance(spec.pipeline, GemmPipelineWarpSpecialized):
        return list(_warp_specialized(spec, problem))
    if spec.pipeline is None and target.has("wgmma") and problem.a.dtype in PTX_TYPES:
        traits = spec.traits or TileGemmTraits()
        fast = [
            candidate
            for candidate in _warp_specialized(spec, problem)
            if not _why_unsupported(candidate, problem, target, traits)
            and not any(
                why_gathered(view, (size, candidate.shape.block_tile[2]))
                for view, size in zip((problem.a, problem.b), candidate.shape.block_tile)
            )
        ]
        if fast:
            return fast
    return list(_register_staged(spec, problem, target))


def ranked(spec: Any, problem: Problem, target: Target, units: int) -> list[Candidate]:
    """The shapes and pipelines that agree with the spec and can run, the most promising first."""
    traits, candidates = spec.traits or TileGemmTraits(), _candidates(spec, problem, target)
    if not candidates:
        raise SpecError(f"no arrangement of warps and of {target}'s {problem.a.dtype} instructions fits {spec.shape}.")
    pads = (traits.pad_m, traits.pad_n, traits.pad_k)

    def cycles(candidate: Candidate) -> float:
        tile = candidate.shape.block_tile
        if any(pad is False and size % part for pad, size, part in zip(pads, problem.sizes[1:], tile)):
            return math.inf
        if isinstance(candidate.pipeline, GemmPipelineWarpSpecialized):
            return _warp_specialized_cycles(candidate, problem, units, spec.epilogue is not None)
        return _register_staged_cycles(candidate.shape, problem, target, units, traits)

    valid = [candidate for candidate in candidates if not _why_unsupported(candidate, problem, target, traits)]
    if not valid:
        raise SpecError(*_why_unsupported(candidates[0], problem, target, traits))
    return sorted(valid, key=cycles)


def completed(spec: Any, candidate: Candidate, problem: Problem, target: Target) -> dict[str, Any]:
    """Every field of the spec, for one candidate."""
    shape, pipeline = candidate
    specialized = isinstance(pipeline, GemmPipelineWarpSpecialized)
    pads = {f"pad_{axis}": size % part != 0 for axis, size, part in zip("mnk", problem.sizes[1:], shape.block_tile)}
    chosen: dict[str, Any] = pads | {"transpose_c": False, "persistent": specialized, "blocks_per_cu": 1}
    given = {name: value for name, value in attrs.asdict(spec.traits or TileGemmTraits()).items() if value is not None}
    chiplets = 8 if target.name in ("gfx942", "gfx950") else 1
    return {
        "shape": shape,
        "pipeline": pipeline._resolved(shape, problem, spec.epilogue, target),
        "partitioner": spec.partitioner or GemmSpatiallyLocalTilePartitioner(chiplets, 4),
        "traits": TileGemmTraits(**chosen | given),
        "split_k": spec.split_k or 1,
        "target": target.name,
    }
