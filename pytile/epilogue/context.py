"""What an epilogue op works with."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import attrs
import numpy as np

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import DType, DTypeLike
from pytile.core.origin import refuse
from pytile.epilogue.keywords import Keyword, call_with_keywords, has_own_shape, widened
from pytile.epilogue.reductions import REDUCED_BY, Reduction, require_use
from pytile.epilogue.shaped import reduce_blocks
from pytile.epilogue.slices import contiguous_in_result, default_lds_dtype, slice_layout, storing_distribution
from pytile.epilogue.whole import SliceOfResult, standing_for_the_whole
from pytile.ir.values import LdsBuffer, Scalar
from pytile.lang.promotion import type_of
from pytile.lang.tile import Value, scalar_tile
from pytile.lang.typed_arrays import type_in_reference, typed
from pytile.lang.window import ArrayWindow, record_use
from pytile.layout.curve import SpaceFillingCurve

_IS_MACHINERY = True


@attrs.define
class Run:
    """One run of a chain over an accumulator: the part of the context that only the runner sees."""

    numbers: Mapping[str, object]  # a `Scalar` each, or in the reference its value
    accumulator_dtype: DType
    declared: Callable[[], Mapping[str, Keyword]]
    reductions: Mapping[str, Reduction] = attrs.Factory(dict)
    lds_is_idle: bool = False
    is_only_tile: bool = False
    makes_codes: bool = False  # an op declares the result's dtype
    lds_taken: dict[str, list[LdsBuffer]] = attrs.Factory(dict)  # by the op's label
    turns: Counter[str] = attrs.Factory(Counter)
    own_windows: Mapping[str, lang.TileWindow] = attrs.Factory(dict)  # the current slice's
    # What the ops have done with the current slice.
    lds_windows: list[lang.TileWindow] = attrs.Factory(list)
    reduced_into: list[str] = attrs.Factory(list)
    assigned: list[object] = attrs.Factory(list)  # to `ctx.tile` by the current op, before they were spread


class EpilogueContext:
    """One slice of the accumulator, on its way to memory. In `spec.reference` the slice is the whole float64 result.

    `working_tile` starts as the slice, in the accumulator's distribution. `out_tile` is None until an op has loaded
    it from LDS. `out_window` and `aux_windows` (by name) must be moved from slice to slice by an op.
    `parts` has the slice's sums for a `NarrowingOp`.
    """

    working_tile: lang.Tile

    def __init__(
        self, out_window: lang.TileWindow, aux_windows: dict[str, lang.TileWindow], curve: SpaceFillingCurve, run: Run
    ) -> None:
        self.out_window = out_window
        self.aux_windows = aux_windows
        self.curve = curve
        self.access = 0
        self.out_tile: lang.Tile | None = None
        self.parts: Sequence[lang.Tile] = ()
        self._run = run
        self._default_lds_dtype = default_lds_dtype(out_window.dtype, run.accumulator_dtype)
        self._lds_dtype = self._default_lds_dtype
        self._is_left_in_lds = False
        self._readers: dict[tuple[int, ...], lang.TileDistribution] = {}  # by the slice's lengths
        self._slice_buffers: dict[tuple[DType, tuple[int, ...]], lang.TensorView] = {}
        self._reference_buffers: dict[tuple[DType, tuple[int, ...]], ArrayWindow] = {}
        self._named_buffers: dict[str, tuple[object, lang.TensorView]] = {}

    # ---- Where the slice is ----

    @property
    def is_reference(self) -> bool:
        """Whether `spec.reference` runs the op, on NumPy arrays, with no threads and no LDS of the op's own."""
        return isinstance(self.out_window, ArrayWindow)

    @property
    def num_access(self) -> int:
        return self.curve.num_access

    @property
    def step(self) -> tuple[int, ...]:
        """The move to the next slice; zeros after the last."""
        return self.curve.forward_step(self.access) if self.access + 1 < self.num_access else (0, 0)

    @property
    def is_only_tile(self) -> bool:
        """Whether the block is known to run the chain on this accumulator alone, with no other before or after."""
        return self._run.is_only_tile

    @property
    def coordinates(self) -> tuple[lang.Tile, ...]:
        """The row and the column in the GEMM's result of each element of `tile`, as int32 tiles."""
        return lang.tile_coordinates(self._looked_at(), self._distribution)

    @property
    def valid(self) -> lang.Tile:
        """Which elements of `tile` lie inside the result. The others hold padding."""
        return lang.tile_mask(self._looked_at(), self._distribution)

    def take_turn(self, name: str) -> int:
        """How often any op has asked by this name for this accumulator, for ops that share a ring of buffers."""
        self._run.turns[name] += 1
        return self._run.turns[name] - 1

    def _looked_at(self) -> lang.TileWindow:
        """The result's window, noting that it was used where it stands."""
        if not self.is_reference:
            record_use(self.out_window, "look")
        return self.out_window

    # ---- Values ----

    @property
    def tile(self) -> lang.Tile:
        """The current value: `out_tile` once there is one, and `working_tile` before."""
        if self.out_tile is not None:
            return self.out_tile
        if self._is_left_in_lds:
            refuse("the slice was cast into LDS and not loaded again; put ep.LoadFromLdsOp() after the cast.")
        return self.working_tile

    @tile.setter
    def tile(self, value: Value) -> None:
        self._run.assigned.append(value)
        if self.out_tile is None:
            self.working_tile = self._spread(value)
        else:
            self.out_tile = self._spread(value)

    @property
    def _distribution(self) -> lang.TileDistribution | None:
        """None in the reference."""
        tile = self.tile
        return tile.distribution if isinstance(tile, lang.Tile) else None

    def _spread(self, value: Value) -> lang.Tile:
        """The value with the shape of `tile`."""
        old = self.tile
        if self.is_reference:
            spread = np.broadcast_to(np.asarray(value), old.shape)
            return cast("lang.Tile", typed(spread, type_in_reference(value), as_float64=True))
        if isinstance(value, lang.Tile) and value.shape == old.shape:
            return value
        return lang.make_tile(old.distribution or (), type_of(value), value)

    def __contains__(self, name: object) -> bool:
        """Whether the call was given this keyword."""
        return name in self._run.numbers or name in self.aux_windows or name in self._run.own_windows

    def read(self, name: str) -> lang.Tile:
        """A keyword's value: a scalar for a number, else the array's elements, laid out as `tile`.

        Floats come as fp32, and integers in the type of their arithmetic.
        """
        if name in self._run.numbers:
            number = self._run.numbers[name]
            return scalar_tile(number) if isinstance(number, Scalar) else cast("lang.Tile", number)
        if name not in self.aux_windows:
            refuse(f"the op reads {name!r}{self._why_absent(name, '`inputs` or `scalars`')}")
        window = self.aux_windows[name]
        return widened(lang.load_tile(window, distribution=self._distribution), window.dtype)

    def own_window(self, name: str) -> lang.TileWindow:
        """The slice's part of a keyword that has a `block` or `widths`. It is not to be moved.

        With `widths`, it has the slice's rows and all the array's columns. With a `block`, it has an element for each
        of the slice's blocks; where slices cut blocks, for each piece of `gcd(block, slice)`, so that elements repeat.
        """
        if name in self.aux_windows or name in self._run.numbers:
            refuse(f"the op asks for {name!r}'s own window, but declares it with no `block` or `widths`; use ctx.read.")
        if name not in self._run.own_windows:
            refuse(f"the op asks for the own window of {name!r}{self._why_absent(name, '`declare_keywords`')}")
        return self._run.own_windows[name]

    def _why_absent(self, name: str, lists: str) -> str:
        """The end of a sentence about a name that has no window. `lists` are where an op would declare it."""
        argument = str(name).partition("[")[0]
        keyword = self._run.declared().get(argument)
        if name == "out":
            return ", which is the result; its window is ctx.out_window."
        if keyword is None:
            return f" without declaring it; list it in the op's {lists}."
        if keyword.reduces:
            return ", which is declared as a reduction; only ctx.reduce_into reaches it."
        if has_own_shape(keyword) and name in self:
            return ", which has a shape of its own; ctx.own_window reaches it."
        if keyword.use == "inputs" and name == argument:
            return f", which is declared as a list; name an item, as in '{argument}[0]'."
        return f", which this call does not give; pass it, or ask `{str(name)!r} in ctx` first."

    def apply(self, function: Callable[..., object], *values: lang.Tile) -> lang.Tile:
        """`function(tile, ...)`, as an epilogue's function: its further parameters are read by name.

        Declare them with `ep.function_keywords`. `values` take the place of `tile`. The result is laid out as `tile`,
        which stays as it is.
        """
        with self._standing_for_the_whole():
            result = call_with_keywords(function, [*map(self._widened, values or [self.tile])], self, self.read)
        return self._spread(cast("Value", result))  # which refuses anything else

    def _widened(self, value: lang.Tile) -> lang.Tile:
        return lang.cast_tile(value, dtypes.arithmetic_type(self._type_of(value)))

    def _type_of(self, value: lang.Tile) -> DType:
        return type_in_reference(value) if self.is_reference else value.dtype

    def _standing_for_the_whole(self) -> contextlib.AbstractContextManager[None]:
        distribution = self._distribution
        if distribution is None:
            return contextlib.nullcontext()
        return standing_for_the_whole(SliceOfResult(self.out_window, distribution, self.access, lambda: self.valid))

    # ---- Ways out, beside a plain store to a window ----

    def reduce_into(self, name: str, value: Value, op: str) -> None:
        """Reduces a value, laid out as `tile`, into the keyword that was declared with `reduces=True`.

        An "output" takes "sum", "max" or "min", once for each slice. An "update" takes "atomic_add" or "atomic_max".
        Padding is left out. Every thread must reach the call. In the reference it does nothing.
        """
        if op not in REDUCED_BY:
            refuse(f"reduce_into has op={op!r}; choose from {', '.join(map(repr, REDUCED_BY))}.")
        if self.is_reference:
            return
        of_blocks = self._run.declared()[name] if name in self._run.own_windows else None
        if name not in self._run.reductions and not (of_blocks and of_blocks.reduces):
            refuse(f"the op reduces into {name!r} without declaring it as a reduction; see ep.Keyword's `reduces`.")
        values = self._spread(value)
        values = lang.cast_tile(values, dtypes.arithmetic_type(values.dtype))
        if of_blocks:
            require_use(op, name, of_blocks.use == "update")
            reduce_blocks(self.own_window(name), op, values, self.valid)
        else:
            self._run.reductions[name].take(op, values, self.valid, self.out_window)
        self._run.reduced_into.append(name)

    def note_store(self, name: str = "out") -> None:
        """Tells the chain that the op has stored this slice of an output in parts, through windows made by `at`."""
        windows = {"out": self.out_window, **self.aux_windows, **self._run.own_windows}
        if name not in windows:
            refuse(f"the op stores to {name!r}{self._why_absent(name, '`outputs`')}")
        if not self.is_reference:
            record_use(windows[name], "store")

    # ---- LDS ----

    @property
    def lds_is_idle(self) -> bool:
        """Whether no thread can still be using the LDS that the chain takes next, so that a write needs no barrier."""
        return self._run.lds_is_idle

    @property
    def lds_dtype(self) -> DType:
        """The type of the two LDS windows. Each slice starts with the default, and setting None restores it.

        The default is the result's type, or the accumulator's for an 8-bit result that `QuantizeOp` has not rounded.
        """
        return self._lds_dtype

    @lds_dtype.setter
    def lds_dtype(self, dtype: DTypeLike | None) -> None:
        if dtype is not None:
            self._lds_dtype = dtypes.element_type(dtype, "ctx.lds_dtype")
            return
        value = self.working_tile if self.out_tile is None else self.out_tile
        has_codes = self._run.makes_codes and self._type_of(value) == self.out_window.dtype
        self._lds_dtype = self.out_window.dtype if has_codes else self._default_lds_dtype

    @property
    def lds_write_window(self) -> lang.TileWindow:
        """A slice's worth of LDS. Storing to it converts to `lds_dtype`."""
        return self._lds_window()

    @property
    def lds_read_window(self) -> lang.TileWindow:
        """The same LDS, with a distribution whose threads hold runs that are contiguous in the result."""
        return self._lds_window()

    def _lds_window(self) -> lang.TileWindow:
        out, dtype = self.out_window, self._lds_dtype
        key = dtype, out.lengths
        self._run.lds_is_idle = False
        if self.is_reference:
            whole = self._reference_buffers.setdefault(key, ArrayWindow(np.full(out.lengths, np.nan), dtype))
            self._run.lds_windows.append(cast("lang.TileWindow", whole))
            return self._run.lds_windows[-1]
        if out.lengths not in self._readers:
            self._readers[out.lengths] = storing_distribution(out)
        if key not in self._slice_buffers:
            writer = getattr(self.working_tile if self.out_tile is None else self.out_tile, "distribution", None)
            layout = slice_layout(writer, self._readers[out.lengths], dtype, contiguous_in_result(out.view))
            self._slice_buffers[key] = lang.allocate_lds(layout, dtype, "c")
        window = lang.make_tile_window(self._slice_buffers[key], out.lengths, None, self._readers[out.lengths])
        self._run.lds_windows.append(window)
        return window

    def leave_in_lds(self, tile: lang.Tile) -> None:
        """Says that the value is now `tile` as it lies in LDS, so `ctx.tile` is refused until an op sets `out_tile`."""
        self.working_tile = tile
        self.out_tile = None
        self._is_left_in_lds = True

    def allocate_lds(
        self, layout: lang.TensorDescriptor | Sequence[int], dtype: DTypeLike, name: str, stages: int = 1
    ) -> lang.TensorView:
        """As `lang.allocate_lds`, but every slice and every op that gives this name gets the same buffer."""
        if self.is_reference:
            refuse("spec.reference has no LDS for an op's own use; compute the op's meaning if `ctx.is_reference`.")
        if not isinstance(layout, lang.TensorDescriptor):
            layout = lang.make_naive_tensor_descriptor_packed(layout)
        wanted = (layout.lengths, layout.element_space_size, dtypes.element_type(dtype).name, stages)
        if name not in self._named_buffers:
            self._named_buffers[name] = wanted, lang.allocate_lds(layout, dtype, name, stages)
        first, view = self._named_buffers[name]
        if wanted != first:
            refuse(f"the LDS {name!r} has the lengths, size, dtype and stages {first}, not {wanted}; rename this one.")
        self._run.lds_is_idle = False
        return view


def start_slice(ctx: EpilogueContext, access: int, *values: lang.Tile) -> None:
    """Several values are the parts for a narrowing op."""
    ctx.access = access
    ctx.working_tile = values[0]
    ctx.parts = values if len(values) > 1 else ()
    ctx.out_tile = None
    ctx.lds_dtype = None
    ctx._is_left_in_lds = False
    ctx._run.lds_windows = []
    ctx._run.reduced_into = []
