"""An epilogue as a list of steps, and what each must keep for the gradients that are wanted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

import attrs
import torch

from pytile import epilogue as ep
from pytile import lang
from pytile.core.dtypes import F32
from pytile.core.errors import SpecError
from pytile.torch.derived.pullbacks import Pullback
from pytile.torch.derived.slopes import keeping_slopes
from pytile.torch.derived.stages import Stage
from pytile.torch.derived.study import Findings, study_in_epilogue

# They move the value, and may round it.
_CARRYING = (ep.CastAndStoreToLdsOp, ep.LoadFromLdsOp, ep.MoveWindowsOp)
Step = Stage | ep.EpilogueOp


def _same(c: lang.Tile) -> lang.Tile:
    return c


def _stage(ops: Sequence[ep.EpilogueOp]) -> Stage:
    """Its values' names are none that a function could have for a parameter."""
    count = ops[0].parts if isinstance(ops[0], ep.NarrowingOp) else 1
    return Stage(tuple(ops), tuple(f"the value {part}" for part in range(count)))


def split_into_steps(chain: ep.EpilogueChainer) -> list[Step]:
    steps: list[Step] = []
    for op in chain.ops:
        is_value_op = any(op is other for other in chain.value_ops)
        if type(op) in (ep.RotaryOp, ep.ReduceOp, ep.QuantizeOp) or not is_value_op:
            steps.append(op)
        elif steps and isinstance(steps[-1], Stage) and not isinstance(op, ep.NarrowingOp):
            steps[-1] = _stage([*steps[-1].ops, op])
        else:
            steps.append(_stage([op]))
    return steps


def narrows(step: Step) -> bool:
    return isinstance(step, Stage) and len(step.values) > 1


def summed_stage(op: ep.ReduceOp) -> Stage:
    return _stage([ep.ElementwiseOp(op.fn or _same)])


class Situation(NamedTuple):
    """All that a plan depends on, beside the steps."""

    dtypes: tuple[tuple[str, lang.DType], ...]  # of each array and number, as a function gets it
    wrapped: tuple[str, ...]
    wanted: tuple[str, ...]
    wants_sums: bool  # the gradient of the sums, for an operand
    has_float_sums: bool
    kept_dtype: torch.dtype


@attrs.frozen
class StepPlan:
    step: Step
    wants_value: bool  # the gradient of what the step takes
    wanted: Sequence[str]  # among its arrays
    is_wide: bool  # it takes values from before a gate
    pullback: Pullback | None = None
    kept_values: str | None = None  # the further output that has what the step takes
    kept_slopes: Mapping[str, str] = attrs.Factory(dict)  # the one that has each slope

    @property
    def ops(self) -> list[ep.EpilogueOp]:
        """In the forward pass."""
        if self.pullback and self.kept_slopes:
            if isinstance(self.step, Stage):
                return keeping_slopes(self.step, self.kept_slopes, replaces_value=True)
            return [*keeping_slopes(self.pullback.stage, self.kept_slopes, replaces_value=False), self.step]
        own = list(self.step.ops) if isinstance(self.step, Stage) else [self.step]
        return [ep.StoreOp(to=self.kept_values), *own] if self.kept_values else own


def _study(stage: Stage, situation: Situation, names: Sequence[str]) -> tuple[dict[str, lang.DType], Findings]:
    given = dict(situation.dtypes)
    dtypes = {**dict.fromkeys(stage.values, F32), **{name: given[name] for name in stage.list_inputs(given)}}
    findings = study_in_epilogue(stage, dtypes, names, situation.has_float_sums)
    is_plain = not findings.needs_the_gemm and not any(name in situation.wrapped for name in findings.reads)
    return dtypes, findings._replace(needs_the_gemm=not is_plain)


def _plan_stage(plan: StepPlan, stage: Stage, situation: Situation, number: int) -> StepPlan:
    """The backward pass computes the slopes again if it can do so as the forward pass would. Else that keeps them."""
    dtypes, findings = _study(stage, situation, [*(stage.values if plan.wants_value else ()), *plan.wanted])
    reads_values = any(name in findings.reads for name in stage.values)
    rounding_matters = reads_values and not findings.is_smooth and situation.kept_dtype != torch.float32
    pullback = Pullback(stage, dtypes, findings, has_slopes=findings.needs_the_gemm or rounding_matters)
    if pullback.has_slopes:
        slopes = {name: f"slope of step {number} by {name}" for name in pullback.reads}
        return attrs.evolve(plan, pullback=pullback, kept_slopes=slopes)
    return attrs.evolve(plan, pullback=pullback, kept_values=f"values before step {number}" if reads_values else None)


def _refuse_unknown(step: ep.EpilogueOp) -> None:
    if type(step) in (*_CARRYING, ep.StoreOp, ep.RotaryOp, ep.ReduceOp):
        return
    advice = "quantize the result in a call of its own" if isinstance(step, ep.QuantizeOp) else "set its is_value_op"
    raise SpecError(f"pytile.torch.function cannot differentiate {step.chain_label}; {advice}, or use torch.no_grad().")


def plan_steps(steps: Sequence[Step], situation: Situation) -> list[StepPlan]:
    plans, wants_value, given = [], situation.wants_sums, dict(situation.dtypes)
    for number, step in enumerate(steps):
        stage = step if isinstance(step, Stage) else summed_stage(step) if is_summing(step) else None
        inputs = stage.list_inputs(given) if stage else [step.cos, step.sin] if isinstance(step, ep.RotaryOp) else []
        wanted = [name for name in inputs if name in situation.wanted]
        plan = StepPlan(step, wants_value, wanted, is_wide=any(map(narrows, steps[number:])))
        if not isinstance(step, Stage):
            _refuse_unknown(step)
        if stage and (wants_value or wanted):
            plan = _plan_stage(plan, stage, situation, number)
        elif wanted:
            plan = attrs.evolve(plan, kept_values=f"values before step {number}")
        plans.append(plan)
        wants_value = wants_value or (bool(wanted) and not isinstance(step, ep.ReduceOp))
    return plans


def is_summing(step: Step) -> TypeGuard[ep.ReduceOp]:
    """Whether it is a reduction that has a gradient."""
    return isinstance(step, ep.ReduceOp) and step.op == "sum" and step.block is None
