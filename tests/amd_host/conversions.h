// AMD's conversions between floats, written from their documents. They round by searching for the nearest code.
#pragma once
#include "targets.h"

namespace host {

constexpr int WITH_FLOAT8 = gfx942 | gfx950 | gfx1201;

// A float of 16 bits or fewer. The codes above `largest`, up to the sign, are infinity if it has one, and then NaN.
struct Format {
  int bits, mantissa, bias;
  unsigned largest;
  bool has_infinity, is_fnuz;  // FNUZ has no -0, and that code is its only NaN

  unsigned sign() const { return 1u << (bits - 1); }
  double size_of(unsigned code) const {
    const int exponent = code >> mantissa, fraction = code & ((1 << mantissa) - 1);
    const long scale = (exponent ? exponent : 1) - bias - mantissa;
    return (fraction + (exponent ? 1 << mantissa : 0)) * __builtin_bit_cast(double, (1023 + scale) << 52);
  }

  float decode(unsigned word) const {
    const unsigned code = word & (sign() - 1);
    const float direction = word & sign() ? -1 : 1;
    if (is_fnuz && code == 0 && direction < 0) return __builtin_nanf("");
    if (code > largest) return has_infinity && code == largest + 1 ? direction * __builtin_inff() : __builtin_nanf("");
    return direction * size_of(code);
  }

  // To nearest even. What is too large does not saturate: it becomes infinity, or else NaN.
  unsigned encode(float x) const {
    const unsigned nan = is_fnuz ? sign() : sign() - 1, negative = __builtin_signbit(x) ? sign() : 0;
    if (x != x) return nan;
    const double size = __builtin_fabsf(x);
    unsigned code = 0;
    for (unsigned step = sign() / 2; step; step /= 2)
      if (code + step <= largest && size_of(code + step) <= size) code += step;
    const double middle = (size_of(code) + size_of(code + 1)) / 2;
    code += size > middle || (size == middle && code % 2);
    if (code > largest) return has_infinity ? negative | code : nan;
    return is_fnuz && code == 0 ? 0 : negative | code;
  }
};

constexpr Format HALF = {16, 10, 15, 0x7bff, true, false}, BRAIN = {16, 7, 127, 0x7f7f, true, false};
constexpr Format FOUR_BITS = {4, 1, 1, 7, false, false};

static inline Format float8_format(Element element, const char* instruction, int targets) {
  require(targets, instruction);
  if (running_target() == gfx942) return element == FP8 ? Format{8, 3, 8, 0x7f, false, true} : Format{8, 2, 16, 0x7f, false, true};
  return element == FP8 ? Format{8, 3, 7, 0x7e, false, false} : Format{8, 2, 15, 0x7b, true, false};
}

static inline Format float4_format(const char* instruction) {
  require(gfx950, instruction);
  return FOUR_BITS;
}

// A word is taken as pairs of a format's elements, of which `place` numbers one.
static inline float2 read_pair(Format format, unsigned word, int place, float scale = 1) {
  if (scale != 1) fail("a conversion's scale is not modelled");
  word >>= 2 * format.bits * place;
  return {format.decode(word), format.decode(word >> format.bits)};
}

static inline unsigned write_pair(Format format, float2 pair, unsigned word = 0, int place = 0) {
  const int shift = 2 * format.bits * place;
  const unsigned mask = ((1ul << 2 * format.bits) - 1) << shift;
  return (word & ~mask) | (format.encode(pair[0]) | format.encode(pair[1]) << format.bits) << shift;
}

}  // namespace host

#define HOST_WIDEN_TO_16_BITS(name, format) \
  static inline unsigned __builtin_amdgcn_cvt_scalef32_pk_f16_##name(unsigned word, float scale, int place) { \
    return host::write_pair(host::HALF, host::read_pair(format, word, place, scale)); \
  } \
  static inline unsigned __builtin_amdgcn_cvt_scalef32_pk_bf16_##name(unsigned word, float scale, int place) { \
    return host::write_pair(host::BRAIN, host::read_pair(format, word, place, scale)); \
  }
#define HOST_FLOAT8(name, element) \
  static inline int __builtin_amdgcn_cvt_pk_##name##_f32(float low, float high, int word, bool upper) { \
    return host::write_pair(host::float8_format(element, "v_cvt_pk_" #name "_f32", host::WITH_FLOAT8), {low, high}, word, upper); \
  } \
  static inline host::float2 __builtin_amdgcn_cvt_pk_f32_##name(int word, bool upper) { \
    return host::read_pair(host::float8_format(element, "v_cvt_pk_f32_" #name, host::WITH_FLOAT8), word, upper); \
  } \
  HOST_WIDEN_TO_16_BITS(name, host::float8_format(element, "v_cvt_scalef32_pk", host::gfx950))
HOST_FLOAT8(fp8, host::FP8)
HOST_FLOAT8(bf8, host::BF8)
HOST_WIDEN_TO_16_BITS(fp4, host::float4_format("v_cvt_scalef32_pk"))

static inline host::float2 __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(unsigned word, float scale, int place) {
  return host::read_pair(host::float4_format("v_cvt_scalef32_pk_f32_fp4"), word, place, scale);
}

static inline unsigned __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(unsigned word, float low, float high, float scale, int place) {
  if (scale != 1 || !(__builtin_fabsf(low) <= 6 && __builtin_fabsf(high) <= 6)) host::fail("a scale, or an fp4 out of range, is not modelled");
  return host::write_pair(host::float4_format("v_cvt_scalef32_pk_fp4_f32"), {low, high}, word, place);
}

static inline unsigned __builtin_amdgcn_cvt_pkrtz(float low, float high) {
  const unsigned word = host::write_pair(host::HALF, {low, high});
  const host::float2 back = host::read_pair(host::HALF, word, 0);
  if (__builtin_islessgreater(back[0], low) || __builtin_islessgreater(back[1], high)) host::fail("rounding towards zero is not modelled");
  return word;
}

// The source converts a vector only where that is one instruction.
static inline unsigned host_pack_bfloat16(host::float2 pair) {
  host::require(host::gfx950, "v_cvt_pk_bf16_f32");
  return host::write_pair(host::BRAIN, pair);
}
#define __builtin_convertvector(pair, ...) host_pack_bfloat16(pair)

// With a NaN among them, it is the least of the others.
static inline float __builtin_amdgcn_fmed3f(float a, float b, float c) {
  if (a != a || b != b || c != c) return __builtin_fminf(__builtin_fminf(a, b), c);
  const float low = b < c ? b : c, high = b < c ? c : b;
  return a < low ? low : a > high ? high : a;
}

static inline float host_quiet(float x) { return x != x ? __builtin_bit_cast(float, __builtin_bit_cast(unsigned, x) | 1 << 22) : x; }
#define __builtin_canonicalizef host_quiet
