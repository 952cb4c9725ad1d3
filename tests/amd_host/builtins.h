// Included ahead of a generated source, so that it compiles for the CPU as it stands.
#pragma once
#include "conversions.h"
#include "lanes.h"
#include "machine.h"
#include "packed_atomics.h"

#define PT_KERNEL(threads, waves)
#define PT_DEVICE static inline
#define PT_IN_DEVICE_MEMORY static
#define PT_IN_GLOBAL
extern "C" char pt_lds_bytes[];
#define PT_LDS_AT(offset) (pt_lds_bytes + (offset))
#define PT_PIN(x)
#define PT_SETTLE(value)
#define PT_IN_LDS
#define PT_BUFFER_TO_LDS
#define _Pragma(text)  // unrolling would take most of the time

#define __builtin_amdgcn_workitem_id_x host::thread_id
#define __builtin_amdgcn_workgroup_id_x() host::block_id(0)
#define __builtin_amdgcn_workgroup_id_y() host::block_id(1)
#define __builtin_amdgcn_workgroup_id_z() host::block_id(2)
#define __builtin_amdgcn_readfirstlane host::read_first_lane
#define __builtin_amdgcn_ds_bpermute host::permute
#define __builtin_amdgcn_s_barrier host::block_barrier
#define __builtin_amdgcn_wave_barrier host::wave_barrier
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_rcpf(x) (1.0f / (x))

// Each byte of `picks` numbers one of the eight bytes of `high` and `low`.
static inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned picks) {
  if (picks & 0xf8f8f8f8) host::fail("a permutation of bytes that makes constants or signs is not modelled");
  const unsigned long bytes = (unsigned long)high << 32 | low;
  unsigned result = 0;
  for (int at = 0; at < 32; at += 8) result |= (bytes >> 8 * (picks >> at & 7) & 0xff) << at;
  return result;
}

// One thread runs at a time, so memory is always in order and every update is atomic.
#define __builtin_amdgcn_fence(...) ((void)0)
#define __builtin_amdgcn_sched_barrier(mask) ((void)0)
#define __builtin_amdgcn_sched_group_barrier(mask, count, group) ((void)0)
#define __builtin_amdgcn_s_setprio(priority) ((void)0)
#define __hip_atomic_load(address, order, scope) (*(address))
#define __hip_atomic_store(address, x, order, scope) ((void)(*(address) = (x)))
#define __hip_atomic_fetch_add(address, x, order, scope) __atomic_fetch_add(address, x, __ATOMIC_RELAXED)
#define __hip_atomic_fetch_max(address, x, order, scope) __atomic_fetch_max(address, x, __ATOMIC_RELAXED)
#define __hip_atomic_fetch_min(address, x, order, scope) __atomic_fetch_min(address, x, __ATOMIC_RELAXED)
#define __hip_atomic_fetch_and(address, x, order, scope) __atomic_fetch_and(address, x, __ATOMIC_RELAXED)
#define __hip_atomic_fetch_or(address, x, order, scope) __atomic_fetch_or(address, x, __ATOMIC_RELAXED)
#define __hip_atomic_fetch_xor(address, x, order, scope) __atomic_fetch_xor(address, x, __ATOMIC_RELAXED)
#define __hip_atomic_exchange(address, x, order, scope) __atomic_exchange_n(address, x, __ATOMIC_RELAXED)
#define __hip_atomic_compare_exchange_strong(address, expected, wanted, success, failure, scope) \
  __atomic_compare_exchange_n(address, expected, wanted, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)

static inline host::Buffer __builtin_amdgcn_make_buffer_rsrc(void* base, short stride, unsigned bytes, unsigned flags) {
  if (stride) host::fail("a buffer with a stride is not modelled");
  return {(char*)base, bytes, flags};
}

#define HOST_BUFFER_ACCESS(bits, ...) \
  static inline auto __builtin_amdgcn_raw_buffer_load_b##bits(host::Buffer buffer, int offset, int scalar, int) { \
    __VA_ARGS__ value = {}; \
    if (char* at = host::locate(buffer, offset, scalar, bits / 8)) __builtin_memcpy(&value, at, bits / 8); \
    return value; \
  } \
  static inline void __builtin_amdgcn_raw_buffer_store_b##bits(__VA_ARGS__ value, host::Buffer buffer, int offset, int scalar, int) { \
    if (char* at = host::locate(buffer, offset, scalar, bits / 8)) __builtin_memcpy(at, &value, bits / 8); \
  }
HOST_BUFFER_ACCESS(8, unsigned char)
HOST_BUFFER_ACCESS(16, unsigned short)
HOST_BUFFER_ACCESS(32, unsigned)
HOST_BUFFER_ACCESS(64, host::V<unsigned, 2>)
HOST_BUFFER_ACCESS(128, host::V<unsigned, 4>)

static inline void pt_buffer_to_lds(host::int4 words, void* to, int bytes, int offset, int scalar, int immediate, int) {
  if (immediate || words[1] >> 16) host::fail("a copy to LDS with an immediate offset or a stride is not modelled");
  const host::Buffer buffer = {(char*)((long)words[1] << 32 | unsigned(words[0])), unsigned(words[2]), unsigned(words[3])};
  host::copy_to_lds((char*)to, host::locate(buffer, offset, scalar, bytes), bytes);
}

#include "transposed_reads.h"

// In gfx9's encoding, vmcnt is bits 0 to 3 and 14 to 15.
static inline void __builtin_amdgcn_s_waitcnt(unsigned counts) { host::wait_for_copies((counts & 15) | (counts >> 14 & 3) << 4); }

#define HOST_MFMA(A, C) A a, A b, C c, int cbsz, int abid, int blgp
#define HOST_MFMA_IS_PLAIN !(cbsz | abid | blgp)
#define HOST_WMMA(A, C) A a, A b, C c
#define HOST_WMMA_IS_PLAIN true
#define HOST_WMMA_IU8(A, C) bool a_signed, A a, bool b_signed, A b, C c, bool clamp
#define HOST_WMMA_IU8_IS_PLAIN a_signed && b_signed && !clamp
#define HOST_BUILTIN(form, name, targets, size, depth, element, A, C) \
  static inline C __builtin_amdgcn_##name(HOST_##form(A, C)) { \
    if (!(HOST_##form##_IS_PLAIN)) fail("the modifiers of " #name " are not modelled"); \
    multiply(name, &a, &b, &c); \
    return c; \
  }
namespace host::builtins { HOST_INSTRUCTIONS(HOST_BUILTIN) }
using namespace host::builtins;

namespace host {

// Reads each argument as the driver does: as many bytes as the kernel declares.
template <class Sequence> struct Caller;
template <class T, T... I> struct Sequence;
template <int... I> struct Caller<Sequence<int, I...>> {
  template <class... P> static void call(void (*kernel)(P...), void** arguments) { kernel(*(P*)arguments[I]...); }
};
template <class... P> void call(void (*kernel)(P...), void** arguments) {
  Caller<__make_integer_seq<Sequence, int, sizeof...(P)>>::call(kernel, arguments);
}

}  // namespace host

#define HOST_ENTRY(kernel) extern "C" void host_##kernel(void** arguments) { host::call(kernel, arguments); }

// The compiler may join a double's two roundings into this call, and nothing here links its support library.
extern "C" __attribute__((weak)) _Float16 __truncdfhf2(double x) {
  volatile float single = x;
  return single;
}
