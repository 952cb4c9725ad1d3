"""A launch reduced to its LDS accesses and barriers, and the loops and branches around them.

The printer writes each landmark's label beside its statement, so that a compiled instruction can be traced back to it.
"""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import attrs

from pytile.core.origin import Origin
from pytile.ir import ops
from pytile.ir.program import Launch
from pytile.ir.values import LdsBuffer
from pytile.ir.walk import walk

Kind: TypeAlias = Literal["LDS read", "LDS write", "copy to LDS", "barrier", "warp barrier", "barrier hint"]


@attrs.frozen
class Landmark:
    kind: Kind
    number: int  # counts the launch's landmarks in the order of its text
    origin: Origin

    @property
    def label(self) -> str:
        return f"{self.kind} #{self.number}"


@attrs.frozen
class Scope:
    """A branch, whose body may be skipped, or a loop, whose body may also repeat."""

    body: "tuple[Landmark | Scope, ...]"
    repeats: bool


@attrs.frozen
class Outline:
    body: tuple[Landmark | Scope, ...]
    landmarks: tuple[Landmark, ...]
    warps: int


def _kind(op: ops.Op) -> Kind | None:
    if isinstance(op, ops.Load | ops.Store) and isinstance(op.access.memory, LdsBuffer):
        return "LDS read" if isinstance(op, ops.Load) else "LDS write"
    if isinstance(op, ops.AsyncCopy):
        return "copy to LDS"
    if isinstance(op, ops.Barrier):
        return "warp barrier" if op.scope == "warp" else "barrier"
    if isinstance(op, ops.Stagger) or (isinstance(op, ops.Hint) and op.name == "s_barrier"):
        return "barrier hint"
    return None


def landmarks(launch: Launch) -> dict[ops.Op, Landmark]:
    kinds = [(op, kind) for op in walk(launch.body) if (kind := _kind(op))]
    return {op: Landmark(kind, number, op.origin) for number, (op, kind) in enumerate(kinds, 1)}


def _with_its_read(op: ops.Op, landmark: Landmark) -> list[Landmark]:
    """A compiler may make a read of an atomic that changes nothing, or start a loop of swaps with one."""
    return [landmark, attrs.evolve(landmark, kind="LDS read")] if isinstance(op, ops.Atomic) else [landmark]


def outline(launch: Launch) -> Outline:
    marked = landmarks(launch)

    def reduced(body: Iterable[ops.Op]) -> tuple[Landmark | Scope, ...]:
        kept: list[Landmark | Scope] = []
        for op in body:
            if op in marked:
                kept.append(marked[op])
            elif isinstance(op, ops.Block) and (inner := reduced(op.body)):
                kept.append(Scope(inner, repeats=not isinstance(op, ops.If)))
        return tuple(kept)

    listed = [each for op, landmark in marked.items() for each in _with_its_read(op, landmark)]
    return Outline(reduced(launch.body), tuple(listed), launch.warps)
