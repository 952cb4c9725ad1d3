"""The choices that the model cannot rank, for the tuner to try on its best tiling."""

from collections.abc import Iterator
from typing import Any

import attrs

from pytile.gemm.partitioners import GemmSpatiallyLocalTilePartitioner, StreamKTilePartitioner
from pytile.gemm.pipelines.single_role import (
    GemmPipelineAsync,
    GemmPipelineCompV4,
    GemmPipelineMem,
    GemmPipelineV1,
    SingleRolePipeline,
)
from pytile.gemm.pipelines.warp_specialized import GemmPipelineWarpSpecialized
from pytile.gemm.splitting import sums_over_k


def refinements(given: Any, best: Any) -> Iterator[dict[str, Any]]:
    """None changes the accuracy, so `fast_accumulate` is not among them."""
    if best.pipeline is None:  # a direct convolution, or a list of no groups
        return

    def part(name: str, **changes: Any) -> Iterator[dict[str, Any]]:
        if all(getattr(getattr(given, name), field, None) is None for field in changes):
            yield {name: attrs.evolve(getattr(best, name), **changes)}

    pipeline = best.pipeline
    if given.partitioner is None:
        chiplets = getattr(best.partitioner, "group_num", 1)
        yield from ({"partitioner": GemmSpatiallyLocalTilePartitioner(chiplets, rows)} for rows in (1, 4, 8, 16))
        may_split = given.split_k in (None, 1) and sums_over_k(given.pipeline)
        if may_split and getattr(given.traits, "persistent", None) is not False:
            traits = attrs.evolve(best.traits, persistent=True)
            yield {"partitioner": StreamKTilePartitioner(), "split_k": 1, "traits": traits}
    if isinstance(pipeline, GemmPipelineWarpSpecialized):
        yield from part("pipeline", stream_a=not pipeline.stream_a)
        yield from part("pipeline", stream_b=not pipeline.stream_b)
        m, n, k = best.shape.block_tile
        if given.shape is None and k == 4 * best.shape.warp_tile[2]:  # twice the stages, of half the size
            for change in part("pipeline", stages=None):
                yield change | {"shape": attrs.evolve(best.shape, block_tile=(m, n, k // 2))}
    elif isinstance(pipeline, SingleRolePipeline):
        if given.pipeline is None:
            others = GemmPipelineCompV4(), GemmPipelineAsync(), GemmPipelineMem(), GemmPipelineMem("interwave")
            yield from ({"pipeline": other} for other in (*others, GemmPipelineV1()))
        yield from part("traits", transpose_c=not best.traits.transpose_c)
        yield from part("traits", blocks_per_cu=2)
    yield from part("traits", persistent=not best.traits.persistent)
    if isinstance(pipeline, GemmPipelineWarpSpecialized | GemmPipelineAsync) and pipeline.stages:
        for stages in {max(2, pipeline.stages - 1), pipeline.stages + 1}:
            yield from part("pipeline", stages=stages)
