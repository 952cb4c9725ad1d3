"""The rule for each built-in operator."""

from collections.abc import Callable

from pytile import ops
from pytile.kernel.spec import KernelSpec
from pytile.torch.derived.attention import AttentionRule
from pytile.torch.derived.elementwise import ElementwiseRule
from pytile.torch.derived.gemm import GemmRule
from pytile.torch.derived.gemm_lists import GroupedGemmRule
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
    ops.RmsNorm: NormRule,
    ops.LayerNorm: NormRule,
    ops.Softmax: SoftmaxRule,
    ops.CrossEntropy: CrossEntropyRule,
}
