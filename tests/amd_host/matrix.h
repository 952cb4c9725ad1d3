// AMD's matrix instructions, written from their documents. Nothing here may come from pytile.targets, which it checks.
#pragma once

namespace host {

enum Target { gfx90a = 1, gfx942 = 2, gfx950 = 4, gfx1100 = 8, gfx1201 = 16 };
constexpr int CDNA3_ON = gfx942 | gfx950, CDNA = gfx90a | CDNA3_ON;
enum Element { F32, XF32, F16, BF16, I8, FP8, BF8, FP4, AS_TOLD };
template <class T, int N> using V = T __attribute__((ext_vector_type(N)));
using half4 = V<_Float16, 4>; using half8 = V<_Float16, 8>; using half16 = V<_Float16, 16>;
using short4 = V<short, 4>; using short8 = V<short, 8>; using short16 = V<short, 16>; using brain8 = V<__bf16, 8>;
using int2 = V<int, 2>; using int4 = V<int, 4>; using int8 = V<int, 8>; using int16 = V<int, 16>;
using float2 = V<float, 2>; using float4 = V<float, 4>; using float8 = V<float, 8>; using float16 = V<float, 16>;

// How it is called, its name, who has it, M = N, K, the element, and the C types of an operand and of the sums.
#define HOST_INSTRUCTIONS(X) \
  X(MFMA, mfma_f32_32x32x2f32, CDNA, 32, 2, F32, float, float16) \
  X(MFMA, mfma_f32_16x16x4f32, CDNA, 16, 4, F32, float, float4) \
  X(MFMA, mfma_f32_32x32x4_xf32, gfx942, 32, 4, XF32, float2, float16) \
  X(MFMA, mfma_f32_16x16x8_xf32, gfx942, 16, 8, XF32, float2, float4) \
  X(MFMA, mfma_f32_32x32x8f16, CDNA, 32, 8, F16, half4, float16) \
  X(MFMA, mfma_f32_16x16x16f16, CDNA, 16, 16, F16, half4, float4) \
  X(MFMA, mfma_f32_32x32x8bf16_1k, CDNA, 32, 8, BF16, short4, float16) \
  X(MFMA, mfma_f32_16x16x16bf16_1k, CDNA, 16, 16, BF16, short4, float4) \
  X(MFMA, mfma_i32_32x32x8i8, gfx90a, 32, 8, I8, int, int16) \
  X(MFMA, mfma_i32_16x16x16i8, gfx90a, 16, 16, I8, int, int4) \
  X(MFMA, mfma_i32_32x32x16_i8, CDNA3_ON, 32, 16, I8, long, int16) \
  X(MFMA, mfma_i32_16x16x32_i8, CDNA3_ON, 16, 32, I8, long, int4) \
  X(MFMA, mfma_f32_32x32x16_fp8_fp8, CDNA3_ON, 32, 16, FP8, long, float16) \
  X(MFMA, mfma_f32_16x16x32_fp8_fp8, CDNA3_ON, 16, 32, FP8, long, float4) \
  X(MFMA, mfma_f32_32x32x16_bf8_bf8, CDNA3_ON, 32, 16, BF8, long, float16) \
  X(MFMA, mfma_f32_16x16x32_bf8_bf8, CDNA3_ON, 16, 32, BF8, long, float4) \
  X(MFMA, mfma_f32_32x32x16_f16, gfx950, 32, 16, F16, half8, float16) \
  X(MFMA, mfma_f32_16x16x32_f16, gfx950, 16, 32, F16, half8, float4) \
  X(MFMA, mfma_f32_32x32x16_bf16, gfx950, 32, 16, BF16, brain8, float16) \
  X(MFMA, mfma_f32_16x16x32_bf16, gfx950, 16, 32, BF16, brain8, float4) \
  X(MFMA, mfma_i32_32x32x32_i8, gfx950, 32, 32, I8, int4, int16) \
  X(MFMA, mfma_i32_16x16x64_i8, gfx950, 16, 64, I8, int4, int4) \
  X(WMMA, wmma_f32_16x16x16_f16_w32, gfx1100, 16, 16, F16, half16, float8) \
  X(WMMA, wmma_f32_16x16x16_bf16_w32, gfx1100, 16, 16, BF16, short16, float8) \
  X(WMMA_IU8, wmma_i32_16x16x16_iu8_w32, gfx1100, 16, 16, I8, int4, int8) \
  X(WMMA, wmma_f32_16x16x16_f16_w32_gfx12, gfx1201, 16, 16, F16, half8, float8) \
  X(WMMA, wmma_f32_16x16x16_bf16_w32_gfx12, gfx1201, 16, 16, BF16, short8, float8) \
  X(WMMA_IU8, wmma_i32_16x16x16_iu8_w32_gfx12, gfx1201, 16, 16, I8, int2, int8) \
  X(WMMA, wmma_f32_16x16x16_fp8_fp8_w32_gfx12, gfx1201, 16, 16, FP8, int2, float8) \
  X(WMMA, wmma_f32_16x16x16_bf8_bf8_w32_gfx12, gfx1201, 16, 16, BF8, int2, float8)

// These are told each operand's format, and take an exponent for each 32 along k.
#define HOST_SCALED_INSTRUCTIONS(X) \
  X(SCALED, mfma_scale_f32_32x32x64_f8f6f4, gfx950, 32, 64, AS_TOLD, int8, float16) \
  X(SCALED, mfma_scale_f32_16x16x128_f8f6f4, gfx950, 16, 128, AS_TOLD, int8, float4)

struct Instruction {
  const char* name;
  int targets, size, depth;
  Element element;

  int lanes() const { return targets & CDNA ? 64 : 32; }
  int operand_slots() const { return targets == gfx1100 ? depth : size * depth / lanes(); }
  int sum_slots() const { return size * size / lanes(); }

  // MI200's 16-bit float instructions take a subnormal operand or sum as zero, and give zero for a subnormal result.
  bool flushes(int target) const { return target == gfx90a && (element == F16 || element == BF16); }

  float operand_as_taken(float x, int target) const {
    const float least_normal = element == F16 ? 0x1p-14f : 0x1p-126f;
    return flushes(target) && __builtin_fabsf(x) < least_normal ? __builtin_copysignf(0, x) : x;
  }

  float sum_as_kept(float x, int target) const {
    return flushes(target) && __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
  }

  // A lane's slot holds A[lane % size][k] and B[k][lane % size].
  int k(int lane, int slot) const {
    if (targets == gfx1100) return slot;
    // Four registers hold a run of the first half of k, and the other four the same run of the second half.
    if (element == AS_TOLD) return slot / 16 * (depth / 2) + lane / size * 16 + slot % 16;
    if (targets == gfx1201 && (element == F16 || element == BF16)) return slot / 4 * 8 + lane / 16 * 4 + slot % 4;
    return lane / size * operand_slots() + slot;
  }

  // Codes of 4 bits fill only the first four registers, with one run.
  int k_of_nibble(int lane, int slot) const { return lane / size * 32 + slot; }

  // The lane whose exponent scales this element.
  int scaling_lane(int row, int k) const { return k / 32 * size + row; }

  // A lane's slot holds C[row][lane % size].
  int row(int lane, int slot) const {
    const int group = lane / size;
    if (targets == gfx1100) return 2 * slot + group;
    if (targets == gfx1201) return 8 * group + slot;
    return size == 16 ? 4 * group + slot : slot / 4 * 8 + 4 * group + slot % 4;
  }
};

#define HOST_NUMBER(form, name, ...) name,
enum Opcode { HOST_INSTRUCTIONS(HOST_NUMBER) HOST_SCALED_INSTRUCTIONS(HOST_NUMBER) OPCODES };

}  // namespace host
