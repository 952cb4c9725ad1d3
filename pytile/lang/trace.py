"""Records ops while a kernel's Python runs. The state belongs to the thread, and an exception leaves none behind."""

import contextlib
import math
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import attrs

from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.core.index import INT32_MAX, Index, Var, as_index, bounds, variables
from pytile.core.origin import here, refuse
from pytile.ir import ops
from pytile.ir.program import Launch, Limit, Program, Workspace
from pytile.ir.values import LdsBuffer, Tensor, TensorMap
from pytile.lang.doubts import Trial
from pytile.lang.misuse import explaining_misuse
from pytile.lang.view import TensorView
from pytile.layout.descriptor import make_naive_tensor_descriptor_packed
from pytile.layout.distribution import TileDistribution
from pytile.targets import Target

MAX_OPS = 20_000
T = TypeVar("T")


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
    scopes: list[Scope] = attrs.Factory(lambda: [Scope(None)])
    never_taken: list[ops.Op] = attrs.Factory(list)  # branches that are left out
    part: str = ""
    slice: Slice | None = None
    op_count: int = 0
    lds_top: int = 0
    lds_live: list[LdsBuffer] = attrs.Factory(list)
    lds_peak: list[LdsBuffer] = attrs.Factory(list)
    tensor_maps: dict[Any, TensorMap] = attrs.Factory(dict)
    scratch: dict[Any, Any] = attrs.Factory(dict)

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
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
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


def emit(kind: Callable[..., ops.Op], *fields: Any) -> None:
    if in_reference():
        return
    trace = kernel()
    trace.op_count += 1
    if trace.op_count > MAX_OPS:
        refuse(f"the trace has passed {MAX_OPS} ops. A Python loop is unrolled; use `for i in lang.range(n):` instead.")
    trace.scopes[-1].body.append(kind(*fields, origin=here(trace.part)))


def open_scope(kind: Callable[..., ops.Block], *fields: Any) -> Scope:
    trace = kernel()
    trace.scopes.append(Scope(kind(*fields, origin=here(trace.part))))
    return trace.scopes[-1]


def close_scope(scope: Scope) -> ops.Block:
    _check_innermost(kernel(), scope)
    kernel().scopes.pop()
    assert scope.header is not None
    return attrs.evolve(scope.header, body=tuple(scope.body))


def _check_innermost(trace: KernelTrace, scope: Scope) -> None:
    if (header := trace.scopes[-1].header) is not None and trace.scopes[-1] is not scope:
        what = {ops.For: "loop", ops.If: "branch", ops.Role: "role"}[type(header)]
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


class ProgramTrace:
    """Collects the launches and workspaces of one operator."""

    def __init__(self, target: Target, host_variables: frozenset[Var], trial: Trial | None = None) -> None:
        self.target, self.host_variables, self._trial = target, host_variables, trial or Trial()
        self.workspaces: list[Workspace] = []
        self.launches: list[Launch] = []
        self.limits: list[Limit] = []
        self.read_late: set[tuple[str, str]] = set()

    @contextlib.contextmanager
    def launch(
        self,
        name: str,
        grid: Sequence[Index],
        warps: int,
        cluster: int = 1,
        blocks_per_cu: int = 1,
        auxiliary: bool = False,
    ) -> Iterator[None]:
        target = self.target
        threads = warps * target.warp_size
        if threads > target.max_threads:
            most = target.max_threads // target.warp_size
            raise SpecError(
                f"{name}: {warps} warps are {threads} threads, and {target} allows {target.max_threads} in a block. "
                f"Use {most} warps or fewer."
            )
        x, y, z = (*(as_index(size, "a grid size") for size in grid), 1, 1)[:3]
        if not 1 <= len(grid) <= 3 or any(not variables(size) <= self.host_variables for size in (x, y, z)):
            raise SpecError(
                f"{name}: the grid is {tuple(grid)}; give one to three sizes, made from the arguments' sizes."
            )
        if cluster > 1:
            if not target.has("tma"):
                raise SpecError(f"{name}: cluster={cluster} needs sm_90, and the target is {target}; use cluster=1.")
            reason = f"{name}: clusters of {cluster} leave {{}} of the grid's blocks over; round the grid up."
            self.limits.append(Limit(x % cluster, 0, reason))
        # AMD counts a grid in threads, with 32 bits.
        widest = INT32_MAX if target.vendor == "nvidia" else (2**32 - 1) // threads
        ids = []
        for axis, size, most in zip("xyz", (x, y, z), (widest, 65535, 65535)):
            advice = "Split the problem" + ("." if axis == "x" else ", or use a 1-D grid (GemmTile1DPartitioner).")
            self.limits.append(
                Limit(size, most, f"{name}: the grid has {{}} blocks along {axis}, over {most}. {advice}")
            )
            self.limits.append(Limit(-size, 0, f"{name}: the grid has -{{}} blocks along {axis}; give 0 or more."))
            ids.append(Var(f"block_{axis}", 0, max(1, min(most, bounds(size)[1])) - 1))
        root = sys._getframe(2)  # past contextlib's
        trace = KernelTrace(
            target, (x, y, z), tuple(ids), warps, cluster, self.host_variables, self.limits, self._trial, root
        )
        with _setting(_kernel, trace), _setting(_in_reference, False), explaining_misuse():
            yield
        _check_innermost(trace, trace.scopes[0])
        if trace.lds_bytes > target.lds_bytes:
            parts = " + ".join(f"{buffer.nbytes} ({buffer.name})" for buffer in trace.lds_peak)
            raise SpecError(
                f"{name}: a block needs {trace.lds_bytes} bytes of LDS, {parts}, and {target} has {target.lds_bytes}. "
                "Use smaller tiles or fewer stages."
            )
        lds_bytes = math.ceil(trace.lds_bytes / 16) * 16
        body = tuple(trace.scopes[0].body)
        self.launches.append(
            Launch(name, (x, y, z), tuple(ids), warps, cluster, blocks_per_cu, lds_bytes, body, auxiliary)
        )

    def workspace(self, name: str, dtype: DType, lengths: Sequence[Index]) -> TensorView:
        """A row-major array that lives for one call. It starts with no values."""
        tensor = Tensor(f"pt_{name}_{len(self.workspaces)}", dtype, "workspace", 16, wide=True)
        self.workspaces.append(Workspace(tensor, math.prod(lengths)))
        return TensorView(tensor, make_naive_tensor_descriptor_packed(lengths))

    def finish(self) -> Program:
        return Program(
            self.target,
            self.host_variables,
            tuple(self.workspaces),
            tuple(self.launches),
            tuple(self.limits),
            frozenset(self.read_late),
        )
