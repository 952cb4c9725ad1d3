"""Neighbouring ops of an epilogue as one function of named tiles, so that it can be differentiated as a whole."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn, cast

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.errors import SpecError
from pytile.epilogue.keywords import items_of
from pytile.lang.promotion import type_of

_IS_MACHINERY = True
Tiles = Mapping[str, lang.Tile]


def spread(value: lang.Tile, like: lang.Tile) -> lang.Tile:
    if isinstance(value, lang.Tile) and value.shape == like.shape:
        return value
    return lang.make_tile(like.distribution or (), type_of(value), value)


class _PlainContext:
    """As much of an `ep.EpilogueContext` as needs no place in a result."""

    is_reference = False

    def __init__(self, values: Sequence[lang.Tile], arrays: Tiles) -> None:
        self.tile = values[0]
        self.parts = values
        self._arrays = arrays

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def read(self, name: str) -> lang.Tile:
        if name not in self._arrays:
            raise SpecError(f"a function needs the argument {name!r}; pass {name}=... in the call.")
        return +self._arrays[name]  # as each read is a new load, a function may change what it gets

    def apply(self, function: Callable[..., object], *values: lang.Tile) -> lang.Tile:
        copies = [+value for value in values or [self.tile]]
        return spread(cast(lang.Tile, ep.call_with_keywords(function, copies, self, self.read)), self.parts[0])

    def __getattr__(self, name: str) -> NoReturn:
        raise SpecError(f"an op uses ctx.{name}, which only a GEMM's epilogue has.")


@attrs.frozen(eq=False)
class Stage:
    """Value ops, of which only the first may narrow. `values` name what that one takes: a tile, or a gate's parts."""

    ops: tuple[ep.EpilogueOp, ...]
    values: tuple[str, ...]
    keywords: Mapping[str, ep.Keyword] = attrs.field(init=False)

    @keywords.default
    def _declared(self) -> Mapping[str, ep.Keyword]:
        return ep.EpilogueChainer(self.ops).keywords()

    def list_inputs(self, given: Iterable[str]) -> list[str]:
        """The arrays and numbers that it reads, among those of a call."""
        names = set(given)
        inputs: list[str] = []
        for name, keyword in self.keywords.items():
            if keyword.use == "inputs":
                inputs += items_of(name, names)
            elif keyword.use not in ("output", "update") and name in names:
                inputs.append(name)
        return inputs

    def evaluate(self, tiles: Tiles) -> lang.Tile:
        """`tiles` has the values and the inputs."""
        values = [tiles[name] for name in self.values]
        ctx = _PlainContext(values, {name: tile for name, tile in tiles.items() if name not in self.values})
        for op in self.ops:
            op(cast(ep.EpilogueContext, ctx))
            ctx.tile = spread(ctx.tile, values[0])
        return ctx.tile


def stage_of_function(function: Callable[..., object], first: str) -> Stage:
    return Stage((ep.ElementwiseOp(function),), (first,))
