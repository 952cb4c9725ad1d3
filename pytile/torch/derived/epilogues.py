"""Takes the gradients of a GEMM's outputs back through its epilogue, one step at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pytile import epilogue as ep
from pytile.core.errors import SpecError
from pytile.kernel.names import argument_of
from pytile.kernel.wrappers import PerGroup
from pytile.ops.moe.row_operators import SumByExpert
from pytile.torch.derived import rotary
from pytile.torch.derived.chains import StepPlan, is_summing
from pytile.torch.derived.copies import add, copy_into
from pytile.torch.derived.elementwise import target_of
from pytile.torch.derived.outlines import Outline, reduced_axes
from pytile.torch.derived.pullbacks import Target
from pytile.torch.derived.rule import Arguments, Run
from pytile.torch.derived.stages import Stage

_sum_by_group = SumByExpert()


def _parts_of(stage: Stage, wide: Tensor) -> list[Tensor]:
    gate, count = stage.ops[0], len(stage.values)
    if not isinstance(gate, ep.NarrowingOp):
        return [wide]
    if gate.pairing == "halves":
        return list(wide.unflatten(-1, (count, wide.shape[-1] // count)).unbind(-2))
    return list(wide.unflatten(-1, (wide.shape[-1] // count, count)).unbind(-1))


class EpilogueGradients:
    """One backward pass. `arrays` gathers the gradients of the epilogue's arrays."""

    def __init__(self, run: Run, items: Arguments, kept: Mapping[str, Tensor], outline: Outline) -> None:
        self._run = run
        self._items = items
        self._kept = kept
        self._outline = outline
        self._aligned_shapes = outline.aligned_shapes
        self.arrays: dict[str, Tensor] = {}

    def pull_back(self, plans: Sequence[StepPlan], grads: Mapping[str, Tensor]) -> Tensor | None:
        """The gradient of the sums, or None for zeros."""
        dtype = self._outline.kept_dtype
        _refuse_dead_ends(plans, grads)
        has_sink = any(isinstance(plan.step, ep.StoreOp) and plan.step.to in (None, "out") for plan in plans)
        grad = None if has_sink else grads.get("out")
        for number, plan in reversed(list(enumerate(plans))):
            step, own_dtype = plan.step, dtype if number else self._outline.operand_dtype
            if not plan.wants_value and not plan.wanted:
                continue
            if isinstance(step, ep.StoreOp) and (step.to or "out") in grads:
                grad = add(self._run, grad, grads[step.to or "out"])
            elif is_summing(step) and step.to in grads:
                shape = self._outline.result_shape
                axes = reduced_axes(step.axis, len(shape))
                spread = grads[step.to].reshape([1 if at in axes else n for at, n in enumerate(shape)]).expand(shape)
                further = self._through_stage(plan, spread, dtype)
                grad = grad if further is None else add(self._run, grad, further)
            elif isinstance(step, Stage) and grad is not None:
                grad = self._through_stage(plan, grad, own_dtype)
            elif isinstance(step, ep.RotaryOp) and grad is not None:
                grad = self._through_rotation(plan, step, grad, own_dtype)
        return grad

    def _note(self, name: str, gradient: Tensor) -> None:
        """Several steps may read one array."""
        self.arrays[name] = add(self._run, self.arrays.get(name), gradient)

    def _through_rotation(self, plan: StepPlan, op: ep.RotaryOp, grad: Tensor, dtype: torch.dtype) -> Tensor | None:
        for name, is_cos in ((op.cos, True), (op.sin, False)):
            if name in plan.wanted and plan.kept_values:
                values = self._kept[plan.kept_values]
                self._note(name, rotary.table_gradient(self._run, op, is_cos, self._items[name], grad, values))
        return rotary.turn_back(self._run, op, grad, self._items, dtype) if plan.wants_value else None

    def _aligned(self, name: str) -> object:
        array = self._items[name]
        return array.view(self._aligned_shapes[name]) if name in self._aligned_shapes else array

    def _target(self, name: str, grad: Tensor) -> Target:
        array = self._items[name]
        if isinstance(array, PerGroup) and grad.dim() == 2:  # each group's rows are summed afterwards
            return Target(grad.shape, self._outline.kept_dtype)
        target = target_of(array.array if isinstance(array, PerGroup) else array)
        if name not in self._aligned_shapes:
            return target
        # A tensor of its own, since autograd would take two views of one for two gradients that it may change.
        shape = self._aligned_shapes[name]
        return Target(shape, target.dtype, grad.new_empty(shape, dtype=target.dtype))

    def _through_stage(self, plan: StepPlan, grad: Tensor, dtype: torch.dtype) -> Tensor | None:
        assert plan.pullback is not None
        stage, pullback = plan.pullback.stage, plan.pullback

        # 1. What the kernel reads.
        sources: dict[str, object] = {name: self._kept[output] for name, output in plan.kept_slopes.items()}
        if plan.kept_values:
            sources |= dict(zip(stage.values, _parts_of(stage, self._kept[plan.kept_values])))
        sources |= {name: self._aligned(name) for name in pullback.reads if name not in sources}

        # 2. What it writes.
        targets, wide = {}, None
        if plan.wants_value and len(stage.values) > 1:
            wide = grad.new_empty(self._outline.sums_shape, dtype=dtype)
            targets = {
                name: Target(grad.shape, dtype, part) for name, part in zip(stage.values, _parts_of(stage, wide))
            }
        elif plan.wants_value:
            targets = {stage.values[0]: Target(grad.shape, dtype)}
        targets |= {name: self._target(name, grad) for name in plan.wanted}

        gradients = pullback(self._run, grad, sources, targets)
        for name in plan.wanted:
            self._note(name, self._with_its_shape(name, gradients[name], grad))
        return gradients.get(stage.values[0]) if wide is None else wide

    def _with_its_shape(self, name: str, gradient: Tensor, grad: Tensor) -> Tensor:
        array = self._items[name]
        if not isinstance(array, PerGroup):
            return gradient.view(array.shape) if name in self._aligned_shapes else gradient
        own: Tensor = array.array
        if grad.dim() == 3:
            return gradient.view(own.shape)
        groups, rows, columns = self._aligned_shapes[name]
        if rows != 1:
            raise SpecError(f"{name} has a value for each group and each row, which gets no gradient; detach it.")
        sums = grad.new_empty((groups, gradient.shape[1]), dtype=torch.float32)
        self._run(_sum_by_group, gradient, self._items["offsets"], sums)
        return copy_into(self._run, sums, own.new_empty((groups, columns))).view(own.shape)


def _refuse_dead_ends(plans: Sequence[StepPlan], grads: Mapping[str, Tensor]) -> None:
    followed = {plan.step.to for plan in plans if isinstance(plan.step, ep.StoreOp) or is_summing(plan.step)}
    for name in grads:
        if argument_of(name) not in (*followed, "out"):
            raise SpecError(
                f"a gradient has reached {name}, but only StoreOp and ReduceOp('sum') with no block pass one on; "
                "detach that output."
            )
