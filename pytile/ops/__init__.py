"""Ready-made operators. Each is a `KernelSpec`."""

from pytile.ops.gemm import Gemm

__all__ = ["Gemm"]
