"""One record for each matrix instruction: its shape, its lane maps and its spelling."""

import attrs

from pytile.core.dtypes import BF16, E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, F32, I8, DType, arithmetic_type
from pytile.layout.distribution import Digit, TileDistribution


@attrs.frozen(cache_hash=True)
class MatrixInstruction:
    """`c[m, n] += a[m, k] * b[n, k]` on one warp."""

    family: str  # "mfma", "wmma", "mma", or "fma" for plain multiply-adds where no instruction has the type
    name: str
    dtype: DType
    a: TileDistribution
    b: TileDistribution
    c: TileDistribution
    operand_type: str = ""  # the element of the vectors that AMD's builtin takes
    flushes_subnormals: bool = False  # to zero: those of `a` and `b`, and those of `c` on the way in and out
    # Or "tf32", which ignores the low 13 bits of `a` and `b`; or "microscaled", which takes an exponent for each block.
    precision: str = "exact"
    formats: tuple[DType, DType] | None = None  # of `a` and of `b`, where the instruction is told them

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.lengths[0], self.b.lengths[0], self.a.lengths[1]

    @property
    def accumulator(self) -> DType:
        return arithmetic_type(self.dtype)


def _warp_map(lengths: tuple[int, int], lane: list[Digit], slot: list[Digit]) -> TileDistribution:
    return TileDistribution(lengths, (), lane, slot)


def _mfma(name: str, dtype: DType, size: int, k: int, operand_type: str) -> MatrixInstruction:
    groups = 64 // size
    run = k // groups
    operand = _warp_map((size, k), [Digit(groups, 1, run), Digit(size, 0, 1)], [Digit(run, 1, 1)])
    rows = [Digit(size // (4 * groups), 0, 4 * groups), Digit(4, 0, 1)]
    c = _warp_map((size, size), [Digit(groups, 0, 4), Digit(size, 1, 1)], rows)
    return MatrixInstruction("mfma", name, dtype, operand, operand, c, operand_type)


def _mfma_pair(name: str, dtype: DType, k: int, operand_type: str) -> tuple[MatrixInstruction, ...]:
    """The 32 x 32 x k instruction and its 16 x 16 x 2k twin."""
    shapes = ((32, k), (16, 2 * k))
    return tuple(_mfma(name.format(f"{n}x{n}x{depth}"), dtype, n, depth, operand_type) for n, depth in shapes)


def _mfma_float8(e4m3: DType, e5m2: DType) -> tuple[MatrixInstruction, ...]:
    return _mfma_pair("mfma_f32_{}_fp8_fp8", e4m3, 16, "long") + _mfma_pair("mfma_f32_{}_bf8_bf8", e5m2, 16, "long")


# ---- gfx950's instruction for floats of 8 bits and fewer, which can scale each block along k by a power of two ----

MICROSCALED_BLOCK = 32  # elements along k
FORMAT_NUMBERS = {E4M3: 0, E5M2: 1, E2M1: 4}


def _small_float_operand(dtype: DType, size: int) -> TileDistribution:
    """The lanes of a row take 16 bytes each in turn. So with 8 bits, a lane's two runs lie in two blocks."""
    groups = 64 // size
    run = 32 if dtype == E2M1 else 16
    slot = [Digit(MICROSCALED_BLOCK // run, 1, groups * run), Digit(run, 1, 1)]
    return _warp_map((size, groups * MICROSCALED_BLOCK), [Digit(groups, 1, run), Digit(size, 0, 1)], slot)


def with_formats(instruction: MatrixInstruction, of_a: DType, of_b: DType) -> MatrixInstruction:
    a, b = (_small_float_operand(dtype, instruction.shape[0]) for dtype in (of_a, of_b))
    return attrs.evolve(instruction, a=a, b=b, formats=(of_a, of_b))


def exponent_map(instruction: MatrixInstruction) -> TileDistribution:
    """Of either operand's [row, block]. Each lane supplies one, whichever blocks its own elements lie in."""
    size = instruction.shape[0]
    return _warp_map((size, 64 // size), [Digit(64 // size, 1, 1), Digit(size, 0, 1)], [])


def _mfma_small_floats(dtype: DType, precision: str) -> tuple[MatrixInstruction, ...]:
    pair = _mfma_pair("mfma_scale_f32_{}_f8f6f4", dtype, 64, "int")
    return tuple(with_formats(attrs.evolve(mfma, precision=precision), dtype, dtype) for mfma in pair)


# ---- WMMA, and NVIDIA's instructions ----


def _wmma_gfx11(name: str, dtype: DType, operand_type: str) -> MatrixInstruction:
    operand = _warp_map((16, 16), [Digit(2), Digit(16, 0, 1)], [Digit(16, 1, 1)])
    c = _warp_map((16, 16), [Digit(2, 0, 1), Digit(16, 1, 1)], [Digit(8, 0, 2)])
    return MatrixInstruction("wmma", f"wmma_{name}_w32", dtype, operand, operand, c, operand_type)


def _wmma_gfx12(name: str, dtype: DType, operand_type: str) -> MatrixInstruction:
    run = 8 // dtype.itemsize
    slot = [Digit(8 // run, 1, 2 * run), Digit(run, 1, 1)]
    operand = _warp_map((16, 16), [Digit(2, 1, run), Digit(16, 0, 1)], slot)
    c = _warp_map((16, 16), [Digit(2, 0, 8), Digit(16, 1, 1)], [Digit(8, 0, 1)])
    return MatrixInstruction("wmma", f"wmma_{name}_w32_gfx12", dtype, operand, operand, c, operand_type)


def warpgroup_accumulator(n: int) -> TileDistribution:
    """One warp's 16 x n share of a wgmma's result. mma.sync's result is the case n = 8."""
    return _warp_map((16, n), [Digit(8, 0, 1), Digit(4, 1, 2)], [Digit(n // 8, 1, 8), Digit(2, 0, 8), Digit(2, 1, 1)])


PTX_TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", I8: "s8", E4M3: "e4m3", E5M2: "e5m2"}


def _mma(dtype: DType) -> MatrixInstruction:
    run = 4 // dtype.itemsize
    k, lane = 8 * run, [Digit(8, 0, 1), Digit(4, 1, run)]
    a = _warp_map((16, k), lane, [Digit(2, 1, 4 * run), Digit(2, 0, 8), Digit(run, 1, 1)])
    b = _warp_map((8, k), lane, [Digit(2, 1, 4 * run), Digit(run, 1, 1)])
    operand, total = PTX_TYPES[dtype], "s32" if dtype == I8 else "f32"
    name = f"mma.sync.aligned.m16n8k{k}.row.col.{total}.{operand}.{operand}.{total}"
    precision = "tf32" if dtype == F32 else "exact"
    return MatrixInstruction("mma", name, dtype, a, b, warpgroup_accumulator(8), precision=precision)


# Each lane holds two whole rows of a and four of b, and multiplies them out by itself.
_FMA = MatrixInstruction(
    "fma",
    "fma_f32_16x16x4",
    F32,
    _warp_map((16, 4), [Digit(8, 0, 1), Digit(4)], [Digit(2, 0, 8), Digit(4, 1, 1)]),
    _warp_map((16, 4), [Digit(8), Digit(4, 0, 4)], [Digit(4, 0, 1), Digit(4, 1, 1)]),
    _warp_map((16, 16), [Digit(8, 0, 1), Digit(4, 1, 4)], [Digit(2, 0, 8), Digit(4, 1, 1)]),
)


def _outer_product(m: int, n: int) -> MatrixInstruction:
    """Each lane multiplies 4 of a column by 4 of a row, and can read either from LDS as one vector.

    Neighbouring lanes lie in squares of 2 x 2, since NVIDIA's LDS serves a 16-byte read twice as fast where pairs of
    lanes share an address.
    """
    lanes = [Digit(m // 8, 0, 8), Digit(n // 8, 1, 8), Digit(2, 0, 4), Digit(2, 1, 4)]

    def operand(length: int, axis: int) -> TileDistribution:
        own = [digit._replace(axis=0) if digit.axis == axis else Digit(digit.size) for digit in lanes]
        return _warp_map((length, 1), own, [Digit(4, 0, 1)])

    c = _warp_map((m, n), lanes, [Digit(4, 0, 1), Digit(4, 1, 1)])
    return MatrixInstruction("fma", f"fma_f32_{m}x{n}x1", F32, operand(m, 0), operand(n, 1), c)


# A warp tile whose K is a multiple of 4 takes the first.
_FMAS = (_FMA, _outer_product(32, 16), _outer_product(16, 32))

_CDNA = (
    *_mfma_pair("mfma_f32_{}f16", F16, 8, "_Float16"),
    *_mfma_pair("mfma_f32_{}bf16_1k", BF16, 8, "short"),
    *_mfma_pair("mfma_f32_{}f32", F32, 2, "float"),
)
_CDNA3_INT8 = _mfma_pair("mfma_i32_{}_i8", I8, 16, "long")
_XF32 = tuple(attrs.evolve(mfma, precision="tf32") for mfma in _mfma_pair("mfma_f32_{}_xf32", F32, 4, "float"))

# Where several instructions fit a warp tile, the first listed is taken.
CDNA2 = (
    *(attrs.evolve(mfma, flushes_subnormals=mfma.dtype in (F16, BF16)) for mfma in _CDNA),
    *_mfma_pair("mfma_i32_{}i8", I8, 8, "int"),
)
CDNA3 = (*_CDNA, *_CDNA3_INT8, *_mfma_float8(E4M3_FNUZ, E5M2_FNUZ), *_XF32)
CDNA4 = (
    *_mfma_pair("mfma_f32_{}_f16", F16, 16, "_Float16"),
    *_mfma_pair("mfma_f32_{}_bf16", BF16, 16, "__bf16"),
    *_mfma_pair("mfma_i32_{}_i8", I8, 32, "int"),
    *_mfma_small_floats(E4M3, "exact"),
    *_mfma_small_floats(E5M2, "exact"),
    *_CDNA,
    *_CDNA3_INT8,
    *_mfma_float8(E4M3, E5M2),
    *_mfma_small_floats(E4M3, "microscaled"),
    *_mfma_small_floats(E5M2, "microscaled"),
)
_WMMA = (("f32_16x16x16_f16", F16, "_Float16"), ("f32_16x16x16_bf16", BF16, "short"), ("i32_16x16x16_iu8", I8, "int"))
RDNA3 = (*(_wmma_gfx11(*row) for row in _WMMA), *_FMAS)
RDNA4 = (
    *(_wmma_gfx12(*row) for row in _WMMA),
    _wmma_gfx12("f32_16x16x16_fp8_fp8", E4M3, "int"),
    _wmma_gfx12("f32_16x16x16_bf8_bf8", E5M2, "int"),
    *_FMAS,
)
AMPERE = (_mma(F16), _mma(BF16), _mma(I8), *_FMAS, _mma(F32))
ADA = (*AMPERE, _mma(E4M3), _mma(E5M2))  # and Hopper and Blackwell
