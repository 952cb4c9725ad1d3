"""AMD's ck_tile programming model in Python: compose a kernel, simulate it, and compile and launch it."""

import importlib as _importlib
import typing as _typing

from ml_dtypes import (
    bfloat16,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    int4,
    uint4,
)

from pytile import epilogue, fields, lang
from pytile.core.errors import (
    CompileError,
    DeadlockError,
    DeviceError,
    OutOfBoundsError,
    PytileError,
    RaceError,
    SimulationError,
    SpecError,
    UninitializedError,
)
from pytile.gemm.case import GemmCase, GemmSizes
from pytile.gemm.geometry import GemmGeometry
from pytile.gemm.matrices import GemmMatrices
from pytile.gemm.operator import GemmOperator
from pytile.gemm.partitioners import (
    GemmSpatiallyLocalTilePartitioner,
    GemmTile1DPartitioner,
    GemmTile2DPartitioner,
    StreamKTilePartitioner,
    TilePartitioner,
)
from pytile.gemm.pipelines.base import GemmPipeline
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
from pytile.gemm.problem import GemmProblem
from pytile.gemm.quantization import GemmQuantization
from pytile.gemm.realigner import Realigner
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.work import GemmWork, WorkItem
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import MAX_SIZE, Binding, View, broadcast_strides
from pytile.kernel.decorator import Const, InOut, Out, kernel
from pytile.kernel.names import ListItem
from pytile.kernel.operator import Bucket, ChoiceContext
from pytile.kernel.paged import Paged
from pytile.kernel.plan import Plan
from pytile.kernel.spec import KernelSpec, Operator
from pytile.kernel.symbols import Symbols
from pytile.kernel.wrappers import Gathered, PerGroup
from pytile.lang.trace import ProgramTrace
from pytile.layout.curve import SpaceFillingCurve
from pytile.quantization.quantize import quantize
from pytile.quantization.quantized import Quantized
from pytile.runtime.arrays import ArrayLayout, TensorSpec
from pytile.sim.options import SimulationOptions
from pytile.targets import Target

if _typing.TYPE_CHECKING:
    from pytile import ops
    from pytile.explain.explanation import Explanation
    from pytile.kernel.benchmark import Timing, benchmark
    from pytile.kernel.precompile import precompile
    from pytile.ops.fmha.shape import TileFmhaShape
    from pytile.sim.report import Report
    from pytile.tuning.search import tune

__version__ = "0.1.0"

__all__ = [
    "MAX_SIZE",
    "Arguments",
    "ArrayLayout",
    "Binding",
    "Bucket",
    "ChoiceContext",
    "CompileError",
    "Const",
    "DeadlockError",
    "DeviceError",
    "Explanation",
    "Gathered",
    "GemmCase",
    "GemmGeometry",
    "GemmMatrices",
    "GemmOperator",
    "GemmPipeline",
    "GemmPipelineAsync",
    "GemmPipelineCompV3",
    "GemmPipelineCompV4",
    "GemmPipelineCompV6",
    "GemmPipelineMem",
    "GemmPipelineMixedInput",
    "GemmPipelineMultistage",
    "GemmPipelinePingPong",
    "GemmPipelinePreshuffle",
    "GemmPipelineSkinny",
    "GemmPipelineV1",
    "GemmPipelineWarpSpecialized",
    "GemmProblem",
    "GemmQuantization",
    "GemmSizes",
    "GemmSpatiallyLocalTilePartitioner",
    "GemmTile1DPartitioner",
    "GemmTile2DPartitioner",
    "GemmWork",
    "InOut",
    "KernelSpec",
    "ListItem",
    "Operator",
    "Out",
    "OutOfBoundsError",
    "Paged",
    "PerGroup",
    "Plan",
    "ProgramTrace",
    "PytileError",
    "Quantized",
    "RaceError",
    "Realigner",
    "Report",
    "SimulationError",
    "SimulationOptions",
    "SpaceFillingCurve",
    "SpecError",
    "StreamKTilePartitioner",
    "Symbols",
    "Target",
    "TensorSpec",
    "TileFmhaShape",
    "TileGemmShape",
    "TileGemmTraits",
    "TilePartitioner",
    "Timing",
    "UninitializedError",
    "View",
    "WorkItem",
    "benchmark",
    "bfloat16",
    "broadcast_strides",
    "epilogue",
    "fields",
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "int4",
    "kernel",
    "lang",
    "ops",
    "precompile",
    "quantize",
    "tune",
    "uint4",
]

# These are imported on first use, to keep the import quick.
_LATE = {
    "Explanation": "explain.explanation",
    "Report": "sim.report",
    "TileFmhaShape": "ops.fmha.shape",
    "Timing": "kernel.benchmark",
    "benchmark": "kernel.benchmark",
    "precompile": "kernel.precompile",
    "tune": "tuning.search",
}


def __getattr__(name: str) -> object:
    if name == "ops":
        return _importlib.import_module("pytile.ops")
    if name not in _LATE:
        raise AttributeError(f"module 'pytile' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"pytile.{_LATE[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
