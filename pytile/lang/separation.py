"""Proves that a predicate is false, or true, for all pairs of two sets of elements, from a few ranges on each side."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import TypeAlias

import attrs
import numpy as np

from pytile.core.dtypes import BOOL, I64
from pytile.core.errors import SpecError
from pytile.core.index import Expr, refuse_inverted_bool
from pytile.core.origin import definition_of, here, refuse
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Constant, Slot
from pytile.lang.dependence import Application, Dependence, Opaque, Part, Reading, Term
from pytile.lang.intervals import Interval, bounds_of, unknown
from pytile.lang.keys import key_range, to_keys
from pytile.lang.recording import recording_on
from pytile.lang.registers import own_element, register_of
from pytile.lang.selection import clip
from pytile.lang.tile import Tile, elementwise, largest_distribution, make_tile, with_dtype
from pytile.lang.trace import emit, in_reference, kernel
from pytile.layout.distribution import TileDistribution

_Ranges: TypeAlias = Sequence[tuple[Tile, Tile]]


@attrs.frozen(eq=False)
class Separated:
    """A predicate, as `lang.separate` has taken it apart.

    `first_terms` and `second_terms` are the values of one side that the rest of the predicate is made from, as int64
    tiles in the order of those values. `is_opaque` says that the result depends on something of both sides that cannot
    be bounded. `used` says whether the result may depend on each argument, the first side's and then the second's.
    """

    first_terms: list[Tile]
    second_terms: list[Tile]
    is_opaque: bool
    used: tuple[bool, ...]
    _formula: tuple[Part, ...] = attrs.field(repr=False)

    def decide(self, first_ranges: _Ranges, second_ranges: _Ranges) -> tuple[Tile, Tile]:
        """Two bool tiles: the predicate is proved false for every pair of elements, and proved true for every pair.

        Each side gives `(least, greatest)` for each of its terms, as int64 scalars or tiles that broadcast together.
        Nothing else of the traced call is read, so this may be in any run-time body, or in another launch.
        """
        terms = [part for part in self._formula if isinstance(part, Term)]
        first = _paired("first", [term for term in terms if not term.is_second], first_ranges)
        second = _paired("second", [term for term in terms if term.is_second], second_ranges)
        ranges = first | second
        layout = largest_distribution([end for pair in ranges.values() for end in pair])

        intervals: dict[Part, Interval] = {}
        for part in self._formula:
            if isinstance(part, Term):
                least, greatest = (clip(_spread(end, layout), *key_range(part.dtype)) for end in ranges[part])
                intervals[part] = Interval(least, greatest, part.dtype)
            elif isinstance(part, Constant):
                key = to_keys(elementwise("copy", part.dtype, part))
                intervals[part] = Interval(key, key, part.dtype)
            elif isinstance(part, Application):
                intervals[part] = bounds_of(part.function, part.dtype, [intervals[each] for each in part.operands])
            else:
                intervals[part] = unknown(part.dtype)

        result = intervals[self._formula[-1]]
        return make_tile(layout or (), BOOL, result.greatest == 0), make_tile(layout or (), BOOL, result.least == 1)


def _paired(side: str, terms: Sequence[Term], ranges: _Ranges) -> dict[Term, tuple[Tile, Tile]]:
    if not isinstance(ranges, Sequence) or len(ranges) != len(terms):
        refuse(
            f"`decide` takes a range for each of the {len(terms)} {side} terms, and got {ranges!r}; give a list with "
            f"`(least, greatest)` for each of `{side}_terms`."
        )
    for position, pair in enumerate(ranges):
        is_pair = isinstance(pair, Sequence) and len(pair) == 2
        if not is_pair or not all(isinstance(end, Tile) and end.dtype == I64 for end in pair):
            refuse(
                f"a range is two tiles of int64, and that of {side} term {position} is {pair!r}; give the term's "
                "least and greatest, as `lang.reduce(term, 'min')` and `lang.reduce(term, 'max')` do."
            )
    return dict(zip(terms, ranges))


def _spread(tile: Tile, layout: TileDistribution | None) -> Tile:
    """A scalar stays one."""
    return tile if tile.distribution in (None, layout) else make_tile(layout or (), tile.dtype, tile)


def _layout_of_arguments(first: Sequence[Tile], second: Sequence[Tile]) -> TileDistribution | None:
    for name, side in (("first", first), ("second", second)):
        if not isinstance(side, tuple | list) or not all(isinstance(tile, Tile) for tile in side):
            refuse(
                f"lang.separate takes a tuple of tiles for each side, and got {name}={side!r}; write `(tile,)` for "
                "one, and make a scalar of an index with `lang.cast_tile(index, 'int32')`."
            )
    tiles = [*first, *second]
    layout = largest_distribution(tiles)
    if any(tile.distribution not in (None, layout) for tile in tiles):
        refuse(
            "the tiles of lang.separate must be scalars or have one shape and distribution, and these differ: "
            f"{', '.join(str(tile.shape) for tile in tiles)}. Make them from one tile's coordinates, or use "
            "lang.redistribute."
        )
    return layout


def _truth_of(predicate: Callable[..., object], returned: object, layout: TileDistribution | None) -> Tile:
    start = f"{definition_of(predicate)}: the predicate given to lang.separate returned {returned!r}"
    refuse_inverted_bool(returned)
    if isinstance(returned, Real | np.bool_):
        return with_dtype(bool(returned), BOOL)
    if not isinstance(returned, Tile | Expr):
        raise SpecError(f"{start}; it must return one tile, index or number.")
    truth = with_dtype(returned, BOOL)
    lengths = layout.lengths if layout else ()
    if len(truth.shape) > len(lengths) or any(a not in (1, b) for a, b in zip(truth.shape[::-1], lengths[::-1])):
        raise SpecError(f"{start} for arguments of shape {lengths}; it must work element by element, with no new axes.")
    return _spread(truth, layout)


def _read_keys(term: Term, reading: Reading, layout: TileDistribution | None) -> Tile:
    operand = reading.operand
    is_scalar = not isinstance(operand, Slot) or operand.register in kernel().scalars
    copy = Tile(term.dtype, None if is_scalar else layout, "term")
    # At the predicate's own line, since an index at one of pytile's is trusted to keep to 32 bits.
    step = Step(own_element(copy, copy.distribution), "copy", (operand,), reading.origin)
    emit(ops.Compute, register_of(copy).slots, (step,))
    return to_keys(copy)


def _emit_with_terms(
    traced: Sequence[ops.Op], readings: dict[Term, Reading], layout: TileDistribution | None
) -> dict[Term, Tile]:
    """Emits the ops anew, and copies each term where it is read, since a later op may overwrite it."""
    keys = {}
    for position in range(len(traced) + 1):
        for term, reading in readings.items():
            if reading.position == position:
                keys[term] = _read_keys(term, reading, layout)
        if position < len(traced):
            kernel().scopes[-1].body.append(traced[position])
    return keys


def _separate(predicate: Callable[..., object], first: Sequence[Tile], second: Sequence[Tile]) -> Separated:
    # 1. Trace the predicate on copies, and take its ops back.
    layout = _layout_of_arguments(first, second)
    copies = [+tile for tile in (*first, *second)]
    registers = [register_of(copy) for copy in copies]  # now, since an update in place may widen a copy
    body = kernel().scopes[-1].body
    start = len(body)
    truth = _truth_of(predicate, predicate(*copies), layout)
    traced = body[start:]
    del body[start:]

    # 2. Find the formula of the result.
    dependence = Dependence(registers[: len(first)], registers[len(first) :], layout.slots if layout else 1)
    for position, op in enumerate(traced):
        dependence.follow(op, position)
    at_end = Reading(len(traced), own_element(truth, truth.distribution), here(kernel().part))
    formula = dependence.formula_of(dependence.read(at_end, register_of(truth).slots))
    used = dependence.arguments_of([register_of(truth)])

    # 3. Compute its terms. The other ops stay, in case they have effects; compilers drop those that have none.
    readings = {part: dependence.readings[part] for part in formula if isinstance(part, Term)}
    keys = _emit_with_terms(traced, readings, layout)
    return Separated(
        first_terms=[keys[term] for term in readings if not term.is_second],
        second_terms=[keys[term] for term in readings if term.is_second],
        is_opaque=any(isinstance(part, Opaque) for part in formula),
        used=tuple(position in used for position in range(len(copies))),
        formula=tuple(formula),
    )


def separate(predicate: Callable[..., object], first: Sequence[Tile], second: Sequence[Tile]) -> Separated:
    """Traces an elementwise `predicate(*first, *second)` once, on copies, and takes it apart by the two sides.

    What depends on one side only is computed exactly, and gives the terms. `Separated.decide` bounds the rest from the
    terms' ranges. The tiles are scalars, or have one shape and distribution. The result is true where it is not 0.
    """
    if not callable(predicate):
        refuse(f"lang.separate takes a predicate and then two tuples of tiles, not {predicate!r} first.")
    if in_reference():
        refuse("lang.separate has no meaning in a reference; call the predicate on every pair of elements there.")
    with recording_on(None):  # lang.vjp counts on its ops staying where they are
        return _separate(predicate, first, second)
