"""The ops. Each is executed by all the active threads of a role, and stands for a whole tile's worth of work."""

from collections.abc import Callable
from typing import Any

import attrs

from pytile.core.index import Index, Var
from pytile.core.origin import Origin
from pytile.ir.values import (
    Access,
    LdsBuffer,
    MatrixDescriptor,
    Mbarrier,
    Node,
    Operand,
    Register,
    Slot,
    TensorMap,
    record,
)
from pytile.layout.distribution import TileDistribution
from pytile.targets.matrix import MatrixInstruction

# What a `Step` can compute. Operands share one type, except for a select's condition.
FUNCTIONS = (
    *("copy", "cast", "truncate", "select"),
    *("add", "sub", "mul", "div", "floordiv", "mod", "neg", "abs", "max", "min"),
    *("lt", "le", "eq", "ne", "and", "or", "xor", "not"),
    *("exp2", "log2", "sqrt", "reciprocal", "floor", "rint"),
)


@record
class Op(Node):
    origin: Origin = attrs.field(kw_only=True, default=Origin("", 0))


@record
class Block(Op):
    """An op with a scope of its own."""

    body: tuple[Op, ...] = attrs.field(kw_only=True, default=())


# ---- Indices and control ----


@record
class Let(Op):
    variable: Var
    value: Index
    mutable: bool = False


@record
class Assign(Op):
    """Expressions never name a mutable variable, only a `Let` that copied it."""

    variable: Var
    value: Index


@record
class ReadIndex(Op):
    """Makes an index of an int32 in a register."""

    variable: Var
    source: Slot


@record
class For(Block):
    variable: Var
    start: Index
    stop: Index
    step: Index


@record
class If(Block):
    condition: Index


@record
class Roles(Block):
    """Its body is `Role`s, which run side by side."""


@record
class Role(Block):
    """`copies` teams of `warps` warps, from the enclosing role's warp `first` on, each run the body."""

    name: str
    first: int
    warps: int
    copies: int
    copy: Var
    registers: int | None


# ---- Registers ----


@record
class Declare(Op):
    register: Register


@record
class Step(Node):
    result: Slot
    function: str
    operands: tuple[Operand, ...]
    origin: Origin


@record
class Compute(Op):
    """Runs the steps for each value of the slot variable. `temporaries` are registers that live only here."""

    count: int
    steps: tuple[Step, ...]
    temporaries: tuple[Register, ...] = ()


@record
class Shuffle(Op):
    """Each lane reads the register of the lane whose number differs from its own in the bits of `lane_xor`."""

    result: Register
    source: Register
    lane_xor: int


# ---- Memory ----


@record
class Load(Op):
    """Masked elements read as zero."""

    register: Register
    access: Access


@record
class Store(Op):
    register: Register
    access: Access
    combine: str = "set"  # or "atomic_add", or "atomic_max"


@record
class AsyncCopy(Op):
    """Global memory straight to LDS, in the queue "copy". Masked elements become zeros."""

    destination: Access
    source: Access


@record
class BulkLoad(Op):
    """TMA copies a box to byte `address` of the buffer, in each of the first `multicast` blocks of the cluster."""

    buffer: LdsBuffer
    address: Index
    map: TensorMap
    coordinates: tuple[Index, ...]
    barrier: Mbarrier
    multicast: int = 1
    streaming: bool = False  # the data is read once, so L2 should evict it first


@record
class BulkStore(Op):
    """TMA copies a box out of LDS, in the queue "bulk"."""

    buffer: LdsBuffer
    address: Index
    map: TensorMap
    coordinates: tuple[Index, ...]


# ---- Matrix instructions ----


@record
class Mma(Op):
    """Slots hold the instruction's fragments in row-major order: a [m, k], b [n, k] and the accumulator [m, n]."""

    accumulator: Register
    a: Register
    b: Register
    instruction: MatrixInstruction
    repeats: tuple[int, int, int]  # along m, n and k


@record
class Wgmma(Op):
    """`bands` x `depth` instructions of 64 x `n`, in the queue "wgmma".

    `a` is in [band, depth] order, in LDS or in a register. Without `accumulate`, the sum starts from zero.
    """

    accumulator: Register
    a: MatrixDescriptor | Register
    b: MatrixDescriptor
    n: int
    bands: int
    depth: int
    accumulate: Index


# ---- Synchronisation ----


@record
class Barrier(Op):
    scope: str  # "warp", "role" or "cluster"


@record
class Fence(Op):
    """ "proxy" orders LDS writes before TMA and wgmma; "wgmma" orders register accesses before wgmma."""

    kind: str


@record
class Commit(Op):
    """Closes a group of the queue's asynchronous operations."""

    queue: str


@record
class WaitGroups(Op):
    """Waits for all but the newest `pending` groups. `registers` are those that become usable."""

    queue: str
    pending: int
    registers: tuple[Register, ...] = ()


@record
class InitBarriers(Op):
    buffer: LdsBuffer
    arrivals: int


@record
class Arrive(Op):
    """Each active thread arrives once, in its own block or in `block` of the cluster."""

    barrier: Mbarrier
    expect_bytes: int = 0
    block: "Index | None" = None


@record
class WaitPhase(Op):
    """Waits until the barrier's newest complete phase has this parity. A fresh barrier passes parity 1."""

    barrier: Mbarrier
    parity: Index


# ---- Without effect on results ----


@record
class Hint(Op):
    """Advice for AMD's instruction scheduler: "sched_barrier", "sched_group_barrier" or "s_setprio"."""

    name: str
    calls: tuple[tuple[int, ...], ...]


@record
class Comment(Op):
    text: str


@record
class Probe(Op):
    """A snapshot for the simulator: the register's elements belong where `access` points."""

    label: str
    register: Register
    access: Access


@record
class Debug(Op):
    """The simulator calls `function` with whole tiles (a register and its distribution) and indices."""

    function: Callable[..., Any]
    values: "tuple[Index | tuple[Register, TileDistribution | None], ...]"


OPS = tuple(
    op for op in list(globals().values()) if isinstance(op, type) and issubclass(op, Op) and op not in (Op, Block)
)
