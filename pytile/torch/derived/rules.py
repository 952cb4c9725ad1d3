"""The rule for each built-in operator."""

from collections.abc import Callable

from pytile import ops
from pytile.kernel.spec import KernelSpec
from pytile.torch.derived.attention import AttentionRule
from pytile.torch.derived.elementwise import ElementwiseRule
from pytile.torch.derived.gemm import GemmRule
from pytile.torch.derived.gemm_lists import GroupedGemmRule
from pytile.torch.derived.linear_loss import LinearLoss, LinearLossRule
from pytile.torch.derived.reductions import PermuteRule, PoolRule, ReduceRule, TopKRule, TopkSoftmaxRule
from pytile.torch.derived.rows import CrossEntropyRule, NormRule, SoftmaxRule
from pytile.torch.derived.rule import Rule

RULES: dict[type[KernelSpec], Callable[..., Rule]] = {
    ops.BatchedContraction: GemmRule,
    ops.ConvBackwardData: GemmRule,
    ops.ConvBackwardWeight: GemmRule,
    ops.ConvForward: GemmRule,
    ops.Elementwise: ElementwiseRule,
    ops.FmhaForward: AttentionRule,
    ops.Gemm: GemmRule,
    ops.GroupedGemm: GroupedGemmRule,
    LinearLoss: LinearLossRule,
    ops.RmsNorm: NormRule,
    ops.LayerNorm: NormRule,
    ops.Softmax: SoftmaxRule,
    ops.CrossEntropy: CrossEntropyRule,
    ops.Permute: PermuteRule,
    ops.Pool: PoolRule,
    ops.Reduce: ReduceRule,
    ops.TopK: TopKRule,
    ops.TopkSoftmax: TopkSoftmaxRule,
}
