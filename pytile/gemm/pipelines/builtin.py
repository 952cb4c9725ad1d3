"""Tells the package's own pipelines from those of users."""

from pytile.gemm.pipelines.comp_v6 import GemmPipelineCompV6
from pytile.gemm.pipelines.mixed_input import GemmPipelineMixedInput
from pytile.gemm.pipelines.multistage import GemmPipelineMultistage
from pytile.gemm.pipelines.ping_pong import GemmPipelinePingPong
from pytile.gemm.pipelines.preshuffle import GemmPipelinePreshuffle
from pytile.gemm.pipelines.single_role import (
    GemmPipelineAsync,
    GemmPipelineCompV3,
    GemmPipelineCompV4,
    GemmPipelineMem,
    GemmPipelineV1,
)
from pytile.gemm.pipelines.skinny import GemmPipelineSkinny
from pytile.gemm.pipelines.warp_specialized import GemmPipelineWarpSpecialized

_BUILT_IN = (
    GemmPipelineAsync,
    GemmPipelineCompV3,
    GemmPipelineCompV4,
    GemmPipelineCompV6,
    GemmPipelineMem,
    GemmPipelineMixedInput,
    GemmPipelineMultistage,
    GemmPipelinePingPong,
    GemmPipelinePreshuffle,
    GemmPipelineSkinny,
    GemmPipelineV1,
    GemmPipelineWarpSpecialized,
)


def is_built_in(pipeline: object) -> bool:
    """A subclass is not."""
    return type(pipeline) in _BUILT_IN
