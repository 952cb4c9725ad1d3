// What machine.cpp offers a running kernel.
#pragma once
#include "matrix.h"

namespace host {

struct Buffer {
  char* base;
  unsigned bytes, flags;
};

[[noreturn]] void fail(const char* format, ...);
unsigned thread_id();
unsigned block_id(int axis);
void block_barrier();
void wave_barrier();
int read_first_lane(int value);
int permute(int byte_address, int value);
void multiply(Opcode opcode, const void* a, const void* b, void* sums);
char* locate(Buffer buffer, unsigned offset, unsigned scalar_offset, int bytes);  // null if out of range
void copy_to_lds(char* wave_address, const char* from, int bytes);
void wait_for_copies(unsigned most_pending);

struct ScaledOperand {
  int8 codes;
  int format, exponent;
};

template <class Sums>
Sums multiply_scaled(Opcode opcode, bool is_unscaled, int8 a, int8 b, Sums sums, int a_format, int b_format, int a_byte, int a_word, int b_byte, int b_word) {
  const ScaledOperand first = {a, a_format, is_unscaled ? 127 : a_word >> 8 * a_byte & 255};
  const ScaledOperand second = {b, b_format, is_unscaled ? 127 : b_word >> 8 * b_byte & 255};
  multiply(opcode, &first, &second, &sums);
  return sums;
}

}  // namespace host

// LLVM picks the instruction without scales where both are the constant 0.
#define HOST_IS_ZERO(x) (__builtin_constant_p(x) && (x) == 0)
#define HOST_SCALED(name, a, b, c, a_format, b_format, a_byte, a_word, b_byte, b_word) \
  host::multiply_scaled(host::name, HOST_IS_ZERO(a_word) && HOST_IS_ZERO(b_word), a, b, c, a_format, b_format, a_byte, a_word, b_byte, b_word)
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(...) HOST_SCALED(mfma_scale_f32_32x32x64_f8f6f4, __VA_ARGS__)
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(...) HOST_SCALED(mfma_scale_f32_16x16x128_f8f6f4, __VA_ARGS__)
