"""Says what is wrong with an operand in PyTorch's words, where a spec would use NumPy's and its own names.

An eager call asks only once it has failed, so one that works pays nothing. torch.compile traces these functions too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pytile.core.errors import SpecError
from pytile.torch.tensors import autocast

LAYER_NAMES = ("input", "weight", "bias")
_OPTIONAL_NAMES = ("bias", "attn_mask")  # these may also have a dtype of their own
FAILURES = (SpecError, RuntimeError)  # PyTorch raises the second for a tensor that has no shape or no strides


def cast_operands(names: Sequence[str], operands: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Applies autocast. A compiled call fails after its caller has returned, so it is checked here."""
    require_tensors(names, operands)
    tensors = autocast(*operands)
    if is_compiling():
        check_operands(names, tensors)
    return tensors


def require_tensors(names: Sequence[str], operands: Sequence[object]) -> None:
    for name, operand in zip(names, operands):
        if not isinstance(operand, Tensor) and (operand is not None or name not in _OPTIONAL_NAMES):
            raise SpecError(_why_no_tensor(name, operand))


def _why_no_tensor(name: str, value: object) -> str:
    if isinstance(value, torch.fx.Proxy):
        return f"{name} is a Proxy: torch.fx.symbolic_trace cannot trace pytile; use torch.export or torch.compile."
    return f"pytile.torch takes tensors, not {type(value).__name__}; convert {name} with torch.as_tensor."


def check_operands(names: Sequence[str], operands: Sequence[Tensor | None]) -> None:
    """Its error takes the place of the one that is being handled."""
    given = [(name, operand) for name, operand in zip(names, operands) if isinstance(operand, Tensor)]
    first_name, first = given[0]
    for name, tensor in given:
        reason = _why_not_dense(name, tensor) or _why_misplaced(name, tensor, first_name, first)
        if not reason and name not in _OPTIONAL_NAMES:
            reason = _why_wrong_dtype(name, tensor, first_name, first)
        if reason:
            raise SpecError(reason) from None


def _why_not_dense(name: str, tensor: Tensor) -> str | None:
    if tensor.is_nested:
        return f"{name} is a nested tensor, which only linear takes, as its input; pass {name}.to_padded_tensor(0.0)."
    if tensor.layout != torch.strided:
        return (
            f"{name} has the layout {tensor.layout}, and pytile takes only dense tensors; pass {name}.to_dense(), or "
            "leave this layer to PyTorch."
        )
    return None


def _why_misplaced(name: str, tensor: Tensor, first_name: str, first: Tensor) -> str | None:
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"{name} is on {tensor.device}, where pytile does not run; move it with .cpu() or .cuda()."
    if tensor.device != first.device and (name != "bias" or tensor.dim() > 0):
        return f"{first_name} is on {first.device} and {name} on {tensor.device}; move one with .to(device)."
    return None


def _why_wrong_dtype(name: str, tensor: Tensor, first_name: str, first: Tensor) -> str | None:
    dtype = tensor.dtype
    if dtype == torch.float64 or not (dtype.is_floating_point or dtype == torch.int8):  # convolutions take int8
        return (
            f"{name} is {dtype}, and pytile multiplies float32, float16 and bfloat16; cast it, as with .float(). To "
            f"keep a module in {dtype}, cast it before pytile.torch.convert, which then leaves it to PyTorch."
        )
    if dtype != first.dtype:
        return (
            f"{first_name} is {first.dtype} and {name} is {dtype}; cast one, as in {first_name}.to({dtype}), or call "
            "it under torch.autocast."
        )
    return None
