"""Records ops while a kernel's Python runs. The state belongs to the thread, and an exception leaves none behind."""

import contextlib
import math
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import ParamSpec, Protocol, TypeVar

import attrs
import numpy as np

from pytile.core.checks import is_int
from pytile.core.dtypes import DType, DTypeLike, element_type
from pytile.core.errors import SpecError
from pytile.core.index import INT32_MAX, Index, Var, as_index, bounds, ceil_div, variables
from pytile.core.origin import here, refuse
from pytile.ir import ops
from pytile.ir.program import Launch, Limit, Program, Workspace
from pytile.ir.values import LdsBuffer, Register, Tensor, TensorMap
from pytile.lang.doubts import Trial
from pytile.lang.misuse import explaining_misuse
from pytile.lang.view import TensorView, tensor_of
from pytile.layout.descriptor import make_naive_tensor_descriptor_packed
from pytile.layout.distribution import TileDistribution
from pytile.targets import Target

MAX_OPS = 20_000
T = TypeVar("T")
_Fields = ParamSpec("_Fields")
Grid = tuple[Index, Index, Index]


@attrs.define(eq=False)
class Scope:
    header: ops.Block | None  # None for the kernel itself
    body: list[ops.Op] = attrs.Factory(list)


class Slice(Protocol):
    """A part of a larger array, while a function that is written for the whole array works on it."""

    distribution: TileDistribution
    number: int

    @property
    def origin(self) -> tuple[Index, ...]: ...

    @property
    def whole_shape(self) -> tuple[Index, ...]: ...

    def require_whole(self, axes: Sequence[int], what: str, may_be_padded: bool = False) -> None: ...

    def without_padding(self, tile: T, fill: float) -> T: ...


@attrs.define(eq=False)
class KernelTrace:
    """One launch, while it is being traced."""

    target: Target
    grid: tuple[Index, ...]
    block_ids: tuple[Var, ...]
    block_warps: int
    cluster: int
    host_variables: frozenset[Var]
    limits: list[Limit]
    trial: Trial
    root: types.FrameType  # which opened the launch
    blocks_per_cu: int = 1
    pairs_blocks: bool = False  # see pairing.py
    scopes: list[Scope] = attrs.Factory(lambda: [Scope(None)])
    never_taken: list[ops.Op] = attrs.Factory(list)  # branches that are left out
    part: str = ""
    slice: Slice | None = None
    refuses_lookups: bool = False  # of tiles in sets and dicts, which would go by identity; see elementwise.py
    has_looked_around: bool = False  # a function has asked where its slice lies, or looked across elements
    divides_fast: bool = False  # inside lang.fast_division
    op_count: int = 0
    lds_top: int = 0
    lds_live: list[LdsBuffer] = attrs.Factory(list)
    lds_peak: list[LdsBuffer] = attrs.Factory(list)
    lds_advice: list[str] = attrs.Factory(list)  # sentences for the error, should the LDS not fit
    buffer_advice: dict[LdsBuffer, str] = attrs.Factory(dict)  # the same, should that buffer be among them
    tensor_maps: dict[tuple[Tensor, str], TensorMap] = attrs.Factory(dict)
    assigned: dict[object, object] = attrs.Factory(dict)  # for a tile, what its `assign` was last given
    scratch: dict[Hashable, TensorView] = attrs.Factory(dict)  # LDS for exchanges between threads
    # The distributions of the tiles that `split` has moved out of, by a part's distribution and the whole's shape.
    split_from: dict[tuple[TileDistribution, tuple[int, ...]], TileDistribution] = attrs.Factory(dict)
    scalars: set[Register] = attrs.Factory(set)  # of the tiles that have no axes; see holders.py
    fetched_scalars: dict[Register, np.ndarray] = attrs.Factory(dict)  # the signatures of atomics' old values
    truths: set[Register] = attrs.Factory(set)  # of integers that are made of masks and are 0 or 1, which `~` negates
    has_asked_for_warp: bool = False  # the kernel's author has, by lang.warp_id
    # For a stage of a pipelined loop, what makes the window that it is a copy of.
    stage_sources: dict[TensorView, Callable[[], object]] = attrs.Factory(dict)
    stage_buffers: set[LdsBuffer] = attrs.Factory(set)  # of pipelined loops, which order them before wgmma's reads
    operand_readers: list[tuple[DType, TileDistribution]] = attrs.Factory(list)  # for which those loops lay LDS out

    @property
    def roles(self) -> list[ops.Role]:
        return [scope.header for scope in self.scopes if isinstance(scope.header, ops.Role)]

    @property
    def warps(self) -> int:
        """Of the innermost role."""
        return self.roles[-1].warps if self.roles else self.block_warps

    @property
    def lds_bytes(self) -> int:
        return max((buffer.start + buffer.nbytes for buffer in self.lds_peak), default=0)


_kernel: ContextVar[KernelTrace | None] = ContextVar("pytile_kernel", default=None)
_in_reference: ContextVar[bool] = ContextVar("pytile_reference", default=False)


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def reference_mode() -> contextlib.AbstractContextManager[None]:
    """Inside it, tiles are whole float64 arrays and synchronisation does nothing."""
    return _setting(_in_reference, True)


def in_reference() -> bool:
    return _in_reference.get()


def is_tracing() -> bool:
    return _kernel.get() is not None and not in_reference()


def kernel() -> KernelTrace:
    trace = _kernel.get()
    if trace is None:
        refuse("this works only while a kernel is traced; call it from a kernel, a pipeline or an epilogue op.")
    return trace


def emit(kind: Callable[_Fields, ops.Op], *fields: _Fields.args, **named: _Fields.kwargs) -> None:
    """Records the op `kind(*fields, **named)`, at the author's line."""
    if in_reference():
        return
    trace = kernel()
    trace.op_count += 1
    if trace.op_count > MAX_OPS:
        refuse(f"the trace has passed {MAX_OPS} ops. A Python loop is unrolled; use `for i in lang.range(n):` instead.")
    named["origin"] = here(trace.part)
    trace.scopes[-1].body.append(kind(*fields, **named))


def open_scope(kind: Callable[_Fields, ops.Block], *fields: _Fields.args, **named: _Fields.kwargs) -> Scope:
    """Until `close_scope`, ops go into the body of the block `kind(*fields, **named)`."""
    trace = kernel()
    named["origin"] = here(trace.part)
    trace.scopes.append(Scope(kind(*fields, **named)))
    return trace.scopes[-1]


def close_scope(scope: Scope) -> ops.Block:
    _check_innermost(kernel(), scope)
    kernel().scopes.pop()
    assert scope.header is not None
    return attrs.evolve(scope.header, body=tuple(scope.body))


def _check_innermost(trace: KernelTrace, scope: Scope) -> None:
    if (header := trace.scopes[-1].header) is not None and trace.scopes[-1] is not scope:
        what = {ops.For: "loop", ops.While: "loop", ops.If: "branch", ops.Role: "role"}.get(type(header), "body")
        raise SpecError(
            f"{header.origin}: `break` or `return` left this run-time {what}, or an exception or an iterator that "
            "stops early did, and its body is traced only once. Skip the work with `with lang.when(condition):`, or "
            "shorten the range."
        )


def require(feature: str, what: str) -> None:
    if not kernel().target.has(feature):
        refuse(
            f"{what} needs the feature {feature!r}, which {kernel().target} lacks; ask lang.target().has({feature!r})."
        )


def workspace_view(name: str, dtype: DType, lengths: Sequence[Index], wide: bool = True) -> TensorView:
    return TensorView(Tensor(name, dtype, "workspace", 16, wide), make_naive_tensor_descriptor_packed(lengths))


class ProgramTrace:
    """What an operator's `trace_launches` builds: launches, which run in order, their workspaces, and limits on a call.

    Sizes here are *host expressions*: ints, or indices made from the arguments' sizes and integers alone.
    `target` is the GPU that is traced for.
    """

    def __init__(self, target: Target, host_variables: frozenset[Var], trial: Trial | None = None) -> None:
        self.target = target
        self._limits: list[Limit] = []
        self._read_late: set[tuple[str, str]] = set()  # (an input, an output that is written before it is read)
        self._host_variables = host_variables
        self._trial = trial or Trial()
        self._workspaces: list[Workspace] = []
        self._launches: list[Launch] = []

    def launch(
        self,
        name: str,
        grid: Sequence[Index],
        warps: int,
        cluster: int = 1,
        blocks_per_cu: int = 1,
        auxiliary: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """`with program.launch(...):` traces its body, which is written in `lang`, as one kernel.

        `grid` has one to three host expressions, and each block has `warps` warps. On Hopper, `cluster` blocks along
        the first axis run together. The compiler leaves registers for `blocks_per_cu` blocks on a compute unit. An
        `auxiliary` launch only prepares for another, or finishes its work; a plan describes the first that is not.
        """
        if not isinstance(name, str):
            refuse(f"a launch's name is {name!r}; give a string, which names the kernel in the source.")
        for field, count in {"warps": warps, "cluster": cluster, "blocks_per_cu": blocks_per_cu}.items():
            if not is_int(count) or count < 1:
                refuse(f"the launch {name} has {field}={count!r}; give a positive constant.")
        if not isinstance(auxiliary, bool):
            refuse(f"the launch {name} has auxiliary={auxiliary!r}; give True or False.")
        if not isinstance(grid, Sequence):
            refuse(f"the launch {name} has grid={grid!r}; give a tuple of one to three sizes, such as ({grid!r},).")
        name = _unlike({launch.name for launch in self._launches}, name, "_")  # they share one source file
        self._check_block(name, warps, cluster)
        return self._tracing(name, self._three_sizes(name, grid), int(warps), int(cluster), blocks_per_cu, auxiliary)

    def workspace(self, name: str, dtype: DTypeLike, lengths: Sequence[Index]) -> TensorView:
        """A row-major array in GPU memory that the launches of one call share. It starts with no values.

        `lengths` are host expressions. `name` is for the generated source and for errors.
        """
        if not isinstance(name, str):
            refuse(f"a workspace's name is {name!r}; give a string.")
        dtype = element_type(dtype, f"{here()}: the workspace {name}'s dtype")
        return add_workspace(self, name, dtype, lengths, wide=True)

    def require_at_most(self, value: Index, most: int, reason: str) -> None:
        """Refuses, before anything is launched, each call for which the host expression `value` passes `most`.

        `reason` is the error's text. Each `{}` in it is replaced by the value, and any other brace stays as it is.
        """
        value = self._host_expression(value, "the value of require_at_most")
        if not is_int(most):
            refuse(f"require_at_most has most={most!r}; give a constant int, or limit `value - most` to 0.")
        if not isinstance(reason, str):
            refuse(f"require_at_most has reason={reason!r}; give the error's text, with {{}} for the value.")
        texts = [text.replace("{", "{{").replace("}", "}}") for text in reason.split("{}")]
        self._limits.append(Limit(value, int(most), "{0}".join(texts)))

    def _workspace_name(self, name: str) -> str:
        """The simulator tells arrays apart by name, so it is neither an argument's nor an earlier workspace's."""
        taken = {space.tensor.name for space in self._workspaces}
        return _unlike(taken, f"workspace {name}", " ")

    def _host_expression(self, value: object, what: str) -> Index:
        index = as_index(value, what)
        if unknown := sorted(variable.name for variable in variables(index) - self._host_variables):
            refuse(
                f"{what} is {index}, which the host cannot compute, since only the kernel knows {', '.join(unknown)}. "
                "Make it from the arguments' sizes and integers."
            )
        return index

    def _require_length(self, workspace: str, value: object) -> None:
        length = self._host_expression(value, f"a length of the workspace {workspace}")
        least, most = bounds(length)
        if most < 0:
            refuse(f"the workspace {workspace} has the length {length}; give 0 or more.")
        if least < 0:
            self.require_at_most(-length, 0, f"the workspace {workspace} has the length -{{}}; give 0 or more.")

    def _check_block(self, name: str, warps: int, cluster: int) -> None:
        target = self.target
        threads = warps * target.warp_size
        if threads > target.max_threads:
            raise SpecError(
                f"{name}: {warps} warps are {threads} threads, and {target} allows {target.max_threads} in a block. "
                f"Use {target.max_threads // target.warp_size} warps or fewer."
            )
        if cluster > 1 and not target.has("tma"):
            raise SpecError(
                f"{name}: cluster={cluster} needs sm_90 or later, and the target is {target}; use cluster=1."
            )

    def _three_sizes(self, name: str, grid: Sequence[Index]) -> Grid:
        sizes = [as_index(size, "a grid size") for size in grid]
        if not 1 <= len(sizes) <= 3 or not all(variables(size) <= self._host_variables for size in sizes):
            raise SpecError(
                f"{name}: the grid is {tuple(grid)}; give one to three sizes, made from the arguments' sizes."
            )
        x, y, z, *_ = *sizes, 1, 1
        return x, y, z

    def _limit_grid(self, name: str, grid: Grid, warps: int, cluster: int) -> tuple[Var, ...]:
        """Requires a grid that the GPU can launch, and gives a block's position along each axis."""
        if cluster > 1:
            reason = f"{name}: clusters of {cluster} leave {{}} of the grid's blocks over; round the grid up."
            self.require_at_most(grid[0] % cluster, 0, reason)
        # AMD counts a grid in threads, with 32 bits.
        widest = INT32_MAX if self.target.vendor == "nvidia" else (2**32 - 1) // (warps * self.target.warp_size)
        block_ids = []
        for axis, size, most in zip("xyz", grid, (widest, 65535, 65535)):
            advice = "Split the problem" + ("." if axis == "x" else ", or use a 1-D grid (GemmTile1DPartitioner).")
            self.require_at_most(size, most, f"{name}: the grid has {{}} blocks along {axis}, over {most}. {advice}")
            self.require_at_most(-size, 0, f"{name}: the grid has -{{}} blocks along {axis}; give 0 or more.")
            most_blocks = max(1, min(most, bounds(size)[1]))
            block_ids.append(Var(f"block_{axis}", 0, most_blocks - 1))
        return tuple(block_ids)

    @contextlib.contextmanager
    def _tracing(
        self, name: str, grid: Grid, warps: int, cluster: int, blocks_per_cu: int, auxiliary: bool
    ) -> Iterator[None]:
        outer = _kernel.get()
        if outer is not None and outer.limits is self._limits:
            refuse(f"the launch {name} starts inside another; launches run in order, so end that one first.")
        block_ids = self._limit_grid(name, grid, warps, cluster)
        root = sys._getframe(2)  # past contextlib's
        trace = KernelTrace(
            self.target, grid, block_ids, warps, cluster, self._host_variables, self._limits, self._trial, root
        )
        trace.blocks_per_cu = blocks_per_cu
        with _setting(_kernel, trace), _setting(_in_reference, False), explaining_misuse():
            yield
        _check_innermost(trace, trace.scopes[0])
        _check_lds(name, trace)
        lds_bytes = ceil_div(trace.lds_bytes, 16) * 16
        body = tuple(trace.scopes[0].body)
        launch = Launch(name, grid, block_ids, warps, cluster, blocks_per_cu, lds_bytes, body, auxiliary)
        self._launches.append(self._in_pairs(launch) if trace.pairs_blocks else launch)

    def _in_pairs(self, launch: Launch) -> Launch:
        x, y, z = launch.grid
        self.require_at_most(
            y, 65534, f"{launch.name}: the grid has {{}} blocks along y, over 65534. Split the problem."
        )
        body = ops.If(launch.block_ids[1] < y, body=launch.body, origin=launch.body[0].origin)
        return attrs.evolve(launch, grid=(x, ceil_div(y, 2) * 2, z), cluster=2, cluster_axis=1, body=(body,))


def add_workspace(trace: ProgramTrace, name: str, dtype: DType, lengths: Sequence[Index], wide: bool) -> TensorView:
    """The caller limits the bytes of one that is not `wide`."""
    if not isinstance(lengths, Sequence):
        refuse(f"the workspace {name} has lengths={lengths!r}; give a tuple, with a length for each axis.")
    for length in lengths:
        trace._require_length(name, length)
    view = workspace_view(trace._workspace_name(name), dtype, lengths, wide)
    trace._workspaces.append(Workspace(tensor_of(view), math.prod(lengths)))
    return view


def _unlike(taken: Collection[str], name: str, separator: str) -> str:
    """The name, with a number after it if it is taken."""
    unique, number = name, 1
    while unique in taken:
        number += 1
        unique = f"{name}{separator}{number}"
    return unique


def _check_lds(name: str, trace: KernelTrace) -> None:
    target = trace.target
    if trace.lds_bytes > target.lds_bytes:
        parts = " + ".join(f"{buffer.nbytes} ({buffer.name})" for buffer in trace.lds_peak)
        own = [trace.buffer_advice[buffer] for buffer in trace.lds_peak if buffer in trace.buffer_advice]
        advice = " ".join(dict.fromkeys([*trace.lds_advice, *own])) or "Use smaller tiles or fewer stages."
        raise SpecError(
            f"{name}: a block needs {trace.lds_bytes} bytes of LDS, {parts}, and {target} has {target.lds_bytes}. "
            f"{advice}"
        )


def add_limits(trace: ProgramTrace, limits: Iterable[Limit]) -> None:
    trace._limits += limits


def let_overlap(trace: ProgramTrace) -> None:
    """Promises that the last launch needs nothing of the one before, and has blocks only where that one has."""
    trace._launches[-1] = attrs.evolve(trace._launches[-1], overlaps=True)


def read_late_of(trace: ProgramTrace) -> set[tuple[str, str]]:
    """The trace's own set, to be added to."""
    return trace._read_late


def program_of(trace: ProgramTrace) -> Program:
    """What has been traced."""
    return Program(
        trace.target,
        trace._host_variables,
        tuple(trace._workspaces),
        tuple(trace._launches),
        tuple(trace._limits),
        frozenset(trace._read_late),
    )
