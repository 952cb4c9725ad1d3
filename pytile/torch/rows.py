"""`rms_norm`, `layer_norm` and `softmax`. torch.compile traces this module."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.torch.nested import map_rows
from pytile.torch.row_specs import function_named
from pytile.torch.warm_norms import normalize_if_warm

_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# Older versions of PyTorch leave rms_norm out of autocast.
_AUTOCASTS_RMS_NORM = torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)
# They also take its default eps from the input's dtype, and newer ones from float32. Only that leaves this near 1.
_SMALL = torch.full((1,), 0.01, dtype=torch.bfloat16, device="cpu")
_DEFAULT_EPS_IS_FLOAT32S = torch.nn.functional.rms_norm(_SMALL, [1]).item() > 0.5


def check_tensor(who: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise SpecError(f"{who} takes tensors, not {type(value).__name__}; convert {name} with torch.as_tensor.")
    if value.is_nested or value.layout != torch.strided:
        raise SpecError(f"{name} is nested or sparse, and {who} takes a dense one; pad it, or pass {name}.to_dense().")


def check_floats(who: str, name: str, value: Tensor) -> None:
    check_tensor(who, name, value)
    if value.dtype not in _DTYPES:
        raise SpecError(
            f"{name} is {value.dtype}, and {who} takes float32, float16 and bfloat16; cast it, as with .float()."
        )


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPES[dtype]


def is_autocast_on_gpu(tensor: Tensor) -> bool:
    """There these functions give float32. On the CPU autocast leaves them alone."""
    return bool(tensor.is_cuda and torch.is_autocast_enabled("cuda"))


def check_number(name: str, value: object) -> None:
    if not isinstance(value, (int, float)):
        raise SpecError(f"{name} is a {type(value).__name__}; pass a number.")


def _normalize(
    who: str,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_widened: bool,
) -> Tensor:
    if not isinstance(shape, (list, tuple)) or len(shape) == 0 or input.shape[-len(shape) :] != tuple(shape):
        raise SpecError(
            f"normalized_shape is {shape}, but input has the shape {input.shape}; pass a list of one or more of its "
            "last lengths."
        )
    check_number("eps", eps)
    if not 0 <= eps < math.inf:
        raise SpecError(f"eps is {eps}, but pytile's {who} takes one that is finite, and 0 or more.")
    if len(shape) == 1 and (warm := normalize_if_warm(who, input, weight, bias, eps)) is not None:
        return warm
    vectors = {}
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_floats(who, name, tensor)
            if tensor.shape != tuple(shape):
                raise SpecError(
                    f"{name} has the shape {tensor.shape}, but normalized_shape is {shape}; make them equal."
                )
            vectors[name] = tensor if len(shape) == 1 else tensor.flatten()
    normalize = function_named(who, eps, "float32" if is_widened else None)
    if len(shape) == 1:
        return normalize(input, **vectors)
    return normalize(input.flatten(-len(shape)), **vectors).view(input.shape)


def _normalize_nested(input: Tensor, shape: Sequence[int], normalize: Callable[[Tensor], Tensor]) -> Tensor:
    if isinstance(shape, (list, tuple)) and len(shape) > input.dim() - 2:
        raise SpecError(
            f"normalized_shape is {shape}, which reaches the ragged axis of a nested input; pass "
            "input.to_padded_tensor(0.0)."
        )
    return map_rows(normalize, input)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`, by `ops.LayerNorm`."""
    if isinstance(input, Tensor) and input.is_nested:
        return _normalize_nested(
            input, normalized_shape, lambda rows: layer_norm(rows, normalized_shape, weight, bias, eps)
        )
    check_floats("layer_norm", "input", input)
    return _normalize("layer_norm", input, normalized_shape, weight, bias, eps, is_autocast_on_gpu(input))


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, by `ops.RmsNorm`."""
    if isinstance(input, Tensor) and input.is_nested:
        return _normalize_nested(input, normalized_shape, lambda rows: rms_norm(rows, normalized_shape, weight, eps))
    check_floats("rms_norm", "input", input)
    is_widened = _AUTOCASTS_RMS_NORM and is_autocast_on_gpu(input)
    if eps is None:
        eps = torch.finfo(torch.float32 if _DEFAULT_EPS_IS_FLOAT32S else input.dtype).eps
    return _normalize("rms_norm", input, normalized_shape, weight, None, eps, is_widened)


def _softmax_of_rows(rows: Tensor) -> Tensor:
    if rows.dtype != torch.float64:
        return function_named("softmax", False)(rows)
    if rows.shape[-1] == 0:
        return rows.clone()
    # `ops.Softmax` computes in float32.
    peak = function_named("row peak")(rows.detach())
    return function_named("row shares")(rows, peak, function_named("row total")(rows, peak=peak))


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.nn.functional.softmax`, by `ops.Softmax`. `dim` is required."""
    check_tensor("softmax", "input", input)
    rank = max(input.dim(), 1)
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise SpecError(f"dim is {dim}, but input has the shape {input.shape}; name one of its axes, as in dim=-1.")
    if dtype is None and input.dtype in _DTYPES and is_autocast_on_gpu(input):
        dtype = torch.float32
    if dtype is not None:
        input = input.to(dtype)
    if input.dtype != torch.float64:
        check_floats("softmax", "input", input)
    if input.dim() == 0:
        return _softmax_of_rows(input.view(1)).view(())
    if dim % rank == rank - 1:
        return _softmax_of_rows(input)
    return move_axis(_softmax_of_rows(move_axis(input, dim, -1)), -1, dim)


def move_axis(tensor: Tensor, source: int, destination: int) -> Tensor:
    """Contiguous. The row operators would read rows that lie across memory slowly, and PyTorch's results lie so."""
    moved = tensor.movedim(source, destination)
    return moved if moved.is_contiguous() else function_named("copy", moved.dim())(moved)
