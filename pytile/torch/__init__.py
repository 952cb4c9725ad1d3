"""pytile's kernels as PyTorch ops, with gradients. Device tensors are launched on, and CPU tensors are simulated."""

from pytile.torch.attention import scaled_dot_product_attention
from pytile.torch.contractions import einsum, linear, matmul
from pytile.torch.convolutions import conv1d, conv2d, conv3d
from pytile.torch.custom import register
from pytile.torch.derived.function import function
from pytile.torch.experts import moe
from pytile.torch.modules import convert

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "convert",
    "einsum",
    "function",
    "linear",
    "matmul",
    "moe",
    "register",
    "scaled_dot_product_attention",
]
