"""The gradients of reductions, of the choices of the largest, of pooling and of permutations."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from pytile import ops
from pytile.ops.reductions.reduce_backward import ReduceBackward
from pytile.torch.derived.copies import is_expanded
from pytile.torch.derived.elementwise import FunctionGradients
from pytile.torch.derived.rule import Arguments, Made, Rule, Run, Wanted


def _note_order(x: Tensor) -> Tensor:
    """Keeps no memory: its shape, after a 0, lists the axes of x from the slowest. A gradient should lie alike."""
    is_in_order = x.is_contiguous() or is_expanded(x)
    return x.new_empty(0, *(range(x.dim()) if is_in_order else sorted(range(x.dim()), key=x.stride, reverse=True)))


def _new_gradient(x: Tensor, note: Tensor) -> Tensor:
    return torch.empty_permuted(x.shape, [int(axis) for axis in note.shape[1:]], dtype=x.dtype, device=x.device)


class ReduceRule(Rule[ops.Reduce]):
    def __init__(self, spec: ops.Reduce) -> None:
        super().__init__(spec)
        self._function = FunctionGradients(spec.elementwise, "x") if spec.elementwise else None
        self._backward: dict[Wanted, ReduceBackward] = {}

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        out = run(self.spec, **arguments)
        if self._function and wanted and out.is_floating_point():
            self._function.find_pullback(arguments, wanted)  # which refuses a function with no derivative
        return Made({"out": out}, {"order": _note_order(arguments["x"])} if "x" in wanted else {})

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        return ("x",) if self.spec.op in ("sum", "mean") and not self._function else ()

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        if wanted not in self._backward:
            self._backward[wanted] = self.spec.backward(gradients=wanted)
        dx = _new_gradient(arguments["x"], kept["order"]) if "x" in wanted else None
        results = run(self._backward[wanted], **arguments, dy=grads["out"], dx=dx)
        return dict(zip(wanted, results if len(wanted) > 1 else [results]))


class TopKRule(Rule[ops.TopK]):
    result_names = ("values", "indices")

    def __init__(self, spec: ops.TopK) -> None:
        super().__init__(spec)
        self._backward = spec.backward()

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        values, indices = run(self.spec, **arguments)
        return Made({"values": values, "indices": indices}, {"indices": indices} if wanted else {})

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        return ("x",)

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        return {"x": run(self._backward, kept["indices"], grads["values"], length=arguments["x"].shape[-1])}


class TopkSoftmaxRule(Rule[ops.TopkSoftmax]):
    result_names = ("weights", "ids")

    def __init__(self, spec: ops.TopkSoftmax) -> None:
        super().__init__(spec)
        self._backward = spec.backward()

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        weights, ids = run(self.spec, **arguments)
        return Made({"weights": weights, "ids": ids}, {"ids": ids} if wanted else {})

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        return {"logits": run(self._backward, arguments["logits"], kept["ids"], grads["weights"])}


class PoolRule(Rule[ops.Pool]):
    def __init__(self, spec: ops.Pool) -> None:
        super().__init__(spec)
        self._backward = spec.backward()

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        out = run(self.spec, **arguments)
        if not wanted:
            return Made({"out": out}, {})
        return Made({"out": out}, {"out": out} if self.spec.op == "max" else {"order": _note_order(arguments["x"])})

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        return () if self.spec.op == "max" else ("x",)

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        if self.spec.op == "max":
            return {"x": run(self._backward, grads["out"], arguments["x"], kept["out"])}
        dx = _new_gradient(arguments["x"], kept["order"])
        return {"x": run(self._backward, grads["out"], input_shape=list(dx.shape), dx=dx)}


class PermuteRule(Rule[ops.Permute]):
    def __init__(self, spec: ops.Permute) -> None:
        super().__init__(spec)
        order = [axis % len(spec.axes) for axis in spec.axes]
        self._inverse = ops.Permute([order.index(axis) for axis in range(len(order))])
        self._function = FunctionGradients(spec.elementwise, "x") if spec.elementwise else None

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        out = run(self.spec, **arguments)
        if self._function and wanted and out.is_floating_point():
            self._function.find_pullback(arguments, wanted)  # which refuses a function with no derivative
        return Made({"out": out}, {})

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        reads = self._function.find_pullback(arguments, wanted).reads if self._function else ()
        return () if "x" in reads else ("x",)

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        x, grad = arguments["x"], grads["out"]
        moved = run(self._inverse, grad, out=grad.new_empty(x.shape, dtype=grad.dtype if self._function else x.dtype))
        return self._function.pull_back(run, moved, arguments, wanted) if self._function else {"x": moved}
