"""What an epilogue op works with."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import F32, F64, DType
from pytile.core.origin import refuse
from pytile.ir.values import Scalar
from pytile.lang.tile import scalar_tile, type_of
from pytile.lang.window import ArrayWindow, vector_width
from pytile.layout.curve import SpaceFillingCurve

_IS_MACHINERY = True


def _padded(lengths: tuple[int, ...], dtype: DType, contiguous: int) -> lang.TensorDescriptor:
    """16 more bytes in each row move the next row's start to other banks."""
    pitch = lengths[contiguous] + 16 // dtype.itemsize
    return lang.make_naive_tensor_descriptor(lengths, (pitch, 1) if contiguous else (1, pitch))


def _raked(lengths: tuple[int, ...], contiguous: int, run: int) -> lang.TileDistribution:
    shape = lengths if contiguous else lengths[::-1]
    raked = lang.make_raked_distribution(shape, lang.num_warps(), lang.target().warp_size, run, "block_raked")
    return raked if contiguous else raked.transposed()


class EpilogueContext:
    """One slice of the accumulator, on its way to memory. In `spec.reference` the slice is the whole float64 result.

    `working_tile` starts as the slice, in the accumulator's distribution. `out_tile` is None until an op has loaded
    it from LDS. `out_window` and `aux_windows` (by name) must be moved from slice to slice by an op.
    """

    def __init__(
        self,
        out_window: Any,
        aux_windows: dict[str, Any],
        numbers: Mapping[str, Any],
        accumulator_dtype: DType,
        curve: SpaceFillingCurve,
    ) -> None:
        self.out_window, self.aux_windows, self.curve = out_window, aux_windows, curve
        self.access = 0
        self.working_tile: Any = None
        self.out_tile: Any = None
        self._numbers = numbers
        self._reductions: Mapping[str, Any] = {}
        self._default_lds_dtype: DType = accumulator_dtype if out_window.dtype.itemsize == 1 else out_window.dtype
        self._lds_dtype = self._default_lds_dtype
        self._lds: dict[Any, Any] = {}
        self._reader: lang.TileDistribution | None = None
        self._lds_windows: list[Any] = []  # handed out for this slice
        self._waits_in_lds = self._lds_is_idle = self._is_only_tile = False

    def _start(self, access: int, tile: Any) -> None:
        self.access, self.working_tile, self.out_tile = access, tile, None
        self._lds_dtype, self._lds_windows, self._waits_in_lds = self._default_lds_dtype, [], False

    @property
    def num_access(self) -> int:
        return self.curve.num_access

    @property
    def step(self) -> tuple[int, ...]:
        """The move to the next slice; zeros after the last."""
        return self.curve.forward_step(self.access) if self.access + 1 < self.num_access else (0, 0)

    @property
    def tile(self) -> Any:
        """The current value: `out_tile` once there is one, and `working_tile` before."""
        if self.out_tile is None and self._waits_in_lds:
            refuse("the slice was cast into LDS and not loaded again; put ep.LoadFromLdsOp() after the cast.")
        return self.working_tile if self.out_tile is None else self.out_tile

    @tile.setter
    def tile(self, value: Any) -> None:
        setattr(self, "working_tile" if self.out_tile is None else "out_tile", self._spread(value))

    def _spread(self, value: Any) -> Any:
        """The value with the shape of `tile`."""
        old = self.tile
        if isinstance(old, np.ndarray):
            return np.broadcast_to(np.asarray(value, F64), old.shape).copy()
        if getattr(value, "shape", None) != old.shape:
            return lang.make_tile(
                old.distribution, value.dtype if isinstance(value, lang.Tile) else type_of(value), value
            )
        return value

    def _place(self) -> tuple[Any, Any]:
        """The result's window, noting that it was used where it stands, and the distribution of `tile`."""
        if not isinstance(self.out_window, ArrayWindow):
            self.out_window._history.append(("look", self.out_window.origin))
        return self.out_window, getattr(self.tile, "distribution", None)

    def __contains__(self, name: str) -> bool:
        """Whether the call was given this keyword."""
        return name in self._numbers or name in self.aux_windows

    def read(self, name: str) -> Any:
        """A keyword's value as fp32 or int32: a scalar for a number, else the array's elements, laid out as `tile`."""
        if name in self._numbers:
            number = self._numbers[name]
            return scalar_tile(number) if isinstance(number, Scalar) else number
        if name not in self.aux_windows:
            refuse(f"the op reads {name!r} without declaring it; list it in the op's `inputs` or `scalars`.")
        window = self.aux_windows[name]
        value = lang.load_tile(window, distribution=getattr(self.tile, "distribution", None))
        if window.dtype == dtypes.BOOL:
            return value != 0
        return lang.cast_tile(value, F32 if dtypes.is_float(window.dtype) else dtypes.I32)

    @property
    def coordinates(self) -> tuple[Any, ...]:
        """The row and the column in the GEMM's result of each element of `tile`, as int32 tiles."""
        return lang.tile_coordinates(*self._place())

    @property
    def valid(self) -> Any:
        """Which elements of `tile` lie inside the result. The others hold padding."""
        return lang.tile_mask(*self._place())

    @property
    def lds_write_window(self) -> Any:
        """A slice's worth of LDS. Storing to it converts to the LDS type."""
        return self._lds_window()

    @property
    def lds_read_window(self) -> Any:
        """The same LDS, with a distribution whose threads hold runs that are contiguous in the result."""
        return self._lds_window()

    def _lds_window(self) -> Any:
        out, dtype, self._lds_is_idle = self.out_window, self._lds_dtype, False
        if isinstance(out, ArrayWindow):
            return self._lds.setdefault(dtype, ArrayWindow(np.full(out.lengths, np.nan), dtype))
        contiguous = 0 if lang.contiguous_axis(out.view) == 0 else 1
        if dtype not in self._lds:
            self._lds[dtype] = lang.allocate_lds(_padded(out.lengths, dtype, contiguous), dtype, "c")
        if self._reader is None:
            # Runs that are longer than one store would scatter each of a warp's stores over many cache lines.
            widest = _raked(out.lengths, contiguous, 16 // out.dtype.itemsize)
            self._reader = _raked(out.lengths, contiguous, vector_width(out, widest))
        window = lang.make_tile_window(self._lds[dtype], out.lengths, None, self._reader)
        self._lds_windows.append(window)
        return window
