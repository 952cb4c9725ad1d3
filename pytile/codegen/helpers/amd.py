"""AMD's macros, and its C++ helpers for threads, arithmetic and registers."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper

MACROS = """
#ifndef PT_KERNEL
#define PT_KERNEL(threads, waves) __attribute__((global, amdgpu_flat_work_group_size(threads, threads), amdgpu_waves_per_eu(waves)))
#define PT_DEVICE __attribute__((device, always_inline, nodebug)) inline  // line tables name the caller's line
#define PT_IN_DEVICE_MEMORY __attribute__((device)) static
#define PT_IN_GLOBAL __attribute__((address_space(1)))
#define PT_LDS_AT(offset) (char*)(PT_IN_LDS char*)(offset)
#define PT_PIN(x) asm("" : "+a"(x))
#define PT_SETTLE(value) asm volatile("" : "+v"(value))
#define PT_IN_LDS __attribute__((address_space(3)))
#endif
"""


HELPERS = [
    Helper(
        names=[
            "pt_address",
            "pt_lds",
            "pt_thread_id",
            "pt_block_x",
            "pt_block_y",
            "pt_block_z",
            "pt_uniform",
        ],
        text="""
using pt_address = char*;
// All LDS is dynamic, and so starts at 0. Were it a symbol, LLVM would add that 0 to addresses in loops.
PT_DEVICE pt_address pt_lds(unsigned start = 0) { return PT_LDS_AT(start); }
PT_DEVICE unsigned pt_thread_id() { return __builtin_amdgcn_workitem_id_x(); }
PT_DEVICE int pt_block_x() { return __builtin_amdgcn_workgroup_id_x(); }
PT_DEVICE int pt_block_y() { return __builtin_amdgcn_workgroup_id_y(); }
PT_DEVICE int pt_block_z() { return __builtin_amdgcn_workgroup_id_z(); }
PT_DEVICE int pt_uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }
""",
    ),
    Helper(
        names=["pt_vector"],
        text="""
template <class T, int N> using pt_vector = T __attribute__((ext_vector_type(N)));
""",
    ),
    Helper(
        names=["pt_read"],
        text="""
template <class T> PT_DEVICE T pt_read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}
""",
    ),
    Helper(
        names=["pt_float", "pt_bits", "pt_double", "pt_bits64"],
        text="""
PT_DEVICE float pt_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
PT_DEVICE unsigned pt_bits(float x) { return __builtin_bit_cast(unsigned, x); }
PT_DEVICE double pt_double(unsigned long long bits) { return __builtin_bit_cast(double, bits); }
PT_DEVICE unsigned long long pt_bits64(double x) { return __builtin_bit_cast(unsigned long long, x); }
""",
    ),
    Helper(
        names=["pt_floor"],
        text="""
PT_DEVICE float pt_floor(float x) { return __builtin_floorf(x); }
PT_DEVICE double pt_floor(double x) { return __builtin_floor(x); }
""",
    ),
    Helper(
        names=["pt_rint"],
        text="""
PT_DEVICE float pt_rint(float x) { return __builtin_rintf(x); }
PT_DEVICE double pt_rint(double x) { return __builtin_rint(x); }
""",
    ),
    Helper(
        names=["pt_sqrt"],
        text="""
PT_DEVICE float pt_sqrt(float x) { return __builtin_sqrtf(x); }
PT_DEVICE double pt_sqrt(double x) { return __builtin_sqrt(x); }
""",
    ),
    Helper(
        names=["pt_fmax"],
        text="""
PT_DEVICE float pt_fmax(float a, float b) { return __builtin_fmaxf(a, b); }
""",
    ),
    Helper(
        names=["pt_fma"],
        text="""
PT_DEVICE float pt_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
PT_DEVICE double pt_fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
""",
    ),
    Helper(
        names=["pt_exp2"],
        text="""
PT_DEVICE float pt_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
""",
    ),
    Helper(
        names=["pt_log2"],
        text="""
PT_DEVICE float pt_log2(float x) { return __builtin_log2f(x); }
""",
    ),
    Helper(
        names=["pt_reciprocal"],
        text="""
PT_DEVICE float pt_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
""",
    ),
    Helper(
        names=["pt_pick"],
        text="""
// A word of a tile's elements of 16 bits, or of 8. The numbers are constants, so only the permutations are left.
PT_DEVICE unsigned pt_pick(const unsigned* tile, int a, int b) {
  if (a % 2 == 0 && b == a + 1) return tile[a / 2];
  return __builtin_amdgcn_perm(tile[b / 2], tile[a / 2], (a % 2 ? 0x0302 : 0x0100) | (b % 2 ? 0x07060000 : 0x05040000));
}
PT_DEVICE unsigned pt_pick(const unsigned* tile, int a, int b, int c, int d) {
  if (a % 4 == 0 && b == a + 1 && c == a + 2 && d == a + 3) return tile[a / 4];
  // Each pair brings the bytes beside its own too, so in a transposition two words share it.
  const auto pair = [=](int x, int y) {
    return __builtin_amdgcn_perm(tile[y / 4], tile[x / 4], (x & 2) * 0x00010001 + (y & 2) * 0x01000100 + 0x05010400);
  };
  return __builtin_amdgcn_perm(pair(c, d), pair(a, b), (a % 2 * 2 | b % 2 * 2 << 8 | c % 2 * 2 << 16 | d % 2 * 2 << 24) + 0x05040100);
}
""",
    ),
    Helper(
        names=["pt_pin_sums"],
        needs=["pt_vector"],
        text="""
// Emits nothing. It has the i-th run of sums lie together in accumulation registers.
template <int RUN, class T> PT_DEVICE void pt_pin_sums(T* sums, int i) {
  typedef pt_vector<T, RUN> __attribute__((may_alias, aligned(4))) run;
  PT_PIN(*(run*)(sums + i * RUN));
}
""",
    ),
    Helper(
        names=["pt_settle"],
        text="""
// No instruction, but arithmetic keeps its place among the loads: what makes the value stays before, and what uses it after.
template <class T> PT_DEVICE T pt_settle(T x) {
  asm volatile("" ::: "memory");
  PT_SETTLE(x);
  return x;
}
""",
    ),
]
