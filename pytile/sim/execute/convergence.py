"""Checks that all the threads which an instruction needs have reached it."""

from pytile.core.errors import DeadlockError
from pytile.ir import ops
from pytile.sim.threads import Threads


def _require_no_exit(threads: Threads, op: ops.Op, what: str, group_size: int) -> None:
    """Of any thread in a group, of so many, of which others are active."""
    is_needed = threads.active.mask.reshape(-1, group_size).any(1).repeat(group_size)
    for row, origin in threads.exited_at.items():
        if 0 <= row < threads.size and is_needed[row]:
            raise DeadlockError(
                f"{op.origin}: {what} needs {threads.who(row)}, which has left the kernel by the exit at {origin}. "
                "Let all the threads that it needs exit together, or skip their work with lang.when instead."
            )


def require_whole_warps(threads: Threads, op: ops.Op, what: str) -> None:
    if not threads.active.whole_warps:
        _require_no_exit(threads, op, what, threads.block.lanes)
        raise DeadlockError(
            f"{op.origin}: {what} needs every lane of a warp, and {threads.who()} runs it without some of the others; "
            "move it out of the branch, or branch on whole warps."
        )


def require_whole_warpgroups(threads: Threads, op: ops.Wgmma) -> None:
    if threads.active.everyone:
        return
    require_whole_warps(threads, op, "wgmma")
    by_group = threads.active.mask.reshape(-1, 4 * threads.block.lanes)
    absent = by_group.any(1, keepdims=True) & ~by_group
    if absent.any():
        raise DeadlockError(
            f"{op.origin}: wgmma needs all four warps of a warpgroup, and a branch or a loop keeps "
            f"{threads.who(int(absent.argmax()))} away; let whole warpgroups take the branch."
        )


def require_whole_team(threads: Threads, op: ops.Op) -> None:
    if not threads.active.everyone:
        _require_no_exit(threads, op, "this barrier", threads.size)
        absent = int(threads.active.mask.argmin())
        raise DeadlockError(
            f"{op.origin}: {threads.who()} waits at this barrier for {threads.who(absent)}, which a branch or a loop "
            f"keeps away; only {threads.active.count} of {threads.size} threads arrive. Move the barrier out of it."
        )
