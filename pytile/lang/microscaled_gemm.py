"""A product of floats of 4 or 8 bits, in which the matrix instruction scales each block of 32 along k."""

from collections.abc import Sequence

from pytile.core import dtypes
from pytile.core.dtypes import E4M3, E8M0, F32, U8
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.lang.bits import make_packed_distribution
from pytile.lang.block_gemm import arranged, make_tiling
from pytile.lang.registers import register_of
from pytile.lang.tile import Tile, make_tile
from pytile.lang.trace import emit, kernel
from pytile.targets import instructions
from pytile.targets.matrix import FORMAT_NUMBERS, MICROSCALED_BLOCK, exponent_map, with_formats


def _checked_formats(code_dtypes: object) -> list[dtypes.DType]:
    formats = list(map(dtypes.element_type, code_dtypes)) if isinstance(code_dtypes, tuple | list) else []
    if len(formats) != 2 or not all(each in FORMAT_NUMBERS for each in formats):
        refuse(
            f"a MicroscaledGemm has code_dtypes={code_dtypes!r}; give a pair, for a and for b, each of which is one of "
            f"{dtypes.names(tuple(FORMAT_NUMBERS))}."
        )
    return formats


class MicroscaledGemm:
    """As `BlockGemm`, for MXFP4 and MXFP8 on gfx950: each row of a and of b has a power of two for every 32 along k.

    `code_dtypes` are a's and b's: `float4_e2m1fn`, `float8_e4m3fn` or `float8_e5m2`. The codes come as tiles of their
    bytes, in `uint8`, so those of 4 bits have k / 2 columns, low bits first. The scales are tiles of `float8_e8m0fnu`
    with k / 32 columns. Load the four with `a_distribution`, `b_distribution`, `a_scale_distribution` and
    `b_scale_distribution`.

    `target.matrix_shapes("float8_e4m3fn", "microscaled")` has the instructions' shapes, which serve all the formats.
    """

    def __init__(
        self,
        block_tile: Sequence[int],
        code_dtypes: Sequence[dtypes.DTypeLike],
        block_warps: Sequence[int] | None = None,
        warp_tile: Sequence[int] | None = None,
        transpose_c: bool | None = None,
    ) -> None:
        target, formats = kernel().target, _checked_formats(code_dtypes)
        choices = instructions(target, E4M3, "microscaled")
        if not choices:
            refuse(
                f"lang.MicroscaledGemm needs a matrix instruction that takes scales, which gfx950 has and {target} "
                "lacks; convert the codes for a lang.BlockGemm, and scale each block's sums."
            )
        if warp_tile is None and isinstance(block_tile, Sequence) and len(block_tile) == 3 and block_tile[2] % 128:
            warp_tile = min(choices, key=lambda choice: choice.shape[2]).shape
        tiling = make_tiling(block_tile, formats[0], choices, block_warps, warp_tile, transpose_c)
        instruction = with_formats(tiling.instruction, *(formats[side] for side in tiling.sides))
        self._tiling = tiling = tiling._replace(instruction=instruction)
        self.a_distribution, self.b_distribution = (
            make_packed_distribution(tiling.operand(side), 8 // dtypes.bit_count(formats[side])) for side in (0, 1)
        )
        self.a_scale_distribution, self.b_scale_distribution = (
            tiling.repeated(side, exponent_map(instruction), block_tile[2] // MICROSCALED_BLOCK) for side in (0, 1)
        )
        self.c_distribution = tiling.accumulator()

    def zeros(self) -> Tile:
        """A fresh accumulator."""
        return make_tile(self.c_distribution, F32, 0, "acc")

    def __call__(self, c: Tile, a: Tile, b: Tile, a_scales: Tile, b_scales: Tile) -> None:
        """Adds the product to `c` in place. The two scales of a block are joined first, so neither overflows alone."""
        if getattr(c, "distribution", None) != self.c_distribution or c.dtype != F32:
            refuse(f"the accumulator {c} is not this MicroscaledGemm's; start from its zeros(), and update that.")
        codes = arranged(a, "a", self.a_distribution, U8), arranged(b, "b", self.b_distribution, U8)
        scales = (
            arranged(a_scales, "a_scale", self.a_scale_distribution, E8M0),
            arranged(b_scales, "b_scale", self.b_scale_distribution, E8M0),
        )
        tiling = self._tiling
        first, second = (register_of(codes[side]) for side in tiling.sides)
        exponents = tuple(register_of(scales[side]) for side in tiling.sides)
        emit(ops.Mma, register_of(c), first, second, tiling.instruction, tiling.repeats, exponents)
