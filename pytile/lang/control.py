"""Run-time loops, branches and roles, and the indices that tell threads apart."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import NoReturn

import attrs

from pytile.core.checks import is_int
from pytile.core.index import (
    INT32_MAX,
    WIDE_MAX,
    Expr,
    Index,
    Var,
    all_of,
    as_index,
    bounds,
    ceil_div,
    is_comparison_value,
    is_condition,
    marked,
    multiple_of,
    refuse_inverted_bool,
    same,
    variables,
)
from pytile.core.origin import Origin, here, is_built_in, refuse
from pytile.ir import ops
from pytile.ir.loops import ENDLESS, rounds, variable_facts
from pytile.ir.program import Limit
from pytile.ir.values import counted, lane_variable, warp_variable
from pytile.lang.bodies import Body
from pytile.lang.bytecode import bytecode
from pytile.lang.trace import Scope, close_scope, emit, in_reference, kernel, open_scope, require
from pytile.targets import Target


def target() -> Target:
    """The GPU that the kernel is being traced for."""
    return kernel().target


def _grid_axis(axis: int) -> int:
    if not is_int(axis) or not -3 <= axis < 3:
        refuse(f"a grid has the axes 0, 1 and 2, not {axis!r}.")
    return axis


def block_id(axis: int = 0) -> Index:
    """This block's position in the grid."""
    return marked(counted(kernel().block_ids[_grid_axis(axis)]))


def grid_size(axis: int = 0) -> Index:
    """The number of blocks along an axis of the grid."""
    return marked(kernel().grid[_grid_axis(axis)])


def cluster_rank() -> Index:
    """This block's position in its cluster."""
    return block_id(0) % kernel().cluster


def num_warps() -> int:
    """The warps of the current role, or of the block outside any role."""
    return kernel().warps


def warp_id() -> Index:
    """This warp's number within the current role, or within the block."""
    trace = kernel()
    trace.has_asked_for_warp |= not is_built_in(sys._getframe(1))
    return marked(counted(warp_variable(trace.warps)))


def lane_id() -> Index:
    """This thread's number within its warp."""
    return lane_variable(kernel().target.warp_size)


def thread_id() -> Index:
    """This thread's number within the current role, or within the block."""
    return warp_id() * kernel().target.warp_size + lane_id()


def _variable(name: str, lo: int = -WIDE_MAX, hi: int = WIDE_MAX, multiple: int = 1) -> Var:
    """It gets 64 bits if its range needs them. pytile's own kernels keep theirs to 32, by limits on the sizes."""
    least, most = (-INT32_MAX - 1, INT32_MAX) if here().is_built_in else (-WIDE_MAX, WIDE_MAX)
    return Var(name, min(max(lo, least), most), max(min(hi, most), least), multiple)


def let(name: str, value: Index) -> Index:
    """Computes an index once, under a name that the generated source uses too."""
    index = as_index(value, name)
    if isinstance(index, Expr):
        variable = _variable(name, index.lo, index.hi, index.multiple)
        emit(ops.Let, variable, index)
        index = variable
    return marked(index, is_comparison_value(value))


def bounded(index: Index, low: int, high: int, name: str = "bounded") -> Index:
    """The index, known to lie from `low` to `high`, both included. So what is made from it can keep to 32 bits.

    A call that breaks the bounds is refused, if the host can tell from its sizes and integers. Otherwise only the
    simulator checks them: on a GPU, a value outside them gives wrong results, or reads and writes outside an array.
    """
    value = as_index(index, "the index of lang.bounded")
    if not (is_int(low) and is_int(high) and -WIDE_MAX <= low <= high <= WIDE_MAX):
        refuse(f"lang.bounded has low={low!r} and high={high!r}; give constants within 2**62 of 0, with low <= high.")
    least, most = bounds(value)
    if low <= least and most <= high:
        return marked(value)
    reason = f"the index {value} is outside the range from {low} to {high} that lang.bounded was given."
    step = multiple_of(value) or 1
    first, last = ceil_div(max(int(low), least), step) * step, min(int(high), most) // step * step
    is_on_host = variables(value) <= kernel().host_variables
    if is_on_host:
        expect((value >= low) & (value <= high), reason)
    if first > last:  # no value is allowed, so only a branch that is never taken may hold this
        first, last, step = int(low), int(high), 1
    variable = Var(name, first, last, step)
    emit(ops.Let, variable, value, promised=not is_on_host)
    return variable


def in_32_bits(value: Index, name: str, origin: Origin | None = None) -> Index:
    """For a user's index that has to fit in an int32. The host, or else the simulator, refuses one that does not."""
    index = as_index(value, name)
    origin = origin or here(kernel().part)
    if not isinstance(index, Expr) or origin.is_built_in:
        return index
    variable = Var(name, max(index.lo, -INT32_MAX - 1), min(index.hi, INT32_MAX), index.multiple)
    kernel().scopes[-1].body.append(ops.Let(variable, index, origin=origin))
    return variable


def _refuse_unless_entered() -> None:
    caller = sys._getframe(2)
    code = bytecode(caller.f_code)
    at = code.position(caller)
    if code.drops_result(at) or code.tests_result(at):
        refuse("lang.when does nothing by itself, and is no condition for `if`; write `with lang.when(condition):`.")


class IndexVariable:
    """An index that run-time loops and branches can change."""

    def __init__(self, value: Index = 0, name: str = "index") -> None:
        self._known: Index | None = as_index(value, "an IndexVariable's value")
        self._is_comparison = is_comparison_value(value)
        self._variable = _variable(name)
        self._scopes = list(kernel().scopes)
        emit(ops.Let, self._variable, self._known, mutable=True)

    def _headers_since(self) -> list[ops.Block | None] | None:
        """Of the run-time bodies entered since the variable was made; None if its own has ended."""
        scopes = kernel().scopes
        depth = len(self._scopes)
        return [scope.header for scope in scopes[depth:]] if scopes[:depth] == self._scopes else None

    def get(self) -> Index:
        """The value now; a later `set` does not change what was returned."""
        headers = self._headers_since()
        is_in_loop = headers is None or any(isinstance(header, ops.For) for header in headers)
        if self._known is not None and not is_in_loop:
            return marked(self._known, self._is_comparison)
        copy = Var(self._variable.name, self._variable.lo, self._variable.hi)
        emit(ops.Let, copy, self._variable)
        return marked(copy, self._is_comparison)

    def set(self, value: Index) -> None:
        """Gives it a new value, in the threads that run this."""
        headers = self._headers_since()
        if any(isinstance(header, ops.Role) for header in headers or ()):
            refuse("a role changes an index or moves a window that was made outside it; make one inside the role.")
        index = as_index(value, "an IndexVariable's value")
        is_unconditional = headers == []
        self._is_comparison = is_comparison_value(value) and (self._is_comparison or is_unconditional)
        self._known = index if is_unconditional else None
        emit(ops.Assign, self._variable, index)

    def __copy__(self) -> "IndexVariable":
        return IndexVariable(self.get(), self._variable.name)

    def __deepcopy__(self, memo: object) -> "IndexVariable":
        return self.__copy__()

    def __bool__(self) -> NoReturn:
        refuse("an IndexVariable is not its value; write `with lang.when(variable.get() != 0):`, or `is None`.")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr | Real):
            refuse("an IndexVariable is not its value; compare `variable.get()`.")
        return self is other

    __hash__ = object.__hash__


class Loop:
    """Made by `lang.range` and `lang.while_loop`. Each `for` over it is a loop of its own."""

    def __init__(self, start: Index, stop: Index, step: Index, name: str, test: Callable[[], object] | None) -> None:
        self._start, self._stop, self._step, self._name = start, stop, step, name
        self._test = test

    def __iter__(self) -> Iterator[Var]:
        caller = sys._getframe(1)
        code = bytecode(caller.f_code)
        return self._rounds(code.instructions[code.position(caller)].name in ("GET_ITER", "GET_YIELD_FROM_ITER"))

    def _open(self) -> tuple[Var, Scope]:
        limits = self._start, self._stop, self._step
        variable = _variable(self._name, *variable_facts(*limits))
        return variable, open_scope(ops.For if self._test is None else ops.While, variable, *limits)

    def _tested(self, variable: Var) -> Iterator[Var]:
        """Traces one round."""
        if self._test is None:
            yield variable
            return
        scope = open_scope(ops.If, as_condition(self._test(), "the result of lang.while_loop's function"))
        yield variable
        branch = close_scope(scope)
        kernel().scopes[-1].body.append(branch)

    def _rounds(self, is_plain_for: bool) -> Iterator[Var]:
        fewest, most = rounds(self._start, self._stop, self._step)
        may_skip = fewest == 0 or self._test is not None
        variable, scope = self._open()
        body = Body(scope, "loop", may_skip=may_skip, may_repeat=most > 1, is_plain_for=is_plain_for)
        yield from self._tested(variable)
        loop = close_scope(scope)
        body.end()
        if body.needs_second_round:
            body.start_second_round()
            twin, again = self._open()
            yield from self._tested(twin)
            body.end_second_round(loop, close_scope(again))
        kernel().scopes[-1].body.append(loop)

    def _not_a_sequence(self, *_: object) -> NoReturn:
        refuse(
            "this is a run-time loop, whose items Python cannot count, pick or turn round; iterate over it with "
            "`for`, and give lang.range a negative step to go backwards."
        )

    __next__ = __reversed__ = __getitem__ = __contains__ = _not_a_sequence


def range(*limits: Index, name: str = "step") -> Iterable[Index]:
    """A run-time loop with Python's arguments. The body is traced once."""
    if not 1 <= len(limits) <= 3:
        refuse(f"lang.range takes stop, or start, stop and an optional step, not {len(limits)} arguments.")
    given = [as_index(limit, "a limit of lang.range") for limit in limits]
    start, stop = (0, given[0]) if len(given) == 1 else (given[0], given[1])
    step = given[2] if len(given) == 3 else 1
    if same(step, 0):
        refuse("lang.range has the step 0, so it would never end.")
    return Loop(start, stop, step, name, None)


def while_loop(condition: Callable[[], object], name: str = "round") -> Iterable[Index]:
    """`for round in lang.while_loop(lambda: ...):` runs its body as long as the function gives a true condition.

    The function is traced at the start of the round, so it sees what the last round made of tiles and IndexVariables.
    It returns what `when` takes. The rounds count from 0, and each thread leaves when its own condition fails.
    """
    if not callable(condition):
        refuse(
            f"lang.while_loop got {condition!r}; pass a function, such as `lambda: left.get() > 0`, to ask each round."
        )
    return Loop(0, ENDLESS, 1, name, condition)


@functools.singledispatch
def as_condition(value: object, what: str) -> Index:
    """An index that is 1 or 0. Tiles belong to a later module, which registers them."""
    refuse_inverted_bool(value)
    index = as_index(value, what)
    return index if is_condition(index) else as_index(index != 0, what)


def exit_if(condition: object) -> None:
    """The threads for which the condition holds leave the kernel. It takes what `when` does.

    A later barrier, or anything else that needs other threads, may then not count on them: let whole blocks exit.
    """
    if in_reference() or kernel().slice:
        refuse("lang.exit_if cannot stand in an epilogue's function, which must return a value; use lang.where.")
    leaves = as_condition(condition, "the condition of lang.exit_if")
    if not same(leaves, 0):
        emit(ops.Exit, leaves)


def when(condition: object) -> contextlib.AbstractContextManager[None]:
    """A run-time branch: only the threads for which `condition`, an index or a tile of one element, holds run it."""
    _refuse_unless_entered()
    return _branch(condition)


@contextlib.contextmanager
def _branch(given: object) -> Iterator[None]:
    condition = as_condition(given, "the condition of lang.when")
    scope = open_scope(ops.If, condition)
    body = Body(scope, "branch", may_skip=not same(condition, 1), may_repeat=False)
    yield
    branch = close_scope(scope)
    body.end()
    if same(condition, 0):
        kernel().never_taken.append(branch)
    else:
        kernel().scopes[-1].body.append(branch)


@contextlib.contextmanager
def role(name: str, warps: int, copies: int = 1, registers: int | None = None) -> Iterator[Index]:
    """Gives the body to the next `copies` teams of `warps` warps, and yields the team's number.

    Roles that follow one another run side by side. Inside one, warp numbers, barriers and LDS allocations are the
    team's own. `registers` moves Hopper's registers between roles of whole warpgroups.
    """
    trace = kernel()
    require("tma", "lang.role")
    body = trace.scopes[-1].body
    if not isinstance(trace.scopes[-1].header, ops.Role | None):
        refuse("a role starts inside a loop or a branch; put the loop or the branch inside the role.")
    siblings = body[-1] if body and isinstance(body[-1], ops.Roles) else None
    first = 0
    if siblings:
        body.pop()  # it is put back with this role added
        first = sum(other.warps * other.copies for other in siblings.body if isinstance(other, ops.Role))
    if min(warps, copies) < 1 or first + warps * copies > trace.warps:
        refuse(f"the role {name!r} asks for {copies} x {warps} warps, and {trace.warps - first} are left.")
    if registers is not None and (registers % 8 or not 24 <= registers <= 256 or (warps * copies) % 4 or first % 4):
        refuse(f"registers={registers} must be a multiple of 8 from 24 to 256, in a role of whole groups of 4 warps.")
    copy = Var(name, 0, copies - 1)
    scope = open_scope(ops.Role, name, first, warps, copies, copy, registers)
    checked = Body(scope, "role", may_skip=True, may_repeat=False)
    yield marked(counted(copy))
    done = close_scope(scope)
    checked.end()
    roles = siblings or ops.Roles(origin=done.origin)
    body.append(attrs.evolve(roles, body=(*roles.body, done)))


@contextlib.contextmanager
def part(label: str) -> Iterator[None]:
    """Names the ops traced inside it, for the simulator's reports and as a comment in the source."""
    if in_reference():
        yield
        return
    trace = kernel()
    outer = trace.part
    trace.part = label
    emit(ops.Comment, label)
    yield
    trace.part = outer


def conditions_here() -> list[Index]:
    """What holds in each thread that reaches this line, by the branches round it and the exits before it."""
    scopes = kernel().scopes
    branches = [scope.header.condition for scope in scopes if isinstance(scope.header, ops.If)]
    return branches + [op.condition == 0 for scope in scopes for op in scope.body if isinstance(op, ops.Exit)]


def expect(condition: Index, reason: str) -> None:
    """Refuses, before the launch, any call whose sizes and integers do not meet the condition."""
    refuse_inverted_bool(condition)
    condition = as_index(condition, "the condition of lang.expect")
    trace = kernel()
    if not variables(condition) <= trace.host_variables:
        refuse("lang.expect is checked on the host, so it takes only the arguments' sizes and integers.")
    # The host can follow the branches and exits on sizes and integers.
    taken = [branch != 0 for branch in conditions_here() if variables(branch) <= trace.host_variables]
    fails = as_index(all_of([condition == 0, *taken]), "a condition")
    if same(fails, 1):
        refuse(reason)
    trace.limits.append(Limit.of_excess(fails, f"{here()}: {reason}"))


def comment(text: str) -> None:
    """Puts a comment in the generated source."""
    emit(ops.Comment, text)
