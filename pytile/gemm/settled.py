"""A GEMM operator's fields once none is open, which is how the kernel gets them."""

from collections.abc import Callable
from typing import Protocol

import attrs

from pytile import epilogue as ep
from pytile.gemm import answers
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.schedule import Dealing, ScheduleFields
from pytile.gemm.shape import TileGemmShape, TileGemmTraits

Epilogue = ep.EpilogueChainer | Callable[..., object] | None


class GemmFields(ScheduleFields, Protocol):
    """The fields as an operator has them, where None leaves one open."""

    @property
    def shape(self) -> TileGemmShape | None: ...

    @property
    def pipeline(self) -> GemmPipeline | None: ...

    @property
    def epilogue(self) -> Epilogue: ...


@attrs.frozen
class SettledGemm:
    shape: TileGemmShape
    traits: TileGemmTraits
    pipeline: GemmPipeline
    dealing: Dealing
    epilogue: Epilogue


def settled(spec: GemmFields) -> SettledGemm:
    """Of a spec whose open fields have been chosen."""
    shape, traits, pipeline = spec.shape, spec.traits, spec.pipeline
    assert shape is not None and traits is not None and pipeline is not None
    assert spec.partitioner is not None and spec.split_k is not None and traits.blocks_per_cu is not None
    dealing = Dealing(
        block_tile=shape.block_tile,
        partitioner=spec.partitioner,
        cluster=answers.cluster_size(pipeline),
        batches=answers.batches_per_block(pipeline),
        split_k=spec.split_k,
        persistent=bool(traits.persistent),
        blocks_per_cu=traits.blocks_per_cu,
    )
    return SettledGemm(shape, traits, pipeline, dealing, spec.epilogue)
