"""The C++ helpers for unsigned and 64-bit integers, and for bits, that both vendors share."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper

HELPERS = [
    # The templates that move a tile's words see only the overloads before them, so this precedes memory.py's helpers.
    Helper(
        names=["pt_int64", "pt_uint64"],
        needs=["pt_set_word", "pt_word"],
        text="""
using pt_int64 = long long;
using pt_uint64 = unsigned long long;
PT_DEVICE unsigned pt_word(const pt_int64* tile, int w) { return tile[w / 2] >> w % 2 * 32; }
PT_DEVICE unsigned pt_word(const pt_uint64* tile, int w) { return tile[w / 2] >> w % 2 * 32; }
PT_DEVICE void pt_set_word(pt_int64* tile, int w, pt_uint64 bits) { tile[w / 2] = w % 2 ? tile[w / 2] | bits << 32 : bits; }
PT_DEVICE void pt_set_word(pt_uint64* tile, int w, pt_uint64 bits) { tile[w / 2] = w % 2 ? tile[w / 2] | bits << 32 : bits; }
""",
    ),
    Helper(
        names=["pt_limits"],
        text="""
template <class T> struct pt_limits {
  static constexpr int BITS = 8 * sizeof(T);
  static constexpr bool SIGNED = T(-1) < T(0);
  static constexpr T GREATEST = T(~0ULL >> (64 - BITS + SIGNED)), LEAST = ~GREATEST;
};
""",
    ),
    Helper(
        names=["pt_saturate"],
        needs=["pt_limits"],
        text="""
template <class To, class From> PT_DEVICE To pt_saturate(From x) {
  constexpr To least = pt_limits<To>::LEAST, greatest = pt_limits<To>::GREATEST;
  if constexpr (pt_limits<From>::SIGNED)
    if (x < 0) return (long long)x < (long long)least ? least : To(x);
  return (unsigned long long)x > (unsigned long long)greatest ? greatest : To(x);
}
""",
    ),
    Helper(
        names=["pt_to_integer"],
        needs=["pt_limits", "pt_rint"],
        text="""
template <class To, class T> PT_DEVICE To pt_to_integer(T x) {
  constexpr To least = pt_limits<To>::LEAST, greatest = pt_limits<To>::GREATEST;
  const T whole = pt_rint(x);
  return x != x ? 0 : whole >= 2 * T(greatest / 2 + 1) ? greatest : whole <= T(least) ? least : To(whole);
}
""",
    ),
    Helper(
        names=["pt_integer_abs"],
        text="""
template <class T> PT_DEVICE T pt_integer_abs(T x) { return x > 0 ? x : T(-1) < T(0) ? T(0ULL - x) : x; }
""",
    ),
    Helper(
        names=["pt_integer_max"],
        text="""
template <class T> PT_DEVICE T pt_integer_max(T a, T b) { return a > b ? a : b; }
""",
    ),
    Helper(
        names=["pt_integer_min"],
        text="""
template <class T> PT_DEVICE T pt_integer_min(T a, T b) { return a < b ? a : b; }
""",
    ),
    Helper(
        names=["pt_integer_pow"],
        needs=["pt_limits"],
        text="""
// A negative power is rounded towards 0.
template <class T> PT_DEVICE T pt_integer_pow(T x, T y) {
  if constexpr (pt_limits<T>::SIGNED)
    if (y < 0 && x != 1 && x != -1) return 0;
  unsigned long long result = 1, base = x;
#pragma unroll 1
  for (unsigned long long exponent = y; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return T(result);
}
""",
    ),
    Helper(
        names=["pt_shift_left"],
        text="""
// C++ leaves a shift undefined if its count is negative or too large. Here it moves all the bits out.
template <class T> PT_DEVICE T pt_shift_left(T x, unsigned long long count) {
  if constexpr (sizeof(T) == 4) return unsigned(count) < 32 ? T(unsigned(x) << count) : 0;
  else return count < 64 ? T((unsigned long long)x << count) : 0;
}
""",
    ),
    Helper(
        names=["pt_shift_right"],
        text="""
// A count that is negative or too large leaves only the sign.
template <class T> PT_DEVICE T pt_shift_right(T x, unsigned long long count) {
  if constexpr (sizeof(T) == 4) return unsigned(count) < 32 ? x >> count : x >> 31 >> 1;
  else return count < 64 ? x >> count : x >> 63 >> 1;
}
""",
    ),
    Helper(
        names=["pt_mul_hi"],
        text="""
PT_DEVICE int pt_mul_hi(int a, int b) { return int((long long)a * b >> 32); }
PT_DEVICE unsigned pt_mul_hi(unsigned a, unsigned b) { return unsigned((unsigned long long)a * b >> 32); }
PT_DEVICE unsigned long long pt_mul_hi(unsigned long long a, unsigned long long b) {
  const unsigned long long a_low = unsigned(a), a_high = a >> 32, b_low = unsigned(b), b_high = b >> 32;
  const unsigned long long middle = a_high * b_low + (a_low * b_low >> 32);
  return a_high * b_high + (middle >> 32) + ((a_low * b_high + unsigned(middle)) >> 32);
}
PT_DEVICE long long pt_mul_hi(long long a, long long b) {
  return pt_mul_hi((unsigned long long)a, (unsigned long long)b) - (a < 0 ? b : 0) - (b < 0 ? a : 0);
}
""",
    ),
    Helper(
        names=["pt_philox", "pt_random"],
        needs=["pt_each"],
        text="""
// Philox4x32-10 gives four words at once. They are kept, so that the next counters in the same block cost only a comparison.
struct pt_philox { unsigned long long seed, counter; unsigned a, b, c, d; };
template <class T> PT_DEVICE unsigned pt_random(unsigned long long seed, T counter, pt_philox& last, bool starts_run) {
  // As a difference in the counter's own width, which compilers can often work out beforehand.
  unsigned long long word = (last.counter & 3) + (counter - last.counter);
  if constexpr (sizeof(T) == 4) word = (unsigned(last.counter) & 3) + (unsigned(counter) - unsigned(last.counter));
  if (starts_run || word > 3 || last.seed != seed) {
    const unsigned long long whole = counter;
    word = counter & 3;
    last = {seed, whole, unsigned(whole >> 2), unsigned(whole >> 34), 0, 0};
    pt_each(n, 10) {
      const unsigned long long first = 0xd2511f53ULL * last.a, second = 0xcd9e8d57ULL * last.c;
      last.a = unsigned(second >> 32) ^ last.b ^ (unsigned(seed) + n * 0x9e3779b9u);
      last.c = unsigned(first >> 32) ^ last.d ^ (unsigned(seed >> 32) + n * 0xbb67ae85u);
      last.b = unsigned(second);
      last.d = unsigned(first);
    }
  }
  const unsigned a = last.a, b = last.b, c = last.c, d = last.d;  // a choice between fields would put them in memory
  const unsigned low = word & 1 ? b : a, high = word & 1 ? d : c;
  return word & 2 ? high : low;
}
""",
    ),
]
