"""Takes a gradient back through a stage, in one pass that also sums over broadcast axes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from pytile import lang
from pytile.core.dtypes import BOOL, F32
from pytile.ops.elementwise.operators import MapAndSum
from pytile.torch.derived.copies import new_like
from pytile.torch.derived.rule import Run
from pytile.torch.derived.stages import Stage, spread
from pytile.torch.derived.study import Findings

_IS_MACHINERY = True


class Target(NamedTuple):
    """What a gradient must be. Its shape broadcasts against the stage's value."""

    shape: Sequence[int]
    dtype: torch.dtype
    into: Tensor | None = None


def type_in_kernel(value: object) -> lang.DType:
    """That of the tile which a function gets for an argument."""
    if not isinstance(value, Tensor):
        inner = getattr(value, "array", None)  # of a pt.Gathered or a pt.PerGroup
        return F32 if inner is None else type_in_kernel(inner)
    if value.dtype == torch.bool:
        return BOOL
    return lang.arithmetic_type(str(value.dtype).removeprefix("torch."))


@attrs.frozen(eq=False)
class _Recomputing:
    """Takes the cotangent, and the tiles that the slopes depend on."""

    stage: Stage
    dtypes: Mapping[str, lang.DType]
    reads: tuple[str, ...]
    names: tuple[str, ...]

    def __call__(self, cotangent: lang.Tile, *read: lang.Tile) -> Sequence[lang.Tile]:
        # The compiler drops all that is computed from the others.
        tiles = {name: lang.make_tile(cotangent.distribution or (), dtype, 0) for name, dtype in self.dtypes.items()}
        tiles |= {name: spread(tile, cotangent) for name, tile in zip(self.reads, read)}
        _, pullback = lang.vjp(
            lambda *given: self.stage.evaluate({**tiles, **dict(zip(self.names, given))}),
            *(tiles[name] for name in self.names),
        )
        return pullback(cotangent)


@attrs.frozen(eq=False)
class _Multiplying:
    """Takes the cotangent, and the slopes that were kept. Each of `slopes` is a number, or the name of one of those."""

    reads: tuple[str, ...]
    slopes: tuple[float | str, ...]

    def __call__(self, cotangent: lang.Tile, *kept: lang.Tile) -> Sequence[lang.Tile]:
        named = dict(zip(self.reads, kept))
        factors = [named[slope] if isinstance(slope, str) else slope for slope in self.slopes]
        # A value that was not chosen has no effect, even if its cotangent is infinite.
        return [lang.where(factor != 0, cotangent * factor, 0.0) for factor in factors]


class Pullback:
    """For one stage, one set of wanted names, and one dtype for each of its tiles."""

    def __init__(self, stage: Stage, dtypes: Mapping[str, lang.DType], findings: Findings, has_slopes: bool) -> None:
        """With `has_slopes` it is given the slopes themselves, and else the tiles from which to compute them."""
        self.stage = stage
        self.has_slopes = has_slopes
        self.reads = findings.reads
        if has_slopes:
            self.reads = tuple(name for name, slope in findings.slopes.items() if slope == name)
        self._dtypes = dtypes
        self._slopes = findings.slopes
        self._specs: dict[tuple[str, ...], MapAndSum] = {}

    def _spec(self, names: tuple[str, ...]) -> MapAndSum:
        if names not in self._specs:
            multiplying = _Multiplying(self.reads, tuple(self._slopes[name] for name in names))
            recomputing = _Recomputing(self.stage, self._dtypes, self.reads, names)
            self._specs[names] = MapAndSum(multiplying if self.has_slopes else recomputing)
        return self._specs[names]

    def __call__(
        self, run: Run, cotangent: Tensor, sources: Mapping[str, object], targets: Mapping[str, Target]
    ) -> dict[str, Tensor]:
        """`sources` has the `reads`. Gradients that must be equal are one tensor, which may be the cotangent."""
        gradients, written = {}, {}
        known: list[tuple[float | str, Tensor]] = [(1.0, cotangent)]
        for name, (shape, dtype, into) in targets.items():
            slope = self._slopes[name]
            equal = [each for its, each in known if its == slope and each.dtype == dtype and each.shape == tuple(shape)]
            if equal and into is None:
                gradients[name] = equal[0]
                continue
            gradients[name] = written[name] = new_like(cotangent, shape, dtype) if into is None else into
            if into is None:
                known.append((slope, written[name]))
        if written:
            run(self._spec(tuple(written)), [cotangent, *(sources[name] for name in self.reads)], [*written.values()])
        return gradients
