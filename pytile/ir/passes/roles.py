"""Gives each team of warps a hardware barrier, and finds whether its role takes registers or gives them up."""

from collections.abc import Iterable, Iterator

import attrs

from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import counted
from pytile.ir.walk import walk
from pytile.targets import Target

_BARRIERS = 16  # of a block; number 0 is the whole block's


@attrs.frozen(eq=False)
class _Teams:
    """The `count` teams that run the same ops."""

    count: int
    own: Index  # which of them a thread belongs to
    barrier: "Index | None"


def _has_own_barrier(body: Iterable[ops.Op]) -> bool:
    for op in body:
        if isinstance(op, ops.Barrier) and op.scope == "role":
            return True
        if isinstance(op, ops.For | ops.If) and _has_own_barrier(op.body):
            return True
    return False


def settle_roles(launch: Launch, target: Target) -> tuple[ops.Op, ...]:
    if not any(isinstance(op, ops.Roles) for op in walk(launch.body)):
        return launch.body
    registers_at_start = target.registers_per_thread(launch.warps * launch.blocks_per_cu)
    first_free = 1

    def teams_of(role: ops.Role, outer: _Teams) -> _Teams:
        nonlocal first_free
        count = outer.count * role.copies
        own = outer.own * role.copies + counted(role.copy)
        if role.warps == 1 or not _has_own_barrier(role.body):
            return _Teams(count, own, barrier=None)
        barrier = first_free + own
        first_free += count
        if first_free > _BARRIERS:
            raise SpecError(
                f"{role.origin}: with the role {role.name!r}, {first_free - 1} teams each need a barrier, and a block "
                f"has {_BARRIERS - 1} for them. Use fewer teams, teams of one warp, or lang.Mbarriers."
            )
        return _Teams(count, own, barrier)

    def visit(block: Iterable[ops.Op], teams: _Teams) -> Iterator[ops.Op]:
        for op in block:
            if isinstance(op, ops.Role):
                raises = op.registers is not None and op.registers > registers_at_start
                yield attrs.evolve(op, raises_registers=raises, body=tuple(visit(op.body, teams_of(op, teams))))
            elif isinstance(op, ops.Block):
                yield attrs.evolve(op, body=tuple(visit(op.body, teams)))
            elif isinstance(op, ops.Barrier) and op.scope == "role":
                yield attrs.evolve(op, number=teams.barrier)
            else:
                yield op

    return tuple(visit(launch.body, _Teams(count=1, own=0, barrier=0)))
