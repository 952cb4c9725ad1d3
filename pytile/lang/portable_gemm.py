"""`lang.make_gemm`: a matrix product that means the same on every target, by the newest instruction that fits."""

import abc
import math
from collections.abc import Sequence

import numpy as np

from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.index import multiple_of
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.block_gemm import BlockGemm, check_precision
from pytile.lang.exchange import from_both_halves, redistribute
from pytile.lang.lds import scratch_panels
from pytile.lang.placement import default_distribution, slot_map
from pytile.lang.registers import distribution_of, register_of, view_as
from pytile.lang.slicing import gather_slots
from pytile.lang.sync import block_sync_lds, fence_async_proxy, wait_group
from pytile.lang.tile import Tile, make_tile
from pytile.lang.trace import emit, kernel
from pytile.lang.view import memory_of
from pytile.lang.warpgroup_gemm import WarpgroupGemm, is_wgmma_width
from pytile.lang.window import TileWindow, load_tile, make_tile_window, store_tile
from pytile.layout.descriptor import TensorDescriptor
from pytile.layout.distribution import TileDistribution
from pytile.layout.swizzle import SWIZZLE_ROWS, make_panel_lds_descriptor, panel_swizzle
from pytile.targets import instructions, precision_on
from pytile.targets.matrix import PTX_TYPES

Operand = Tile | TileWindow
Pair = tuple[int, int]
Triple = tuple[int, int, int]

_WGMMA_DEPTH_BYTES = 32
_MOST_FRAGMENT_BYTES = 4 * 64  # of a thread, at once


def _fits(operand: Operand, distribution: TileDistribution) -> bool:
    """Whether no element has to leave its thread."""
    return isinstance(operand, TileWindow) or slot_map(distribution_of(operand), distribution, (0, 0)) is not None


def _in_threads_of(operand: Operand, distribution: TileDistribution) -> Operand:
    if isinstance(operand, TileWindow) or _fits(operand, distribution):
        return operand
    # Both halves of a warp of gfx1100 need a whole row of an operand, and each has a half of a result's.
    shuffled = from_both_halves(operand, distribution) if kernel().target.vendor == "amd" else None
    return redistribute(operand, distribution) if shuffled is None else shuffled


def _as_tile(operand: Operand, distribution: TileDistribution) -> Tile:
    return operand if isinstance(operand, Tile) else load_tile(operand, distribution=distribution)


def _part(operand: Operand, start: int, distribution: TileDistribution) -> Tile:
    """From `start` on along k."""
    if isinstance(operand, TileWindow):
        return load_tile(operand.at((0, start), distribution.lengths), distribution=distribution)
    part = gather_slots(operand, distribution, (0, start))
    assert part is not None  # each step along k lies in the same threads
    return part


class TileGemm(abc.ABC):
    """Made by `lang.make_gemm`. A tile in `a_distribution` or `b_distribution` is the cheapest one to pass."""

    a_distribution: TileDistribution
    b_distribution: TileDistribution
    c_distribution: TileDistribution
    instruction_family: str  # "wgmma", "mfma", "wmma", "mma", or "fma" where the target has none for the dtype

    def __init__(self, dtype: dtypes.DType) -> None:
        self.dtype = dtype

    def zeros(self) -> Tile:
        """A fresh accumulator."""
        return make_tile(self.c_distribution, dtypes.arithmetic_type(self.dtype), 0, "acc")

    def __call__(self, c: Tile, a: Operand, b: Operand, *, accumulate: bool = True) -> None:
        """Adds `a @ b.T` to `c` in place, or without `accumulate` overwrites it. `c` is ready when it returns."""
        is_own = isinstance(c, Tile) and c.distribution == self.c_distribution
        if not is_own or c.dtype != dtypes.arithmetic_type(self.dtype):
            refuse(f"the accumulator {c} is not this product's; start from its zeros(), and update that in place.")
        if not isinstance(accumulate, bool):
            refuse(f"accumulate={accumulate!r}, but it must be True or False; start from zeros() instead.")
        self._check_operand("a", a, self.a_distribution.lengths)
        self._check_operand("b", b, self.b_distribution.lengths)
        self._multiply(c, a, b, accumulate)

    def _check_operand(self, name: str, operand: object, shape: tuple[int, ...]) -> None:
        if not isinstance(operand, Tile | TileWindow):
            refuse(
                f"the operand {name} is {operand!r}; pass a tile or a window. lang.pipelined yields them after the "
                "step, as in `for step, (a, b) in ...`."
            )
        given = operand.shape if isinstance(operand, Tile) else operand.lengths
        if given != shape:
            refuse(
                f"the operand {name} has the shape {given}, but this product needs {shape}, as a is [m, k] and b is "
                "[n, k]. To exchange two axes, use `tile.T`, or make the window on `view.mT`."
            )
        if operand.dtype != self.dtype:
            refuse(
                f"the operand {name} is {operand.dtype}, but this product takes {self.dtype}; load it as a tile, and "
                "convert that with lang.cast_tile."
            )

    @abc.abstractmethod
    def _multiply(self, c: Tile, a: Operand, b: Operand, accumulate: bool) -> None: ...


class _ByWarps(TileGemm):
    """Each warp holds its share of the operands in registers."""

    def __init__(self, tile: Triple, dtype: dtypes.DType, warps: Pair, warp_tile: Triple, precision: str) -> None:
        super().__init__(dtype)
        first = BlockGemm(tile, dtype, warps, warp_tile, precision=precision)
        self.a_distribution, self.b_distribution = first.a_distribution, first.b_distribution
        self.c_distribution, self.instruction_family = first.c_distribution, first.instruction_family
        if first.instruction_family != "mma":  # whose operands lie best in panels
            kernel().operand_readers += [(dtype, self.a_distribution), (dtype, self.b_distribution)]

        # Shallower steps order k another way, and so may take an earlier product's result where it lies.
        size, _, deepest = warp_tile
        shapes = [instruction.shape for instruction in instructions(kernel().target, dtype, first.precision)]
        depths = [k for m, _, k in shapes if m == size and k < deepest and first.instruction_family == "mfma"]
        warp_tiles = [warp_tile, *((size, size, k) for k in depths)]
        self._ways = [BlockGemm(tile, dtype, warps, each, precision=precision) for each in warp_tiles]
        self._steps = [BlockGemm((*tile[:2], deepest), dtype, warps, each, precision=precision) for each in warp_tiles]

    def _multiply(self, c: Tile, a: Operand, b: Operand, accumulate: bool) -> None:
        fitting = (way for way in self._ways if _fits(a, way.a_distribution) and _fits(b, way.b_distribution))
        gemm = next(fitting, self._ways[0])
        a, b = _in_threads_of(a, gemm.a_distribution), _in_threads_of(b, gemm.b_distribution)
        # Reading everything first frees a lone stage early, so that the whole product runs beside its refill.
        fragment_bytes = (gemm.a_distribution.slots + gemm.b_distribution.slots) * self.dtype.itemsize
        if gemm.instruction_family == "mfma" and fragment_bytes <= _MOST_FRAGMENT_BYTES:
            a, b = _as_tile(a, gemm.a_distribution), _as_tile(b, gemm.b_distribution)
        if gemm is self._ways[0]:
            gemm(c, a, b, accumulate=accumulate)
        else:
            self._multiply_reordered(self._steps[self._ways.index(gemm)], c, a, b, accumulate)

    def _multiply_reordered(self, shallow: BlockGemm, c: Tile, a: Operand, b: Operand, accumulate: bool) -> None:
        """A product does not care in which order a and b both list k, so several shallow steps pass for a deep one."""
        deep = self._steps[0]
        starts = range(0, self.a_distribution.lengths[1], deep.a_distribution.lengths[1])
        a, b = (+each if isinstance(each, Tile) and register_of(each) is register_of(c) else each for each in (a, b))
        for start in starts:
            first = view_as(_part(a, start, shallow.a_distribution), deep.a_distribution)
            second = view_as(_part(b, start, shallow.b_distribution), deep.b_distribution)
            deep(c, first, second, accumulate=accumulate or start > 0)


def _has_same_offsets(one: TensorDescriptor, other: TensorDescriptor) -> bool:
    coordinates = np.indices([int(length) for length in other.lengths], sparse=True)
    return bool(np.all(one.offset(*coordinates) == other.offset(*coordinates)))


def _as_panels(operand: Operand, rows_at_once: int) -> TileWindow | None:
    """The window as wgmma reads it, if it is a stage of `lang.pipelined`, an aligned part of one, or its transpose."""
    if not isinstance(operand, TileWindow) or memory_of(operand.view) not in kernel().stage_buffers:
        return None
    view, itemsize = operand.view, operand.dtype.itemsize
    if len(view.shape) != 2:
        return None
    lengths = [int(length) for length in view.shape]
    for contiguous in (1, 0) if itemsize == 2 else (1,):
        if lengths[contiguous] * itemsize % _WGMMA_DEPTH_BYTES or lengths[1 - contiguous] % SWIZZLE_ROWS:
            continue
        layout = make_panel_lds_descriptor(lengths, itemsize, contiguous)
        swizzle = panel_swizzle(layout)
        assert swizzle is not None
        top, left = operand.origin
        unit = SWIZZLE_ROWS if contiguous else swizzle.width
        starts_well = math.gcd(multiple_of(top), rows_at_once) % unit == 0
        starts_well &= multiple_of(left) * itemsize % _WGMMA_DEPTH_BYTES == 0
        if starts_well and _has_same_offsets(view.descriptor, layout):
            return make_tile_window(view.with_descriptor(layout), operand.lengths, (top, left))
    return None


def _take_last_wait() -> ops.WaitGroups | None:
    """Removes the wait for the product before, if only indices have been computed since."""
    body = kernel().scopes[-1].body
    for at in reversed(range(len(body))):
        op = body[at]
        if isinstance(op, ops.WaitGroups) and op.queue == "wgmma" and op.pending == 0:
            del body[at]
            return op
        if not isinstance(op, ops.Let):
            break
    return None


class _ByWarpgroups(TileGemm):
    """wgmma reads b, and a unless it is a tile, from LDS."""

    instruction_family = "wgmma"

    def __init__(self, tile: Triple, dtype: dtypes.DType, warps: Pair) -> None:
        super().__init__(dtype)
        self._gemm = WarpgroupGemm(tile, dtype, block_warps=warps)
        self._columns = tile[1] // warps[1]  # of a warpgroup
        self.a_distribution, self.c_distribution = self._gemm.a_distribution, self._gemm.c_distribution
        self.b_distribution = default_distribution(tile[1:])

    def _through_lds(self, b: Operand) -> TileWindow:
        tile = _as_tile(b, self.b_distribution)
        window = make_tile_window(scratch_panels(tile.shape, self.dtype), tile.shape)
        block_sync_lds()  # the product before this one may still be reading
        store_tile(window, tile)
        fence_async_proxy()
        block_sync_lds()
        return window

    def _multiply(self, c: Tile, a: Operand, b: Operand, accumulate: bool) -> None:
        first = _as_panels(a, 64) or _as_tile(_in_threads_of(a, self.a_distribution), self.a_distribution)
        second = _as_panels(b, self._columns) or self._through_lds(b)

        if self.dtype in dtypes.FLOAT8 and accumulate:  # wgmma keeps too few bits of a long sum of these
            part = make_tile(self.c_distribution, c.dtype, name="part")
            self._gemm(part, first, second, accumulate=False)
            wait_group("wgmma", 0, [part])
            c += part
            return
        # Products that follow one another share one wait, which keeps the matrix units busy between them.
        earlier = _take_last_wait() if isinstance(first, TileWindow) else None
        self._gemm(c, first, second, accumulate=accumulate)
        in_flight = earlier.registers if earlier else ()
        if register_of(c) not in in_flight:
            in_flight += (register_of(c),)
        emit(ops.WaitGroups, "wgmma", 0, in_flight)


def _arrangements(warps: int) -> list[Pair]:
    """Those with the most warps along m come first."""
    return [(warps // across, across) for across in range(1, warps + 1) if warps % across == 0]


def _suits_wgmma(tile: Triple, dtype: dtypes.DType, warps: Pair) -> bool:
    """Not for tf32, since wgmma would cut the low bits off a stage's elements, where all other targets round."""
    m, n, k = tile
    starts_a_warpgroup = sum(role.first for role in kernel().roles) % 4 == 0
    return (
        kernel().target.has("wgmma")
        and dtype in PTX_TYPES
        and dtype != dtypes.F32
        and starts_a_warpgroup
        and warps[0] % 4 == 0
        and m % (16 * warps[0]) == 0
        and n % warps[1] == 0
        and is_wgmma_width(n // warps[1], dtype)
        and k * dtype.itemsize % _WGMMA_DEPTH_BYTES == 0
    )


def _warp_tiles(dtype: dtypes.DType, precision: str) -> list[Triple]:
    """The best first. On CDNA a lane takes enough of k to read 16 bytes at once."""
    target = kernel().target
    natives = [instruction.shape for instruction in instructions(target, dtype, precision_on(target, precision))]
    if not natives:
        refuse(
            f"{target} multiplies {dtypes.names(target.operand_dtypes)}, and not {dtype}; load the operands as "
            "tiles, and convert them with lang.cast_tile."
        )
    if target.warp_size == 32:
        return [(16, 16, natives[0][2]), *natives]
    wide = [(m, n, max(k, 16 * target.warp_size // (dtype.itemsize * m))) for m, n, k in natives]
    return sorted([*wide, *natives], key=lambda warp_tile: -warp_tile[0])


def _are_positive(values: object, count: int) -> bool:
    return isinstance(values, Sequence) and len(values) == count and all(is_int(x) and x > 0 for x in values)


def make_gemm(
    tile: Sequence[int],
    dtype: dtypes.DTypeLike,
    *,
    block_warps: Sequence[int] | None = None,
    precision: str = "exact",
) -> TileGemm:
    """The product `c[m, n] += a[m, k] * b[n, k]` of a `tile` of (m, n, k), to be called as `gemm(c, a, b)`.

    It takes the newest instruction that fits: wgmma, MFMA, WMMA or mma.sync. `a` and `b` are windows or tiles of
    `dtype`, and `c` starts as `gemm.zeros()`. Stages of `lang.pipelined` are fastest; other operands may pass through
    LDS and barriers, so every thread must make the call.

    `block_warps` arranges the warps as (m, n). With `(lang.num_warps(), 1)` each row stays in one warp, so that row
    reductions are cheap, and products with the same m agree on their rows. `precision="tf32"` lets fp32 operands be
    rounded to tf32, where the target has it.
    """
    dtype = dtypes.element_type(dtype)
    check_precision(precision, dtype)
    warps = kernel().warps
    if not _are_positive(tile, 3):
        refuse(f"lang.make_gemm has tile={tile!r}; give three positive constants, for m, n and k.")
    if block_warps is not None and not (_are_positive(block_warps, 2) and math.prod(block_warps) == warps):
        refuse(f"lang.make_gemm has block_warps={block_warps!r}; give two counts whose product is the {warps} warps.")
    m, n, k = map(int, tile)
    arrangements = _arrangements(warps) if block_warps is None else [(int(block_warps[0]), int(block_warps[1]))]

    for arrangement in arrangements:
        if _suits_wgmma((m, n, k), dtype, arrangement):
            return _ByWarpgroups((m, n, k), dtype, arrangement)

    arrangements.sort(key=lambda warps: m / warps[0] + n / warps[1])  # the rows of a and b that each warp reads
    warp_tiles = _warp_tiles(dtype, precision)
    for warp_tile in warp_tiles:
        for down, across in arrangements:
            if m % (down * warp_tile[0]) == n % (across * warp_tile[1]) == k % warp_tile[2] == 0:
                return _ByWarps((m, n, k), dtype, (down, across), warp_tile, precision)
    least = min(warp_tiles, key=math.prod)
    if all(k % depth for _, _, depth in warp_tiles):
        refuse(
            f"the tile {(m, n, k)} has k = {k}, but {kernel().target} multiplies {dtype} in steps of "
            f"{min(depth for _, _, depth in warp_tiles)}; round k up. A window reads 0 beyond its array."
        )
    which = f"{warps} warps" if block_warps is None else f"block_warps={tuple(block_warps)}"
    refuse(
        f"the tile {(m, n, k)} cannot be shared by {which}, since on {kernel().target} each takes a multiple of "
        f"{least} of {dtype}; use fewer warps, or a larger tile whose lengths are multiples of those."
    )
