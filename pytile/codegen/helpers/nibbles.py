"""The C++ helpers that widen 4-bit integers a word at a time, as a GEMM's main loop wants."""

# ruff: noqa: E501 (generated source has 160 columns)

from pytile.codegen.helpers.record import Helper

SHARED = [
    Helper(
        names=["pt_spread_nibbles"],
        needs=["pt_interleave"],
        text="""
// The four nibbles in one half of a word, each in a byte of its own.
PT_DEVICE unsigned pt_spread_nibbles(unsigned word, int half) { return pt_interleave(word & 0x0f0f0f0fu, word >> 4 & 0x0f0f0f0fu, half); }
""",
    ),
    Helper(
        names=["pt_unsigned_nibbles"],
        text="""
// The low halves of four bytes. Signed ones become 8 more than they are.
template <bool SIGNED> PT_DEVICE unsigned pt_unsigned_nibbles(unsigned bytes) { return (bytes & 0x0f0f0f0fu) ^ (SIGNED ? 0x08080808u : 0); }
""",
    ),
]

AMD = [
    Helper(
        names=["pt_interleave"],
        text="""
// The bytes of one half of `even` and of `odd`, in turn.
PT_DEVICE unsigned pt_interleave(unsigned even, unsigned odd, int half) { return __builtin_amdgcn_perm(odd, even, half ? 0x07030602 : 0x05010400); }
""",
    ),
    Helper(
        names=["pt_nibbles_to_float16"],
        needs=["pt_interleave", "pt_unsigned_nibbles", "pt_vector"],
        text="""
// Two of four bytes. The bits 0x6400 + n stand for 1024 + n.
template <bool SIGNED> PT_DEVICE unsigned pt_nibbles_to_float16(unsigned bytes, int half) {
  const auto pair = __builtin_bit_cast(pt_vector<_Float16, 2>, pt_interleave(pt_unsigned_nibbles<SIGNED>(bytes), 0x64646464u, half));
  return __builtin_bit_cast(unsigned, pair - _Float16(SIGNED ? 1032 : 1024));
}
""",
    ),
    Helper(
        names=["pt_nibbles_to_bfloat16"],
        needs=["pt_bits", "pt_float", "pt_unsigned_nibbles"],
        text="""
// Two of four bytes. The bits 0x43000000 + (n << 16) stand for 128 + n. The result is exact in the upper half of a float.
template <bool SIGNED> PT_DEVICE unsigned pt_nibbles_to_bfloat16(unsigned bytes, int half) {
  const unsigned nibbles = pt_unsigned_nibbles<SIGNED>(bytes);
  const float low = pt_float(__builtin_amdgcn_perm(0x43, nibbles, half ? 0x04020505 : 0x04000505)) - (SIGNED ? 136 : 128);
  const float high = pt_float(__builtin_amdgcn_perm(0x43, nibbles, half ? 0x04030505 : 0x04010505)) - (SIGNED ? 136 : 128);
  return __builtin_amdgcn_perm(pt_bits(high), pt_bits(low), 0x07060302);
}
""",
    ),
]

NVIDIA = [
    Helper(
        names=["pt_interleave"],
        text="""
// The bytes of one half of `even` and of `odd`, in turn.
PT_DEVICE unsigned pt_interleave(unsigned even, unsigned odd, int half) { return __byte_perm(even, odd, half ? 0x7362 : 0x5140); }
""",
    ),
    Helper(
        names=["pt_nibbles_to_float16"],
        needs=["pt_interleave", "pt_unsigned_nibbles"],
        text="""
// Two of four bytes. The bits 0x6400 + n stand for 1024 + n.
template <bool SIGNED> PT_DEVICE unsigned pt_nibbles_to_float16(unsigned bytes, int half) {
  unsigned pair = pt_interleave(pt_unsigned_nibbles<SIGNED>(bytes), 0x64646464u, half);
  asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(SIGNED ? 0x64086408u : 0x64006400u));
  return pair;
}
""",
    ),
    Helper(
        names=["pt_nibbles_to_bfloat16"],
        needs=["pt_interleave", "pt_unsigned_nibbles"],
        text="""
// Two of four bytes. The bits 0x4300 + n stand for 128 + n, 0xc300 + n for its negative, and 0x3f80 for 1.
template <bool SIGNED> PT_DEVICE unsigned pt_nibbles_to_bfloat16(unsigned bytes, int half) {
  unsigned pair = pt_interleave(pt_unsigned_nibbles<SIGNED>(bytes), 0x43434343u, half);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3f803f80u), "r"(SIGNED ? 0xc308c308u : 0xc300c300u));
  return pair;
}
""",
    ),
]
