"""The registers behind a tile: how they are declared, shared with views, widened, read and written."""

import sys
from collections.abc import Sequence
from typing import TypeVar, cast

import attrs

from pytile.core.dtypes import DType
from pytile.core.origin import Origin, here, is_built_in, refuse
from pytile.ir import ops
from pytile.ir.steps import Step
from pytile.ir.values import Operand, Register, Slot, counted, slot_variable
from pytile.lang.placement import require_current_threads, slot_map
from pytile.lang.trace import Scope, Slice, emit, in_reference, is_tracing, kernel
from pytile.layout.distribution import TileDistribution

_Tile = TypeVar("_Tile", bound="TileBase")


@attrs.define(eq=False)
class _Storage:
    """What a tile shares with its views."""

    register: Register
    scope: Scope | None  # in which the register was declared
    slice: Slice | None  # for which an epilogue's function made it
    widened_at: Origin | None = None


class TileBase:
    """A tile without its operators."""

    # A run-time body may widen a tile. The check of Python's state sees only the `__dict__` of pytile's objects.
    __slots__ = ("_storage", "distribution")

    def __init__(self, dtype: DType, distribution: TileDistribution | None, name: str = "t") -> None:
        if distribution is not None:
            require_current_threads(distribution)
        self.distribution = distribution
        register = Register(name, dtype, distribution.slots if distribution else 1)
        if in_reference():
            self._storage = _Storage(register, None, None)
        else:
            self._storage = _Storage(register, kernel().scopes[-1], kernel().slice if distribution else None)
            if distribution is None:
                kernel().scalars.add(register)
        emit(ops.Declare, register)

    @property
    def dtype(self) -> DType:
        return register_of(self).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        register_of(self)  # which refuses a tile whose shape depends on a branch
        part = kernel().slice if is_tracing() else None
        if part and self.distribution == part.distribution and not is_built_in(sys._getframe(1)):
            # An epilogue's function is written for the whole result, whose lengths may be run-time indices.
            return cast("tuple[int, ...]", part.whole_shape)
        return self.distribution.lengths if self.distribution else ()


def register_of(tile: TileBase) -> Register:
    """Refuses a tile whose register may not be used here."""
    storage = tile._storage
    if storage.widened_at and is_tracing() and storage.scope not in kernel().scopes:
        refuse(
            f"this tile was widened in place at {storage.widened_at}, inside a run-time body that has ended. Give "
            "it its final dtype and shape beforehand, with lang.cast_tile or lang.make_tile."
        )
    if storage.slice and is_tracing() and (part := kernel().slice) and part.number != storage.slice.number:
        refuse(
            "this tile is left from another slice of the result. Python calls an epilogue's function for each "
            "slice, so compute the tile anew in each call."
        )
    return storage.register


def distribution_of(tile: TileBase) -> TileDistribution:
    """Of a tile that is known to have axes."""
    assert tile.distribution is not None
    return tile.distribution


def view_as(tile: _Tile, distribution: TileDistribution | None) -> _Tile:
    """The same registers, taken to hold other elements."""
    view = object.__new__(type(tile))
    view.distribution = distribution
    view._storage = tile._storage
    return view


def pinned(tile: _Tile) -> _Tile:
    """A view that stays with the present registers, even if the tile is widened."""
    view = view_as(tile, tile.distribution)
    view._storage = attrs.evolve(tile._storage)
    return view


def move_pinned(view: TileBase, copy: TileBase) -> None:
    """Has a pinned view read the copy from now on."""
    view._storage = copy._storage


def widen(tile: TileBase, result: TileBase) -> None:
    """Has the tile take over the result's registers. Its views follow, unless the shape changes."""
    scopes = kernel().scopes
    entered = scopes[scopes.index(tile._storage.scope) + 1 :] if tile._storage.scope in scopes else []
    if any(isinstance(scope.header, ops.For) for scope in entered):
        refuse(
            f"this update in place would turn a {tile.shape} tile of {tile.dtype} into a {result.shape} tile of "
            f"{result.dtype}, and a run-time loop carries it from round to round. Give it that dtype and shape "
            "before the loop, or round on purpose with `tile.assign(...)`."
        )
    if result.shape != tile.shape:
        tile._storage = result._storage
        tile.distribution = result.distribution
    tile._storage.register = register_of(result)
    tile._storage.scope = scopes[-1]
    tile._storage.widened_at = here()


def own_element(value: TileBase, result: TileDistribution | None) -> Slot:
    """Where a thread holds the element of `value` that broadcasts to its slot of `result`."""
    if value.distribution is None:
        return Slot(register_of(value), 0)
    have = value.shape
    want = result.lengths if result else ()
    if result is None or len(have) > len(want) or any(a not in (1, b) for a, b in zip(have[::-1], want[::-1])):
        refuse(f"a tile of shape {have} does not broadcast to {want}; give both one shape, or an axis of length 1.")
    index = slot_map(value.distribution, result, (0,) * len(have))
    if index is None:
        refuse(
            f"two tiles of shapes {have} and {want} keep their elements in different threads; load one with "
            "lang.load_tile(window, like=other), or move it with lang.redistribute(tile, other.distribution). If they "
            "come from two products, give both the same `block_warps`."
        )
    return Slot(register_of(value), index)


def compute_step(result: _Tile, function: str, operands: Sequence[Operand]) -> _Tile:
    """Sets each slot of `result` to one of the IR's functions of the operands, and returns it."""
    register = register_of(result)
    target = Slot(register, counted(slot_variable(register.slots)))
    emit(ops.Compute, register.slots, (Step(target, function, tuple(operands), here(kernel().part)),))
    return result
