"""The expressions that the host evaluates before a launch."""

from collections.abc import Iterator, Mapping

from pytile.core.errors import SpecError
from pytile.core.evaluation import evaluate
from pytile.core.index import Index, Var, variables
from pytile.ir.program import Program
from pytile.ir.values import TensorMap


def launch_expressions(program: Program) -> Iterator[tuple[str, Index]]:
    """Those of the grids and the tensor maps, each with what it is part of."""
    for launch in program.launches:
        for size in launch.grid:
            yield f"the grid of {launch.name}", size
        for parameter in launch.parameters:
            if isinstance(parameter, TensorMap):
                for size in (*parameter.lengths, *parameter.strides):
                    yield f"a bulk copy's view of {parameter.tensor.name}", size


def host_value(what: str, expression: Index, values: Mapping[Var, int]) -> int:
    try:
        return int(evaluate(expression, values))
    except ZeroDivisionError:
        named = " and ".join(sorted(f"{variable.name} is {values[variable]}" for variable in variables(expression)))
        raise SpecError(
            f"{what} divides by zero: it has {expression}, where {named}. Pass other arguments, or divide by "
            "lang.maximum(divisor, 1)."
        ) from None
    except OverflowError as error:
        raise SpecError(f"{what} cannot be computed: {error}. Divide before you multiply.") from None
