"""Lets half of a block's warps run one phase behind the others.

    first half     copy 0 | multiply 0 | copy 1     | multiply 1 |
    second half           | copy 0     | multiply 0 | copy 1     | multiply 1

Both run the same code. The second half passes one more barrier before it, and the first half one more after it.
"""

import contextlib
from collections.abc import Callable, Iterator

from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.walk import walk
from pytile.lang.trace import emit, in_reference, kernel


def _waits_for_other_warps(op: ops.Op) -> bool:
    if isinstance(op, ops.Barrier):
        return op.scope != "warp" and not op.is_staggered
    return isinstance(op, ops.Stagger | ops.Roles | ops.Exit | ops.WaitPhase)


@contextlib.contextmanager
def staggered() -> Iterator[Callable[[], None]]:
    """In the body, the second half of the block's warps runs one phase behind the first. It yields `next_phase`.

    Call that to end each phase. It is a weaker barrier than `block_sync_lds`: an access to LDS is only sure to precede
    those of all other warps two phases later, and it does not order global memory. The body can have no other barrier.
    """
    if in_reference():
        yield lambda: None
        return
    trace = kernel()
    if trace.roles:
        refuse("lang.staggered needs the whole block, so it cannot stand inside a role; move it out.")
    if trace.warps % 2:
        refuse(f"lang.staggered halves the block's warps, and it has {trace.warps}; use an even number.")
    is_open = True

    def next_phase() -> None:
        if not is_open:
            refuse("this phase ends after its lang.staggered has; use lang.block_sync_lds here.")
        emit(ops.Barrier, "role", is_staggered=True)

    emit(ops.Stagger, starts=True)
    body = trace.scopes[-1].body
    first = len(body)
    yield next_phase
    is_open = False
    if culprit := next(filter(_waits_for_other_warps, walk(body[first:])), None):
        refuse(
            f"the line {culprit.origin} waits for other warps or leaves the kernel, which it cannot do while "
            "lang.staggered keeps half of them a phase behind; move it before or after that, or end a phase instead."
        )
    emit(ops.Stagger, starts=False)
