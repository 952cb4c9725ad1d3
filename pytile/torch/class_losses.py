"""`cross_entropy`. torch.compile traces this module."""

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.kernel.wrappers import Gathered
from pytile.torch.row_specs import function_named
from pytile.torch.rows import check_floats, check_number, check_tensor, dtype_name, move_axis

_WHO = "cross_entropy"


def _choose_reduction(reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    """The two older arguments win, as in PyTorch."""
    if size_average is not None or reduce is not None:
        if reduce is not None and not reduce:
            return "none"
        return "mean" if size_average is None or size_average else "sum"
    if reduction not in ("none", "mean", "sum"):
        raise SpecError(f"reduction is {reduction!r}, but it must be 'none', 'mean' or 'sum'.")
    return reduction


def _check_tensors(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> None:
    check_floats(_WHO, "input", input)
    check_tensor(_WHO, "target", target)
    if input.dim() == 0:
        raise SpecError("input has no axes; pass [classes] or [batch, classes, ...].")
    class_axis = min(input.dim() - 1, 1)
    places = (*input.shape[:class_axis], *input.shape[class_axis + 1 :])
    if target.is_floating_point():
        check_floats(_WHO, "target", target)
        if ignore_index >= 0:
            raise SpecError(f"ignore_index is {ignore_index}, but target holds probabilities; leave it out.")
    if target.shape != (input.shape if target.is_floating_point() else places):
        raise SpecError(
            f"input has the shape {input.shape}, and target is {target.dtype} of {target.shape}; pass classes in the "
            f"shape {places}, or probabilities in that of input."
        )
    if weight is not None:
        check_floats(_WHO, "weight", weight)
        if weight.shape != (input.shape[class_axis],):
            raise SpecError(
                f"weight has the shape {weight.shape}; pass one for each of {input.shape[class_axis]} classes."
            )


def _losses_of_probabilities(logits: Tensor, shares: Tensor, weight: Tensor | None, smoothing: float) -> Tensor:
    logarithms = function_named("softmax", True)(logits)
    even = smoothing / max(logits.shape[-1], 1)
    return function_named("soft loss")(logarithms, weight=weight, share=shares, scale=1 - smoothing, even=even)


def _weighted_losses(
    logits: Tensor, target: Tensor, weight: Tensor, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """And each target's weight."""
    losses = function_named("cross entropy", ignore_index, 0.0)(logits, target)
    zero_ignored, flat = function_named("zero ignored", ignore_index), target.reshape(-1)
    classes = function_named("clip targets")(flat, last=logits.shape[-1] - 1)
    weights = zero_ignored(Gathered(weight, classes), flat).view(target.shape)
    rest = None
    if smoothing > 0:
        logarithms = function_named("softmax", True)(logits)
        rest = zero_ignored(
            function_named("soft loss")(logarithms, weight=weight, even=smoothing / logits.shape[-1]), target
        )
    return function_named("weighted loss")(losses, weights, 1 - smoothing, rest), weights


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`, by `ops.CrossEntropy` and `ops.Reduce`."""
    # 1. The arguments.
    if not isinstance(ignore_index, int):
        raise SpecError(f"ignore_index is a {type(ignore_index).__name__}; pass an int.")
    check_number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise SpecError(f"label_smoothing is {label_smoothing}, but it must be from 0 to 1.")
    _check_tensors(input, target, weight, ignore_index)
    reduction = _choose_reduction(reduction, size_average, reduce)
    has_probabilities = target.is_floating_point()
    dtype = torch.promote_types(input.dtype, target.dtype) if has_probabilities else input.dtype
    if input.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(input.device.type):
        dtype = torch.float32
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    if input.dim() > 2 and logits.stride(-1) != 1:
        logits = move_axis(input, 1, -1)

    # 2. A float32 loss for each place, and what their mean divides by if not their number.
    count = None
    if has_probabilities:
        shares = target.movedim(1, -1) if input.dim() > 2 else target
        losses = _losses_of_probabilities(logits.to(dtype), shares, weight, label_smoothing)
    elif weight is not None:
        losses, weights = _weighted_losses(logits, target, weight, ignore_index, label_smoothing)
        count = function_named("reduce", "sum", "float32")(weights) if reduction == "mean" else None
    else:
        losses = function_named("cross entropy", ignore_index, label_smoothing)(logits, target)
        count = function_named("count targets", ignore_index)(target) if reduction == "mean" else None

    # 3. The reduction. The mean of no losses is NaN.
    if reduction == "none":
        return losses.to(dtype)
    if count is None or losses.numel() == 0:
        return function_named("reduce", reduction, dtype_name(dtype))(losses)
    return function_named("divided sum", dtype_name(dtype))(losses, count=count)
