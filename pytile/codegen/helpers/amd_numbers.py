"""AMD's C++ helpers for conversions, maxima and minima, each with the best instructions that a target has."""

# ruff: noqa: E501 (generated source has 160 columns)

import ml_dtypes
import numpy as np

from pytile.codegen.helpers.record import Helper
from pytile.core.dtypes import BF16, E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, F32, FLOAT8, DType
from pytile.targets import Target
from pytile.targets.target import converts_by_instruction

# As the instructions' names spell them.
_FORMS = {F32: "f32", F16: "f16", BF16: "bf16", E4M3: "fp8", E4M3_FNUZ: "fp8", E5M2: "bf8", E5M2_FNUZ: "bf8"}

_FLOAT16 = [
    Helper(
        names=["pt_from_float16"],
        text="""
PT_DEVICE float pt_from_float16(unsigned bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }
""",
    ),
    Helper(
        names=["pt_pack_float16"],
        needs=["pt_vector"],
        text="""
PT_DEVICE unsigned pt_pack_float16(float low, float high) {
  return __builtin_bit_cast(unsigned, pt_vector<_Float16, 2>{_Float16(low), _Float16(high)});
}
""",
    ),
]

_BFLOAT16_BY_INSTRUCTION = Helper(
    names=["pt_pack_bfloat16"],
    needs=["pt_vector"],
    text="""
PT_DEVICE unsigned pt_pack_bfloat16(float low, float high) {
  const pt_vector<float, 2> pair = {low, high};
  return __builtin_bit_cast(unsigned, __builtin_convertvector(pair, pt_vector<__bf16, 2>));
}
""",
)
_BFLOAT16_BY_HALVES = Helper(
    names=["pt_pack_bfloat16"],
    needs=["pt_bits", "pt_vector"],
    text="""
// Rounds both at once, to nearest even. A NaN is made quiet, which shows in the half that is kept, and no carry leaves that half.
PT_DEVICE unsigned pt_pack_bfloat16(float low, float high) {
  using Unsigned = pt_vector<unsigned short, 2>;
  using Signed = pt_vector<short, 2>;
  const unsigned a = pt_bits(__builtin_canonicalizef(low)), b = pt_bits(__builtin_canonicalizef(high));
  const unsigned kept = __builtin_amdgcn_perm(b, a, 0x07060302), dropped = __builtin_amdgcn_perm(b, a, 0x05040100);
  const Unsigned tilted = __builtin_bit_cast(Unsigned, dropped | (kept & 0x10001));  // so that an odd number's tie is over a half
  const Unsigned carries = __builtin_elementwise_sub_sat(tilted, Unsigned{1, 1}) >> 15;
  const Signed rounded = __builtin_elementwise_add_sat(__builtin_bit_cast(Signed, kept), __builtin_bit_cast(Signed, carries));
  return __builtin_bit_cast(unsigned, __builtin_elementwise_max(__builtin_bit_cast(Unsigned, rounded), __builtin_bit_cast(Unsigned, kept)));
}
""",
)


def _extreme(name: str, loses: str, target: Target) -> list[Helper]:
    """The maximum or the minimum, which is NaN if an operand is. `a loses b` says that b is the answer."""
    intrinsic = f"pt_ieee_{name}"
    shortcut = f"\n  if (__builtin_constant_p(b) && b == b) return a {loses} b ? b : a;  // two instructions, for three"
    of_two = Helper(
        names=[intrinsic, f"pt_float_{name}"],
        text=f"""
// Clang 19 lacks the builtin, so this names LLVM's intrinsic.
__attribute__((device)) float {intrinsic}(float, float) __asm("llvm.{name}imum.f32");
PT_DEVICE float pt_float_{name}(float a, float b) {{{"" if target.has("nan_maximum") else shortcut}
  return {intrinsic}(a, b);
}}
""",
    )
    of_many = Helper(
        names=[f"pt_{name}_of_many"],
        needs=["pt_each"],
        text=f"""
// The hardware's {name} takes three numbers but ignores NaN, which a comparison looks for in two.
template <class... T> PT_DEVICE float pt_{name}_of_many(T... numbers) {{
  constexpr int COUNT = sizeof...(T);
  const float x[] = {{numbers...}};
  float extreme = x[0];
  bool has_nan = false;
  pt_each(i, COUNT - 1) extreme = __builtin_f{name}f(extreme, x[i + 1]);
  pt_each(i, (COUNT + 1) / 2) has_nan |= __builtin_isunordered(x[i], x[COUNT - 1 - i]);
  return has_nan ? __builtin_nanf("") : extreme;
}}
""",
    )
    return [of_two, of_many]


_CLAMP_BY_EXTREMES = Helper(
    names=["pt_clamp_size"],
    needs=["pt_float_max", "pt_float_min"],
    text="""
PT_DEVICE float pt_clamp_size(float x, float largest) { return pt_float_min(pt_float_max(x, -largest), largest); }
""",
)
_CLAMP_BY_MEDIAN = Helper(
    names=["pt_clamp_size"],
    text="""
PT_DEVICE float pt_clamp_size(float x, float largest) { return x != x ? x : __builtin_amdgcn_fmed3f(x, -largest, largest); }
""",
)


def _float8_to_16_bits(dtype: DType, wide: DType, target: Target) -> Helper:
    name, get = f"pt_{dtype.name}_to_{wide.name}", f"pt_get_{dtype.name}"
    low, high = f"{get}(tile, 2 * pair)", f"{get}(tile, 2 * pair + 1)"
    if target.has("scaled_conversions"):
        builtin = f"__builtin_amdgcn_cvt_scalef32_pk_{_FORMS[wide]}_{_FORMS[dtype]}"
        needs, value = (
            [],
            f"pair % 2 ? {builtin}(tile[pair / 2], 1.0f, true)\n                               : {builtin}(tile[pair / 2], 1.0f, false)",
        )
    elif wide == F16:
        needs, value = [get], f"__builtin_amdgcn_cvt_pkrtz({low}, {high})"
    else:
        needs, value = [get, "pt_bits"], f"__builtin_amdgcn_perm(pt_bits({high}), pt_bits({low}), 0x07060302)"
    return Helper(
        names=[name],
        needs=needs,
        text=f"""
// It is exact, so nothing is rounded.
PT_DEVICE unsigned {name}(const unsigned* tile, int pair) {{
  const auto halves = {value};
  return __builtin_bit_cast(unsigned, halves);
}}
""",
    )


def _float8(dtype: DType) -> list[Helper]:
    name, form = dtype.name, _FORMS[dtype]
    largest = f"{float(ml_dtypes.finfo(dtype).max)}f"
    pack = Helper(
        names=[f"pt_pack_{name}"],
        needs=["pt_bits", "pt_clamp_size"],
        text=f"""
// The instruction fills one half of a word, and does not saturate.
PT_DEVICE unsigned pt_pack_{name}(float a, float b) {{
  return __builtin_amdgcn_cvt_pk_{form}_f32(pt_clamp_size(a, {largest}), pt_clamp_size(b, {largest}), 0, false);
}}
PT_DEVICE unsigned pt_pack_{name}(float a, float b, float c, float d) {{
  const float first = pt_clamp_size(a, {largest});  // whose register serves for the result
  const int low = __builtin_amdgcn_cvt_pk_{form}_f32(first, pt_clamp_size(b, {largest}), pt_bits(first), false);
  return __builtin_amdgcn_cvt_pk_{form}_f32(pt_clamp_size(c, {largest}), pt_clamp_size(d, {largest}), low, true);
}}
""",
    )
    get = Helper(
        names=[f"pt_get_{name}"],
        text=f"""
// One instruction widens an element and its neighbour.
PT_DEVICE float pt_get_{name}(const unsigned* tile, int i) {{
  return (i & 2 ? __builtin_amdgcn_cvt_pk_f32_{form}(tile[i / 4], true) : __builtin_amdgcn_cvt_pk_f32_{form}(tile[i / 4], false))[i & 1];
}}
""",
    )
    return [pack, get]


def _float4_by_table(wide: DType) -> Helper:
    sizes = np.arange(8, dtype=np.uint8).view(E2M1).astype(wide).view(np.uint16)
    upper, lower = (
        "{1:#010x}, {0:#010x}".format(*part.astype(np.uint8).view("<u4")) for part in (sizes >> 8, sizes & 0xFF)
    )
    name = f"pt_{E2M1.name}_to_{wide.name}"
    return Helper(
        names=[name],
        needs=["pt_interleave"],
        text=f"""
// Looks up the upper and the lower bytes of four elements at once, each in a table of eight.
PT_DEVICE unsigned {name}(const unsigned* tile, int pair) {{
  const unsigned sizes = tile[pair / 2] & 0x07070707u, signs = tile[pair / 2] << 4 & 0x80808080u;
  const unsigned lower = {f"__builtin_amdgcn_perm({lower}, sizes)" if np.any(sizes & 0xFF) else 0};
  return pt_interleave(lower, __builtin_amdgcn_perm({upper}, sizes) | signs, pair % 2);
}}
""",
    )


def _packed_float4(wide: DType) -> Helper:
    name, form = f"pt_unpack_float4_to_{wide.name}", _FORMS[wide]
    builtin = f"__builtin_amdgcn_cvt_scalef32_pk_{form}_fp4"
    return Helper(
        names=[name],
        needs=["pt_vector"] if wide == F32 else [],
        text=f"""
// The two in one byte of a word.
PT_DEVICE {"pt_vector<float, 2>" if wide == F32 else "unsigned"} {name}(unsigned word, int byte) {{
  const auto pair = byte == 0   ? {builtin}(word, 1.0f, 0)
                    : byte == 1 ? {builtin}(word, 1.0f, 1)
                    : byte == 2 ? {builtin}(word, 1.0f, 2)
                                : {builtin}(word, 1.0f, 3);
  return {"pair" if wide == F32 else "__builtin_bit_cast(unsigned, pair)"};
}}
""",
    )


_FLOAT4_BY_INSTRUCTION = [
    *map(_packed_float4, (F16, BF16, F32)),
    Helper(
        names=["pt_from_float4_e2m1fn"],
        text="""
PT_DEVICE float pt_from_float4_e2m1fn(unsigned bits) { return __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(bits, 1.0f, 0)[0]; }
""",
    ),
    Helper(
        names=["pt_to_float4_e2m1fn"],
        text="""
PT_DEVICE unsigned pt_to_float4_e2m1fn(float x) {
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, x != x ? 0.0f : __builtin_amdgcn_fmed3f(x, -6.0f, 6.0f), 0.0f, 1.0f, 0);
}
""",
    ),
]


def helpers(target: Target) -> list[Helper]:
    found = [
        *_FLOAT16,
        *map(_float4_by_table, (F16, BF16)),
        _BFLOAT16_BY_INSTRUCTION if target.has("bfloat16_conversions") else _BFLOAT16_BY_HALVES,
        *_extreme("max", "<=", target),
        *_extreme("min", ">=", target),
        _CLAMP_BY_EXTREMES if target.has("nan_maximum") else _CLAMP_BY_MEDIAN,
    ]
    for dtype in FLOAT8:
        if converts_by_instruction(target, dtype):
            found += [*_float8(dtype), *(_float8_to_16_bits(dtype, wide, target) for wide in (F16, BF16))]
    if target.has("scaled_conversions"):
        found += _FLOAT4_BY_INSTRUCTION
    return found
