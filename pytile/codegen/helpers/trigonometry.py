"""The C++ helpers for the sine and the cosine. The hardware's own lose accuracy as the angle grows."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper

HELPERS = [
    Helper(
        names=["pt_reduce_large_angle"],
        needs=["pt_bits", "pt_bits64", "pt_each", "pt_mul_hi"],
        text="""
// Payne and Hanek's way. With x = whole * 2**exponent, only 128 bits of 2 / pi matter to the quadrant and its fraction.
template <class T> PT_DEVICE T pt_reduce_large_angle(T x, int& quadrant) {
  constexpr unsigned long long TWO_OVER_PI[] = {0,  // the point follows this word
      0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
      0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
      0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  constexpr int MANTISSA = sizeof(T) == 4 ? 23 : 52, BIAS = sizeof(T) == 4 ? 127 : 1023;
  const unsigned long long bits = sizeof(T) == 4 ? pt_bits(x) : pt_bits64(x), whole = (bits & ((1ULL << MANTISSA) - 1)) | 1ULL << MANTISSA;
  const int exponent = int(bits >> MANTISSA) - BIAS - MANTISSA, start = exponent + 62, shift = start & 63;
  unsigned long long words[3] = {};  // picked by constant indices, which keeps the table out of memory
  pt_each(at, (sizeof(T) == 4 ? 3 : 17)) pt_each(w, 3) words[w] = at == start >> 6 ? TWO_OVER_PI[at + w] : words[w];
  const unsigned long long high = words[0] << shift | words[1] >> 1 >> (63 - shift), low = words[1] << shift | words[2] >> 1 >> (63 - shift);
  const unsigned long long turns = whole * high + pt_mul_hi(whole, low);  // in units of 2**-64
  quadrant = int((turns + (1ULL << 61)) >> 62);
  const T rest = T((long long)(turns << 2)) + (sizeof(T) == 4 ? T(0) : T(whole * low) * T(0x1p-62));
  return rest * T(0x1.921fb54442d18p-64) + (x - x);  // an infinity gives NaN
}
""",
    ),
    Helper(
        names=["pt_reduce_angle"],
        needs=["pt_fma", "pt_reduce_large_angle", "pt_rint"],
        text="""
// What is left of x >= 0 beside the nearest multiple of pi / 2, which is taken off in three parts.
PT_DEVICE float pt_reduce_angle(float x, int& quadrant) {
  if (!(x < 0x1p20f)) return pt_reduce_large_angle(x, quadrant);
  const float count = pt_rint(x * 0.63661977f);
  quadrant = int(count);
  return pt_fma(-count, -0x1.ee59dap-50f, pt_fma(-count, -0x1.777a5cp-25f, pt_fma(-count, 0x1.921fb6p+0f, x)));
}
PT_DEVICE double pt_reduce_angle(double x, int& quadrant) {
  if (!(x < 0x1p30)) return pt_reduce_large_angle(x, quadrant);
  const double count = pt_rint(x * 0.6366197723675814);
  quadrant = int(count);
  return pt_fma(-count, -0x1.f1976b7ed8fbcp-110, pt_fma(-count, 0x1.1a62633145c07p-54, pt_fma(-count, 0x1.921fb54442d18p+0, x)));
}
""",
    ),
    Helper(
        names=["pt_sine_in_quadrant"],
        needs=["pt_each"],
        text="""
// sin(quadrant * pi / 2 + x) for a small x, by the series of the sine or of the cosine.
template <class T> PT_DEVICE T pt_sine_in_quadrant(T x, int quadrant) {
  constexpr double INVERSE_FACTORIALS[] = {1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800,
      1. / 39916800, 1. / 479001600, 1. / 6227020800, 1. / 87178291200, 1. / 1307674368000, 1. / 20922789888000, 1. / 355687428096000};
  constexpr int TERMS = sizeof(T) == 4 ? 5 : 8;
  const T square = -x * x;
  T odd = INVERSE_FACTORIALS[2 * TERMS + 1], even = INVERSE_FACTORIALS[2 * TERMS];
  pt_each(n, TERMS - 1) {
    odd = odd * square + T(INVERSE_FACTORIALS[2 * (TERMS - n) - 1]);
    even = even * square + T(INVERSE_FACTORIALS[2 * (TERMS - n) - 2]);
  }
  const T size = quadrant & 1 ? even * square + 1 : odd * square * x + x;
  return quadrant & 2 ? -size : size;
}
""",
    ),
    Helper(
        names=["pt_sin"],
        needs=["pt_abs", "pt_is_negative", "pt_reduce_angle", "pt_sine_in_quadrant"],
        text="""
template <class T> PT_DEVICE T pt_sin(T x) {
  int quadrant;
  const T rest = pt_reduce_angle(pt_abs(x), quadrant);
  return pt_sine_in_quadrant(rest, quadrant + 2 * pt_is_negative(x));
}
""",
    ),
    Helper(
        names=["pt_cos"],
        needs=["pt_abs", "pt_reduce_angle", "pt_sine_in_quadrant"],
        text="""
template <class T> PT_DEVICE T pt_cos(T x) {
  int quadrant;
  const T rest = pt_reduce_angle(pt_abs(x), quadrant);
  return pt_sine_in_quadrant(rest, quadrant + 1);
}
""",
    ),
]
