"""`pt.quantize`: a quantized matrix from a plain one."""

from pytile.core import dtypes
from pytile.core.dtypes import BF16, E2M1, E4M3, F16, F32, F64, FLOAT8, I4, I8, U4, U8, DType, DTypeLike
from pytile.core.errors import SpecError
from pytile.kernel.wrappers import outline_of
from pytile.quantization.conversion import convert
from pytile.quantization.quantized import CODE_TYPES, Quantized, checked_block
from pytile.quantization.quantizer import Quantizer, kernels_length
from pytile.quantization.storage import transposed

_SOURCE_TYPES = (F16, BF16, F32, F64, *FLOAT8)
# Only NumPy has arrays with one 4-bit element in each byte. These types hold every value of theirs.
_WIDENED = {I4: I8, U4: U8, E2M1: E4M3}


def _choose_packed_axis(shape: tuple[int, ...], block: tuple[int, int]) -> int | None:
    """Two neighbours in a byte are of one block, or else each is a block of its own along that axis."""
    for axis in (-2, -1) if block[0] > block[1] else (-1, -2):
        if shape[axis] % 2 == 0 and (block[axis] % 2 == 0 or block[axis] == 1 or block[axis] > shape[axis]):
            return axis
    return None


def _quantize_rows(x: object, shape: tuple[int, ...], dtype: DType, block: tuple[int, int]) -> Quantized:
    packed_axis = _choose_packed_axis(shape, block) if dtype in _WIDENED else None
    code_dtype = dtype if packed_axis else _WIDENED.get(dtype, dtype)
    spec = Quantizer(
        dtype=dtype,
        block=(kernels_length(block[0], shape[-2]), kernels_length(block[1], shape[-1])),
        stored_dtype=U8 if packed_axis else code_dtype,
        packed_axis=packed_axis,
    )
    return Quantized(*convert(spec, x), block=block, code_dtype=code_dtype, packed_axis=packed_axis or -1)


def quantize(x: object, dtype: DTypeLike, block: tuple[int, int]) -> Quantized:
    """`x` as codes of `dtype`, with a scale for each `block` of its last two axes. On a GPU it is one launch.

    int4, int8 and the 8-bit floats get the fp32 scale `amax / largest code`. uint4 and uint8 get zeros too, and
    float4_e2m1fn gets powers of two. A block that holds a NaN or an infinity becomes NaN. See docs/quantization.md.
    """
    layout = outline_of("quantize: x", x)
    if len(layout.shape) < 2:
        raise SpecError(f"quantize: x has the shape {layout.shape}; pass a matrix or a stack of them, such as x[None].")
    if layout.dtype not in _SOURCE_TYPES:
        raise SpecError(
            f"quantize: x is {layout.dtype}, but it must be one of {dtypes.names(_SOURCE_TYPES)}; convert it. For "
            "codes that you already have, use pt.Quantized."
        )
    code_dtype = dtypes.as_dtype(dtype, "quantize: dtype")
    if code_dtype not in CODE_TYPES:
        raise SpecError(f"quantize has dtype={code_dtype}; give the codes' type, one of {dtypes.names(CODE_TYPES)}.")
    rows, columns = checked_block("quantize", block)
    row_stride, column_stride = layout.used_strides[-2:]
    if row_stride == 1 and column_stride != 1:  # the codes follow x's order in memory, so that nothing is transposed
        shape = (*layout.shape[:-2], layout.shape[-1], layout.shape[-2])
        return _quantize_rows(transposed(x), shape, code_dtype, (columns, rows)).mT
    return _quantize_rows(x, layout.shape, code_dtype, (rows, columns))
