"""`linear_cross_entropy`. torch.compile traces this module."""

from torch import Tensor

from pytile.core.errors import SpecError
from pytile.torch.derived.function import function_made_by
from pytile.torch.derived.linear_loss import LinearLoss
from pytile.torch.operands import cast_operands, check_operands

_NAMES = ("x", "weight", "bias")


def _spec(ignore_index: int, label_smoothing: float, reduction: str) -> LinearLoss:
    return LinearLoss(ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(x, weight, linear_bias), targets)` in float32, for `x[..., K]` and `weight[classes, K]`.

    It holds the logits of a quarter of the rows at most, or of 128 rows.
    """
    if reduction not in ("mean", "sum", "none"):
        raise SpecError(f"reduction={reduction!r}, but it must be 'mean', 'sum' or 'none'.")
    x, weight, _ = cast_operands(_NAMES, (x, weight, None))
    check_operands(_NAMES, (x, weight, linear_bias))
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or weight.shape[0] == 0:
        raise SpecError(f"x has the shape {x.shape} and weight {weight.shape}; they must be [..., K] and [classes, K].")
    if not isinstance(targets, Tensor) or targets.shape != x.shape[:-1] or targets.is_floating_point():
        raise SpecError(
            f"targets must be a tensor of integers, with a class for each row: of the shape {x.shape[:-1]}."
        )
    if linear_bias is not None and linear_bias.shape != weight.shape[:1]:
        raise SpecError(
            f"linear_bias has the shape {linear_bias.shape}; pass a value for each of {len(weight)} classes."
        )
    ignored = -100 if ignore_index is None else ignore_index
    loss_of = function_made_by(_spec, ignored, label_smoothing, reduction)
    rows = x.reshape(targets.numel(), x.shape[-1])
    loss = loss_of(rows, weight, targets.reshape(-1), linear_bias)
    return loss.view(targets.shape) if reduction == "none" else loss
