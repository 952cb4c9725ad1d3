"""A linear layer and its cross-entropy, on a few rows at a time, so that the logits are never held whole.

The gradient of a total loss is known but for a factor. So the forward pass computes it while each chunk's logits are
there, and the backward pass only scales it: three products in all, as if the logits had been kept.
"""

from collections.abc import Collection, Mapping

import attrs
import torch
from torch import Tensor

import pytile as pt
from pytile import lang, ops
from pytile.torch.derived.copies import copy_into, new_like
from pytile.torch.derived.rule import Arguments, Made, Rule, Run, Wanted
from pytile.torch.tensors import add_bias

_FEWEST_CHUNKS = 4
_MOST_LOGITS = 2**29  # of a chunk, unless its products would have too few rows to be fast
_FAST_ROWS = 1024
_ROW_TILE = 128
_FP16_GAIN = 1024.0  # lifts the probabilities of a large vocabulary out of fp16's subnormal numbers


@attrs.frozen(kw_only=True, repr=False)
class LinearLoss(pt.Operator):
    """Holds the fields for its rule, which calls other operators."""

    ignore_index: int
    label_smoothing: float
    reduction: str

    kernel_name = "linear_cross_entropy"
    operand_names = ("x", "weight", "targets", "bias")


def _scaled(x: lang.Tile, grad: lang.Tile, count: lang.Tile, gain: lang.Tile) -> lang.Tile:
    """If every target is ignored, the gradient is 0."""
    return x * (grad / (lang.maximum(count, 1) * gain))


_logits, _biased_logits = ops.Gemm(), ops.Gemm(epilogue=add_bias)
_for_x, _for_weight = ops.Gemm(), ops.Gemm()
_adding_to_weight = ops.Gemm(epilogue=lambda c, earlier: c + earlier)
_total = ops.Reduce("sum", None)
_divide = ops.Elementwise(lambda total, count: total / count)
_scale = ops.Elementwise(_scaled)


def _chunk_rows(rows: int, classes: int) -> int:
    quarter = -(-rows // (_FEWEST_CHUNKS * _ROW_TILE)) * _ROW_TILE
    return max(_ROW_TILE, min(quarter, max(_FAST_ROWS, _MOST_LOGITS // classes // _ROW_TILE * _ROW_TILE)))


class LinearLossRule(Rule[LinearLoss]):
    cast_names = ("x", "weight")

    def __init__(self, spec: LinearLoss) -> None:
        super().__init__(spec)
        self._loss = ops.CrossEntropy(ignore_index=spec.ignore_index, label_smoothing=spec.label_smoothing)
        ignored = spec.ignore_index
        self._count = ops.Reduce(
            "sum", None, elementwise=lambda targets: lang.where(targets != ignored, 1.0, 0.0), out_dtype="float32"
        )

    def _pass_over_rows(
        self, run: Run, arguments: Arguments, wanted: Wanted, d_losses: Tensor | float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Each row's loss, and the wanted gradients, in fp32; but a bf16 weight's is in bf16 if it has few terms."""
        x, weight, targets, bias = arguments["x"], arguments["weight"], arguments["targets"], arguments.get("bias")
        rows, classes = x.shape[0], weight.shape[0]
        step = _chunk_rows(rows, classes)
        has_few_chunks = rows <= _FEWEST_CHUNKS * step and weight.dtype == torch.bfloat16
        losses = x.new_empty(rows, dtype=torch.float32)
        dtypes = {"weight": weight.dtype} if has_few_chunks else {}
        gradients = {
            name: new_like(arguments[name], arguments[name].shape, dtypes.get(name, torch.float32)) for name in wanted
        }
        if isinstance(rows, torch.SymInt):  # only the shapes are asked for, and a loop would fix that size
            return losses, gradients
        starts = range(0, max(rows, 1), step)
        buffer = x.new_empty((min(step, rows), classes))
        bias_parts = x.new_empty((len(starts), classes), dtype=torch.float32) if "bias" in wanted else None
        for number, start in enumerate(starts):
            own = slice(start, start + step)
            logits = buffer[: len(x[own])]
            run(_logits if bias is None else _biased_logits, x[own], weight.T, bias=bias, out=logits)
            d_loss = d_losses[own] if isinstance(d_losses, Tensor) else d_losses
            in_place = {"d_logits": logits, "d_loss": d_loss} if wanted else {}
            try:
                run(self._loss, logits, targets[own], out=losses[own], **in_place)
            except pt.SpecError as error:
                raise pt.SpecError(f"among the targets from number {start} on: {error}") from None
            if "x" in wanted:
                run(_for_x, logits, weight, out=gradients["x"][own])
            if "weight" in wanted and number == 0:
                run(_for_weight, logits.T, x[own], out=gradients["weight"])
            elif "weight" in wanted:
                run(_adding_to_weight, logits.T, x[own], earlier=gradients["weight"], out=gradients["weight"])
            if bias_parts is not None:
                copy_into(run, logits, bias_parts[number])
        if bias_parts is not None:
            copy_into(run, bias_parts, gradients["bias"])
        return losses, gradients

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        if self.spec.reduction == "none":
            return Made({"out": self._pass_over_rows(run, arguments, (), 1.0)[0]}, {})
        losses, kept = self._pass_over_rows(run, arguments, wanted, _gain(arguments))
        total = run(_total, losses)
        if self.spec.reduction == "mean":
            kept["count"] = run(self._count, arguments["targets"])
            total = run(_divide, total, kept["count"])
        return Made({"out": total}, kept if wanted else {})

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        return () if self.spec.reduction == "none" else self.spec.operand_names

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        """Each row's loss may have a gradient of its own, and then the logits are computed again."""
        unscaled, factors = kept, (grads["out"], kept.get("count", 1.0), _gain(arguments))
        if self.spec.reduction == "none":
            unscaled, factors = self._pass_over_rows(run, arguments, wanted, grads["out"])[1], (1.0, 1.0, 1.0)
        outs = {name: torch.empty_like(unscaled[name], dtype=arguments[name].dtype) for name in wanted}
        return {name: run(_scale, unscaled[name], *factors, out=out) for name, out in outs.items()}


def _gain(arguments: Arguments) -> float:
    return _FP16_GAIN if arguments["x"].dtype == torch.float16 else 1.0
