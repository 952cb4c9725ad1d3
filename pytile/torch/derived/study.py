"""Finds, from a trace that is thrown away, what a stage's gradients need."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.lang.dependence import Dependence
from pytile.lang.derivative import differentiate
from pytile.lang.registers import register_of
from pytile.lang.slopes import RULES, Slope
from pytile.lang.trace import ProgramTrace, T, kernel
from pytile.targets import get_target
from pytile.torch.derived.stages import Stage

# A value that was rounded on its way to the backward pass could land on the wrong side of a jump, or of a pole.
_WITH_JUMPS = {"select", "abs", "max", "min", "clip", "relu", "leaky_relu", "mod"}
_WITH_POLES = {"div", "reciprocal", "sqrt", "rsqrt", "pow", "log", "log2", "log1p"}
_SMOOTH = RULES.keys() - _WITH_JUMPS - _WITH_POLES
_ANY_TARGET = "gfx942"  # nothing is compiled


class Findings(NamedTuple):
    """For each wanted name, its slope is a number, or else equals that of a name: its own, or an earlier one."""

    slopes: Mapping[str, float | str]
    reads: tuple[str, ...]  # the tiles that the slopes depend on
    is_smooth: bool  # rounding those changes the slopes only a little
    needs_the_gemm: bool  # as for the coordinates of its elements


@attrs.define(eq=False)
class _Somewhere:
    """A slice that notes whether it was asked for its place."""

    distribution: lang.TileDistribution
    number: int = 0
    was_asked: bool = False

    @property
    def origin(self) -> tuple[lang.Index, ...]:
        self.was_asked = True
        return lang.block_id(0), lang.block_id(1)

    @property
    def whole_shape(self) -> tuple[lang.Index, ...]:
        self.was_asked = True
        return lang.block_id(2) + 1, lang.block_id(2) + 2

    def require_whole(self, axes: Sequence[int], what: str, may_be_padded: bool = False) -> None:
        self.was_asked = True

    def without_padding(self, tile: T, fill: float) -> T:
        return tile


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, float) and isinstance(other, float) and one == other)


def _name_slopes(wanted: Sequence[str], slopes: Sequence[Slope | None]) -> dict[str, float | str]:
    named: dict[str, float | str] = {}
    for name, slope in zip(wanted, slopes):
        if slope is None:
            named[name] = 0.0
        elif isinstance(slope.factor, float) and slope.mask is None:
            named[name] = slope.factor
        else:
            equal = (other for other, its in zip(wanted, slopes) if its and all(map(_is_same, slope, its)))
            named[name] = next(equal)
    return named


def study(stage: Stage, dtypes: Mapping[str, lang.DType], wanted: Sequence[str]) -> Findings:
    """`dtypes` has those of the stage's values and inputs, as its ops get them. It refuses what has no derivative."""
    most = 2**16 - 1
    with ProgramTrace(get_target(_ANY_TARGET), frozenset()).launch("study", [most, most, most], 1):
        distribution = lang.default_distribution((16, 16))
        tiles = {name: lang.make_tile(distribution, dtype) for name, dtype in dtypes.items()}
        place = kernel().slice = _Somewhere(distribution)
        found = differentiate(
            lambda *given: stage.evaluate({**tiles, **dict(zip(wanted, given))}), [+tiles[name] for name in wanted]
        )
        dependence = Dependence([register_of(tile) for tile in tiles.values()], [], distribution.slots)
        body = kernel().scopes[-1].body
        for position, op in enumerate(body):
            dependence.follow(op, position)
        body.clear()  # it reads tiles that hold nothing
    terms = [register_of(term) for slope in found.slopes if slope for term in slope if isinstance(term, lang.Tile)]
    positions = dependence.arguments_of(terms)
    reads = tuple(name for position, name in enumerate(tiles) if position in positions)
    return Findings(_name_slopes(wanted, found.slopes), reads, found.functions <= _SMOOTH, place.was_asked)


def study_in_epilogue(
    stage: Stage, dtypes: Mapping[str, lang.DType], wanted: Sequence[str], has_float_sums: bool
) -> Findings:
    """What cannot be studied is left to the GEMM's own trace, which has all that an op may use, and the last word."""
    if has_float_sums:  # or else a value may be of either type
        with contextlib.suppress(SpecError):
            return study(stage, dtypes, wanted)
    return Findings({name: name for name in wanted}, tuple(dtypes), is_smooth=False, needs_the_gemm=True)
