"""The op that makes the result a block-scaled matrix."""

import math
from typing import cast

import attrs
import ml_dtypes
import numpy as np

from pytile import lang
from pytile.core.errors import SpecError
from pytile.epilogue.chainer import EpilogueOp
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.keywords import Keyword
from pytile.epilogue.ops import is_name
from pytile.epilogue.slices import SliceShape
from pytile.fields import is_int, plain, rule, spec_repr

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_LARGEST_CODES = {"int8": 127.0} | {name: float(ml_dtypes.finfo(name).max) for name in _FLOAT8}
_POWERS_OF_TWO = "float8_e8m0fnu"
_LEAST_SCALE = 2.0**-126  # the least normal number, whose reciprocal is finite
_MANTISSA = 2**23 - 1


def _code_type(value: lang.DTypeLike) -> lang.DType:
    dtype = lang.element_type(value)
    if dtype.name not in _LARGEST_CODES:
        raise SpecError(
            f"QuantizeOp has dtype={dtype}, but the codes must be one of {', '.join(_LARGEST_CODES)}. For codes that "
            "are packed or have zeros, store the plain result, and pass that to pt.quantize."
        )
    return dtype


def _as_block(value: int | tuple[int, int]) -> tuple[int, int]:
    return cast("tuple[int, int]", plain((1, value) if is_int(value) else value))


def _is_block(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(is_int(size) and size > 0 for size in value)


@attrs.frozen(repr=False)
class QuantizeOp(EpilogueOp):
    """Replaces the values by codes of `dtype`, and writes each block's scale to the further output `scales`.

    `block` is (rows, columns), or the columns alone. `pt.Quantized(result, scales, block=op.block)` then stands for the
    values. A scale is `amax / largest code`, as `pt.quantize`'s; in an array of float8_e8m0fnu, the next power of two.
    """

    dtype: lang.DType = attrs.field(converter=_code_type)
    block: tuple[int, int] = attrs.field(
        converter=_as_block, validator=rule(_is_block, "the columns that share a scale, or the rows and the columns")
    )
    scales: str = attrs.field(default="scales", validator=is_name)

    is_value_op = True
    __repr__ = spec_repr

    def declare_keywords(self) -> list[Keyword]:
        return [Keyword(self.scales, "output", block=self.block)]

    def declare_result_dtype(self) -> lang.DType:
        return self.dtype

    def declare_lds(self, shape: SliceShape) -> dict[str, int]:
        return shape.lds_of_reduction(self.scales, self.block)

    def __call__(self, ctx: EpilogueContext) -> None:
        window = ctx.own_window(self.scales)
        if window.dtype.name not in ("float32", _POWERS_OF_TWO):
            raise SpecError(f"{self.scales} is {window.dtype}; pass an array of float32, or of {_POWERS_OF_TWO}.")
        is_power_of_two = window.dtype.name == _POWERS_OF_TWO
        if ctx.is_reference:
            unrounded = self._unrounded_codes(np.asarray(ctx.tile, float), is_power_of_two)
            ctx.tile = cast("lang.Tile", lang.cast_tile(unrounded, self.dtype))
            return

        # 1. The scales. Most codes cannot say that an element was infinite or NaN, so the scale says it for the block.
        values = lang.where(ctx.valid, lang.cast_tile(ctx.tile, "float32"), 0.0)
        down, across = window.lengths
        blocks = lang.reshape(values, (down, self.block[0], across, self.block[1]))
        scales = lang.reduce(abs(blocks), "max", (1, 3), keepdims=True) / _LARGEST_CODES[self.dtype.name]
        is_finite = scales < math.inf
        scales = lang.maximum(scales, _LEAST_SCALE)
        if is_power_of_two:  # rounded up, so that no element is clipped
            scales = lang.bitcast((lang.bitcast(scales, "int32") + _MANTISSA) & ~_MANTISSA, "float32")
        lang.store_tile(window, lang.reshape(lang.where(is_finite, scales, math.nan), window.lengths))

        # 2. The codes. They are rounded here, so that no later cast can round them twice.
        codes = lang.where(is_finite, blocks * (1 / scales), 0.0)
        ctx.tile = lang.cast_tile(lang.reshape(codes, values.shape), self.dtype)

    def _unrounded_codes(self, values: np.ndarray, is_power_of_two: bool) -> np.ndarray:
        if values.size == 0:
            return values
        amax = abs(values)
        for axis, size in zip((-2, -1), self.block):
            positions = np.arange(values.shape[axis])
            amax = np.maximum.reduceat(amax, positions[::size], axis).take(positions // size, axis)
        scales = np.maximum(amax / _LARGEST_CODES[self.dtype.name], _LEAST_SCALE)
        if is_power_of_two:
            scales = 2 ** np.ceil(np.log2(scales))
        return np.asarray(np.divide(values, scales, out=np.zeros_like(values), where=np.isfinite(scales)))
