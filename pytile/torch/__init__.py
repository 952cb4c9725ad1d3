"""pytile's kernels as PyTorch ops, with gradients. Device tensors are launched on, and CPU tensors are simulated."""

from pytile.torch.attention import scaled_dot_product_attention
from pytile.torch.class_losses import cross_entropy
from pytile.torch.contractions import einsum, linear, matmul
from pytile.torch.convolutions import conv1d, conv2d, conv3d
from pytile.torch.custom import register
from pytile.torch.derived.function import function
from pytile.torch.experts import moe
from pytile.torch.linear_loss import linear_cross_entropy
from pytile.torch.modules import convert
from pytile.torch.rows import layer_norm, rms_norm, softmax

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "convert",
    "cross_entropy",
    "einsum",
    "function",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "moe",
    "register",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
]
