"""What the products and the convolutions share."""

from typing import Any

import torch

from pytile.core.errors import SpecError


def autocast(*tensors: Any) -> list[Any]:
    """As PyTorch's own matrix products and convolutions do, inside `torch.autocast`."""
    if others := [t for t in tensors if not (t is None or isinstance(t, torch.Tensor))]:
        raise SpecError(f"pytile.torch takes tensors, not {type(others[0]).__name__}; convert it with torch.as_tensor.")
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


def refuse_forward_mode() -> None:
    """PyTorch gives a custom op no tangents, and takes those of its result for zero."""
    if torch.autograd.forward_ad._current_level >= 0:
        raise SpecError("pytile's ops have no forward-mode gradients; use reverse mode, as in torch.autograd.grad.")


def unexpanded(tensor: Any) -> Any:
    """The gradient of a sum arrives with strides of 0, which would need a slow kernel of its own."""
    return tensor.contiguous() if tensor.dim() and not any(tensor.stride()) else tensor


def add_bias(c: Any, bias: Any) -> Any:
    return c + bias
