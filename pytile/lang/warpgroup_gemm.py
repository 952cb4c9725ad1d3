"""`c[m, n] += a[m, k] * b[n, k]` by Hopper's wgmma, which reads its operands from LDS while the warps go on."""

from collections.abc import Sequence

from pytile.core import dtypes
from pytile.core.index import Index, as_index
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import LdsBuffer, MatrixDescriptor, Register
from pytile.lang.block_gemm import arranged, check_precision
from pytile.lang.control import warp_id
from pytile.lang.math import round_to_tf32
from pytile.lang.registers import register_of
from pytile.lang.tile import Tile, make_tile
from pytile.lang.trace import emit, kernel, require
from pytile.lang.view import memory_of, start_of, unguarded_corners
from pytile.lang.window import TileWindow
from pytile.layout.distribution import Digit, TileDistribution, digits_of
from pytile.layout.swizzle import panel_swizzle
from pytile.targets import instructions
from pytile.targets.matrix import PTX_TYPES, warpgroup_accumulator


def is_wgmma_width(n: int, dtype: dtypes.DType) -> bool:
    return 0 < n <= 256 and n % (16 if dtype == dtypes.I8 and n > 32 else 8) == 0


class WarpgroupGemm:
    """The product of a `block_tile` of (m, n, k) on the current warps, which stack along m, 16 rows each.

    `block_warps` may arrange them as (m, n) instead, with a multiple of 4 along m.

    fp32 needs `precision="tf32"`. A tile is then rounded, but wgmma cuts the low bits off what it reads from LDS, so
    fill LDS by `bulk_load(..., round_to_tf32=True)`, or with tiles from `lang.round_to_tf32`.
    """

    def __init__(
        self,
        block_tile: Sequence[int],
        dtype: dtypes.DTypeLike,
        precision: str = "exact",
        block_warps: Sequence[int] | None = None,
    ) -> None:
        require("wgmma", "lang.WarpgroupGemm")
        self.dtype = dtypes.element_type(dtype)
        check_precision(precision, self.dtype)
        self.precision = precision
        if self.dtype == dtypes.F32 and precision != "tf32":
            refuse("wgmma takes float32 only as tf32; pass precision='tf32', or use lang.BlockGemm.")
        if self.dtype not in PTX_TYPES:
            refuse(f"wgmma takes {dtypes.names(PTX_TYPES)}, not {self.dtype}; use lang.BlockGemm.")
        self._tile = m, n, k = tuple(block_tile)
        self._warps, across = block_warps or (kernel().warps, 1)  # along m and n
        if self._warps * across != kernel().warps:
            refuse(f"block_warps={block_warps} must multiply to the {kernel().warps} warps that run here.")
        self._columns = n // across  # of one instruction
        self._depth = 32 // self.dtype.itemsize  # the k of one instruction
        first = sum(role.first for role in kernel().roles)
        if self._warps % 4 or first % 4:
            refuse(f"wgmma needs whole groups of 4 warps, not {self._warps} warps from warp {first} on.")
        if m % (16 * self._warps) or k % self._depth or n % across or not is_wgmma_width(self._columns, self.dtype):
            refuse(
                f"the block tile {self._tile} must have m a multiple of {16 * self._warps}, n a multiple of 8 (16 for "
                f"int8) up to 256 for each warp along n, and k a multiple of {self._depth}."
            )
        self._bands = m // (16 * self._warps)
        down = Digit(self._warps, 0, 16)
        band = Digit(self._bands, 0, 16 * self._warps)
        _, lane, slot = digits_of(warpgroup_accumulator(self._columns))
        self.c_distribution = TileDistribution((m, n), [Digit(across, 1, self._columns), down], lane, [band, *slot])
        _, lane, slot = digits_of(instructions(kernel().target, self.dtype, precision)[0].a)
        self.a_distribution = TileDistribution(
            (m, k), [Digit(across), down], lane, [band, Digit(k // self._depth, 1, self._depth), *slot]
        )

    def zeros(self) -> Tile:
        """A fresh accumulator. One whose first product has `accumulate=False` can come from `make_tile` instead."""
        return make_tile(self.c_distribution, dtypes.arithmetic_type(self.dtype), 0, "acc")

    def _describe(self, name: str, window: TileWindow, rows: Sequence[Index], length: int) -> MatrixDescriptor:
        swizzle = panel_swizzle(window.view.descriptor) if isinstance(window, TileWindow) else None
        wanted = (length, self._tile[2])
        if swizzle is None or swizzle.span < 32 or (window.lengths, window.dtype) != (wanted, self.dtype):
            refuse(
                f"the operand {name} is {window}, but wgmma needs a {wanted} window of {self.dtype} in a layout from "
                "make_panel_lds_descriptor, with rows that are multiples of 32 bytes."
            )
        transposed = swizzle.contiguous == 0
        if transposed and self.dtype.itemsize != 2:
            refuse(f"wgmma reads {self.dtype} only when k is contiguous; lay {name} out with contiguous=1.")
        top, left = window.origin
        buffer = memory_of(window.view)
        assert isinstance(buffer, LdsBuffer)
        corners = [(top + row, left + k) for row in rows for k in range(0, self._tile[2], self._depth)]
        starts = tuple((start_of(window.view) + swizzle.unswizzled(at)) * self.dtype.itemsize for at in corners)
        leading = swizzle.rows * swizzle.span if transposed else 0
        bounds = unguarded_corners(window.view, (top, left), wanted)
        return MatrixDescriptor(buffer, starts, leading, 8 * swizzle.span, swizzle.span, transposed, bounds)

    def _in_registers(self, a: Tile) -> Register:
        a = arranged(a, "a", self.a_distribution, self.dtype)
        return register_of(round_to_tf32(a) if self.precision == "tf32" else a)

    def __call__(self, c: Tile, a: TileWindow | Tile, b: TileWindow, *, accumulate: Index = True) -> None:
        """Starts one group in the queue "wgmma". Until `wait_group` has seen it, leave `c`, `a` and `b` alone."""
        if getattr(c, "distribution", None) != self.c_distribution or c.dtype != dtypes.arithmetic_type(self.dtype):
            refuse(f"the accumulator {c} is not this WarpgroupGemm's; start from its zeros().")
        m, n, k = self._tile
        rows = [band * 16 * self._warps + warp_id() % self._warps // 4 * 64 for band in range(self._bands)]
        first = self._in_registers(a) if isinstance(a, Tile) else self._describe("a", a, rows, m)
        emit(ops.Fence, "wgmma")
        second = self._describe("b", b, [warp_id() // self._warps * self._columns], n)
        accumulate = as_index(accumulate, "a WarpgroupGemm's accumulate")
        emit(ops.Wgmma, register_of(c), first, second, self._columns, self._bands, k // self._depth, accumulate)
        emit(ops.Commit, "wgmma")
