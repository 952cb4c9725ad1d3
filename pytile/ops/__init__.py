"""Ready-made operators. Each is a `pytile.Operator`, and is written in public names alone."""

from pytile.ops.contraction import BatchedContraction
from pytile.ops.conv.operators import ConvBackwardData, ConvBackwardWeight, ConvForward
from pytile.ops.elementwise.operators import Elementwise
from pytile.ops.fmha.operators import FmhaBackward, FmhaForward
from pytile.ops.gemm import Gemm
from pytile.ops.grouped_gemm import GroupedGemm
from pytile.ops.moe.fused import FusedMoe
from pytile.ops.moe.sorting import MoeSorting
from pytile.ops.moe.topk_softmax import TopkSoftmax
from pytile.ops.permute import Permute
from pytile.ops.reductions.pool import Pool
from pytile.ops.reductions.reduce import Reduce
from pytile.ops.reductions.topk import TopK
from pytile.ops.rows.cross_entropy import CrossEntropy
from pytile.ops.rows.norms import LayerNorm, RmsNorm
from pytile.ops.rows.softmax import Softmax

__all__ = [
    "BatchedContraction",
    "ConvBackwardData",
    "ConvBackwardWeight",
    "ConvForward",
    "CrossEntropy",
    "Elementwise",
    "FmhaBackward",
    "FmhaForward",
    "FusedMoe",
    "Gemm",
    "GroupedGemm",
    "LayerNorm",
    "MoeSorting",
    "Permute",
    "Pool",
    "Reduce",
    "RmsNorm",
    "Softmax",
    "TopK",
    "TopkSoftmax",
]
