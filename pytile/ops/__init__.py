"""Ready-made operators. Each is a `pytile.Operator`, and is written in public names alone."""

from pytile.ops.contraction import BatchedContraction
from pytile.ops.conv.operators import ConvBackwardData, ConvBackwardWeight, ConvForward
from pytile.ops.fmha.operators import FmhaBackward, FmhaForward
from pytile.ops.gemm import Gemm
from pytile.ops.grouped_gemm import GroupedGemm
from pytile.ops.moe.fused import FusedMoe
from pytile.ops.moe.sorting import MoeSorting
from pytile.ops.moe.topk_softmax import TopkSoftmax
from pytile.ops.permute import Permute

__all__ = [
    "BatchedContraction",
    "ConvBackwardData",
    "ConvBackwardWeight",
    "ConvForward",
    "FmhaBackward",
    "FmhaForward",
    "FusedMoe",
    "Gemm",
    "GroupedGemm",
    "MoeSorting",
    "Permute",
    "TopkSoftmax",
]
