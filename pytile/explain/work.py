"""What the mean block of a launch does, as counts. No rate is in them yet."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import attrs

from pytile.core.origin import Origin
from pytile.explain.accesses import Banking, Transfer
from pytile.explain.occupancy import SIMDS
from pytile.ir import ops
from pytile.ir.values import Register

_USUAL_PRODUCTS = 4096  # of a compute unit, in a cycle


@attrs.frozen(eq=False)
class Work:
    """One op, as a team runs it once. A team is a block's warps, or those of one copy of a role."""

    op: ops.Op
    share: float  # of the enclosing loop's rounds, in which it runs
    warps: float  # that take part
    mix: Mapping[str, float]  # each warp's instructions, by their kind
    products: float = 0  # of all warps, in fp16's operations that would take as long
    transfer: Transfer | None = None
    banking: Banking | None = None
    needs: frozenset[Register] = frozenset()  # the tiles that it reads, of those that come from global memory
    spilt_past_l2: float = 0  # the share of its spills that goes on to memory
    is_prefetched: bool = False  # supposing that nothing waits for this load

    @property
    def rough_cycles(self) -> float:
        """Only for comparing one block, or one loop, with another."""
        lines = self.transfer.lines if self.transfer else 0
        return self.products / _USUAL_PRODUCTS + self.warps * sum(self.mix.values()) / SIMDS + lines


@attrs.frozen(eq=False)
class Loop:
    origin: Origin
    share: float
    rounds: float  # each time that it runs
    body: "Body"


@attrs.frozen(eq=False)
class Role:
    teams: int
    body: "Body"


@attrs.frozen(eq=False)
class Roles:
    share: float
    roles: tuple[Role, ...]


Body: TypeAlias = tuple[Work | Loop | Roles, ...]


class Placed(NamedTuple):
    work: Work
    runs: float  # in a block
    loop: Loop | None  # the innermost


def is_copy(op: ops.Op) -> bool:
    """A compiler makes no instruction of it, so it need not wait for its data."""
    return isinstance(op, ops.Compute) and all(step.function in ("copy", "settle") for step in op.steps)


def each_work(body: Body, runs: float = 1, loop: Loop | None = None) -> Iterator[Placed]:
    for item in body:
        if isinstance(item, Work):
            yield Placed(item, runs * item.share, loop)
        elif isinstance(item, Loop):
            yield from each_work(item.body, runs * item.share * item.rounds, item)
        else:
            for role in item.roles:
                yield from each_work(role.body, runs * item.share * role.teams, loop)


def map_work(body: Body, change: Callable[[Work], Work]) -> Body:
    def changed(item: Work | Loop | Roles) -> Work | Loop | Roles:
        if isinstance(item, Work):
            return change(item)
        if isinstance(item, Loop):
            return attrs.evolve(item, body=map_work(item.body, change))
        return Roles(item.share, tuple(Role(role.teams, map_work(role.body, change)) for role in item.roles))

    return tuple(map(changed, body))
