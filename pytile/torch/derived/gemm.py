"""The rule for the operators that are a product and an epilogue."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import pytile as pt
from pytile import epilogue as ep
from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.kernel.names import argument_of
from pytile.kernel.wrappers import Wrapper
from pytile.torch.derived.chains import Situation, StepPlan, narrows, plan_steps, split_into_steps
from pytile.torch.derived.copies import add, as_operand, copy_into, new_like
from pytile.torch.derived.elementwise import FunctionGradients
from pytile.torch.derived.epilogues import EpilogueGradients
from pytile.torch.derived.forms import by_item, shape_of, take_apart
from pytile.torch.derived.outlines import Outline, outline_of
from pytile.torch.derived.products import gradient_for
from pytile.torch.derived.pullbacks import type_in_kernel
from pytile.torch.derived.rule import Arguments, Made, Rule, Run, Wanted

_TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)


class Plan(NamedTuple):
    spec: pt.GemmOperator  # which also stores what is kept
    steps: Sequence[StepPlan]
    operands: Sequence[int]  # the positions of those for which the product's gradient is needed


class Prepared(NamedTuple):
    spec: pt.GemmOperator
    outputs: dict[str, Tensor]  # the further ones that the call asks for
    kept: dict[str, Tensor]


def _chain_of(spec: pt.GemmOperator) -> ep.EpilogueChainer:
    if isinstance(spec.epilogue, ep.EpilogueChainer):
        return spec.epilogue
    return ep.EpilogueChainer([] if spec.epilogue is None else [ep.ElementwiseOp(spec.epilogue)])


class GemmRule(Rule[pt.GemmOperator]):
    def __init__(self, spec: pt.GemmOperator) -> None:
        super().__init__(spec)
        self._chain = _chain_of(spec)
        self.keywords = self._chain.keywords()
        if updated := [name for name, keyword in self.keywords.items() if keyword.use == "update"]:
            raise SpecError(
                f"the epilogue combines with what {updated[0]} holds, which PyTorch could not record; store with "
                "'set', and pass the old values to a function, as in lambda c, old: c + old."
            )
        self.output_names = [name for name, each in self.keywords.items() if each.use == "output" and name != "out"]
        self.cast_names = spec.operand_names
        self._steps = split_into_steps(self._chain)
        self._product_gradient = gradient_for(spec)
        self._functions = [
            None if function is None else FunctionGradients(function, name)
            for function, name in zip(spec.operand_functions, spec.operand_names)
        ]
        self._known: dict[Hashable, tuple[Outline, Plan]] = {}
        self._plans: dict[Hashable, Plan] = {}

    # ---- Planning ----

    def _names_of_operand(self, position: int, items: Arguments) -> list[str]:
        function = self._functions[position]
        return function.list_arguments(items) if function else [self.spec.operand_names[position]]

    def _make_plan(self, outline: Outline, items: Arguments, wanted: Wanted) -> Plan:
        operands = tuple(at for at in (0, 1) if any(name in wanted for name in self._names_of_operand(at, items)))
        if operands and outline.operand_dtype not in _TRAINABLE:
            raise SpecError(
                f"{self.spec.operand_names[operands[0]]} needs a gradient, but the product is of "
                f"{outline.operand_dtype}, and only those of float32, float16 and bfloat16 have one; detach it."
            )
        for position in operands:
            if function := self._functions[position]:
                function.find_pullback(items, wanted)  # which refuses a function with no derivative
        inputs = {name: value for name, value in items.items() if argument_of(name) in self.keywords}
        situation = Situation(
            dtypes=tuple((name, type_in_kernel(value)) for name, value in inputs.items()),
            wrapped=tuple(name for name, value in inputs.items() if isinstance(value, Wrapper)),
            wanted=tuple(name for name in wanted if name in inputs),
            wants_sums=bool(operands),
            has_float_sums=outline.has_float_sums,
            kept_dtype=outline.kept_dtype,
        )
        if (situation, operands) not in self._plans:
            steps = plan_steps(self._steps, situation) if wanted else []
            keeps = any(step.kept_values or step.kept_slopes for step in steps)
            chain = ep.EpilogueChainer([op for step in steps for op in step.ops])
            spec = self.spec.replace(epilogue=chain) if keeps else self.spec
            self._plans[situation, operands] = Plan(spec, steps, operands)
        return self._plans[situation, operands]

    def _find_plan(self, arguments: Arguments, wanted: Wanted) -> tuple[Outline, Plan]:
        inputs = {name: value for name, value in arguments.items() if name not in ("out", *self.output_names)}
        forms, flat = take_apart(inputs)
        key = None
        if all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in flat.tensors):  # so no size is symbolic
            layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in flat.tensors]
            key = (forms, wanted, *layouts, *flat.integers)
            if known := self._known.get(key):
                return known
        outline = outline_of(self.spec, self._chain, inputs)
        found = outline, self._make_plan(outline, by_item(inputs), wanted)
        return found if key is None else remember(self._known, key, found)

    # ---- Forward ----

    def prepare(self, arguments: Arguments, wanted: Wanted) -> Prepared:
        outputs = {name: arguments[name] for name in self.output_names if name in arguments}
        if not wanted and not outputs:
            return Prepared(self.spec, {}, {})
        outline, plan = self._find_plan(arguments, wanted)
        like = _placed_tensor(arguments)
        for name, output in outputs.items():
            if output is True:
                outputs[name] = outline.new_output(like, self._chain, self.keywords[name])
        kept = {}
        for step in plan.steps:
            if step.kept_values:
                kept[step.kept_values] = outline.new_values(like, step.is_wide, outline.kept_dtype)
            for name in step.kept_slopes.values():
                kept[name] = outline.new_values(like, step.is_wide and not narrows(step.step), outline.kept_dtype)
        return Prepared(plan.spec, outputs, kept)

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        spec, outputs, kept = self.prepare(arguments, wanted)
        return Made({"out": run(spec, **{**arguments, **outputs, **kept}), **outputs}, kept)

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        items, (_, plan) = by_item(arguments), self._find_plan(arguments, wanted)
        # The second operand is mostly a weight, which costs nothing to keep, and whose gradient must lie as it does.
        read = {*self.spec.own_keyword_names, self.spec.operand_names[1]}
        for position in plan.operands:
            read.update(self._names_of_operand(1 - position, items))
            if self._functions[position]:
                read.update(self._names_of_operand(position, items))
        for step in plan.steps:
            if step.pullback and not step.pullback.has_slopes:
                read.update(step.pullback.reads)
            elif isinstance(step.step, ep.RotaryOp):
                read.update((step.step.cos, step.step.sin))
        return items.keys() - read

    # ---- Backward ----

    def _as_multiplied(self, run: Run, position: int, items: Arguments, like: Tensor) -> Tensor:
        """The operand as a plain tensor, after its function."""
        operand, function = items[self.spec.operand_names[position]], self._functions[position]
        if isinstance(operand, Tensor):
            return function.evaluate(run, items, new_like(operand, operand.shape, like.dtype)) if function else operand
        plain = like.new_empty(shape_of(operand))
        return function.evaluate(run, items, plain) if function else copy_into(run, operand, plain)

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        items, (outline, plan) = by_item(arguments), self._find_plan(arguments, wanted)
        epilogue = EpilogueGradients(run, items, kept, outline)
        grad, gradients = epilogue.pull_back(plan.steps, grads), epilogue.arrays
        if grad is None or not plan.operands:
            return gradients
        grad = as_operand(run, grad, outline.operand_dtype)
        for position in plan.operands:
            name, function = self.spec.operand_names[position], self._functions[position]
            own = items[name] if isinstance(items[name], Tensor) else grad.new_empty(()).expand(shape_of(items[name]))
            other = self._as_multiplied(run, 1 - position, items, grad)
            gradient = self._product_gradient(run, position, own, other, grad, arguments)
            found = function.pull_back(run, gradient, items, wanted) if function else {name: gradient}
            for array, its_gradient in found.items():
                gradients[array] = add(run, gradients.get(array), its_gradient)
        return gradients


def _placed_tensor(arguments: Arguments) -> Tensor:
    tensors = take_apart(arguments)[1].tensors
    return max(tensors, key=Tensor.dim)
