"""Arithmetic on registers, and looking at them."""

import functools
from collections.abc import Callable

import numpy as np

from pytile.core import bits
from pytile.core.dtypes import E2M1, convert, rounded_to_tf32
from pytile.core.evaluation import checked_evaluator, evaluate, evaluator
from pytile.core.index import Evaluated, Index
from pytile.ir import ops
from pytile.ir.steps import AssemblyStep, Step, apply_meaning
from pytile.ir.values import Constant, Operand, Register, Scalar, Slot
from pytile.layout.distribution import TileDistribution
from pytile.sim.execute.convergence import require_whole_warps
from pytile.sim.machine import Action, Machine
from pytile.sim.threads import Threads


def _flushed(x: np.ndarray) -> np.ndarray:
    """The hardware's fast instructions, which are for fp32, take subnormals as zero."""
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x) if x.dtype == np.float32 else x


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "copy": lambda x: x,
    "settle": lambda x: x,
    "from_index": lambda x: x,
    "select": np.where,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "max": np.maximum,
    "min": np.minimum,
    "fmax": np.fmax,
    "max_of_many": lambda *numbers: functools.reduce(np.maximum, numbers),
    "min_of_many": lambda *numbers: functools.reduce(np.minimum, numbers),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": bits.shift_left,
    "shift_right": bits.shift_right,
    "mul_hi": bits.mul_hi,
    "random": bits.random,
    "sin": lambda x: np.sin(x, dtype=np.float64).astype(x.dtype),
    "cos": lambda x: np.cos(x, dtype=np.float64).astype(x.dtype),
    "log2": np.log2,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "rint": np.rint,
    "round_to_tf32": rounded_to_tf32,
    "pow": bits.power,
    "exp2": lambda x: _flushed(np.exp2(x)),
    "reciprocal": lambda x: _flushed(1 / _flushed(x)),
}


def _low_bits(index: Evaluated) -> Evaluated:
    return index % 2**32 if isinstance(index, int) else index


def slots_of(operand: Slot, machine: Machine) -> np.ndarray:
    return np.reshape(evaluate(operand.index, machine.values), -1)


def reader(operand: Operand, step: Step, machine: Machine) -> Callable[[Threads], np.ndarray]:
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
    index = evaluator(operand)
    return lambda threads: np.atleast_2d(_low_bits(index(threads.values))).astype(np.int32)


# These depend on the result's type.
CONVERSIONS: dict[str, Callable[..., np.ndarray]] = {
    "cast": lambda dtype, x: convert(x, dtype),
    "truncate": lambda dtype, x: convert(x, dtype, "truncate"),
    "bitcast": lambda dtype, x: bits.from_bits(bits.to_bits(x), dtype),
    "unpack": lambda dtype, x, position: bits.unpack(x, position, dtype),
    "unpack_float4": lambda dtype, x, position: convert(bits.unpack(x, position, E2M1), dtype),
    "pack": lambda dtype, *parts: bits.pack(parts, dtype),
}


def _function(step: Step) -> Callable[..., np.ndarray]:
    dtype = step.result.register.dtype
    if isinstance(step, AssemblyStep):
        return lambda *operands: apply_meaning(step.meaning, operands, dtype, step.origin)
    if step.function in CONVERSIONS:
        return functools.partial(CONVERSIONS[step.function], dtype)
    return FUNCTIONS[step.function]


def compute(op: ops.Compute, machine: Machine) -> Action:
    steps = [(step, _function(step), [reader(x, step, machine) for x in step.operands]) for step in op.steps]

    def run(threads: Threads) -> None:
        shape = (threads.size, op.count)
        for step, function, readers in steps:
            result = function(*[read(threads) for read in readers])
            if result.shape != shape:
                result = np.broadcast_to(result, shape)
            threads.write(step.result.register, result, step.origin)
        for register in op.temporaries:
            threads.declare(register)

    return run


def declare(op: ops.Declare, machine: Machine) -> Action:
    return lambda threads: threads.declare(op.register)


def shuffle(op: ops.Shuffle, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        require_whole_warps(threads, op, "an exchange between lanes")
        partners = np.arange(threads.size) ^ op.lane_xor
        threads.write(op.result, threads.read(op.source, op.origin)[partners], op.origin)

    return run


def traded(values: np.ndarray) -> np.ndarray:
    """What `TradeInQuads` makes of a table by thread and slot."""
    threads, slots = np.arange(len(values))[:, None], np.arange(values.shape[1])
    return values[ops.TradeInQuads.source_of(threads, slots)]


def trade_in_quads(op: ops.TradeInQuads, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        require_whole_warps(threads, op, "an exchange between lanes")
        threads.write(op.result, traded(threads.read(op.source, op.origin)), op.origin)

    return run


def debug(op: ops.Debug, machine: Machine) -> Action:
    def argument(threads: Threads, value: Index | tuple[Register, TileDistribution | None]) -> Evaluated | np.generic:
        """As the user's function is to see it."""
        active = threads.active.mask
        if not isinstance(value, tuple):
            index = evaluate(value, threads.values)
            return index[active, 0] if isinstance(index, np.ndarray) else int(index)
        register, distribution = value
        held = threads.peek(register, op.origin)[active]
        if distribution is None:
            return held[0, 0]
        coordinates = distribution.table().reshape(threads.size, register.slots, -1)[active]
        tile = np.zeros(distribution.lengths, register.dtype)
        tile[tuple(np.moveaxis(coordinates, -1, 0))] = held
        return tile

    def run(threads: Threads) -> None:
        op.function(*(argument(threads, value) for value in op.values))

    return run
