"""`c[m, n] += a[m, k] * b[n, k]` on tiles in registers, by the target's matrix instructions.

Warps interleave as in ck_tile. With 2 x 2 warps and a 64 x 64 tile of 16 x 16 warp tiles:

    0 1 0 1
    2 3 2 3
    0 1 0 1
    2 3 2 3
"""

import math
from collections.abc import Sequence
from typing import Any

from pytile.core import dtypes
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.tile import Tile, gather_slots, make_tile
from pytile.lang.trace import emit, kernel
from pytile.layout.distribution import Digit, TileDistribution, digits_of
from pytile.targets import Target, instructions, operand_types
from pytile.targets.matrix import MatrixInstruction


def find_instruction(
    target: Target, dtype: dtypes.DType, warp_tile: Sequence[int], transpose_c: bool = False
) -> MatrixInstruction | None:
    m, n, k = warp_tile
    wanted = (n, m, k) if transpose_c else (m, n, k)
    fitting = (i for i in instructions(target, dtype) if not any(have % need for have, need in zip(wanted, i.shape)))
    return next(fitting, None)


class BlockGemm:
    """The product of a `block_tile` of (m, n, k) on the current warps, arranged as `block_warps` of (m, n).

    Each takes `warp_tile` at a time, any multiple of a native instruction. With `transpose_c` the instruction's
    operands are exchanged, so that a lane's neighbouring results run along the other axis.
    """

    def __init__(
        self,
        block_tile: Sequence[int],
        block_warps: Sequence[int],
        warp_tile: Sequence[int],
        dtype: Any,
        transpose_c: bool = False,
    ) -> None:
        target = kernel().target
        self.dtype = dtypes.element_type(dtype)
        instruction = find_instruction(target, self.dtype, warp_tile, transpose_c)
        if instruction is None:
            shapes = [i.shape for i in instructions(target, self.dtype)] or f"for {dtypes.names(operand_types(target))}"
            refuse(
                f"the warp tile {tuple(warp_tile)} of {self.dtype} is no multiple of {target}'s instructions, {shapes}."
            )
        warps = (*block_warps[:2], 1)
        if any(size % (count * part) for size, count, part in zip(block_tile, warps, warp_tile)):
            refuse(
                f"the block tile {tuple(block_tile)} is no multiple of {warps} warps x the warp tile "
                f"{tuple(warp_tile)}."
            )
        self._instruction, self._transposed = instruction, transpose_c
        # The axes of c that the instruction's own rows and columns run along.
        sides = (1, 0) if transpose_c else (0, 1)
        native = dict(zip(sides, instruction.shape))
        depth = instruction.shape[2]

        def repeats(side: int, axis: int) -> list[Digit]:
            span = warps[side] * warp_tile[side]
            return [
                Digit(block_tile[side] // span, axis, span),
                Digit(warp_tile[side] // native[side], axis, native[side]),
            ]

        def operand(side: int) -> TileDistribution:
            _, lane, slot = digits_of(instruction.a if side == sides[0] else instruction.b)
            warp = [Digit(warps[s], 0, warp_tile[s]) if s == side else Digit(warps[s]) for s in (0, 1)]
            along_k = [Digit(block_tile[2] // depth, 1, depth), *slot]
            if instruction.family in ("mfma", "wmma"):
                # A product does not care in which order a and b both list k, so each lane takes one long run.
                run = warp_tile[2] // depth * instruction.a.slots
                lane = tuple(d._replace(stride=run) if d.axis == 1 else d for d in lane)
                along_k = [Digit(block_tile[2] // warp_tile[2], 1, warp_tile[2]), Digit(run, 1, 1)]
            return TileDistribution((block_tile[side], block_tile[2]), warp, lane, [*repeats(side, 0), *along_k])

        self.a_distribution, self.b_distribution = operand(0), operand(1)
        _, lane, slot = digits_of(instruction.c.transposed() if transpose_c else instruction.c)
        self.c_distribution = TileDistribution(
            tuple(block_tile[:2]),
            [Digit(warps[side], side, warp_tile[side]) for side in (0, 1)],
            lane,
            [*(digit for side in sides for digit in repeats(side, side)), *slot],
        )
        counts = [math.prod(digit.size for digit in repeats(side, 0)) for side in sides]
        self._repeats = (*counts, block_tile[2] // depth)

    @property
    def instruction_count(self) -> int:
        """The matrix instructions that each warp issues for one product."""
        return math.prod(self._repeats)

    def zeros(self) -> Tile:
        """A fresh accumulator."""
        return make_tile(self.c_distribution, self._instruction.accumulator, 0, "acc")

    def __call__(self, c: Tile, a: Tile, b: Tile) -> None:
        """Adds the product to `c`, in place."""
        if getattr(c, "distribution", None) != self.c_distribution or c.dtype != self._instruction.accumulator:
            refuse(f"the accumulator {c} is not this BlockGemm's; start from its zeros(), and update that in place.")
        a, b = arranged(a, "a", self.a_distribution, self.dtype), arranged(b, "b", self.b_distribution, self.dtype)
        first, second = (b, a) if self._transposed else (a, b)
        emit(ops.Mma, c._register, first._register, second._register, self._instruction, self._repeats)


def arranged(tile: Tile, name: str, distribution: TileDistribution, dtype: dtypes.DType) -> Tile:
    """An operand with its slots in the order that the instruction needs."""
    if not isinstance(tile, Tile) or (tile.shape, tile.dtype) != (distribution.lengths, dtype):
        refuse(
            f"the operand {name} is {tile}, but this product needs a tile of shape {distribution.lengths} and {dtype}."
        )
    result = tile if tile.distribution == distribution else gather_slots(tile, distribution, (0, 0), name)
    if result is None:
        refuse(f"the operand {name} is held by the wrong threads; load it with distribution=gemm.{name}_distribution.")
    return result
