"""Attention's rule. The operator derives its own backward pass."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pytile import ops
from pytile.core.errors import SpecError
from pytile.kernel.paged import Paged
from pytile.ops.fmha.functions import keywords_of
from pytile.torch.attention_op import has_tma_strides
from pytile.torch.derived.copies import copy_into
from pytile.torch.derived.rule import Arguments, Made, Rule, Run, Wanted, output_for

_OPERANDS = ("q", "k", "v")


class AttentionRule(Rule[ops.FmhaForward]):
    output_names = ("lse",)
    cast_names = _OPERANDS

    def __init__(self, spec: ops.FmhaForward) -> None:
        super().__init__(spec)
        self._backward_specs: dict[Wanted, ops.FmhaBackward] = {}

    def _backward_spec(self, wanted: Wanted) -> ops.FmhaBackward:
        """An array that only the mask reads has a gradient of zero."""
        of_score = [keyword.name for keyword in keywords_of("score", self.spec.score)]
        further = tuple(name for name in wanted if name in (*of_score, "sinks"))
        if further not in self._backward_specs:
            self._backward_specs[further] = self.spec.backward(gradients=further)
        return self._backward_specs[further]

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        q = arguments.get("q")
        if not isinstance(q, Tensor) or not (wanted or "lse" in arguments):
            return Made({"out": run(self.spec, **arguments)}, {})
        if wanted and any(isinstance(arguments.get(name), Paged) for name in ("k", "v")):
            raise SpecError(f"{wanted[0]} requires a gradient, and paged attention has none; use torch.no_grad().")
        lse = output_for(arguments, "lse", q, q.shape[:-1], torch.float32)
        made = {"out": run(self.spec, **{**arguments, "lse": lse}), "lse": lse}
        return Made(made if "lse" in arguments else {"out": made["out"]}, made if wanted else {})

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        if "lse" in grads:
            raise SpecError("a gradient has reached attention's lse, which passes none on; detach the lse.")
        out, grad, spec = kept["out"], grads["out"], self._backward_spec(wanted)
        if not has_tma_strides(grad):
            grad = copy_into(run, grad, torch.empty_like(out))
        gradients = run(spec, **arguments, o=out, lse=kept["lse"], do=grad)
        return dict(zip((*_OPERANDS, *spec.gradients), gradients))
