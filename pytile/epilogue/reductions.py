"""Reductions of the result. No block waits for another: each slice leaves its share, and a last launch joins them."""

import math

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.origin import refuse
from pytile.lang.across import identity
from pytile.lang.trace import ProgramTrace
from pytile.lang.view import repeats_along, tensor_of
from pytile.layout.transforms import packed_strides

# For each op of `reduce_into`, that of `lang.reduce`.
REDUCED_BY = {"sum": "sum", "max": "max", "min": "min", "atomic_add": "sum", "atomic_max": "max"}
_JOINING_WARPS = 4


def require_use(op: str, name: str, is_update: bool) -> None:
    if op.startswith("atomic") != is_update:
        use = "output" if is_update else "update"
        refuse(f"{op!r} into {name} needs ep.Keyword({name!r}, {use!r}, reduces=True); declare that.")


def _combined(op: str, one: lang.Tile, other: lang.Tile) -> lang.Tile:
    if op == "sum":
        return one + other
    return lang.maximum(one, other) if op == "max" else lang.minimum(one, other)


@attrs.frozen
class _Shares:
    """A workspace with a place for each slice's share."""

    view: lang.TensorView  # [batch, m, n], of which the reduced axes count slices
    op: str
    slice_lengths: tuple[int, ...]


class Reduction:
    """One further output, seen as [batch, m, n] with a stride of 0 along what is reduced."""

    def __init__(self, name: str, view: lang.TensorView, program: ProgramTrace | None) -> None:
        """Without a program there is no last launch, so only atomics can serve."""
        self.name = name
        self.view = view
        self._program = program
        self._is_reduced = [zeros == {True} for zeros in repeats_along(view)]
        self._shares: _Shares | None = None

    @property
    def is_atomic(self) -> bool:
        return tensor_of(self.view).role == "update"

    @property
    def slice_lengths(self) -> tuple[int, ...] | None:
        """Those that every slice must have, once one has left a share."""
        return self._shares.slice_lengths if self._shares else None

    def take(self, op: str, values: lang.Tile, valid: lang.Tile, out: lang.TileWindow) -> None:
        """Reduces the slice that `out` stands on."""
        require_use(op, self.name, self.is_atomic)
        axes = [axis for axis in (0, 1) if self._is_reduced[1 + axis]]
        without_padding = lang.where(valid, values, identity(REDUCED_BY[op], values.dtype))
        share = lang.reduce(without_padding, REDUCED_BY[op], axes, keepdims=True)
        if self.is_atomic:
            lang.update_tile(lang.make_tile_window(self.view, share.shape, out.origin), share, op)
        else:
            self._leave(op, share, out)

    def _leave(self, op: str, share: lang.Tile, out: lang.TileWindow) -> None:
        if self._program is None or {True, False} in repeats_along(self.view):
            raise SpecError(
                f"ReduceOp({op!r}, to={self.name!r}) needs one problem, and axes that take all or none of its rows, of "
                "its columns and of its batch; use 'atomic_add' or 'atomic_max', which take any."
            )
        # The elements of the result along each axis that come down to one place in the workspace.
        grains = [size if is_reduced else 1 for size, is_reduced in zip((1, *out.lengths), self._is_reduced)]
        if self._shares is None:
            self._shares = _Shares(self._allocate(self._program, share.dtype, grains), op, out.lengths)
        first = (self._shares.op, self._shares.view.dtype, self._shares.slice_lengths)
        if (op, share.dtype, out.lengths) != first:
            raise SpecError(
                f"{self.name} takes the {op} of a {share.dtype} slice of {out.lengths}, after the {first[0]} of a "
                f"{first[1]} slice of {first[2]}; reduce every slice alike."
            )
        origin = [at // grain for at, grain in zip(out.origin, grains)]
        lang.store_tile(lang.make_tile_window(self._shares.view, share.shape, origin), share)

    def _axes(self) -> tuple[list[int], list[int]]:
        """Those that are reduced, and those that are kept."""
        reduced = [axis for axis in range(3) if self._is_reduced[axis]]
        return reduced, [axis for axis in range(3) if axis not in reduced]

    def _allocate(self, program: ProgramTrace, dtype: lang.DType, grains: list[int]) -> lang.TensorView:
        """In memory the reduced axes come first, so that `join` sees a matrix with a column for each output."""
        counts = [lang.ceil_div(length, grain) for length, grain in zip(self.view.shape, grains)]
        reduced, kept = self._axes()
        order = reduced + kept
        space = program.workspace(self.name, dtype, [counts[axis] for axis in order])
        strides = dict(zip(order, packed_strides(space.shape)))
        return space.with_descriptor(lang.make_naive_tensor_descriptor(counts, [strides[axis] for axis in range(3)]))

    def _as_one_row(self) -> lang.TensorView:
        reduced, kept = self._axes()
        transforms = [lang.make_freeze_transform(0) for _ in reduced]
        transforms += [lang.make_insert_transform(1), lang.make_merge_transform([self.view.shape[at] for at in kept])]
        lower_ids = [*([axis] for axis in reduced), [], kept]
        upper_ids = [*([] for _ in reduced), [0], [1]]
        return self.view.transform(transforms, lower_ids, upper_ids)

    def join(self, name: str) -> None:
        """Traces the last launch, if there are shares to join."""
        if self._program is None or self._shares is None:
            return
        op, view = self._shares.op, self._shares.view
        reduced, kept = self._axes()
        count = math.prod(view.shape[axis] for axis in reduced)
        width = math.prod(view.shape[axis] for axis in kept)
        shares = view.with_descriptor(lang.make_naive_tensor_descriptor_packed((count, width)))
        tile = (64, 32) if kept else (2048, 1)
        neutral = identity(op, shares.dtype)
        with self._program.launch(name, [lang.ceil_div(width, tile[1])], _JOINING_WARPS, auxiliary=True):
            left = lang.block_id() * tile[1]
            total = lang.make_tile(lang.default_distribution(tile), shares.dtype, neutral, "total")
            for top in lang.range(0, count, tile[0], name="top"):
                loaded = lang.load_tile(lang.make_tile_window(shares, tile, (top, left)), neutral)
                total.assign(_combined(op, total, loaded))
            total = lang.reduce(total, op, 0, keepdims=True)
            lang.store_tile(lang.make_tile_window(self._as_one_row(), total.shape, (0, left)), total)
