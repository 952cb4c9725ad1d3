"""The ops. Each is executed by all the active threads of a role, and stands for a whole tile's worth of work."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import attrs
import numpy as np

from pytile.core.index import Index, Var
from pytile.core.origin import Origin
from pytile.ir.steps import Step
from pytile.ir.values import (
    Access,
    Bounds,
    LdsBuffer,
    MatrixDescriptor,
    Mbarrier,
    Node,
    Register,
    Tensor,
    TensorMap,
)
from pytile.layout.distribution import TileDistribution
from pytile.targets.matrix import MatrixInstruction

Place = TypeVar("Place", Index, np.ndarray)


@attrs.frozen(eq=False)
class Op(Node):
    origin: Origin = attrs.field(kw_only=True, default=Origin("", 0))


@attrs.frozen(eq=False)
class Block(Op):
    """An op with a scope of its own."""

    body: tuple[Op, ...] = attrs.field(kw_only=True, default=())


# ---- Indices and control ----


@attrs.frozen(eq=False)
class Let(Op):
    variable: Var
    value: Index
    mutable: bool = False
    promised: bool = False  # the author says that the value lies in the variable's range; the host or simulator checks


@attrs.frozen(eq=False)
class Assign(Op):
    """Expressions never name a mutable variable, only a `Let` that copied it."""

    variable: Var
    value: Index


@attrs.frozen(eq=False)
class ReadIndex(Op):
    """Makes an index of a register's one int32, or, if it has more, an array for `index.element` to pick from."""

    variable: Var
    source: Register
    uniform: bool = False  # the lanes of a warp are known to agree
    scalar: bool = False  # so the first lane's value is taken, which keeps loops and addresses off the vector unit
    typical: "Index | None" = None  # what an estimate of the speed should take it to be


@attrs.frozen(eq=False)
class Choose(Op):
    """Makes `tensor` the one of its `among` that `index` numbers. All threads must agree."""

    tensor: Tensor
    index: Index


@attrs.frozen(eq=False)
class For(Block):
    variable: Var
    start: Index
    stop: Index
    step: Index


@attrs.frozen(eq=False)
class If(Block):
    condition: Index
    stays_branch: bool = False  # the compiler may not run the body regardless, and select
    follows_exit: bool = False  # the threads that skip it have left the kernel


@attrs.frozen(eq=False)
class While(For):
    """A loop whose last op is an `If`. A thread also leaves it in the round in which it skips that branch.

    So what holds on every path through a `For` with this body holds here too.
    """

    @property
    def branch(self) -> If:
        last = self.body[-1]
        assert isinstance(last, If)
        return last


@attrs.frozen(eq=False)
class Exit(Op):
    """The threads for which the condition holds do nothing more. A pass turns this into branches."""

    condition: Index


@attrs.frozen(eq=False)
class Roles(Block):
    """Its body is `Role`s, which run side by side."""


@attrs.frozen(eq=False)
class Role(Block):
    """`copies` teams of `warps` warps, from the enclosing role's warp `first` on, each run the body."""

    name: str
    first: int
    warps: int
    copies: int
    copy: Var
    registers: int | None
    raises_registers: bool = False  # `registers` are more than the launch starts with, so others must give theirs up


# ---- Registers ----


@attrs.frozen(eq=False)
class Declare(Op):
    register: Register


@attrs.frozen(eq=False)
class Compute(Op):
    """Runs the steps for each value of the slot variable. `temporaries` are registers that live only here."""

    count: int
    steps: tuple[Step, ...]
    temporaries: tuple[Register, ...] = ()


@attrs.frozen(eq=False)
class Shuffle(Op):
    """Each lane reads the register of the lane whose number differs from its own in the bits of `lane_xor`."""

    result: Register
    source: Register
    lane_xor: int


@attrs.frozen(eq=False)
class Move(Block):
    """Its body brings coordinates from other threads. A pass keeps the body, or has each thread compute its own.

    The element for a slot of `result` is in `source`, in the warp, lane and slot that `holder` has for those variables.
    """

    result: Register
    source: Register
    holder: tuple[tuple[Var, Index], ...]


@attrs.frozen(eq=False)
class TradeInQuads(Op):
    """Each four lanes transpose 4 x 4 words of 16-bit elements: the even words of each run, and then the odd ones."""

    RUN: ClassVar[int] = 16  # slots

    result: Register
    source: Register

    @classmethod
    def source_of(cls, lane: Place, slot: Place) -> tuple[Place, Place]:
        """The lane and the slot from which these are filled."""
        is_odd, word, half = slot // 8 % 2, slot // 2 % 4, slot % 2
        return lane // 4 * 4 + word, slot // cls.RUN * cls.RUN + 4 * (lane % 4) + 2 * is_odd + half


# ---- Memory ----


@attrs.frozen(eq=False)
class Load(Op):
    """Masked elements read as zero."""

    register: Register
    access: Access
    streaming: bool = False  # the data is read once, so the caches should evict it first


@attrs.frozen(eq=False)
class Store(Op):
    register: Register
    access: Access
    combine: str = "set"  # or "atomic_add", or "atomic_max"
    # For the simulator: threads that hold copies here must agree.
    holders: TileDistribution | None = attrs.field(kw_only=True, default=None)


@attrs.frozen(eq=False)
class Atomic(Store):
    """Any of the `ATOMICS`, in global memory or in LDS. `old` gets what each element held, or zero if it is masked."""

    old: Register | None = None
    order: str = "relaxed"  # one of `ORDERS`

    @property
    def acquires(self) -> bool:
        return self.order in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.order in ("release", "acq_rel")


ATOMICS = tuple(f"atomic_{name}" for name in ("add", "max", "min", "exchange", "and", "or", "xor"))
ORDERS = ("relaxed", "acquire", "release", "acq_rel")


@attrs.frozen(eq=False)
class AsyncCopy(Op):
    """Global memory straight to LDS, in the queue "copy". Masked elements become zeros."""

    destination: Access
    source: Access
    # Where the instruction takes one LDS offset for the warp, lane l's vector lands l vectors after this one.
    warp_destination: "Index | None" = None


@attrs.frozen(eq=False)
class BulkLoad(Op):
    """TMA copies a box to byte `address` of the buffer, in each of the first `multicast` blocks of the cluster.

    For an im2col map, the coordinates are the first pixel's, followed by the tap that is added to every pixel.
    """

    buffer: LdsBuffer
    address: Index
    map: TensorMap
    coordinates: tuple[Index, ...]
    barrier: Mbarrier
    multicast: int = 1
    streaming: bool = False  # the data is read once, so L2 should evict it first
    bounds: Bounds | None = attrs.field(kw_only=True, default=None)  # of the window on LDS


@attrs.frozen(eq=False)
class BulkStore(Op):
    """TMA copies a box out of LDS, in the queue "bulk"."""

    buffer: LdsBuffer
    address: Index
    map: TensorMap
    coordinates: tuple[Index, ...]
    combine: str = "set"  # or "atomic_add"
    bounds: Bounds | None = attrs.field(kw_only=True, default=None)  # of the window on LDS


# ---- Matrix instructions ----


@attrs.frozen(eq=False)
class Mma(Op):
    """Slots hold the instruction's fragments in row-major order: a [m, k], b [n, k] and the accumulator [m, n].

    A "microscaled" instruction takes the bytes of its operands' codes, and `exponents` in e8m0: for each fragment of
    a, and of b, one slot.
    """

    accumulator: Register
    a: Register
    b: Register
    instruction: MatrixInstruction
    repeats: tuple[int, int, int]  # along m, n and k
    exponents: tuple[Register, ...] = ()


@attrs.frozen(eq=False)
class AddProducts(Op):
    """`accumulator += a * b` in fp32, slot by slot. AMD takes two slots at a time, and does not put it off."""

    accumulator: Register
    a: Register
    b: Register


@attrs.frozen(eq=False)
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


@attrs.frozen(eq=False)
class Barrier(Op):
    scope: str  # "warp", "role" or "cluster"
    orders_global: bool = False  # its threads' accesses to global memory, as well as those to LDS
    # For the scope "role", the hardware's barrier: 0 is the whole block's, and a team of one warp needs none.
    number: "Index | None" = 0
    is_staggered: bool = False  # it stands between two `Stagger`s, so the halves of the block are at different ones


@attrs.frozen(eq=False)
class Stagger(Op):
    """A barrier for half of the block's warps. The second half falls behind by it, and the first half waits by it."""

    starts: bool


@attrs.frozen(eq=False)
class Fence(Op):
    """ "proxy" orders LDS accesses before TMA and wgmma; "wgmma" orders register accesses before wgmma."""

    kind: str
    # A ring's full and empty barriers, if the fence is wanted only where TMA refills its stages. A pass settles that.
    ring: tuple[LdsBuffer, LdsBuffer] | None = None
    refreshed: Register | None = None  # which is first rewritten with its own value; see passes/held_operands.py


@attrs.frozen(eq=False)
class Commit(Op):
    """Closes a group of the queue's asynchronous operations."""

    queue: str


@attrs.frozen(eq=False)
class WaitGroups(Op):
    """Waits for all but the newest `pending` groups. `registers` are those that become usable."""

    queue: str
    pending: int
    registers: tuple[Register, ...] = ()
    # Where the hardware has no groups, so many of the warp's newest copy instructions may stay in flight.
    instructions: int | None = None


@attrs.frozen(eq=False)
class InitBarriers(Op):
    buffer: LdsBuffer
    arrivals: int


@attrs.frozen(eq=False)
class RetireBarriers(Op):
    """After it the buffer holds no mbarriers, and may be initialised again."""

    buffer: LdsBuffer


@attrs.frozen(eq=False)
class Arrive(Op):
    """Each active thread arrives once, in its own block or in `block` of the cluster."""

    barrier: Mbarrier
    expect_bytes: int = 0
    block: "Index | None" = None


@attrs.frozen(eq=False)
class WaitPhase(Op):
    """Waits until the barrier's newest complete phase has this parity. A fresh barrier passes parity 1."""

    barrier: Mbarrier
    parity: Index


# ---- Without effect on results ----


@attrs.frozen(eq=False)
class Hint(Op):
    """Advice for AMD's schedulers. Its "s_barrier" only keeps waves in step, and orders no memory."""

    name: str
    calls: tuple[tuple[int, ...], ...]


@attrs.frozen(eq=False)
class Pin(Op):
    """Here each `run` of the accumulator's slots is in CDNA's accumulation registers. See passes/accumulators.py."""

    accumulator: Register
    run: int


@attrs.frozen(eq=False)
class ComputeNow(Op):
    """AMD's compiler must have computed the register by here."""

    register: Register


@attrs.frozen(eq=False)
class Comment(Op):
    text: str


@attrs.frozen(eq=False)
class Probe(Op):
    """A snapshot for the simulator: the register's elements belong where `access` points."""

    label: str
    register: Register
    access: Access


@attrs.frozen(eq=False)
class Debug(Op):
    """The simulator calls `function` with whole tiles (a register and its distribution) and indices."""

    function: Callable[..., object]
    values: "tuple[Index | tuple[Register, TileDistribution | None], ...]"


# Those that the passes leave, which the simulator and the code generator take.
OPS = tuple(
    op
    for op in list(globals().values())
    if isinstance(op, type) and issubclass(op, Op) and op not in (Op, Block, Exit, Move)
)
