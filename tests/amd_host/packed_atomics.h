// AMD's atomic adds of two 16-bit floats. One thread runs at a time, so any update is atomic.
#pragma once
#include "conversions.h"

namespace host {

template <class Pair> void add_pair(Format format, void* address, Pair pair) {
  if ((unsigned long)address % 4) fail("a packed atomic is misaligned");
  const float2 sums = read_pair(format, *(unsigned*)address, 0) + read_pair(format, __builtin_bit_cast(unsigned, pair), 0);
  *(unsigned*)address = write_pair(format, sums);
}

}  // namespace host

static inline void __builtin_amdgcn_global_atomic_fadd_v2f16(void* address, host::V<_Float16, 2> pair) {
  host::require(host::CDNA | host::gfx1201, "global_atomic_pk_add_f16");
  host::add_pair(host::HALF, address, pair);
}

static inline void __builtin_amdgcn_global_atomic_fadd_v2bf16(void* address, host::V<short, 2> pair) {
  host::require(host::CDNA3_ON | host::gfx1201, "global_atomic_pk_add_bf16");
  host::add_pair(host::BRAIN, address, pair);
}
