"""`pt.Quantized`: a matrix as codes, and a scale for each block."""

import copy
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, Self, cast

import attrs

from pytile import lang
from pytile.core import dtypes
from pytile.core.checks import is_int, plain
from pytile.core.dtypes import E2M1, FLOAT8, I4, I8, U4, U8, DType, DTypeLike
from pytile.core.errors import SpecError
from pytile.kernel.wrappers import Wrapper, outline_of
from pytile.quantization import checkpoints
from pytile.quantization.conversion import convert
from pytile.quantization.dequantizer import Dequantizer
from pytile.quantization.encoding import WHOLE_AXIS, Encoding
from pytile.quantization.form import QuantizedForm
from pytile.quantization.preshuffling import require_whole_runs
from pytile.quantization.storage import transposed
from pytile.runtime.arrays import ArrayLayout

CODE_TYPES = (I4, U4, E2M1, I8, U8, *FLOAT8)
_OWN_PARTS = ("codes", "scales", "zeros", "positions", "order", "rows", "array")
_LONGEST_USUAL_BLOCK = 256


def checked_block(who: str, block: object) -> tuple[int, int]:
    lengths = plain(block)
    if not isinstance(lengths, tuple) or len(lengths) != 2 or not all(is_int(n) and n > 0 for n in lengths):
        raise SpecError(
            f"{who} has block={block!r}; give the rows and columns that share a scale, such as (128, 1) for groups of "
            "128 along the K of a [K, N] weight."
        )
    return lengths[0], lengths[1]


def _code_type(stored: DType, given: DTypeLike | None) -> DType:
    dtype = stored if given is None else dtypes.as_dtype(given, "Quantized: code_dtype")
    if dtype not in CODE_TYPES:
        raise SpecError(
            f"Quantized: the codes are {dtype}, but they must be one of {dtypes.names(CODE_TYPES)}. For a checkpoint's "
            "words of int32, use Quantized.from_gptq, from_awq or from_compressed_tensors."
        )
    if stored not in (dtype, U8):
        raise SpecError(f"Quantized: codes is {stored}, and code_dtype is {dtype}; view the array as uint8.")
    return dtype


def _check_blocks(name: str, layout: ArrayLayout, shape: Sequence[int], block: tuple[int, int]) -> None:
    wanted = (*shape[:-2], *(-(-length // size) for length, size in zip(shape[-2:], block)))
    if layout.shape == wanted:
        return
    if layout.shape == (*wanted[:-2], wanted[-1], wanted[-2]):
        advice = f"It seems to be transposed; pass {name}.mT"
    else:
        advice = "Pass one of that shape, or correct `block` or `packed_axis`, which follow the matrix's own axes"
    raise SpecError(
        f"Quantized: {name} has the shape {layout.shape}, but a matrix of {tuple(shape)} in blocks of {block} needs "
        f"{wanted}. {advice}."
    )


def _kernels_block(block: tuple[int, int], shape: Sequence[int]) -> tuple[int, int]:
    """A block that was made to cover its axis is given one length for all."""
    rows, columns = (
        WHOLE_AXIS if (size > _LONGEST_USUAL_BLOCK or size % 32) and size > 1 and size >= length else size
        for size, length in zip(block, shape[-2:])
    )
    return rows, columns


def _own_decode(kind: type["Quantized"], tables: Mapping[str, object]) -> Callable[..., object] | None:
    """None where it is the base's."""
    if not isinstance(inspect.getattr_static(kind, "decode"), staticmethod | classmethod):
        raise SpecError(
            f"{kind.__name__}.decode takes `self`, but one kernel serves all the matrices of a format; make it a "
            "@staticmethod, and pass the arrays that it reads as `tables`."
        )
    try:
        inspect.signature(kind.decode).bind(None, **tables)
    except TypeError as error:
        raise SpecError(
            f"{kind.__name__}.decode cannot take the codes and the tables {list(tables)}: {error}."
        ) from None
    return None if kind.decode is Quantized.decode else kind.decode


class Quantized(Wrapper):
    """The matrix `(codes - zeros) * scales`, with a scale and a zero for each `block` of its last two axes.

    For a 4-bit `code_dtype`, `codes` is uint8 and holds two along `packed_axis`, low bits first; otherwise it has the
    matrix's shape. `zeros` may be one number for all. The last block along an axis may be cut short. Either operand of
    a `Gemm` or a `GroupedGemm` may be one. See docs/quantization.md.

    For a format of your own, subclass it and write `decode`. `tables` are further arrays for that, by name.
    """

    form: QuantizedForm
    was_ocp = False  # `prepare` has converted its 8-bit floats to FNUZ, and so can convert them back

    def __init__(
        self,
        codes: object,
        scales: object,
        zeros: object = None,
        *,
        block: tuple[int, int],
        code_dtype: DTypeLike | None = None,
        packed_axis: int | None = -1,
        tables: Mapping[str, object] | None = None,
    ) -> None:
        # 1. The codes.
        stored = outline_of("Quantized: codes", codes)
        rank = len(stored.shape)
        if rank < 2:
            raise SpecError(f"Quantized: codes has the shape {stored.shape}; pass a matrix, or a stack of them.")
        dtype = _code_type(stored.dtype, code_dtype)
        is_packed = dtypes.bit_count(dtype) == 4 and stored.dtype == U8
        if packed_axis is None and not is_packed:  # as the attribute has it
            packed_axis = -1
        if not is_int(packed_axis) or packed_axis not in (-1, -2, rank - 1, rank - 2):
            raise SpecError(f"Quantized has packed_axis={packed_axis!r}, but it must be one of the last two axes.")
        if not is_packed and packed_axis not in (-1, rank - 1):
            raise SpecError(
                f"Quantized has packed_axis={packed_axis}, but its {dtype} codes are not packed; leave it out."
            )
        self.block = checked_block("Quantized", block)
        tables = dict(tables or {})
        encoding = Encoding(
            code_dtype=dtype,
            block=self.block,
            packed_axis=packed_axis % rank - rank if is_packed else None,
            is_stored_as_bytes=not is_packed and stored.dtype != dtype,
            zero=float(zeros) if isinstance(zeros, numbers.Real) else 0,
            decode=_own_decode(type(self), tables),
        )
        self.shape = encoding.shape_of(stored.shape)

        # 2. The other arrays.
        self.arrays = {"codes": codes, "scales": scales}
        if zeros is not None and not isinstance(zeros, numbers.Real):
            self.arrays["zeros"] = zeros
        for name in list(self.arrays)[1:]:
            layout = outline_of(f"Quantized: {name}", self.arrays[name])
            if not dtypes.is_float(layout.dtype) and (name == "scales" or layout.dtype not in dtypes.INTEGERS):
                raise SpecError(
                    f"Quantized: {name} is {layout.dtype}; pass floats. Exponents in bytes are float8_e8m0fnu, so view "
                    "them as that."
                )
            _check_blocks(name, layout, self.shape, self.block)
        for name, table in tables.items():
            if name in _OWN_PARTS or not name.isidentifier():
                raise SpecError(f"Quantized has a table named {name!r}; call it something else, such as 'table'.")
            dtypes.element_type(outline_of(f"Quantized: {name}", table).dtype, f"Quantized: the dtype of {name}")
        encoding = attrs.evolve(encoding, block=_kernels_block(self.block, self.shape))
        self.form = QuantizedForm(encoding=encoding, has_zeros="zeros" in self.arrays, tables=tuple(tables))
        self.arrays |= tables

    @staticmethod
    def decode(codes: lang.Tile) -> lang.Tile:
        """The value of each code, from which the zero is subtracted. It is written in `lang`, element by element.

        Integer codes come as int32 and the others as float32. Each of the `tables` comes as a keyword: a view, which
        `table[codes]` reads. In a product, the result is rounded to the dtype of the other operand.
        """
        return codes

    @property
    def codes(self) -> object:
        """Refused where they lie in an order of pytile's own, which the constructor would take for the plain one."""
        if cause := self._why_reordered:
            raise SpecError(
                f"{self} is {cause}, so its codes are not in the matrix's order; use its `arrays`, and `with_arrays` "
                "to make a matrix from those."
            )
        return self.arrays["codes"]

    @property
    def _why_reordered(self) -> str | None:
        if self.form.shuffled_axis is not None:
            return "sorted by its g_idx"
        if self.form.encoding.preshuffled_axis is not None:
            return "preshuffled for MFMA"
        return "prepared for wgmma" if self.form.encoding.is_interleaved else None

    @property
    def scales(self) -> object:
        return self.arrays["scales"]

    @property
    def zeros(self) -> object:
        """An array, a number or None."""
        return self.arrays.get("zeros", self.form.encoding.zero or None)

    @property
    def code_dtype(self) -> DType:
        return self.form.encoding.code_dtype

    @property
    def packed_axis(self) -> int | None:
        """-1 or -2, or None if each code has an element of its own."""
        return self.form.encoding.packed_axis

    @property
    def mT(self) -> Self:
        """With the last two axes exchanged. Nothing is copied."""
        shuffled = self.form.shuffled_axis
        encoding, axis = self.form.encoding.transposed(), None if shuffled is None else -3 - shuffled
        matrices = {name: transposed(self.arrays[name]) for name in _OWN_PARTS[:3] if name in self.arrays}
        turned = with_storage(self, attrs.evolve(self.form, encoding=encoding, shuffled_axis=axis), matrices)
        turned.block = self.block[1], self.block[0]
        turned.shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return cast(Self, turned)

    def with_arrays(self, **arrays: object) -> Self:
        """A matrix of this class and format, prepared or not, on other `arrays`. Nothing is copied.

        They must all come from one matrix of the same format, whose sizes may be others.
        """
        if missing := [name for name in self.arrays if name not in arrays]:
            raise SpecError(
                f"with_arrays lacks {', '.join(missing)}; pass all of {', '.join(self.arrays)}, so that none of this "
                "matrix's is left among another's."
            )
        for name, array in arrays.items():
            if name not in self.arrays:
                raise SpecError(f"with_arrays got {name!r}, but the arrays of {self} are {', '.join(self.arrays)}.")
            new, old = outline_of(name, array), outline_of(name, self.arrays[name])
            if (new.dtype, len(new.shape)) != (old.dtype, len(old.shape)):
                raise SpecError(
                    f"with_arrays got {name} as {new.dtype} of the shape {new.shape}; pass {old.dtype}, with "
                    f"{len(old.shape)} axes."
                )
        if (k_axis := self.form.encoding.preshuffled_axis) is not None:
            require_whole_runs("codes", outline_of("codes", arrays["codes"]), k_axis)
        changed = with_storage(self, self.form, arrays)
        changed.shape = self.form.encoding.shape_of(outline_of("codes", arrays["codes"]).shape)
        for name in ("scales", "zeros") if self.form.has_zeros else ("scales",):
            _check_blocks(name, outline_of(name, changed.arrays[name]), changed.shape, self.block)
        return cast(Self, changed)

    def dequantize(self) -> object:
        """The matrix as a new row-major array of float32, of the codes' library and on their device."""
        return convert(Dequantizer(), self)[0]

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """NumPy would otherwise take it for an array of one object."""
        raise SpecError(f"NumPy cannot read {self}, which is no array; call its dequantize() for the values.")

    def __repr__(self) -> str:
        order = ", reordered" if self._why_reordered else ""
        return f"{type(self).__name__}(shape={self.shape}, code_dtype={self.code_dtype}, block={self.block}{order})"

    # ---- Checkpoints. Each gives [..., K, N], with codes that are contiguous along K. ----

    @classmethod
    def _from_layer(cls, layer: checkpoints.Layer) -> Self:
        matrix = cls(layer.codes, layer.scales, layer.zeros, block=layer.block, code_dtype=layer.code_dtype).mT
        if not layer.shuffle:
            return matrix
        return cast(Self, with_storage(matrix, attrs.evolve(matrix.form, shuffled_axis=-2), layer.shuffle))

    @classmethod
    def from_gptq(
        cls,
        qweight: object,
        qzeros: object,
        scales: object,
        g_idx: object = None,
        *,
        checkpoint_format: str,
        group_size: int | None = None,
    ) -> Self:
        """A GPTQ layer of 4 or 8 bits. `checkpoint_format` is "gptq", which stores each zero less one, or "gptq_v2".

        `g_idx` is read on the host. Without it, `group_size` is needed if it does not divide K.
        """
        return cls._from_layer(checkpoints.read_gptq(qweight, qzeros, scales, g_idx, checkpoint_format, group_size))

    @classmethod
    def from_awq(cls, qweight: object, qzeros: object, scales: object) -> Self:
        """An AWQ layer of the version "gemm"."""
        return cls._from_layer(checkpoints.read_awq(qweight, qzeros, scales))

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: object,
        weight_scale: object,
        weight_zero_point: object = None,
        weight_shape: object = None,
        weight_g_idx: object = None,
        *,
        group_size: int | None = None,
    ) -> Self:
        """A "pack-quantized" layer of 4 or 8 bits. It is taken to have 4 if only the first two arrays are passed."""
        arrays = weight_packed, weight_scale, weight_zero_point, weight_shape, weight_g_idx
        return cls._from_layer(checkpoints.read_compressed_tensors(*arrays, group_size))

    @classmethod
    def from_block_fp8(cls, weight: object, weight_scale_inv: object, block: tuple[int, int] = (128, 128)) -> Self:
        """A `weight` of [..., N, K], as in DeepSeek-V3. `block` is the checkpoint's `weight_block_size`, N first."""
        block = checked_block("Quantized.from_block_fp8", block)
        return cls._from_layer(checkpoints.read_block_fp8(weight, weight_scale_inv, block))

    @classmethod
    def from_mxfp4(cls, blocks: object, scales: object) -> Self:
        """`blocks` of [..., N, K/32, 16] and `scales` of [..., N, K/32], as in gpt-oss."""
        return cls._from_layer(checkpoints.read_mxfp4(blocks, scales))


def with_storage(matrix: Quantized, form: QuantizedForm, arrays: Mapping[str, object]) -> Quantized:
    """The same class, in another form, with some arrays replaced or added."""
    changed = copy.copy(matrix)
    changed.form = form
    changed.arrays = {**matrix.arrays, **arrays}
    return changed
