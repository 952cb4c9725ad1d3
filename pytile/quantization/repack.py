"""Repacks a weight once, into the order and the types that a target's products read fastest."""

from collections.abc import Callable

import attrs

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, U8, DType
from pytile.core.errors import SpecError
from pytile.kernel.choosing import target_for
from pytile.kernel.wrappers import Wrapper, outline_of
from pytile.quantization.conversion import convert
from pytile.quantization.encoding import INTERLEAVED_RUN, Encoding
from pytile.quantization.preshuffled import Preshuffled
from pytile.quantization.preshuffling import can_preshuffle, preshuffled, unshuffled
from pytile.quantization.quantized import Quantized, with_storage
from pytile.quantization.repacker import AlignedCopy, Integers, Packing, Repacker
from pytile.quantization.storage import has_aligned_rows, has_contiguous_rows, place_of, transposed, viewed_as
from pytile.targets import Target, instructions

_SIGN = 0x80  # alone, it is -0 in OCP's types, and the only NaN in the FNUZ ones


def _as_fnuz(code: Integers, first_not_finite: int) -> Integers:
    """FNUZ has no infinity, so that becomes NaN, and not a number."""
    return lang.where(code & ~_SIGN >= first_not_finite, _SIGN, lang.where(code == _SIGN, 0, code))


def _e4m3_as_fnuz(code: Integers) -> Integers:
    return _as_fnuz(code, 0x7F)


def _e5m2_as_fnuz(code: Integers) -> Integers:
    return _as_fnuz(code, 0x7C)


def _as_ocp(code: Integers) -> Integers:
    return lang.where(code == _SIGN, 0x7F, code)


@attrs.frozen
class _OtherKind:
    """The same bits are worth half as much in an FNUZ type as in OCP's, which the scales make up for."""

    dtype: DType
    change: Callable[..., object]
    factor: float  # for the scales


_TO_FNUZ = {E4M3: _OtherKind(E4M3_FNUZ, _e4m3_as_fnuz, 2), E5M2: _OtherKind(E5M2_FNUZ, _e5m2_as_fnuz, 2)}
_TO_OCP = {E4M3_FNUZ: _OtherKind(E4M3, _as_ocp, 0.5), E5M2_FNUZ: _OtherKind(E5M2, _as_ocp, 0.5)}


def _other_kind(weight: Quantized, target: Target) -> _OtherKind | None:
    """None if the codes keep their type.

    FNUZ's largest codes are not finite in OCP's types, so only codes that came from those can go there. A user's
    `decode` has to see the values that it was written for.
    """
    other = (_TO_OCP if weight.was_ocp else _TO_FNUZ).get(weight.code_dtype)
    if other is None or weight.form.encoding.decode is not None:
        return None
    return other if weight.code_dtype not in target.operand_dtypes and other.dtype in target.operand_dtypes else None


def _with_aligned_columns(name: str, array: object) -> object:
    turned = transposed(array)
    return array if has_aligned_rows(name, turned) else transposed(*convert(AlignedCopy(), turned))


def _has_mfma(target: Target) -> bool:
    return instructions(target, F16)[0].family == "mfma"


def _choose_encoding(weight: Quantized, target: Target) -> Encoding:
    k, bits = weight.shape[-2], dtypes.bit_count(weight.code_dtype)
    is_preshuffled = _has_mfma(target) and can_preshuffle(weight.shape, bits)
    encoding = attrs.evolve(weight.form.encoding, preshuffled_axis=-2 if is_preshuffled else None)
    if bits == 4 and k % 2 == 0:
        return attrs.evolve(encoding, packed_axis=-2, is_interleaved=target.has("wgmma") and k % INTERLEAVED_RUN == 0)
    return attrs.evolve(encoding, is_interleaved=False)


def _repacked_codes(codes: object, old: Encoding, new: Encoding, other: _OtherKind | None) -> object:
    if other is None and Packing.of(old) == Packing.of(new):
        return _with_aligned_columns("the weight's codes", codes)
    if new.packed_axis == -1:  # K is odd, so the pairs stay along N
        (plain,) = convert(Repacker(source=Packing.of(old), result=Packing.of(new)), codes)
        return _with_aligned_columns("the weight's codes", plain)
    source, result = Packing.of(old.transposed()), Packing.of(new.transposed())
    repacker = Repacker(source=source, result=result, change=other.change if other else None, aligns_rows=True)
    (rows,) = convert(repacker, transposed(viewed_as(codes, U8)))
    return transposed(rows if new.packed_axis or new.is_stored_as_bytes else viewed_as(rows, new.code_dtype))


def _prepared_codes(weight: Quantized, other: _OtherKind | None, target: Target) -> tuple[object, Encoding]:
    codes, old = weight.arrays["codes"], weight.form.encoding
    if old.preshuffled_axis is not None:
        if old.preshuffled_axis == -2 and other is None and _has_mfma(target):
            return _with_aligned_columns("the weight's codes", codes), old
        codes = unshuffled(codes, old.preshuffled_axis)
    new = _choose_encoding(weight, target)
    if other:
        new = attrs.evolve(new, code_dtype=other.dtype, zero=new.zero / other.factor)
    codes = _repacked_codes(codes, old, new, other)
    return codes if new.preshuffled_axis is None else preshuffled(codes), new


def _prepared_quantized(weight: Quantized, target: Target) -> Quantized:
    other = _other_kind(weight, target)
    codes, encoding = _prepared_codes(weight, other, target)
    arrays = {"codes": codes}
    for name in ("scales", "zeros") if weight.form.has_zeros else ("scales",):
        if other:
            factor = other.factor if name == "scales" else 1 / other.factor
            (arrays[name],) = convert(AlignedCopy(factor=factor), weight.arrays[name])
        elif not has_contiguous_rows(weight.arrays[name]):
            (arrays[name],) = convert(AlignedCopy(), weight.arrays[name])
    if all(array is weight.arrays[name] for name, array in arrays.items()):
        return weight
    repacked = with_storage(weight, attrs.evolve(weight.form, encoding=encoding), arrays)
    if other:
        repacked.was_ocp = not weight.was_ocp
    return repacked


def prepared(weight: object, target_name: str | None) -> object:
    """An equal [..., K, N] matrix that is contiguous along K, with aligned rows; the same object if nothing changes.

    A quantized one also gets scales and zeros that are contiguous along N, and the target's order of 4-bit codes and
    kind of 8-bit floats. For MFMA it is preshuffled, if its sizes allow. `TensorSpec`s give `TensorSpec`s.
    """
    if isinstance(weight, Quantized):
        place = place_of("the weight's codes", weight.arrays["codes"])
        return _prepared_quantized(weight, target_for(target_name, place))
    if isinstance(weight, Preshuffled):
        bands = weight.arrays["bands"]
        if weight.form.k_axis == -2 and _has_mfma(target_for(target_name, place_of("the weight", bands))):
            aligned = _with_aligned_columns("the weight", bands)
            return weight if aligned is bands else weight.with_arrays(bands=aligned)
        weight = weight.unshuffle()
    if isinstance(weight, Wrapper):
        raise SpecError(f"prepare got a {weight.form.title}; prepare the array inside it, and wrap the result.")
    layout = outline_of("prepare: the weight", weight)
    if len(layout.shape) < 2:
        raise SpecError(f"prepare: the weight has the shape {layout.shape}; pass [K, N], or a stack of such matrices.")
    dtypes.element_type(layout.dtype, "prepare: the dtype of the weight")
    weight = _with_aligned_columns("the weight", weight)
    target = target_for(target_name, place_of("the weight", weight))
    if _has_mfma(target) and can_preshuffle(layout.shape, 8 * layout.dtype.itemsize):
        return Preshuffled(preshuffled(weight), k_axis=-2)
    return weight
