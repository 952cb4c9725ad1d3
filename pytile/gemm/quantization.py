"""What travels with a quantized operand, for a pipeline that applies its scales to the sums."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs

from pytile import lang
from pytile.quantization.encoding import Encoding


@attrs.frozen(eq=False, kw_only=True)
class GemmQuantization:
    """The side inputs of a quantized operand, whose own view then gives `codes - zeros`, with no scales.

    `scales` and `zeros` are float32 views with the operand's axes, [batch, rows, k], so they repeat within a `block`
    of (rows, k). `codes` is the array in memory, as [batch, rows, bytes], if it is contiguous along K and not gathered.
    It is None for 4-bit integers that `prepare` has preshuffled, whose order only the operand's own view knows.
    `exponents` is the array of scales, as [batch, rows, k / 32], if it is MXFP4 or MXFP8 and not gathered.
    """

    block: tuple[int, int]
    scales: lang.TensorView
    zeros: lang.TensorView | None
    zeros_dtype: lang.DType | None  # in memory
    codes: lang.TensorView | None
    exponents: lang.TensorView | None
    is_preshuffled: bool  # for loading along this product's K
    _encoding: Encoding
    _tables: Mapping[str, lang.TensorView]

    @property
    def code_dtype(self) -> lang.DType:
        return self._encoding.code_dtype

    @property
    def codes_per_byte(self) -> int:
        return 1 if self._encoding.packed_axis is None else 2

    @property
    def is_interleaved(self) -> bool:
        """Whether, of each 32 codes, that at 8 p + 2 t + e lies in nibble p + 4 e of word t, as `prepare` puts it."""
        return self._encoding.is_interleaved

    @property
    def zero(self) -> float:
        """That of all blocks, where there are no `zeros`."""
        return self._encoding.zero

    @property
    def has_own_decode(self) -> bool:
        """Whether the format is a user's, so that only `decode` knows what a code means."""
        return self._encoding.decode is not None

    def decode(self, codes: lang.Tile) -> lang.Tile:
        """The values of a tile of `code_dtype`, as float32, before zeros and scales."""
        return self._encoding.decoded(codes, self._tables)

    def sampled(self, depth: int) -> "GemmQuantization":
        """With a column of `scales` and of `zeros` for each `depth` of K, which divides the block."""

        def every(view: lang.TensorView) -> lang.TensorView:
            *others, k = view.shape
            steps = [*map(lang.make_pass_through_transform, others)]
            steps.append(lang.make_embed_transform([lang.ceil_div(k, depth)], [depth]))
            return view.transform(steps, [[0], [1], [2]], [[0], [1], [2]])

        return attrs.evolve(self, scales=every(self.scales), zeros=self.zeros and every(self.zeros))


Sides: TypeAlias = tuple[GemmQuantization | None, GemmQuantization | None]  # A's and B's


def with_views_seen(side: GemmQuantization, see: Callable[[lang.TensorView], lang.TensorView]) -> GemmQuantization:
    zeros, codes, exponents = (view and see(view) for view in (side.zeros, side.codes, side.exponents))
    return attrs.evolve(side, scales=see(side.scales), zeros=zeros, codes=codes, exponents=exponents)


def encoding_of(side: GemmQuantization) -> Encoding:
    return side._encoding
