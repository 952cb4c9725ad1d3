"""What the host does for a call. It is evaluated for the simulator, and printed as Python and as C++."""

from collections.abc import Iterator, Mapping

import attrs

from pytile.core.errors import SpecError
from pytile.core.evaluation import evaluate, may_pass_64_bits, parts_of
from pytile.core.index import Call, Index, Var, bounds, ceil_div, variables
from pytile.ir.program import Launch, Limit, Program
from pytile.ir.values import Tensor, TensorMap

_WORKSPACE_ALIGNMENT = 256  # bytes


@attrs.frozen(eq=False)
class HostWork:
    """In order: compute what may fail, keep the limits, lay out the workspace, and queue each launch."""

    fallible: tuple[tuple[str, Index], ...]  # the launches' sizes that may divide by zero, each with what it is part of
    limits: tuple[Limit, ...]  # those that some call could pass
    workspace_starts: Mapping[Tensor, Index]  # bytes
    workspace_bytes: Index
    launches: tuple[Launch, ...]


def host_work(program: Program) -> HostWork:
    starts: dict[Tensor, Index] = {}
    total: Index = 0
    for space in program.workspaces:
        starts[space.tensor] = total
        nbytes = space.elements * space.tensor.dtype.itemsize
        total = total + ceil_div(nbytes, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
    fallible = tuple((what, size) for what, size in _launch_sizes(program) if _may_fail(size))
    limits = tuple(limit for limit in program.limits if bounds(limit.value)[1] > limit.most or _may_fail(limit.value))
    return HostWork(fallible, limits, starts, total, program.launches)


def _launch_sizes(program: Program) -> Iterator[tuple[str, Index]]:
    for launch in program.launches:
        for size in launch.grid:
            yield f"the grid of {launch.name}", size
        for parameter in launch.parameters:
            if isinstance(parameter, TensorMap):
                for size in (*parameter.lengths, *parameter.strides):
                    yield f"a bulk copy's view of {parameter.tensor.name}", size


def _may_fail(x: Index) -> bool:
    for part in parts_of(x):
        if may_pass_64_bits(part):
            return True
        if isinstance(part, Call) and part.name in ("//", "%"):
            least, most = bounds(part.args[1])
            if least <= 0 <= most:
                return True
    return False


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
