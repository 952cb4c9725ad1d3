"""`c[m, n] += a[m, k] * b[n, k]` on tiles in registers, by the target's matrix instructions.

Warps interleave as in ck_tile. With 2 x 2 warps and a 64 x 64 tile of 16 x 16 warp tiles:

    0 1 0 1
    2 3 2 3
    0 1 0 1
    2 3 2 3
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.math import round_to_tf32
from pytile.lang.registers import register_of
from pytile.lang.slicing import gather_slots
from pytile.lang.tile import Tile, make_tile
from pytile.lang.trace import emit, kernel
from pytile.lang.window import TileWindow, load_tile
from pytile.layout.distribution import Digit, TileDistribution, digits_of
from pytile.targets import instructions, precision_on
from pytile.targets.matrix import MatrixInstruction


def _find_instruction(
    choices: Sequence[MatrixInstruction], warp_tile: Sequence[int], transpose_c: bool
) -> MatrixInstruction | None:
    """The first instruction whose shape divides the warp tile."""
    m, n, k = warp_tile
    wanted = (n, m, k) if transpose_c else (m, n, k)
    for instruction in choices:
        if all(length % native == 0 for length, native in zip(wanted, instruction.shape)):
            return instruction
    return None


def _default_warp_tile(choices: Sequence[MatrixInstruction]) -> tuple[int, int, int]:
    """With the shallowest instruction of 16 rows, a product's accumulator is laid out as the next one's `a`."""
    return 16, 16, min((i.shape[2] for i in choices if i.shape[:2] in ((16, 16), (16, 8))), default=16)


def check_precision(precision: object, dtype: dtypes.DType) -> None:
    if precision not in dtypes.PRECISIONS:
        refuse(f"precision={precision!r}, but it must be 'exact' or 'tf32'.")
    if precision == "tf32" and dtype != dtypes.F32:
        refuse(f"precision='tf32' is for float32 operands, and these are {dtype}; leave it out.")


class Tiling(NamedTuple):
    """How a block tile is dealt to warps and to instructions. A *side* is an axis of c: 0 for m, and 1 for n."""

    block_tile: Sequence[int]
    warps: Sequence[int]  # along each side
    warp_tile: Sequence[int]
    instruction: MatrixInstruction
    transposed: bool

    @property
    def sides(self) -> tuple[int, int]:
        """Those that the instruction's own rows and columns run along."""
        return (1, 0) if self.transposed else (0, 1)

    @property
    def repeats(self) -> tuple[int, int, int]:
        """A warp's instructions along their own m, n and k."""
        m, n = (math.prod(digit.size for digit in self._repeat_digits(side, 0)) for side in self.sides)
        return m, n, self.block_tile[2] // self.instruction.shape[2]

    def _repeat_digits(self, side: int, axis: int) -> list[Digit]:
        """They number a warp's warp tiles along a side, and then the instructions within one."""
        native = self.instruction.shape[self.sides.index(side)]
        span = self.warps[side] * self.warp_tile[side]
        return [Digit(self.block_tile[side] // span, axis, span), Digit(self.warp_tile[side] // native, axis, native)]

    def operand(self, side: int) -> TileDistribution:
        """Of a, for side 0, or of b."""
        instruction = self.instruction
        block_k, warp_k, native_k = self.block_tile[2], self.warp_tile[2], instruction.shape[2]
        fragment = instruction.a if side == self.sides[0] else instruction.b
        if instruction.family in ("mfma", "wmma") and instruction.formats is None:
            # A product does not care in which order a and b both list k, so each lane takes one long run.
            run = warp_k // native_k * instruction.a.slots
            lane = [digit._replace(stride=run) if digit.axis == 1 else digit for digit in digits_of(fragment)[1]]
            fragment = TileDistribution((fragment.lengths[0], warp_k), (), lane, [Digit(run, 1, 1)])
        return self.repeated(side, fragment, block_k)

    def repeated(self, side: int, fragment: TileDistribution, columns: int) -> TileDistribution:
        """Of a tile that has a side's rows, and is made of such fragments."""
        _, lane, slot = digits_of(fragment)
        warp = [Digit(count) for count in self.warps]
        warp[side] = Digit(self.warps[side], 0, self.warp_tile[side])
        repeats = [*self._repeat_digits(side, 0), Digit(columns // fragment.lengths[1], 1, fragment.lengths[1])]
        return TileDistribution((self.block_tile[side], columns), warp, lane, [*repeats, *slot])

    def accumulator(self) -> TileDistribution:
        _, lane, slot = digits_of(self.instruction.c.transposed() if self.transposed else self.instruction.c)
        warp = [Digit(self.warps[side], side, self.warp_tile[side]) for side in (0, 1)]
        repeats = [digit for side in self.sides for digit in self._repeat_digits(side, side)]
        return TileDistribution(self.block_tile[:2], warp, lane, [*repeats, *slot])


def make_tiling(
    block_tile: Sequence[int],
    dtype: dtypes.DType,
    choices: Sequence[MatrixInstruction],
    block_warps: Sequence[int] | None,
    warp_tile: Sequence[int] | None,
    transpose_c: bool | None,
) -> Tiling:
    """Fills in what is left open, and refuses what does not fit."""
    target = kernel().target
    is_triple = isinstance(block_tile, Sequence) and len(block_tile) == 3
    if not is_triple or not all(is_int(length) and length > 0 for length in block_tile):
        refuse(f"a BlockGemm's block tile is {block_tile}; give three positive constants, for m, n and k.")
    warp_tile = warp_tile or _default_warp_tile(choices)
    stacked = math.gcd(kernel().warps, block_tile[0] // warp_tile[0])
    block_warps = block_warps or (stacked, kernel().warps // stacked)
    if transpose_c is None:
        transpose_c = target.vendor == "amd"
    instruction = _find_instruction(choices, warp_tile, transpose_c)
    if instruction is None:
        shapes = [i.shape for i in choices] or f"for {dtypes.names(target.operand_dtypes)}"
        refuse(f"the warp tile {tuple(warp_tile)} of {dtype} is no multiple of {target}'s instructions, {shapes}.")
    warps = (*block_warps[:2], 1)
    if any(size % (count * part) for size, count, part in zip(block_tile, warps, warp_tile)):
        refuse(
            f"the block tile {tuple(block_tile)} is no multiple of {warps} warps x the warp tile {tuple(warp_tile)}."
        )
    return Tiling(block_tile, warps[:2], warp_tile, instruction, transpose_c)


class BlockGemm:
    """The product of a `block_tile` of (m, n, k) on the current warps, which `block_warps` arranges as (m, n).

    Each takes `warp_tile` at a time, any multiple of a native instruction. With `transpose_c` the instruction's
    operands are exchanged, so that a lane's neighbouring results run along the other axis. By default the warps stack
    along m, and each row stays within a few lanes, which suits row reductions and a following product.

    `precision="tf32"` lets fp32 operands be rounded to tf32 for the matrix units. The attribute `precision` says
    whether they are: a target that has no such instruction multiplies exactly.
    """

    def __init__(
        self,
        block_tile: Sequence[int],
        dtype: dtypes.DTypeLike,
        block_warps: Sequence[int] | None = None,
        warp_tile: Sequence[int] | None = None,
        transpose_c: bool | None = None,
        precision: str = "exact",
    ) -> None:
        target = kernel().target
        self.dtype = dtypes.element_type(dtype)
        check_precision(precision, self.dtype)
        self.precision = precision_on(target, precision)
        choices = instructions(target, self.dtype, self.precision)
        self._tiling = make_tiling(block_tile, self.dtype, choices, block_warps, warp_tile, transpose_c)
        self.a_distribution = self._tiling.operand(0)
        self.b_distribution = self._tiling.operand(1)
        self.c_distribution = self._tiling.accumulator()

    @property
    def instruction_family(self) -> str:
        """The kind of matrix instruction: "mfma", "wmma", "mma", or "fma" where the target has none for the dtype."""
        return self._tiling.instruction.family

    @property
    def instruction_shape(self) -> tuple[int, int, int]:
        """The (m, n, k) of one matrix instruction, as the hardware names it."""
        return self._tiling.instruction.shape

    @property
    def instruction_count(self) -> int:
        """The matrix instructions that each warp issues for one product."""
        return math.prod(self._tiling.repeats)

    def zeros(self) -> Tile:
        """A fresh accumulator."""
        return make_tile(self.c_distribution, self._tiling.instruction.accumulator, 0, "acc")

    def __call__(self, c: Tile, a: Tile | TileWindow, b: Tile | TileWindow, *, accumulate: bool = True) -> None:
        """Adds the product to `c` in place, or without `accumulate` overwrites it. An operand may be a window."""
        if getattr(c, "distribution", None) != self.c_distribution or c.dtype != self._tiling.instruction.accumulator:
            refuse(f"the accumulator {c} is not this BlockGemm's; start from its zeros(), and update that in place.")
        a, b = _apart_from(c, a), _apart_from(c, b)
        if not accumulate:
            c.assign(0)
        a = self._operand(a, "a", self.a_distribution)
        b = self._operand(b, "b", self.b_distribution)
        if isinstance(a, Tile) and isinstance(b, Tile):
            self._multiply(c, a, b)
        else:
            self._multiply_in_steps(c, a, b)

    def _operand(self, operand: Tile | TileWindow, name: str, distribution: TileDistribution) -> Tile | TileWindow:
        if isinstance(operand, TileWindow) and (operand.lengths, operand.dtype) == (distribution.lengths, self.dtype):
            return operand
        return arranged(operand, name, distribution, self.dtype)

    def _multiply(self, c: Tile, a: Tile, b: Tile) -> None:
        tiling = self._tiling
        if self.precision == "tf32":  # the instruction would cut the low bits off, which biases the sums
            a, b = round_to_tf32(a), round_to_tf32(b)
        first, second = (b, a) if tiling.transposed else (a, b)
        emit(ops.Mma, register_of(c), register_of(first), register_of(second), tiling.instruction, tiling.repeats)

    def _multiply_in_steps(self, c: Tile, a: Tile | TileWindow, b: Tile | TileWindow) -> None:
        """A warp tile's K at a time, so that few registers hold operands."""
        tiling = self._tiling
        m, n, depth = tiling.block_tile
        step = tiling.warp_tile[2]
        part = BlockGemm((m, n, step), self.dtype, tiling.warps, tiling.warp_tile, tiling.transposed, self.precision)
        for k in range(0, depth, step):
            part(c, _slice(a, k, part.a_distribution), _slice(b, k, part.b_distribution))


def _slice(operand: Tile | TileWindow, k: int, distribution: TileDistribution) -> Tile:
    if isinstance(operand, TileWindow):
        return load_tile(operand.at((0, k), distribution.lengths), distribution=distribution)
    part = gather_slots(operand, distribution, (0, k))
    assert part is not None  # each step along k lies in the same threads
    return part


def _apart_from(c: Tile, operand: Tile | TileWindow) -> Tile | TileWindow:
    """An operand that is the accumulator itself is copied, or the product would overwrite it on the way."""
    return +operand if isinstance(operand, Tile) and register_of(operand) is register_of(c) else operand


def arranged(tile: object, name: str, distribution: TileDistribution, dtype: dtypes.DType) -> Tile:
    """An operand with its slots in the order that the instruction needs."""
    if not isinstance(tile, Tile) or (tile.shape, tile.dtype) != (distribution.lengths, dtype):
        refuse(f"the operand {name} is {tile}, but this product needs one of shape {distribution.lengths} and {dtype}.")
    result = tile if tile.distribution == distribution else gather_slots(tile, distribution, (0, 0), name)
    if result is None:
        refuse(
            f"the operand {name} is held by the wrong threads; pass its window, or move it with "
            f"lang.redistribute(tile, gemm.{name}_distribution)."
        )
    return result
