"""The gradients of the norms, of softmax and of cross-entropy."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from pytile import ops
from pytile.core.errors import SpecError
from pytile.ops.rows.cross_entropy import STATISTICS
from pytile.ops.rows.norms import NormBackward, NormForward
from pytile.torch.derived.copies import copy_into
from pytile.torch.derived.elementwise import FunctionGradients
from pytile.torch.derived.rule import Arguments, Made, Rule, Run, Wanted, output_for

_SUMMANDS = ("x", "residual")


def _total_dtype(arguments: Arguments) -> torch.dtype:
    x, residual, total = arguments["x"], arguments.get("residual"), arguments["total"]
    if isinstance(total, Tensor):
        return total.dtype
    return x.dtype if not isinstance(residual, Tensor) or residual.dtype == x.dtype else torch.float32


def _have_one_dtype(arguments: Arguments) -> bool:
    """Then x and the residual share one gradient."""
    return "residual" in arguments and arguments["x"].dtype == arguments["residual"].dtype


class NormRule(Rule[NormForward]):
    output_names = ("total",)

    def __init__(self, spec: NormForward) -> None:
        super().__init__(spec)
        self._epilogue = FunctionGradients(spec.epilogue, "x") if spec.epilogue else None
        self._backward: dict[Wanted, NormBackward] = {}

    def backward_spec(self, names: Wanted) -> NormBackward:
        if names not in self._backward:
            self._backward[names] = self.spec.backward(gradients=names)
        return self._backward[names]

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        if "scales" in arguments:
            raise SpecError("codes have no gradient, so a function takes no scales; call the spec itself for them.")
        further = {}
        if "total" in arguments and isinstance(x := arguments.get("x"), Tensor):
            further["total"] = output_for(arguments, "total", x, x.shape, _total_dtype(arguments))
        out = run(self.spec, **{**arguments, **further})
        if self._epilogue and wanted and out.is_floating_point():
            self._epilogue.find_pullback(arguments, ("x", *wanted))  # which refuses a function with no derivative
        return Made({"out": out, **further}, {})  # the total is rounded, so it cannot stand for its summands

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        summands = [name for name in wanted if name in _SUMMANDS]
        if "out" not in grads:
            return {name: _converted(run, grads["total"], arguments[name].dtype) for name in summands}
        source = {name: "x" if name == "residual" and _have_one_dtype(arguments) else name for name in wanted}
        names = tuple(dict.fromkeys(source.values()))
        d_total = grads.get("total") if summands else None
        results = run(self.backward_spec(names), **arguments, d_out=grads["out"], d_total=d_total)
        gradients = dict(zip(names, results if len(names) > 1 else [results]))
        return {name: gradients[source[name]] for name in wanted}


def _converted(run: Run, gradient: Tensor, dtype: torch.dtype) -> Tensor:
    if gradient.dtype == dtype:
        return gradient
    return copy_into(run, gradient, gradient.new_empty(gradient.shape, dtype=dtype))


class SoftmaxRule(Rule[ops.Softmax]):
    def __init__(self, spec: ops.Softmax) -> None:
        super().__init__(spec)
        self._backward = spec.backward()

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        out = run(self.spec, **arguments)
        return Made({"out": out}, {"out": out} if wanted else {})

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        return ("x",)

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        return {"x": run(self._backward, kept["out"], grads["out"])}


class CrossEntropyRule(Rule[ops.CrossEntropy]):
    def __init__(self, spec: ops.CrossEntropy) -> None:
        super().__init__(spec)
        self._backward = spec.backward()

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        for name in ("statistics", "d_logits", "d_loss"):
            if name in arguments:
                raise SpecError(f"autograd finds the gradient of the losses itself, so leave {name} out.")
        kept = {}
        if wanted and isinstance(logits := arguments.get("logits"), Tensor):
            kept["statistics"] = logits.new_empty((*logits.shape[:-1], STATISTICS), dtype=torch.float32)
        return Made({"out": run(self.spec, **arguments, **kept)}, kept)

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        return {"logits": run(self._backward, **arguments, d_loss=grads["out"], statistics=kept["statistics"])}
