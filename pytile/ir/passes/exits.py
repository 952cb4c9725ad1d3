"""Turns each exit into branches round all that follows it, so no later pass, and no check, has to know of exits.

Exit(c)            If(not c)              loop                 goes_on = 1
rest          ->       rest                   Exit(c)     ->   loop while goes_on
                                              more                 goes_on = not c
                                          rest                     If(not c) more
                                                               If(goes_on) rest
"""

from collections.abc import Sequence

import attrs

from pytile.core.errors import SpecError
from pytile.core.index import Var, as_index
from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.walk import walk

_MOST_EXITS = 100  # each nests what follows it, and compilers allow 256 levels


def _exits(body: Sequence[ops.Op]) -> list[ops.Exit]:
    return [op for op in walk(body) if isinstance(op, ops.Exit)]


def _while_set(flag: Var, body: Sequence[ops.Op], origin: Origin, follows_exit: bool = True) -> tuple[ops.Op, ...]:
    now = Var(flag.name, 0, 1)
    return ops.Let(now, flag, origin=origin), ops.If(now, follows_exit=follows_exit, body=tuple(body), origin=origin)


def _loop_with_exits(loop: ops.For, goes_on: Var, origin: Origin) -> list[ops.Op]:
    """It ends at the start of the round after an exit."""
    if not isinstance(loop, ops.While):
        body = _while_set(goes_on, _branched(loop.body, goes_on), origin)
        return [ops.While(loop.variable, loop.start, loop.stop, loop.step, body=body, origin=loop.origin)]
    # Its own test may have effects, so it must not run after an exit. It moves inside the branch of a second flag.
    repeats, left = Var("repeats", 0, 1), Var(goes_on.name, 0, 1)
    pass_on = ops.Let(left, goes_on, origin=origin), ops.Assign(repeats, left, origin=origin)
    taken = attrs.evolve(loop.branch, body=(*loop.branch.body, *pass_on))
    one_round = [ops.Assign(repeats, 0, origin=origin), *_branched([*loop.body[:-1], taken], goes_on)]
    body = _while_set(repeats, one_round, origin, follows_exit=False)
    return [ops.Let(repeats, 1, mutable=True, origin=origin), attrs.evolve(loop, body=body)]


def _roles_with_exits(roles: ops.Block, rest: Sequence[ops.Op], origin: Origin) -> ops.Op:
    if any(not isinstance(op, ops.Comment) for op in rest):
        raise SpecError(
            f"{origin}: lang.exit_if stands in a role, and the kernel goes on after its roles; put what the exit "
            "should skip under `with lang.when(~condition):` instead."
        )
    inside = [attrs.evolve(op, body=tuple(_branched(op.body, None))) for op in roles.body if isinstance(op, ops.Role)]
    return attrs.evolve(roles, body=tuple(inside))


def _branched(body: Sequence[ops.Op], goes_on: Var | None) -> list[ops.Op]:
    """`goes_on` is the flag that an exit has to clear for the blocks round this one, if there are any."""
    at = next((at for at, op in enumerate(body) if _exits([op])), None)
    if at is None:
        return list(body)
    done, op, rest = list(body[:at]), body[at], body[at + 1 :]
    origin = _exits([op])[0].origin
    if isinstance(op, ops.Exit):
        stays = as_index(op.condition == 0, "a condition")
        if goes_on is not None:
            done.append(ops.Assign(goes_on, stays, origin=origin))
        return [*done, ops.If(stays, follows_exit=True, body=tuple(_branched(rest, goes_on)), origin=origin)]

    assert isinstance(op, ops.Block)
    if isinstance(op, ops.Roles):
        return [*done, _roles_with_exits(op, rest, origin)]
    flag = Var("goes_on", 0, 1) if goes_on is None else goes_on
    if goes_on is None:
        done.append(ops.Let(flag, 1, mutable=True, origin=origin))
    if isinstance(op, ops.For):
        done += _loop_with_exits(op, flag, origin)
    else:
        done.append(attrs.evolve(op, body=tuple(_branched(op.body, flag))))
    return [*done, *_while_set(flag, _branched(rest, goes_on), origin)] if rest else done


def branch_round_exits(body: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    exits = _exits(body)
    if len(exits) > _MOST_EXITS:
        raise SpecError(
            f"{exits[-1].origin}: the kernel has {len(exits)} exits, and {_MOST_EXITS} is the most. A Python loop is "
            "unrolled; use `for i in lang.range(n):` instead."
        )
    return tuple(_branched(body, None)) if exits else body
