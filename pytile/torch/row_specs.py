"""The specs behind the norms, softmax and cross-entropy, by name, so that torch.compile need not trace their making."""

from collections.abc import Callable

from torch import Tensor

from pytile import lang, ops
from pytile.kernel.spec import KernelSpec
from pytile.lang import Tile
from pytile.torch.derived.function import function_made_by, spec_made_by


def _counting_targets(ignore_index: int) -> KernelSpec:
    return ops.Reduce("sum", elementwise=lambda target: target != ignore_index, out_dtype="float32")


def _soft_loss(
    logarithm: Tile, weight: Tile | float = 1, share: Tile | float = 0, scale: float = 1, even: float = 0
) -> Tile:
    return -logarithm * weight * (share * scale + even)


def _weighted_loss(loss: Tile, weight: Tile, scale: float, rest: Tile | float = 0) -> Tile:
    return loss * weight * scale + rest


_MAKERS: dict[str, Callable[..., KernelSpec]] = {
    "layer_norm": lambda epsilon, dtype: ops.LayerNorm(epsilon=epsilon, out_dtype=dtype),
    "rms_norm": lambda epsilon, dtype: ops.RmsNorm(epsilon=epsilon, out_dtype=dtype),
    "softmax": lambda log: ops.Softmax(log=log),
    "copy": lambda rank: ops.Permute(tuple(range(rank))),
    "row peak": lambda: ops.Reduce("max", -1, keepdims=True),
    "row total": lambda: ops.Reduce("sum", -1, keepdims=True, elementwise=lambda x, peak: lang.exp(x - peak)),
    "row shares": lambda: ops.Elementwise(lambda x, peak, total: lang.exp(x - peak) / total),
    "cross entropy": lambda ignored, smoothing: ops.CrossEntropy(ignore_index=ignored, label_smoothing=smoothing),
    "soft loss": lambda: ops.Reduce("sum", -1, elementwise=_soft_loss, out_dtype="float32"),
    "weighted loss": lambda: ops.Elementwise(_weighted_loss, out_dtype="float32"),
    "count targets": _counting_targets,
    "clip targets": lambda: ops.Elementwise(lambda target, last: lang.clip(target, 0, last), out_dtype="int32"),
    "zero ignored": lambda ignored: ops.Elementwise(
        lambda value, target: lang.where(target == ignored, 0.0, value), out_dtype="float32"
    ),
    "reduce": lambda op, dtype: ops.Reduce(op, out_dtype=dtype),
    "divided sum": lambda dtype: ops.Reduce("sum", elementwise=lambda loss, count: loss / count, out_dtype=dtype),
}


def _make(name: str, *fields: object) -> KernelSpec:
    return _MAKERS[name](*fields)


def function_named(name: str, *fields: object) -> Callable[..., Tensor]:
    """The differentiable function of a spec of `_MAKERS`."""
    return function_made_by(_make, name, *fields)


def spec_named(name: str, *fields: object) -> KernelSpec:
    return spec_made_by(_make, name, *fields)
