"""The gradients of a function whose arguments are all at hand: `ops.Elementwise`'s, or that of a GEMM's operand."""

from collections.abc import Callable, Collection, Hashable, Mapping

import attrs
from torch import Tensor

from pytile import ops
from pytile.kernel.wrappers import Gathered
from pytile.lang import Tile
from pytile.ops.elementwise.operators import MapAndSum
from pytile.torch.derived.forms import by_item
from pytile.torch.derived.pullbacks import Pullback, Target, type_in_kernel
from pytile.torch.derived.rule import Arguments, Made, Rule, Run, Wanted
from pytile.torch.derived.stages import Stage, stage_of_function
from pytile.torch.derived.study import study


def target_of(argument: Tensor | Gathered) -> Target:
    array = argument.array if isinstance(argument, Gathered) else argument
    assert isinstance(array, Tensor)
    return Target(argument.shape, array.dtype)


@attrs.frozen(eq=False)
class _Evaluating:
    stage: Stage
    names: tuple[str, ...]

    def __call__(self, *tiles: Tile) -> list[Tile]:
        return [self.stage.evaluate(dict(zip(self.names, tiles)))]


class FunctionGradients:
    def __init__(self, function: Callable[..., object], first: str) -> None:
        """`first` is the argument that its first parameter takes."""
        self._stage = stage_of_function(function, first)
        self._pullbacks: dict[Hashable, Pullback] = {}
        self._evaluating: dict[tuple[str, ...], MapAndSum] = {}

    def list_arguments(self, items: Arguments) -> list[str]:
        return [*self._stage.values, *self._stage.list_inputs(items)]

    def evaluate(self, run: Run, items: Arguments, out: Tensor) -> Tensor:
        names = tuple(self.list_arguments(items))
        if names not in self._evaluating:
            self._evaluating[names] = MapAndSum(_Evaluating(self._stage, names))
        run(self._evaluating[names], [items[name] for name in names], [out])
        return out

    def find_pullback(self, items: Arguments, wanted: Wanted) -> Pullback:
        dtypes = {name: type_in_kernel(items[name]) for name in self.list_arguments(items)}
        own = tuple(name for name in wanted if name in dtypes)
        key = (*dtypes.items(), own)
        if key not in self._pullbacks:
            self._pullbacks[key] = Pullback(self._stage, dtypes, study(self._stage, dtypes, own), has_slopes=False)
        return self._pullbacks[key]

    def pull_back(self, run: Run, cotangent: Tensor, items: Arguments, wanted: Wanted) -> dict[str, Tensor]:
        targets = {name: target_of(items[name]) for name in self.list_arguments(items) if name in wanted}
        return self.find_pullback(items, wanted)(run, cotangent, items, targets)


class ElementwiseRule(Rule[ops.Elementwise]):
    def __init__(self, spec: ops.Elementwise) -> None:
        super().__init__(spec)
        self._gradients = FunctionGradients(spec.fn, spec.operand_names[0])

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        out = run(self.spec, **arguments)
        if wanted and out.is_floating_point():
            self._gradients.find_pullback(by_item(arguments), wanted)  # which refuses a function with no derivative
        return Made({"out": out}, {})

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        items = by_item(arguments)
        return items.keys() - self._gradients.find_pullback(items, wanted).reads

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        return self._gradients.pull_back(run, grads["out"], by_item(arguments), wanted)
