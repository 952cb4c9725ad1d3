"""Whether an epilogue means the same however the result is seen as matrices."""

from pytile import epilogue as ep
from pytile import lang
from pytile.core.errors import SpecError
from pytile.gemm.problem import GemmProblem
from pytile.lang.trace import ProgramTrace, kernel
from pytile.targets import Target

# Not their subclasses, nor any other op, as those have the windows and can learn anything from them.
ELEMENTWISE_OPS = (
    ep.ScaleScalarOp,
    ep.ScaleRowColOp,
    ep.CastAndStoreToLdsOp,
    ep.LoadFromLdsOp,
    ep.ElementwiseOp,
    ep.GatedOp,
    ep.StoreOp,
    ep.MoveWindowsOp,
)
_SLICE = (16, 16)


def is_elementwise(chain: ep.EpilogueChainer, problem: GemmProblem, target: Target) -> bool:
    """Only a trace shows what a function does, so this traces one slice, and throws that away."""
    if any(type(op) not in ELEMENTWISE_OPS for op in chain.ops):
        return False
    shape = _SLICE[0], _SLICE[1] * problem.column_parts
    try:
        with ProgramTrace(target, frozenset()).launch("trial", [1], 1):
            problem.run_epilogue(chain, lang.make_tile(shape, lang.arithmetic_type(problem.a.dtype), 0), (0, 0, 0))
            return not kernel().has_looked_around
    except SpecError:  # the real trace reports it, unless it was only about this slice
        return False
