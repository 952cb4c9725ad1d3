"""What the products and the convolutions share."""

from typing import Any

import torch


def autocast(*tensors: Any) -> list[Any]:
    """As PyTorch's own matrix products and convolutions do, inside `torch.autocast`."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


def unexpanded(tensor: Any) -> Any:
    """The gradient of a sum arrives with strides of 0, which would need a slow kernel of its own."""
    return tensor.contiguous() if tensor.dim() and not any(tensor.stride()) else tensor


def add_bias(c: Any, bias: Any) -> Any:
    return c + bias
