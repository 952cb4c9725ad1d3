"""Finds a kernel's prologue, main loop and epilogue, for the headings in its source."""

from collections.abc import Iterable, Iterator

from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.walk import stored_tensors, walk

_MULTIPLIES = (ops.Mma, ops.Wgmma)
_COPIES = (ops.BulkLoad, ops.AsyncCopy)
_ENDS_OF_A_STEP = (*_MULTIPLIES, ops.Commit, ops.WaitGroups, ops.Hint, ops.Pin, ops.Stagger)


def _own_ops(body: Iterable[ops.Op]) -> Iterator[ops.Op]:
    """In the order of the text, without those of inner roles."""
    for op in body:
        yield op
        if isinstance(op, ops.For | ops.If):
            yield from _own_ops(op.body)


def _innermost_loops_with(kinds: tuple[type, ...], own: list[ops.Op]) -> list[ops.For]:
    loops = [op for op in own if isinstance(op, ops.For) and any(isinstance(x, kinds) for x in walk(op.body))]
    return [loop for loop in loops if not any(inner in loops for inner in walk(loop.body))]


def _main_loops(own: list[ops.Op]) -> list[ops.For]:
    """Those that multiply matrices; or else those that copy to LDS; or else the only loop."""
    if loops := _innermost_loops_with(_MULTIPLIES, own) or _innermost_loops_with(_COPIES, own):
        return loops
    loops = [op for op in own if isinstance(op, ops.For)]
    return loops if len(loops) == 1 else []


def _of_one_role(body: tuple[ops.Op, ...]) -> dict[ops.Op, str]:
    own = list(_own_ops(body))
    loops = _main_loops(own)
    found: dict[ops.Op, str] = dict.fromkeys(loops, "Main loop")
    if loops:
        *_, last_in_loop = walk([loops[-1]])
        rest = own[own.index(last_in_loop) + 1 :]
    elif any(isinstance(op, _MULTIPLIES) for op in own):  # so few steps that they need no loop
        rest = own
    else:
        return found

    multiplies = [at for at, op in enumerate(rest) if isinstance(op, _MULTIPLIES)]
    if multiplies:
        if loops:
            found[rest[0]] = "The last steps"
        rest = rest[multiplies[-1] :]
    elif rest and isinstance(rest[0], ops.If) and not stored_tensors(rest[:1]):
        # It is a round that an unrolled loop has left.
        found[rest[0]] = "The last steps"
        rest = rest[len(list(_own_ops(rest[:1]))) :]
    while rest and isinstance(rest[0], _ENDS_OF_A_STEP):
        rest = rest[1:]
    if stored_tensors(rest):
        found[rest[0]] = "Epilogue"
    return found


def headings(launch: Launch) -> dict[ops.Op, str]:
    """The heading that goes before an op. A kernel with neither a main loop nor a product has none."""
    found = _of_one_role(launch.body)
    for op in walk(launch.body):
        if isinstance(op, ops.Role):
            found |= _of_one_role(op.body)
    if found:
        found.setdefault(launch.body[0], "Prologue")
    return found
