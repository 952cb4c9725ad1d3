"""What the products and the convolutions share. torch.compile traces these functions too."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from pytile.core.errors import SpecError
from pytile.lang import Tile

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Every eager call asks these, so they are looked up once.
_forward_mode = torch.autograd.forward_ad
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
is_autocasting = torch._C._is_any_autocast_enabled


class Context(Protocol):
    """What autograd hands from a forward call to its backward."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def autocast(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    """As PyTorch's own matrix products and convolutions do, inside `torch.autocast`. None stays None."""
    first: Tensor = tensors[0]
    device = "cuda" if first.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or first.device.type != device:
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple([_cast(tensor, dtype) for tensor in tensors])


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def needs_dispatcher(first: Tensor, second: Tensor, bias: Tensor | None) -> bool:
    """Whether the call has to be a custom op, which costs more than the launch, for PyTorch to see it or to change it.

    That is so while it is compiled, traced, transformed or watched, and for a tensor subclass. A ZeroTensor, which is
    the gradient that `torch.sgn` passes back, has an address and no memory there.
    """
    return bool(
        is_dynamo_compiling()
        or type(first) not in _PLAIN_TYPES
        or type(second) not in _PLAIN_TYPES
        or (bias is not None and (type(bias) not in _PLAIN_TYPES or bias._is_zerotensor()))
        or _count_dispatch_modes()
        or _has_function_mode()
        or _is_transformed()
        or _is_jit_tracing()
        or _forward_mode._current_level >= 0
        or first._is_zerotensor()
        or second._is_zerotensor()
    )


def has_plain_memory(tensor: Tensor | None) -> bool:
    """If not, it needs the dispatcher too. A spec's entries decline such a tensor, so a warm call need not ask."""
    return tensor is None or (torch._C._has_storage(tensor) and not tensor.is_meta and not tensor.is_neg())


def is_plain(tensor: Tensor | None) -> bool:
    """Whether a spec may be called on it directly."""
    return tensor is None or (not needs_dispatcher(tensor, tensor, None) and has_plain_memory(tensor))


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """`is_plain` of each, in fewer steps."""
    if needs_dispatcher(tensors[0], tensors[0], None):
        return False
    return all(
        [type(each) in _PLAIN_TYPES and not each._is_zerotensor() and has_plain_memory(each) for each in tensors]
    )


def records_gradient(first: Tensor, second: Tensor, bias: Tensor | None) -> bool:
    is_required: bool = first.requires_grad or second.requires_grad or (bias is not None and bias.requires_grad)
    return is_required and is_grad_enabled()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Its `apply`, less the Python around it, which takes microseconds and serves only `torch.func`'s transforms."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply
    return apply


def refuse_forward_mode() -> None:
    """PyTorch gives a custom op no tangents, and takes those of its result for zero."""
    if _forward_mode._current_level >= 0:
        raise SpecError("pytile's ops have no forward-mode gradients; use reverse mode, as in torch.autograd.grad.")


def refuse_mixed_devices(first: Tensor, second: Tensor, bias: Tensor | None) -> None:
    """For an op's fake. One meta operand sends a call there, which would return real memory that nothing wrote."""
    for other in (second, bias):
        if other is not None and other.device != first.device:
            raise SpecError(f"the operands are on {first.device} and {other.device}; move one with .to(device).")


def precision_for(operand: Tensor, allowed: str) -> str:
    """tf32 is only for fp32 operands, which a layer may or may not get, as under autocast."""
    return allowed if operand.dtype == torch.float32 else "exact"


def unexpanded(grad: Tensor) -> Tensor:
    """The gradient of a sum arrives with strides of 0, which would need a slow kernel of its own."""
    return grad.contiguous() if grad.dim() and not any(grad.stride()) else grad


def add_bias(c: Tile, bias: Tile) -> Tile:
    return c + bias
