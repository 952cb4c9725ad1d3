"""Arithmetic on registers, and looking at them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pytile.core.dtypes import convert
from pytile.core.errors import DeadlockError
from pytile.core.evaluation import checked_evaluator, evaluate, evaluator
from pytile.core.index import Expr
from pytile.ir import ops
from pytile.ir.values import Constant, Operand, Scalar, Slot
from pytile.sim.machine import Action, Machine, executes
from pytile.sim.threads import Threads


def _flushed(x: np.ndarray) -> np.ndarray:
    """The hardware's fast instructions, which are for fp32, take subnormals as zero."""
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x) if x.dtype == np.float32 else x


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NumPy has no negative powers of integers. As in PyTorch, they are rounded towards 0."""
    if x.dtype.kind == "f":
        return np.asarray(np.power(x, y))
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.power(x, y & 1) * (np.abs(x) == 1))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "from_index": lambda x: x,
    "select": np.where,
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": _power},
    **{"max": np.maximum, "min": np.minimum, "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"log2": np.log2, "sqrt": np.sqrt, "floor": np.floor, "rint": np.rint},
    "exp2": lambda x: _flushed(np.exp2(x)),
    "reciprocal": lambda x: _flushed(1 / _flushed(x)),
}


def _low_bits(index: int | np.ndarray) -> int | np.ndarray:
    return index % 2**32 if isinstance(index, int) else index


def slots_of(operand: Slot, machine: Machine) -> np.ndarray:
    return np.reshape(evaluate(operand.index, machine.values), -1)


def reader(operand: Operand, step: ops.Step, machine: Machine) -> Callable[[Threads], np.ndarray]:
    if isinstance(operand, Constant | Scalar):
        number = operand.value if isinstance(operand, Constant) else machine.scalars[operand.name]
        constant = np.full((1, 1), number).astype(operand.dtype)
        return lambda threads: constant
    if isinstance(operand, Slot):
        slots = slots_of(operand, machine)
        in_a_row = (np.diff(slots) == 1).all()
        columns = slice(slots[0], slots[-1] + 1) if in_a_row else slots
        return lambda threads: threads.read(operand.register, step.origin)[:, columns]
    if step.function == "from_index":
        whole = checked_evaluator(operand)
        return lambda threads: np.atleast_2d(whole(threads.values)).astype(step.result.register.dtype)
    compute = evaluator(operand)
    return lambda threads: np.atleast_2d(_low_bits(compute(threads.values))).astype(np.int32)


def _function(step: ops.Step) -> Callable[..., Any]:
    if step.function in ("cast", "truncate"):
        rounding = "truncate" if step.function == "truncate" else "nearest_even"
        return lambda x: convert(x, step.result.register.dtype, rounding)
    return FUNCTIONS[step.function]


@executes(ops.Compute)
def _compute(op: ops.Compute, machine: Machine) -> Action:
    steps = [(step, _function(step), [reader(x, step, machine) for x in step.operands]) for step in op.steps]

    def run(threads: Threads) -> None:
        shape = (threads.size, op.count)
        for step, function, readers in steps:
            result = function(*[read(threads) for read in readers])
            threads.write(
                step.result.register, result if result.shape == shape else np.broadcast_to(result, shape), step.origin
            )
        for register in op.temporaries:
            threads.declare(register)

    return run


@executes(ops.Declare)
def _declare(op: ops.Declare, machine: Machine) -> Action:
    return lambda threads: threads.declare(op.register)


def require_whole_warps(threads: Threads, op: ops.Op, what: str) -> None:
    if not threads.active.whole_warps:
        raise DeadlockError(
            f"{op.origin}: {what} needs every lane of a warp, and {threads.who()} runs it without some of the others; "
            "move it out of the branch, or branch on whole warps."
        )


@executes(ops.Shuffle)
def _shuffle(op: ops.Shuffle, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        require_whole_warps(threads, op, "an exchange between lanes")
        threads.write(op.result, threads.read(op.source, op.origin)[np.arange(threads.size) ^ op.lane_xor], op.origin)

    return run


@executes(ops.Debug)
def _debug(op: ops.Debug, machine: Machine) -> Action:
    def logical(threads: Threads, value: Any) -> Any:
        if isinstance(value, Expr):
            index = evaluate(value, threads.values)
            return index[threads.active.mask, 0] if isinstance(index, np.ndarray) else int(index)
        register, distribution = value
        held = threads.peek(register, op.origin)[threads.active.mask]
        if distribution is None:
            return held[0, 0]
        where = distribution.table().reshape(threads.size, register.slots, -1)[threads.active.mask]
        tile = np.zeros(distribution.lengths, register.dtype)
        tile[tuple(np.moveaxis(where, -1, 0))] = held
        return tile

    def run(threads: Threads) -> None:
        op.function(*(logical(threads, value) for value in op.values))

    return run
