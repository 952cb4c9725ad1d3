"""How a GEMM is cut into tiles."""

import attrs

from pytile.core.checks import at_least, flag, is_int, plain, rule
from pytile.core.errors import SpecError
from pytile.core.reprs import spec_repr

Triple = tuple[int, int, int]
_triple = rule(
    lambda value: isinstance(value, tuple) and len(value) == 3 and all(is_int(n) and n > 0 for n in value),
    "three positive integers, for M, N and K",
)


@attrs.frozen(repr=False)
class TileGemmShape:
    """A block computes `block_tile` per step, on `block_warps` that each take `warp_tile` at a time. All are (M, N, K).

    The last two are chosen if left out. For wgmma, `warp_tile` is one warp's 16 x N share, and the warps stack along M.
    """

    block_tile: Triple = attrs.field(converter=plain, validator=_triple)
    block_warps: Triple | None = attrs.field(default=None, converter=plain, validator=_triple)
    warp_tile: Triple | None = attrs.field(default=None, converter=plain, validator=_triple)

    __repr__ = spec_repr

    def __attrs_post_init__(self) -> None:
        warps = self.block_warps or (1, 1, 1)
        warp_tile = self.warp_tile or (1, 1, 1)
        if warps[2] != 1:
            raise SpecError(
                f"TileGemmShape: block_warps={warps} splits K among warps; use {(*warps[:2], 1)}, and split_k."
            )
        spans = [count * part for count, part in zip(warps, warp_tile)]
        nearest = tuple(max(1, round(size / span)) * span for size, span in zip(self.block_tile, spans))
        reasons = [
            f"TileGemmShape: the block tile's {axis} of {size} is not a multiple of {count} warps x {part} = "
            f"{count * part}; use block_tile={nearest}."
            for axis, size, count, part in zip("MNK", self.block_tile, warps, warp_tile)
            if size % (count * part)
        ]
        if reasons:
            raise SpecError(*reasons)

    @property
    def num_warps(self) -> int:
        if self.block_warps is None:
            raise SpecError(f"{self} leaves block_warps open; see the choice in plan.spec.shape.")
        return self.block_warps[0] * self.block_warps[1]


@attrs.frozen(kw_only=True, repr=False)
class TileGemmTraits:
    """A pad of False promises that the size is a multiple of the block tile, which saves the masks.

    `transpose_c` exchanges the matrix instruction's operands. A `persistent` grid has `blocks_per_cu` blocks for each
    compute unit, which loop over the tiles; `blocks_per_cu` also caps the registers, so that they fit.

    With `realign`, the product runs on copies, in the workspace, of the arrays that it would reach slowly.
    """

    pad_m: bool | None = attrs.field(default=None, validator=flag)
    pad_n: bool | None = attrs.field(default=None, validator=flag)
    pad_k: bool | None = attrs.field(default=None, validator=flag)
    transpose_c: bool | None = attrs.field(default=None, validator=flag)
    persistent: bool | None = attrs.field(default=None, validator=flag)
    blocks_per_cu: int | None = attrs.field(default=None, converter=plain, validator=at_least(1))
    realign: bool | None = attrs.field(default=None, validator=flag)

    __repr__ = spec_repr
