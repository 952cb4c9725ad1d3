"""Reads the arrays of checkpoints. docs/quantization.md has a table of their formats."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.dtypes import E2M1, E8M0, FLOAT8, I32, U4, U8, U32, DType
from pytile.core.errors import SpecError
from pytile.kernel.wrappers import outline_of
from pytile.quantization import storage
from pytile.quantization.conversion import convert
from pytile.quantization.groups import Groups, find_groups, read_group_indices
from pytile.quantization.repacker import AlignedCopy, Integers, Packing, Repacker
from pytile.quantization.storage import transposed, viewed_as
from pytile.runtime.adapters import library_owning
from pytile.runtime.arrays import TensorSpec

Shape = tuple[int, ...]

_WORDS = (I32, U32)
_SCALES = tuple(dtype for dtype in dtypes.FLOATS if dtype != E2M1)
_MX_BLOCK = 32  # elements


class Layer(NamedTuple):
    """The parts of a `Quantized` of [..., N, K], whose 4-bit codes are packed along K."""

    codes: object
    scales: object
    zeros: object
    block: tuple[int, int]
    code_dtype: DType
    shuffle: Mapping[str, object] | None = None  # "positions" and "order", for K


def _matrix_shape(who: str, name: str, array: object, allowed: tuple[DType, ...]) -> Shape:
    layout = outline_of(f"{who}: {name}", array)
    if layout.dtype not in allowed:
        raise SpecError(
            f"{who}: {name} is {layout.dtype}, but it must be one of {dtypes.names(allowed)}; pass the checkpoint's "
            f"own {name}, unconverted, and check the order of the arguments."
        )
    if len(layout.shape) < 2 or 0 in layout.shape[-2:]:
        raise SpecError(f"{who}: {name} has the shape {layout.shape}; pass a matrix with elements, or a stack of them.")
    return layout.shape


def _require_one_place(who: str, **arrays: object) -> None:
    places = {name: storage.place_of(f"{who}: {name}", array) for name, array in arrays.items() if array is not None}
    if len(set(places.values())) > 1:
        found = ", ".join(f"{name} is on {f'GPU {at[1]}' if at else 'the host'}" for name, at in places.items())
        raise SpecError(f"{who}: {found}; move them all to one device.")


def _turned(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


# ---- Integers in words: GPTQ, AWQ and compressed-tensors ----


def _fits_gptq(codes: Shape, zeros: Shape | None, scales: Shape) -> bool:
    *batch, groups, n = scales
    fits_zeros = zeros is None or (zeros[:-1] == (*batch, groups) and 32 * zeros[-1] in range(n, 9 * n, n))
    return fits_zeros and (*codes[:-2], codes[-1]) == (*batch, n)


def _fits_awq(codes: Shape, zeros: Shape | None, scales: Shape) -> bool:
    *batch, groups, n = scales
    fits_zeros = zeros in (None, (*batch, groups, n // 8))
    return fits_zeros and (*codes[:-2], 8 * codes[-1]) == (*batch, n) and codes[-2] % groups == 0


def _fits_compressed_tensors(codes: Shape, zeros: Shape | None, scales: Shape) -> bool:
    *batch, n, groups = scales
    fits_zeros = zeros is None or any(zeros == (*batch, -(-n * bits // 32), groups) for bits in range(1, 9))
    return fits_zeros and codes[:-1] == (*batch, n) and groups <= 8 * codes[-1]


class _Format(NamedTuple):
    title: str
    method: str
    fits: Callable[[Shape, Shape | None, Shape], bool]
    shapes: Mapping[str, str]  # of the codes, the zeros and the scales


_GPTQ = _Format("GPTQ", "from_gptq", _fits_gptq, {"qweight": "K/8, N", "qzeros": "K/g, N/8", "scales": "K/g, N"})
_AWQ = _Format("AWQ", "from_awq", _fits_awq, {"qweight": "K, N/8", "qzeros": "K/g, N/8", "scales": "K/g, N"})
_COMPRESSED_TENSORS = _Format(
    "compressed-tensors",
    "from_compressed_tensors",
    _fits_compressed_tensors,
    {"weight_packed": "N, K/8", "weight_zero_point": "N/8, K/g", "weight_scale": "N, K/g"},
)


def _checked_shapes(own: _Format, codes: object, zeros: object, scales: object) -> tuple[Shape, Shape | None, Shape]:
    who, names = f"Quantized.{own.method}", list(own.shapes)
    is_symmetric = zeros is None and own is _COMPRESSED_TENSORS
    shapes = (
        _matrix_shape(who, names[0], codes, _WORDS),
        None if is_symmetric else _matrix_shape(who, names[1], zeros, _WORDS),
        _matrix_shape(who, names[2], scales, _SCALES),
    )
    _require_one_place(who, **dict(zip(names, (codes, zeros, scales))))
    if own.fits(*shapes):
        return shapes
    guesses = [
        f"they seem to be {other.title}'s, so use Quantized.{other.method}"
        for other in (_GPTQ, _AWQ, _COMPRESSED_TENSORS)
        if other.fits(*shapes)
    ]
    if own.fits(shapes[0], shapes[1], _turned(shapes[2])):
        guesses.insert(0, f"{names[2]} seems to be transposed, so pass {names[2]}.mT")
    found = ", ".join(f"{name} is {shape}" for name, shape in zip(names, shapes) if shape)
    wanted = ", ".join(f"{name} [{axes}]" for name, axes in own.shapes.items())
    advice = guesses[0] if guesses else "pass the arrays of one layer, as the checkpoint has them"
    raise SpecError(f"{who}: {found}, but at 4 bits {own.title} has {wanted}; {advice}.")


def _integer_layer(words: object, packing: Packing, k: int, groups: Groups, scales: object, zeros: object) -> Layer:
    """All the arrays have N before K. Codes that cannot pair up along K take a byte each."""
    is_packed = packing.bits == 4 and k % 2 == 0
    shuffle = {}
    if groups.order is not None:
        vectors = {"positions": np.argsort(groups.order).astype(I32), "order": groups.order}
        shuffle = {name: storage.copy_beside(words, vector) for name, vector in vectors.items()}
    is_k_major = packing == Packing(packing.bits, -1) and outline_of("the codes", words).strides[-1] == 1
    if is_k_major and not shuffle and (is_packed or packing.bits == 8):
        codes = storage.first_columns(viewed_as(words, U8), k * packing.bits // 8)
    else:
        repacker = Repacker(source=packing, result=Packing(packing.bits, -1 if is_packed else None))
        (codes,) = convert(repacker, words, length=k if packing.axis == -1 else None, order=shuffle.get("order"))
    return Layer(codes, scales, zeros, (1, groups.size), U4 if is_packed else U8, shuffle)


def _unpacked_zeros(words: object, packing: Packing, n: int, change: Callable[..., object] | None = None) -> object:
    """From words of [..., groups, N], to bytes of [..., N, groups] that are contiguous along N."""
    return transposed(*convert(Repacker(source=packing, result=Packing(8), change=change), words, length=n))


def _next_nibble(code: Integers) -> Integers:
    return (code + 1) & 0xF


def _next_byte(code: Integers) -> Integers:
    return (code + 1) & 0xFF


def read_gptq(
    qweight: object, qzeros: object, scales: object, g_idx: object, checkpoint_format: str, group_size: int | None
) -> Layer:
    who = "Quantized.from_gptq"
    if not isinstance(checkpoint_format, str) or checkpoint_format not in ("gptq", "gptq_v2"):
        raise SpecError(
            f"{who} has checkpoint_format={checkpoint_format!r}; give 'gptq' or 'gptq_v2', from the checkpoint's "
            "quantization_config. One that does not say is 'gptq'."
        )
    of_codes, of_zeros, (*_, count, n) = _checked_shapes(_GPTQ, qweight, qzeros, scales)
    assert of_zeros is not None
    bits = 32 * of_zeros[-1] // n
    if bits not in (4, 8):
        raise SpecError(
            f"{who}: qzeros has {of_zeros[-1]} words for N = {n}, so the codes have {bits} bits; use a checkpoint of 4 "
            "or 8 bits."
        )
    k = of_codes[-2] * 32 // bits
    groups = find_groups(who, "g_idx", k, count, read_group_indices(who, "g_idx", g_idx), group_size)
    # The first format stores each zero less one, and AutoGPTQ lets the largest stored value wrap round to 0.
    change = {4: _next_nibble, 8: _next_byte}[bits] if checkpoint_format == "gptq" else None
    zeros = _unpacked_zeros(qzeros, Packing(bits, -1), n, change)
    return _integer_layer(transposed(qweight), Packing(bits, -1), k, groups, transposed(scales), zeros)


def read_awq(qweight: object, qzeros: object, scales: object) -> Layer:
    (*_, k, _), _, (*_, count, n) = _checked_shapes(_AWQ, qweight, qzeros, scales)
    zeros = _unpacked_zeros(qzeros, Packing(4, -1, "awq"), n)
    return _integer_layer(transposed(qweight), Packing(4, -2, "awq"), k, Groups(k // count), transposed(scales), zeros)


def _stated_k(who: str, weight_shape: object, n: int) -> int:
    if isinstance(weight_shape, TensorSpec):
        raise SpecError(f"{who}: weight_shape is a TensorSpec, which has no values; pass (N, K).")
    is_array = library_owning(weight_shape) is not None
    stated = storage.copy_to_host("weight_shape", weight_shape) if is_array else np.array(weight_shape, object)
    if stated.ndim and stated.shape[-1] >= 2:
        pairs = {tuple(pair) for pair in stated[..., -2:].reshape(-1, 2).tolist()}  # a stack may repeat it
        if len(pairs) == 1 and (pair := pairs.pop())[0] == n and is_int(pair[1]):
            return int(pair[1])
    raise SpecError(f"{who}: weight_shape is {stated.tolist()}, but it must be (N, K) with N = {n}; pass that layer's.")


def _compressed_bits(who: str, words: int, k: int | None, n: int, zero_words: int | None) -> int:
    """4, unless K or the zero points say otherwise. A wrong guess would double K, which no product overlooks."""
    fitting = [
        bits
        for bits in range(1, 9)
        if (k is None or -(-k * bits // 32) == words) and zero_words in (None, -(-n * bits // 32))
    ]
    if 4 in fitting or 8 in fitting:
        return 4 if 4 in fitting else 8
    found = [f"weight_packed has {words} words for K = {k}"] if k is not None else []
    if zero_words is not None:
        found.append(f"weight_zero_point has {zero_words} words for N = {n}")
    meaning = f"means codes of {fitting[0]} bits" if fitting else "fits no width of codes"
    raise SpecError(f"{who}: {' and '.join(found)}, which {meaning}; pass the arrays of one layer of 4 or 8 bits.")


def read_compressed_tensors(
    packed: object, scale: object, zero_point: object, weight_shape: object, g_idx: object, group_size: int | None
) -> Layer:
    who = "Quantized.from_compressed_tensors"
    (*_, words), of_zeros, (*_, n, count) = _checked_shapes(_COMPRESSED_TENSORS, packed, zero_point, scale)
    indices = read_group_indices(who, "weight_g_idx", g_idx)
    k = None if indices is None else len(indices)
    if weight_shape is not None:
        k = _stated_k(who, weight_shape, n)
    if indices is not None and np.all(indices == -1):  # how a layer that was never reordered has it
        indices = None
    bits = _compressed_bits(who, words, k, n, of_zeros[-2] if of_zeros else None)
    k = k or words * 32 // bits
    groups = find_groups(who, "weight_g_idx", k, count, indices, group_size)
    # Signed codes and zeros are both stored plus half their range, which cancels.
    zeros = 2 ** (bits - 1) if zero_point is None else _unpacked_zeros(transposed(zero_point), Packing(bits, -1), n)
    return _integer_layer(packed, Packing(bits, -1), k, groups, scale, zeros)


# ---- Floats ----


def _k_major(codes: object) -> object:
    return codes if storage.has_contiguous_rows(codes) else convert(AlignedCopy(), codes)[0]


def _as_floats(scales: object) -> object:
    """Checkpoints keep e8m0 exponents as bytes."""
    return viewed_as(scales, E8M0) if outline_of("the scales", scales).dtype == U8 else scales


def read_block_fp8(weight: object, weight_scale_inv: object, block: tuple[int, int]) -> Layer:
    who = "Quantized.from_block_fp8"
    shape = _matrix_shape(who, "weight", weight, FLOAT8)
    of_scales = _matrix_shape(who, "weight_scale_inv", weight_scale_inv, (*_SCALES, U8))
    _require_one_place(who, weight=weight, weight_scale_inv=weight_scale_inv)
    wanted = (*shape[:-2], *(-(-length // size) for length, size in zip(shape[-2:], block)))
    if of_scales != wanted:
        advice = "give the checkpoint's weight_block_size as block=, with N first"
        if of_scales == _turned(wanted):
            advice = "it seems to be transposed, so pass weight_scale_inv.mT"
        raise SpecError(
            f"{who}: weight_scale_inv is {of_scales}, but a weight of {shape} in blocks of {block} has {wanted}; "
            f"{advice}."
        )
    return Layer(_k_major(weight), _as_floats(weight_scale_inv), None, block, outline_of("weight", weight).dtype)


def read_mxfp4(blocks: object, scales: object) -> Layer:
    who = "Quantized.from_mxfp4"
    shape, of_scales = _matrix_shape(who, "blocks", blocks, (U8,)), _matrix_shape(who, "scales", scales, (U8, E8M0))
    _require_one_place(who, blocks=blocks, scales=scales)
    if shape != (*of_scales, _MX_BLOCK // 2):
        advice = "pass the arrays of one layer, as the checkpoint has them"
        if shape == (*_turned(of_scales), _MX_BLOCK // 2):
            advice = "scales seems to be transposed, so pass scales.mT"
        elif shape == (*of_scales[:-1], of_scales[-1] * _MX_BLOCK // 2):
            advice = f"pass blocks.reshape({(*of_scales, _MX_BLOCK // 2)})"
        raise SpecError(
            f"{who}: blocks is {shape} and scales is {of_scales}, but MXFP4 has blocks [..., N, K/32, 16] and scales "
            f"[..., N, K/32]; {advice}."
        )
    if outline_of("blocks", blocks).used_strides[-2:] not in ((_MX_BLOCK // 2, 1), (None, 1)):
        (blocks,) = convert(AlignedCopy(), blocks)
    return Layer(storage.last_axes_merged(blocks), _as_floats(scales), None, (1, _MX_BLOCK), E2M1)
