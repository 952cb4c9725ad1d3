"""Run-time loops, branches and roles, and the indices that tell threads apart."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import attrs

from pytile.core.index import INT32_MAX, Expr, Index, Var, as_index, bounds, is_condition, multiple_of, same, variables
from pytile.core.origin import here, refuse
from pytile.ir import ops
from pytile.ir.program import Limit
from pytile.ir.values import counted, lane_variable, warp_variable
from pytile.lang.rebinding import Rebinding
from pytile.lang.trace import close_scope, emit, in_reference, kernel, open_scope, require
from pytile.targets import Target


def target() -> Target:
    """The GPU that the kernel is being traced for."""
    return kernel().target


def block_id(axis: int = 0) -> Any:
    """This block's position in the grid."""
    return counted(kernel().block_ids[axis])


def grid_size(axis: int = 0) -> Any:
    """The number of blocks along an axis of the grid."""
    return kernel().grid[axis]


def cluster_rank() -> Any:
    """This block's position in its cluster."""
    return block_id(0) % kernel().cluster


def num_warps() -> int:
    """The warps of the current role, or of the block outside any role."""
    return kernel().warps


def warp_id() -> Any:
    """This warp's number within the current role, or within the block."""
    return counted(warp_variable(kernel().warps))


def lane_id() -> Any:
    """This thread's number within its warp."""
    return lane_variable(kernel().target.warp_size)


def thread_id() -> Any:
    """This thread's number within the current role, or within the block."""
    return warp_id() * kernel().target.warp_size + lane_id()


def let(name: str, value: Index) -> Any:
    """Computes an index once, under a name that the generated source uses too. It must fit in 32 bits."""
    if not isinstance(value, Expr):
        return as_index(value, name)
    variable = Var(name, max(value.lo, -INT32_MAX - 1), min(value.hi, INT32_MAX), value.multiple)
    emit(ops.Let, variable, value)
    return variable


class IndexVariable:
    """An index that run-time loops and branches can change."""

    def __init__(self, value: Index = 0, name: str = "index") -> None:
        self._known: Index | None = as_index(value, "an IndexVariable's value")
        self._variable = Var(name)
        self._scopes = list(kernel().scopes)
        emit(ops.Let, self._variable, self._known, True)

    def _headers_since(self) -> list[Any] | None:
        scopes = kernel().scopes
        depth = len(self._scopes)
        return [scope.header for scope in scopes[depth:]] if scopes[:depth] == self._scopes else None

    def get(self) -> Any:
        """The value now; a later `set` does not change what was returned."""
        headers = self._headers_since()
        if self._known is not None and headers is not None and not any(isinstance(h, ops.For) for h in headers):
            return self._known
        copy = Var(self._variable.name)
        emit(ops.Let, copy, self._variable)
        return copy

    def set(self, value: Index) -> None:
        headers = self._headers_since()
        if any(isinstance(header, ops.Role) for header in headers or ()):
            refuse("a role changes an index or moves a window that was made outside it; make one inside the role.")
        value = as_index(value, "an IndexVariable's value")
        self._known = value if headers == [] else None
        emit(ops.Assign, self._variable, value)


def range(*limits: Index, name: str = "step") -> Iterator[Any]:
    """A run-time loop with Python's arguments and a positive step. The body is traced once."""
    if not 1 <= len(limits) <= 3:
        refuse(f"lang.range takes stop, or start, stop and an optional step, not {len(limits)} arguments.")
    given = [as_index(limit, "a limit of lang.range") for limit in limits]
    start, stop, step = (0, given[0], 1) if len(given) == 1 else (*given, 1)[:3]
    if bounds(step)[1] <= 0:
        refuse(f"lang.range has the step {step}; count upwards, and subtract from the end to go backwards.")
    lo = max(bounds(start)[0], -INT32_MAX - 1)
    hi = max(lo, min(bounds(stop)[1] - 1, INT32_MAX))
    multiple = math.gcd(multiple_of(start), multiple_of(step))
    scope = open_scope(ops.For, Var(name, lo, hi, multiple), start, stop, step)
    assert isinstance(scope.header, ops.For)
    check_rebinding = Rebinding(scope.header.origin, "loop")
    yield scope.header.variable
    check_rebinding()
    loop = close_scope(scope)
    kernel().scopes[-1].body.append(loop)


@contextlib.contextmanager
def when(condition: Any) -> Iterator[None]:
    """A run-time branch: only the threads for which `condition` holds run the body."""
    if hasattr(condition, "distribution"):
        refuse("lang.when takes a comparison of indices, not a tile; choose elements with lang.where(tile, a, b).")
    condition = as_index(condition, "the condition of lang.when")
    scope = open_scope(ops.If, condition if is_condition(condition) else condition != 0)
    check_rebinding = Rebinding(here(), "branch")
    yield
    check_rebinding()
    branch = close_scope(scope)
    if isinstance(condition, Expr) or condition:
        kernel().scopes[-1].body.append(branch)


@contextlib.contextmanager
def role(name: str, warps: int, copies: int = 1, registers: int | None = None) -> Iterator[Any]:
    """Gives the body to the next `copies` teams of `warps` warps, and yields the team's number.

    Roles that follow one another run side by side. Inside one, warp numbers, barriers and LDS allocations are the
    team's own. `registers` moves Hopper's registers between roles of whole warpgroups.
    """
    trace = kernel()
    require("tma", "lang.role")
    body = trace.scopes[-1].body
    if not isinstance(trace.scopes[-1].header, ops.Role | None):
        refuse("a role starts inside a loop or a branch; put the loop or the branch inside the role.")
    siblings: Any = body.pop() if body and isinstance(body[-1], ops.Roles) else None
    first = sum(other.warps * other.copies for other in siblings.body) if siblings else 0
    if min(warps, copies) < 1 or first + warps * copies > trace.warps:
        refuse(f"the role {name!r} asks for {copies} x {warps} warps, and {trace.warps - first} are left.")
    if registers is not None and (registers % 8 or not 24 <= registers <= 256 or (warps * copies) % 4 or first % 4):
        refuse(f"registers={registers} must be a multiple of 8 from 24 to 256, in a role of whole groups of 4 warps.")
    copy = Var(name, 0, copies - 1)
    scope = open_scope(ops.Role, name, first, warps, copies, copy, registers)
    yield counted(copy)
    done = close_scope(scope)
    body.append(
        attrs.evolve(siblings, body=(*siblings.body, done)) if siblings else ops.Roles(body=(done,), origin=done.origin)
    )


@contextlib.contextmanager
def part(label: str) -> Iterator[None]:
    """Names the ops traced inside it, for the simulator's reports and as a comment in the source."""
    if in_reference():
        yield
        return
    trace = kernel()
    outer, trace.part = trace.part, label
    emit(ops.Comment, label)
    yield
    trace.part = outer


def expect(condition: Any, reason: str) -> None:
    """Refuses, before the launch, any call whose sizes and integers do not meet the condition."""
    condition, trace = as_index(condition, "the condition of lang.expect"), kernel()
    if not variables(condition) <= trace.host_variables:
        refuse("lang.expect is checked on the host, so it takes only the arguments' sizes and integers.")
    if same(condition, 0):
        refuse(reason)
    trace.limits.append(Limit(condition == 0, 0, f"{here()}: {reason}".replace("{", "{{").replace("}", "}}")))


def comment(text: str) -> None:
    """Puts a comment in the generated source."""
    emit(ops.Comment, text)
