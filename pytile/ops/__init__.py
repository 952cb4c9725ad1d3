"""Ready-made operators. Each is a `KernelSpec`."""

from pytile.ops.gemm import Gemm
from pytile.ops.grouped_gemm import GroupedGemm

__all__ = ["Gemm", "GroupedGemm"]
