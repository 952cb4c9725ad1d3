"""The C++ helpers for arithmetic and conversions that both vendors share."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper

HELPERS = [
    Helper(
        names=["pt_each"],
        text="""
#define pt_each(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)
""",
    ),
    Helper(
        names=["pt_function_of"],
        text="""
#define pt_function_of(i) [&](int i) __attribute__((always_inline))
""",
    ),
    Helper(
        names=["pt_div"],
        text="""
PT_DEVICE int pt_div(unsigned a, unsigned b) { return a / b; }
""",
    ),
    Helper(
        names=["pt_mod"],
        text="""
PT_DEVICE int pt_mod(unsigned a, unsigned b) { return a % b; }
""",
    ),
    Helper(
        names=["pt_max"],
        needs=["pt_float_max"],
        text="""
PT_DEVICE int pt_max(int a, int b) { return a > b ? a : b; }
PT_DEVICE float pt_max(float a, float b) { return pt_float_max(a, b); }
PT_DEVICE double pt_max(double a, double b) { return a > b || a != a ? a : b; }
""",
    ),
    Helper(
        names=["pt_min"],
        needs=["pt_float_min"],
        text="""
PT_DEVICE int pt_min(int a, int b) { return a < b ? a : b; }
PT_DEVICE float pt_min(float a, float b) { return pt_float_min(a, b); }
PT_DEVICE double pt_min(double a, double b) { return a < b || a != a ? a : b; }
""",
    ),
    Helper(
        names=["pt_abs"],
        needs=["pt_bits", "pt_float"],
        text="""
PT_DEVICE int pt_abs(int x) { return x < 0 ? int(0u - x) : x; }
PT_DEVICE float pt_abs(float x) { return pt_float(pt_bits(x) & 0x7fffffffu); }
PT_DEVICE double pt_abs(double x) { return x <= 0 ? 0 - x : x; }
""",
    ),
    Helper(
        names=["pt_round_to_tf32"],
        needs=["pt_bits", "pt_float"],
        text="""
// To nearest, ties to even.
PT_DEVICE float pt_round_to_tf32(float x) {
  unsigned bits = pt_bits(x);
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  bits = x == x ? (bits + 0xfffu + (bits >> 13 & 1)) & ~0x1fffu : 0x7fc00000u;
#endif
  return pt_float(bits);
}
""",
    ),
    Helper(
        names=["pt_div64"],
        text="""
PT_DEVICE long long pt_div64(unsigned long long a, unsigned long long b) { return a / b; }
""",
    ),
    Helper(
        names=["pt_mod64"],
        text="""
PT_DEVICE long long pt_mod64(unsigned long long a, unsigned long long b) { return a % b; }
""",
    ),
    Helper(
        names=["pt_floor_div64"],
        text="""
PT_DEVICE long long pt_floor_div64(long long a, long long b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
""",
    ),
    Helper(
        names=["pt_floor_mod64"],
        needs=["pt_floor_div64"],
        text="""
PT_DEVICE long long pt_floor_mod64(long long a, long long b) { return b == 0 ? 0 : a - pt_floor_div64(a, b) * b; }
""",
    ),
    Helper(
        names=["pt_max64"],
        text="""
PT_DEVICE long long pt_max64(long long a, long long b) { return a > b ? a : b; }
""",
    ),
    Helper(
        names=["pt_min64"],
        text="""
PT_DEVICE long long pt_min64(long long a, long long b) { return a < b ? a : b; }
""",
    ),
    Helper(
        names=["pt_is_negative"],
        needs=["pt_bits", "pt_bits64"],
        text="""
PT_DEVICE bool pt_is_negative(float x) { return pt_bits(x) >> 31; }
PT_DEVICE bool pt_is_negative(double x) { return pt_bits64(x) >> 63; }
""",
    ),
    Helper(
        names=["pt_remainder"],
        needs=["pt_abs", "pt_float", "pt_floor", "pt_fma", "pt_is_negative"],
        text="""
// C's fmod, which is exact. AMD's compilers make theirs from one division, which is not.
template <class T> PT_DEVICE T pt_remainder(T a, T b) {
  const T size = pt_abs(b), infinity = pt_float(0x7f800000u), digits = sizeof(T) == 4 ? 0x1p20 : 0x1p50;
  T rest = pt_abs(a);
  if (!(rest < infinity && size > 0)) return pt_float(0x7fc00000u);
#pragma unroll 1
  while (rest >= size) {
    T unit = size;  // few enough of them that their count is off by one at most, and the difference exact
#pragma unroll 1
    while (unit * digits < rest) unit *= digits;
    rest = pt_fma(-pt_floor(rest / unit), unit, rest);
    if (rest < 0) rest += unit;
  }
  return pt_is_negative(a) ? -rest : rest;
}
""",
    ),
    Helper(
        names=["pt_floor_div"],
        text="""
// This rounds down and gives NumPy's results, like each pt_*floor_div and pt_*floor_mod: a divisor of 0 gives 0.
PT_DEVICE int pt_floor_div(int a, int b) { return b == 0 ? 0 : b == -1 ? int(0u - a) : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
""",
    ),
    Helper(
        names=["pt_floor_mod"],
        needs=["pt_floor_div"],
        text="""
PT_DEVICE int pt_floor_mod(int a, int b) { return b == 0 ? 0 : int(a - unsigned(pt_floor_div(a, b)) * b); }
""",
    ),
    Helper(
        names=["pt_float_floor_div"],
        needs=["pt_floor", "pt_is_negative", "pt_remainder"],
        text="""
template <class T> PT_DEVICE T pt_float_floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = pt_remainder(a, b);
  const T nearly_whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if (nearly_whole == 0) return pt_is_negative(a) != pt_is_negative(b) ? -T(0) : T(0);
  return pt_floor(nearly_whole) + (nearly_whole - pt_floor(nearly_whole) > T(0.5));
}
""",
    ),
    Helper(
        names=["pt_float_floor_mod"],
        needs=["pt_remainder"],
        text="""
template <class T> PT_DEVICE T pt_float_floor_mod(T a, T b) {
  const T rest = pt_remainder(a, b);
  if (rest == 0) return b < 0 ? -T(0) : T(0);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}
""",
    ),
    Helper(
        names=["pt_double_exp2"],
        needs=["pt_abs", "pt_double", "pt_each", "pt_float", "pt_rint"],
        text="""
// The hardware has exp2 and log2 for fp32 alone.
PT_DEVICE double pt_double_exp2(double x) {
  if (!(pt_abs(x) < 1100)) return x < 0 ? 0 : x + double(pt_float(0x7f800000u));
  const double whole = pt_rint(x), rest = (x - whole) * 0.6931471805599453;
  double series = 1;
  pt_each(n, 14) series = 1 + series * rest * (1.0 / (14 - n));
  // In two steps, since either factor alone may lie outside the normal range.
  const long long half = int(whole) / 2;
  return series * pt_double((1023 + half) << 52) * pt_double((1023 + int(whole) - half) << 52);
}
""",
    ),
    Helper(
        names=["pt_double_log2"],
        needs=["pt_bits64", "pt_double", "pt_each", "pt_float"],
        text="""
PT_DEVICE double pt_double_log2(double x) {
  const double infinity = pt_float(0x7f800000u);
  if (!(x > 0 && x < infinity)) return x == 0 ? -infinity : x < 0 ? double(pt_float(0x7fc00000u)) : x;
  const int scale = x < 0x1p-1000 ? 100 : 0;  // lifts subnormals
  const long long bits = pt_bits64(scale ? x * 0x1p100 : x);
  const long long exponent = (bits - 0x3fe6a09e667f3bcdLL) >> 52;  // leaves a number from sqrt(1/2) to sqrt(2)
  const double near_one = pt_double(bits - exponent * (1LL << 52)), s = (near_one - 1) / (near_one + 1);
  double series = 0;  // log(near_one) = 2 atanh(s)
  pt_each(n, 11) series = series * s * s + 1.0 / (21 - 2 * n);
  return int(exponent) - scale + s * series * 2.8853900817779268;
}
""",
    ),
    Helper(
        names=["pt_whole_power"],
        text="""
template <class T> PT_DEVICE T pt_whole_power(T base, unsigned exponent) {
  T result = 1;
#pragma unroll 1
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
""",
    ),
    Helper(
        names=["pt_pow"],
        needs=["pt_whole_power"],
        text="""
// A negative power of an integer is rounded towards 0.
PT_DEVICE int pt_pow(int x, int y) { return y < 0 && x != 1 && x != -1 ? 0 : pt_whole_power(unsigned(x), y); }
""",
    ),
    Helper(
        names=["pt_float_pow"],
        needs=[
            "pt_abs",
            "pt_double_exp2",
            "pt_double_log2",
            "pt_float",
            "pt_floor",
            "pt_is_negative",
            "pt_whole_power",
        ],
        text="""
PT_DEVICE double pt_float_pow(double x, double y) {
  const double size = pt_abs(x);
  const bool is_whole = pt_floor(y) == y, is_odd = is_whole && pt_floor(y / 2) != y / 2;
  if (x < 0 && size < double(pt_float(0x7f800000u)) && !is_whole) return pt_float(0x7fc00000u);
  const double power = size == 1 ? 1 : is_whole && y >= 0 && y <= 64 ? pt_whole_power(size, y) : pt_double_exp2(y * pt_double_log2(size));
  return is_odd && pt_is_negative(x) ? -power : power;
}
""",
    ),
    Helper(
        names=["pt_to_int"],
        needs=["pt_rint"],
        text="""
template <class T> PT_DEVICE int pt_to_int(T x) {
  const T whole = pt_rint(x);
  return x != x ? 0 : whole >= T(2147483648.0) ? 2147483647 : whole <= T(-2147483648.0) ? -2147483647 - 1 : int(whole);
}
""",
    ),
    Helper(
        names=["pt_from_bfloat16"],
        needs=["pt_float"],
        text="""
PT_DEVICE float pt_from_bfloat16(unsigned bits) { return pt_float(bits << 16); }
""",
    ),
    Helper(
        names=["pt_truncate_bf16"],
        needs=["pt_bits"],
        text="""
PT_DEVICE unsigned pt_truncate_bf16(float x) { return x != x ? 0x7fc0u : pt_bits(x) >> 16; }
""",
    ),
    Helper(
        names=["pt_from_float8"],
        needs=["pt_bits", "pt_float"],
        text="""
// An 8-bit float has MANTISSA bits, and LARGEST is the code of its largest finite value.
template <int MANTISSA, int BIAS, unsigned LARGEST, bool FNUZ> PT_DEVICE float pt_from_float8(unsigned bits) {
  const unsigned size = bits & 0x7f, sign = (bits & 0x80) << 24;
  if (FNUZ ? bits == 0x80 : size > LARGEST) return pt_float(sign | (size == 0x7c && MANTISSA == 2 ? 0x7f800000u : 0x7fc00000u));
  const float subnormal = float(size) * pt_float((128 - BIAS - MANTISSA) << 23);
  return pt_float(sign | (size >> MANTISSA ? (size << (23 - MANTISSA)) + ((127 - BIAS) << 23) : pt_bits(subnormal)));
}
""",
    ),
    Helper(
        names=["pt_to_float8"],
        needs=["pt_bits", "pt_float"],
        text="""
template <int MANTISSA, int BIAS, unsigned LARGEST, bool FNUZ> PT_DEVICE unsigned pt_to_float8(float x) {
  constexpr int DROPPED = 23 - MANTISSA;
  const unsigned size = pt_bits(x) & 0x7fffffffu, sign = pt_bits(x) >> 24 & 0x80;
  if (size > 0x7f800000u) return FNUZ ? 0x80 : 0x7f;
  // Adding a power of two whose last place is the smallest subnormal rounds to nearest even.
  const float shift = pt_float((128 - BIAS + DROPPED) << 23);
  const unsigned rounded = size + (1u << (DROPPED - 1)) - 1 + (size >> DROPPED & 1);
  unsigned code = size < unsigned(128 - BIAS) << 23 ? pt_bits(pt_float(size) + shift) - pt_bits(shift)
                                                    : (rounded >> DROPPED) - ((127 - BIAS) << MANTISSA);
  code = code > LARGEST ? LARGEST : code;
  return FNUZ && code == 0 ? 0 : sign | code;
}
""",
    ),
    Helper(
        names=["pt_from_float8_e8m0fnu"],
        needs=["pt_float"],
        text="""
PT_DEVICE float pt_from_float8_e8m0fnu(unsigned bits) { return pt_float(bits == 0 ? 0x400000u : bits == 0xff ? 0x7fc00000u : bits << 23); }
""",
    ),
    Helper(
        names=["pt_to_float8_e8m0fnu"],
        needs=["pt_bits"],
        text="""
// To the nearest power of two, ties upwards.
PT_DEVICE unsigned pt_to_float8_e8m0fnu(float x) {
  const int bits = pt_bits(x);
  return x != x ? 0xff : bits <= 0x400000 ? 0 : bits >= 0x7f000000 ? 0xfe : (bits + 0x400000) >> 23;
}
""",
    ),
    Helper(
        names=["pt_from_float4_e2m1fn"],
        needs=["pt_float"],
        text="""
// The codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the fourth bit is the sign.
PT_DEVICE float pt_from_float4_e2m1fn(unsigned bits) {
  const unsigned size = bits & 7;
  return pt_float((bits & 8) << 28 | (size < 2 ? size * 0x3f000000u : (size << 22) + 0x3f000000u));
}
""",
    ),
    Helper(
        names=["pt_to_float4_e2m1fn"],
        needs=["pt_abs", "pt_bits", "pt_rint"],
        text="""
PT_DEVICE unsigned pt_to_float4_e2m1fn(float x) {
  const float size = pt_abs(x);
  const unsigned code = size < 2 ? pt_rint(2 * size) : size < 4 ? pt_rint(size) + 2 : size <= 5 ? 6 : 7;
  return x != x ? 0 : (pt_bits(x) >> 28 & 8) | code;
}
""",
    ),
]
