"""Epilogue ops, and the chains that `>>` makes of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from pytile.core.errors import SpecError
from pytile.epilogue.context import EpilogueContext


class Keyword(NamedTuple):
    """An argument that an op asks the call for."""

    name: str
    use: str  # "input", "inputs" (a list), "scalar", "row" or "column" (vectors), "output" or "update"
    optional: bool = False
    reduces: bool = False  # it is an output that lacks the result's `axis`, or all its axes if that is None
    axis: Any = None


class EpilogueOp:
    """One step of an epilogue. Subclass it, and write `__call__` in `pytile.lang`.

    The names in `inputs` (arrays that broadcast against the result, or numbers), `scalars` (numbers, or arrays of one
    element) and `outputs` (arrays of the result's shape) become keywords of the call. `updates` are outputs whose old
    contents count, and may include "out".
    """

    inputs: Sequence[str] = ()
    scalars: Sequence[str] = ()
    outputs: Sequence[str] = ()
    updates: Sequence[str] = ()

    def _keywords(self) -> list[Keyword]:
        declared = {"input": self.inputs, "scalar": self.scalars, "output": self.outputs, "update": self.updates}
        if any(isinstance(names, str) for names in declared.values()):
            raise SpecError(f"{type(self).__name__} declares its names as one string; write a tuple, as in ('bias',).")
        return [Keyword(name, use) for use, names in declared.items() for name in names]

    def __call__(self, ctx: EpilogueContext) -> None:
        raise SpecError(f"{type(self).__name__} has no __call__(self, ctx); write one, to say what it does to a slice.")

    def __rshift__(self, other: Any) -> "EpilogueChainer":
        return EpilogueChainer([self]) >> other


def _flattened(parts: Any) -> tuple[EpilogueOp, ...]:
    ops: list[EpilogueOp] = []
    for part in parts:
        if isinstance(part, type) and issubclass(part, EpilogueOp):
            raise SpecError(f"the chain has the class {part.__name__}; make an instance, as in {part.__name__}().")
        if not isinstance(part, EpilogueOp | EpilogueChainer):
            raise SpecError(
                f"the chain has {part!r}, which is no epilogue op; wrap a function in ep.ElementwiseOp(...)."
            )
        ops += part.ops if isinstance(part, EpilogueChainer) else [part]
    return tuple(ops)


@attrs.frozen(repr=False)
class EpilogueChainer:
    """Slices the accumulator along a space-filling curve, and runs its ops on each slice, in order."""

    ops: tuple[EpilogueOp, ...] = attrs.field(converter=_flattened)

    def __rshift__(self, other: Any) -> "EpilogueChainer":
        return EpilogueChainer([self, other])

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.ops))


def labels(chain: EpilogueChainer) -> list[str]:
    """A name for each op: its class, numbered from the second of a class on."""
    kinds = [type(op).__name__ for op in chain.ops]
    return [f"{kind} {kinds[:at].count(kind) + 1}" if kind in kinds[:at] else kind for at, kind in enumerate(kinds)]


def keywords(chain: EpilogueChainer) -> dict[str, Keyword]:
    found: dict[str, Keyword] = {}
    for label, op in zip(labels(chain), chain.ops):
        for keyword in op._keywords():
            if not isinstance(keyword.name, str):
                raise SpecError(
                    f"{label} has the name {keyword.name!r}; give a string, and pass the value in the call."
                )
            other = found.get(keyword.name, keyword)
            uses = {other.use, keyword.use}
            if len(uses) > 1 and uses not in ({"input", "scalar"}, {"output", "update"}):
                raise SpecError(f"{keyword.name!r} is both {' and '.join(sorted(uses))} in the chain; rename one use.")
            if keyword.name in found and (keyword.reduces or other.reduces):
                raise SpecError(f"{keyword.name!r} takes a reduction and has another use in the chain; rename one.")
            use = "scalar" if "scalar" in uses else other.use
            found[keyword.name] = keyword._replace(use=use, optional=keyword.optional and other.optional)
    return found
